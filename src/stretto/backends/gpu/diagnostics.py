"""Checking a GPU against the CPU and timing its matmuls, on random weights.

`--device auto` runs the check before it trusts a GPU, and `stretto gpu` runs both.
"""

import math
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.gpu.backend import gpu_backend_of
from stretto.backends.gpu.program import GpuProgram
from stretto.backends.interface import Device, LoadOptions, Stage
from stretto.backends.residency import RESIDENT, Residency
from stretto.formats.blocks import FloatFormat, WeightFormat
from stretto.formats.held_file import HeldFile
from stretto.formats.model_file import Tensor
from stretto.formats.weights import FORMATS
from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.cache_kinds import FULL, CacheKind
from stretto.graph.ops import Elementwise, Embed, Input, Linear, Norm, Sample
from stretto.graph.program import Graph, gather_logits_rows
from stretto.graph.sampling import SamplingParams, Slot, sample
from stretto.graph.step import Limits, Span
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import Target

# The largest relative error of the logits that passes. It is this wide because the CPU quantises
# activations to 8 bits and a GPU does not.
TOLERANCE = 0.03

_HIDDEN_SIZE = 256
_HEAD_SIZE = 64
_PROMPT_ROWS = 40  # enough for the prefill kernels, and for a second page
_CANDIDATE_BLOCKS = 25_600
_ROWS_PER_WRITE = 1024
_TIMED_COLUMNS = 4096


def random_matrix(folder: Path, format: WeightFormat, rows: int, columns: int) -> Tensor:
    """Write a matrix of random blocks to a file in `folder`. Its values are of the order of 1."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (_CANDIDATE_BLOCKS, format.size), np.uint8)
    with np.errstate(all="ignore"):  # Random bytes include infinite and NaN scales.
        peaks = abs(format.dequantise(blocks).reshape(len(blocks), -1)).max(axis=1)
    lowest_peak = 0.01 if isinstance(format, FloatFormat) else 0.3
    blocks = blocks[(peaks > lowest_peak) & (peaks < 3)]

    path = folder / f"{format.name}-{rows}-{columns}"
    with suppress(FileExistsError), path.open("xb") as file:  # The same name has the same bytes.
        for first in range(0, rows, _ROWS_PER_WRITE):
            count = min(rows - first, _ROWS_PER_WRITE) * columns // format.length
            file.write(blocks[rng.integers(0, len(blocks), count)].tobytes())
    return Tensor(format.name, (rows, columns), format, HeldFile(path), 0)


@contextmanager
def load(
    device: Device, graph: Graph, limits: Limits, target: Target, residency: Residency = RESIDENT
) -> Iterator[GpuProgram]:
    """Load a graph that belongs to no model."""
    stages = [Stage(graph, limits, residency, device)]
    with (
        closing(ThreadPool(device.threads)) as pool,
        gpu_backend_of(device).load(stages, LoadOptions(target, pool)) as (program,),
    ):
        yield program


def _one_layer_model(table: Tensor) -> Graph:
    """A model with the usual ops. All of its matrices are overlapping slices of `table`."""
    x = Norm(Embed(table), np.full(_HIDDEN_SIZE, _HIDDEN_SIZE**-0.5, np.float32), 1e-6)
    angles = Rotations(100.0 ** -np.linspace(0, 1, _HEAD_SIZE // 2))
    q, k, v = (Linear(x, table.slice(first, _HIDDEN_SIZE)) for first in (0, 32, 64))
    queries = Rope(q, angles, _HEAD_SIZE, False)
    keys = Rope(k, angles, _HEAD_SIZE, False)
    attended = Attention(queries, KeyValues(keys, v, _HIDDEN_SIZE // _HEAD_SIZE), 0.02)
    y = Elementwise("swiglu", attended, Linear(x, table.slice(96, _HIDDEN_SIZE)))
    logits = gather_logits_rows(Linear(y, table))
    return Graph({"logits": logits, "sample": Sample(logits)})


def deviation(device: Device, target: Target, format: WeightFormat) -> float:
    """The relative error of the GPU's logits: the worse of a prefill step and a decode step.

    It is infinite if a logit is not finite, or if the GPU samples the wrong token.
    """
    limits = Limits(_PROMPT_ROWS, 1, 64, {FULL: 2})
    params = SamplingParams(top_k=9, temperature=1, key=1)
    pages: dict[CacheKind, list[int]] = {FULL: [1, 0]}
    prefill = [Span(range(_PROMPT_ROWS), 0, pages, {_PROMPT_ROWS - 1: params})]
    decode = [Span([7], _PROMPT_ROWS, pages, {0: params})]

    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        table = random_matrix(Path(folder), format, 2 * _HIDDEN_SIZE, _HIDDEN_SIZE)
        graph = _one_layer_model(table)
        with (
            load(device, graph, limits, target) as gpu,
            closing(ThreadPool(1)) as pool,
            closing(CpuProgram(graph, limits, target, pool)) as cpu,
        ):
            for step in (prefill, decode):
                outputs = gpu.run(step)
                logits = outputs["logits"]
                expected = cpu.run(step)["logits"]
                error = float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
                expected_token = sample(logits[0], params)[Slot.TOKEN]
                if not math.isfinite(error) or outputs["sample"][0, Slot.TOKEN] != expected_token:
                    return math.inf
                worst = max(worst, error)
    return worst


def keeps_bits(device: Device, target: Target) -> bool:
    """Whether a prompt's logits have the same bits in one step, in chunks, and row by row."""
    limits = Limits(_PROMPT_ROWS, _PROMPT_ROWS, 64, {FULL: 2})
    pages: dict[CacheKind, list[int]] = {FULL: [1, 0]}

    def logits_in_chunks(program: GpuProgram, rows: int) -> bytes:
        sampled = dict.fromkeys(range(rows), SamplingParams())
        starts = range(0, _PROMPT_ROWS, rows)
        steps = ([Span(range(start, start + rows), start, pages, sampled)] for start in starts)
        return b"".join(program.run(step)["logits"].tobytes() for step in steps)

    def is_invariant(format: WeightFormat) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            table = random_matrix(Path(folder), format, 2 * _HIDDEN_SIZE, _HIDDEN_SIZE)
            with load(device, _one_layer_model(table), limits, target) as program:
                return len({logits_in_chunks(program, rows) for rows in (_PROMPT_ROWS, 5, 1)}) == 1

    return is_invariant(FORMATS["Q4_0"]) and is_invariant(FORMATS["F16"])


