"""The basic ops, each with its reference definition in NumPy, which every back end must match.

An op stands for its own result: `width` f32 values for each row of a step. Building an op records
it, so a model's `forward` is an ordinary function that runs once.

Most ops have a row for every token of the step. From a `GatherRows` on, ops have rows only for the
tokens whose logits are needed, which are called the logits rows.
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
# An all-reduce: it waits for the other shards' rows, and returns the sum.
Exchange: TypeAlias = Callable[[Rows], Rows]
_serials = count()


@dataclass(frozen=True)
class Context:
    """What an op's definition may use besides its inputs."""

    step: Step
    limits: Limits
    state: dict[Op, Any]  # kept from step to step


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A node of a model's graph. Its inputs are those of its fields that are ops."""

    # Ops are numbered as they are built, so sorting by this puts each after its inputs.
    serial: int = field(default_factory=lambda: next(_serials), init=False)
    enters_layer: int | None = field(default=None, kw_only=True)  # see `mark_layer_input`

    @property
    def inputs(self) -> list[Op]:
        return list(self._inputs)

    @cached_property
    def _inputs(self) -> tuple[Op, ...]:
        values = (getattr(self, each.name) for each in fields(self))
        return tuple(value for value in values if isinstance(value, Op))

    @property
    def row_inputs(self) -> list[Op]:
        """The inputs that have one row for each row of this op."""
        return self.inputs

    @cached_property
    def width(self) -> int:
        return self.inputs[0].width

    @cached_property
    def only_logits_rows(self) -> bool:
        """Whether the op has only the logits rows, instead of a row for every token."""
        return any(op.only_logits_rows for op in self.inputs)

    def __post_init__(self) -> None:
        if len({op.only_logits_rows for op in self.row_inputs}) > 1 or not self.is_well_formed():
            raise ValueError(f"malformed {self!r} of {self.inputs}")
        # Caching these here keeps a later first use from recursing through a whole deep model.
        _ = self.width, self.only_logits_rows

    def is_well_formed(self) -> bool:
        """Whether the sizes of the op's fields agree. Kernels rely on it and check nothing."""
        return True

    def define(self, context: Context, *inputs: Rows) -> Rows:
        """Compute the op's rows from those of its inputs, in NumPy."""
        raise NotImplementedError

    def commit(self, context: Context, kept: Kept) -> None:
        """Update the op's cache as if only the accepted paths of the draft trees had been run."""

    def mark_layer_input(self, layer: int) -> None:
        """Record that a layer starts from this op. Copies made by `with_inputs` keep the mark."""
        object.__setattr__(self, "enters_layer", layer)

    def with_inputs(self, change: Callable[[Op], Op]) -> Self:
        """A copy of the op with `change` applied to each input."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        changed: dict[str, Any] = {
            name: change(value) for name, value in values.items() if isinstance(value, Op)
        }
        return replace(self, **changed)

    def __repr__(self) -> str:
        return f"{type(self).__name__}#{self.serial}"

    def __add__(self, other: Operand) -> Op:
        return Elementwise("add", self, other)

    def __mul__(self, other: Operand) -> Op:
        if isinstance(other, float) and other == 1:
            return self
        return Elementwise("multiply", self, other)


# The second argument of an elementwise op: an op, a number, or one constant for each column.
Operand: TypeAlias = Op | float | NDArray[np.float32]


@dataclass(frozen=True, eq=False, repr=False)
class Input(Op):
    """Rows that the caller supplies."""

    columns: int
    is_gathered: bool = False

    @cached_property
    def width(self) -> int:
        return self.columns

    @cached_property
    def only_logits_rows(self) -> bool:
        return self.is_gathered


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Op):
    """Each token's row of an embedding table."""

    table: Tensor

    @property
    def heads(self) -> int:
        """How many rows of the table stand side by side in one row of the result."""
        return 1

    @property
    def vocabulary(self) -> int:
        return self.table.rows

    @cached_property
    def width(self) -> int:
        return self.heads * self.table.columns

    def ids(self, step: Step) -> list[int]:
        """The table's rows that the step reads, `heads` of them for each token."""
        return [token for span in step for token in span.tokens]

    def define(self, context: Context, *inputs: Rows) -> Rows:
        rows = [self.table.slice(row, 1).values() for row in self.ids(context.step)]
        return np.concatenate(rows).reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class PositionEmbed(Embed):
    """Each position's row of a learned table."""

    @property
    def vocabulary(self) -> int:
        """Any token id is safe, since none is read."""
        return 2**31

    def ids(self, step: Step) -> list[int]:
        return [position for span in step for position in span.positions()]

    def check_covers(self, limits: Limits) -> None:
        """Raise ValueError unless the table has a row for every position that a step may have."""
        if limits.context > self.table.rows:
            raise ValueError(f"{self.table.name} has no rows for a context of {limits.context}")


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Op):
    """A matmul with a weight matrix, x @ weight.T. The matrix has one row for each output."""

    x: Op
    weight: Tensor
    # Whether a back end may round 16-bit float weights, and `x`, to 16-bit integers. That is about
    # as fine as rounding `x` to f16, and pays only for steps of many rows.
    allows_integers: bool = field(default=False, kw_only=True)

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
    """A matmul of each head with a weight matrix of its own."""

    x: Op
    weights: Stack

    @cached_property
    def width(self) -> int:
        return len(self.weights) * self.weights[0].rows

    def is_well_formed(self) -> bool:
        return self.x.width == len(self.weights) * self.weights[0].columns

    def define(self, context: Context, *inputs: Rows) -> Rows:
        heads = np.split(inputs[0], len(self.weights), axis=1)
        pairs = zip(heads, self.weights, strict=True)
        return np.hstack([head @ weight.values().T for head, weight in pairs])


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Op):
    """The `size` values of each head that start at `first`."""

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
    """RMSNorm of each group of `len(weight)` columns, which is a whole row or one head."""

    x: Op
    weight: NDArray[np.float32]
    epsilon: float
    is_centred: bool = False  # subtracts the group's mean first, which makes it a LayerNorm
    bias: NDArray[np.float32] | None = None  # Only a LayerNorm of whole rows may have one.

    def is_well_formed(self) -> bool:
        if self.bias is not None:
            return self.is_centred and self.x.width == len(self.weight) == len(self.bias)
        return self.x.width % len(self.weight) == 0

    def define(self, context: Context, *inputs: Rows) -> Rows:
        x = inputs[0].reshape(-1, len(self.weight))
        if self.is_centred:
            x = x - x.mean(axis=1, keepdims=True)
        scaled = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + self.epsilon)
        result = np.asarray(scaled * self.weight).reshape(-1, self.width)
        return result if self.bias is None else result + self.bias


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Op):
    """One of `FUNCTIONS`, value by value. A `y` of one column is broadcast along the row."""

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
    """The sum of `x` over all shards of a tensor-parallel model. On one shard alone it is `x`."""

    x: Op

    def define(self, context: Context, *inputs: Rows) -> Rows:
        return inputs[0]


