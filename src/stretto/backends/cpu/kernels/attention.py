"""Tiled attention over pages.

Positions are cut into segments at absolute multiples of `SEGMENT`. A query's softmax is taken
within each segment, and the segments are folded in order. Whether one tile folds them all
(prefill) or each has a tile of its own (decoding), the arithmetic is the same.
"""

import math
from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.backends.cpu.forms import BLOCK, Form, blocks_in
from stretto.backends.cpu.kernels.heads import Heads, PageLayout
from stretto.backends.cpu.kernels.products import add_outer_product, strips
from stretto.backends.cpu.kernels.rows import write_row
from stretto.graph.step import PAGE
from stretto.jit.flow import cases, loop, subroutine
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, exp, lane_max, lane_sum, maximum, minimum, transpose
from stretto.jit.module import target
from stretto.jit.primitives import fma, prefetch
from stretto.jit.values import Pointer, Value, Var, constant, f16, f32, i32, i64, select, vector

SEGMENT = 256
ROWS_PER_ITEM = 24  # share each segment while it is in the cache
_LOWEST = -1e30  # below any score, and finite so that differences are numbers


class Item(IntEnum):
    """Consecutive rows of one sequence against consecutive segments."""

    ROW = 0
    ROWS = auto()
    POSITION = auto()  # of the first row
    TABLE = auto()  # where the sequence's page table starts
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


@subroutine
def _scores(
    layout: PageLayout,
    count: int,
    q: Pointer,
    cache: Pointer,
    table: Pointer,
    pages: Value,
    out: Pointer,
) -> None:
    """out[query][position] = q[query] . key[position]; `cache` points at the head."""
    zero = constant(0, i64)
    for page in loop(pages):
        keys = layout.keys(cache, table[page], zero)
        next_keys = layout.keys(cache, table[minimum(page + 1, pages - 1)], zero)
        for first, sums in strips(target().float_tile, count, out + page * PAGE, SEGMENT):
            for i in loop(layout.key_size):
                prefetch(next_keys + i * PAGE)
                prefetch(keys + (layout.key_size + i) * PAGE, level=2)  # the page's values
                add_outer_product(sums, q + i, layout.key_size, keys + i * PAGE + first)


def _softmax(scores: Pointer, pages: Value, first: Value, last: Value, out: Partial) -> None:
    """Turn the scores from `first` to `last` into weights, and all others into exact zeros."""
    highest, mass = Var(constant(_LOWEST, f32, PAGE)), Var(constant(0, f32, PAGE))
    for offset in loop(0, pages * PAGE, PAGE):
        at = vector(range(PAGE), i32) + offset.to(i32)
        visible = (at >= first.to(i32)) & (at <= last.to(i32))
        masked = select(visible, scores.load(offset, PAGE), -math.inf)
        scores[offset] = masked
        highest.set(maximum(highest, masked))
    top = lane_max(highest.get())
    for offset in loop(0, pages * PAGE, PAGE):
        weights = exp(scores.load(offset, PAGE) - top)
        scores[offset] = weights
        mass += weights
    out.top[0], out.mass[0] = top, lane_sum(mass.get())


@subroutine
def _weigh(
    layout: PageLayout,
    count: int,
    p: Pointer,
    cache: Pointer,
    table: Pointer,
    stop: Value,
    out: Pointer,
) -> None:
    """out[query] = the sum of p[query][position] * value[position], for positions below `stop`."""
    stride = Partial.size(layout.value_blocks)
    for block in loop(layout.value_blocks):
        for first, sums in strips(target().float_tile, count, out + block * BLOCK, stride):
            for page in loop(ceil_divide(stop, PAGE)):
                values = layout.values(cache, table[page], constant(0, i64), block) + first
                for i in loop(minimum(stop - page * PAGE, PAGE)):
                    add_outer_product(sums, p + page * PAGE + i, SEGMENT, values + i * BLOCK)


