"""Cheap steps for a drafter: several in one native call, each with a part of the output layer.

The program's tasks are listed once for each step of a chain. Each repeat has step tables of its
own, which the host fills beforehand. Between two steps, `Feed` passes the sampled token on.

The output layer computes only the panels that hold a token of the shortlist. All other logits are
set far below any real one, so that sampling works on true token ids as always.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.kernels.chains import Feed, ListedTiles
from stretto.backends.cpu.tables import StepTables, counter
from stretto.backends.layout.panels import PANEL
from stretto.graph.ops import Rows
from stretto.graph.sampling import Slot
from stretto.graph.step import Limits, Span
from stretto.jit import memory
from stretto.jit.pool import Task, TaskList, ThreadPool
from stretto.jit.targets import Target

# The host plans every step, also those that then do not run, and the controller has no say within
# a chain. With the pass before it, a chain of this length gives the usual draft.
_MAX_STEPS = 3
_UNSCORED = -1e30  # Sampling refuses a logit that is not finite.


@dataclass(frozen=True)
class ChainBuffers:
    """The first row of each of the program's inputs and outputs."""

    logits: Rows
    sample: Rows
    features_in: Rows  # Both are empty if the network reads no features.
    features_out: Rows


class _LaterStep:
    """The tables and the tasks of one step after the first."""

    def __init__(self, tasks: Sequence[Task], tables: StepTables, limits: Limits) -> None:
        self.tables, twins = _twin_tables(tables, limits)
        counters = {id(task.units): task.units for task in tasks}
        self._counters = [twins.get(key, units) for key, units in counters.items()]
        # The last of these is always 1 when the step is open.
        self.planned_units = np.ones(len(counters) + 1, np.int64)
        self.units = np.zeros_like(self.planned_units)
        self.is_open = self.units[-1:]
        gated = {key: self.units[place : place + 1] for place, key in enumerate(counters)}
        self.tasks = [
            replace(
                task,
                arguments={
                    name: twins.get(id(each), each) for name, each in task.arguments.items()
                },
                units=gated[id(task.units)],
            )
            for task in tasks
        ]

    def plan(self, span: Span) -> None:
        self.tables.fill([span])
        self.planned_units[:-1] = [units[0] for units in self._counters]
        self.units[:] = 0


def _twin_tables(tables: StepTables, limits: Limits) -> tuple[StepTables, dict[int, Any]]:
    """A copy of the tables, and the copy of each of their arrays by the original's id."""
    twins: dict[int, Any] = {id(each): each for each in (limits, *limits.pages)}
    for large in (tables.sampling, *(each.page_tables for each in tables.caches.values())):
        twins[id(large)] = memory.allocate(len(large), large.dtype)  # A copy would be resident.
    return copy.deepcopy(tables, twins), twins


class CpuChains:
    """Implements `Chaining` for one program, on that program's weights, buffers and KV cache."""

    def __init__(
        self,
        tasks: Sequence[Task],
        output_task: int,
        tables: StepTables,
        buffers: ChainBuffers,
        limits: Limits,
        pool: ThreadPool,
        target: Target,
        *,
        can_repeat: bool,
    ) -> None:
        self._tables = tables
        self._buffers = buffers
        self._limits = limits
        self.max_steps = _MAX_STEPS if can_repeat else 1
        self._panels = np.zeros(-(-len(buffers.logits) // PANEL), np.int32)
        self._panel_count = counter()
        self._samples = np.zeros((self.max_steps, Slot.WIDTH), np.float32)
        self._min_logprobs = np.zeros(self.max_steps, np.float32)
        self._chain_logprob = np.zeros(1, np.float32)

        first = list(tasks)
        first[output_task] = self._over_listed_panels(first[output_task])
        self._later = [_LaterStep(first, tables, limits) for _ in range(1, self.max_steps)]
        listed = list(first)
        self._ends = [len(listed)]  # of each step's tasks
        previous_is_open = np.ones(1, np.int64)
        for number, step in enumerate(self._later):
            listed += [self._feed(number, step, previous_is_open), *step.tasks]
            self._ends.append(len(listed))
            previous_is_open = step.is_open
        self._tasks = TaskList(pool, listed, target)

    def _over_listed_panels(self, task: Task) -> Task:
        arguments = {**task.arguments, "listed_tiles": self._panels}
        arguments["streamed_tiles"] = arguments["blocks"]  # One tile is then one panel.
        return Task(ListedTiles(task.kernel), arguments, 1, self._panel_count, task.waits)

    def _feed(self, previous: int, step: _LaterStep, units: NDArray[np.int64]) -> Task:
        buffers = self._buffers
        arguments: dict[str, Any] = {
            "sample": buffers.sample,
            "saved_sample": self._samples[previous],
            "chain_logprob": self._chain_logprob,
            "min_logprob": self._min_logprobs[previous:],
            "tokens": step.tables.tokens,
            "features_out": buffers.features_out,
            "features_in": buffers.features_in,
            "features_width": len(buffers.features_in),
            "counters": len(step.units),
            "units": step.units,
            "planned_units": step.planned_units,
        }
        return Task(Feed(), arguments, units=units)

    def run(
        self,
        spans: Sequence[Span],
        features: Rows | None,
        shortlist: NDArray[np.bool_],
        min_logprobs: Sequence[float],
    ) -> tuple[Rows, Rows]:
        buffers = self._buffers
        if not 0 < len(spans) <= self.max_steps or len(shortlist) != len(self._panels):
            raise ValueError("a chain has too many steps, or a shortlist of the wrong size")
        for span in spans:
            if len(span.tokens) != 1 or not span.logits_indices or span.parents is not None:
                raise ValueError("each step of a chain samples from one row")
            self._limits.check([span], len(buffers.logits))

        panels = np.flatnonzero(shortlist)
        self._panels[: len(panels)] = panels
        self._panel_count[0] = len(panels)
        buffers.logits[:] = _UNSCORED
        if features is not None:
            buffers.features_in[:] = features
        self._chain_logprob[0] = 0
        self._min_logprobs[: len(spans) - 1] = min_logprobs
        self._tables.fill(spans[:1])
        later = self._later[: len(spans) - 1]
        for step, span in zip(later, spans[1:], strict=True):
            step.plan(span)

        self._tasks.run(0, self._ends[len(later)])
        last = sum(int(step.is_open[0]) for step in later)
        self._samples[last] = buffers.sample
        return self._samples[: last + 1], buffers.features_out

    def close(self) -> None:
        self._tasks.close()
