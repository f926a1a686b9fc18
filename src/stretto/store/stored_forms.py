"""The forms, other than floats and FP8, in which a checkpoint may store a tensor.

Like a `Tensor`, each form has a `shape`, and a `values` method that reads it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.model_file import Tensor
from stretto.formats.weights import FORMATS
from stretto.models.conversion.recipe import Values

FLOATS = ("F32", "F16", "BF16")
_MXFP4_CODE_BYTES = 16  # in a block of 32 values


def read_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    data = np.empty(tensor.size, np.uint8)
    tensor.read_into(data)
    return data


@dataclass(frozen=True)
class Mxfp4:
    """A matrix of 4-bit floats. Neighbouring codes share a byte; scales are a second tensor."""

    codes: Tensor
    scales: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.scales.rows, self.scales.columns * FORMATS["MXFP4"].size

    def values(self) -> Values:
        """Return the bytes of GGUF's blocks, in which code i shares a byte with code i + 16."""
        pairs = read_bytes(self.codes).reshape(-1, _MXFP4_CODE_BYTES)
        codes = np.stack([pairs & 15, pairs >> 4], axis=2).reshape(-1, 32)
        repacked = codes[:, :16] | (codes[:, 16:] << 4)
        return np.hstack([read_bytes(self.scales)[:, None], repacked]).reshape(self.shape)


@dataclass(frozen=True)
class Joined:
    """Several matrices concatenated: one above the other on axis 0, or side by side on axis 1."""

    parts: Sequence[Tensor]
    axis: int

    @property
    def shape(self) -> tuple[int, int]:
        first = self.parts[0]
        if self.axis == 0:
            return sum(part.rows for part in self.parts), first.columns
        return first.rows, len(self.parts) * first.columns

    def values(self) -> Values:
        return np.concatenate([part.values() for part in self.parts], self.axis)


@dataclass(frozen=True)
class Indices:
    """A tensor of integers, such as a table of experts for each token."""

    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def values(self) -> Values:
        """Return 32-bit integers. Clipping keeps an index that is out of range from wrapping."""
        values = read_bytes(self.tensor).view(f"<i{self.tensor.format.size}")
        return values.clip(-1, 2**31 - 1).astype("<i4").reshape(self.shape)


def with_mxfp4(tensors: Mapping[str, Tensor]) -> dict[str, Tensor | Mxfp4]:
    """Merge each `weight` of 4-bit codes with the `scale` beside it, as DeepSeek stores them."""
    found: dict[str, Tensor | Mxfp4] = dict(tensors)
    for name, codes in tensors.items():
        scales = tensors.get(name.removesuffix(".weight") + ".scale")
        if not (scales and codes.format.size == 1 and len(codes.shape) == 2):
            continue
        rows, columns = codes.shape
        if scales.format.size != 1 or scales.shape != (rows, columns / _MXFP4_CODE_BYTES):
            raise ModelError(f"{scales.path}: {scales.name} does not fit {name}")
        found[name] = Mxfp4(codes, scales)
        found.pop(scales.name, None)
    return found
