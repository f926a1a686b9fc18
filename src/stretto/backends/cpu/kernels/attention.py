"""Paged attention in the manner of FlashAttention, with the same bits for prefill and decode.

The KV cache lies in pages of 32 positions, which a page table (vLLM's block table) maps to a
sequence. The positions are cut into segments of 256, at absolute multiples of that size. For one
query and one segment, `PagedAttention` computes

    scores = q . K       over the positions that the mask allows
    state  = (max(scores), sum(exp(scores - max)), exp(scores - max) @ V)

and merges that state into the query's running one, rescaling both to the larger maximum, as
FlashAttention's online softmax does. `MergeAttention` then divides by the sum. A segment's state is
computed in f32 by `segments.py`, which also dequantises a quantised KV cache, or on 16-bit integers
by `integer_segments.py`.

The host cuts a step into work items (`WorkItems` in `tables.py`). A tile is one item against one KV
head, for all the query heads that share it (GQA), so each key and value is loaded once for many
queries.

- In prefill, an item has a few dozen rows and walks through all of their segments.
- In decode there are too few rows to occupy the cores. Each segment then gets an item and a partial
  state of its own, as in Flash-Decoding's split-KV, and `MergeAttention` merges those.

Both merge the same segments' states in the same order. So a row's result does not depend on the
batch, the chunk size or the number of threads.

A row of a draft tree (speculative decoding) attends only to the committed positions and its own
ancestors. `_SegmentMask` explains how it gets the bits that plain decoding would give it.
"""

from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Generic, TypeVar

from stretto.backends.cpu.kernels.functions import tanh
from stretto.backends.cpu.kernels.heads import Heads, rotate_from_basis
from stretto.backends.cpu.kernels.integer_segments import IntegerSegment, round_query
from stretto.backends.cpu.kernels.rows import row_of
from stretto.backends.cpu.kernels.segments import (
    LOWEST_SCORE,
    SCORES,
    SEGMENT,
    HeadPages,
    RowMask,
    Segment,
)
from stretto.backends.layout.activations import BLOCK, RowLayout, blocks_in
from stretto.backends.layout.pages import PageLayout
from stretto.formats.caches import Basis
from stretto.graph.step import MAX_TREE_ROWS, PAGE, AttentionMask
from stretto.jit.flow import loop, when, while_
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, exp, maximum, minimum
from stretto.jit.module import target
from stretto.jit.primitives import CACHE_LINE, fma
from stretto.jit.values import Pointer, Value, Var, constant, f32, i32, i64, join, select

MAX_ITEM_ROWS = PAGE
NO_TREE = -1

_MIN_MERGED_VALUES = 64  # in a tile of `MergeAttention`, so that it is worth handing out

T = TypeVar("T", int, Value)


@dataclass(slots=True)
class WorkItem(Generic[T]):
    """Consecutive rows of one sequence, against consecutive segments of its KV cache.

    The host writes the fields as i32, in this order, and the kernel reads them back as values.
    A span is the rows that one sequence has in the step. A row's depth is its distance from the
    span's start: its index in a chain, and the number of its ancestors in a tree.
    """

    first_row: T  # among the step's rows of queries
    rows: T  # at most MAX_ITEM_ROWS
    index_in_span: T  # of the first row
    window_end: T  # the position where the window of a row of depth 0 ends
    last_visible: T  # the last position that a row of depth 0 attends to
    picture_last: T  # In a bidirectional picture, every row sees up to this position; else 0.
    tree_start: T  # of the span's (depth, parent) pairs in the argument `trees`, or NO_TREE
    page_table_start: T  # of the sequence's page table in the arguments `*_tables`
    first_f16_page: T  # In a quantised cache, these rows read pages from this one on as f16.
    pinned: T  # leading positions that stay visible outside the window, as in StreamingLLM
    first_segment: T
    end_segment: T
    first_partial: T  # the slot in the argument `partials` for the first row's states
    partials_per_row: T  # slots from one row's to the next's


ITEM_SIZE = len(WorkItem.__slots__)
item_fields = attrgetter(*WorkItem.__slots__)


