"""Terms: the values of ops that a thread can compute by itself, from a row and a column.

A kernel holds a tree of terms for each input and result. An op is fused into its reader by standing
in that tree in place of a `Load`. Neighbouring threads take neighbouring columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from stretto.backends.cpu.kernels.functions import FUNCTIONS
from stretto.backends.cuda.kernels.step import row_field, word
from stretto.backends.gpu.tables import Header, Row
from stretto.jit.flow import when
from stretto.jit.maths import log, maximum, minimum, sine_of_turns
from stretto.jit.nvptx import Parameter
from stretto.jit.primitives import fma
from stretto.jit.simt import steps
from stretto.jit.values import Value, Var, constant, f32, f64, i64, select

# What the kernel itself has computed for this place, such as the sums of its matmuls.
Known: TypeAlias = Sequence[Value]


class Term(Protocol):
    """A frozen dataclass that emits one f32 of an op. `row` and `column` must be in range."""

    def at(self, row: Value, column: Value, known: Known = ()) -> Value: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Load:
    """Rows of f32 that lie `stride` values apart. With a stride of 0, one row stands for all."""

    array: Parameter
    stride: int = 0

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        return (self.array.pointer(f32) + row.to(i64) * self.stride)[column]


@dataclass(frozen=True)
class Number:
    value: float

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        return constant(self.value, f32)


@dataclass(frozen=True)
class Given:
    """One of the values that the kernel knows."""

    index: int

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        return known[self.index]


@dataclass(frozen=True)
class Apply:
    """One of `FUNCTIONS`."""

    function: str
    operands: tuple[Term, ...]

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        return FUNCTIONS[self.function](*(each.at(row, column, known) for each in self.operands))


@dataclass(frozen=True)
class Sliced:
    """The `size` values from `first` on of each head of `x`."""

    x: Term
    first: int
    size: int
    heads: int = 1
    head_size: int = 0  # in `x`, if there are several heads

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        if self.heads == 1:
            return self.x.at(row, column + self.first)
        head = column // self.size
        return self.x.at(row, head * self.head_size + self.first + column % self.size)


@dataclass(frozen=True)
class Repeated:
    """The first `size` columns of `x`, again and again."""

    x: Term
    size: int

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        return self.x.at(row, column % self.size)


@dataclass(frozen=True)
class Concatenated:
    """Each head has `x_size` values of `x` and then `y_size` values of `y`."""

    x: Term
    y: Term
    x_size: int
    y_size: int

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        head = column // (self.x_size + self.y_size)
        index = column % (self.x_size + self.y_size)
        x = self.x.at(row, head * self.x_size + minimum(index, self.x_size - 1))
        y = self.y.at(row, head * self.y_size + maximum(index - self.x_size, 0))
        return select(index < self.x_size, x, y)


@dataclass(frozen=True)
class Gathered:
    """The rows of `x` that a list in the step's table names."""

    x: Term
    rows_at: Header = Header.LOGITS_ROWS_AT

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        return self.x.at(word(word(self.rows_at) + row), column)


@dataclass(frozen=True)
class Overlaid:
    """`x`, with `y` in place of its logits rows."""

    x: Term
    y: Term

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        index = row_field(row, Row.LOGITS_INDEX)
        value = Var(self.x.at(row, column))
        with when(index >= 0):
            value.set(self.y.at(index, column))
        return value.get()


@dataclass(frozen=True)
class Normalised:
    """A norm, in a kernel that knows the group's mean and the inverse of its deviation."""

    x: Term
    weight: Term
    bias: Term | None

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        mean, factor = known
        value = (self.x.at(row, column) - mean) * factor * self.weight.at(row, column)
        return value + self.bias.at(row, column) if self.bias else value


@dataclass(frozen=True)
class Rotated:
    """RoPE. `angles` has the cosines of the `pairs` pairs, and then their sines."""

    x: Term
    angles: Term
    head_size: int
    pairs: int
    interleaved: bool

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        distance = 1 if self.interleaved else self.pairs  # between the two values of a pair
        is_rotated = column % self.head_size < 2 * self.pairs
        index = select(is_rotated, column % self.head_size, 0)
        pair = index // (2 * distance) * distance + index % distance
        is_first = (index // distance % 2).equals(0)
        partner_column = select(is_first, column + distance, column - distance)
        own = self.x.at(row, column, known)
        partner = self.x.at(row, select(is_rotated, partner_column, column), known)
        cosine = self.angles.at(row, pair)
        sine = self.angles.at(row, pair + self.pairs)
        return select(is_rotated, own * cosine + select(is_first, -partner, partner) * sine, own)


@dataclass(frozen=True)
class Angles:
    """RoPE's cosines and then its sines. `Rotations` explains the fields."""

    turns: Parameter  # each pair's frequency, in full turns for each position, as f64
    pairs: int
    magnitude: float
    growth: float
    period: int
    group: int
    growth_offset: int

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        position = row_field(row, Row.POSITION) // self.group * self.group
        periods = (position + self.growth_offset) // self.period
        gain = 1.0 + self.growth * log((periods + 1).to(f32))
        turns = self.turns.pointer(f64)[column % self.pairs] * position.to(f64)
        shifted = select(column < self.pairs, turns + 0.25, turns)
        return sine_of_turns(shifted) * (self.magnitude * gain)


@dataclass(frozen=True)
class Blended:
    """One value of a small matmul for each head: weights[result][part] @ x[part][column]."""

    weights: Term
    x: Term
    results: int
    parts: int
    columns: int

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        result = column // self.columns
        first = result // self.results * (self.parts * self.columns) + column % self.columns
        total = Var(constant(0, f32))
        for part in steps(0, self.parts):
            weight = self.weights.at(row, result * self.parts + part)
            total.set(fma(weight, self.x.at(row, first + part * self.columns), total))
        return total.get()
