"""The kernels of encoders: attention within one input, and mean pooling.

Attention puts one query in each lane of a vector. Both of its matmuls then broadcast single keys
and values straight from the rows of activations, so those need no cache and no packing, and the
softmax needs no horizontal sum. Only a tile's queries and results are transposed.

Keys are taken a chunk at a time, with an online softmax. Lanes never mix, and the chunks depend
only on the input itself. So a row's bits do not depend on the other inputs of its step.
"""

import math
from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.backends.cpu.kernels.rows import pieces, row_of, write_row
from stretto.backends.layout.activations import BLOCK, FLOATS, RowLayout, blocks_in
from stretto.jit.flow import loop, subroutine
from stretto.jit.kernel import Frame
from stretto.jit.maths import exp, maximum, minimum
from stretto.jit.module import target
from stretto.jit.primitives import fma
from stretto.jit.values import Pointer, Value, Var, constant, f32, i32, i64, select, vector

_KEYS_PER_CHUNK = 60  # A multiple of every target's register tile, whose scores stay in L1.
_LOWEST_SCORE = -1e30  # It is finite, so that a chunk with no visible key makes no NaN.


class QueryBlockField(IntEnum):
    """Offsets in the record of a query block: as many rows of one input as a vector has lanes."""

    FIRST_ROW = 0  # of the input, among the step's rows
    LENGTH = auto()  # of the input
    FIRST_QUERY = auto()  # the block's position in the input
    SIZE = auto()


@dataclass(frozen=True)
class AttendWithinSpan:
    """A tile is one head of one query block. `SpanAttention` explains the fields.

    The result can be quantised only if a head fills whole blocks.
    """

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    rows_before: int | None
    rows_after: int | None
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        lanes = target().float_tile.columns
        # Neighbouring tiles have the same head, so its keys and values stay in the CPU's cache.
        block_count = frame.count("block_count")
        head = tile // block_count
        kv_head = head // (self.heads // self.kv_heads)
        block = frame.pointer("blocks", i32) + tile % block_count * QueryBlockField.SIZE
        first_row = block[QueryBlockField.FIRST_ROW].to(i64)
        length = block[QueryBlockField.LENGTH].to(i64)
        first_query = block[QueryBlockField.FIRST_QUERY].to(i64)

        queries = frame.scratch(f32, self.key_size * lanes)  # as [channel][query]
        for lane in loop(lanes):  # Spare lanes repeat the last query.
            row = first_row + minimum(first_query + lane, length - 1)
            query = row_of(frame, "queries", row, self.heads * self.key_size).cast(f32)
            for channel in loop(self.key_size):
                queries[channel * lanes + lane] = query[head * self.key_size + channel] * self.scale

        first_key = constant(0, i64)
        end_key = length
        if self.rows_before is not None:
            first_key = maximum(first_query - self.rows_before, 0)
        if self.rows_after is not None:
            end_key = minimum(first_query + lanes + self.rows_after, length)
        scores = frame.scratch(f32, _KEYS_PER_CHUNK * lanes)  # as [key][query]
        sums = frame.scratch(f32, self.value_size * lanes)  # as [channel][query]
        for channel in loop(self.value_size):
            sums[channel * lanes] = constant(0, f32, lanes)
        highest = Var(constant(_LOWEST_SCORE, f32, lanes))
        total = Var(constant(0, f32, lanes))
        for start in loop(first_key, end_key, _KEYS_PER_CHUNK):
            count = minimum(end_key - start, _KEYS_PER_CHUNK)
            keys = row_of(frame, "keys", first_row + start, self.kv_heads * self.key_size)
            _score(self, queries, keys.cast(f32) + kv_head * self.key_size, count, scores)
            earlier_highest = highest.get()
            for key in loop(count):
                highest.set(maximum(self._masked(scores, key, start - first_query), highest))
            decay = exp(earlier_highest - highest)
            total.set(total * decay)
            for key in loop(count):
                weights = exp(scores.load(key * lanes, lanes) - highest)
                scores[key * lanes] = weights
                total += weights
            values = row_of(frame, "values", first_row + start, self.kv_heads * self.value_size)
            own_values = values.cast(f32) + kv_head * self.value_size
            _add_values(self, scores, own_values, count, decay, sums)

        inverse = 1.0 / total
        for channel in loop(self.value_size):
            sums[channel * lanes] = sums.load(channel * lanes, lanes) * inverse
        result = frame.scratch(f32, self.value_size)
        for lane in loop(minimum(length - first_query, lanes)):
            for channel in loop(self.value_size):
                result[channel] = sums[channel * lanes + lane]
            self._write_head(frame, first_row + first_query + lane, head, result)

    def _masked(self, scores: Pointer, key: Value, chunk_ahead: Value) -> Value:
        """A key's scores, with -inf stored for the queries that do not see it.

        The chunk's first key lies `chunk_ahead` rows after the first query.
        """
        lanes = target().float_tile.columns
        row = scores.load(key * lanes, lanes)
        if self.rows_before is None and self.rows_after is None:
            return row
        ahead = (chunk_ahead + key).to(i32) - vector(range(lanes), i32)
        if self.rows_before is not None:
            row = select(ahead < -self.rows_before, -math.inf, row)
        if self.rows_after is not None:
            row = select(ahead > self.rows_after, -math.inf, row)
        scores[key * lanes] = row
        return row

    def _write_head(self, frame: Frame, row: Value, head: Value, result: Pointer) -> None:
        out = row_of(frame, "out", row, self.heads * self.value_size, self.out_layout)
        if self.out_layout == FLOATS:
            for offset, lanes in pieces(self.value_size):
                out.cast(f32)[head * self.value_size + offset] = result.load(offset, lanes)
            return
        blocks, rest = divmod(self.value_size, BLOCK)
        assert not rest
        for block in loop(blocks):
            self.out_layout.write(out, head * blocks + block, result.load(block * BLOCK, BLOCK))


