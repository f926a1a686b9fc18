"""Entries, and the ops that read them."""

from dataclasses import replace

import numpy as np

from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.kernels import sparse
from stretto.backends.cpu.lowering.builder import Arguments, Builder, lay_out_pages, padded
from stretto.backends.layout.activations import FLOATS
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.jit.primitives import CACHE_LINE


class Stores:
    def __init__(self, builder: Builder, entries: list[Entries]) -> None:
        self._builder = builder
        self.pages: dict[CacheKind, Buffer] = {}
        self._places: dict[Entries, Buffer] = {}
        self._aside = {op: Buffer(2 * op.width * builder.limits.tree_rows, True) for op in entries}
        for kind in dict.fromkeys(op.kind for op in entries):
            own = [op for op in entries if op.kind == kind]
            sizes = [-(-2 * op.slots * op.width // CACHE_LINE) * CACHE_LINE for op in own]
            self.pages[kind], places = lay_out_pages(sizes, builder.limits.pages[kind])
            self._places |= zip(own, places, strict=True)

    def _bound(self, name: str, op: Entries, arguments: Arguments) -> sparse.Store:
        tables, places = self._builder.tables.caches[op.kind], self._builder.tables.places
        arguments |= {name: self._places[op], f"{name}_aside": self._aside[op]}
        arguments |= {f"{name}_tables": tables.tables, "places": places.rows, "paths": places.paths}
        return sparse.Store(name, op.width, op.period, self.pages[op.kind].size // tables.pages)

    def store(self, op: Entries) -> list[Job]:
        builder, arguments = self._builder, Arguments()
        store, places = self._bound("entries", op, arguments), builder.tables.places
        if builder.limits.tree_rows:
            kernel, given = sparse.StoreRow(store, keeps=True), arguments | {"kept": places.kept}
            builder.keeping.append(Job(kernel, given, self._places[op], places.kept_count))
        kernel, given = sparse.StoreRow(store, keeps=False), arguments | {"x": builder.buffer(op.x)}
        return [Job(kernel, given, self._places[op], builder.tables.count(False))]

    def choose(self, op: TopKIndexer) -> list[Job]:
        builder, period = self._builder, op.keys.period
        lists = Buffer(builder.limits.rows * sparse.SHORTLISTS * 2 * op.budget * 4)
        given: Arguments = {"queries": builder.buffer(op.queries), "lists": lists}
        if op.weights:
            given["weights"] = builder.buffer(op.weights)
        keys, most = self._bound("keys", op.keys, given), builder.limits.context // period
        shortlist = sparse.Shortlist(keys, op.heads, op.budget, most, bool(op.weights))
        choose = sparse.Choose(period, op.budget)
        return [
            Job(shortlist, given, lists, builder.tables.count(False), sparse.SHORTLISTS),
            builder.by_row(op, FLOATS, choose, lists=lists, places=given["places"]),
        ]

    def attend(self, op: SparseAttention) -> list[Job]:
        builder = self._builder
        given: Arguments = {"queries": builder.buffer(op.queries)}
        if op.choice:
            given["choice"] = builder.buffer(op.choice)
        if not op.opens_groups:
            given["window"] = op.cache.window or builder.limits.context
        if op.sinks is not None:
            given["sinks"] = padded(np.pad(op.sinks, (0, sparse.LANES)))
        kernel = sparse.AttendSparsely(
            cache=self._bound("cache", op.cache, given),
            summaries=self._bound("summaries", op.summaries, given) if op.summaries else None,
            heads=op.heads,
            cache_heads=op.cache_heads,
            size=op.size,
            scale=op.scale,
            period=op.period,
            budget=op.choice.budget if op.choice else 0,
            has_sinks=op.sinks is not None,
        )
        return [replace(builder.by_row(op, FLOATS, kernel, **given), tiles_per_unit=kernel.tiles)]
