"""A few rows of activations times one panel of weights.

Each result is one sum in column order, so it does not depend on the rows that share its tile.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from stretto.backends.cpu.kernels.unpacked import UnpackedStrip, lane_bytes
from stretto.backends.layout.activations import BLOCK
from stretto.backends.layout.panels import (
    PANEL,
    QUADS,
    Factors,
    FloatPanels,
    IntegerPanels,
    Panels,
    Strip,
)
from stretto.jit.flow import loop, subroutine
from stretto.jit.module import target
from stretto.jit.primitives import CACHE_LINE, NO_CACHE, fma, keep_order, prefetch, widen
from stretto.jit.targets import Target, Tile
from stretto.jit.values import Index, Pointer, Stored, Value, Var, f32, i32

PASSES_WORTH_OPENING = 8  # over a panel, before unpacking it once is quicker


@dataclass(frozen=True)
class Product:
    layout: Panels
    depth: int  # columns of the weights
    heads: int = 1  # stretches of `depth` values in a row of activations
    is_open: bool = False  # whether it reads a panel that `open_panel` has written out

    @property
    def panel_bytes(self) -> int:
        return self.layout.panel_bytes(self.depth)

    @property
    def blocks(self) -> int:
        """Of the weights' format, in a row. A float is a block of one."""
        return self.depth // self.layout.format.length

    @property
    def x_bytes(self) -> int:
        """Of the activations that meet one such block."""
        return self.layout.format.length * self.layout.activations.block_bytes // BLOCK

    @property
    def stride(self) -> int:
        """Bytes from one row of activations to the next."""
        return self.layout.activations.stride(self.heads * self.depth)

    @property
    def open_bytes(self) -> int:
        """Of a panel's block written out; 0 if that gains nothing."""
        return 0 if isinstance(self.layout, FloatPanels) else lane_bytes(self.layout) * PANEL

    def goes_by_blocks(self, rows: int) -> bool:
        """Whether a pass reads the panel in order: with no sums to hold, strips take turns."""
        lanes = strip_width(self.tile(target()), rows)
        return (
            isinstance(self.layout, IntegerPanels) and not self.is_open and _is_crowded(rows, lanes)
        )

    def tile(self, target: Target) -> Tile:
        return target.float_tile if isinstance(self.layout, FloatPanels) else target.integer_tile


def strip_width(tile: Tile, rows: int) -> int:
    """Fewer rows leave registers for more of the panel."""
    lanes = tile.columns
    while lanes < PANEL and 2 * lanes * rows <= tile.rows * tile.columns:
        lanes *= 2
    return lanes


def _is_crowded(rows: int, lanes: int) -> bool:
    """Then sums, which meet their dot products once a block, wait in memory. LLVM spills worse."""
    return 2 * rows * lanes // target().lanes + 4 >= target().registers


def strips(
    tile: Tile,
    rows: int,
    out: Pointer,
    stride: int,
    *,
    resume: bool = False,
    beside_dots: bool = False,
) -> Iterator[tuple[Value, list[Var]]]:
    """Yield each strip's first lane and its sums, zero or resumed; then store those in `out`."""
    lanes = strip_width(tile, rows)
    is_crowded = beside_dots and _is_crowded(rows, lanes)
    for first in loop(0, PANEL, lanes):
        places = [out + (row * stride + first) for row in range(rows)]
        sums = [Stored(at, lanes) if is_crowded else Var(at.load(0, lanes)) for at in places]
        for total in () if resume else sums:
            total.set(0.0)
        yield first, sums
        for at, total in () if is_crowded else zip(places, sums, strict=True):
            at[0] = total


def add_outer_product(sums: Sequence[Var], x: Pointer, stride: int, column: Value) -> None:
    """sums[row] += x[row] * column"""
    for row, total in enumerate(sums):
        total.set(fma(x[row * stride], column, total))


