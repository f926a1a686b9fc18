"""Lowering the ops of sparse attention."""

from dataclasses import dataclass, replace

from stretto.backends.cuda.kernels import sparse, terms
from stretto.backends.cuda.lowering.builder import Builder, Job, JobBuilder
from stretto.backends.gpu.arrays import Scratch, Stored
from stretto.backends.gpu.driver import Grid
from stretto.backends.gpu.tables import FEW_ROWS, Shape
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.jit.nvptx import PtxKernel
from stretto.jit.values import f16

MAX_HEAD_SIZE = 1024  # A block's queries of this size fit its shared memory.

# The query heads of one block. Decode needs many blocks, and prefill few reads of each entry.
_DECODE_HEADS = 2
_PREFILL_HEADS = 8
_SCORING_BLOCKS = 256  # that a step aims for, to keep a GPU busy


@dataclass(frozen=True)
class Store:
    """The array that holds the entries of one op."""

    op: Entries
    array: Stored

    def bind(self, job: JobBuilder, *, writes: bool = False) -> sparse.EntryArray:
        op = self.op
        return sparse.EntryArray(
            job.write(self.array) if writes else job.read(self.array),
            op.width,
            op.period,
            op.slots,
            kind=job.builder.table_kinds.index(op.kind),
            first_tree_place=job.builder.limits.pages[op.kind] * op.slots,
        )


def allocate(builder: Builder, op: Entries) -> Store:
    """Behind its pages there is one entry for each row of a draft tree."""
    entry_bytes = sparse.entry_stride(op.width) * f16.size
    tree_bytes = entry_bytes * builder.limits.tree_rows
    return Store(op, builder.allocate_pages(op.kind, entry_bytes * op.slots, tree_bytes))


def store(builder: Builder, entries: Store) -> Job:
    """Store each row's entry. The job that commits draft trees is added to the builder."""
    job = JobBuilder(builder)
    committing = sparse.CommitEntries(entries.bind(job, writes=True))
    builder.commit_jobs.append(job.job(committing, lambda shape: (shape.accepted_rows, 1, 1)))

    job = JobBuilder(builder)
    array = entries.bind(job, writes=True)
    storing = sparse.StoreEntries(job.term(entries.op.x), array)
    return job.job(storing, lambda shape: (shape.rows, 1, 1))


def choose(builder: Builder, op: TopKIndexer, keys: Store) -> list[Job]:
    """The job that scores each row's complete groups, and the job that selects the best."""
    period = op.keys.period
    max_groups = builder.limits.context // period + 1
    scores = Scratch(4 * max_groups, builder.limits.rows)

    job = JobBuilder(builder)
    scoring = sparse.ScoreGroups(
        job.loaded(op.queries),
        job.loaded(op.weights) if op.weights else terms.Number(1.0),
        keys.bind(job),
        op.heads,
        op.top_k,
        job.write(scores),
        max_groups,
    )
    useful_blocks = -(-max_groups // scoring.threads)

    def scoring_grid(shape: Shape) -> Grid:
        return shape.rows, min(_SCORING_BLOCKS // shape.rows + 1, useful_blocks), 1

    scoring_job = job.job(scoring, scoring_grid)

    job = JobBuilder(builder)
    output = job.output(op, has_whole_blocks=False)
    selecting = sparse.SelectGroups(job.read(scores), max_groups, period, op.top_k, output)
    return [scoring_job, job.job(selecting, lambda shape: (shape.rows, 1, 1))]


def attend(
    builder: Builder, op: SparseAttention, cache: Store, summaries: Store | None
) -> list[Job]:
    """Attend to the chosen groups, as summaries or position by position, and to recent rows."""
    job = JobBuilder(builder)
    context = builder.limits.context
    group_heads = op.heads // op.cache_heads
    visible = sparse.Visible(
        cache.bind(job),
        summaries.bind(job) if summaries else None,
        op.period,
        chosen=job.loaded(op.indexer) if op.indexer else None,
        max_groups=op.indexer.top_k if op.indexer else context,
        window=op.cache.window or context,
    )
    all_heads = 1 << (group_heads - 1).bit_length()
    for_decode = sparse.AttendSparsely(
        job.loaded(op.queries),
        visible,
        op.size,
        head_width=op.cache.width // op.cache_heads,
        group_heads=group_heads,
        scale=float(op.scale),
        sinks=None if op.sinks is None else job.constant(op.sinks),
        output=job.output(op, has_whole_blocks=False),
        heads=min(_DECODE_HEADS, all_heads),
    )
    for_prefill = replace(for_decode, heads=min(_PREFILL_HEADS, all_heads))

    def plan(shape: Shape) -> tuple[PtxKernel, Grid]:
        kernel = for_decode if shape.rows <= FEW_ROWS else for_prefill
        return kernel, (shape.rows, -(-group_heads // kernel.heads), op.cache_heads)

    return [job.job_with_plan(plan)]
