"""What this machine can do at best: read memory, and multiply bytes."""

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
_TILE_BYTES = 1 << 20
_DEPTH, _ROUNDS, _TILES_PER_THREAD = 8, 10_000, 64


@dataclass(frozen=True)
class _Read:
    def trace(self, tile: Value, frame: Frame) -> None:
        """A core reads two streams faster than one."""
        start, step = frame.pointer("region") + tile * _TILE_BYTES, 2 * CACHE_LINE
        total, half = Var(constant(0, i32, step // 4)), _TILE_BYTES // 2
        for offset in loop(0, half, step):
            for at in (start + offset, start + half + offset):
                prefetch(at + target().prefetch_distance // 2, step)
                total += at.cast(i32).load(0, total.lanes)
        frame.scratch(i32, total.lanes)[0] = total


@dataclass(frozen=True)
class _Multiply:
    """A product's register tile on 4-bit codes, the quickest kind, without scales or streaming."""

    def trace(self, tile: Value, frame: Frame) -> None:
        shape = target().integer_tile
        data = frame.scratch(i32, (8 + _DEPTH + shape.rows) * shape.columns)
        totals = [Var(constant(0, i32, shape.columns)) for _ in range(shape.rows)]
        for turn in loop(_ROUNDS):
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
    """Both vary from minute to minute on a shared machine, so measure them beside each run."""

    def __init__(self, target: Target, threads: int) -> None:
        size = min(_REGION_BYTES, machine.available_memory() // 4)
        self._region = memory.allocate(max(1, size // _TILE_BYTES) * _TILE_BYTES)
        self._region[:] = 1
        reading = Task(_Read(), {"region": self._region}, len(self._region) // _TILE_BYTES)
        self._pool = ThreadPool(threads)
        self._reader = TaskList(self._pool, [reading], target)
        self._multiplier = TaskList(
            self._pool, [Task(_Multiply(), {}, _TILES_PER_THREAD * threads)], target
        )
        sums = target.integer_tile.rows * target.integer_tile.columns
        self._operations = _TILES_PER_THREAD * threads * _ROUNDS * _DEPTH * 8 * sums

    def read_bandwidth(self) -> float:
        """Bytes a second."""
        return len(self._region) * _runs_per_second(self._reader)

    def peak(self) -> float:
        """Operations on bytes a second; a product and its addition are two."""
        return self._operations * _runs_per_second(self._multiplier)

    def close(self) -> None:
        self._reader.close()
        self._multiplier.close()
        self._pool.close()


def _runs_per_second(tasks: TaskList, seconds: float = 0.15) -> float:
    tasks.run()
    start, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        tasks.run()
        runs += 1
    return runs / elapsed
