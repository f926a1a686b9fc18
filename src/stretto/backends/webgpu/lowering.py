"""Lowering a graph's ops to WGSL jobs.

Ops are visited from last to first. A job either loads an input's result or computes that input
itself, so an op whose result no later job loads has been fused, and needs no job of its own.
"""

from collections.abc import Sequence

from stretto.backends.gpu.arrays import Scratch, Stored
from stretto.backends.gpu.hybrid import MAX_CPU_ROWS
from stretto.backends.gpu.lowered import LoweredGraph, Mixture, PagedArray
from stretto.backends.layout.pages import page_layout
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.kernels import (
    attention,
    experts,
    heads,
    recurrent,
    routing,
    rows,
    sparse,
)
from stretto.backends.webgpu.kernels.functions import FUNCTIONS
from stretto.backends.webgpu.kernels.pack import quantise_pages
from stretto.backends.webgpu.kernels.pages import Pages
from stretto.backends.webgpu.kernels.sample import sample
from stretto.backends.webgpu.shader import POINTWISE, Builder, Job, Shader
from stretto.graph import ops
from stretto.graph.attention import Attention, KeyValues
from stretto.graph.cache_kinds import STATE, CacheKind
from stretto.graph.experts import Experts, Route
from stretto.graph.ops import Op
from stretto.graph.pictures import HostRows
from stretto.graph.program import Graph
from stretto.graph.recurrent import Convolution, Pooling, Recurrence, Recurrent
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.graph.step import Limits
from stretto.graph.streams import Blend, Moments, Sinkhorn
from stretto.jit.targets import Target

_MAX_FUSED_MATMULS = 2  # the gate and up projections
_MAX_MERGED_MATMULS = 3  # the query, key and value projections
_MAX_ARRAYS_TO_MERGE = 7  # A merged job must stay within the 16 bindings that every GPU offers.

_SUPPORTED_OPS = (
    POINTWISE
    | (ops.Input | ops.Embed | ops.Linear | ops.HeadLinear | ops.Norm | ops.AllReduce | ops.Sample)
    | (KeyValues | Attention | Entries | TopKIndexer | SparseAttention)
    | (Convolution | Recurrence | Pooling)
    | (Route | Experts | Blend | Moments | Sinkhorn)
    | HostRows
)


def has_kernel(op: Op) -> bool:
    """Whether `Lowering` can lower the op."""
    if isinstance(op, ops.Elementwise):
        return op.function in FUNCTIONS
    return isinstance(op, _SUPPORTED_OPS)


