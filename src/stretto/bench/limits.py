"""The CPU's roofline: its memory bandwidth, and its peak rate of int8 arithmetic."""

import time
from dataclasses import dataclass

from stretto.base import machine
from stretto.jit import memory
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.module import target
from stretto.jit.pool import Task, TaskList, ThreadPool
from stretto.jit.primitives import CACHE_LINE, ByteDot, prefetch
from stretto.jit.targets import Target
from stretto.jit.values import Value, Var, constant, i32

_REGION_BYTES = 1 << 30  # far more than any cache holds
_STREAMS = 4
_TILE_BYTES = _STREAMS * (257 << 10)  # not a power of two, so that streams use different cache sets
_DEPTH = 8  # dot instructions for each accumulator in a round
_ROUNDS = 10_000  # in one tile of `_Multiply`
_TILES_PER_THREAD = 64
_OPERATIONS_PER_LANE = 8  # A dot instruction multiplies and adds four bytes in each lane.
_MEASURED_SECONDS = 0.15


@dataclass(frozen=True)
class _Read:
    """A kernel that sums a tile of memory, in several streams: a core reads those faster."""

    def trace(self, tile: Value, frame: Frame) -> None:
        start = frame.pointer("region") + tile * _TILE_BYTES
        step = 2 * CACHE_LINE
        stream_bytes = _TILE_BYTES // _STREAMS
        total = Var(constant(0, i32, step // 4))
        for offset in loop(0, stream_bytes, step):
            for address in (start + (offset + n * stream_bytes) for n in range(_STREAMS)):
                prefetch(address + target().prefetch_distance // _STREAMS, step)
                total += address.cast(i32).load(0, total.lanes)
        frame.scratch(i32, total.lanes)[0] = total


@dataclass(frozen=True)
class _Multiply:
    """A kernel that runs the register tile of the fastest matmul, that of 4-bit codes.

    It applies no scales, and its operands stay in the first-level cache.
    """

    def trace(self, tile: Value, frame: Frame) -> None:
        shape = target().integer_tile
        data = frame.scratch(i32, (8 + _DEPTH + shape.rows) * shape.columns)
        totals = [Var(constant(0, i32, shape.columns)) for _ in range(shape.rows)]
        for turn in loop(_ROUNDS):
            # The operands move with each round, so that their loads cannot leave the loop.
            operands = data + (turn & 7) * shape.columns
            dots = [ByteDot(4, total.get) for total in totals]
            for step in range(_DEPTH):
                codes = operands.load(step * shape.columns, shape.columns)
                for row, dot in enumerate(dots):
                    dot.add(codes, operands[row * _DEPTH + step])
            for total, dot in zip(totals, dots, strict=True):
                total.set(dot.total())
        for row, total in enumerate(totals):
            data[row * shape.columns] = total


class MachineLimits:
    """Measures the most that some threads can read and compute.

    On a shared machine both vary from minute to minute, so measure them beside each timed run.
    """

    def __init__(self, target: Target, threads: int) -> None:
        size = min(_REGION_BYTES, machine.available_memory() // 4)
        read_tiles = max(1, size // _TILE_BYTES)
        self._region = memory.allocate(read_tiles * _TILE_BYTES)
        self._region[:] = 1  # Untouched pages would all be the system's one page of zeros.
        multiply_tiles = _TILES_PER_THREAD * threads
        lanes = target.integer_tile.rows * target.integer_tile.columns
        self._operations = multiply_tiles * _ROUNDS * _DEPTH * lanes * _OPERATIONS_PER_LANE
        read = Task(_Read(), {"region": self._region}, read_tiles)
        multiply = Task(_Multiply(), {}, multiply_tiles)
        self._pool = ThreadPool(threads)
        self._reader = TaskList(self._pool, [read], target)
        self._multiplier = TaskList(self._pool, [multiply], target)

    def read_bandwidth(self) -> float:
        """Measure the bytes read in a second."""
        return len(self._region) * _runs_per_second(self._reader)

    def peak(self) -> float:
        """Measure the int8 operations in a second. A multiply-add counts as two."""
        return self._operations * _runs_per_second(self._multiplier)

    def close(self) -> None:
        self._reader.close()
        self._multiplier.close()
        self._pool.close()


def _runs_per_second(tasks: TaskList) -> float:
    tasks.run()  # to warm up
    start = time.perf_counter()
    runs = 0
    while (elapsed := time.perf_counter() - start) < _MEASURED_SECONDS:
        tasks.run()
        runs += 1
    return runs / elapsed
