"""The kinds of GPU memory that a kernel can name. They describe buffers but allocate nothing."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

from stretto.formats.model_file import Stack, Tensor

_ROW_ALIGNMENT = 32  # values


def padded(width: int) -> int:
    """The stride, in values, between the rows of an op's result."""
    return width + -width % _ROW_ALIGNMENT


@dataclass(frozen=True, eq=False)
class Scratch:
    """An array in the workspace, whose size follows the number of rows in a step.

    Its memory is reused once its last reader is done, unless it is `lasting`.
    """

    row_bytes: int
    max_rows: int
    min_rows: int = 0
    lasting: bool = False

    def size(self, rows: int) -> int:
        return self.row_bytes * max(min(rows, self.max_rows), self.min_rows)


@dataclass(frozen=True, eq=False)
class Stored:
    """An array that lives as long as its program. It starts as `data`, or else as zeros."""

    size: int
    data: NDArray[Any] | None = None


@dataclass(frozen=True)
class Weights:
    """The part of a tensor that one buffer holds: rows of a matrix, or matrices of a stack."""

    source: Tensor | Stack
    first: int
    count: int
    size: int  # in bytes


Array: TypeAlias = Scratch | Stored | Weights

STEP = Stored(0)  # It stands for the step's table, whose buffer grows as needed.
