"""The definition of sampling in NumPy, which the kernels of every back end must match.

A row's logits are adjusted (biases, penalties, a grammar's mask) and pass through filters with
llama.cpp's meanings. The token is then chosen by the Gumbel-max trick: add noise to each score and
take the highest. The noise is a hash of the seed, the position and the token id, so neither the
other rows of a batch nor a draft can change the sampled token.

Unlike llama.cpp's filters, these never split a tie: tokens with equal scores stay or go together.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.base.limits import MAX_LOGPROBS
from stretto.base.logit_bias import NO_BIAS, LogitBias

MIN_TEMPERATURE = 1e-6  # A lower temperature means greedy decoding.
# top_n_sigma counts a score at most this far below the best, so that its square fits an f32.
MAX_SIGMA_GAP = 1e15

Scores: TypeAlias = NDArray[np.float32]


class Filter(IntEnum):
    """A stage between the adjusted logits and the choice of a token, in the default order."""

    TOP_N_SIGMA = 1  # keeps tokens within n standard deviations of the best score
    TOP_K = auto()  # keeps the k best tokens
    TYPICAL_P = auto()  # keeps mass p of the tokens whose surprisal is nearest to the entropy
    TOP_P = auto()  # keeps mass p of the best tokens
    MIN_P = auto()  # keeps tokens that are at least p times as likely as the best
    XTC = auto()  # of the tokens that reach a threshold probability, keeps only the least likely
    TEMPERATURE = auto()  # divides the scores


_MAY_REMOVE_BEST = (Filter.TYPICAL_P, Filter.XTC)


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How one row chooses its token. The defaults give greedy decoding."""

    # For each token, (penalty, shift). The penalty divides a positive logit and multiplies a
    # negative one, and then the shift is added. An entry here replaces the token's `logit_bias`.
    adjustments: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    top_k: int = 0  # 0 keeps all tokens
    top_p: float = 1.0
    min_p: float = 0.0
    temperature: float = 0.0  # 0 takes the best token, and the lowest id among equals
    key: int = 0  # 64 bits that seed the noise
    alternatives: int | None = None  # how many top log-probabilities to report; None reports none
    allowed: bytes | None = None  # a mask with one bit for each token, lowest bit first
    logit_bias: LogitBias = field(default_factory=lambda: NO_BIAS)
    top_n_sigma: float = 0.0
    typical_p: float = 1.0
    xtc_probability: float = 0.0  # that XTC applies to this row
    xtc_threshold: float = 0.1
    min_keep: int = 0  # the fewest tokens that typical_p, top_p, min_p and XTC may leave
    order: tuple[Filter, ...] = tuple(Filter)

    def __post_init__(self) -> None:
        if min(self.top_k, self.min_keep) < 0 or not 0 <= (self.alternatives or 0) <= MAX_LOGPROBS:
            raise ValueError("top_k, min_keep or the number of alternatives is out of range")
        if len(set(self.order)) < len(self.order) or Filter.TEMPERATURE not in self.order:
            raise ValueError("the order must hold the temperature, and no filter twice")

    @property
    def is_greedy(self) -> bool:
        """Whether the row takes the best token that `filters` leave, without noise."""
        return self.temperature < MIN_TEMPERATURE or self.top_k == 1

    @property
    def filters(self) -> list[Filter]:
        """The filters that can change this row's token, in the order in which they apply.

        The temperature is listed only if a filter follows it. Otherwise it is applied together
        with the noise.
        """
        filters: list[Filter] = []
        for each in self.order:
            if self._leaves_one_token(each):
                while filters and filters[-1] not in _MAY_REMOVE_BEST:
                    filters.pop()
                break
            if self._is_on(each):
                filters.append(each)
        return filters[:-1] if filters[-1:] == [Filter.TEMPERATURE] else filters

    def _leaves_one_token(self, stage: Filter) -> bool:
        if stage is Filter.TEMPERATURE:
            return self.temperature < MIN_TEMPERATURE
        return stage is Filter.TOP_K and self.top_k == 1

    def _is_on(self, stage: Filter) -> bool:
        match stage:
            case Filter.TOP_N_SIGMA:
                return self.top_n_sigma > 0
            case Filter.TOP_K:
                return self.top_k > 0
            case Filter.TYPICAL_P:
                return self.typical_p < 1
            case Filter.TOP_P:
                return self.top_p < 1
            case Filter.MIN_P:
                return self.min_p > 0
            case Filter.XTC:
                # The coin is one more hash of the key, and so is independent of the noise.
                can_apply = self.xtc_probability > 0 and self.xtc_threshold <= 0.5
                return can_apply and noise_key(self.key, 0) < self.xtc_probability * 2.0**64
            case Filter.TEMPERATURE:
                return True

    @property
    def log_min_p(self) -> float:
        return math.log(self.min_p) if self.min_p > 0 else -math.inf

    @property
    def only_token(self) -> int | None:
        """The token that is forced, if the mask allows no other."""
        bits = int.from_bytes(self.allowed or b"", "little")
        return bits.bit_length() - 1 if bits.bit_count() == 1 else None

    def allows(self, token: int) -> bool:
        """Whether the mask allows the token. It allows none beyond its end."""
        if self.allowed is None:
            return True
        byte, bit = divmod(token, 8)
        return byte < len(self.allowed) and bool(self.allowed[byte] >> bit & 1)

    @property
    def named_tokens(self) -> list[int]:
        """Token ids that include the lowest and the highest of those that a kernel will index."""
        biased = self.logit_bias.tokens
        return [*self.adjustments, *biased[:1], *biased[-1:]]

    def within(self, vocab_size: int) -> "SamplingParams":
        """Return a copy for a model that has only so many tokens."""
        adjustments = {t: change for t, change in self.adjustments.items() if t < vocab_size}
        return replace(self, adjustments=adjustments, logit_bias=self.logit_bias.below(vocab_size))


