"""The sizes that pictures are resized to. Each rule is that of the model's own image processor."""

import math
from typing import NamedTuple


class Size(NamedTuple):
    width: int
    height: int


def with_longest_side(size: Size, longest: int) -> Size:
    """Scale a picture up or down until its longer side has this length. The other is even."""
    ratio = size.width / size.height
    if size.width >= size.height:
        height = int(longest / ratio)
        return Size(longest, max(height + height % 2, 1))
    width = int(longest * ratio)
    return Size(max(width + width % 2, 1), longest)


def in_whole_tiles(size: Size, tile: int) -> Size:
    """Stretch the longer side to whole tiles, scale the other with it, and then stretch that."""

    def stretched(side: int) -> int:
        return max(math.ceil(side / tile), 1) * tile

    ratio = size.width / size.height
    if size.width >= size.height:
        width = stretched(size.width)
        return Size(width, stretched(int(width / ratio)))
    height = stretched(size.height)
    return Size(stretched(int(height * ratio)), height)


def nearest_grid(size: Size, cell: int, least: int, most: int) -> Size:
    """The grid of cells that is nearest to the picture's own size, with `least` to `most` cells."""
    grid = Size(*(round(side / cell) for side in size))
    pixels = size.width * size.height
    if grid.width * grid.height > most:
        shrink = math.sqrt(pixels / (most * cell * cell))
        grid = Size(*(math.floor(side / shrink / cell) for side in size))
    elif grid.width * grid.height < least:
        grow = math.sqrt(least * cell * cell / pixels)
        grid = Size(*(math.ceil(side * grow / cell) for side in size))
    return _within(grid, most)


def largest_grid(size: Size, cell: int, most: int) -> Size:
    """The largest grid of at most so many cells that has about the picture's proportions."""
    scale = math.sqrt(most * cell * cell / (size.width * size.height))
    return _within(Size(*(math.floor(scale * side / cell) for side in size)), most)


def _within(grid: Size, most: int) -> Size:
    """A very narrow picture keeps one cell across, and loses cells along its length for that."""
    shorter = min(max(min(grid), 1), math.isqrt(most))
    longer = min(max(*grid, 1), most // shorter)
    return Size(longer, shorter) if grid.width >= grid.height else Size(shorter, longer)
