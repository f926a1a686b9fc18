"""The kernel for matrix products and everything value-by-value that follows them.

`residual + down(x)` is one formula, and so is `silu(gate(x)) * up(x)` with its quantisation.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from stretto.backends.cpu.forms import BLOCK, Form
from stretto.backends.cpu.kernels.products import Product, multiply, strip_width
from stretto.backends.cpu.panels import PANEL
from stretto.graph.ops import GELU_CUBIC, GELU_SLOPE
from stretto.jit.flow import cases, loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, exp, minimum
from stretto.jit.module import target
from stretto.jit.primitives import prefetch
from stretto.jit.values import Pointer, Value, Var, constant, f32, select

ROWS_PER_TILE = 192  # whose activations stay in the second-level cache while panels stream by
PREFETCH_DISTANCE = 6144  # bytes: what one core streams while a miss is served

FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "tanh": lambda x: 1.0 - 2.0 / (1.0 + exp(2.0 * x)),
    "silu": lambda x: x / (1.0 + exp(-x)),
    "gelu": lambda x: x / (1.0 + exp(-2 * GELU_SLOPE * (x + GELU_CUBIC * x * x * x))),
}


@dataclass(frozen=True)
class Times:
    """The argument `x{name}` times the panels `w{name}`."""

    name: str
    product: Product


@dataclass(frozen=True)
class Load:
    """The f32 rows `name`, which lie `stride{name}` bytes apart; 0 repeats one row."""

    name: str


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


@dataclass(frozen=True)
class Formula:
    """A tile is one block of columns for up to `ROWS_PER_TILE` rows."""

    term: Term
    form: Form

    def trace(self, tile: Value, frame: Frame) -> None:
        blocks = frame.integer("blocks")
        block, first = tile % blocks, tile // blocks * ROWS_PER_TILE
        rows = minimum(frame.count("rows") - first, ROWS_PER_TILE)
        products = [leaf for leaf in _leaves(self.term) if isinstance(leaf, Times)]
        most = min((each.product.tile(target()).rows for each in products), default=ROWS_PER_TILE)
        results = {each: frame.scratch(f32, most * PANEL) for each in products}
        out, stride = frame.pointer("out"), frame.integer("stride")

        def address(load: Load, row: Value) -> Pointer:
            start = frame.pointer(load.name) + row * frame.integer(f"stride{load.name}")
            return start.cast(f32) + block * BLOCK

        def evaluate(term: Term, row: Value, offset: Value) -> Value:
            match term:
                case Apply(function, operands):
                    return FUNCTIONS[function](*(evaluate(t, row, offset) for t in operands))
                case Times():
                    return results[term].load(offset * PANEL, PANEL)
                case Load():
                    return address(term, row + offset).load(0, BLOCK)
            return constant(term, f32)

        passes, row = ceil_divide(rows, most), Var(first)
        for number in loop(passes):
            count = ceil_divide(first + rows - row, passes - number)
            for offset in loop(count):
                for leaf in _leaves(self.term):
                    if isinstance(leaf, Load):
                        prefetch(address(leaf, row + offset), 4 * BLOCK)
            for each in products:
                product = each.product
                x = frame.pointer(f"x{each.name}") + row * product.stride
                panel = frame.pointer(f"w{each.name}") + block * product.panel_bytes
                for height in cases(count, range(1, most + 1)):
                    # One pass follows the stream closely. Several share fetching the next panel.
                    reads = passes * (PANEL // strip_width(product.tile(target()), height))
                    share = product.panel_bytes + product.panel_bytes * number // passes
                    ahead = panel + select(reads > 1, share, PREFETCH_DISTANCE)
                    multiply(product, height, x, panel, results[each], ahead, reads)
            for offset in loop(count):
                values = evaluate(self.term, row.get(), offset)
                self.form.write(out + (row + offset) * stride, block, values)
            row += count
