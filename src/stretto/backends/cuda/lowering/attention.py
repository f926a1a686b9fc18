"""Lowering KV caches and attention."""

from dataclasses import dataclass, replace

from stretto.backends.cuda.kernels.attention import CLASSES, Attend, Attended, Masking, Partials
from stretto.backends.cuda.kernels.heads import CacheSlots, Heads, Queries, RotateBack, StoreHeads
from stretto.backends.cuda.kernels.pages import MoveAccepted, Pages, head_bytes, value_lead
from stretto.backends.cuda.kernels.quantise_pages import QuantisePages
from stretto.backends.cuda.kernels.softmax import CHANNEL_GROUP, QUERIES, STATISTICS
from stretto.backends.cuda.lowering.builder import Builder, Job, JobBuilder
from stretto.backends.gpu.arrays import Scratch, Stored, padded
from stretto.backends.gpu.driver import Grid
from stretto.backends.gpu.tables import Shape
from stretto.backends.layout.activations import BLOCK
from stretto.backends.layout.pages import page_layout
from stretto.formats.caches import Basis
from stretto.graph.attention import Attention, KeyValues, Rope
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.ops import Norm, Op
from stretto.graph.step import MAX_TREE_ROWS
from stretto.jit.nvptx import PtxKernel

# Attention is split by class for as many rows as have their partial results fit these bytes.
_PARTIALS_BYTES = 48 << 20
_MIN_SPLIT_ROWS = 4


@dataclass(frozen=True)
class Cache:
    """The arrays of one KV cache. A quantised cache has a second one, for its f16 tail."""

    op: KeyValues
    arrays: dict[CacheKind, Stored]

    @staticmethod
    def allocate(builder: Builder, op: KeyValues) -> "Cache":
        arrays = {}
        for kind in dict.fromkeys((op.kind, op.f16_kind)):
            layout = page_layout(op, is_packed=kind == op.kind)
            arrays[kind] = builder.allocate_pages(kind, op.heads * head_bytes(layout))
        return Cache(op, arrays)

    def pages(self, job: JobBuilder, kind: CacheKind, *, writes: bool = False) -> Pages:
        array = job.write(self.arrays[kind]) if writes else job.read(self.arrays[kind])
        layout = page_layout(self.op, is_packed=kind == self.op.kind)
        return Pages(array, layout, job.builder.table_kinds.index(kind))


def _heads(
    job: JobBuilder, op: Op, size: int, basis: Basis | None, destination: Queries | CacheSlots
) -> Heads:
    """The heads of an op. Their RoPE, and a norm of each head before it, are fused in."""
    builder = job.builder
    has_rope = isinstance(op, Rope) and op.head_size == size and builder.can_fuse(op)
    inner = op.inputs[0] if has_rope else op
    if isinstance(inner, Norm) and len(inner.weight) == size and builder.can_fuse(inner):
        statistics = job.define_norm(inner)
        return Heads(job.computed(op), size, statistics, basis, destination)
    return Heads(job.term(op), size, None, basis, destination)


def _keys_and_values(job: JobBuilder, cache: Cache) -> list[Heads]:
    op = cache.op
    pages = cache.pages(job, op.f16_kind, writes=True)
    sizes = (op.key_size, op.value_size)
    return [
        _heads(job, x, size, basis, CacheSlots(pages, panel))
        for x, size, basis, panel in zip(op.inputs, sizes, op.bases, pages.panels, strict=False)
    ]


def _store_heads(job: JobBuilder, parts: list[Heads], *, only_logits_rows: bool = False) -> Job:
    kernel = StoreHeads(tuple(parts))
    return job.job(kernel, lambda shape: (shape.count(only_logits_rows), kernel.heads, 1))


def _upkeep(builder: Builder, cache: Cache) -> list[Job]:
    """The jobs that follow a store. Those that commit draft trees are added to the builder."""
    op = cache.op
    quantising = []
    if op.is_packed:
        job = JobBuilder(builder)
        kernel = QuantisePages(
            cache.pages(job, op.f16_kind), cache.pages(job, op.kind, writes=True)
        )
        panels = len(kernel.pages.panels)
        quantising.append(job.job(kernel, lambda shape: (shape.filled_pages, op.heads, panels)))
    job = JobBuilder(builder)
    mover = MoveAccepted(cache.pages(job, op.f16_kind, writes=True))
    moving = job.job(mover, lambda shape: (op.heads if shape.copies else 0, 1, 1))
    builder.commit_jobs += [moving, *quantising]
    return quantising


