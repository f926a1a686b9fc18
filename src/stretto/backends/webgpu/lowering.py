"""From ops to jobs. Ops are visited last to first; one whose result nobody loads has been fused."""

from collections import defaultdict
from collections.abc import Sequence

from stretto.backends.footprint import Footprint
from stretto.backends.layout.buffers import reuse_buffers
from stretto.backends.layout.pages import page_layout
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.arrays import Array, Scratch, Stored
from stretto.backends.webgpu.kernels import attention, experts, heads, recurrent, rows, sparse
from stretto.backends.webgpu.kernels.pack import pack
from stretto.backends.webgpu.kernels.pages import Pages
from stretto.backends.webgpu.kernels.sample import sample
from stretto.backends.webgpu.shader import Builder, Job, Shader
from stretto.graph import ops
from stretto.graph.attention import Attention, KeyValues
from stretto.graph.cache_kinds import STATE, CacheKind
from stretto.graph.experts import Experts, Route
from stretto.graph.ops import Op
from stretto.graph.program import Graph
from stretto.graph.recurrent import Recurrent
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.graph.step import Limits
from stretto.jit.targets import Target

HOST_ROWS = 32  # In larger steps every expert is used often enough to be worth its upload.
_SECTIONS = 3  # Queries, keys and values share a dispatch.


class Lowering:
    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        adapter: Adapter,
        target: Target,
        slots: int = 0,
        beside: "Lowering | None" = None,  # which has the caches that the graph borrows
    ) -> None:
        self.builder, self._slots = Builder(graph, limits, adapter, target), slots
        self._caches: dict[tuple[Op, CacheKind], Pages] = dict(beside._caches) if beside else {}
        # For each kind, its arrays, with the bytes of a page in each.
        self.pages: dict[CacheKind, list[tuple[Stored, int]]] = defaultdict(list)
        for op in graph.caches:
            for kind in dict.fromkeys((op.kind, op.f16_kind)):
                layout = page_layout(op, is_packed=kind == op.kind)
                array = self._paged(kind, 4 * op.heads * Pages.head_words(layout))
                self._caches[op, kind] = Pages(layout, kind, array)
        self._stores: dict[Entries, sparse.Store] = {}
        for entries in graph.entries:
            size = sparse.Store.entry_bytes(entries)
            array = self._paged(entries.kind, size * entries.slots, size * limits.tree_rows)
            self._stores[entries] = sparse.Store(entries, array)
        self.mixtures: list[experts.Mixture] = []
        self._sections: dict[Job, list[rows.Section]] = {}
        lowered = {op: self._lower(op) for op in reversed(graph.ops)}
        self.sources = {job: op for op in graph.ops for job in lowered[op]}  # but of merged jobs
        self.jobs = self._merged(list(self.sources))
        self.keeping = self.builder.keeping

    def _paged(self, kind: CacheKind, page_bytes: int, more: int = 0) -> Stored:
        self.pages[kind].append(
            (array := Stored(page_bytes * self.builder.limits.pages[kind] + more), page_bytes)
        )
        return array

    @property
    def page_bytes(self) -> dict[CacheKind, int]:
        return {kind: sum(size for _, size in arrays) for kind, arrays in self.pages.items()}

    @property
    def arrays(self) -> list[Array]:
        bound = (array for job in self.jobs + self.keeping for array in job.arrays)
        builder = self.builder
        return list(
            dict.fromkeys([*bound, *builder.results.values(), builder.drawn, builder.overflow])
        )

    def _lower(self, op: Op) -> list[Job]:
        builder = self.builder
        if isinstance(op, KeyValues):
            exact = self._caches[op, op.f16_kind]
            packing = [pack(builder, exact, self._caches[op, op.kind])] if op.is_packed else []
            builder.keeping += [heads.copy_kept(builder, exact), *packing]
            return [heads.store(builder, op, exact), *packing]
        if isinstance(op, Entries):
            return [sparse.store(builder, self._stores[op])]
        if op not in builder.results:
            return []
        match op:
            case Attention():
                kept = op.cache
                packed = self._caches[kept, kept.kind] if kept.is_packed else None
                return attention.attend(builder, op, self._caches[kept, kept.f16_kind], packed)
            case TopKIndexer():
                return sparse.choose(builder, op, self._stores[op.keys])
            case SparseAttention():
                far = self._stores[op.summaries] if op.summaries else None
                return [sparse.attend(builder, op, self._stores[op.cache], far)]
            case Recurrent():
                return recurrent.recur(builder, op, self._paged(STATE, recurrent.record_bytes(op)))
            case Route():
                return [experts.route(builder, op)]
            case Experts():
                count = op.route.routing.experts
                self.mixtures.insert(
                    0, experts.mixture(builder, op, min(self._slots or count, count), HOST_ROWS)
                )
                return self.mixtures[0].jobs
            case ops.Embed():
                return rows.embed(builder, op)
            case ops.HeadLinear():
                return rows.head_linear(builder, op)
            case ops.Sample():
                return [sample(builder, op)]
        return self._formula(op)

    def _formula(self, op: Op) -> list[Job]:
        builder, fusable = self.builder, Shader(self.builder).fusable(op)
        if products := [each for each in fusable if isinstance(each, ops.Linear)]:
            products = [each for each in products if each.x is products[0].x][:2]
            sections = [
                (op, products, cut) for cut in builder.pieces(*(each.weight for each in products))
            ]
            jobs = {rows.linear(builder, [section]): [section] for section in sections}
            self._sections |= jobs if len(jobs) == len(products) == 1 else {}
            return list(jobs)
        norm = next((each for each in fusable if isinstance(each, ops.Norm)), None)
        return [rows.normed(builder, op, norm) if norm else rows.pointwise(builder, op)]

    def _merged(self, jobs: Sequence[Job]) -> list[Job]:
        """Neighbouring products of one input become one job, unless they load more than a bias."""

        def input_of(job: Job) -> Op | None:
            if job not in self._sections:
                return None
            loaded = [
                array
                for (array, _), writes in job.shader.bindings.items()
                if isinstance(array, Scratch) and not writes
            ]
            return (
                self._sections[job][0][1][0].x
                if len(loaded) == 1 and len(job.arrays) <= 7
                else None
            )

        runs: list[list[Job]] = []
        for job in jobs:
            x = input_of(job)
            if not (x and runs and len(runs[-1]) < _SECTIONS and input_of(runs[-1][0]) is x):
                runs.append([])
            runs[-1].append(job)
        return [
            rows.linear(self.builder, [self._sections[job][0] for job in run])
            if len(run) > 1
            else run[0]
            for run in runs
        ]


