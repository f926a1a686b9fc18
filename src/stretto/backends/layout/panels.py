"""How weights lie in memory: in panels of 32 rows, with one lane of a vector for each row.

A row of a weight matrix is one output feature. With the rows side by side in a vector's lanes, a
matmul needs no horizontal sum, and reads its panel once from front to back. Repacking a file's
blocks into panels loses nothing, and takes about as many bytes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.backends.layout.activations import BLOCK, FLOATS, FloatRows, Int8Rows
from stretto.formats.blocks import (
    EACH_BYTE,
    SUBSCALE_BIAS,
    SUBSCALE_SHIFT,
    Block,
    BlockFormat,
    FloatFormat,
    WeightFormat,
)
from stretto.formats.model_file import Stack, Tensor
from stretto.jit.primitives import (
    CACHE_LINE,
    load_widened,
    look_up_bytes,
    wants_signed_bytes,
    widen,
)
from stretto.jit.targets import Target
from stretto.jit.values import Index, Pointer, Type, Value, bf16, f16, f32, i8, u8, u16, u32

PANEL = BLOCK  # rows in a panel, so that one panel yields one block of the result
QUADS = BLOCK // 4  # in a row of a sub-block; a quad is the four codes of one dot instruction
FLOAT_TYPES = {"f32": f32, "f16": f16, "bf16": bf16}

# From the number of a group within its block to [scale], or [scale, minimum], of each row.
Factors: TypeAlias = Callable[[Index], list[Value]]


@dataclass(frozen=True)
class FloatPanels:
    """Panels of [column][row], in the file's own float type."""

    format: FloatFormat

    @property
    def type(self) -> Type:
        return FLOAT_TYPES[self.format.kind]

    @property
    def activations(self) -> FloatRows:
        """The layout of the rows that multiply these weights."""
        return FLOATS

    def panel_bytes(self, columns: int) -> int:
        return columns * PANEL * self.format.size


class Piece(NamedTuple):
    """Where some bits of a quad's codes lie."""

    word: int
    shift: int  # within each of its bytes
    low: int  # the code's bit that comes first
    width: int


