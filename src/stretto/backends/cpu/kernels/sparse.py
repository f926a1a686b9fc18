"""Sparse attention: storing entries, the top-k indexer, and attention to what it chose.

An entry is one f16 row in a page, for one position or for a group of consecutive positions.
`graph/sparse.py` defines the ops. Rows choose different groups, so they share no work, but the
heads of one row do. Queries therefore lie in the lanes of a vector, and an entry's values are
broadcast to them one by one.

The entries of a draft tree's rows lie in a buffer of their own until a path is committed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from stretto.backends.cpu.kernels.rows import pieces, row_of
from stretto.backends.layout.activations import BLOCK
from stretto.graph.step import PAGE
from stretto.jit.flow import loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, exp, lane_sum, maximum, minimum
from stretto.jit.module import target
from stretto.jit.primitives import fma, prefetch, to_half, widen
from stretto.jit.values import Index, Pointer, Value, Var, constant, f16, f32, i32, i64, select, u32

LANES = 16  # query heads in a vector
SHORTLISTS = 8  # tiles that share the scoring of one row's groups
_CHUNK = 32  # entries that are widened to f32 at a time
_LOWEST_SCORE = -1e30  # below any score, and finite so that differences are numbers


@dataclass(slots=True)
class RowInfo:
    """Where one row finds its entries. The host writes the fields as i32, in this order."""

    position: int = 0
    page_table_start: int = 0  # of its sequence's page table in the arguments `*_tables`
    tree_position: int = 0  # From this position on, entries lie in the trees' buffer.
    path_start: int = 0  # of those entries' numbers in the argument `paths`


ROW_INFO_SIZE = len(RowInfo.__slots__)
row_info_fields = attrgetter(*RowInfo.__slots__)


def _row_info(frame: Frame, row: Value, field: str) -> Value:
    offset = RowInfo.__slots__.index(field)
    return frame.pointer("row_infos", i32)[row * ROW_INFO_SIZE + offset].to(i64)


@dataclass(frozen=True)
class EntryCache:
    """Finds entries in the arguments `name` (the pages), `{name}_tables` and `{name}_tree`."""

    name: str
    width: int
    period: int  # positions for each entry
    page_stride: int

    def in_page(self, frame: Frame, row: Value, position: Value) -> Pointer:
        """Where the entry of a position lies in the pages of the row's sequence."""
        tables = frame.pointer(f"{self.name}_tables", i32)
        table = tables + _row_info(frame, row, "page_table_start")
        page = frame.pointer(self.name) + table[position // PAGE].to(i64) * self.page_stride
        return page.cast(f16) + position % PAGE // self.period * self.width

    def at(self, frame: Frame, row: Value, position: Value) -> Pointer:
        """The entry that a row sees at a position: in a page, or else that of an ancestor."""
        depth = position - _row_info(frame, row, "tree_position")
        paths = frame.pointer("paths", i32)
        node = paths[select(depth < 0, 0, _row_info(frame, row, "path_start") + depth)]
        in_tree = frame.pointer(f"{self.name}_tree", f16) + node.to(i64) * self.width
        return in_tree.unless(depth < 0, self.in_page(frame, row, position))

    def of_group(self, frame: Frame, row: Value, group: Value) -> Pointer:
        """A group's entry, which its last position wrote."""
        return self.at(frame, row, (group + 1) * self.period - 1)


@dataclass(frozen=True)
class StoreEntry:
    """A tile stores one row's entry, if the row completes a group.

    With `is_commit`, it instead moves the entry of an accepted row of a tree into its page.
    """

    cache: EntryCache
    is_commit: bool

    def trace(self, tile: Value, frame: Frame) -> None:
        cache = self.cache
        row = frame.pointer("accepted", i32)[tile].to(i64) if self.is_commit else tile
        position = _row_info(frame, row, "position")
        with when(((position + 1) % cache.period).equals(0)):
            entry = cache.at(frame, row, position)
            for at, lanes in pieces(cache.width):
                if self.is_commit:
                    cache.in_page(frame, row, position)[at] = entry.load(at, lanes)
                else:
                    x = row_of(frame, "x", row, cache.width).cast(f32)
                    entry[at] = to_half(x.load(at, lanes))


def _accumulator_count() -> int:
    """How many vectors of `LANES` sums stay in registers: a power of two that divides a chunk."""
    tile = target().float_tile
    fitting = tile.rows * tile.columns // LANES
    return 1 << (fitting.bit_length() - 1)


def _accumulate(
    sums: Sequence[Var],
    a: Pointer,
    b: Pointer,
    depth: Index,
    *,
    i_stride: int,
    k_stride: int,
    run: int = 1,
) -> None:
    """sums[i] += a[i][k] * b[k] for each k. `run` values of `a` are repeated to fill the lanes."""
    for k in loop(depth):
        column = b.load(k * LANES, LANES)
        for i, total in enumerate(sums):
            values = a.load(k * k_stride + i * i_stride, run)
            if run > 1:
                values = values.shuffle([*range(run)] * (LANES // run))
            total.set(fma(values, column, total))


class _Chunks:
    """Widens a list of entries to f32, a chunk at a time. Rows beyond the last are never used."""

    def __init__(self, frame: Frame, width: int) -> None:
        self._width = width
        # An odd number of cache lines, so that the entries fall into different cache sets.
        self.stride = ((-(-width // LANES) + 1) | 1) * LANES
        self.values = frame.scratch(f32, _CHUNK * self.stride)

    def over(
        self, count: Value, entry: Callable[[Value], Pointer]
    ) -> Iterator[tuple[Value, Value]]:
        """Fill `values` with each chunk, and yield the number of its first entry and its size."""
        for first in loop(0, count, _CHUNK):
            size = minimum(count - first, _CHUNK)
            for i in loop(size):
                source = entry(first + i)
                later = entry(minimum(first + i + _CHUNK, count - 1))
                for at, lanes in pieces(self._width):
                    prefetch(later + at, level=2)
                    self.values[i * self.stride + at] = widen(source.load(at, lanes))
            yield first, size

    def score(self, count: Value, queries: Pointer, size: int, out: Pointer, run: int = 1) -> None:
        """out[entry][lane] = the lane's query . the entry's first `size` values"""
        for first in loop(0, count, _accumulator_count()):
            sums = [Var(constant(0, f32, LANES)) for _ in range(_accumulator_count())]
            keys = self.values + first * self.stride
            depth = size // run
            _accumulate(sums, keys, queries, depth, i_stride=self.stride, k_stride=run, run=run)
            for i, total in enumerate(sums):
                out[(first + i) * LANES] = total


def _heads_to_lanes(x: Pointer, heads: Index, size: int, out: Pointer, run: int = 1) -> None:
    """Transpose [head][value] to [run of values][head][value in the run]. Spare lanes get 0."""
    for at in loop(0, size // run * LANES, LANES):
        out[at] = constant(0, f32, LANES)
    for head in loop(heads):
        for k in loop(size // run):
            out[k * LANES + head * run] = x.load(head * size + k * run, run)


def _sort_key(score: Value) -> Value:
    """An unsigned number that sorts as the score does. It is above 0, which marks padding."""
    bits = (score + 0.0).view(i32)  # Adding 0 turns -0 into +0.
    flips = bits >> 31 | -(2**31)  # all bits of a negative number, and else only the sign
    return maximum((bits ^ flips).view(u32), 1)


def _top_k(keys: Pointer, count: Value, budget: int) -> Iterator[tuple[Value, Value]]:
    """Yield the indices of the `budget` highest keys, ascending, each with how many came before.

    Ties go to the lowest index. `keys` has room for a block more.
    """
    keys[count] = constant(0, u32, BLOCK)

    def count_above(floor: Value) -> Value:
        found = Var(constant(0, i32, BLOCK))
        for at in loop(0, count, BLOCK):
            found += select(keys.load(at, BLOCK) > floor, constant(1, i32), 0)
        return lane_sum(found.get())

    threshold = Var(constant(0, u32))  # the highest key that enough reach, found bit by bit
    for bit in loop(32):
        trial = threshold | constant(2**31, u32) >> bit.to(u32)
        threshold.set(select(count_above(trial - 1) >= budget, trial, threshold))
    ties_left = Var(budget - count_above(threshold.get()))
    taken = Var(0)
    for at in loop(count):
        is_tie = keys[at].equals(threshold) & (ties_left > 0)
        with when((keys[at] > threshold) | is_tie):
            yield at, taken.get()
            taken += 1
            ties_left.set(select(is_tie, ties_left - 1, ties_left))


def _groups_and_share(frame: Frame, row: Value, period: int, budget: int) -> tuple[Value, Value]:
    """A row's number of complete groups, and how many of them one shortlist is chosen from."""
    groups = (_row_info(frame, row, "position") + 1) // period
    return groups, maximum(ceil_divide(groups, SHORTLISTS), budget)


@dataclass(frozen=True)
class Shortlist:
    """The indexer's first stage. A tile scores a share of one row's groups and lists the best.

    A group scores the sum over heads of weight * relu(query . key). A shortlist is `budget` sort
    keys, and then the numbers of their groups.
    """

    keys: EntryCache
    heads: int
    budget: int
    max_groups: int
    has_weights: bool

    def trace(self, tile: Value, frame: Frame) -> None:
        budget = self.budget
        row = tile // SHORTLISTS
        groups, share = _groups_and_share(frame, row, self.keys.period, budget)
        start = tile % SHORTLISTS * share
        out = frame.pointer("shortlists", u32) + tile * 2 * budget
        max_share = max(-(-self.max_groups // SHORTLISTS), budget)
        sort_keys = frame.scratch(u32, max_share + BLOCK)
        with when((groups > budget) & (start < groups)):
            count = minimum(groups - start, share)
            self._score(frame, row, start, count, sort_keys)
            for n in loop(budget):
                out[n] = 0
            for at, n in _top_k(sort_keys, count, budget):
                out[n], out[budget + n] = sort_keys[at], (start + at).to(u32)

    def _score(self, frame: Frame, row: Value, start: Value, count: Value, out: Pointer) -> None:
        """Write the sort keys of `count` groups from `start` on."""
        size = self.keys.width
        # Few heads fill the lanes by each taking a run of several of a key's values at a time.
        run = math.gcd(size, max(LANES >> (self.heads - 1).bit_length(), 1))
        strip_heads = LANES // run  # A strip is the heads that share one vector.
        strips = -(-self.heads // strip_heads)
        queries = frame.scratch(f32, strips * size * strip_heads)
        weights = frame.scratch(f32, strips * strip_heads)
        x = row_of(frame, "queries", row, self.heads * size).cast(f32)
        for head in loop(0, self.heads, strip_heads):
            weights[head] = constant(0, f32, strip_heads)
            heads = minimum(self.heads - head, strip_heads)
            _heads_to_lanes(x + head * size, heads, size, queries + head * size, run)
        for head in loop(self.heads):
            if self.has_weights:
                weights[head] = row_of(frame, "weights", row, self.heads).cast(f32)[head]
            else:
                weights[head] = 1

        def key(n: Value) -> Pointer:
            return self.keys.of_group(frame, row, start + n)

        chunks = _Chunks(frame, size)
        dots = frame.scratch(f32, strips * _CHUNK * LANES)
        for first, entries in chunks.over(count, key):
            for strip in loop(strips):
                own_queries = queries + strip * size * strip_heads
                chunks.score(entries, own_queries, size, dots + strip * _CHUNK * LANES, run)
            for i in loop(entries):
                total = Var(constant(0, f32, strip_heads))
                for strip in loop(strips):
                    dot = dots.load((strip * _CHUNK + i) * LANES, LANES)
                    while dot.lanes > strip_heads:  # Add up each head's run.
                        dot = dot[::2] + dot[1::2]
                    relu = maximum(dot, 0.0)
                    total.set(fma(relu, weights.load(strip * strip_heads, strip_heads), total))
                out[first + i] = _sort_key(lane_sum(total.get()))


@dataclass(frozen=True)
class MergeShortlists:
    """The indexer's second stage. A tile takes the best groups of all of one row's shortlists."""

    period: int
    budget: int

    def trace(self, tile: Value, frame: Frame) -> None:
        budget = self.budget
        out = row_of(frame, "out", tile, budget).cast(f32)
        groups, share = _groups_and_share(frame, tile, self.period, budget)
        lists = frame.pointer("shortlists", u32) + tile * SHORTLISTS * 2 * budget
        sort_keys = frame.scratch(u32, SHORTLISTS * budget + BLOCK)
        for group in loop(budget):  # Within the budget, all groups are chosen.
            out[group] = select(group < groups, group, 0).to(f32)
        with when(groups > budget):
            list_count = ceil_divide(groups, share)
            for number in loop(list_count):
                for at, lanes in pieces(budget):
                    sort_keys[number * budget + at] = lists.load(number * 2 * budget + at, lanes)
            for at, n in _top_k(sort_keys, list_count * budget, budget):
                out[n] = lists[at + (at // budget + 1) * budget].to(f32)


@dataclass(frozen=True)
class AttendSparsely:
    """A tile is one row against one KV head, for up to `LANES` of the query heads that share it.

    It takes an online softmax over chunks of the chosen groups, and then of the recent positions.
    """

    cache: EntryCache
    summaries: EntryCache | None  # if given, a group is seen as its one entry there
    heads: int
    cache_heads: int
    size: int
    scale: float
    period: int  # of the groups; 0 if there are none
    budget: int  # of those that are chosen; 0 for all
    has_sinks: bool

    @property
    def tiles(self) -> int:
        """How many tiles share a row."""
        group_size = self.heads // self.cache_heads
        return self.cache_heads * -(-group_size // LANES)

    def _visible(self, frame: Frame, row: Value) -> tuple[Value, Callable[[Value], Pointer]]:
        """How many entries a row attends to, and a function that finds the `n`th of them."""
        summaries = self.summaries
        end = _row_info(frame, row, "position") + 1
        groups = end // self.period if self.period else constant(0, i64)
        if self.budget and not summaries:  # A chosen group is seen position by position.
            first_recent = groups * self.period
            group_entries = self.period
        else:
            first_recent = maximum(end - frame.integer("window"), 0)
            group_entries = 1
        chosen_groups = minimum(groups, self.budget) if self.budget else groups
        far_entries = chosen_groups * group_entries

        def entry(n: Value) -> Pointer:
            is_far = n < far_entries
            group = select(is_far, n // group_entries, 0)
            recent = first_recent + maximum(n - far_entries, 0)
            if self.budget:
                group = row_of(frame, "choice", row, self.budget).cast(f32)[group].to(i64)
            if not summaries:
                position = select(is_far, group * group_entries + n % group_entries, recent)
                return self.cache.at(frame, row, position)
            last = select(is_far, (group + 1) * self.period, end) - 1
            return self.cache.at(frame, row, recent).unless(is_far, summaries.at(frame, row, last))

        return far_entries + end - first_recent, entry

    def trace(self, tile: Value, frame: Frame) -> None:
        size = self.size
        group_size = self.heads // self.cache_heads
        strips = self.tiles // self.cache_heads
        row = tile // self.tiles
        kv_head = tile % self.tiles // strips
        first_in_group = tile % strips * LANES
        first_head = kv_head * group_size + first_in_group
        queries = minimum(group_size - first_in_group, LANES)

        # Both are [channel][query head], with room for the last accumulators to overhang.
        q = frame.scratch(f32, (size + _CHUNK) * LANES)
        output = frame.scratch(f32, (size + _CHUNK) * LANES)
        x = row_of(frame, "queries", row, self.heads * size).cast(f32)
        _heads_to_lanes(x + first_head * size, queries, size, q)
        for channel in loop(size + _CHUNK):
            output[channel * LANES] = constant(0, f32, LANES)
        if self.has_sinks:  # A sink is a first score that has no value.
            max_score = Var(frame.pointer("sinks", f32).load(first_head, LANES))
            weight_sum = Var(constant(1, f32, LANES))
        else:
            max_score = Var(constant(_LOWEST_SCORE, f32, LANES))
            weight_sum = Var(constant(0, f32, LANES))

        # A head's entry is a key and then a value, or a key that is its own value.
        width = self.cache.width // self.cache_heads
        count, entry = self._visible(frame, row)
        chunks = _Chunks(frame, width)
        scores = frame.scratch(f32, _CHUNK * LANES)
        for _, entries in chunks.over(count, lambda n: entry(n) + kv_head * width):
            chunks.score(entries, q, size, scores)
            old_max = max_score.get()
            for at in loop(0, entries * LANES, LANES):
                max_score.set(maximum(scores.load(at, LANES) * self.scale, max_score))
            rescale = exp(old_max - max_score)
            weight_sum.set(weight_sum * rescale)
            for at in loop(0, entries * LANES, LANES):
                weight = exp(scores.load(at, LANES) * self.scale - max_score)
                scores[at] = weight
                weight_sum += weight
            for channel in loop(0, size, _accumulator_count()):
                addresses = [output + (channel + i) * LANES for i in range(_accumulator_count())]
                sums = [Var(address.load(0, LANES) * rescale) for address in addresses]
                values = chunks.values + (channel + (width - size))
                _accumulate(sums, values, scores, entries, i_stride=1, k_stride=chunks.stride)
                for address, total in zip(addresses, sums, strict=True):
                    address[0] = total

        out = row_of(frame, "out", row, self.heads * size).cast(f32) + first_head * size
        for channel in loop(size):
            output[channel * LANES] = output.load(channel * LANES, LANES) / weight_sum
        for query in loop(queries):
            for channel in loop(size):
                out[query * size + channel] = output[channel * LANES + query]
