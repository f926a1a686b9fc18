"""What a card can do at best: the driver's own copy, and kernels that only read or multiply."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import xor

from stretto.backends.cuda.driver import Commands, CudaDriver
from stretto.backends.gpu.driver import Dispatch, Region
from stretto.jit.flow import when
from stretto.jit.nvptx import WIDEST_ACCESS, Parameter, PtxKernel
from stretto.jit.simt import WARP, Fragments, block_index, mma_bytes, steps, thread_index
from stretto.jit.values import Value, Var, constant, i32, i64

_DATA = Parameter(0)
_SINK = Parameter(1, is_written=True)
_THREADS = 256
_LOADS = 8  # of a thread, all in flight together
_BYTES_PER_BLOCK = _THREADS * _LOADS * WIDEST_ACCESS
_CHAINS = 8  # of `mma` in a warp that do not wait for each other
_ROUNDS = 2048
_OPERATIONS_PER_ROUND = _THREADS // WARP * _CHAINS * 2 * 16 * 8 * 32  # of a block
_BLOCKS_PER_MULTIPROCESSOR = 4
_RUNS_PER_TIMING = 16
_TIMINGS = 7  # The first two, which load the kernel and capture a graph, do not reach the median.


def _keep_alive(values: list[Value]) -> None:
    """The data is all zeros, so nothing is stored, but the compiler cannot drop the work."""
    with when(reduce(xor, reduce(xor, values).split(1)).equals(1)):
        _SINK.pointer(i32)[0] = 1


@dataclass(frozen=True)
class OnlyRead:
    """Each block reads a stretch of the data."""

    threads = _THREADS

    def trace(self) -> None:
        start = _DATA.pointer() + block_index(0).to(i64) * _BYTES_PER_BLOCK
        words = (start + thread_index() * WIDEST_ACCESS).cast(i32)
        lanes = WIDEST_ACCESS // i32.size
        _keep_alive([words.load(number * _THREADS * lanes, lanes) for number in range(_LOADS)])


@dataclass(frozen=True)
class OnlyMultiply:
    """Each warp multiplies int8 tiles that stay in its registers."""

    rounds: int

    threads = _THREADS

    def trace(self) -> None:
        words = _DATA.pointer(i32).load(thread_index() * 8, 8).split(1)
        parts = [Fragments(*words[:3]), Fragments(*words[3:6])]
        chains = [Var(constant(2 * number, i32, 4)) for number in range(_CHAINS)]
        for _ in steps(0, self.rounds):
            for sums in chains:
                sums.set(mma_bytes(sums.get(), parts))
        _keep_alive([sums.get() for sums in chains])


class CudaLimits:
    """Times its work on buffers of `size` bytes. It closes the driver."""

    def __init__(self, driver: CudaDriver, size: int) -> None:
        self._driver = driver
        self._blocks = size // _BYTES_PER_BLOCK
        self._size = self._blocks * _BYTES_PER_BLOCK
        try:
            with driver.guarded():
                self._buffers = [driver.allocate(self._size) for _ in (_DATA, _SINK)]
        except BaseException:
            driver.close()
            raise

    def _runs_per_second(self, record: Callable[[Commands], None]) -> float:
        commands = Commands()
        for _ in range(_RUNS_PER_TIMING):
            record(commands)
        commands.fetch([Region(self._buffers[_SINK.number], 0, i32.size)])
        timings = []
        with self._driver.guarded():
            for _ in range(_TIMINGS):
                started = time.perf_counter()
                self._driver.submit(commands)()
                timings.append(time.perf_counter() - started)
        return _RUNS_PER_TIMING / statistics.median(timings)

    def _blocks_per_second(self, kernel: PtxKernel, blocks: int) -> float:
        with self._driver.guarded():
            prepared = self._driver.prepare(kernel, self._buffers.__getitem__)
        dispatch = Dispatch(*prepared, (blocks, 1, 1))
        return blocks * self._runs_per_second(lambda commands: commands.run([dispatch]))

    def read_bandwidth(self) -> float:
        return _BYTES_PER_BLOCK * self._blocks_per_second(OnlyRead(), self._blocks)

    def copy_bandwidth(self) -> float:
        source = Region(self._buffers[_DATA.number], 0, self._size)
        copy = self._buffers[_SINK.number]
        return 2 * self._size * self._runs_per_second(lambda commands: commands.copy(source, copy))

    def peak(self) -> float:
        blocks = _BLOCKS_PER_MULTIPROCESSOR * self._driver.card.multiprocessors
        return (
            _ROUNDS * _OPERATIONS_PER_ROUND * self._blocks_per_second(OnlyMultiply(_ROUNDS), blocks)
        )

    def close(self) -> None:
        self._driver.close()
