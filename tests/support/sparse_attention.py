"""The ops of sparse attention, and their check on any back end."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from stretto.backends.reference import ReferenceProgram
from stretto.graph.ops import Input
from stretto.graph.program import Graph
from stretto.graph.recurrent import Pooling
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.graph.streams import Blend, Moments, Sinkhorn
from tests.support.programs import limits_for, span

PARENTS = [-1, 0, 0, 2, 1, 3, 5, 4, 6]


def check_against_the_definition(y, make_program, rng):
    """Its inputs are whole numbers, whose sums are exact in any order, and often tie."""
    given = {str(op): op for op in Graph({"y": y}).ops if isinstance(op, Input)}
    graph = Graph({"y": y}, given)
    limits = limits_for(graph, 150, 170, sequences=2, tree_rows=20)
    steps = [
        [span(limits, [0] * 150)],
        [span(limits, [0] * 5, sequence=1), span(limits, [0], 150)],
        [span(limits, [0] * 9, at, n, parents=PARENTS) for n, at in ((1, 5), (0, 151))],
        [span(limits, [0] * 3, 156), span(limits, [0], 9, sequence=1)],
    ]
    with closing(make_program(graph, limits)) as ours:
        reference = ReferenceProgram(graph, limits)
        for step in steps:
            rows = sum(len(each.tokens) for each in step)
            inputs = {
                n: rng.integers(-2, 3, (rows, op.width)).astype("f4") for n, op in given.items()
            }
            actual, expected = (program.run(step, inputs)["y"] for program in (ours, reference))
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
            for program in (ours, reference) if step[0].parents else ():
                program.commit({0: 7, 1: 8})


def choices():
    for heads, size, period, budget in ((1, 7, 1, 3), (4, 128, 4, 5), (19, 12, 3, 40)):
        weights = None if heads == 4 else Input(heads)
        yield TopKIndexer(Input(heads * size), Entries(Input(size), period), budget, weights)


def attentions(rng):
    for heads, cache_heads, size, parts, window, period, budget, is_summary in (
        (24, 2, 40, 2, None, 4, 11, False),
        (19, 1, 33, 1, 37, 4, 6, True),
        (3, 1, 5, 1, 9, 50, 0, True),
        (2, 2, 16, 2, None, 0, 0, False),
    ):
        width = parts * cache_heads * size
        yield SparseAttention(
            Input(heads * size),
            Entries(Input(width), window=window),
            cache_heads,
            size,
            0.5 * size**-0.5,
            TopKIndexer(Input(4), Entries(Input(4), period), budget) if budget else None,
            Entries(Input(width), period) if is_summary else None,
            rng.uniform(-1, 3, heads).astype(np.float32) if is_summary else None,
        )


def row_ops(rng):
    for width, period, overlaps in ((6, 3, False), (40, 4, True), (64, 50, False)):
        bias = rng.standard_normal((period, width)).astype(np.float32)
        yield Pooling(Input(width), Input(width), bias, overlaps)
    for size, rounds in ((1, 1), (4, 20), (7, 2)):
        yield Sinkhorn(Input(size * size), rounds, 0.01)
    for width in (1, 37, 600):
        yield Moments(Input(width) + 0.5)
    blend = Blend(Input(2 * 4 * 3), Input(2 * 3 * 37), parts=3, heads=2)
    yield blend + replace(blend, weights=np.arange(24, dtype=np.float32))
