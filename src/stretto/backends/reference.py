"""The reference back end: each op's NumPy definition, in order. Slow, and the judge of the rest."""

from collections.abc import Mapping

from stretto.graph.ops import Context, Op, Rows
from stretto.graph.program import Graph
from stretto.graph.step import Limits, Step


class ReferenceProgram:
    def __init__(self, graph: Graph, limits: Limits) -> None:
        self._graph, self._limits = graph, limits
        self._state: dict[Op, Rows] = {}

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        self._limits.check(step, self._graph.vocabulary)
        context = Context(step, self._limits, self._state)
        results = {op: (inputs or {})[name] for name, op in self._graph.inputs.items()}
        for op in self._graph.ops:
            results[op] = op.define(context, *(results[each] for each in op.inputs))
        return {name: results[op] for name, op in self._graph.outputs.items()}

    def close(self) -> None:
        self._state.clear()
