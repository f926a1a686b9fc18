"""What sampling means: Gumbel-max over filtered logits, with noise that depends on nothing else.

The noise is a hash of (seed, position, token id), so neither batch-mates nor a draft can change
the token that is drawn.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.base.options import MAX_LOGPROBS


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How one row picks its token. The steps apply in the order of these fields."""

    # token: (penalty, shift). The penalty divides a positive logit and multiplies a negative one.
    adjustments: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    top_k: int = 0  # 0 keeps all; tokens that tie with the last one kept are kept too
    top_p: float = 1.0
    min_p: float = 0.0
    temperature: float = 0.0  # 0 takes the best token, and the lowest id among equals
    key: int = 0  # 64 bits that seed the noise
    alternatives: int | None = None  # None skips log-probabilities
    allowed: bytes | None = None  # one bit for each token, lowest first; it applies before top_k

    def __post_init__(self) -> None:
        if self.top_k < 0 or not 0 <= (self.alternatives or 0) <= MAX_LOGPROBS:
            raise ValueError("top_k or the number of alternatives is out of range")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-6 or self.top_k == 1

    @property
    def only_token(self) -> int | None:
        """The token that is forced, if no other is allowed."""
        bits = int.from_bytes(self.allowed or b"", "little")
        return bits.bit_length() - 1 if bits.bit_count() == 1 else None

    def allows(self, token: int) -> bool:
        mask = self.allowed
        return mask is None or (token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1))

    @property
    def log_min_p(self) -> float:
        return math.log(self.min_p) if self.min_p > 0 else -math.inf


class Slot(IntEnum):
    """The row that sampling yields. An f32 holds a token id exactly."""

    TOKEN = 0  # -1 if the logits are not numbers, or every token is banned
    LOGPROB = 1  # under the model's own distribution, before any adjustment or filter
    BEST_TOKENS = 2
    BEST_LOGPROBS = BEST_TOKENS + MAX_LOGPROBS
    WIDTH = BEST_LOGPROBS + MAX_LOGPROBS


def noise_key(seed: int, position: int) -> int:
    """SplitMix64's output for this position."""
    z = (seed * 0xD1342543DE82EF95 + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def noise_bits(tokens: Any, key_low: Any, key_high: Any) -> Any:
    """23 random bits for each token, on any u32 arithmetic: 24 could round to a uniform of 1."""

    def mix(h: Any) -> Any:  # MurmurHash3's finaliser
        h = (h ^ h >> 16) * 0x85EBCA6B
        h = (h ^ h >> 13) * 0xC2B2AE35
        return h ^ h >> 16

    return mix(mix(tokens + key_low) ^ key_high) >> 9


def gumbel_noise(tokens: NDArray[np.uint32], key: int) -> NDArray[np.float64]:
    uniform = (noise_bits(tokens, key % 2**32, key >> 32) + 0.5) / 2**23
    return np.asarray(-np.log(-np.log(uniform)))


def sample(logits: NDArray[np.float32], draw: SamplingParams) -> NDArray[np.float32]:
    row = np.zeros(Slot.WIDTH, np.float32)
    scores = logits.copy()
    for token, (penalty, shift) in draw.adjustments.items():
        scores[token] = (
            logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
        ) + shift
    if draw.allowed is not None:
        bits = np.frombuffer(draw.allowed, np.uint8)
        scores[np.unpackbits(bits, count=len(scores), bitorder="little") == 0] = -np.inf
    if not (np.isfinite(logits).all() and np.isfinite(scores.max())):
        row[Slot.TOKEN] = -1
        return row
    token = int(scores.argmax()) if draw.is_greedy else _gumbel_max(scores - scores.max(), draw)
    row[Slot.TOKEN] = token
    if draw.alternatives is not None:
        logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64))
        best = np.argsort(-logits, kind="stable")[: draw.alternatives]
        row[Slot.LOGPROB] = logprobs[token]
        row[Slot.BEST_TOKENS :][: len(best)] = best
        row[Slot.BEST_LOGPROBS :][: len(best)] = logprobs[best]
    return row


def _gumbel_max(scores: NDArray[np.float32], draw: SamplingParams) -> int:
    ranked = np.sort(scores)[::-1]
    if draw.top_k:
        ranked = ranked[ranked >= ranked[: draw.top_k][-1]]
    if draw.top_p < 1:
        mass = np.cumsum(np.exp(ranked.astype(np.float64)))
        ranked = ranked[: np.searchsorted(mass, draw.top_p * mass[-1]) + 1]
    kept = np.flatnonzero(scores >= max(ranked[-1], draw.log_min_p)).astype(np.uint32)
    return int(kept[np.argmax(scores[kept] / draw.temperature + gumbel_noise(kept, draw.key))])
