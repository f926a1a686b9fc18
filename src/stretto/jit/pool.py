"""The worker pool: runs a list of tasks in one native call."""

import ctypes
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.base import machine
from stretto.jit import memory
from stretto.jit.dispatch import Dismiss, Entry, Follow, Lead, Seat, Shared
from stretto.jit.kernel import Argument, Kernel, compile_kernel
from stretto.jit.targets import Target

_pinned = deque[int]()


def pin_workers(cpus: Sequence[int]) -> None:
    """In every later pool of this process, the workers take these CPUs in turn."""
    _pinned.clear()
    _pinned.extend(cpus)


@dataclass(frozen=True)
class Task:
    """`units[0] * tiles_per_unit` tiles of a kernel.

    Units may change between runs. Within one, a task that this one waits for may set them once.
    """

    kernel: Kernel
    arguments: Mapping[str, Argument]
    tiles_per_unit: int = 1
    units: NDArray[np.int64] = field(default_factory=lambda: np.ones(1, np.int64))
    waits: bool = True  # for every earlier task to finish


class _Crew:
    """The threads, and what they share."""

    def __init__(self, threads: int, target: Target) -> None:
        locks = [_held_lock() for _ in range(threads)]
        self.state = state = memory.allocate(Shared.SEATS + threads * Seat.SIZE, np.int64)
        state[Shared.WORKERS] = threads
        state[[Shared.WAIT, Shared.WAKE, Shared.YIELD]] = _system_functions()
        self._seats, self._scratch_bytes = state[Shared.SEATS :].reshape(threads, Seat.SIZE), -1
        self._seats[:, Seat.LOCK] = locks
        follow = compile_kernel(Follow(), target).bind(state=state)
        dismiss = compile_kernel(Dismiss(), target).bind(state=state)
        self.cpus = [_pinned[n % len(_pinned)] for n in range(threads)] if _pinned else []
        _pinned.rotate(-threads)  # Another crew may work at the same time.
        followers = [
            threading.Thread(
                target=_work,
                args=(follow, n, self.cpus[n : n + 1]),
                name=f"stretto-worker-{n}",
                daemon=True,
            )
            for n in range(1, threads)
        ]
        for follower in followers:
            follower.start()
        # A late follower may still read a pool's tables, so they live until it has been joined.
        self._in_use: list[object] = []
        self.close = weakref.finalize(self, _dismiss, dismiss, followers, locks, self._in_use)

    def take_on(self, tables: object, scratch_bytes: int) -> None:
        self._in_use.append(tables)
        if scratch_bytes > self._scratch_bytes:
            self._in_use.append(scratch := [memory.allocate(scratch_bytes) for _ in self._seats])
            self._seats[:, Seat.SCRATCH] = [block.ctypes.data for block in scratch]
            self._scratch_bytes = scratch_bytes


class Pool:
    """`threads` workers, of which the caller of `run` is the first. One caller at a time.

    A pool `beside` another has the same workers, since two sets would spin against each other.
    The two close together.
    """

    def __init__(
        self, tasks: Sequence[Task], threads: int, target: Target, beside: "Pool | None" = None
    ) -> None:
        kernels = [compile_kernel(task.kernel, target) for task in tasks]
        packed = [
            np.array(k.pack(t.arguments), np.int64) for k, t in zip(kernels, tasks, strict=True)
        ]
        table = np.zeros((len(tasks), Entry.SIZE), np.int64)
        table[:, Entry.KERNEL] = [kernel.address for kernel in kernels]
        table[:, Entry.ARGUMENTS] = [arguments.ctypes.data for arguments in packed]
        table[:, Entry.UNITS] = [task.units.ctypes.data for task in tasks]
        table[:, Entry.TILES_PER_UNIT] = [task.tiles_per_unit for task in tasks]
        table[:, Entry.WAITS] = [task.waits for task in tasks]
        self._crew: _Crew = beside._crew if beside else _Crew(threads, target)
        self._crew.take_on((tasks, packed, table), max(kernel.scratch_bytes for kernel in kernels))
        self._count, self._range = len(tasks), np.zeros(2, np.int64)
        self._leader = threading.main_thread()  # which stays free, since all others start from it
        lead = compile_kernel(Lead(), target)
        self._lead = lead.bind(state=self._crew.state, tasks=table, range=self._range)

    def run(self, first: int = 0, end: int | None = None) -> None:
        """The tasks from `first` up to `end`."""
        if not self._crew.close.alive:
            raise RuntimeError("the pool is closed")
        end = self._count if end is None else end
        if not 0 <= first <= end <= self._count:
            raise IndexError(f"there are no tasks {first} to {end}")
        if self._crew.cpus and (caller := threading.current_thread()) is not self._leader:
            self._leader = caller
            machine.confine(self._crew.cpus[:1] if caller is not threading.main_thread() else ())
        self._range[0], self._range[1] = first, end
        self._lead(0)

    def close(self) -> None:
        self._crew.close()


def _work(follow: Callable[[int], None], seat: int, cpus: Sequence[int]) -> None:
    if cpus:
        machine.confine(cpus)
    follow(seat)


def _dismiss(
    dismiss: Callable[[int], None],
    followers: list[threading.Thread],
    locks: list[int],
    in_use: list[object],
) -> None:
    dismiss(0)
    for follower in followers:
        follower.join()
    in_use.clear()
    for lock in locks:
        _python("PyThread_release_lock", None, ctypes.c_void_p)(lock)
        _python("PyThread_free_lock", None, ctypes.c_void_p)(lock)


# Workers sleep on the interpreter's own locks, which exist on every system and need no GIL.
def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _held_lock() -> int:
    lock: int = _python("PyThread_allocate_lock", ctypes.c_void_p)()
    _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock


def _system_functions() -> list[int | None]:
    """The addresses of wait, wake and yield."""
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    wait, wake = ctypes.pythonapi.PyThread_acquire_lock, ctypes.pythonapi.PyThread_release_lock
    return [ctypes.cast(function, ctypes.c_void_p).value for function in (wait, wake, give_way)]
