"""The ops, each with its meaning in NumPy.

An op stands for its own result: `width` f32 values for each row of a step. Building one records it,
so a model's `forward` is an ordinary function that runs once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import count
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.formats.model_file import Stack, Tensor
from stretto.graph import sampling
from stretto.graph.functions import FUNCTIONS
from stretto.graph.step import PAGE, Kept, Limits, Step, Window, first_visible, kept_paths

Rows: TypeAlias = NDArray[Any]
_serials = count()


@dataclass(frozen=True)
class Context:
    """What an op's definition may use besides its inputs."""

    step: Step
    limits: Limits
    state: dict[Op, Any]  # kept from step to step


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    serial: int = field(default_factory=lambda: next(_serials), init=False)  # inputs come first

    @property
    def inputs(self) -> list[Op]:
        values = (getattr(self, each.name) for each in fields(self))
        return [value for value in values if isinstance(value, Op)]

    @cached_property
    def width(self) -> int:
        return self.inputs[0].width

    @cached_property
    def only_wanted(self) -> bool:
        """Whether it has rows only where logits are wanted."""
        return any(op.only_wanted for op in self.inputs)

    def __post_init__(self) -> None:
        kinds = {op.only_wanted for op in self.inputs if not isinstance(op, KeyValues)}
        if len(kinds) > 1 or not self.is_well_formed():
            raise ValueError(f"malformed {self!r} of {self.inputs}")
        _ = self.width, self.only_wanted  # Known now, they never recurse through a deep model.

    def is_well_formed(self) -> bool:
        return True

    def define(self, context: Context, *inputs: Rows) -> Rows:
        raise NotImplementedError

    def keep(self, context: Context, kept: Kept) -> None:
        """Leave what it stores as if the kept paths of the step's trees had been run as chains."""

    def with_inputs(self, change: Callable[[Op], Op]) -> Self:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        changed: dict[str, Any] = {n: change(v) for n, v in values.items() if isinstance(v, Op)}
        return replace(self, **changed)

    def __repr__(self) -> str:
        return f"{type(self).__name__}#{self.serial}"

    def __add__(self, other: Operand) -> Op:
        return Map("add", self, other)

    def __mul__(self, other: Operand) -> Op:
        return self if isinstance(other, float) and other == 1 else Map("multiply", self, other)


# Beside an op, a number or one value for each column.
Operand: TypeAlias = Op | float | NDArray[np.float32]


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Op):
    table: Tensor

    @cached_property
    def width(self) -> int:
        return self.table.columns

    def define(self, context: Context, *inputs: Rows) -> Rows:
        tokens = [token for span in context.step for token in span.tokens]
        return np.concatenate([self.table.slice(token, 1).values() for token in tokens])


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Op):
    x: Op
    weight: Tensor

    @cached_property
    def width(self) -> int:
        return self.weight.rows

    def is_well_formed(self) -> bool:
        return self.x.width == self.weight.columns

    def define(self, context: Context, *inputs: Rows) -> Rows:
        if self not in context.state:
            context.state[self] = self.weight.values()
        return np.asarray(inputs[0] @ context.state[self].T)


@dataclass(frozen=True, eq=False, repr=False)
class HeadLinear(Op):
    """Each head times a matrix of its own."""

    x: Op
    weights: Stack

    @cached_property
    def width(self) -> int:
        return len(self.weights) * self.weights[0].rows

    def is_well_formed(self) -> bool:
        return self.x.width == len(self.weights) * self.weights[0].columns

    def define(self, context: Context, *inputs: Rows) -> Rows:
        heads = np.split(inputs[0], len(self.weights), axis=1)
        return np.hstack([x @ w.values().T for x, w in zip(heads, self.weights, strict=True)])


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Op):
    """Of each head, `size` values from `first` on."""

    x: Op
    first: int
    size: int
    heads: int = 1

    @cached_property
    def width(self) -> int:
        return self.heads * self.size

    def is_well_formed(self) -> bool:
        head_size, rest = divmod(self.x.width, self.heads)
        return not rest and 0 <= self.first < self.first + self.size <= head_size

    def define(self, context: Context, *inputs: Rows) -> Rows:
        heads = np.split(inputs[0], self.heads, axis=1)
        return np.hstack([head[:, self.first : self.first + self.size] for head in heads])


