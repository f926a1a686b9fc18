"""What every op's lowering works with: the buffers requested so far, and fusion into formulas."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.jobs import Buffer, Job, Operand
from stretto.backends.cpu.kernels import formula
from stretto.backends.cpu.kernels.matmul import MatmulShape
from stretto.backends.cpu.tables import StepTables
from stretto.backends.layout.activations import BLOCK, FLOATS, RowLayout, blocks_in
from stretto.backends.layout.panels import panels_for
from stretto.formats.model_file import Tensor
from stretto.graph import ops
from stretto.graph.adapters import LowRankLinear
from stretto.graph.encoding import ColumnLinear
from stretto.graph.ops import Op
from stretto.graph.program import Graph
from stretto.graph.step import Limits
from stretto.jit.kernel import Kernel
from stretto.jit.primitives import CACHE_LINE, has_word_dot
from stretto.jit.targets import Target

Arguments: TypeAlias = dict[str, Operand]

_MEMORY_PAGE = 4096  # bytes


def padded(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """A copy whose rows are filled up with zeros to whole blocks, which kernels read."""
    margins = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % BLOCK)]
    return np.pad(np.ascontiguousarray(values, np.float32), margins)


def whole_lines(size: int) -> int:
    """A number of bytes, rounded up to whole cache lines."""
    return size + -size % CACHE_LINE


def lay_out_pages(layer_bytes: Sequence[int], pages: int) -> tuple[Buffer, list[Buffer]]:
    """One pool for the layers that share page numbers, and each layer's part of its first page."""
    *offsets, size = accumulate(layer_bytes, initial=0)
    # An odd number of memory pages, or else a head's pages would share cache sets.
    stride = (-(-size // _MEMORY_PAGE) | 1) * _MEMORY_PAGE
    pool = Buffer(pages * stride, lasting=True)
    return pool, [pool.part(offset) for offset in offsets]


def load_term(
    rows: Operand,
    stride: int,
    arguments: Arguments,
    *,
    is_scalar: bool = False,
    by_expert: bool = False,
) -> formula.Load:
    """A formula's term that reads f32 rows. It adds what the kernel needs to `arguments`."""
    name = str(len(arguments))
    arguments |= {name: rows, f"stride{name}": stride}
    return formula.Load(name, is_scalar, by_expert)


def matmul_term(
    x: Buffer, weights: Operand, shape: MatmulShape, arguments: Arguments, panels_per_head: int = 0
) -> formula.Matmul:
    """A formula's term that multiplies. It adds what the kernel needs to `arguments`."""
    name = str(len(arguments))
    arguments |= {f"x{name}": x, f"w{name}": weights}
    return formula.Matmul(name, shape, panels_per_head)


class Builder:
    """The state of one graph's lowering, and the ways to make its commonest jobs."""

    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        tables: StepTables,
        target: Target,
        workers: formula.Workers,
    ) -> None:
        self.limits = limits
        self.tables = tables
        self.target = target
        self.workers = workers
        # For each op, the layouts in which its consumers have requested it, with their buffers.
        self.requested: dict[Op, dict[RowLayout, Buffer]] = defaultdict(dict)
        self.consumers = Counter(each for op in graph.ops for each in op.inputs)
        self.commit_jobs: list[Job] = []  # They make the accepted paths of draft trees permanent.
        # The graph's inputs and outputs, which the host writes and reads.
        self.io_buffers = {
            op: self.buffer(op, lasting=True)
            for op in (*graph.inputs.values(), *graph.host_rows, *graph.outputs.values())
        }

    def max_rows(self, op: Op) -> int:
        return self.limits.logits_rows if op.only_logits_rows else self.limits.rows

    def row_count(self, op: Op, group: int = 1) -> NDArray[np.int64]:
        """A counter that will hold how many rows the op has in a step, or how many groups."""
        return self.tables.row_count(only_logits_rows=op.only_logits_rows, group=group)

    def every_row(self) -> NDArray[np.int32]:
        """Indices that gather each row as it is."""
        return np.arange(self.limits.rows, dtype=np.int32)

    def buffer(self, op: Op, layout: RowLayout = FLOATS, *, lasting: bool = False) -> Buffer:
        """Request the op's result in a layout, and return the buffer that will hold it."""
        size = self.max_rows(op) * layout.stride(op.width)
        return self.requested[op].setdefault(layout, Buffer(size, lasting))

    def matmul_shape(self, weights: Tensor, heads: int = 1) -> MatmulShape:
        return MatmulShape(panels_for(weights.format, self.target), weights.columns, heads)

    def multiplies_words(self, op: Op) -> bool:
        """Whether the op is a matmul for `kernels/word_matmul.py`, which no formula can fuse."""
        if not (isinstance(op, ops.Linear) and op.allows_integers):
            return False
        return op.weight.format.name in ("F16", "BF16") and has_word_dot(self.target)

    def row_job(self, op: Op, layout: RowLayout, kernel: Kernel, **arguments: Operand) -> Job:
        """A job with a tile for each row, which writes the op's result to its argument `out`."""
        out = self.buffer(op, layout)
        return Job(kernel, {**arguments, "out": out}, out, self.row_count(op))

    def formula_job(
        self, op: Op, term: formula.Term, layout: RowLayout, arguments: Arguments
    ) -> Job:
        """A job that evaluates `term` as the op's result."""
        return self.formula_job_into(self.buffer(op, layout), op, op.width, term, layout, arguments)

    def formula_job_into(
        self,
        out: Buffer,
        op: Op,
        width: int,
        term: formula.Term,
        layout: RowLayout,
        arguments: Arguments,
    ) -> Job:
        """A job that evaluates `width` columns of `term` into `out`, for each of the op's rows."""
        blocks = blocks_in(width)
        arguments = {
            **arguments,
            "out": out,
            "stride": layout.stride(width),
            **formula.tiling(term, blocks, self.workers, self.target),
            "rows": self.row_count(op),
        }
        units = self.row_count(op, formula.ROWS_PER_TILE)
        return Job(formula.Formula(term, layout), arguments, out, units, blocks)

    def term(self, op: Op, arguments: Arguments) -> formula.Term:
        """`op` as a formula, with every input that nobody else reads fused into it."""
        if isinstance(op, ops.Linear):
            shape = self.matmul_shape(op.weight)
            x = self.buffer(op.x, shape.panels.activations)
            matmul = matmul_term(x, op.weight, shape, arguments)
            if isinstance(op, LowRankLinear):
                return self._with_adapters(op, matmul, arguments)
            return matmul
        if isinstance(op, ColumnLinear):
            return self._column_terms(op, arguments)
        assert isinstance(op, ops.Elementwise)
        operands = (self._operand(op, each, arguments) for each in (op.x, op.y) if each is not None)
        return formula.Apply(op.function, tuple(operands))

    def _with_adapters(
        self, op: LowRankLinear, matmul: formula.Matmul, arguments: Arguments
    ) -> formula.Term:
        name = matmul.name
        arguments |= {
            f"shrunk{name}": self.buffer(op.shrunk),
            f"shrunk{name}_stride": FLOATS.stride(op.shrunk.width),
            f"first{name}": op.first,
            f"rank{name}": op.up.columns,
            f"up{name}": op.up,
        }
        return replace(matmul, has_adapters=True)

    def _column_terms(self, op: ColumnLinear, arguments: Arguments) -> formula.Term:
        x = load_term(self.buffer(op.x), FLOATS.stride(op.x.width), arguments, is_scalar=True)
        total: formula.Term | None = None
        for column, factors in zip(op.columns, op.factors, strict=True):
            value = replace(x, column=column, is_cached=True)
            weights = replace(load_term(padded(factors), 0, arguments), is_cached=True)
            product = formula.Apply("multiply", (value, weights))
            total = product if total is None else formula.Apply("add", (total, product))
        assert total is not None
        return total

    def _operand(self, consumer: Op, value: ops.Operand, arguments: Arguments) -> formula.Term:
        if isinstance(value, np.ndarray):
            return load_term(padded(value), 0, arguments)
        if not isinstance(value, Op):
            return value
        is_private = self.consumers[value] == 1 and value not in self.io_buffers
        is_fusable = isinstance(value, ops.Linear | ops.Elementwise | ColumnLinear)
        is_fusable &= not self.multiplies_words(value)
        if is_private and is_fusable and value.width == consumer.width:
            return self.term(value, arguments)
        is_scalar = value.width < consumer.width
        stride = FLOATS.stride(value.width)
        return load_term(self.buffer(value), stride, arguments, is_scalar=is_scalar)
