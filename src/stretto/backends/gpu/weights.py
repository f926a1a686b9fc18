"""Allocating a program's lasting buffers, and uploading its weights as the CPU's panels."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from stretto.backends.cpu.weights import Loader
from stretto.backends.gpu.arrays import STEP, Array, Scratch, Stored, Weights
from stretto.backends.gpu.driver import Buffer, Bytes, Driver
from stretto.backends.layout.panels import packed_size
from stretto.formats.model_file import Stack, Tensor
from stretto.formats.open_files import OpenFiles
from stretto.jit.targets import Target

_PANEL_ROWS = 32
# Together, these bound the RAM that weights take on their way to the GPU.
_SLICE_BYTES = 8 << 20
_MAX_SLICES_AT_ONCE = 8


class _Slice(NamedTuple):
    """A matrix, or some of its rows, that one thread repacks at a time."""

    matrix: Tensor
    array: Weights
    offset: int  # in the array's buffer


def _slices(array: Weights, target: Target) -> Iterator[_Slice]:
    source = array.source
    if isinstance(source, Stack):
        matrices = [source[array.first + index] for index in range(array.count)]
    else:
        panels = max(1, _SLICE_BYTES // (_PANEL_ROWS * source.row_bytes))
        rows = panels * _PANEL_ROWS
        matrices = [
            source.slice(array.first + first, min(rows, array.count - first))
            for first in range(0, array.count, rows)
        ]
    offset = 0
    for matrix in matrices:
        yield _Slice(matrix, array, offset)
        offset += packed_size(matrix, target)


def load_buffers(
    driver: Driver, arrays: Sequence[Array], files: OpenFiles, target: Target, threads: int
) -> dict[Array, Buffer]:
    """Allocate and fill a buffer for each array, other than scratch and the step's table."""
    buffers: dict[Array, Buffer] = {}
    for array in arrays:
        if isinstance(array, Scratch) or array is STEP:
            continue
        buffers[array] = driver.allocate(array.size)
        if isinstance(array, Stored) and array.data is not None:
            driver.write(buffers[array], array.data)

    loader = Loader(files, target)

    def repack(part: _Slice) -> Bytes:
        panels = np.empty(packed_size(part.matrix, target), np.uint8)
        loader.load(part.matrix, panels)
        return panels

    weights = [array for array in arrays if isinstance(array, Weights)]
    slices = chain.from_iterable(_slices(array, target) for array in weights)
    with ThreadPoolExecutor(threads) as executor:
        while batch := list(islice(slices, min(threads, _MAX_SLICES_AT_ONCE))):
            for part, panels in zip(batch, executor.map(repack, batch), strict=True):
                driver.write(buffers[part.array], panels, part.offset)
    return buffers