@dataclass(frozen=True)
class SoftmaxState:
    """One query's online softmax, in memory. In FlashAttention's notation it holds O, m and l.

    O is the weighted sum of values, not yet divided by l. m is the highest score, and l is the sum
    of the weights exp(score - m).
    """

    blocks: int  # of 32 values in O
    output: Pointer

    @staticmethod
    def size(blocks: int) -> int:
        """A state's size in f32 values. m and l take a cache line, so the next state is aligned."""
        return blocks * BLOCK + CACHE_LINE // f32.size

    @property
    def max_score(self) -> Pointer:
        return self.output + self.blocks * BLOCK

    @property
    def weight_sum(self) -> Pointer:
        return self.max_score + 1

    def clear(self) -> None:
        for block in range(self.blocks):
            self.output[block * BLOCK] = constant(0, f32, BLOCK)
        self.max_score[0] = LOWEST_SCORE
        self.weight_sum[0] = 0.0

    def merge(self, other: "SoftmaxState") -> None:
        """Add the positions of `other`.

        Merging with a clear state is exact. So it makes no difference whether a segment's state
        goes straight into the running one, or first into a partial state of its own.
        """
        max_score = maximum(self.max_score[0], other.max_score[0])
        both_maxima = join([self.max_score[0], other.max_score[0]])
        own_factor, other_factor = exp(both_maxima - max_score).split(1)
        for offset in range(0, self.blocks * BLOCK, BLOCK):
            added = other.output.load(offset, BLOCK) * other_factor
            self.output[offset] = fma(self.output.load(offset, BLOCK), own_factor, added)
        weight_sum = fma(self.weight_sum[0], own_factor, other.weight_sum[0] * other_factor)
        self.max_score[0] = max_score
        self.weight_sum[0] = weight_sum


