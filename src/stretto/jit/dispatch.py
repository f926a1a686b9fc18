"""The native half of the thread pool: how workers walk a list of tasks and claim its tiles.

Tiles are numbered once and for all, across tasks and runs. A task's tiles are dealt into one
contiguous share for each worker, so that each streams its own stretch of memory. A share has a
cursor that only grows. A worker empties its own share and then the others', so an absent worker
delays nobody, and one that comes late finds every cursor past the tiles that it knew of.

A worker on an efficiency core has no share. It takes single tiles from shares that are still long,
so that it has finished by the time that their owners have, and nobody waits for it.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.jit.flow import call_address, loop, subroutine, when, while_
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, maximum, minimum
from stretto.jit.primitives import Atomic, pause
from stretto.jit.values import Index, Pointer, Value, Var, constant, i32, i64, select, u8

LINE = 16  # words between fields that different cores write; prefetchers fetch lines in pairs

# Each claim drains the memory pipeline, so a worker claims a quarter of what is left of a share.
# Claims shrink towards the end, which keeps the workers' finishing times close.
CLAIM_FRACTION = 4
MAX_TILES_PER_CLAIM = 16
SLOWNESS = 4  # A worker without a share may take up to this many times as long for a tile.
SPINS_BEFORE_YIELD = 2_000
SPINS_BEFORE_SLEEP = 40_000  # about a millisecond: longer than the gap between two steps

_CLOSED = -2  # the last epoch: negative, and even so that no run seems open


class PoolField(IntEnum):
    """Offsets, in 64-bit words, in the state that a pool's workers share."""

    EPOCH = 0  # odd while a run is open; negative once the pool has closed
    TASKS = auto()  # the address of the run's first task
    TASK_COUNT = auto()
    FIRST_TILE = auto()  # the number of the run's first tile
    WORKERS = auto()
    OWNERS = auto()  # how many of the workers, from the first on, have a share
    WAIT = auto()  # WAIT, WAKE and YIELD are addresses of the system's functions
    WAKE = auto()
    YIELD = auto()
    DONE = LINE  # tiles finished, ever
    SLOTS = 2 * LINE  # one for each worker


class SlotField(IntEnum):
    """Offsets, in 64-bit words, in the state of one worker."""

    CURSOR = 0  # the first tile of its share that nobody has claimed
    ASLEEP = LINE
    LOCK = auto()  # what it sleeps on
    SCRATCH = auto()  # the address of its scratch memory
    EPOCH = 2 * LINE  # of the run whose tasks it is reading, or 0
    SIZE = 3 * LINE


class TaskField(IntEnum):
    """Offsets, in 64-bit words, in one row of the task table. See `Task` for their meaning."""

    KERNEL = 0
    ARGUMENTS = auto()
    UNITS = auto()  # the address of a count
    TILES_PER_UNIT = auto()
    WAITS = auto()
    SIZE = auto()


def _slot(state: Pointer, worker: Index) -> Pointer:
    return state + PoolField.SLOTS + worker * SlotField.SIZE


def _wait_for(state: Pointer, tiles: Value) -> None:
    """Spin until the pool has finished this many tiles."""
    spins = Var(0)
    with while_(lambda: Atomic(state + PoolField.DONE).load() < tiles):
        pause()
        spins += 1
        with when(spins > SPINS_BEFORE_YIELD):  # Whoever holds the last tile may need this core.
            call_address(state[PoolField.YIELD])


def _work_on(state: Pointer, worker: Value, task: Pointer, first: Value, tiles: Value) -> None:
    """Claim and compute tiles of one task, whose numbers begin at `first`, until none is left."""
    owners = state[PoolField.OWNERS]
    is_slow = worker >= owners
    largest_claim = select(is_slow, 1, constant(MAX_TILES_PER_CLAIM, i64))
    tiles_to_leave = select(is_slow, SLOWNESS - 1, constant(0, i64))
    scratch = Pointer.at(_slot(state, worker)[SlotField.SCRATCH], u8)
    done = Atomic(state + PoolField.DONE)
    shares_visited = Var(0)
    with while_(lambda: (shares_visited < owners) & (done.load() < first + tiles)):
        owner = (worker + shares_visited) % owners
        low, high = (first + ceil_divide(tiles * n, owners) for n in (owner, owner + 1))
        limit = high - tiles_to_leave
        cursor = Atomic(_slot(state, owner) + SlotField.CURSOR)
        finished = Var(0)
        with when(low < limit):
            seen = Var(cursor.load())
            with while_(lambda: seen < limit):
                tile = maximum(seen, low)
                end = tile + minimum(ceil_divide(high - tile, CLAIM_FRACTION), largest_claim)
                with when(cursor.replace(seen, end)):
                    arguments = Pointer.at(task[TaskField.ARGUMENTS], i64)
                    for number in loop(tile - first, end - first):
                        call_address(task[TaskField.KERNEL], arguments, number, scratch)
                    finished += end - tile
                seen.set(cursor.load())
        with when(finished > 0):
            done.add(finished)
        shares_visited += 1


