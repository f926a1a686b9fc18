"""Storing keys and values, and attending to them."""

from dataclasses import replace

from stretto.backends.cpu.forms import Form
from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.kernels.attention import Attend, Finish, Partial
from stretto.backends.cpu.kernels.heads import CopySlots, Heads, PageLayout, StoreHeads
from stretto.backends.cpu.lowering.builder import Arguments, Builder, lay_out_pages, padded
from stretto.graph import ops
from stretto.graph.attention import Attention, KeyValues, Rope
from stretto.graph.ops import Op
from stretto.graph.step import PAGE, Window


class Caches:
    def __init__(self, builder: Builder, caches: list[KeyValues], lender: "Caches | None") -> None:
        self._builder = builder
        self.pages: dict[Window, Buffer] = {}
        self._places: dict[Op, tuple[PageLayout, Buffer]] = dict(lender._places) if lender else {}
        for window in {op.window for op in caches}:
            layouts = {
                op: PageLayout(op.heads, op.key_size, op.value_size, isinstance(op.values, int))
                for op in caches
                if op.window == window
            }
            count = builder.tables.caches[window].pages
            whole, places = lay_out_pages([each.layer_bytes for each in layouts.values()], count)
            self.pages[window] = whole
            for (op, layout), place in zip(layouts.items(), places, strict=True):
                self._places[op] = replace(layout, page_stride=whole.size // count), place

    def _heads(self, name: str, op: Op, size: int, arguments: Arguments) -> Heads:
        """Fuse a rotation and a norm of each head into the kernel that reads the heads."""
        epsilon, rotated, adjacent = None, 0, False
        if isinstance(op, Rope) and op.head_size == size:
            arguments[f"{name}_rotations"] = self._builder.buffer(op.rotations)
            rotated, adjacent, op = op.rotations.width, op.adjacent, op.x
        if isinstance(op, ops.Norm) and len(op.weight) == size:
            arguments[f"{name}_weight"] = padded(op.weight)
            epsilon, op = op.epsilon, op.x
        arguments[name] = self._builder.buffer(op)
        return Heads(name, op.width // size, size, epsilon, rotated, adjacent)

    def store(self, op: KeyValues) -> list[Job]:
        builder, (layout, cache) = self._builder, self._places[op]
        tables, groups = builder.tables.caches[op.window], builder.tables.count(False, PAGE)
        arguments: Arguments = {"cache": cache, "slots": tables.slots, "groups": groups}
        arguments["rows"] = builder.tables.count(False)
        keys, values = self._heads("keys", op.keys, op.key_size, arguments), None
        if isinstance(op.values, Op):
            values = self._heads("values", op.values, op.value_size, arguments)
        pairs: Arguments = {"cache": cache, "pairs": tables.copies, "pair_count": tables.copy_count}
        if builder.limits.tree_rows:
            builder.keeping.append(Job(CopySlots(layout), pairs, None, tables.any_copy, op.heads))
        return [Job(StoreHeads(layout, keys, values), arguments, cache, groups, op.heads)]

    def attend(self, op: Attention, form: Form) -> list[Job]:
        builder, (layout, cache) = self._builder, self._places[op.cache]
        tables = builder.tables.caches[op.cache.window]
        items = tables.items(op.only_wanted, op.sight)
        partials = Buffer(4 * items.partials * op.heads * Partial.size(layout.value_blocks))
        arguments: Arguments = {
            "cache": cache,
            "items": items.items,
            "item_count": items.count,
            "tables": tables.tables,
            "trees": tables.trees,
            "window": op.cache.window or builder.limits.context,
            "partials": partials,
        }
        queries = self._heads("queries", op.queries, layout.key_size, arguments)
        sinks = {} if op.sinks is None else {"sinks": padded(op.sinks)}
        finish = Finish(op.heads, layout.value_size, form, bool(sinks))
        return [
            Job(
                Attend(layout, queries, op.scale, op.sight),
                arguments,
                partials,
                items.count,
                layout.heads,
            ),
            builder.by_row(op, form, finish, partials=partials, bounds=items.bounds, **sinks),
        ]
