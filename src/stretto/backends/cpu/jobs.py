"""From jobs over abstract buffers to the thread pool's tasks: memory and barriers are assigned."""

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
    """Memory that jobs will use, before it has an address."""

    size: int
    lasting: bool = False  # beyond the step; any other is reused once its last reader is done
    within: "tuple[Buffer, int] | None" = None  # the lasting buffer that it is part of, and where

    def part(self, offset: int) -> "Buffer":
        """What lies from `offset` on in this lasting buffer. For barriers it counts by itself."""
        return Buffer(0, lasting=True, within=(self, offset))


# A tensor or a stack of experts' tensors stands for its panels.
Operand: TypeAlias = Argument | Buffer | Tensor | Stack


@dataclass(frozen=True, eq=False)
class Job:
    """One launch of a kernel, over `units[0] * tiles_per_unit` tiles. It becomes a `Task`."""

    kernel: Kernel
    arguments: Mapping[str, Operand]
    writes: Buffer | None  # it reads every other buffer among its arguments
    units: NDArray[np.int64]
    tiles_per_unit: int = 1
    # Buffers that must not be reused before this job, since the jobs that read them run repeatedly.
    holds: tuple[Buffer, ...] = ()

    @property
    def buffers(self) -> list[Buffer]:
        operands = (*self.arguments.values(), *self.holds)
        return [operand for operand in operands if isinstance(operand, Buffer)]


def matrices(jobs: Iterable[Job]) -> list[Tensor | Stack]:
    """The weights that the jobs read, in order, once for each use."""
    operands = (operand for job in jobs for operand in job.arguments.values())
    return [operand for operand in operands if isinstance(operand, Tensor | Stack)]


def phases(jobs: Sequence[Job]) -> list[list[Job]]:
    """Group consecutive jobs that need nothing from each other, and so no barrier between them."""
    groups: list[list[Job]] = []
    for job in jobs:
        if not groups or any(earlier.writes in job.buffers for earlier in groups[-1]):
            groups.append([])
        groups[-1].append(job)
    return groups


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
    """Allocate the buffers that are not among `existing`. Returns the tasks and all arrays."""
    owners = assign_memory(jobs)
    arrays = {
        owner: existing[owner] if owner in existing else memory.allocate(owner.size)
        for owner in set(owners.values())
    }
    for buffer, owner in owners.items():
        if buffer is not owner:
            offset = buffer.within[1] if buffer.within else 0
            arrays[buffer] = arrays[owner][offset:]

    def resolve(operand: Operand) -> Argument:
        if isinstance(operand, Buffer):
            return arrays[operand]
        return panels[operand] if isinstance(operand, Tensor | Stack) else operand

    tasks = []
    for phase in phases(jobs):
        for job in phase:
            arguments = {name: resolve(operand) for name, operand in job.arguments.items()}
            waits = job is phase[0]
            tasks.append(Task(job.kernel, arguments, job.tiles_per_unit, job.units, waits))
    return tasks, arrays
