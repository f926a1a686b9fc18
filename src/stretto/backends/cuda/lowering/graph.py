"""Lowering a whole graph, from its last op to its first.

A Llama layer becomes seven jobs: the matmuls of queries, keys and values as one; their norm, RoPE
and store; attention; its merge; the output matmul with the residual; gate and up with their
activation; and the down matmul with the residual. The norms ride on the matmuls around them.
"""

from collections.abc import Sequence

from stretto.backends.cpu.kernels.functions import FUNCTIONS
from stretto.backends.cuda.kernels.outputs import Int8Output, Output
from stretto.backends.cuda.kernels.rows import Balance, MeasureRows, Normalise, Statistics
from stretto.backends.cuda.lowering import attention, experts, matmuls, recurrent, sampling, sparse
from stretto.backends.cuda.lowering.builder import POINTWISE, Builder, Job, JobBuilder
from stretto.backends.gpu.arrays import Scratch, Stored
from stretto.backends.gpu.lowered import LoweredGraph, Mixture
from stretto.backends.layout.activations import BLOCK
from stretto.graph import ops
from stretto.graph.adapters import LowRankLinear
from stretto.graph.attention import Attention, KeyValues
from stretto.graph.experts import Experts, Route
from stretto.graph.ops import Op
from stretto.graph.pictures import HostRows
from stretto.graph.program import Graph
from stretto.graph.recurrent import Convolution, Pooling, Recurrence, Recurrent
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.graph.step import Limits
from stretto.graph.streams import Moments, Sinkhorn
from stretto.jit.targets import Target

_MAX_FUSED_MATMULS = 2  # the gate and up projections
_MAX_MERGED_MATMULS = 4

_SUPPORTED_OPS = (
    POINTWISE
    | (ops.Input | HostRows)
    | (ops.Linear | ops.HeadLinear | ops.Norm | ops.AllReduce | ops.Sample)
    | (KeyValues | Attention | Entries | TopKIndexer)
    | (Convolution | Recurrence | Pooling)
    | (Route | Experts | Moments | Sinkhorn)
)


def has_kernel(op: Op) -> bool:
    """Whether `Lowering` can lower the op."""
    if isinstance(op, ops.Elementwise):
        return op.function in FUNCTIONS
    if isinstance(op, SparseAttention):
        return op.size <= sparse.MAX_HEAD_SIZE
    # Adapters reach a GPU as plain matmuls, and never as a `LowRankLinear`.
    return isinstance(op, _SUPPORTED_OPS) and not isinstance(op, LowRankLinear)


