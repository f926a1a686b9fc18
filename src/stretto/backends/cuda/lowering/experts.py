"""Lowering a mixture of experts: its router, and the jobs that `gpu/hybrid.py` may run in waves."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from stretto.backends.cuda.kernels.experts import (
    BATCH_WORDS,
    SORTED_BATCH,
    ByExpert,
    Choices,
    SingleChoices,
    SortChoices,
    SortedChoices,
    WeightedSum,
)
from stretto.backends.cuda.kernels.matmul import Activations, Matmul, Section
from stretto.backends.cuda.kernels.outputs import Int8Output, Output, int8_row_bytes
from stretto.backends.cuda.kernels.routing import ChooseExperts, HashRouting
from stretto.backends.cuda.kernels.stream import StreamMatmul
from stretto.backends.cuda.kernels.terms import Apply, Given, Load, Number, Term
from stretto.backends.cuda.kernels.tiles import TileMatmul
from stretto.backends.cuda.lowering.builder import Builder, Job, JobBuilder
from stretto.backends.cuda.lowering.host_experts import HostExperts, UpInput
from stretto.backends.cuda.lowering.matmuls import STREAM_ROWS, activations, grid_of
from stretto.backends.gpu.arrays import Array, Scratch, Stored, Weights, padded
from stretto.backends.gpu.driver import Grid
from stretto.backends.gpu.lowered import Mixture
from stretto.backends.gpu.tables import FEW_ROWS, Shape
from stretto.backends.layout.panels import packed_size, panels_for
from stretto.formats.blocks import FloatFormat
from stretto.graph.experts import Experts, Projection, Route
from stretto.graph.functions import LIMITS
from stretto.graph.ops import Op
from stretto.jit.nvptx import PtxKernel


def route(builder: Builder, op: Route) -> Job:
    job = JobBuilder(builder)
    hashing = None
    if op.table is not None:
        table = job.constant(op.table, np.int32)
        hashing = HashRouting(table, job.read(builder.sampled_tokens), op.only_logits_rows)
    kernel = ChooseExperts(
        job.term(op.logits),
        op.routing,
        job.constant(op.bias),
        job.constant(op.factors),
        hashing,
        job.output(op, has_whole_blocks=False),
    )
    return job.job(kernel, lambda shape: (shape.count(op.only_logits_rows), 1, 1))


class _ByChoice(NamedTuple):
    """An array with a row of `width` values for each choice."""

    array: Scratch
    width: int
    is_int8: bool

    def output(self, job: JobBuilder) -> Output:
        if self.is_int8:
            return Output(self.width, None, 0, (Int8Output(job.write(self.array)),))
        return Output(self.width, job.write(self.array), padded(self.width))

    def term(self, job: JobBuilder) -> Term:
        return Load(job.read(self.array), padded(self.width))

    def activations(self, job: JobBuilder) -> Activations:
        row_bytes = int8_row_bytes(self.width) if self.is_int8 else 4 * padded(self.width)
        return Activations(job.read(self.array), row_bytes, 0, self.width)


def _is_float(projection: Projection) -> bool:
    return isinstance(projection.weights[0].format, FloatFormat)


class MixtureLowering:
    """Builds the jobs of one layer with `slot_count` slots, and owns the arrays that they share."""

    def __init__(self, builder: Builder, op: Experts, slot_count: int) -> None:
        self._builder = builder
        self._op = op
        self._slot_count = slot_count
        self._experts = op.route.routing.experts
        self._ranks = op.route.routing.ranks
        self._max_rows = builder.max_rows(op)
        self._choices_at = 1 + BATCH_WORDS * self._max_batches(self._max_rows)
        order_bytes = 4 * (self._choices_at + self._max_rows * self._ranks)
        self._order = Scratch(order_bytes, 1, 1)  # Its size is that of one row, in every step.
        self._slot_of = Stored(4 * self._experts, np.arange(self._experts, dtype=np.int32))
        self._slots: list[list[tuple[Weights, Array]]] = []
        self._up_inputs: list[UpInput] = []  # for each of the gate and up projections

    def mixture(self, result: Op) -> Mixture[Job]:
        """The layer's jobs. The last computes `result`: the op, or a pointwise function of it."""
        op = self._op
        hidden = self._by_choice(op.intermediate_size, is_int8=not _is_float(op.down))
        results = self._by_choice(op.width)
        body = self._project_up(hidden)
        job = JobBuilder(self._builder)
        x = hidden.activations(job)
        body.append(self._project(job, x, [op.down], lambda values: values[0], results, 1))

        job = JobBuilder(self._builder)
        job.define(op, WeightedSum(self._choices(job), results.term(job)))
        value = job.computed_around(result, [op])
        # What the body reads must last through every wave.
        holds = [array for each in body for array in each.arrays if isinstance(array, Scratch)]
        return Mixture(
            op=op,
            count=self._slot_count,
            slot_of=self._slot_of,
            slots=self._slots,
            from_host=results.array if self._slot_count < self._experts else None,
            host_inputs=list(dict.fromkeys(each.array for each in self._up_inputs)),
            load_host_experts=partial(HostExperts, self._up_inputs, hidden.array, results.array),
            sorting=self._sort(),
            body=body,
            weighing=job.pointwise_job(result, value, job.output(result), holds),
        )

    def _max_batches(self, rows: int) -> int:
        """Each chosen expert may have one batch that is not full."""
        choices = rows * self._ranks
        return min(self._experts, choices) + choices // SORTED_BATCH

    def _by_choice(self, width: int, *, is_int8: bool = False) -> _ByChoice:
        row_bytes = int8_row_bytes(width) if is_int8 else 4 * padded(width)
        return _ByChoice(Scratch(self._ranks * row_bytes, self._max_rows), width, is_int8)

    def _choices(self, job: JobBuilder) -> Choices:
        return Choices(job.loaded(self._op.route), self._ranks, self._op.only_logits_rows)

    def _sort(self) -> Job:
        """In a step with few rows, its grid is empty."""
        job = JobBuilder(self._builder)
        kernel = SortChoices(
            self._choices(job), self._experts, job.write(self._order), self._choices_at
        )
        only_logits_rows = self._op.only_logits_rows
        return job.job(kernel, lambda shape: (int(shape.count(only_logits_rows) > FEW_ROWS), 1, 1))

    def _project_up(self, hidden: _ByChoice) -> list[Job]:
        """The gate and up projections share a kernel, unless their formats differ."""
        op = self._op
        ups = list(op.ups)

        def project(
            job: JobBuilder,
            projections: Sequence[Projection],
            combine: Callable[[list[Term]], Term],
            out: _ByChoice,
        ) -> Job:
            x = activations(job, op.x, op, projections[0].weights[0].format)
            self._up_inputs += [UpInput(job.scratch_of(x.array), x.epsilon)] * len(projections)
            return self._project(job, x, projections, combine, out, self._ranks)

        jobs = []
        job = JobBuilder(self._builder)
        earlier: list[Term] = []
        if len({each.weights[0].format for each in ups}) > 1:
            gate = self._by_choice(op.intermediate_size)
            jobs.append(
                project(JobBuilder(self._builder), [ups.pop(0)], lambda values: values[0], gate)
            )
            earlier.append(gate.term(job))
        return [*jobs, project(job, ups, lambda values: _activation(op, earlier + values), hidden)]

    def _project(
        self,
        job: JobBuilder,
        x: Activations,
        projections: Sequence[Projection],
        combine: Callable[[list[Term]], Term],
        out: _ByChoice,
        choices_per_input: int,
    ) -> Job:
        """For each choice, write what `combine` makes of its expert's projections of `x`."""
        builder = self._builder
        matrix = projections[0].weights[0]
        matrix_bytes = packed_size(matrix, builder.target)
        choices = self._choices(job)
        weights = []
        values = []
        for number, projection in enumerate(projections):
            piece = Weights(
                projection.weights, 0, self._slot_count, self._slot_count * matrix_bytes
            )
            array = piece if self._slot_count == self._experts else Stored(piece.size)
            self._slots.append([(piece, array)])
            weights.append(job.read(array))
            value: Term = Given(number)
            if projection.bias is not None:
                bias = ByExpert(Load(job.constant(projection.bias), matrix.rows), choices)
                value = Apply("add", (value, bias))
            values.append(value)

        panels = panels_for(matrix.format, builder.target)
        section = Section(
            panels, tuple(weights), matrix_bytes, matrix.rows, combine(values), out.output(job)
        )
        slot_of = job.read(self._slot_of)
        single = Matmul(x, (section,), SingleChoices(choices, slot_of, choices_per_input))
        batched = Matmul(
            x, (section,), SortedChoices(job.read(self._order), slot_of, choices_per_input)
        )
        for_few = StreamMatmul(single, 1)
        for_many: StreamMatmul | TileMatmul = TileMatmul(batched, SORTED_BATCH)
        if _is_float(projections[0]):
            for_many = StreamMatmul(batched, STREAM_ROWS[-1])

        def plan(shape: Shape) -> tuple[PtxKernel, Grid]:
            rows = shape.count(self._op.only_logits_rows)
            if rows <= FEW_ROWS:
                return for_few, grid_of(for_few, rows * self._ranks)
            batches = self._max_batches(rows) * (SORTED_BATCH // for_many.rows)
            return for_many, grid_of(for_many, batches)

        return job.job_with_plan(plan)


def _activation(op: Experts, operands: list[Term]) -> Term:
    if op.limit:
        limit = Number(float(op.limit))
        operands = [Apply(clamp, (x, limit)) for clamp, x in zip(LIMITS, operands, strict=False)]
    return Apply(op.function, tuple(operands))