@dataclass(frozen=True, eq=False, repr=False)
class GatherRows(Op):
    """The logits rows of `x`."""

    x: Op

    @cached_property
    def only_logits_rows(self) -> bool:
        return True

    def is_well_formed(self) -> bool:
        return not self.x.only_logits_rows

    def define(self, context: Context, *inputs: Rows) -> Rows:
        return inputs[0][logits_rows_of(context.step)]


@dataclass(frozen=True, eq=False, repr=False)
class Overlay(Op):
    """`x`, with `y` in place of its logits rows."""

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
        rows[logits_rows_of(context.step)] = inputs[1]
        return rows


def logits_rows_of(step: Step) -> list[int]:
    """The indices of the step's logits rows, among all its rows."""
    first = 0
    rows = []
    for span in step:
        rows += [first + row for row in span.logits_indices]
        first += len(span.tokens)
    return rows


@dataclass(frozen=True, eq=False, repr=False)
class Sample(Op):
    """For each logits row, the sampled token and the facts about it that `sampling.Slot` lists."""

    logits: Op

    @cached_property
    def width(self) -> int:
        return sampling.Slot.WIDTH

    def is_well_formed(self) -> bool:
        return self.logits.only_logits_rows

    def define(self, context: Context, *inputs: Rows) -> Rows:
        params = [each for span in context.step for each in span.logits_indices.values()]
        rows = [sampling.sample(*pair) for pair in zip(inputs[0], params, strict=True)]
        return np.array(rows, np.float32).reshape(-1, self.width)
