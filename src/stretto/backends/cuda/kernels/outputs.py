"""How a kernel writes an op's rows: as f32, and as int8 for the matmuls that read them.

A row of int8 is a sequence of records, one for each block of 32 values:

    i8   codes[32]
    f32  scale
    i32  sum        of the codes
    i32  half_sum   of the first 16 codes
    f32  squares    the sum of the squares of the values, before any norm's weight

Unlike the CPU's record, this one serves every weight format, and loads as three aligned vectors.

An RMSNorm in front of a matmul needs no kernel. Quantising commutes with scaling, so the norm's
input is quantised, times the norm's weight. The matmul finds the norm's factor from `squares`, and
applies it to its own results.
"""

from dataclasses import dataclass
from typing import NamedTuple

from stretto.backends.layout.activations import BLOCK
from stretto.jit.flow import when
from stretto.jit.maths import maximum, minimum, nearest
from stretto.jit.nvptx import Parameter
from stretto.jit.primitives import absolute, sqrt
from stretto.jit.simt import WARP, exchange, lane_index, warp_reduce
from stretto.jit.values import Pointer, Value, constant, f32, i8, i32, i64, join, select

RECORD_BYTES = 48

_MAX_CODE = 127
_TINY = 1e-30  # A block with no larger value gets codes of 0, since 127 / it could overflow.
SQUARES_WORD = 11


def int8_row_bytes(width: int) -> int:
    return width // BLOCK * RECORD_BYTES


class BlockFacts(NamedTuple):
    """What a record says about its codes."""

    scale: Value
    sum: Value
    half_sum: Value

    @staticmethod
    def load(record: Pointer) -> "BlockFacts":
        words = (record + BLOCK).cast(i32).load(0, 4)
        return BlockFacts(words[0].view(f32), words[1], words[2])

    def sum_of(self, group: int, group_size: int) -> Value:
        """The sum of the codes of one group of 16 or 32."""
        if group_size == BLOCK:
            return self.sum
        return self.sum - self.half_sum if group else self.half_sum


def norm_factor(records: Pointer, width: int, epsilon: float) -> Value:
    """1 / sqrt(mean(x**2) + epsilon) for a row of records. It needs a whole warp."""
    blocks = width // BLOCK
    squares = constant(0, f32)
    for first in range(0, blocks, WARP):  # unrolled, so that all loads are in flight at once
        block = lane_index() + first
        stored = (records + minimum(block, blocks - 1) * RECORD_BYTES).cast(f32)[SQUARES_WORD]
        squares += select(block < blocks, stored, 0.0)
    return inverse_rms(warp_reduce(squares), width, epsilon)


def inverse_rms(squares: Value, width: int, epsilon: float) -> Value:
    return 1.0 / sqrt(squares / width + epsilon)


def quantised(values: Value, largest: Value) -> tuple[Value, Value]:
    """The codes of a block's values, and the bits of its scale, from its largest magnitude."""
    codes = nearest(values * select(largest > _TINY, _MAX_CODE / largest, 0.0))
    # `weights.add_group` needs the scale's last two bits to be zero.
    return codes, (largest * (1 / _MAX_CODE)).view(i32) & ~3


@dataclass(frozen=True)
class Int8Output:
    """Rows of records. With `weight`, they stand for an RMSNorm of the values."""

    array: Parameter
    weight: Parameter | None = None

    def write(self, width: int, row: Value, columns: Value, values: Value) -> None:
        squares = constant(0, f32, values.lanes)
        if self.weight:
            squares = warp_reduce(values * values)
            values *= join([self.weight.pointer(f32)[column] for column in columns.split(1)])
        # As integers, NaN is the largest magnitude, so it reaches the scale and then the results.
        largest = warp_reduce(absolute(values).view(i32), maximum).view(f32)
        codes, scales = quantised(values, largest)
        half_sums = warp_reduce(codes, lanes=BLOCK // 2)
        sums = half_sums + exchange(half_sums, BLOCK // 2)

        records = self.array.pointer() + row.to(i64) * int8_row_bytes(width)
        for n in range(values.lanes):
            record = records + columns[n] // BLOCK * RECORD_BYTES
            record.cast(i8)[lane_index()] = codes[n].to(i8)
            with when(lane_index().equals(0)):
                facts = [scales[n], sums[n], half_sums[n], squares[n].view(i32)]
                (record + BLOCK).cast(i32)[0] = join(facts)


@dataclass(frozen=True)
class Output:
    """The arrays that receive an op's rows of `width` values."""

    width: int
    floats: Parameter | None
    stride: int  # of the f32 rows, in values
    int8: tuple[Int8Output, ...] = ()

    def write(self, row: Value, columns: Value, values: Value) -> None:
        """Store one value, or a vector of them, whose reductions then overlap.

        If there is an int8 form, a warp's lanes must hold one whole block for each.
        """
        if self.floats:
            out = self.floats.pointer(f32) + row.to(i64) * self.stride
            for column, value in zip(columns.split(1), values.split(1), strict=True):
                out[column] = value
        for form in self.int8:
            form.write(self.width, row, columns, values)
