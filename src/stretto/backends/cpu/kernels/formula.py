"""The kernel for matrix products and everything value-by-value that follows them.

`residual + down(x)` is one formula, and so is `silu(gate(x)) * up(x)` with its quantisation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import TypeAlias, cast

from stretto.backends.cpu.forms import BLOCK, Form
from stretto.backends.cpu.kernels.functions import FUNCTIONS
from stretto.backends.cpu.kernels.products import Product, multiply, open_panel, strip_width
from stretto.backends.cpu.panels import PANEL
from stretto.jit.flow import cases, loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, minimum
from stretto.jit.module import target
from stretto.jit.primitives import prefetch
from stretto.jit.values import Index, Pointer, Value, Var, constant, f32, i32, i64, select, u8

ROWS_PER_TILE = 192  # whose activations stay in the second-level cache while panels stream by
PASSES_WORTH_OPENING = 8  # over a panel, before unpacking it once is quicker
PREFETCH_DISTANCE = 6144  # bytes: what one core streams while a miss is served


class Batch(IntEnum):
    """Consecutive rows that go to one expert."""

    FIRST = 0
    ROWS = auto()
    EXPERT = auto()
    SLOT = auto()  # where its weights lie
    SIZE = auto()


@dataclass(frozen=True)
class Times:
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


Term: TypeAlias = Times | Load | Apply | float


def _leaves(term: Term) -> Iterator[Term]:
    if isinstance(term, Apply):
        for operand in term.operands:
            yield from _leaves(operand)
    else:
        yield term


class _Multiplier:
    """One product within a tile, which takes `passes` passes of up to `most` rows."""

    def __init__(
        self, times: Times, frame: Frame, slot: Index, block: Value, most: int, passes: Value
    ) -> None:
        self._product, self._most, self._passes = times.product, most, passes
        self._x = frame.pointer(f"x{times.name}")
        if times.head_blocks:
            self._x += block // times.head_blocks * self._product.head_bytes
        self._panel = frame.pointer(f"w{times.name}") + slot + block * self._product.panel_bytes
        self.results = frame.scratch(f32, most * PANEL)
        self._opened = frame.scratch(u8, self._product.open_bytes)
        self._opens = passes >= PASSES_WORTH_OPENING
        if self._product.open_bytes:
            with when(self._opens):
                open_panel(self._product, self._panel, self._opened)

    def run(self, row: Value, count: Value, number: Value) -> None:
        product, most, passes = self._product, self._most, self._passes

        def run_with(product: Product, panel: Pointer, least: int) -> None:
            for height in cases(count, range(least, most + 1)):
                # One pass follows the stream closely. Several share fetching the next panel.
                reads = passes * (PANEL // strip_width(product.tile(target()), height))
                share = product.panel_bytes + product.panel_bytes * number // passes
                ahead = self._panel + select(reads > 1, share, PREFETCH_DISTANCE)
                multiply(
                    product,
                    height,
                    self._x + row * product.stride,
                    panel,
                    self.results,
                    ahead,
                    reads,
                )

        if not product.open_bytes:
            run_with(product, self._panel, 1)
            return
        with when(self._opens):  # Passes are of even heights, so none is much lower than `most`.
            least = (most * (PASSES_WORTH_OPENING - 1) + 1) // PASSES_WORTH_OPENING
            run_with(replace(product, is_open=True), self._opened, least)
        with when(~self._opens):
            run_with(product, self._panel, 1)


@dataclass(frozen=True)
class Formula:
    """A tile is one block of columns for up to `ROWS_PER_TILE` rows."""

    term: Term
    form: Form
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
        products = [leaf for leaf in _leaves(self.term) if isinstance(leaf, Times)]
        most = min((each.product.tile(target()).rows for each in products), default=ROWS_PER_TILE)
        passes, row = ceil_divide(rows, most), Var(first)
        multipliers = {p: _Multiplier(p, frame, slot, block, most, passes) for p in products}
        out, stride = frame.pointer("out"), frame.integer("stride")

        def address(load: Load, row: Value) -> Pointer:
            offset = (expert if load.by_expert else row) * frame.integer(f"stride{load.name}")
            start = (frame.pointer(load.name) + offset).cast(f32)
            return start if load.is_scalar else start + block * BLOCK

        def evaluate(term: Term, row: Value, offset: Value) -> Value:
            match term:
                case Apply(function, operands):
                    return FUNCTIONS[function](*(evaluate(t, row, offset) for t in operands))
                case Times():
                    return multipliers[term].results.load(offset * PANEL, PANEL)
                case Load():
                    return address(term, row + offset).load(0, 1 if term.is_scalar else BLOCK)
            return constant(term, f32)

        for number in loop(passes):
            count = ceil_divide(first + rows - row, passes - number)
            for offset in loop(count):
                for leaf in _leaves(self.term):
                    if isinstance(leaf, Load):
                        prefetch(address(leaf, row + offset), 4 * BLOCK)
            for multiplier in multipliers.values():
                multiplier.run(row.get(), count, number)
            for offset in loop(count):
                values = evaluate(self.term, row.get(), offset)
                self.form.write(out + (row + offset) * stride, block, values)
            row += count
