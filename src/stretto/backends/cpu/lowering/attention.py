"""Lowering the KV cache and attention."""

from dataclasses import replace
from typing import NamedTuple

from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.kernels.attention import MergeAttention, PagedAttention, SoftmaxState
from stretto.backends.cpu.kernels.heads import CopySlots, Heads, HeadsRow, StoreHeads
from stretto.backends.cpu.kernels.integer_heads import CopyIntegerSlots, StoreIntegerHeads
from stretto.backends.cpu.kernels.quantise_pages import QuantisePages
from stretto.backends.cpu.lowering.builder import Arguments, Builder, lay_out_pages, padded
from stretto.backends.cpu.tables import AttentionPattern
from stretto.backends.layout.activations import RowLayout
from stretto.backends.layout.integer_pages import as_integers, stores_integers
from stretto.backends.layout.pages import PageLayout, page_layout
from stretto.formats.caches import Basis
from stretto.graph import ops
from stretto.graph.attention import Attention, KeyValues, Rope
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.ops import Op
from stretto.graph.step import PAGE
from stretto.jit.kernel import Kernel
from stretto.jit.values import f32


def fuse_heads(
    builder: Builder, name: str, op: Op, size: int, basis: Basis | None, arguments: Arguments
) -> Heads:
    """Fuse RoPE and a norm of each head, if `op` ends in those, into the kernel that reads it.

    It adds what that kernel needs to `arguments`.
    """
    rotary_size = 0
    interleaved = False
    if isinstance(op, Rope) and op.head_size == size:
        arguments[f"{name}_rotations"] = builder.buffer(op.rotations)
        rotary_size = op.rotations.width
        interleaved = op.interleaved
        op = op.x
    epsilon = None
    if isinstance(op, ops.Norm) and len(op.weight) == size and not op.is_centred:
        arguments[f"{name}_weight"] = padded(op.weight)
        epsilon = op.epsilon
        op = op.x
    arguments[name] = builder.buffer(op)
    return Heads(name, op.width // size, size, epsilon, rotary_size, interleaved, basis)


def lower_rope(builder: Builder, op: Rope, layout: RowLayout) -> Job:
    """RoPE as a job of its own, where no attention kernel has fused it."""
    arguments: Arguments = {}
    heads = fuse_heads(builder, "x", op, op.head_size, None, arguments)
    return builder.row_job(op, layout, HeadsRow(heads, layout), **arguments)


class _LayerPages(NamedTuple):
    """One layer's part of a pool of pages."""

    layout: PageLayout
    buffer: Buffer


class KVCaches:
    """The pools of a graph's KV cache, and the jobs that write and read them.

    A layer with a quantised cache has a part in two pools: that of its own kind, and the f16 tail.
    """

    def __init__(
        self, builder: Builder, caches: list[KeyValues], shared_with: "KVCaches | None"
    ) -> None:
        self._builder = builder
        self.pages: dict[CacheKind, Buffer] = {}
        self._layers: dict[tuple[KeyValues, CacheKind], _LayerPages] = {}
        if shared_with:
            self._layers |= shared_with._layers
        for kind in dict.fromkeys(kind for op in caches for kind in (op.kind, op.f16_kind)):
            layouts = {
                op: self._layout(op, kind) for op in caches if kind in (op.kind, op.f16_kind)
            }
            count = builder.tables.caches[kind].pages
            sizes = [layout.layer_bytes for layout in layouts.values()]
            if all(op.is_transient for op in layouts):  # The layers take turns in one place.
                pool, parts = lay_out_pages([max(sizes)], count)
                parts *= len(sizes)
            else:
                pool, parts = lay_out_pages(sizes, count)
            self.pages[kind] = pool
            for (op, layout), part in zip(layouts.items(), parts, strict=True):
                strided = replace(layout, page_stride=pool.size // count)
                self._layers[op, kind] = _LayerPages(strided, part)

    def _layout(self, op: KeyValues, kind: CacheKind) -> PageLayout:
        layout = page_layout(op, is_packed=kind == op.kind)
        return as_integers(layout) if stores_integers(op, self._builder.target) else layout

    def store(self, op: KeyValues) -> list[Job]:
        """The jobs that write a step's keys and values, and quantise the pages that become full."""
        builder = self._builder
        layout, cache = self._layers[op, op.f16_kind]
        tables = builder.tables.caches[op.f16_kind]
        row_groups = builder.tables.row_count(group=PAGE)
        arguments: Arguments = {
            "cache": cache,
            "slots": tables.slots,
            "row_groups": row_groups,
            "rows": builder.tables.row_count(),
        }
        key_basis, value_basis = op.bases
        keys = fuse_heads(builder, "keys", op.keys, op.key_size, key_basis, arguments)
        values = None
        if isinstance(op.values, Op):
            values = fuse_heads(builder, "values", op.values, op.value_size, value_basis, arguments)
        store_kernel: Kernel = StoreHeads(layout, keys, values)
        copy_kernel: Kernel = CopySlots(layout)
        if values and layout.keys.format.is_integer:
            store_kernel = StoreIntegerHeads(layout, keys, values)
            copy_kernel = CopyIntegerSlots(layout)
        store = Job(store_kernel, arguments, cache, row_groups, op.heads)

        if builder.limits.tree_rows:
            arguments = {"cache": cache, "pairs": tables.copies, "pair_count": tables.copy_count}
            copy = Job(copy_kernel, arguments, cache, tables.any_copy, op.heads)
            builder.commit_jobs += [copy, *self._quantise(op)]
        return [store, *self._quantise(op)]

    def _quantise(self, op: KeyValues) -> list[Job]:
        if not op.is_packed:
            return []
        source = self._layers[op, op.f16_kind]
        quantised = self._layers[op, op.kind]
        tables = self._builder.tables.caches[op.kind]
        arguments: Arguments = {
            "cache": source.buffer,
            "quantised": quantised.buffer,
            "pairs": tables.full_pages,
        }
        kernel = QuantisePages(source.layout, quantised.layout)
        return [Job(kernel, arguments, quantised.buffer, tables.full_count, op.heads)]

    def attend(self, op: Attention, out_layout: RowLayout) -> list[Job]:
        """The job that computes partial softmax states, and the job that merges them."""
        builder = self._builder
        kv = op.cache
        key_basis, value_basis = kv.bases
        layout, cache = self._layers[kv, kv.f16_kind]
        tables = builder.tables.caches[kv.kind]
        pattern = AttentionPattern(
            only_logits_rows=op.only_logits_rows,
            mask=op.mask,
            window=op.lossy_window or kv.window,
            keeps_pinned=bool(op.lossy_window),
            is_quantised=kv.is_packed,
            is_chunked=op.is_chunked,
            sees_whole_pictures=op.sees_whole_pictures,
        )
        work = tables.work_items(pattern)
        state_bytes = f32.size * SoftmaxState.size(layout.values.runs)
        partials = Buffer(work.max_partials * op.heads * state_bytes)

        arguments: Arguments = {
            "cache": cache,
            "cache_tables": builder.tables.caches[kv.f16_kind].page_tables,
            "items": work.items,
            "item_count": work.count,
            "trees": tables.trees,
            "window": pattern.window or builder.limits.context,
            "partials": partials,
        }
        quantised_layout = None
        if kv.is_packed:
            quantised_layout, arguments["quantised"] = self._layers[kv, kv.kind]
            arguments["quantised_tables"] = tables.page_tables
        queries = fuse_heads(builder, "queries", op.queries, kv.key_size, key_basis, arguments)
        kernel = PagedAttention(
            layout,
            queries,
            op.scale,
            pattern.mask,
            quantised_layout,
            pattern.keeps_pinned,
            op.softcap,
            op.is_chunked,
        )
        attend = Job(kernel, arguments, partials, work.count, layout.heads)

        arguments = {"partials": partials, "bounds": work.bounds}
        if op.sinks is not None:
            arguments["sinks"] = padded(op.sinks)
        has_sinks = op.sinks is not None
        merger = MergeAttention(op.heads, kv.value_size, out_layout, has_sinks, value_basis)
        merge = builder.row_job(op, out_layout, merger, **arguments)
        return [attend, replace(merge, tiles_per_unit=merger.tiles)]
