"""The matmul kernel: out[row][lane] = x[row] . weights[lane], for one panel of 32 output features.

`x` has a row of activations for each token. The weights lie in panels (`layout/panels.py`), with
one output feature in each lane of a vector. One step therefore broadcasts a few activations,
multiplies them by one vector of weights and adds to one vector of sums, with no horizontal sum.

The loops are those of BLIS, from the outside in:

1. `Formula` gives each worker a tile: one panel, and as many rows as stay in its L2 cache.
2. `matmul_panel` cuts the input features (the K dimension) into chunks that stay in that cache too.
3. It cuts the rows into passes, each with no more rows than the target's register tile.
4. `_microkernel` makes one pass. It takes a strip of the panel's lanes at a time, and holds the
   sums of those rows and lanes in registers while it runs along K.

Float weights are widened to f32 and accumulated with fused multiply-adds. Quantised weights are
never turned into floats: the activations are int8 (`layout/activations.py`), each group of 16 or 32
codes gets an exact integer dot product, and only that is scaled and added in f32.

Decode has a single pass and is bound by memory, so it extracts the codes as they stream by and
prefetches ahead. Prefill has many passes and is bound by arithmetic, so it unpacks each chunk once
(`unpacked.py`). Either way, each result is one sum of the same terms in the order of K. So a row's
bits do not depend on the rows that share its batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from stretto.backends.cpu.kernels.unpacked import UnpackedStrip, gains_by_unpacking, lane_bytes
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
from stretto.jit.flow import cases, loop, subroutine, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, minimum
from stretto.jit.module import target
from stretto.jit.primitives import CACHE_LINE, NO_CACHE, fma, keep_order, prefetch, widen
from stretto.jit.targets import Tile
from stretto.jit.values import (
    Index,
    Pointer,
    Stored,
    Value,
    Var,
    constant,
    f32,
    i32,
    i64,
    select,
    u8,
)

CHUNK_BYTES = 100 << 10  # of a panel, to stay in the L2 cache while the activations stream by
MIN_PASSES_TO_UNPACK = 8  # With fewer passes over a chunk, unpacking it costs more than it saves.
# Where strips take turns, the first needs a whole block at once, so prefetching runs further ahead.
_EXTRA_BLOCKS_AHEAD = 4
_OPERAND_REGISTERS = 4  # left for codes, activations and scales


@dataclass(frozen=True)
class MatmulShape:
    """The constants that a matmul's code is specialised for."""

    panels: Panels  # the layout of the weights
    in_features: int  # K
    heads: int = 1  # A row of activations holds this many inputs side by side; a panel reads one.
    is_unpacked: bool = False  # whether the weights are a chunk that `_unpack_chunk` has written

    @property
    def panel_bytes(self) -> int:
        return self.panels.panel_bytes(self.in_features)

    @property
    def blocks(self) -> int:
        """K, counted in blocks of the weights' format. A float is a block of one."""
        return self.in_features // self.panels.format.length

    @property
    def block_bytes(self) -> int:
        """The size of one block of a panel."""
        return self.panel_bytes // self.blocks

    @property
    def unpacked_block_bytes(self) -> int:
        """The size of one block of a panel once it is unpacked; 0 if it is never unpacked."""
        if isinstance(self.panels, IntegerPanels) and gains_by_unpacking(self.panels):
            return lane_bytes(self.panels) * PANEL
        return 0

    @property
    def x_block_bytes(self) -> int:
        """The size of one row's activations that multiply one block."""
        return self.panels.format.length * self.panels.activations.block_bytes // BLOCK

    @property
    def x_stride(self) -> int:
        """Bytes from one row of activations to the next."""
        return self.panels.activations.stride(self.heads * self.in_features)

    @property
    def register_tile(self) -> Tile:
        is_float = isinstance(self.panels, FloatPanels)
        return target().float_tile if is_float else target().integer_tile

    def has_blocks_outermost(self, rows: int) -> bool:
        """Whether a pass of so many rows finishes each block, for all strips, before the next.

        Sums that wait in memory tie a pass to no strip, so it can read the panel once, in order.
        """
        if isinstance(self.panels, FloatPanels) or self.is_unpacked:
            return False
        return _lacks_registers(rows, strip_width(self.register_tile, rows))


