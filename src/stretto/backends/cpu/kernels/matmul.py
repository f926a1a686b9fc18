"""The matmul kernel: out[row][lane] = x[row] . weights[lane], for panels of 32 output features.

`x` has a row of activations for each token. The weights lie in panels (`layout/panels.py`), with
one output feature in each lane of a vector. One step therefore broadcasts a few activations,
multiplies them by one vector of weights and adds to one vector of sums, with no horizontal sum.

The loops are those of BLIS, from the outside in:

1. `Formula` gives each worker a tile: one panel, and as many rows as stay in its L2 cache.
2. `matmul_panels` cuts the input features (the K dimension) into chunks that stay in that cache.
3. It cuts the rows into passes, each with no more rows than the registers hold.
4. A pass takes a strip of the panel's lanes at a time, and holds the sums of those rows and lanes
   in registers while it runs along K.

Float weights are widened to f32 and accumulated with fused multiply-adds. Quantised weights are
never turned into floats: the activations are int8 (`layout/activations.py`), each group of 16 or 32
codes gets an exact integer dot product, and only that is scaled and added in f32 (`subblocks.py`).

Prefill has many passes and is bound by arithmetic, so it unpacks each chunk once (`unpacked.py`).
Decode has few rows and is bound by memory, so it extracts the codes as they stream by. Its tile has
several panels, which take turns after every few hundred bytes, because a core reads several streams
of memory much faster than one.

Either way, each result is one sum of the same terms in the order of K. So a row's bits do not
depend on the rows that share its batch, nor on the sizes that the target is tuned to.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from stretto.backends.cpu.kernels import amx
from stretto.backends.cpu.kernels.prefetching import Prefetcher
from stretto.backends.cpu.kernels.strips import (
    add_outer_product,
    lacks_registers,
    strip_width,
    strips,
)
from stretto.backends.cpu.kernels.subblocks import PackedSubblock, add_subblock
from stretto.backends.cpu.kernels.unpacked import (
    UnpackedSubblock,
    gains_by_unpacking,
    unpacked_lane_bytes,
)
from stretto.backends.layout.activations import BLOCK
from stretto.backends.layout.panels import PANEL, FloatPanels, IntegerPanels, Panels, Strip
from stretto.jit.flow import cases, loop, subroutine, when, while_
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, minimum
from stretto.jit.module import target
from stretto.jit.primitives import widen
from stretto.jit.targets import MatrixUnit, Tile
from stretto.jit.values import Index, Pointer, Value, Var, constant, f32, i64, select, u8

CHUNK_BYTES = 100 << 10  # of a panel, to stay in the L2 cache while the activations stream by
MAX_STREAMED_ROWS = 15  # With more rows, a tile has one panel. AMX begins at the next.
MIN_PASSES_TO_UNPACK = 8  # With fewer passes over a chunk, unpacking it costs more than it saves.
_FLOATS_PER_TURN = 16  # input features of one float panel, before the next panel's turn


@dataclass(frozen=True)
class MatmulShape:
    """The constants that a matmul's code is specialised for.

    K is counted in steps. A step is one input feature of float weights, and else a sub-block of 32.
    """

    panels: Panels  # the layout of the weights
    in_features: int  # K
    heads: int = 1  # A row of activations holds this many inputs side by side; a panel reads one.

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
    def steps_per_block(self) -> int:
        return self.panels.subblocks if isinstance(self.panels, IntegerPanels) else 1

    @property
    def step_bytes(self) -> int:
        """A step's share of a block of a panel."""
        return self.block_bytes // self.steps_per_block

    @property
    def unpacked_block_bytes(self) -> int:
        """The size of one block of a panel once it is unpacked; 0 if it is never unpacked."""
        if isinstance(self.panels, IntegerPanels) and gains_by_unpacking(self.panels):
            return unpacked_lane_bytes(self.panels) * self.panels.subblocks * PANEL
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

    @property
    def streamed_rows(self) -> int:
        """The most rows in one pass of a small step. Each pass extracts all codes again."""
        is_float = isinstance(self.panels, FloatPanels)
        return self.register_tile.rows if is_float else target().integer_pass_rows


@dataclass(frozen=True)
class Streams:
    """Panels that are read side by side. With more than `MAX_STREAMED_ROWS` there must be one."""

    first: Pointer
    count: Value
    stride: Value  # bytes from one to the next


