"""A graph on the CPU: Python describes a step, and one native call runs it.

It pauses only for the host to say which cached experts are read, or to exchange a sum.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from stretto.backends.cpu import jobs
from stretto.backends.cpu.expert_cache import ExpertCache, Layer
from stretto.backends.cpu.kernels.attention import Attend
from stretto.backends.cpu.kernels.formula import Formula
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
from stretto.graph.program import Graph, Timed
from stretto.graph.step import Kept, Limits, Step
from stretto.jit import memory
from stretto.jit.pool import TaskList, ThreadPool
from stretto.jit.targets import Target
from stretto.memory.experts import ExpertSlots

log = logging.getLogger(__name__)


def footprint(graphs: Sequence[tuple[Graph, Limits, Residency]], target: Target) -> list[Footprint]:
    """Of a program, and of each that runs beside it."""
    lowered: list[Lowering] = []
    sizes = []
    for graph, limits, residency in graphs:
        first = next(iter(lowered), None)
        lowered.append(
            own := Lowering(graph, limits, StepTables(limits, 0), target, residency, first)
        )
        matrices = set(jobs.matrices(own.jobs)) - set(jobs.matrices(first.jobs) if first else ())
        homes = set(jobs.assign_memory(own.jobs + own.keeping).values())
        homes -= set(first.pages.values() if first else ())
        cache = sum(buffer.size for buffer in own.pages.values())
        experts = sum(mixture.slots.whole.size for mixture in own.mixtures)
        size = Footprint(
            experts + sum(packed_size(matrix, target) for matrix in matrices),
            cache,
            sum(home.size for home in homes) - cache - experts,
            own.page_bytes,
            sum(mixture.slots.size for mixture in own.mixtures),
            own.pages[STATE].size if STATE in own.pages else 0,
        )
        sizes.append(size)
    return sizes


def _kind(job: jobs.Job) -> str:
    if isinstance(job.kernel, Formula):
        return (
            "Experts"
            if job.kernel.is_batched
            else "Linear"
            if jobs.matrices([job])
            else "Elementwise"
        )
    return "Attention" if isinstance(job.kernel, Attend) else type(job.kernel).__name__


class CpuProgram:
    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        target: Target,
        pool: ThreadPool,
        residency: Residency = RESIDENT,
        shared_with: "CpuProgram | None" = None,  # whose weights and KV cache it uses
    ) -> None:
        self._graph, self._limits, self._residency = graph, limits, residency
        samples = any(isinstance(op, Sample) for op in graph.ops)
        self._tables = StepTables(limits, graph.vocabulary if samples else 0)
        shared = shared_with._panels if shared_with else {}
        lowered = Lowering(
            graph,
            limits,
            self._tables,
            target,
            residency,
            shared_with._lowered if shared_with else None,
        )
        # In the order in which a step streams them: a tied table goes to the output layer.
        matrices = list(dict.fromkeys(reversed(jobs.matrices(lowered.jobs))))[::-1]
        matrices = [matrix for matrix in matrices if matrix not in shared]
        held = memory.allocate(sum(packed_size(each, target) for each in matrices))
        panels = dict(side_by_side(matrices, held, target))
        self._lowered: Lowering = lowered
        self._panels: dict[Tensor | Stack, Memory] = shared | panels
        tasks, arrays = jobs.bind(
            lowered.jobs + lowered.keeping, self._panels, shared_with._arrays if shared_with else {}
        )
        self._arrays: dict[jobs.Buffer, Memory] = arrays
        self._numbers = {job: number for number, job in enumerate(lowered.jobs)}
        self._lazy = {op: self._arrays[buffer] for op, buffer in lowered.lazy.items()}
        self._ends = {op: self._floats(buffer, op.width) for op, buffer in lowered.ends.items()}
        self._step: Step = []
        self.exchange: Exchange = lambda rows: rows
        self._sums = [
            (self._numbers[job] + 1, op, self._floats(job.writes, op.width))
            for op, job in lowered.exchanges
            if job.writes
        ]
        self.failed: dict[int, StrettoError] = {}
        self.uses = [mixture.uses for mixture in lowered.mixtures]  # of each expert, ever
        self.page_bytes = lowered.page_bytes
        self._pages = {
            kind: self._arrays[whole].reshape(self._tables.by_kind[kind].pages, -1)
            for kind, whole in lowered.pages.items()
        }
        self.layers = layers = [
            self._layer(lowered.mixtures, n) for n in range(len(lowered.mixtures))
        ]
        experts = [p for layer in layers for e in layer.policy.slot_of for p in layer.places(e)]
        self._loader = Loader(OpenFiles(direct=residency.is_direct), target)
        try:
            self._loader.load_all([*panels.items(), *experts], pool.threads)
            for op in self._lazy:
                self._loader.files.descriptor(op.table.file)
            self.cache = ExpertCache(
                [each for each in layers if each.mixture.is_cached], self._loader
            )
            self._tasks = TaskList(pool, tasks, target)
        except BaseException:
            self._loader.files.close()
            raise
        if residency.is_locked and not all(map(memory.lock, [held, *(x.memory for x in layers)])):
            log.warning("the weights cannot be locked in memory; raise `ulimit -l`")

    def _floats(self, buffer: jobs.Buffer, width: int) -> Rows:
        rows = self._arrays[buffer].view(np.float32)
        return rows.reshape(-1, FLOATS.stride(width) // 4)[:, :width]

    def _layer(self, mixtures: list[Mixture], number: int) -> Layer:
        """With slots for the experts that are loaded at the start."""
        mixture, profile, forecast = mixtures[number], self._residency.profile, None
        slots, experts = mixture.slots, range(len(mixture.uses))
        prior = profile[number] if profile else [0.0] * len(experts)
        policy = ExpertSlots(slots.count, prior, adapts=self._residency.adapts)
        if not mixture.is_cached:
            policy.admit(experts)
        elif profile:
            policy.admit(policy.ranked(experts[::-1])[::-1][: slots.count])
        if mixture.forecast and (guess := mixture.forecast[-1].writes):
            ranks = mixtures[number + 1].op.route.routing.ranks
            forecast = self._floats(guess, 2 * ranks)[:, :ranks]
        routes = self._floats(mixture.routes, mixture.op.route.width)
        held = self._arrays[slots.whole].reshape(slots.count, -1)
        return Layer(mixture, policy, held, routes[:, : routes.shape[1] // 2], forecast)

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        self._limits.check(step, self._graph.vocabulary)
        self._step, self.failed, rows = step, {}, self._tables.fill(step)
        for name, op in self._graph.inputs.items():
            self._ends[op][: rows[op.only_logits_rows]] = (inputs or {})[name]
        for embed, panels in self._lazy.items():
            ids = embed.ids(step)
            for number in set(ids) if self._residency.announces_rows else ():
                self._loader.files.announce(embed.table.slice(number, 1))
            faults = self._loader.load_rows(embed.table, ids, panels).items()
            self._blame({at // embed.heads: fault for at, fault in faults}, only_logits_rows=False)
        done = self._run_cached_layers(rows)
        for end, op, sums in self._sums:
            self._tasks.run(done, done := end)
            sums[: rows[op.only_logits_rows]] = self.exchange(sums[: rows[op.only_logits_rows]])
        self._tasks.run(done, len(self._numbers))
        outputs = self._graph.outputs.items()
        return {name: self._ends[op][: rows[op.only_logits_rows]] for name, op in outputs}

    def _run_cached_layers(self, rows: tuple[int, int]) -> int:
        """Returns the number of the first task that is left."""
        done, cache = 0, self.cache
        for number, layer in enumerate(cache.layers):
            mixture, only_logits_rows = layer.mixture, layer.mixture.op.only_logits_rows
            body = self._numbers[mixture.body[0]]
            guesses = bool(mixture.forecast) and cache.waits_for_reads
            self._tasks.run(done, body if guesses else body - len(mixture.forecast))
            done = self._numbers[mixture.weighing]
            wave = partial(self._tasks.run, body, done)
            self._blame(cache.run(number, rows[only_logits_rows], wave, guesses), only_logits_rows)
        return done

    def _blame(self, faults: Mapping[int, ModelError], only_logits_rows: bool) -> None:
        if faults:
            sizes = [
                len(span.logits_indices if only_logits_rows else span.tokens) for span in self._step
            ]
            owners = np.repeat(range(len(sizes)), sizes)
            self.failed |= {int(owners[row]): error for row, error in faults.items()}

    def profile(self, step: Step) -> list[Timed]:
        """The step once more, a job at a time. All experts must be held."""
        self.run(step)
        timed = []
        for job, number in self._numbers.items():
            started = time.perf_counter()
            self._tasks.run(number, number + 1)
            seconds = time.perf_counter() - started
            timed.append(Timed(_kind(job), int(job.units[0]) * job.tiles_per_unit, seconds))
        return timed

    def commit(self, kept: Kept) -> None:
        self._tables.commit(self._step, kept)
        self._tasks.run(len(self._numbers))

    @property
    def traffic(self) -> Traffic:
        return self.cache.traffic

    def read_page(self, kind: CacheKind, page: int) -> Memory:
        return np.array(self._pages[kind][page])

    def write_page(self, kind: CacheKind, page: int, data: Memory) -> None:
        self._pages[kind][page] = data

    def close(self) -> None:
        """Return its memory, except what another program shares. The thread pool lives on."""
        self.layers, self._sums = [], []
        self._tasks.close()
        self.cache.close()
        self._loader.files.close()
        self._ends, self._pages, self._arrays, self._lazy, self._panels = {}, {}, {}, {}, {}
