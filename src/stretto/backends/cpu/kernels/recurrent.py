"""Recurrent ops. A tile takes one sequence's rows in order, for a part of the state.

Each row moves the state from one place to another, or updates it where it lies. So starting from a
checkpoint and leaving one behind cost no copy. A tree's rows have places in scratch memory.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.backends.cpu.kernels.functions import silu
from stretto.backends.cpu.kernels.rows import row_of
from stretto.backends.layout.activations import BLOCK, blocks_in
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import exp, maximum
from stretto.jit.primitives import fma, prefetch
from stretto.jit.values import Index, Pointer, Value, Var, constant, f32, i32, i64, select, u32

_CHAINS = 4  # of additions side by side, since each waits for the one before it
_COLUMNS = 8 * BLOCK  # in a tile of a convolution
_ROWS_AHEAD = 4


class Move(IntEnum):
    """A place is a record, or below 0 one of the tile's own."""

    ROW = 0
    BEFORE = auto()
    AFTER = auto()
    SIZE = auto()


@dataclass(frozen=True)
class Walk:
    """What the kernels share. One that replays only moves the state, and has no result."""

    record_stride: int  # bytes
    tree_rows: int
    replays: bool

    def moves(
        self, frame: Frame, tile: Value, part_size: int
    ) -> Iterator[tuple[Value, Value, Pointer, Pointer]]:
        """For each row: the tile's part, the row, and that part of the state before and after."""
        parts, own = frame.integer("parts"), frame.scratch(f32, self.tree_rows * part_size)
        part, bounds = tile % parts, frame.pointer("bounds", i32) + tile // parts

        def state(place: Value) -> Pointer:
            record = (frame.pointer("records") + place * self.record_stride).cast(f32)
            return (record + part * part_size).unless(place < 0, own + ~place * part_size)

        for number in loop(bounds[0], bounds[1]):
            move = frame.pointer("moves", i32) + number * Move.SIZE
            row, before, after = (move[field].to(i64) for field in range(Move.SIZE))
            yield part, row, state(before), state(after)


