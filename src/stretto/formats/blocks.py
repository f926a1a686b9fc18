"""How a weight format is declared.

A block format says how a block's bytes yield small integers. With g the group of value i:

    value[i] = factor * scale * subscale[g] * (table[code[i]] - zero) + minimum * subminimum[g]

Its `unpack` function is plain integer arithmetic on 32-bit words. It runs on NumPy arrays here and
on traced vectors in a back end, so one declaration serves them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

# Unsigned 32-bit integers with Python's operators: one for each of many blocks.
Word: TypeAlias = Any
FloatKind: TypeAlias = Literal["f32", "f16", "bf16"]

EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class Source:
    """A block's bytes, little-endian."""

    aligned: Callable[[int], Word]  # the word with this number
    look_up: Callable[[tuple[int, ...], Word], Word]  # table[index]

    def read(self, offset: int, size: int) -> Word:
        number, shift = offset // 4, offset % 4 * 8
        word = self.aligned(number) >> shift
        if offset % 4 + size > 4:
            word = word | self.aligned(number + 1) << 32 - shift
        return word & (1 << 8 * size) - 1

    def fields(self, offset: int, *, bits: int, run: int, count: int) -> list[Word]:
        """`count` fields as quads. The lowest bits of `run` bytes come first, then their next."""
        per_run = run * 8 // bits
        return [
            self.read(offset + i // per_run * run + i % run, 4) >> i % per_run // run * bits
            & ((1 << bits) - 1) * EACH_BYTE
            for i in range(0, count, 4)
        ]


def stack(low: Sequence[Word], bits: int, high: Sequence[Word]) -> list[Word]:
    """Numbers whose lowest `bits` bits lie apart from their others."""
    return [a | b << bits for a, b in zip(low, high, strict=True)]


def spread(nibble: Word) -> Word:
    """The lowest four bits as a quad of zeros and ones."""
    return (nibble & 15) * 0x204081 & EACH_BYTE


def bytes_of(quads: Sequence[Word]) -> list[Word]:
    return [quad >> shift & 255 for quad in quads for shift in (0, 8, 16, 24)]


@dataclass(frozen=True)
class Block:
    quads: Sequence[Word]  # four codes in each, one to a byte
    scale: Word  # the bits of a 16-bit float
    subscales: Sequence[Word] = ()  # in the lowest byte, signed
    minimum: Word = None  # the bits of an f16
    subminima: Sequence[Word] = ()


@dataclass(frozen=True)
class BlockFormat:
    name: str
    length: int  # values in a block
    size: int  # its bytes
    unpack: Callable[[Source], Block] = field(repr=False)
    bits: int  # of a code
    zero: int = 0
    table: tuple[int, ...] = ()
    group: int = 32  # values that share a subscale
    subscale_bits: int = 0  # also those of a subminimum; 0 where there are none
    has_minimum: bool = False
    scale_kind: FloatKind = "f16"
    factor: float = 1.0

    def dequantise(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The values of whole blocks, flat."""
        rows = data.reshape(-1, self.size)
        words = np.pad(rows, ((0, 0), (0, -self.size % 4))).view("<u4")
        block = self.unpack(Source(lambda n: words[:, n], lambda t, i: np.array(t, np.uint32)[i]))

        def by_value(whole: NDArray[np.float32], parts: Sequence[Word]) -> NDArray[np.float32]:
            if not parts:
                return whole[:, None]
            small = np.stack(parts, axis=1).astype(np.int8)
            return np.repeat(whole[:, None] * small, self.group, axis=1)

        codes = np.stack(block.quads, axis=1).astype("<u4").view(np.uint8)
        levels = np.array(self.table or range(256), np.float32)[codes] - self.zero
        scale = widen(block.scale.astype(np.uint16), self.scale_kind) * np.float32(self.factor)
        values = by_value(scale, block.subscales) * levels
        if self.has_minimum:
            values += by_value(widen(block.minimum.astype(np.uint16), "f16"), block.subminima)
        return values.reshape(-1)


@dataclass(frozen=True)
class FloatFormat:
    name: str
    kind: FloatKind
    size: int
    length: int = 1

    def dequantise(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        return widen(data.reshape(-1), self.kind)


WeightFormat: TypeAlias = BlockFormat | FloatFormat


def widen(bits: NDArray[Any], kind: FloatKind) -> NDArray[np.float32]:
    if kind == "bf16":
        return (bits.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return bits.view("<f2" if kind == "f16" else "<f4").astype(np.float32)
