"""Estimating H, the mean of x x^T over a matrix's inputs x, from the rows of a calibration text.

H is kept only within the spans of `feedback.py`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations_with_replacement

import numpy as np

from stretto.quantisers.feedback import Floats, spans_of

_TILE = 1024  # columns

# An estimate from a few rows, of one kind of text, has correlations that other text lacks. So the
# diagonal is raised: by a share that covers the kind of text, and one that falls as the sampling
# error does. Their sum lies between the best for more text of that kind and the best for another.
_DAMPING = 1.0
_DAMPING_AT_ONE_ROW_PER_COLUMN = 2.5
_FLOOR = 0.01  # Every column counts this share of a typical one, even if the text never used it.
# A few neurons are millions of times stronger than a typical one, at the first token and together.
# Their errors must be free to cancel, so damping stops growing at this multiple of the typical.
_STRONGEST_DAMPED = 300.0
_LEAST_RAISE = 1.01  # It keeps H positive definite despite the rounding of its sums.


class Hessian:
    """Sums of x x^T. Only the tiles on and above each span's diagonal are summed."""

    def __init__(self, columns: int) -> None:
        self.rows = 0.0
        self._spans = spans_of(columns)
        self._sums = [np.zeros((s.stop - s.start,) * 2, np.float32) for s in self._spans]

    def additions(self, x: Floats) -> list[Callable[[], None]]:
        """The work of adding rows, in parts that may run at the same time."""
        self.rows += len(x)
        return [
            partial(_add_tile, sums, x[:, span], *tile)
            for sums, span in zip(self._sums, self._spans, strict=True)
            for tile in _upper_tiles(len(sums))
        ]

    def add(self, x: Floats) -> None:
        for addition in self.additions(x):
            addition()

    def add_prior(self, other: "Hessian", rows: float) -> None:
        """Add what so many rows like the other's would."""
        self.rows += rows
        for sums, others in zip(self._sums, other._sums, strict=True):
            sums += others * np.float32(rows / other.rows)

    def damped(self, floor: float = _FLOOR) -> Iterator[Floats]:
        """Each span's H, up to a factor, made positive definite."""
        for sums in self._sums:
            hessian = sums.copy()
            for rows, columns in _upper_tiles(len(sums)):
                if rows != columns:
                    hessian[columns, rows] = hessian[rows, columns].T
            diagonal = sums.diagonal()
            typical = float(np.median(diagonal)) or float(diagonal.max()) or 1.0
            sampling_error = (len(sums) / max(self.rows, 1)) ** 0.5
            damping = _DAMPING + _DAMPING_AT_ONE_ROW_PER_COLUMN * sampling_error
            # A weak column may be strong on other text, so it moves towards the typical one.
            # A strong column is strong on any text, and must keep its lead.
            expected = np.maximum(diagonal, np.sqrt(diagonal) * typical**0.5)
            expected = np.minimum(expected, _STRONGEST_DAMPED * typical)
            raised = diagonal + damping * expected + floor * typical
            np.fill_diagonal(hessian, np.maximum(raised, diagonal * _LEAST_RAISE))
            yield hessian

    def is_finite(self) -> bool:
        return all(np.isfinite(sums.diagonal()).all() for sums in self._sums)


def _upper_tiles(size: int) -> Iterator[tuple[slice, slice]]:
    strips = (slice(first, first + _TILE) for first in range(0, size, _TILE))
    return combinations_with_replacement(strips, 2)


def _add_tile(sums: Floats, x: Floats, rows: slice, columns: slice) -> None:
    with np.errstate(all="ignore"):  # `is_finite` reports an overflow.
        sums[rows, columns] += x[:, rows].T @ x[:, columns]
