"""Quantised weights unpacked into scratch memory, so that many rows share the cost of unpacking.

Each code becomes a whole byte and each scale an f32. They yield the very integers and factors that
a single row gets from the packed panel, so prefill and decode give the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stretto.backends.cpu.kernels.prefetching import Prefetcher
from stretto.backends.cpu.kernels.subblocks import Subblock, quads_of, spans
from stretto.backends.layout.panels import QUADS, IntegerPanels
from stretto.formats.blocks import EACH_BYTE
from stretto.jit.matrix_units import RowPairDot
from stretto.jit.module import target
from stretto.jit.primitives import ByteDot, keep_order
from stretto.jit.targets import Dot, MatrixUnit
from stretto.jit.values import Pointer, Value, constant, f32, i8, i32, select

_MAGNITUDE_BITS = 7  # of a signed code without its sign


def _splits_signs(layout: IntegerPanels) -> bool:
    """Whether signed codes are unpacked into their magnitudes and masks of their signs.

    AVX2 multiplies only unsigned codes, and its instruction for moving a code's sign to the
    activation takes a multiplier's port. A negative code w flips its activation's bits instead, on
    any port: w x = |w| ~x + |w|. The sum of those |w| is the start value of the dot product.
    """
    return layout.is_signed and target().dot is Dot.PAIRS


def _premultiplies(layout: IntegerPanels) -> bool:
    """Whether each code is multiplied by its subscale, so that a span is one dot product.

    It pays only where a whole byte costs no more to multiply than a narrow code.
    """
    return bool(layout.format.small_subscales) and target().dot in (Dot.VNNI, Dot.SIGNED)


def _product_offset(layout: IntegerPanels) -> int:
    """What makes every product of a subscale with a code minus its zero point non-negative."""
    format = layout.format
    assert format.small_subscales
    levels = (-format.zero, 2**format.bits - 1 - format.zero)
    return -min(level * subscale for level in levels for subscale in format.small_subscales)


def _product_sign_bit(layout: IntegerPanels) -> int:
    """What is taken from those products again, if they may pass 127 and bytes are signed."""
    return 0x80 if layout.signed and _product_offset(layout) else 0


def gains_by_unpacking(layout: IntegerPanels) -> bool:
    """Codes that are whole bytes already gain nothing, unless they must be rearranged."""
    return layout.format.bits < 8 or _splits_signs(layout) or target().matrix_unit is not None


def _words(layout: IntegerPanels) -> list[tuple[str, int]]:
    """The words of one lane of an unpacked sub-block, in order: each one's name and number."""
    groups = range(layout.activations.groups)
    quad_names = ("codes", "flips") if _splits_signs(layout) else ("codes",)
    words = [(name, quad) for quad in range(QUADS) for name in quad_names]
    words += [("scale", span.start) for span in spans(layout)]
    if layout.format.has_minimum:
        words += [("minimum", group) for group in groups]
    if layout.format.small_subscales and not _premultiplies(layout):
        words += [("subscale", group) for group in groups]
    if _splits_signs(layout):
        words += [("start", group) for group in groups]
    return words


def unpacked_lane_bytes(layout: IntegerPanels) -> int:
    """The unpacked size of one sub-block of one row of the weights."""
    return i32.size * len(_words(layout))


