"""Cutting pixels into the square patches that are a vision transformer's tokens."""

import numpy as np
from numpy.typing import NDArray

from stretto.images.sizes import Size


def patch_coordinates(grid: Size, merge: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The x and the y of each patch, for a grid of cells that have `merge` by `merge` patches.

    The patches come cell by cell, so that those which merge into one token are consecutive rows.
    """
    cell_y, cell_x, y, x = np.indices((grid.height, grid.width, merge, merge)).reshape(4, -1)
    return cell_x * merge + x, cell_y * merge + y


def cut_into_patches(pixels: NDArray[np.uint8], side: int, merge: int) -> NDArray[np.uint8]:
    """Pixels as [patch][channel][pixel], with the patches in the order of `patch_coordinates`."""
    height, width, channels = pixels.shape
    cell = side * merge
    cells = pixels.reshape(height // cell, merge, side, width // cell, merge, side, channels)
    return cells.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, channels, side * side)
