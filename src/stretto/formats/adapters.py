"""A LoRA adapter: for some of a model's matrices W, two small ones that make it W + up @ down.

Nothing here holds weights. They are read from the adapter's file when a back end loads them.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.model_file import Tensor
from stretto.formats.weights import FORMATS

_LARGEST_WEIGHT = float(np.finfo(np.float16).max)


class StackedIn(NamedTuple):
    """A matrix that holds an adapted one between other rows."""

    name: str
    rows_before: int
    rows_after: int


@dataclass(frozen=True, eq=False)
class Update:
    """What an adapter adds to one matrix. Its stored tensors are LoRA's A and B."""

    a: Tensor  # [rank][input]
    b: Tensor  # [output][rank]
    gain: float = 1.0  # such as alpha / rank
    # Which of the stored outputs and inputs the model's file has, in its order, if that differs.
    outputs: NDArray[np.intp] | None = None
    inputs: NDArray[np.intp] | None = None
    stack: StackedIn | None = None  # if the model's file has the matrix as part of another

    @property
    def rank(self) -> int:
        return self.a.rows

    @property
    def shape(self) -> tuple[int, int]:
        """That of the matrix which it updates."""
        rows = self.b.rows if self.outputs is None else len(self.outputs)
        if self.stack:
            rows += self.stack.rows_before + self.stack.rows_after
        return rows, self.a.columns if self.inputs is None else len(self.inputs)

    def down(self) -> NDArray[np.float32]:
        values = self.a.values()
        return _checked(self.a, values if self.inputs is None else values[:, self.inputs])

    def up(self) -> NDArray[np.float32]:
        """B times the gain."""
        with np.errstate(all="ignore"):
            values = self.b.values() * np.float32(self.gain)
        values = _checked(self.b, values if self.outputs is None else values[self.outputs])
        return np.pad(values, (self.stack[1:], (0, 0))) if self.stack else values


def _checked(tensor: Tensor, values: NDArray[np.float32]) -> NDArray[np.float32]:
    if not (abs(values) <= _LARGEST_WEIGHT).all():
        raise ModelError(
            f"{tensor.path}: {tensor.name[:120]} has values that are NaN, infinite or beyond f16"
        )
    return values


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter's updates, under the GGUF names of the matrices."""

    path: Path
    architecture: str
    updates: Mapping[str, Update]
    head: Tensor | None = None  # a copy of the LM head that it was trained with, if it has one

    def by_matrix(self) -> list[tuple[str, Update]]:
        """Each update with the name of the tensor that it adds to."""
        items = self.updates.items()
        return [(update.stack.name if update.stack else name, update) for name, update in items]

    @cached_property
    def digest(self) -> bytes:
        """A hash of the weights as they are run. It reads all of them, and so checks them too."""
        digest = hashlib.sha256()
        for name, update in sorted(self.updates.items()):
            digest.update(repr((name, update.rank)).encode())
            digest.update(update.down().tobytes())
            digest.update(update.up().tobytes())
        return digest.digest()


@dataclass(frozen=True)
class Factors(Tensor):
    """The `down` matrices of some updates one above the other, or their `up` side by side, as f16.

    Each rank is filled up with zeros to a multiple of `unit`. `offset` counts bytes of the whole.
    """

    updates: tuple[Update, ...]
    unit: int
    is_up: bool

    @staticmethod
    def of(name: str, updates: Sequence[Update], unit: int, *, is_up: bool) -> "Factors":
        rank = sum(update.rank + -update.rank % unit for update in updates)
        outputs, inputs = updates[0].shape
        shape = (outputs, rank) if is_up else (rank, inputs)
        file = updates[0].a.file
        return Factors(name, shape, FORMATS["F16"], file, 0, tuple(updates), unit, is_up)

    def read_into(self, buffer: NDArray[np.uint8]) -> None:
        first = self.offset // self.row_bytes
        end = first + self.rows
        rows = self._up_rows(first, end) if self.is_up else self._down_rows(first, end)
        buffer[: self.size] = np.ascontiguousarray(rows, "<f2").reshape(-1).view(np.uint8)

    def _up_rows(self, first: int, end: int) -> NDArray[np.float32]:
        parts = [update.up()[first:end] for update in self.updates]
        return np.hstack([np.pad(up, ((0, 0), (0, -up.shape[1] % self.unit))) for up in parts])

    def _down_rows(self, first: int, end: int) -> NDArray[np.float32]:
        rows = np.zeros((end - first, self.columns), np.float32)
        start = 0
        for update in self.updates:
            low, high = max(start, first), min(start + update.rank, end)
            if low < high:
                rows[low - first : high - first] = update.down()[low - start : high - start]
            start += update.rank + -update.rank % self.unit
        return rows
