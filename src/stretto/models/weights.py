"""A model's tensors by name, each checked against the shape that its metadata implies."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.model_file import INDICES, ModelFile, Tensor


class Weights:
    def __init__(self, file: ModelFile, prefix: str = "", used: set[str] | None = None) -> None:
        self._file, self.prefix = file, prefix
        self._used = set() if used is None else used

    def blocks(self, count: int) -> list["Weights"]:
        return [Weights(self._file, f"blk.{layer}.", self._used) for layer in range(count)]

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._file.tensors

    def tensor(self, name: str, *shape: int | None, has_indices: bool = False) -> Tensor:
        """None stands for any size."""
        name, path = self.prefix + name, self._file.path
        if name not in self._file.tensors:
            raise ModelError(f"{path} lacks the tensor {name}")
        tensor = self._file.tensors[name]
        sizes = zip(shape, tensor.shape, strict=False)
        if len(shape) != len(tensor.shape) or any(want not in (None, got) for want, got in sizes):
            raise ModelError(
                f"{path}: {name} has the shape {tensor.shape}; its metadata implies {shape}"
            )
        if (tensor.format == INDICES) != has_indices:
            raise ModelError(f"{path}: {name} cannot have the type {tensor.format.name}")
        self._used.add(name)
        return tensor

    def indices(self, name: str, rows: int, columns: int, stop: int) -> NDArray[np.int32]:
        tensor = self.tensor(name, rows, columns, has_indices=True)
        tensor.read_into(data := np.empty(tensor.size, np.uint8))
        values = data.view("<i4").reshape(rows, columns)
        if values.min() < 0 or values.max() >= stop:
            raise ModelError(f"{tensor.path}: {tensor.name} has an entry outside 0 to {stop - 1}")
        return values

    def row(self, name: str, size: int) -> Tensor:
        """A matrix of one row, whichever axes of length 1 the file gives it."""
        tensor = self._file.tensors.get(self.prefix + name)
        shape = (
            tensor.shape
            if tensor and max(tensor.shape) == size == math.prod(tensor.shape)
            else (size,)
        )
        return replace(self.tensor(name, *shape), shape=(1, size))

    def vector(self, name: str, size: int, otherwise: float | None = None) -> NDArray[np.float32]:
        if otherwise is not None and name not in self:
            return np.full(size, otherwise, np.float32)
        return self.row(name, size).values().reshape(size)

    def skip(self, *beginnings: str) -> None:
        """Of the names of tensors that the family is known not to need."""
        starts = tuple(self.prefix + beginning for beginning in beginnings)
        self._used.update(name for name in self._file.tensors if name.startswith(starts))

    def check_all_used(self) -> None:
        """A tensor that no op reads is a feature that would silently be left out."""
        unused = sorted(self._file.tensors.keys() - self._used)
        if unused:
            raise ModelError(
                f"{self._file.path} has the tensor {unused[0][:80]!r}, "
                "which belongs to a variant that Stretto does not run"
            )
