"""Tiled attention over pages.

Positions are cut into segments at absolute multiples of `SEGMENT`. A query's softmax is taken
within each segment, and the segments are folded in order. Whether one tile folds them all
(prefill) or each has a tile of its own (decoding), the arithmetic is the same.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.backends.cpu.kernels.heads import Heads, turn_back
from stretto.backends.cpu.kernels.rows import row_of
from stretto.backends.cpu.kernels.segments import SCORES, SEGMENT, Segment, Source
from stretto.backends.layout.activations import BLOCK, RowLayout, blocks_in
from stretto.backends.layout.pages import PageLayout
from stretto.formats.caches import Basis
from stretto.graph.step import MAX_TREE_ROWS, PAGE, AttentionMask
from stretto.jit.flow import loop, when, while_
from stretto.jit.kernel import Frame
from stretto.jit.maths import exp, lane_max, lane_sum, maximum, minimum
from stretto.jit.module import target
from stretto.jit.primitives import fma
from stretto.jit.values import Pointer, Value, Var, constant, f32, i32, i64, select, vector

_LOWEST = -1e30  # below any score, and finite so that differences are numbers
_LEAST_VALUES = 256  # in a tile of `Finish`


class Item(IntEnum):
    """Up to `PAGE` consecutive rows of one sequence against consecutive segments."""

    ROW = 0
    ROWS = auto()
    INDEX = auto()  # of the first row in its span
    ORIGIN = auto()  # as `AttentionMask.reach` gives them
    LAST = auto()
    TREE = auto()  # where the (depth, parent) of the span's rows start; -1 for a chain
    TABLE = auto()  # where the sequence's page table starts
    TAIL = auto()  # of a packed cache, the first of the recent pages that these rows read as f16
    PINNED = auto()
    FIRST_SEGMENT = auto()
    END_SEGMENT = auto()
    PARTIAL = auto()  # of the first row
    PARTIAL_STEP = auto()  # from row to row
    SIZE = auto()


@dataclass(frozen=True)
class Partial:
    """A softmax under way: the weighted values, the top score, and the sum of the weights."""

    blocks: int
    at: Pointer

    @staticmethod
    def size(blocks: int) -> int:
        return blocks * BLOCK + 16

    @property
    def top(self) -> Pointer:
        return self.at + self.blocks * BLOCK

    @property
    def mass(self) -> Pointer:
        return self.top + 1

    def clear(self) -> None:
        for block in range(self.blocks):
            self.at[block * BLOCK] = constant(0, f32, BLOCK)
        self.top[0], self.mass[0] = _LOWEST, 0.0

    def fold(self, other: "Partial") -> None:
        """Exact when either side is clear, so folding is the same in one piece or several."""
        top = maximum(self.top[0], other.top[0])
        mine, theirs = exp(self.top[0] - top), exp(other.top[0] - top)
        for offset in range(0, self.blocks * BLOCK, BLOCK):
            added = other.at.load(offset, BLOCK) * theirs
            self.at[offset] = fma(self.at.load(offset, BLOCK), mine, added)
        self.top[0], self.mass[0] = top, fma(self.mass[0], mine, other.mass[0] * theirs)


def _softmax(
    scores: Pointer, start: Value, stop: Value, sees: Callable[[Value], Value], out: Partial
) -> None:
    """Turn the scores that it sees into weights, and all others into exact zeros."""
    highest, mass = Var(constant(_LOWEST, f32, PAGE)), Var(constant(0, f32, PAGE))
    for offset in loop(start, stop, PAGE):
        visible = sees(vector(range(PAGE), i32) + offset.to(i32))
        masked = select(visible, scores.load(offset, PAGE), -math.inf)
        scores[offset] = masked
        highest.set(maximum(highest, masked))
    top = lane_max(highest.get())
    for offset in loop(start, stop, PAGE):
        weights = exp(scores.load(offset, PAGE) - top)
        scores[offset] = weights
        mass += weights
    out.top[0], out.mass[0] = top, lane_sum(mass.get())


class _Rows:
    """What an item's rows see. Positions count from the start of a segment."""

    def __init__(
        self, item: dict[Item, Value], frame: Frame, sight: AttentionMask, base: Value, pins: bool
    ) -> None:
        self._pinned = item[Item.PINNED] - base if pins else None
        self._sight, self._index, self.is_tree = sight, item[Item.INDEX], item[Item.TREE] >= 0
        self._first = item[Item.ORIGIN] - frame.integer("window") + 1 - base
        self._last, self._tree = (
            item[Item.LAST] - base,
            frame.pointer("trees", i32) + item[Item.TREE],
        )
        self._moved = frame.scratch(f32, MAX_TREE_ROWS)

    def _sees(self, depth: Value) -> tuple[Value, Value]:
        slides, grows = self._sight is AttentionMask.CAUSAL, self._sight.is_causal
        return self._first + depth * int(slides), self._last + depth * int(grows)

    def stored(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The slots that any of these rows reads for the segment, from the start of a page."""
        start = self._sees(select(self.is_tree, 0, self._index + first))[0]
        end = self._sees(self._index + last)[1] + 1
        overhangs = self.is_tree & (self._last < SEGMENT)  # A row lies behind its position.
        end = select(overhangs, end, minimum(end, SEGMENT))
        if self._pinned is not None:
            end = select(start >= SEGMENT, minimum(end, self._pinned), end)
            start = select(self._pinned > 0, 0, start)
        return maximum(start, 0) // PAGE * PAGE, maximum(end, 0)

    def softmax(self, row: Value, scores: Pointer, start: Value, stop: Value, out: Partial) -> None:
        index, depth = self._index + row, Var(self._index + row)
        with when(self.is_tree):
            depth.set(self._tree[2 * index].to(i64))
            self._move(index, scores, start, to_positions=True)
        first, last = self._sees(depth.get())

        def sees(at: Value) -> Value:
            is_near = at >= first.to(i32)
            if self._pinned is not None:
                is_near |= at < self._pinned.to(i32)
            return is_near & (at <= minimum(last, SEGMENT - 1).to(i32))

        _softmax(scores, start, stop, sees, out)
        with when(self.is_tree):
            self._move(index, scores, start, to_positions=False)

    def _move(self, index: Value, scores: Pointer, start: Value, *, to_positions: bool) -> None:
        """Between a path's slots and its true positions, where a chain would sum its scores.

        Back in their slots the weights still ascend by position, with exact zeros between them.
        """
        for is_lifting in (True, False):
            node = Var(index)
            with while_(lambda: node >= 0):  # noqa: B023 (it is called at once)
                depth = self._tree[2 * node].to(i64)
                position, slot = self._last + depth, self._last + node
                source, to = (slot, position) if to_positions else (position, slot)
                with when((position >= start) & (position < SEGMENT)):
                    if is_lifting:
                        self._moved[depth], scores[source] = scores[source], 0.0
                    else:
                        scores[to] = self._moved[depth]
                node.set(self._tree[2 * node + 1].to(i64))


@dataclass(frozen=True)
class Attend:
    """A tile is one item against one head of the cache, for all the queries that share it."""

    layout: PageLayout
    queries: Heads
    scale: float
    sight: AttentionMask = AttentionMask.CAUSAL
    packed: PageLayout | None = None
    pins: bool = False

    def trace(self, tile: Value, frame: Frame) -> None:
        layout, items = self.layout, frame.count("item_count")
        head, sharing = tile // items, self.queries.count // layout.heads
        fields = frame.pointer("items", i32) + tile % items * Item.SIZE
        item: dict[Item, Value] = {
            name: fields[name].to(i64) for name in Item if name is not Item.SIZE
        }
        blocks, size, most = layout.values.runs, layout.keys.size, target().float_tile.rows
        q, scores = frame.scratch(f32, PAGE * sharing * size), frame.scratch(f32, most * SCORES)
        fresh = frame.scratch(f32, most * Partial.size(blocks))

        def result(query: Value) -> Partial:
            slot = item[Item.PARTIAL] + query // sharing * item[Item.PARTIAL_STEP]
            number = slot * self.queries.count + head * sharing + query % sharing
            return Partial(blocks, frame.pointer("partials", f32) + number * Partial.size(blocks))

        queries = item[Item.ROWS] * sharing
        for query in loop(queries):
            row, own_head = item[Item.ROW] + query // sharing, head * sharing + query % sharing
            self.queries.read(frame, row, own_head, q + query * size, self.scale)
            result(query).clear()

        def source(layout: PageLayout, name: str, base: Value) -> Source:
            pages = frame.pointer(f"{name}_tables", i32) + item[Item.TABLE] + base
            return Source(layout, frame.pointer(name) + head * layout.head_bytes, pages)

        def part(query: Value) -> Partial:
            return Partial(blocks, fresh + query * Partial.size(blocks))

        for number in loop(item[Item.FIRST_SEGMENT], item[Item.END_SEGMENT]):
            rows, base = (
                _Rows(item, frame, self.sight, number * SEGMENT, self.pins),
                number * (SEGMENT // PAGE),
            )
            packed = source(self.packed, "packed", base) if self.packed else None
            segment = Segment(
                frame, source(layout, "cache", base), packed, base, item[Item.TAIL], queries
            )
            segment.prepare(*rows.stored(constant(0, i64), item[Item.ROWS] - 1))
            for first in loop(0, queries, most):
                count = minimum(queries - first, most)
                start, stop = rows.stored(first // sharing, (first + count - 1) // sharing)
                with when(start < stop):
                    segment.score(q + first * size, count, start, stop, scores)
                    for i in loop(count):
                        part(i).clear()
                        rows.softmax(
                            (first + i) // sharing, scores + i * SCORES, start, stop, part(i)
                        )
                    segment.weigh(scores, count, start, stop, fresh, Partial.size(blocks))
                    for i in loop(count):
                        result(first + i).fold(part(i))


@dataclass(frozen=True)
class Finish:
    """A tile folds the partials of some heads of one row, and divides each head by its weight."""

    heads: int
    value_size: int
    form: RowLayout
    has_sinks: bool = False
    basis: Basis | None = None

    @property
    def tiles(self) -> int:
        """Of a row. Each fills whole blocks. Deep in a context, a single one would be slow."""
        width = self.heads * self.value_size
        counts = range(1, width // _LEAST_VALUES + 1)
        return max((n for n in counts if not (self.heads % n or width // n % BLOCK)), default=1)

    def trace(self, tile: Value, frame: Frame) -> None:
        row, share, heads = tile // self.tiles, tile % self.tiles, self.heads // self.tiles
        blocks, width = blocks_in(self.value_size), heads * self.value_size
        first, end = (frame.pointer("bounds", i32)[row + side].to(i64) for side in (0, 1))
        values = frame.scratch(f32, width + 2 * BLOCK)

        def partial(slot: Value, head: Value) -> Partial:
            offset = (slot * self.heads + head) * Partial.size(blocks)
            return Partial(blocks, frame.pointer("partials", f32) + offset)

        for number in loop(heads):
            whole = partial(first, head := share * heads + number)
            for slot in loop(first + 1, end):
                whole.fold(partial(slot, head))
            mass = whole.mass[0]
            if self.has_sinks:
                mass += exp(frame.pointer("sinks", f32)[head] - whole.top[0])
            scale = 1.0 / mass
            if self.basis:
                turn_back(whole.at, self.basis)
            for offset in range(0, blocks * BLOCK, BLOCK):
                values[number * self.value_size + offset] = whole.at.load(offset, BLOCK) * scale
        out = row_of(frame, "out", row, self.heads * self.value_size, self.form)
        for block in loop(blocks_in(width)):
            self.form.write(
                out, share * blocks_in(width) + block, values.load(block * BLOCK, BLOCK)
            )
