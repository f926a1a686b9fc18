"""A model's tensors by name, each checked against the shape that its metadata implies."""

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.model_file import ModelFile, Tensor


class Weights:
    def __init__(self, file: ModelFile, prefix: str = "", used: set[str] | None = None) -> None:
        self._file, self._prefix = file, prefix
        self._used = set() if used is None else used

    def blocks(self, count: int) -> list["Weights"]:
        return [Weights(self._file, f"blk.{layer}.", self._used) for layer in range(count)]

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._file.tensors

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """None stands for any size."""
        name, path = self._prefix + name, self._file.path
        if name not in self._file.tensors:
            raise ModelError(f"{path} lacks the tensor {name}")
        tensor = self._file.tensors[name]
        sizes = zip(shape, tensor.shape, strict=False)
        if len(shape) != len(tensor.shape) or any(want not in (None, got) for want, got in sizes):
            raise ModelError(
                f"{path}: {name} has the shape {tensor.shape}; its metadata implies {shape}"
            )
        self._used.add(name)
        return tensor

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        return self.tensor(name, size).values()

    def check_all_used(self) -> None:
        """A tensor that no op reads is a feature that would silently be left out."""
        unused = sorted(self._file.tensors.keys() - self._used)
        if unused:
            raise ModelError(
                f"{self._file.path} has the tensor {unused[0][:80]!r}, "
                "which belongs to a variant that Stretto does not run"
            )
