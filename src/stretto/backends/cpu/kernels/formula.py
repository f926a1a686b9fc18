"""The fused kernel for matmuls and the elementwise ops that follow them.

A formula is a tree of terms. `residual + down(x)` is one formula, and so is
`silu(gate(x)) * up(x)` with the quantisation of its result. A tile runs each matmul of the tree
into scratch memory, and then evaluates the rest as an epilogue, one row at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import TypeAlias

from stretto.backends.cpu.kernels.adapters import Expansion
from stretto.backends.cpu.kernels.functions import FUNCTIONS
from stretto.backends.cpu.kernels.matmul import (
    MAX_STREAMED_ROWS,
    MatmulShape,
    Streams,
    matmul_panels,
)
from stretto.backends.layout.activations import BLOCK, FLOATS, RowLayout
from stretto.backends.layout.panels import PANEL
from stretto.jit.flow import loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, minimum
from stretto.jit.pool import ThreadPool
from stretto.jit.primitives import prefetch
from stretto.jit.targets import Target
from stretto.jit.values import Index, Pointer, Value, constant, f32, i32, i64, select

ROWS_PER_TILE = 192  # whose activations stay in the L2 cache while panels stream by
# On more threads than this, each gets as many tiles, so that a slow core can be relieved of some.
_SPARE_TILES = 4
_ROWS_AHEAD = 8  # The epilogue touches a little of each row, so it prefetches the rows to come.


class BatchField(IntEnum):
    """Offsets in the record of a batch: consecutive sorted rows that go to one expert."""

    FIRST_ROW = 0
    ROWS = auto()
    EXPERT = auto()
    SLOT = auto()  # where the expert's weights lie
    SIZE = auto()


@dataclass(frozen=True)
class Matmul:
    """The activations in the argument `x{name}` times the panels in `w{name}`."""

    name: str
    shape: MatmulShape
    panels_per_head: int = 0  # if not 0, each head of x has so many panels of its own
    has_adapters: bool = False  # whether an `Expansion` of the same name adds to it


@dataclass(frozen=True)
class Load:
    """The f32 rows in the argument `name`, `stride{name}` bytes apart; 0 repeats one row."""

    name: str
    is_scalar: bool = False  # whether a row's first value stands in every column
    by_expert: bool = False  # whether each expert has one row
    column: int = 0  # which value of a row is the scalar, if not the first
    is_cached: bool = False  # whether it stays in the CPU's cache, and so needs no prefetch


@dataclass(frozen=True)
class Apply:
    """One of `FUNCTIONS`, applied elementwise."""

    function: str
    operands: tuple["Term", ...]


Term: TypeAlias = Matmul | Load | Apply | float


def _leaves(term: Term) -> Iterator[Term]:
    if isinstance(term, Apply):
        for operand in term.operands:
            yield from _leaves(operand)
    else:
        yield term


@dataclass(frozen=True)
class Workers:
    """Who will run a job."""

    threads: int
    shares: int  # into which tiles are dealt; a thread on an efficiency core gets none

    @staticmethod
    def of(pool: ThreadPool) -> "Workers":
        return Workers(pool.threads, len(pool.owners))


ONE_WORKER = Workers(threads=1, shares=1)


def tiling(term: Term, blocks: int, workers: Workers, target: Target) -> dict[str, int]:
    """The arguments that tell a `Formula` how its blocks of columns are dealt to tiles."""
    matmuls = [leaf for leaf in _leaves(term) if isinstance(leaf, Matmul)]
    # An efficiency core that took a tile of several panels would hold up the others.
    can_stream = matmuls and workers.threads == workers.shares
    streams = min(target.streams, ROWS_PER_TILE // MAX_STREAMED_ROWS)  # The scratch holds those.
    if not can_stream or any(matmul.panels_per_head for matmul in matmuls):
        streams = 1
    tiles = -(-blocks // (streams * workers.shares))
    if workers.threads > _SPARE_TILES:
        tiles = max(tiles, _SPARE_TILES)
    return {"blocks": blocks, "shares": workers.shares, "streamed_tiles": tiles}


@dataclass(frozen=True)
class _Rows:
    """The rows of a tile."""

    first: Value
    count: Value
    expert: Index = 0
    weights_offset: Index = 0  # of that expert's slot


@dataclass(frozen=True)
class Formula:
    """A tile computes one block of 32 output columns for up to `ROWS_PER_TILE` rows.

    With few rows, only `streamed_tiles` of the tiles in each worker's share do any work, evenly
    spaced among the others. The n-th of those computes the share's blocks n, n + streamed_tiles,
    and so on, all at once. So the worker goes straight on in each of its streams of weights.
    """

    term: Term
    out_layout: RowLayout
    is_batched: bool = False  # whether the rows come in batches, each for one expert

    def trace(self, tile: Value, frame: Frame) -> None:
        blocks = frame.integer("blocks")
        rows = self._rows(frame, tile // blocks)
        shares = frame.integer("shares")
        block = tile % blocks
        share = block * shares // blocks
        low, high = (ceil_divide(blocks * n, shares) for n in (share, share + 1))
        size = high - low
        tiles = minimum(frame.integer("streamed_tiles"), size)
        tiles = select(rows.count > MAX_STREAMED_ROWS, size, tiles)
        spread = (block - low) * tiles
        with when(spread % size < tiles):
            first_block = low + spread // size
            count = ceil_divide(high - first_block, tiles)
            for number in loop(count):
                for row in loop(minimum(rows.count, _ROWS_AHEAD)):
                    self._prefetch_loads(frame, rows, row, first_block + number * tiles)
            results = {
                leaf: _multiply(leaf, frame, rows, first_block, count, tiles)
                for leaf in _leaves(self.term)
                if isinstance(leaf, Matmul)
            }
            for number in loop(count):
                own = {leaf: at + number * rows.count * PANEL for leaf, at in results.items()}
                self._epilogue(frame, rows, first_block + number * tiles, own)

    def _rows(self, frame: Frame, unit: Value) -> _Rows:
        if not self.is_batched:
            first = unit * ROWS_PER_TILE
            return _Rows(first, minimum(frame.count("rows") - first, ROWS_PER_TILE))
        batch = frame.pointer("batches", i32) + unit * BatchField.SIZE
        return _Rows(
            first=batch[BatchField.FIRST_ROW].to(i64),
            count=batch[BatchField.ROWS].to(i64),
            expert=batch[BatchField.EXPERT].to(i64),
            weights_offset=batch[BatchField.SLOT].to(i64) * frame.integer("slot_bytes"),
        )

    def _prefetch_loads(self, frame: Frame, rows: _Rows, row: Value, block: Value) -> None:
        for leaf in _leaves(self.term):
            if isinstance(leaf, Load) and not leaf.is_cached:
                prefetch(_address(leaf, frame, rows, row, block), FLOATS.block_bytes)

    def _epilogue(
        self, frame: Frame, rows: _Rows, block: Value, results: dict[Matmul, Pointer]
    ) -> None:
        """Evaluate and write one block of each row. `results` has each matmul's [row][lane]."""

        def evaluate(term: Term, row: Value) -> Value:
            """The term's 32 values for a row of the tile."""
            match term:
                case Apply(function, operands):
                    return FUNCTIONS[function](*(evaluate(each, row) for each in operands))
                case Matmul():
                    result = results[term].load(row * PANEL, PANEL)
                    if term.has_adapters:
                        return Expansion(frame, term.name, block).added_to(result, rows.first + row)
                    return result
                case Load():
                    lanes = 1 if term.is_scalar else BLOCK
                    return _address(term, frame, rows, row, block).load(0, lanes)
            return constant(term, f32)

        out_stride = frame.integer("stride")
        out = frame.pointer("out") + rows.first * out_stride
        block_bytes = self.out_layout.block_bytes
        for row in loop(rows.count):
            later = row + _ROWS_AHEAD
            with when(later < rows.count):
                self._prefetch_loads(frame, rows, later, block)
                prefetch(out + (later * out_stride + block * block_bytes), block_bytes)
            self.out_layout.write(out + row * out_stride, block, evaluate(self.term, row))


