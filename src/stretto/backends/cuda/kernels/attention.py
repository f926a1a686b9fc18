"""Paged attention. Each warp works alone, with no barrier.

A row's bits must not depend on its batch, so the order of its sums is fixed by absolute positions.
The pages of a sequence are dealt in turn to 32 classes. Each class takes an online softmax over its
pages, and the classes are merged in order. In a step with few rows, each class has a warp of its
own, as in flash-decoding, and the `Attended` term merges them. In a larger step one warp takes all
classes and merges them itself, with the same arithmetic.

A row of a draft tree reads its ancestors at their true positions, so it gets a chain's bits too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stretto.backends.cpu.kernels.functions import tanh
from stretto.backends.cuda.kernels.heads import Queries
from stretto.backends.cuda.kernels.pages import OCTET, Pages, PageTile
from stretto.backends.cuda.kernels.softmax import (
    CHANNEL_GROUP,
    NO_SCORE,
    QUERIES,
    STATISTICS,
    Softmax,
    first_own_position,
    merge_factors,
    tile_scores,
)
from stretto.backends.cuda.kernels.step import ancestor, logits_row, row_count, row_field, word
from stretto.backends.cuda.kernels.terms import Known
from stretto.backends.gpu.tables import Row, SpanField
from stretto.graph.cache_kinds import TAIL
from stretto.graph.step import PAGE, AttentionMask
from stretto.jit.flow import when, while_
from stretto.jit.maths import ceil_divide, maximum, minimum
from stretto.jit.nvptx import Parameter
from stretto.jit.simt import WARP, block_index, lane_index, steps, warp_index
from stretto.jit.values import Index, Pointer, Value, Var, constant, f32, i32, i64, select, vector

CLASSES = 32
_MAX_CHANNELS = 128  # of the values, whose sums one warp keeps in registers
_WARPS_FOR_MANY_ROWS = 4  # They read the same pages at about the same time, from one L1 cache.
_UNROLLED_CLASSES = 4


class Visible(NamedTuple):
    """What one row attends to: the positions up to `last` that are pinned or in the window."""

    span: Value
    first: Value
    last: Value
    pinned: Value
    path: Value  # in a draft tree, the row's `Row.PATH`; otherwise -1
    tail: Value  # the first entry of the f16 tail, if the cache is quantised


@dataclass(frozen=True)
class Masking:
    """The fields of an `Attention` op that decide what its rows see."""

    only_logits_rows: bool
    mask: AttentionMask
    window: int | None
    is_chunked: bool
    keeps_pinned: bool
    sees_whole_pictures: bool

    def of(self, query_row: Value) -> Visible:
        row = logits_row(query_row) if self.only_logits_rows else query_row
        span = row_field(row, Row.SPAN)
        start = word(span + SpanField.START)
        position = row_field(row, Row.POSITION)
        window_end = last = position
        if self.mask.has_stairs:
            window_end = start + word(span + SpanField.FIRST_LOGITS_ROW)
        if self.mask is AttentionMask.BLOCK:
            last = start + word(span + SpanField.LENGTH) - 1
        elif self.mask is AttentionMask.PAST:
            window_end = start
            last = start - 1
        elif self.sees_whole_pictures:  # A tree holds no picture, so there the two indices agree.
            last += row_field(row, Row.LAST_SEEN) - row_field(row, Row.INDEX)

        first = constant(0, i32)
        if self.window and self.is_chunked:
            first = window_end // self.window * self.window
        elif self.window:
            first = maximum(window_end - self.window + 1, 0)
        return Visible(
            span=span,
            first=first,
            last=last,
            pinned=word(span + SpanField.PINNED) if self.keeps_pinned else constant(0, i32),
            path=row_field(row, Row.PATH) if self.mask.is_causal else constant(-1, i32),
            tail=maximum(window_end - TAIL.POSITIONS, 0) // PAGE,
        )


@dataclass(frozen=True)
class Partials:
    """The array of partial results: [row][class][head][sums and statistics].

    In a step of more than `max_split_rows` rows, a row has only one, for all classes.
    """

    array: Parameter
    heads: int
    channels: int  # a multiple of `CHANNEL_GROUP`
    max_split_rows: int

    def of(self, row: Value, classes: Index, number: Index, head: Value) -> Pointer:
        index = ((row * classes + number) * self.heads + head).to(i64)
        return self.array.pointer(f32) + index * (self.channels + STATISTICS)


def _class_count(last: Value) -> Value:
    """How many classes have a page at or before position `last`."""
    return minimum(ceil_divide(last + 1, PAGE), CLASSES)


@dataclass(frozen=True)
class Attend:
    """A warp takes `heads` query heads of each of `rows` rows, and some channels of the values.

    The grid is (warps' rows, run of heads and of channels, class).
    """

    queries: Queries
    f16_pages: Pages
    quantised_pages: Pages | None
    masking: Masking
    scale: float
    softcap: float
    partials: Partials
    heads: int
    rows: int
    is_split: bool  # whether each class has a warp of its own

    @property
    def warps(self) -> int:
        return 1 if self.is_split else _WARPS_FOR_MANY_ROWS

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def _channels(self) -> int:
        """Unpacking quantised pages leaves too few registers for two sets of wide sums."""
        most = CHANNEL_GROUP if self.quantised_pages and not self.is_split else _MAX_CHANNELS
        return math.gcd(self.partials.channels, most)

    @property
    def runs(self) -> int:
        """The size of the grid's second axis."""
        return self.queries.heads // self.heads * (self.partials.channels // self._channels)

    def trace(self) -> None:
        channel_runs = self.partials.channels // self._channels
        first_head = block_index(1) // channel_runs * self.heads
        first_channel = block_index(1) % channel_runs * self._channels
        first_row = (block_index(0) * self.warps + warp_index()) * self.rows
        end_row = minimum(first_row + self.rows, row_count(self.masking.only_logits_rows))
        with when(first_row < end_row):
            # A query that the warp has no use for stands in for its last row, and is not stored.
            numbers = [lane_index() // 4, lane_index() // 4 + QUERIES // 2]
            wanted_rows = [first_row + number // self.heads for number in numbers]
            rows = [minimum(row, end_row - 1) for row in wanted_rows]
            heads = [first_head + number % self.heads for number in numbers]
            kv_head = first_head // (self.queries.heads // self.f16_pages.layout.heads)
            queries = list(map(self.queries.halves, rows, heads))
            warp = _Warp(self, queries, kv_head, first_channel, self._channels)

            def store(softmax: Softmax) -> None:
                classes = CLASSES if self.is_split else 1
                for query, (row, head) in enumerate(zip(wanted_rows, heads, strict=True)):
                    with when(row < end_row):
                        partial = self.partials.of(row, classes, block_index(2), head)
                        softmax.store_sums(query, partial + first_channel)
                        with when((first_channel + lane_index() % 4).equals(0)):
                            partial[self.partials.channels] = softmax.statistics(query)

            if self.is_split:
                visible = self.masking.of(first_row)
                with when(block_index(2) < _class_count(visible.last)):
                    store(warp.attend_to_class(block_index(2), visible, [visible, visible]))
            else:
                store(self._attend_to_all(warp, rows, first_row, end_row))

    def _attend_to_all(
        self, warp: "_Warp", own_rows: Sequence[Value], first_row: Value, end_row: Value
    ) -> Softmax:
        """Consecutive rows that read the same pages walk them together. The others are masked."""
        total = Softmax(self._channels, in_shared_memory=True)
        begin = Var(first_row)
        with while_(lambda: begin < end_row):
            leader = self.masking.of(begin.get())
            end, first, last = Var(begin + 1), Var(leader.first), Var(leader.last)
            for row in steps(begin + 1, end_row):
                other = self.masking.of(row)
                joins = end.equals(row) & other.span.equals(leader.span) & (leader.path < 0)
                if self.quantised_pages:
                    joins &= other.tail.equals(leader.tail)
                with when(joins):
                    end += 1
                    first.set(minimum(first, other.first))
                    last.set(maximum(last, other.last))
            joint = leader._replace(first=first.get(), last=last.get())
            own = []
            for row in own_rows:
                visible = self.masking.of(row)
                takes_part = (row >= begin) & (row < end)
                own.append(visible._replace(last=select(takes_part, visible.last, -1)))
            for number in steps(0, _class_count(joint.last)):
                total.merge(warp.attend_to_class(number, joint, own))
            begin.set(end)
        return total


@dataclass(frozen=True)
class _Warp:
    """What a warp needs in order to add pages to a softmax."""

    kernel: Attend
    queries: Sequence[Pointer]  # the thread's two
    kv_head: Value
    first_channel: Value
    channels: int

    def attend_to_class(self, number: Value, joint: Visible, own: Sequence[Visible]) -> Softmax:
        """`joint` covers what any of the warp's rows sees, and `own` is for the thread's two."""
        f16_pages = self.kernel.f16_pages
        quantised_pages = self.kernel.quantised_pages
        softmax = Softmax(self.channels)
        for start in steps(number * PAGE, joint.last + 1, CLASSES * PAGE):
            is_seen = (start + PAGE > joint.first) | (start < joint.pinned)
            if quantised_pages:
                is_quantised = (start > 0) & (start < joint.tail * PAGE)
                with when(is_seen & is_quantised):
                    slot = quantised_pages.slot(joint.span, start + lane_index())
                    self._add(softmax, PageTile(quantised_pages, slot, self.kv_head), start, own)
                is_seen &= ~is_quantised
            with when(is_seen):
                slot = f16_pages.slot(joint.span, _cache_index(joint, start + lane_index()))
                self._add(softmax, PageTile(f16_pages, slot, self.kv_head), start, own)
        softmax.finish()
        return softmax

    def _add(self, softmax: Softmax, tile: PageTile, start: Value, own: Sequence[Visible]) -> None:
        kernel = self.kernel
        positions = vector(range(OCTET), i32) + (start + first_own_position())
        masked = []
        # A warp that takes all classes also holds the state of its walk over the rows.
        all_products = tile_scores(
            self.queries, kernel.queries.stride, tile, saves_registers=not kernel.is_split
        )
        for products, visible in zip(all_products, own, strict=True):
            scores = products * kernel.scale
            if kernel.softcap:
                scores = tanh(scores * (1 / kernel.softcap)) * kernel.softcap
            is_kept = (positions >= visible.first) | (positions < visible.pinned)
            masked.append(select(is_kept & (positions <= visible.last), scores, -math.inf))
        softmax.add(masked, tile, self.first_channel)


def _cache_index(visible: Visible, position: Value) -> Value:
    """Where in its sequence's pages a row finds a position.

    The last one stands in for any later one, whose slot might hold another sequence's NaN.
    """
    index = Var(minimum(position, visible.last))
    start = word(visible.span + SpanField.START)
    with when((visible.path >= 0) & (index >= start)):
        index.set(start + ancestor(visible.path, index - start))
    return index.get()


@dataclass(frozen=True)
class Attended:
    """The term of attention's result, which merges a row's partial results."""

    partials: Partials
    masking: Masking
    size: int  # of a head
    lead: int  # the channels of a partial result that come before the head's own
    sinks: Parameter | None

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        partials = self.partials
        head = column // self.size
        channel = column % self.size + self.lead
        is_split = row_count(self.masking.only_logits_rows) <= partials.max_split_rows
        classes = select(is_split, constant(CLASSES, i32), 1)
        count = select(is_split, _class_count(self.masking.of(row).last), 1)
        top, weight, total = (Var(constant(each, f32)) for each in (NO_SCORE, 0, 0))

        def merge(other_top: Value, other_weight: Value, other_total: Value) -> None:
            new_top, merged = merge_factors(top.get(), other_top)
            top.set(new_top)
            weight.set(merged(weight.get(), other_weight))
            total.set(merged(total.get(), other_total))

        for first in steps(0, count, _UNROLLED_CLASSES):
            for number in (first + n for n in range(_UNROLLED_CLASSES)):
                partial = partials.of(row, classes, minimum(number, count - 1), head)
                other_top, other_weight = partial.load(partials.channels, 2).split(1)
                merge(select(number < count, other_top, -math.inf), other_weight, partial[channel])
        if self.sinks:  # A sink is one more score, which has no value.
            merge(self.sinks.pointer(f32)[head], constant(1, f32), constant(0, f32))
        return select(weight.equals(0.0), 0.0, total / weight)
