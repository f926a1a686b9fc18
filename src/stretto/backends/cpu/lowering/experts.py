"""A mixture of experts: its rows are sorted by expert, so each expert's weights are read once."""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.kernels import formula
from stretto.backends.cpu.kernels.experts import RouteRow, SortRoutes, SpreadRow, WeighRow
from stretto.backends.cpu.kernels.formula import ROWS_PER_TILE, Batch
from stretto.backends.cpu.kernels.matmul import Product
from stretto.backends.cpu.kernels.repack import Fetch, Fetching
from stretto.backends.cpu.lowering.builder import Arguments, Builder, load, padded, times
from stretto.backends.cpu.tables import counter
from stretto.backends.layout.activations import FLOATS, RowLayout, blocks_in
from stretto.backends.layout.panels import packed_size, panels_for
from stretto.formats.open_files import pread_address
from stretto.graph.experts import Experts, Projection, Route
from stretto.graph.functions import LIMITS
from stretto.jit import memory
from stretto.jit.targets import Target


class Slots:
    """Where a layer's experts lie, and the tables that say which are fetched and which run."""

    def __init__(self, op: Experts, count: int, routes: int, target: Target) -> None:
        experts = op.route.routing.experts
        *self.offsets, self.size = 0, *accumulate(packed_size(s[0], target) for s in op.stacks)
        self.count, self.whole = count, Buffer(count * self.size, lasting=True)
        self.matrices = [Buffer(0, True, within=(self.whole, offset)) for offset in self.offsets]
        self.batches = memory.allocate((experts + routes // ROWS_PER_TILE, Batch.SIZE), np.int32)
        self.fetching = memory.allocate((count, Fetching.SIZE), np.int64)
        self.batch_count, self.fetch_count = counter(), counter()
        self.files = [counter() for _ in op.stacks]  # the descriptor of each matrix's file


@dataclass(frozen=True)
class Mixture:
    """With fewer slots than experts, the host acts after `sorting` and runs `body` in waves."""

    op: Experts
    slots: Slots
    uses: NDArray[np.int64]  # of each expert, ever
    routes: Buffer
    sorting: list[Job]
    forecast: list[Job]  # of the next layer's routes
    body: list[Job]
    weighing: Job

    @property
    def jobs(self) -> list[Job]:
        return [*self.sorting, *self.forecast, *self.body, self.weighing]

    @property
    def is_cached(self) -> bool:
        return self.slots.count < len(self.uses)


def lower_route(builder: Builder, op: Route) -> Job:
    given: Arguments = {"logits": builder.buffer(op.logits), "factors": padded(op.factors)}
    if op.table is None:
        return builder.by_row(op, FLOATS, RouteRow(op.routing), bias=padded(op.bias), **given)
    every = np.arange(builder.limits.rows, dtype=np.int32)
    given |= {"table": np.ascontiguousarray(op.table, np.int32), "tokens": builder.tables.tokens}
    given["rows"] = builder.tables.wanted if op.only_logits_rows else every
    return builder.by_row(op, FLOATS, RouteRow(op.routing, has_table=True), **given)


def lower_experts(
    builder: Builder, op: Experts, form: RowLayout, count: int, forecast: list[Job]
) -> Mixture:
    routing, rows = op.route.routing, builder.tables.count(op.only_logits_rows)
    most, routes = builder.most_rows(op) * routing.ranks, builder.buffer(op.route)
    slots, places = Slots(op, count, most, builder.target), Buffer(4 * most)
    products = [Product(panels_for(s[0].format, builder.target), s[0].columns) for s in op.stacks]
    forms = [product.layout.activations for product in products]
    spread = {each: Buffer(most * each.stride(op.x.width)) for each in forms[:-1]}
    hidden = Buffer(most * forms[-1].stride(op.hidden))
    results, uses = Buffer(most * FLOATS.stride(op.width)), np.zeros(routing.experts, np.int64)

    def project(n: int, projection: Projection, x: Buffer, arguments: Arguments) -> formula.Term:
        product = times(x, slots.matrices[n], products[n], arguments)
        if projection.bias is None:
            return product
        bias = padded(projection.bias)
        return formula.Apply(
            "add", (product, load(bias, bias[0].nbytes, arguments, by_expert=True))
        )

    def batched(
        term: formula.Term, out: Buffer, width: int, form: RowLayout, given: Arguments
    ) -> Job:
        given |= {"out": out, "stride": form.stride(width), "blocks": blocks_in(width)}
        given |= {"batches": slots.batches, "slot_bytes": slots.size}
        kernel = formula.Formula(term, form, is_batched=True)
        return Job(kernel, given, out, slots.batch_count, blocks_in(width))

    given: Arguments = {"routes": routes, "places": places, "rows": rows, "uses": uses}
    given |= {"batches": slots.batches, "batch_count": slots.batch_count}
    sorting = [Job(SortRoutes(routing.experts, routing.ranks), given, places, np.ones(1, np.int64))]
    for each, out in spread.items():
        given = {"x": builder.buffer(op.x), "places": places, "out": out}
        sorting.append(Job(SpreadRow(op.x.width, routing.ranks, each), given, out, rows))

    up, down = Arguments(), Arguments()
    terms = tuple(project(n, each, spread[forms[n]], up) for n, each in enumerate(op.ups))
    if op.limit:
        pairs = zip(LIMITS, terms, strict=False)
        terms = tuple(formula.Apply(name, (term, op.limit)) for name, term in pairs)
    body = [
        *(_fetches(op, slots, products) if count < routing.experts else ()),
        batched(formula.Apply(op.function, terms), hidden, op.hidden, forms[-1], up),
        batched(project(-1, op.down, hidden, down), results, op.width, FLOATS, down),
    ]
    kernel = WeighRow(op.width, routing.ranks, form)
    weighing = builder.by_row(op, form, kernel, routes=routes, places=places, results=results)
    weighing = replace(weighing, holds=(hidden, *spread.values()))
    return Mixture(op, slots, uses, routes, sorting, forecast, body, weighing)


def _fetches(op: Experts, slots: Slots, products: list[Product]) -> list[Job]:
    """They fill slots that the same wave does not read, so no barrier parts them from it."""
    jobs = []
    for stack, product, to, file in zip(
        op.stacks, products, slots.matrices, slots.files, strict=True
    ):
        kernel = Fetch(product.layout, stack[0].rows, stack[0].columns)
        arguments: Arguments = {"slots": to, "slot_bytes": slots.size, "fetching": slots.fetching}
        arguments |= {"offset": stack[0].offset, "spacing": stack.tensor.size // len(stack)}
        arguments |= {"file": file, "pread": pread_address()}
        jobs.append(Job(kernel, arguments, None, slots.fetch_count, kernel.tiles))
    return jobs
