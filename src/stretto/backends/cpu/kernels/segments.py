"""Attention in f32 over one segment of the KV cache: q . K, the softmax, and weights @ V.

Keys and values lie in panels (`layout/pages.py`), so both matmuls use the float microkernel's
strips.

In a quantised cache, a row reads its sequence's first page and its newest pages as f16, and those
between in quantised form. A few queries dequantise those pages in registers as they read them. For
more queries, the pages are first unpacked into scratch memory, as the very same f32 numbers.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from stretto.backends.cpu.kernels.strips import add_outer_product, strips
from stretto.backends.layout.pages import KVPanel, PageLayout
from stretto.formats.caches import F32, RUN
from stretto.graph.step import MAX_TREE_ROWS, PAGE
from stretto.jit.flow import cases, loop, subroutine, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, exp, lane_max, lane_sum, maximum, minimum, transpose
from stretto.jit.module import target
from stretto.jit.primitives import prefetch, table, widen
from stretto.jit.targets import Tile
from stretto.jit.values import (
    Index,
    Pointer,
    Value,
    Var,
    constant,
    f32,
    i32,
    i64,
    select,
    u8,
    vector,
)

SEGMENT = 256  # positions in one softmax. It fixes the order of sums, and so the result's bits.
SCORES = SEGMENT + MAX_TREE_ROWS  # of one query: a tree's slots may overhang the segment
LOWEST_SCORE = -1e30  # below any score, and finite so that differences are numbers
_MAX_DIRECT_QUERIES = 4  # that read quantised pages without unpacking them first


@dataclass(frozen=True)
class RowMask:
    """What one row attends to in a segment. `_SegmentMask` in `attention.py` explains the moves."""

    is_visible: Callable[[Value], Value]  # of a vector of positions
    sees_all: Value  # whether the row is in a chain, and attends to every slot that is read
    is_tree: Value
    # Each moves one number for each node of a tree row's path, in an array like the scores.
    to_positions: Callable[[Pointer], None]
    to_slots: Callable[[Pointer], None]


@dataclass(frozen=True)
class HeadPages:
    """One KV head's pages, indexed by their number within the segment."""

    layout: PageLayout
    cache: Pointer  # the head's keys in page 0 of the pool
    page_table: Pointer  # from the segment's first entry on

    def __getitem__(self, number: Value) -> Pointer:
        return self.layout.head(self.cache, self.page_table[number])

    @staticmethod
    def scratch(frame: Frame, keys: KVPanel, values: KVPanel, count: int) -> "HeadPages":
        """`count` pages in scratch memory. Their table has one entry more, for prefetching."""
        layout = PageLayout(1, keys, values)
        layout = replace(layout, page_stride=layout.head_bytes)
        memory = frame.scratch(u8, count * layout.head_bytes)
        return HeadPages(layout, memory, table(tuple(range(count + 1)), i32))


