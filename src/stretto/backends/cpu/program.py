"""A graph on the CPU: Python describes a step, and one native call runs it.

The native code returns to Python in mid-step for two reasons only: to let the expert cache decide
which experts to read, and to all-reduce a partial result under tensor parallelism.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from stretto.backends.cpu import jobs
from stretto.backends.cpu.chains import ChainBuffers, CpuChains
from stretto.backends.cpu.expert_cache import ExpertCache, ExpertLayer
from stretto.backends.cpu.kernels.attention import PagedAttention
from stretto.backends.cpu.kernels.formula import Formula, Workers
from stretto.backends.cpu.lowering import Lowering
from stretto.backends.cpu.lowering.experts import Mixture
from stretto.backends.cpu.tables import StepTables
from stretto.backends.cpu.weights import Loader, Memory
from stretto.backends.footprint import Footprint
from stretto.backends.layout.activations import FLOATS
from stretto.backends.layout.panels import packed_size, side_by_side
from stretto.backends.residency import RESIDENT, Residency
from stretto.base.errors import ModelError, StrettoError
from stretto.formats.model_file import Stack, Tensor
from stretto.formats.open_files import OpenFiles
from stretto.graph.cache_kinds import STATE, CacheKind
from stretto.graph.experts import Traffic
from stretto.graph.ops import Exchange, Rows, Sample
from stretto.graph.program import Graph, JobTiming
from stretto.graph.step import Kept, Limits, Step
from stretto.jit import memory
from stretto.jit.numa import place_shares
from stretto.jit.pool import TaskList, ThreadPool
from stretto.jit.targets import Target
from stretto.memory.experts import ExpertSlots

log = logging.getLogger(__name__)

_TASKS_PER_PIECE = 8  # about one layer of an encoder


def footprint(graphs: Sequence[tuple[Graph, Limits, Residency]], target: Target) -> list[Footprint]:
    """The memory of a program, and what each further program adds that is `shared_with` it."""
    first: Lowering | None = None
    footprints = []
    for graph, limits, residency in graphs:
        lowered = Lowering(graph, limits, StepTables(limits, 0), target, residency, first)
        matrices = set(jobs.matrices(lowered.jobs))
        buffers = set(jobs.assign_memory(lowered.jobs + lowered.commit_jobs).values())
        if first:
            matrices -= set(jobs.matrices(first.jobs))
            buffers -= set(first.pages.values())
        else:
            first = lowered
        experts = sum(mixture.slots.buffer.size for mixture in lowered.mixtures)
        weights = experts + sum(packed_size(matrix, target) for matrix in matrices)
        cache = sum(pool.size for pool in lowered.pages.values())
        scratch = sum(buffer.size for buffer in buffers) - cache - experts
        slot = sum(mixture.slots.slot_bytes for mixture in lowered.mixtures)
        states = lowered.pages[STATE].size if STATE in lowered.pages else 0
        footprints.append(Footprint(weights, cache, scratch, lowered.page_bytes, slot, states))
    return footprints


def _profile_label(job: jobs.Job) -> str:
    """The name under which a job's time is reported."""
    if isinstance(job.kernel, PagedAttention):
        return "Attention"
    if not isinstance(job.kernel, Formula):
        return type(job.kernel).__name__
    if job.kernel.is_batched:
        return "Experts"
    return "Linear" if jobs.matrices([job]) else "Elementwise"


