"""Tensor parallelism: shards a dense model's attention heads and MLP columns among devices.

Each device runs every layer on its shard. The first matmuls of attention or of an MLP are split by
their outputs. The last is split by its inputs, so each device gets a partial sum, and an all-reduce
adds those up. Everything else is replicated.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from stretto.formats.model_file import Columns
from stretto.graph.adapters import LowRankLinear, Shrink
from stretto.graph.attention import Attention, KeyValues, Rope
from stretto.graph.ops import AllReduce, Elementwise, GatherRows, Linear, Norm, Op
from stretto.graph.program import Graph

_MLP_UNIT = 32  # An MLP's columns are given out in multiples of this.


def _apportion(units: int, weights: Sequence[float], owed: list[float]) -> list[int]:
    """Whole units for each device, by its weight. `owed` carries what rounding left over."""
    counts = [0] * len(weights)
    for device, weight in enumerate(weights):
        owed[device] += units * weight / sum(weights)
    for _ in range(units):
        device = owed.index(max(owed))
        counts[device] += 1
        owed[device] -= 1
    return counts


class _Shard:
    """Builds the graph of one device."""

    def __init__(self) -> None:
        # This shard's copy of each op whose whole result every device has.
        self.replicas: dict[Op, Op] = {}

    def part(self, op: Op, start: Fraction, stop: Fraction) -> Op:
        """A fraction of an op's columns, from the same fraction of the ops that lead to it."""
        first = int(op.width * start)
        end = int(op.width * stop)

        def part_of(x: Op) -> Op:
            return self.part(x, start, stop)

        match op:
            case LowRankLinear():
                return op.with_inputs(self.replicas.__getitem__).outputs(first, end - first)
            case Linear():
                return Linear(self.replicas[op.x], op.weight.slice(first, end - first))
            case Elementwise():
                x = part_of(op.x)
                y = op.y[first:end] if isinstance(op.y, np.ndarray) else op.y
                return Elementwise(op.function, x, part_of(y) if isinstance(y, Op) else y)
            case Norm() if first % len(op.weight) == end % len(op.weight) == 0:
                return replace(op, x=part_of(op.x))
            case GatherRows():
                return GatherRows(part_of(op.x))
            case Rope():
                return replace(op, x=part_of(op.x), rotations=self.replicas[op.rotations])
            case KeyValues() if isinstance(op.values, Op):
                heads = int(op.heads * (stop - start))
                return replace(op, keys=part_of(op.keys), values=part_of(op.values), heads=heads)
            case Attention() if op.sinks is None:
                return op.with_inputs(part_of)
        raise ValueError(f"{op!r} cannot be sharded")

    def all_reduce(self, op: Linear, first: int, end: int) -> Op:
        """The matmul's result, to which this shard adds the inputs from `first` to `end`."""
        if first < end:
            x = self.part(op.x, Fraction(first, op.x.width), Fraction(end, op.x.width))
            weight = Columns.of(op.weight, first, end)
            if isinstance(op, LowRankLinear):
                shrunk = self._shrunk_part(op.shrunk, x, first, end)
                return AllReduce(LowRankLinear(x, weight, shrunk, op.first, op.up))
            return AllReduce(Linear(x, weight))
        # A shard without columns must still take part, so it sends zeros.
        first_matmul = op.x
        while not isinstance(first_matmul, Linear):
            first_matmul = first_matmul.inputs[0]
        zeros = self.replicas[first_matmul.x] * 0.0
        if zeros.only_logits_rows != op.only_logits_rows:
            zeros = GatherRows(zeros)
        return AllReduce(zeros)

    def _shrunk_part(self, op: Op, x: Op, first: int, end: int) -> Op:
        """What the inputs from `first` to `end`, which are `x`, add to an adapter's `Shrink`."""
        assert isinstance(op, Shrink)
        return Shrink(x, self.replicas[op.scales], Columns.of(op.down, first, end), op.owners)


def _sharded_input(op: Linear) -> Attention | Elementwise | None:
    """The attention or the activation that the matmul projects back, if it ends such a branch."""
    x = op.x.x if isinstance(op.x, GatherRows) else op.x
    return x if isinstance(x, Attention | Elementwise) else None


def divide(graph: Graph, weights: Sequence[float]) -> list[Graph]:
    """A graph for each device, whose size goes by the device's weight.

    The first device has the outputs. The others stop after their last all-reduce.
    """
    shards = [_Shard() for _ in weights]
    owed = {kind: [0.0] * len(weights) for kind in (Attention, Elementwise)}
    last_reduced: list[
        Op
    ] = []  # Parallel branches end a layer with two, and neither needs the other.
    for op in graph.ops:
        source = _sharded_input(op) if isinstance(op, Linear) else None
        if source is None or not isinstance(op, Linear):
            for shard in shards:
                shard.replicas[op] = op.with_inputs(shard.replicas.__getitem__)
            continue
        # A shard takes whole KV heads with their queries, and whole blocks of quantised weights.
        least = source.width // source.cache.heads if isinstance(source, Attention) else _MLP_UNIT
        unit = math.lcm(least, op.weight.format.length)
        counts = _apportion(math.ceil(source.width / unit), weights, owed[type(source)])
        edges = [min(count * unit, source.width) for count in accumulate(counts, initial=0)]
        for shard, (first, end) in zip(shards, pairwise(edges), strict=True):
            shard.replicas[op] = shard.all_reduce(op, first, end)
        last_reduced = [*last_reduced[-1:], op]
    outputs = {name: shards[0].replicas[op] for name, op in graph.outputs.items()}
    if last_reduced[0] in Graph({"#last": last_reduced[-1]}).ops:
        last_reduced = last_reduced[-1:]
    others = [
        Graph({f"#last{number}": shard.replicas[op] for number, op in enumerate(last_reduced)})
        for shard in shards[1:]
    ]
    return [Graph(outputs), *others]
