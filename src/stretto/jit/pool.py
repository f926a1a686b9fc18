"""The thread pool, and the lists of tasks that run on it in one native call.

Whoever creates a `ThreadPool` owns it, passes it to every program that should use its threads, and
closes it. Programs on the same cores should share one pool, because idle workers spin for a while
and two sets of them would slow each other down. `dispatch.py` holds the workers' native code.
"""

import ctypes
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.base import machine
from stretto.base.topology import place_workers
from stretto.jit import memory
from stretto.jit.dispatch import PoolField, RunMain, RunWorker, Shutdown, SlotField, TaskField
from stretto.jit.kernel import Argument, Kernel, compile_kernel
from stretto.jit.targets import TARGETS, Target

# The dispatch code is scalar, so one build of it runs the kernels of every target.
_DISPATCH_TARGET = TARGETS["generic"]

_pinned_cpus: deque[int] = deque()


def pin_workers(cpus: Sequence[int]) -> None:
    """Pin the workers of every later pool of this process to these CPUs, taken in turn."""
    _pinned_cpus.clear()
    _pinned_cpus.extend(cpus)


def _take_cpus(threads: int) -> list[int]:
    """A CPU for each worker of a new pool, or none if workers are not pinned."""
    if not _pinned_cpus:
        return []
    cpus = [_pinned_cpus[worker % len(_pinned_cpus)] for worker in range(threads)]
    _pinned_cpus.rotate(-threads)  # The next pool may work at the same time as this one.
    return cpus


@dataclass(frozen=True)
class Task:
    """One launch of a kernel over `units[0] * tiles_per_unit` tiles.

    `units` is an array so that the launch's size can change between runs, as the number of rows
    does. Within a run, a task that this one waits for may set it once.
    """

    kernel: Kernel
    arguments: Mapping[str, Argument]
    tiles_per_unit: int = 1
    units: NDArray[np.int64] = field(default_factory=lambda: np.ones(1, np.int64))
    waits: bool = True  # for every earlier task to finish


class ThreadPool:
    """`threads` workers. Worker 0, the main one, is whichever thread calls `TaskList.run`.

    Runs from several threads take turns. The pool holds no task's memory: it keeps only each
    worker's scratch memory, at the largest size that a kernel has needed.
    """

    def __init__(self, threads: int) -> None:
        if threads < 1:
            raise ValueError(f"a thread pool needs at least one thread, not {threads}")
        self.threads = threads
        self._turn = threading.Lock()
        placements = place_workers(threads, _take_cpus(threads))
        # The workers that are dealt a share of each task, in the order of those shares.
        self.owners = [each for each in placements if not each.is_slow]
        self._caller_cpus = placements[0].cpus
        # The process's main thread is never pinned, since new threads inherit its affinity.
        self._last_caller = threading.main_thread()
        self._scratch: list[NDArray[np.uint8]] = []

        self._state = memory.allocate(PoolField.SLOTS + threads * SlotField.SIZE, np.int64)
        self._state[PoolField.WORKERS] = threads
        self._state[PoolField.OWNERS] = len(self.owners)
        self._state[[PoolField.WAIT, PoolField.WAKE, PoolField.YIELD]] = _system_functions()
        self._slots = self._state[PoolField.SLOTS :].reshape(threads, SlotField.SIZE)
        sleep_locks = [_new_held_lock() for _ in range(threads)]
        self._slots[:, SlotField.LOCK] = sleep_locks

        run_worker = compile_kernel(RunWorker(), _DISPATCH_TARGET).bind(state=self._state)
        shutdown = compile_kernel(Shutdown(), _DISPATCH_TARGET).bind(state=self._state)
        self._workers = [
            threading.Thread(
                target=_work,
                args=(run_worker, worker, placements[worker].cpus),
                name=f"stretto-worker-{worker}",
                daemon=True,
            )
            for worker in range(1, threads)
        ]
        for thread in self._workers:
            thread.start()
        self._is_closed = False
        self._shut_down = weakref.finalize(self, _shut_down, shutdown, self._workers, sleep_locks)

    def close(self) -> None:
        """Wait for the run in progress, if there is one, and join the workers."""
        with self._turn:
            self._is_closed = True
            self._shut_down()

    def _reserve_scratch(self, size: int) -> None:
        """Give each worker at least `size` bytes of scratch memory."""
        with self._turn:
            if not self._scratch or size > len(self._scratch[0]):
                self._scratch = [memory.allocate(size) for _ in range(self.threads)]
                self._slots[:, SlotField.SCRATCH] = [block.ctypes.data for block in self._scratch]

    def _pin_caller(self) -> None:
        caller = threading.current_thread()
        if caller is not self._last_caller:
            self._last_caller = caller
            machine.confine(() if caller is threading.main_thread() else self._caller_cpus)

    def _release(self, arrays: list[object]) -> None:
        """Drop a task list's arrays, once no worker can read them.

        A run ends when its tiles are done, without waiting for workers that came late. Such a
        worker claims no tile, but it may still read the task table and the counts of units.
        """
        for slot, thread in zip(self._slots[1:], self._workers, strict=True):
            epoch = slot[SlotField.EPOCH]
            if epoch in (0, self._state[PoolField.EPOCH]):  # idle, or in another list's run
                continue
            # A forked child has the slots but not the threads.
            while slot[SlotField.EPOCH] == epoch and thread.is_alive():
                time.sleep(0)
        arrays.clear()


