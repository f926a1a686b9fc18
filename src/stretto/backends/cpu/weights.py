"""Loading weights from their file into panels. They are held once, at about their file size."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.kernels.repack import OVERREAD, Repack, scale_arguments
from stretto.backends.layout.panels import PANEL, packed_size, panels_for, side_by_side
from stretto.base.errors import ModelError
from stretto.formats.model_file import Stack, Tensor
from stretto.formats.open_files import OpenFiles, staging_for
from stretto.jit.kernel import compile_kernel
from stretto.jit.targets import Target

Memory: TypeAlias = NDArray[np.uint8]

# The bytes that are read at a time. They are still in the last-level cache when they are repacked.
# With smaller pieces, the threads wait for each other's Python code: 512 KiB took twice as long.
_STAGING_BYTES = 4 << 20


class Loader:
    """Reads weights and repacks them. Any number of threads may use it at once."""

    def __init__(self, files: OpenFiles, target: Target) -> None:
        self.files = files
        self._target = target
        self._per_thread = threading.local()
        self._compiling = threading.Lock()

    def load_all(self, places: Iterable[tuple[Tensor | Stack, Memory]], threads: int) -> None:
        """Load each of the weights into its memory. The largest go first, for balance."""
        ordered = sorted(places, key=lambda place: -len(place[1]))
        with ThreadPoolExecutor(threads) as executor:
            list(executor.map(lambda place: self.load(*place), ordered))

    def load(self, weights: Tensor | Stack, out: Memory) -> None:
        """Write the panels of a matrix, or of a stack of them, to `out`."""
        if isinstance(weights, Stack):
            for place in side_by_side(weights, out, self._target):
                self.load(*place)
            return
        rows = max(1, _STAGING_BYTES // (PANEL * weights.row_bytes)) * PANEL
        panel_bytes = packed_size(weights.slice(0, 1), self._target)
        for first in range(0, weights.rows, rows):
            piece = weights.slice(first, min(rows, weights.rows - first))
            source = self.files.read(piece, self._staging(rows * weights.row_bytes))
            self._repack(piece, source, out[first // PANEL * panel_bytes :])

    def load_rows(self, table: Tensor, rows: Sequence[int], out: Memory) -> dict[int, ModelError]:
        """Load some rows of a table as a matrix. Returns any errors, by their index in `rows`."""
        size = table.row_bytes
        errors = {}
        gathered = np.zeros((len(rows) + PANEL) * size + OVERREAD, np.uint8)
        for number, row in enumerate(rows):
            try:
                source = self.files.read(table.slice(row, 1), self._staging(size))
                gathered[number * size :][:size] = source[:size]
            except ModelError as error:
                errors[number] = error
        self._repack(replace(table, shape=(len(rows), table.columns)), gathered, out)
        return errors

    def _staging(self, size: int) -> Memory:
        """This thread's buffer for a read of `size` bytes."""
        if getattr(self._per_thread, "size", 0) < size:
            self._per_thread.staging = staging_for(size)
            self._per_thread.size = size
        staging: Memory = self._per_thread.staging
        return staging

    def _repack(self, matrix: Tensor, source: Memory, out: Memory) -> None:
        """`source` has room for whole panels and `OVERREAD`. What the matrix lacks is zeroed."""
        panels = -(-matrix.rows // PANEL)
        source[matrix.size : panels * PANEL * matrix.row_bytes + OVERREAD] = 0
        with self._compiling:
            kernel = compile_kernel(Repack(panels_for(matrix.format, self._target)), self._target)
        blocks = matrix.columns // matrix.format.length
        kernel.bind(
            source=source, out=out, panels=panels, blocks=blocks, **scale_arguments([matrix])
        )(0)
