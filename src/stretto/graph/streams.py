"""Ops for several residual streams: they see a row as a small matrix, or measure its magnitude."""

import math
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stretto.graph.ops import Context, Op, Rows


@dataclass(frozen=True, eq=False, repr=False)
class Blend(Op):
    """Weighted sums of a row's parts: a small matmul whose weights may be computed too.

    For each head of each row, it gives weights[result][part] @ x[part][column].
    """

    weights: Op | NDArray[np.float32]
    x: Op
    parts: int = 1
    heads: int = 1

    @property
    def _weight_count(self) -> int:
        return self.weights.width if isinstance(self.weights, Op) else len(self.weights)

    @property
    def results(self) -> int:
        return self._weight_count // (self.heads * self.parts)

    @property
    def columns(self) -> int:
        return self.x.width // (self.heads * self.parts)

    @cached_property
    def width(self) -> int:
        return self.heads * self.results * self.columns

    def is_well_formed(self) -> bool:
        return not any(
            size % (self.heads * self.parts) for size in (self._weight_count, self.x.width)
        )

    def define(self, context: Context, *inputs: Rows) -> Rows:
        weights = inputs[0] if isinstance(self.weights, Op) else self.weights
        left = weights.reshape(-1, self.heads, self.results, self.parts)
        right = inputs[-1].reshape(-1, self.heads, self.parts, self.columns)
        return np.asarray(left @ right).reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class Sinkhorn(Op):
    """Sinkhorn normalisation, which makes a square matrix's rows and columns add up to about 1.

    It takes logits[part][result] and gives weights[result][part] for a `Blend`. Each part takes a
    softmax. Then results and parts, in turn, are divided by their sums.
    """

    logits: Op
    rounds: int  # how often the results are normalised; the parts are once less
    epsilon: float  # added to the softmax, and to each sum

    @property
    def size(self) -> int:
        return math.isqrt(self.width)

    def is_well_formed(self) -> bool:
        return self.size**2 == self.width and self.rounds > 0

    def define(self, context: Context, *inputs: Rows) -> Rows:
        x = inputs[0].reshape(-1, self.size, self.size)
        x = np.exp(x - np.logaddexp.reduce(x, axis=2, keepdims=True)) + self.epsilon
        x /= x.sum(axis=1, keepdims=True) + self.epsilon
        for _ in range(self.rounds - 1):
            x /= x.sum(axis=2, keepdims=True) + self.epsilon
            x /= x.sum(axis=1, keepdims=True) + self.epsilon
        return np.asarray(x.swapaxes(1, 2)).reshape(-1, self.width)


class Moment(IntEnum):
    """The columns of `Moments`."""

    MEAN = 0
    DEVIATION = auto()  # the standard deviation, without Bessel's correction
    RMS = auto()  # the root mean square


@dataclass(frozen=True, eq=False, repr=False)
class Moments(Op):
    """The statistics of each row's values that `Moment` lists."""

    x: Op

    @cached_property
    def width(self) -> int:
        return len(Moment)

    def define(self, context: Context, *inputs: Rows) -> Rows:
        mean = inputs[0].mean(axis=1)
        deviation = inputs[0].std(axis=1)
        return np.stack([mean, deviation, np.hypot(mean, deviation)], axis=1)
