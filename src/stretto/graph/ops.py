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
from stretto.graph.step import Kept, Limits, Step

Rows: TypeAlias = NDArray[Any]
Exchange: TypeAlias = Callable[[Rows], Rows]  # waits for the other devices, and returns the sum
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
    enters_layer: int | None = field(default=None, kw_only=True)  # see `mark_layer_input`

    @property
    def inputs(self) -> list[Op]:
        values = (getattr(self, each.name) for each in fields(self))
        return [value for value in values if isinstance(value, Op)]

    @property
    def row_inputs(self) -> list[Op]:
        """Those that have a row for each of its own."""
        return self.inputs

    @cached_property
    def width(self) -> int:
        return self.inputs[0].width

    @cached_property
    def only_logits_rows(self) -> bool:
        """Whether it has rows only where logits are wanted."""
        return any(op.only_logits_rows for op in self.inputs)

    def __post_init__(self) -> None:
        if len({op.only_logits_rows for op in self.row_inputs}) > 1 or not self.is_well_formed():
            raise ValueError(f"malformed {self!r} of {self.inputs}")
        _ = self.width, self.only_logits_rows  # Known now, they never recurse through a deep model.

    def is_well_formed(self) -> bool:
        return True

    def define(self, context: Context, *inputs: Rows) -> Rows:
        raise NotImplementedError

    def commit(self, context: Context, kept: Kept) -> None:
        """Leave what it stores as if the kept paths of the step's trees had been run as chains."""

    def mark_layer_input(self, layer: int) -> None:
        """Record that a layer starts from this op. Copies made by `with_inputs` keep the mark."""
        object.__setattr__(self, "enters_layer", layer)

    def with_inputs(self, change: Callable[[Op], Op]) -> Self:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        changed: dict[str, Any] = {n: change(v) for n, v in values.items() if isinstance(v, Op)}
        return replace(self, **changed)

    def __repr__(self) -> str:
        return f"{type(self).__name__}#{self.serial}"

    def __add__(self, other: Operand) -> Op:
        return Elementwise("add", self, other)

    def __mul__(self, other: Operand) -> Op:
        return (
            self
            if isinstance(other, float) and other == 1
            else Elementwise("multiply", self, other)
        )


# Beside an op, a number or one value for each column.
Operand: TypeAlias = Op | float | NDArray[np.float32]


@dataclass(frozen=True, eq=False, repr=False)
class Input(Op):
    """Rows that the caller supplies."""

    columns: int
    wanted: bool = False

    @cached_property
    def width(self) -> int:
        return self.columns

    @cached_property
    def only_logits_rows(self) -> bool:
        return self.wanted


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Op):
    table: Tensor

    @property
    def heads(self) -> int:
        """Rows of the table that stand side by side in one of its own."""
        return 1

    @property
    def vocabulary(self) -> int:
        return self.table.rows

    @cached_property
    def width(self) -> int:
        return self.heads * self.table.columns

    def ids(self, step: Step) -> list[int]:
        return [token for span in step for token in span.tokens]

    def define(self, context: Context, *inputs: Rows) -> Rows:
        rows = [self.table.slice(number, 1).values() for number in self.ids(context.step)]
        return np.concatenate(rows).reshape(-1, self.width)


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
class Concat(Op):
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
    is_centred: bool = False  # whether a whole row first loses its mean

    def is_well_formed(self) -> bool:
        is_whole = self.x.width == len(self.weight)
        return is_whole or (self.x.width % len(self.weight) == 0 and not self.is_centred)

    def define(self, context: Context, *inputs: Rows) -> Rows:
        x = inputs[0].reshape(-1, len(self.weight))
        x = x - x.mean(axis=1, keepdims=True) if self.is_centred else x
        scaled = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + self.epsilon)
        return np.asarray(scaled * self.weight).reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Op):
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
class AllReduce(Op):
    """The sum of `x` over all devices that have a share of the model. By itself, a share is all."""

    x: Op

    def define(self, context: Context, *inputs: Rows) -> Rows:
        return inputs[0]


@dataclass(frozen=True, eq=False, repr=False)
class GatherRows(Op):
    """The rows whose logits are wanted."""

    x: Op

    @cached_property
    def only_logits_rows(self) -> bool:
        return True

    def is_well_formed(self) -> bool:
        return not self.x.only_logits_rows

    def define(self, context: Context, *inputs: Rows) -> Rows:
        return inputs[0][wanted_rows(context.step)]


@dataclass(frozen=True, eq=False, repr=False)
class Overlay(Op):
    """`x`, with `y` in place of its wanted rows."""

    x: Op
    y: Op

    @cached_property
    def only_logits_rows(self) -> bool:
        return False

    @property
    def row_inputs(self) -> list[Op]:
        return [self.x]

    def is_well_formed(self) -> bool:
        return (
            self.y.only_logits_rows and not self.x.only_logits_rows and self.width == self.y.width
        )

    def define(self, context: Context, *inputs: Rows) -> Rows:
        rows = inputs[0].copy()
        rows[wanted_rows(context.step)] = inputs[1]
        return rows


def wanted_rows(step: Step) -> list[int]:
    first, rows = 0, []
    for span in step:
        rows += [first + row for row in span.logits_indices]
        first += len(span.tokens)
    return rows


@dataclass(frozen=True, eq=False, repr=False)
class Sample(Op):
    logits: Op

    @cached_property
    def width(self) -> int:
        return sampling.Slot.WIDTH

    def is_well_formed(self) -> bool:
        return self.logits.only_logits_rows

    def define(self, context: Context, *inputs: Rows) -> Rows:
        draws = [draw for span in context.step for draw in span.logits_indices.values()]
        rows = [sampling.sample(row, draw) for row, draw in zip(inputs[0], draws, strict=True)]
        return np.array(rows, np.float32).reshape(-1, self.width)
