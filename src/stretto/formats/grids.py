"""The IQ1, IQ2 and IQ3 formats: an index picks four or eight magnitudes from a grid.

Unpacking walks the grid once, so a code is a magnitude's rank with its sign as the top bit.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from gguf.quants import IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS

from stretto.formats.blocks import EACH_BYTE, Block, BlockFormat, Source, Word, spread, stack


@cache
def _ranks(grid: Any) -> tuple[int, ...]:
    """The grid as quads, each magnitude replaced by its rank."""
    grid.init_grid()
    ranks = np.searchsorted(grid.grid_map, grid.grid.reshape(-1)).astype(np.uint8)
    return tuple(ranks.view("<u4").tolist())


def _points(b: Source, grid: Any, indices: list[Word]) -> list[Word]:
    quads = grid.grid_shape[1] // 4
    return [b.look_up(_ranks(grid), i * quads + quad) for i in indices for quad in range(quads)]


def _signs(eights: list[Word]) -> list[Word]:
    return [spread(signs >> shift) for signs in eights for shift in (0, 4)]


def _with_parity(seven: Word) -> Word:
    """Seven sign bits and an eighth that makes their count even."""
    seven = seven & 127
    parity = seven
    for shift in (4, 2, 1):
        parity = parity ^ parity >> shift
    return seven | (parity & 1) << 7


def _packed_signs(words: list[Word]) -> list[Word]:
    return _signs([_with_parity(word >> shift) for word in words for shift in (0, 7, 14, 21)])


def _small(b: Source, offset: int, bits: int, count: int) -> list[Word]:
    """`count` consecutive numbers of `bits` bits."""
    return [b.read(offset + i * bits // 8, 1) >> i * bits % 8 & 2**bits - 1 for i in range(count)]


def _odd(numbers: list[Word]) -> list[Word]:
    return [2 * number + 1 for number in numbers]


def iq2_xxs(b: Source) -> Block:
    indices = [index for g in range(8) for index in _small(b, 2 + 8 * g, 8, 4)]
    words = [b.read(6 + 8 * g, 4) for g in range(8)]
    codes = stack(_points(b, IQ2_XXS, indices), 2, _packed_signs(words))
    return Block(codes, b.read(0, 2), _odd([word >> 28 for word in words]))


def iq2_xs(b: Source) -> Block:
    entries = [b.read(2 + 2 * i, 2) for i in range(32)]
    signs = _signs([_with_parity(entry >> 9) for entry in entries])
    codes = stack(_points(b, IQ2_XS, [entry & 511 for entry in entries]), 2, signs)
    return Block(codes, b.read(0, 2), _odd(_small(b, 66, 4, 16)))


def iq2_s(b: Source) -> Block:
    indices = stack(_small(b, 2, 8, 32), 8, _small(b, 66, 2, 32))
    codes = stack(_points(b, IQ2_S, indices), 2, _signs(_small(b, 34, 8, 32)))
    return Block(codes, b.read(0, 2), _odd(_small(b, 74, 4, 16)))


def iq3_xxs(b: Source) -> Block:
    words = [b.read(66 + 4 * g, 4) for g in range(8)]
    codes = stack(_points(b, IQ3_XXS, _small(b, 2, 8, 64)), 3, _packed_signs(words))
    return Block(codes, b.read(0, 2), _odd([word >> 28 for word in words]))


def iq3_s(b: Source) -> Block:
    indices = stack(_small(b, 2, 8, 64), 8, _small(b, 66, 1, 64))
    codes = stack(_points(b, IQ3_S, indices), 3, _signs(_small(b, 74, 8, 32)))
    return Block(codes, b.read(0, 2), _odd(_small(b, 106, 4, 8)))


# In IQ1 the top bit of a code says whether -1, 0 or 1 moves up or down by an eighth.
_EIGHTHS = (-7, 1, 9, 0, -9, -1, 7, 0)


def iq1_s(b: Source) -> Block:
    words = [b.read(34 + 2 * g, 2) for g in range(8)]
    high = [word >> shift & 7 for word in words for shift in (0, 3, 6, 9)]
    down = [(word >> 15) * EACH_BYTE for word in words for _ in range(8)]
    codes = stack(_points(b, IQ1_S, stack(_small(b, 2, 8, 32), 8, high)), 2, down)
    return Block(codes, b.read(0, 2), _odd([word >> 12 & 7 for word in words]))


def iq1_m(b: Source) -> Block:
    nibbles, words = _small(b, 32, 4, 32), [b.read(48 + 2 * i, 2) for i in range(4)]
    indices = stack(_small(b, 0, 8, 32), 8, [nibble & 7 for nibble in nibbles])
    down = [(nibble >> 3) * EACH_BYTE for nibble in nibbles for _ in range(2)]
    scale = sum(word >> 12 << 4 * i for i, word in enumerate(words))
    subscales = _odd([word >> shift & 7 for word in words for shift in (0, 3, 6, 9)])
    return Block(stack(_points(b, IQ1_S, indices), 2, down), scale, subscales)


def _signed(grid: Any) -> tuple[int, ...]:
    magnitudes = (*grid.grid_map, *[0] * (-len(grid.grid_map) % 4))
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


def _format(
    unpack: Callable[[Source], Block], size: int, table: tuple[int, ...], group: int, factor: float
) -> BlockFormat:
    name, bits = unpack.__name__.upper(), (len(table) - 1).bit_length()
    return BlockFormat(name, 256, size, unpack, bits, 0, table, group, 8, factor=factor)


GRID_FORMATS = (
    _format(iq1_s, 50, _EIGHTHS, group=32, factor=1 / 8),
    _format(iq1_m, 56, _EIGHTHS, group=16, factor=1 / 8),
    _format(iq2_xxs, 66, _signed(IQ2_XXS), group=32, factor=1 / 8),
    _format(iq2_xs, 74, _signed(IQ2_XS), group=16, factor=1 / 8),
    _format(iq2_s, 82, _signed(IQ2_S), group=16, factor=1 / 8),
    _format(iq3_xxs, 98, _signed(IQ3_XXS), group=32, factor=1 / 4),
    _format(iq3_s, 110, _signed(IQ3_S), group=32, factor=1),
)