def matmul_panel(
    shape: MatmulShape, frame: Frame, x: Pointer, panel: Pointer, rows: Value, out: Pointer
) -> None:
    """Emit out[row][lane] = x[row] . panel[lane] for `rows` rows. `out` is f32."""
    tile = shape.register_tile
    read_bytes = shape.blocks * (shape.unpacked_block_bytes or shape.block_bytes)
    chunks = -(-read_bytes // CHUNK_BYTES)
    max_chunk_blocks = -(-shape.blocks // chunks)
    passes = ceil_divide(rows, tile.rows)
    unpacked = frame.scratch(u8, max_chunk_blocks * shape.unpacked_block_bytes)
    should_unpack = passes >= MIN_PASSES_TO_UNPACK
    # A single pass reuses no weight, so it takes all of K as one chunk.
    chunk_blocks = select(passes > 1, constant(max_chunk_blocks, i64), shape.blocks)

    for row in loop(rows):
        out[row * PANEL] = constant(0, f32, PANEL)
    for number in loop(ceil_divide(constant(shape.blocks, i64), chunk_blocks)):
        first = number * chunk_blocks
        blocks = minimum(shape.blocks - first, chunk_blocks)
        chunk = _Chunk(first, blocks, panel + first * shape.block_bytes)
        if not shape.unpacked_block_bytes:
            _make_passes(shape, chunk, chunk.start, x, rows, passes, out)
            continue
        with when(should_unpack):
            _unpack_chunk(shape, blocks, chunk.start, unpacked)
            _make_passes(replace(shape, is_unpacked=True), chunk, unpacked, x, rows, passes, out)
        with when(~should_unpack):
            _make_passes(shape, chunk, chunk.start, x, rows, passes, out)


@dataclass(frozen=True)
class _Chunk:
    """Consecutive blocks of a panel."""

    first_block: Value
    blocks: Value
    start: Pointer


def _make_passes(
    shape: MatmulShape,
    chunk: _Chunk,
    weights: Pointer,  # the chunk itself, or its unpacked copy
    x: Pointer,
    rows: Value,
    passes: Value,
    out: Pointer,
) -> None:
    """Add one chunk's terms to all rows of `out`, in passes of nearly equal numbers of rows."""
    tile = shape.register_tile
    min_rows = 1
    if shape.is_unpacked:  # With so many passes none is small, so small ones need no code.
        min_rows = (tile.rows * (MIN_PASSES_TO_UNPACK - 1) + 1) // MIN_PASSES_TO_UNPACK
    row = Var(0)
    for number in loop(passes):
        count = ceil_divide(rows - row, passes - number)
        for pass_rows in cases(count, range(min_rows, tile.rows + 1)):
            strip_count = PANEL // strip_width(tile, pass_rows)
            strip_runs = passes * strip_count
            sweeps = passes if shape.has_blocks_outermost(pass_rows) else strip_runs
            # A single sweep prefetches a fixed distance ahead of its reads. Several sweeps find
            # this chunk in the cache, and each prefetches its share of the next one.
            distance = target().prefetch_distance
            if strip_count > 1:
                distance += _EXTRA_BLOCKS_AHEAD * shape.block_bytes
            chunk_bytes = chunk.blocks * shape.block_bytes
            share_of_next = chunk_bytes + chunk_bytes * number // passes
            prefetch_from = chunk.start + select(sweeps > 1, share_of_next, distance)
            own_x = x + (row * shape.x_stride + chunk.first_block * shape.x_block_bytes)
            own_out = out + row * PANEL
            _microkernel(
                shape, pass_rows, chunk.blocks, own_x, weights, own_out, prefetch_from, strip_runs
            )
        row += count


@subroutine
def _microkernel(
    shape: MatmulShape,
    rows: int,
    blocks: Value,
    x: Pointer,
    weights: Pointer,
    out: Pointer,
    prefetch_from: Pointer,
    strip_runs: Value,  # how often any pass runs along this chunk; they share the prefetching
) -> None:
    """One pass: out[row][lane] += x[row] . weights[lane], over `blocks` blocks of K."""
    panels = shape.panels
    if isinstance(panels, FloatPanels):
        prefetcher = _Prefetcher(prefetch_from, strip_runs, panels.panel_bytes(1), rows)
        for lane, sums in strips(shape.register_tile, rows, out, PANEL, resume=True):
            for k in loop(blocks):
                prefetcher.advance()
                column = widen(weights.cast(panels.type).load(lane + k * PANEL, sums[0].lanes))
                add_outer_product(sums, x.cast(f32) + k, shape.x_stride // f32.size, column)
        return

    lanes = strip_width(shape.register_tile, rows)
    if shape.is_unpacked:
        min_runs = MIN_PASSES_TO_UNPACK
    elif shape.has_blocks_outermost(rows):
        min_runs = PANEL // lanes
    else:
        min_runs = 1
    step_bytes = panels.block_bytes // panels.subblocks
    prefetcher = _Prefetcher(prefetch_from, strip_runs, step_bytes, rows, min_runs)
    for block, lane, sums in _blocks_of_strips(shape, rows, blocks, out):
        strip: Strip | UnpackedStrip
        if shape.is_unpacked:
            strip = _unpacked_strip(panels, weights, blocks, block, lane)
        else:
            strip = Strip(panels, weights + block * panels.block_bytes, lane, lanes)
        factors = strip.factors()
        for subblock in loop(panels.subblocks):
            record = x + (block * panels.subblocks + subblock) * panels.activations.block_bytes
            records = [record + row * shape.x_stride for row in range(rows)]
            _add_subblock(sums, records, strip, factors, subblock, prefetcher)


def _add_subblock(
    sums: list[Var],
    records: list[Pointer],  # each row's block of int8 activations
    strip: Strip | UnpackedStrip,
    factors: Factors,
    subblock: Index,
    prefetcher: "_Prefetcher",
) -> None:
    """Add the terms of 32 input features to each row's sums.

    A weight is `scale * (code - zero) + minimum`, and an activation is `x_scale * x`. So each group
    adds `scale * x_scale * (code . x - zero * sum(x)) + minimum * x_scale * sum(x)`. Both terms
    with `sum(x)` were computed when the activations were quantised.
    """
    activations = strip.layout.activations
    quads_per_group = activations.group // 4
    for group in range(activations.groups):
        dots = [strip.dot(subblock, group, record) for record in records]
        for quad in range(group * quads_per_group, (group + 1) * quads_per_group):
            prefetcher.advance(quad, QUADS)
            codes = strip.codes(subblock, quad)
            flips = strip.flips(subblock, quad)
            for dot, record in zip(dots, records, strict=True):
                dot.add(codes, record.cast(i32)[quad] ^ flips)
        keep_order()  # The scales are loaded only after the dot products, to save registers.
        scale, *minima = factors(subblock * activations.groups + group)
        for total, dot, record in zip(sums, dots, records, strict=True):
            result = fma(dot.total().to(f32), scale * activations.scale(record)[0], total)
            if minima:
                result = fma(minima[0], activations.scaled_sums(record)[group], result)
            total.set(result)


def _blocks_of_strips(
    shape: MatmulShape, rows: int, blocks: Value, out: Pointer
) -> Iterator[tuple[Value, Value, list[Var]]]:
    """Yield (block, first lane, sums) for each block of each strip, in either order of loops."""

    def each_strip() -> Iterator[tuple[Value, list[Var]]]:
        return strips(shape.register_tile, rows, out, PANEL, resume=True, has_integer_dots=True)

    if shape.has_blocks_outermost(rows):
        return ((block, lane, sums) for block in loop(blocks) for lane, sums in each_strip())
    return ((block, lane, sums) for lane, sums in each_strip() for block in loop(blocks))


def strip_width(tile: Tile, rows: int) -> int:
    """How many lanes a pass takes at a time. Fewer rows leave registers for more lanes."""
    lanes = tile.columns
    while lanes < PANEL and 2 * lanes * rows <= tile.rows * tile.columns:
        lanes *= 2
    return lanes


def _lacks_registers(rows: int, lanes: int) -> bool:
    """Whether the integer dot products and the f32 sums cannot both stay in registers.

    The sums, which are used only once for each group, then wait in memory. LLVM would spill worse.
    """
    accumulators = 2 * rows * lanes // target().lanes
    return accumulators + _OPERAND_REGISTERS >= target().registers


def strips(
    tile: Tile,
    rows: int,
    out: Pointer,
    stride: int,
    *,
    resume: bool = False,
    has_integer_dots: bool = False,
) -> Iterator[tuple[Value, list[Var]]]:
    """Loop over the strips of 32 lanes of `out`, whose rows lie `stride` values apart.

    It yields a strip's first lane and one accumulator for each row, and afterwards stores those in
    `out`. They start at zero, or with `resume` at what `out` holds.
    """
    lanes = strip_width(tile, rows)
    in_memory = has_integer_dots and _lacks_registers(rows, lanes)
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


class _Prefetcher:
    """Spreads the prefetches of the weights to come evenly over the arithmetic.

    For each `step_bytes` of weights that a pass reads, it moves on by `step_bytes / runs`, so that
    all `runs` together fetch one chunk. `min_runs` bounds the cache lines that a step can need.
    """

    def __init__(
        self, start: Pointer, runs: Value, step_bytes: int, rows: int, min_runs: int = 1
    ) -> None:
        self._start = start
        self._offset = Var(0)
        self._step = (step_bytes + runs - 1) // runs
        self._lines = -(-step_bytes // (min_runs * CACHE_LINE))
        self._level = NO_CACHE if rows == 1 else 1  # One row reads each weight just once.

    def advance(self, piece: int = 0, pieces: int = 1) -> None:
        """Emit one piece of a step's prefetches. In one burst, they would hold up the loads."""
        first, end = (self._lines * n // pieces * CACHE_LINE for n in (piece, piece + 1))
        prefetch(self._start + self._offset + first, end - first, level=self._level)
        keep_order()
        if piece + 1 == pieces:
            self._offset += self._step


def _unpacked_strip(
    panels: IntegerPanels, unpacked: Pointer, blocks: Value, block: Value, lane: Value
) -> UnpackedStrip:
    """An unpacked chunk lies as [strip][block], so that a pass reads straight on."""
    lanes = target().integer_tile.columns
    start = unpacked + (lane * blocks + block * lanes) * lane_bytes(panels)
    return UnpackedStrip(panels, start, lanes)


@subroutine
def _unpack_chunk(shape: MatmulShape, blocks: Value, chunk: Pointer, out: Pointer) -> None:
    panels = shape.panels
    assert isinstance(panels, IntegerPanels)
    lanes = target().integer_tile.columns
    for block in loop(blocks):
        for lane in loop(0, PANEL, lanes):
            packed = Strip(panels, chunk + block * panels.block_bytes, lane, lanes)
            _unpacked_strip(panels, out, blocks, block, lane).fill(packed)
