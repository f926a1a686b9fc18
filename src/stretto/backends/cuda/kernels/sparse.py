"""Sparse attention: storing entries, the top-k indexer, and attending to the chosen entries.

`graph/sparse.py` defines the ops. An array of entries lies as [page][slot][f16 value]. Behind its
pages is a place for each row of the step's draft trees, whose entries move into the pages when they
are committed. A row takes its entries in the same order in any batch or tree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stretto.backends.cuda.kernels.outputs import Output
from stretto.backends.cuda.kernels.step import ancestor, page_of, row_field, word
from stretto.backends.cuda.kernels.terms import Load, Term
from stretto.backends.gpu.tables import Header, Row, SpanField
from stretto.graph.step import PAGE
from stretto.jit.flow import when
from stretto.jit.maths import exp, maximum, minimum
from stretto.jit.nvptx import WIDEST_ACCESS, Parameter
from stretto.jit.primitives import fma, to_half, widen
from stretto.jit.simt import (
    LOWEST_KEY,
    WARP,
    barrier,
    block_index,
    block_reduce,
    grid_size,
    lane_index,
    shared,
    shares,
    sort_key,
    steps,
    thread_index,
    warp_index,
    warp_reduce,
)
from stretto.jit.values import Pointer, Value, Var, constant, f16, f32, i32, i64, join, select

_HALVES_IN_A_LOAD = WIDEST_ACCESS // f16.size
_ACCEPTED_WORDS = 3  # span, index among the trees' rows, position
_SCORED_HEADS = 4  # at a time


def entry_stride(width: int) -> int:
    """The f16 values between neighbouring entries."""
    return width + -width % _HALVES_IN_A_LOAD


@dataclass(frozen=True)
class EntryArray:
    """The entries of one op. A place is an entry's number in the array."""

    array: Parameter
    width: int
    period: int
    slots: int  # in a page
    kind: int  # the number of its page table in a span's record
    first_tree_place: int

    def at(self, place: Value) -> Pointer:
        return self.array.pointer(f16) + place.to(i64) * entry_stride(self.width)

    def place_in_page(self, span: Value, position: Value) -> Value:
        page = page_of(span, self.kind, position // PAGE)
        return page * self.slots + position % PAGE // self.period

    def place_seen_by(self, row: Value, position: Value) -> Value:
        """The place of a position's entry. Within the row's tree, that is an ancestor's."""
        span = row_field(row, Row.SPAN)
        path = row_field(row, Row.PATH)
        depth = position - word(span + SpanField.START)
        place = Var(self.place_in_page(span, position))
        with when((path >= 0) & (depth >= 0)):
            tree_row = word(span + SpanField.FIRST_TREE_ROW) + ancestor(path, depth)
            place.set(self.first_tree_place + tree_row)
        return place.get()

    def ends_group(self, position: Value) -> Value:
        """Whether the position has an entry."""
        return ((position + 1) % self.period).equals(0)


@dataclass(frozen=True)
class StoreEntries:
    """The grid is (row)."""

    x: Term
    entries: EntryArray

    threads = 128

    def trace(self) -> None:
        row = block_index(0)
        position = row_field(row, Row.POSITION)
        with when(self.entries.ends_group(position)):
            entry = self.entries.at(self.entries.place_seen_by(row, position))
            for column in shares(self.entries.width):
                entry[column] = to_half(self.x.at(row, column))


@dataclass(frozen=True)
class CommitEntries:
    """Moves the entries of a tree's accepted path into the pages. The grid is (accepted row)."""

    entries: EntryArray

    threads = 128

    def trace(self) -> None:
        entries = self.entries
        record = word(Header.ACCEPTED_AT) + block_index(0) * _ACCEPTED_WORDS
        span, tree_row, position = (word(record + field) for field in range(_ACCEPTED_WORDS))
        with when(entries.ends_group(position)):
            source = entries.at(entries.first_tree_place + tree_row)
            destination = entries.at(entries.place_in_page(span, position))
            for column in shares(entries.width):
                destination[column] = source[column]


def _complete_groups(row: Value, period: int) -> Value:
    return (row_field(row, Row.POSITION) + 1) // period


@dataclass(frozen=True)
class ScoreGroups:
    """A thread scores one group at a time, as a `sort_key`. The grid is (row, any number)."""

    queries: Load
    weights: Term
    keys: EntryArray
    heads: int
    top_k: int
    scores: Parameter
    max_groups: int

    threads = 128

    def _score(self, row: Value, key: Pointer) -> Value:
        size = self.keys.width
        run = math.gcd(size, _HALVES_IN_A_LOAD)
        queries = self.queries.array.pointer(f32) + row.to(i64) * self.queries.stride
        together = math.gcd(self.heads, _SCORED_HEADS)
        score = Var(constant(0, f32))
        for first in steps(0, self.heads, together):
            dots = [Var(constant(0, f32)) for _ in range(together)]
            for column in steps(0, size, run):
                values = widen(key.load(column, run))
                for number, dot in enumerate(dots):
                    query = queries.load((first + number) * size + column, run)
                    for lane in range(run):
                        dot.set(fma(query[lane], values[lane], dot))
            for number, dot in enumerate(dots):
                score += maximum(dot.get(), 0.0) * self.weights.at(row, first + number)
        return score.get()

    def trace(self) -> None:
        row = block_index(0)
        count = _complete_groups(row, self.keys.period)
        scores = self.scores.pointer(i32) + row.to(i64) * self.max_groups
        first = block_index(1) * self.threads + thread_index()
        with when(count > self.top_k):
            for group in steps(first, count, grid_size(1) * self.threads):
                place = self.keys.place_seen_by(row, (group + 1) * self.keys.period - 1)
                scores[group] = sort_key(self._score(row, self.keys.at(place)))


def _sum_before(value: Value, threads: int) -> Value:
    """The sum of the values of the block's earlier threads."""
    values = shared(i32, threads)
    values[thread_index()] = value
    barrier()
    total = Var(constant(0, i32))
    for other in steps(0, thread_index()):
        total += values[other]
    return total.get()


@dataclass(frozen=True)
class SelectGroups:
    """Lists a row's `top_k` best groups in ascending order. The grid is (row)."""

    scores: Parameter
    max_groups: int
    period: int
    top_k: int
    output: Output

    threads = 256

    def _kth_score(self, scores: Pointer, count: Value) -> Value:
        """Bisect on its bits. In two's complement, the first round turns the lowest key into 0."""
        threshold = Var(constant(LOWEST_KEY, i32))
        for place in steps(0, 32):
            trial = threshold + (constant(1, i32) << 31 - place)
            reaching = Var(constant(0, i32))
            for group in shares(count):
                reaching += (scores[group] >= trial).to(i32)
            threshold.set(select(block_reduce(reaching.get()) >= self.top_k, trial, threshold))
        return threshold.get()

    def _list_best(self, row: Value, count: Value) -> None:
        """Each thread lists the chosen groups of its own stretch, behind those of earlier ones."""
        scores = self.scores.pointer(i32) + row.to(i64) * self.max_groups
        threshold = self._kth_score(scores, count)
        stretch = (count + self.threads - 1) // self.threads
        first = thread_index() * stretch
        end = minimum(first + stretch, count)
        above = Var(constant(0, i32))
        ties = Var(constant(0, i32))

        def tally(group: Value) -> None:
            above.set(above + (scores[group] > threshold).to(i32))
            ties.set(ties + scores[group].equals(threshold).to(i32))

        for group in steps(first, end):
            tally(group)
        room_for_ties = self.top_k - block_reduce(above.get())
        for own in (above, ties):
            own.set(_sum_before(own.get(), self.threads))
        for group in steps(first, end):
            is_early_tie = scores[group].equals(threshold) & (ties < room_for_ties)
            with when((scores[group] > threshold) | is_early_tie):
                self.output.write(row, above + minimum(ties.get(), room_for_ties), group.to(f32))
            tally(group)

    def trace(self) -> None:
        row = block_index(0)
        count = _complete_groups(row, self.period)
        with when(count <= self.top_k):
            for column in shares(self.top_k):
                self.output.write(row, column, select(column < count, column, 0).to(f32))
        with when(count > self.top_k):
            self._list_best(row, count)


@dataclass(frozen=True)
class Visible:
    """The entries that a row attends to: those of its chosen groups, and then the recent ones."""

    cache: EntryArray
    summaries: EntryArray | None  # Without them, a group stands for each of its positions.
    period: int  # 0 if there are no groups
    chosen: Term | None  # None chooses all groups.
    max_groups: int
    window: int

    @property
    def _entries_per_group(self) -> int:
        return 1 if self.summaries else self.period

    def _grouped_count(self, row: Value) -> Value:
        if not self.period:
            return constant(0, i32)
        groups = minimum(_complete_groups(row, self.period), self.max_groups)
        return groups * self._entries_per_group

    def _first_recent(self, row: Value) -> Value:
        if self.period and not self.summaries:
            return _complete_groups(row, self.period) * self.period
        return maximum(row_field(row, Row.POSITION) + 1 - self.window, 0)

    def count(self, row: Value) -> Value:
        recent = row_field(row, Row.POSITION) + 1 - self._first_recent(row)
        return self._grouped_count(row) + recent

    def place(self, row: Value, number: Value) -> Value:
        """The place of the row's entry of that number. A summary's is complemented."""
        grouped = self._grouped_count(row)
        place = Var(constant(0, i32))
        with when(number >= grouped):
            place.set(self.cache.place_seen_by(row, self._first_recent(row) + number - grouped))
        if self.period:
            with when(number < grouped):
                index = number // self._entries_per_group
                group = self.chosen.at(row, index).to(i32) if self.chosen else index
                if self.summaries:
                    place.set(~self.summaries.place_seen_by(row, (group + 1) * self.period - 1))
                else:
                    position = group * self.period + number % self.period
                    place.set(self.cache.place_seen_by(row, position))
        return place.get()

    def at(self, place: Value) -> Pointer:
        entry = self.cache.at(place)
        return entry.unless(place < 0, self.summaries.at(~place)) if self.summaries else entry


@dataclass(frozen=True)
class AttendSparsely:
    """An online softmax over tiles of entries. The grid is (row, run of query heads, KV head).

    In each tile, a thread scores one entry, a warp weighs the scores of one head, and then a thread
    sums its own channels of all entries. A head's result does not depend on `heads`.
    """

    queries: Term
    visible: Visible
    size: int
    head_width: int  # of an entry: a key and a value, or a key that is the value too
    group_heads: int  # the query heads of one KV head
    scale: float
    sinks: Parameter | None
    output: Output
    heads: int  # that one block takes; a power of two, and at most one for each warp

    threads = 256

    def _head(self, number: Value | int) -> tuple[Value, Value]:
        """The index of one of the block's heads, and whether it is not merely padding."""
        in_group = block_index(1) * self.heads + number
        head = block_index(2) * self.group_heads + minimum(in_group, self.group_heads - 1)
        return head, in_group < self.group_heads

    def _scores(self, queries: Pointer, key: Pointer) -> Value:
        run = math.gcd(self.size, _HALVES_IN_A_LOAD)
        dots = Var(constant(0, f32, self.heads))
        for column in steps(0, self.size, run):
            values = widen(key.load(column, run))
            for lane in range(run):
                query = queries.load((column + lane) * self.heads, self.heads)
                dots.set(fma(query, values[lane], dots))
        return dots * self.scale

    def _weigh(self, weights: Pointer, top: Var, total: Var) -> Value:
        """Turn one head's scores into weights. Returns the factor for its earlier sums."""
        places = [(lane_index() + first) * self.heads for first in range(0, self.threads, WARP)]
        scores = [weights[place] for place in places]
        own_top = top.get()
        for score in scores:
            own_top = maximum(score, own_top)
        new_top = warp_reduce(own_top, maximum)
        rescale = exp(top - new_top)
        own_total = constant(0, f32)
        for place, score in zip(places, scores, strict=True):
            weight = exp(score - new_top)
            weights[place] = weight
            own_total = own_total + weight
        total.set(fma(total, rescale, warp_reduce(own_total)))
        top.set(new_top)
        return rescale

    def _write(self, row: Value, channels: Sequence[Value], results: Sequence[Value]) -> None:
        for number in range(self.heads):
            head, exists = self._head(number)
            for channel, result in zip(channels, results, strict=True):
                with when(exists & (channel < self.size)):
                    self.output.write(row, head * self.size + channel, result[number])

    def trace(self) -> None:
        row = block_index(0)
        thread = thread_index()
        heads = self.heads
        queries = shared(f32, self.size * heads)  # [channel][head]
        weights = shared(f32, self.threads * heads)  # [entry][head]
        places = shared(i32, self.threads)
        factors = shared(f32, heads)
        for channel in shares(self.size):
            columns = (self._head(number)[0] * self.size + channel for number in range(heads))
            queries[channel * heads] = join([self.queries.at(row, column) for column in columns])

        has_head = warp_index() < heads
        own_head, _ = self._head(warp_index())
        top = Var(self.sinks.pointer(f32)[own_head] if self.sinks else constant(-math.inf, f32))
        total = Var(constant(1 if self.sinks else 0, f32))
        channels = [thread + first for first in range(0, self.size, self.threads)]
        sums = [Var(constant(0, f32, heads)) for _ in channels]
        key_column = block_index(2) * self.head_width
        value_column = key_column + self.head_width - self.size
        count = self.visible.count(row)
        for first in steps(0, count, self.threads):
            barrier()
            scores = Var(constant(-math.inf, f32, heads))
            with when(first + thread < count):
                place = self.visible.place(row, first + thread)
                places[thread] = place
                scores.set(self._scores(queries, self.visible.at(place) + key_column))
            weights[thread * heads] = scores.get()
            barrier()
            with when(has_head):
                rescale = self._weigh(weights + warp_index(), top, total)
                with when(lane_index().equals(0)):
                    factors[warp_index()] = rescale
            barrier()
            for each in sums:
                each.set(each * factors.load(0, heads))
            for entry in steps(0, minimum(count - first, self.threads)):
                values = self.visible.at(places[entry]) + value_column
                for channel, each in zip(channels, sums, strict=True):
                    value = widen(values[minimum(channel, self.size - 1)])
                    each.set(fma(weights.load(entry * heads, heads), value, each))
        barrier()
        with when(has_head & lane_index().equals(0)):
            factors[warp_index()] = total.get()
        barrier()
        self._write(row, channels, [each / factors.load(0, heads) for each in sums])
