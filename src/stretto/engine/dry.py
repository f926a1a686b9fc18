"""DRY ("don't repeat yourself"), llama.cpp's penalty for repeating a sequence of tokens.

If the newest n tokens occurred earlier, the token that followed them there would extend the
repetition. From n = `dry_allowed_length` on, that token's logit is lowered by
`dry_multiplier * dry_base ** (n - dry_allowed_length)`. A repetition cannot reach back past a
sequence breaker, and a token that holds a breaker is never penalised.

Breakers are found in the tokens' text, so a breaker counts however it was tokenized.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stretto.base.logit_bias import MAX_BIAS
from stretto.base.options import Options


@dataclass(frozen=True)
class Repeats:
    """What DRY knows at one position. It is immutable, so the nodes of a draft can share it."""

    window: NDArray[np.int32]  # the newest tokens, as many as DRY looks at
    # For each index, how many tokens that end there equal the window's last tokens. Entries near
    # the start may also count tokens that have left the window.
    match_lengths: NDArray[np.int32]
    since_breaker: int  # tokens after the one that completed the newest breaker
    text_tail: bytes  # the end of the text, in which a breaker may have begun


class DryPenalty:
    """Computes DRY for one request. Each token costs a few vector passes over the window."""

    def __init__(self, options: Options, bytes_of: Callable[[int], bytes]) -> None:
        self._options = options
        self._bytes_of = bytes_of
        self._breakers = [each.encode() for each in options.dry_sequence_breakers]
        self._longest_breaker = max(map(len, self._breakers), default=1)
        self._is_breaker: dict[int, bool] = {}
        last_n = options.dry_penalty_last_n
        self._newest = slice(-last_n if last_n > 0 else 0, None)

    def start(self, prompt: Sequence[int]) -> Repeats:
        """Return the state after a prompt."""
        window = list(prompt[self._newest])
        pieces = [self._bytes_of(token) for token in window]
        text = b"".join(pieces)
        breaker_ends = [text.rfind(each) + len(each) for each in self._breakers if each in text]
        piece_starts = np.cumsum([0, *map(len, pieces)])[:-1]
        return Repeats(
            window=np.array(window, np.int32),
            match_lengths=np.array(_prefix_matches(window[::-1])[::-1], np.int32),
            since_breaker=int(np.sum(piece_starts >= max(breaker_ends, default=0))),
            text_tail=text[-self._longest_breaker :],
        )

    def after(self, repeats: Repeats, token: int) -> Repeats:
        """Return the state after one more token."""
        window = np.append(repeats.window, np.int32(token))
        extended = np.append(np.int32(0), repeats.match_lengths) + 1
        text = repeats.text_tail + self._bytes_of(token)
        old_bytes = len(repeats.text_tail)
        completes_breaker = any(
            each in text[max(old_bytes - len(each) + 1, 0) :] for each in self._breakers
        )
        return Repeats(
            window=window[self._newest],
            match_lengths=np.where(window == token, extended, 0)[self._newest],
            since_breaker=0 if completes_breaker else repeats.since_breaker + 1,
            text_tail=text[-self._longest_breaker :],
        )

    def penalties(self, repeats: Repeats) -> dict[int, float]:
        """Return what to subtract from the logit of each token that would extend a repetition."""
        allowed = self._options.dry_allowed_length
        if repeats.since_breaker < allowed:
            return {}
        ends = np.flatnonzero(repeats.match_lengths[:-1] >= allowed)
        if not len(ends):
            return {}
        lengths = np.minimum(repeats.match_lengths[ends], ends + 1).clip(max=repeats.since_breaker)
        followers = repeats.window[ends + 1]
        longest = np.full(followers.max() + 1, -1, np.int32)  # by token id
        np.maximum.at(longest, followers, lengths.astype(np.int32))
        tokens = np.flatnonzero(longest >= allowed)
        return {
            token: self._penalty(length - allowed)
            for token, length in zip(tokens.tolist(), longest[tokens].tolist(), strict=True)
            if not self._holds_breaker(token)
        }

    def _penalty(self, excess: int) -> float:
        """The penalty is capped, since the power would overflow for a long repetition."""
        growth = min(excess * math.log(self._options.dry_base), math.log(MAX_BIAS))
        penalty = self._options.dry_multiplier * math.exp(growth)
        return min(max(penalty, -MAX_BIAS), MAX_BIAS)

    def _holds_breaker(self, token: int) -> bool:
        if token not in self._is_breaker:
            text = self._bytes_of(token)
            self._is_breaker[token] = any(each in text for each in self._breakers)
        return self._is_breaker[token]


def _prefix_matches(tokens: list[int]) -> list[int]:
    """Return, for each index, how many tokens from there on equal the first tokens.

    This is the Z algorithm, which takes linear time.
    """
    count = len(tokens)
    matches = [count] * count
    start = end = 0  # of the match that reaches furthest
    for at in range(1, count):
        length = min(matches[at - start], end - at) if at < end else 0
        while at + length < count and tokens[length] == tokens[at + length]:
            length += 1
        matches[at] = length
        if at + length > end:
            start, end = at, at + length
    return matches
