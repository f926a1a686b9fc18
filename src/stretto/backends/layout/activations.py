"""How a row of activations lies in memory: as f32, or quantised to int8 for an integer matmul.

The op that reads a row requests a layout, and the op that produces the row writes it in that
layout, so quantisation costs no pass of its own. A row is a sequence of blocks of 32 values.
"""

from dataclasses import dataclass
from typing import TypeAlias

from stretto.jit.maths import lane_max, lane_sum, nearest
from stretto.jit.primitives import CACHE_LINE, absolute
from stretto.jit.values import Index, Pointer, Value, constant, f32, i8, i32, select

# Rows are written a block at a time. What pads a row's last block is arbitrary and is never summed.
BLOCK = 32

_MAX_CODE = 127  # -128 is left out, so that a code's sign can be flipped
_TINY = 1e-30  # A block with no larger value gets codes of 0, since 127 / it could overflow.


def blocks_in(width: int) -> int:
    """How many blocks a row of `width` values takes."""
    return -(-width // BLOCK)


def _staggered(size: int) -> int:
    """An odd number of cache lines, so that the rows of a tile fall into different cache sets."""
    return (-(-size // CACHE_LINE) | 1) * CACHE_LINE


@dataclass(frozen=True)
class FloatRows:
    """Rows of plain f32 values."""

    block_bytes = f32.size * BLOCK

    def stride(self, width: int) -> int:
        """Bytes from one row to the next."""
        return _staggered(blocks_in(width) * self.block_bytes)

    def write(self, row: Pointer, block: Index, values: Value) -> None:
        """Store 32 values as block number `block` of the row."""
        row.cast(f32)[block * BLOCK] = values


@dataclass(frozen=True)
class Int8Rows:
    """Rows that are quantised block by block, much as ggml's Q8_1 is.

    A block is one record. Its last two fields exist only if the weights' format needs them:

        i8   codes[32]
        f32  scale
        i32  zero_terms[groups]    -zero * sum(codes): the start value of the group's dot product
        f32  scaled_sums[groups]   scale * sum(codes): what the weights' minimum multiplies
    """

    group: int  # values that share a scale of the weights
    zero: int  # the zero point of the weights' codes
    has_sums: bool

    @property
    def groups(self) -> int:
        """How many groups a block has."""
        return BLOCK // self.group

    @property
    def _zero_term_count(self) -> int:
        return self.groups if self.zero else 0

    @property
    def block_bytes(self) -> int:
        sum_count = self.groups if self.has_sums else 0
        return BLOCK + f32.size + i32.size * self._zero_term_count + f32.size * sum_count

    def stride(self, width: int) -> int:
        """Bytes from one row to the next."""
        return _staggered(blocks_in(width) * self.block_bytes)

    def write(self, row: Pointer, block: Index, values: Value) -> None:
        """Quantise 32 values and store them as block number `block` of the row."""
        record = row + block * self.block_bytes
        largest = lane_max(absolute(values))
        codes = nearest(values * select(largest > _TINY, _MAX_CODE / largest, 0.0))
        scale = largest * (1 / _MAX_CODE)
        record.cast(i8)[0] = codes.to(i8)
        self.scale(record)[0] = scale
        for group, total in enumerate(map(lane_sum, codes.split(self.group))):
            if self.zero:
                self._zero_terms(record)[group] = total * -self.zero
            if self.has_sums:
                self.scaled_sums(record)[group] = total.to(f32) * scale

    def scale(self, record: Pointer) -> Pointer:
        return (record + BLOCK).cast(f32)

    def _zero_terms(self, record: Pointer) -> Pointer:
        return (record + BLOCK + f32.size).cast(i32)

    def zero_term(self, record: Pointer, group: int) -> Value:
        """The value from which a group's dot product starts."""
        return self._zero_terms(record)[group] if self.zero else constant(0, i32)

    def scaled_sums(self, record: Pointer) -> Pointer:
        return self._zero_terms(record).cast(f32) + self._zero_term_count


RowLayout: TypeAlias = FloatRows | Int8Rows
FLOATS = FloatRows()
