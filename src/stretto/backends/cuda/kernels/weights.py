"""Reading the CPU's weight panels on a GPU, and the arithmetic that all int8 matmuls share.

A thread takes four neighbouring rows of a panel, so that each word of codes is one 128-bit load.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from stretto.backends.cuda.kernels.outputs import BlockFacts
from stretto.backends.cuda.kernels.step import row_field, token_of, word
from stretto.backends.cuda.kernels.terms import Known
from stretto.backends.gpu.tables import Header, Row
from stretto.backends.layout.activations import BLOCK
from stretto.backends.layout.panels import (
    PANEL,
    QUADS,
    FloatPanels,
    IntegerPanels,
    Panels,
    Piece,
    Strip,
)
from stretto.formats.blocks import EACH_BYTE
from stretto.jit.nvptx import Parameter
from stretto.jit.primitives import fma, look_up_bytes, widen
from stretto.jit.values import Index, Pointer, Value, constant, f32, i32, i64, u32

STRIP = 4  # the rows of a panel that a thread takes
# A result is a chain of fused multiply-adds over each chunk of so many columns, and then the sum of
# the chunks in their order. Threads can share a row by chunks, and still get one thread's bits.
CHUNK = 256
FLOAT_CHUNK = 64  # Float weights are larger, so more threads share a row.

# A dot product starts from the bits of this float. They then read as the float plus the product.
_BIAS = 1.5 * 2**23
_NO_PIECE = Piece(0, 0, 0, 0)


def _picked(options: Sequence[int], index: Value) -> Value:
    """options[index], for at most eight bytes."""
    if len(set(options)) == 1:
        return constant(options[0], u32)
    packed = constant(int.from_bytes(bytes(options), "little"), i64)
    return (packed >> (index * 8).to(i64)).to(u32) & 255


@dataclass(frozen=True)
class SignedStrip(Strip):
    """A strip whose codes are signed bytes, whichever way the CPU's panels hold them."""

    flipped_bits: int = 0

    @staticmethod
    def of(
        layout: IntegerPanels, panel: Pointer, block: Value, row: Value, lanes: int = STRIP
    ) -> "SignedStrip":
        """The strip that begins at `row`, in the panel's block number `block`."""
        signed = replace(layout, signed=True)
        is_offset = signed.is_signed and not layout.is_signed and not layout.format.table
        start = panel + block * layout.block_bytes
        return SignedStrip(signed, start, row, lanes, 0x80 * EACH_BYTE if is_offset else 0)

    def quad(self, subblock: Index, quad: int) -> Value:
        return (self.codes(subblock, quad) ^ self.flipped_bits).to(i32)

    def chosen_quad(self, subblock: Index, quads: Sequence[int], choice: Value) -> Value:
        """Like `quad`, for `quads[choice]`. Threads that choose differently do not diverge."""
        layout = self.layout
        options = [layout.pieces(quad) for quad in quads]
        parts = []
        for number in range(max(map(len, options))):
            pieces = [each[number] if number < len(each) else _NO_PIECE for each in options]
            at = _picked([piece.word for piece in pieces], choice) * PANEL
            shift = _picked([piece.shift - piece.low for piece in pieces], choice)
            mask = _picked([(2**piece.width - 1) << piece.low for piece in pieces], choice)
            parts.append(self._words(subblock).load(at, self.lanes) >> shift & mask * EACH_BYTE)
        codes: Value = reduce(or_, parts)
        if layout.format.table:
            zero = layout.activations.zero
            codes = look_up_bytes([level + zero for level in layout.format.table], codes)
        return (codes ^ self.flipped_bits).to(i32)


def dot_start(layout: IntegerPanels, facts: BlockFacts, group: int) -> Value:
    """The integer from which a group's dot product starts. It cancels the weights' zero point."""
    zero = replace(layout, signed=True).activations.zero
    return constant(_BIAS, f32).view(i32) - facts.sum_of(group, layout.format.group) * zero


def add_group(
    layout: IntegerPanels,
    sums: Value,
    dots: Value,  # which began at `dot_start`
    factors: Sequence[Value],  # the weights' scales, and any minima
    facts: BlockFacts,
    group: int,
) -> Value:
    """Add one group's terms to the sums of a strip and one row of activations."""
    # The bias times the scale is exact, so this rounds the dot product times the scale just once.
    # It saves a conversion, which most GPUs do at a fraction of the rate.
    scaled = fma(dots.view(f32), facts.scale, facts.scale * -_BIAS)
    return add_scaled_group(layout, sums, scaled, factors, facts, group)


def add_scaled_group(
    layout: IntegerPanels,
    sums: Value,
    scaled: Value,  # the dot products times the activations' scale
    factors: Sequence[Value],
    facts: BlockFacts,
    group: int,
) -> Value:
    sums = fma(scaled, factors[0], sums)
    if layout.format.has_minimum:
        scaled_sum = facts.sum_of(group, layout.format.group).to(f32) * facts.scale
        sums = fma(factors[1], scaled_sum, sums)
    return sums


@dataclass(frozen=True)
class TokenIds:
    """Each row looks up its token."""

    sampled_tokens: Parameter

    def of(self, row: Value, head: Value) -> Value:
        return token_of(row, self.sampled_tokens)


@dataclass(frozen=True)
class PositionIds:
    """Each row looks up its position."""

    def of(self, row: Value, head: Value) -> Value:
        return row_field(row, Row.POSITION)


@dataclass(frozen=True)
class ListedIds:
    """The step's table lists the ids, behind those of `earlier_heads` heads of other embeddings."""

    heads: int
    earlier_heads: int

    def of(self, row: Value, head: Value) -> Value:
        first = word(Header.IDS_AT) + word(Header.ROWS) * self.earlier_heads
        return word(first + row * self.heads + head)


@dataclass(frozen=True)
class Embedded:
    """The term of an embedding look-up. It reads panels, so a tied table is held only once."""

    table: Parameter
    panels: Panels
    columns: int
    ids: TokenIds | PositionIds | ListedIds

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        panels = self.panels
        id = self.ids.of(row, column // self.columns)
        column %= self.columns
        panel = self.table.pointer() + (id // PANEL).to(i64) * panels.panel_bytes(self.columns)
        if isinstance(panels, FloatPanels):
            return widen(panel.cast(panels.type)[column * PANEL + id % PANEL])

        format = panels.format
        strip = SignedStrip.of(panels, panel, column // format.length, id % PANEL, lanes=1)
        in_block = column % format.length
        codes = strip.chosen_quad(in_block // BLOCK, range(QUADS), column % BLOCK // 4)
        level = (codes << 24 - column % 4 * 8 >> 24) - strip.layout.activations.zero
        scale, *minima = strip.factors()(in_block // format.group)
        value = scale * level.to(f32)
        return value + minima[0] if minima else value
