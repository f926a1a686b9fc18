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
    """An op that is defined by `advance`. Its states lie in the records of the `STATE` cache."""

    @property
    def state_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def state_inputs(self) -> dict[str, Op]:
        """The inputs that update the state, by name. Queries only read it."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: op for name, op in values.items() if isinstance(op, Op) and name != "queries"}

    def advance(self, state: Rows, *row: Rows) -> tuple[Rows, Rows]:
        """From a state and one row of each input, the next state and the row's result."""
        raise NotImplementedError

    def define(self, context: Context, *inputs: Rows) -> Rows:
        # A state's key is its record. A draft tree's rows keep theirs aside, under (span, row),
        # and None is the state before a sequence's first token.
        states = context.state.setdefault(self, {None: np.zeros(self.state_shape, np.float32)})
        rows = zip(*inputs, strict=True)
        results = []
        for span_index, span in enumerate(context.step):
            for row in range(len(span.tokens)):
                before: object
                after: object
                if span.parents is None:
                    before, after = STATE.records(span, span.start + row)
                else:
                    parent = span.parents[row]
                    after = (span_index, row)
                    before = (
                        STATE.records(span, span.start)[0] if parent < 0 else (span_index, parent)
                    )
                states[after], result = self.advance(states[before], *next(rows))
                results.append(result)
        return np.stack(results)

    def commit(self, context: Context, kept: Kept) -> None:
        states = context.state[self]
        for span_index, span, path in kept_paths(context.step, kept):
            for position, row in enumerate(path, span.start):
                states[STATE.records(span, position)[1]] = states[span_index, row]


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Recurrent):
    """A causal depthwise convolution over the newest rows, usually followed by SiLU."""

    x: Op
    taps: NDArray[np.float32]  # [row, oldest first][column]
    bias: NDArray[np.float32]
    has_silu: bool = True

    @property
    def state_shape(self) -> tuple[int, ...]:
        return len(self.taps) - 1, self.width

    def is_well_formed(self) -> bool:
        shapes = {self.taps.shape[1:], self.bias.shape, (self.x.width,)}
        return len(self.taps) > 1 and len(shapes) == 1 and not self.only_logits_rows

    def advance(self, state: Rows, *row: Rows) -> tuple[Rows, Rows]:
        newest = np.vstack([state, row[0]])
        y = self.bias + (self.taps * newest).sum(axis=0)
        return newest[1:], y * sigmoid(y) if self.has_silu else y


@dataclass(frozen=True, eq=False, repr=False)
class Recurrence(Recurrent):
    """Linear attention: each head keeps a matrix S from keys to values, and its result is q @ S.

    Mamba-2:         S = decay * S + strength * outer(k, v)
    the delta rule:  S = decay * S + strength * outer(k, v - k @ (decay * S))
    """

    queries: Op
    keys: Op
    values: Op
    decay: Op  # one for each head
    strength: Op  # one for each head
    groups: int  # of heads that share a query and a key
    is_delta: bool
    is_tiled: bool  # Head h is in group h % groups. Otherwise a group's heads are neighbours.

    @cached_property
    def width(self) -> int:
        return self.values.width

    @property
    def state_shape(self) -> tuple[int, int, int]:
        heads = self.decay.width
        return heads, self.keys.width // self.groups, self.values.width // heads

    def is_well_formed(self) -> bool:
        heads = self.decay.width
        return (
            self.strength.width == heads
            and self.queries.width == self.keys.width
            and heads % self.groups == 0
            and self.keys.width % self.groups == 0
            and self.values.width % heads == 0
            and not self.only_logits_rows
        )

    def advance(self, state: Rows, *row: Rows) -> tuple[Rows, Rows]:
        queries, keys, values, decay, strength = row
        heads = np.arange(len(state))
        group = heads % self.groups if self.is_tiled else heads // (len(state) // self.groups)
        q = queries.reshape(self.groups, -1)[group]
        k = keys.reshape(self.groups, -1)[group]
        v = values.reshape(len(state), -1)
        state = decay[:, None, None] * state
        if self.is_delta:
            v = v - np.einsum("hk,hkv->hv", k, state)
        state = state + np.einsum("h,hk,hv->hkv", strength, k, v)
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

    @property
    def _open_groups(self) -> int:
        """How many groups a row counts towards."""
        return 2 if self.overlaps else 1

    @cached_property
    def width(self) -> int:
        return self.x.width // self._open_groups

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """The next row's index in its group, and then the three sums of an online softmax."""
        return 4, self._open_groups, self.width

    def is_well_formed(self) -> bool:
        widths = {self.x.width, self.gates.width, self.bias.shape[1]}
        fits = widths == {self._open_groups * self.width}
        return fits and len(self.bias) > 0 and not self.only_logits_rows

    def advance(self, state: Rows, *row: Rows) -> tuple[Rows, Rows]:
        phase = int(state[0, 0, 0])
        sums = state[1:]
        if phase == 0:  # The next group becomes the current one, and an empty one opens.
            sums = np.concatenate([np.zeros_like(sums[:, :1]), sums[:, :-1]], axis=1)
        top_gate, total_weight, weighted_sum = sums
        x = row[0].reshape(-1, self.width)
        gates = (row[1] + self.bias[phase]).reshape(-1, self.width)
        old_top = np.where(total_weight > 0, top_gate, gates)
        top_gate = np.maximum(old_top, gates)
        rescale = np.exp(old_top - top_gate)
        weight = np.exp(gates - top_gate)
        total_weight = total_weight * rescale + weight
        weighted_sum = weighted_sum * rescale + weight * x
        next_phase = np.full_like(top_gate, (phase + 1) % len(self.bias))
        next_state = np.stack([next_phase, top_gate, total_weight, weighted_sum])
        return next_state, (weighted_sum / total_weight)[-1]
