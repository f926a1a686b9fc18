"""The kernel that searches for the scales and codes of blocks.

A format stores each group of 16 or 32 values as `step * level - minimum`. In the K formats, the
step and the minimum are small integers (the subscale and subminimum) times an f16 of the block.
The search minimises the weighted squared error of a block in five stages:

1. Fit each group. Each candidate stretches the group over the levels and rounds it, and least
   squares gives the best step and minimum for those levels.
2. Choose the block's f16 factors, so that the largest step and minimum just fit their integers.
3. For each group, try the integers around its fit, and keep those with the least error.
4. Refit the f16 factors to all the block's levels.
5. Round the values a last time, and enlarge the block to undo its bias. A least-squares fit shrinks
   the weights, and a matmul's terms all shrink together, while their other errors partly cancel.

With error feedback, stage 3 rounds one column at a time, and moves the block's later columns to
make up for its error. That changes the later groups, so each is fitted again when its turn comes,
and stages 4 and 5 are left out.

Each vector lane holds another row of the matrix, so the search needs no horizontal operation.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from stretto.formats.blocks import Block, BlockFormat
from stretto.formats.packing import pack, quads_of
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import maximum, minimum, nearest, polynomial
from stretto.jit.primitives import absolute, fma, look_up_bytes, table, to_half, widen
from stretto.jit.values import (
    Index,
    Operand,
    Pointer,
    Type,
    Value,
    Var,
    constant,
    f32,
    i32,
    i64,
    select,
    u16,
    u32,
)

ROWS = 16  # that are searched side by side

_UNROLL = 4
_ROUNDER = 1.5 * 2**23  # Adding and subtracting this rounds a small f32 to an integer.
_SMALLEST_HALF = 2.0**-24
_LARGEST_GAIN = 1.5  # of stage 5; a block that needs more is too small for its f16 factors
_TINY = 1e-30  # A smaller divisor counts as zero.
_CANCELLED = 1e-6  # A difference that is this small beside its terms is only their rounding.


@dataclass(frozen=True)
class Search:
    """The candidates that are tried for one format."""

    # Stage 1. With a minimum: the levels on which a group's least and greatest value land. Without
    # one: 0, and the level on which the value of the greatest magnitude lands.
    stretches: tuple[tuple[float, float], ...]
    # Stage 3: what is added to the nearest subscale and subminimum.
    nudges: tuple[tuple[int, int], ...]
    subscales: tuple[int, int] | None = None  # the least and the greatest, if the format has any


class _Vectors:
    """An array in scratch memory, each of whose items has one lane for each row."""

    def __init__(self, at: Pointer) -> None:
        self.at = at

    @staticmethod
    def reserve(frame: Frame, count: int, type: Type = f32) -> "_Vectors":
        return _Vectors(frame.scratch(type, count * ROWS))

    def __add__(self, offset: Index) -> "_Vectors":
        return _Vectors(self.at + offset * ROWS)

    def __getitem__(self, number: Index) -> Value:
        return self.at.load(number * ROWS, ROWS)

    def __setitem__(self, number: Index, value: Value) -> None:
        self.at[number * ROWS] = value.broadcast(ROWS)


class _Best:
    """In each lane, the pair of values that has had the least error so far."""

    def __init__(self) -> None:
        self._error = _variable(float("inf"))
        self.step = _variable()
        self.minimum = _variable()

    def offer(self, error: Value, step: Value, minimum: Value) -> None:
        is_better = error < self._error
        self._error.set(select(is_better, error, self._error))
        self.step.set(select(is_better, step, self.step))
        self.minimum.set(select(is_better, minimum, self.minimum))


def _variable(initial: float = 0.0) -> Var:
    return Var(constant(initial, f32, ROWS))


def _each(count: int) -> Iterator[Value]:
    """A loop at run time, unrolled a little. `count` is a multiple of `_UNROLL`."""
    for first in loop(0, count, _UNROLL):
        for offset in range(_UNROLL):
            yield first + offset


def _pairs(pairs: tuple[tuple[float, float], ...]) -> Iterator[tuple[Value, Value]]:
    """A loop at run time over a table of pairs."""
    stored = table(tuple(float(number) for pair in pairs for number in pair), f32)
    for at in loop(0, 2 * len(pairs), 2):
        yield stored[at], stored[at + 1]


def _ratio(a: Operand, b: Value) -> Value:
    """a / b, or 0 where b is 0."""
    return select(absolute(b) > _TINY, a / b, 0.0)


def _rounded(x: Value, least: float, greatest: float) -> Value:
    return minimum(maximum(x, least), greatest) + _ROUNDER - _ROUNDER


def _code_polynomial(levels: tuple[int, ...]) -> list[float]:
    """A cubic that is about k + 1/2 halfway between the levels k and k + 1."""
    midpoints = [(below + above) / 2 for below, above in pairwise(levels)]
    fitted = np.polynomial.polynomial.polyfit(midpoints, np.arange(len(midpoints)) + 0.5, 3)
    return [float(f"{each:.4g}") for each in fitted]  # whichever LAPACK made the fit


def _as_half(x: Value) -> Value:
    """The nearest f16, as f32."""
    return widen(to_half(x))


def _as_factor(x: Value) -> Value:
    """A block's f16 factor. It never becomes zero, which would erase a block of tiny values."""
    return select(absolute(x) < _SMALLEST_HALF, _SMALLEST_HALF, _as_half(x))