@dataclass(frozen=True, eq=False, repr=False)
class Join(Op):
    """Each head of `x`, followed by the same head of `y`."""

    x: Op
    y: Op
    heads: int = 1

    @cached_property
    def width(self) -> int:
        return self.x.width + self.y.width

    def is_well_formed(self) -> bool:
        return self.x.width % self.heads == self.y.width % self.heads == 0

    def define(self, context: Context, *inputs: Rows) -> Rows:
        pairs = zip(*(np.split(each, self.heads, axis=1) for each in inputs), strict=True)
        return np.hstack([head for pair in pairs for head in pair])


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Op):
    """RMS normalisation of each stretch of `len(weight)` columns: a whole row, or each head."""

    x: Op
    weight: NDArray[np.float32]
    epsilon: float

    def is_well_formed(self) -> bool:
        return self.x.width % len(self.weight) == 0

    def define(self, context: Context, *inputs: Rows) -> Rows:
        x = inputs[0].reshape(-1, len(self.weight))
        scaled = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + self.epsilon)
        return np.asarray(scaled * self.weight).reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class Map(Op):
    """One of `FUNCTIONS`, value by value. An op of one column stands beside every column."""

    function: str
    x: Op
    y: Operand | None = None

    def is_well_formed(self) -> bool:
        if self.y is None or isinstance(self.y, float):
            return self.function in FUNCTIONS
        if isinstance(self.y, Op):
            return self.function in FUNCTIONS and self.y.width in (1, self.x.width)
        return self.function in FUNCTIONS and len(self.y) == self.x.width

    def define(self, context: Context, *inputs: Rows) -> Rows:
        constants = [] if self.y is None or isinstance(self.y, Op) else [self.y]
        return np.asarray(FUNCTIONS[self.function](*inputs, *constants))


