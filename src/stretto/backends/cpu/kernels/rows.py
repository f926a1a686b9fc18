"""Kernels whose tile is one row of activations, and the helpers that other kernels share.

Each writes its argument `out`. One with an `out_layout` can quantise the row on the way.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from stretto.backends.layout.activations import BLOCK, FLOATS, RowLayout, blocks_in
from stretto.backends.layout.panels import PANEL, QUADS, FloatPanels, Panels, Strip
from stretto.jit.flow import loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import lane_max, lane_sum, log, maximum, minimum, reduce, sine_of_turns
from stretto.jit.primitives import fma, prefetch, sqrt, widen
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

_MIN_NORM_BLOCKS = 2  # in a tile of a norm
_MAX_NORM_TILES = 16  # for one row
_MAX_I32 = 2**31 - 1
_ANGLE_LANES = 8  # Angles are f64, so fewer of them fill the registers.


def row_of(frame: Frame, name: str, row: Index, width: int, layout: RowLayout = FLOATS) -> Pointer:
    """The address of a row of the activations in the argument `name`."""
    return frame.pointer(name) + row * layout.stride(width)


def pieces(count: int, lanes: int = BLOCK) -> Iterator[tuple[Index, int]]:
    """Cover `count` values exactly: the offset and width of full vectors, then of the rest."""
    whole = count - count % lanes
    for offset in loop(0, whole, lanes):
        yield offset, lanes
    if count % lanes:
        yield whole, count % lanes


def write_row(frame: Frame, row: Index, width: int, layout: RowLayout, values: Pointer) -> None:
    """Write a row of `out`, from f32 values that may be read up to the end of their last block."""
    out = row_of(frame, "out", row, width, layout)
    for block in loop(blocks_in(width)):
        layout.write(out, block, values.load(block * BLOCK, BLOCK))


def first_highest(scores: Pointer, count: Index) -> tuple[Value, Value]:
    """The maximum and the argmax of whole blocks of scores.

    Ties go to the lowest index. If all scores are NaN, the index is 0.
    """
    lane_maxima = Var(constant(-math.inf, f32, BLOCK))
    indices = Var(constant(0, i32, BLOCK))
    for at in loop(0, count, BLOCK):
        block = scores.load(at, BLOCK)
        indices.set(select(block > lane_maxima, vector(range(BLOCK), i32) + at.to(i32), indices))
        lane_maxima.set(maximum(block, lane_maxima))
    highest = lane_max(lane_maxima.get())
    candidates = select(lane_maxima.equals(highest), indices, _MAX_I32)
    return highest, reduce(candidates, minimum).to(i64)


def sum_of_squares(x: Pointer, width: int) -> Value:
    squares = Var(constant(0, f32, BLOCK))
    for offset, lanes in pieces(width):
        values = x.load(offset, lanes)
        if lanes < BLOCK:
            zeros = [constant(0, f32)] * (BLOCK - lanes)
            values = join([*values.split(1), *zeros])
        squares.set(fma(values, values, squares))
    return lane_sum(squares.get())


def inverse_rms(x: Pointer, width: int, epsilon: float) -> Value:
    """1 / sqrt(mean(x**2) + epsilon)"""
    return 1.0 / sqrt(sum_of_squares(x, width) / width + epsilon)


def _centred(frame: Frame, x: Pointer, width: int) -> Pointer:
    """A copy of `width` values without their mean, in scratch memory."""
    whole = width - width % BLOCK
    sums = Var(constant(0, f32, BLOCK))
    for block in loop(0, whole, BLOCK):
        sums += x.load(block, BLOCK)
    total = Var(lane_sum(sums.get()))
    for i in loop(whole, width):
        total += x[i]
    mean = total / width
    centred = frame.scratch(f32, width + BLOCK)
    for offset, lanes in pieces(width):
        centred[offset] = x.load(offset, lanes) - mean
    return centred


@dataclass(frozen=True)
class NormRow:
    """RMSNorm of a whole row. A centred one subtracts the mean first, as LayerNorm does.

    A job has a tile for each row, rounded up to a multiple of `tiles`. With few rows, the spare
    tiles take shares of a row. Each of them computes the row's statistics for itself.
    """

    width: int
    epsilon: float
    out_layout: RowLayout
    is_centred: bool = False
    has_bias: bool = False

    @property
    def tiles(self) -> int:
        """The most tiles that share a row."""
        return max(min(blocks_in(self.width) // _MIN_NORM_BLOCKS, _MAX_NORM_TILES), 1)

    def trace(self, tile: Value, frame: Frame) -> None:
        rows = frame.count("rows")
        shares = maximum(frame.integer("tiles") // rows, 1)
        share = tile % shares
        first, end = ((share + n) * blocks_in(self.width) // shares for n in (0, 1))
        with when(tile // shares < rows):
            self._write_blocks(frame, tile // shares, first, end)

    def _write_blocks(self, frame: Frame, row: Value, first: Value, end: Value) -> None:
        x = row_of(frame, "x", row, self.width).cast(f32)
        weight = frame.pointer("weight", f32)
        out = row_of(frame, "out", row, self.width, self.out_layout)
        with when(row.equals(0)):  # The step's other weights have pushed these out of the caches.
            for block in loop(first, end):
                prefetch(weight + block * BLOCK, BLOCK * f32.size)
        if self.is_centred:
            x = _centred(frame, x, self.width)
        scale = inverse_rms(x, self.width, self.epsilon)
        for block in loop(first, end):
            values = x.load(block * BLOCK, BLOCK) * scale * weight.load(block * BLOCK, BLOCK)
            if self.has_bias:
                values += frame.pointer("bias", f32).load(block * BLOCK, BLOCK)
            self.out_layout.write(out, block, values)


@dataclass(frozen=True)
class NormHeads:
    """RMSNorm or LayerNorm of each head of a row, with weights that the heads share."""

    heads: int
    size: int
    epsilon: float
    out_layout: RowLayout
    is_centred: bool = False

    def trace(self, tile: Value, frame: Frame) -> None:
        width = self.heads * self.size
        weight = frame.pointer("weight", f32)
        x = row_of(frame, "x", tile, width).cast(f32)
        row = frame.scratch(f32, width + BLOCK)
        for head in loop(0, width, self.size):
            values = _centred(frame, x + head, self.size) if self.is_centred else x + head
            scale = inverse_rms(values, self.size, self.epsilon)
            for i, lanes in pieces(self.size):
                row[head + i] = values.load(i, lanes) * scale * weight.load(i, lanes)
        write_row(frame, tile, width, self.out_layout, row)


@dataclass(frozen=True)
class HeadSlice:
    """`size` values of each head of the rows `name`, from the argument `first{name}` on."""

    name: str
    head_size: int
    size: int


@dataclass(frozen=True)
class SpliceRow:
    """Slicing and concatenation: each head of the result is these slices, side by side."""

    heads: int
    slices: tuple[HeadSlice, ...]
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        head_size = sum(each.size for each in self.slices)
        row = frame.scratch(f32, self.heads * head_size + BLOCK)
        for head in loop(self.heads):
            out = row + head * head_size
            for each in self.slices:
                x = row_of(frame, each.name, tile, self.heads * each.head_size).cast(f32)
                x += head * each.head_size + frame.integer(f"first{each.name}")
                for i, lanes in pieces(each.size):
                    out[i] = x.load(i, lanes)
                out += each.size
        write_row(frame, tile, self.heads * head_size, self.out_layout, row)


@dataclass(frozen=True)
class EmbedRow:
    """The embedding look-up. It reads the table's panels, so a tied table is held only once."""

    panels: Panels
    width: int
    heads: int = 1  # look-ups for each row, whose results lie side by side

    def trace(self, tile: Value, frame: Frame) -> None:
        out = row_of(frame, "out", tile, self.heads * self.width).cast(f32)
        for head in loop(self.heads):
            token = frame.pointer("tokens", i32)[tile * self.heads + head].to(i64)
            self._dequantise(frame, token, out + head * self.width)

    def _dequantise(self, frame: Frame, token: Value, out: Pointer) -> None:
        panels = self.panels
        lane = token % PANEL
        panel = frame.pointer("table") + token // PANEL * panels.panel_bytes(self.width)
        if isinstance(panels, FloatPanels):
            for column in loop(self.width):
                out[column] = widen(panel.cast(panels.type)[column * PANEL + lane])
            return
        activations = panels.activations  # which has the zero point and the size of a group
        for number in loop(self.width // BLOCK):
            block = panel + number // panels.subblocks * panels.block_bytes
            strip = Strip(panels, block, lane, lanes=1)
            subblock = number % panels.subblocks
            codes = join([strip.codes(subblock, quad) for quad in range(QUADS)])
            levels = codes.view(i8 if panels.is_signed else u8).to(i32) - activations.zero
            for group, group_levels in enumerate(levels.split(activations.group)):
                scale, *minima = strip.factors()(subblock * activations.groups + group)
                values = scale * group_levels.to(f32)
                if minima:
                    values += minima[0]
                out[number * BLOCK + group * activations.group] = values


@dataclass(frozen=True)
class RotationsRow:
    """RoPE's cosines and then its sines, at a row's position. `Rotations` explains the fields.

    The argument `turns` holds each frequency in full turns for each position, as f64.
    """

    count: int  # of frequencies
    magnitude: float
    growth: float
    period: int
    group: int
    growth_offset: int

    def trace(self, tile: Value, frame: Frame) -> None:
        position = frame.pointer("positions", i32)[tile] // self.group * self.group
        periods = (position + self.growth_offset) // self.period
        gain = 1.0 + self.growth * log((periods + 1).to(f32))
        out = row_of(frame, "out", tile, 2 * self.count).cast(f32)
        for offset, lanes in pieces(self.count, _ANGLE_LANES):
            turns = frame.pointer("turns", f64).load(offset, lanes) * position.to(f64)
            out[offset] = sine_of_turns(turns + 0.25) * (self.magnitude * gain)
            out[self.count + offset] = sine_of_turns(turns) * (self.magnitude * gain)


@dataclass(frozen=True)
class GatherRow:
    """out[tile] = x[rows[tile]]"""

    width: int
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        source = frame.pointer("rows", i32)[tile].to(i64)
        x = row_of(frame, "x", source, self.width).cast(f32)
        write_row(frame, tile, self.width, self.out_layout, x)


@dataclass(frozen=True)
class ScatterRow:
    """out[rows[tile]] = x[tile]"""

    width: int

    def trace(self, tile: Value, frame: Frame) -> None:
        x = row_of(frame, "x", tile, self.width).cast(f32)
        destination = frame.pointer("rows", i32)[tile].to(i64)
        write_row(frame, destination, self.width, FLOATS, x)
