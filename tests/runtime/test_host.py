"""The Host: its ledger of bytes, and the threads that it lends."""

import threading
from contextlib import closing

import pytest

from stretto import StrettoError
from stretto.backends.cpu.backend import CpuBackend
from stretto.backends.interface import RAM
from stretto.base import machine
from stretto.loading import load_model
from stretto.planning.ledger import MemoryLedger
from stretto.runtime.host import Host

SETTINGS = {"device": "cpu", "threads": 2, "ctx_size": 256, "spec_type": "none"}
TOKENS = list(range(3, 40))


def workers():
    return {each for each in threading.enumerate() if each.name.startswith("stretto-worker")}


def test_the_ledger_counts_a_reservation_once_however_much_of_it_is_resident():
    ledger = MemoryLedger()
    with ledger.reserve("a", 30, free=100):
        assert [ledger.free("a", measured) for measured in (100, 80, 70, 50)] == [70, 70, 70, 50]
        assert ledger.free("b", 100) == 100
        with ledger.reserve("a", 50, free=70):
            assert ledger.free("a", 90) == 20
        assert ledger.free("a", 90) == 70
    assert ledger.free("a", 200) == 200


def test_planning_sees_what_other_models_on_the_host_have_reserved(model_path, monkeypatch):
    with closing(load_model(model_path, SETTINGS)) as alone:
        size = alone.plan.in_ram.total
    monkeypatch.setattr(machine, "available_memory", lambda: size + size // 4)
    host = Host()
    with closing(load_model(model_path, SETTINGS, host)):
        assert host.ledger.reserved(RAM) == size
        with pytest.raises(StrettoError, match="of memory"):
            load_model(model_path, SETTINGS, host)
        load_model(model_path, SETTINGS, Host()).close()
    assert host.ledger.reserved(RAM) == 0
    load_model(model_path, SETTINGS, host).close()


def test_models_share_the_threads_until_the_last_is_closed(model_path):
    host, before = Host(), workers()
    with closing(load_model(model_path, SETTINGS, host)) as first:
        with closing(load_model(model_path, SETTINGS, host)) as second:
            expected = second.logits(TOKENS).tobytes()
            assert len(workers() - before) == 1
        assert first.logits(TOKENS).tobytes() == expected
    assert not workers() - before


def test_each_shard_has_threads_of_its_own(model_path):
    before = workers()
    with closing(load_model(model_path, {"target_devices": "cpu,cpu", "threads": 2})):
        assert len(workers() - before) == 2


def test_a_load_that_fails_gives_everything_back(model_path, monkeypatch):
    def fail(*arguments):
        raise MemoryError

    monkeypatch.setattr(CpuBackend, "load", fail)
    host, before = Host(), workers()
    with pytest.raises(StrettoError, match="does not fit in memory"):
        load_model(model_path, SETTINGS, host)
    assert host.ledger.reserved(RAM) == 0
    assert not workers() - before
