"""Prompt lookup (n-gram) drafting: propose what followed the newest tokens earlier in the text."""

from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stretto.memory.sequence import Sequence
from stretto.speculation.controller import Controller
from stretto.speculation.counts import as_text
from stretto.speculation.drafter import Drafter
from stretto.speculation.tree import AcceptanceRate, AcceptanceRates, Draft

# Matches are grouped by length, from each of these up to the next. Each group learns its own
# acceptance rate, starting from this prior.
_PRIORS = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.6, 6: 0.7, 9: 0.8, 14: 0.88, 22: 0.93}
_GROUPS = list(_PRIORS)
_MAX_MATCH = _GROUPS[-1]  # Longer matches are not told apart.
_MATCHES_USED = 2  # The longest matches each become a branch of the draft.

# A match of this length means that the answer is copying a passage. After an edit breaks the match,
# the copy is taken to go on at the same distance while half of the recent tokens agree there.
_COPY_MATCH = 6
_RECENT_TOKENS = 8
_RESUMED_COPY_PRIOR = 0.5


class Match(NamedTuple):
    """An earlier occurrence of a text's last tokens."""

    end: int  # the index of the token that followed it
    length: int


def matches(text: str, min_length: int) -> Iterator[Match]:
    """Yield earlier occurrences of the text's end, each longer and further back than the last.

    Tokens are searched as text, because `str.rfind` is far faster than a Python loop.
    """
    length = min_length
    end = len(text) - 1
    while length <= _MAX_MATCH:
        start = text.rfind(text[-length:], 0, end)
        if start < 0:
            return
        end = start + length
        while length < min(end, _MAX_MATCH) and text[end - length - 1] == text[-length - 1]:
            length += 1
        yield Match(end, length)
        length += 1


@dataclass
class _History:
    """What prompt lookup remembers of one sequence between steps."""

    text: str = ""  # the sequence's tokens, as `as_text` gives them
    copy_distance: int = 0  # how far back the passage lies that was last being copied, if any


class LookupDrafter(Drafter):
    """Drafts from the sequence's own tokens. It goes on from a network's chain if there is one."""

    def __init__(self, min_match: int, max_chain: int | None) -> None:
        """A match needs `min_match` tokens, and gives at most `max_chain` draft tokens."""
        self._min_match = min_match
        self._max_chain = max_chain
        self._rates = AcceptanceRates()
        self._histories: dict[Sequence, _History] = {}

    def retain(self, sequences: Collection[Sequence]) -> None:
        for sequence in self._histories.keys() - sequences:
            del self._histories[sequence]

    def propose(self, controller: Controller) -> None:
        for draft in controller.drafts:
            self._propose_for(draft, controller.min_probability)

    def extend(self, controller: Controller) -> None:
        for draft in controller.drafts:
            if draft.tip:
                self._propose_for(draft, controller.min_probability)

    def _propose_for(self, draft: Draft, min_probability: float) -> None:
        history = self._histories.setdefault(draft.sequence, _History())
        history.text += as_text(draft.sequence.tokens[len(history.text) :])
        text = history.text + as_text((draft.tip or draft.root).path)

        longest = list(matches(text, self._min_match))[::-1][:_MATCHES_USED]
        if longest and longest[0].length >= _COPY_MATCH and not draft.tip:
            history.copy_distance = len(text) - longest[0].end
        for rank, match in enumerate(longest):
            self._copy(draft, match, self._rate(match.length, rank), min_probability)

        source = len(text) - history.copy_distance
        if history.copy_distance and all(match.end != source for match in longest):
            distances = range(1, min(source, _RECENT_TOKENS) + 1)
            agrees = [text[source - back] == text[-back] for back in distances]
            if 2 * sum(agrees) >= _RECENT_TOKENS:
                # Whether the last two tokens agree tells if the edit is over.
                rate = self._rates.of(("resumed copy", *agrees[:2]), _RESUMED_COPY_PRIOR)
                self._copy(draft, Match(source, _COPY_MATCH), rate, min_probability)

    def _rate(self, length: int, rank: int = 0) -> AcceptanceRate:
        """Return the rate of matches of about this length. Rank 0 is a text's longest match."""
        group = _GROUPS[bisect_right(_GROUPS, length) - 1]
        return self._rates.of((group, rank), _PRIORS[group] / (1 + rank))

    def _copy(
        self, draft: Draft, match: Match, rate: AcceptanceRate, min_probability: float
    ) -> None:
        """Propose the tokens that followed a match, as a chain. `rate` is that of the first."""
        tokens = draft.sequence.tokens
        node = draft.tip or draft.root
        drafted = node.path
        probability = node.cumulative_probability
        count = draft.max_depth - node.depth
        if self._max_chain is not None:
            count = min(count, self._max_chain)
        for copied, source in enumerate(range(match.end, match.end + count), 1):
            # A copy that reaches the sequence's end goes on through its own tokens, as a loop does.
            token = tokens[source] if source < len(tokens) else drafted[source - len(tokens)]
            drafted.append(token)
            existing = node.children.get(token)
            if existing and existing.estimate >= rate.value:
                node = existing  # A better proposal says the same, so this one would teach nothing.
            else:
                node = node.propose(token, rate)
            probability *= node.estimate
            if probability < min_probability:
                return
            rate = self._rate(match.length + copied)