class TaskList:
    """Tasks that are compiled and ready to run on a pool. It keeps their arrays until it closes."""

    def __init__(self, pool: ThreadPool, tasks: Sequence[Task], target: Target) -> None:
        kernels = [compile_kernel(task.kernel, target) for task in tasks]
        arguments = [
            np.array(kernel.pack(task.arguments), np.int64)
            for kernel, task in zip(kernels, tasks, strict=True)
        ]
        table = np.zeros((len(tasks), TaskField.SIZE), np.int64)
        table[:, TaskField.KERNEL] = [kernel.address for kernel in kernels]
        table[:, TaskField.ARGUMENTS] = [packed.ctypes.data for packed in arguments]
        table[:, TaskField.UNITS] = [task.units.ctypes.data for task in tasks]
        table[:, TaskField.TILES_PER_UNIT] = [task.tiles_per_unit for task in tasks]
        table[:, TaskField.WAITS] = [task.waits for task in tasks]
        pool._reserve_scratch(max(kernel.scratch_bytes for kernel in kernels))

        self._pool = pool
        self._count = len(tasks)
        task_range = np.zeros(2, np.int64)
        self._range = task_range.data
        self._run_main = compile_kernel(RunMain(), _DISPATCH_TARGET).bind(
            state=pool._state, tasks=table.ctypes.data, range=task_range
        )
        self._is_closed = False
        self._release = weakref.finalize(self, pool._release, [tasks, arguments, table])
        self._release.atexit = False  # A daemon thread may be in a run at exit.

    def run(self, first: int = 0, end: int | None = None) -> None:
        """Run the tasks from `first` up to `end`, and return when all of their tiles are done."""
        if end is None:
            end = self._count
        if not 0 <= first <= end <= self._count:
            raise IndexError(f"there are no tasks {first} to {end} in a list of {self._count}")
        pool = self._pool
        with pool._turn:
            if self._is_closed or pool._is_closed:
                raise RuntimeError("the task list or its thread pool is closed")
            if pool._caller_cpus:
                pool._pin_caller()
            self._range[0] = first
            self._range[1] = end
            self._run_main(0)

    def close(self) -> None:
        """Let go of the tasks' arrays. The pool lives on."""
        with self._pool._turn:
            self._is_closed = True
        self._release()


def _work(run_worker: Callable[[int], None], worker: int, cpus: Sequence[int]) -> None:
    if cpus:
        machine.confine(cpus)
    run_worker(worker)


def _shut_down(
    shutdown: Callable[[int], None], workers: list[threading.Thread], sleep_locks: list[int]
) -> None:
    shutdown(0)
    for thread in workers:
        thread.join()
    for lock in sleep_locks:
        _python_api("PyThread_release_lock", None, ctypes.c_void_p)(lock)
        _python_api("PyThread_free_lock", None, ctypes.c_void_p)(lock)


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _new_held_lock() -> int:
    """A lock to sleep on. The interpreter's own locks exist on every system and need no GIL."""
    lock: int = _python_api("PyThread_allocate_lock", ctypes.c_void_p)()
    _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock


def _system_functions() -> list[int | None]:
    """The addresses of the C functions with which workers wait, wake each other and yield."""
    if sys.platform == "win32":
        yield_core = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_core = ctypes.CDLL(None).sched_yield
    wait = ctypes.pythonapi.PyThread_acquire_lock
    wake = ctypes.pythonapi.PyThread_release_lock
    return [ctypes.cast(function, ctypes.c_void_p).value for function in (wait, wake, yield_core)]
