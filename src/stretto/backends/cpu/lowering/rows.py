"""Ops that take each row by itself."""

import math

import numpy as np

from stretto.backends.cpu.jobs import Buffer, Job, Operand
from stretto.backends.cpu.kernels import rows
from stretto.backends.cpu.kernels.matmul import Product
from stretto.backends.cpu.kernels.sample import SampleRow
from stretto.backends.cpu.kernels.streams import BlendRow, SinkhornRow
from stretto.backends.cpu.lowering.builder import Arguments, Builder, padded, times
from stretto.backends.layout.activations import BLOCK, FLOATS, RowLayout, blocks_in
from stretto.backends.layout.panels import panels_for
from stretto.graph import ops
from stretto.graph.attention import Rotations
from stretto.graph.ops import Op
from stretto.graph.streams import Blend, Sinkhorn
from stretto.jit.kernel import Kernel


def lower(builder: Builder, op: Op, form: RowLayout) -> list[Job]:
    tables, buffer = builder.tables, builder.buffer

    def by_row(kernel: Kernel, **arguments: Operand) -> list[Job]:
        return [builder.by_row(op, form, kernel, **arguments)]

    match op:
        case ops.Linear() | ops.Elementwise():
            arguments: Arguments = {}
            return [builder.evaluate(op, builder.term(op, arguments), form, arguments)]
        case ops.HeadLinear():
            return _head_linear(builder, op, form)
        case ops.Norm():
            size, given = len(op.weight), Arguments(x=buffer(op.x), weight=padded(op.weight))
            if size == op.width:
                return by_row(rows.NormRow(size, op.epsilon, form, op.is_centred), **given)
            return by_row(rows.NormHeads(op.width // size, size, op.epsilon, form), **given)
        case ops.Slice():
            stretch = rows.Stretch("x", op.x.width // op.heads, op.size)
            return by_row(
                rows.SpliceRow(op.heads, (stretch,), form), x=buffer(op.x), firstx=op.first
            )
        case ops.Concat():
            sizes = {"x": op.x.width // op.heads, "y": op.y.width // op.heads}
            both = tuple(rows.Stretch(name, size, size) for name, size in sizes.items())
            kernel = rows.SpliceRow(op.heads, both, form)
            return by_row(kernel, x=buffer(op.x), y=buffer(op.y), firstx=0, firsty=0)
        case Blend():
            blend = BlendRow(op.heads, op.results, op.parts, op.columns, form)
            if not isinstance(op.weights, Op):
                return by_row(blend, x=buffer(op.x), weights=padded(op.weights), stride=0)
            stride = FLOATS.stride(op.weights.width)
            return by_row(blend, x=buffer(op.x), weights=buffer(op.weights), stride=stride)
        case Sinkhorn():
            return by_row(
                SinkhornRow(op.size, op.rounds, op.epsilon, form), logits=buffer(op.logits)
            )
        case ops.Embed():
            layout = panels_for(op.table.format, builder.target)
            embed = rows.EmbedRow(layout, op.table.columns, op.heads)
            return by_row(embed, tokens=tables.ids(op), table=op.table)
        case Rotations():
            turns = op.frequencies.astype(np.float64) / math.tau
            rotations = rows.RotationsRow(len(turns), op.magnitude, op.growth, op.period, op.group)
            return by_row(rotations, positions=tables.positions, turns=turns)
        case ops.GatherRows():
            return by_row(rows.PickRow(op.width, form), x=buffer(op.x), rows=tables.wanted)
        case ops.Overlay():
            out = buffer(op)
            arguments = {"x": buffer(op.y), "rows": tables.wanted, "out": out}
            return [
                copy(builder, op.x, op),
                Job(rows.PlaceRow(op.width), arguments, out, tables.count(True)),
            ]
        case ops.Sample():
            sample = SampleRow(op.logits.width)
            return by_row(sample, logits=buffer(op.logits), sampling=tables.sampling)
    raise NotImplementedError(f"the CPU back end lacks {op!r}")


def copy(builder: Builder, x: Op, to: Op) -> Job:
    every = np.arange(builder.limits.rows, dtype=np.int32)
    return builder.by_row(
        to, FLOATS, rows.PickRow(x.width, FLOATS), x=builder.buffer(x), rows=every
    )


def lower_lazy(builder: Builder, op: ops.Embed) -> tuple[Job, Buffer]:
    """Each step's rows are read into a small table of their own, in the step's order."""
    layout, count = panels_for(op.table.format, builder.target), builder.limits.rows * op.heads
    table = Buffer(blocks_in(count) * layout.panel_bytes(op.table.columns), lasting=True)
    kernel, tokens = (
        rows.EmbedRow(layout, op.table.columns, op.heads),
        np.arange(count, dtype=np.int32),
    )
    return builder.by_row(op, FLOATS, kernel, tokens=tokens, table=table), table


def _head_linear(builder: Builder, op: ops.HeadLinear, form: RowLayout) -> list[Job]:
    heads, matrix, arguments = len(op.weights), op.weights[0], Arguments()
    product = Product(panels_for(matrix.format, builder.target), matrix.columns, heads)
    x, blocks = builder.buffer(op.x, product.layout.activations), blocks_in(matrix.rows)
    term = times(x, op.weights, product, arguments, blocks)
    if matrix.rows % BLOCK == 0:
        return [builder.evaluate(op, term, form, arguments)]
    # Each head's result fills whole blocks, so the gaps are closed afterwards.
    width = heads * blocks * BLOCK
    gapped = Buffer(builder.most_rows(op) * FLOATS.stride(width))
    kernel = rows.SpliceRow(heads, (rows.Stretch("x", blocks * BLOCK, matrix.rows),), form)
    return [
        builder.evaluate_into(gapped, op, width, term, FLOATS, arguments),
        builder.by_row(op, form, kernel, x=gapped, firstx=0),
    ]