@dataclass(frozen=True)
class _PageRange:
    """Consecutive pages of a segment that are all read in one way."""

    keys: HeadPages
    values: HeadPages
    first_page: Value
    end_page: Value
    max_queries: int  # that are multiplied at a time

    def within(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """The first and the end of its pages that hold slots from `start` up to `stop`."""
        first = maximum(self.first_page, start // PAGE)
        end = minimum(self.end_page, ceil_divide(stop, PAGE))
        return first, end


class Segment:
    """One KV head's keys and values in one segment, as ranges of pages in ascending order.

    Its methods take a range of slots, `start` up to `stop`, that count from the segment's start.
    """

    def __init__(
        self,
        frame: Frame,
        f16_pages: HeadPages,
        quantised: HeadPages | None,
        first_page: Value,  # the number of the segment's first page in its sequence
        first_f16_page: Value,  # that of the first of the sequence's newest pages
        queries: Value,  # how many will read the segment
    ) -> None:
        layout = f16_pages.layout
        max_queries = target().float_tile.rows
        self._spare = frame.scratch(f32, RUN * PAGE)
        self._quantised = quantised
        self._is_latent = layout.is_latent
        zero = constant(0, i64)
        end = constant(SCORES // PAGE, i64)
        f16_values = f16_pages
        if layout.is_latent:  # `prepare` transposes the values out of the keys.
            no_keys = replace(layout.keys, size=0)
            f16_values = HeadPages.scratch(frame, no_keys, layout.values, SCORES // PAGE)
        if not quantised:
            self._ranges = [_PageRange(f16_pages, f16_values, zero, end, max_queries)]
            return

        # The quantised pages are read either all directly or all unpacked, so one of those two
        # ranges is empty. A latent cache is always unpacked, since its values must be transposed.
        quantised_first = select(first_page.equals(0), 1, zero)
        quantised_end = maximum(first_f16_page - first_page, quantised_first)
        unpacked = HeadPages.scratch(
            frame, layout.keys.unpacked, layout.values.unpacked, SEGMENT // PAGE
        )
        self._ranges = [_PageRange(f16_pages, f16_values, zero, quantised_first, max_queries)]
        direct_end = quantised_first
        if not layout.is_latent:
            direct_end = select(queries <= _MAX_DIRECT_QUERIES, quantised_end, quantised_first)
            self._ranges.append(
                _PageRange(quantised, quantised, quantised_first, direct_end, _MAX_DIRECT_QUERIES)
            )
        self._unpacked = _PageRange(unpacked, unpacked, direct_end, quantised_end, max_queries)
        self._ranges.append(self._unpacked)
        self._ranges.append(_PageRange(f16_pages, f16_values, quantised_end, end, max_queries))

    def prepare(self, start: Value, stop: Value) -> None:
        """Fill the scratch pages that hold these slots. Call it before the two matmuls."""
        if self._quantised:
            for page in loop(*self._unpacked.within(start, stop)):
                self._unpack(self._quantised, page)
        if self._is_latent:
            for pages in self._ranges:
                for page in loop(*pages.within(start, stop)):
                    self._transpose_values(pages, page)

    def score(self, q: Pointer, count: Value, start: Value, stop: Value, out: Pointer) -> None:
        """out[query][slot] = q[query] . key[slot], for `count` queries and whole pages."""
        for pages, queries, first, end in self._dispatch(count, start, stop):
            keys = pages.keys
            _score(
                keys.layout, queries, keys.cache, keys.page_table, first, end, q, out, self._spare
            )

    def softmax(
        self, query: Value, scores: Pointer, start: Value, stop: Value, mask: RowMask
    ) -> tuple[Value, Value]:
        """Replace each visible score by exp(score - max), and each other one by an exact zero.

        `query` counts among those of the last `score`. It returns the maximum and the weights' sum.
        """
        with when(mask.is_tree):
            mask.to_positions(scores)
        lane_maxima = Var(constant(LOWEST_SCORE, f32, PAGE))
        lane_sums = Var(constant(0, f32, PAGE))
        for offset in loop(start, stop, PAGE):
            visible = mask.is_visible(vector(range(PAGE), i32) + offset.to(i32))
            masked = select(visible, scores.load(offset, PAGE), -math.inf)
            scores[offset] = masked
            lane_maxima.set(maximum(lane_maxima, masked))
        max_score = lane_max(lane_maxima.get())
        for offset in loop(start, stop, PAGE):
            weights = exp(scores.load(offset, PAGE) - max_score)
            scores[offset] = weights
            lane_sums += weights
        with when(mask.is_tree):
            mask.to_slots(scores)
        return max_score, lane_sum(lane_sums.get())

    def add_values(
        self, weights: Pointer, count: Value, start: Value, stop: Value, out: Pointer, stride: int
    ) -> None:
        """out[query] += weights[query] @ values. The queries' outputs lie `stride` values apart."""
        for pages, queries, first, end in self._dispatch(count, start, stop):
            values = pages.values
            _add_values(
                values.layout,
                queries,
                stride,
                values.cache,
                values.page_table,
                first,
                minimum(stop, end * PAGE),
                weights,
                out,
                self._spare,
            )

    def _dispatch(
        self, count: Value, start: Value, stop: Value
    ) -> Iterator[tuple[_PageRange, int, Value, Value]]:
        """Emit a branch for each page range that holds any of the slots `start` to `stop`.

        Each branch yields the range, `count` as a constant, and the bounds of the pages in it.
        """
        for pages in self._ranges:
            first, end = pages.within(start, stop)
            with when(first < end):
                for queries in cases(count, range(1, pages.max_queries + 1)):
                    yield pages, queries, first, end

    def _unpack(self, quantised: HeadPages, page: Value) -> None:
        """Dequantise a page into its scratch page."""
        layout = quantised.layout
        source = quantised[page]
        out = self._unpacked.keys[page].cast(f32)
        next_page = quantised[page + 1]
        for channel, keys in _key_channels(layout, source, next_page, 0, PAGE, self._spare):
            out[channel * PAGE] = keys
        if layout.is_latent:
            return
        for run in loop(layout.values.runs):
            values = source + layout.values_offset
            for first, rows in _read_rows(layout.values, values, run, RUN, 0, PAGE, self._spare):
                for n, row in enumerate(rows):
                    out[(layout.keys.size + run * RUN + first + n) * PAGE] = row

    def _transpose_values(self, pages: _PageRange, page: Value) -> None:
        """Turn the last channels of a page of latent keys into a panel of values."""
        keys = pages.keys.layout.keys
        values = pages.values.layout.values
        out = pages.values[page] + pages.values.layout.values_offset
        for row in loop(0, values.rows, RUN):
            square = keys.floats(pages.keys[page], keys.size - values.size + row)
            transpose(square, PAGE, self._spare.cast(square.type), values.floats(out, row))


@subroutine
def _score(
    layout: PageLayout,
    queries: int,
    cache: Pointer,
    page_table: Pointer,
    first_page: Value,
    end_page: Value,
    q: Pointer,
    out: Pointer,
    spare: Pointer,
) -> None:
    """out[query][slot] = q[query] . key[slot]. The lanes of a vector are a page's slots."""
    for page in loop(first_page, end_page):
        keys = layout.head(cache, page_table[page])
        next_page = layout.head(cache, page_table[page + 1])
        for lane, sums in strips(_register_tile(layout.keys), queries, out + page * PAGE, SCORES):
            for channel, row in _key_channels(layout, keys, next_page, lane, sums[0].lanes, spare):
                add_outer_product(sums, q + channel, layout.keys.size, row)


@subroutine
def _add_values(
    layout: PageLayout,
    queries: int,
    stride: int,
    cache: Pointer,
    page_table: Pointer,
    first_page: Value,
    stop: Value,
    weights: Pointer,
    out: Pointer,
    spare: Pointer,
) -> None:
    """out[query] += weights[query][slot] * value[slot] below `stop`. The lanes are channels."""
    values = layout.values
    tile = _register_tile(values)
    for run in loop(values.runs):
        for lane, sums in strips(tile, queries, out + run * RUN, stride, resume=True):
            for page in loop(first_page, ceil_divide(stop, PAGE)):
                at = layout.head(cache, page_table[page]) + layout.values_offset
                slots = minimum(stop - page * PAGE, PAGE)
                for first, rows in _read_rows(values, at, run, slots, lane, sums[0].lanes, spare):
                    for n, row in enumerate(rows):
                        add_outer_product(sums, weights + page * PAGE + first + n, SCORES, row)


def _register_tile(panel: KVPanel) -> Tile:
    """Dequantising needs half of the registers."""
    tile = target().float_tile
    return tile if panel.format.is_float else replace(tile, rows=tile.rows // 2)


def _read_rows(
    panel: KVPanel, at: Pointer, run: Index, count: Index, lane: Index, lanes: int, spare: Pointer
) -> Iterator[tuple[Value, list[Value]]]:
    """Yield `count` rows from the start of a run as f32: a few at a time, after the first's number.

    Quantised values are read in a whole run, and quantised keys in all of their runs.
    """
    if panel.format.is_float:
        for row in loop(count):
            yield row, [widen(panel.floats(at, run * RUN + row).load(lane, lanes))]
    elif panel.is_keys:
        for key_run in loop(panel.runs):
            for first, rows in panel.dequantise(at, key_run, lane, lanes, spare):
                yield key_run * RUN + first, rows
    else:
        yield from panel.dequantise(at, run, lane, lanes, spare)


def _key_channels(
    layout: PageLayout, at: Pointer, next_page: Pointer, lane: Index, lanes: int, spare: Pointer
) -> Iterator[tuple[Value, Value]]:
    """Yield each channel of a page's keys, and prefetch its values and the next page's keys."""
    keys = layout.keys
    for first, rows in _read_rows(keys, at, 0, keys.size, lane, lanes, spare):
        if keys.format != F32:  # Unpacked pages are in the cache already.
            key_step = -(-keys.bytes // keys.size)
            prefetch(next_page + first * key_step, len(rows) * key_step)
            if not layout.is_latent:
                value_step = -(-layout.values.bytes // keys.size)
                values = at + layout.values_offset + first * value_step
                prefetch(values, len(rows) * value_step, level=2)
        for n, row in enumerate(rows):
            yield first + n, row
