"""The ops of LoRA adapters. Each row has its own scale for each adapter, so a batch can mix them.

With the words of Punica and vLLM, `Shrink` takes a row down to the adapters' ranks, and a
`LowRankLinear` expands that and adds it to its matmul.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stretto.formats.model_file import Tensor
from stretto.graph.ops import Context, Linear, Op, Rows
from stretto.graph.pictures import HostRows
from stretto.graph.step import Step

RANK_GROUP = 4  # Ranks are filled up to a multiple of this, and a kernel takes so many at a time.


@dataclass(frozen=True, eq=False, repr=False)
class AdapterScales(HostRows):
    """In each column, the scale with which the row's span applies one adapter."""

    adapters: tuple[int, ...]  # for each column, the adapter's index in `Span.adapter_scales`

    @cached_property
    def width(self) -> int:
        return len(self.adapters)

    def fill(self, step: Step, out: Rows) -> None:
        first = 0
        for span in step:
            end = first + len(span.tokens)
            scales = span.adapter_scales
            out[first:end] = [scales[index] for index in self.adapters] if scales else 0
            first = end


@dataclass(frozen=True, eq=False, repr=False)
class Shrink(Op):
    """x @ down.T, with each column times the row's scale of the adapter that it belongs to."""

    x: Op
    scales: Op
    down: Tensor
    owners: tuple[int, ...]  # for each `RANK_GROUP` rows of `down`, their column of `scales`

    @cached_property
    def width(self) -> int:
        return self.down.rows

    def is_well_formed(self) -> bool:
        has_scales = all(0 <= owner < self.scales.width for owner in self.owners)
        shape = (RANK_GROUP * len(self.owners), self.x.width)
        return has_scales and self.down.shape == shape and self.down.format.name == "F16"

    def define(self, context: Context, *inputs: Rows) -> Rows:
        scales = inputs[1][:, np.repeat(self.owners, RANK_GROUP)]
        return np.asarray(inputs[0] @ self.down.values().T * scales)


@dataclass(frozen=True, eq=False, repr=False)
class LowRankLinear(Linear):
    """x @ weight.T + shrunk[:, first:] @ up.T. `up` reads as many columns as it has."""

    shrunk: Op
    first: int
    up: Tensor

    def is_well_formed(self) -> bool:
        up = self.up
        has_groups = self.first % RANK_GROUP == up.columns % RANK_GROUP == 0
        fits = up.rows == self.weight.rows and 0 <= self.first <= self.shrunk.width - up.columns
        return super().is_well_formed() and has_groups and fits and up.format.name == "F16"

    def define(self, context: Context, *inputs: Rows) -> Rows:
        own = inputs[1][:, self.first : self.first + self.up.columns]
        return np.asarray(super().define(context, inputs[0]) + own @ self.up.values().T)

    def outputs(self, first: int, count: int) -> "LowRankLinear":
        return replace(self, weight=self.weight.slice(first, count), up=self.up.slice(first, count))
