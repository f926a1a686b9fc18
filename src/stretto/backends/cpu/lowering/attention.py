"""Storing keys and values, and attending to them."""

from dataclasses import replace

from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.kernels.attention import Attend, Finish, Partial
from stretto.backends.cpu.kernels.heads import CopySlots, Heads, HeadsRow, StoreHeads
from stretto.backends.cpu.kernels.pack import PackPages
from stretto.backends.cpu.lowering.builder import Arguments, Builder, lay_out_pages, padded
from stretto.backends.cpu.tables import View
from stretto.backends.layout.activations import RowLayout
from stretto.backends.layout.pages import PageLayout, page_layout
from stretto.formats.caches import Basis
from stretto.graph import ops
from stretto.graph.attention import Attention, KeyValues, Rope
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.ops import Op
from stretto.graph.step import PAGE


def read_heads(
    builder: Builder, name: str, op: Op, size: int, basis: Basis | None, arguments: Arguments
) -> Heads:
    """Fuse a rotation and a norm of each head into the kernel that reads the heads."""
    epsilon, rotated, interleaved = None, 0, False
    if isinstance(op, Rope) and op.head_size == size:
        arguments[f"{name}_rotations"] = builder.buffer(op.rotations)
        rotated, interleaved, op = op.rotations.width, op.interleaved, op.x
    if isinstance(op, ops.Norm) and len(op.weight) == size:
        arguments[f"{name}_weight"] = padded(op.weight)
        epsilon, op = op.epsilon, op.x
    arguments[name] = builder.buffer(op)
    return Heads(name, op.width // size, size, epsilon, rotated, interleaved, basis)


def lower_rope(builder: Builder, op: Rope, form: RowLayout) -> Job:
    arguments: Arguments = {}
    heads = read_heads(builder, "x", op, op.head_size, None, arguments)
    return builder.by_row(op, form, HeadsRow(heads, form), **arguments)


class Caches:
    def __init__(self, builder: Builder, caches: list[KeyValues], lender: "Caches | None") -> None:
        self._builder = builder
        self.pages: dict[CacheKind, Buffer] = {}
        self._places: dict[tuple[Op, CacheKind], tuple[PageLayout, Buffer]] = (
            dict(lender._places) if lender else {}
        )
        for kind in dict.fromkeys(w for op in caches for w in (op.kind, op.f16_kind)):
            layouts = {
                op: page_layout(op, is_packed=kind == op.kind)
                for op in caches
                if kind in (op.kind, op.f16_kind)
            }
            count = builder.tables.caches[kind].pages
            whole, places = lay_out_pages([each.layer_bytes for each in layouts.values()], count)
            self.pages[kind] = whole
            for (op, layout), place in zip(layouts.items(), places, strict=True):
                self._places[op, kind] = replace(layout, page_stride=whole.size // count), place

    def store(self, op: KeyValues) -> list[Job]:
        builder, (layout, cache) = self._builder, self._places[op, op.f16_kind]
        tables, groups = builder.tables.caches[op.f16_kind], builder.tables.count(False, PAGE)
        arguments: Arguments = {"cache": cache, "slots": tables.slots, "groups": groups}
        arguments["rows"] = builder.tables.count(False)
        keys, values = (
            read_heads(builder, "keys", op.keys, op.key_size, op.bases[0], arguments),
            None,
        )
        if isinstance(op.values, Op):
            values = read_heads(builder, "values", op.values, op.value_size, op.bases[1], arguments)
        if builder.limits.tree_rows:
            pairs: Arguments = {
                "cache": cache,
                "pairs": tables.copies,
                "pair_count": tables.copy_count,
            }
            copy = Job(CopySlots(layout), pairs, cache, tables.any_copy, op.heads)
            builder.keeping += [copy, *self._pack(op)]
        return [
            Job(StoreHeads(layout, keys, values), arguments, cache, groups, op.heads),
            *self._pack(op),
        ]

    def _pack(self, op: KeyValues) -> list[Job]:
        if not op.is_packed:
            return []
        (exact, cache), (layout, packed) = (self._places[op, w] for w in (op.f16_kind, op.kind))
        tables = self._builder.tables.caches[op.kind]
        arguments: Arguments = {"cache": cache, "packed": packed, "pairs": tables.full}
        return [Job(PackPages(exact, layout), arguments, packed, tables.full_count, op.heads)]

    def attend(self, op: Attention, form: RowLayout) -> list[Job]:
        builder, kept, packed = self._builder, op.cache, None
        (layout, cache), tables = (
            self._places[kept, kept.f16_kind],
            builder.tables.caches[kept.kind],
        )
        items = tables.items(
            View(op.only_logits_rows, op.sight, kept.window, op.reach, kept.is_packed)
        )
        partials = Buffer(4 * items.partials * op.heads * Partial.size(layout.values.runs))
        arguments: Arguments = {
            "cache": cache,
            "cache_tables": builder.tables.caches[kept.f16_kind].tables,
            "items": items.items,
            "item_count": items.count,
            "trees": tables.trees,
            "window": op.reach or kept.window or builder.limits.context,
            "partials": partials,
        }
        if kept.is_packed:
            packed, arguments["packed"] = self._places[kept, kept.kind]
            arguments["packed_tables"] = tables.tables
        queries = read_heads(
            builder, "queries", op.queries, kept.key_size, kept.bases[0], arguments
        )
        attend = Attend(layout, queries, op.scale, op.sight, packed, bool(op.reach))
        sinks = {} if op.sinks is None else {"sinks": padded(op.sinks)}
        finish = Finish(op.heads, kept.value_size, form, bool(sinks), kept.bases[1])
        by_row = builder.by_row(op, form, finish, partials=partials, bounds=items.bounds, **sinks)
        return [
            Job(attend, arguments, partials, items.count, layout.heads),
            replace(by_row, tiles_per_unit=finish.tiles),
        ]
