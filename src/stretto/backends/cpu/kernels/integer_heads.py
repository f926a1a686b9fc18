"""Rounding queries, keys and values to 16-bit integers, as `layout/integer_pages.py` defines."""

from dataclasses import dataclass

from stretto.backends.cpu.kernels.heads import Heads
from stretto.backends.cpu.kernels.rows import pieces, sum_of_squares
from stretto.backends.layout.integer_pages import (
    LENGTH,
    MAX_VALUE,
    key_scales,
    key_words,
    value_codes,
    value_scales,
)
from stretto.backends.layout.pages import PageLayout
from stretto.formats.caches import RUN
from stretto.graph.step import PAGE
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import lane_max, lane_sum, maximum, minimum, nearest
from stretto.jit.primitives import absolute, sqrt, widen
from stretto.jit.values import (
    Pointer,
    Value,
    Var,
    bf16,
    constant,
    f32,
    i16,
    i32,
    i64,
    select,
    u16,
    u32,
)

# No scale is smaller, so that neither its inverse nor a weight's square leaves the normal floats.
_MIN_SCALE = 2.0**-30
_UNROLLED_STORES = 8  # of a head's codes, which do not lie side by side in a page


def _as_scale(x: Value) -> Value:
    """The least bf16 that is neither below `x` nor below `_MIN_SCALE`. NaN stays NaN."""
    bits = select(x < _MIN_SCALE, _MIN_SCALE, x).view(u32)
    rounded_up = select(x.equals(x), bits + 0xFFFF, bits)
    return (rounded_up >> 16).to(u16).view(bf16)


def _round_in_place(x: Pointer, size: int, scale: Value) -> None:
    """Replace the f32 values by as many i16, in units of the bf16 `scale`."""
    factor = 1.0 / widen(scale)
    for offset, lanes in pieces(size):
        x.cast(i16)[offset] = nearest(x.load(offset, lanes) * factor).to(i16)


def round_to_length(x: Pointer, size: int) -> Value:
    """Replace a query or a key by i16 codes, and return their scale as bf16."""
    scale = _as_scale(sqrt(sum_of_squares(x, size)) * (1 / LENGTH))
    _round_in_place(x, size, scale)
    return scale


def _round_to_peak(x: Pointer, size: int) -> Value:
    """Replace a value of whole runs by i16 codes, and return their scale as bf16."""
    peaks = Var(constant(0, f32, RUN))
    zeros = Var(constant(0, f32, RUN))  # They become NaN with any channel, which no maximum does.
    for offset in loop(0, size, RUN):
        peaks.set(maximum(peaks, absolute(x.load(offset, RUN))))
        zeros += x.load(offset, RUN) * 0.0
    scale = _as_scale((lane_max(peaks.get()) + lane_sum(zeros.get())) * (1 / MAX_VALUE))
    _round_in_place(x, size, scale)
    return scale


def _head_and_position(
    layout: PageLayout, frame: Frame, slot: Value, head: Value
) -> tuple[Pointer, Value]:
    return layout.head(frame.pointer("cache"), slot // PAGE, head), (slot % PAGE).to(i64)


@dataclass(frozen=True)
class StoreIntegerHeads:
    """`StoreHeads` for integer pages.

    The two positions of a word may belong to different tiles, so each code is stored by itself.
    """

    layout: PageLayout
    keys: Heads
    values: Heads

    def trace(self, tile: Value, frame: Frame) -> None:
        layout = self.layout
        row_groups = frame.count("row_groups")
        head = tile // row_groups
        first_row = tile % row_groups * PAGE
        key = frame.scratch(f32, layout.keys.size)
        value = frame.scratch(f32, layout.values.rows)
        for row in loop(first_row, minimum(first_row + PAGE, frame.count("rows"))):
            slot = frame.pointer("slots", i32)[row]
            page, position = _head_and_position(layout, frame, slot, head)

            self.keys.read(frame, row, head, key)
            key_scales(layout, page)[position] = round_to_length(key, layout.keys.size)
            for first, pairs in pieces(layout.keys.size // 2, _UNROLLED_STORES):
                for n in range(pairs):
                    key_words(page, first + n)[position] = key.cast(i32)[first + n]

            value[layout.values.rows - RUN] = constant(0, f32, RUN)  # what pads the last run
            self.values.read(frame, row, head, value)
            value_scales(layout, page)[position] = _round_to_peak(value, layout.values.rows)
            for run in loop(layout.values.runs):
                codes = value_codes(layout, page, run, position)
                for first, channels in pieces(RUN, _UNROLLED_STORES):
                    for n in range(channels):
                        codes[2 * (first + n)] = value.cast(i16)[run * RUN + first + n]


@dataclass(frozen=True)
class CopyIntegerSlots:
    """`CopySlots` for integer pages."""

    layout: PageLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        layout = self.layout
        pairs = frame.pointer("pairs", i32)
        for pair in loop(frame.count("pair_count")):
            old_page, old = _head_and_position(layout, frame, pairs[2 * pair], tile)
            new_page, new = _head_and_position(layout, frame, pairs[2 * pair + 1], tile)
            for scales in (key_scales, value_scales):
                scales(layout, new_page)[new] = scales(layout, old_page)[old]
            for channels in loop(layout.keys.size // 2):
                key_words(new_page, channels)[new] = key_words(old_page, channels)[old]
            for run in loop(layout.values.runs):
                old_codes = value_codes(layout, old_page, run, old)
                new_codes = value_codes(layout, new_page, run, new)
                for at in loop(0, 2 * RUN, 2):
                    new_codes[at] = old_codes[at]
