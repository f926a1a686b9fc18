"""What this machine can do at best: read memory, and multiply bytes."""

import time
from dataclasses import dataclass

from stretto.base import machine
from stretto.jit import memory
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.module import target
from stretto.jit.pool import Pool, Task
from stretto.jit.primitives import CACHE_LINE, ByteDot, prefetch
from stretto.jit.targets import Target
from stretto.jit.values import Value, Var, constant, i32

_REGION_BYTES = 1 << 30  # far more than any cache holds
_TILE_BYTES = 1 << 20
_CHAINS, _DEPTH, _ROUNDS, _TILES_PER_THREAD = 12, 8, 10_000, 64


@dataclass(frozen=True)
class _Read:
    def trace(self, tile: Value, frame: Frame) -> None:
        start, step = frame.pointer("region") + tile * _TILE_BYTES, 4 * CACHE_LINE
        total = Var(constant(0, i32, step // 4))
        for offset in loop(0, _TILE_BYTES, step):
            prefetch(start + offset + 2048, step)
            total += (start + offset).cast(i32).load(0, total.lanes)
        frame.scratch(i32, total.lanes)[0] = total


@dataclass(frozen=True)
class _Multiply:
    """Independent chains of the target's dot product on 4-bit codes, its quickest kind."""

    def trace(self, tile: Value, frame: Frame) -> None:
        lanes = target().lanes
        data = frame.scratch(i32, _CHAINS * lanes + 1024)
        totals = [Var(constant(0, i32, lanes)) for _ in range(_CHAINS)]
        for turn in loop(_ROUNDS):
            operands = data + (turn & 7) * lanes
            dots = [ByteDot(4, total.get()) for total in totals]
            for step in range(_DEPTH):  # Like a tile of a product: 3 vectors against 4.
                loaded = [operands.load((7 * step + n) * lanes, lanes) for n in range(7)]
                for chain, dot in enumerate(dots):
                    dot.add(loaded[chain % 3], loaded[3 + chain // 3])
            for total, dot in zip(totals, dots, strict=True):
                total.set(dot.total())
        for chain, total in enumerate(totals):
            data[chain * lanes] = total


class MachineLimits:
    """Both vary from minute to minute on a shared machine, so measure them beside each run."""

    def __init__(self, target: Target, threads: int) -> None:
        size = min(_REGION_BYTES, machine.available_memory() // 4)
        self._region = memory.allocate(max(1, size // _TILE_BYTES) * _TILE_BYTES)
        self._region[:] = 1
        reading = Task(_Read(), {"region": self._region}, len(self._region) // _TILE_BYTES)
        self._reader = Pool([reading], threads, target)
        self._multiplier = Pool(
            [Task(_Multiply(), {}, _TILES_PER_THREAD * threads)], threads, target
        )
        self._operations = (
            _TILES_PER_THREAD * threads * _ROUNDS * _CHAINS * _DEPTH * 8 * target.lanes
        )

    def read_bandwidth(self) -> float:
        """Bytes a second."""
        return len(self._region) * _runs_per_second(self._reader)

    def int8_peak(self) -> float:
        """Operations a second; a product and its addition are two."""
        return self._operations * _runs_per_second(self._multiplier)

    def close(self) -> None:
        self._reader.close()
        self._multiplier.close()


def _runs_per_second(pool: Pool, seconds: float = 0.15) -> float:
    pool.run()
    start, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        pool.run()
        runs += 1
    return runs / elapsed