class Lowering:
    """Lowers one graph into `result`.

    `slots` is the number of experts that each layer holds, or 0 for all. `shared_with` has the KV
    caches that the graph borrows.
    """

    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        target: Target,
        slots: int = 0,
        shared_with: "Lowering | None" = None,
    ) -> None:
        self._builder = builder = Builder(graph, limits, target)
        self._slots = slots
        self._mixtures: dict[Op, Mixture[Job]] = {}
        self._matmuls: dict[Job, matmuls.Fused] = {}  # the jobs that might be merged
        self._unstored = set(graph.caches)  # the KV caches that no job writes yet
        self._caches: dict[Op, attention.Cache] = dict(shared_with._caches) if shared_with else {}
        self._caches |= {op: attention.Cache.allocate(builder, op) for op in graph.caches}
        self._entries = {op: sparse.allocate(builder, op) for op in graph.entries}

        every_op = list(dict.fromkeys([*graph.inputs.values(), *graph.ops]))
        jobs_of = {op: self._lower_with_int8(op) for op in reversed(every_op)}
        sources = {job: source for op in every_op for job, source in jobs_of[op].items()}
        self.result = LoweredGraph(
            graph=graph,
            limits=limits,
            jobs=self._merge_matmuls(list(sources)),
            commit_jobs=builder.commit_jobs,
            sources=dict(sources.items()),
            results=builder.results,
            sampled_tokens=builder.sampled_tokens,
            overflow=Stored(4),  # No matmul here works in f16, so nothing sets it.
            table_kinds=builder.table_kinds,
            pages=builder.pages,
            mixtures=[self._mixtures[op] for op in graph.mixtures],
        )

    def _lower_with_int8(self, op: Op) -> dict[Job, Op]:
        """The op's jobs, and the op that each is charged to.

        If the op is requested as int8 and its own kernel cannot write that, one more job does.
        """
        builder = self._builder
        is_from_host = isinstance(op, HostRows) or op in builder.graph.inputs.values()
        jobs = {} if is_from_host else self._lower(op)
        requests = builder.int8_requests.get(op, {})
        arrays = {array for job in jobs for array in job.arrays}
        if missing := {norm: each for norm, each in requests.items() if each.array not in arrays}:
            job = JobBuilder(builder)
            forms = tuple(
                Int8Output(job.write(each.array), job.constant(norm.weight) if norm else None)
                for norm, each in missing.items()
            )
            quantising = job.pointwise_job(op, job.loaded(op), Output(op.width, None, 0, forms))
            jobs[quantising] = next(iter(missing.values())).reader
        return jobs

    def _lower(self, op: Op) -> dict[Job, Op]:
        builder = self._builder
        if isinstance(op, KeyValues):
            jobs = attention.store(builder, self._caches[op]) if op in self._unstored else []
            return dict.fromkeys(jobs, op)
        if isinstance(op, Entries):
            return {sparse.store(builder, self._entries[op]): op}
        if not builder.is_requested(op):
            return {}  # It has been fused into its reader.
        match op:
            case Recurrent():
                jobs = recurrent.recur(builder, op)
            case TopKIndexer():
                jobs = sparse.choose(builder, op, self._entries[op.keys])
            case SparseAttention():
                summaries = self._entries[op.summaries] if op.summaries else None
                jobs = sparse.attend(builder, op, self._entries[op.cache], summaries)
            case ops.Sample():
                jobs = [sampling.sample(builder, op)]
            case Route():
                jobs = [experts.route(builder, op)]
            case ops.HeadLinear():
                jobs = [matmuls.head_linear(builder, op)]
            case ops.AllReduce():  # The host adds the other shards' values after this job.
                job = JobBuilder(builder)
                output = job.output(op, has_whole_blocks=False)
                jobs = [job.pointwise_job(op, job.term(op.x), output)]
            case Moments() | Sinkhorn():
                jobs = [self._lower_whole_rows(op)]
            case _:
                return self._lower_fused(op)
        return dict.fromkeys(jobs, op)

    def _lower_whole_rows(self, op: Moments | Sinkhorn) -> Job:
        job = JobBuilder(self._builder)
        x = job.term(op.inputs[0])
        output = job.output(op, has_whole_blocks=False)
        kernel: MeasureRows | Balance
        if isinstance(op, Moments):
            kernel = MeasureRows(Statistics(x, op.x.width, is_centred=True), output)
        else:
            kernel = Balance(x, op.size, op.rounds, float(op.epsilon), output)
        return job.job(kernel, lambda shape: (shape.count(op.only_logits_rows), 1, 1))

    def _lower_fused(self, op: Op) -> dict[Job, Op]:
        """Compute a pointwise op in the last kernel of a larger op that only it reads."""
        fusable = self._builder.fusable(op)
        for inner in fusable:
            if isinstance(inner, Experts):
                return dict.fromkeys(self._lower_experts(op, inner), inner)
            # Heads that must be rotated back have a kernel of their own.
            if isinstance(inner, Attention) and (inner is op or not inner.cache.bases[1]):
                return dict.fromkeys(self._lower_attention(op, inner), inner)
        if linears := [each for each in fusable if isinstance(each, ops.Linear)]:
            return {self._lower_matmuls(op, linears): linears[0]}
        if norms := [each for each in fusable if isinstance(each, ops.Norm)]:
            return {self._lower_norm(op, norms[0]): norms[0]}
        job = JobBuilder(self._builder)
        return {job.pointwise_job(op, job.computed(op), job.output(op)): op}

    def _lower_experts(self, op: Op, inner: Experts) -> list[Job]:
        expert_count = inner.route.routing.experts
        slots = min(self._slots or expert_count, expert_count)
        self._mixtures[inner] = experts.MixtureLowering(self._builder, inner, slots).mixture(op)
        return self._mixtures[inner].jobs

    def _lower_attention(self, op: Op, inner: Attention) -> list[Job]:
        """The only reader of a KV cache also stores its keys and values, with its own queries."""
        cache = inner.cache
        stores = (
            cache in self._unstored
            and self._builder.reader_counts[cache] == 1
            and not inner.only_logits_rows
        )
        if stores:
            self._unstored.remove(cache)
        lowering = attention.AttentionLowering(self._builder, inner, self._caches[cache])
        return lowering.jobs(op, stores=stores)

    def _lower_norm(self, op: Op, norm: ops.Norm) -> Job:
        job = JobBuilder(self._builder)
        statistics = job.define_norm(norm)
        output = job.output(op, has_whole_blocks=statistics.size % BLOCK == 0)
        kernel = Normalise(statistics, job.computed_around(op, [norm]), output)
        groups = op.width // statistics.size
        return job.job(kernel, lambda shape: (shape.count(op.only_logits_rows), groups, 1))

    def _lower_matmuls(self, op: Op, linears: Sequence[ops.Linear]) -> Job:
        first = linears[0]
        alike = [
            each
            for each in linears
            if each.x is first.x and each.weight.format == first.weight.format
        ]
        fused = matmuls.Fused(op, alike[:_MAX_FUSED_MATMULS])
        job = matmuls.linear(self._builder, [fused])
        own = [self._builder.results.get(op)]
        own += (each.array for each in self._builder.int8_requests.get(op, {}).values())
        inputs = [each for each in job.arrays if isinstance(each, Scratch) and each not in own]
        if len(inputs) == 1:  # Its epilogue reads no other op, and so none that it is merged with.
            self._matmuls[job] = fused
        return job

    def _merge_matmuls(self, jobs: Sequence[Job]) -> list[Job]:
        """Make one job of neighbouring matmuls that have the same input."""
        runs: list[list[Job]] = []
        for job in jobs:
            fused = self._matmuls.get(job)
            leader = self._matmuls.get(runs[-1][0]) if runs else None
            has_room = bool(runs) and len(runs[-1]) < _MAX_MERGED_MATMULS
            if fused and leader and has_room and leader.merges_with(fused):
                runs[-1].append(job)
            else:
                runs.append([job])
        return [
            matmuls.linear(self._builder, [self._matmuls[job] for job in run])
            if len(run) > 1
            else run[0]
            for run in runs
        ]
