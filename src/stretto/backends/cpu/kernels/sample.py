"""Sampling on the CPU, one row for each tile. graph/sampling.py defines the result.

Nothing is sorted. Each filter finds a bound on the scores, by bisection on the bits of a float
where it has to, and then compacts the list of candidates to those within the bound.

One core would take long over a whole vocabulary. So all cores first find the highest logit of each
block (`BlockMaxima`), and greedy or top-k sampling then reads only the blocks that can matter.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from stretto.backends.cpu.kernels.rows import first_highest, row_of
from stretto.backends.layout.sampling import ADJUSTMENT_WORDS, FILTER_BITS, Param
from stretto.graph.sampling import MAX_SIGMA_GAP, Filter, Slot, noise_bits
from stretto.jit.flow import loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import exp, lane_max, lane_sum, log, maximum, minimum, reduce
from stretto.jit.primitives import absolute, any_lane, fma, sqrt
from stretto.jit.values import (
    Index,
    Pointer,
    Value,
    Var,
    boolean,
    constant,
    f32,
    i32,
    i64,
    index,
    select,
    u32,
    vector,
)

LANES = 32  # One word of a mask covers one vector.
_BLOCK = 128  # logits that share one of the maxima
_BUCKETS = 512  # The k-th best of the buckets' maxima is a lower bound of the k-th best score.
_LOWEST = -3.4e38  # No bound is lower, so a banned token, whose score is -inf, never passes one.
_LEAST_MASS = 1e-30  # asked for in place of none, so that typical_p keeps one token

Ranking: TypeAlias = Callable[[Value], Value]  # maps scores to the values that a filter ranks by


def maxima_count(vocab_size: int) -> int:
    """How many maxima `BlockMaxima` writes for a row: whole vectors of them."""
    return -(-vocab_size // (_BLOCK * LANES)) * LANES


def _by_score(scores: Value) -> Value:
    return scores


def _threshold(
    scores: Pointer, weights: Pointer | None, count: Index, goal: Value, rank: Ranking = _by_score
) -> Value:
    """Return the highest bound such that the entries ranked at or above it weigh `goal` or more.

    Without weights, each entry weighs 1.
    """

    def as_float(key: Value) -> Value:  # Keys are u32 that ascend as their floats do.
        return select(key >= 1 << 31, key ^ 1 << 31, ~key).view(f32)

    key = Var(constant(0, u32))
    for step in loop(32):
        trial = key | constant(1 << 31, u32) >> step.to(u32)
        bound = as_float(trial)
        total = Var(constant(0, f32, LANES))
        for at in loop(0, count, LANES):
            weight = constant(1, f32) if weights is None else weights.load(at, LANES)
            total += select(rank(scores.load(at, LANES)) >= bound, weight, 0.0)
        key.set(select(lane_sum(total.get()) >= goal, trial, key))
    return maximum(as_float(key.get()), _LOWEST)


class _Candidates:
    """The tokens that can still be sampled and their scores, in order of id.

    The scores are padded with -inf to whole vectors. Banned tokens stay in the list, with a score
    of -inf, until a filter compacts it.
    """

    def __init__(self, frame: Frame, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.count = Var(0)
        capacity = vocab_size + 2 * LANES
        self.scores = frame.scratch(f32, capacity)
        self.tokens = frame.scratch(i32, capacity)
        self._spare = frame.scratch(f32, max(capacity, _BUCKETS))  # masses, or buckets' maxima

    def reset(self, logits: Pointer) -> None:
        """Make every token a candidate, with its logit as its score."""
        for at in loop(0, self._vocab_size, LANES):
            self.scores[at] = logits.load(at, LANES)
            self.tokens[at] = vector(range(LANES), i32) + at.to(i32)
        self._truncate(index(self._vocab_size))

    def reset_to_best(self, logits: Pointer, maxima: Pointer, record: "_Record", k: Value) -> None:
        """Make a short list of candidates that includes the k best after the adjustments.

        The k-th best of the blocks' maxima is a lower bound of the k-th best score. A block with an
        adjusted token has no valid maximum. It does not count for that bound, and is always read.
        """
        adjusted = self._spare

        def vectors_of(block: Value) -> Iterator[Value]:
            return loop(block * _BLOCK, minimum((block + 1) * _BLOCK, self._vocab_size), LANES)

        for token, _ in _adjusted_scores(logits, record):
            maxima[token // _BLOCK] = -math.inf
            for at in vectors_of(token // _BLOCK):
                adjusted[at] = logits.load(at, LANES)
        for token, score in _adjusted_scores(logits, record):
            adjusted[token] = score

        bound = _threshold(maxima, None, maxima_count(self._vocab_size), k.to(f32))
        kept = Var(0)
        for block in loop(-(-self._vocab_size // _BLOCK)):
            is_adjusted = maxima[block].equals(-math.inf)
            with when(is_adjusted | (maxima[block] >= bound)):
                scores = logits.unless(is_adjusted, adjusted)
                for at in vectors_of(block):
                    with when(any_lane(scores.load(at, LANES) >= bound)):
                        for token in loop(at, minimum(at + LANES, self._vocab_size)):
                            self.scores[kept] = scores[token]
                            self.tokens[kept] = token.to(i32)
                            kept += (scores[token] >= bound).to(i64)
        self._truncate(kept.get())

    def _truncate(self, count: Value) -> None:
        self.count.set(count)
        self.scores[count] = constant(-math.inf, f32, LANES)

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over the scores, which yields each vector's offset and the vector."""
        for at in loop(0, self.count, LANES):
            yield at, self.scores.load(at, LANES)

    def best(self) -> tuple[Value, Value]:
        """Return the highest score and its first place in the list."""
        return first_highest(self.scores, self.count)

    def total(self, term: Callable[[Value], Value]) -> Value:
        """Return the sum of `term(score)` over the candidates that are not banned."""
        total = Var(constant(0, f32, LANES))
        for _, scores in self.vectors():
            total += select(scores >= _LOWEST, term(scores), 0.0)
        return lane_sum(total.get())

    def compute_masses(self, top: Value) -> Value:
        """Store each candidate's unnormalised probability, exp(score - top). Return their sum."""
        total = Var(constant(0, f32, LANES))
        for at, scores in self.vectors():
            mass = exp(scores - top)
            self._spare[at] = mass
            total += mass
        return lane_sum(total.get())

    def bound_by_mass(self, goal: Value, rank: Ranking = _by_score) -> Value:
        """Return the highest bound that keeps this much of the masses that were last computed."""
        return _threshold(self.scores, self._spare, self.count, goal, rank)

    def keep(self, passes: Callable[[Value], Value]) -> None:
        """Compact the list to the scores that pass a test, which -inf must fail."""
        kept = Var(0)
        for at, scores in self.vectors():
            with when(any_lane(passes(scores))):
                for i in loop(at, at + LANES):
                    score = self.scores[i]
                    token = self.tokens[i]
                    self.scores[kept] = score
                    self.tokens[kept] = token
                    kept += passes(score).to(i64)
        self._truncate(kept.get())

    def keep_from(self, bound: Value, rank: Ranking = _by_score) -> None:
        self.keep(lambda scores: rank(scores) >= bound)

    def keep_at_least(self, min_keep: Value, bound: Value, rank: Ranking = _by_score) -> None:
        """Keep the candidates from `bound` up, or the `min_keep` first if those are more."""
        lowered = Var(bound)
        with when(min_keep > 1):
            goal = minimum(min_keep, self.count).to(f32)
            lowered.set(minimum(bound, _threshold(self.scores, None, self.count, goal, rank)))
        self.keep_from(lowered.get(), rank)

    def keep_best(self, k: Value) -> None:
        """Keep the k best. For a small k, one pass over buckets first shortens a long list."""
        with when((k <= _BUCKETS // 2) & (self.count > 2 * _BUCKETS)):
            for at in loop(0, _BUCKETS, LANES):
                self._spare[at] = constant(-math.inf, f32, LANES)
            for at, scores in self.vectors():
                self._spare[at % _BUCKETS] = maximum(scores, self._spare.load(at % _BUCKETS, LANES))
            self.keep_from(_threshold(self._spare, None, _BUCKETS, k.to(f32)))
        with when(k < self.count):
            self.keep_from(_threshold(self.scores, None, self.count, k.to(f32)))


class _Record:
    """One row's record in the table that backends/layout/sampling.py describes."""

    def __init__(self, table: Pointer, row: Value) -> None:
        self.table = table
        self._words = table + row * len(Param)

    def integer(self, param: Param) -> Value:
        return self._words[param].to(i64)

    def real(self, param: Param) -> Value:
        return self._words[param].view(f32)


@dataclass(frozen=True)
class BlockMaxima:
    """A tile finds the highest logit in each of `LANES` blocks of one row.

    A block with a logit that is not finite gets NaN, and a block beyond the vocabulary gets -inf.
    """

    vocab_size: int

    @property
    def tiles(self) -> int:
        """How many tiles share a row."""
        return maxima_count(self.vocab_size) // LANES

    def trace(self, tile: Value, frame: Frame) -> None:
        row = tile // self.tiles
        logits = row_of(frame, "logits", row, self.vocab_size).cast(f32)
        out = row_of(frame, "out", row, maxima_count(self.vocab_size)).cast(f32)
        first_block = tile % self.tiles * LANES
        for block in loop(first_block, first_block + LANES):
            maxima = Var(constant(-math.inf, f32, LANES))
            zeros = Var(constant(0, f32, LANES))
            for at in loop(block * _BLOCK, minimum((block + 1) * _BLOCK, self.vocab_size), LANES):
                exists = vector(range(LANES), i32) + at.to(i32) < self.vocab_size
                scores = select(exists, logits.load(at, LANES), logits[at])
                maxima.set(maximum(scores, maxima))
                zeros.set(fma(scores, 0.0, zeros))
            out[block] = lane_max(maxima.get()) + lane_sum(zeros.get())


@dataclass(frozen=True)
class SampleRow:
    """Samples a token from each row of logits, and writes the columns that `Slot` names."""

    vocab_size: int

    def trace(self, tile: Value, frame: Frame) -> None:
        logits = row_of(frame, "logits", tile, self.vocab_size).cast(f32)
        out = row_of(frame, "out", tile, Slot.WIDTH).cast(f32)
        record = _Record(frame.pointer("sampling", i32), tile)
        candidates = _Candidates(frame, self.vocab_size)

        maxima = row_of(frame, "maxima", tile, maxima_count(self.vocab_size)).cast(f32)
        has_nan = Var(constant(0, boolean))
        for at in loop(0, maxima_count(self.vocab_size), LANES):
            has_nan.set(has_nan | any_lane(~(maxima.load(at, LANES) < math.inf)))

        k = _tokens_that_matter(record)
        with when(k > 0):
            candidates.reset_to_best(logits, maxima, record, k)
        with when(k.equals(0)):
            candidates.reset(logits)
            _adjust(candidates, logits, record)
        top, best_place = candidates.best()

        out[Slot.TOKEN] = -1.0
        with when(~has_nan & (top * 0.0).equals(0.0)):
            out[Slot.TOKEN] = candidates.tokens[best_place].to(f32)
            is_random = record.integer(Param.IS_GREEDY).equals(0)
            with when(is_random | (record.integer(Param.FILTERS) > 0)):
                out[Slot.TOKEN] = _filter_and_choose(candidates, record, top).to(f32)
            alternatives = record.integer(Param.ALTERNATIVES)
            with when(alternatives >= 0):
                _log_probabilities(candidates, logits, alternatives, out)


def _tokens_that_matter(record: _Record) -> Value:
    """How many of the best tokens the row's first filter needs, or 0 for all of them."""
    filters = record.integer(Param.FILTERS)
    is_argmax = filters.equals(0) & (record.integer(Param.IS_GREEDY) > 0)
    starts_with_top_k = (filters & (1 << FILTER_BITS) - 1).equals(Filter.TOP_K)
    k = select(starts_with_top_k, record.integer(Param.TOP_K), is_argmax.to(i64))
    return select(record.integer(Param.MASK) >= 0, 0, k)


def _adjusted_scores(logits: Pointer, record: _Record) -> Iterator[tuple[Value, Value]]:
    """Emit loops that yield each token with a bias or a penalty, and its score."""
    lists = ((Param.BIASES, Param.BIASES_END), (Param.ADJUSTMENTS, Param.ADJUSTMENTS_END))
    for start, end in lists:
        for at in loop(record.integer(start), record.integer(end), ADJUSTMENT_WORDS):
            token, penalty, shift = record.table.cast(f32).load(at, ADJUSTMENT_WORDS).split(1)
            logit = logits[token.to(i64)]
            penalised = select(logit > 0.0, logit / penalty, logit * penalty)
            yield token.to(i64), penalised + shift


def _adjust(candidates: _Candidates, logits: Pointer, record: _Record) -> None:
    """Apply the biases, the penalties and the mask to the full list of candidates."""
    for token, score in _adjusted_scores(logits, record):
        candidates.scores[token] = score
    with when(record.integer(Param.MASK) >= 0):
        mask = record.table.cast(u32) + record.integer(Param.MASK)
        lane_bits = vector([1 << lane for lane in range(LANES)], u32)
        for at, scores in candidates.vectors():
            candidates.scores[at] = select((mask[at // LANES] & lane_bits) > 0, scores, -math.inf)


def _filter_and_choose(candidates: _Candidates, record: _Record, best_score: Value) -> Value:
    """Apply the row's filters in their order, and return the token that wins among the rest."""
    top = Var(best_score)
    scale = Var(record.real(Param.INVERSE_TEMPERATURE))  # 1 once the temperature is applied
    min_keep = record.integer(Param.MIN_KEEP)
    for place in loop(len(Filter)):
        stage = record.integer(Param.FILTERS) >> place * FILTER_BITS & (1 << FILTER_BITS) - 1
        with when(stage.equals(Filter.TOP_N_SIGMA)):
            _top_n_sigma(candidates, top.get(), record.real(Param.TOP_N_SIGMA))
        with when(stage.equals(Filter.TOP_K)):
            candidates.keep_best(record.integer(Param.TOP_K))
        with when(stage.equals(Filter.TYPICAL_P)):
            _typical_p(candidates, top.get(), record.real(Param.TYPICAL_P), min_keep)
            top.set(candidates.best()[0])
        with when(stage.equals(Filter.TOP_P)):
            mass = candidates.compute_masses(top.get()) * record.real(Param.TOP_P)
            at_least_best = maximum(mass, 1.0)  # The best token's mass is 1.
            candidates.keep_at_least(min_keep, candidates.bound_by_mass(at_least_best))
        with when(stage.equals(Filter.MIN_P)):
            candidates.keep_at_least(min_keep, top + record.real(Param.LOG_MIN_P))
        with when(stage.equals(Filter.XTC)):
            _xtc(candidates, top.get(), record.real(Param.XTC_THRESHOLD), min_keep)
            top.set(candidates.best()[0])
        with when(stage.equals(Filter.TEMPERATURE)):
            for at, scores in candidates.vectors():
                candidates.scores[at] = (scores - top) * scale
            top.set(0.0)
            scale.set(1.0)

    with when(record.integer(Param.IS_GREEDY).equals(0)):
        key_low = record.integer(Param.KEY_LOW).to(u32)
        key_high = record.integer(Param.KEY_HIGH).to(u32)
        for at, scores in candidates.vectors():
            bits = noise_bits(candidates.tokens.load(at, LANES).to(u32), key_low, key_high)
            uniform = (bits.to(i32).to(f32) + 0.5) * 2.0**-23
            candidates.scores[at] = (scores - top) * scale - log(-log(uniform))
    _, winner = candidates.best()
    return candidates.tokens[winner]


def _top_n_sigma(candidates: _Candidates, top: Value, n: Value) -> None:
    def gap(scores: Value) -> Value:
        return minimum(top - scores, MAX_SIGMA_GAP)

    count = candidates.total(lambda _: constant(1, f32, LANES))
    mean = candidates.total(gap) / count
    variance = candidates.total(lambda scores: (gap(scores) - mean) * (gap(scores) - mean)) / count
    candidates.keep_from(maximum(top - n * sqrt(variance), _LOWEST))


def _typical_p(candidates: _Candidates, top: Value, p: Value, min_keep: Value) -> None:
    mass = candidates.compute_masses(top)
    expected = candidates.total(lambda scores: exp(scores - top) * (scores - top)) / mass

    def nearness(scores: Value) -> Value:
        return -absolute(scores - top - expected)

    bound = candidates.bound_by_mass(maximum(mass * p, _LEAST_MASS), nearness)
    candidates.keep_at_least(min_keep, bound, nearness)


def _xtc(candidates: _Candidates, top: Value, threshold: Value, min_keep: Value) -> None:
    least_mass = candidates.compute_masses(top) * threshold
    lowest = Var(top.broadcast(LANES))
    for _, scores in candidates.vectors():
        reaches_threshold = (scores >= _LOWEST) & (exp(scores - top) >= least_mass)
        lowest.set(minimum(select(reaches_threshold, scores, top), lowest))
    ceiling = reduce(lowest.get(), minimum)

    def passes(scores: Value) -> Value:
        return (scores >= _LOWEST) & (scores <= ceiling)

    with when(candidates.total(lambda scores: passes(scores).to(i32).to(f32)) >= min_keep.to(f32)):
        candidates.keep(passes)


def _log_probabilities(
    candidates: _Candidates, logits: Pointer, count: Value, out: Pointer
) -> None:
    """Write the log-probabilities of the sampled token and of the `count` best, from raw logits."""
    candidates.reset(logits)
    top, _ = candidates.best()
    log_total = log(candidates.compute_masses(top))
    out[Slot.LOGPROB] = logits[out[Slot.TOKEN].to(i64)] - top - log_total
    candidates.keep_best(maximum(count, 1))
    for rank in loop(minimum(count, candidates.count)):
        score, place = candidates.best()
        out[Slot.BEST_TOKENS + rank] = candidates.tokens[place].to(f32)
        out[Slot.BEST_LOGPROBS + rank] = score - top - log_total
        candidates.scores[place] = -math.inf