def _address(load: Load, frame: Frame, rows: _Rows, row: Value, block: Value) -> Pointer:
    """Where a row of the tile has its values of a block."""
    number = rows.expert if load.by_expert else rows.first + row
    start = (frame.pointer(load.name) + frame.integer(f"stride{load.name}") * number).cast(f32)
    return start + load.column if load.is_scalar else start + block * BLOCK


def _multiply(
    matmul: Matmul, frame: Frame, rows: _Rows, first_block: Value, count: Value, spacing: Value
) -> Pointer:
    """Run a matmul for `count` blocks that lie `spacing` apart, into scratch memory."""
    shape = matmul.shape
    x = frame.pointer(f"x{matmul.name}") + rows.first * shape.x_stride
    if matmul.panels_per_head:
        x += first_block // matmul.panels_per_head * (shape.blocks * shape.x_block_bytes)
    first = frame.pointer(f"w{matmul.name}") + rows.weights_offset + first_block * shape.panel_bytes
    if matmul.has_adapters:
        for number in loop(count):
            Expansion(frame, matmul.name, first_block + number * spacing).prefetch(rows.first)
    result = frame.scratch(f32, ROWS_PER_TILE * PANEL)
    panels = Streams(first, count, spacing * shape.panel_bytes)
    matmul_panels(shape, frame, x, panels, rows.count, result)
    return result
