"""The IQ1, IQ2 and IQ3 formats: an index picks four or eight magnitudes from a grid.

Unpacking does the grid lookup, so that a code is a magnitude's rank, with its sign as the top bit.
The docstring of each format's function lists a block's parts in order, with their sizes in bytes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from stretto.formats.blocks import EACH_BYTE, Block, BlockFormat, Source, Word, spread, stack
from stretto.formats.constants import GRID_MAGNITUDES


def _definition(name: str) -> Any:
    """The `gguf` package's class of a format, which holds its grid."""
    from gguf import quants

    return getattr(quants, name)


@cache
def _ranks(name: str) -> tuple[int, ...]:
    """Return a format's grid as quads, with each magnitude replaced by its rank."""
    grid = _definition(name)
    grid.init_grid()
    ranks = np.searchsorted(grid.grid_map, grid.grid.reshape(-1)).astype(np.uint8)
    return tuple(ranks.view("<u4").tolist())


def _points(data: Source, name: str, indices: list[Word]) -> list[Word]:
    """Look up the grid point of each index, as quads of ranks."""
    quads_per_point = _definition(name).grid_shape[1] // 4
    return [
        data.look_up(_ranks(name), index * quads_per_point + quad)
        for index in indices
        for quad in range(quads_per_point)
    ]


def _signs(sign_bytes: list[Word]) -> list[Word]:
    """Turn each byte of sign bits into two quads of zeros and ones."""
    return [spread(signs >> shift) for signs in sign_bytes for shift in (0, 4)]


def _with_parity(seven: Word) -> Word:
    """Add to seven sign bits the eighth, which makes the count of set bits even."""
    seven = seven & 127
    parity = seven
    for shift in (4, 2, 1):
        parity = parity ^ (parity >> shift)
    return seven | ((parity & 1) << 7)


def _packed_signs(words: list[Word]) -> list[Word]:
    """Unpack the 32 signs that each word stores as four fields of seven bits."""
    return _signs([_with_parity(word >> shift) for word in words for shift in (0, 7, 14, 21)])