@dataclass(frozen=True)
class PagedAttention:
    """A tile runs one work item against one KV head, and leaves its states in `partials`.

    `partials` is [slot][query head] of `SoftmaxState`. Within a tile, query number
    `row * group_size + n` is a row's `n`th query head of those that share the KV head.
    """

    layout: PageLayout  # of the f16 or integer pages
    queries: Heads
    scale: float
    mask: AttentionMask = AttentionMask.CAUSAL
    quantised_layout: PageLayout | None = None  # of the older pages, if the cache is quantised
    has_pinned: bool = False  # whether `WorkItem.pinned` counts
    softcap: float = 0.0  # bounds the scores, unless it is 0
    is_chunked: bool = False  # whether the window is a chunk, which does not slide

    def trace(self, tile: Value, frame: Frame) -> None:
        layout = self.layout
        item_count = frame.count("item_count")
        kv_head = tile // item_count
        fields = frame.pointer("items", i32) + tile % item_count * ITEM_SIZE
        item = WorkItem(*(fields[n].to(i64) for n in range(ITEM_SIZE)))

        group_size = self.queries.count // layout.heads
        query_count = item.rows * group_size
        head_size = layout.keys.size
        value_blocks = layout.values.runs
        state_size = SoftmaxState.size(value_blocks)
        max_batch = target().float_tile.rows  # queries whose sums fit in the registers together
        q = frame.scratch(f32, MAX_ITEM_ROWS * group_size * head_size)
        scores = frame.scratch(f32, max_batch * SCORES)
        segment_states = frame.scratch(f32, max_batch * state_size)

        def running_state(query: Value) -> SoftmaxState:
            slot = item.first_partial + query // group_size * item.partials_per_row
            number = slot * self.queries.count + kv_head * group_size + query % group_size
            return SoftmaxState(value_blocks, frame.pointer("partials", f32) + number * state_size)

        def segment_state(query_in_batch: Value) -> SoftmaxState:
            return SoftmaxState(value_blocks, segment_states + query_in_batch * state_size)

        def head_pages(layout: PageLayout, name: str, first_page: Value) -> HeadPages:
            table = frame.pointer(f"{name}_tables", i32) + item.page_table_start + first_page
            return HeadPages(layout, frame.pointer(name) + kv_head * layout.head_bytes, table)

        def segment_at(first_page: Value) -> Segment | IntegerSegment:
            pages = head_pages(layout, "cache", first_page)
            if layout.keys.format.is_integer:
                return IntegerSegment(frame, pages)
            quantised = None
            if self.quantised_layout:
                quantised = head_pages(self.quantised_layout, "quantised", first_page)
            return Segment(frame, pages, quantised, first_page, item.first_f16_page, query_count)

        # Load the queries, with their norm, RoPE and the softmax scale applied.
        for query in loop(query_count):
            row = item.first_row + query // group_size
            query_head = kv_head * group_size + query % group_size
            self.queries.read(frame, row, query_head, q + query * head_size, self.scale)
            if layout.keys.format.is_integer:
                round_query(q + query * head_size, head_size)
            running_state(query).clear()

        for number in loop(item.first_segment, item.end_segment):
            mask = _SegmentMask(
                item, frame, self.mask, number * SEGMENT, self.has_pinned, self.is_chunked
            )
            segment = segment_at(number * (SEGMENT // PAGE))
            segment.prepare(*mask.slots_read(constant(0, i64), item.rows - 1))

            for first in loop(0, query_count, max_batch):
                batch = minimum(query_count - first, max_batch)
                first_row = first // group_size
                last_row = (first + batch - 1) // group_size
                start, stop = mask.slots_read(first_row, last_row)
                with when(start < stop):
                    segment.score(q + first * head_size, batch, start, stop, scores)
                    for i in loop(batch):
                        own_scores = scores + i * SCORES
                        if self.softcap:
                            _cap_scores(own_scores, start, stop, self.softcap)
                        row_mask = mask.of_row((first + i) // group_size, start, stop)
                        state = segment_state(i)
                        state.clear()
                        state.max_score[0], state.weight_sum[0] = segment.softmax(
                            i, own_scores, start, stop, row_mask
                        )
                    segment.add_values(scores, batch, start, stop, segment_states, state_size)
                    for i in loop(batch):
                        running_state(first + i).merge(segment_state(i))


class _SegmentMask:
    """Which positions of one segment each row of an item attends to.

    Positions count from the start of the segment, so they may be negative or beyond its end. A
    row sees one range of them, and any pinned ones. Which ends of the range move with the row's
    depth depends on the kind of mask.

    A chain's keys lie in the cache at their positions. A tree's nodes lie in the order of the span
    instead, so a node's slot is at or behind its position, with other branches in between. A mask
    alone would give the right softmax but sum it in another order than plain decoding does. So the
    scores of a row's path move to their positions for the softmax, and the weights move back to
    their slots, where they still ascend by position and have exact zeros between them.
    """

    def __init__(
        self,
        item: WorkItem[Value],
        frame: Frame,
        mask: AttentionMask,
        segment_start: Value,
        has_pinned: bool,
        is_chunked: bool,
    ) -> None:
        self._mask = mask
        self._index_in_span = item.index_in_span
        self._pinned = item.pinned - segment_start if has_pinned else None
        self._is_tree = item.tree_start >= 0
        # The range that a row of depth 0 sees. Without a sliding window, `window` is the context.
        self._first = item.window_end - frame.integer("window") + 1 - segment_start
        self._last = item.last_visible - segment_start
        self._picture_last = item.picture_last - segment_start
        self._chunk = frame.integer("window") if is_chunked else None
        self._span_start = item.window_end
        self._segment_start = segment_start
        self._tree = frame.pointer("trees", i32) + item.tree_start
        self._path_scores = frame.scratch(f32, MAX_TREE_ROWS)

    def _depth(self, node: Value) -> Value:
        return self._tree[2 * node].to(i64)

    def _parent(self, node: Value) -> Value:
        return self._tree[2 * node + 1].to(i64)

    def _first_visible(self, depth: Value) -> Value:
        if self._chunk is not None:
            position = self._span_start + depth
            return position // self._chunk * self._chunk - self._segment_start
        return self._first + depth if self._mask is AttentionMask.CAUSAL else self._first

    def _last_visible(self, depth: Value) -> Value:
        if not self._mask.is_causal:
            return self._last
        return maximum(self._last + depth, self._picture_last)

    def slots_read(self, first_row: Value, last_row: Value) -> tuple[Value, Value]:
        """The range of slots that any of these rows reads. It starts at the start of a page."""
        least_depth = select(self._is_tree, 0, self._index_in_span + first_row)
        start = self._first_visible(least_depth)
        stop = self._last_visible(self._index_in_span + last_row) + 1
        # A node whose position is in this segment may have its slot behind the segment's end.
        overhangs = self._is_tree & (self._last < SEGMENT)
        stop = select(overhangs, stop, minimum(stop, SEGMENT))
        if self._pinned is not None:
            stop = select(start >= SEGMENT, minimum(stop, self._pinned), stop)
            start = select(self._pinned > 0, 0, start)
        return maximum(start, 0) // PAGE * PAGE, maximum(stop, 0)

    def of_row(self, row: Value, start: Value, stop: Value) -> RowMask:
        """The mask of one of the item's rows, over the slots that were read for it."""
        node = self._index_in_span + row
        depth = Var(node)
        with when(self._is_tree):
            depth.set(self._depth(node))
        first = self._first_visible(depth.get())
        last = minimum(self._last_visible(depth.get()), SEGMENT - 1)

        def is_visible(positions: Value) -> Value:
            is_kept = positions >= first.to(i32)
            if self._pinned is not None:
                is_kept |= positions < self._pinned.to(i32)
            return is_kept & (positions <= last.to(i32))

        return RowMask(
            is_visible,
            sees_all=~self._is_tree
            & (first <= start)
            & (ceil_divide(stop, PAGE) * PAGE <= last + 1),
            is_tree=self._is_tree,
            to_positions=partial(self._move_path, node, start=start, to_positions=True),
            to_slots=partial(self._move_path, node, start=start, to_positions=False),
        )

    def _move_path(self, leaf: Value, scores: Pointer, start: Value, *, to_positions: bool) -> None:
        """Move the scores of a node and its ancestors from their slots to their positions, or back.

        All are lifted out before any is put down, since one's position may be another's slot.
        """
        for is_lifting in (True, False):
            node = Var(leaf)
            with while_(lambda: node >= 0):  # noqa: B023 (it is called at once)
                depth = self._depth(node)
                position = self._last + depth
                slot = self._last + node
                source, destination = (slot, position) if to_positions else (position, slot)
                with when((position >= start) & (position < SEGMENT)):
                    if is_lifting:
                        self._path_scores[depth] = scores[source]
                        scores[source] = 0.0
                    else:
                        scores[destination] = self._path_scores[depth]
                node.set(self._parent(node))


def _cap_scores(scores: Pointer, start: Value, stop: Value, cap: float) -> None:
    """Replace each score by cap * tanh(score / cap). It precedes the mask, whose -inf must stay."""
    for offset in loop(start, stop, PAGE):
        scores[offset] = tanh(scores.load(offset, PAGE) * (1 / cap)) * cap


@dataclass(frozen=True)
class MergeAttention:
    """A tile merges the partial states of some heads of one row, and writes O / l for each.

    The slots of row `n` in `partials` run from `bounds[n]` up to `bounds[n + 1]`.
    """

    heads: int
    value_size: int
    out_layout: RowLayout
    has_sinks: bool = False  # whether each head has a learned score that belongs to no value
    basis: Basis | None = None  # the rotation in which a quantised cache stores its values

    @property
    def tiles(self) -> int:
        """How many tiles share a row. Deep in a context, a single one would be slow.

        Each has whole heads, and writes whole blocks of the output.
        """
        width = self.heads * self.value_size
        counts = range(1, width // _MIN_MERGED_VALUES + 1)
        even = (n for n in counts if self.heads % n == 0 and width // n % BLOCK == 0)
        return max(even, default=1)

    def trace(self, tile: Value, frame: Frame) -> None:
        row = tile // self.tiles
        share = tile % self.tiles
        own_heads = self.heads // self.tiles
        own_width = own_heads * self.value_size
        value_blocks = blocks_in(self.value_size)
        first_slot, end_slot = (frame.pointer("bounds", i32)[row + n].to(i64) for n in (0, 1))
        results = frame.scratch(f32, own_width + 2 * BLOCK)  # Heads are stored in whole blocks.

        def partial_state(slot: Value, head: Value) -> SoftmaxState:
            offset = (slot * self.heads + head) * SoftmaxState.size(value_blocks)
            return SoftmaxState(value_blocks, frame.pointer("partials", f32) + offset)

        for number in loop(own_heads):
            head = share * own_heads + number
            state = partial_state(first_slot, head)
            for slot in loop(first_slot + 1, end_slot):
                state.merge(partial_state(slot, head))
            weight_sum = state.weight_sum[0]
            if self.has_sinks:
                weight_sum += exp(frame.pointer("sinks", f32)[head] - state.max_score[0])
            normaliser = 1.0 / weight_sum
            if self.basis:
                rotate_from_basis(state.output, self.basis)
            for offset in range(0, value_blocks * BLOCK, BLOCK):
                normalised = state.output.load(offset, BLOCK) * normaliser
                results[number * self.value_size + offset] = normalised

        out = row_of(frame, "out", row, self.heads * self.value_size, self.out_layout)
        for block in loop(blocks_in(own_width)):
            out_block = share * blocks_in(own_width) + block
            self.out_layout.write(out, out_block, results.load(block * BLOCK, BLOCK))
