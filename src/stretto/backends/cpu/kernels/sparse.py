"""Entries: storing them, choosing among their groups, and attending to those chosen.

Rows choose differently, so they share no work, but the heads of one row do. Queries therefore lie
in the lanes of a vector, and an entry's values are broadcast to them one by one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.backends.cpu.kernels.rows import pieces, row_of
from stretto.backends.layout.activations import BLOCK
from stretto.graph.step import PAGE
from stretto.jit.flow import loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, exp, lane_sum, maximum, minimum
from stretto.jit.module import target
from stretto.jit.primitives import fma, prefetch, to_half, widen
from stretto.jit.values import Index, Pointer, Value, Var, constant, f16, f32, i32, i64, select, u32

LANES = 16
SHORTLISTS = 8  # tiles that share the scoring of one row's groups
_CHUNK = 32  # entries that are widened at a time


class Place(IntEnum):
    POSITION = 0
    TABLE = auto()  # where the sequence's page table starts
    PAGED = auto()  # positions from here on lie aside
    PATH = auto()  # where their numbers start
    SIZE = auto()


def _field(frame: Frame, row: Value, field: Place) -> Value:
    return frame.pointer("places", i32)[row * Place.SIZE + field].to(i64)


@dataclass(frozen=True)
class Store:
    """The arguments `name`, `{name}_tables` and `{name}_aside`."""

    name: str
    width: int
    period: int
    page_stride: int

    def in_page(self, frame: Frame, row: Value, position: Value) -> Pointer:
        table = frame.pointer(f"{self.name}_tables", i32) + _field(frame, row, Place.TABLE)
        page = frame.pointer(self.name) + table[position // PAGE].to(i64) * self.page_stride
        return page.cast(f16) + position % PAGE // self.period * self.width

    def at(self, frame: Frame, row: Value, position: Value) -> Pointer:
        """The entry of a position on the way to a row."""
        depth = position - _field(frame, row, Place.PAGED)
        number = frame.pointer("paths", i32)[
            select(depth < 0, 0, _field(frame, row, Place.PATH) + depth)
        ]
        aside = frame.pointer(f"{self.name}_aside", f16) + number.to(i64) * self.width
        return aside.unless(depth < 0, self.in_page(frame, row, position))

    def of_group(self, frame: Frame, row: Value, group: Value) -> Pointer:
        return self.at(frame, row, (group + 1) * self.period - 1)


@dataclass(frozen=True)
class StoreRow:
    """A tile is one row, or one that is kept and moves into its page."""

    store: Store
    keeps: bool

    def trace(self, tile: Value, frame: Frame) -> None:
        store, row = self.store, frame.pointer("kept", i32)[tile].to(i64) if self.keeps else tile
        position = _field(frame, row, Place.POSITION)
        with when(((position + 1) % store.period).equals(0)):
            own = store.at(frame, row, position)
            for at, lanes in pieces(store.width):
                if self.keeps:
                    store.in_page(frame, row, position)[at] = own.load(at, lanes)
                else:
                    own[at] = to_half(
                        row_of(frame, "x", row, store.width).cast(f32).load(at, lanes)
                    )


def _height() -> int:
    """How many sums of `LANES` stay in registers: a power of two that divides a chunk."""
    tile = target().float_tile
    return 1 << (tile.rows * tile.columns // LANES).bit_length() - 1


def _add_products(
    sums: Sequence[Var],
    a: Pointer,
    strides: tuple[int, int],
    b: Pointer,
    depth: Index,
    run: int = 1,
) -> None:
    """sums[i] += the sum over k of a[i][k] * b[k]. A `run` of a's values fills the lanes."""
    for k in loop(depth):
        column = b.load(k * LANES, LANES)
        for i, total in enumerate(sums):
            values = a.load(k * strides[1] + i * strides[0], run)
            values = values.shuffle([*range(run)] * (LANES // run)) if run > 1 else values
            total.set(fma(values, column, total))


class _Chunks:
    """A list of entries, a few at a time as floats. What lies beyond them is never used."""

    def __init__(self, frame: Frame, width: int) -> None:
        self._width, self.stride = width, (-(-width // LANES) + 1 | 1) * LANES  # for cache sets
        self.values = frame.scratch(f32, _CHUNK * self.stride)

    def over(
        self, count: Value, entry: Callable[[Value], Pointer]
    ) -> Iterator[tuple[Value, Value]]:
        """The number of each chunk's first entry, and how many it has."""
        for first in loop(0, count, _CHUNK):
            size = minimum(count - first, _CHUNK)
            for i in loop(size):
                source, later = entry(first + i), entry(minimum(first + i + _CHUNK, count - 1))
                for at, lanes in pieces(self._width):
                    prefetch(later + at, level=2)
                    self.values[i * self.stride + at] = widen(source.load(at, lanes))
            yield first, size

    def score(self, count: Value, queries: Pointer, size: int, out: Pointer, run: int = 1) -> None:
        """out[entry][lane] = queries[...][lane] . the entry's first `size` values"""
        for first in loop(0, count, _height()):
            sums = [Var(constant(0, f32, LANES)) for _ in range(_height())]
            keys = self.values + first * self.stride
            _add_products(sums, keys, (self.stride, run), queries, size // run, run)
            for i, total in enumerate(sums):
                out[(first + i) * LANES] = total


def _to_lanes(x: Pointer, heads: Index, size: int, out: Pointer, run: int = 1) -> None:
    """From [head][value] to [run of values][head][value in the run] and zeros."""
    for at in loop(0, size // run * LANES, LANES):
        out[at] = constant(0, f32, LANES)
    for head in loop(heads):
        for k in loop(size // run):
            out[k * LANES + head * run] = x.load(head * size + k * run, run)


def _merit(score: Value) -> Value:
    """An unsigned number above 0 that sorts as the score does."""
    bits = (score + 0.0).view(i32)  # which has lost the sign of a zero
    return maximum((bits ^ (bits >> 31 | -(2**31))).view(u32), 1)


def _best(merits: Pointer, count: Value, budget: int) -> Iterator[tuple[Value, Value]]:
    """The places of the `budget` highest, ascending, each with how many came before it."""
    merits[count] = constant(0, u32, BLOCK)

    def above(floor: Value) -> Value:
        found = Var(constant(0, i32, BLOCK))
        for at in loop(0, count, BLOCK):
            found += select(merits.load(at, BLOCK) > floor, constant(1, i32), 0)
        return lane_sum(found.get())

    least = Var(constant(0, u32))  # the highest merit that enough reach, found bit by bit
    for bit in loop(32):
        trial = least | constant(2**31, u32) >> bit.to(u32)
        least.set(select(above(trial - 1) >= budget, trial, least))
    ties, taken = Var(budget - above(least.get())), Var(0)
    for at in loop(count):
        is_tie = merits[at].equals(least) & (ties > 0)
        with when((merits[at] > least) | is_tie):
            yield at, taken.get()
            taken += 1
            ties.set(select(is_tie, ties - 1, ties))


def _shares(frame: Frame, row: Value, period: int, budget: int) -> tuple[Value, Value]:
    """A row's complete groups, and how many of them one shortlist is drawn from."""
    groups = (_field(frame, row, Place.POSITION) + 1) // period
    return groups, maximum(ceil_divide(groups, SHORTLISTS), budget)


@dataclass(frozen=True)
class Shortlist:
    """A tile lists the best of a share of one row's groups: their merits, then their numbers."""

    keys: Store
    heads: int
    budget: int
    most: int  # groups
    has_weights: bool

    def trace(self, tile: Value, frame: Frame) -> None:
        row = tile // SHORTLISTS
        groups, share = _shares(frame, row, self.keys.period, self.budget)
        start, out = tile % SHORTLISTS * share, frame.pointer("lists", u32) + tile * 2 * self.budget
        merits = frame.scratch(u32, max(-(-self.most // SHORTLISTS), self.budget) + BLOCK)
        with when((groups > self.budget) & (start < groups)):
            count = minimum(groups - start, share)
            self._rate(frame, row, start, count, merits)
            for place in loop(self.budget):
                out[place] = 0
            for at, place in _best(merits, count, self.budget):
                out[place], out[self.budget + place] = merits[at], (start + at).to(u32)

    def _rate(self, frame: Frame, row: Value, start: Value, count: Value, merits: Pointer) -> None:
        size = self.keys.width
        # Few heads fill the lanes by taking several of a key's values at a time.
        run = math.gcd(size, max(LANES >> (self.heads - 1).bit_length(), 1))
        each, strips = LANES // run, -(-self.heads * run // LANES)
        queries, weights = (
            frame.scratch(f32, strips * size * each),
            frame.scratch(f32, strips * each),
        )
        x = row_of(frame, "queries", row, self.heads * size).cast(f32)
        for head in loop(0, self.heads, each):
            weights[head] = constant(0, f32, each)
            heads = minimum(self.heads - head, each)
            _to_lanes(x + head * size, heads, size, queries + head * size, run)
        for head in loop(self.heads):
            is_given = self.has_weights
            weights[head] = (
                row_of(frame, "weights", row, self.heads).cast(f32)[head] if is_given else 1
            )

        chunks, dots = _Chunks(frame, size), frame.scratch(f32, strips * _CHUNK * LANES)
        for first, entries in chunks.over(
            count, lambda n: self.keys.of_group(frame, row, start + n)
        ):
            for strip in loop(strips):
                chunks.score(
                    entries, queries + strip * size * each, size, dots + strip * _CHUNK * LANES, run
                )
            for i in loop(entries):
                total = Var(constant(0, f32, each))
                for strip in loop(strips):
                    dot = dots.load((strip * _CHUNK + i) * LANES, LANES)
                    while dot.lanes > each:
                        dot = dot[::2] + dot[1::2]
                    total.set(fma(maximum(dot, 0.0), weights.load(strip * each, each), total))
                merits[first + i] = _merit(lane_sum(total.get()))


@dataclass(frozen=True)
class Choose:
    """A tile takes the best of one row's shortlists."""

    period: int
    budget: int

    def trace(self, tile: Value, frame: Frame) -> None:
        budget, out = self.budget, row_of(frame, "out", tile, self.budget).cast(f32)
        groups, share = _shares(frame, tile, self.period, budget)
        lists = frame.pointer("lists", u32) + tile * SHORTLISTS * 2 * budget
        merits = frame.scratch(u32, SHORTLISTS * budget + BLOCK)
        for group in loop(budget):
            out[group] = select(group < groups, group, 0).to(f32)
        with when(groups > budget):
            for number in loop(used := ceil_divide(groups, share)):
                for at, lanes in pieces(budget):
                    merits[number * budget + at] = lists.load(number * 2 * budget + at, lanes)
            for at, place in _best(merits, used * budget, budget):
                out[place] = lists[at + (at // budget + 1) * budget].to(f32)


@dataclass(frozen=True)
class AttendSparsely:
    """A tile is one row against one head of the cache, for `LANES` of the queries that share it."""

    cache: Store
    summaries: Store | None
    heads: int
    cache_heads: int
    size: int
    scale: float
    period: int  # of the groups; 0 if there are none
    budget: int  # of those that are chosen; 0 for all
    has_sinks: bool

    @property
    def tiles(self) -> int:
        return self.cache_heads * -(-self.heads // self.cache_heads // LANES)

    def _seen(self, frame: Frame, row: Value) -> tuple[Value, Callable[[Value], Pointer]]:
        """How many entries a row sees, and where each lies."""
        end, summaries = _field(frame, row, Place.POSITION) + 1, self.summaries
        groups = end // self.period if self.period else constant(0, i64)
        opens = bool(self.budget and not summaries)
        start = groups * self.period if opens else maximum(end - frame.integer("window"), 0)
        each = self.period if opens else 1
        far = (minimum(groups, self.budget) if self.budget else groups) * each

        def entry(n: Value) -> Pointer:
            is_far = n < far
            group, recent = select(is_far, n // each, 0), start + maximum(n - far, 0)
            if self.budget:
                group = row_of(frame, "choice", row, self.budget).cast(f32)[group].to(i64)
            if not summaries:
                return self.cache.at(frame, row, select(is_far, group * each + n % each, recent))
            last = select(is_far, (group + 1) * self.period, end) - 1
            return self.cache.at(frame, row, recent).unless(is_far, summaries.at(frame, row, last))

        return far + end - start, entry

    def trace(self, tile: Value, frame: Frame) -> None:
        size, sharing, strips = (
            self.size,
            self.heads // self.cache_heads,
            self.tiles // self.cache_heads,
        )
        row, head, strip = tile // self.tiles, tile % self.tiles // strips, tile % strips * LANES
        first, queries = head * sharing + strip, minimum(sharing - strip, LANES)
        q, sums = (frame.scratch(f32, (size + _CHUNK) * LANES) for _ in range(2))
        x = row_of(frame, "queries", row, self.heads * size).cast(f32)
        _to_lanes(x + first * size, queries, size, q)
        for channel in loop(size + _CHUNK):
            sums[channel * LANES] = constant(0, f32, LANES)
        sinks = frame.pointer("sinks", f32).load(first, LANES) if self.has_sinks else None
        top = Var(constant(-1e30, f32, LANES) if sinks is None else sinks)
        mass = Var(constant(self.has_sinks, f32, LANES))

        width, (count, entry) = self.cache.width // self.cache_heads, self._seen(frame, row)
        chunks, p = _Chunks(frame, width), frame.scratch(f32, _CHUNK * LANES)
        for _, entries in chunks.over(count, lambda n: entry(n) + head * width):
            chunks.score(entries, q, size, p)
            before = top.get()
            for at in loop(0, entries * LANES, LANES):
                top.set(maximum(p.load(at, LANES) * self.scale, top))
            fading = exp(before - top)
            mass.set(mass * fading)
            for at in loop(0, entries * LANES, LANES):
                p[at] = weight = exp(p.load(at, LANES) * self.scale - top)
                mass += weight
            for channel in loop(0, size, _height()):
                places = [sums + (channel + i) * LANES for i in range(_height())]
                totals = [Var(place.load(0, LANES) * fading) for place in places]
                values = chunks.values + (channel + (width - size))
                _add_products(totals, values, (1, chunks.stride), p, entries)
                for place, total in zip(places, totals, strict=True):
                    place[0] = total

        out = row_of(frame, "out", row, self.heads * size).cast(f32) + first * size
        for channel in loop(size):
            sums[channel * LANES] = sums.load(channel * LANES, LANES) / mass
        for query in loop(queries):
            for channel in loop(size):
                out[query * size + channel] = sums[channel * LANES + query]
