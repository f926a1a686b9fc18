"""What every op's lowering works with: the buffers asked for so far, and formulas."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.jobs import Buffer, Job, Operand
from stretto.backends.cpu.kernels import formula
from stretto.backends.cpu.kernels.matmul import Product
from stretto.backends.cpu.tables import StepTables
from stretto.backends.layout.activations import BLOCK, FLOATS, RowLayout, blocks_in
from stretto.backends.layout.panels import panels_for
from stretto.graph import ops
from stretto.graph.ops import Op
from stretto.graph.program import Graph
from stretto.graph.step import Limits
from stretto.jit.kernel import Kernel
from stretto.jit.targets import Target

Arguments = dict[str, Operand]


def padded(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each row up to the end of its last block."""
    margins = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % BLOCK)]
    return np.pad(np.ascontiguousarray(values, np.float32), margins)


def lay_out_pages(sizes: Sequence[int], pages: int) -> tuple[Buffer, list[Buffer]]:
    """One buffer for the layers that share page numbers, and each layer's place in it."""
    offsets = [0, *accumulate(sizes)]
    stride = (-(-offsets[-1] // 4096) | 1) * 4096  # odd, or a head's pages would share cache sets
    whole = Buffer(pages * stride, lasting=True)
    return whole, [Buffer(0, lasting=True, within=(whole, offset)) for offset in offsets[:-1]]


def load(rows: Operand, stride: int, arguments: Arguments, **kind: bool) -> formula.Load:
    name = str(len(arguments))
    arguments |= {name: rows, f"stride{name}": stride}
    return formula.Load(name, **kind)


def times(
    x: Buffer, panels: Operand, product: Product, arguments: Arguments, head_blocks: int = 0
) -> formula.Matmul:
    name = str(len(arguments))
    arguments |= {f"x{name}": x, f"w{name}": panels}
    return formula.Matmul(name, product, head_blocks)


class Builder:
    def __init__(self, graph: Graph, limits: Limits, tables: StepTables, target: Target) -> None:
        self.limits, self.tables, self.target = limits, tables, target
        self.wishes: dict[Op, dict[RowLayout, Buffer]] = defaultdict(dict)
        self.readers = Counter(each for op in graph.ops for each in op.inputs)
        self.keeping: list[Job] = []  # what makes the kept paths of trees last
        # What the caller reads and writes.
        self.ends = {
            op: self.buffer(op, lasting=True)
            for op in (*graph.inputs.values(), *graph.outputs.values())
        }

    def most_rows(self, op: Op) -> int:
        return self.limits.logits_rows if op.only_logits_rows else self.limits.rows

    def buffer(self, op: Op, form: RowLayout = FLOATS, *, lasting: bool = False) -> Buffer:
        """Ask for `op` in this form."""
        size = self.most_rows(op) * form.stride(op.width)
        return self.wishes[op].setdefault(form, Buffer(size, lasting))

    def by_row(self, op: Op, form: RowLayout, kernel: Kernel, **arguments: Operand) -> Job:
        out = self.buffer(op, form)
        return Job(kernel, {**arguments, "out": out}, out, self.tables.count(op.only_logits_rows))

    def evaluate(self, op: Op, term: formula.Term, form: RowLayout, arguments: Arguments) -> Job:
        return self.evaluate_into(self.buffer(op, form), op, op.width, term, form, arguments)

    def evaluate_into(
        self,
        out: Buffer,
        op: Op,
        width: int,
        term: formula.Term,
        form: RowLayout,
        arguments: Arguments,
    ) -> Job:
        blocks = blocks_in(width)
        arguments = arguments | {"out": out, "stride": form.stride(width), "blocks": blocks}
        arguments["rows"] = self.tables.count(op.only_logits_rows)
        units = self.tables.count(op.only_logits_rows, formula.ROWS_PER_TILE)
        return Job(formula.Formula(term, form), arguments, out, units, blocks)

    def term(self, op: Op, arguments: Arguments) -> formula.Term:
        """`op` as a formula, with every input that nobody else reads fused into it."""
        if isinstance(op, ops.Linear):
            product = Product(panels_for(op.weight.format, self.target), op.weight.columns)
            return times(
                self.buffer(op.x, product.layout.activations), op.weight, product, arguments
            )
        assert isinstance(op, ops.Elementwise)
        operands = (self._operand(op, each, arguments) for each in (op.x, op.y) if each is not None)
        return formula.Apply(op.function, tuple(operands))

    def _operand(self, of: Op, value: ops.Operand, arguments: Arguments) -> formula.Term:
        if isinstance(value, np.ndarray):
            return load(padded(value), 0, arguments)
        if not isinstance(value, Op):
            return value
        is_private = self.readers[value] == 1 and value not in self.ends
        if (
            isinstance(value, ops.Linear | ops.Elementwise)
            and is_private
            and value.width == of.width
        ):
            return self.term(value, arguments)
        stride = FLOATS.stride(value.width)
        return load(self.buffer(value), stride, arguments, is_scalar=value.width < of.width)
