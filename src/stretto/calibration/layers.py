"""Running a text through a model one layer at a time, so that one layer's weights are in memory.

Between layers, the hidden states of all the text's tokens are kept.
"""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from stretto.backends.cpu.program import CpuProgram
from stretto.graph.ops import Op, Rows
from stretto.graph.program import Graph
from stretto.graph.sampling import SamplingParams
from stretto.graph.split import can_cut, layer_inputs, split
from stretto.graph.step import Limits, Span, pages_for
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import choose_target

_SEQUENCES_PER_STEP = 4


class LayerRunner:
    """A model's `stages`, which must be run in order. A stage is one layer, if it can be."""

    def __init__(self, graph: Graph, sequences: Sequence[list[int]], pool: ThreadPool) -> None:
        self.stages = split(graph, [[op] for op in layer_inputs(graph) if can_cut(graph, op)])
        self._pool = pool
        self._context = max(map(len, sequences))
        starts = range(0, len(sequences), _SEQUENCES_PER_STEP)
        self._batches = [sequences[start : start + _SEQUENCES_PER_STEP] for start in starts]
        # For each batch, the results of earlier stages that later ones need.
        self._states: list[dict[str, Rows]] = [{} for _ in self._batches]

    def run(self, number: int, watched: Sequence[Op]) -> Generator[Mapping[Op, Rows], None, None]:
        """Run a stage. For each batch it yields the watched ops' rows, valid until the next."""
        stage = self.stages[number]
        needed_later = {name for later in self.stages[number + 1 :] for name in later.inputs}
        passed_on = {name: op for name, op in stage.outputs.items() if name in needed_later}
        names = {op: f"watched {op.serial}" for op in watched}
        graph = replace(stage, outputs=passed_on | {name: op for op, name in names.items()})
        if not graph.outputs:
            return
        limits = self._limits(graph)
        with closing(CpuProgram(graph, limits, choose_target("native"), self._pool)) as program:
            for batch, state in zip(self._batches, self._states, strict=True):
                step = [self._span(limits, *each) for each in enumerate(batch)]
                results = program.run(step, state)
                if program.failed:
                    raise next(iter(program.failed.values()))
                for name in state.keys() - needed_later:
                    del state[name]
                state |= {name: np.array(results[name]) for name in passed_on}
                yield {op: results[name] for op, name in names.items()}

    def _limits(self, graph: Graph) -> Limits:
        sequences = len(self._batches[0])
        rows = sequences * self._context
        pages = dict.fromkeys(graph.cache_kinds, sequences * pages_for(self._context))
        return Limits(rows, rows, self._context, pages)

    def _span(self, limits: Limits, slot: int, tokens: list[int]) -> Span:
        """Every row counts as a logits row, so that the last layer computes them all."""
        count = pages_for(self._context)
        pages = dict.fromkeys(limits.pages, range(slot * count, (slot + 1) * count))
        return Span(tokens, 0, pages, dict.fromkeys(range(len(tokens)), SamplingParams()))
