"""Lowering `Shrink`. The other half of an adapter is a term of a formula; see `Builder.term`."""

import numpy as np

from stretto.backends.cpu.jobs import Job
from stretto.backends.cpu.kernels.adapters import ROWS_PER_TILE, ShrinkRows
from stretto.backends.cpu.lowering.builder import Arguments, Builder
from stretto.backends.layout.activations import FLOATS
from stretto.formats.model_file import Stack
from stretto.graph.adapters import RANK_GROUP, Shrink


def lower_shrink(builder: Builder, op: Shrink) -> Job:
    groups = len(op.owners)
    out = builder.buffer(op)
    arguments: Arguments = {
        "x": builder.buffer(op.x),
        # As the panels of each group's transpose, the inputs are the lanes.
        "down": Stack(op.down, groups, 0, RANK_GROUP, is_transposed=True),
        "groups": groups,
        "owners": np.array(op.owners, np.int32),
        "scales": builder.buffer(op.scales),
        "scales_stride": FLOATS.stride(op.scales.width),
        "rows": builder.row_count(op),
        "out": out,
        "out_stride": FLOATS.stride(op.width),
    }
    units = builder.row_count(op, ROWS_PER_TILE)
    return Job(ShrinkRows(op.x.width), arguments, out, units, groups)