@subroutine
def _score(
    kernel: AttendWithinSpan, queries: Pointer, keys: Pointer, count: Value, scores: Pointer
) -> None:
    """scores[key][query] = keys[key] . queries[query], for `count` keys."""
    tile = target().float_tile
    stride = FLOATS.stride(kernel.kv_heads * kernel.key_size) // f32.size
    for first in loop(0, count, tile.rows):
        # The last pass repeats its last key, so that it reads no row beyond the input.
        rows = [keys + minimum(first + row, count - 1) * stride for row in range(tile.rows)]
        sums = [Var(constant(0, f32, tile.columns)) for _ in rows]
        for channel in loop(kernel.key_size):
            column = queries.load(channel * tile.columns, tile.columns)
            for total, key in zip(sums, rows, strict=True):
                total.set(fma(key[channel], column, total))
        for row, total in enumerate(sums):
            scores[(first + row) * tile.columns] = total


@subroutine
def _add_values(
    kernel: AttendWithinSpan,
    weights: Pointer,
    values: Pointer,
    count: Value,
    decay: Value,
    out: Pointer,
) -> None:
    """out[channel][query] is multiplied by decay[query], and gains the weighted values."""
    tile = target().float_tile
    stride = FLOATS.stride(kernel.kv_heads * kernel.value_size) // f32.size
    for first, channels in pieces(kernel.value_size, tile.rows):
        places = [out + (first + channel) * tile.columns for channel in range(channels)]
        sums = [Var(place.load(0, tile.columns) * decay) for place in places]
        for key in loop(count):
            column = weights.load(key * tile.columns, tile.columns)
            value = values + (key * stride + first)
            for channel, total in enumerate(sums):
                total.set(fma(value[channel], column, total))
        for place, total in zip(places, sums, strict=True):
            place[0] = total


@dataclass(frozen=True)
class MeanRows:
    """out[tile] is the mean of the row `rows[tile]` and of its span's rows before it."""

    width: int
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        last = frame.pointer("rows", i32)[tile].to(i64)
        count = frame.pointer("positions", i32)[last].to(i64) + 1
        out = row_of(frame, "out", tile, self.width, self.out_layout)
        for block in loop(blocks_in(self.width)):
            total = Var(constant(0, f32, BLOCK))
            for row in loop(last + 1 - count, last + 1):
                total += row_of(frame, "x", row, self.width).cast(f32).load(block * BLOCK, BLOCK)
            self.out_layout.write(out, block, total / count.to(f32))


@dataclass(frozen=True)
class MergeGroup:
    """out[tile] is the `count` rows that end at `rows[tile]`, side by side or averaged."""

    width: int
    count: int
    averages: bool
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        first = frame.pointer("rows", i32)[tile].to(i64) + 1 - self.count

        def member(number: Value) -> Pointer:
            return row_of(frame, "x", maximum(first + number, 0), self.width).cast(f32)

        width = self.width if self.averages else self.count * self.width
        merged = frame.scratch(f32, width + BLOCK)
        for offset, lanes in pieces(self.width):
            total = Var(constant(0, f32, lanes))
            for number in loop(self.count):
                values = member(number).load(offset, lanes)
                if self.averages:
                    total += values
                else:
                    merged[number * self.width + offset] = values
            if self.averages:
                merged[offset] = total / float(self.count)
        write_row(frame, tile, width, self.out_layout, merged)
