"""Quantising full f16 pages of the KV cache, as `formats.caches.packed` defines it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from stretto.backends.layout.pages import QUADS, KVPanel, PageLayout
from stretto.formats.caches import RUN, UNIT, CacheFormat, subset
from stretto.graph.step import PAGE
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import lane_max, lane_sum, maximum, minimum, nearest, transpose
from stretto.jit.module import target
from stretto.jit.primitives import absolute, fma, sqrt, to_half, widen
from stretto.jit.values import Index, Pointer, Value, Var, constant, f16, f32, i8, i32, select, u32

MAX_MEAN_CODE = 127
_STATES = 4  # of the trellis: its last two branches
_SUBSETS = 4  # of the levels; the last three branches choose one


@dataclass(frozen=True)
class QuantisePages:
    """A tile is one KV head of one of the (f16 page, quantised page) pairs."""

    f16_layout: PageLayout
    layout: PageLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        pair = frame.pointer("pairs", i32) + tile // self.layout.heads * 2
        head = tile % self.layout.heads
        source = self.f16_layout.head(frame.pointer("cache"), pair[0], head)
        out = self.layout.head(frame.pointer("quantised"), pair[1], head)
        panels = [(self.layout.keys, source, out)]
        if not self.layout.is_latent:
            source_values = source + self.f16_layout.values_offset
            panels.append((self.layout.values, source_values, out + self.layout.values_offset))
        for panel, floats, codes in panels:
            if panel.format.is_float:  # Only the other of keys and values is quantised.
                for at in loop(0, panel.rows * PAGE, PAGE):
                    codes.cast(f16)[at] = floats.cast(f16).load(at, PAGE)
            else:
                _Quantiser(panel, frame).quantise(floats.cast(f16), codes)


def ratio(x: float | Value, y: Value) -> Value:
    """x / y, or 0 where y is 0."""
    return select(y.equals(0.0), 0.0, x / y)


def nearest_level(levels: Sequence[int], y: Value) -> tuple[Value, Value]:
    """The code of the nearest level, and that level. With no levels, each signed byte is one."""
    if not levels:
        code = nearest(minimum(maximum(y, -UNIT), UNIT - 1))
        return code.view(u32) & 0xFF, code.to(f32)
    code = constant(0, u32)
    level = constant(levels[0], f32)
    for number, (low, high) in enumerate(pairwise(levels), 1):
        is_above = y > (low + high) / 2
        code = select(is_above, number, code)
        level = select(is_above, high, level)
    return code, level


class _Path(NamedTuple):
    """A way through the trellis, in each lane."""

    cost: Value  # its squared error
    branches: Value  # one bit for each step, the newest lowest


class _Quantiser:
    """Quantises one panel. It works on an f32 copy in scratch memory, which ends as the levels."""

    def __init__(self, panel: KVPanel, frame: Frame) -> None:
        self._panel = panel
        self._format = panel.format
        self._x = frame.scratch(f32, panel.rows * PAGE)
        self._codes = frame.scratch(u32, panel.rows * PAGE)
        self._spare = frame.scratch(f32, max(2 * RUN * PAGE, panel.size + PAGE))

    def quantise(self, source: Pointer, out: Pointer) -> None:
        panel = self._panel
        format = self._format
        for at in loop(0, panel.rows * PAGE, PAGE):
            self._x[at] = widen(source.load(at, PAGE))
        if panel.has_means:
            self._subtract_means(*panel.means(out))
        if format.spread:  # One scale for each position gives its levels the head's length.
            rms = self._rms()
            for run in loop(panel.runs):
                self._encode(run, ratio(format.spread, rms))
            panel.scales(out, 0)[0] = to_half(rms / self._rms() * (UNIT * format.gain))
        else:  # A scale for each run of a position puts the run's peak at the lowest level.
            for run in loop(panel.runs):
                peak = Var(constant(0, f32, PAGE))
                self._fold_channels(run, peak, lambda p, x: select(absolute(x) > absolute(p), x, p))
                scale = to_half(-peak)
                panel.scales(out, run)[0] = scale
                self._encode(run, ratio(UNIT, widen(scale)))
        for run in loop(panel.runs):
            store_codes(panel, self._codes + run * (RUN * PAGE), out, run, 0, PAGE)

    def _subtract_means(self, scale_out: Pointer, means_out: Pointer) -> None:
        """Store each channel's mean over the page as a byte, and subtract what that reads as."""
        x = self._x
        means = self._spare
        peak = Var(constant(0, f32, RUN))
        for channel in loop(self._panel.size):
            means[channel] = lane_sum(x.load(channel * PAGE, PAGE)) * (1 / PAGE)
        for channel in loop(0, self._panel.size, RUN):
            peak.set(maximum(peak, absolute(means.load(channel, RUN))))
        scale_out[0] = to_half(lane_max(peak.get()) * (UNIT / MAX_MEAN_CODE))
        step = widen(scale_out[0]) * (1 / UNIT)
        for channel in loop(self._panel.size):
            steps = ratio(means[channel], step)
            code = nearest(minimum(maximum(steps, -MAX_MEAN_CODE), MAX_MEAN_CODE))
            byte = code.to(i8)
            centred = x.load(channel * PAGE, PAGE) - code.to(f32) * step
            means_out[channel] = byte
            x[channel * PAGE] = centred

    def _fold_channels(self, run: Value, total: Var, add: Callable[[Value, Value], Value]) -> None:
        """Fold each position's 32 channels of a run into that position's lane of `total`."""
        square = self._x + run * (RUN * PAGE)
        if not self._panel.is_keys:
            transpose(square, PAGE, self._spare + RUN * PAGE, self._spare)
            square = self._spare
        for at in loop(0, RUN * PAGE, PAGE):
            total.set(add(total, square.load(at, PAGE)))

    def _rms(self) -> Value:
        """The root mean square of each position's channels."""
        squares = Var(constant(0, f32, PAGE))
        for run in loop(self._panel.runs):
            self._fold_channels(run, squares, lambda total, x: fma(x, x, total))
        return sqrt(squares * (1 / self._panel.size))

    def _encode(self, run: Value, factors: Value) -> None:
        """Scale each position of a run by its factor, choose its codes, and keep their levels."""
        x = self._x + run * (RUN * PAGE)
        codes = self._codes + run * (RUN * PAGE)
        lanes = target().lanes
        self._spare[0] = factors
        for row in loop(RUN):
            factor = factors if self._panel.is_keys else self._spare[row]
            x[row * PAGE] = x.load(row * PAGE, PAGE) * factor
        if self._format.is_trellis:
            for lane in loop(0, PAGE, lanes):
                encode_trellis(self._format, x + lane, codes + lane, lanes)
        else:
            for at in loop(0, RUN * PAGE, lanes):
                codes[at], x[at] = nearest_level(self._format.levels, x.load(at, lanes))


