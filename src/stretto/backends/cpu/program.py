"""A graph on the CPU: Python describes a step, and one native call runs it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stretto.backends.cpu import jobs
from stretto.backends.cpu.forms import FLOATS
from stretto.backends.cpu.lowering import Lowering
from stretto.backends.cpu.tables import StepTables
from stretto.backends.cpu.weights import load_panels, packed_size
from stretto.graph.ops import Rows, Sample
from stretto.graph.program import Graph
from stretto.graph.step import Limits, Step, Window
from stretto.jit.pool import Pool
from stretto.jit.targets import Target


@dataclass(frozen=True)
class Footprint:
    """Bytes. The cache and the workspace become resident only as they are used."""

    weights: int
    cache: int
    workspace: int
    page_bytes: Mapping[Window, int]

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.workspace


def footprint(graph: Graph, limits: Limits, target: Target) -> Footprint:
    tables = StepTables(limits, 0)
    lowered = Lowering(graph, limits, tables, target)
    weights = sum(packed_size(tensor, target) for tensor in set(jobs.matrices(lowered.jobs)))
    buffers = sum(home.size for home in set(jobs.assign_memory(lowered.jobs).values()))
    cache = sum(buffer.size for buffer in lowered.pages.values())
    page_bytes = {w: whole.size // tables.caches[w].pages for w, whole in lowered.pages.items()}
    return Footprint(weights, cache, buffers - cache, page_bytes)


class CpuProgram:
    def __init__(self, graph: Graph, limits: Limits, target: Target, threads: int) -> None:
        self._graph, self._limits = graph, limits
        samples = any(isinstance(op, Sample) for op in graph.ops)
        self._tables = StepTables(limits, graph.vocabulary if samples else 0)
        lowered = Lowering(graph, limits, self._tables, target)
        # A tied table goes where the output layer will stream it.
        matrices = list(dict.fromkeys(reversed(jobs.matrices(lowered.jobs))))[::-1]
        tasks, arrays = jobs.bind(lowered.jobs, load_panels(matrices, target, threads))
        # For each window, a row of bytes for each page. They may be copied between steps.
        self.pages = {
            window: arrays[whole].reshape(self._tables.caches[window].pages, -1)
            for window, whole in lowered.pages.items()
        }
        self._pool = Pool(tasks, threads, target)
        self._ends = {
            op: arrays[buffer]
            .view(np.float32)
            .reshape(-1, FLOATS.stride(op.width) // 4)[:, : op.width]
            for op, buffer in lowered.ends.items()
        }

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        self._limits.check(step, self._graph.vocabulary)
        rows = self._tables.fill(step)
        for name, op in self._graph.inputs.items():
            self._ends[op][: rows[op.only_wanted]] = (inputs or {})[name]
        self._pool.run()
        outputs = self._graph.outputs.items()
        return {name: self._ends[op][: rows[op.only_wanted]] for name, op in outputs}

    def close(self) -> None:
        self._pool.close()
        self._ends, self.pages = {}, {}
