"""Cutting a graph into stages that run one after another."""

from collections.abc import Iterable, Sequence

from stretto.graph.attention import KeyValues, Rotations
from stretto.graph.ops import Op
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
    return set(Graph({str(op.serial): op for op in ends}, graph.inputs, graph.borrowed).ops)


def can_cut(graph: Graph, at: Op) -> bool:
    """Not between layers that share a cache."""
    before = _leading_to(graph, [at])
    return not any(
        isinstance(x, KeyValues) and x in before
        for op in graph.ops
        if op not in before
        for x in op.inputs
    )


def split(graph: Graph, ends: Sequence[Iterable[Op]]) -> list[Graph]:
    """A stage for each of `ends`, with the ops that first lead there, and one for the rest.

    What crosses between them is named by its op's number. A stage without ops has no outputs.
    """
    owner: dict[Op, int] = dict.fromkeys(graph.inputs.values(), -1)
    for number, ops in enumerate([*(_leading_to(graph, each) for each in ends), graph.ops]):
        owner |= {op: number for op in ops if op not in owner and not isinstance(op, Rotations)}
    names = {op: name for name, op in (*graph.outputs.items(), *graph.inputs.items())}
    taken: list[set[Op]] = [set() for _ in range(len(ends) + 1)]
    for op in graph.ops:
        if op in owner:
            taken[owner[op]] |= {
                x for x in op.inputs if x in graph.borrowed or owner.get(x, owner[op]) < owner[op]
            }
    crossing = {op for ops in taken for op in ops if op in owner}

    def named(ops: Iterable[Op]) -> dict[str, Op]:
        return {names.get(op, f"#{op.serial}"): op for op in sorted(ops, key=lambda op: op.serial)}

    return [
        Graph(
            named(op for op in crossing | set(graph.outputs.values()) if owner[op] == number),
            named(inputs & crossing),
            tuple(cache for cache in graph.borrowed if cache in inputs),
        )
        for number, inputs in enumerate(taken)
    ]