@dataclass
class UnpackedSubblock(Subblock):
    """One unpacked sub-block of `lanes` rows. Each of its `_words` is a vector of `lanes`."""

    layout: IntegerPanels
    start: Pointer
    lanes: int

    def address(self, name: str, number: int) -> Pointer:
        """Where one of its vectors lies."""
        type = f32 if name in ("scale", "minimum") else i32
        return self.start.cast(type) + _words(self.layout).index((name, number)) * self.lanes

    def _load(self, name: str, number: int) -> Value:
        return self.address(name, number).load(0, self.lanes)

    def fill(self, packed: Subblock) -> None:
        """Unpack a sub-block of a panel into this one."""
        layout = self.layout
        for span in spans(layout):
            scale, minima = packed.factors(span)
            self.address("scale", span.start)[0] = scale
            for group, minimum in enumerate(minima, span.start):
                self.address("minimum", group)[0] = minimum
        for group in range(layout.activations.groups):
            quads = quads_of(layout, range(group, group + 1))
            codes = {quad: packed.codes(quad).view(i32) for quad in quads}
            if _premultiplies(layout):
                subscale = packed.subscale(group)
                codes = {quad: self._premultiply(each, subscale) for quad, each in codes.items()}
            elif layout.format.small_subscales:
                self.address("subscale", group)[0] = packed.subscale(group)
            if _splits_signs(layout):
                self._store_split(group, codes)
            elif target().matrix_unit is MatrixUnit.I8MM:
                for quad in quads[::2]:  # It takes eight codes of each lane at a time.
                    self.address("codes", quad)[0] = codes[quad].interleave(codes[quad + 1])
            else:
                for quad, each in codes.items():
                    self.address("codes", quad)[0] = each

    def _premultiply(self, codes: Value, subscale: Value) -> Value:
        """Each byte ends within 0 to 255, so one 32-bit multiplication does all four."""
        layout = self.layout
        offset = _product_offset(layout) - layout.format.zero * subscale
        return (codes * subscale + offset * EACH_BYTE) ^ _product_sign_bit(layout) * EACH_BYTE

    def _store_split(self, group: int, codes: dict[int, Value]) -> None:
        negatives = ByteDot(_MAGNITUDE_BITS, lambda: constant(0, i32))
        for quad, each in codes.items():
            signed = each.view(i8)
            magnitudes = select(signed < 0, -signed, signed).view(i32)
            flips = (signed >> 7).view(i32)  # -1 for a negative code, and otherwise 0
            self.address("codes", quad)[0] = magnitudes
            self.address("flips", quad)[0] = flips
            negatives.add(magnitudes, flips)
        self.address("start", group)[0] = -negatives.total()

    def codes(self, quad: int) -> Value:
        return self._load("codes", quad)

    def subscale(self, group: int) -> Value:
        return self._load("subscale", group)

    def factors(self, span: range) -> tuple[Value, list[Value]]:
        groups = span if self.layout.format.has_minimum else ()
        return self._load("scale", span.start), [self._load("minimum", group) for group in groups]

    def flips(self, quad: int) -> Value | int:
        return self._load("flips", quad) if _splits_signs(self.layout) else 0

    def start_value(self, groups: range, record: Pointer) -> Value:
        """The value from which the dot product of some groups starts."""
        layout = self.layout
        if _splits_signs(layout):
            return self._load("start", groups.start)
        first, *others = (layout.activations.zero_term(record, group) for group in groups)
        if not _premultiplies(layout) or not layout.format.zero:
            return first
        # A zero term is -zero * sum(x), and the products' zero point is a multiple of that zero.
        zero = _product_offset(layout) - _product_sign_bit(layout)
        multiple, remainder = divmod(zero, layout.format.zero)
        assert not remainder
        return sum(others, first) * multiple

    def new_dot(self, groups: range, record: Pointer) -> ByteDot:
        bits = _MAGNITUDE_BITS if _splits_signs(self.layout) else self.layout.dot_bits
        return ByteDot(bits, lambda: self.start_value(groups, record))

    def integers(
        self, span: range, records: Sequence[Pointer], prefetcher: Prefetcher
    ) -> list[Value]:
        if target().matrix_unit is MatrixUnit.I8MM:
            return self._integers_by_row_pairs(span, records, prefetcher)
        if _premultiplies(self.layout):
            return [dot.total() for dot in self.dots(span, records, prefetcher)]
        return super().integers(span, records, prefetcher)

    def _integers_by_row_pairs(
        self, span: range, records: Sequence[Pointer], prefetcher: Prefetcher
    ) -> list[Value]:
        """With Arm's i8mm. An odd last row is paired with itself."""
        pairs = list(zip(records[::2], [*records[1::2], records[-1]], strict=False))
        dots = [
            RowPairDot(self.lanes, self.start_value(span, first), self.start_value(span, second))
            for first, second in pairs
        ]
        for quad in quads_of(self.layout, span)[::2]:
            prefetcher.advance(quad // 2, QUADS // 2)
            codes = self.address("codes", quad).load(0, 2 * self.lanes)
            for dot, (first, second) in zip(dots, pairs, strict=True):
                dot.add(codes, first.cast(i32).load(quad, 2), second.cast(i32).load(quad, 2))
        keep_order()
        return [total for dot in dots for total in dot.totals()][: len(records)]
