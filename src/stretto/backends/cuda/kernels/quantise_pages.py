"""Quantising full f16 pages of the KV cache, as `formats.caches.packed` defines it."""

from collections.abc import Callable
from dataclasses import dataclass

from stretto.backends.cpu.kernels.quantise_pages import (
    MAX_MEAN_CODE,
    encode_trellis,
    nearest_level,
    ratio,
    store_codes,
)
from stretto.backends.cuda.kernels.pages import OCTET, Pages, position_stride
from stretto.backends.cuda.kernels.step import page_of, word
from stretto.backends.gpu.tables import Header
from stretto.backends.layout.pages import KVPanel
from stretto.formats.caches import RUN, UNIT
from stretto.graph.step import PAGE
from stretto.jit.flow import when
from stretto.jit.maths import maximum, minimum, nearest
from stretto.jit.primitives import absolute, fma, sqrt, to_half, widen
from stretto.jit.simt import (
    WARP,
    barrier,
    block_index,
    shared,
    shares,
    steps,
    thread_index,
    warp_reduce,
)
from stretto.jit.values import Pointer, Value, Var, constant, f16, f32, i8, i64, select, u32


@dataclass(frozen=True)
class QuantisePages:
    """A warp takes one panel. The grid is (filled page, KV head, keys or values)."""

    f16_pages: Pages
    pages: Pages

    threads = WARP

    def trace(self) -> None:
        filled = word(Header.FILLED_PAGES_AT) + 2 * block_index(0)
        span, entry = word(filled), word(filled + 1)
        head = block_index(1)

        def address(pages: Pages, panel: KVPanel) -> Pointer:
            return pages.panel(panel, page_of(span, pages.kind, entry), head)

        for number, panel in enumerate(self.pages.panels):
            with when(block_index(2).equals(number)):
                source = address(self.f16_pages, panel).cast(f16)
                out = address(self.pages, panel)
                if panel.format.is_float:  # Only the other of keys and values is quantised.
                    for octet in shares(PAGE * position_stride(panel) // OCTET):
                        out.cast(f16)[octet * OCTET] = source.load(octet * OCTET, OCTET)
                else:
                    _Quantiser(panel, source, out).quantise()


class _Quantiser:
    """Quantises one panel, a run of 32 channels at a time.

    A thread measures and scales the position of its number. It then encodes that lane of the
    panel, which for values is a channel.
    """

    def __init__(self, panel: KVPanel, source: Pointer, out: Pointer) -> None:
        self._panel = panel
        self._source = source
        self._out = out
        self._square = shared(f32, RUN * PAGE)  # the run's scaled values, and then their levels
        self._codes = shared(u32, RUN * PAGE)
        self._means = shared(f32, panel.size) if panel.has_means else None

    def _own(self, channel: Value) -> Value:
        """A channel of this thread's position, without any mean."""
        value = widen(self._source[thread_index() * self._panel.size + channel])
        return value - self._means[channel] if self._means else value

    def _in_square(self, channel: Value) -> Pointer:
        """The place of a run's channel of this thread's position."""
        if self._panel.is_keys:
            return self._square + (channel * PAGE + thread_index())
        return self._square + (thread_index() * RUN + channel)

    def quantise(self) -> None:
        panel = self._panel
        format = panel.format
        position = thread_index()
        if self._means:
            self._find_means(self._means)
        if not format.spread:  # A scale for each run puts the run's peak at the lowest level.
            for run in steps(0, panel.runs):
                peak = Var(constant(0, f32))
                for channel in steps(run * RUN, run * RUN + RUN):
                    value = self._own(channel)
                    peak.set(select(absolute(value) > absolute(peak), value, peak))
                scale = to_half(-peak)
                panel.scales(self._out, run)[position] = scale
                self._encode(run, ratio(UNIT, widen(scale)))
            return

        # One scale for each position gives its levels the head's length.
        squares = Var(constant(0, f32))
        _add_squares(squares, panel.size, self._own)
        rms = sqrt(squares * (1 / panel.size))
        squares.set(0.0)
        for run in steps(0, panel.runs):
            self._encode(run, ratio(format.spread, rms))
            _add_squares(squares, RUN, lambda channel: self._in_square(channel)[0])
        length = sqrt(squares * (1 / panel.size))
        panel.scales(self._out, 0)[position] = to_half(rms / length * (UNIT * format.gain))

    def _find_means(self, means: Pointer) -> None:
        """Store each channel's mean over the page as a byte, and keep what that reads as."""
        size = self._panel.size
        scale_out, codes_out = self._panel.means(self._out)
        peak = Var(constant(0, f32))
        for channel in shares(size):
            total = Var(constant(0, f32))
            for position in steps(0, PAGE):
                total += widen(self._source[position * size + channel])
            means[channel] = total * (1 / PAGE)
            peak.set(maximum(peak, absolute(means[channel])))
        scale = to_half(warp_reduce(peak.get(), maximum) * (UNIT / MAX_MEAN_CODE))
        with when(thread_index().equals(0)):
            scale_out[0] = scale
        step = widen(scale) * (1 / UNIT)
        for channel in shares(size):
            in_steps = ratio(means[channel], step)
            code = nearest(minimum(maximum(in_steps, -MAX_MEAN_CODE), MAX_MEAN_CODE))
            codes_out[channel] = code.to(i8)
            means[channel] = code.to(f32) * step
        barrier()

    def _encode(self, run: Value, factor: Value) -> None:
        """Scale this thread's position by `factor`, store the run's codes, and keep its levels."""
        format = self._panel.format
        lane = thread_index()
        for channel in steps(0, RUN):
            self._in_square(channel)[0] = self._own(run * RUN + channel) * factor
        barrier()
        values = self._square + lane
        codes = self._codes + lane
        if format.is_trellis:
            encode_trellis(format, values, codes, 1)
        else:
            for at in steps(0, RUN * PAGE, PAGE):
                codes[at], values[at] = nearest_level(format.levels, values[at])
        store_codes(self._panel, self._codes, self._out, run.to(i64), lane, 1)
        barrier()


def _add_squares(total: Var, count: int, value_at: Callable[[Value], Value]) -> None:
    for index in steps(0, count):
        value = value_at(index)
        total.set(fma(value, value, total))
