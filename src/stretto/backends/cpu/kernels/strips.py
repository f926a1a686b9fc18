"""Register tiling: a few rows of sums, taken a strip of a panel's lanes at a time."""

from collections.abc import Iterator, Sequence

from stretto.backends.layout.panels import PANEL
from stretto.jit.flow import loop
from stretto.jit.module import target
from stretto.jit.primitives import fma
from stretto.jit.targets import Tile
from stretto.jit.values import Pointer, Stored, Value, Var

OPERAND_REGISTERS = 4  # left for codes, activations and scales


def strip_width(tile: Tile, rows: int) -> int:
    """How many lanes a pass takes at a time. Fewer rows leave registers for more lanes."""
    lanes = tile.columns
    while lanes < PANEL and 2 * lanes * rows <= tile.rows * tile.columns:
        lanes *= 2
    return lanes


def lacks_registers(rows: int, lanes: int) -> bool:
    """Whether the integer dot products and the f32 sums cannot both stay in registers.

    The sums, which are used only once for each group, then wait in memory. LLVM would spill worse.
    """
    accumulators = 2 * rows * lanes // target().lanes
    return accumulators + OPERAND_REGISTERS >= target().registers


def strips(
    tile: Tile,
    rows: int,
    out: Pointer,
    stride: int,
    *,
    resume: bool = False,
    in_memory: bool = False,
) -> Iterator[tuple[Value, list[Var]]]:
    """Loop over the strips of 32 lanes of `out`, whose rows lie `stride` values apart.

    It yields a strip's first lane and one accumulator for each row, and afterwards stores those in
    `out`. They start at zero, or with `resume` at what `out` holds.
    """
    lanes = strip_width(tile, rows)
    for lane in loop(0, PANEL, lanes):
        addresses = [out + (row * stride + lane) for row in range(rows)]
        sums = [Stored(at, lanes) if in_memory else Var(at.load(0, lanes)) for at in addresses]
        if not resume:
            for total in sums:
                total.set(0.0)
        yield lane, sums
        if not in_memory:
            for at, total in zip(addresses, sums, strict=True):
                at[0] = total


def add_outer_product(sums: Sequence[Var], x: Pointer, stride: int, column: Value) -> None:
    """sums[row] += x[row * stride] * column"""
    for row, total in enumerate(sums):
        total.set(fma(x[row * stride], column, total))
