"""Packing blocks, for the weight formats that Stretto writes.

Each function is the inverse of its namesake in `weights.py`, which lists the block's parts. Like
those, it is plain integer arithmetic on 32-bit words, and runs on arrays and on traced vectors.
A `Block`'s `minimum` is here the f16 that is stored, which the K formats subtract.
"""

from collections.abc import Callable, Sequence

from stretto.formats.blocks import EACH_BYTE, Block, BlockFormat, Word


class Sink:
    """The little-endian bytes of a block as words. Writing adds bits, and never clears any."""

    def __init__(self, size: int, zero: Word) -> None:
        self.words = [zero] * -(-size // 4)

    def write(self, offset: int, size: int, value: Word) -> None:
        """Write an unsigned integer of 1 to 4 bytes at any byte offset."""
        index, skipped_bytes = divmod(offset, 4)
        shift = 8 * skipped_bytes
        self.words[index] = self.words[index] | (value << shift)
        if skipped_bytes + size > 4:
            self.words[index + 1] = self.words[index + 1] | (value >> (32 - shift))

    def fields(self, offset: int, quads: Sequence[Word], *, bits: int, run: int) -> None:
        """Write the lowest `bits` bits of each byte of the quads, where `Source.fields` reads."""
        mask = ((1 << bits) - 1) * EACH_BYTE
        for number, quad in enumerate(quads):
            run_index, within_run = divmod(4 * number, run * 8 // bits)
            plane, byte = divmod(within_run, run)
            self.write(offset + run_index * run + byte, 4, (quad & mask) << (plane * bits))


def quads_of(words: Sequence[Word]) -> list[Word]:
    """Join the lowest bytes of each four words into a quad."""
    low = [word & 255 for word in words]
    fours = zip(low[::4], low[1::4], low[2::4], low[3::4], strict=True)
    return [a | (b << 8) | (c << 16) | (d << 24) for a, b, c, d in fours]


def _above(bits: int, quads: Sequence[Word]) -> list[Word]:
    """Move the higher bits of each byte down. `Sink.fields` masks what crosses between bytes."""
    return [quad >> bits for quad in quads]


def _five_bits(data: Sink, offset: int, quads: Sequence[Word]) -> None:
    for number, quad in enumerate(quads):
        # The factor moves bit 0 of byte i to bit 28 + i.
        fifth_bits = (((quad >> 4) & EACH_BYTE) * 0x10204080) >> 28
        data.write(offset, 4, fifth_bits << (4 * number))
    data.fields(offset + 4, quads, bits=4, run=16)


def q8_0(data: Sink, block: Block) -> None:
    data.write(0, 2, block.scale)
    data.fields(2, [quad ^ 0x80808080 for quad in block.quads], bits=8, run=4)


def q4_0(data: Sink, block: Block) -> None:
    data.write(0, 2, block.scale)
    data.fields(2, block.quads, bits=4, run=16)


def q5_0(data: Sink, block: Block) -> None:
    data.write(0, 2, block.scale)
    _five_bits(data, 2, block.quads)


def q5_1(data: Sink, block: Block) -> None:
    data.write(0, 2, block.scale)
    data.write(2, 2, block.minimum ^ 0x8000)  # This format adds its minimum.
    _five_bits(data, 4, block.quads)


def q2_k(data: Sink, block: Block) -> None:
    data.fields(0, quads_of([*block.subscales, *block.subminima]), bits=4, run=16)
    data.fields(16, block.quads, bits=2, run=32)
    data.write(80, 2, block.scale)
    data.write(82, 2, block.minimum)


def q3_k(data: Sink, block: Block) -> None:
    scales = quads_of([scale + 32 for scale in block.subscales])
    data.fields(0, _above(2, block.quads), bits=1, run=32)
    data.fields(32, block.quads, bits=2, run=32)
    data.fields(96, scales, bits=4, run=8)
    data.fields(104, _above(4, scales), bits=2, run=4)
    data.write(108, 2, block.scale)


def _six_bit_scales(data: Sink, block: Block) -> None:
    first_scales, last_scales = quads_of(block.subscales)
    first_minima, last_minima = quads_of(block.subminima)
    data.write(0, 2, block.scale)
    data.write(2, 2, block.minimum)
    data.write(4, 4, first_scales | ((last_scales & 0x30303030) << 2))
    data.write(8, 4, first_minima | ((last_minima & 0x30303030) << 2))
    data.fields(12, [last_scales, last_minima], bits=4, run=4)


def q4_k(data: Sink, block: Block) -> None:
    _six_bit_scales(data, block)
    data.fields(16, block.quads, bits=4, run=32)


def q5_k(data: Sink, block: Block) -> None:
    _six_bit_scales(data, block)
    data.fields(16, _above(4, block.quads), bits=1, run=32)
    data.fields(48, block.quads, bits=4, run=32)


def q6_k(data: Sink, block: Block) -> None:
    data.fields(0, block.quads, bits=4, run=64)
    data.fields(128, _above(4, block.quads), bits=2, run=32)
    data.fields(192, quads_of(block.subscales), bits=8, run=4)
    data.write(208, 2, block.scale)


def iq4_xs(data: Sink, block: Block) -> None:
    data.write(0, 2, block.scale)
    for group, signed in enumerate(block.subscales):
        scale = signed + 32
        data.write(2, 2, ((scale >> 4) & 3) << (2 * group))
        data.write(4, 4, (scale & 15) << (4 * group))
    data.fields(8, block.quads, bits=4, run=16)


_PACKERS: dict[str, Callable[[Sink, Block], None]] = {
    "Q8_0": q8_0,
    "Q4_0": q4_0,
    "Q5_0": q5_0,
    "Q5_1": q5_1,
    "Q2_K": q2_k,
    "Q3_K": q3_k,
    "Q4_K": q4_k,
    "Q5_K": q5_k,
    "Q6_K": q6_k,
    "IQ4_NL": q4_0,
    "IQ4_XS": iq4_xs,
}


def pack(format: BlockFormat, block: Block) -> list[Word]:
    """The words of a block. If its size is no multiple of 4, the last word is half empty."""
    data = Sink(format.size, block.scale & 0)
    _PACKERS[format.name](data, block)
    return data.words