class _LatentValues:
    """A segment's values, transposed out of its keys into pages of scratch memory."""

    def __init__(self, stored: PageLayout, frame: Frame) -> None:
        halves, pages = stored.value_blocks * BLOCK * PAGE, SEGMENT // PAGE
        self._stored, self._spare = stored, frame.scratch(f16, BLOCK * PAGE)
        self.layout = PageLayout(1, 0, stored.value_size, page_stride=2 * halves)
        self.cache, self.table = frame.scratch(f16, pages * halves), frame.scratch(i32, pages)
        self.table[0] = vector(range(pages), i32)

    def fill(self, cache: Pointer, table: Pointer, start: Value, end: Value) -> None:
        zero = constant(0, i64)
        for page in loop(start // PAGE, ceil_divide(end, PAGE)):
            for block in loop(self.layout.value_blocks):
                out = self.layout.values(self.cache, page % (SEGMENT // PAGE), zero, block)
                transpose(
                    self._stored.values(cache, table[page], zero, block), PAGE, self._spare, out
                )


@dataclass(frozen=True)
class Attend:
    """A tile is one item against one head of the cache, for all the queries that share it."""

    layout: PageLayout
    queries: Heads
    scale: float

    def trace(self, tile: Value, frame: Frame) -> None:
        layout, items, window = self.layout, frame.count("item_count"), frame.integer("window")
        head, sharing = tile // items, self.queries.count // layout.heads
        fields = frame.pointer("items", i32) + tile % items * Item.SIZE
        item = {name: fields[name].to(i64) for name in Item if name is not Item.SIZE}
        cache = layout.keys(frame.pointer("cache", f16), constant(0, i64), head)
        blocks, most = layout.value_blocks, target().float_tile.rows
        q = frame.scratch(f32, ROWS_PER_ITEM * sharing * layout.key_size)
        scores = frame.scratch(f32, most * SEGMENT)
        fresh = frame.scratch(f32, most * Partial.size(blocks))

        def position(query: Value) -> Value:
            return item[Item.POSITION] + query // sharing

        def result(query: Value) -> Partial:
            slot = item[Item.PARTIAL] + query // sharing * item[Item.PARTIAL_STEP]
            number = slot * self.queries.count + head * sharing + query % sharing
            return Partial(blocks, frame.pointer("partials", f32) + number * Partial.size(blocks))

        queries = item[Item.ROWS] * sharing
        for query in loop(queries):
            row, own_head = item[Item.ROW] + query // sharing, head * sharing + query % sharing
            self.queries.read(frame, row, own_head, q + query * layout.key_size, self.scale)
            result(query).clear()

        def visible(segment: Value, first: Value, count: Value) -> tuple[Value, Value]:
            """What any of these queries sees of the segment, from the start of a page."""
            start = maximum(position(first) - window + 1, segment * SEGMENT) // PAGE * PAGE
            return start, minimum(position(first + count - 1) + 1, (segment + 1) * SEGMENT)

        whole_table = frame.pointer("tables", i32) + item[Item.TABLE]
        latent = _LatentValues(layout, frame) if layout.is_latent else None
        for segment in loop(item[Item.FIRST_SEGMENT], item[Item.END_SEGMENT]):
            if latent:
                latent.fill(cache, whole_table, *visible(segment, constant(0, i64), queries))
            for first in loop(0, queries, most):
                count = minimum(queries - first, most)
                start, end = visible(segment, first, count)
                seen, table = maximum(end - start, 0), whole_table + start // PAGE
                pages = ceil_divide(seen, PAGE)
                for n in cases(count, range(1, most + 1)):
                    _scores(layout, n, q + first * layout.key_size, cache, table, pages, scores)
                for i in loop(count):
                    last, part = position(first + i) - start, fresh + i * Partial.size(blocks)
                    _softmax(
                        scores + i * SEGMENT, pages, last - window + 1, last, Partial(blocks, part)
                    )
                for n in cases(count, range(1, most + 1)):
                    if latent:
                        opened = latent.table + start % SEGMENT // PAGE
                        _weigh(latent.layout, n, scores, latent.cache, opened, seen, fresh)
                    else:
                        _weigh(layout, n, scores, cache, table, seen, fresh)
                for i in loop(count):
                    result(first + i).fold(Partial(blocks, fresh + i * Partial.size(blocks)))


@dataclass(frozen=True)
class Finish:
    """A tile folds one row's partials, and divides each head by its weight."""

    heads: int
    value_size: int
    form: Form
    has_sinks: bool = False

    def trace(self, tile: Value, frame: Frame) -> None:
        blocks, width = blocks_in(self.value_size), self.heads * self.value_size
        first, end = (frame.pointer("bounds", i32)[tile + side].to(i64) for side in (0, 1))
        row = frame.scratch(f32, width + 2 * BLOCK)

        def partial(slot: Value, head: Value) -> Partial:
            offset = (slot * self.heads + head) * Partial.size(blocks)
            return Partial(blocks, frame.pointer("partials", f32) + offset)

        for head in loop(self.heads):
            whole = partial(first, head)
            for slot in loop(first + 1, end):
                whole.fold(partial(slot, head))
            mass = whole.mass[0]
            if self.has_sinks:
                mass += exp(frame.pointer("sinks", f32)[head] - whole.top[0])
            scale = 1.0 / mass
            for offset in range(0, blocks * BLOCK, BLOCK):
                row[head * self.value_size + offset] = whole.at.load(offset, BLOCK) * scale
        write_row(frame, tile, width, self.form, row)