class Slot(IntEnum):
    """The columns of the f32 row that sampling yields. An f32 holds a token id exactly."""

    TOKEN = 0  # -1 if a logit is not finite, or every token is banned
    LOGPROB = 1  # under the model's own distribution, before any adjustment or filter
    BEST_TOKENS = 2
    BEST_LOGPROBS = BEST_TOKENS + MAX_LOGPROBS
    WIDTH = BEST_LOGPROBS + MAX_LOGPROBS


def noise_key(seed: int, position: int) -> int:
    """Return the 64-bit key of the noise at a position. The mixing is SplitMix64's."""
    z = (seed * 0xD1342543DE82EF95 + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def noise_bits(tokens: Any, key_low: Any, key_high: Any) -> Any:
    """Return 23 random bits for each token, using NumPy's or the JIT's u32 arithmetic.

    With 24 bits, the uniform number made from them could round to 1 in an f32.
    """

    def mix(h: Any) -> Any:  # MurmurHash3's finaliser
        h = (h ^ h >> 16) * 0x85EBCA6B
        h = (h ^ h >> 13) * 0xC2B2AE35
        return h ^ h >> 16

    return mix(mix(tokens + key_low) ^ key_high) >> 9


def gumbel_noise(tokens: NDArray[np.uint32], key: int) -> NDArray[np.float64]:
    """Return the standard Gumbel noise that these tokens get under a key."""
    uniform = (noise_bits(tokens, key % 2**32, key >> 32) + 0.5) / 2**23
    return np.asarray(-np.log(-np.log(uniform)))


def sample(logits: Scores, params: SamplingParams) -> NDArray[np.float32]:
    """Choose one row's token, and return the columns that `Slot` names."""
    row = np.zeros(Slot.WIDTH, np.float32)
    scores = _adjusted(logits, params)
    if not (np.isfinite(logits).all() and np.isfinite(scores.max())):
        row[Slot.TOKEN] = -1
        return row

    tokens, scores = filtered(scores, params)
    if params.is_greedy:
        token = tokens[np.argmax(scores)]
    else:
        temperature = 1 if Filter.TEMPERATURE in params.filters else params.temperature
        token = tokens[np.argmax(scores / temperature + gumbel_noise(tokens, params.key))]
    row[Slot.TOKEN] = token

    if params.alternatives is not None:
        logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64))
        best = np.argsort(-logits, kind="stable")[: params.alternatives]
        row[Slot.LOGPROB] = logprobs[token]
        row[Slot.BEST_TOKENS :][: len(best)] = best
        row[Slot.BEST_LOGPROBS :][: len(best)] = logprobs[best]
    return row


