"""The weight formats that Stretto reads, by their GGUF names.

Each function unpacks one block, as `blocks.py` describes. Its docstring lists the block's parts in
their stored order, with their sizes in bytes.
"""

import math

from stretto.formats.blocks import (
    EACH_BYTE,
    Block,
    BlockFormat,
    FloatFormat,
    Source,
    WeightFormat,
    Word,
    bytes_of,
    spread,
    stack,
)
from stretto.formats.constants import FP4_LEVELS, IQ4_LEVELS
from stretto.formats.grids import GRID_FORMATS

_NEGATED = 0x8000  # The K formats subtract their minimum, so its f16 sign bit is flipped.


def _nibbles(data: Source, offset: int, count: int = 32) -> list[Word]:
    """Read 4-bit codes. In each 16 bytes, the low nibbles come before the high ones."""
    return data.fields(offset, bits=4, run=16, count=count)


def _five_bits(data: Source, offset: int) -> list[Word]:
    """Read 32 codes from their fifth bits (4) and their low nibbles (16)."""
    fifth_bits = data.read(offset, 4)
    return stack(_nibbles(data, offset + 4), 4, [spread(fifth_bits >> i) for i in range(0, 32, 4)])


def q8_0(data: Source) -> Block:
    """Scale (2), signed codes (32)."""
    signed = data.fields(2, bits=8, run=4, count=32)
    # Flipping the sign bit adds 128, which makes the codes unsigned.
    return Block([quad ^ 0x80808080 for quad in signed], data.read(0, 2))


def q4_0(data: Source) -> Block:
    """Scale (2), codes (16)."""
    return Block(_nibbles(data, 2), data.read(0, 2))


def q4_1(data: Source) -> Block:
    """Scale (2), minimum (2), codes (16)."""
    return Block(_nibbles(data, 4), data.read(0, 2), minimum=data.read(2, 2))


def q5_0(data: Source) -> Block:
    """Scale (2), codes (20)."""
    return Block(_five_bits(data, 2), data.read(0, 2))


def q5_1(data: Source) -> Block:
    """Scale (2), minimum (2), codes (20)."""
    return Block(_five_bits(data, 4), data.read(0, 2), minimum=data.read(2, 2))


def q2_k(data: Source) -> Block:
    """Subscales and subminima (16), codes (64), scale (2), minimum (2)."""
    nibbles = bytes_of(data.fields(0, bits=4, run=16, count=32))
    return Block(
        quads=data.fields(16, bits=2, run=32, count=256),
        scale=data.read(80, 2),
        subscales=nibbles[:16],
        minimum=data.read(82, 2) ^ _NEGATED,
        subminima=nibbles[16:],
    )


def q3_k(data: Source) -> Block:
    """High bits of codes (32), their low bits (64), 6-bit subscales (12), scale (2)."""
    low = data.fields(32, bits=2, run=32, count=256)
    high = data.fields(0, bits=1, run=32, count=256)
    codes = stack(low, 2, high)
    scales = stack(
        data.fields(96, bits=4, run=8, count=16), 4, data.fields(104, bits=2, run=4, count=16)
    )
    return Block(codes, data.read(108, 2), [scale - 32 for scale in bytes_of(scales)])


def _with_six_bit_scales(data: Source, codes: list[Word]) -> Block:
    """Unpack the start of a Q4_K or Q5_K block: scale (2), minimum (2), 6-bit factors (12).

    The first four subscales and subminima have a byte each. The last four have a nibble each, and
    keep their two high bits at the top of those bytes.
    """

    def all_eight(first_four: Word, low_bits_of_last_four: Word) -> list[Word]:
        first = first_four & 0x3F3F3F3F
        last = low_bits_of_last_four | ((first_four >> 2) & 0x30303030)
        return bytes_of([first, last])

    first_scales = data.read(4, 4)
    first_minima = data.read(8, 4)
    last_scales, last_minima = data.fields(12, bits=4, run=4, count=8)
    scales = all_eight(first_scales, last_scales)
    minima = all_eight(first_minima, last_minima)
    return Block(codes, data.read(0, 2), scales, data.read(2, 2) ^ _NEGATED, minima)


def q4_k(data: Source) -> Block:
    """Scales and minima (16), codes (128)."""
    return _with_six_bit_scales(data, data.fields(16, bits=4, run=32, count=256))


def q5_k(data: Source) -> Block:
    """Scales and minima (16), high bits of codes (32), their low nibbles (128)."""
    low = data.fields(48, bits=4, run=32, count=256)
    high = data.fields(16, bits=1, run=32, count=256)
    return _with_six_bit_scales(data, stack(low, 4, high))


def q6_k(data: Source) -> Block:
    """Low nibbles of codes (128), their high bits (64), subscales (16), scale (2)."""
    low = data.fields(0, bits=4, run=64, count=256)
    high = data.fields(128, bits=2, run=32, count=256)
    return Block(stack(low, 4, high), data.read(208, 2), [data.read(192 + g, 1) for g in range(16)])


def iq4_xs(data: Source) -> Block:
    """Scale (2), high bits of subscales (2), their low nibbles (4), codes (128)."""
    low = data.read(4, 4)
    high = data.read(2, 2)
    scales = [(((low >> 4 * g) & 15) | (((high >> 2 * g) & 3) << 4)) - 32 for g in range(8)]
    return Block(_nibbles(data, 8, count=256), data.read(0, 2), scales)


