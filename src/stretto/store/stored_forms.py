"""The forms, other than plain floats, in which a checkpoint may hold a matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.model_file import Tensor
from stretto.formats.weights import FORMATS
from stretto.models.conversion.recipe import Values

FLOATS = ("F32", "F16", "BF16")
_SQUARE = 128  # rows and columns that share a scale in FP8


def read_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    tensor.read_into(data := np.empty(tensor.size, np.uint8))
    return data


@dataclass(frozen=True)
class Mxfp4:
    """A matrix of 4-bit floats: neighbouring codes share a byte, and the scales lie apart."""

    codes: Tensor
    scales: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.scales.rows, self.scales.columns * FORMATS["MXFP4"].size

    def values(self) -> Values:
        """Rows of GGUF's blocks, where code i shares a byte with code i + 16."""
        pairs = read_bytes(self.codes).reshape(-1, 16)
        codes = np.stack([pairs & 15, pairs >> 4], axis=2).reshape(-1, 32)
        blocks = [read_bytes(self.scales)[:, None], codes[:, :16] | codes[:, 16:] << 4]
        return np.hstack(blocks).reshape(self.shape)


@dataclass(frozen=True)
class Joined:
    """One matrix from several, one above the other or side by side."""

    parts: Sequence[Tensor]
    axis: int

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = sum(part.rows for part in self.parts), self.parts[0].columns
        return (self.parts[0].rows, len(self.parts) * columns) if self.axis else (rows, columns)

    def values(self) -> Values:
        return np.concatenate([part.values() for part in self.parts], self.axis)


@dataclass(frozen=True)
class Fp8:
    """A sign, four bits of exponent and three of mantissa, with a scale for each square."""

    codes: Tensor
    scales: Tensor  # floats, or the bytes of their exponents

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def values(self) -> Values:
        exponents, mantissas = np.divmod(np.arange(128), 8)
        levels = np.ldexp(mantissas + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
        codes = read_bytes(self.codes).reshape(self.shape)
        if self.scales.format.name in FLOATS:
            scales = self.scales.values()
        else:
            scales = np.exp2(read_bytes(self.scales) - np.float32(127)).reshape(self.scales.shape)
        squares = np.ix_(*(np.arange(size) // _SQUARE for size in self.shape))
        return np.asarray(np.r_[levels, -levels].astype(np.float32)[codes] * scales[squares])


@dataclass(frozen=True)
class Indices:
    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def values(self) -> Values:
        """As 32 bits, in which one that is out of range stays so."""
        values = read_bytes(self.tensor).view(f"<i{self.tensor.format.size}")
        return values.clip(-1, 2**31 - 1).astype("<i4").reshape(self.shape)


def with_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor | Fp8 | Mxfp4]:
    """Each `weight` of bytes takes in the `scale` beside it, as DeepSeek publishes them."""
    found: dict[str, Tensor | Fp8 | Mxfp4] = dict(tensors)
    for name, codes in tensors.items():
        scales = tensors.get(name.removesuffix(".weight") + ".scale")
        if not (scales and codes.format.size == 1 and len(codes.shape) == 2):
            continue
        rows, columns = codes.shape
        if codes.format.name == "F8_E4M3":
            found[name] = Fp8(codes, scales)
            is_readable = scales.format.size == 1 or scales.format.name in FLOATS
            fits = is_readable and scales.shape == (-(-rows // _SQUARE), -(-columns // _SQUARE))
        else:
            found[name] = Mxfp4(codes, scales)
            fits = scales.format.size == 1 and scales.shape == (rows, columns / 16)
        if not fits:
            raise ModelError(f"{scales.path}: {scales.name} does not fit {name}")
        found.pop(scales.name, None)
    return found
