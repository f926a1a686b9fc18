"""Kernels whose tile is one row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from stretto.backends.layout.activations import BLOCK, FLOATS, RowLayout, blocks_in
from stretto.backends.layout.panels import PANEL, QUADS, FloatPanels, Panels, Strip
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import lane_max, lane_sum, log, maximum, minimum, reduce, sine_of_turns
from stretto.jit.primitives import fma, sqrt, widen
from stretto.jit.values import (
    Index,
    Pointer,
    Value,
    Var,
    constant,
    f32,
    f64,
    i8,
    i32,
    i64,
    join,
    select,
    u8,
    vector,
)


def row_of(frame: Frame, name: str, row: Index, width: int, form: RowLayout = FLOATS) -> Pointer:
    return frame.pointer(name) + row * form.stride(width)


def pieces(count: int, lanes: int = BLOCK) -> Iterator[tuple[Index, int]]:
    """Cover `count` values exactly: the offset and width of full vectors, then of the rest."""
    whole = count - count % lanes
    for offset in loop(0, whole, lanes):
        yield offset, lanes
    if count % lanes:
        yield whole, count % lanes


def write_row(frame: Frame, row: Index, width: int, form: RowLayout, values: Pointer) -> None:
    """A row of `out`, from f32 values that may be read up to the end of their last block."""
    out = row_of(frame, "out", row, width, form)
    for block in loop(blocks_in(width)):
        form.write(out, block, values.load(block * BLOCK, BLOCK))


def first_highest(scores: Pointer, count: Index) -> tuple[Value, Value]:
    """The highest of whole blocks of scores, and the first place where it stands; 0 among NaNs."""
    top, where = Var(constant(-math.inf, f32, BLOCK)), Var(constant(0, i32, BLOCK))
    for at in loop(0, count, BLOCK):
        block = scores.load(at, BLOCK)
        where.set(select(block > top, vector(range(BLOCK), i32) + at.to(i32), where))
        top.set(maximum(block, top))
    score = lane_max(top.get())
    return score, reduce(select(top.equals(score), where, 2**31 - 1), minimum).to(i64)


def inverse_rms(x: Pointer, width: int, epsilon: float) -> Value:
    squares = Var(constant(0, f32, BLOCK))
    for offset, lanes in pieces(width):
        part = x.load(offset, lanes)
        if lanes < BLOCK:
            part = join([*part.split(1), *[constant(0, f32)] * (BLOCK - lanes)])
        squares.set(fma(part, part, squares))
    return 1.0 / sqrt(lane_sum(squares.get()) / width + epsilon)


@dataclass(frozen=True)
class NormRow:
    width: int
    epsilon: float
    form: RowLayout
    is_centred: bool = False

    def trace(self, tile: Value, frame: Frame) -> None:
        x, weight = row_of(frame, "x", tile, self.width).cast(f32), frame.pointer("weight", f32)
        out = row_of(frame, "out", tile, self.width, self.form)
        if self.is_centred:
            total, centred = Var(constant(0, f32)), frame.scratch(f32, self.width + BLOCK)
            for i in loop(self.width):
                total += x[i]
            for at in loop(0, self.width, BLOCK):
                centred[at] = x.load(at, BLOCK) - total / self.width
            x = centred
        scale = inverse_rms(x, self.width, self.epsilon)
        for block in loop(blocks_in(self.width)):
            values = x.load(block * BLOCK, BLOCK) * scale * weight.load(block * BLOCK, BLOCK)
            self.form.write(out, block, values)


@dataclass(frozen=True)
class NormHeads:
    heads: int
    size: int
    epsilon: float
    form: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        width, weight = self.heads * self.size, frame.pointer("weight", f32)
        x, row = row_of(frame, "x", tile, width).cast(f32), frame.scratch(f32, width + BLOCK)
        for head in loop(0, width, self.size):
            scale = inverse_rms(x + head, self.size, self.epsilon)
            for i, lanes in pieces(self.size):
                row[head + i] = x.load(head + i, lanes) * scale * weight.load(i, lanes)
        write_row(frame, tile, width, self.form, row)


@dataclass(frozen=True)
class Stretch:
    """Of each head of the rows `name`, `size` values from the argument `first{name}` on."""

    name: str
    head_size: int
    size: int


@dataclass(frozen=True)
class SpliceRow:
    heads: int
    stretches: tuple[Stretch, ...]
    form: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        size = sum(stretch.size for stretch in self.stretches)
        row = frame.scratch(f32, self.heads * size + BLOCK)
        for head in loop(self.heads):
            to = row + head * size
            for each in self.stretches:
                x = row_of(frame, each.name, tile, self.heads * each.head_size).cast(f32)
                x += head * each.head_size + frame.integer(f"first{each.name}")
                for i, lanes in pieces(each.size):
                    to[i] = x.load(i, lanes)
                to += each.size
        write_row(frame, tile, self.heads * size, self.form, row)


@dataclass(frozen=True)
class EmbedRow:
    """A row of the table, read from its panel: a tied table is held once."""

    layout: Panels
    width: int
    heads: int = 1  # such rows, side by side

    def trace(self, tile: Value, frame: Frame) -> None:
        out = row_of(frame, "out", tile, self.heads * self.width).cast(f32)
        for head in loop(self.heads):
            token = frame.pointer("tokens", i32)[tile * self.heads + head].to(i64)
            self._read(frame, token, out + head * self.width)

    def _read(self, frame: Frame, token: Value, out: Pointer) -> None:
        layout, lane = self.layout, token % PANEL
        panel = frame.pointer("table") + token // PANEL * layout.panel_bytes(self.width)
        if isinstance(layout, FloatPanels):
            for column in loop(self.width):
                out[column] = widen(panel.cast(layout.type)[column * PANEL + lane])
            return
        form = layout.activations
        for number in loop(self.width // BLOCK):
            strip = Strip(layout, panel + number // layout.subblocks * layout.block_bytes, lane, 1)
            part = number % layout.subblocks
            codes = join([strip.codes(part, quad) for quad in range(QUADS)])
            levels = codes.view(i8 if layout.is_signed else u8).to(i32) - form.zero
            for offset, group_levels in enumerate(levels.split(form.group)):
                scale, *minimum = strip.factors()(part * form.groups + offset)
                out[number * BLOCK + offset * form.group] = sum(
                    minimum, scale * group_levels.to(f32)
                )


@dataclass(frozen=True)
class RotationsRow:
    count: int
    magnitude: float
    growth: float
    period: int
    group: int

    def trace(self, tile: Value, frame: Frame) -> None:
        position = frame.pointer("positions", i32)[tile] // self.group * self.group
        grown = 1.0 + self.growth * log((position // self.period + 1).to(f32))
        out = row_of(frame, "out", tile, 2 * self.count).cast(f32)
        for offset, lanes in pieces(self.count, 8):
            turns = frame.pointer("turns", f64).load(offset, lanes) * position.to(f64)
            out[offset] = sine_of_turns(turns + 0.25) * (self.magnitude * grown)
            out[self.count + offset] = sine_of_turns(turns) * (self.magnitude * grown)


@dataclass(frozen=True)
class PickRow:
    width: int
    form: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        x = row_of(frame, "x", frame.pointer("rows", i32)[tile].to(i64), self.width).cast(f32)
        write_row(frame, tile, self.width, self.form, x)


@dataclass(frozen=True)
class PlaceRow:
    """The reverse of `PickRow`."""

    width: int

    def trace(self, tile: Value, frame: Frame) -> None:
        x = row_of(frame, "x", tile, self.width).cast(f32)
        write_row(frame, frame.pointer("rows", i32)[tile].to(i64), self.width, FLOATS, x)