@dataclass(frozen=True)
class Convolve:
    """The state is [block][row, oldest first][column]."""

    walk: Walk
    width: int
    taps: int

    @property
    def parts(self) -> int:
        return -(-self.width // self._columns)

    @property
    def _columns(self) -> int:
        return math.gcd(blocks_in(self.width) * BLOCK, _COLUMNS)

    @property
    def part_size(self) -> int:
        return (self.taps - 1) * self._columns

    def trace(self, tile: Value, frame: Frame) -> None:
        padded, past = blocks_in(self.width) * BLOCK, self.taps - 1
        for part, row, before, after in self.walk.moves(frame, tile, self.part_size):
            x = row_of(frame, "x", row, self.width).cast(f32)
            later = row_of(frame, "x", row + _ROWS_AHEAD, self.width).cast(f32)
            for at in loop(0, self._columns, BLOCK):
                column = part * self._columns + at
                prefetch(later + column, 4 * BLOCK)
                newest = [before.load(at * past + n * BLOCK, BLOCK) for n in range(past)]
                newest.append(x.load(column, BLOCK))
                for n in range(past):
                    after[at * past + n * BLOCK] = newest[n + 1]
                if not self.walk.replays:
                    y = frame.pointer("bias", f32).load(column, BLOCK)
                    for n, values in enumerate(newest):
                        tap = frame.pointer("taps", f32).load(n * padded + column, BLOCK)
                        y = fma(tap, values, y)
                    row_of(frame, "out", row, self.width).cast(f32)[column] = silu(y)


@dataclass(frozen=True)
class Recur:
    """The columns of a head's matrix do not meet, so the state is [head][strip][key][column]."""

    walk: Walk
    heads: int
    groups: int
    key_size: int
    value_size: int
    is_delta: bool
    is_tiled: bool

    @property
    def _lanes(self) -> int:
        return math.gcd(self.value_size, BLOCK)

    @property
    def parts(self) -> int:
        return self.heads * self.value_size // self._lanes

    @property
    def part_size(self) -> int:
        return self.key_size * self._lanes

    def _keys(self) -> Iterator[tuple[Index, int]]:
        """Each index of a key, and the chain that sums it."""
        whole = self.key_size - self.key_size % _CHAINS
        for first in loop(0, whole, _CHAINS):
            yield from ((first + chain, chain) for chain in range(_CHAINS))
        yield from ((i, 0) for i in range(whole, self.key_size))

    def trace(self, tile: Value, frame: Frame) -> None:
        lanes, key_width = self._lanes, self.groups * self.key_size
        width = self.heads * self.value_size

        def read(name: str, row: Value, columns: int, offset: Value, size: int) -> Pointer:
            later = row_of(frame, name, row + _ROWS_AHEAD, columns).cast(f32)
            prefetch(later + offset, 4 * size)
            return row_of(frame, name, row, columns).cast(f32) + offset

        def chains() -> list[Var]:
            return [Var(constant(0, f32, lanes)) for _ in range(_CHAINS)]

        for part, row, before, after in self.walk.moves(frame, tile, self.part_size):
            head = part * lanes // self.value_size
            group = head % self.groups if self.is_tiled else head // (self.heads // self.groups)
            k = read("keys", row, key_width, group * self.key_size, self.key_size)
            v = read("values", row, width, part * lanes, lanes).load(0, lanes)
            decay, strength = (read(n, row, self.heads, head, 1)[0] for n in ("decay", "strength"))
            if self.is_delta:
                sums = chains()
                for i, chain in self._keys():
                    sums[chain].set(fma(k[i], before.load(i * lanes, lanes), sums[chain]))
                v -= decay * sum(sums[1:], sums[0].get())
            update, sums = v * strength, chains()
            if not self.walk.replays:
                q = read("queries", row, key_width, group * self.key_size, self.key_size)
            for i, chain in self._keys():
                state = fma(k[i], update, before.load(i * lanes, lanes) * decay)
                after[i * lanes] = state
                if not self.walk.replays:
                    sums[chain].set(fma(q[i], state, sums[chain]))
            if not self.walk.replays:
                out = row_of(frame, "out", row, width).cast(f32)
                out[part * lanes] = sum(sums[1:], sums[0].get())


@dataclass(frozen=True)
class Pool:
    """A part's state is [half][top, mass, total][column], and a count of the group's rows."""

    walk: Walk
    width: int
    period: int
    halves: int

    @property
    def _lanes(self) -> int:
        return math.gcd(self.width, BLOCK)

    @property
    def parts(self) -> int:
        return self.width // self._lanes

    @property
    def part_size(self) -> int:
        return (3 * self.halves + 1) * self._lanes

    def trace(self, tile: Value, frame: Frame) -> None:
        lanes, whole, counter = self._lanes, self.halves * self.width, 3 * self.halves * self._lanes
        for part, row, before, after in self.walk.moves(frame, tile, self.part_size):
            phase = before.cast(u32)[counter] % self.period  # A record may have come from a disk.
            bias = frame.pointer("bias", f32) + phase * (blocks_in(whole) * BLOCK)
            sums = [before.load(n * lanes, lanes) for n in range(3 * self.halves)]
            moved = zip([constant(0, f32, lanes)] * 3 + sums, sums, strict=False)
            sums = [select(phase.equals(0), *pair) for pair in moved]
            for half in range(self.halves):
                at, (top, mass, total) = half * self.width + part * lanes, sums[3 * half :][:3]
                x, gate = (
                    row_of(frame, n, row, whole).cast(f32).load(at, lanes) for n in ("x", "gates")
                )
                gate += bias.load(at, lanes)
                old = select(mass > 0.0, top, gate)
                top = maximum(old, gate)
                fading, weight = exp(old - top), exp(gate - top)
                mass, total = fma(mass, fading, weight), fma(total, fading, weight * x)
                for n, values in enumerate((top, mass, total), 3 * half):
                    after[n * lanes] = values
            after.cast(u32)[counter] = phase + 1
            if not self.walk.replays:
                row_of(frame, "out", row, self.width).cast(f32)[part * lanes] = total / mass