def encode_trellis(format: CacheFormat, x: Pointer, codes: Pointer, lanes: int) -> None:
    """Viterbi's search down the 32 rows of a run, in each lane by itself."""

    def offset(step: Value) -> Index:
        """The offset of the row that a step takes, in the order of `formats.caches.WALK`."""
        return (4 * (step % 8) + step // 8) * PAGE

    subsets = [format.levels[first::_SUBSETS] for first in range(_SUBSETS)]
    # The best path into each state. All paths start in state 0.
    costs = [Var(constant(math.inf if state else 0, f32, lanes)) for state in range(_STATES)]
    histories = [Var(constant(0, u32, lanes)) for _ in range(_STATES)]
    for step in loop(RUN):
        y = x.load(offset(step), lanes)
        errors = [nearest_level(levels, y)[1] - y for levels in subsets]
        paths = []
        for last_three in range(2 * _STATES):
            state, branch = divmod(last_three, 2)
            error = errors[subset(last_three)]
            paths.append(_Path(costs[state] + error * error, histories[state] << 1 | branch))
        for state in range(_STATES):
            a, b = paths[state], paths[state + _STATES]
            costs[state].set(minimum(b.cost, a.cost))
            histories[state].set(select(b.cost < a.cost, b.branches, a.branches))

    best = _Path(costs[0].get(), histories[0].get())
    for cost, history in zip(costs[1:], histories[1:], strict=True):
        best = _Path(minimum(cost, best.cost), select(cost < best.cost, history, best.branches))

    for step in loop(RUN):
        branches = best.branches >> (RUN - 1 - step).to(u32)
        chosen = ((branches ^ branches >> 2) & 1) << 1 | branches >> 1 & 1  # as in `subset`
        y = x.load(offset(step), lanes)
        code, level = nearest_level(subsets[0], y)
        for number in range(1, _SUBSETS):
            other_code, other_level = nearest_level(subsets[number], y)
            is_chosen = chosen.equals(number)
            code = select(is_chosen, other_code, code)
            level = select(is_chosen, other_level, level)
        codes[offset(step)] = code << 1 | branches & 1
        x[offset(step)] = level


def store_codes(
    panel: KVPanel, codes: Pointer, out: Pointer, run: Value, first: Index, lanes: int
) -> None:
    """Cut a run's codes into their fields, and store `lanes` lanes of them from `first` on."""
    fields = panel.format.fields
    for field, width in enumerate(fields):
        lower_bits = sum(fields[field + 1 :])
        for quad in loop(QUADS):
            words, shift = panel.locate(out, run, field, quad)
            word = select(shift.equals(0), 0, words.load(first, lanes))
            for n in range(4):
                code = (codes + first).load((4 * quad + n) * PAGE, lanes)
                word |= (code >> lower_bits & (2**width - 1)) << (shift + 8 * n)
            words[first] = word
