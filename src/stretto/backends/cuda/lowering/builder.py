"""What the lowerings of all ops share: jobs, the arrays of results, and the fusion of terms.

Ops are lowered from last to first. A job either requests an input in the form that it needs, or
computes that input itself, as a term. An op that nobody has requested needs no job of its own.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cuda.kernels import terms, weights
from stretto.backends.cuda.kernels.outputs import Int8Output, Output, int8_row_bytes
from stretto.backends.cuda.kernels.rows import Pointwise, Statistics
from stretto.backends.cuda.kernels.terms import Term
from stretto.backends.gpu.arrays import STEP, Array, Scratch, Stored, Weights, padded
from stretto.backends.gpu.driver import Grid
from stretto.backends.gpu.lowered import PagedArray
from stretto.backends.gpu.tables import Shape
from stretto.backends.layout.panels import packed_size, panels_for
from stretto.formats.model_file import Stack, Tensor
from stretto.graph import ops
from stretto.graph.attention import Rope, Rotations
from stretto.graph.cache_kinds import STATE, CacheKind
from stretto.graph.ngrams import NgramEmbed
from stretto.graph.ops import Op
from stretto.graph.program import Graph
from stretto.graph.step import Limits
from stretto.graph.streams import Blend
from stretto.jit.nvptx import Parameter, PtxKernel
from stretto.jit.targets import Target

# The ops that are cheap enough to be computed inside the kernel that reads them.
POINTWISE = (
    ops.Elementwise | ops.Slice | ops.Concat | ops.GatherRows | ops.Overlay | ops.Embed
) | (Rope | Rotations | Blend)
# A kernel with so many terms fuses no further op, which bounds its code and its registers.
_MAX_TERMS_TO_FUSE = 24


@dataclass(frozen=True, eq=False)
class Job:
    """One launch of a kernel in each step."""

    arrays: list[Array]  # by their parameters' numbers; all are alive when the job runs
    # For a step of that shape: the kernel, which is one of a few lasting objects, and its grid.
    plan: Callable[[Shape], tuple[PtxKernel, Grid]]


class Int8Request(NamedTuple):
    """An array that must receive an op's rows as int8, for the matmul op `reader`."""

    array: Scratch
    reader: Op


class Builder:
    """The state of one graph's lowering."""

    def __init__(self, graph: Graph, limits: Limits, target: Target) -> None:
        self.graph = graph
        self.limits = limits
        self.target = target  # the CPU's, whose layout of weights the GPU shares
        # The kinds of cache whose page tables are in the step's table, in that order.
        self.table_kinds = [kind for kind in graph.cache_kinds if kind is not STATE]
        self.reader_counts = Counter(source for op in graph.ops for source in op.inputs)
        self.results: dict[Op, Scratch] = {}  # the ops that are requested as f32
        # The ops that are requested as int8: as they are, or through an RMSNorm.
        self.int8_requests: dict[Op, dict[ops.Norm | None, Int8Request]] = {}
        self.sampled_tokens = Stored(4 * max(limits.logits_rows, 1))  # each logits row's newest
        self.pages: dict[CacheKind, list[PagedArray]] = {}
        self.commit_jobs: list[Job] = []  # the jobs that commit the accepted paths of draft trees
        self._constants: dict[bytes, Stored] = {}
        for op in (*graph.inputs.values(), *graph.host_rows, *graph.outputs.values()):
            self.results[op] = Scratch(4 * padded(op.width), self.max_rows(op), lasting=True)

    def max_rows(self, op: Op) -> int:
        """The most rows that the op has in a step."""
        return self.limits.logits_rows if op.only_logits_rows else self.limits.rows

    def result(self, op: Op) -> Scratch:
        """Request the op's rows as f32, `padded(op.width)` values apart."""
        if op not in self.results:
            self.results[op] = Scratch(4 * padded(op.width), self.max_rows(op))
        return self.results[op]

    def int8(self, op: Op, reader: Op, norm: ops.Norm | None = None) -> Scratch:
        """Request the op's rows as int8 records, which stand for `norm` of them if it is given."""
        array = Scratch(int8_row_bytes(op.width), self.max_rows(op))
        requests = self.int8_requests.setdefault(op, {})
        return requests.setdefault(norm, Int8Request(array, reader)).array

    def is_requested(self, op: Op) -> bool:
        return op in self.results or op in self.int8_requests

    def can_fuse(self, op: Op) -> bool:
        """Whether the op's only reader may compute it, since nothing else needs its result."""
        return self.reader_counts[op] == 1 and not self.is_requested(op)

    def fusable(self, op: Op) -> list[Op]:
        """The op, and then the ops that only it reads, element by element, directly or not."""
        found = [op]
        for each in found:
            if isinstance(each, ops.Elementwise) and len(found) < _MAX_TERMS_TO_FUSE // 2:
                found += (x for x in each.inputs if self.can_fuse(x) and x.width == each.width)
        return found

    def constant(self, data: NDArray[Any]) -> Stored:
        """An array with that content. Equal constants share one."""
        return self._constants.setdefault(data.tobytes(), Stored(data.nbytes, data))

    def weights(self, source: Tensor | Stack) -> Weights:
        count = len(source) if isinstance(source, Stack) else source.rows
        return Weights(source, 0, count, packed_size(source, self.target))

    def allocate_pages(self, kind: CacheKind, page_bytes: int, extra_bytes: int = 0) -> Stored:
        """One layer's share of every page of a kind, with any `extra_bytes` behind the pages."""
        array = Stored(page_bytes * self.limits.pages[kind] + extra_bytes)
        self.pages.setdefault(kind, []).append(PagedArray(array, page_bytes))
        return array


