"""N-gram counts: which tokens have followed each context, within a bound on memory.

Tokens are held as text, one character for each, so that a context is a slice and hashes quickly.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple, Protocol

MAX_FOLLOWERS = 8  # that a context lists. A draft rarely has room for more than four.
# A context's counts are halved at this total, so that a new habit can displace an old one.
_MAX_TOTAL = 256
_COMMON_TOKENS = 6  # are offered after any context. They are mostly punctuation and articles.
_COMMON_PERIOD = 128  # tokens between two rankings of those, which take too long for every step
_KEPT_UNIGRAMS = 64  # when the counts age


def as_text(tokens: Iterable[int]) -> str:
    return "".join([chr(token % (sys.maxunicode + 1)) for token in tokens])


class Followers(NamedTuple):
    """What came after one context. It never changes, so tables can share it."""

    total: int  # how often the context occurred, which includes followers that are not listed
    listed: tuple[tuple[int, int], ...]  # (token, count), the most frequent first

    def with_token(self, token: int) -> "Followers":
        counts = dict(self.listed)
        # Of equal counts the newest comes first, so a full list drops the oldest of its rarest.
        pairs = [(token, counts.pop(token, 0) + 1), *counts.items()]
        pairs.sort(key=itemgetter(1), reverse=True)
        if len(pairs) > MAX_FOLLOWERS:
            del pairs[-2 if pairs[-1][0] == token else -1]
        if self.total < _MAX_TOTAL:
            return Followers(self.total + 1, tuple(pairs))
        halved = tuple((token, count // 2) for token, count in pairs if count > 1)
        return Followers((self.total + 1) // 2, halved)


class Counts(Protocol):
    """Counts that can be read."""

    common: Followers  # of the empty context

    def followers(self, context: str) -> Followers | None: ...


class NgramCounts:
    """The followers of contexts of several lengths, and the most common tokens of all.

    The contexts are in two generations. Each call of `age` forgets those that have not occurred
    since the call before. A context that is not known starts from its counts in `primed`.
    """

    def __init__(self, lengths: Sequence[int], primed: Counts | None = None) -> None:
        self.lengths = lengths  # ascending
        self.young: dict[str, Followers] = {}
        self._old: dict[str, Followers] = {}
        self._primed = primed
        self.common = primed.common if primed else Followers(0, ())
        self._unigrams = Counter(dict(self.common.listed))
        self._tokens = self.common.total

    def followers(self, context: str) -> Followers | None:
        known = self.young.get(context) or self._old.get(context)
        if known or not self._primed:
            return known
        return self._primed.followers(context)

    def add(self, text: str, start: int) -> None:
        """Count the tokens from index `start` on. Those before it serve only as context."""
        for end in range(start, len(text)):
            token = ord(text[end])
            first_sight = Followers(1, ((token, 1),))
            for length in self.lengths:
                if length > end:
                    break
                context = text[end - length : end]
                known = self.followers(context)
                self.young[context] = known.with_token(token) if known else first_sight
            self._unigrams[token] += 1
        self._tokens += len(text) - start
        if self._tokens >= self.common.total + min(_COMMON_PERIOD, self.common.total):
            self._rank_common_tokens()

    def _rank_common_tokens(self) -> None:
        self.common = Followers(self._tokens, tuple(self._unigrams.most_common(_COMMON_TOKENS)))

    def age(self) -> None:
        self._old = self.young
        self.young = {}
        kept = self._unigrams.most_common(_KEPT_UNIGRAMS)
        self._unigrams = Counter({token: count // 2 for token, count in kept})
        self._tokens //= 2
        self._rank_common_tokens()
