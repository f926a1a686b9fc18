"""Literal tokens: those that are recognised in text as they are spelled, before any merging."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from stretto.base.pacing import Pause, never_pause
from stretto.text.vocabulary import Vocabulary

_SEARCH_WINDOW = 1 << 12  # characters that are searched between two pauses
_HEAD = 8  # of a spelling's characters, so many are used to find where it might start


def _candidates(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the first character of each spelling, and of little else.

    It asks only that each character be one which some spelling has in that place. So it stays
    small for thousands of spellings, and still skips a long run of "<" without Python's help.
    """
    heads = defaultdict(set)  # by their length
    for spelling in spellings:
        heads[min(len(spelling), _HEAD)].add(spelling[:_HEAD])
    branches = []
    firsts = set()
    for alike in heads.values():
        first, *rest = [_any_of(place) for place in zip(*alike, strict=True)]
        branches.append(f"(?<={first})(?={''.join(rest)})")
        firsts |= {head[0] for head in alike}
    return re.compile(f"{_any_of(firsts)}(?:{'|'.join(branches)})" if branches else "(?!)")


def _any_of(characters: Iterable[str]) -> str:
    return f"[{re.escape(''.join(sorted(set(characters))))}]"


class Spellings:
    """Finds any of a set of strings in a text."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._spellings = frozenset(spellings)
        lengths = defaultdict(set)
        for spelling in self._spellings:
            lengths[spelling[0]].add(len(spelling))
        # For each first character, the lengths of the spellings that start with it, longest first.
        self._lengths = {first: sorted(found, reverse=True) for first, found in lengths.items()}
        self._candidates = _candidates(self._spellings)

    def find_all(self, text: str, pause: Pause = never_pause) -> Iterator[tuple[int, str]]:
        """Each position at which a spelling starts, with the longest one there."""
        for window in range(0, len(text), _SEARCH_WINDOW):
            pause()
            end = window + _SEARCH_WINDOW
            for found in self._candidates.finditer(text, window, end + _HEAD):
                start = found.start()
                if start >= end:
                    break
                for length in self._lengths[found[0]]:
                    candidate = text[start : start + length]
                    if candidate in self._spellings:
                        yield start, candidate
                        break


class Literals:
    """Cuts text at some of a vocabulary's literal tokens: the leftmost first, then the longest."""

    def __init__(self, vocabulary: Vocabulary, tokens: Iterable[int]) -> None:
        self._ids = {vocabulary.tokens[token]: token for token in tokens}
        self._spellings = Spellings(self._ids)
        # Phi-3's markers swallow the white space after them, and only its name says so.
        name = vocabulary.metadata.text("general.name", "").lower()
        swallowing = []
        if vocabulary.model == "llama" and ("phi-3" in name or "phi3" in name):
            plain = ("<unk>", "<s>", "<|endoftext|>")
            swallowing = [token for text, token in self._ids.items() if text not in plain]
        self._lstrip = set(vocabulary.extra.items("lstrip_token_ids", int, []))
        self._rstrip = set(vocabulary.extra.items("rstrip_token_ids", int, swallowing))

    def split(self, text: str, pause: Pause = never_pause) -> Iterator[str | int]:
        """The literal tokens' ids, and the text before, between and after them."""
        done = 0
        for start, spelling in self._spellings.find_all(text, pause):
            if start < done:
                continue
            token = self._ids[spelling]
            before = text[done:start]
            yield before.rstrip() if token in self._lstrip else before
            yield token
            done = start + len(spelling)
            while token in self._rstrip and text[done : done + 1].isspace():
                done += 1
        yield text[done:]
