"""Ops that carry a state of fixed size from row to row. It starts as zeros and stays f32."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stretto.graph.cache_kinds import STATE
from stretto.graph.functions import sigmoid
from stretto.graph.ops import Context, Op, Rows
from stretto.graph.step import Kept, kept_paths


@dataclass(frozen=True, eq=False, repr=False)
class Recurrent(Op):
    @property
    def state_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def moving(self) -> dict[str, Op]:
        """By name, the inputs that move the state: all but a query."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {n: x for n, x in values.items() if isinstance(x, Op) and n != "queries"}

    def advance(self, state: Rows, *row: Rows) -> tuple[Rows, Rows]:
        """The next state, and the row's result."""
        raise NotImplementedError

    def define(self, context: Context, *inputs: Rows) -> Rows:
        # By record, and for the rows of trees by (span, row).
        states = context.state.setdefault(self, {None: np.zeros(self.state_shape, np.float32)})
        rows, results = zip(*inputs, strict=True), []
        for number, span in enumerate(context.step):
            for row in range(len(span.tokens)):
                before: object
                after: object
                if span.parents is None:
                    before, after = STATE.records(span, span.start + row)
                else:
                    parent, after = span.parents[row], (number, row)
                    before = STATE.records(span, span.start)[0] if parent < 0 else (number, parent)
                states[after], result = self.advance(states[before], *next(rows))
                results.append(result)
        return np.stack(results)

    def commit(self, context: Context, kept: Kept) -> None:
        states = context.state[self]
        for number, span, path in kept_paths(context.step, kept):
            for position, row in enumerate(path, span.start):
                states[STATE.records(span, position)[1]] = states[number, row]


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Recurrent):
    """silu(bias + taps . the newest rows), column by column."""

    x: Op
    taps: NDArray[np.float32]  # [row, oldest first][column]
    bias: NDArray[np.float32]

    @property
    def state_shape(self) -> tuple[int, ...]:
        return len(self.taps) - 1, self.width

    def is_well_formed(self) -> bool:
        shapes = {self.taps.shape[1:], self.bias.shape, (self.x.width,)}
        return len(self.taps) > 1 and len(shapes) == 1 and not self.only_logits_rows

    def advance(self, state: Rows, *row: Rows) -> tuple[Rows, Rows]:
        newest = np.vstack([state, row[0]])
        y = self.bias + (self.taps * newest).sum(axis=0)
        return newest[1:], y * sigmoid(y)


@dataclass(frozen=True, eq=False, repr=False)
class Recurrence(Recurrent):
    """Each head keeps a matrix S from keys to values, and answers its query from it.

    Mamba-2:         S = decay * S + strength * outer(k, v)
    the delta rule:  S = decay * S + strength * outer(k, v - k @ (decay * S))
    """

    queries: Op
    keys: Op
    values: Op
    decay: Op  # one for each head
    strength: Op
    groups: int  # of heads that share a query and a key
    is_delta: bool
    is_tiled: bool  # head h belongs to group h % groups; otherwise a group's heads are neighbours

    @cached_property
    def width(self) -> int:
        return self.values.width

    @property
    def state_shape(self) -> tuple[int, int, int]:
        heads = self.decay.width
        return heads, self.keys.width // self.groups, self.values.width // heads

    def is_well_formed(self) -> bool:
        heads = self.decay.width
        rests = (heads % self.groups, self.keys.width % self.groups, self.values.width % heads)
        pairs = self.strength.width == heads and self.queries.width == self.keys.width
        return pairs and not any(rests) and not self.only_logits_rows

    def advance(self, state: Rows, *row: Rows) -> tuple[Rows, Rows]:
        heads = np.arange(len(state))
        group = heads % self.groups if self.is_tiled else heads // (len(state) // self.groups)
        q, k = (each.reshape(self.groups, -1)[group] for each in row[:2])
        v, state = row[2].reshape(len(state), -1), row[3][:, None, None] * state
        if self.is_delta:
            v = v - np.einsum("hk,hkv->hv", k, state)
        state = state + np.einsum("h,hk,hv->hkv", row[4], k, v)
        return state, np.einsum("hk,hkv->hv", q, state).reshape(-1)


@dataclass(frozen=True, eq=False, repr=False)
class Pooling(Recurrent):
    """Column by column, the mean of a group's rows so far, weighted by softmax(gates + bias).

    Where groups overlap, a row's first half counts towards the next group and its second half
    towards its own.
    """

    x: Op
    gates: Op
    bias: NDArray[np.float32]  # [row in its group][column]
    overlaps: bool = False

    @cached_property
    def width(self) -> int:
        return self.x.width // (1 + self.overlaps)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """The row's number in its group; the top gate, the sum of weights, and the weighted sum."""
        return 4, 1 + self.overlaps, self.width

    def is_well_formed(self) -> bool:
        widths = {
            self.x.width,
            self.gates.width,
            self.bias.shape[1],
            (1 + self.overlaps) * self.width,
        }
        return len(widths) == 1 and len(self.bias) > 0 and not self.only_logits_rows

    def advance(self, state: Rows, *row: Rows) -> tuple[Rows, Rows]:
        phase, sums = int(state[0, 0, 0]), state[1:]
        if phase == 0:
            sums = np.concatenate([np.zeros_like(sums[:, :1]), sums[:, :-1]], axis=1)
        x, gates = (each.reshape(-1, self.width) for each in (row[0], row[1] + self.bias[phase]))
        old = np.where(sums[1] > 0, sums[0], gates)
        top = np.maximum(old, gates)
        fading, weight = np.exp(old - top), np.exp(gates - top)
        mass, total = sums[1] * fading + weight, sums[2] * fading + weight * x
        following = np.full_like(top, (phase + 1) % len(self.bias))
        return np.stack([following, top, mass, total]), (total / mass)[-1]
