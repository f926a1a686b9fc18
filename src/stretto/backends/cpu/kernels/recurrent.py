"""Recurrent ops: the causal convolution, the scans of Mamba-2 and the delta rule, and pooling.

A layer's state is cut into independent parts, and a tile takes one sequence's rows in order for one
part. Each row moves the state from one place to another, or updates it where it lies. So starting
from a checkpoint and leaving one behind cost no copy. A draft tree's rows keep their states in
scratch memory. `graph/recurrent.py` defines the ops.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.backends.cpu.kernels.functions import silu
from stretto.backends.cpu.kernels.rows import row_of
from stretto.backends.layout.activations import BLOCK, FLOATS, blocks_in
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import exp, maximum
from stretto.jit.primitives import fma, prefetch
from stretto.jit.values import Index, Pointer, Value, Var, constant, f32, i32, i64, select, u32

_CHAINS = 4  # of additions side by side, since each waits for the one before it
_MAX_COLUMNS = 8 * BLOCK  # in a tile of a convolution
_ROWS_AHEAD = 4  # A tile reads a little of each row, so it prefetches the rows to come.


class MoveField(IntEnum):
    """Offsets in the record of a move, which says what one row does to the state.

    A place is the number of a record in the pool, or `~n` for place `n` of the tile's scratch.
    """

    ROW = 0
    BEFORE = auto()  # the place of the state that it reads
    AFTER = auto()  # the place of the state that it writes
    SIZE = auto()


@dataclass(frozen=True)
class Scan:
    """The loop over a sequence's rows, which all of these kernels share."""

    record_stride: int  # bytes
    tree_rows: int  # places in scratch memory
    is_replay: bool  # A replay of a tree's accepted path only moves the state, and has no output.

    def moves(
        self, frame: Frame, tile: Value, part_size: int
    ) -> Iterator[tuple[Value, Value, Pointer, Pointer]]:
        """For each row: the tile's part, the row, and that part of the state before and after."""
        parts = frame.integer("parts")
        tree_states = frame.scratch(f32, self.tree_rows * part_size)
        part = tile % parts
        bounds = frame.pointer("bounds", i32) + tile // parts

        def state(place: Value) -> Pointer:
            record = (frame.pointer("records") + place * self.record_stride).cast(f32)
            return (record + part * part_size).unless(place < 0, tree_states + ~place * part_size)

        for number in loop(bounds[0], bounds[1]):
            move = frame.pointer("moves", i32) + number * MoveField.SIZE
            row, before, after = (move[field].to(i64) for field in range(MoveField.SIZE))
            yield part, row, state(before), state(after)


