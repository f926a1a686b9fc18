"""The forms in which activations lie in memory. A producer writes the one its consumer wants."""

from dataclasses import dataclass
from typing import TypeAlias

from stretto.jit.maths import lane_max, lane_sum, nearest
from stretto.jit.primitives import CACHE_LINE, absolute
from stretto.jit.values import Index, Pointer, Value, constant, f32, i8, i32, select

# Rows are written a block at a time. What pads a row's last block is arbitrary and is never summed.
BLOCK = 32


def blocks_in(width: int) -> int:
    return -(-width // BLOCK)


def _staggered(size: int) -> int:
    """An odd number of cache lines, so that the rows of a tile fall into different cache sets."""
    return (-(-size // CACHE_LINE) | 1) * CACHE_LINE


@dataclass(frozen=True)
class Floats:
    block_bytes = 4 * BLOCK

    def stride(self, width: int) -> int:
        return _staggered(blocks_in(width) * self.block_bytes)

    def write(self, row: Pointer, block: Index, values: Value) -> None:
        row.cast(f32)[block * BLOCK] = values


@dataclass(frozen=True)
class Bytes:
    """A block is 32 signed bytes, their scale, and what the weights' format needs of their sums."""

    group: int  # values in a sum
    zero: int  # if not 0, each group has -zero * sum: where its dot product starts
    sums: bool  # if set, each group has scale * sum: what a minimum multiplies

    @property
    def groups(self) -> int:
        return BLOCK // self.group

    @property
    def block_bytes(self) -> int:
        return BLOCK + 4 + 4 * self.groups * (bool(self.zero) + self.sums)

    def stride(self, width: int) -> int:
        return _staggered(blocks_in(width) * self.block_bytes)

    def write(self, row: Pointer, block: Index, values: Value) -> None:
        record = row + block * self.block_bytes
        largest = lane_max(absolute(values))
        codes = nearest(values * select(largest > 1e-30, 127.0 / largest, 0.0))
        scale = largest * (1 / 127)
        record.cast(i8)[0] = codes.to(i8)
        self.scale(record)[0] = scale
        for group, total in enumerate(map(lane_sum, codes.split(self.group))):
            if self.zero:
                self.starts(record)[group] = total * -self.zero
            if self.sums:
                self.scaled_sums(record)[group] = total.to(f32) * scale

    def scale(self, record: Pointer) -> Pointer:
        return (record + BLOCK).cast(f32)

    def starts(self, record: Pointer) -> Pointer:
        return (record + BLOCK + 4).cast(i32)

    def start(self, record: Pointer, group: int) -> Value:
        return self.starts(record)[group] if self.zero else constant(0, i32)

    def scaled_sums(self, record: Pointer) -> Pointer:
        return self.starts(record).cast(f32) + self.groups * bool(self.zero)


Form: TypeAlias = Floats | Bytes
FLOATS = Floats()