def timed_bytes(device: Device) -> int:
    """How much memory a timing reads: more than any GPU's cache holds, where there is room."""
    wanted_bytes = 2 << 20 if device.is_emulated else 512 << 20
    affordable = min(device.memory // 32, device.max_buffer_bytes or device.memory)
    return max(min(wanted_bytes, affordable), 1 << 20)


class MatmulSpeeds(NamedTuple):
    """The measured speeds of one weight format's matmul kernels."""

    bytes_per_second: float  # of weights, for one row, as in decode
    operations_per_second: float  # for many rows, as in prefill


def matmul_speeds(device: Device, target: Target, format: WeightFormat) -> MatmulSpeeds:
    """Time the matmul kernels of one weight format."""
    row_bytes = _TIMED_COLUMNS // format.length * format.size
    height = max(timed_bytes(device) // row_bytes // 64, 1) * 64
    batch = 64 if device.is_emulated else 256

    def seconds(program: GpuProgram, rows: int) -> float:
        step = [Span([0] * rows, 0, {}, {})]
        inputs = {"x": np.ones((rows, _TIMED_COLUMNS), np.float32)}
        return statistics.median(program.profile(step, inputs)[0].seconds for _ in range(3))

    with tempfile.TemporaryDirectory() as folder:
        matrix = random_matrix(Path(folder), format, height, _TIMED_COLUMNS)
        x = Input(_TIMED_COLUMNS)
        graph = Graph({"y": Linear(x, matrix)}, {"x": x})
        with load(device, graph, Limits(batch, 1, batch, {}), target) as program:
            return MatmulSpeeds(
                matrix.size / seconds(program, 1),
                2 * batch * height * _TIMED_COLUMNS / seconds(program, batch),
            )
