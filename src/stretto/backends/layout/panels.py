"""How weights lie in memory: in panels of 32 rows, with one lane of a vector for each row.

A product then needs no horizontal sum, and reads its panel once from front to back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple, TypeAlias

from stretto.backends.layout.activations import BLOCK, FLOATS, Bytes, Floats
from stretto.formats.blocks import EACH_BYTE, Block, BlockFormat, FloatFormat, WeightFormat
from stretto.jit.primitives import ByteDot, load_widened, look_up_bytes, wants_signed_bytes, widen
from stretto.jit.targets import Target
from stretto.jit.values import (
    Index,
    Pointer,
    Type,
    Value,
    bf16,
    f16,
    f32,
    i8,
    u8,
    u16,
    u32,
)

PANEL = BLOCK  # so that one panel yields one block of the result
QUADS = BLOCK // 4
FLOAT_TYPES = {"f32": f32, "f16": f16, "bf16": bf16}
Factors: TypeAlias = Callable[[Index], list[Value]]  # a group's scale, and its minimum if any


@dataclass(frozen=True)
class FloatPanels:
    """[column][row], in the file's own float type."""

    format: FloatFormat

    @property
    def type(self) -> Type:
        return FLOAT_TYPES[self.format.kind]

    @property
    def form(self) -> Floats:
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
    """For each of the format's blocks, a header of scales and then one part for 32 columns.

    header: scale[row], minimum[row], subscale[group][row], subminimum[group][row]
    part:   word[bits][row]. A quad is four consecutive codes of one row, one in each byte of a
            word. Quads of narrow codes share their words.
    """

    format: BlockFormat
    signed: bool  # whether the target multiplies 8-bit codes as signed

    @property
    def dot_bits(self) -> int:
        """The width of the codes that are multiplied, after any table."""
        table = self.format.table
        return (max(table) - min(table)).bit_length() if table else self.format.bits

    @property
    def is_signed(self) -> bool:
        return self.signed and self.dot_bits == 8

    @property
    def form(self) -> Bytes:
        zero = -min(self.format.table) if self.format.table else self.format.zero
        return Bytes(self.format.group, 0 if self.is_signed else zero, self.format.has_minimum)

    @property
    def parts(self) -> int:
        return self.format.length // BLOCK

    @property
    def part_bytes(self) -> int:
        return self.format.bits * 4 * PANEL

    @property
    def halves(self) -> int:
        return 1 + self.format.has_minimum

    @property
    def bytes_per_group(self) -> int:
        return self.halves * self.format.subscale_bits // 8

    @property
    def header_bytes(self) -> int:
        return (2 * self.halves + self.bytes_per_group * self.parts * self.form.groups) * PANEL

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.parts * self.part_bytes

    def panel_bytes(self, columns: int) -> int:
        return columns // self.format.length * self.block_bytes

    def pieces(self, quad: int) -> list[Piece]:
        """Each byte holds as many whole codes as fit. The last quads share the bits left over."""
        bits = self.format.bits
        whole = 8 // bits
        if quad < whole * bits:
            return [Piece(quad // whole, quad % whole * bits, 0, bits)]
        spare, first, pieces, low = 8 % bits, (quad - whole * bits) * bits, [], 0
        while low < bits:
            word, taken = divmod(first + low, spare)
            pieces.append(Piece(word, 8 - spare + taken, low, min(spare - taken, bits - low)))
            low += pieces[-1].width
        return pieces


@dataclass(frozen=True)
class Strip:
    """`lanes` neighbouring rows of one block of an integer panel."""

    layout: IntegerPanels
    block: Pointer
    row: Index
    lanes: int

    def _halves(self, type: Type) -> Pointer:
        return self.block.cast(type) + self.row

    def _group(self, group: Index) -> Pointer:
        layout = self.layout
        return self.block + self.row + (2 * layout.halves + group * layout.bytes_per_group) * PANEL

    def _words(self, part: Index) -> Pointer:
        start = self.layout.header_bytes + part * self.layout.part_bytes
        return (self.block + start).cast(u32) + self.row

    def store(self, block: Block) -> None:
        layout, format = self.layout, self.layout.format
        self._halves(u16)[0] = block.scale.to(u16)
        if format.has_minimum:
            self._halves(u16)[PANEL] = block.minimum.to(u16)
        for group, subscale in enumerate(block.subscales):
            if format.subscale_bits == 4:
                subscale = subscale | block.subminima[group] << 4
            elif format.has_minimum:
                self._group(group)[PANEL] = block.subminima[group].to(u8)
            self._group(group)[0] = subscale.to(u8)
        flip = 0x80 * EACH_BYTE if layout.is_signed and not format.table else 0
        for part in range(layout.parts):
            words: dict[int, Value] = {}
            for quad in range(QUADS):
                codes = block.quads[part * QUADS + quad] ^ flip
                for word, shift, low, width in layout.pieces(quad):
                    bits = (codes >> low & (2**width - 1) * EACH_BYTE) << shift
                    words[word] = bits | words.get(word, 0)
            for word, bits in words.items():
                self._words(part)[word * PANEL] = bits

    def codes(self, part: Index, quad: int) -> Value:
        """Four codes in each lane, as `ByteDot` takes them."""
        layout, pieces = self.layout, []
        for word, shift, low, width in layout.pieces(quad):
            bits = self._words(part).load(word * PANEL, self.lanes)
            moved = bits >> shift - low if shift >= low else bits << low - shift
            pieces.append(moved & ((2**width - 1) << low) * EACH_BYTE)
        codes: Value = reduce(or_, pieces)
        if not layout.format.table:
            return codes
        return look_up_bytes([level + layout.form.zero for level in layout.format.table], codes)

    def dot(self, part: Index, group: int, record: Pointer) -> ByteDot:
        return ByteDot(self.layout.dot_bits, lambda: self.layout.form.start(record, group))

    def flips(self, part: Index, quad: int) -> int:
        return 0

    def factors(self) -> Factors:
        """Call it before a loop over the parts, which then share the block's own factors."""
        layout, format = self.layout, self.layout.format

        def whole() -> list[Value]:
            halves = self._halves(FLOAT_TYPES[format.scale_kind])
            both = [widen(halves.load(n * PANEL, self.lanes)) for n in range(layout.halves)]
            return both if format.factor == 1 else [both[0] * format.factor, *both[1:]]

        if not format.subscale_bits:
            return lambda group: whole()
        shared = whole()
        return lambda group: [
            a * b.to(f32) for a, b in zip(shared, self._small(group), strict=True)
        ]

    def _small(self, group: Index) -> list[Value]:
        at, halves = self._group(group), range(self.layout.halves)
        if self.layout.format.subscale_bits == 8:
            return [load_widened(at.cast(i8) + n * PANEL, self.lanes) for n in halves]
        both = load_widened(at, self.lanes)
        return [both & 15, both >> 4][: len(halves)]


Panels: TypeAlias = FloatPanels | IntegerPanels


def panels_for(format: WeightFormat, target: Target) -> Panels:
    if isinstance(format, FloatFormat):
        return FloatPanels(format)
    return IntegerPanels(format, wants_signed_bytes(target))