# The bf16 bits of 2**(e - 128) for each exponent byte e. The first two are subnormal.
_POWERS_OF_TWO = (0x20, 0x40, *(exponent << 7 for exponent in range(1, 255)))


def mxfp4(data: Source) -> Block:
    """Exponent of the scale (1), codes (16)."""
    return Block(_nibbles(data, 1), data.look_up(_POWERS_OF_TWO, data.read(0, 1)))


_SMALLEST_E4M3_POWER = -9
_IS_NONZERO = 0x100


def _float_subscale(e4m3: int) -> int:
    """An unsigned E4M3 byte as a float subscale, in units of the smallest, with `_IS_NONZERO`.

    A float subscale has no subnormals, so it takes two instructions to read. As in ggml, the sign
    bit is ignored, and the one byte that means NaN counts as zero.
    """
    exponent, mantissa = divmod(e4m3 & 0x7F, 8)
    units = (8 + mantissa) << (exponent - 1) if exponent else mantissa
    if not units or e4m3 == 0x7F:
        return 0
    power = units.bit_length() - 1
    return _IS_NONZERO | 8 * power + int(math.ldexp(units, 3 - power)) - 8


_FLOAT_SUBSCALES = tuple(map(_float_subscale, range(256)))


def nvfp4(data: Source) -> Block:
    """Subscales (4), codes (32). No float subscale is zero, so such a group gets codes of zero."""
    quads = []
    subscales = []
    for group in range(4):
        entry = data.look_up(_FLOAT_SUBSCALES, data.read(group, 1))
        kept_bits = (entry >> 8) * (15 * EACH_BYTE)
        quads += [quad & kept_bits for quad in data.fields(4 + 8 * group, bits=4, run=8, count=16)]
        subscales.append(entry & 255)
    return Block(quads, data.matrix_scale, subscales)


def _ternary_digits(data: Source, offset: int, size: int, digits: int) -> list[Word]:
    """Read the first digit of each of `size` bytes, then the second of each, and so on.

    A byte is a fraction of 256, and its digits are those of that fraction in base 3.
    """
    alternate_bytes = 0x00FF00FF  # which leaves each byte room for a product

    def digit(two_bytes: Word, place: int) -> Word:
        fractions = ((two_bytes & alternate_bytes) * 3**place) & alternate_bytes
        return ((fractions * 3) >> 8) & alternate_bytes

    words = [data.read(at, 4) for at in range(offset, offset + size, 4)]
    return [digit(word, n) | (digit(word >> 8, n) << 8) for n in range(digits) for word in words]


def tq1_0(data: Source) -> Block:
    """Codes, five to a byte (32 and 16), codes, four to a byte (4), scale (2)."""
    quads = _ternary_digits(data, 0, 32, digits=5)
    quads += _ternary_digits(data, 32, 16, digits=5)
    quads += _ternary_digits(data, 48, 4, digits=4)
    return Block(quads, data.read(52, 2))


def tq2_0(data: Source) -> Block:
    """Codes (64), scale (2)."""
    return Block(data.fields(0, bits=2, run=32, count=256), data.read(64, 2))


_FORMATS: tuple[WeightFormat, ...] = (
    FloatFormat("F32", "f32", 4),
    FloatFormat("F16", "f16", 2),
    FloatFormat("BF16", "bf16", 2),
    BlockFormat("Q8_0", 32, 34, q8_0, bits=8, zero=128),
    BlockFormat("Q4_0", 32, 18, q4_0, bits=4, zero=8),
    BlockFormat("Q4_1", 32, 20, q4_1, bits=4, has_minimum=True),
    BlockFormat("Q5_0", 32, 22, q5_0, bits=5, zero=16),
    BlockFormat("Q5_1", 32, 24, q5_1, bits=5, has_minimum=True),
    BlockFormat(
        "Q2_K",
        256,
        84,
        q2_k,
        bits=2,
        group=16,
        subscale_bits=4,
        small_subscales=(0, 15),
        has_minimum=True,
    ),
    BlockFormat(
        "Q3_K", 256, 110, q3_k, bits=3, zero=4, group=16, subscale_bits=8, small_subscales=(-32, 31)
    ),
    BlockFormat("Q4_K", 256, 144, q4_k, bits=4, subscale_bits=8, has_minimum=True),
    BlockFormat("Q5_K", 256, 176, q5_k, bits=5, subscale_bits=8, has_minimum=True),
    BlockFormat("Q6_K", 256, 210, q6_k, bits=6, zero=32, group=16, subscale_bits=8),
    BlockFormat("IQ4_NL", 32, 18, q4_0, bits=4, table=IQ4_LEVELS),
    BlockFormat("IQ4_XS", 256, 136, iq4_xs, bits=4, table=IQ4_LEVELS, subscale_bits=8),
    BlockFormat("MXFP4", 32, 17, mxfp4, bits=4, table=FP4_LEVELS, scale_kind="bf16"),
    BlockFormat(
        "NVFP4",
        64,
        36,
        nvfp4,
        bits=4,
        table=FP4_LEVELS,
        group=16,
        subscale_bits=8,
        scale_kind="f32",
        factor=2.0**_SMALLEST_E4M3_POWER / 2,  # The table's levels are doubled, to be integers.
        has_float_subscales=True,
        has_matrix_scale=True,
    ),
    BlockFormat("TQ1_0", 256, 54, tq1_0, bits=2, zero=1),
    BlockFormat("TQ2_0", 256, 66, tq2_0, bits=2, zero=1),
    *GRID_FORMATS,
)
FORMATS = {format.name: format for format in _FORMATS}