@subroutine
def _walk(state: Pointer, worker: Value, epoch: Value) -> None:
    """Work through the run of `epoch`. What was read counts only if that run was still open."""

    def is_open() -> Value:
        return Atomic(state + PoolField.EPOCH).load().equals(epoch)

    tasks = Pointer.at(Atomic(state + PoolField.TASKS).load(), i64)
    count = Atomic(state + PoolField.TASK_COUNT).load()
    first = Var(Atomic(state + PoolField.FIRST_TILE).load())
    number = Var(0)
    with while_(lambda: (number < count) & is_open()):
        task = tasks + number * TaskField.SIZE
        with when(task[TaskField.WAITS] > 0):
            _wait_for(state, first)
        units = Atomic(Pointer.at(task[TaskField.UNITS], i64)).load()
        tiles = units * task[TaskField.TILES_PER_UNIT]
        with when(is_open()):
            _work_on(state, worker, task, first.get(), tiles)
        first += tiles
        number += 1
    with when(worker.equals(0)):
        _wait_for(state, first)


def _wake_all(state: Pointer) -> None:
    for worker in loop(1, state[PoolField.WORKERS]):
        slot = _slot(state, worker)
        with when(Atomic(slot + SlotField.ASLEEP).exchange(0) > 0):
            call_address(state[PoolField.WAKE], slot[SlotField.LOCK])


@dataclass(frozen=True)
class RunMain:
    """Open a run of some consecutive tasks, work as worker 0 until they are done, and close it."""

    def trace(self, tile: Value, frame: Frame) -> None:
        state = frame.pointer("state", i64)
        first, end = (frame.pointer("range", i64)[side] for side in (0, 1))
        first_task = frame.integer("tasks") + first * (i64.size * TaskField.SIZE)
        Atomic(state + PoolField.TASKS).exchange(first_task)
        Atomic(state + PoolField.TASK_COUNT).exchange(end - first)
        Atomic(state + PoolField.FIRST_TILE).exchange(Atomic(state + PoolField.DONE).load())
        epoch = Atomic(state + PoolField.EPOCH)
        opened = epoch.add(1) + 1
        _wake_all(state)
        _walk(state, constant(0, i64), opened)
        epoch.add(1)


@dataclass(frozen=True)
class RunWorker:
    """Be worker number `tile` until the pool closes: join each run, spin, and at last sleep."""

    def trace(self, tile: Value, frame: Frame) -> None:
        state = frame.pointer("state", i64)
        epoch = Atomic(state + PoolField.EPOCH)
        slot = _slot(state, tile)
        asleep = Atomic(slot + SlotField.ASLEEP)
        reading = Atomic(slot + SlotField.EPOCH)
        seen = Var(0)
        spins = Var(0)
        with while_(lambda: seen >= 0):
            now = epoch.load()
            with when(~now.equals(seen)):
                with when((now & 1) > 0):
                    # Whoever frees a task list either sees this mark and waits, or has closed
                    # the run before it, and then `_walk` reads no task.
                    reading.exchange(now)
                    _walk(state, tile, now)
                    reading.exchange(0)
                seen.set(now)
                spins.set(0)
            pause()
            spins += 1
            with when((spins % SPINS_BEFORE_YIELD).equals(0)):
                call_address(state[PoolField.YIELD])
            with when(spins > SPINS_BEFORE_SLEEP):
                # Whoever clears the flag owes one wake; if that is this worker, nobody does.
                asleep.exchange(1)
                sleeps = Var(epoch.load().equals(seen))
                with when(~sleeps):
                    sleeps.set(asleep.exchange(0).equals(0))
                with when(sleeps):
                    call_address(state[PoolField.WAIT], slot[SlotField.LOCK], constant(1, i32))
                spins.set(0)


@dataclass(frozen=True)
class Shutdown:
    """Make every worker return."""

    def trace(self, tile: Value, frame: Frame) -> None:
        state = frame.pointer("state", i64)
        Atomic(state + PoolField.EPOCH).exchange(_CLOSED)
        _wake_all(state)