def _adjusted(logits: Scores, params: SamplingParams) -> Scores:
    """Return the logits after biases, penalties and the mask."""
    scores = logits.copy()
    scores[np.asarray(params.logit_bias.tokens)] += np.asarray(params.logit_bias.biases, np.float32)
    for token, (penalty, shift) in params.adjustments.items():
        logit = logits[token]
        scores[token] = (logit / penalty if logit > 0 else logit * penalty) + shift
    if params.allowed is not None:
        mask = np.frombuffer(params.allowed, np.uint8)
        scores[np.unpackbits(mask, count=len(scores), bitorder="little") == 0] = -np.inf
    return scores


def filtered(scores: Scores, params: SamplingParams) -> tuple[NDArray[np.uint32], Scores]:
    """Return the tokens that the filters leave, and their scores relative to the best of them."""
    tokens = np.flatnonzero(np.isfinite(scores)).astype(np.uint32)
    scores = scores[tokens] - scores.max()
    for stage in params.filters:
        if stage is Filter.TEMPERATURE:
            scores = scores / np.float32(params.temperature)
            continue
        kept = _kept_by(stage, scores, params)
        tokens = tokens[kept]
        scores = scores[kept] - scores[kept].max()
    return tokens, scores


def _kept_by(stage: Filter, scores: Scores, params: SamplingParams) -> NDArray[np.bool_]:
    """Return which scores one filter keeps. The best score is 0."""
    probabilities = np.exp(scores.astype(np.float64))
    probabilities /= probabilities.sum()
    match stage:
        case Filter.TOP_N_SIGMA:
            sigma = np.maximum(scores, -MAX_SIGMA_GAP).std(dtype=np.float64)
            return np.asarray(scores >= -params.top_n_sigma * sigma)
        case Filter.TOP_K:
            return _highest(scores, params.top_k)
        case Filter.TYPICAL_P:
            # A token's surprisal minus the entropy is the expected score minus its own.
            nearness = -np.abs(scores - probabilities @ scores)
            count = _count_with_mass(nearness, probabilities, params.typical_p)
            return _highest(nearness, max(count, params.min_keep))
        case Filter.TOP_P:
            count = _count_with_mass(scores, probabilities, params.top_p)
            return _highest(scores, max(count, params.min_keep))
        case Filter.MIN_P:
            count = int(np.sum(scores >= params.log_min_p))
            return _highest(scores, max(count, params.min_keep))
        case Filter.XTC:
            kept = scores <= scores[probabilities >= params.xtc_threshold].min(initial=0)
            return np.asarray(kept | (kept.sum() < params.min_keep))
    raise ValueError(f"{stage.name} removes no tokens")


def _highest(values: NDArray[Any], count: int) -> NDArray[np.bool_]:
    """Return which values are among the `count` highest, or tie with one of those."""
    return np.asarray(values >= np.sort(values)[-count:][0])


def _count_with_mass(values: NDArray[Any], probabilities: NDArray[np.float64], mass: float) -> int:
    """Return how many tokens, taken from the highest value down, have this total probability."""
    cumulative = np.cumsum(probabilities[np.argsort(-values)])
    return int(np.searchsorted(cumulative, mass * cumulative[-1])) + 1
