"""The reference back end runs each op's NumPy definition in order.

It is slow. The tests hold every other back end to its results.
"""

from collections.abc import Mapping

from stretto.base.errors import StrettoError
from stretto.graph.ops import Context, Rows
from stretto.graph.program import Graph
from stretto.graph.step import Kept, Limits, Step


class ReferenceProgram:
    """A graph in NumPy. It reads the KV caches that the graph borrows from `shared_with`."""

    def __init__(
        self, graph: Graph, limits: Limits, shared_with: "ReferenceProgram | None" = None
    ) -> None:
        self._graph = graph
        self._limits = limits
        self._shared_with = shared_with
        self._context = Context([], limits, {})
        self.failed: dict[int, StrettoError] = {}

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        self._limits.check(step, self._graph.vocabulary)
        self._context = Context(step, self._limits, self._context.state)
        results = {op: (inputs or {})[name] for name, op in self._graph.inputs.items()}
        if self._shared_with:
            results |= {op: self._shared_with._context.state[op] for op in self._graph.borrowed}
        for op in self._graph.ops:
            results[op] = op.define(self._context, *(results[each] for each in op.inputs))
        return {name: results[op] for name, op in self._graph.outputs.items()}

    def commit(self, kept: Kept) -> None:
        for op in self._graph.ops:
            op.commit(self._context, kept)

    def close(self) -> None:
        self._context.state.clear()