@dataclass(frozen=True)
class Convolve:
    """A depthwise causal convolution. The state is [block][row, oldest first][column]."""

    scan: Scan
    width: int
    taps: int
    has_silu: bool

    @property
    def _columns(self) -> int:
        return math.gcd(blocks_in(self.width) * BLOCK, _MAX_COLUMNS)

    @property
    def parts(self) -> int:
        return -(-self.width // self._columns)

    @property
    def part_size(self) -> int:
        return (self.taps - 1) * self._columns

    def trace(self, tile: Value, frame: Frame) -> None:
        padded_width = blocks_in(self.width) * BLOCK
        past = self.taps - 1
        for part, row, before, after in self.scan.moves(frame, tile, self.part_size):
            x = row_of(frame, "x", row, self.width).cast(f32)
            later = row_of(frame, "x", row + _ROWS_AHEAD, self.width).cast(f32)
            for at in loop(0, self._columns, BLOCK):
                column = part * self._columns + at
                prefetch(later + column, FLOATS.block_bytes)
                window = [before.load(at * past + n * BLOCK, BLOCK) for n in range(past)]
                window.append(x.load(column, BLOCK))
                for n in range(past):
                    after[at * past + n * BLOCK] = window[n + 1]
                if not self.scan.is_replay:
                    y = frame.pointer("bias", f32).load(column, BLOCK)
                    for n, values in enumerate(window):
                        tap = frame.pointer("taps", f32).load(n * padded_width + column, BLOCK)
                        y = fma(tap, values, y)
                    if self.has_silu:
                        y = silu(y)
                    row_of(frame, "out", row, self.width).cast(f32)[column] = y


@dataclass(frozen=True)
class LinearRecurrence:
    """Mamba-2 or the gated delta rule, on each head's matrix S from keys to values.

        S = decay * S + strength * outer(k, v)      out = q @ S

    The delta rule first subtracts `k @ (decay * S)` from v. The columns of S do not meet, so a part
    is a strip of them, and the state is [head][strip][key][column].
    """

    scan: Scan
    heads: int
    groups: int  # of heads that share a query and a key
    key_size: int
    value_size: int
    is_delta: bool
    is_tiled: bool  # head h belongs to group h % groups; otherwise a group's heads are neighbours

    @property
    def _lanes(self) -> int:
        return math.gcd(self.value_size, BLOCK)

    @property
    def parts(self) -> int:
        return self.heads * self.value_size // self._lanes

    @property
    def part_size(self) -> int:
        return self.key_size * self._lanes

    def _key_channels(self) -> Iterator[tuple[Index, int]]:
        """Yield each channel of a key, and the chain of additions that it belongs to."""
        whole = self.key_size - self.key_size % _CHAINS
        for first in loop(0, whole, _CHAINS):
            for chain in range(_CHAINS):
                yield first + chain, chain
        for channel in range(whole, self.key_size):
            yield channel, 0

    def trace(self, tile: Value, frame: Frame) -> None:
        lanes = self._lanes
        key_width = self.groups * self.key_size
        width = self.heads * self.value_size

        def read(name: str, row: Value, columns: int, offset: Value, size: int) -> Pointer:
            later = row_of(frame, name, row + _ROWS_AHEAD, columns).cast(f32)
            prefetch(later + offset, f32.size * size)
            return row_of(frame, name, row, columns).cast(f32) + offset

        def new_chains() -> list[Var]:
            return [Var(constant(0, f32, lanes)) for _ in range(_CHAINS)]

        def total(chains: list[Var]) -> Value:
            return sum(chains[1:], chains[0].get())

        for part, row, before, after in self.scan.moves(frame, tile, self.part_size):
            head = part * lanes // self.value_size
            group = head % self.groups if self.is_tiled else head // (self.heads // self.groups)
            k = read("keys", row, key_width, group * self.key_size, self.key_size)
            v = read("values", row, width, part * lanes, lanes).load(0, lanes)
            decay = read("decay", row, self.heads, head, 1)[0]
            strength = read("strength", row, self.heads, head, 1)[0]
            if self.is_delta:
                recalled = new_chains()
                for i, chain in self._key_channels():
                    recalled[chain].set(fma(k[i], before.load(i * lanes, lanes), recalled[chain]))
                v -= decay * total(recalled)
            update = v * strength
            result = new_chains()
            if not self.scan.is_replay:
                q = read("queries", row, key_width, group * self.key_size, self.key_size)
            for i, chain in self._key_channels():
                state = fma(k[i], update, before.load(i * lanes, lanes) * decay)
                after[i * lanes] = state
                if not self.scan.is_replay:
                    result[chain].set(fma(q[i], state, result[chain]))
            if not self.scan.is_replay:
                out = row_of(frame, "out", row, width).cast(f32)
                out[part * lanes] = total(result)


_POOL_VECTORS = 3  # in the state of an online softmax: max gate, sum of weights, weighted sum


@dataclass(frozen=True)
class SoftmaxPool:
    """The mean of a group's rows so far, weighted in each column by an online softmax of gates.

    With two halves the groups overlap: a row's first half counts towards the next group. A part's
    state is [half][max gate, sum of weights, weighted sum][column], and a count of its rows.
    """

    scan: Scan
    width: int
    period: int  # rows in a group
    halves: int

    @property
    def _lanes(self) -> int:
        return math.gcd(self.width, BLOCK)

    @property
    def parts(self) -> int:
        return self.width // self._lanes

    @property
    def part_size(self) -> int:
        return (_POOL_VECTORS * self.halves + 1) * self._lanes

    def trace(self, tile: Value, frame: Frame) -> None:
        lanes = self._lanes
        x_width = self.halves * self.width
        vectors = _POOL_VECTORS * self.halves
        counter = vectors * lanes
        for part, row, before, after in self.scan.moves(frame, tile, self.part_size):
            phase = before.cast(u32)[counter] % self.period  # A record may have come from a disk.
            bias = frame.pointer("bias", f32) + phase * (blocks_in(x_width) * BLOCK)
            stored = [before.load(n * lanes, lanes) for n in range(vectors)]
            # When a group begins, the first half starts afresh and hands its sums to the second.
            shifted = [constant(0, f32, lanes)] * _POOL_VECTORS + stored[:-_POOL_VECTORS]
            state = [select(phase.equals(0), a, b) for a, b in zip(shifted, stored, strict=True)]
            for half in range(self.halves):
                first = _POOL_VECTORS * half
                max_gate, weight_sum, total = state[first : first + _POOL_VECTORS]
                column = half * self.width + part * lanes
                x = row_of(frame, "x", row, x_width).cast(f32).load(column, lanes)
                gate = row_of(frame, "gates", row, x_width).cast(f32).load(column, lanes)
                gate += bias.load(column, lanes)
                old_max = select(weight_sum > 0.0, max_gate, gate)
                max_gate = maximum(old_max, gate)
                rescale = exp(old_max - max_gate)
                weight = exp(gate - max_gate)
                weight_sum = fma(weight_sum, rescale, weight)
                total = fma(total, rescale, weight * x)
                for n, values in enumerate((max_gate, weight_sum, total), first):
                    after[n * lanes] = values
            after.cast(u32)[counter] = phase + 1
            if not self.scan.is_replay:  # The last half is that of the row's own group.
                row_of(frame, "out", row, self.width).cast(f32)[part * lanes] = total / weight_sum
