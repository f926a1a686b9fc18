"""Quantised weights unpacked into scratch memory, so that many rows share the cost of unpacking.

Each code becomes a whole byte and each scale an f32. They are the very numbers that a single row
gets from the packed panel, so prefill and decode give the same bits.
"""

from dataclasses import dataclass

from stretto.backends.layout.panels import QUADS, Factors, IntegerPanels, Strip
from stretto.jit.flow import loop
from stretto.jit.module import target
from stretto.jit.primitives import ByteDot
from stretto.jit.targets import Dot
from stretto.jit.values import Index, Pointer, Type, Value, constant, f32, i8, i32, select

_MAGNITUDE_BITS = 7  # of a signed code without its sign


def _splits_signs(layout: IntegerPanels) -> bool:
    """Whether signed codes are unpacked into their magnitudes and masks of their signs.

    AVX2 multiplies only unsigned codes, and its instruction for moving a code's sign to the
    activation takes a multiplier's port. A negative code w flips its activation's bits instead, on
    any port: w x = |w| ~x + |w|. The sum of those |w| is the start value of the dot product.
    """
    return layout.is_signed and target().dot is Dot.PAIRS


def _words_per_quad(layout: IntegerPanels) -> int:
    return 2 if _splits_signs(layout) else 1


def _words_per_group(layout: IntegerPanels) -> int:
    return layout.factor_count + 1 if _splits_signs(layout) else layout.factor_count


def gains_by_unpacking(layout: IntegerPanels) -> bool:
    """Codes that are whole bytes already gain nothing, unless their signs are split off."""
    return layout.format.bits < 8 or _splits_signs(layout)


def lane_bytes(layout: IntegerPanels) -> int:
    """The unpacked size of one block of one row of the weights."""
    quad_words = QUADS * _words_per_quad(layout)
    group_words = layout.activations.groups * _words_per_group(layout)
    return i32.size * layout.subblocks * (quad_words + group_words)


@dataclass(frozen=True)
class UnpackedStrip:
    """One unpacked block of `lanes` rows. It is read through the same methods as a `Strip`.

    First come each quad's codes and any sign masks. Then come each group's factors, and any sum of
    the magnitudes of its negative codes. Each of those is a vector of `lanes` words.
    """

    layout: IntegerPanels
    block: Pointer
    lanes: int

    def _quad(self, subblock: Index, quad: int, word: int) -> Pointer:
        words = (subblock * QUADS + quad) * _words_per_quad(self.layout) + word
        return self.block.cast(i32) + words * self.lanes

    def _group(self, type: Type, group: Index, word: int) -> Pointer:
        words = group * _words_per_group(self.layout) + word
        after_quads = self._quad(self.layout.subblocks, 0, 0)
        return after_quads.cast(type) + words * self.lanes

    def fill(self, strip: Strip) -> None:
        """Unpack a strip of a panel into this one."""
        layout = self.layout
        factors = strip.factors()
        quads_per_group = layout.activations.group // 4
        for subblock in loop(layout.subblocks):
            for group in range(layout.activations.groups):
                number = subblock * layout.activations.groups + group
                for word, factor in enumerate(factors(number)):
                    self._group(f32, number, word)[0] = factor
                negatives = ByteDot(_MAGNITUDE_BITS, lambda: constant(0, i32))
                for quad in range(group * quads_per_group, (group + 1) * quads_per_group):
                    codes = strip.codes(subblock, quad).view(i8)
                    if _splits_signs(layout):
                        magnitudes = select(codes < 0, -codes, codes)
                        flips = codes >> 7  # -1 for a negative code, and otherwise 0
                        self._quad(subblock, quad, 1)[0] = flips.view(i32)
                        negatives.add(magnitudes.view(i32), flips.view(i32))
                        codes = magnitudes
                    self._quad(subblock, quad, 0)[0] = codes.view(i32)
                if _splits_signs(layout):
                    self._group(i32, number, layout.factor_count)[0] = -negatives.total()

    def codes(self, subblock: Index, quad: int) -> Value:
        return self._quad(subblock, quad, 0).load(0, self.lanes)

    def dot(self, subblock: Index, group: int, record: Pointer) -> ByteDot:
        layout = self.layout
        if not _splits_signs(layout):
            return ByteDot(layout.dot_bits, lambda: layout.activations.zero_term(record, group))
        start = self._group(i32, subblock * layout.activations.groups + group, layout.factor_count)
        return ByteDot(_MAGNITUDE_BITS, lambda: start.load(0, self.lanes))

    def flips(self, subblock: Index, quad: int) -> Value | int:
        if not _splits_signs(self.layout):
            return 0
        return self._quad(subblock, quad, 1).load(0, self.lanes)

    def factors(self) -> Factors:
        words = range(self.layout.factor_count)
        return lambda group: [self._group(f32, group, word).load(0, self.lanes) for word in words]
