"""Matmuls on random weights, for the tuner to time. They are the kernels that models run."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.kernels.formula import ROWS_PER_TILE, Formula, Matmul, Workers, tiling
from stretto.backends.cpu.kernels.matmul import MatmulShape
from stretto.backends.layout.activations import BLOCK, FLOATS, blocks_in
from stretto.backends.layout.panels import panels_for
from stretto.base import machine
from stretto.base.errors import StrettoError
from stretto.formats.weights import FORMATS
from stretto.jit import memory
from stretto.jit.kernel import Argument
from stretto.jit.pool import Task, TaskList, ThreadPool
from stretto.jit.targets import TARGETS, Target

_REGION_BYTES = 384 << 20  # of weights: more than the caches hold
_IN_FEATURES = 2048
_OUT_FEATURES = 4096
_NOISE_BYTES = 1 << 20  # that repeat throughout the region
# With these bits alone, any two bytes are a finite f16, and any four a finite f32.
_FINITE_BITS = 0xBF
_SCALE_BYTES = (0x38, 0x40)  # Any four bytes of this range are an f32 between 2**-15 and 1.


@dataclass(frozen=True)
class Workload:
    """A kind of step."""

    name: str
    rows: int
    matrices_per_thread: float  # in one sample, which then takes about 5 ms
    format: str = "Q4_K"


DECODE = Workload("1 row", 1, 16)
VERIFY = Workload("8 rows", 8, 6)
PREFILL = Workload("prefill", ROWS_PER_TILE, 0.5)


class Trials:
    """Holds the weights, thread pools and compiled tasks of all trials."""

    def __init__(self) -> None:
        if machine.available_memory() < 2 * _REGION_BYTES:
            raise StrettoError(f"tuning needs {2 * _REGION_BYTES >> 20} MiB of free memory")
        rng = np.random.default_rng(0)
        self._weights = memory.allocate(_REGION_BYTES)
        noise = rng.integers(0, 256, _NOISE_BYTES, np.uint8) & _FINITE_BITS
        self._weights.reshape(-1, _NOISE_BYTES)[:] = noise
        self._out = memory.allocate((ROWS_PER_TILE, FLOATS.stride(_OUT_FEATURES)))
        self._next_matrix = 0
        self._stack = ExitStack()
        self._pool = cache(lambda threads: self._stack.enter_context(closing(ThreadPool(threads))))
        self._tasks = cache(self._build)

    def prepare(self, workload: Workload, target: Target, threads: int) -> Callable[[], None]:
        """Wake the threads, and return what runs one sample on weights that no cache holds."""
        tasks, total = self._tasks(workload, target, threads)
        count = min(max(round(workload.matrices_per_thread * threads), 1), total)
        first = self._next_matrix if self._next_matrix + count <= total else 0
        self._next_matrix = first + count
        waker, _ = self._tasks(replace(workload, rows=1), target, threads)
        waker.run(total - 1)
        return partial(tasks.run, first, first + count)

    def result(self, workload: Workload, target: Target, threads: int) -> NDArray[np.uint8]:
        """The bytes of the first matrix's product."""
        self._out[:] = 0
        self._tasks(workload, target, threads)[0].run(0, 1)
        return self._out.copy()

    def close(self) -> None:
        self._stack.close()

    def _build(self, workload: Workload, target: Target, threads: int) -> tuple[TaskList, int]:
        """A task for each matrix that fits in the region, and their number."""
        shape = MatmulShape(panels_for(FORMATS[workload.format], target), _IN_FEATURES)
        term = Matmul("", shape)
        blocks = blocks_in(_OUT_FEATURES)
        matrix_bytes = blocks * shape.panel_bytes
        arguments: dict[str, Argument] = {
            "x": _random_activations(shape),
            "out": self._out,
            "stride": FLOATS.stride(_OUT_FEATURES),
            **tiling(term, blocks, Workers.of(self._pool(threads)), target),
            "rows": np.array([workload.rows], np.int64),
        }
        starts = range(0, _REGION_BYTES - matrix_bytes, matrix_bytes)
        kernel = Formula(term, FLOATS)
        tasks = [Task(kernel, {**arguments, "w": self._weights[at:]}, blocks) for at in starts]
        # Streams change only an argument, so one compilation serves every number of them.
        compiled_for = replace(target, streams=TARGETS[target.name].streams)
        task_list = TaskList(self._pool(threads), tasks, compiled_for)
        return self._stack.enter_context(closing(task_list)), len(tasks)


def _random_activations(shape: MatmulShape) -> NDArray[np.int8]:
    """Rows of random codes. The scales and sums after each block's codes are arbitrary too."""
    rng = np.random.default_rng(0)
    record_bytes = shape.panels.activations.block_bytes
    records = rng.integers(*_SCALE_BYTES, (ROWS_PER_TILE, blocks_in(_IN_FEATURES), record_bytes))
    records[..., :BLOCK] = rng.integers(-127, 128, records[..., :BLOCK].shape)
    rows = memory.allocate((ROWS_PER_TILE, shape.x_stride), np.int8)
    rows[:, : records[0].size] = records.reshape(ROWS_PER_TILE, -1)
    return rows
