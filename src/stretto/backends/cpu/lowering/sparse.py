"""Lowering sparse attention: its cached entries, the top-k indexer, and the attention itself."""

from dataclasses import replace

import numpy as np

from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.kernels import sparse
from stretto.backends.cpu.lowering.builder import (
    Arguments,
    Builder,
    lay_out_pages,
    padded,
    whole_lines,
)
from stretto.backends.layout.activations import FLOATS
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.jit.values import f16, u32


class EntryCaches:
    """The pools of pages that hold a graph's entries, and the jobs that write and read them."""

    def __init__(self, builder: Builder, entries: list[Entries]) -> None:
        self._builder = builder
        self.pages: dict[CacheKind, Buffer] = {}
        self._layers: dict[Entries, Buffer] = {}
        self._tree_buffers = {
            op: Buffer(f16.size * op.width * builder.limits.tree_rows, lasting=True)
            for op in entries
        }
        for kind in dict.fromkeys(op.kind for op in entries):
            layers = [op for op in entries if op.kind == kind]
            sizes = [whole_lines(f16.size * op.slots * op.width) for op in layers]
            self.pages[kind], parts = lay_out_pages(sizes, builder.limits.pages[kind])
            self._layers |= zip(layers, parts, strict=True)

    def _cache(self, name: str, op: Entries, arguments: Arguments) -> sparse.EntryCache:
        """How a kernel finds the op's entries. It adds what the kernel needs to `arguments`."""
        tables = self._builder.tables
        cache_tables = tables.caches[op.kind]
        arguments |= {
            name: self._layers[op],
            f"{name}_tree": self._tree_buffers[op],
            f"{name}_tables": cache_tables.page_tables,
            "row_infos": tables.entries.row_infos,
            "paths": tables.entries.paths,
        }
        page_stride = self.pages[op.kind].size // cache_tables.pages
        return sparse.EntryCache(name, op.width, op.period, page_stride)

    def store(self, op: Entries) -> list[Job]:
        builder = self._builder
        tables = builder.tables
        pages = self._layers[op]
        arguments: Arguments = {}
        cache = self._cache("entries", op, arguments)
        if builder.limits.tree_rows:
            commit = sparse.StoreEntry(cache, is_commit=True)
            for_commit = arguments | {"accepted": tables.entries.accepted}
            builder.commit_jobs.append(
                Job(commit, for_commit, pages, tables.entries.accepted_count)
            )
        arguments["x"] = builder.buffer(op.x)
        store = sparse.StoreEntry(cache, is_commit=False)
        return [Job(store, arguments, pages, tables.row_count())]

    def select_top_k(self, op: TopKIndexer) -> list[Job]:
        builder = self._builder
        period = op.keys.period
        shortlist_bytes = 2 * op.top_k * u32.size
        shortlists = Buffer(builder.limits.rows * sparse.SHORTLISTS * shortlist_bytes)
        arguments: Arguments = {"queries": builder.buffer(op.queries), "shortlists": shortlists}
        if op.weights:
            arguments["weights"] = builder.buffer(op.weights)
        shortlist = sparse.Shortlist(
            keys=self._cache("keys", op.keys, arguments),
            heads=op.heads,
            budget=op.top_k,
            max_groups=builder.limits.context // period,
            has_weights=bool(op.weights),
        )
        merge = sparse.MergeShortlists(period, op.top_k)
        row_infos = builder.tables.entries.row_infos
        return [
            Job(shortlist, arguments, shortlists, builder.tables.row_count(), sparse.SHORTLISTS),
            builder.row_job(op, FLOATS, merge, shortlists=shortlists, row_infos=row_infos),
        ]

    def attend(self, op: SparseAttention) -> list[Job]:
        builder = self._builder
        arguments: Arguments = {"queries": builder.buffer(op.queries)}
        if op.indexer:
            arguments["choice"] = builder.buffer(op.indexer)
        if not op.expands_groups:
            arguments["window"] = op.cache.window or builder.limits.context
        if op.sinks is not None:  # A tile reads a whole vector from any head on.
            arguments["sinks"] = padded(np.pad(op.sinks, (0, sparse.LANES)))
        kernel = sparse.AttendSparsely(
            cache=self._cache("cache", op.cache, arguments),
            summaries=self._cache("summaries", op.summaries, arguments) if op.summaries else None,
            heads=op.heads,
            cache_heads=op.cache_heads,
            size=op.size,
            scale=op.scale,
            period=op.period,
            budget=op.indexer.top_k if op.indexer else 0,
            has_sinks=op.sinks is not None,
        )
        job = builder.row_job(op, FLOATS, kernel, **arguments)
        return [replace(job, tiles_per_unit=kernel.tiles)]
