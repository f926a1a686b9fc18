"""From jobs over abstract buffers to the pool's tasks: memory is assigned and barriers placed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.backends.layout.buffers import reuse_buffers
from stretto.formats.model_file import Stack, Tensor
from stretto.jit import memory
from stretto.jit.kernel import Argument, Kernel
from stretto.jit.pool import Task


@dataclass(frozen=True, eq=False)
class Buffer:
    size: int
    lasting: bool = False  # beyond the step; any other is reused once its last reader is done
    within: "tuple[Buffer, int] | None" = None  # the lasting buffer that it is part of, and where


Operand: TypeAlias = Argument | Buffer | Tensor | Stack


@dataclass(frozen=True, eq=False)
class Job:
    kernel: Kernel
    arguments: Mapping[str, Operand]
    writes: Buffer | None  # it reads every other buffer among its arguments
    units: NDArray[np.int64]
    tiles_per_unit: int = 1
    holds: tuple[Buffer, ...] = ()  # which must last until then, since their readers run in waves

    @property
    def buffers(self) -> list[Buffer]:
        return [v for v in (*self.arguments.values(), *self.holds) if isinstance(v, Buffer)]


def matrices(jobs: Iterable[Job]) -> list[Tensor | Stack]:
    values = (value for job in jobs for value in job.arguments.values())
    return [value for value in values if isinstance(value, Tensor | Stack)]


def phases(jobs: Sequence[Job]) -> list[list[Job]]:
    """Runs of jobs that need nothing from each other, and so no barrier between them."""
    runs: list[list[Job]] = []
    for job in jobs:
        if not runs or any(earlier.writes in job.buffers for earlier in runs[-1]):
            runs.append([])
        runs[-1].append(job)
    return runs


def assign_memory(jobs: Sequence[Job]) -> dict[Buffer, Buffer]:
    """Map each buffer of the jobs to the one whose memory it uses."""
    used = [[buffer for job in phase for buffer in job.buffers] for phase in phases(jobs)]
    temporary = ([buffer for buffer in buffers if not buffer.lasting] for buffers in used)
    owners = reuse_buffers(temporary, lambda buffer: buffer.size)
    for buffer in chain.from_iterable(used):
        if buffer.lasting:
            owners[buffer] = buffer.within[0] if buffer.within else buffer
    return owners


def bind(
    jobs: Sequence[Job],
    panels: Mapping[Tensor | Stack, NDArray[np.uint8]],
    existing: Mapping[Buffer, NDArray[np.uint8]],
) -> tuple[list[Task], dict[Buffer, NDArray[np.uint8]]]:
    homes = assign_memory(jobs)
    blocks = {
        home: existing[home] if home in existing else memory.allocate(home.size)
        for home in set(homes.values())
    }
    arrays = {b: blocks[home][b.within[1] if b.within else 0 :] for b, home in homes.items()}

    def resolve(value: Operand) -> Argument:
        if isinstance(value, Buffer):
            return arrays[value]
        return panels[value] if isinstance(value, Tensor | Stack) else value

    arrays |= blocks
    tasks = []
    for run in phases(jobs):
        for job in run:
            arguments = {name: resolve(value) for name, value in job.arguments.items()}
            tasks.append(Task(job.kernel, arguments, job.tiles_per_unit, job.units, job is run[0]))
    return tasks, arrays
