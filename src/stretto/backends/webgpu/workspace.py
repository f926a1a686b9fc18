"""A program's buffers, and its jobs as dispatches."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from stretto.backends.cpu.weights import Loader
from stretto.backends.layout.panels import packed_size
from stretto.backends.webgpu.arrays import STEP, Array, Scratch, Stored, Weights
from stretto.backends.webgpu.device import Buffer, Bytes, Dispatch, GpuContext
from stretto.backends.webgpu.shader import Job
from stretto.backends.webgpu.tables import Shape
from stretto.base.errors import DeviceError
from stretto.formats.model_file import Stack, Tensor
from stretto.formats.open_files import OpenFiles
from stretto.jit.targets import Target

_UPLOAD_BYTES = 8 << 20  # repacked by a thread at a time
_SHAPES = 64  # whose dispatches are remembered
_LONGEST_GRID = 65535  # that WebGPU promises


def _slices(weights: Weights, target: Target) -> Iterator[tuple[Weights, int, Tensor]]:
    """Matrices, each with its offset in the array."""
    source, offset = weights.source, 0
    if isinstance(source, Stack):
        matrices = [source[weights.first + n] for n in range(weights.count)]
    else:
        rows = 32 * max(1, _UPLOAD_BYTES // (32 * source.row_bytes))
        firsts = range(0, weights.count, rows)
        matrices = [source.slice(weights.first + n, min(rows, weights.count - n)) for n in firsts]
    for matrix in matrices:
        yield weights, offset, matrix
        offset += packed_size(matrix, target)


def load(
    device: GpuContext, arrays: Sequence[Array], files: OpenFiles, target: Target, threads: int
) -> dict[Array, Buffer]:
    """Those that last. No more than a few slices of the weights are in RAM at a time."""
    buffers: dict[Array, Buffer] = {}
    for array in arrays:
        if not isinstance(array, Scratch) and array is not STEP:
            buffers[array] = device.allocate(array.size)
            if isinstance(array, Stored) and array.data is not None:
                device.write(buffers[array], array.data)
    loader = Loader(files, target)

    def repacked(matrix: Tensor) -> Bytes:
        loader.load(matrix, panels := np.empty(packed_size(matrix, target), np.uint8))
        return panels

    slices = (
        each for array in arrays if isinstance(array, Weights) for each in _slices(array, target)
    )
    with closing(files), ThreadPoolExecutor(threads) as executor:
        while some := list(islice(slices, min(threads, 8))):
            for (array, offset, _), panels in zip(
                some, executor.map(repacked, (m for _, _, m in some)), strict=True
            ):
                device.write(buffers[array], panels, offset)
    return buffers


class Workspace:
    """Scratch memory for steps of up to `rows` rows."""

    def __init__(
        self,
        device: GpuContext,
        homes: Mapping[Scratch, Scratch],
        lasting: Mapping[Array, Buffer],
        rows: int,
    ) -> None:
        self._device, self._lasting, self.rows = device, lasting, rows
        self._own = {
            home: device.allocate(home.size(rows)) for home in dict.fromkeys(homes.values())
        }
        self._homes = homes
        self._groups: dict[Job, Any] = {}
        self._pipelines: dict[tuple[Job, str], Any] = {}
        self._planned: dict[tuple[int, Shape], list[Dispatch]] = {}

    def __getitem__(self, array: Array) -> Buffer:
        return self._own[self._homes[array]] if isinstance(array, Scratch) else self._lasting[array]

    def dispatches(self, jobs: Sequence[Job], shape: Shape) -> list[Dispatch]:
        """`jobs` is a list that lasts."""
        if (key := (id(jobs), shape)) not in self._planned:
            if len(self._planned) > _SHAPES * (1 + len(self._groups) // max(len(jobs), 1)):
                self._planned.clear()
            self._planned[key] = [each for job in jobs if (each := self._dispatch(job, shape))]
        return self._planned[key]

    def _dispatch(self, job: Job, shape: Shape) -> Dispatch | None:
        main, grid = job.plan(shape)
        if max(grid) > _LONGEST_GRID:
            raise DeviceError("a step is too large for a GPU; lower --ubatch-size")
        if not all(grid):
            return None
        writes = tuple(job.shader.bindings.values())
        if (job, main) not in self._pipelines:
            self._pipelines[job, main] = self._device.pipeline(job.shader.source(main), writes)
        if job not in self._groups:
            self._groups[job] = self._device.group(
                [self[array] for array, _ in job.shader.bindings], writes
            )
        return self._pipelines[job, main], self._groups[job], grid

    def rebind(self) -> None:
        """After a lasting buffer has been replaced."""
        self._groups, self._planned = {}, {}

    def free(self) -> None:
        self.rebind()
        while self._own:
            self._device.free(self._own.popitem()[1])
