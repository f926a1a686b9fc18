"""Lowering the ops of encoders."""

from stretto.backends.cpu.jobs import Job
from stretto.backends.cpu.kernels.encoding import AttendWithinSpan, MeanRows, MergeGroup
from stretto.backends.cpu.lowering.builder import Arguments, Builder
from stretto.backends.layout.activations import RowLayout
from stretto.graph.encoding import MeanPool, MergeRows, SpanAttention


def lower_span_attention(builder: Builder, op: SpanAttention, layout: RowLayout) -> Job:
    blocks = builder.tables.query_blocks(builder.target.float_tile.columns)
    kernel = AttendWithinSpan(
        heads=op.heads,
        kv_heads=op.kv_heads,
        key_size=op.key_size,
        value_size=op.value_size,
        scale=op.scale,
        rows_before=op.rows_before,
        rows_after=op.rows_after,
        out_layout=layout,
    )
    out = builder.buffer(op, layout)
    arguments: Arguments = {
        "queries": builder.buffer(op.queries),
        "keys": builder.buffer(op.keys),
        "values": builder.buffer(op.values),
        "blocks": blocks.records,
        "block_count": blocks.count,
        "out": out,
    }
    return Job(kernel, arguments, out, blocks.count, op.heads)


def lower_mean_pool(builder: Builder, op: MeanPool, layout: RowLayout) -> Job:
    tables = builder.tables
    # The kernel finds a span's first row from a position, and this table checks that it can.
    tables.query_blocks(builder.target.float_tile.columns)
    return builder.row_job(
        op,
        layout,
        MeanRows(op.width, layout),
        x=builder.buffer(op.x),
        rows=tables.logits_indices,
        positions=tables.positions,
    )


def lower_merge_rows(builder: Builder, op: MergeRows, layout: RowLayout) -> Job:
    kernel = MergeGroup(op.x.width, op.count, op.averages, layout)
    rows = builder.tables.logits_indices
    return builder.row_job(op, layout, kernel, x=builder.buffer(op.x), rows=rows)
