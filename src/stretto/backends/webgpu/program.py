"""A graph on a GPU: Python writes a step's table, and one submission runs it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from stretto.backends.gpu.submit_policy import SubmitPolicy
from stretto.backends.residency import RESIDENT, Residency
from stretto.backends.webgpu.arrays import STEP, Array, Weights, padded
from stretto.backends.webgpu.device import Buffer, Bytes, Commands, Dispatch, GpuContext, Region
from stretto.backends.webgpu.hybrid import HybridLayer, host_programs
from stretto.backends.webgpu.lowering import HOST_ROWS, Lowering, assign_memory
from stretto.backends.webgpu.tables import FEW_ROWS, Shape, Table
from stretto.backends.webgpu.workspace import Workspace, load
from stretto.base.errors import ModelError, StrettoError
from stretto.formats.open_files import OpenFiles
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.experts import Traffic
from stretto.graph.ops import AllReduce, Elementwise, Exchange, Op, Rows, Sample
from stretto.graph.program import Graph, Timed
from stretto.graph.sampling import Slot
from stretto.graph.step import Kept, Limits, Step
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import Target

_SMALL_ROWS = 64  # of the workspace that decoding keeps
_CALM_STEPS = 8  # that fit it, after which the large one is freed


class _Outputs(Mapping[str, Rows]):
    """What was not fetched with the step is read back when somebody asks for it."""

    def __init__(self, known: dict[str, Rows], later: Mapping[str, Callable[[], Rows]]) -> None:
        self._known, self._later = known, later

    def __getitem__(self, name: str) -> Rows:
        if name not in self._known:
            self._known[name] = self._later[name]()
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._later)

    def __len__(self) -> int:
        return len(self._later)


def _floats(data: Bytes, width: int) -> Rows:
    return data.view(np.float32).reshape(-1, padded(width))[:, :width]


class GpuProgram:
    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        device: GpuContext,
        policy: SubmitPolicy,
        target: Target,  # whose panels the weights lie in
        pool: ThreadPool,  # for the experts that run on the CPU
        residency: Residency = RESIDENT,
        beside: "GpuProgram | None" = None,  # whose weights and caches it shares
    ) -> None:
        self._graph, self._limits, self.device, self._steering = graph, limits, device, policy
        lender = beside._lowered if beside else None
        self._lowered: Lowering = Lowering(
            graph, limits, device.adapter, target, residency.slots, lender
        )
        lowered, self._homes = self._lowered, assign_memory(self._lowered)
        self._sample = next((n for n, op in graph.outputs.items() if isinstance(op, Sample)), None)
        self._vocabulary = max(
            (op.logits.width for op in graph.ops if isinstance(op, Sample)), default=0
        )
        self.page_bytes, self.traffic = lowered.page_bytes, Traffic()
        self.failed: dict[int, StrettoError] = {}
        self._step: Step = []
        self._calm, self._has_retried = 0, False
        self._spaces: dict[int, Workspace] = {}
        self._ahead: tuple[object, Commands] | None = None  # recorded for the next step
        shared = {a: b for a, b in beside._buffers.items() if a is not STEP} if beside else {}
        with device.guarded():
            own = [array for array in lowered.arrays if array not in shared]
            files = OpenFiles(direct=residency.is_direct)
            self._buffers: dict[Array, Buffer] = shared | load(
                device, own, files, target, pool.threads
            )
            self._buffers[STEP], self._tables = device.allocate(1 << 18), device.allocate(1 << 20)
            self._space = self._workspace(1)
        cached = [(n, each) for n, each in enumerate(lowered.mixtures) if each.from_host]
        hosts = host_programs([each for _, each in cached], target, pool, residency)
        self._hybrids = [
            HybridLayer(
                each,
                device,
                host,
                residency.profile[n] if residency.profile else (),
                residency,
                self.traffic,
            )
            for (n, each), host in zip(cached, hosts, strict=True)
        ]
        self.exchange: Exchange = lambda rows: rows
        # The host acts between stretches of jobs: for a layer of experts, or for an exchange.
        self._sums = [op for op in graph.ops if isinstance(op, AllReduce)]
        place = {job: number for number, job in enumerate(lowered.jobs)}
        gaps = [(place[each.body[0]], place[each.weighing]) for _, each in cached]
        gaps += [(place[job] + 1,) * 2 for job, op in lowered.sources.items() if op in self._sums]
        edges = [0, *(edge for gap in gaps for edge in gap), len(place)]
        self._stretches = [lowered.jobs[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]
        with device.guarded():
            for layer in self._hybrids:
                layer.seed(self._space)

    def _workspace(self, rows: int) -> Workspace:
        most = self._limits.rows
        size = (
            _SMALL_ROWS if self._steering.frees_workspace and rows <= _SMALL_ROWS < most else most
        )
        self._calm = self._calm + 1 if size < most else 0
        if self._calm == _CALM_STEPS and most in self._spaces:
            self._spaces.pop(most).free()
        if size not in self._spaces:
            self._spaces[size] = Workspace(self.device, self._homes, self._buffers, size)
        return self._spaces[size]

    def _upload(self, tables: Sequence[Table]) -> list[Region]:
        """Their places. Sizes are rounded, so that the same commands serve many steps."""
        size = max(4 << max(len(table.words) - 1 for table in tables).bit_length(), 1024)
        if size > self._buffers[STEP].size:
            self._buffers[STEP], self._ahead = self._regrown(self._buffers[STEP], size), None
            for space in self._spaces.values():
                space.rebind()
        if size * len(tables) > self._tables.size:
            self._tables, self._ahead = self._regrown(self._tables, size * len(tables)), None
        words = np.zeros((len(tables), size // 4), np.int32)
        for row, table in zip(words, tables, strict=True):
            row[: len(table.words)] = table.words
        self.device.write(self._tables, words)
        return [(self._tables, number * size, size) for number in range(len(tables))]

    def _regrown(self, buffer: Buffer, size: int) -> Buffer:
        self.device.free(buffer)
        return self.device.allocate(size)

    def _describe(self, step: Step, *, is_fed: bool = False) -> tuple[Table, Shape]:
        self._limits.check(step, self._graph.vocabulary)
        table = Table(step, self._lowered.builder.kinds)
        table.look_up(self._lowered.builder.hashed)
        return table, table.for_running(self._vocabulary, is_fed=is_fed)

    def _region(self, op: Op, shape: Shape) -> Region:
        array = self._lowered.builder.results[op]
        return self._space[array], 0, shape.count(op.only_logits_rows) * array.row_bytes

    def _sample_region(self, step: Step, shape: Shape) -> Region:
        """Only the ids, unless log-probabilities are asked for."""
        assert self._sample
        if any(
            draw.alternatives is not None for span in step for draw in span.logits_indices.values()
        ):
            return self._region(self._graph.outputs[self._sample], shape)
        return self._buffers[self._lowered.builder.drawn], 0, 4 * shape.wanted

    @staticmethod
    def _samples(data: Bytes, shape: Shape) -> Rows:
        if len(data) > 4 * shape.wanted:
            return _floats(data, Slot.WIDTH)
        rows = np.zeros((shape.wanted, Slot.WIDTH), np.float32)
        rows[:, Slot.TOKEN] = data.view(np.int32)
        return rows

    def _chunk(self, shape: Shape) -> int:
        """Dispatches in a submission; 0 for all."""
        if shape.rows <= FEW_ROWS:
            return 0 if self._steering("decodeRecorderEnabled", numTokens=shape.rows) else 1
        layers = self._steering("prefillRecorderChunkLayers", numTokens=shape.rows)
        return int(-(-len(self._lowered.jobs) * layers // self._steering.facts["numLayers"]))

    def _submit(
        self,
        table: Region | None,
        dispatches: Sequence[Dispatch],
        chunk: int,
        regions: Sequence[Region],
    ) -> Callable[[], list[Bytes]]:
        firsts = range(0, max(len(dispatches), 1), chunk or len(dispatches) + 1)
        for first in firsts:
            fetched = regions if first == firsts[-1] else ()
            commands = Commands(self.device, sum(size for _, _, size in fetched))
            if table and not first:
                commands.copy(table, self._buffers[STEP])
            commands.run(dispatches[first : first + firsts.step])
            commands.fetch(fetched)
            result = self.device.submit(commands)
        return result

    def _replay(
        self, parts: Sequence[tuple[Region, Shape, Sequence[Region]]]
    ) -> Callable[[], list[Bytes]]:
        """Whole steps in one submission. While they run, the same commands are recorded again."""

        def record() -> Commands:
            commands = Commands(self.device, sum(r[2] for _, _, regions in parts for r in regions))
            for table, shape, regions in parts:
                commands.copy(table, self._buffers[STEP])
                commands.run(self._space.dispatches(self._lowered.jobs, shape))
                commands.fetch(regions)
            commands.finish()
            return commands

        key, ahead, self._ahead = (self._space, parts), self._ahead, None
        if ahead and ahead[0] != key:
            self.device.discard(ahead[1])
        result = self.device.submit(ahead[1] if ahead and ahead[0] == key else record())
        if self._steering.records_ahead and parts[0][1].rows <= FEW_ROWS:
            self._ahead = key, record()
        return result

    def _execute(self, table: Region, shape: Shape, regions: list[Region]) -> list[Bytes]:
        chunk, space = self._chunk(shape), self._space
        if not chunk and len(self._stretches) == 1:
            return self._replay([(table, shape, regions)])()
        stretches = iter(self._stretches)

        def run_on(regions: Sequence[Region]) -> list[Bytes]:
            jobs = next(stretches)
            first = table if jobs is self._stretches[0] else None
            return self._submit(first, space.dispatches(jobs, shape), chunk, regions)()

        def rows_of(*ops: Op) -> list[Rows]:
            data = run_on([self._region(op, shape) for op in ops])
            return [_floats(rows, op.width) for rows, op in zip(data, ops, strict=True)]

        for layer in self._hybrids:
            op, body = layer.mixture.op, space.dispatches(layer.mixture.body, shape)
            routes, *x = rows_of(
                op.route, *[op.x] * (shape.count(op.only_logits_rows) <= HOST_ROWS)
            )
            if len(routes):
                layer.run(
                    space, routes, next(iter(x), None), partial(self._submit, None, body, chunk, ())
                )
        for each in self._sums:
            self._write(each, shape, self.exchange(*rows_of(each)))
        return run_on(regions)

    def _write(self, op: Op, shape: Shape, rows: Rows) -> None:
        whole = np.zeros((shape.count(op.only_logits_rows), padded(op.width)), np.float32)
        whole[:, : op.width] = rows
        self.device.write(self._region(op, shape)[0], whole)

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        (table, shape), outputs = self._describe(step), self._graph.outputs
        self._step, overflow = step, self._buffers[self._lowered.builder.overflow]
        # Other devices could not follow a second run.
        can_retry = shape.rows > FEW_ROWS and not self._sums
        in_halves = can_retry and self._steering.facts["activationDtype"] == "f16"
        with self.device.guarded():
            self._space = self._workspace(shape.rows)
            for name, op in self._graph.inputs.items():
                self._write(op, shape, (inputs or {})[name])
            # Who draws on the device seldom wants the logits, or what they came from.
            is_shown = not self._sample or any(span.shows_logits for span in step)
            skipped = (
                () if is_shown else ("logits",) if self._graph.inputs else ("logits", "hidden")
            )
            eager = [name for name in outputs if name not in skipped]
            regions = [
                self._sample_region(step, shape)
                if n == self._sample
                else self._region(outputs[n], shape)
                for n in eager
            ]
            (place,) = self._upload([table])
            data = self._execute(
                place, replace(shape, in_halves=in_halves), regions + [(overflow, 0, 4)] * in_halves
            )
            self._has_retried = in_halves and bool(data.pop().any())
            if self._has_retried:
                data = self._retry(place, shape, regions)
        known = {
            name: self._samples(rows, shape)
            if name == self._sample
            else _floats(rows, outputs[name].width)
            for name, rows in zip(eager, data, strict=True)
        }
        return _Outputs(
            known, {name: partial(self._read, op, shape) for name, op in outputs.items()}
        )

    def _retry(self, table: Region, shape: Shape, regions: list[Region]) -> list[Bytes]:
        """The step writes its keys and values anew, which is all that there is to roll back."""
        self.device.write(self._buffers[self._lowered.builder.overflow], np.zeros(1, np.int32))
        if self._steering("finitenessFallbackActivationDtype", numTokens=shape.rows) != "f32":
            raise ModelError(
                "a step overflowed f16, and finitenessFallbackActivationDtype allows no f32"
            )
        self.device.counts.f32_retries += 1
        return self._execute(table, shape, regions)

    def _read(self, op: Op, shape: Shape) -> Rows:
        with self.device.guarded():
            return _floats(self.device.read([self._region(op, shape)])[0], op.width)

    def burst_length(self, rows: int, position: int, room: int) -> int:
        now = {"numTokens": rows, "currentSeqLen": position, "maxDecodeTokens": room}
        now["finitenessFallbackWindowOpen"], policy = self._has_retried, self._steering
        if (
            self._hybrids
            or self._graph.inputs
            or self._graph.hashed
            or not self._sample
            or not policy("decodeRecorderEnabled", **now)
        ):
            return 0
        if not policy("batchDecodeEnabled", **now):
            return int(not self._has_retried)
        return int(min(policy.facts["batchSize"], policy("maxBatchDecodeTokens", **now) or room))

    def launch(self, steps: Sequence[Step], *, is_fed: bool) -> Callable[[], list[Rows]]:
        described = [self._describe(step, is_fed=is_fed or n > 0) for n, step in enumerate(steps)]
        shapes = [shape for _, shape in described]
        with self.device.guarded():
            self._space, self._has_retried = self._workspace(shapes[0].rows), False
            places = self._upload([table for table, _ in described])
            regions = [[self._sample_region(*pair)] for pair in zip(steps, shapes, strict=True)]
            fetched = self._replay(list(zip(places, shapes, regions, strict=True)))

        def result() -> list[Rows]:
            with self.device.guarded():
                return list(map(self._samples, fetched(), shapes))

        return result

    def commit(self, kept: Kept) -> None:
        table = Table(self._step, self._lowered.builder.kinds)
        shape = table.for_keeping(kept)
        with self.device.guarded():
            if dispatches := self._space.dispatches(self._lowered.keeping, shape):
                self._submit(self._upload([table])[0], dispatches, 0, ())

    def profile(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> list[Timed]:
        """The step once more, with each dispatch timed."""
        self.run(step, inputs)
        shape = self._describe(step)[1]
        jobs = [job for job in self._lowered.jobs if all(job.plan(shape)[1])]
        dispatches = self._space.dispatches(self._lowered.jobs, shape)
        with self.device.guarded():
            seconds = self.device.time(
                dispatches, together=self._steering("profileDecodeRecorderEnabled")
            )
        kinds = [
            "Linear"
            if any(isinstance(a, Weights) for a in job.arrays)
            and isinstance(op, Elementwise | None)
            else type(op).__name__
            for job in jobs
            for op in [self._lowered.sources.get(job)]
        ]
        return list(map(Timed, kinds, (math.prod(grid) for *_, grid in dispatches), seconds))

    def read_page(self, kind: CacheKind, page: int) -> Bytes:
        regions = [
            (self._buffers[array], page * size, size) for array, size in self._lowered.pages[kind]
        ]
        with self.device.guarded():
            return np.concatenate(self.device.read(regions))

    def write_page(self, kind: CacheKind, page: int, data: Bytes) -> None:
        arrays = self._lowered.pages[kind]
        with self.device.guarded():
            for (array, size), end in zip(
                arrays, accumulate(size for _, size in arrays), strict=True
            ):
                self.device.write(self._buffers[array], data[end - size : end], page * size)

    def close(self) -> None:
        for layer in self._hybrids:
            layer.host.close()
        self._buffers.clear()
        for space in self._spaces.values():
            space.free()
        self._hybrids, self._spaces, self._ahead, self._tables = [], {}, None, None
