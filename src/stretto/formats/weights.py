"""The weight formats that Stretto reads, by their GGUF names."""

from gguf.quants import IQ4_NL, MXFP4

from stretto.formats.blocks import (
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
from stretto.formats.grids import GRID_FORMATS

_NEGATED = 0x8000  # an f16's sign: the K formats subtract their minimum


def _nibbles(b: Source, offset: int, count: int = 32) -> list[Word]:
    return b.fields(offset, bits=4, run=16, count=count)


def _five_bits(b: Source, offset: int) -> list[Word]:
    fifth = b.read(offset, 4)
    return stack(_nibbles(b, offset + 4), 4, [spread(fifth >> i) for i in range(0, 32, 4)])


def q8_0(b: Source) -> Block:
    signed = b.fields(2, bits=8, run=4, count=32)
    return Block([quad ^ 0x80808080 for quad in signed], b.read(0, 2))


def q4_0(b: Source) -> Block:
    return Block(_nibbles(b, 2), b.read(0, 2))


def q4_1(b: Source) -> Block:
    return Block(_nibbles(b, 4), b.read(0, 2), minimum=b.read(2, 2))


def q5_0(b: Source) -> Block:
    return Block(_five_bits(b, 2), b.read(0, 2))


def q5_1(b: Source) -> Block:
    return Block(_five_bits(b, 4), b.read(0, 2), minimum=b.read(2, 2))


def q2_k(b: Source) -> Block:
    both = bytes_of(b.fields(0, bits=4, run=16, count=32))
    codes = b.fields(16, bits=2, run=32, count=256)
    return Block(codes, b.read(80, 2), both[:16], b.read(82, 2) ^ _NEGATED, both[16:])


def q3_k(b: Source) -> Block:
    codes = stack(
        b.fields(32, bits=2, run=32, count=256), 2, b.fields(0, bits=1, run=32, count=256)
    )
    scales = stack(b.fields(96, bits=4, run=8, count=16), 4, b.fields(104, bits=2, run=4, count=16))
    return Block(codes, b.read(108, 2), [scale - 32 for scale in bytes_of(scales)])


def _with_six_bit_scales(b: Source, codes: list[Word]) -> Block:
    """Q4_K and Q5_K: the last four scales and minima borrow the top bits of the first four."""
    scales, minima = (
        bytes_of([first & 0x3F3F3F3F, last | first >> 2 & 0x30303030])
        for first, last in zip(
            (b.read(4, 4), b.read(8, 4)), b.fields(12, bits=4, run=4, count=8), strict=True
        )
    )
    return Block(codes, b.read(0, 2), scales, b.read(2, 2) ^ _NEGATED, minima)


def q4_k(b: Source) -> Block:
    return _with_six_bit_scales(b, b.fields(16, bits=4, run=32, count=256))


def q5_k(b: Source) -> Block:
    low, high = b.fields(48, bits=4, run=32, count=256), b.fields(16, bits=1, run=32, count=256)
    return _with_six_bit_scales(b, stack(low, 4, high))


def q6_k(b: Source) -> Block:
    low, high = b.fields(0, bits=4, run=64, count=256), b.fields(128, bits=2, run=32, count=256)
    return Block(stack(low, 4, high), b.read(208, 2), [b.read(192 + g, 1) for g in range(16)])


def iq4_xs(b: Source) -> Block:
    low, high = b.read(4, 4), b.read(2, 2)
    scales = [(low >> 4 * g & 15 | (high >> 2 * g & 3) << 4) - 32 for g in range(8)]
    return Block(_nibbles(b, 8, count=256), b.read(0, 2), scales)


_POWERS_OF_TWO = (0x20, 0x40, *(exponent << 7 for exponent in range(1, 255)))  # 2**-128... as bf16


def mxfp4(b: Source) -> Block:
    return Block(_nibbles(b, 1), b.look_up(_POWERS_OF_TWO, b.read(0, 1)))


_FORMATS: tuple[WeightFormat, ...] = (
    FloatFormat("F32", "f32", 4),
    FloatFormat("F16", "f16", 2),
    FloatFormat("BF16", "bf16", 2),
    BlockFormat("Q8_0", 32, 34, q8_0, bits=8, zero=128),
    BlockFormat("Q4_0", 32, 18, q4_0, bits=4, zero=8),
    BlockFormat("Q4_1", 32, 20, q4_1, bits=4, has_minimum=True),
    BlockFormat("Q5_0", 32, 22, q5_0, bits=5, zero=16),
    BlockFormat("Q5_1", 32, 24, q5_1, bits=5, has_minimum=True),
    BlockFormat("Q2_K", 256, 84, q2_k, bits=2, group=16, subscale_bits=4, has_minimum=True),
    BlockFormat("Q3_K", 256, 110, q3_k, bits=3, zero=4, group=16, subscale_bits=8),
    BlockFormat("Q4_K", 256, 144, q4_k, bits=4, subscale_bits=8, has_minimum=True),
    BlockFormat("Q5_K", 256, 176, q5_k, bits=5, subscale_bits=8, has_minimum=True),
    BlockFormat("Q6_K", 256, 210, q6_k, bits=6, zero=32, group=16, subscale_bits=8),
    BlockFormat("IQ4_NL", 32, 18, q4_0, bits=4, table=IQ4_NL.kvalues),
    BlockFormat("IQ4_XS", 256, 136, iq4_xs, bits=4, table=IQ4_NL.kvalues, subscale_bits=8),
    BlockFormat("MXFP4", 32, 17, mxfp4, bits=4, table=MXFP4.kvalues, scale_kind="bf16"),
    *GRID_FORMATS,
)
FORMATS = {format.name: format for format in _FORMATS}
