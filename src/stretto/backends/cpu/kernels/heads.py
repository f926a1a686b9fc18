"""Heads on their way into attention: normalised, rotated, and for keys and values, stored."""

from dataclasses import dataclass

from stretto.backends.cpu.kernels.rows import inverse_rms, pieces, row_of, write_row
from stretto.backends.layout.activations import BLOCK, RowLayout
from stretto.backends.layout.pages import PageLayout
from stretto.formats.caches import RUN, Basis
from stretto.graph.step import PAGE
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import minimum
from stretto.jit.primitives import fma, table, to_half
from stretto.jit.values import Index, Pointer, Value, constant, f16, f32, i32, vector


@dataclass(frozen=True)
class Heads:
    """How to read a head from the rows called `name`."""

    name: str
    count: int
    size: int
    epsilon: float | None = None  # of its RMS norm, if it has one
    rotated: int = 0  # leading values that RoPE turns
    interleaved: bool = False
    basis: Basis | None = None  # of the cache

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
                if self.interleaved:
                    pairs = load(2 * i, 2 * lanes)
                    a, b = pairs[::2], pairs[1::2]
                    out[2 * i] = (a * cos - b * sin).interleave(a * sin + b * cos)
                else:
                    a, b = load(i, lanes), load(half + i, lanes)
                    out[i], out[half + i] = a * cos - b * sin, a * sin + b * cos
        for i, lanes in pieces(self.size - self.rotated):
            out[self.rotated + i] = load(self.rotated + i, lanes)
        if self.basis:
            turn(out, self.basis)


@dataclass(frozen=True)
class HeadsRow:
    """A tile is one row of heads, for a consumer that does not read them itself."""

    heads: Heads
    form: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        width = self.heads.count * self.heads.size
        row = frame.scratch(f32, width + BLOCK)
        for head in loop(self.heads.count):
            self.heads.read(frame, tile, head, row + head * self.heads.size)
        write_row(frame, tile, width, self.form, row)


def _hadamard(x: Pointer, basis: Basis, width: int) -> None:
    for at in loop(0, width, RUN):
        run = x.load(at, RUN)
        for half in (1, 2, 4, 8, 16):
            signs = vector([-1 if lane & half else 1 for lane in range(RUN)], f32)
            run = fma(run, signs, run.shuffle([lane ^ half for lane in range(RUN)]))
        x[at] = run
    for half in (RUN << n for n in range((basis.block // RUN).bit_length() - 1)):
        for pair in loop(0, width // 2, RUN):
            low = x + (pair // half * (2 * half) + pair % half)
            a, b = low.load(0, RUN), low.load(half, RUN)
            low[0], low[half] = a + b, a - b


def _sign(x: Pointer, basis: Basis, sketch: int, out: Pointer) -> None:
    factors = table(tuple(sign * basis.norm for sign in basis.signs(sketch)), f32)
    for at in loop(0, basis.padded, RUN):
        out[at] = x.load(at, RUN) * factors.load(at, RUN)


def turn(x: Pointer, basis: Basis) -> None:
    """In place. `x` has room for the basis's width."""
    if basis.size < basis.padded:
        x[basis.size] = constant(0, f32, basis.padded - basis.size)
    for sketch in reversed(range(basis.sketches)):
        _sign(x, basis, sketch, x + sketch * basis.padded)
    _hadamard(x, basis, basis.width)


def turn_back(x: Pointer, basis: Basis) -> None:
    _hadamard(x, basis, basis.padded)
    _sign(x, basis, 0, x)


@dataclass(frozen=True)
class StoreHeads:
    """A tile is one head of up to `PAGE` rows: they share the cache lines of its keys."""

    layout: PageLayout
    keys: Heads
    values: Heads | None

    def trace(self, tile: Value, frame: Frame) -> None:
        layout, groups = self.layout, frame.count("groups")
        head, first, size = tile // groups, tile % groups * PAGE, layout.keys.size
        key, halves = frame.scratch(f32, size), frame.scratch(f16, size)
        value = frame.scratch(f32, layout.values.rows)
        for row in loop(first, minimum(first + PAGE, frame.count("rows"))):
            keys, values = _slot(layout, frame, frame.pointer("slots", i32)[row], head)
            self.keys.read(frame, row, head, key)
            for offset, lanes in pieces(size):
                halves[offset] = to_half(key.load(offset, lanes))
            if self.values:
                self.values.read(frame, row, head, value)
                for at in loop(0, layout.values.rows, RUN):
                    values[at * PAGE] = to_half(value.load(at, RUN))
            for offset, lanes in pieces(size, 8):
                for i in range(lanes):
                    keys[(offset + i) * PAGE] = halves[offset + i]


def _slot(layout: PageLayout, frame: Frame, slot: Value, head: Value) -> tuple[Pointer, Pointer]:
    """A position's first key and first value."""
    at, position = layout.head(frame.pointer("cache"), slot // PAGE, head), slot % PAGE
    return at.cast(f16) + position, (at + layout.values_offset).cast(f16) + position * RUN


@dataclass(frozen=True)
class CopySlots:
    """A tile copies one head's positions between the slots of (from, to) pairs, in their order."""

    layout: PageLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        layout, pairs = self.layout, frame.pointer("pairs", i32)
        for pair in loop(frame.count("pair_count")):
            old, new = (_slot(layout, frame, pairs[2 * pair + side], tile) for side in (0, 1))
            for at in loop(0, layout.keys.size * PAGE, PAGE):
                new[0][at] = old[0][at]
            for at in loop(0, 0 if layout.is_latent else layout.values.rows * PAGE, RUN * PAGE):
                new[1][at] = old[1].load(at, RUN)
