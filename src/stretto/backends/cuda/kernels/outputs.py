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
from stretto.jit.maths import maximum, nearest
from stretto.jit.nvptx import Parameter
from stretto.jit.primitives import absolute, sqrt
from stretto.jit.simt import WARP, exchange, lane_index, steps, warp_reduce
from stretto.jit.values import Pointer, Value, Var, constant, f32, i8, i32, i64, join, select

RECORD_BYTES = 48

_MAX_CODE = 127
_TINY = 1e-30  # A block with no larger value gets codes of 0, since 127 / it could overflow.
_SQUARES_WORD = 11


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
    squares = Var(constant(0, f32))
    for block in steps(lane_index(), width // BLOCK, WARP):
        squares += (records + block * RECORD_BYTES).cast(f32)[_SQUARES_WORD]
    return 1.0 / sqrt(warp_reduce(squares.get()) / width + epsilon)


@dataclass(frozen=True)
class Int8Output:
    """Rows of records. With `weight`, they stand for an RMSNorm of the values."""

    array: Parameter
    weight: Parameter | None = None

    def write(self, width: int, row: Value, column: Value, value: Value) -> None:
        squares = constant(0, f32)
        if self.weight:
            squares = warp_reduce(value * value)
            value *= self.weight.pointer(f32)[column]
        # As integers, NaN is the largest magnitude, so it reaches the scale and then the results.
        largest = warp_reduce(absolute(value).view(i32), maximum).view(f32)
        code = nearest(value * select(largest > _TINY, _MAX_CODE / largest, 0.0))
        half_sum = warp_reduce(code, lanes=BLOCK // 2)
        total = half_sum + exchange(half_sum, BLOCK // 2)
        # `weights.add_group` needs the scale's last two bits to be zero.
        scale = (largest * (1 / _MAX_CODE)).view(i32) & ~3

        records = self.array.pointer() + row.to(i64) * int8_row_bytes(width)
        record = records + column // BLOCK * RECORD_BYTES
        record.cast(i8)[lane_index()] = code.to(i8)
        with when(lane_index().equals(0)):
            (record + BLOCK).cast(i32)[0] = join([scale, total, half_sum, squares.view(i32)])


@dataclass(frozen=True)
class Output:
    """The arrays that receive an op's rows of `width` values."""

    width: int
    floats: Parameter | None
    stride: int  # of the f32 rows, in values
    int8: tuple[Int8Output, ...] = ()

    def write(self, row: Value, column: Value, value: Value) -> None:
        """Store one value. If there is an int8 form, a warp's lanes must hold one whole block."""
        if self.floats:
            (self.floats.pointer(f32) + row.to(i64) * self.stride)[column] = value
        for form in self.int8:
            form.write(self.width, row, column, value)
