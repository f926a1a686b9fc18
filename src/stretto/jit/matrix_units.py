"""The instructions that multiply small matrices of bytes: Intel's AMX and Arm's i8mm."""

from collections.abc import Sequence

from stretto.jit.module import current
from stretto.jit.values import (
    Index,
    Pointer,
    Value,
    constant,
    emit,
    i8,
    i32,
    i64,
    index,
    join,
    u8,
    u16,
)

TILE_ROWS = 16  # the most that one of AMX's eight tile registers has
TILE_LANES = 16  # the most 32-bit values in each of those rows
TILE_CONFIG_BYTES = 64
# In that record: the palette, and where each register's bytes in a row and its rows begin.
_PALETTE = 1
ROW_BYTES_AT = 16
ROWS_AT = 48


def configure_tiles(record: Pointer, shapes: Sequence[tuple[Index, int]]) -> None:
    """Give this thread's tile registers their rows, and bytes in a row. `record` is scratch."""
    fields = record.cast(u8)
    fields[0] = constant(0, u8, TILE_CONFIG_BYTES)
    fields[0] = _PALETTE
    for tile, (rows, row_bytes) in enumerate(shapes):
        (fields + ROW_BYTES_AT).cast(u16)[tile] = row_bytes
        fields[ROWS_AT + tile] = index(rows).to(u8)
    _amx("ldtilecfg", fields)


def release_tiles() -> None:
    """Mark the tile registers as unused, so that the system need not save them."""
    _amx("tilerelease")


def zero_tile(tile: int) -> None:
    _amx("tilezero", tile)


def load_tile(tile: int, at: Pointer, stride: int) -> None:
    """Fill a tile register from rows that lie `stride` bytes apart."""
    _amx("tileloadd64", tile, at, constant(stride, i64))


def store_tile(tile: int, at: Pointer, stride: int) -> None:
    """Write a tile register to rows that lie `stride` bytes apart."""
    _amx("tilestored64", tile, at, constant(stride, i64))


def multiply_tiles(result: int, signed: int, unsigned: int) -> None:
    """result[row][lane] += the sum over quads of signed[row][quad] . unsigned[quad][lane]"""
    _amx("tdpbsud", result, signed, unsigned)


def _amx(name: str, *operands: int | Pointer | Value) -> None:
    """Emit an AMX instruction. A Python integer is the number of a tile register."""
    texts = [str(constant(each, i8) if isinstance(each, int) else each) for each in operands]
    types = ", ".join(text.split()[0] for text in texts)
    current().declare(f"declare void @llvm.x86.{name}({types})")
    current().do(f"call void @llvm.x86.{name}({', '.join(texts)})")


class RowPairDot:
    """What `ByteDot` computes, for two rows at once with i8mm. All bytes are signed."""

    def __init__(self, lanes: int, first_start: Value, second_start: Value) -> None:
        # Each register has the first row's sums for two lanes, and then the second row's.
        start = join([first_start, first_start, second_start, second_start])
        self._registers = [start] * (lanes // 2)

    def add(self, codes: Value, first_row: Value, second_row: Value) -> None:
        """Add the products of eight codes for each lane with eight activations of each row."""
        rows = join([first_row, second_row])
        self._registers = [
            _smmla(total, rows, lane_pair)
            for total, lane_pair in zip(self._registers, codes.split(4), strict=True)
        ]

    def totals(self) -> list[Value]:
        """Each row's sums, as i32."""
        return [join([each[at : at + 2] for each in self._registers]) for at in (0, 2)]


def _smmla(total: Value, rows: Value, columns: Value) -> Value:
    name = "<4 x i32> @llvm.aarch64.neon.smmla.v4i32.v16i8"
    current().declare(f"declare {name}(<4 x i32>, <16 x i8>, <16 x i8>)")
    return emit(i32, 4, f"call {name}({total}, {rows.view(i8)}, {columns.view(i8)})")
