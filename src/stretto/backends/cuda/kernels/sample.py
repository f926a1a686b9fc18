"""Sampling, in one block for each row. `graph/sampling.py` defines the result.

A first pass over the vocabulary finds the best token, which ends greedy sampling. A second pass
gives each thread a list of those of its tokens that can still be sampled. If top-k is the first
filter, that is only a few tokens in all. Nothing is sorted: each filter finds a bound, by bisection
on the bits of a float where it has to, and then each thread compacts its list.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stretto.backends.cuda.kernels.outputs import Output
from stretto.backends.cuda.kernels.step import word
from stretto.backends.gpu.arrays import padded
from stretto.backends.gpu.tables import Header
from stretto.backends.layout.sampling import ADJUSTMENT_WORDS, FILTER_BITS, Param
from stretto.graph.sampling import MAX_SIGMA_GAP, Filter, Slot, noise_bits
from stretto.jit.flow import when, while_
from stretto.jit.maths import exp, log, maximum, minimum
from stretto.jit.nvptx import Parameter, current_ptx
from stretto.jit.primitives import absolute, fma, sqrt
from stretto.jit.simt import (
    WARP,
    barrier,
    block_argmax,
    block_index,
    block_reduce,
    shares,
    sort_key,
    steps,
    thread_index,
)
from stretto.jit.values import Pointer, Value, Var, constant, f32, i32, i64, join, select, u32

ENTRY_BYTES = 8  # of a list: a score and its token

_QUAD = 4  # tokens in one load
_LOADS_IN_FLIGHT = 4
_MAX_THREADS = 512
_FILTER_MASK = (1 << FILTER_BITS) - 1
_INFINITY_BITS = 0x7F800000
_LEAST_MASS = 1e-30  # asked for in place of none, so that typical_p keeps one token


def threads_for(vocab_size: int) -> int:
    """A power of two that leaves each thread a few loads."""
    wanted = 1 << (vocab_size // (_QUAD * _LOADS_IN_FLIGHT)).bit_length()
    return min(max(wanted, WARP), _MAX_THREADS)


def list_entries(vocab_size: int) -> int:
    """The entries that the lists of one row may have together."""
    return vocab_size + -vocab_size % (_QUAD * threads_for(vocab_size))


def _zero() -> Value:
    return constant(0, f32)


def _bisect(weight_within: Callable[[Value], Value], goal: Value) -> Value:
    """The least distance within which the block's threads have a weight of `goal`, or infinity."""
    bits = Var(constant(0, i32))
    for place in steps(0, 31):
        bit = constant(1 << 30, i32) >> place
        trial = minimum(bits | bit - 1, _INFINITY_BITS)
        is_short = block_reduce(weight_within(trial.view(f32))) < goal
        bits.set(select(is_short, bits | bit, bits))
    return minimum(bits.get(), _INFINITY_BITS).view(f32)


