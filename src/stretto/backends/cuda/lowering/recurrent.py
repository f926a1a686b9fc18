"""Lowering recurrent ops.

A draft tree changes no record. The inputs of its rows are saved, and the accepted path is replayed
from them when it is committed.
"""

from collections.abc import Mapping

from stretto.backends.cuda.kernels.outputs import Output
from stretto.backends.cuda.kernels.recurrent import (
    Cell,
    ConvolutionCell,
    PoolingCell,
    RecurrenceCell,
    Walk,
    record_threads,
)
from stretto.backends.cuda.kernels.rows import Pointwise
from stretto.backends.cuda.kernels.terms import Concatenated, Gathered, Load, Sliced, Term
from stretto.backends.cuda.lowering.builder import Builder, Job, JobBuilder
from stretto.backends.gpu.arrays import Stored
from stretto.backends.gpu.tables import Header
from stretto.graph.cache_kinds import STATE
from stretto.graph.recurrent import Convolution, Pooling, Recurrence, Recurrent


def _cell(job: JobBuilder, op: Recurrent, inputs: Mapping[str, Term]) -> Cell:
    """`inputs` has the terms of the op's inputs, by the names of its fields."""
    if isinstance(op, Convolution):
        taps = Load(job.constant(op.taps), op.width)
        bias = Load(job.constant(op.bias))
        return ConvolutionCell(inputs["x"], taps, bias, len(op.taps) - 1, op.has_silu)
    if isinstance(op, Pooling):
        bias = Load(job.constant(op.bias), op.x.width)
        open_groups = op.x.width // op.width
        return PoolingCell(inputs["x"], inputs["gates"], bias, op.width, len(op.bias), open_groups)
    assert isinstance(op, Recurrence)
    return RecurrenceCell(
        queries=inputs.get("queries"),
        keys=inputs["keys"],
        values=inputs["values"],
        decay=inputs["decay"],
        strength=inputs["strength"],
        shape=op.state_shape,
        groups=op.groups,
        is_delta=op.is_delta,
        is_tiled=op.is_tiled,
    )


def _walk(
    job: JobBuilder, op: Recurrent, cell: Cell, records: Stored, output: Output | None
) -> Job:
    kernel = Walk(cell, op.width, job.write(records), output)
    return job.job(kernel, lambda shape: (shape.walks, kernel.runs, 1))


def recur(builder: Builder, op: Recurrent) -> list[Job]:
    """The op's jobs in a step. The job that commits draft trees is added to the builder."""
    job = JobBuilder(builder)
    # A walk takes its rows one after another, so whatever can be computed before it is.
    inputs = {name: job.without_arithmetic(x) for name, x in op.state_inputs.items()}
    if isinstance(op, Recurrence):
        inputs["queries"] = job.without_arithmetic(op.queries)
    cell = _cell(job, op, inputs)
    records = builder.allocate_pages(STATE, 4 * cell.state_size * record_threads(cell, op.width))
    walking = _walk(job, op, cell, records, job.output(op, has_whole_blocks=False))
    if not builder.limits.tree_rows:
        return [walking]
    return [walking, _save_and_replay(builder, op, records)]


def _save_and_replay(builder: Builder, op: Recurrent, records: Stored) -> Job:
    """The job that saves the inputs of the trees' rows, side by side."""
    stride = sum(x.width for x in op.state_inputs.values())
    saved = Stored(4 * stride * builder.limits.tree_rows)
    saver = JobBuilder(builder)
    replayer = JobBuilder(builder)
    joined: Term | None = None
    saved_inputs: dict[str, Term] = {}
    offset = 0
    for name, x in op.state_inputs.items():
        term = saver.without_arithmetic(x)
        joined = Concatenated(joined, term, offset, x.width) if joined else term
        saved_inputs[name] = Sliced(Load(replayer.read(saved), stride), offset, x.width)
        offset += x.width
    builder.commit_jobs.append(
        _walk(replayer, op, _cell(replayer, op, saved_inputs), records, None)
    )

    assert joined
    output = Output(stride, saver.write(saved), stride)
    kernel = Pointwise(Gathered(joined, Header.TREE_ROWS_AT), output)
    return saver.job(kernel, lambda shape: (shape.tree_rows, kernel.runs, 1))