@dataclass(frozen=True)
class QuantiseBlocks:
    """Quantises `blocks` blocks of each row of the f32 matrix `values`, from block `tile` on.

    `importance` has a positive weight for each column. With feedback, the columns of `values` are
    in the order of their rounding, `order` has each one's place in the stored row, and `feedback`
    has a square matrix for each block: how far column j moves against an error in column i < j.
    The kernel then replaces `values` by what the blocks stand for.
    """

    format: BlockFormat
    search: Search
    has_feedback: bool = False

    def trace(self, tile: Value, frame: Frame) -> None:
        rows = frame.integer("rows")
        state = _BlockSearch(self, frame)
        for first_row in loop(0, rows, ROWS):
            for block in loop(tile, tile + frame.integer("blocks")):
                state.load(first_row, block)
                state.choose_factors()
                if self.has_feedback:
                    state.round_with_feedback(block)
                else:
                    state.round_to_nearest()
                state.store(first_row, block)


class _BlockSearch:
    """The state of the search in one block of `ROWS` rows."""

    def __init__(self, kernel: QuantiseBlocks, frame: Frame) -> None:
        self._format = format = kernel.format
        self._search = kernel.search
        self._has_feedback = kernel.has_feedback
        self._frame = frame
        self._groups = format.length // format.group

        self._values = _Vectors.reserve(frame, format.length)
        self._weights = frame.pointer("importance", f32)  # from the block's first column on
        self._codes = _Vectors.reserve(frame, format.length, u32)  # in their stored order
        self._words = _Vectors.reserve(frame, -(-format.size // 4), u32)
        self._work = _Vectors.reserve(frame, format.group)
        # For each group: its fit, and the multiples of the block's factors that are stored.
        self._steps = _Vectors.reserve(frame, self._groups)
        self._minima = _Vectors.reserve(frame, self._groups)
        self._subscales = _Vectors.reserve(frame, self._groups)
        self._subminima = _Vectors.reserve(frame, self._groups)
        self._scale = _variable()
        self._minimum = _variable()

    def _rows(self, first_row: Value) -> Iterator[tuple[Value, Value]]:
        """Each lane with its row. Lanes past the end of the matrix repeat its last row."""
        for lane in loop(ROWS):
            yield lane, minimum(first_row + lane, self._frame.integer("rows") - 1)

    def _source(self, row: Value, block: Value) -> Pointer:
        start = row * self._frame.integer("columns") + block * self._format.length
        return self._frame.pointer("values", f32) + start

    def _place(self, column: Value) -> Value:
        """Where a column lies in the stored row."""
        return self._frame.pointer("order", i32)[column].to(i64) if self._has_feedback else column

    def load(self, first_row: Value, block: Value) -> None:
        """Transpose the block's values into lanes."""
        length = self._format.length
        for lane, row in self._rows(first_row):
            source = self._source(row, block)
            for column in _each(length):
                self._values.at[column * ROWS + lane] = source[column]
        self._weights = self._frame.pointer("importance", f32) + block * length

    def level(self, x: Value, *, is_exact: bool = False) -> Value:
        """The format's nearest level. In a table, it may be a close second unless `is_exact`."""
        format = self._format
        if not format.table:
            # Q8_0 leaves out -128, which some of ggml's dot products cannot negate.
            return _rounded(x, max(-format.zero, -127), 2**format.bits - 1 - format.zero)
        if not is_exact:
            within = minimum(maximum(x, format.table[0]), format.table[-1])
            codes = nearest(polynomial(within, _code_polynomial(format.table)))
            return ((look_up_bytes(format.table, codes) << 24) >> 24).to(f32)
        level = constant(format.table[0], f32, ROWS)
        for below, above in pairwise(format.table):
            level = select(x > (below + above) / 2, above, level)
        return level

    def _code(self, level: Value) -> Value:
        if not self._format.table:
            return (nearest(level) + self._format.zero).to(u32)
        code = constant(0, u32, ROWS)
        for entry in self._format.table[1:]:
            code = code + (level >= entry).to(u32)
        return code

    def _fit(self, group: Value) -> None:
        """Stage 1."""
        first = group * self._format.group
        fit = self._fit_with_minimum if self._format.has_minimum else self._fit_around_zero
        best = fit(self._values + first, self._weights + first)
        self._steps[group] = best.step
        self._minima[group] = best.minimum

    def _fit_around_zero(self, x: _Vectors, w: Pointer) -> _Best:
        peak = _variable()
        for i in _each(self._format.group):
            peak.set(select(absolute(x[i]) > absolute(peak), x[i], peak))
        per_peak = _ratio(1.0, peak)

        best = _Best()
        for _, peak_level in _pairs(self._search.stretches):
            inverse = per_peak * peak_level
            wxq = _variable()
            wqq = _variable()
            for i in _each(self._format.group):
                level = self.level(x[i] * inverse)
                weighted = w[i] * level
                wxq.set(fma(weighted, x[i], wxq))
                wqq.set(fma(weighted, level, wqq))
            step = _ratio(wxq, wqq)
            # The error is a constant less the part of the values that the fit explains.
            best.offer(-(step * wxq), step, constant(0.0, f32, ROWS))
        return best

    def _fit_with_minimum(self, x: _Vectors, w: Pointer) -> _Best:
        least = _variable()
        greatest = _variable()
        total = Var(constant(0.0, f32))
        wx = _variable()
        for i in _each(self._format.group):
            least.set(minimum(x[i], least))
            greatest.set(maximum(x[i], greatest))
            total += w[i]
            wx.set(fma(w[i], x[i], wx))
        per_range = _ratio(1.0, greatest - least)
        per_total = 1.0 / total
        mean = wx * per_total
        centred = self._work  # which keeps the sums from cancelling
        for i in _each(self._format.group):
            centred[i] = x[i] - mean

        best = _Best()
        for low_level, high_level in _pairs(self._search.stretches):
            inverse = per_range * (high_level - low_level)
            shift = fma(mean - least, inverse, low_level)
            wq = _variable()
            wqq = _variable()
            covariance = _variable()
            for i in _each(self._format.group):
                level = self.level(fma(centred[i], inverse, shift))
                weighted = w[i] * level
                wq += weighted
                wqq.set(fma(weighted, level, wqq))
                covariance.set(fma(weighted, centred[i], covariance))
            mean_level = wq * per_total
            variance = wqq - wq * mean_level
            step = select(variance > wqq * _CANCELLED, covariance / variance, 0.0)
            offset = step * mean_level - mean
            # A minimum cannot be negative. The best fit is then the one without a minimum.
            wxq = fma(mean, wq, covariance)
            plain_step = _ratio(wxq, wqq)
            is_allowed = offset >= 0.0
            best.offer(
                select(is_allowed, -(step * covariance), mean * wx - plain_step * wxq),
                select(is_allowed, step, plain_step),
                select(is_allowed, offset, 0.0),
            )
        return best

    def choose_factors(self) -> None:
        """Stages 1 and 2."""
        largest_step = _variable()
        largest_minimum = _variable()
        for group in loop(self._groups):
            self._fit(group)
            step = self._steps[group]
            largest_step.set(select(absolute(step) > absolute(largest_step), step, largest_step))
            largest_minimum.set(maximum(self._minima[group], largest_minimum))
        if self._search.subscales:
            extreme = max(self._search.subscales, key=abs)
            self._scale.set(_as_factor(largest_step / extreme))
            self._minimum.set(_as_factor(largest_minimum / extreme))
        else:  # Such a format stores the product of the factor and its one group's multiple.
            self._scale.set(1.0)
            self._minimum.set(1.0)

    def _candidates(self, group: Value) -> Iterator[tuple[Value, Value]]:
        """A loop at run time over the subscales and subminima near a group's fit."""
        format = self._format
        subscale = self._steps[group] / self._scale
        # When the step is nudged, the minimum follows it, so that the middle level stays in place.
        middle = (2**format.bits - 1) / 2 if format.has_minimum else 0.0
        for step_nudge, minimum_nudge in _pairs(self._search.nudges):
            if self._search.subscales:
                away_from_zero = select(subscale < 0.0, -step_nudge, step_nudge)
                nudged = _rounded(subscale + away_from_zero, *self._search.subscales)
            else:
                nudged = _as_half(subscale * fma(step_nudge, 2.0 ** -(format.bits + 1), 1.0))
            followed = fma(nudged - subscale, self._scale * middle, self._minima[group])
            if not format.has_minimum:
                yield nudged, followed
            elif self._search.subscales:
                subminimum = followed / self._minimum + minimum_nudge
                yield nudged, _rounded(subminimum, *self._search.subscales)
            else:
                yield nudged, _as_half(fma(nudged, minimum_nudge / 4, followed))

    def _rounding(self, subscale: Value, subminimum: Value) -> "_Rounding":
        step = self._scale * subscale
        inverse = _ratio(1.0, step)
        offset = self._minimum * subminimum
        return _Rounding(self, step, inverse, -offset, offset * inverse)

    def round_to_nearest(self) -> None:
        """Stages 3 to 5."""
        size = self._format.group
        for group in loop(self._groups):
            x = self._values + group * size
            w = self._weights + group * size
            best = _Best()
            for subscale, subminimum in self._candidates(group):
                rounding = self._rounding(subscale, subminimum)
                total = _variable()
                for i in _each(size):
                    error = x[i] - rounding.value(rounding.level(x[i]))
                    total.set(fma(w[i] * error, error, total))
                best.offer(total, subscale, subminimum)
            self._subscales[group] = best.step
            self._subminima[group] = best.minimum
        if self._search.subscales:
            self._refit_factors()
        self._round_without_bias()

    def _round_without_bias(self) -> None:
        """Stage 5."""
        size = self._format.group
        wxx = _variable()
        wxy = _variable()
        for group in loop(self._groups):
            rounding = self._rounding(self._subscales[group], self._subminima[group])
            for i in _each(size):
                column = group * size + i
                x = self._values[column]
                level = rounding.level(x, is_exact=True)
                self._codes[column] = self._code(level)
                weighted = self._weights[column] * x
                wxx.set(fma(weighted, x, wxx))
                wxy.set(fma(weighted, rounding.value(level), wxy))
        gain = select(wxy * _LARGEST_GAIN > wxx, wxx / wxy, 1.0)
        self._scale.set(self._scale * gain)
        self._minimum.set(self._minimum * gain)

    def _refit_factors(self) -> None:
        """Correct the factors by least squares. A value is scale * a - minimum * b."""
        size = self._format.group
        aa, ab, bb, ae, be = (_variable() for _ in range(5))
        for group in loop(self._groups):
            b = self._subminima[group]
            rounding = self._rounding(self._subscales[group], b)
            for i in loop(size):
                x = self._values[group * size + i]
                w = self._weights[group * size + i]
                level = rounding.level(x)
                error = x - rounding.value(level)
                a = level * self._subscales[group]
                aa.set(fma(w * a, a, aa))
                ae.set(fma(w * a, error, ae))
                if self._format.has_minimum:
                    ab.set(fma(w * a, b, ab))
                    bb.set(fma(w * b, b, bb))
                    be.set(fma(w * b, error, be))
        determinant = aa * bb - ab * ab
        is_solvable = determinant > aa * bb * (100 * _CANCELLED)
        change = select(is_solvable, (ae * bb - be * ab) / determinant, _ratio(ae, aa))
        scale = _as_factor(self._scale + change)
        if self._format.has_minimum:  # The minimum makes up for the rounding of the scale.
            change = _ratio((scale - self._scale) * ab - be, bb)
            self._minimum.set(_as_factor(self._minimum + change))
        self._scale.set(scale)

    def round_with_feedback(self, block: Value) -> None:
        """Stage 3 with error feedback."""
        length = self._format.length
        size = self._format.group
        matrix = self._frame.pointer("feedback", f32) + block * (length * length)
        for group in loop(self._groups):
            first = group * size
            x = self._values + first
            w = self._weights + first
            feedback = matrix + first * (length + 1)  # from the group's first column, to itself
            if self._groups > 1:
                self._fit(group)

            best = _Best()
            for subscale, subminimum in self._candidates(group):
                rounding = self._rounding(subscale, subminimum)
                trial = self._work
                for i in _each(size):
                    trial[i] = x[i]
                total = _variable()
                for i in loop(size):
                    error = trial[i] - rounding.value(rounding.level(trial[i]))
                    total.set(fma(w[i] * error, error, total))
                    _feed_back(trial, error, feedback + i * length, i + 1, size)
                best.offer(total, subscale, subminimum)

            stored_group = self._place(block * length + first) % length // size
            self._subscales[stored_group] = best.step
            self._subminima[stored_group] = best.minimum
            rounding = self._rounding(best.step, best.minimum)
            for i in loop(size):
                level = rounding.level(x[i], is_exact=True)
                value = rounding.value(level)
                _feed_back(x, x[i] - value, feedback + i * length, i + 1, length - first)
                x[i] = value
                self._codes[self._place(block * length + first + i) % length] = self._code(level)

    def store(self, first_row: Value, block: Value) -> None:
        """Pack the blocks, and write each to its row."""
        format = self._format
        for number, word in enumerate(pack(format, self._block())):
            self._words[number] = word
        row_bytes = self._frame.integer("columns") // format.length * format.size
        stored_block = self._place(block * format.length) // format.length
        whole_words = format.size // 4
        for lane, row in self._rows(first_row):
            out = self._frame.pointer("out") + (row * row_bytes + stored_block * format.size)
            words = self._words.at + lane
            for index in loop(whole_words):
                out.cast(u32)[index] = words[index * ROWS]
            if format.size % 4:
                out.cast(u16)[2 * whole_words] = words[whole_words * ROWS].to(u16)
            if self._has_feedback:
                source = self._source(row, block)
                for column in _each(format.length):
                    source[column] = self._values.at[column * ROWS + lane]

    def _block(self) -> Block:
        def bits(x: Value) -> Value:
            return to_half(x).view(u16).to(u32)

        def integers(multiples: _Vectors) -> list[Value]:
            return [nearest(multiples[group]).to(u32) for group in range(self._groups)]

        quads = quads_of([self._codes[column] for column in range(self._format.length)])
        if not self._search.subscales:
            scale = bits(self._scale * self._subscales[0])
            return Block(quads, scale, minimum=bits(self._minimum * self._subminima[0]))
        subscales = integers(self._subscales)
        subminima = integers(self._subminima)
        return Block(quads, bits(self._scale), subscales, bits(self._minimum), subminima)


@dataclass(frozen=True)
class _Rounding:
    """The levels of one group: value = step * level + offset, level = inverse * value + shift."""

    search: _BlockSearch
    step: Value
    inverse: Value
    offset: Value
    shift: Value

    def level(self, x: Value, *, is_exact: bool = False) -> Value:
        return self.search.level(fma(x, self.inverse, self.shift), is_exact=is_exact)

    def value(self, level: Value) -> Value:
        return fma(level, self.step, self.offset)


def _feed_back(x: _Vectors, error: Value, factors: Pointer, first: Value, end: Index) -> None:
    """Move the columns from `first` on against one column's error.

    The loop starts at a multiple of its unrolling. `factors` is zero for the earlier columns.
    """
    against = -error
    for start in loop(first // _UNROLL * _UNROLL, end, _UNROLL):
        for offset in range(_UNROLL):
            column = start + offset
            x[column] = fma(against, factors[column], x[column])
