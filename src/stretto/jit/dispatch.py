"""The native half of the worker pool: how workers walk a list of tasks and claim its tiles.

Tiles are numbered once and for all, across tasks and runs. A task's tiles are dealt into one
contiguous share for each worker, so that each streams its own stretch of memory. A share has a
cursor that only grows. A worker empties its own share and then the others', so an absent worker
delays nobody, and one that comes late finds every cursor past the tiles that it knew of.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.jit.flow import call_address, loop, subroutine, when, while_
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, maximum, minimum
from stretto.jit.primitives import Atomic, pause
from stretto.jit.values import Index, Pointer, Value, Var, constant, i32, i64, u8

LINE = 16  # words between fields that different cores write; prefetchers fetch lines in pairs

MOST_TILES_PER_CLAIM = 16
SPINS_BEFORE_YIELD = 2_000
SPINS_BEFORE_SLEEP = 40_000  # about a millisecond: longer than the gap between two steps


class Shared(IntEnum):
    """Words of the pool's state."""

    EPOCH = 0  # odd while a run is open; negative once the pool has closed
    TASKS = auto()
    TASK_COUNT = auto()
    FIRST_TILE = auto()
    WORKERS = auto()
    WAIT = auto()  # the system's functions
    WAKE = auto()
    YIELD = auto()
    DONE = LINE  # tiles finished, ever
    SEATS = 2 * LINE


class Seat(IntEnum):
    """Words of one worker's state."""

    CURSOR = 0
    ASLEEP = LINE
    LOCK = auto()
    SCRATCH = auto()
    SIZE = 2 * LINE


class Entry(IntEnum):
    """Words of one task."""

    KERNEL = 0
    ARGUMENTS = auto()
    UNITS = auto()  # the address of a count
    TILES_PER_UNIT = auto()
    WAITS = auto()
    SIZE = auto()


def _seat(state: Pointer, worker: Index) -> Pointer:
    return state + Shared.SEATS + worker * Seat.SIZE


def _wait_for(state: Pointer, tiles: Value) -> None:
    spins = Var(0)
    with while_(lambda: Atomic(state + Shared.DONE).load() < tiles):
        pause()
        spins += 1
        with when(spins > SPINS_BEFORE_YIELD):  # Whoever holds the last tile may need this core.
            call_address(state[Shared.YIELD])


def _work_on(state: Pointer, worker: Value, task: Pointer, first: Value, tiles: Value) -> None:
    workers, scratch = state[Shared.WORKERS], Pointer.at(_seat(state, worker)[Seat.SCRATCH], u8)
    done, turn = Atomic(state + Shared.DONE), Var(0)
    with while_(lambda: (turn < workers) & (done.load() < first + tiles)):
        owner = (worker + turn) % workers
        low, high = (first + ceil_divide(tiles * n, workers) for n in (owner, owner + 1))
        cursor, finished = Atomic(_seat(state, owner) + Seat.CURSOR), Var(0)
        with when(low < high):
            seen = Var(cursor.load())
            with while_(lambda: seen < high):
                tile = maximum(seen, low)
                # Several at a time while many are left: each claim drains the memory pipeline.
                end = tile + minimum(ceil_divide(high - tile, 4), MOST_TILES_PER_CLAIM)
                with when(cursor.replace(seen, end)):
                    arguments = Pointer.at(task[Entry.ARGUMENTS], i64)
                    for number in loop(tile - first, end - first):
                        call_address(task[Entry.KERNEL], arguments, number, scratch)
                    finished += end - tile
                seen.set(cursor.load())
        with when(finished > 0):
            done.add(finished)
        turn += 1


@subroutine
def _walk(state: Pointer, worker: Value, epoch: Value) -> None:
    """Work through the run of `epoch`. What was read counts only if that run was still open."""

    def is_open() -> Value:
        return Atomic(state + Shared.EPOCH).load().equals(epoch)

    tasks = Pointer.at(Atomic(state + Shared.TASKS).load(), i64)
    count = Atomic(state + Shared.TASK_COUNT).load()
    first, number = Var(Atomic(state + Shared.FIRST_TILE).load()), Var(0)
    with while_(lambda: (number < count) & is_open()):
        task = tasks + number * Entry.SIZE
        with when(task[Entry.WAITS] > 0):
            _wait_for(state, first)
        tiles = Atomic(Pointer.at(task[Entry.UNITS], i64)).load() * task[Entry.TILES_PER_UNIT]
        with when(is_open()):
            _work_on(state, worker, task, first.get(), tiles)
        first += tiles
        number += 1
    with when(worker.equals(0)):
        _wait_for(state, first)


def _wake_all(state: Pointer) -> None:
    for worker in loop(1, state[Shared.WORKERS]):
        seat = _seat(state, worker)
        with when(Atomic(seat + Seat.ASLEEP).exchange(0) > 0):
            call_address(state[Shared.WAKE], seat[Seat.LOCK])


@dataclass(frozen=True)
class Lead:
    """Open a run of some consecutive tasks, work as worker 0 until they are done, and close it."""

    def trace(self, tile: Value, frame: Frame) -> None:
        state = frame.pointer("state", i64)
        first, end = (frame.pointer("range", i64)[side] for side in (0, 1))
        Atomic(state + Shared.TASKS).exchange(frame.integer("tasks") + first * (8 * Entry.SIZE))
        Atomic(state + Shared.TASK_COUNT).exchange(end - first)
        Atomic(state + Shared.FIRST_TILE).exchange(Atomic(state + Shared.DONE).load())
        epoch = Atomic(state + Shared.EPOCH)
        opened = epoch.add(1) + 1
        _wake_all(state)
        _walk(state, constant(0, i64), opened)
        epoch.add(1)


@dataclass(frozen=True)
class Follow:
    """Be worker number `tile` until the pool closes."""

    def trace(self, tile: Value, frame: Frame) -> None:
        state = frame.pointer("state", i64)
        epoch, seat = Atomic(state + Shared.EPOCH), _seat(state, tile)
        asleep, seen, spins = Atomic(seat + Seat.ASLEEP), Var(0), Var(0)
        with while_(lambda: seen >= 0):
            now = epoch.load()
            with when(~now.equals(seen)):
                with when((now & 1) > 0):
                    _walk(state, tile, now)
                seen.set(now)
                spins.set(0)
            pause()
            spins += 1
            with when((spins % SPINS_BEFORE_YIELD).equals(0)):
                call_address(state[Shared.YIELD])
            with when(spins > SPINS_BEFORE_SLEEP):
                # Whoever clears the flag owes one wake; if that is this worker, nobody does.
                asleep.exchange(1)
                sleeps = Var(epoch.load().equals(seen))
                with when(~sleeps):
                    sleeps.set(asleep.exchange(0).equals(0))
                with when(sleeps):
                    call_address(state[Shared.WAIT], seat[Seat.LOCK], constant(1, i32))
                spins.set(0)


@dataclass(frozen=True)
class Dismiss:
    """Make every follower return."""

    def trace(self, tile: Value, frame: Frame) -> None:
        state = frame.pointer("state", i64)
        Atomic(state + Shared.EPOCH).exchange(-2)
        _wake_all(state)
