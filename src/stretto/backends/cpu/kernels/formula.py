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
from stretto.backends.cpu.kernels.matmul import MatmulShape, matmul_panel
from stretto.backends.layout.activations import BLOCK, FLOATS, RowLayout
from stretto.backends.layout.panels import PANEL
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import minimum
from stretto.jit.primitives import prefetch
from stretto.jit.values import Index, Pointer, Value, constant, f32, i32, i64

ROWS_PER_TILE = 192  # whose activations stay in the L2 cache while panels stream by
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
class Formula:
    """A tile computes one block of 32 output columns for up to `ROWS_PER_TILE` rows."""

    term: Term
    out_layout: RowLayout
    is_batched: bool = False  # whether the rows come in batches, each for one expert

    def trace(self, tile: Value, frame: Frame) -> None:
        blocks = frame.integer("blocks")
        block = tile % blocks
        weights_offset: Index = 0
        if self.is_batched:
            batch = frame.pointer("batches", i32) + tile // blocks * BatchField.SIZE
            first_row = batch[BatchField.FIRST_ROW].to(i64)
            rows = batch[BatchField.ROWS].to(i64)
            expert = batch[BatchField.EXPERT].to(i64)
            weights_offset = batch[BatchField.SLOT].to(i64) * frame.integer("slot_bytes")
        else:
            first_row = tile // blocks * ROWS_PER_TILE
            rows = minimum(frame.count("rows") - first_row, ROWS_PER_TILE)
        out = frame.pointer("out")
        out_stride = frame.integer("stride")
        results: dict[Matmul, Pointer] = {}

        def address(load: Load, row: Value) -> Pointer:
            offset = (expert if load.by_expert else row) * frame.integer(f"stride{load.name}")
            start = (frame.pointer(load.name) + offset).cast(f32)
            return start + load.column if load.is_scalar else start + block * BLOCK

        def evaluate(term: Term, row: Value) -> Value:
            """The term's 32 values for a row of the tile."""
            match term:
                case Apply(function, operands):
                    return FUNCTIONS[function](*(evaluate(each, row) for each in operands))
                case Matmul():
                    result = results[term].load(row * PANEL, PANEL)
                    if term.has_adapters:
                        return Expansion(frame, term.name, block).added_to(result, first_row + row)
                    return result
                case Load():
                    return address(term, first_row + row).load(0, 1 if term.is_scalar else BLOCK)
            return constant(term, f32)

        def prefetch_loads(row: Value) -> None:
            for leaf in _leaves(self.term):
                if isinstance(leaf, Load) and not leaf.is_cached:
                    prefetch(address(leaf, first_row + row), FLOATS.block_bytes)

        for row in loop(minimum(rows, _ROWS_AHEAD)):
            prefetch_loads(row)

        for matmul in (leaf for leaf in _leaves(self.term) if isinstance(leaf, Matmul)):
            if matmul.has_adapters:
                Expansion(frame, matmul.name, block).prefetch(first_row)
            shape = matmul.shape
            x = frame.pointer(f"x{matmul.name}") + first_row * shape.x_stride
            if matmul.panels_per_head:
                x += block // matmul.panels_per_head * (shape.blocks * shape.x_block_bytes)
            panel = frame.pointer(f"w{matmul.name}") + weights_offset + block * shape.panel_bytes
            results[matmul] = frame.scratch(f32, ROWS_PER_TILE * PANEL)
            matmul_panel(shape, frame, x, panel, rows, results[matmul])

        block_bytes = self.out_layout.block_bytes
        for row in loop(rows):
            prefetch_loads(row + _ROWS_AHEAD)
            later_row = out + (first_row + row + _ROWS_AHEAD) * out_stride
            prefetch(later_row + block * block_bytes, block_bytes)
            out_row = out + (first_row + row) * out_stride
            self.out_layout.write(out_row, block, evaluate(self.term, row))
