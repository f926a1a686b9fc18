"""Cuts a graph into stages that run one after another, as in pipeline parallelism."""

from collections.abc import Iterable, Sequence

from stretto.graph.attention import KeyValues, Rotations
from stretto.graph.ops import Op
from stretto.graph.pictures import HostRows
from stretto.graph.program import Graph


def layer_inputs(graph: Graph) -> list[Op]:
    """The input of each layer that the graph runs. The output layer counts as the last layer."""
    marked = {
        op.enters_layer: op
        for op in (*graph.inputs.values(), *graph.ops)
        if op.enters_layer is not None
    }
    computed = {op.enters_layer for op in graph.ops}
    # A stage runs a layer if it computes the next layer's input, or in the end the logits.
    last = max(marked, default=None) if "logits" in graph.outputs else None
    return [marked[layer] for layer in sorted(marked) if layer + 1 in computed or layer == last]


def _leading_to(graph: Graph, ends: Iterable[Op]) -> set[Op]:
    """The graph's ops that these ends depend on, the ends included."""
    return set(Graph({str(op.serial): op for op in ends}, graph.inputs, graph.borrowed).ops)


def can_cut(graph: Graph, at: Op) -> bool:
    """Whether a stage may end at this op. It may not between layers that share a KV cache."""
    before = _leading_to(graph, [at])
    return not any(
        isinstance(x, KeyValues) and x in before
        for op in graph.ops
        if op not in before
        for x in op.inputs
    )


def split(graph: Graph, ends: Sequence[Iterable[Op]]) -> list[Graph]:
    """A stage for each item of `ends`, with the ops that first lead there, and one for the rest.

    An op that crosses between stages is named by its serial. A stage without ops has no outputs.
    """
    stage_ops = [*(_leading_to(graph, stage_ends) for stage_ends in ends), set(graph.ops)]
    stage_of: dict[Op, int] = dict.fromkeys(graph.inputs.values(), -1)
    for stage, ops in enumerate(stage_ops):
        for op in ops:
            if not isinstance(op, Rotations | HostRows):  # Each stage computes those for itself.
                stage_of.setdefault(op, stage)

    received: list[set[Op]] = [set() for _ in stage_ops]
    for op in graph.ops:
        if op in stage_of:
            stage = stage_of[op]
            for x in op.inputs:
                if x in graph.borrowed or stage_of.get(x, stage) < stage:
                    received[stage].add(x)
    crossing = {op for ops in received for op in ops if op in stage_of}
    sent = crossing | set(graph.outputs.values())
    names = {op: name for name, op in (*graph.outputs.items(), *graph.inputs.items())}

    def named(ops: Iterable[Op]) -> dict[str, Op]:
        return {names.get(op, f"#{op.serial}"): op for op in sorted(ops, key=lambda op: op.serial)}

    return [
        Graph(
            outputs=named(op for op in sent if stage_of[op] == stage),
            inputs=named(inputs & crossing),
            borrowed=tuple(cache for cache in graph.borrowed if cache in inputs),
        )
        for stage, inputs in enumerate(received)
    ]
