"""Matmuls of many rows with 16-bit float weights, computed on 16-bit integers.

x86 multiplies 16-bit integers twice as fast as f32. Both operands are cut into groups of `GROUP`
input features, and each group is scaled to the Euclidean length `LENGTH` and rounded. A dot product
of two groups then fits an i32 and is exact, and the rounding is about as fine as that of an f16.

`RoundRows` rounds the activations once. The weights stay in their float panels: a tile rounds one
group of its panel at a time into the L1 cache, where hundreds of rows then use it.
"""

from dataclasses import dataclass

from stretto.backends.cpu.kernels.rows import row_of, sum_of_squares
from stretto.backends.layout.activations import RowLayout
from stretto.backends.layout.integer_pages import LENGTH
from stretto.backends.layout.panels import PANEL, FloatPanels
from stretto.jit.flow import loop, subroutine
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, minimum, nearest_product
from stretto.jit.module import target
from stretto.jit.primitives import CACHE_LINE, add_word_products, fma, prefetch, sqrt, widen
from stretto.jit.values import Pointer, Value, Var, constant, f32, i16, i32, select

GROUP = 256
# A row's group is one record: its codes in pairs, and then their f32 scale. The rows' records of
# one group lie together, so that a tile reads straight on.
_PAIRS = GROUP // 2
RECORD_WORDS = _PAIRS + CACHE_LINE // i32.size
ROWS_PER_TILE = 264  # a multiple of every target's register tile
_UNROLLED_PAIRS = 2
_TINY = 1e-30  # A group with no greater length gets codes of 0.


def _scale_and_factor(squares: Value) -> tuple[Value, Value]:
    """What a code of a group with this sum of squares stands for, and the inverse of that."""
    length = sqrt(squares)
    return length * (1 / LENGTH), select(length > _TINY, LENGTH / length, 0.0)


@dataclass(frozen=True)
class RoundRows:
    """A tile writes one row's record for each group. `group_words` lie between two groups."""

    width: int

    def trace(self, tile: Value, frame: Frame) -> None:
        x = row_of(frame, "x", tile, self.width).cast(f32)
        records = frame.pointer("out", i32) + tile * RECORD_WORDS
        whole, rest = divmod(self.width, GROUP)
        for group in loop(whole):
            _round_group(x + group * GROUP, records + group * frame.integer("group_words"))
        if rest:
            padded = frame.scratch(f32, GROUP)
            for feature in loop(GROUP):
                value = x[whole * GROUP + minimum(feature, rest - 1)]
                padded[feature] = select(feature < rest, value, 0.0)
            _round_group(padded, records + whole * frame.integer("group_words"))


def _round_group(x: Pointer, record: Pointer) -> None:
    scale, factor = _scale_and_factor(sum_of_squares(x, GROUP))
    for offset in loop(0, GROUP, PANEL):
        record.cast(i16)[offset] = nearest_product(x.load(offset, PANEL), factor).to(i16)
    record.cast(f32)[_PAIRS] = scale


@dataclass(frozen=True)
class WordMatmul:
    """A tile computes one panel's 32 outputs for up to `ROWS_PER_TILE` rows."""

    panels: FloatPanels
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        features = frame.integer("features")
        block = tile % frame.integer("blocks")
        first_row = tile // frame.integer("blocks") * ROWS_PER_TILE
        rows = minimum(frame.count("rows") - first_row, ROWS_PER_TILE)
        panel = frame.pointer("weights", self.panels.type) + block * features * PANEL
        records = frame.pointer("x", i32) + first_row * RECORD_WORDS
        words = frame.scratch(i32, _PAIRS * PANEL)
        scales = frame.scratch(f32, PANEL)
        sums = frame.scratch(f32, ROWS_PER_TILE * PANEL)

        for row in loop(ROWS_PER_TILE):
            sums[row * PANEL] = constant(0, f32, PANEL)
        for group in loop(ceil_divide(features, GROUP)):
            count = minimum(features - group * GROUP, GROUP)
            _round_weights(panel + group * (GROUP * PANEL), count, words, scales)
            own_records = records + group * frame.integer("group_words")
            _add_group(own_records, rows, ceil_divide(count, 2), words, scales, sums)

        out = frame.pointer("out")
        stride = frame.integer("stride")
        for row in loop(rows):
            out_row = out + (first_row + row) * stride
            self.out_layout.write(out_row, block, sums.load(row * PANEL, PANEL))


@subroutine
def _round_weights(weights: Pointer, count: Value, words: Pointer, scales: Pointer) -> None:
    """Round `count` features of a panel, as [pair of features][lane], with zeros after them."""
    squares = Var(constant(0, f32, PANEL))
    for feature in loop(count):
        prefetch(weights + (GROUP + feature) * PANEL, level=2)
        values = widen(weights.load(feature * PANEL, PANEL))
        squares.set(fma(values, values, squares))
    scales[0], factor = _scale_and_factor(squares.get())

    def codes(feature: Value) -> Value:
        values = widen(weights.load(minimum(feature, count - 1) * PANEL, PANEL))
        return nearest_product(values, select(feature < count, factor, 0.0))

    for pair in loop(_PAIRS):
        words[pair * PANEL] = codes(2 * pair) & 0xFFFF | codes(2 * pair + 1) << 16


@subroutine
def _add_group(
    records: Pointer, rows: Value, pairs: Value, words: Pointer, scales: Pointer, out: Pointer
) -> None:
    """out[row] += records[row] . words, in passes of the target's register tile.

    The last pass may read records beyond the rows, for which the buffer has room.
    """
    tile = target().float_tile
    for first in loop(0, rows, tile.rows):
        own = records + first * RECORD_WORDS
        for lane in loop(0, PANEL, tile.columns):
            dots = [Var(constant(0, i32, tile.columns)) for _ in range(tile.rows)]
            for start in loop(0, pairs, _UNROLLED_PAIRS):
                for pair in (start + n for n in range(_UNROLLED_PAIRS)):
                    column = words.load(pair * PANEL + lane, tile.columns)
                    for row, dot in enumerate(dots):
                        dot.set(add_word_products(dot, column, own[row * RECORD_WORDS + pair]))
            for row, dot in enumerate(dots):
                scale = scales.load(lane, tile.columns) * own.cast(f32)[row * RECORD_WORDS + _PAIRS]
                total = out + ((first + row) * PANEL + lane)
                total[0] = fma(dot.to(f32), scale, total.load(0, tile.columns))
