"""Keeps a user's text from being read as control tokens.

A chat template makes one string of its own markers and the user's text. Before it runs, the
first character of anything in the user's text that could spell a control token is replaced by a
run of digits. The tokenizer cuts the prompt at the control tokens that are left, which are the
template's, and then puts the characters back.

Digits pass unchanged through everything that templates do to text, such as `tojson`, `trim`,
`upper` and Python's `repr`. Text without such a spelling reaches the template as it is.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from stretto.base.errors import InputError
from stretto.base.nesting import MAX_NESTING
from stretto.base.pacing import Pause, never_pause
from stretto.text.literals import Spellings

# No user can know this mark. It has only one 9, so it cannot overlap with itself.
_MARK = "9" + "".join(secrets.choice("012345678") for _ in range(17))
_ESCAPE = re.compile(rf"{_MARK}([0-9]{{7}})")  # the mark, and a code point
MAX_ESCAPES = 1 << 20  # in one string; each stands for at least one token


def is_escaped(text: str) -> bool:
    return _MARK in text


def unescape(text: str) -> str:
    """The text with every escaped character put back."""
    return _ESCAPE.sub(lambda found: chr(int(found[1])), text)


class Escaper:
    """Escapes the spellings of a vocabulary's control tokens."""

    def __init__(self, spellings: Iterable[str]) -> None:
        spellings = list(spellings)
        self._whole = Spellings(spellings)
        self._longest = max(map(len, spellings), default=0)
        # A template may put its own text, or another string, right beside the user's. So the
        # parts of a spelling are escaped too, where they touch an end of the string.
        self._heads = {each[:cut] for each in spellings for cut in range(1, len(each))}
        self._tails = {each[cut:] for each in spellings for cut in range(1, len(each))}
        self._interiors = {each[1:-1] for each in spellings if len(each) > 2}

    def escape(self, value: Any, pause: Pause = never_pause, depth: int = 0) -> Any:
        """A copy of a JSON value in which no string or key spells a control token."""
        if isinstance(value, str):
            return self._escape_text(value, pause)
        if depth > MAX_NESTING:
            raise InputError(f"messages and tools may be nested {MAX_NESTING} deep", "messages")
        if isinstance(value, Mapping):
            return {
                self.escape(key, pause): self.escape(each, pause, depth + 1)
                for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.escape(each, pause, depth + 1) for each in value]
        return value

    def _escape_text(self, text: str, pause: Pause) -> str:
        positions = self._partial_spellings(text)
        for position, _ in self._whole.find_all(text, pause):
            positions.append(position)
            if len(positions) > MAX_ESCAPES:
                message = f"a text may spell {MAX_ESCAPES} control tokens; shorten it"
                raise InputError(message, "messages")
        parts = []
        done = 0
        for position in sorted(set(positions)):
            parts.append(f"{text[done:position]}{_MARK}{ord(text[position]):07}")
            done = position + 1
        return "".join(parts) + text[done:]

    def _partial_spellings(self, text: str) -> list[int]:
        """Where a part of a spelling starts that the text's neighbours could complete."""
        body = text.strip()  # as many templates do
        start = len(text) - len(text.lstrip())
        lengths = range(1, min(len(body), self._longest) + 1)
        positions = [start + len(body) - n for n in lengths if body[-n:] in self._heads]
        if body in self._interiors or any(body[:n] in self._tails for n in lengths):
            positions.append(start)
        return positions
