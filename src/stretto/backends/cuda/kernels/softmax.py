"""A warp's online softmax over tiles of 32 keys, on the f16 tensor cores, as in FlashAttention.

A warp has 16 queries. Lane `4 * g + t` works for queries g and g + 8. It gets the scores of a
tile's positions 8t to 8t + 7, and the sums of channels 16t to 16t + 15 of each 64. With positions
and channels dealt like this, every operand of `mma` is a plain 128-bit load.

No query's result depends on another's, and a key that a query cannot see adds exactly nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

from stretto.backends.cuda.kernels.pages import OCTET, KeyReader, ValueReader
from stretto.formats.caches import RUN
from stretto.jit.maths import exp, lane_max, lane_sum, maximum
from stretto.jit.nvptx import current_ptx
from stretto.jit.primitives import fma, widen
from stretto.jit.simt import (
    Fragments,
    lane_index,
    mma_halves,
    round_to_halves,
    shared,
    steps,
    thread_index,
    warp_reduce,
)
from stretto.jit.values import Pointer, Stored, Value, Var, constant, f32, i32, join, select, vector

QUERIES = 16
CHANNEL_GROUP = 64  # the channels of the values that one round of loads covers
NO_SCORE = -1e30  # the top score before the first key. Unlike a mask's, it is finite.
STATISTICS = 4  # the floats behind a stored partial result: top score, total weight, and padding

_LANES_PER_QUERY = 4
# The loads of a run take 24 registers, and a loop needs some more for its addresses.
_MAX_UNROLLED_RUNS = 4
_RUNS_IN_A_LOOP = 2


class Tile(Protocol):
    """The keys and values of 32 positions. A whole warp calls each method."""

    @property
    def is_quantised(self) -> bool: ...

    def key(self, position: Value) -> KeyReader: ...

    def values(self, first_position: Value) -> ValueReader: ...


def first_own_position() -> Value:
    """The first of the eight positions of a tile whose scores this thread has."""
    return lane_index() % 4 * OCTET


def tile_scores(
    queries: Sequence[Pointer], size: int, tile: Tile, *, saves_registers: bool
) -> list[Value]:
    """The dot products of the thread's two queries with its eight keys. `size` is whole runs."""
    column = lane_index() // 4
    keys = [tile.key(column // 2 * OCTET + column % 2 + 2 * n) for n in range(4)]
    sums = [Var(constant(0, f32, 4)) for _ in keys]
    runs = size // RUN
    most_unrolled = _MAX_UNROLLED_RUNS - 1 if saves_registers else _MAX_UNROLLED_RUNS
    unrolled = runs if runs <= most_unrolled else math.gcd(runs, _RUNS_IN_A_LOOP)
    for first in steps(0, size, unrolled * RUN, may_unroll=False):
        for run in range(unrolled):
            channel = first + lane_index() % 4 * OCTET + run * RUN
            key_words = [key(channel).view(i32).split(1) for key in keys]
            for at in (channel, channel + size):  # the two parts of `heads.Queries`
                upper, lower = (query.load(at, OCTET).view(i32).split(1) for query in queries)
                for total, words in zip(sums, key_words, strict=True):
                    parts = list(map(Fragments, upper, lower, words))
                    total.set(mma_halves(mma_halves(total.get(), *parts[:2]), *parts[2:]))
    return [join([total.get()[half : half + 2] for total in sums]) for half in (0, 2)]


def merge_factors(top: Value, other_top: Value) -> tuple[Value, Callable[[Value, Value], Value]]:
    """The top score of two partial results together, and a function that merges their sums."""
    new_top = maximum(top, other_top)
    factor = exp(top - new_top)
    other_factor = exp(other_top - new_top)
    return new_top, lambda own, other: fma(other, other_factor, own * factor)


def _shared_sums() -> Var:
    """Four sums of the thread's own, which take no registers between their uses."""
    sums = Stored(shared(f32, 4 * current_ptx().threads) + 4 * thread_index(), 4)
    sums.set(0.0)
    return sums


class Softmax:
    """The partial results of the thread's two queries, for `channels` channels of the values."""

    def __init__(self, channels: int, *, in_shared_memory: bool = False) -> None:
        self._channels = channels
        self._tops = Var(constant(NO_SCORE, f32, 2))
        self._weights = Var(constant(0, f32, 2))  # of the thread's own positions, until `finish`
        new_sums = _shared_sums if in_shared_memory else lambda: Var(constant(0, f32, 4))
        self._sums = [new_sums() for _ in range(channels // OCTET)]

    def add(self, scores: Sequence[Value], tile: Tile, first_channel: Value) -> None:
        """Add a tile. `scores` are from `tile_scores`, with -inf for each key that is masked."""
        tile_tops = [warp_reduce(lane_max(each), maximum, _LANES_PER_QUERY) for each in scores]
        tops = maximum(self._tops.get(), join(tile_tops))
        rescale = exp(self._tops - tops)
        weights = [round_to_halves(exp(each - tops[n])) for n, each in enumerate(scores)]
        self._tops.set(tops)
        added = join([lane_sum(widen(each)) for each in weights])
        self._weights.set(fma(self._weights, rescale, added))
        for total in self._sums:
            total.set(total * _for_sums(rescale))

        # Unpacking both quads of positions at once would spill registers.
        quads = steps(0, 2, may_unroll=False) if tile.is_quantised else vector([0, 1], i32).split(1)
        for quad in quads:
            upper, lower = (select(quad.equals(0), *each.view(i32).split(2)) for each in weights)
            read = tile.values(first_own_position() + 4 * quad)
            for group in range(self._channels // CHANNEL_GROUP):
                a, b, c, d = read(first_channel + lane_index() // 4 * OCTET + group * CHANNEL_GROUP)
                pairs = a.interleave(b).view(i32), c.interleave(d).view(i32)
                for channel, total in enumerate(self._sums[group * OCTET :][:OCTET]):
                    parts = (Fragments(upper[n], lower[n], pairs[n][channel]) for n in range(2))
                    total.set(mma_halves(total.get(), *parts))

    def finish(self) -> None:
        """Add up the weights of the threads that share a query. No tile may follow."""
        own = self._weights.get().split(1)
        self._weights.set(join([warp_reduce(each, lanes=_LANES_PER_QUERY) for each in own]))

    def merge(self, other: "Softmax") -> None:
        """Merge a finished partial result into this one, to which no tile is ever added."""
        tops, merged = merge_factors(_for_sums(self._tops.get()), _for_sums(other._tops.get()))
        self._tops.set(tops[::2])
        weights = merged(_for_sums(self._weights.get()), _for_sums(other._weights.get()))
        self._weights.set(weights[::2])
        for total, other_total in zip(self._sums, other._sums, strict=True):
            total.set(merged(total.get(), other_total.get()))

    def store_sums(self, query: int, to: Pointer) -> None:
        """Store the thread's channels of its first or second query."""
        for group in range(self._channels // CHANNEL_GROUP):
            sums = self._sums[group * OCTET :][:OCTET]
            values = join([total.get()[2 * query + n] for n in range(2) for total in sums])
            to[lane_index() % 4 * (2 * OCTET) + group * CHANNEL_GROUP] = values

    def statistics(self, query: int) -> Value:
        """The top score and the total weight of the thread's first or second query."""
        return join([self._tops.get()[query], self._weights.get()[query]])


def _for_sums(of_queries: Value) -> Value:
    """A value for each of the two queries, as one for each of the four sums of an `mma`."""
    return of_queries.shuffle([0, 0, 1, 1])
