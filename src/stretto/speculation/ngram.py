"""The n-gram drafter, which learns across requests what the model tends to write.

It blends two tables: the counts of all answers under the request's salt, and those of the request's
own text. Nothing that it learns is written to disk. Only priming.py stores counts.
"""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from stretto.memory.sequence import Sequence
from stretto.speculation.controller import Controller
from stretto.speculation.counts import Counts, NgramCounts, as_text
from stretto.speculation.drafter import Drafter
from stretto.speculation.tree import AcceptanceRates, Node

# Each known context is evidence for its followers, weighed against 1 for "some other token". By the
# context's length, these are the weights of one occurrence, if it always had the same follower.
# They are rounded from a least-squares fit of the probabilities to answers of SmolLM2-1.7B.
# Lengths 8 and 16 are the long matches. Within the request's own text, prompt lookup finds those.
_ANSWER_WEIGHTS = {1: 0.25, 2: 0.5, 3: 0.6, 4: 0.4, 8: 2.0, 16: 12.0}
_OWN_WEIGHTS = {1: 0.4, 2: 0.6, 3: 0.4, 4: 1.0}
_COMMON_WEIGHT = 0.8  # of the most common tokens together, which fill rows that are nearly free
_LONGEST = max(_ANSWER_WEIGHTS)
PRIMED_LENGTHS = (1, 2, 3, 4)  # Longer contexts rarely recur on another topic.

# Proposals that rest on a long match, or on a passage being copied, learn acceptance rates apart.
_LONG_MATCH = 8
_COPY_EVIDENCE = 0.4

# In each of two generations. A token of new text adds about five contexts of 170 bytes.
_MAX_CONTEXTS = 2**17  # under all salts together
_CONTEXTS_PER_SALT = 8  # An empty table takes about the memory of so many, and counts as those.
_MAX_OWN_CONTEXTS = 2**13
_PROMPT_TOKENS = 1024  # Counting more of a prompt's end would delay the answer's second token.
# Every step empties the CPU's caches, so an answer's tokens are counted several at a time.
_COUNTING_BATCH = 32
_MAX_CANDIDATES = 5  # that a node gets as its children


@dataclass
class _OwnText:
    """The counts of one sequence's own tokens."""

    counted: int  # the sequence's length when they were last brought up to date
    counts: NgramCounts = field(default_factory=lambda: NgramCounts(list(_OWN_WEIGHTS)))


class NgramDrafter(Drafter):
    """Grows each draft best first, from the counts of the tokens before each node."""

    def __init__(self, primed: Counts | None = None) -> None:
        self._primed = primed
        self._by_salt: dict[bytes, NgramCounts] = {}  # by `_salt_digest`
        self._no_answers = self._new_table()  # for a salt that has no table yet
        self._young_contexts = 0  # under all salts together
        self._uncounted: dict[Sequence, int] = {}  # how many of each answer's newest tokens
        self._own: dict[Sequence, _OwnText] = {}
        self._rates = AcceptanceRates()

    def retain(self, sequences: Collection[Sequence]) -> None:
        for sequence in self._own.keys() - sequences:
            del self._own[sequence]
        for sequence in [each for each in self._uncounted if each not in sequences]:
            self._count_answer(sequence)

    def _new_table(self) -> NgramCounts:
        return NgramCounts(list(_ANSWER_WEIGHTS), self._primed)

    def observe(self, sequence: Sequence, count: int) -> None:
        self._uncounted[sequence] = self._uncounted.get(sequence, 0) + count
        if self._uncounted[sequence] >= _COUNTING_BATCH:
            self._count_answer(sequence)

    def _count_answer(self, sequence: Sequence) -> None:
        count = self._uncounted.pop(sequence)
        digest = _salt_digest(sequence)
        if digest not in self._by_salt:
            self._by_salt[digest] = self._new_table()
        answers = self._by_salt[digest]
        if not answers.young:
            self._young_contexts += _CONTEXTS_PER_SALT
        text = as_text(sequence.tokens[-count - _LONGEST :])
        self._young_contexts -= len(answers.young)
        answers.add(text, len(text) - count)
        self._young_contexts += len(answers.young)
        if self._young_contexts >= _MAX_CONTEXTS:
            self._by_salt = {salt: each for salt, each in self._by_salt.items() if each.young}
            for each in self._by_salt.values():
                each.age()
            self._young_contexts = 0

    def _own_counts(self, sequence: Sequence) -> NgramCounts:
        """Return the counts of the sequence's text, which are updated only when it drafts."""
        if sequence not in self._own:
            self._own[sequence] = _OwnText(0)
        own = self._own[sequence]
        new = min(len(sequence.tokens) - own.counted, _PROMPT_TOKENS)
        text = as_text(sequence.tokens[-new - own.counts.lengths[-1] :])
        own.counts.add(text, len(text) - new)
        own.counted = len(sequence.tokens)
        if len(own.counts.young) >= _MAX_OWN_CONTEXTS:
            own.counts.age()
        return own.counts

    def propose(self, controller: Controller) -> None:
        for draft in controller.drafts:
            sequence = draft.sequence
            expand = partial(
                self._add_children,
                self._by_salt.get(_salt_digest(sequence), self._no_answers),
                self._own_counts(sequence),
                as_text(sequence.tokens[-_LONGEST:]),
            )
            controller.grow(draft, expand)

    def _add_children(self, answers: NgramCounts, own: NgramCounts, text: str, node: Node) -> None:
        earlier = node.evidence()
        probabilities, matched = _predict(answers, own, text + as_text(node.path), earlier)
        best = sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:_MAX_CANDIDATES]
        for token in dict.fromkeys([*best, *earlier]):
            kind = (matched >= _LONG_MATCH, earlier.get(token, 0) > _COPY_EVIDENCE)
            node.propose(token, self._rates.near(probabilities[token], kind), replaces=True)


def _salt_digest(sequence: Sequence) -> bytes:
    """A short key for the sequence's salt, which a client can make many kilobytes long."""
    return hashlib.blake2b(sequence.cache_salt, digest_size=16).digest()


def _predict(
    answers: NgramCounts, own: NgramCounts, text: str, earlier: dict[int, float]
) -> tuple[dict[int, float], int]:
    """Return the probabilities of some next tokens, and the longest context that was known.

    `earlier` has the weights of the tokens that other drafters have proposed. A context's weight is
    divided by its number of different followers, as in Witten-Bell smoothing.
    """
    evidence = []
    matched = 0
    for counts, weights in ((answers, _ANSWER_WEIGHTS), (own, _OWN_WEIGHTS)):
        for length, weight in weights.items():
            followers = counts.followers(text[-length:])
            if not followers:
                break
            unlisted = followers.total - sum(count for _, count in followers.listed)
            evidence.append((followers, weight / (len(followers.listed) + unlisted)))
            matched = max(matched, length)
    if answers.common.total:
        evidence.append((answers.common, _COMMON_WEIGHT / answers.common.total))
    total = 1 + sum(earlier.values()) + sum([each.total * weight for each, weight in evidence])
    probabilities = {token: weight / total for token, weight in earlier.items()}
    for followers, weight in evidence:
        share = weight / total
        for token, count in followers.listed:
            probabilities[token] = probabilities.get(token, 0.0) + count * share
    return probabilities, matched
