"""Error feedback, as in GPTQ (Frantar et al., 2022), in the LDL form of QuIP (Chee et al., 2023).

Let H be the mean of x x^T over a matrix's inputs x. A row's rounding errors e then cost e H e^T in
its output. With H = U D U^T, U upper triangular with a unit diagonal, that is the sum over columns
of D[k] * (e U)[k]**2. Term k depends only on the columns up to k. So the columns are rounded in
turn, each towards the value that makes its term zero, and D[k] is the weight of what remains.

The columns that matter most go first, while many others can still make up for them. A group's
columns stay together, and so do a block's groups, because they share scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.formats.blocks import BlockFormat

Floats: TypeAlias = NDArray[np.float32]

# Errors are fed back within spans of at most this many columns. That keeps the time and the memory
# proportional to a matrix's width.
MAX_SPAN = 2048
_LONGEST_BLOCK = 256


def spans_of(columns: int) -> list[slice]:
    """Divide the columns into nearly equal spans, with every boundary between two blocks."""
    count = -(-columns // MAX_SPAN)
    blocks = -(-columns // _LONGEST_BLOCK)
    starts = [blocks * number // count * _LONGEST_BLOCK for number in range(count)]
    return [slice(first, end) for first, end in pairwise([*starts, columns])]


@dataclass(frozen=True)
class Feedback:
    """How the errors of one span are fed back. All arrays are in the order of rounding."""

    order: NDArray[np.int32]  # the columns
    importance: Floats  # D
    # For each block: how far its columns move with the errors of all earlier blocks.
    between_blocks: Sequence[Floats]
    # [block][column][later column]: how far that moves against what is left of the column's error.
    within_blocks: Floats

    @staticmethod
    def of(hessian: Floats, format: BlockFormat) -> "Feedback":
        """Factor a span's H, which must be positive definite."""
        order = _rounding_order(hessian.diagonal(), format)
        backwards = order[::-1]
        # Cholesky gives a lower triangle. That of the reversed matrix, reversed, is an upper one.
        upper = np.linalg.cholesky(hessian[backwards].take(backwards, axis=1))[::-1, ::-1]
        pivots = upper.diagonal()
        unit = upper / pivots

        between = []
        within = []
        for first in range(0, len(order), format.length):
            block = slice(first, first + format.length)
            inverse = _invert_unit_triangle(unit[block, block])
            between.append(unit[:first, block] @ inverse)
            within.append(np.triu(inverse, 1))
        return Feedback(order.astype(np.int32), pivots**2, between, np.stack(within))


def _rounding_order(importance: Floats, format: BlockFormat) -> NDArray[np.intp]:
    def of_each(size: int) -> Floats:
        return np.repeat(importance.reshape(-1, size).sum(axis=1), size)

    columns = np.arange(len(importance))
    blocks = columns // format.length
    groups = columns // format.group
    # The last key decides first.
    return np.lexsort(
        (-importance, groups, -of_each(format.group), blocks, -of_each(format.length))
    )


def _invert_unit_triangle(upper: Floats) -> Floats:
    """By halves, which is several times faster than a general inverse."""
    half = len(upper) // 2
    if half < 32:
        return np.asarray(np.linalg.inv(upper), np.float32)
    inverse = np.zeros(upper.shape, np.float32)
    inverse[:half, :half] = _invert_unit_triangle(upper[:half, :half])
    inverse[half:, half:] = _invert_unit_triangle(upper[half:, half:])
    inverse[:half, half:] = -inverse[:half, :half] @ upper[:half, half:] @ inverse[half:, half:]
    return inverse
