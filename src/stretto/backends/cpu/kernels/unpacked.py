"""Panels written out in full, so that many rows of activations share the cost of unpacking.

They get the very numbers that a single row gets from the packed panel.
"""

from dataclasses import dataclass

from stretto.backends.layout.panels import QUADS, Factors, IntegerPanels, Strip
from stretto.jit.flow import loop
from stretto.jit.module import target
from stretto.jit.primitives import ByteDot
from stretto.jit.targets import Dot
from stretto.jit.values import Index, Pointer, Type, Value, constant, f32, i8, i32, select


def _parts_signs(layout: IntegerPanels) -> bool:
    """AVX2 multiplies sizes, and its instruction for moving signs takes a multiplier's port.

    A negative code w flips its activation's bits instead, on any port: w x = |w| ~x + |w|.
    """
    return layout.is_signed and target().dot is Dot.PAIRS


def _words(layout: IntegerPanels) -> tuple[int, int]:
    """Of a quad, and of a group."""
    return 1 + _parts_signs(layout), layout.factor_count + _parts_signs(layout)


def lane_bytes(layout: IntegerPanels) -> int:
    """Of one block; 0 if there is nothing to gain."""
    (quad, group), gains = _words(layout), layout.format.bits < 8 or _parts_signs(layout)
    return 4 * layout.subblocks * (QUADS * quad + layout.activations.groups * group) * gains


@dataclass(frozen=True)
class UnpackedStrip:
    """Each quad's codes and any flips; then each group's factors, and any sum of flipped sizes."""

    layout: IntegerPanels
    block: Pointer
    lanes: int

    def _quad(self, part: Index, quad: int, which: int) -> Pointer:
        words = (part * QUADS + quad) * _words(self.layout)[0] + which
        return self.block.cast(i32) + words * self.lanes

    def _group(self, type: Type, group: Index, which: int) -> Pointer:
        words = group * _words(self.layout)[1] + which
        return self._quad(self.layout.subblocks, 0, 0).cast(type) + words * self.lanes

    def fill(self, strip: Strip) -> None:
        layout, factors, quads = self.layout, strip.factors(), self.layout.activations.group // 4
        for part in loop(layout.subblocks):
            for group in range(layout.activations.groups):
                number = part * layout.activations.groups + group
                for which, factor in enumerate(factors(number)):
                    self._group(f32, number, which)[0] = factor
                flipped = ByteDot(7, lambda: constant(0, i32))
                for quad in range(group * quads, (group + 1) * quads):
                    codes = strip.codes(part, quad).view(i8)
                    if _parts_signs(layout):
                        codes, flips = select(codes < 0, -codes, codes), codes >> 7
                        self._quad(part, quad, 1)[0] = flips.view(i32)
                        flipped.add(codes.view(i32), flips.view(i32))
                    self._quad(part, quad, 0)[0] = codes.view(i32)
                if _parts_signs(layout):
                    self._group(i32, number, layout.factor_count)[0] = -flipped.total()

    def codes(self, part: Index, quad: int) -> Value:
        return self._quad(part, quad, 0).load(0, self.lanes)

    def dot(self, part: Index, group: int, record: Pointer) -> ByteDot:
        layout = self.layout
        if not _parts_signs(layout):
            return ByteDot(layout.dot_bits, lambda: layout.activations.zero_term(record, group))
        flipped = self._group(i32, part * layout.activations.groups + group, layout.factor_count)
        return ByteDot(7, lambda: flipped.load(0, self.lanes))

    def flips(self, part: Index, quad: int) -> Value | int:
        return self._quad(part, quad, 1).load(0, self.lanes) if _parts_signs(self.layout) else 0

    def factors(self) -> Factors:
        halves = range(self.layout.factor_count)
        return lambda group: [self._group(f32, group, n).load(0, self.lanes) for n in halves]