def _sliced(x: Term, op: ops.Slice) -> Term:
    return terms.Sliced(x, op.first, op.size, op.heads, op.x.width // op.heads)


class JobBuilder:
    """Collects the arrays of one job, and makes the terms and outputs that name them."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._parameters: dict[Array, Parameter] = {STEP: Parameter(0)}
        self._terms: dict[Op, Term] = {}
        self._fused_count = 0

    def read(self, array: Array) -> Parameter:
        return self._parameters.setdefault(array, Parameter(len(self._parameters)))

    def write(self, array: Array) -> Parameter:
        """The parameter of an array that the kernel writes, and may also read."""
        parameter = self._parameters.setdefault(array, Parameter(len(self._parameters), True))
        assert parameter.is_written, "an array is first declared as written, and then read"
        return parameter

    def scratch_of(self, parameter: Parameter) -> Scratch:
        """The scratch array that one of this job's parameters names."""
        array = list(self._parameters)[parameter.number]
        assert isinstance(array, Scratch)
        return array

    def constant(self, data: NDArray[Any], type: Any = np.float32) -> Parameter:
        return self.read(self.builder.constant(np.ascontiguousarray(data, type)))

    def output(self, op: Op, *, has_whole_blocks: bool = True) -> Output:
        """Where the job writes the op, in all the forms that are requested.

        Only a kernel whose warps hold whole blocks can write int8. For any other, the op is
        requested as f32, which a later job quantises.
        """
        builder = self.builder
        requests = builder.int8_requests.get(op, {}) if has_whole_blocks else {}
        forms = tuple(
            Int8Output(self.write(request.array), self.constant(norm.weight) if norm else None)
            for norm, request in requests.items()
        )
        floats = self.write(builder.result(op)) if op in builder.results or not forms else None
        return Output(op.width, floats, padded(op.width), forms)

    def job(
        self, kernel: PtxKernel, grid: Callable[[Shape], Grid], holds: Sequence[Array] = ()
    ) -> Job:
        """A job with one kernel for every step. The memory of `holds` is not reused before it."""
        return Job([*self._parameters, *holds], lambda shape: (kernel, grid(shape)))

    def job_with_plan(self, plan: Callable[[Shape], tuple[PtxKernel, Grid]]) -> Job:
        return Job(list(self._parameters), plan)

    def pointwise_job(
        self, op: Op, value: Term, output: Output, holds: Sequence[Array] = ()
    ) -> Job:
        kernel = Pointwise(value, output)
        return self.job(
            kernel, lambda shape: (shape.count(op.only_logits_rows), kernel.runs, 1), holds
        )

    def define(self, op: Op, term: Term) -> None:
        """Have `term` stand for an op that the kernel computes in its own way."""
        self._terms[op] = term

    def define_norm(self, op: ops.Norm) -> Statistics:
        """Have the kernel compute a norm, which it must first measure with the result."""
        x = self.term(op.x)
        size = len(op.weight)
        weight = terms.Repeated(terms.Load(self.constant(op.weight)), size)
        bias = None if op.bias is None else terms.Load(self.constant(op.bias))
        self.define(op, terms.Normalised(x, weight, bias))
        return Statistics(x, size, op.is_centred, float(op.epsilon))

    def term(self, op: Op) -> Term:
        """The term of an input: fused if it can be, and otherwise requested and loaded."""
        if op in self._terms:
            return self._terms[op]
        has_room = self._fused_count < _MAX_TERMS_TO_FUSE
        if isinstance(op, POINTWISE) and self.builder.can_fuse(op) and has_room:
            return self.computed(op)
        return self.loaded(op)

    def loaded(self, op: Op) -> terms.Load:
        return terms.Load(self.read(self.builder.result(op)), padded(op.width))

    def without_arithmetic(self, op: Op) -> Term:
        """The term of an input that is read many times. It only loads, if need be from a slice."""
        if isinstance(op, ops.Slice) and op not in self.builder.graph.inputs.values():
            return _sliced(self.loaded(op.x), op)
        return self.loaded(op)

    def computed(self, op: Op) -> Term:
        """The term that computes the op from its inputs."""
        if op not in self._terms:
            self._fused_count += 1
            self._terms[op] = self._new_term(op)
        return self._terms[op]

    def computed_around(self, op: Op, inner: Sequence[Op]) -> Term:
        """The term of an op whose `fusable` ops include `inner`, which have been defined.

        The ops between are fused however many others are, since they alone lead to `inner`.
        """
        leads_there = set(inner)
        for each in reversed(self.builder.fusable(op)):
            if isinstance(each, ops.Elementwise) and leads_there.intersection(each.inputs):
                leads_there.add(each)
                self.computed(each)
        return self.computed(op)

    def _operand(self, op: Op, operand: ops.Operand) -> Term:
        """An operand of an elementwise op. One of width 1 is broadcast."""
        if isinstance(operand, np.ndarray):
            return terms.Load(self.constant(operand))
        if not isinstance(operand, Op):
            return terms.Number(float(operand))
        term = self.term(operand)
        return term if operand.width == op.width else terms.Repeated(term, 1)

    def _new_term(self, op: Op) -> Term:
        match op:
            case ops.Elementwise():
                operands = (self._operand(op, x) for x in (op.x, op.y) if x is not None)
                return terms.Apply(op.function, tuple(operands))
            case ops.Slice():
                return _sliced(self.term(op.x), op)
            case ops.Concat():
                sizes = op.x.width // op.heads, op.y.width // op.heads
                return terms.Concatenated(self.term(op.x), self.term(op.y), *sizes)
            case ops.GatherRows():
                return terms.Gathered(self.term(op.x))
            case ops.Overlay():
                return terms.Overlaid(self.term(op.x), self.term(op.y))
            case ops.Embed():
                return self._embedding(op)
            case Rope():
                pairs = op.rotations.width // 2
                angles = self.term(op.rotations)
                return terms.Rotated(self.term(op.x), angles, op.head_size, pairs, op.interleaved)
            case Rotations():
                return terms.Angles(
                    self.constant(op.frequencies / math.tau, np.float64),
                    len(op.frequencies),
                    float(op.magnitude),
                    float(op.growth),
                    op.period,
                    op.group,
                    op.growth_offset,
                )
            case Blend():
                if isinstance(op.weights, Op):
                    factors = self.term(op.weights)
                else:
                    factors = terms.Load(self.constant(op.weights))
                return terms.Blended(factors, self.term(op.x), op.results, op.parts, op.columns)
        raise AssertionError(f"{op!r} is no term")

    def _embedding(self, op: ops.Embed) -> Term:
        builder = self.builder
        ids: weights.TokenIds | weights.PositionIds | weights.ListedIds
        if isinstance(op, ops.PositionEmbed):
            op.check_covers(builder.limits)
            ids = weights.PositionIds()
        elif isinstance(op, NgramEmbed):
            earlier = (each for each in builder.graph.ngram_embeddings if each.serial < op.serial)
            ids = weights.ListedIds(op.heads, sum(each.heads for each in earlier))
        else:
            ids = weights.TokenIds(self.read(builder.sampled_tokens))
        panels = panels_for(op.table.format, builder.target)
        return weights.Embedded(self.read(builder.weights(op.table)), panels, op.table.columns, ids)
