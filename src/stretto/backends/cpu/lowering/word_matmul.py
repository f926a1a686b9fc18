"""Lowering a matmul that is computed on 16-bit integers."""

from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.kernels.word_matmul import (
    GROUP,
    RECORD_WORDS,
    ROWS_PER_TILE,
    RoundRows,
    WordMatmul,
)
from stretto.backends.cpu.lowering.builder import Arguments, Builder
from stretto.backends.layout.activations import RowLayout, blocks_in
from stretto.backends.layout.panels import FloatPanels, panels_for
from stretto.graph.ops import Linear
from stretto.jit.values import i32


def lower_word_matmul(builder: Builder, op: Linear, layout: RowLayout) -> list[Job]:
    """The job that rounds the activations, and the job that multiplies."""
    panels = panels_for(op.weight.format, builder.target)
    assert isinstance(panels, FloatPanels)
    features = op.x.width
    pass_rows = builder.target.float_tile.rows
    group_words = -(-builder.max_rows(op) // pass_rows) * pass_rows * RECORD_WORDS
    records = Buffer(-(-features // GROUP) * group_words * i32.size)
    arguments: Arguments = {"x": builder.buffer(op.x), "out": records, "group_words": group_words}
    rounding = Job(RoundRows(features), arguments, records, builder.row_count(op))

    out = builder.buffer(op, layout)
    blocks = blocks_in(op.width)
    arguments = {
        "x": records,
        "weights": op.weight,
        "out": out,
        "stride": layout.stride(op.width),
        "features": features,
        "blocks": blocks,
        "rows": builder.row_count(op),
        "group_words": group_words,
    }
    units = builder.row_count(op, ROWS_PER_TILE)
    return [rounding, Job(WordMatmul(panels, layout), arguments, out, units, blocks)]
