"""Loading on first use and making way, with stand-ins for models and then with real plans."""

import gc
import math
import threading
import weakref
from contextlib import closing, contextmanager
from unittest.mock import Mock

import pytest

from stretto import StrettoError
from stretto.backends.interface import RAM
from stretto.base.turns import Turns
from stretto.loading import load_model
from stretto.runtime import room
from stretto.runtime.host import Host
from stretto.runtime.residents import Residents

WAIT = 60


class Recorded:
    def __init__(self, name, events):
        self.name, self.events = name, events
        events.append(f"+{name}")

    def close(self):
        self.events.append(f"-{self.name}")


class Bench:
    def __init__(self, max_models):
        self.events = []
        self.residents = Residents(Host(), max_models)

    def lease(self, name, keep_alive=math.inf):
        return self.residents.lease(name, lambda: Recorded(name, self.events), keep_alive)

    def use(self, name):
        resident = self.lease(name)
        resident.loaded.result(WAIT)
        self.residents.release(resident)


@contextmanager
def bench(max_models):
    made = Bench(max_models)
    with closing(made.residents):
        yield made


def test_the_least_recently_used_idle_model_makes_way():
    with bench(2) as models:
        for name in "abac":
            models.use(name)
        assert models.events == ["+a", "+b", "-b", "+c"]
    assert sorted(models.events[4:]) == ["-a", "-c"]


def test_a_busy_model_finishes_its_requests_and_cannot_keep_another_out():
    with bench(1) as models:
        first = models.lease("a")
        first.loaded.result(WAIT)
        other = models.lease("b")
        while first.takes_leases:
            threading.Event().wait(0.001)
        later = models.lease("a")
        assert later is not first
        assert models.events == ["+a"]
        models.residents.release(first)
        other.loaded.result(WAIT)
        models.residents.release(other)
        later.loaded.result(WAIT)
        assert models.events == ["+a", "-a", "+b", "-b", "+a"]


def test_an_idle_model_expires_and_a_busy_one_does_not():
    with bench(0) as models:
        resident = models.lease("a", keep_alive=0)
        resident.loaded.result(WAIT)
        models.use("b")  # The loader has had its chance to unload it.
        assert models.events == ["+a", "+b"]
        models.residents.release(resident, keep_alive=0.01)
        resident.unloaded.result(WAIT)
        assert models.events == ["+a", "+b", "-a"]


def test_a_load_that_fails_is_reported_and_tried_again_next_time():
    with bench(0) as models:
        failing = models.residents.lease("a", lambda: 1 / 0, math.inf)
        with pytest.raises(StrettoError, match="a cannot be loaded: ZeroDivisionError"):
            failing.loaded.result(WAIT)
        models.use("a")


def test_models_share_one_budget_and_an_unloaded_one_is_freed(model_path):
    settings = {"ctx_size": 1024, "threads": 1}
    with closing(load_model(model_path, settings)) as alone:
        size = alone.plan.in_ram.total
    host = Host(ram_budget=size * 5 // 2)

    def use(name, **more):
        resident = residents.lease(name, lambda: load_model(model_path, settings | more, host), 99)
        try:
            return weakref.ref(resident.loaded.result(WAIT).program)
        finally:
            residents.release(resident)

    with closing(Residents(host)) as residents:
        programs = [use(name) for name in "abc"]
        gc.collect()
        assert [each() is not None for each in programs] == [False, True, True]
        with pytest.raises(StrettoError, match="use --ctx-size"):
            use("huge", ctx_size=10**6)
        assert [resident.name for resident in residents.loaded()] == ["b", "c"]


def test_a_thread_that_ends_its_turn_cannot_take_the_next_before_one_that_waits():
    turns, order = Turns(), []

    def other():
        with turns:
            order.append("other")

    thread = threading.Thread(target=other)
    with turns:
        thread.start()
        while not turns.is_contended:
            threading.Event().wait(0.001)
    with turns:
        order.append("own")
    thread.join()
    assert order == ["other", "own"]


def test_a_model_that_was_to_make_way_stays_if_the_load_is_given_up():
    with bench(1) as models:
        busy = models.lease("a")
        busy.loaded.result(WAIT)
        other = models.lease("b")
        while busy.takes_leases:
            threading.Event().wait(0.001)
        models.residents.release(other)
        other.unloaded.result(WAIT)
        assert models.lease("a") is busy


def test_a_new_version_waits_for_the_old_one_and_holds_up_no_other_model():
    with bench(0) as models:
        old = models.lease("a")
        old.loaded.result(WAIT)
        new = models.residents.lease("a", lambda: Recorded("a2", models.events), math.inf, 2)
        models.use("b")
        models.residents.release(old)
        new.loaded.result(WAIT)
        assert models.events == ["+a", "+b", "-a", "+a2"]


def test_a_model_that_fails_to_close_stops_no_other():
    with bench(1) as models:
        resident = models.lease("a")
        resident.loaded.result(WAIT).close = lambda: 1 / 0
        models.residents.release(resident)
        models.use("b")
        assert models.events == ["+a", "+b"]


@pytest.mark.parametrize(("slots", "unloads"), [(60, 0), (40, 1)])
def test_a_neighbour_may_cost_a_model_only_a_few_expert_slots(monkeypatch, slots, unloads):
    host = Host()

    def plan(file, settings, ledger):
        count = slots if ledger is host.ledger else 64
        sizes = {"limits": Mock(context=4096), "residency": Mock(lazy=()), "gpu_layers": 0}
        return Mock(slots=count, **sizes)

    monkeypatch.setattr(room, "make_plan", plan)
    monkeypatch.setattr(room, "with_sibling", Mock())
    monkeypatch.setattr(room, "validate_plan", Mock())
    host.make_room = Mock(return_value=False)
    with host.ledger.reserve(RAM, 1, 2):
        room.plan_with_room(None, None, host)
    assert host.make_room.call_count == unloads
