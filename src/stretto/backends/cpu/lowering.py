"""From ops to fused jobs.

Ops are visited last to first. A consumer either asks for an input in the form that suits it, or
computes that input itself; an op that nobody has asked for has been fused away.
"""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.forms import BLOCK, FLOATS, Form, blocks_in
from stretto.backends.cpu.jobs import Buffer, Job, Operand
from stretto.backends.cpu.kernels import formula
from stretto.backends.cpu.kernels.attention import Attend, Finish, Partial
from stretto.backends.cpu.kernels.heads import CopySlot, Heads, PageLayout, StoreHeads
from stretto.backends.cpu.kernels.products import Product
from stretto.backends.cpu.kernels.rows import EmbedRow, NormRow, PickRow, RotationsRow
from stretto.backends.cpu.kernels.sample import SampleRow
from stretto.backends.cpu.panels import panels_for
from stretto.backends.cpu.tables import StepTables
from stretto.graph import ops
from stretto.graph.ops import Op
from stretto.graph.program import Graph
from stretto.graph.step import PAGE, Limits, Window
from stretto.jit.kernel import Kernel
from stretto.jit.targets import Target

Arguments = dict[str, Operand]


def _lay_out_pages(
    caches: list[ops.KeyValues], pages: int
) -> tuple[Buffer, dict[Op, tuple[PageLayout, Buffer]]]:
    """One buffer for the layers that share page numbers, and each layer's place in it."""
    layouts = [PageLayout(op.heads, op.key_size, op.value_size) for op in caches]
    offsets = [0, *accumulate(layout.layer_bytes for layout in layouts)]
    stride = (-(-offsets[-1] // 4096) | 1) * 4096  # odd, or a head's pages would share cache sets
    whole = Buffer(pages * stride, lasting=True)
    return whole, {
        op: (replace(layout, page_stride=stride), Buffer(0, lasting=True, within=(whole, offset)))
        for op, layout, offset in zip(caches, layouts, offsets, strict=False)
    }


def _padded(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.pad(values.astype(np.float32), (0, -len(values) % BLOCK))


class Lowering:
    def __init__(self, graph: Graph, limits: Limits, tables: StepTables, target: Target) -> None:
        self._limits, self._tables, self._target = limits, tables, target
        self._wishes: dict[Op, dict[Form, Buffer]] = defaultdict(dict)
        self._readers = Counter(each for op in graph.ops for each in op.inputs)
        self.pages: dict[Window, Buffer] = {}
        self._caches: dict[Op, tuple[PageLayout, Buffer]] = {}
        for window in {op.window for op in graph.caches}:
            layers = [op for op in graph.caches if op.window == window]
            self.pages[window], places = _lay_out_pages(layers, tables.caches[window].pages)
            self._caches |= places
        # What the caller reads and writes.
        self.ends = {
            op: self._buffer(op, FLOATS, lasting=True)
            for op in (*graph.inputs.values(), *graph.outputs.values())
        }
        self.jobs: list[Job] = []
        for op in reversed(graph.ops):
            self.jobs[:0] = self._lower(op)
        for op in graph.inputs.values():
            self.jobs[:0] = self._conversions(op)

    def _buffer(self, op: Op, form: Form = FLOATS, *, lasting: bool = False) -> Buffer:
        """Ask for `op` in this form."""
        rows = self._limits.wanted if op.only_wanted else self._limits.rows
        return self._wishes[op].setdefault(form, Buffer(rows * form.stride(op.width), lasting))

    def _fusible(self, op: Op) -> bool:
        return self._readers[op] == 1 and op not in self.ends

    def _lower(self, op: Op) -> list[Job]:
        if isinstance(op, ops.KeyValues):
            return self._store(op)
        wishes = self._wishes[op]
        if not wishes:
            return []
        only_floats = isinstance(op, ops.Embed | ops.Rotations | ops.Sample)
        if len(wishes) == 1 and not only_floats:
            return self._produce(op, *wishes)
        return self._produce(op, FLOATS) + self._conversions(op)

    def _conversions(self, op: Op) -> list[Job]:
        arguments: Arguments = {}
        load = self._load(self._buffer(op), FLOATS.stride(op.width), arguments)
        others = [form for form in self._wishes[op] if form != FLOATS]
        return [self._formula(op, load, form, arguments) for form in others]

    def _produce(self, op: Op, form: Form) -> list[Job]:
        tables, out = self._tables, self._buffer(op, form)

        def by_row(kernel: Kernel, **arguments: Operand) -> list[Job]:
            return [Job(kernel, {**arguments, "out": out}, out, tables.count(op.only_wanted))]

        match op:
            case ops.Linear() | ops.Map():
                arguments: Arguments = {}
                return [self._formula(op, self._term(op, arguments), form, arguments)]
            case ops.Norm() if len(op.weight) == op.width:
                kernel = NormRow(op.width, op.epsilon, form)
                return by_row(kernel, x=self._buffer(op.x), weight=_padded(op.weight))
            case ops.Embed():
                layout = panels_for(op.table.format, self._target)
                return by_row(EmbedRow(layout, op.width), tokens=tables.tokens, table=op.table)
            case ops.Rotations():
                turns = op.frequencies.astype(np.float64) / math.tau
                rotations = RotationsRow(len(turns), op.magnitude, op.growth, op.period)
                return by_row(rotations, positions=tables.positions, turns=turns)
            case ops.Wanted():
                return by_row(PickRow(op.width, form), x=self._buffer(op.x), rows=tables.wanted)
            case ops.Sample():
                draws = {
                    "draws": tables.draws,
                    "adjustments": tables.adjustments,
                    "masks": tables.masks,
                }
                return by_row(SampleRow(op.logits.width), logits=self._buffer(op.logits), **draws)
            case ops.Attention():
                attend, finish = self._attend(op), Finish(op.heads, op.cache.value_size, form)
                bounds = tables.caches[op.cache.window].bounds
                return [attend, *by_row(finish, partials=attend.writes, bounds=bounds)]
        raise NotImplementedError(f"the CPU back end runs {op!r} only on the way into attention")

    def _term(self, op: Op, arguments: Arguments) -> formula.Term:
        """`op` as a formula, with every input that nobody else reads fused into it."""
        if isinstance(op, ops.Linear):
            name = str(len(arguments))
            product = Product(panels_for(op.weight.format, self._target), op.weight.columns)
            arguments |= {
                f"x{name}": self._buffer(op.x, product.layout.form),
                f"w{name}": op.weight,
            }
            return formula.Times(name, product)
        assert isinstance(op, ops.Map)
        operands = (self._operand(each, arguments) for each in (op.x, op.y) if each is not None)
        return formula.Apply(op.function, tuple(operands))

    def _operand(self, value: ops.Operand, arguments: Arguments) -> formula.Term:
        if isinstance(value, np.ndarray):
            return self._load(_padded(value), 0, arguments)
        if not isinstance(value, Op):
            return value
        if isinstance(value, ops.Linear | ops.Map) and self._fusible(value):
            return self._term(value, arguments)
        return self._load(self._buffer(value), FLOATS.stride(value.width), arguments)

    def _load(self, rows: Operand, stride: int, arguments: Arguments) -> formula.Load:
        name = str(len(arguments))
        arguments |= {name: rows, f"stride{name}": stride}
        return formula.Load(name)

    def _formula(self, op: Op, term: formula.Term, form: Form, arguments: Arguments) -> Job:
        out, blocks = self._buffer(op, form), blocks_in(op.width)
        arguments = arguments | {"out": out, "stride": form.stride(op.width), "blocks": blocks}
        arguments["rows"] = self._tables.count(op.only_wanted)
        units = self._tables.count(op.only_wanted, formula.ROWS_PER_TILE)
        return Job(formula.Formula(term, form), arguments, out, units, blocks)

    def _heads(self, name: str, op: Op, size: int, arguments: Arguments) -> Heads:
        """Fuse a rotation and a norm of each head into the kernel that reads the heads."""
        epsilon, rotated, adjacent = None, 0, False
        if isinstance(op, ops.Rope) and op.head_size == size:
            arguments[f"{name}_rotations"] = self._buffer(op.rotations)
            rotated, adjacent, op = op.rotations.width, op.adjacent, op.x
        if isinstance(op, ops.Norm) and len(op.weight) == size:
            arguments[f"{name}_weight"] = _padded(op.weight)
            epsilon, op = op.epsilon, op.x
        arguments[name] = self._buffer(op)
        return Heads(name, op.width // size, size, epsilon, rotated, adjacent)

    def _store(self, op: ops.KeyValues) -> list[Job]:
        tables, (layout, cache) = self._tables.caches[op.window], self._caches[op]
        groups = self._tables.count(False, PAGE)
        arguments: Arguments = {"cache": cache, "slots": tables.slots, "groups": groups}
        arguments["rows"] = self._tables.count(False)
        keys = self._heads("keys", op.keys, op.key_size, arguments)
        values = self._heads("values", op.values, op.value_size, arguments)
        jobs = [Job(StoreHeads(layout, keys, values), arguments, cache, groups, op.heads)]
        if self._limits.branch_rows:
            pairs: Arguments = {"cache": cache, "pairs": tables.copies}
            jobs.append(Job(CopySlot(layout), pairs, cache, tables.copy_count))
        return jobs

    def _attend(self, op: ops.Attention) -> Job:
        tables, (layout, cache) = self._tables.caches[op.cache.window], self._caches[op.cache]
        partials = Buffer(4 * tables.partials * op.heads * Partial.size(layout.value_blocks))
        arguments: Arguments = {
            "cache": cache,
            "items": tables.items,
            "item_count": tables.item_count,
            "tables": tables.tables,
            "window": op.cache.window or self._limits.context,
            "partials": partials,
        }
        queries = self._heads("queries", op.queries, layout.key_size, arguments)
        kernel = Attend(layout, queries, op.scale)
        return Job(kernel, arguments, partials, tables.item_count, layout.heads)
