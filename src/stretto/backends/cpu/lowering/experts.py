"""Lowering a mixture of experts. Rows are sorted by expert, so each one's weights are read once."""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.kernels import formula
from stretto.backends.cpu.kernels.experts import CombineRow, PermuteRow, RouteRow, SortRoutes
from stretto.backends.cpu.kernels.formula import ROWS_PER_TILE, BatchField
from stretto.backends.cpu.kernels.matmul import MatmulShape
from stretto.backends.cpu.kernels.repack import FetchExpert, FetchField, scale_arguments
from stretto.backends.cpu.lowering.builder import Arguments, Builder, load_term, matmul_term, padded
from stretto.backends.cpu.tables import counter
from stretto.backends.layout.activations import FLOATS, RowLayout, blocks_in
from stretto.backends.layout.panels import packed_size
from stretto.formats.open_files import pread_address
from stretto.graph.experts import Experts, Projection, Route
from stretto.graph.functions import LIMITS
from stretto.jit import memory
from stretto.jit.targets import Target
from stretto.jit.values import i32


class Slots:
    """Where a layer's experts lie, and the tables that say which are fetched and which run.

    A slot holds the panels of all of one expert's matrices, side by side.
    """

    def __init__(self, op: Experts, count: int, max_routes: int, target: Target) -> None:
        matrix_bytes = [packed_size(stack[0], target) for stack in op.stacks]
        self.count = count
        self.slot_bytes = sum(matrix_bytes)
        self.offsets = [0, *accumulate(matrix_bytes[:-1])]  # of the matrices in a slot
        self.buffer = Buffer(count * self.slot_bytes, lasting=True)
        self.matrices = [self.buffer.part(offset) for offset in self.offsets]  # of slot 0
        max_batches = op.route.routing.experts + max_routes // ROWS_PER_TILE
        self.batches = memory.allocate((max_batches, BatchField.SIZE), np.int32)
        self.batch_count = counter()
        self.fetches = memory.allocate((count, FetchField.SIZE), np.int64)
        self.fetch_count = counter()
        self.descriptors = [counter() for _ in op.stacks]  # of each matrix's file


@dataclass(frozen=True)
class Mixture:
    """The jobs of one layer of experts.

    With fewer slots than experts, the host acts after `sorting`, and runs `body` once for each wave
    of experts that are in their slots.
    """

    op: Experts
    slots: Slots
    uses: NDArray[np.int64]  # how many rows have chosen each expert, ever
    routes: Buffer
    sorting: list[Job]
    forecast: list[Job]  # They guess the next layer's routes.
    body: list[Job]
    combine: Job

    @property
    def jobs(self) -> list[Job]:
        return [*self.sorting, *self.forecast, *self.body, self.combine]

    @property
    def is_cached(self) -> bool:
        """Whether some experts stay in the file."""
        return self.slots.count < len(self.uses)


def lower_route(builder: Builder, op: Route) -> Job:
    arguments: Arguments = {"logits": builder.buffer(op.logits), "factors": padded(op.factors)}
    if op.table is None:
        arguments["bias"] = padded(op.bias)
    else:
        tables = builder.tables
        arguments["table"] = np.ascontiguousarray(op.table, np.int32)
        arguments["tokens"] = tables.tokens
        arguments["rows"] = tables.logits_indices if op.only_logits_rows else builder.every_row()
    kernel = RouteRow(op.routing, has_table=op.table is not None)
    return builder.row_job(op, FLOATS, kernel, **arguments)


