"""Packing full f16 pages, as `formats.caches.packed` defines it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from stretto.backends.layout.pages import QUADS, KVPanel, PageLayout
from stretto.formats.caches import RUN, UNIT, subset
from stretto.graph.step import PAGE
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import lane_max, lane_sum, maximum, minimum, nearest, transpose
from stretto.jit.module import target
from stretto.jit.primitives import absolute, fma, sqrt, to_half, widen
from stretto.jit.values import Index, Pointer, Value, Var, constant, f16, f32, i8, i32, select, u32


def _ratio(x: float | Value, y: Value) -> Value:
    return select(y.equals(0.0), 0.0, x / y)


def _nearest(levels: Sequence[int], y: Value) -> tuple[Value, Value]:
    """The number of the nearest level, and that level."""
    if not levels:
        code = nearest(minimum(maximum(y, -UNIT), UNIT - 1))
        return code.view(u32) & 0xFF, code.to(f32)
    code, level = constant(0, u32), constant(levels[0], f32)
    for number, (low, high) in enumerate(pairwise(levels), 1):
        is_above = y > (low + high) / 2
        code, level = select(is_above, number, code), select(is_above, high, level)
    return code, level


class _Packer:
    """One panel's floats in scratch memory, on their way to codes."""

    def __init__(self, panel: KVPanel, frame: Frame) -> None:
        self._panel, self._format = panel, panel.format
        self._x, self._codes = (frame.scratch(t, panel.rows * PAGE) for t in (f32, u32))
        self._spare = frame.scratch(f32, max(2 * RUN * PAGE, panel.size + PAGE))

    def pack(self, exact: Pointer, out: Pointer) -> None:
        panel, format, x = self._panel, self._format, self._x
        for at in loop(0, panel.rows * PAGE, PAGE):
            x[at] = widen(exact.load(at, PAGE))
        if panel.has_means:
            self._centre(*panel.means(out))
        if format.spread:
            deviation = self._deviation()
            for run in loop(panel.runs):
                self._encode(run, _ratio(format.spread, deviation))
            panel.scales(out, 0)[0] = to_half(deviation / self._deviation() * (UNIT * format.gain))
        else:
            for run in loop(panel.runs):
                peak = Var(constant(0, f32, PAGE))
                self._by_position(run, peak, lambda p, v: select(absolute(v) > absolute(p), v, p))
                panel.scales(out, run)[0] = scale = to_half(-peak)
                self._encode(run, _ratio(UNIT, widen(scale)))
        self._store(out)

    def _centre(self, scale: Pointer, means: Pointer) -> None:
        x, found, peak = self._x, self._spare, Var(constant(0, f32, RUN))
        for i in loop(self._panel.size):
            found[i] = lane_sum(x.load(i * PAGE, PAGE)) * (1 / PAGE)
        for i in loop(0, self._panel.size, RUN):
            peak.set(maximum(peak, absolute(found.load(i, RUN))))
        scale[0] = to_half(lane_max(peak.get()) * (UNIT / 127))
        step = widen(scale[0]) * (1 / UNIT)
        for i in loop(self._panel.size):
            code = nearest(minimum(maximum(_ratio(found[i], step), -127.0), 127.0))
            means[i], x[i * PAGE] = code.to(i8), x.load(i * PAGE, PAGE) - code.to(f32) * step

    def _by_position(self, run: Value, total: Var, add: Callable[[Value, Value], Value]) -> None:
        """Fold each position's 32 channels of a run into its lane of `total`."""
        square = self._x + run * (RUN * PAGE)
        if not self._panel.is_keys:
            transpose(square, PAGE, self._spare + RUN * PAGE, self._spare)
            square = self._spare
        for at in loop(0, RUN * PAGE, PAGE):
            total.set(add(total, square.load(at, PAGE)))

    def _deviation(self) -> Value:
        squares = Var(constant(0, f32, PAGE))
        for run in loop(self._panel.runs):
            self._by_position(run, squares, lambda total, x: fma(x, x, total))
        return sqrt(squares * (1 / self._panel.size))

    def _encode(self, run: Value, factors: Value) -> None:
        """Scale each position of a run by its factor, and leave its levels in its place."""
        x, codes, lanes = (
            self._x + run * (RUN * PAGE),
            self._codes + run * (RUN * PAGE),
            target().lanes,
        )
        self._spare[0] = factors
        for row in loop(RUN):
            factor = factors if self._panel.is_keys else self._spare[row]
            x[row * PAGE] = x.load(row * PAGE, PAGE) * factor
        if self._format.is_trellis:
            for first in loop(0, PAGE, lanes):
                self._walk(x + first, codes + first, lanes)
        else:
            for at in loop(0, RUN * PAGE, lanes):
                codes[at], x[at] = _nearest(self._format.levels, x.load(at, lanes))

    def _walk(self, x: Pointer, codes: Pointer, lanes: int) -> None:
        """Viterbi's search. Each state carries the branches that led to it, the newest lowest."""

        def place(step: Value) -> Index:
            return (4 * (step % 8) + step // 8) * PAGE

        quarters = [self._format.levels[first::4] for first in range(4)]
        costs = [Var(constant(math.inf if state else 0, f32, lanes)) for state in range(4)]
        walks = [Var(constant(0, u32, lanes)) for _ in range(4)]
        for step in loop(RUN):
            y = x.load(place(step), lanes)
            errors = [_nearest(levels, y)[1] - y for levels in quarters]
            ways = [
                (costs[b >> 1] + errors[subset(b)] * errors[subset(b)], walks[b >> 1] << 1 | b & 1)
                for b in range(8)
            ]
            for cost, walk, a, b in zip(costs, walks, ways[:4], ways[4:], strict=True):
                cost.set(minimum(b[0], a[0]))
                walk.set(select(b[0] < a[0], b[1], a[1]))
        least, best = costs[0].get(), walks[0].get()
        for cost, walk in zip(costs[1:], walks[1:], strict=True):
            least, best = minimum(cost, least), select(cost < least, walk, best)
        for step in loop(RUN):
            branches = best >> (RUN - 1 - step).to(u32)
            chosen = ((branches ^ branches >> 2) & 1) << 1 | branches >> 1 & 1
            y = x.load(place(step), lanes)
            code, level = _nearest(quarters[0], y)
            for number in (1, 2, 3):
                other, is_it = _nearest(quarters[number], y), chosen.equals(number)
                code, level = select(is_it, other[0], code), select(is_it, other[1], level)
            codes[place(step)], x[place(step)] = code << 1 | branches & 1, level

    def _store(self, out: Pointer) -> None:
        fields = self._format.fields
        for run in loop(self._panel.runs):
            for field, width in enumerate(fields):
                for quad in loop(QUADS):
                    words, shift = self._panel.locate(out, run, field, quad)
                    word = select(shift.equals(0), 0, words.load(0, PAGE))
                    for n in range(4):
                        code = self._codes.load((run * RUN + 4 * quad + n) * PAGE, PAGE)
                        word |= (code >> sum(fields[field + 1 :]) & 2**width - 1) << shift + 8 * n
                    words[0] = word


@dataclass(frozen=True)
class PackPages:
    """A tile is one head of one of the (f16 page, packed page) pairs."""

    exact: PageLayout
    packed: PageLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        pair, head = (
            frame.pointer("pairs", i32) + tile // self.exact.heads * 2,
            tile % self.exact.heads,
        )
        source = self.exact.head(frame.pointer("cache"), pair[0], head)
        out = self.packed.head(frame.pointer("packed"), pair[1], head)
        panels = [(self.packed.keys, source, out)]
        if not self.exact.is_latent:
            panels.append(
                (
                    self.packed.values,
                    source + self.exact.values_offset,
                    out + self.packed.values_offset,
                )
            )
        for panel, floats, codes in panels:
            if panel.format.is_float:
                for at in loop(0, panel.rows * PAGE, PAGE):
                    codes.cast(f16)[at] = floats.cast(f16).load(at, PAGE)
            else:
                _Packer(panel, frame).pack(floats.cast(f16), codes)
