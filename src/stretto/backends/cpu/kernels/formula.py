"""The kernel for matrix products and everything value-by-value that follows them.

`residual + down(x)` is one formula, and so is `silu(gate(x)) * up(x)` with its quantisation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import TypeAlias, cast

from stretto.backends.cpu.kernels.functions import FUNCTIONS
from stretto.backends.cpu.kernels.matmul import (
    PASSES_WORTH_OPENING,
    Product,
    multiply,
    open_panel,
    strip_width,
)
from stretto.backends.layout.activations import BLOCK, RowLayout
from stretto.backends.layout.panels import PANEL
from stretto.jit.flow import cases, loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, minimum
from stretto.jit.module import target
from stretto.jit.primitives import prefetch
from stretto.jit.values import Index, Pointer, Value, Var, constant, f32, i32, i64, select, u8

ROWS_PER_TILE = 192  # whose activations stay in the second-level cache while panels stream by
STRETCH_BYTES = 100 << 10  # of a panel, to stay in that cache while activations stream by
_ROWS_AHEAD = 8
_BLOCKS_AHEAD = 4  # further where strips take turns, since the first needs a whole block at once


class Batch(IntEnum):
    """Consecutive rows that go to one expert."""

    FIRST = 0
    ROWS = auto()
    EXPERT = auto()
    SLOT = auto()  # where its weights lie
    SIZE = auto()


@dataclass(frozen=True)
class Matmul:
    """The argument `x{name}` times the panels `w{name}`."""

    name: str
    product: Product
    head_blocks: int = 0  # if not 0, so many panels in turn multiply each head of x


@dataclass(frozen=True)
class Load:
    """The f32 rows `name`, which lie `stride{name}` bytes apart; 0 repeats one row."""

    name: str
    is_scalar: bool = False  # whether a row's first value stands in every column
    by_expert: bool = False  # whether each expert has one row


@dataclass(frozen=True)
class Apply:
    function: str
    operands: tuple["Term", ...]


Term: TypeAlias = Matmul | Load | Apply | float


def _leaves(term: Term) -> Iterator[Term]:
    if isinstance(term, Apply):
        for operand in term.operands:
            yield from _leaves(operand)
    else:
        yield term


def _multiply(
    product: Product, frame: Frame, x: Pointer, panel: Pointer, rows: Value, out: Pointer
) -> None:
    """In passes over a few rows each. Several share a stretch of the panel while it is cached."""
    tile, size = product.tile(target()), product.panel_bytes // product.blocks
    stretches = -(-product.blocks * (product.open_bytes or size) // STRETCH_BYTES)
    most, passes = -(-product.blocks // stretches), ceil_divide(rows, tile.rows)
    opened, opens = frame.scratch(u8, most * product.open_bytes), passes >= PASSES_WORTH_OPENING
    step = select(passes > 1, constant(most, i64), product.blocks)

    def run(product: Product, source: Pointer, least: int) -> None:
        row = Var(0)
        for number in loop(passes):
            count = ceil_divide(rows - row, passes - number)
            for height in cases(count, range(least, tile.rows + 1)):
                # One pass follows the stream closely. Several share fetching the next stretch.
                turns = PANEL // strip_width(tile, height)
                reads = passes * turns
                sweeps = passes if product.goes_by_blocks(height) else reads
                lead = target().prefetch_distance + (turns > 1) * _BLOCKS_AHEAD * size
                share = blocks * size + blocks * size * number // passes
                ahead = packed + select(sweeps > 1, share, lead)
                own = x + (row * product.stride + first * product.x_bytes)
                multiply(product, height, blocks, own, source, out + row * PANEL, ahead, reads)
            row += count

    for row in loop(rows):
        out[row * PANEL] = constant(0, f32, PANEL)
    for stretch in loop(ceil_divide(constant(product.blocks, i64), step)):
        first = stretch * step
        blocks, packed = minimum(product.blocks - first, step), panel + first * size
        if not product.open_bytes:
            run(product, packed, 1)
            continue
        with when(opens):  # Passes are of even heights, so none is much lower than a full one.
            open_panel(product, blocks, packed, opened)
            least = (tile.rows * (PASSES_WORTH_OPENING - 1) + 1) // PASSES_WORTH_OPENING
            run(replace(product, is_open=True), opened, least)
        with when(~opens):
            run(product, packed, 1)


@dataclass(frozen=True)
class Formula:
    """A tile is one block of columns for up to `ROWS_PER_TILE` rows."""

    term: Term
    form: RowLayout
    is_batched: bool = False  # whether the rows come as a list of `Batch`

    def trace(self, tile: Value, frame: Frame) -> None:
        blocks = frame.integer("blocks")
        block, slot = tile % blocks, cast(Index, 0)
        if self.is_batched:
            batch = frame.pointer("batches", i32) + tile // blocks * Batch.SIZE
            first, rows, expert, slot = (batch[field].to(i64) for field in range(Batch.SIZE))
            slot *= frame.integer("slot_bytes")
        else:
            first = tile // blocks * ROWS_PER_TILE
            rows = minimum(frame.count("rows") - first, ROWS_PER_TILE)
        out, stride = frame.pointer("out"), frame.integer("stride")

        def address(load: Load, row: Value) -> Pointer:
            offset = (expert if load.by_expert else row) * frame.integer(f"stride{load.name}")
            start = (frame.pointer(load.name) + offset).cast(f32)
            return start if load.is_scalar else start + block * BLOCK

        def evaluate(term: Term, offset: Value) -> Value:
            match term:
                case Apply(function, operands):
                    return FUNCTIONS[function](*(evaluate(each, offset) for each in operands))
                case Matmul():
                    return results[term].load(offset * PANEL, PANEL)
                case Load():
                    return address(term, first + offset).load(0, 1 if term.is_scalar else BLOCK)
            return constant(term, f32)

        def prefetch_loads(offset: Value) -> None:
            for leaf in _leaves(self.term):
                if isinstance(leaf, Load):
                    prefetch(address(leaf, first + offset), 4 * BLOCK)

        for offset in loop(minimum(rows, _ROWS_AHEAD)):
            prefetch_loads(offset)
        results = {}
        for times in (leaf for leaf in _leaves(self.term) if isinstance(leaf, Matmul)):
            product = times.product
            x = frame.pointer(f"x{times.name}") + first * product.stride
            if times.head_blocks:
                x += block // times.head_blocks * (product.blocks * product.x_bytes)
            panel = frame.pointer(f"w{times.name}") + slot + block * product.panel_bytes
            results[times] = frame.scratch(f32, ROWS_PER_TILE * PANEL)
            _multiply(product, frame, x, panel, rows, results[times])
        for offset in loop(rows):
            prefetch_loads(offset + _ROWS_AHEAD)
            prefetch(
                out + (first + offset + _ROWS_AHEAD) * stride + block * self.form.block_bytes,
                self.form.block_bytes,
            )
            self.form.write(out + (first + offset) * stride, block, evaluate(self.term, offset))