def store(builder: Builder, cache: Cache) -> list[Job]:
    """Store a step's keys and values as f16, and quantise the pages that this fills."""
    job = JobBuilder(builder)
    return [_store_heads(job, _keys_and_values(job, cache)), *_upkeep(builder, cache)]


class AttentionLowering:
    """Builds the jobs of one `Attention` op, and owns the arrays that they share."""

    def __init__(self, builder: Builder, op: Attention, cache: Cache) -> None:
        self._builder = builder
        self._op = op
        self._cache = cache
        self._masking = Masking(
            only_logits_rows=op.only_logits_rows,
            mask=op.mask,
            window=op.lossy_window or op.cache.window,
            is_chunked=op.is_chunked,
            keeps_pinned=bool(op.lossy_window),
            sees_whole_pictures=op.sees_whole_pictures,
        )
        max_rows = builder.max_rows(op)
        self._key_size, self._value_size = op.cache.stored_sizes
        self._queries = Scratch(4 * op.heads * padded(self._key_size), max_rows)

        self._lead = value_lead(page_layout(op.cache, is_packed=False))
        self._channels = -(-(self._lead + self._value_size) // CHANNEL_GROUP) * CHANNEL_GROUP
        row_bytes = 4 * op.heads * (self._channels + STATISTICS)
        affordable = max(_PARTIALS_BYTES // (CLASSES * row_bytes), _MIN_SPLIT_ROWS)
        self._max_split_rows = min(affordable, MAX_TREE_ROWS // 2)
        self._partials = Scratch(row_bytes, max_rows, CLASSES * min(self._max_split_rows, max_rows))

    def jobs(self, result: Op, *, stores: bool) -> list[Job]:
        """The jobs that lead to `result`, which is the op or a pointwise function of it.

        If it `stores`, the keys and values are written together with the queries.
        """
        op = self._op
        merging = self._merge(result)
        job = JobBuilder(self._builder)
        queries = Queries(job.write(self._queries), op.heads, self._key_size)
        parts = [_heads(job, op.queries, op.cache.key_size, op.cache.bases[0], queries)]
        upkeep = []
        if stores:
            parts += _keys_and_values(job, self._cache)
            upkeep = _upkeep(self._builder, self._cache)
        storing = _store_heads(job, parts, only_logits_rows=op.only_logits_rows)
        return [storing, *upkeep, self._attend(), merging]

    def _attend(self) -> Job:
        op = self._op
        job = JobBuilder(self._builder)
        # All of a warp's heads must share one KV head, so their number divides that of the group.
        group = op.heads // op.cache.heads
        heads = max(count for count in range(1, QUERIES + 1) if group % count == 0)
        split = Attend(
            queries=Queries(job.read(self._queries), op.heads, self._key_size),
            f16_pages=self._cache.pages(job, op.cache.f16_kind),
            quantised_pages=self._cache.pages(job, op.cache.kind) if op.cache.is_packed else None,
            masking=self._masking,
            scale=float(op.scale),
            softcap=float(op.softcap),
            partials=Partials(
                job.write(self._partials), op.heads, self._channels, self._max_split_rows
            ),
            heads=heads,
            rows=1,
            is_split=True,
        )
        for_single_rows = replace(split, is_split=False)
        for_chains = replace(for_single_rows, rows=QUERIES // heads)

        def plan(shape: Shape) -> tuple[PtxKernel, Grid]:
            rows = shape.count(op.only_logits_rows)
            if rows <= self._max_split_rows:
                return split, (rows, split.runs, CLASSES)
            # The rows of a tree would only take turns in a warp that they shared.
            kernel = for_single_rows if shape.tree_rows else for_chains
            return kernel, (-(-rows // (kernel.rows * kernel.warps)), kernel.runs, 1)

        return job.job_with_plan(plan)

    def _merge(self, result: Op) -> Job:
        op = self._op
        job = JobBuilder(self._builder)
        partials = Partials(
            job.read(self._partials), op.heads, self._channels, self._max_split_rows
        )
        sinks = None if op.sinks is None else job.constant(op.sinks)
        attended = Attended(partials, self._masking, self._value_size, self._lead, sinks)
        basis = op.cache.bases[1]
        if not basis:
            job.define(op, attended)
            return job.pointwise_job(result, job.computed_around(result, [op]), job.output(result))
        assert result is op
        kernel = RotateBack(
            attended, basis, job.output(op, has_whole_blocks=basis.size % BLOCK == 0)
        )
        return job.job(kernel, lambda shape: (shape.count(op.only_logits_rows), op.heads, 1))