@dataclass(frozen=True)
class _Chunk:
    """Consecutive blocks of each of the panels, with the activations that multiply them."""

    weights: Streams
    x: Pointer
    steps: Value
    size: Value  # bytes in each panel

    def share_of_next(self, number: Value, passes: Value) -> Pointer:
        """Where a pass starts to prefetch, so that all passes together fetch the next chunk."""
        return self.weights.first + (self.size + self.size * number // passes)


def matmul_panels(
    shape: MatmulShape, frame: Frame, x: Pointer, panels: Streams, rows: Value, out: Pointer
) -> None:
    """Emit out[panel][row][lane] = x[row] . panels[panel][lane] for `rows` rows. `out` is f32."""
    read_bytes = shape.blocks * (shape.unpacked_block_bytes or shape.block_bytes)
    min_chunks = min(-(-read_bytes // CHUNK_BYTES), shape.blocks)
    unpacked = frame.scratch(u8, -(-shape.blocks // min_chunks) * shape.unpacked_block_bytes)
    passes = select(
        rows > MAX_STREAMED_ROWS,
        ceil_divide(rows, shape.register_tile.rows),
        ceil_divide(rows, shape.streamed_rows),
    )
    uses_amx = target().matrix_unit is MatrixUnit.AMX
    should_unpack = rows > MAX_STREAMED_ROWS
    if not uses_amx:
        should_unpack &= passes >= MIN_PASSES_TO_UNPACK
    # A single pass reuses no weight, so it takes all of K as one chunk.
    chunks = select(
        (passes > 1) | should_unpack, minimum(panels.count * min_chunks, shape.blocks), 1
    )

    for row in loop(panels.count * rows):
        out[row * PANEL] = constant(0, f32, PANEL)
    for first, blocks in _even_parts(constant(shape.blocks, i64), chunks):
        chunk = _Chunk(
            Streams(panels.first + first * shape.block_bytes, panels.count, panels.stride),
            x + first * shape.x_block_bytes,
            blocks * shape.steps_per_block,
            blocks * shape.block_bytes,
        )
        if not shape.unpacked_block_bytes:
            _make_packed_passes(shape, chunk, rows, passes, out)
            continue
        with when(should_unpack):
            _unpack(shape, chunk.steps, chunk.weights.first, unpacked)
            if uses_amx:
                _make_amx_passes(shape, frame, chunk, unpacked, rows, out)
            else:
                _make_unpacked_passes(shape, chunk, unpacked, rows, passes, out)
        with when(~should_unpack):
            _make_packed_passes(shape, chunk, rows, passes, out)


def _even_parts(total: Value, parts: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over consecutive parts of nearly equal sizes, with each one's start and size."""
    start = Var(0)
    for number in loop(parts):
        size = ceil_divide(total - start, parts - number)
        yield start.get(), size
        start += size


def _passes(rows: Value, passes: Value, possible_rows: range) -> Iterator[tuple[Value, Value, int]]:
    """Loop over the passes, with each one's number, first row and rows. Each size has its code."""
    number = Var(0)
    for first_row, count in _even_parts(rows, passes):
        for pass_rows in cases(count, possible_rows):
            yield number.get(), first_row, pass_rows
        number += 1


def _make_packed_passes(
    shape: MatmulShape, chunk: _Chunk, rows: Value, passes: Value, out: Pointer
) -> None:
    """Add a chunk's terms to all rows of `out`, straight from the panels."""
    weights = chunk.weights
    steps_per_turn = _FLOATS_PER_TURN if isinstance(shape.panels, FloatPanels) else 1
    turn = select(rows > MAX_STREAMED_ROWS, chunk.steps, steps_per_turn)
    # A single pass prefetches a fixed distance ahead of its reads.
    distance = ceil_divide(constant(target().prefetch_distance, i64), weights.count)
    ahead = weights.first + (distance + steps_per_turn * shape.step_bytes)
    for number, row, pass_rows in _passes(rows, passes, range(1, shape.streamed_rows + 1)):
        _packed_pass(
            shape,
            pass_rows,
            chunk.steps,
            turn,
            chunk.x + row * shape.x_stride,
            weights.first,
            weights.count,
            weights.stride,
            out + row * PANEL,
            rows * PANEL,
            ahead.unless(passes > 1, chunk.share_of_next(number, passes)),
            passes,
        )


@subroutine
def _packed_pass(
    shape: MatmulShape,
    rows: int,
    steps: Value,
    turn: Value,  # steps of one strip of one panel, before the next strip or panel goes on
    x: Pointer,
    first_panel: Pointer,
    panels: Value,
    panel_stride: Value,
    out: Pointer,
    out_stride: Value,  # from one panel's sums to the next one's
    prefetch_from: Pointer,
    passes: Value,  # over this chunk; they share the prefetching
) -> None:
    """One pass: out[panel][row][lane] += x[row] . panel[lane], over `steps` steps of K."""
    layout = shape.panels
    lanes = strip_width(shape.register_tile, rows)
    strip_count = PANEL // lanes
    # Where the sums wait in memory anyway, or many rows are unpacked, every turn is one step.
    in_memory = isinstance(layout, IntegerPanels) and (
        lacks_registers(rows, lanes) or gains_by_unpacking(layout)
    )
    prefetcher = Prefetcher(
        prefetch_from, passes * strip_count, shape.step_bytes, strip_count, is_reused=rows > 1
    )
    for first, own_steps in _turns(steps, 1 if in_memory else turn):
        for number in loop(panels):
            panel = first_panel + number * panel_stride
            own_out = out + number * out_stride
            prefetcher.seek(number * panel_stride, first * strip_count)
            tile = shape.register_tile
            for lane, sums in strips(tile, rows, own_out, PANEL, resume=True, in_memory=in_memory):
                for step in (first + each for each in loop(own_steps)):
                    if isinstance(layout, IntegerPanels):
                        subblock = _packed_subblock(layout, panel, step, lane, lanes)
                        add_subblock(sums, _records(shape, x, rows, step), subblock, prefetcher)
                    else:
                        prefetcher.advance()
                        column = widen(panel.cast(layout.type).load(lane + step * PANEL, lanes))
                        add_outer_product(
                            sums, x.cast(f32) + step, shape.x_stride // f32.size, column
                        )


def _turns(steps: Value, turn: Index) -> Iterator[tuple[Value, Index]]:
    """Loop over turns of `turn` steps, with each one's first step and number of steps."""
    first = Var(0)
    with while_(lambda: first < steps):
        yield first.get(), turn if isinstance(turn, int) else minimum(steps - first, turn)
        first += turn


def _records(shape: MatmulShape, x: Pointer, rows: int, step: Value) -> list[Pointer]:
    """Each row's block of int8 activations for a step."""
    record = x + step * shape.panels.activations.block_bytes
    return [record + row * shape.x_stride for row in range(rows)]


def _packed_subblock(
    layout: IntegerPanels, panel: Pointer, step: Value, lane: Value, lanes: int
) -> PackedSubblock:
    block = panel + step // layout.subblocks * layout.block_bytes
    return PackedSubblock(Strip(layout, block, lane, lanes), step % layout.subblocks)


def _unpacked_subblock(
    layout: IntegerPanels, unpacked: Pointer, steps: Value, step: Value, lane: Value
) -> UnpackedSubblock:
    """An unpacked chunk lies as [strip][step], so that a pass reads straight on."""
    lanes = target().integer_tile.columns
    start = unpacked + (lane * steps + step * lanes) * unpacked_lane_bytes(layout)
    return UnpackedSubblock(layout, start, lanes)


@subroutine
def _unpack(shape: MatmulShape, steps: Value, chunk: Pointer, out: Pointer) -> None:
    layout = shape.panels
    assert isinstance(layout, IntegerPanels)
    lanes = target().integer_tile.columns
    for step in loop(steps):
        for lane in loop(0, PANEL, lanes):
            packed = _packed_subblock(layout, chunk, step, lane, lanes)
            _unpacked_subblock(layout, out, steps, step, lane).fill(packed)


def _make_unpacked_passes(
    shape: MatmulShape, chunk: _Chunk, unpacked: Pointer, rows: Value, passes: Value, out: Pointer
) -> None:
    """Add a chunk's terms to all rows of `out`, from its unpacked copy."""
    most = shape.register_tile.rows
    # With so many passes none is small, so small ones need no code.
    fewest = (most * (MIN_PASSES_TO_UNPACK - 1) + 1) // MIN_PASSES_TO_UNPACK
    for number, row, pass_rows in _passes(rows, passes, range(fewest, most + 1)):
        x = chunk.x + row * shape.x_stride
        prefetch_from = chunk.share_of_next(number, passes)
        own_out = out + row * PANEL
        _unpacked_pass(shape, pass_rows, chunk.steps, x, unpacked, own_out, prefetch_from, passes)


@subroutine
def _unpacked_pass(
    shape: MatmulShape,
    rows: int,
    steps: Value,
    x: Pointer,
    unpacked: Pointer,
    out: Pointer,
    prefetch_from: Pointer,
    passes: Value,
) -> None:
    """One pass: out[row][lane] += x[row] . unpacked[lane], over `steps` steps of K."""
    layout = shape.panels
    assert isinstance(layout, IntegerPanels)
    tile = Tile(rows, shape.register_tile.columns)
    runs = passes * (PANEL // tile.columns)
    prefetcher = Prefetcher(
        prefetch_from, runs, shape.step_bytes, MIN_PASSES_TO_UNPACK, is_reused=True
    )
    in_memory = lacks_registers(rows, tile.columns)
    for lane, sums in strips(tile, rows, out, PANEL, resume=True, in_memory=in_memory):
        for step in loop(steps):
            subblock = _unpacked_subblock(layout, unpacked, steps, step, lane)
            add_subblock(sums, _records(shape, x, rows, step), subblock, prefetcher)


def _make_amx_passes(
    shape: MatmulShape, frame: Frame, chunk: _Chunk, unpacked: Pointer, rows: Value, out: Pointer
) -> None:
    """Add a chunk's terms to all rows of `out`, from its unpacked copy, with AMX."""
    layout = shape.panels
    assert isinstance(layout, IntegerPanels)
    scratch = frame.scratch(u8, amx.SCRATCH_BYTES)
    passes = ceil_divide(rows, amx.ROWS)
    for number in loop(passes):
        row = number * amx.ROWS
        amx.make_pass(
            layout,
            shape.x_stride,
            minimum(rows - row, amx.ROWS),
            chunk.steps,
            chunk.x + row * shape.x_stride,
            unpacked,
            out + row * PANEL,
            chunk.share_of_next(number, passes),
            passes,
            scratch,
        )
