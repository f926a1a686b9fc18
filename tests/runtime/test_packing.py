"""How the runner of encoders shares steps among requests, and how an encoder uses its Host."""

import threading
from contextlib import closing

import numpy as np
import pytest

from stretto.backends.interface import RAM
from stretto.base.errors import BusyError, ModelError, StrettoError
from stretto.base.settings import SchedulerSettings
from stretto.loading import load_any
from stretto.runtime.host import Host
from stretto.runtime.packing import PackingRunner
from stretto.text.encoder_inputs import EncoderInput
from tests.support.encoders import ENCODERS


class Steps:
    """Gives each input its first token. The first step waits until the test lets it go on."""

    def __init__(self):
        self.seen = []
        self.has_begun = threading.Event()
        self.may_go_on = threading.Event()

    def __call__(self, inputs):
        self.has_begun.set()
        assert self.may_go_on.wait(30)
        self.seen.append([each.ids[0] for each in inputs])
        if -1 in self.seen[-1]:
            raise ValueError("no such token")
        return np.array(self.seen[-1], np.float32)[:, None]


@pytest.fixture
def steps():
    return Steps()


@pytest.fixture
def runner(steps):
    with closing(PackingRunner(steps, 1, SchedulerSettings(ubatch_size=10))) as runner:
        yield runner


def inputs(names, length):
    return [EncoderInput([name] * length) for name in names]


def test_small_and_long_requests_pass_a_large_one(runner, steps):
    large = runner.submit(inputs(range(100), 3))
    assert steps.has_begun.wait(30)
    small = runner.submit(inputs([500], 4))
    long = runner.submit(inputs([600], 25))
    steps.may_go_on.set()
    assert large.result(30)[:, 0].tolist() == list(range(100))
    assert (small.result(30), long.result(30)) == (500, 600)
    assert steps.seen[:2] == [[0, 1, 2], [500, 3, 4]]
    assert [600] in steps.seen[:4]


def test_a_cancelled_or_failed_request_leaves_the_runner_working(runner, steps):
    cancelled = runner.submit(inputs(range(100), 10))
    assert steps.has_begun.wait(30)
    assert cancelled.cancel()
    steps.may_go_on.set()
    with pytest.raises(StrettoError, match="no such token"):
        runner.submit(inputs([-1, 1], 10)).result(30)
    assert runner.submit(inputs([7], 1)).result(30) == 7
    assert steps.seen == [[0], [-1], [7]]


def test_an_encoder_holds_its_bytes_until_it_is_closed():
    host = Host()
    encoder = load_any(ENCODERS / "bert/peer.gguf", {"threads": 1}, host)
    assert host.ledger.reserved(RAM) == encoder.plan.footprint.total > 0
    encoder.close()
    assert host.ledger.reserved(RAM) == 0
    with pytest.raises(BusyError, match="closed"):
        encoder.embedder.submit(inputs([1], 1))
    with pytest.raises(ModelError, match=r"needs .* of memory"):
        load_any(ENCODERS / "bert/peer.gguf", {}, Host(ram_budget=1000))