@dataclass(frozen=True, eq=False, repr=False)
class Rotations(Op):
    """For each row's position, the cosines and then the sines of its angles."""

    frequencies: NDArray[np.float64]
    magnitude: float = 1.0
    growth: float = 0.0  # the magnitude is times 1 + growth * ln(1 + position // period)
    period: int = 1

    @cached_property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def define(self, context: Context, *inputs: Rows) -> Rows:
        positions = [position for span in context.step for position in span.positions()]
        angles = np.outer(positions, self.frequencies)
        grown = 1 + self.growth * np.log1p(np.array(positions)[:, None] // self.period)
        return np.asarray(
            np.hstack([np.cos(angles), np.sin(angles)]) * self.magnitude * grown, "f4"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Rope(Op):
    """Rotate the first `rotations.width` values of each head, two at a time."""

    x: Op
    rotations: Op
    head_size: int
    adjacent: bool  # value 2i pairs with 2i + 1; otherwise value i with the one half-way on

    def is_well_formed(self) -> bool:
        return self.x.width % self.head_size == 0 and self.rotations.width <= self.head_size

    def define(self, context: Context, *inputs: Rows) -> Rows:
        heads = inputs[0].reshape(len(inputs[0]), -1, self.head_size).copy()
        cos, sin = np.split(inputs[1][:, None], 2, axis=2)
        turned = heads[..., : self.rotations.width]
        a, b = (turned[..., ::2], turned[..., 1::2]) if self.adjacent else np.split(turned, 2, 2)
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos
        return heads.reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class KeyValues(Op):
    """Store each row's keys and values as f16 in its page. The result is the cache itself."""

    keys: Op
    values: Op | int  # a number: so many last values of each key are its value too
    heads: int
    window: Window = None

    @property
    def key_size(self) -> int:
        return self.keys.width // self.heads

    @property
    def value_size(self) -> int:
        return self.values if isinstance(self.values, int) else self.values.width // self.heads

    def is_well_formed(self) -> bool:
        if isinstance(self.values, int) and not 0 < self.values <= self.key_size:
            return False
        return not self.only_wanted and all(op.width % self.heads == 0 for op in self.inputs)

    def define(self, context: Context, *inputs: Rows) -> Rows:
        if self not in context.state:
            shape = (context.limits.pages[self.window], PAGE, self.heads)
            context.state[self] = np.zeros((*shape, self.key_size + self.value_size), np.float16)
        cache: Rows = context.state[self]
        largest = np.finfo(np.float16).max
        both = np.concatenate([x.reshape(len(x), self.heads, -1) for x in inputs], axis=2)
        if isinstance(self.values, int):
            both = np.concatenate([both, both[..., -self.values :]], axis=2)
        rows = iter(both.clip(-largest, largest))
        for span in context.step:
            for index in range(span.start, span.start + len(span.tokens)):
                cache[span.pages[self.window][index // PAGE], index % PAGE] = next(rows)
        return cache

    def keep(self, context: Context, kept: Kept) -> None:
        cache = context.state[self]
        for _, span, path in kept_paths(context.step, kept):
            table = np.array(span.pages[self.window])
            old, new = span.start + np.array(path), span.start + np.arange(len(path))
            cache[table[new // PAGE], new % PAGE] = cache[table[old // PAGE], old % PAGE]


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    """softmax(scale * q . k) v. Consecutive query heads share a head of the cache."""

    queries: Op
    cache: KeyValues
    scale: float
    sinks: NDArray[np.float32] | None = None  # for each head, the score of a key with no value

    @property
    def heads(self) -> int:
        return self.queries.width // self.cache.key_size

    @cached_property
    def width(self) -> int:
        return self.heads * self.cache.value_size

    def is_well_formed(self) -> bool:
        has_sinks = self.sinks is None or len(self.sinks) == self.heads
        return has_sinks and self.queries.width % self.cache.keys.width == 0

    def define(self, context: Context, *inputs: Rows) -> Rows:
        queries, cache, window, results = iter(inputs[0]), inputs[1], self.cache.window, []
        sinks = -np.inf if self.sinks is None else self.sinks.reshape(self.cache.heads, -1, 1)
        for span in context.step:
            for row in span.wanted if self.only_wanted else range(len(span.tokens)):
                indices = np.r_[: span.start, span.start + np.array(span.path(row))]
                indices = indices[first_visible(len(indices) - 1, window) :]
                seen = cache[np.array(span.pages[window])[indices // PAGE], indices % PAGE]
                k, v = np.split(seen.astype(np.float32), [self.cache.key_size], axis=2)
                q = next(queries).reshape(self.cache.heads, -1, self.cache.key_size)
                scores = np.einsum("hgd,phd->hgp", q, k) * self.scale
                top = np.maximum(scores.max(axis=2, keepdims=True), sinks)
                weights = np.exp(scores - top)
                weights /= weights.sum(axis=2, keepdims=True) + np.exp(sinks - top)
                results.append(np.einsum("hgp,phd->hgd", weights, v).reshape(-1))
        return np.array(results, np.float32).reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class Wanted(Op):
    """The rows whose logits are wanted."""

    x: Op

    @cached_property
    def only_wanted(self) -> bool:
        return True

    def is_well_formed(self) -> bool:
        return not self.x.only_wanted

    def define(self, context: Context, *inputs: Rows) -> Rows:
        first, rows = 0, []
        for span in context.step:
            rows += [first + row for row in span.wanted]
            first += len(span.tokens)
        return inputs[0][rows]


@dataclass(frozen=True, eq=False, repr=False)
class Sample(Op):
    logits: Op

    @cached_property
    def width(self) -> int:
        return sampling.Slot.WIDTH

    def is_well_formed(self) -> bool:
        return self.logits.only_wanted

    def define(self, context: Context, *inputs: Rows) -> Rows:
        draws = [draw for span in context.step for draw in span.wanted.values()]
        rows = [sampling.sample(row, draw) for row, draw in zip(inputs[0], draws, strict=True)]
        return np.array(rows, np.float32).reshape(-1, self.width)
