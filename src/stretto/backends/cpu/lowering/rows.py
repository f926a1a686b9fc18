"""Lowering the ops that take each row by itself."""

import math
from dataclasses import replace

import numpy as np

from stretto.backends.cpu.jobs import Buffer, Job, Operand
from stretto.backends.cpu.kernels import rows
from stretto.backends.cpu.kernels.sample import BlockMaxima, SampleRow, maxima_count
from stretto.backends.cpu.kernels.streams import BlendRow, MomentsRow, SinkhornRow
from stretto.backends.cpu.lowering.builder import Arguments, Builder, matmul_term, padded
from stretto.backends.layout.activations import BLOCK, FLOATS, RowLayout, blocks_in
from stretto.backends.layout.panels import panels_for
from stretto.graph import ops
from stretto.graph.attention import Rotations
from stretto.graph.encoding import ColumnLinear
from stretto.graph.ops import Op
from stretto.graph.streams import Blend, Moments, Sinkhorn
from stretto.jit.kernel import Kernel


def lower(builder: Builder, op: Op, layout: RowLayout) -> list[Job]:
    """The jobs that write the op's result in `layout`."""
    tables = builder.tables
    buffer = builder.buffer

    def by_row(kernel: Kernel, **arguments: Operand) -> list[Job]:
        return [builder.row_job(op, layout, kernel, **arguments)]

    kernel: Kernel
    match op:
        case ops.Linear() | ops.Elementwise() | ColumnLinear():
            arguments: Arguments = {}
            return [builder.formula_job(op, builder.term(op, arguments), layout, arguments)]
        case ops.HeadLinear():
            return _lower_head_linear(builder, op, layout)
        case ops.Norm():
            return [_lower_norm(builder, op, layout)]
        case ops.Slice():
            of_x = rows.HeadSlice("x", op.x.width // op.heads, op.size)
            kernel = rows.SpliceRow(op.heads, (of_x,), layout)
            return by_row(kernel, x=buffer(op.x), firstx=op.first)
        case ops.Concat():
            sizes = {"x": op.x.width // op.heads, "y": op.y.width // op.heads}
            both = tuple(rows.HeadSlice(name, size, size) for name, size in sizes.items())
            kernel = rows.SpliceRow(op.heads, both, layout)
            return by_row(kernel, x=buffer(op.x), y=buffer(op.y), firstx=0, firsty=0)
        case Blend():
            kernel = BlendRow(op.heads, op.results, op.parts, op.columns, layout)
            if not isinstance(op.weights, Op):
                return by_row(kernel, x=buffer(op.x), weights=padded(op.weights), stride=0)
            stride = FLOATS.stride(op.weights.width)
            return by_row(kernel, x=buffer(op.x), weights=buffer(op.weights), stride=stride)
        case Moments():
            return by_row(MomentsRow(op.x.width, layout), x=buffer(op.x))
        case Sinkhorn():
            kernel = SinkhornRow(op.size, op.rounds, op.epsilon, layout)
            return by_row(kernel, logits=buffer(op.logits))
        case ops.Embed():
            return by_row(_embed_kernel(builder, op), tokens=tables.ids(op), table=op.table)
        case Rotations():
            turns = op.frequencies.astype(np.float64) / math.tau
            kernel = rows.RotationsRow(
                len(turns), op.magnitude, op.growth, op.period, op.group, op.growth_offset
            )
            return by_row(kernel, positions=tables.positions, turns=turns)
        case ops.GatherRows():
            kernel = rows.GatherRow(op.width, layout)
            return by_row(kernel, x=buffer(op.x), rows=tables.logits_indices)
        case ops.Overlay():
            out = buffer(op)
            arguments = {"x": buffer(op.y), "rows": tables.logits_indices, "out": out}
            logits_rows = tables.row_count(only_logits_rows=True)
            scatter = Job(rows.ScatterRow(op.width), arguments, out, logits_rows)
            return [copy(builder, op.x, op), scatter]
        case ops.Sample():
            return _lower_sample(builder, op, layout)
    raise NotImplementedError(f"the CPU back end has no kernel for {op!r}")


def copy(builder: Builder, source: Op, destination: Op) -> Job:
    """A job that makes the result of `source` that of `destination` too."""
    kernel = rows.GatherRow(source.width, FLOATS)
    x = builder.buffer(source)
    return builder.row_job(destination, FLOATS, kernel, x=x, rows=builder.every_row())


def _lower_norm(builder: Builder, op: ops.Norm, layout: RowLayout) -> Job:
    size = len(op.weight)
    arguments: Arguments = {"x": builder.buffer(op.x), "weight": padded(op.weight)}
    if size != op.width:
        by_head = rows.NormHeads(op.width // size, size, op.epsilon, layout, op.is_centred)
        return builder.row_job(op, layout, by_head, **arguments)
    if op.bias is not None:
        arguments["bias"] = padded(op.bias)
    kernel = rows.NormRow(size, op.epsilon, layout, op.is_centred, op.bias is not None)
    arguments |= {"rows": builder.row_count(op), "tiles": kernel.tiles}
    job = builder.row_job(op, layout, kernel, **arguments)
    return replace(job, units=builder.row_count(op, kernel.tiles), tiles_per_unit=kernel.tiles)


def _lower_sample(builder: Builder, op: ops.Sample, layout: RowLayout) -> list[Job]:
    vocab_size = op.logits.width
    logits = builder.buffer(op.logits)
    maxima = Buffer(builder.max_rows(op) * FLOATS.stride(maxima_count(vocab_size)))
    scan = BlockMaxima(vocab_size)
    arguments: Arguments = {"logits": logits, "maxima": maxima, "sampling": builder.tables.sampling}
    return [
        Job(scan, {"logits": logits, "out": maxima}, maxima, builder.row_count(op), scan.tiles),
        builder.row_job(op, layout, SampleRow(vocab_size), **arguments),
    ]


def _embed_kernel(builder: Builder, op: ops.Embed) -> rows.EmbedRow:
    if isinstance(op, ops.PositionEmbed):
        op.check_covers(builder.limits)
    return rows.EmbedRow(panels_for(op.table.format, builder.target), op.table.columns, op.heads)


def lower_lazy_embed(builder: Builder, op: ops.Embed) -> tuple[Job, Buffer]:
    """For a table that stays in its file: the job, and the small table that it reads instead.

    Before each step, the host loads the step's rows into that table, in the step's order.
    """
    kernel = _embed_kernel(builder, op)
    count = builder.limits.rows * op.heads
    table = Buffer(blocks_in(count) * kernel.panels.panel_bytes(op.table.columns), lasting=True)
    tokens = np.arange(count, dtype=np.int32)
    return builder.row_job(op, FLOATS, kernel, tokens=tokens, table=table), table


def _lower_head_linear(builder: Builder, op: ops.HeadLinear, layout: RowLayout) -> list[Job]:
    """A batched matmul, in which each head of the input has a matrix of its own."""
    heads = len(op.weights)
    matrix = op.weights[0]
    shape = builder.matmul_shape(matrix, heads)
    panels_per_head = blocks_in(matrix.rows)
    arguments: Arguments = {}
    x = builder.buffer(op.x, shape.panels.activations)
    term = matmul_term(x, op.weights, shape, arguments, panels_per_head)
    if matrix.rows % BLOCK == 0:
        return [builder.formula_job(op, term, layout, arguments)]

    # Each head's result fills whole blocks, so the gaps are closed afterwards.
    padded_head = panels_per_head * BLOCK
    width = heads * padded_head
    with_gaps = Buffer(builder.max_rows(op) * FLOATS.stride(width))
    close_gaps = rows.SpliceRow(heads, (rows.HeadSlice("x", padded_head, matrix.rows),), layout)
    return [
        builder.formula_job_into(with_gaps, op, width, term, FLOATS, arguments),
        builder.row_job(op, layout, close_gaps, x=with_gaps, firstx=0),
    ]
