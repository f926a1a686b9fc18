"""Lowering recurrent ops.

A draft tree must not change the stored state. The inputs of its rows are saved instead, and the
commit replays the accepted path from those, without a second pass of the model.
"""

from dataclasses import replace

from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.kernels.recurrent import Convolve, LinearRecurrence, Scan, SoftmaxPool
from stretto.backends.cpu.kernels.rows import GatherRow
from stretto.backends.cpu.lowering.builder import (
    Arguments,
    Builder,
    lay_out_pages,
    padded,
    whole_lines,
)
from stretto.backends.layout.activations import FLOATS
from stretto.graph.recurrent import Convolution, Pooling, Recurrence, Recurrent
from stretto.jit.values import f32


def _kernel(op: Recurrent, scan: Scan) -> Convolve | SoftmaxPool | LinearRecurrence:
    if isinstance(op, Pooling):
        return SoftmaxPool(scan, op.width, len(op.bias), halves=2 if op.overlaps else 1)
    if isinstance(op, Convolution):
        return Convolve(scan, op.width, len(op.taps), op.has_silu)
    assert isinstance(op, Recurrence)
    heads, key_size, value_size = op.state_shape
    return LinearRecurrence(scan, heads, op.groups, key_size, value_size, op.is_delta, op.is_tiled)


def _state_bytes(op: Recurrent) -> int:
    kernel = _kernel(op, Scan(record_stride=0, tree_rows=0, is_replay=False))
    return whole_lines(f32.size * kernel.parts * kernel.part_size)


class RecurrentStates:
    """The pool of records, each with the states of all recurrent layers, and the jobs on it."""

    def __init__(self, builder: Builder, recurrent: list[Recurrent]) -> None:
        self._builder = builder
        self._tables = builder.tables.states
        sizes = [_state_bytes(op) for op in recurrent]
        self.records, parts = lay_out_pages(sizes, self._tables.pages)
        self._layers = dict(zip(recurrent, parts, strict=True))
        record_stride = self.records.size // self._tables.pages
        self._scan = Scan(record_stride, builder.limits.tree_rows, is_replay=False)

    def lower(self, op: Recurrent) -> list[Job]:
        builder = self._builder
        out = builder.buffer(op)
        state_weights: Arguments = {}
        for_output: Arguments = {}  # A replay needs none of these.
        if isinstance(op, Convolution):
            for_output = {"taps": padded(op.taps), "bias": padded(op.bias)}
        elif isinstance(op, Pooling):
            state_weights = {"bias": padded(op.bias)}
        else:
            assert isinstance(op, Recurrence)
            for_output = {"queries": builder.buffer(op.queries)}
        inputs = {name: builder.buffer(each) for name, each in op.state_inputs.items()}
        arguments: Arguments = {**inputs, **state_weights, **for_output, "out": out}
        jobs = [self._job(op, self._scan, arguments, out)]
        if not self._scan.tree_rows:
            return jobs

        for_replay = dict(state_weights)
        for name, each in op.state_inputs.items():
            saved = Buffer(self._scan.tree_rows * FLOATS.stride(each.width), lasting=True)
            arguments = {"x": inputs[name], "rows": self._tables.tree_rows, "out": saved}
            gather = GatherRow(each.width, FLOATS)
            jobs.append(Job(gather, arguments, saved, self._tables.tree_row_count))
            for_replay[name] = saved
        replay = replace(self._scan, tree_rows=0, is_replay=True)
        builder.commit_jobs.append(self._job(op, replay, for_replay, self._layers[op]))
        return jobs

    def _job(self, op: Recurrent, scan: Scan, arguments: Arguments, writes: Buffer) -> Job:
        kernel = _kernel(op, scan)
        arguments = {
            **arguments,
            "records": self._layers[op],
            "parts": kernel.parts,
            "bounds": self._tables.bounds,
            "moves": self._tables.moves,
        }
        return Job(kernel, arguments, writes, self._tables.sequence_count, kernel.parts)