def assign_memory(lowered: Lowering) -> dict[Scratch, Scratch]:
    """For each scratch array, the one whose memory it uses."""
    homes = {
        array: array for array in lowered.arrays if isinstance(array, Scratch) and array.lasting
    }
    temporary = (
        [array for array in job.arrays if isinstance(array, Scratch) and not array.lasting]
        for job in lowered.jobs
    )
    homes |= reuse_buffers(temporary, lambda a: (a.row_bytes, a.most_rows, a.least_rows))
    return homes


def footprint(lowered: Sequence[Lowering]) -> list[Footprint]:
    """Of a program, and of each that runs beside it."""
    sizes, seen = [], set[Array]()
    for own in lowered:
        arrays = [a.size for a in own.arrays if not (isinstance(a, Scratch) or a in seen)]
        scratch = [home.size(own.builder.limits.rows) for home in set(assign_memory(own).values())]
        pools = {w: size * own.builder.limits.pages[w] for w, size in own.page_bytes.items()}
        slot = sum(
            pieces[0][0].size // pieces[0][0].count for m in own.mixtures for pieces in m.slots
        )
        cache = sum(pools.values())
        size = Footprint(
            sum(arrays) - cache,
            cache,
            sum(scratch),
            own.page_bytes,
            slot,
            pools.get(STATE, 0),
            max(arrays + scratch),
        )
        sizes.append(size)
        seen |= set(own.arrays)
    return sizes