@dataclass(frozen=True)
class IntegerPanels:
    """Panels of a quantised format. Each of its blocks is a header and then some sub-blocks.

    A sub-block has the codes of 32 columns, so Q4_0 has one in a block and Q4_K has eight.

    header:    scale[row], minimum[row], subscale[group][row], subminimum[group][row]
    sub-block: word[bits][row]. A quad is four consecutive codes of one row, one in each byte of a
               word. Quads of narrow codes share their words.
    """

    format: BlockFormat
    signed: bool  # whether the target multiplies 8-bit codes as signed

    @property
    def dot_bits(self) -> int:
        """The width of the codes that are multiplied, after any look-up table."""
        table = self.format.table
        return (max(table) - min(table)).bit_length() if table else self.format.bits

    @property
    def is_signed(self) -> bool:
        """Whether the codes are multiplied as signed bytes, and so need no zero point."""
        return self.signed and self.dot_bits == 8

    @property
    def activations(self) -> Int8Rows:
        """The layout of the rows that multiply these weights."""
        if self.is_signed:
            zero = 0
        elif self.format.table:
            zero = -min(self.format.table)
        else:
            zero = self.format.zero
        return Int8Rows(self.format.group, zero, self.format.has_minimum)

    @property
    def subblocks(self) -> int:
        return self.format.length // BLOCK

    @property
    def subblock_bytes(self) -> int:
        return self.format.bits * u32.size * PANEL

    @property
    def factor_count(self) -> int:
        """A block or a group has a scale, and in some formats a minimum too."""
        return 2 if self.format.has_minimum else 1

    @property
    def factor_bytes(self) -> int:
        """The size of one row's scale and minimum together. A matrix scale is in every block."""
        return self.factor_count * FLOAT_TYPES[self.format.scale_kind].size

    @property
    def bytes_per_group(self) -> int:
        """The size of one row's subscale and subminimum together."""
        return self.factor_count * self.format.subscale_bits // 8

    @property
    def header_bytes(self) -> int:
        groups = self.subblocks * self.activations.groups
        return (self.factor_bytes + self.bytes_per_group * groups) * PANEL

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.subblocks * self.subblock_bytes

    def panel_bytes(self, columns: int) -> int:
        return columns // self.format.length * self.block_bytes

    def pieces(self, quad: int) -> list[Piece]:
        """Where a quad lies in its sub-block.

        Each byte holds as many whole codes as fit. The last quads share the bits left over.
        """
        bits = self.format.bits
        codes_per_byte = 8 // bits
        whole_quads = codes_per_byte * bits
        if quad < whole_quads:
            return [Piece(quad // codes_per_byte, quad % codes_per_byte * bits, 0, bits)]
        spare_bits = 8 % bits
        first_bit = (quad - whole_quads) * bits
        pieces = []
        low = 0
        while low < bits:
            word, taken = divmod(first_bit + low, spare_bits)
            width = min(spare_bits - taken, bits - low)
            pieces.append(Piece(word, 8 - spare_bits + taken, low, width))
            low += width
        return pieces


@dataclass(frozen=True)
class Strip:
    """Emits the reads and writes of `lanes` neighbouring rows of one block of an integer panel."""

    layout: IntegerPanels
    block: Pointer
    row: Index  # the first, within the panel
    lanes: int

    def _block_factors(self, type: Type) -> Pointer:
        return self.block.cast(type) + self.row

    def _group_factors(self, group: Index) -> Pointer:
        layout = self.layout
        first = self.block + self.row
        return first + (layout.factor_bytes + group * layout.bytes_per_group) * PANEL

    def _words(self, subblock: Index) -> Pointer:
        start = self.layout.header_bytes + subblock * self.layout.subblock_bytes
        return (self.block + start).cast(u32) + self.row

    def store(self, block: Block) -> None:
        """Write the strip from a block of the file, whose fields have a lane for each row."""
        layout = self.layout
        format = layout.format
        scale_type = u32 if format.scale_kind == "f32" else u16
        self._block_factors(scale_type)[0] = block.scale.to(scale_type)
        if format.has_minimum:
            self._block_factors(u16)[PANEL] = block.minimum.to(u16)
        for group, subscale in enumerate(block.subscales):
            if format.subscale_bits == 4:
                subscale = subscale | block.subminima[group] << 4
            elif format.has_minimum:
                self._group_factors(group)[PANEL] = block.subminima[group].to(u8)
            self._group_factors(group)[0] = subscale.to(u8)
        # Flipping the top bit turns a code that is offset by 128 into a signed byte.
        sign_bits = 0x80 * EACH_BYTE if layout.is_signed and not format.table else 0
        for subblock in range(layout.subblocks):
            words: dict[int, Value] = {}
            for quad in range(QUADS):
                codes = block.quads[subblock * QUADS + quad] ^ sign_bits
                for word, shift, low, width in layout.pieces(quad):
                    bits = (codes >> low & (2**width - 1) * EACH_BYTE) << shift
                    words[word] = bits | words.get(word, 0)
            for word, bits in words.items():
                self._words(subblock)[word * PANEL] = bits

    def codes(self, subblock: Index, quad: int) -> Value:
        """Four codes in each lane, as `ByteDot` takes them."""
        layout = self.layout
        pieces = []
        for word, shift, low, width in layout.pieces(quad):
            bits = self._words(subblock).load(word * PANEL, self.lanes)
            moved = bits >> (shift - low) if shift >= low else bits << (low - shift)
            pieces.append(moved & ((2**width - 1) << low) * EACH_BYTE)
        codes: Value = reduce(or_, pieces)
        if not layout.format.table:
            return codes
        zero = layout.activations.zero
        return look_up_bytes([level + zero for level in layout.format.table], codes)

    def block_factors(self) -> list[Value]:
        """The scale of the whole block, and its minimum if it has one."""
        format = self.layout.format
        stored = self._block_factors(FLOAT_TYPES[format.scale_kind])
        count = self.layout.factor_count
        both = [widen(stored.load(n * PANEL, self.lanes)) for n in range(count)]
        if format.factor != 1:
            both[0] *= format.factor
        return both

    def factors(self) -> Factors:
        """Call it before a loop over the sub-blocks, which then share the block's own factors."""
        format = self.layout.format
        if not format.subscale_bits:
            return lambda group: self.block_factors()
        shared = self.block_factors()
        if format.has_float_subscales:
            return lambda group: [shared[0] * self._float_subscale(group)]
        return lambda group: [
            factor * small.to(f32)
            for factor, small in zip(shared, self.subscales(group), strict=True)
        ]

    def _float_subscale(self, group: Index) -> Value:
        stored = load_widened(self._group_factors(group), self.lanes)
        return ((stored + SUBSCALE_BIAS) << SUBSCALE_SHIFT).view(f32)

    def subscales(self, group: Index) -> list[Value]:
        """A group's integer subscale, and its subminimum if it has one."""
        stored = self._group_factors(group)
        count = self.layout.factor_count
        if self.layout.format.subscale_bits == 8:
            return [load_widened(stored.cast(i8) + n * PANEL, self.lanes) for n in range(count)]
        nibbles = load_widened(stored, self.lanes)
        return [nibbles & 15, nibbles >> 4][:count]


Panels: TypeAlias = FloatPanels | IntegerPanels


def panels_for(format: WeightFormat, target: Target) -> Panels:
    """The layout of weights of this format for a target's kernels."""
    if isinstance(format, FloatFormat):
        return FloatPanels(format)
    return IntegerPanels(format, wants_signed_bytes(target))


def packed_size(weights: Tensor | Stack, target: Target) -> int:
    """The bytes that weights take as panels. Each matrix fills whole panels and cache lines."""
    if isinstance(weights, Stack):
        return len(weights) * packed_size(weights[0], target)
    panels = -(-weights.rows // PANEL)
    size = panels * panels_for(weights.format, target).panel_bytes(weights.columns)
    return size + -size % CACHE_LINE


def side_by_side(
    listed: Iterable[Tensor | Stack], memory: NDArray[np.uint8], target: Target
) -> Iterator[tuple[Tensor | Stack, NDArray[np.uint8]]]:
    """Deal out `memory` in order: each of the weights with the slice that holds its panels."""
    for weights in listed:
        own, memory = np.split(memory, [packed_size(weights, target)])
        yield weights, own
