"""From ops to fused jobs.

Ops are visited last to first. A consumer either asks for an input in the form that suits it, or
computes that input itself; an op that nobody has asked for has been fused away.
"""

from itertools import pairwise

from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.lowering import rows
from stretto.backends.cpu.lowering.attention import Caches, lower_rope
from stretto.backends.cpu.lowering.builder import Arguments, Builder, load
from stretto.backends.cpu.lowering.experts import Mixture, lower_experts, lower_route
from stretto.backends.cpu.lowering.recurrent import States
from stretto.backends.cpu.lowering.sparse import Stores
from stretto.backends.cpu.tables import StepTables
from stretto.backends.layout.activations import FLOATS, RowLayout
from stretto.backends.residency import RESIDENT, Residency
from stretto.graph import ops
from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.cache_kinds import STATE, CacheKind
from stretto.graph.experts import Experts, Route
from stretto.graph.ops import Op
from stretto.graph.program import Graph
from stretto.graph.recurrent import Recurrent
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.graph.step import Limits
from stretto.jit.targets import Target

_ONLY_FLOATS = (
    ops.Embed | Rotations | ops.Sample | ops.Overlay | ops.AllReduce | Route | Recurrent
) | (TopKIndexer | SparseAttention)


class Lowering:
    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        tables: StepTables,
        target: Target,
        residency: Residency = RESIDENT,
        beside: "Lowering | None" = None,  # which has the caches that the graph borrows
    ) -> None:
        self._builder = builder = Builder(graph, limits, tables, target)
        self._residency = residency
        self._caches: Caches = Caches(builder, graph.caches, beside._caches if beside else None)
        self._following = dict(pairwise(graph.mixtures))
        self._stores = Stores(builder, graph.entries)
        if self._caches.pages.keys() & self._stores.pages.keys():
            raise NotImplementedError("a page holds either entries, or keys and values")
        self.pages: dict[CacheKind, Buffer] = self._caches.pages | self._stores.pages
        if graph.recurrent:
            self._states = States(builder, graph.recurrent)
            self.pages[STATE] = self._states.records
        self.page_bytes = {
            kind: b.size // tables.by_kind[kind].pages for kind, b in self.pages.items()
        }
        self.mixtures: list[Mixture] = []
        self.exchanges: list[tuple[Op, Job]] = []  # after each, the host sums its result
        self.lazy: dict[ops.Embed, Buffer] = {}  # the panels that get a step's rows of a table
        self.jobs = self._lower_all(graph.ops)
        for op in graph.inputs.values():
            self.jobs[:0] = self._conversions(op)
        self.ends, self.keeping = builder.ends, builder.keeping

    def _lower_all(self, listed: list[Op]) -> list[Job]:
        return [job for jobs in reversed(list(map(self._lower, listed[::-1]))) for job in jobs]

    def _lower(self, op: Op) -> list[Job]:
        if isinstance(op, KeyValues):
            return self._caches.store(op)
        if isinstance(op, Entries):
            return self._stores.store(op)
        wishes = self._builder.wishes[op]
        if not wishes:
            return []
        if len(wishes) == 1 and not isinstance(op, _ONLY_FLOATS):
            return self._produce(op, *wishes)
        return self._produce(op, FLOATS) + self._conversions(op)

    def _conversions(self, op: Op) -> list[Job]:
        arguments: Arguments = {}
        floats = load(self._builder.buffer(op), FLOATS.stride(op.width), arguments)
        others = [form for form in self._builder.wishes[op] if form != FLOATS]
        return [self._builder.evaluate(op, floats, form, arguments) for form in others]

    def _produce(self, op: Op, form: RowLayout) -> list[Job]:
        match op:
            case Attention():
                return self._caches.attend(op, form)
            case Rope():
                return [lower_rope(self._builder, op, form)]
            case TopKIndexer():
                return self._stores.choose(op)
            case SparseAttention():
                return self._stores.attend(op)
            case Recurrent():
                return self._states.lower(op)
            case ops.AllReduce():
                job = rows.copy(self._builder, op.x, op)
                self.exchanges.insert(0, (op, job))
                return [job]
            case Route():
                return [lower_route(self._builder, op)]
            case Experts():
                return self._experts(op, form)
            case ops.Embed() if op.table in self._residency.lazy:
                job, self.lazy[op] = rows.lower_lazy(self._builder, op)
                return [job]
        return rows.lower(self._builder, op, form)

    def _experts(self, op: Experts, form: RowLayout) -> list[Job]:
        count, forecast = op.route.routing.experts, []
        slots = min(self._residency.slots or count, count)
        if slots < count and op in self._following:
            chain = self._following[op].route.forecast(op.route)
            self._builder.readers.update(each.inputs[0] for each in chain)
            self._builder.buffer(chain[-1], lasting=True)
            forecast = self._lower_all(chain)
        self.mixtures.insert(0, mixture := lower_experts(self._builder, op, form, slots, forecast))
        return mixture.jobs
