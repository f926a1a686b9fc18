"""Watching the inputs of a stage's matmuls, and turning them into Hessians."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np

from stretto.formats.model_file import Tensor
from stretto.graph.experts import Experts
from stretto.graph.ops import HeadLinear, Linear, Op, Rows
from stretto.graph.program import Graph
from stretto.quantisers.hessians import Hessian

Work: TypeAlias = Callable[[], None]

# An expert that the text seldom chose is judged by all tokens, which count as this many of its own.
_PRIOR_ROWS = 64


@dataclass(frozen=True)
class SharedInput:
    """Matrices that multiply the same rows."""

    matrices: Sequence[Tensor]
    hessian: Callable[[], Hessian]  # It may compute for a while, on any thread.


class Watcher(Protocol):
    ops: Sequence[Op]  # whose rows it needs

    def observe(self, rows: Mapping[Op, Rows]) -> list[Work]:
        """Take in one batch. The work that is returned must be done before the next."""
        ...

    def inputs(self) -> Iterator[SharedInput]: ...


def watchers_of(stage: Graph, is_wanted: Callable[[Tensor], bool]) -> list[Watcher]:
    """The watchers that cover the stage's wanted matrices."""
    dense: dict[tuple[Op, int], list[Tensor]] = defaultdict(list)
    for op in stage.ops:
        if isinstance(op, Linear) and is_wanted(op.weight):
            dense[op.x, 0].append(op.weight)
        elif isinstance(op, HeadLinear):
            for head, matrix in enumerate(op.weights):
                if is_wanted(matrix):
                    dense[op.x, head * matrix.columns].append(matrix)
    mixtures = [op for op in stage.mixtures if any(is_wanted(stack[0]) for stack in op.stacks)]
    return [
        *(_Dense(x, first, matrices) for (x, first), matrices in dense.items()),
        *map(_Mixture, mixtures),
    ]


class _Dense:
    """Matrices that multiply an op's columns from `first` on, in every row."""

    def __init__(self, x: Op, first: int, matrices: list[Tensor]) -> None:
        self.ops: Sequence[Op] = [x]
        self._matrices = matrices
        self._columns = slice(first, first + matrices[0].columns)
        self._hessian = Hessian(matrices[0].columns)

    def observe(self, rows: Mapping[Op, Rows]) -> list[Work]:
        return self._hessian.additions(rows[self.ops[0]][:, self._columns])

    def inputs(self) -> Iterator[SharedInput]:
        yield SharedInput(self._matrices, lambda: self._hessian)


class _Mixture:
    """A layer's experts. Their Hessians would not fit in memory together, so the rows are kept.

    A row counts for an expert with the weight that the router gave it, as its error will.
    """

    def __init__(self, op: Experts) -> None:
        self.ops: Sequence[Op] = [op.x, op.route]
        self._op = op
        self._batches: list[tuple[Rows, Rows]] = []
        self._of_all_rows = Hessian(op.x.width)

    def observe(self, rows: Mapping[Op, Rows]) -> list[Work]:
        x = np.array(rows[self._op.x])
        self._batches.append((x, np.array(rows[self._op.route])))
        return self._of_all_rows.additions(x)

    def inputs(self) -> Iterator[SharedInput]:
        op = self._op
        for expert in range(op.route.routing.experts):
            ups = [up.weights[expert] for up in op.ups]
            yield SharedInput(ups, partial(self._before_ups, expert))
            yield SharedInput([op.down.weights[expert]], partial(self._before_down, expert))

    def _routed(self, expert: int) -> tuple[Rows, Rows]:
        """The expert's rows, and a column of their weights, whose mean square is 1."""
        inputs = []
        weights = []
        for x, route in self._batches:
            chosen, all_weights = np.split(route, 2, axis=1)
            rows, ranks = np.nonzero(chosen == expert)
            inputs.append(x[rows])
            weights.append(all_weights[rows, ranks])
        column = np.concatenate(weights)[:, None]
        if column.any():
            column /= np.sqrt(np.mean(column**2))
        return np.concatenate(inputs), column

    def _before_ups(self, expert: int) -> Hessian:
        x, weights = self._routed(expert)
        hessian = Hessian(x.shape[1])
        hessian.add(x * weights)
        hessian.add_prior(self._of_all_rows, _PRIOR_ROWS)
        return hessian

    def _before_down(self, expert: int) -> Hessian:
        x, weights = self._routed(expert)
        first_batch = self._batches[0][0]
        others = first_batch[:: max(1, len(first_batch) // _PRIOR_ROWS)]
        with np.errstate(all="ignore"):
            hidden = self._op.hidden(expert, np.concatenate([x, others])).astype(np.float32)
        hidden[: len(x)] *= weights
        hessian = Hessian(hidden.shape[1])
        hessian.add(hidden)
        return hessian
