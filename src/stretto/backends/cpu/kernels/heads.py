"""Heads on their way into attention: normalised, rotated, and for keys and values, stored."""

from dataclasses import dataclass

from stretto.backends.cpu.forms import BLOCK, blocks_in
from stretto.backends.cpu.kernels.rows import inverse_rms, pieces, row_of
from stretto.graph.step import PAGE
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import minimum
from stretto.jit.primitives import to_half
from stretto.jit.values import Index, Pointer, Value, f16, f32, i32, i64


@dataclass(frozen=True)
class Heads:
    """How to read a head from the rows called `name`."""

    name: str
    count: int
    size: int
    epsilon: float | None = None  # of its RMS norm, if it has one
    rotated: int = 0  # leading values that RoPE turns
    adjacent: bool = False

    def read(self, frame: Frame, row: Value, head: Value, out: Pointer, scale: float = 1) -> None:
        x = row_of(frame, self.name, row, self.count * self.size).cast(f32) + head * self.size
        norm = None if self.epsilon is None else inverse_rms(x, self.size, self.epsilon)

        def load(offset: Index, lanes: int) -> Value:
            values = x.load(offset, lanes)
            if norm is not None:
                values *= norm * frame.pointer(f"{self.name}_weight", f32).load(offset, lanes)
            return values * scale

        half = self.rotated // 2
        if half:
            angles = row_of(frame, f"{self.name}_rotations", row, self.rotated).cast(f32)
            for i, lanes in pieces(half, 16):
                cos, sin = angles.load(i, lanes), angles.load(half + i, lanes)
                if self.adjacent:
                    pairs = load(2 * i, 2 * lanes)
                    a, b = pairs[::2], pairs[1::2]
                    out[2 * i] = (a * cos - b * sin).interleave(a * sin + b * cos)
                else:
                    a, b = load(i, lanes), load(half + i, lanes)
                    out[i], out[half + i] = a * cos - b * sin, a * sin + b * cos
        for i, lanes in pieces(self.size - self.rotated):
            out[self.rotated + i] = load(self.rotated + i, lanes)


@dataclass(frozen=True)
class PageLayout:
    """For each head, f16 keys[value][position] and then values[block][position][value in block].

    Both are panels, so scores and weighted values are ordinary matrix products. A latent cache
    holds keys alone, whose last `value_size` values are transposed when they are needed.
    """

    heads: int
    key_size: int
    value_size: int
    is_latent: bool = False
    page_stride: int = 0  # bytes; a page holds all layers, so it is resident only while in use

    @property
    def value_blocks(self) -> int:
        return blocks_in(self.value_size)

    @property
    def head_halves(self) -> int:
        return (self._values_from + self.value_blocks * BLOCK) * PAGE

    @property
    def _values_from(self) -> int:
        return self.key_size - self.value_size * self.is_latent

    @property
    def stored_blocks(self) -> int:
        """Of values that are stored apart from the keys."""
        return 0 if self.is_latent else self.value_blocks

    @property
    def layer_bytes(self) -> int:
        return 2 * self.heads * self.head_halves

    def keys(self, cache: Pointer, page: Value, head: Value) -> Pointer:
        return cache + page.to(i64) * (self.page_stride // 2) + head * self.head_halves

    def values(self, cache: Pointer, page: Value, head: Value, block: Index) -> Pointer:
        return self.keys(cache, page, head) + (self._values_from + block * BLOCK) * PAGE


@dataclass(frozen=True)
class StoreHeads:
    """A tile is one head of up to `PAGE` rows: they share the cache lines of its keys."""

    layout: PageLayout
    keys: Heads
    values: Heads | None

    def trace(self, tile: Value, frame: Frame) -> None:
        layout, cache, groups = self.layout, frame.pointer("cache", f16), frame.count("groups")
        head, first = tile // groups, tile % groups * PAGE
        key = frame.scratch(f32, layout.key_size)
        halves = frame.scratch(f16, layout.key_size)
        value = frame.scratch(f32, layout.value_blocks * BLOCK)
        for row in loop(first, minimum(first + PAGE, frame.count("rows"))):
            slot = frame.pointer("slots", i32)[row].to(i64)
            page, position = slot // PAGE, slot % PAGE
            self.keys.read(frame, row, head, key)
            if self.values:
                self.values.read(frame, row, head, value)
            for offset, lanes in pieces(layout.key_size):
                halves[offset] = to_half(key.load(offset, lanes))
            for block in loop(layout.stored_blocks):
                stored = layout.values(cache, page, head, block)
                stored[position * BLOCK] = to_half(value.load(block * BLOCK, BLOCK))
            for offset, lanes in pieces(layout.key_size, 8):
                for i in range(lanes):
                    layout.keys(cache, page, head)[(offset + i) * PAGE + position] = halves[
                        offset + i
                    ]


@dataclass(frozen=True)
class CopySlots:
    """A tile copies one head's positions between the slots of (from, to) pairs, in their order."""

    layout: PageLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        layout, cache, head = self.layout, frame.pointer("cache", f16), tile
        for pair in loop(frame.count("pair_count")):
            source, to = (frame.pointer("pairs", i32)[2 * pair + side].to(i64) for side in (0, 1))
            old, new = (layout.keys(cache, s // PAGE, head) + s % PAGE for s in (source, to))
            for i in loop(layout.key_size):
                new[i * PAGE] = old[i * PAGE]
            for block in loop(layout.stored_blocks):
                old, new = (layout.values(cache, s // PAGE, head, block) for s in (source, to))
                new[to % PAGE * BLOCK] = old.load(source % PAGE * BLOCK, BLOCK)
