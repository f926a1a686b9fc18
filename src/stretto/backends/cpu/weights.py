"""Reading matrices from their file into panels. They are held once, at about their file size."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.kernels.repack import Repack
from stretto.backends.cpu.panels import PANEL, panels_for
from stretto.formats.model_file import Tensor
from stretto.jit import memory
from stretto.jit.kernel import compile_kernel
from stretto.jit.primitives import CACHE_LINE
from stretto.jit.targets import Target

_STAGING_BYTES = 512 << 10  # read at a time: it is still in the cache when it is repacked


def packed_size(tensor: Tensor, target: Target) -> int:
    panels = -(-tensor.rows // PANEL)
    size = panels * panels_for(tensor.format, target).panel_bytes(tensor.columns)
    return size + -size % CACHE_LINE


def load_panels(
    tensors: Iterable[Tensor], target: Target, threads: int
) -> dict[Tensor, NDArray[np.uint8]]:
    """The tensors side by side in the order given, so that a step streams through memory."""
    sizes = {tensor: packed_size(tensor, target) for tensor in tensors}
    ends = np.cumsum([0, *sizes.values()])
    panels = dict(zip(sizes, np.split(memory.allocate(int(ends[-1])), ends[1:]), strict=False))
    kernels = {
        t.format: compile_kernel(Repack(panels_for(t.format, target)), target) for t in sizes
    }

    def load(tensor: Tensor) -> None:
        panel_bytes = panels_for(tensor.format, target).panel_bytes(tensor.columns)
        rows = max(1, _STAGING_BYTES // (PANEL * tensor.row_bytes)) * PANEL
        staging = np.empty(rows * tensor.row_bytes + 4, np.uint8)
        for first in range(0, tensor.rows, rows):
            piece = tensor.slice(first, min(rows, tensor.rows - first))
            piece.read_into(staging)
            staging[piece.size :] = 0
            kernels[tensor.format].bind(
                source=staging,
                out=panels[tensor][first // PANEL * panel_bytes :],
                panels=-(-piece.rows // PANEL),
                blocks=tensor.columns // tensor.format.length,
            )(0)

    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(load, sorted(sizes, key=lambda tensor: -tensor.size)))
    return panels
