"""How a weight format is declared.

A block format says how a block's bytes yield small integers. With g the group of value i:

    value[i] = factor * scale * subscale[g] * (table[code[i]] - zero) + minimum * subminimum[g]

In NVFP4 the subscales are small floats, and `scale` is the whole matrix's, outside its blocks.

A format's `unpack` function is plain integer arithmetic on 32-bit words. It runs on NumPy arrays
here and on traced vectors in a back end, so one declaration serves them all. Codes travel as quads:
a quad is a word that holds four consecutive codes, one in each byte.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

# A vector of unsigned 32-bit integers with Python's operators. Each lane belongs to one block.
Word: TypeAlias = Any
FloatKind: TypeAlias = Literal["f32", "f16", "bf16"]

EACH_BYTE = 0x01010101  # Multiplying a byte by this copies it into all four bytes of a word.
# A float subscale is a byte 8 e + m that stands for 2**e * (1 + m / 8). With this bias added, and
# shifted left by this many bits, it is the bits of that f32.
SUBSCALE_BIAS = 127 << 3
SUBSCALE_SHIFT = 20


@dataclass(frozen=True)
class Source:
    """The little-endian bytes of a block, as an `unpack` function reads them."""

    aligned: Callable[[int], Word]  # the block's word with this index
    look_up: Callable[[tuple[int, ...], Word], Word]  # table[index]
    matrix_scale: Word = None  # the bits of an f32, if the format has one

    def read(self, offset: int, size: int) -> Word:
        """Read an unsigned integer of 1 to 4 bytes at any byte offset."""
        index, skipped_bytes = divmod(offset, 4)
        shift = 8 * skipped_bytes
        word = self.aligned(index) >> shift
        if skipped_bytes + size > 4:
            word = word | (self.aligned(index + 1) << (32 - shift))
        return word & ((1 << 8 * size) - 1)

    def fields(self, offset: int, *, bits: int, run: int, count: int) -> list[Word]:
        """Read `count` fields of `bits` bits as quads, in ggml's interleaved order.

        The bytes form runs of `run`. A run's first fields are the lowest bits of each of its bytes,
        the next fields are the next bits of the same bytes, and so on.
        """
        fields_per_run = run * 8 // bits
        mask = ((1 << bits) - 1) * EACH_BYTE
        quads = []
        for first in range(0, count, 4):
            run_index, within_run = divmod(first, fields_per_run)
            plane, byte = divmod(within_run, run)
            word = self.read(offset + run_index * run + byte, 4)
            quads.append((word >> (plane * bits)) & mask)
        return quads


def stack(low: Sequence[Word], bits: int, high: Sequence[Word]) -> list[Word]:
    """Join numbers whose lowest `bits` bits are stored apart from their higher bits."""
    return [a | (b << bits) for a, b in zip(low, high, strict=True)]


def spread(nibble: Word) -> Word:
    """Turn a word's lowest four bits into a quad of zeros and ones."""
    # The factor adds copies shifted by 0, 7, 14 and 21, which puts bit i at the bottom of byte i.
    return ((nibble & 15) * 0x204081) & EACH_BYTE


def bytes_of(quads: Sequence[Word]) -> list[Word]:
    """Split quads into one word for each byte."""
    return [(quad >> shift) & 255 for quad in quads for shift in (0, 8, 16, 24)]


@dataclass(frozen=True)
class Block:
    """An unpacked block: the terms of the formula at the top of this module."""

    quads: Sequence[Word]  # the codes
    scale: Word  # the bits of a float of the format's `scale_kind`
    subscales: Sequence[Word] = ()  # one for each group: a signed or a float byte, the lowest
    minimum: Word = None  # the bits of an f16
    subminima: Sequence[Word] = ()


@dataclass(frozen=True)
class BlockFormat:
    """A quantised weight format, such as Q4_K, with the constants of its formula."""

    name: str
    length: int  # values in a block
    size: int  # bytes in a block
    unpack: Callable[[Source], Block] = field(repr=False)
    bits: int  # bits in a code
    zero: int = 0
    table: tuple[int, ...] = ()  # Without a table, each code stands for itself.
    group: int = 32  # values that share a subscale
    subscale_bits: int = 0  # bits in a subscale and in a subminimum, or 0 if there are none
    # The least and greatest subscale, if any subscale times any code minus `zero` fits in a byte.
    small_subscales: tuple[int, int] | None = None
    has_minimum: bool = False
    scale_kind: FloatKind = "f16"
    factor: float = 1.0
    has_float_subscales: bool = False
    has_matrix_scale: bool = False

    def dequantise(
        self, data: NDArray[np.uint8], matrix_scales: Sequence[float] = (1.0,)
    ) -> NDArray[np.float32]:
        """Return the values of whole blocks as a flat array.

        If the format has a matrix scale, each of `matrix_scales` covers an equal part of them.
        """
        rows = data.reshape(-1, self.size)
        words = np.pad(rows, ((0, 0), (0, -self.size % 4))).view("<u4")
        source = Source(
            aligned=lambda index: words[:, index],
            look_up=lambda table, index: np.array(table, np.uint32)[index],
            matrix_scale=np.repeat(scale_bits(matrix_scales), len(rows) // len(matrix_scales)),
        )
        block = self.unpack(source)

        def per_value(
            of_block: NDArray[np.float32], of_groups: Sequence[Word]
        ) -> NDArray[np.float32]:
            """Multiply each block's factor by its groups' factors, and repeat it for each value."""
            if not of_groups:
                return of_block[:, None]
            stored = np.stack(of_groups, axis=1)
            if self.has_float_subscales:
                group_factors = ((stored + SUBSCALE_BIAS) << SUBSCALE_SHIFT).view(np.float32)
            else:
                group_factors = stored.astype(np.int8)
            return np.repeat(of_block[:, None] * group_factors, self.group, axis=1)

        codes = np.stack(block.quads, axis=1).astype("<u4").view(np.uint8)
        levels = np.array(self.table or range(256), np.float32)[codes] - self.zero
        bits = block.scale.astype(np.uint32 if self.scale_kind == "f32" else np.uint16)
        scale = widen(bits, self.scale_kind) * np.float32(self.factor)
        values = per_value(scale, block.subscales) * levels
        if self.has_minimum:
            values += per_value(widen(block.minimum.astype(np.uint16), "f16"), block.subminima)
        return values.reshape(-1)


@dataclass(frozen=True)
class FloatFormat:
    """An unquantised weight format. Its block is one value of `size` bytes."""

    name: str
    kind: FloatKind
    size: int
    length: int = 1
    has_matrix_scale = False

    def dequantise(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        return widen(data.reshape(-1), self.kind)


WeightFormat: TypeAlias = BlockFormat | FloatFormat


def scale_bits(scales: Sequence[float]) -> NDArray[np.uint32]:
    """Matrix scales as `Source` takes them."""
    return np.array(scales, np.float32).view(np.uint32)


def widen(bits: NDArray[Any], kind: FloatKind) -> NDArray[np.float32]:
    """Interpret an array's bytes as floats of `kind`, and convert them to f32."""
    if kind == "bf16":
        return (bits.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return bits.view("<f2" if kind == "f16" else "<f4").astype(np.float32)
