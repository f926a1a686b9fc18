"""Parsing text that is still arriving. A parser is a generator that yields to wait for more."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from stretto.text.stream import unfinished

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], object]

_JSON_SYNTAX = re.compile(r'["\\{}\[\],\s]')


class Reader:
    def __init__(self) -> None:
        self._text, self._at, self.ended = "", 0, False
        self.consumed: list[str] | None = None  # while set, it records what is read

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last

    def _take(self, end: int) -> str:
        taken, self._at = self._text[self._at : end], end
        if self.consumed is not None:
            self.consumed.append(taken)
        return taken

    def peek(self) -> Parsing[str]:
        """The next character; none at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Parsing[bool]:
        while True:
            ahead = self._text[self._at : self._at + len(literal)]
            if self.ended or ahead == literal or not literal.startswith(ahead):
                return ahead == literal
            yield

    def accept(self, literal: str) -> Parsing[bool]:
        found = yield from self.sees(literal)
        self._take(self._at + len(literal) * found)
        return found

    def space(self) -> Parsing[str]:
        skipped = []
        while (yield from self.peek()).isspace():
            skipped.append(self._take(self._at + 1))
        return "".join(skipped)

    def token(self, literal: str) -> Parsing[bool]:
        """`accept`, after any white space."""
        yield from self.space()
        return (yield from self.accept(literal))

    def until(self, markers: Sequence[str], emit: Emit) -> Parsing[str | None]:
        """Emit the text before the first marker, and return that marker without reading it."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            if found := pattern.search(self._text, self._at):
                emit(self._take(found.start()))
                return found[0]
            held = 0 if self.ended else unfinished(self._text[self._at :], markers)
            emit(self._take(len(self._text) - held))
            if self.ended:
                return None
            yield

    def text_before(self, *markers: str) -> Parsing[str]:
        parts: list[str] = []
        yield from self.until(markers, parts.append)
        return "".join(parts)

    def json_value(self, emit: Emit) -> Parsing[None]:
        """Emit one JSON value as it is written. Only its brackets and quotes are looked at."""
        depth, in_string = 0, False
        while (yield from self.peek()):
            found = _JSON_SYNTAX.search(self._text, self._at)
            emit(self._take(found.start() if found else len(self._text)))
            if not found:
                continue
            if not (depth or in_string or found[0] in '"{['):
                return
            emit(mark := self._take(self._at + 1))
            if mark == "\\" and (yield from self.peek()):
                emit(self._take(self._at + 1))
            elif mark == '"':
                in_string = not in_string
            elif not in_string:
                depth += (mark in "{[") - (mark in "}]")
            if not (depth or in_string):
                return

    def json_text(self) -> Parsing[str]:
        parts: list[str] = []
        yield from self.json_value(parts.append)
        return "".join(parts)