def lower_experts(
    builder: Builder, op: Experts, layout: RowLayout, slot_count: int, forecast: list[Job]
) -> Mixture:
    routing = op.route.routing
    rows = builder.row_count(op)
    max_routes = builder.max_rows(op) * routing.ranks
    slots = Slots(op, slot_count, max_routes, builder.target)
    uses = np.zeros(routing.experts, np.int64)
    shapes = [builder.matmul_shape(stack[0]) for stack in op.stacks]
    *up_layouts, down_layout = (shape.panels.activations for shape in shapes)

    routes = builder.buffer(op.route)
    sorted_rows = Buffer(i32.size * max_routes)
    # These have one row for each route, in sorted order.
    permuted = {each: Buffer(max_routes * each.stride(op.x.width)) for each in up_layouts}
    hidden = Buffer(max_routes * down_layout.stride(op.intermediate_size))
    results = Buffer(max_routes * FLOATS.stride(op.width))

    arguments: Arguments = {
        "routes": routes,
        "sorted_rows": sorted_rows,
        "rows": rows,
        "uses": uses,
        "batches": slots.batches,
        "batch_count": slots.batch_count,
    }
    sort = SortRoutes(routing.experts, routing.ranks)
    sorting = [Job(sort, arguments, sorted_rows, units=np.ones(1, np.int64))]
    for up_layout, out in permuted.items():
        arguments = {"x": builder.buffer(op.x), "sorted_rows": sorted_rows, "out": out}
        sorting.append(Job(PermuteRow(op.x.width, routing.ranks, up_layout), arguments, out, rows))

    def project(n: int, projection: Projection, x: Buffer, arguments: Arguments) -> formula.Term:
        """`x` times matrix number `n` of the batch's expert, plus its bias."""
        matmul = matmul_term(x, slots.matrices[n], shapes[n], arguments)
        if projection.bias is None:
            return matmul
        bias = padded(projection.bias)
        own_bias = load_term(bias, bias[0].nbytes, arguments, by_expert=True)
        return formula.Apply("add", (matmul, own_bias))

    body = _fetch_jobs(op, slots, shapes) if slot_count < routing.experts else []
    arguments = {}
    ups = [project(n, up, permuted[up_layouts[n]], arguments) for n, up in enumerate(op.ups)]
    if op.limit:
        ups = [formula.Apply(clamp, (up, op.limit)) for clamp, up in zip(LIMITS, ups, strict=False)]
    activated = formula.Apply(op.function, tuple(ups))
    body.append(
        _batched_job(
            builder, slots, activated, hidden, op.intermediate_size, down_layout, arguments
        )
    )
    arguments = {}
    down = project(-1, op.down, hidden, arguments)
    body.append(_batched_job(builder, slots, down, results, op.width, FLOATS, arguments))

    kernel = CombineRow(op.width, routing.ranks, layout)
    arguments = {"routes": routes, "sorted_rows": sorted_rows, "results": results}
    combine = builder.row_job(op, layout, kernel, **arguments)
    combine = replace(combine, holds=(hidden, *permuted.values()))
    return Mixture(op, slots, uses, routes, sorting, forecast, body, combine)


def _batched_job(
    builder: Builder,
    slots: Slots,
    term: formula.Term,
    out: Buffer,
    width: int,
    layout: RowLayout,
    arguments: Arguments,
) -> Job:
    """A grouped matmul: the formula for each batch of rows, with the weights of its expert."""
    blocks = blocks_in(width)
    arguments = {
        **arguments,
        "out": out,
        "stride": layout.stride(width),
        **formula.tiling(term, blocks, builder.workers, builder.target),
        "batches": slots.batches,
        "slot_bytes": slots.slot_bytes,
    }
    kernel = formula.Formula(term, layout, is_batched=True)
    return Job(kernel, arguments, out, slots.batch_count, blocks)


def _fetch_jobs(op: Experts, slots: Slots, shapes: list[MatmulShape]) -> list[Job]:
    """The jobs that read experts from the file into slots.

    The same wave does not read those slots, so the jobs declare no write and need no barrier.
    """
    jobs = []
    for n, stack in enumerate(op.stacks):
        kernel = FetchExpert(shapes[n].panels, stack[0].rows, stack[0].columns)
        arguments: Arguments = {
            "slots": slots.matrices[n],
            "slot_bytes": slots.slot_bytes,
            "fetches": slots.fetches,
            "offset": stack[0].offset,
            "expert_bytes": stack.tensor.size // len(stack),
            "file": slots.descriptors[n],
            "pread": pread_address(),
            **scale_arguments(stack),
        }
        jobs.append(Job(kernel, arguments, None, slots.fetch_count, kernel.tiles))
    return jobs
