"""Dividing a dense model's heads and feed-forward columns among devices.

Each device runs every layer on its share. A block's last matrix is cut by columns, so its results
are parts of a sum, which the devices exchange.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from stretto.formats.model_file import Columns
from stretto.graph.attention import Attention, KeyValues, Rope
from stretto.graph.ops import AllReduce, Elementwise, GatherRows, Linear, Norm, Op
from stretto.graph.program import Graph

_COLUMNS = 32  # the least share of a feed-forward network


def _deal(units: int, weights: Sequence[float], owed: list[float]) -> list[int]:
    """Whole units for each device. What rounding denies one is owed to it in the next block."""
    counts = [0] * len(weights)
    for n, weight in enumerate(weights):
        owed[n] += units * weight / sum(weights)
    for _ in range(units):
        n = owed.index(max(owed))
        counts[n], owed[n] = counts[n] + 1, owed[n] - 1
    return counts


class _Share:
    def __init__(self) -> None:
        self.whole: dict[Op, Op] = {}  # what every device computes alike

    def part(self, op: Op, start: Fraction, stop: Fraction) -> Op:
        """The same share of the columns of an op within a block, and of all that lead to it."""
        first, end = int(op.width * start), int(op.width * stop)

        def inner(x: Op) -> Op:
            return self.part(x, start, stop)

        match op:
            case Linear():
                return Linear(self.whole[op.x], op.weight.slice(first, end - first))
            case Elementwise():
                y = op.y[first:end] if isinstance(op.y, np.ndarray) else op.y
                return Elementwise(op.function, inner(op.x), inner(y) if isinstance(y, Op) else y)
            case Norm() if first % len(op.weight) == end % len(op.weight) == 0:
                return replace(op, x=inner(op.x))
            case GatherRows():
                return GatherRows(inner(op.x))
            case Rope():
                return replace(op, x=inner(op.x), rotations=self.whole[op.rotations])
            case KeyValues() if isinstance(op.values, Op):
                heads = int(op.heads * (stop - start))
                return replace(op, keys=inner(op.keys), values=inner(op.values), heads=heads)
            case Attention() if op.sinks is None:
                return op.with_inputs(inner)
        raise ValueError(f"{op!r} cannot be divided")

    def sum_of(self, op: Linear, first: int, end: int) -> Op:
        if first < end:
            x = self.part(op.x, Fraction(first, op.x.width), Fraction(end, op.x.width))
            return AllReduce(Linear(x, Columns.of(op.weight, first, end)))
        opening = op.x
        while not isinstance(opening, Linear):
            opening = opening.inputs[0]
        zeros = self.whole[opening.x] * 0.0
        return AllReduce(
            zeros if zeros.only_logits_rows == op.only_logits_rows else GatherRows(zeros)
        )


def divide(graph: Graph, weights: Sequence[float]) -> list[Graph]:
    """The first device has the outputs. The others stop after their last exchange."""
    shares, owed = [_Share() for _ in weights], dict[type, list[float]]()
    for op in graph.ops:
        body = op.x if isinstance(op, Linear) else None
        body = body.x if isinstance(body, GatherRows) else body
        if not (isinstance(op, Linear) and isinstance(body, Attention | Elementwise)):
            for share in shares:
                share.whole[op] = op.with_inputs(share.whole.__getitem__)
            continue
        least = body.width // body.cache.heads if isinstance(body, Attention) else _COLUMNS
        unit, last = math.lcm(least, op.weight.format.length), op
        counts = _deal(
            -(-body.width // unit), weights, owed.setdefault(type(body), [0.0] * len(weights))
        )
        edges = [min(count * unit, body.width) for count in accumulate(counts, initial=0)]
        for share, (first, end) in zip(shares, pairwise(edges), strict=True):
            share.whole[op] = share.sum_of(op, first, end)
    outputs = {name: shares[0].whole[op] for name, op in graph.outputs.items()}
    return [Graph(outputs), *(Graph({"#last": share.whole[last]}) for share in shares[1:])]
