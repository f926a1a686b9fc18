"""A graph on a GPU: the host writes a step's table, and one submission runs the step.

The host acts in the middle of a step only for a hybrid expert layer or an all-reduce. A burst is
several decode steps in one submission, each fed on the GPU with the tokens of the one before.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from stretto.backends.gpu.arrays import STEP, Array, Weights, padded
from stretto.backends.gpu.driver import Buffer, Bytes, Driver, Region
from stretto.backends.gpu.hybrid import MAX_CPU_ROWS, HybridLayer
from stretto.backends.gpu.lowered import Job, LoweredGraph
from stretto.backends.gpu.submit_policy import StepFacts, SubmitPolicy
from stretto.backends.gpu.submitter import StepCommands, Submitter
from stretto.backends.gpu.tables import FEW_ROWS, Shape, Table
from stretto.backends.gpu.weights import load_buffers
from stretto.backends.gpu.workspace import Workspace
from stretto.backends.interface import LoadOptions
from stretto.backends.residency import RESIDENT, Residency
from stretto.base.errors import ModelError, StrettoError
from stretto.formats.open_files import OpenFiles
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.experts import Traffic
from stretto.graph.ops import AllReduce, Elementwise, Exchange, Op, Rows, Sample
from stretto.graph.program import JobTiming
from stretto.graph.sampling import Slot
from stretto.graph.step import Kept, Step

_WORD_BYTES = 4
# Under --phase-aware-workspace, decode has a workspace of so many rows. The workspace for prefill
# is freed after so many steps in a row have fitted the small one.
_DECODE_WORKSPACE_ROWS = 64
_STEPS_BEFORE_FREEING = 8


class _LazyOutputs(Mapping[str, Rows]):
    """A step's outputs. One that was not fetched with the step is read back when it is needed."""

    def __init__(self, fetched: dict[str, Rows], readers: Mapping[str, Callable[[], Rows]]) -> None:
        self._fetched = fetched
        self._readers = readers

    def __getitem__(self, name: str) -> Rows:
        if name not in self._fetched:
            self._fetched[name] = self._readers[name]()
        return self._fetched[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _as_rows(data: Bytes, width: int) -> Rows:
    return data.view(np.float32).reshape(-1, padded(width))[:, :width]


def _as_samples(data: Bytes, shape: Shape) -> Rows:
    """The rows of a `Sample` op, from either of the regions that `_sample_region` chooses."""
    if len(data) > _WORD_BYTES * shape.logits_rows:
        return _as_rows(data, Slot.WIDTH)
    samples = np.zeros((shape.logits_rows, Slot.WIDTH), np.float32)
    samples[:, Slot.TOKEN] = data.view(np.int32)
    return samples


class GpuProgram:
    """A lowered graph with its buffers. It uses the weights and KV cache of `shared_with`."""

    def __init__(
        self,
        lowered: LoweredGraph,
        driver: Driver,
        policy: SubmitPolicy,
        options: LoadOptions,
        residency: Residency = RESIDENT,
        shared_with: "GpuProgram | None" = None,
    ) -> None:
        self.driver = driver
        self.page_bytes = lowered.page_bytes
        self.traffic = Traffic()
        self.failed: dict[int, StrettoError] = {}
        self.exchange: Exchange = lambda rows: rows

        self._lowered = lowered
        self._graph = graph = lowered.graph
        self._policy = policy
        samplers = {name: op for name, op in graph.outputs.items() if isinstance(op, Sample)}
        self._sample_name = next(iter(samplers), None)
        self._sampled_vocabulary = max((op.logits.width for op in samplers.values()), default=0)
        self._all_reduces = [op for op in graph.ops if isinstance(op, AllReduce)]
        self._segments = self._split_at_host_work()

        self._last_step: Step = []
        self._last_step_overflowed = False
        self._small_steps = 0  # in a row, that have fitted the workspace for decode
        self._workspaces: dict[int, Workspace] = {}  # by their rows
        self._hybrid_layers: list[HybridLayer] = []
        self._buffers: dict[Array, Buffer] = dict(shared_with._buffers) if shared_with else {}
        self._buffers.pop(STEP, None)

        missing = [array for array in lowered.arrays if array not in self._buffers]
        with driver.guarded(), closing(OpenFiles(direct=residency.is_direct)) as files:
            threads = options.pool.threads
            self._buffers |= load_buffers(driver, missing, files, options.target, threads)
            self._submitter = Submitter(driver, self._buffers, self._rebind)
            self._select_workspace(1)
            try:
                self._load_hybrid_layers(residency, options)
            except BaseException:
                self.close()
                raise

    def _load_hybrid_layers(self, residency: Residency, options: LoadOptions) -> None:
        for index, mixture in enumerate(self._lowered.mixtures):
            if mixture.is_hybrid:
                prior = residency.profile[index] if residency.profile else ()
                layer = HybridLayer(mixture, self.driver, prior, residency, options, self.traffic)
                self._hybrid_layers.append(layer)
                layer.preload(self._workspace)

    def _split_at_host_work(self) -> list[Sequence[Job]]:
        """The runs of jobs between which the host acts. A hybrid layer's body lies in none.

        No graph has both hybrid layers and all-reduces, as tensor parallel models are dense.
        """
        jobs = self._lowered.jobs
        index_of = {job: index for index, job in enumerate(jobs)}
        segments = []
        start = 0
        for mixture in self._lowered.mixtures:
            if mixture.is_hybrid:
                segments.append(jobs[start : index_of[mixture.body[0]]])
                start = index_of[mixture.weighing]
        for job, op in self._lowered.sources.items():
            if isinstance(op, AllReduce):
                segments.append(jobs[start : index_of[job] + 1])
                start = index_of[job] + 1
        return [*segments, jobs[start:]]

    def _select_workspace(self, rows: int) -> None:
        """Make `_workspace` one that is large enough for a step of so many rows."""
        full_size = self._lowered.limits.rows
        if self._policy.frees_prefill_workspace and rows <= _DECODE_WORKSPACE_ROWS < full_size:
            size = _DECODE_WORKSPACE_ROWS
            self._small_steps += 1
        else:
            size = full_size
            self._small_steps = 0
        if self._small_steps == _STEPS_BEFORE_FREEING and full_size in self._workspaces:
            self._workspaces.pop(full_size).free()
        if size not in self._workspaces:
            self._workspaces[size] = Workspace(self.driver, self._lowered, self._buffers, size)
        self._workspace = self._workspaces[size]

    def _rebind(self) -> None:
        for workspace in self._workspaces.values():
            workspace.rebind()

    def _make_table(self, step: Step, *, is_fed: bool = False) -> tuple[Table, Shape]:
        self._lowered.limits.check(step, self._graph.vocabulary)
        table = Table(step, self._lowered.table_kinds)
        return table, table.describe_run(
            self._sampled_vocabulary, self._graph.ngram_embeddings, is_fed=is_fed
        )

    def _result_region(self, op: Op, shape: Shape) -> Region:
        array = self._lowered.results[op]
        return Region(self._workspace[array], 0, shape.count(op.only_logits_rows) * array.row_bytes)

    def _sample_region(self, step: Step, shape: Shape) -> Region:
        """Only the token ids are read back, unless some row asks for log-probabilities."""
        assert self._sample_name
        all_params = (params for span in step for params in span.logits_indices.values())
        if any(params.alternatives is not None for params in all_params):
            return self._result_region(self._graph.outputs[self._sample_name], shape)
        return Region(
            self._buffers[self._lowered.sampled_tokens], 0, _WORD_BYTES * shape.logits_rows
        )

    def _write_rows(self, op: Op, shape: Shape, rows: Rows) -> None:
        padded_rows = np.zeros((shape.count(op.only_logits_rows), padded(op.width)), np.float32)
        padded_rows[:, : op.width] = rows
        self.driver.write(self._result_region(op, shape).buffer, padded_rows)

    def _write_host_rows(self, step: Step, shape: Shape) -> None:
        for op in self._graph.host_rows:
            rows = np.empty((shape.rows, op.width), np.float32)
            op.fill(step, rows)
            self._write_rows(op, shape, rows)

    def _read_rows(self, op: Op, shape: Shape) -> Rows:
        with self.driver.guarded():
            (data,) = self.driver.read([self._result_region(op, shape)])
        return _as_rows(data, op.width)

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        table, shape = self._make_table(step)
        self._last_step = step
        outputs = self._graph.outputs
        names = self._outputs_to_fetch(step)
        with self.driver.guarded():
            self._select_workspace(shape.rows)
            for name, op in self._graph.inputs.items():
                self._write_rows(op, shape, (inputs or {})[name])
            self._write_host_rows(step, shape)
            regions = [
                self._sample_region(step, shape)
                if name == self._sample_name
                else self._result_region(outputs[name], shape)
                for name in names
            ]
            (uploaded,) = self._submitter.upload([table])
            results = self._execute_with_retry(uploaded, shape, regions)

        fetched = {}
        for name, data in zip(names, results, strict=True):
            if name == self._sample_name:
                fetched[name] = _as_samples(data, shape)
            else:
                fetched[name] = _as_rows(data, outputs[name].width)
        readers = {name: partial(self._read_rows, op, shape) for name, op in outputs.items()}
        return _LazyOutputs(fetched, readers)

    def _outputs_to_fetch(self, step: Step) -> list[str]:
        """A caller who samples on the GPU seldom reads the logits, or the hidden states."""
        unlikely: tuple[str, ...] = ()
        if self._sample_name and not any(span.shows_logits for span in step):
            # A graph with inputs is a later stage or a drafter, whose hidden states are passed on.
            unlikely = ("logits",) if self._graph.inputs else ("logits", "hidden")
        return [name for name in self._graph.outputs if name not in unlikely]

    def _execute_with_retry(
        self, table: Region, shape: Shape, regions: list[Region]
    ) -> list[Bytes]:
        """Run a prefill step with f16 matmuls where it can, and again in f32 if they overflow.

        The second run writes the step's KV cache entries anew, so there is nothing to roll back.
        """
        self._last_step_overflowed = False
        # The other shards of a tensor-parallel group could not follow a second run.
        can_retry = not self._all_reduces
        if not (shape.rows > FEW_ROWS and can_retry and self._policy.model.prefills_in_f16):
            return self._execute(table, shape, regions)

        overflow = Region(self._buffers[self._lowered.overflow], 0, _WORD_BYTES)
        *results, flag = self._execute(table, replace(shape, in_f16=True), [*regions, overflow])
        if not flag.any():
            return results

        self._last_step_overflowed = True
        self.driver.write(overflow.buffer, np.zeros(1, np.int32))
        if not self._policy.retries_in_f32(StepFacts(shape.rows)):
            raise ModelError(
                "a step overflowed f16, and the rules forbid running it again in f32; "
                'set finitenessFallbackActivationDtype to "f32"'
            )
        self.driver.counts.f32_retries += 1
        return self._execute(table, shape, regions)

    def _chunk_size(self, shape: Shape) -> int | None:
        """The most dispatches in one submission, or None if there is no limit."""
        facts = StepFacts(shape.rows)
        if shape.rows <= FEW_ROWS:
            return None if self._policy.batches_decode(facts) else 1
        layers = self._policy.prefill_chunk_layers(facts)
        return -(-len(self._lowered.jobs) * layers // self._policy.model.layers)

    def _execute(self, table: Region, shape: Shape, regions: list[Region]) -> list[Bytes]:
        """Run all of a step's jobs, and return the bytes of the regions."""
        chunk_size = self._chunk_size(shape)
        workspace = self._workspace
        if chunk_size is None and len(self._segments) == 1:
            whole = StepCommands(table, workspace.dispatches(self._lowered.jobs, shape), regions)
            return self._submitter.submit_steps([whole], records_ahead=self._policy.records_ahead)()

        segments = enumerate(self._segments)

        def run_next_segment(fetched: Sequence[Region]) -> list[Bytes]:
            index, jobs = next(segments)
            dispatches = workspace.dispatches(jobs, shape)
            commands = StepCommands(table if index == 0 else None, dispatches, fetched)
            return self._submitter.submit_in_chunks(commands, chunk_size)()

        def run_up_to(op: Op, more: Sequence[Region] = ()) -> tuple[Rows, list[Bytes]]:
            data, *others = run_next_segment([self._result_region(op, shape), *more])
            return _as_rows(data, op.width), others

        for layer in self._hybrid_layers:
            op = layer.mixture.op
            rows = shape.count(op.only_logits_rows)
            arrays = layer.mixture.host_inputs if rows <= MAX_CPU_ROWS else ()
            for_cpu = [Region(workspace[each], 0, rows * each.row_bytes) for each in arrays]
            routes, inputs = run_up_to(op.route, for_cpu)
            if len(routes):
                body = StepCommands(None, workspace.dispatches(layer.mixture.body, shape))
                run_wave = partial(self._submitter.submit_in_chunks, body, chunk_size)
                layer.run(workspace, routes, inputs, run_wave)
        for all_reduce in self._all_reduces:
            partial_sum, _ = run_up_to(all_reduce)
            self._write_rows(all_reduce, shape, self.exchange(partial_sum))
        return run_next_segment(regions)

    def burst_length(self, rows: int, position: int, room: int) -> int:
        needs_host = self._hybrid_layers or self._graph.inputs or self._graph.ngram_embeddings
        if needs_host or not self._sample_name:
            return 0
        return self._policy.burst_steps(StepFacts(rows, position, room, self._last_step_overflowed))

    def launch(self, steps: Sequence[Step], *, is_fed: bool) -> Callable[[], list[Rows]]:
        """Start a burst. The function that it returns waits for each step's samples."""
        tables = []
        shapes = []
        for index, step in enumerate(steps):
            table, shape = self._make_table(step, is_fed=is_fed or index > 0)
            tables.append(table)
            shapes.append(shape)
        self._last_step_overflowed = False
        with self.driver.guarded():
            self._select_workspace(shapes[0].rows)
            self._write_host_rows(steps[0], shapes[0])  # They are the same in all of its steps.
            uploaded = self._submitter.upload(tables)
            commands = [
                StepCommands(
                    region,
                    self._workspace.dispatches(self._lowered.jobs, shape),
                    [self._sample_region(step, shape)],
                )
                for region, step, shape in zip(uploaded, steps, shapes, strict=True)
            ]
            records_ahead = self._policy.records_ahead and shapes[0].rows <= FEW_ROWS
            readback = self._submitter.submit_steps(commands, records_ahead=records_ahead)

        def wait_for_samples() -> list[Rows]:
            with self.driver.guarded():
                return list(map(_as_samples, readback(), shapes))

        return wait_for_samples

    def commit(self, kept: Kept) -> None:
        table = Table(self._last_step, self._lowered.table_kinds)
        shape = table.describe_commit(kept)
        jobs = self._lowered.commit_jobs
        with self.driver.guarded():
            if self._workspace.dispatches(jobs, shape):
                (uploaded,) = self._submitter.upload([table])  # which may rebind the dispatches
                commands = StepCommands(uploaded, self._workspace.dispatches(jobs, shape))
                self._submitter.submit_in_chunks(commands)

    def profile(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> list[JobTiming]:
        """Run the step, and then run it again with each dispatch timed."""
        self.run(step, inputs)
        _, shape = self._make_table(step)
        with self.driver.guarded():
            bound = {job: self._workspace.dispatch(job, shape) for job in self._lowered.jobs}
            dispatches = {job: dispatch for job, dispatch in bound.items() if dispatch}
            together = self._policy.batches_profile()
            times = self.driver.time(list(dispatches.values()), together=together)
        return [
            JobTiming(self._job_kind(job), math.prod(dispatch.grid), seconds)
            for (job, dispatch), seconds in zip(dispatches.items(), times, strict=True)
        ]

    def _job_kind(self, job: Job) -> str:
        """The name of the op that a profile charges the job to."""
        op = self._lowered.sources.get(job)
        reads_weights = any(isinstance(array, Weights) for array in job.arrays)
        if reads_weights and isinstance(op, Elementwise | None):
            return "Linear"  # a matmul with a fused activation, or several merged matmuls
        return type(op).__name__

    def _page_regions(self, kind: CacheKind, page: int) -> list[Region]:
        return [
            Region(self._buffers[each.array], page * each.page_bytes, each.page_bytes)
            for each in self._lowered.pages[kind]
        ]

    def read_page(self, kind: CacheKind, page: int) -> Bytes:
        with self.driver.guarded():
            return np.concatenate(self.driver.read(self._page_regions(kind, page)))

    def write_page(self, kind: CacheKind, page: int, data: Bytes) -> None:
        start = 0
        with self.driver.guarded():
            for region in self._page_regions(kind, page):
                self.driver.write(region.buffer, data[start : start + region.size], region.offset)
                start += region.size

    def close(self) -> None:
        for layer in self._hybrid_layers:
            layer.close()
        self._hybrid_layers.clear()
        self._buffers.clear()
        for workspace in self._workspaces.values():
            workspace.free()
        self._workspaces.clear()
        self._submitter.close()
