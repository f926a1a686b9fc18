"""Sampling without a sort: each filter is a threshold, found by bisection on the floats' bits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.backends.cpu.kernels.rows import first_highest, row_of
from stretto.graph.sampling import Slot, noise_bits
from stretto.jit.flow import loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import exp, lane_sum, log, maximum, minimum
from stretto.jit.primitives import any_lane, fma
from stretto.jit.values import (
    Index,
    Pointer,
    Value,
    Var,
    constant,
    f32,
    f64,
    i32,
    i64,
    index,
    select,
    u32,
    vector,
)

LANES = 32
_BUCKETS = 512  # whose maxima bound the k-th best score from below
_LOWEST = -3.4e38


class Field(IntEnum):
    """One row's `SamplingParams`, as f64."""

    FIRST_ADJUSTMENT = 0
    END_ADJUSTMENT = auto()
    TOP_K = auto()
    TOP_P = auto()
    LOG_MIN_P = auto()
    INVERSE_TEMPERATURE = auto()  # 0 for greedy
    KEY_LOW = auto()
    KEY_HIGH = auto()
    ALTERNATIVES = auto()  # -1 for no log-probabilities
    IS_MASKED = auto()
    SIZE = auto()


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // LANES)


def _threshold(scores: Pointer, weights: Pointer | None, count: Index, goal: Value) -> Value:
    """The highest t for which the scores from t up weigh `goal` or more. None weighs each as 1."""

    def number(key: Value) -> Value:  # keys ascend as floats do
        return select(key >= 1 << 31, key ^ 1 << 31, ~key).view(f32)

    key = Var(constant(0, u32))
    for step in loop(32):
        trial = key | constant(1 << 31, u32) >> step.to(u32)
        bound, total = number(trial), Var(constant(0, f32, LANES))
        for at in loop(0, count, LANES):
            weight = constant(1, f32) if weights is None else weights.load(at, LANES)
            total += select(scores.load(at, LANES) >= bound, weight, 0.0)
        key.set(select(lane_sum(total.get()) >= goal, trial, key))
    return maximum(number(key.get()), _LOWEST)