class Lookahead:
    """Prefetches `1 / passes` bytes from `start` on for each byte of weights that is read."""

    def __init__(self, start: Pointer, passes: Value, size: int, rows: int, least: int = 1) -> None:
        self._start, self._offset, self._step = start, Var(0), (size + passes - 1) // passes
        self._lines = -(-size // (least * CACHE_LINE))  # of a step, with the least passes
        self._level = NO_CACHE if rows == 1 else 1  # One row reads each weight just once.

    def advance(self, piece: int = 0, pieces: int = 1) -> None:
        """Call it for each piece of `size` bytes. Prefetches in one burst hold up the loads."""
        first, end = (self._lines * n // pieces * CACHE_LINE for n in (piece, piece + 1))
        prefetch(self._start + self._offset + first, end - first, level=self._level)
        keep_order()
        if piece + 1 == pieces:
            self._offset += self._step


@subroutine
def multiply(
    product: Product,
    rows: int,
    blocks: Value,
    x: Pointer,
    panel: Pointer,
    out: Pointer,
    ahead: Pointer,
    passes: Value,
) -> None:
    """out[row][lane] += x[row] . panel[lane] over `blocks`, read `passes` times in all."""
    layout, tile = product.layout, product.tile(target())
    if isinstance(layout, FloatPanels):
        lookahead = Lookahead(ahead, passes, layout.panel_bytes(1), rows)
        for first, sums in strips(tile, rows, out, PANEL, resume=True):
            for k in loop(blocks):
                lookahead.advance()
                weights = widen(panel.cast(layout.type).load(first + k * PANEL, sums[0].lanes))
                add_outer_product(sums, x.cast(f32) + k, product.stride // 4, weights)
        return
    lanes = strip_width(tile, rows)
    least = PASSES_WORTH_OPENING if product.is_open else 1
    least = PANEL // lanes if product.goes_by_blocks(rows) else least
    lookahead = Lookahead(ahead, passes, layout.block_bytes // layout.subblocks, rows, least)
    for block, first, sums in _blocks_of_strips(product, rows, blocks, out):
        strip = (
            _opened(layout, panel, blocks, block, first)
            if product.is_open
            else Strip(layout, panel + block * layout.block_bytes, first, lanes)
        )
        factors = strip.factors()
        for part in loop(layout.subblocks):
            record = x + (block * layout.subblocks + part) * layout.activations.block_bytes
            records = [record + row * product.stride for row in range(rows)]
            _add_part(layout, sums, records, strip, factors, part, lookahead)


def _blocks_of_strips(
    product: Product, rows: int, blocks: Value, out: Pointer
) -> Iterator[tuple[Value, Value, list[Var]]]:
    """Each block of each strip, with its first lane and its sums. A strip's blocks keep order."""
    each_strip = partial(
        strips, product.tile(target()), rows, out, PANEL, resume=True, beside_dots=True
    )
    if product.goes_by_blocks(rows):
        return ((block, *strip) for block in loop(blocks) for strip in each_strip())
    return ((block, *strip) for strip in each_strip() for block in loop(blocks))


def _opened(
    layout: IntegerPanels, at: Pointer, blocks: Value, block: Value, lane: Value
) -> UnpackedStrip:
    """A strip's blocks follow each other, so that a pass reads straight on."""
    lanes = target().integer_tile.columns
    return UnpackedStrip(layout, at + (lane * blocks + block * lanes) * lane_bytes(layout), lanes)


@subroutine
def open_panel(product: Product, blocks: Value, panel: Pointer, out: Pointer) -> None:
    layout, lanes = product.layout, target().integer_tile.columns
    assert isinstance(layout, IntegerPanels)
    for block in loop(blocks):
        for first in loop(0, PANEL, lanes):
            packed = Strip(layout, panel + block * layout.block_bytes, first, lanes)
            _opened(layout, out, blocks, block, first).fill(packed)


def _add_part(
    layout: IntegerPanels,
    sums: list[Var],
    records: list[Pointer],
    strip: Strip | UnpackedStrip,
    factors: Factors,
    part: Index,
    lookahead: Lookahead,
) -> None:
    """sum += scales * (codes . x - zero * sum(x)) + minimum * sum(x), for each group."""
    form = layout.activations
    for group in range(form.groups):
        dots = [strip.dot(part, group, x) for x in records]
        for quad in range(QUADS)[group * form.group // 4 :][: form.group // 4]:
            lookahead.advance(quad, QUADS)
            codes, flips = strip.codes(part, quad), strip.flips(part, quad)
            for dot, x in zip(dots, records, strict=True):
                dot.add(codes, x.cast(i32)[quad] ^ flips)
        keep_order()
        scale, *minimum = factors(part * form.groups + group)
        for total, dot, x in zip(sums, dots, records, strict=True):
            grown = fma(dot.total().to(f32), scale * form.scale(x)[0], total)
            total.set(fma(minimum[0], form.scaled_sums(x)[group], grown) if minimum else grown)
