"""How weights lie in memory: in panels of 32 rows, with one lane of a vector for each row.

A product then needs no horizontal sum, and reads its panel once from front to back.
"""

from dataclasses import dataclass
from typing import TypeAlias

from stretto.backends.cpu.forms import BLOCK, FLOATS, Bytes, Floats
from stretto.formats.blocks import EACH_BYTE, Block, BlockFormat, FloatFormat, WeightFormat
from stretto.jit.primitives import look_up_bytes, wants_signed_bytes, widen
from stretto.jit.targets import Target
from stretto.jit.values import Index, Pointer, Type, Value, bf16, f16, f32, i8, u8, u16, u32

PANEL = BLOCK  # so that one panel yields one block of the result
QUADS = BLOCK // 4
FLOAT_TYPES = {"f32": f32, "f16": f16, "bf16": bf16}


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


@dataclass(frozen=True)
class IntegerPanels:
    """For each of the format's blocks, a header of scales and then one part for 32 columns.

    header: scale[row], minimum[row], subscale[group][row], subminimum[group][row]
    part:   word[bits][row]. A word holds four consecutive codes of one row, a byte each. Narrow
            codes are cut into planes of 4, 2 or 1 bits, and several quads share a plane's word.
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

    def planes(self, quad: int) -> list[tuple[int, int, int, int]]:
        """Where a quad's bits lie: (word, shift in its bytes, lowest bit of the code, width)."""
        places, low = [], 0
        for width in (8, 4, 2, 1):
            if self.format.bits & width:
                places.append((low + quad * width // 8, quad * width % 8, low, width))
                low += width
        return places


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
                for word, shift, low, width in layout.planes(quad):
                    bits = (codes >> low & (2**width - 1) * EACH_BYTE) << shift
                    words[word] = bits | words.get(word, 0)
            for word, bits in words.items():
                self._words(part)[word * PANEL] = bits

    def codes(self, part: Index, quad: int) -> Value:
        """Four codes in each lane, as `ByteDot` takes them."""
        layout, pieces = self.layout, []
        for word, shift, low, width in layout.planes(quad):
            bits = self._words(part).load(word * PANEL, self.lanes)
            moved = bits >> shift - low if shift >= low else bits << low - shift
            pieces.append(moved & ((2**width - 1) << low) * EACH_BYTE)
        codes: Value = pieces[0] if len(pieces) == 1 else pieces[0] | pieces[1]
        if not layout.format.table:
            return codes
        return look_up_bytes([level + layout.form.zero for level in layout.format.table], codes)

    def scale(self, group: Index) -> Value:
        """Of one of the block's groups."""
        format = self.layout.format
        scale = widen(self._halves(FLOAT_TYPES[format.scale_kind]).load(0, self.lanes))
        return self._times_small(scale if format.factor == 1 else scale * format.factor, group, 0)

    def minimum(self, group: Index) -> Value:
        return self._times_small(widen(self._halves(f16).load(PANEL, self.lanes)), group, 1)

    def _times_small(self, whole: Value, group: Index, which: int) -> Value:
        bits = self.layout.format.subscale_bits
        if bits == 4:
            return whole * (self._group(group).load(0, self.lanes).to(u32) >> 4 * which & 15).to(
                f32
            )
        if bits == 8:
            return whole * self._group(group).cast(i8).load(which * PANEL, self.lanes).to(f32)
        return whole


@dataclass(frozen=True)
class OpenStrip:
    """What a `Strip` yields, written out in full: word[quad][row], then f32 scales and minima.

    Many rows of activations then share the cost of unpacking, and get the very same numbers.
    """

    layout: IntegerPanels
    block: Pointer
    row: Index
    lanes: int

    @staticmethod
    def block_bytes(layout: IntegerPanels) -> int:
        return layout.parts * (QUADS + layout.form.groups * layout.halves) * PANEL * 4

    def _vector(self, type: Type, number: Index) -> Pointer:
        return self.block.cast(type) + self.row + number * PANEL

    def _factor(self, group: Index, which: int) -> Pointer:
        return self._vector(f32, self.layout.parts * QUADS + group * self.layout.halves + which)

    def fill(self, part: Index, strip: Strip) -> None:
        for quad in range(QUADS):
            self._vector(u32, part * QUADS + quad)[0] = strip.codes(part, quad)
        for group in (part * self.layout.form.groups + n for n in range(self.layout.form.groups)):
            self._factor(group, 0)[0] = strip.scale(group)
            if self.layout.format.has_minimum:
                self._factor(group, 1)[0] = strip.minimum(group)

    def codes(self, part: Index, quad: int) -> Value:
        return self._vector(u32, part * QUADS + quad).load(0, self.lanes)

    def scale(self, group: Index) -> Value:
        return self._factor(group, 0).load(0, self.lanes)

    def minimum(self, group: Index) -> Value:
        return self._factor(group, 1).load(0, self.lanes)


Panels: TypeAlias = FloatPanels | IntegerPanels


def panels_for(format: WeightFormat, target: Target) -> Panels:
    if isinstance(format, FloatFormat):
        return FloatPanels(format)
    return IntegerPanels(format, wants_signed_bytes(target))
