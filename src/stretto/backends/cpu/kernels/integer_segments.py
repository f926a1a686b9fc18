"""Attention over one segment of integer pages (`layout/integer_pages.py`).

Both matmuls are exact sums of products of 16-bit integers, so neither the order of their terms nor
the shape of their tiles can change a bit. Only the softmax between them is computed in f32:

    scores   = (query codes . key codes) * key scales * query scale
    weights  = exp(scores - max(scores)) * value scales
    output   = (round(weights / step) @ value codes) * step

`step` is chosen for each query and segment, so that the rounded weights have the length `LENGTH`.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import TypeAlias

from stretto.backends.cpu.kernels.integer_heads import round_to_length
from stretto.backends.cpu.kernels.segments import LOWEST_SCORE, SCORES, HeadPages, RowMask
from stretto.backends.cpu.kernels.strips import strip_width
from stretto.backends.layout.integer_pages import (
    LENGTH,
    PAIRS,
    key_scales,
    key_words,
    value_scales,
    value_words,
)
from stretto.backends.layout.pages import PageLayout
from stretto.formats.caches import RUN
from stretto.graph.step import PAGE
from stretto.jit.flow import cases, loop, subroutine, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, lane_max, lane_sum, maximum, nearest_product, rough_exp2
from stretto.jit.module import target
from stretto.jit.primitives import add_word_products, fma, prefetch, sqrt, widen
from stretto.jit.values import Pointer, Value, Var, constant, f32, i32, select, vector

# A score further below the highest counts as this far below, in powers of two. Its weight rounds
# to zero either way, and its square stays a normal float, which a processor computes quickly.
_MIN_EXPONENT = -30.0
_LOG2_E = 1 / math.log(2)
# A loop over so few queries is too short to pay for its own branch, and is unrolled.
_FEW_QUERIES = 3
_UNROLLED_PAIRS = 4

_IsVisible: TypeAlias = Callable[[Value], Value] | None  # None if every position is


def round_query(q: Pointer, size: int) -> None:
    """Replace an f32 query by its i16 codes, with their f32 scale behind them."""
    q[size // 2] = widen(round_to_length(q, size))


class IntegerSegment:
    """One KV head's keys and values in one segment. Its methods are those of `Segment`."""

    def __init__(self, frame: Frame, pages: HeadPages) -> None:
        self._pages = pages
        self._key_scales = frame.scratch(f32, SCORES)
        self._value_scales = frame.scratch(f32, SCORES)
        self._path_scales = frame.scratch(f32, SCORES)  # a tree row's, at their positions
        self._steps = frame.scratch(f32, target().float_tile.rows)

    def prepare(self, start: Value, stop: Value) -> None:
        layout = self._pages.layout
        for page in loop(start // PAGE, ceil_divide(stop, PAGE)):
            head = self._pages[page]
            self._key_scales[page * PAGE] = widen(key_scales(layout, head).load(0, PAGE))
            self._value_scales[page * PAGE] = widen(value_scales(layout, head).load(0, PAGE))

    def score(self, q: Pointer, count: Value, start: Value, stop: Value, out: Pointer) -> None:
        for arguments in self._dispatch(count, start, stop):
            _score(*arguments, q, self._key_scales, out)

    def softmax(
        self, query: Value, scores: Pointer, start: Value, stop: Value, mask: RowMask
    ) -> tuple[Value, Value]:
        """The weights that it leaves include the values' scales."""
        max_score = Var(constant(0, f32))
        weight_sum = Var(constant(0, f32))

        def weigh(scales: Pointer, is_visible: _IsVisible) -> None:
            max_score.set(_max_score(scores, start, stop, is_visible))
            total, squares = _weigh(scores, max_score.get(), scales, start, stop, is_visible)
            weight_sum.set(total)
            self._steps[query] = sqrt(squares) * (1 / LENGTH)

        with when(mask.sees_all):
            weigh(self._value_scales, None)
        with when(~mask.sees_all):
            with when(mask.is_tree):
                for offset in loop(start, stop, PAGE):
                    self._path_scales[offset] = self._value_scales.load(offset, PAGE)
                mask.to_positions(self._path_scales)
                mask.to_positions(scores)
            weigh(self._value_scales.unless(mask.is_tree, self._path_scales), mask.is_visible)
            with when(mask.is_tree):
                mask.to_slots(scores)
        return max_score.get(), weight_sum.get()

    def add_values(
        self, weights: Pointer, count: Value, start: Value, stop: Value, out: Pointer, stride: int
    ) -> None:
        """It overwrites `out`, and leaves each page's weights as words in their first half."""
        for query in loop(count):
            step = self._steps[query]
            factor = select(step > 0.0, 1.0 / step, 0.0)  # A row may see nothing of the segment.
            for offset in loop(start, stop, PAGE):
                page = weights + (query * SCORES + offset)
                low, high = nearest_product(page.load(0, PAGE), factor).split(PAIRS)
                page.cast(i32)[0] = low | high << 16
        for arguments in self._dispatch(count, start, stop):
            _weigh_values(*arguments, weights.cast(i32), self._steps, out, stride)

    def _dispatch(
        self, count: Value, start: Value, stop: Value
    ) -> Iterator[tuple[PageLayout, int, Pointer, Pointer, Value, Value]]:
        """Emit a branch for each number of queries, with the first arguments of either matmul."""
        pages = self._pages
        first_page = start // PAGE
        end_page = ceil_divide(stop, PAGE)
        for queries in cases(count, range(1, target().float_tile.rows + 1)):
            yield pages.layout, queries, pages.cache, pages.page_table, first_page, end_page


def _masked(is_visible: _IsVisible, offset: Value, values: Value, otherwise: float) -> Value:
    if is_visible is None:
        return values
    return select(is_visible(vector(range(values.lanes), i32) + offset.to(i32)), values, otherwise)


def _max_score(scores: Pointer, start: Value, stop: Value, is_visible: _IsVisible) -> Value:
    maxima = Var(constant(LOWEST_SCORE, f32, PAGE))
    for offset in loop(start, stop, PAGE):
        visible = _masked(is_visible, offset, scores.load(offset, PAGE), LOWEST_SCORE)
        maxima.set(maximum(maxima, visible))
    return lane_max(maxima.get())


def _weigh(
    scores: Pointer,
    max_score: Value,
    scales: Pointer,
    start: Value,
    stop: Value,
    is_visible: _IsVisible,
) -> tuple[Value, Value]:
    """Replace each visible score by its weight, and each other one by an exact zero.

    It returns the sum of exp(score - max), and the sum of the weights' squares.
    """
    lanes = target().lanes  # Wider sums would leave no registers for the constants.
    shift = max_score * -_LOG2_E
    sums = Var(constant(0, f32, lanes))
    squares = Var(constant(0, f32, lanes))
    for offset in loop(start, stop, PAGE):
        exponents = fma(scores.load(offset, PAGE), _LOG2_E, shift)
        powers = rough_exp2(select(exponents < _MIN_EXPONENT, _MIN_EXPONENT, exponents))
        weights = _masked(is_visible, offset, powers * scales.load(offset, PAGE), 0.0)
        scores[offset] = weights
        sums += reduce(operator.add, _masked(is_visible, offset, powers, 0.0).split(lanes))
        for part in weights.split(lanes):
            squares.set(fma(part, part, squares))
    return lane_sum(sums.get()), lane_sum(squares.get())


def _multiply(
    sums: list[Var], pairs: int, rows: Pointer, stride: int, panel: Pointer, next_panel: Pointer
) -> None:
    """sums[n] += rows[n * stride + pair] . panel[pair], while the next panel is prefetched."""
    lanes = sums[0].lanes
    unrolled = math.gcd(pairs, _UNROLLED_PAIRS) if len(sums) <= _FEW_QUERIES else 1
    for first in loop(0, pairs, unrolled):
        for pair in (first + n for n in range(unrolled)):
            prefetch(next_panel + pair * PAGE, lanes * i32.size)
            column = panel.load(pair * PAGE, lanes)
            for n, total in enumerate(sums):
                total.set(add_word_products(total, column, rows[n * stride + pair]))


def _strips(queries: int) -> Iterator[tuple[Value, list[Var]]]:
    """Loop over the strips of 32 lanes, each with its first lane and a zero for each query."""
    lanes = strip_width(target().float_tile, queries)
    for lane in loop(0, PAGE, lanes):
        yield lane, [Var(constant(0, i32, lanes)) for _ in range(queries)]


@subroutine
def _score(
    layout: PageLayout,
    queries: int,
    cache: Pointer,
    page_table: Pointer,
    first_page: Value,
    end_page: Value,
    q: Pointer,
    scales: Pointer,
    out: Pointer,
) -> None:
    """out[query][slot] = q[query] . key[slot]. The lanes of a vector are a page's slots."""
    size = layout.keys.size
    for page in loop(first_page, end_page):
        keys, next_keys = (key_words(layout.head(cache, page_table[page + n]), 0) for n in (0, 1))
        for lane, sums in _strips(queries):
            _multiply(sums, size // 2, q.cast(i32), size, keys + lane, next_keys + lane)
            slot = page * PAGE + lane
            for n, total in enumerate(sums):
                scaled = total.to(f32) * scales.load(slot, total.lanes)
                out[n * SCORES + slot] = scaled * q[n * size + size // 2]


@subroutine
def _weigh_values(
    layout: PageLayout,
    queries: int,
    cache: Pointer,
    page_table: Pointer,
    first_page: Value,
    end_page: Value,
    weights: Pointer,
    steps: Pointer,
    out: Pointer,
    stride: int,
) -> None:
    """out[query] = steps[query] * (weights[query] @ values). The lanes are channels."""
    for run in loop(layout.values.runs):
        for lane, sums in _strips(queries):
            for page in loop(first_page, end_page):
                heads = (layout.head(cache, page_table[page + n]) for n in (0, 1))
                values, next_values = (value_words(layout, at, run, 0) + lane for at in heads)
                _multiply(sums, PAIRS, weights + page * PAGE, SCORES, values, next_values)
            for n, total in enumerate(sums):
                out[n * stride + run * RUN + lane] = total.to(f32) * steps[n]
