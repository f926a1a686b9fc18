"""Lowering matmuls, and choosing their kernel for a step."""

from collections.abc import Sequence
from typing import NamedTuple

from stretto.backends.cuda.kernels.matmul import Activations, DenseBatches, Matmul, Section
from stretto.backends.cuda.kernels.outputs import int8_row_bytes
from stretto.backends.cuda.kernels.stream import StreamMatmul
from stretto.backends.cuda.kernels.terms import Given
from stretto.backends.cuda.kernels.tiles import TileMatmul
from stretto.backends.cuda.lowering.builder import Builder, Job, JobBuilder
from stretto.backends.gpu.driver import Grid
from stretto.backends.gpu.tables import Shape
from stretto.backends.layout.activations import BLOCK
from stretto.backends.layout.panels import packed_size, panels_for
from stretto.formats.blocks import FloatFormat, WeightFormat
from stretto.graph import ops
from stretto.graph.ops import Op
from stretto.jit.nvptx import PtxKernel

STREAM_ROWS = (1, 4, 8)  # The driver compiles each size, so there are few.
_TILE_ROWS = 64
# Up to here, streaming the weights once for each 8 rows occupies more of a GPU than tiles would.
_MAX_STREAMED_ROWS = 32


class Fused(NamedTuple):
    """An op that is a pointwise function of one or two matmuls with one input and one format."""

    op: Op
    linears: list[ops.Linear]

    def merges_with(self, other: "Fused") -> bool:
        """Whether one kernel can compute both, as it does the queries, keys and values."""
        if len(self.linears) > 1 or len(other.linears) > 1:
            return False
        ours, theirs = self.linears[0], other.linears[0]
        formats = {ours.weight.format, theirs.weight.format}
        has_floats = any(isinstance(each, FloatFormat) for each in formats)
        return ours.x is theirs.x and not (has_floats and len(formats) > 1)


def activations(
    job: JobBuilder, x: Op, reader: Op, format: WeightFormat, heads: int = 1
) -> Activations:
    """Request a matmul's input in the form that weights of this format need."""
    builder = job.builder
    columns = x.width // heads
    if isinstance(format, FloatFormat):
        array = builder.result(x)
        return Activations(job.read(array), array.row_bytes, 4 * columns, columns)
    epsilon = None
    if heads == 1 and _is_rms_norm_of_rows(x) and x not in builder.graph.inputs.values():
        assert isinstance(x, ops.Norm)
        array = builder.int8(x.x, reader, x)
        epsilon = float(x.epsilon)
    else:
        array = builder.int8(x, reader)
    return Activations(job.read(array), array.row_bytes, int8_row_bytes(columns), columns, epsilon)


def _is_rms_norm_of_rows(op: Op) -> bool:
    return isinstance(op, ops.Norm) and len(op.weight) == op.width and not op.is_centred


def grid_of(kernel: StreamMatmul | TileMatmul, batches: int, heads: int = 1) -> Grid:
    return batches, kernel.matmul.run_ends(kernel.panels)[-1], heads


def _dense_job(
    job: JobBuilder, op: Op, x: Activations, sections: Sequence[Section], heads: int
) -> Job:
    matmul = Matmul(x, tuple(sections), DenseBatches(op.only_logits_rows))
    streams = [StreamMatmul(matmul, rows) for rows in STREAM_ROWS]
    is_float = isinstance(sections[0].panels.format, FloatFormat)
    for_many = streams[-1] if is_float else TileMatmul(matmul, _TILE_ROWS)

    def plan(shape: Shape) -> tuple[PtxKernel, Grid]:
        rows = shape.count(op.only_logits_rows)
        kernel = for_many
        if rows <= _MAX_STREAMED_ROWS:
            kernel = next((each for each in streams if rows <= each.rows), streams[-1])
        return kernel, grid_of(kernel, -(-rows // kernel.rows), heads)

    return job.job_with_plan(plan)


def linear(builder: Builder, parts: Sequence[Fused]) -> Job:
    """One job for results whose matmuls all have one input."""
    job = JobBuilder(builder)
    first = parts[0].linears[0]
    x = activations(job, first.x, first, first.weight.format)
    sections = []
    for op, linears in parts:
        for number, each in enumerate(linears):
            job.define(each, Given(number))
        panels = panels_for(linears[0].weight.format, builder.target)
        weights = tuple(job.read(builder.weights(each.weight)) for each in linears)
        value = job.computed_around(op, linears)
        sections.append(Section(panels, weights, 0, op.width, value, job.output(op)))
    return _dense_job(job, first, x, sections, heads=1)


def head_linear(builder: Builder, op: ops.HeadLinear) -> Job:
    """Multiply each head of a row by a matrix of its own."""
    job = JobBuilder(builder)
    matrix = op.weights[0]
    heads = len(op.weights)
    section = Section(
        panels_for(matrix.format, builder.target),
        (job.read(builder.weights(op.weights)),),
        packed_size(matrix, builder.target),
        matrix.rows,
        Given(0),
        job.output(op, has_whole_blocks=matrix.rows % BLOCK == 0),
    )
    return _dense_job(job, op, activations(job, op.x, op, matrix.format, heads), [section], heads)
