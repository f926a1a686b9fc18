"""The forms, other than plain floats, in which a checkpoint may store a tensor.

Like a `Tensor`, each form has a `shape`, and a `values` method that reads it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.model_file import Tensor
from stretto.formats.weights import FORMATS
from stretto.models.conversion.recipe import Values

FLOATS = ("F32", "F16", "BF16")
_FP8_BLOCK = 128  # In FP8, each square of this many rows and columns has one scale.
_E8M0_BIAS = 127  # A scale that is stored as an exponent byte e stands for 2**(e - 127).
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
class Fp8:
    """A matrix of FP8 E4M3 codes, with a scale for each square block."""

    codes: Tensor
    scales: Tensor  # floats, or the bytes of their exponents

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def values(self) -> Values:
        exponents, mantissas = np.divmod(np.arange(128), 8)
        # Normal numbers have a leading 1, worth 8 in the mantissa. The 10 is bias 7 plus 3 bits.
        significands = np.where(exponents > 0, mantissas + 8.0, mantissas)
        levels = np.ldexp(significands, np.maximum(exponents, 1) - 10)
        codes = read_bytes(self.codes).reshape(self.shape)
        if self.scales.format.name in FLOATS:
            scales = self.scales.values()
        else:
            powers = read_bytes(self.scales) - np.float32(_E8M0_BIAS)
            scales = np.exp2(powers).reshape(self.scales.shape)
        blocks = np.ix_(*(np.arange(size) // _FP8_BLOCK for size in self.shape))
        return np.asarray(np.r_[levels, -levels].astype(np.float32)[codes] * scales[blocks])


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


def with_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor | Fp8 | Mxfp4]:
    """Merge each quantised `weight` with the `scale` beside it, as DeepSeek stores them."""
    found: dict[str, Tensor | Fp8 | Mxfp4] = dict(tensors)
    for name, codes in tensors.items():
        scales = tensors.get(name.removesuffix(".weight") + ".scale")
        if not (scales and codes.format.size == 1 and len(codes.shape) == 2):
            continue
        rows, columns = codes.shape
        if codes.format.name == "F8_E4M3":
            found[name] = Fp8(codes, scales)
            is_readable = scales.format.size == 1 or scales.format.name in FLOATS
            expected = (math.ceil(rows / _FP8_BLOCK), math.ceil(columns / _FP8_BLOCK))
            fits = is_readable and scales.shape == expected
        else:
            found[name] = Mxfp4(codes, scales)
            fits = scales.format.size == 1 and scales.shape == (rows, columns / _MXFP4_CODE_BYTES)
        if not fits:
            raise ModelError(f"{scales.path}: {scales.name} does not fit {name}")
        found.pop(scales.name, None)
    return found
