"""Heads on their way into attention and out of it: QK norm, RoPE, and the KV cache's basis.

A warp takes one head of one row. The grid is (row, head).
"""

from dataclasses import dataclass

from stretto.backends.cuda.kernels.outputs import Output
from stretto.backends.cuda.kernels.pages import Pages, position_stride
from stretto.backends.cuda.kernels.rows import Statistics
from stretto.backends.cuda.kernels.step import row_field, word
from stretto.backends.cuda.kernels.terms import Term
from stretto.backends.gpu.tables import Row, SpanField
from stretto.backends.layout.pages import KVPanel
from stretto.formats.caches import RUN, Basis
from stretto.jit.flow import when
from stretto.jit.maths import minimum
from stretto.jit.nvptx import Parameter
from stretto.jit.primitives import table, to_half, widen
from stretto.jit.simt import WARP, barrier, block_index, shared, shares
from stretto.jit.values import Pointer, Value, f16, f32, i64, select


@dataclass(frozen=True)
class Queries:
    """The queries as attention reads them: f16 [row][head][part][channel], with zeros up to a run.

    The second part is what rounding took from the first. Together they have about 22 bits.
    """

    array: Parameter
    heads: int
    size: int

    @property
    def stride(self) -> int:
        return self.size + -self.size % RUN

    def halves(self, row: Value, head: Value) -> Pointer:
        return self.array.pointer(f16) + (row * self.heads + head).to(i64) * (2 * self.stride)

    def store(self, halves: Pointer, channel: Value, value: Value) -> None:
        rounded = to_half(value)
        halves[channel] = rounded
        halves[channel + self.stride] = to_half(value - widen(rounded))


@dataclass(frozen=True)
class CacheSlots:
    """The keys or the values of each row's own slot in the f16 pages."""

    pages: Pages
    panel: KVPanel

    @property
    def heads(self) -> int:
        return self.pages.layout.heads

    @property
    def stride(self) -> int:
        return position_stride(self.panel)

    def halves(self, row: Value, head: Value) -> Pointer:
        span = row_field(row, Row.SPAN)
        index = word(span + SpanField.START) + row_field(row, Row.INDEX)
        return self.pages.halves(self.panel, self.pages.slot(span, index), head)

    def store(self, halves: Pointer, channel: Value, value: Value) -> None:
        halves[channel] = to_half(value)


@dataclass(frozen=True)
class Heads:
    """The heads of `size` values in a term, and where they go."""

    value: Term
    size: int
    norm: Statistics | None  # of each head, if the term has a norm
    basis: Basis | None
    destination: Queries | CacheSlots

    def write(self, row: Value, head: Value) -> None:
        first = head * self.size
        known = self.norm.for_norm(row, first) if self.norm else ()
        out = self.destination.halves(row, head)

        def padded_value(channel: Value) -> Value:
            value = self.value.at(row, first + minimum(channel, self.size - 1), known)
            return select(channel < self.size, value, 0.0)

        basis = self.basis
        if not basis:
            for channel in shares(self.destination.stride):
                self.destination.store(out, channel, padded_value(channel))
            return
        rotated = shared(f32, basis.width)
        for channel in shares(basis.width):
            rotated[channel] = padded_value(channel % basis.padded) * _factors(basis)[channel]
        _hadamard(rotated, basis)
        for channel in shares(basis.width):
            self.destination.store(out, channel, rotated[channel])


@dataclass(frozen=True)
class StoreHeads:
    """Writes queries, keys and values as f16. The grid has the heads of each part in turn."""

    parts: tuple[Heads, ...]

    threads = WARP

    @property
    def heads(self) -> int:
        return sum(part.destination.heads for part in self.parts)

    def trace(self) -> None:
        head = block_index(1)
        for part in self.parts:
            with when((head >= 0) & (head < part.destination.heads)):
                part.write(block_index(0), head)
            head -= part.destination.heads


@dataclass(frozen=True)
class RotateBack:
    """Takes attention's heads out of the basis in which the KV cache holds its values."""

    value: Term
    basis: Basis
    output: Output

    threads = WARP

    def trace(self) -> None:
        basis = self.basis
        row = block_index(0)
        head = block_index(1)
        rotated = shared(f32, basis.width)
        for channel in shares(basis.width):
            rotated[channel] = self.value.at(row, head * basis.width + channel)
        _hadamard(rotated, basis)
        for channel in shares(basis.size):
            value = rotated[channel] * _factors(basis)[channel]
            self.output.write(row, head * basis.size + channel, value)


def _factors(basis: Basis) -> Pointer:
    """Each channel's random sign, times the factor that keeps lengths."""
    signs = (sign for sketch in range(basis.sketches) for sign in basis.signs(sketch))
    return table(tuple(sign * basis.norm for sign in signs), f32)


def _hadamard(x: Pointer, basis: Basis) -> None:
    """The unscaled Walsh-Hadamard transform of each block, in shared memory."""
    barrier()
    for level in range(basis.block.bit_length() - 1):
        distance = 1 << level
        for pair in shares(basis.width // 2):
            low = x + (pair // distance * (2 * distance) + pair % distance)
            a, b = low[0], low[distance]
            low[0], low[distance] = a + b, a - b
        barrier()
