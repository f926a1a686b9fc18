"""A model's tensors by name, each checked against the shape that its metadata implies."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.model_file import INDEX_FORMATS, ModelFile, Tensor


class Weights:
    """The tensors of a file whose names have a prefix. It records which of them are used."""

    def __init__(self, file: ModelFile, prefix: str = "", used: set[str] | None = None) -> None:
        self._file = file
        self._prefix = prefix
        self._used = set() if used is None else used

    def of_layer(self, layer: int) -> "Weights":
        return Weights(self._file, f"blk.{layer}.", self._used)

    def under(self, prefix: str) -> "Weights":
        return Weights(self._file, self._prefix + prefix, self._used)

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._file.tensors

    def tensor(self, name: str, *shape: int | None, has_indices: bool = False) -> Tensor:
        """The tensor, which must have this shape. None in the shape stands for any size."""
        name = self._prefix + name
        path = self._file.path
        if name not in self._file.tensors:
            raise ModelError(f"{path} lacks the tensor {name}")
        tensor = self._file.tensors[name]
        fits = len(shape) == len(tensor.shape) and all(
            expected in (None, size) for expected, size in zip(shape, tensor.shape, strict=True)
        )
        if not fits:
            raise ModelError(
                f"{path}: {name} has the shape {tensor.shape}; its metadata implies {shape}"
            )
        if (tensor.format.name in INDEX_FORMATS) != has_indices:
            raise ModelError(f"{path}: {name} cannot have the type {tensor.format.name}")
        self._used.add(name)
        return tensor

    def any_shape(self, name: str) -> Tensor:
        stored = self._file.tensors.get(self._prefix + name)
        return self.tensor(name, *(stored.shape if stored else ()))

    def indices(self, name: str, *shape: int | None, stop: int) -> NDArray[np.int32]:
        """A table of integers, all of which must lie in `range(stop)`."""
        tensor = self.tensor(name, *shape, has_indices=True)
        data = np.empty(tensor.size, np.uint8)
        tensor.read_into(data)
        values = data.view(f"<i{tensor.format.size}").reshape(tensor.shape)
        if values.min() < 0 or values.max() >= stop:
            path = self._file.path
            raise ModelError(f"{path}: {tensor.name} has an entry outside 0 to {stop - 1}")
        return values.astype(np.int32, copy=False)

    def row(self, name: str, size: int) -> Tensor:
        """A matrix of one row, whichever axes of length 1 the file gives it."""
        shape: tuple[int, ...] = (size,)
        stored = self._file.tensors.get(self._prefix + name)
        if stored and max(stored.shape) == math.prod(stored.shape) == size:
            shape = stored.shape
        return replace(self.tensor(name, *shape), shape=(1, size))

    def matrix(self, name: str, columns: int) -> Tensor:
        """A matrix with any number of rows. A file may store one of a single row as a vector."""
        stored = self._file.tensors.get(self._prefix + name)
        if stored and len(stored.shape) == 1:
            return self.row(name, columns)
        return self.tensor(name, None, columns)

    def vector(self, name: str, size: int, otherwise: float | None = None) -> NDArray[np.float32]:
        """A vector's values. If `otherwise` is given, it fills a vector that the file lacks."""
        if otherwise is not None and name not in self:
            return np.full(size, otherwise, np.float32)
        return self.row(name, size).values().reshape(size)

    def skip(self, *prefixes: str) -> None:
        """Count as used the tensors with these prefixes, which the family is known not to need."""
        starts = tuple(self._prefix + prefix for prefix in prefixes)
        self._used.update(name for name in self._file.tensors if name.startswith(starts))

    def check_all_used(self) -> None:
        """Refuse a tensor that no op reads: it is a feature that would silently be left out."""
        unused = sorted(self._file.tensors.keys() - self._used)
        if unused:
            raise ModelError(
                f"{self._file.path} has the tensor {unused[0][:80]!r}, "
                "which belongs to a variant that Stretto does not run"
            )