class _Candidates:
    """Tokens and their scores, in order of id, padded with -inf to whole vectors."""

    def __init__(self, frame: Frame, width: int) -> None:
        self._width, self.count = width, Var(0)
        self.scores = frame.scratch(f32, width + 2 * LANES)
        self.tokens = frame.scratch(i32, width + 2 * LANES)
        self._spare = frame.scratch(f32, max(width + 2 * LANES, _BUCKETS))

    def reset(self, logits: Pointer) -> Value:
        """Take all of `logits`, and return their sum times 0: NaN unless all are finite."""
        check = Var(constant(0, f32, LANES))
        for at in loop(0, self._width, LANES):
            tokens = vector(range(LANES), i32) + at.to(i32)
            values = select(tokens < self._width, logits.load(at, LANES), 0.0)
            self.scores[at], self.tokens[at] = values, tokens
            check.set(fma(values, 0.0, check))
        self._truncate(index(self._width))
        return lane_sum(check.get())

    def _truncate(self, count: Value) -> None:
        self.count.set(count)
        self.scores[count] = constant(-math.inf, f32, LANES)

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        for at in loop(0, self.count, LANES):
            yield at, self.scores.load(at, LANES)

    def best(self) -> tuple[Value, Value]:
        return first_highest(self.scores, self.count)

    def masses(self, top: Value) -> Value:
        total = Var(constant(0, f32, LANES))
        for at, scores in self.vectors():
            self._spare[at] = mass = exp(scores - top)
            total += mass
        return lane_sum(total.get())

    def keep_from(self, bound: Value) -> None:
        kept = Var(0)
        for at, scores in self.vectors():
            with when(any_lane(scores >= bound)):
                for i in loop(at, at + LANES):
                    score = self.scores[i]
                    self.scores[kept], self.tokens[kept] = score, self.tokens[i]
                    kept += (score >= bound).to(i64)
        self._truncate(kept.get())

    def keep_best(self, k: Value) -> None:
        with when((k <= _BUCKETS // 2) & (self.count > 2 * _BUCKETS)):
            for at in loop(0, _BUCKETS, LANES):
                self._spare[at] = constant(-math.inf, f32, LANES)
            for at, scores in self.vectors():
                self._spare[at % _BUCKETS] = maximum(scores, self._spare.load(at % _BUCKETS, LANES))
            self.keep_from(_threshold(self._spare, None, _BUCKETS, k.to(f32)))
        with when(k < self.count):
            self.keep_from(_threshold(self.scores, None, self.count, k.to(f32)))

    def nucleus_bound(self, top: Value, p: Value) -> Value:
        goal = maximum(self.masses(top) * p, 1.0)  # the best token weighs 1
        return _threshold(self.scores, self._spare, self.count, goal)


@dataclass(frozen=True)
class SampleRow:
    width: int

    def trace(self, tile: Value, frame: Frame) -> None:
        logits = row_of(frame, "logits", tile, self.width).cast(f32)
        out = row_of(frame, "out", tile, Slot.WIDTH).cast(f32)
        draw = frame.pointer("draws", f64) + tile * Field.SIZE
        candidates = _Candidates(frame, self.width)

        check = candidates.reset(logits)
        for i in loop(draw[Field.FIRST_ADJUSTMENT].to(i64), draw[Field.END_ADJUSTMENT].to(i64)):
            token, penalty, shift = frame.pointer("adjustments", f32).load(3 * i, 3).split(1)
            logit = logits[token.to(i64)]
            penalised = select(logit > 0.0, logit / penalty, logit * penalty)
            candidates.scores[token.to(i64)] = penalised + shift
        with when(draw[Field.IS_MASKED] > 0.0):
            mask = frame.pointer("masks", u32) + tile * mask_words(self.width)
            for at, scores in candidates.vectors():
                allowed = (mask[at // LANES] & vector([1 << n for n in range(LANES)], u32)) > 0
                candidates.scores[at] = select(allowed, scores, -math.inf)
        top, place = candidates.best()

        out[Slot.TOKEN] = -1.0
        with when((check + top * 0.0).equals(0.0)):
            out[Slot.TOKEN] = place.to(f32)
            with when(draw[Field.INVERSE_TEMPERATURE] > 0.0):
                out[Slot.TOKEN] = _draw(candidates, draw, top).to(f32)
            with when(draw[Field.ALTERNATIVES] >= 0.0):
                _log_probabilities(candidates, logits, draw[Field.ALTERNATIVES].to(i64), out)


def _draw(candidates: _Candidates, draw: Pointer, top: Value) -> Value:
    with when(draw[Field.TOP_K] > 0.0):
        candidates.keep_best(draw[Field.TOP_K].to(i64))
    bound = Var(top + draw[Field.LOG_MIN_P].to(f32))
    with when(draw[Field.TOP_P] < 1.0):
        bound.set(maximum(bound, candidates.nucleus_bound(top, draw[Field.TOP_P].to(f32))))
    with when(bound > _LOWEST):
        candidates.keep_from(bound.get())
    low, high = (draw[half].to(i64).to(u32) for half in (Field.KEY_LOW, Field.KEY_HIGH))
    for at, scores in candidates.vectors():
        bits = noise_bits(candidates.tokens.load(at, LANES).to(u32), low, high)
        uniform = (bits.to(i32).to(f32) + 0.5) * 2.0**-23
        tempered = (scores - top) * draw[Field.INVERSE_TEMPERATURE].to(f32)
        candidates.scores[at] = tempered - log(-log(uniform))
    return candidates.tokens[candidates.best()[1]]


def _log_probabilities(
    candidates: _Candidates, logits: Pointer, count: Value, out: Pointer
) -> None:
    candidates.reset(logits)
    top, _ = candidates.best()
    log_total = log(candidates.masses(top))
    out[Slot.LOGPROB] = logits[out[Slot.TOKEN].to(i64)] - top - log_total
    candidates.keep_best(maximum(count, 1))
    for rank in loop(minimum(count, candidates.count)):
        score, place = candidates.best()
        out[Slot.BEST_TOKENS + rank] = candidates.tokens[place].to(f32)
        out[Slot.BEST_LOGPROBS + rank] = score - top - log_total
        candidates.scores[place] = -math.inf
