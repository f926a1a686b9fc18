"""Lowering: from a graph's ops to fused jobs.

Ops are visited last to first. A consumer either requests an input in the layout that suits it, or
computes that input itself. An op that nobody has requested has been fused away.
"""

from itertools import pairwise

from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.kernels.formula import ONE_WORKER, Workers
from stretto.backends.cpu.lowering import rows
from stretto.backends.cpu.lowering.adapters import lower_shrink
from stretto.backends.cpu.lowering.attention import KVCaches, lower_rope
from stretto.backends.cpu.lowering.builder import Arguments, Builder, load_term
from stretto.backends.cpu.lowering.encoding import (
    lower_mean_pool,
    lower_merge_rows,
    lower_span_attention,
)
from stretto.backends.cpu.lowering.experts import Mixture, lower_experts, lower_route
from stretto.backends.cpu.lowering.recurrent import RecurrentStates
from stretto.backends.cpu.lowering.sparse import EntryCaches
from stretto.backends.cpu.lowering.word_matmul import lower_word_matmul
from stretto.backends.cpu.tables import StepTables
from stretto.backends.layout.activations import BLOCK, FLOATS, RowLayout
from stretto.backends.residency import RESIDENT, Residency
from stretto.graph import ops
from stretto.graph.adapters import Shrink
from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.cache_kinds import STATE, CacheKind
from stretto.graph.encoding import MeanPool, MergeRows, SpanAttention
from stretto.graph.experts import Experts, Route
from stretto.graph.ops import Op
from stretto.graph.pictures import HostRows
from stretto.graph.program import Graph
from stretto.graph.recurrent import Recurrent
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.graph.step import Limits
from stretto.jit.targets import Target

# The kernels of these ops cannot quantise their results. That takes a job of its own.
_WRITE_ONLY_FLOATS = (
    ops.AllReduce,
    ops.Embed,
    ops.Overlay,
    ops.Sample,
    Recurrent,
    Rotations,
    Route,
    Shrink,
    SparseAttention,
    TopKIndexer,
)


def _can_quantise(op: Op) -> bool:
    if isinstance(op, SpanAttention):  # A tile writes one head.
        return op.value_size % BLOCK == 0
    return not isinstance(op, _WRITE_ONLY_FLOATS)


class Lowering:
    """A graph's jobs and buffers. The buffers have no memory yet, so planning uses it too."""

    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        tables: StepTables,
        target: Target,
        residency: Residency = RESIDENT,
        shared_with: "Lowering | None" = None,  # which has the KV caches that the graph borrows
        workers: Workers = ONE_WORKER,  # No buffer depends on them.
    ) -> None:
        builder = Builder(graph, limits, tables, target, workers)
        self._builder = builder
        self._residency = residency
        self._next_mixture = dict(pairwise(graph.mixtures))
        borrowed = shared_with._kv_caches if shared_with else None
        self._kv_caches: KVCaches = KVCaches(builder, graph.caches, borrowed)
        self._entry_caches = EntryCaches(builder, graph.entries)
        if self._kv_caches.pages.keys() & self._entry_caches.pages.keys():
            raise NotImplementedError("a page holds either entries, or keys and values")

        # The pool of pages of each kind of cache.
        self.pages: dict[CacheKind, Buffer] = self._kv_caches.pages | self._entry_caches.pages
        if graph.recurrent:
            self._states = RecurrentStates(builder, graph.recurrent)
            self.pages[STATE] = self._states.records
        self.page_bytes = {
            kind: pool.size // tables.by_kind[kind].pages for kind, pool in self.pages.items()
        }

        self.mixtures: list[Mixture] = []
        self.all_reduces: list[tuple[Op, Job]] = []  # After each job, the host sums its result.
        self.lazy_tables: dict[ops.Embed, Buffer] = {}  # the panels that get a step's rows
        self.jobs = self._lower_all(graph.ops)
        for op in graph.inputs.values():
            self.jobs[:0] = self._conversions(op)
        self.commit_jobs = builder.commit_jobs
        self.io_buffers = builder.io_buffers

    def _lower_all(self, listed: list[Op]) -> list[Job]:
        """Lower the ops last to first, and return their jobs first to last."""
        jobs_by_op = [self._lower(op) for op in reversed(listed)]
        return [job for jobs in reversed(jobs_by_op) for job in jobs]

    def _lower(self, op: Op) -> list[Job]:
        if isinstance(op, KeyValues):
            return self._kv_caches.store(op)
        if isinstance(op, Entries):
            return self._entry_caches.store(op)
        if isinstance(op, HostRows):
            return self._conversions(op)
        layouts = self._builder.requested[op]
        if not layouts:
            return []
        if len(layouts) == 1 and _can_quantise(op):
            (layout,) = layouts
            return self._produce(op, layout)
        return self._produce(op, FLOATS) + self._conversions(op)

    def _conversions(self, op: Op) -> list[Job]:
        """The jobs that turn the op's f32 result into each other layout that was requested."""
        arguments: Arguments = {}
        floats = load_term(self._builder.buffer(op), FLOATS.stride(op.width), arguments)
        others = [layout for layout in self._builder.requested[op] if layout != FLOATS]
        return [self._builder.formula_job(op, floats, layout, arguments) for layout in others]

    def _produce(self, op: Op, layout: RowLayout) -> list[Job]:
        match op:
            case Attention():
                return self._kv_caches.attend(op, layout)
            case SpanAttention():
                return [lower_span_attention(self._builder, op, layout)]
            case ops.Linear() if self._builder.multiplies_words(op):
                return lower_word_matmul(self._builder, op, layout)
            case MeanPool():
                return [lower_mean_pool(self._builder, op, layout)]
            case MergeRows():
                return [lower_merge_rows(self._builder, op, layout)]
            case Shrink():
                return [lower_shrink(self._builder, op)]
            case Rope():
                return [lower_rope(self._builder, op, layout)]
            case TopKIndexer():
                return self._entry_caches.select_top_k(op)
            case SparseAttention():
                return self._entry_caches.attend(op)
            case Recurrent():
                return self._states.lower(op)
            case ops.AllReduce():
                job = rows.copy(self._builder, op.x, op)
                self.all_reduces.insert(0, (op, job))
                return [job]
            case Route():
                return [lower_route(self._builder, op)]
            case Experts():
                return self._experts(op, layout)
            case ops.Embed() if op.table in self._residency.lazy:
                job, self.lazy_tables[op] = rows.lower_lazy_embed(self._builder, op)
                return [job]
        return rows.lower(self._builder, op, layout)

    def _experts(self, op: Experts, layout: RowLayout) -> list[Job]:
        experts = op.route.routing.experts
        slots = min(self._residency.slots or experts, experts)
        forecast = []
        if slots < experts and op in self._next_mixture:
            # The next layer's router, run on this layer's input, tells which experts to prefetch.
            chain = self._next_mixture[op].route.forecast(op.route)
            self._builder.consumers.update(each.inputs[0] for each in chain)
            self._builder.buffer(chain[-1], lasting=True)
            forecast = self._lower_all(chain)
        mixture = lower_experts(self._builder, op, layout, slots, forecast)
        self.mixtures.insert(0, mixture)
        return mixture.jobs