class CpuProgram:
    """A graph with its weights loaded, its KV cache allocated and its kernels compiled.

    It runs on the caller's thread pool. The tasks are those of a step, and then those of a commit.
    """

    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        target: Target,
        pool: ThreadPool,
        residency: Residency = RESIDENT,
        shared_with: "CpuProgram | None" = None,  # whose weights and KV cache it uses
    ) -> None:
        self._graph = graph
        self._limits = limits
        self._residency = residency
        self._target = target
        self._pool = pool
        self._step: Step = []
        self._rows = (0, 0)  # of the last step: all of them, and its logits rows
        self.exchange: Exchange = lambda rows: rows  # the all-reduce; without peers, the identity
        self.failed: dict[int, StrettoError] = {}  # the last step's errors, by the span's index

        samples = any(isinstance(op, Sample) for op in graph.ops)
        self._tables = StepTables(limits, graph.vocabulary if samples else 0)
        shared_lowering = shared_with._lowered if shared_with else None
        shared_panels = shared_with._panels if shared_with else {}
        shared_arrays = shared_with._arrays if shared_with else {}
        lowered = Lowering(
            graph, limits, self._tables, target, residency, shared_lowering, Workers.of(pool)
        )
        self._lowered: Lowering = lowered
        self._task_numbers = {job: number for number, job in enumerate(lowered.jobs)}
        self._output_layer_task = self._find_output_layer()

        # The weights lie in the order of their last use, in which a step streams them. So a tied
        # embedding table lies where the output layer reads it.
        last_first = dict.fromkeys(reversed(jobs.matrices(lowered.jobs)))
        matrices = [matrix for matrix in reversed(last_first) if matrix not in shared_panels]
        weights = memory.allocate(sum(packed_size(matrix, target) for matrix in matrices))
        own_panels = dict(side_by_side(matrices, weights, target))
        self._panels: dict[Tensor | Stack, Memory] = shared_panels | own_panels
        tasks, arrays = jobs.bind(lowered.jobs + lowered.commit_jobs, self._panels, shared_arrays)
        self._arrays: dict[jobs.Buffer, Memory] = arrays

        # The host's views of the buffers that it reads or writes.
        self._lazy_tables = {op: arrays[buffer] for op, buffer in lowered.lazy_tables.items()}
        self._io = {op: self._floats(buffer, op.width) for op, buffer in lowered.io_buffers.items()}
        self._all_reduces = [
            (self._task_numbers[job] + 1, op, self._floats(job.writes, op.width))
            for op, job in lowered.all_reduces
            if job.writes
        ]
        self._pages = {
            kind: arrays[buffer].reshape(self._tables.by_kind[kind].pages, -1)
            for kind, buffer in lowered.pages.items()
        }
        self.page_bytes = lowered.page_bytes
        self.uses = [mixture.uses for mixture in lowered.mixtures]  # of each expert, ever
        self.layers = [
            self._expert_layer(lowered.mixtures, n) for n in range(len(lowered.mixtures))
        ]

        experts = [layer.memory.ravel() for layer in self.layers if not layer.mixture.is_cached]
        place_shares([*own_panels.values(), *experts], pool.owners)
        to_load = list(own_panels.items())
        for layer in self.layers:
            for expert in layer.policy.slot_of:
                to_load += layer.places(expert)
        self._loader = Loader(OpenFiles(direct=residency.is_direct), target)
        try:
            self._loader.load_all(to_load, pool.threads)
            for op in self._lazy_tables:  # A file that cannot be opened fails the load, not a step.
                self._loader.files.descriptor(op.table.file)
            cached_layers = [layer for layer in self.layers if layer.mixture.is_cached]
            self.cache = ExpertCache(cached_layers, self._loader)
            self._tasks = TaskList(pool, tasks, target)
        except BaseException:
            self._loader.files.close()
            raise
        self._step_tasks = tasks[: len(lowered.jobs)]
        all_weights = [weights, *(layer.memory for layer in self.layers)]
        if residency.is_locked and not all(map(memory.lock, all_weights)):
            log.warning("the weights cannot be locked in memory; raise `ulimit -l`")

    def _floats(self, buffer: jobs.Buffer, width: int) -> Rows:
        """A buffer of f32 activations as [row][column]."""
        values = self._arrays[buffer].view(np.float32)
        return values.reshape(-1, FLOATS.stride(width) // values.itemsize)[:, :width]

    def _expert_layer(self, mixtures: list[Mixture], number: int) -> ExpertLayer:
        """A layer of experts, with slots assigned to those that are loaded at the start."""
        mixture = mixtures[number]
        slots = mixture.slots
        experts = range(len(mixture.uses))
        profile = self._residency.profile
        prior = profile[number] if profile else [0.0] * len(experts)
        policy = ExpertSlots(slots.count, prior, adapts=self._residency.adapts)
        if not mixture.is_cached:
            policy.admit(experts)
        elif profile:
            most_used_first = policy.ranked(experts[::-1])[::-1]
            policy.admit(most_used_first[: slots.count])

        # A row of routes has each rank's expert, and then each rank's weight.
        ranks = mixture.op.route.routing.ranks
        routes = self._floats(mixture.routes, 2 * ranks)[:, :ranks]
        forecast = None
        if mixture.forecast and mixture.forecast[-1].writes:
            next_ranks = mixtures[number + 1].op.route.routing.ranks
            forecast = self._floats(mixture.forecast[-1].writes, 2 * next_ranks)[:, :next_ranks]
        slot_memory = self._arrays[slots.buffer].reshape(slots.count, -1)
        return ExpertLayer(mixture, policy, slot_memory, routes, forecast)

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        """Run a step. The outputs are views, which the next step overwrites."""
        self._tasks.run(*self._begin(step, inputs))
        return self.outputs()

    def run_in_pieces(
        self, step: Step, inputs: Mapping[str, Rows] | None = None, tasks: int = _TASKS_PER_PIECE
    ) -> Iterator[None]:
        """Run a step a few tasks at a time. Other programs may use the threads at each yield."""
        first, end = self._begin(step, inputs)
        for start in range(first, end, tasks):
            self._tasks.run(start, min(start + tasks, end))
            yield

    def open_chains(self) -> CpuChains | None:
        """Cheaper steps for a drafter, unless the host has a part in each of this graph's steps.

        The caller closes them.
        """
        graph = self._graph
        needs_host = self._lazy_tables or self.cache.layers or graph.ngram_embeddings
        if needs_host or graph.host_rows or graph.recurrent or "sample" not in graph.outputs:
            return None
        logits = graph.outputs["logits"]
        logits_buffer = self._lowered.io_buffers[logits]
        (job,) = (job for job in self._task_numbers if job.writes is logits_buffer)
        if logits.width != graph.vocabulary or not isinstance(job.kernel, Formula):
            return None
        features = [np.empty(0, np.float32)] * 2
        if graph.inputs:
            features = [self._io[ends["features"]][0] for ends in (graph.inputs, graph.outputs)]
        buffers = ChainBuffers(self._io[logits][0], self._io[graph.outputs["sample"]][0], *features)
        # Kernels count the experts' batches, and a count may be set only once in a run.
        can_repeat = not (graph.mixtures or graph.entries)
        return CpuChains(
            self._step_tasks,
            self._task_numbers[job],
            self._tables,
            buffers,
            self._limits,
            self._pool,
            self._target,
            can_repeat=can_repeat,
        )

    def outputs(self) -> Mapping[str, Rows]:
        """The last step's outputs."""
        all_rows, logits_rows = self._rows
        return {
            name: self._io[op][: logits_rows if op.only_logits_rows else all_rows]
            for name, op in self._graph.outputs.items()
        }

    def _begin(self, step: Step, inputs: Mapping[str, Rows] | None) -> tuple[int, int]:
        """Do the part of a step that needs the host. Returns the range of the tasks that remain."""
        self._limits.check(step, self._graph.vocabulary)
        self._step = step
        self.failed = {}
        self._rows = all_rows, logits_rows = self._tables.fill(step)
        for name, op in self._graph.inputs.items():
            self._io[op][: logits_rows if op.only_logits_rows else all_rows] = (inputs or {})[name]
        for op in self._graph.host_rows:
            op.fill(step, self._io[op][:all_rows])
        if self._lazy_tables:
            self._load_lazy_rows(step)

        next_task = self._run_cached_layers(all_rows, logits_rows)
        for end, op, buffer in self._all_reduces:
            self._tasks.run(next_task, end)
            next_task = end
            partial_sums = buffer[: logits_rows if op.only_logits_rows else all_rows]
            partial_sums[:] = self.exchange(partial_sums)
        if self._output_layer_task and all(span.needs_only_hidden for span in step):
            self._io[self._graph.outputs["sample"]][:logits_rows] = 0  # and not an earlier step's
            return next_task, max(next_task, self._output_layer_task)
        return next_task, len(self._task_numbers)

    def _find_output_layer(self) -> int:
        """The first task that only logits and samples need, or 0 if the graph has no such end."""
        outputs = self._graph.outputs
        if "hidden" not in outputs or "sample" not in outputs:
            return 0
        others = [op for name, op in outputs.items() if name not in ("logits", "sample")]
        buffers = {self._lowered.io_buffers[op] for op in others}
        writers = (number for job, number in self._task_numbers.items() if job.writes in buffers)
        return max(writers, default=-1) + 1

    def _load_lazy_rows(self, step: Step) -> None:
        """Read the step's rows of the embedding tables that stay in their file."""
        for embed, panels in self._lazy_tables.items():
            ids = embed.ids(step)
            if self._residency.announces_rows:
                for number in set(ids):
                    self._loader.files.announce(embed.table.slice(number, 1))
            errors = self._loader.load_rows(embed.table, ids, panels)
            by_row = {index // embed.heads: error for index, error in errors.items()}
            self._fail_rows(by_row, only_logits_rows=False)

    def _run_cached_layers(self, all_rows: int, logits_rows: int) -> int:
        """Run the tasks through the last layer with cached experts. Returns the next task."""
        next_task = 0
        for number, layer in enumerate(self.cache.layers):
            mixture = layer.mixture
            body = self._task_numbers[mixture.body[0]]
            # The forecast's jobs come just before the body. They pay only if reads are slow.
            forecasts = bool(mixture.forecast) and self.cache.waits_for_reads
            self._tasks.run(next_task, body if forecasts else body - len(mixture.forecast))
            next_task = self._task_numbers[mixture.combine]
            run_wave = partial(self._tasks.run, body, next_task)
            only_logits_rows = mixture.op.only_logits_rows
            rows = logits_rows if only_logits_rows else all_rows
            self._fail_rows(self.cache.run(number, rows, run_wave, forecasts), only_logits_rows)
        return next_task

    def _fail_rows(self, errors: Mapping[int, ModelError], only_logits_rows: bool) -> None:
        """Charge each row's error to its span, so that the other requests go on."""
        if errors:
            sizes = [
                len(span.logits_indices if only_logits_rows else span.tokens) for span in self._step
            ]
            span_of_row = np.repeat(range(len(sizes)), sizes)
            self.failed |= {int(span_of_row[row]): error for row, error in errors.items()}

    def profile(self, step: Step) -> list[JobTiming]:
        """Run the step, and then time each of its jobs by itself. All experts must be resident."""
        self.run(step)
        timed = []
        for job, number in self._task_numbers.items():
            started = time.perf_counter()
            self._tasks.run(number, number + 1)
            seconds = time.perf_counter() - started
            tiles = int(job.units[0]) * job.tiles_per_unit
            timed.append(JobTiming(_profile_label(job), tiles, seconds))
        return timed

    def commit(self, kept: Kept) -> None:
        """Make the accepted paths of the last step's draft trees permanent."""
        self._tables.commit(self._step, kept)
        self._tasks.run(first=len(self._task_numbers))

    @property
    def traffic(self) -> Traffic:
        return self.cache.traffic

    def read_page(self, kind: CacheKind, page: int) -> Memory:
        return np.array(self._pages[kind][page])

    def write_page(self, kind: CacheKind, page: int, data: Memory) -> None:
        self._pages[kind][page] = data

    def close(self) -> None:
        """Return its memory, except what another program shares. The thread pool lives on."""
        self._tasks.close()
        self._step_tasks.clear()
        self.cache.close()
        self._loader.files.close()
        self.layers = []
        self._all_reduces = []
        for views in (self._io, self._pages, self._arrays, self._lazy_tables, self._panels):
            views.clear()
