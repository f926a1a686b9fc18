"""Drafts from the sequence's own history: what followed its newest tokens before."""

from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from stretto.memory.sequence import Sequence
from stretto.speculation.controller import Round
from stretto.speculation.drafter import Drafter
from stretto.speculation.tree import Draft, Node, Rate, Rates

# Matches are told apart by these lengths. Each kind starts from a hope and learns its own rate.
_HOPES = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.6, 6: 0.7, 9: 0.8, 14: 0.88, 22: 0.93}
_LENGTHS = list(_HOPES)
_COPYING = 6  # a match so long that the answer is taken to be copying from there
_RECENT = 8


def _spelled(tokens: list[int]) -> str:
    """A character for each token, since `str.rfind` searches far faster than Python could."""
    return "".join([chr(token % 0x110000) for token in tokens])


def matches(text: str, least: int) -> Iterator[tuple[int, int]]:
    """Where the text's end has ended before, and how much of it: ever more, and further back."""
    length, stop = least, len(text) - 1
    while length <= _LENGTHS[-1] and (start := text.rfind(text[-length:], 0, stop)) >= 0:
        stop = start + length
        while length < min(stop, _LENGTHS[-1]) and text[stop - length - 1] == text[-length - 1]:
            length += 1
        yield stop, length
        length += 1


@dataclass
class _History:
    text: str = ""
    distance: int = 0  # back to what was last copied


class Lookup(Drafter):
    def __init__(self, least: int, most: int | None) -> None:
        """It needs a match of `least` tokens, and adds at most `most` in one chain."""
        self._least, self._most, self._rates = least, most, Rates()
        self._histories: dict[Sequence, _History] = {}

    def retain(self, sequences: Collection[Sequence]) -> None:
        self._histories = {s: self._histories[s] for s in sequences if s in self._histories}

    def grow(self, round: Round) -> None:
        for draft in round.drafts:
            history = self._histories.setdefault(draft.sequence, _History())
            history.text += _spelled(draft.sequence.tokens[len(history.text) :])
            node = draft.tip or draft.root
            text = history.text + _spelled(node.path)
            found = list(matches(text, self._least))[::-1]
            if found and found[0][1] >= _COPYING and not draft.tip:
                history.distance = len(text) - found[0][0]
            for rank, (source, length) in enumerate(found[:2]):
                self._copy(draft, node, source, length, self._rate(length, rank), round.least)
            source = len(text) - history.distance
            if history.distance and source not in dict(found[:2]):
                # An edit has broken the match, and the copy may well go on in step.
                same = [text[source - n] == text[-n] for n in range(1, min(source, _RECENT) + 1)]
                if 2 * sum(same) >= _RECENT:
                    rate = self._rates.of(("in step", *same[:2]), 0.5)
                    self._copy(draft, node, source, _COPYING, rate, round.least)

    def _rate(self, length: int, rank: int = 0) -> Rate:
        kind = _LENGTHS[bisect_right(_LENGTHS, length) - 1]
        return self._rates.of((kind, rank), _HOPES[kind] / (1 + rank))

    def _copy(
        self, draft: Draft, node: Node, source: int, length: int, rate: Rate, least: float
    ) -> None:
        tokens, guessed, chance = draft.sequence.tokens, node.path, node.chance
        most = draft.depth - node.depth
        for at in range(source, source + (most if self._most is None else min(most, self._most))):
            guessed.append(tokens[at] if at < len(tokens) else guessed[at - len(tokens)])
            if (known := node.children.get(guessed[-1])) and known.odds >= rate.value:
                node = known  # A better guess has said the same, and this one teaches nothing.
            else:
                node = node.offer(guessed[-1], rate, is_fresh=False)
            if (chance := chance * node.odds) < least:
                return
            length += 1
            rate = self._rate(length)
