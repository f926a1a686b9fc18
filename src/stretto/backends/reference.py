"""The reference back end: each op's NumPy definition, in order. Slow, and the judge of the rest."""

from collections.abc import Mapping

from stretto.base.errors import StrettoError
from stretto.graph.ops import Context, Rows
from stretto.graph.program import Graph
from stretto.graph.step import Kept, Limits, Step


class ReferenceProgram:
    def __init__(
        self, graph: Graph, limits: Limits, beside: "ReferenceProgram | None" = None
    ) -> None:
        self._graph, self._limits, self._context = graph, limits, Context([], limits, {})
        self._beside = beside
        self.failed: dict[int, StrettoError] = {}

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        self._limits.check(step, self._graph.vocabulary)
        self._context = context = Context(step, self._limits, self._context.state)
        results = {op: (inputs or {})[name] for name, op in self._graph.inputs.items()}
        if self._beside:
            results |= {op: self._beside._context.state[op] for op in self._graph.borrowed}
        for op in self._graph.ops:
            results[op] = op.define(context, *(results[each] for each in op.inputs))
        return {name: results[op] for name, op in self._graph.outputs.items()}

    def commit(self, kept: Kept) -> None:
        for op in self._graph.ops:
            op.commit(self._context, kept)

    def close(self) -> None:
        self._context.state.clear()
