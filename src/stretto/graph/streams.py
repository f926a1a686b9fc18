"""Ops that see a row as a small matrix: the streams of a residual, or the heads of attention."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stretto.graph.ops import Context, Op, Rows


@dataclass(frozen=True, eq=False, repr=False)
class Blend(Op):
    """For each head of each row: weights[result][part] @ x[part][column]."""

    weights: Op | NDArray[np.float32]
    x: Op
    parts: int = 1
    heads: int = 1

    @property
    def _count(self) -> int:
        return self.weights.width if isinstance(self.weights, Op) else len(self.weights)

    @property
    def results(self) -> int:
        return self._count // (self.heads * self.parts)

    @property
    def columns(self) -> int:
        return self.x.width // (self.heads * self.parts)

    @cached_property
    def width(self) -> int:
        return self.heads * self.results * self.columns

    def is_well_formed(self) -> bool:
        return not any(size % (self.heads * self.parts) for size in (self._count, self.x.width))

    def define(self, context: Context, *inputs: Rows) -> Rows:
        weights = inputs[0] if isinstance(self.weights, Op) else self.weights
        left = weights.reshape(-1, self.heads, self.results, self.parts)
        right = inputs[-1].reshape(-1, self.heads, self.parts, self.columns)
        return np.asarray(left @ right).reshape(-1, self.width)
