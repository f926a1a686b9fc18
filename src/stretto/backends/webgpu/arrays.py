"""The kinds of device memory that a shader can name."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

from stretto.formats.model_file import Stack, Tensor


def padded(width: int) -> int:
    """Values from one row of an op's result to the next."""
    return width + -width % 32


@dataclass(frozen=True, eq=False)
class Scratch:
    """It grows with a step's rows. Unless it lasts, it is reused once its last reader is done."""

    row_bytes: int
    most_rows: int
    least_rows: int = 0
    lasting: bool = False

    def size(self, rows: int) -> int:
        return self.row_bytes * max(min(rows, self.most_rows), self.least_rows)


@dataclass(frozen=True, eq=False)
class Stored:
    """It lasts as long as its program, and starts as its data or as zeros."""

    size: int
    data: NDArray[Any] | None = None


@dataclass(frozen=True)
class Weights:
    """What one binding holds of a tensor: `count` rows of a matrix, or matrices of a stack."""

    source: Tensor | Stack
    first: int
    count: int
    size: int


Array: TypeAlias = Scratch | Stored | Weights

STEP = Stored(0)  # stands for the step's table, whose buffer grows
