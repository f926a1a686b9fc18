"""The ops through which a decoder takes pictures. The host computes them before each step.

They have the same rows in every decode step of a sequence, so a burst needs them only once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stretto.graph.ops import Context, Op, Rows
from stretto.graph.step import Placeholder, Span, Step


@dataclass(frozen=True, eq=False, repr=False)
class HostRows(Op):
    """Rows that follow from the step alone. A back end treats them like a graph's inputs."""

    def fill(self, step: Step, out: Rows) -> None:
        """Write a row of `out` for each row of the step."""
        raise NotImplementedError

    def define(self, context: Context, *inputs: Rows) -> Rows:
        rows = np.empty((sum(len(span.tokens) for span in context.step), self.width), np.float32)
        self.fill(context.step, rows)
        return rows


def _picture_rows(step: Step) -> Iterator[tuple[Placeholder, slice, slice]]:
    """Each picture with those of its own rows that are in the step, and where they are there."""
    first_row = 0
    for span in step:
        for picture in span.pictures:
            start = max(picture.start, span.start)
            end = min(picture.end, span.start + len(span.tokens))
            if start < end:
                own = slice(start - picture.start, end - picture.start)
                offset = first_row - span.start
                yield picture, own, slice(start + offset, end + offset)
        first_row += len(span.tokens)


@dataclass(frozen=True, eq=False, repr=False)
class IsText(HostRows):
    """One column, which is 1 in a token's row and 0 in a picture's."""

    @cached_property
    def width(self) -> int:
        return 1

    def fill(self, step: Step, out: Rows) -> None:
        out[:] = 1
        for _, _, rows in _picture_rows(step):
            out[rows] = 0


@dataclass(frozen=True, eq=False, repr=False)
class PictureEmbed(HostRows):
    """`size` columns of a picture's embeddings, from column `first` on. Tokens have zeros."""

    first: int
    size: int

    @cached_property
    def width(self) -> int:
        return self.size

    def fill(self, step: Step, out: Rows) -> None:
        out[:] = 0
        for picture, own, rows in _picture_rows(step):
            if picture.embeddings is None:
                raise ValueError("a picture in a step has no embeddings")
            out[rows] = picture.embeddings[own, self.first : self.first + self.size]


@dataclass(frozen=True, eq=False, repr=False)
class MropeOffsets(HostRows):
    """The cosines and sines of the angles by which M-RoPE differs from RoPE at a row's position.

    M-RoPE gives a row three positions: a time, a y and an x. Each pair of values follows one of
    them. All three are equal in text, and before the first picture they are the row's position.
    The angles are then 0, and a rotation by them changes no bit.
    """

    frequencies: NDArray[np.float64]
    axes: NDArray[np.intp]  # for each pair, which of the three positions it follows

    @cached_property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def fill(self, step: Step, out: Rows) -> None:
        pairs = len(self.frequencies)
        if not any(span.pictures or span.rope_lag for span in step):
            out[:, :pairs] = 1
            out[:, pairs:] = 0
            return
        offsets = np.concatenate([_mrope_offsets(span) for span in step])
        angles = offsets[:, self.axes] * self.frequencies
        out[:, :pairs] = np.cos(angles)
        out[:, pairs:] = np.sin(angles)


def _mrope_offsets(span: Span) -> NDArray[np.intp]:
    """Each row's time, y and x, less its position."""
    offsets = np.full((len(span.tokens), 3), -span.rope_lag, np.intp)
    for picture in span.pictures:
        offsets[max(picture.end - span.start, 0) :] -= picture.rope_lag
    for picture, own, rows in _picture_rows([span]):
        index = np.arange(own.start, own.stop)
        y, x = np.divmod(index, picture.width)
        offsets[rows] += np.stack([-index, y - index, x - index], axis=1)
    return offsets