class _Record:
    """One row's record in the table that `layout/sampling.py` describes."""

    def __init__(self, row: Value) -> None:
        self.table = word(Header.SAMPLING_AT)
        self._start = self.table + row * len(Param)

    def integer(self, param: Param) -> Value:
        return word(self._start + param)

    def real(self, param: Param) -> Value:
        return self.integer(param).view(f32)

    def allows(self, token: Value) -> Value:
        mask = self.integer(Param.MASK)
        bits = word(self.table + select(mask < 0, 0, mask + token // 32))
        return (mask < 0) | (bits >> token % 32 & 1).equals(1)


class _Best:
    """The highest score that a thread has been offered. Of equal ones, the first stays."""

    def __init__(self) -> None:
        self.score = Var(constant(-math.inf, f32))
        self._token = Var(constant(0, i32))

    def offer(self, score: Value, token: Value) -> None:
        self._token.set(select(score > self.score, token, self._token))
        self.score.set(maximum(score, self.score))

    def token_of_block(self) -> Value:
        return block_argmax(sort_key(self.score.get()), self._token.get())


class _Candidates:
    """Each thread's list of tokens, in order of id. No score is above 0, and the block has a 0.

    A filter keeps the scores within some distance of `centre`, which is 0 except for typical_p.
    """

    def __init__(self, lists: Pointer) -> None:
        self._stride = 2 * current_ptx().threads  # so that a warp's entries are neighbours
        self._first = lists + 2 * thread_index()
        self._count = Var(constant(0, i32))
        self.centre = Var(_zero())

    def append(self, score: Value, token: Value) -> None:
        self._first[self._count * self._stride] = join([score, token.view(f32)])
        self._count += 1

    def entries(self, count: Value | None = None) -> Iterator[tuple[Value, Value]]:
        for index in steps(0, self._count.get() if count is None else count):
            score, token = self._first.load(index * self._stride, 2).split(1)
            yield score, token.view(i32)

    def _drained(self) -> Iterator[tuple[Value, Value]]:
        """Loop over the entries, of which only those that are appended again will stay."""
        count = self._count.get()
        self._count.set(0)
        return self.entries(count)

    def _is_within(self, score: Value, distance: Value) -> Value:
        return absolute(score - self.centre) <= distance

    def keep(self, distance: Value, ceiling: Value) -> None:
        for score, token in self._drained():
            with when(self._is_within(score, distance) & (score <= ceiling)):
                self.append(score, token)

    def rescale(self, top: Value, scale: Value) -> None:
        for score, token in self._drained():
            self.append((score - top) * scale, token)

    def own_total(self, term: Callable[[Value], Value]) -> Value:
        total = Var(_zero())
        for score, _ in self.entries():
            total += term(score)
        return total.get()

    def total(self, term: Callable[[Value], Value]) -> Value:
        """The sum of `term(score)` over the lists of all threads."""
        return block_reduce(self.own_total(term))

    def highest(self, term: Callable[[Value], Value]) -> Value:
        top = Var(constant(-math.inf, f32))
        for score, _ in self.entries():
            top.set(maximum(term(score), top))
        return block_reduce(top.get(), maximum)

    def distance_for(self, goal: Value, weight: Callable[[Value], Value]) -> Value:
        """The least distance within which the entries weigh `goal` or more."""

        def weight_within(distance: Value) -> Value:
            return self.own_total(lambda x: select(self._is_within(x, distance), weight(x), 0.0))

        return _bisect(weight_within, goal)


def _one(score: Value) -> Value:
    return constant(1, f32)


def _sigma(candidates: _Candidates) -> Value:
    def gap(score: Value) -> Value:
        return minimum(-score, MAX_SIGMA_GAP)

    count = candidates.total(_one)
    mean = candidates.total(gap) / count
    return sqrt(candidates.total(lambda x: (gap(x) - mean) * (gap(x) - mean)) / count)


def _xtc_ceiling(candidates: _Candidates, least_mass: Value, min_keep: Value) -> Value:
    """The highest score that XTC leaves."""
    ceiling = -candidates.highest(lambda x: select(exp(x) >= least_mass, -x, 0.0))
    left = candidates.total(lambda x: (x <= ceiling).to(i32).to(f32))
    return select(left >= min_keep.to(f32), ceiling, 0.0)


def _apply_filter(candidates: _Candidates, record: _Record, stage: Value) -> None:
    """Each filter states what it keeps, so that the bisections stand in the code only once."""
    distance = Var(_zero())
    ceiling = Var(_zero())
    mass_to_keep = Var(_zero())
    count_to_keep = Var(record.integer(Param.MIN_KEEP))
    mass = candidates.total(exp)

    with when(stage.equals(Filter.TOP_N_SIGMA)):
        distance.set(record.real(Param.TOP_N_SIGMA) * _sigma(candidates))
        count_to_keep.set(0)
    with when(stage.equals(Filter.TOP_K)):
        count_to_keep.set(record.integer(Param.TOP_K))
    with when(stage.equals(Filter.TYPICAL_P)):
        expected = candidates.total(lambda x: exp(x) * maximum(x, -MAX_SIGMA_GAP)) / mass
        candidates.centre.set(expected)
        mass_to_keep.set(maximum(mass * record.real(Param.TYPICAL_P), _LEAST_MASS))
    with when(stage.equals(Filter.TOP_P)):
        mass_to_keep.set(maximum(mass * record.real(Param.TOP_P), 1.0))  # The best token has 1.
    with when(stage.equals(Filter.MIN_P)):
        distance.set(-record.real(Param.LOG_MIN_P))
    with when(stage.equals(Filter.XTC)):
        least_mass = mass * record.real(Param.XTC_THRESHOLD)
        ceiling.set(_xtc_ceiling(candidates, least_mass, count_to_keep.get()))
        distance.set(math.inf)
        count_to_keep.set(0)

    with when(mass_to_keep > 0.0):
        distance.set(candidates.distance_for(mass_to_keep.get(), exp))
    with when(count_to_keep > 1):
        distance.set(maximum(candidates.distance_for(count_to_keep.to(f32), _one), distance))
    candidates.keep(distance.get(), ceiling.get())
    candidates.centre.set(0.0)
    with when(stage.equals(Filter.TYPICAL_P) | stage.equals(Filter.XTC)):  # The best may be gone.
        candidates.rescale(candidates.highest(lambda x: x), constant(1, f32))


def _filter_and_choose(candidates: _Candidates, record: _Record) -> Value:
    """Apply the row's filters in their order, and return the token that wins among the rest."""
    scale = Var(record.real(Param.INVERSE_TEMPERATURE))  # 1 once the temperature is applied
    stages = Var(record.integer(Param.FILTERS))
    with while_(lambda: stages > 0):
        stage = stages & _FILTER_MASK
        with when(stage.equals(Filter.TEMPERATURE)):
            candidates.rescale(_zero(), scale.get())
            scale.set(1.0)
        with when(~stage.equals(Filter.TEMPERATURE)):
            _apply_filter(candidates, record, stage)
        stages.set(stages >> FILTER_BITS)

    key = [record.integer(param).to(u32) for param in (Param.KEY_LOW, Param.KEY_HIGH)]
    is_greedy = record.integer(Param.IS_GREEDY) > 0
    best = _Best()
    for score, token in candidates.entries():
        uniform = (noise_bits(token.to(u32), *key).to(f32) + 0.5) * 2.0**-23
        best.offer(select(is_greedy, score, score * scale - log(-log(uniform))), token)
    return best.token_of_block()


@dataclass(frozen=True)
class SampleRows:
    """Writes the columns that `Slot` names, and each token again as an i32. The grid is (row)."""

    vocab_size: int
    logits: Parameter
    adjusted: Parameter  # the scores of the rows that have biases, penalties or a mask
    lists: Parameter
    output: Output
    sampled_tokens: Parameter

    @property
    def threads(self) -> int:
        return threads_for(self.vocab_size)

    def _scan(self, scores: Pointer) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the thread's tokens: each one's id, its score, and whether there is one."""
        last_quad = (self.vocab_size - 1) // _QUAD * _QUAD
        stride = _QUAD * self.threads
        for start in steps(_QUAD * thread_index(), self.vocab_size, _LOADS_IN_FLIGHT * stride):
            firsts = [start + number * stride for number in range(_LOADS_IN_FLIGHT)]
            quads = [scores.load(minimum(first, last_quad), _QUAD) for first in firsts]
            for first, quad in zip(firsts, quads, strict=True):
                for lane in range(_QUAD):
                    yield first + lane, quad[lane], first + lane < self.vocab_size

    def _adjust(self, logits: Pointer, adjusted: Pointer, record: _Record, faults: Var) -> None:
        for token, logit, exists in self._scan(logits):
            with when(exists):
                faults.set(fma(logit, 0.0, faults))
                adjusted[token] = select(record.allows(token), logit, -math.inf)
        for first, end in (
            (Param.BIASES, Param.BIASES_END),
            (Param.ADJUSTMENTS, Param.ADJUSTMENTS_END),
        ):
            barrier()
            for number in shares((record.integer(end) - record.integer(first)) // ADJUSTMENT_WORDS):
                entry = record.table + record.integer(first) + number * ADJUSTMENT_WORDS
                named, penalty, shift = (word(entry + n).view(f32) for n in range(ADJUSTMENT_WORDS))
                token = named.to(i32)
                logit = logits[token]
                with when(record.allows(token)):
                    adjusted[token] = select(logit > 0.0, logit / penalty, logit * penalty) + shift
        barrier()

    def _list(
        self, row: Value, scores: Pointer, record: _Record, own: Value, top: Value
    ) -> _Candidates:
        """List the tokens. The k-th best of the threads' `own` best is no better than the k-th."""
        reach = Var(constant(math.inf, f32))
        k = record.integer(Param.TOP_K)
        starts_with_top_k = (record.integer(Param.FILTERS) & _FILTER_MASK).equals(Filter.TOP_K)
        with when(starts_with_top_k & (k <= self.threads)):
            reach.set(_bisect(lambda distance: (top - own <= distance).to(i32), k))
        lists = self.lists.pointer() + row.to(i64) * (ENTRY_BYTES * list_entries(self.vocab_size))
        candidates = _Candidates(lists.cast(f32))
        for token, score, exists in self._scan(scores):
            with when(exists & (score > -math.inf) & (top - score <= reach)):
                candidates.append(score - top, token)
        return candidates

    def _put(self, row: Value, column: Value | int, value: Value) -> None:
        with when(thread_index().equals(0)):
            self.output.write(row, constant(0, i32) + column, value)

    def _log_probabilities(self, row: Value, logits: Pointer, token: Value, count: Value) -> None:
        """Write those of the sampled token and of the `count` best, from the raw logits."""
        last = Var(constant(0, i32))
        last_logit = Var(constant(math.inf, f32))
        top = Var(_zero())
        log_total = Var(_zero())
        for rank in steps(0, maximum(count, 1)):
            best = _Best()
            for each, logit, exists in self._scan(logits):
                follows = (logit < last_logit) | logit.equals(last_logit) & (each > last)
                best.offer(select(exists & follows, logit, -math.inf), each)
            last.set(best.token_of_block())
            last_logit.set(logits[last])
            with when(rank.equals(0)):
                top.set(last_logit)
                total = Var(_zero())
                for _, logit, exists in self._scan(logits):
                    total += select(exists, exp(logit - top), 0.0)
                log_total.set(log(block_reduce(total.get())))
            with when(rank < count):
                self._put(row, rank + Slot.BEST_TOKENS, last.to(f32))
                self._put(row, rank + Slot.BEST_LOGPROBS, last_logit - top - log_total)
        self._put(row, Slot.LOGPROB, logits[token] - top - log_total)

    def trace(self) -> None:
        row = block_index(0)
        record = _Record(row)
        logits = self.logits.pointer(f32) + row.to(i64) * padded(self.vocab_size)
        adjusted = self.adjusted.pointer(f32) + row.to(i64) * padded(self.vocab_size)
        faults = Var(_zero())  # It becomes NaN if a logit is not finite.
        is_adjusted = (
            (record.integer(Param.MASK) >= 0)
            | (record.integer(Param.BIASES) < record.integer(Param.BIASES_END))
            | (record.integer(Param.ADJUSTMENTS) < record.integer(Param.ADJUSTMENTS_END))
        )
        with when(is_adjusted):
            self._adjust(logits, adjusted, record, faults)
        scores = logits.unless(is_adjusted, adjusted)

        best = _Best()
        for each, score, exists in self._scan(scores):
            faults.set(fma(select(exists & ~is_adjusted, score, 0.0), 0.0, faults))
            best.offer(select(exists, score, -math.inf), each)
        token = Var(best.token_of_block())
        top = scores[token]
        is_sound = fma(top, 0.0, block_reduce(faults.get())).equals(0.0)

        is_random = record.integer(Param.IS_GREEDY).equals(0)
        with when(is_sound & (is_random | (record.integer(Param.FILTERS) > 0))):
            candidates = self._list(row, scores, record, best.score.get(), top)
            token.set(_filter_and_choose(candidates, record))
        result = select(is_sound, token, -1)
        with when(thread_index().equals(0)):
            self.sampled_tokens.pointer(i32)[row] = result
            for column in steps(0, Slot.WIDTH):
                self.output.write(
                    row, column, select(column.equals(Slot.TOKEN), result.to(f32), 0.0)
                )
        alternatives = record.integer(Param.ALTERNATIVES)
        with when(is_sound & (alternatives >= 0)):
            self._log_probabilities(
                row, logits, token.get(), minimum(alternatives, self.vocab_size)
            )
