"""The arithmetic of a quantised matmul, for one sub-block: 32 input features of a strip of lanes.

A weight is `scale * (code - zero) + minimum`, and an activation is `x_scale * x`. So a group adds

    scale * x_scale * (code . x - zero * sum(x))  +  minimum * x_scale * sum(x)

to a row's f32 sum. The dot product is an exact integer, and both terms with `sum(x)` were computed
when the activations were quantised.

A span is the groups whose dot products are converted to f32 together. It is usually one group.
Q2_K and Q3_K have small integer subscales, so their two groups are weighed and added as integers,
and form one span. However a target computes a span's integer, the f32 operations are the same.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from stretto.backends.cpu.kernels.prefetching import Prefetcher
from stretto.backends.layout.panels import QUADS, IntegerPanels, Strip
from stretto.jit.primitives import ByteDot, fma, keep_order
from stretto.jit.values import Index, Pointer, Value, Var, f32, i32


def spans(layout: IntegerPanels) -> list[range]:
    """The numbers of the groups in each span of a sub-block."""
    groups = layout.activations.groups
    if layout.format.small_subscales:
        return [range(groups)]
    return [range(group, group + 1) for group in range(groups)]


def quads_of(layout: IntegerPanels, groups: range) -> range:
    """The numbers of the quads in some consecutive groups of a sub-block."""
    quads_per_group = layout.activations.group // 4
    return range(groups.start * quads_per_group, groups.stop * quads_per_group)


class Subblock(ABC):
    """Emits the reads of one sub-block of a strip. Every value has a lane for each of its rows."""

    layout: IntegerPanels

    @abstractmethod
    def codes(self, quad: int) -> Value:
        """Four codes in each lane, as `ByteDot` takes them."""

    @abstractmethod
    def subscale(self, group: int) -> Value:
        """The integer that weighs a group within a span of several."""

    @abstractmethod
    def factors(self, span: range) -> tuple[Value, list[Value]]:
        """What multiplies a span's integer, and each group's minimum if the format has any."""

    def flips(self, quad: int) -> Value | int:
        """The bits to flip in the activations before they meet a quad."""
        return 0

    def new_dot(self, groups: range, record: Pointer) -> ByteDot:
        """A dot product of some groups with the block of activations at `record`, at its start."""
        layout = self.layout
        return ByteDot(layout.dot_bits, lambda: layout.activations.zero_term(record, groups.start))

    def integers(
        self, span: range, records: Sequence[Pointer], prefetcher: Prefetcher
    ) -> list[Value]:
        """A span's exact integer for each row of activations."""
        if len(span) == 1:
            return [dot.total() for dot in self.dots(span, records, prefetcher)]
        weighed = []
        for group in span:
            dots = self.dots(range(group, group + 1), records, prefetcher)
            subscale = self.subscale(group)
            weighed.append([dot.total_times(subscale) for dot in dots])
        return [first + second for first, second in zip(*weighed, strict=True)]

    def dots(
        self, groups: range, records: Sequence[Pointer], prefetcher: Prefetcher
    ) -> list[ByteDot]:
        """For each row, the dot product of its activations with the codes of some groups."""
        dots = [self.new_dot(groups, record) for record in records]
        for quad in quads_of(self.layout, groups):
            prefetcher.advance(quad, QUADS)
            codes = self.codes(quad)
            flips = self.flips(quad)
            for dot, record in zip(dots, records, strict=True):
                dot.add(codes, record.cast(i32)[quad] ^ flips)
        keep_order()  # The scales are loaded only after the dot products, to save registers.
        return dots


def add_subblock(
    sums: Sequence[Var], records: Sequence[Pointer], subblock: Subblock, prefetcher: Prefetcher
) -> None:
    """Add a sub-block's terms to each row's sums. `records` are the rows' blocks of activations."""
    for span in spans(subblock.layout):
        integers = subblock.integers(span, records, prefetcher)
        factors = SpanFactors(subblock, span)
        for total, integer, record in zip(sums, integers, records, strict=True):
            factors.add_terms(total, integer, record)


class SpanFactors:
    """A span's scale and minima, loaded once for all rows."""

    def __init__(self, subblock: Subblock, span: range) -> None:
        self._activations = subblock.layout.activations
        self._scale, minima = subblock.factors(span)
        self._minima = dict(enumerate(minima, span.start))

    def add_terms(self, total: Var, integer: Value, record: Pointer) -> None:
        """Add the span's terms to the sums of the row whose activations are at `record`."""
        activations = self._activations
        result = fma(integer.to(f32), self._scale * activations.scale(record)[0], total)
        for group, minimum in self._minima.items():
            result = fma(minimum, activations.scaled_sums(record)[group], result)
        total.set(result)


class PackedSubblock(Subblock):
    """A sub-block whose codes are extracted from the panel as they are used."""

    def __init__(self, strip: Strip, number: Index) -> None:
        self.layout = strip.layout
        self._strip = strip
        self._number = number

    def _in_block(self, group: int) -> Index:
        return self._number * self.layout.activations.groups + group

    def codes(self, quad: int) -> Value:
        return self._strip.codes(self._number, quad)

    def subscale(self, group: int) -> Value:
        return self._strip.subscales(self._in_block(group))[0]

    def factors(self, span: range) -> tuple[Value, list[Value]]:
        of_group = self._strip.factors()
        groups = [of_group(self._in_block(group)) for group in span]
        scale = groups[0][0] if len(span) == 1 else self._strip.block_factors()[0]
        return scale, [minimum for _, *minima in groups for minimum in minima]