def _numbers(data: Source, offset: int, bits: int, count: int) -> list[Word]:
    """Read `count` consecutive numbers of `bits` bits, which must divide 8."""
    mask = 2**bits - 1
    starts = range(0, count * bits, bits)
    return [(data.read(offset + start // 8, 1) >> (start % 8)) & mask for start in starts]


def _subscales(numbers: list[Word]) -> list[Word]:
    """Decode the subscales of the IQ formats, which store 2n + 1 as n."""
    return [2 * number + 1 for number in numbers]


def iq2_xxs(data: Source) -> Block:
    """Scale (2), then for each of 8 groups: indices (4), signs and subscale (4)."""
    indices = [index for g in range(8) for index in _numbers(data, 2 + 8 * g, 8, 4)]
    words = [data.read(6 + 8 * g, 4) for g in range(8)]
    codes = stack(_points(data, "IQ2_XXS", indices), 2, _packed_signs(words))
    return Block(codes, data.read(0, 2), _subscales([word >> 28 for word in words]))


def iq2_xs(data: Source) -> Block:
    """Scale (2), entries of a 9-bit index and 7 signs (64), subscales (8)."""
    entries = [data.read(2 + 2 * i, 2) for i in range(32)]
    signs = _signs([_with_parity(entry >> 9) for entry in entries])
    codes = stack(_points(data, "IQ2_XS", [entry & 511 for entry in entries]), 2, signs)
    return Block(codes, data.read(0, 2), _subscales(_numbers(data, 66, 4, 16)))


def iq2_s(data: Source) -> Block:
    """Scale (2), low bytes of indices (32), signs (32), high bits (8), subscales (8)."""
    indices = stack(_numbers(data, 2, 8, 32), 8, _numbers(data, 66, 2, 32))
    codes = stack(_points(data, "IQ2_S", indices), 2, _signs(_numbers(data, 34, 8, 32)))
    return Block(codes, data.read(0, 2), _subscales(_numbers(data, 74, 4, 16)))


def iq3_xxs(data: Source) -> Block:
    """Scale (2), indices (64), each group's signs and subscale (32)."""
    words = [data.read(66 + 4 * g, 4) for g in range(8)]
    codes = stack(_points(data, "IQ3_XXS", _numbers(data, 2, 8, 64)), 3, _packed_signs(words))
    return Block(codes, data.read(0, 2), _subscales([word >> 28 for word in words]))


def iq3_s(data: Source) -> Block:
    """Scale (2), low bytes of indices (64), high bits (8), signs (32), subscales (4)."""
    indices = stack(_numbers(data, 2, 8, 64), 8, _numbers(data, 66, 1, 64))
    codes = stack(_points(data, "IQ3_S", indices), 3, _signs(_numbers(data, 74, 8, 32)))
    return Block(codes, data.read(0, 2), _subscales(_numbers(data, 106, 4, 8)))


# IQ1's levels in eighths. The low bits of a code pick -1, 0 or 1, and the top bit says whether that
# moves up or down by an eighth.
_EIGHTHS = (-7, 1, 9, 0, -9, -1, 7, 0)


def iq1_s(data: Source) -> Block:
    """Scale (2), low bytes of indices (32), each group's high bits, subscale and shift (16)."""
    words = [data.read(34 + 2 * g, 2) for g in range(8)]
    high = [(word >> shift) & 7 for word in words for shift in (0, 3, 6, 9)]
    down = [(word >> 15) * EACH_BYTE for word in words for _ in range(8)]
    codes = stack(_points(data, "IQ1_S", stack(_numbers(data, 2, 8, 32), 8, high)), 2, down)
    return Block(codes, data.read(0, 2), _subscales([(word >> 12) & 7 for word in words]))


def iq1_m(data: Source) -> Block:
    """Low bytes of indices (32), high bits and shifts (16), subscales and scale (8)."""
    nibbles = _numbers(data, 32, 4, 32)
    words = [data.read(48 + 2 * i, 2) for i in range(4)]
    indices = stack(_numbers(data, 0, 8, 32), 8, [nibble & 7 for nibble in nibbles])
    down = [(nibble >> 3) * EACH_BYTE for nibble in nibbles for _ in range(2)]
    scale = sum((word >> 12) << (4 * i) for i, word in enumerate(words))
    subscales = _subscales([(word >> shift) & 7 for word in words for shift in (0, 3, 6, 9)])
    return Block(stack(_points(data, "IQ1_S", indices), 2, down), scale, subscales)


def _signed(name: str) -> tuple[int, ...]:
    """Return the table from code to level: a grid's magnitudes, and then their negatives."""
    padding = [0] * (-len(GRID_MAGNITUDES[name]) % 4)  # up to the value of the sign bit
    magnitudes = (*GRID_MAGNITUDES[name], *padding)
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


def _format(
    unpack: Callable[[Source], Block], size: int, table: tuple[int, ...], group: int, factor: float
) -> BlockFormat:
    return BlockFormat(
        name=unpack.__name__.upper(),
        length=256,
        size=size,
        unpack=unpack,
        bits=(len(table) - 1).bit_length(),
        table=table,
        group=group,
        subscale_bits=8,
        factor=factor,
    )


GRID_FORMATS = (
    _format(iq1_s, 50, _EIGHTHS, group=32, factor=1 / 8),
    _format(iq1_m, 56, _EIGHTHS, group=16, factor=1 / 8),
    _format(iq2_xxs, 66, _signed("IQ2_XXS"), group=32, factor=1 / 8),
    _format(iq2_xs, 74, _signed("IQ2_XS"), group=16, factor=1 / 8),
    _format(iq2_s, 82, _signed("IQ2_S"), group=16, factor=1 / 8),
    _format(iq3_xxs, 98, _signed("IQ3_XXS"), group=32, factor=1 / 4),
    _format(iq3_s, 110, _signed("IQ3_S"), group=32, factor=1),
)
