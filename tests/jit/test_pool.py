"""The thread pool and its task lists."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest

from stretto.base import machine
from stretto.base.topology import Placement
from stretto.jit import memory, numa, targets
from stretto.jit.dispatch import SLOWNESS, SlotField
from stretto.jit.flow import while_
from stretto.jit.pool import Task, TaskList, ThreadPool
from stretto.jit.primitives import Atomic
from stretto.jit.values import i64
from tests.support.kernels import AddSum

NATIVE = targets.choose_target("native")


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_each_tile_runs_once_and_after_the_task_before(threads, rng):
    stages, counts = np.zeros((7, 50), np.int64), np.zeros((6, 1), np.int64)
    tasks = [
        Task(AddSum(1), {"x": stages[n], "out": stages[n + 1], "size": 50}, units=counts[n])
        for n in range(6)
    ]
    with closing(ThreadPool(threads)) as pool:
        task_list = TaskList(pool, tasks, NATIVE)
        for run in range(1500):
            stages[:], counts[:, 0] = 0, rng.integers(0, 51, 6)
            if run % 100 == 0:
                time.sleep(0.01)  # The workers fall asleep.
            task_list.run()
            for n, count in enumerate(counts[:, 0]):
                assert stages[n + 1].tolist() == [stages[n].sum() + 1] * count + [0] * (50 - count)


def test_closing_joins_the_workers():
    before, cell = set(threading.enumerate()), np.zeros(1, np.int64)
    pool = ThreadPool(4)
    tasks = TaskList(pool, [Task(AddSum(1), {"x": cell, "out": cell, "size": 0})], NATIVE)
    assert len(set(threading.enumerate()) - before) == 3
    pool.close()
    assert set(threading.enumerate()) <= before
    with pytest.raises(RuntimeError, match="closed"):
        tasks.run()


def counting(pool, tiles):
    """A task list that adds 1 to each of some cells, and those cells."""
    cells = np.zeros(tiles, np.int64)
    task = Task(AddSum(1), {"x": cells, "out": cells, "size": 0}, tiles)
    return TaskList(pool, [task], NATIVE), cells


def test_task_lists_come_and_go_while_another_thread_uses_the_pool():
    def use(tiles):
        for _ in range(200):
            tasks, cells = counting(pool, tiles)
            tasks.run()
            tasks.run()
            tasks.close()
            assert cells.tolist() == [2] * tiles
            cells = weakref.ref(cells)
            assert cells() is None
        with pytest.raises(RuntimeError, match="closed"):
            tasks.run()

    with closing(ThreadPool(4)) as pool, ThreadPoolExecutor(2) as callers:
        list(callers.map(use, [3, 40]))


def test_closing_a_task_list_waits_for_a_worker_that_still_reads_it():
    with closing(ThreadPool(2)) as pool, ThreadPoolExecutor(1) as closer:
        tasks, _ = counting(pool, 1)
        pool._slots[1, SlotField.EPOCH] = 1  # as if the worker had stalled in a past run
        closed = closer.submit(tasks.close)
        has_waited = not wait([closed], timeout=0.05).done
        pool._slots[1, SlotField.EPOCH] = 0
        closed.result()
    assert has_waited


@dataclass(frozen=True)
class Sign:
    """Notes its worker's number. Worker 0 first waits for `release`, as if it had been held up."""

    def trace(self, tile, frame):
        worker = frame.scratch(i64, 1)[0]
        with while_(
            lambda: worker.equals(0) & Atomic(frame.pointer("release", i64)).load().equals(0)
        ):
            pass
        frame.pointer("out", i64)[tile] = worker


def test_a_slow_worker_helps_but_leaves_the_last_tiles_of_a_share(monkeypatch):
    placements = [Placement(), Placement(is_slow=True)]
    monkeypatch.setattr("stretto.jit.pool.place_workers", lambda threads, pinned: placements)
    signed, release = np.full(40, -1), np.zeros(1, np.int64)
    with closing(ThreadPool(2)) as pool, ThreadPoolExecutor(1) as caller:
        tasks = TaskList(pool, [Task(Sign(), {"out": signed, "release": release}, 40)], NATIVE)
        pool._scratch[1].view(np.int64)[0] = 1
        running = caller.submit(tasks.run)
        deadline = time.monotonic() + 120
        while not (signed == 1).any() and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)  # The slow worker has time to take all that it would.
        release[0] = 1
        running.result()
    assert set(signed) == {0, 1}
    assert not signed[1 - SLOWNESS :].any()


def test_each_node_first_touches_the_shares_of_its_workers(monkeypatch):
    here = threading.local()
    touched = {}

    def touch(parts, owner):
        real_touch(parts, owner)
        touched[here.cpus] = [(part.ctypes.data - pages.ctypes.data, len(part)) for part in parts]

    real_touch = numa._touch
    monkeypatch.setattr(machine, "confine", lambda cpus: setattr(here, "cpus", cpus))
    monkeypatch.setattr(numa, "_touch", touch)
    huge = memory.HUGE_PAGE
    pages = memory.allocate(7 * huge)
    pages = pages[-pages.ctypes.data % huge :][: 6 * huge]
    pages[:] = 1
    matrices = np.split(pages, [4 * huge - 640])
    numa.place_shares(matrices, [Placement((0,), node=0), Placement((1,), node=1)])
    assert touched == {
        (0,): [(0, 2 * huge), (4 * huge, huge)],
        (1,): [(2 * huge, 2 * huge - 640), (5 * huge, huge)],
    }
    assert not pages[::huge].any()