class Lowering:
    """Lowers one graph into `result`.

    `slots` is the number of experts that each layer holds, or 0 for all. `shared_with` has the KV
    caches that the graph borrows.
    """

    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        adapter: Adapter,
        target: Target,
        slots: int = 0,
        shared_with: "Lowering | None" = None,
    ) -> None:
        self._builder = builder = Builder(graph, limits, adapter, target)
        self._slots = slots
        self._pages: dict[CacheKind, list[PagedArray]] = {}
        self._mixtures: list[Mixture[Job]] = []
        self._single_matmuls: dict[Job, rows.Section] = {}  # the jobs that might be merged

        self._kv_caches: dict[tuple[Op, CacheKind], Pages] = {}
        if shared_with:
            self._kv_caches |= shared_with._kv_caches
        for cache in graph.caches:
            self._allocate_kv_cache(cache)
        self._sparse_caches = {op: self._allocate_sparse_cache(op) for op in graph.entries}

        jobs_of = {op: self._lower(op) for op in reversed(graph.ops)}
        sources = {job: op for op in graph.ops for job in jobs_of[op]}
        self.result = LoweredGraph(
            graph=graph,
            limits=limits,
            jobs=self._merge_matmuls(list(sources)),
            commit_jobs=builder.commit_jobs,
            sources=dict(sources.items()),
            results=builder.results,
            sampled_tokens=builder.sampled_tokens,
            overflow=builder.overflow,
            table_kinds=builder.table_kinds,
            pages=self._pages,
            mixtures=self._mixtures,
        )

    def _allocate_pages(self, kind: CacheKind, page_bytes: int, extra_bytes: int = 0) -> Stored:
        array = Stored(page_bytes * self._builder.limits.pages[kind] + extra_bytes)
        self._pages.setdefault(kind, []).append(PagedArray(array, page_bytes))
        return array

    def _allocate_kv_cache(self, op: KeyValues) -> None:
        """A quantised KV cache has a second array, for its f16 tail."""
        for kind in dict.fromkeys((op.kind, op.f16_kind)):
            layout = page_layout(op, is_packed=kind == op.kind)
            array = self._allocate_pages(kind, 4 * op.heads * Pages.head_words(layout))
            self._kv_caches[op, kind] = Pages(layout, kind, array)

    def _allocate_sparse_cache(self, op: Entries) -> sparse.Store:
        """Behind its pages there is one entry for each row of a draft tree."""
        entry_bytes = sparse.Store.entry_bytes(op)
        tree_bytes = entry_bytes * self._builder.limits.tree_rows
        return sparse.Store(op, self._allocate_pages(op.kind, entry_bytes * op.slots, tree_bytes))

    def _lower(self, op: Op) -> list[Job]:
        builder = self._builder
        if isinstance(op, KeyValues):
            return self._lower_kv_store(op)
        if isinstance(op, Entries):
            return [sparse.store(builder, self._sparse_caches[op])]
        if op not in builder.results:
            return []  # It has been fused into its reader.
        match op:
            case HostRows():
                return []
            case Attention():
                cache = op.cache
                quantised = self._kv_caches[cache, cache.kind] if cache.is_packed else None
                f16_pages = self._kv_caches[cache, cache.f16_kind]
                return attention.attend(builder, op, f16_pages, quantised)
            case TopKIndexer():
                return sparse.choose(builder, op, self._sparse_caches[op.keys])
            case SparseAttention():
                summaries = self._sparse_caches[op.summaries] if op.summaries else None
                return [sparse.attend(builder, op, self._sparse_caches[op.cache], summaries)]
            case Recurrent():
                states = self._allocate_pages(STATE, recurrent.record_bytes(op))
                return recurrent.recur(builder, op, states)
            case Route():
                return [routing.route(builder, op)]
            case Experts():
                expert_count = op.route.routing.experts
                slots = min(self._slots or expert_count, expert_count)
                mixture = experts.mixture(builder, op, slots, MAX_CPU_ROWS)
                self._mixtures.insert(0, mixture)
                return mixture.jobs
            case ops.Embed():
                return rows.embed(builder, op)
            case ops.HeadLinear():
                return rows.head_linear(builder, op)
            case Moments():
                return [rows.moments(builder, op)]
            case ops.Sample():
                return [sample(builder, op)]
        return self._lower_fused(op)

    def _lower_kv_store(self, op: KeyValues) -> list[Job]:
        """Store a step's keys and values as f16, and quantise the pages that this fills."""
        builder = self._builder
        f16_pages = self._kv_caches[op, op.f16_kind]
        quantising = []
        if op.is_packed:
            quantising.append(quantise_pages(builder, f16_pages, self._kv_caches[op, op.kind]))
        builder.commit_jobs += [heads.copy_kept(builder, f16_pages), *quantising]
        return [heads.store(builder, op, f16_pages), *quantising]

    def _lower_fused(self, op: Op) -> list[Job]:
        """Compute a pointwise op in the epilogue of a matmul or a norm that only it reads."""
        builder = self._builder
        fusable = Shader(builder).fusable(op)
        matmuls = [each for each in fusable if isinstance(each, ops.Linear)]
        if matmuls:
            same_input = [each for each in matmuls if each.x is matmuls[0].x]
            return self._lower_matmuls(op, same_input[:_MAX_FUSED_MATMULS])
        norms = [each for each in fusable if isinstance(each, ops.Norm)]
        if norms:
            return [rows.normed(builder, op, norms[0])]
        return [rows.pointwise(builder, op)]

    def _lower_matmuls(self, op: Op, matmuls: list[ops.Linear]) -> list[Job]:
        """Matrices that are too large for one binding get a job for each piece."""
        pieces = self._builder.pieces(*(each.weight for each in matmuls))
        sections = [rows.Section(op, matmuls, piece) for piece in pieces]
        jobs = [rows.linear(self._builder, [section]) for section in sections]
        if len(jobs) == 1 and len(matmuls) == 1:
            self._single_matmuls[jobs[0]] = sections[0]
        return jobs

    def _mergeable_input(self, job: Job) -> Op | None:
        """The input of a job that is one matmul and loads no other op's result, or else None."""
        if job not in self._single_matmuls:
            return None
        loaded = [
            array
            for (array, _), is_written in job.shader.bindings.items()
            if isinstance(array, Scratch) and not is_written
        ]
        if len(loaded) != 1 or len(job.arrays) > _MAX_ARRAYS_TO_MERGE:
            return None
        return self._single_matmuls[job].linears[0].x

    def _merge_matmuls(self, jobs: Sequence[Job]) -> list[Job]:
        """Make one job of neighbouring matmuls that have the same input."""
        runs: list[list[Job]] = []
        run_input = None
        for job in jobs:
            x = self._mergeable_input(job)
            if x is not None and x is run_input and len(runs[-1]) < _MAX_MERGED_MATMULS:
                runs[-1].append(job)
            else:
                runs.append([job])
                run_input = x
        merged = []
        for run in runs:
            if len(run) == 1:
                merged.append(run[0])
            else:
                sections = [self._single_matmuls[job] for job in run]
                merged.append(rows.linear(self._builder, sections))
        return merged
