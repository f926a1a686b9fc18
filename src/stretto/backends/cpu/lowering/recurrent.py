"""Recurrent ops. The inputs of a tree's rows are saved, and the kept path is replayed from them."""

from dataclasses import replace

from stretto.backends.cpu.jobs import Buffer, Job
from stretto.backends.cpu.kernels.recurrent import Convolve, Pool, Recur, Walk
from stretto.backends.cpu.kernels.rows import PickRow
from stretto.backends.cpu.lowering.builder import Arguments, Builder, lay_out_pages, padded
from stretto.backends.layout.activations import FLOATS
from stretto.graph.recurrent import Convolution, Pooling, Recurrence, Recurrent
from stretto.jit.primitives import CACHE_LINE


def _kernel(op: Recurrent, walk: Walk) -> Convolve | Pool | Recur:
    if isinstance(op, Pooling):
        return Pool(walk, op.width, len(op.bias), 1 + op.overlaps)
    if isinstance(op, Convolution):
        return Convolve(walk, op.width, len(op.taps))
    assert isinstance(op, Recurrence)
    heads, key_size, value_size = op.state_shape
    return Recur(walk, heads, op.groups, key_size, value_size, op.is_delta, op.is_tiled)


class States:
    def __init__(self, builder: Builder, recurrent: list[Recurrent]) -> None:
        self._builder, self._tables = builder, builder.tables.states
        kernels = [_kernel(op, Walk(0, 0, False)) for op in recurrent]
        sizes = [-(-4 * k.parts * k.part_size // CACHE_LINE) * CACHE_LINE for k in kernels]
        self.records, places = lay_out_pages(sizes, self._tables.pages)
        self._places = dict(zip(recurrent, places, strict=True))
        self._walk = Walk(self.records.size // self._tables.pages, builder.limits.tree_rows, False)

    def lower(self, op: Recurrent) -> list[Job]:
        builder, tables, out = self._builder, self._tables, self._builder.buffer(op)
        moving, fixed, others = op.moving, Arguments(), Arguments()  # A replay needs no others.
        if isinstance(op, Convolution):
            others = {"taps": padded(op.taps), "bias": padded(op.bias)}
        elif isinstance(op, Pooling):
            fixed = {"bias": padded(op.bias)}
        else:
            assert isinstance(op, Recurrence)
            others = {"queries": builder.buffer(op.queries)}
        inputs = {name: builder.buffer(each) for name, each in moving.items()}
        jobs = [self._job(op, self._walk, {**inputs, **fixed, **others, "out": out}, out)]
        if self._walk.tree_rows:
            saved = dict(fixed)
            for name, each in moving.items():
                saved[name] = copy = Buffer(self._walk.tree_rows * FLOATS.stride(each.width), True)
                arguments: Arguments = {"x": inputs[name], "rows": tables.tree_rows, "out": copy}
                jobs.append(Job(PickRow(each.width, FLOATS), arguments, copy, tables.tree_count))
            walk = replace(self._walk, tree_rows=0, replays=True)
            builder.keeping.append(self._job(op, walk, saved, self._places[op]))
        return jobs

    def _job(self, op: Recurrent, walk: Walk, arguments: Arguments, writes: Buffer) -> Job:
        kernel, tables = _kernel(op, walk), self._tables
        arguments |= {"records": self._places[op], "parts": kernel.parts}
        arguments |= {"bounds": tables.bounds, "moves": tables.moves}
        return Job(kernel, arguments, writes, tables.count, kernel.parts)
