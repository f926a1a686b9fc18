"""Recurrent ops: the short convolution, Mamba-2 and the gated delta rule, and gated pooling.

Each thread keeps a part of one column's state in registers while it walks a sequence's rows, one at
a time and in f32, so a row's bits do not depend on its chunk. A walk is a list of moves in the
step's table. Each move is a row, with the record to load before it and the record to store after
it, if any. A record lies as [value of a thread's state][thread].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from stretto.backends.cpu.kernels.functions import silu
from stretto.backends.cuda.kernels.outputs import Output
from stretto.backends.cuda.kernels.step import word
from stretto.backends.cuda.kernels.terms import Term
from stretto.backends.gpu.tables import REPEATED, Header, Move
from stretto.jit.flow import when
from stretto.jit.maths import exp, maximum, minimum
from stretto.jit.nvptx import Parameter
from stretto.jit.primitives import fma
from stretto.jit.simt import WARP, block_index, steps, thread_index, warp_reduce
from stretto.jit.values import Pointer, Value, Var, constant, f32, i32, i64, select

_STATE_PER_THREAD = 16  # A head's keys are divided among threads until each has about so many.


class Cell(Protocol):
    """A frozen dataclass of the arithmetic of one recurrent op."""

    @property
    def parts(self) -> int:
        """How many neighbouring threads share a column. It is a power of two."""
        ...

    @property
    def state_size(self) -> int:
        """The values that one thread keeps."""
        ...

    def advance(self, state: Sequence[Var], row: Value, column: Value, part: Value) -> Value:
        """Update the thread's state, and return the column's result."""
        ...

    def __hash__(self) -> int: ...


def record_threads(cell: Cell, width: int) -> int:
    """The threads that have a place in a record. Whole warps do, so that they can shuffle."""
    return width * cell.parts + -(width * cell.parts) % WARP


@dataclass(frozen=True)
class Walk:
    """Advances the states, and writes the results unless it is replaying accepted rows.

    The grid is (walk, run of threads).
    """

    cell: Cell
    width: int
    records: Parameter
    output: Output | None

    threads = 128

    @property
    def runs(self) -> int:
        return -(-record_threads(self.cell, self.width) // self.threads)

    def trace(self) -> None:
        cell = self.cell
        stride = record_threads(cell, self.width)
        thread = block_index(1) * self.threads + thread_index()
        column = thread // cell.parts
        part = thread % cell.parts

        def own_values(record: Value) -> Pointer:
            return self.records.pointer(f32) + record.to(i64) * (cell.state_size * stride) + thread

        with when(thread < stride):
            state = [Var(constant(0, f32)) for _ in range(cell.state_size)]
            walk = word(Header.WALKS_AT) + block_index(0)
            for move in steps(word(walk), word(walk + 1), len(Move)):
                row, before, after = (word(move + field) for field in Move)
                with when(before >= 0):
                    stored = own_values(before)
                    for index, value in enumerate(state):
                        value.set(stored[index * stride])
                result = cell.advance(state, row, minimum(column, self.width - 1), part)
                if self.output:
                    with when(part.equals(0) & (column < self.width) & ~after.equals(REPEATED)):
                        self.output.write(row, column, result)
                with when(after >= 0):
                    stored = own_values(after)
                    for index, value in enumerate(state):
                        stored[index * stride] = value


@dataclass(frozen=True)
class ConvolutionCell:
    """The state is the column's last few inputs, oldest first."""

    x: Term
    taps: Term  # with a row for each tap
    bias: Term
    state_size: int
    has_silu: bool

    parts = 1

    def advance(self, state: Sequence[Var], row: Value, column: Value, part: Value) -> Value:
        inputs = [*(value.get() for value in state), self.x.at(row, column)]
        result = self.bias.at(row, column)
        for tap, x in enumerate(inputs):
            result = fma(self.taps.at(constant(tap, i32), column), x, result)
        for value, x in zip(state, inputs[1:], strict=True):
            value.set(x)
        return silu(result) if self.has_silu else result


@dataclass(frozen=True)
class RecurrenceCell:
    """The state is one column of a head's matrix from keys to values. Threads take keys in turn."""

    queries: Term | None  # A replay needs no result.
    keys: Term
    values: Term
    decay: Term
    strength: Term
    shape: tuple[int, int, int]  # heads, key size and value size
    groups: int
    is_delta: bool
    is_tiled: bool

    @property
    def parts(self) -> int:
        return min(1 << ((self.shape[1] - 1) // _STATE_PER_THREAD).bit_length(), WARP)

    @property
    def state_size(self) -> int:
        return -(-self.shape[1] // self.parts)

    def advance(self, state: Sequence[Var], row: Value, column: Value, part: Value) -> Value:
        heads, key_size, value_size = self.shape
        head = column // value_size
        group = head % self.groups if self.is_tiled else head // (heads // self.groups)

        def own_channels(term: Term) -> list[Value]:
            """The thread's part of the head's key or query, with zeros past its end."""
            channels = []
            for first in range(0, key_size, self.parts):
                is_whole = first + self.parts <= key_size
                index = part + first if is_whole else minimum(part + first, key_size - 1)
                value = term.at(row, group * key_size + index)
                channels.append(value if is_whole else select(part + first < key_size, value, 0.0))
            return channels

        def times_state(channels: Sequence[Value]) -> Value:
            total = constant(0, f32)
            for channel, value in zip(channels, state, strict=True):
                total = fma(channel, value, total)
            return warp_reduce(total, lanes=self.parts)

        keys = own_channels(self.keys)
        queries = own_channels(self.queries) if self.queries else None
        decay = self.decay.at(row, head)
        update = self.values.at(row, column)
        for value in state:
            value.set(value * decay)
        if self.is_delta:
            update -= times_state(keys)
        update *= self.strength.at(row, head)
        for value, key in zip(state, keys, strict=True):
            value.set(fma(key, update, value))
        return times_state(queries) if queries else update


@dataclass(frozen=True)
class PoolingCell:
    """An online softmax over the rows of a group.

    The state is the next row's index in its group. Then, for each open group, it has the top gate,
    the total weight and the weighted sum.
    """

    x: Term
    gates: Term
    bias: Term  # with a row for each index in a group
    width: int
    period: int
    open_groups: int

    parts = 1

    @property
    def state_size(self) -> int:
        return 1 + 3 * self.open_groups

    def advance(self, state: Sequence[Var], row: Value, column: Value, part: Value) -> Value:
        phase = state[0].to(i32) % self.period  # whatever a record from a damaged file holds
        sums = state[1:]
        # At a group's start, the next group becomes the current one, and an empty one opens.
        moved = [*[constant(0, f32)] * 3, *(value.get() for value in sums[:-3])]
        for value, at_start in zip(sums, moved, strict=True):
            value.set(select(phase.equals(0), at_start, value))
        for group in range(self.open_groups):
            top, weight, total = sums[3 * group : 3 * group + 3]
            own_column = column + group * self.width
            gate = self.gates.at(row, own_column) + self.bias.at(phase, own_column)
            old_top = select(weight > 0.0, top, gate)
            top.set(maximum(old_top, gate))
            rescale = exp(old_top - top)
            own_weight = exp(gate - top)
            weight.set(fma(weight, rescale, own_weight))
            total.set(fma(total, rescale, own_weight * self.x.at(row, own_column)))
        state[0].set(((phase + 1) % self.period).to(f32))
        return sums[-1] / sums[-2]
