"""Parsing text that is still arriving.

A parser is a generator. It reads with `yield from reader.method()`, and the method yields whenever
it needs more text. The owner feeds the reader and resumes the parser, so the result does not depend
on how the text was cut into pieces.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from stretto.text.stream import unfinished

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]  # a parser whose result is a T
Emit: TypeAlias = Callable[[str], object]  # receives text as soon as it is certain

_JSON_SYNTAX = re.compile(r'["\\{}\[\],\s]')
_NEVER = "(?!)"


class Reader:
    """The text that has arrived, and a parser's position in it."""

    def __init__(self) -> None:
        self.consumed: list[str] | None = None  # While this is a list, it records what is read.
        self._text = ""
        self._position = 0
        self._has_ended = False
        self._attempted: list[str] | None = None  # what has been read in the outermost `attempt`

    def feed(self, text: str, *, last: bool) -> None:
        """Add text. After the `last` piece, no method waits for more."""
        self._text = self._text[self._position :] + text
        self._position = 0
        self._has_ended = last

    def _take(self, count: int) -> str:
        return self._take_to(self._position + count)

    def _take_to(self, end: int) -> str:
        taken = self._text[self._position : end]
        self._position = end
        if self.consumed is not None:
            self.consumed.append(taken)
        if self._attempted is not None:
            self._attempted.append(taken)
        return taken

    def attempt(self, parser: Parsing[bool]) -> Parsing[bool]:
        """Run a parser, and put back all that it read if it returns False."""
        outer = self._attempted
        attempted = self._attempted = [] if outer is None else outer
        start = len(attempted)
        has_succeeded = yield from parser
        self._attempted = outer
        if has_succeeded:
            return True
        count = len(attempted) - start
        text = "".join(attempted[start:])
        del attempted[start:]
        if self.consumed and count:
            del self.consumed[-count:]
        if len(text) <= self._position:
            self._position -= len(text)
        else:  # Its start came in an earlier piece.
            self._text = text + self._text[self._position :]
            self._position = 0
        return False

    def peek(self) -> Parsing[str]:
        """Return the next character without reading it, or an empty string at the end."""
        while self._position == len(self._text) and not self._has_ended:
            yield
        return self._text[self._position : self._position + 1]

    def character(self) -> Parsing[str]:
        """Read and return the next character, or an empty string at the end."""
        return self._take(len((yield from self.peek())))

    def sees(self, literal: str) -> Parsing[bool]:
        """Tell whether this text comes next, without reading it."""
        while True:
            ahead = self._text[self._position : self._position + len(literal)]
            if self._has_ended or ahead == literal or not literal.startswith(ahead):
                return ahead == literal
            yield

    def accept(self, literal: str) -> Parsing[bool]:
        """Read this text if it comes next, and tell whether it did."""
        is_next = yield from self.sees(literal)
        if is_next:
            self._take(len(literal))
        return is_next

    def space(self) -> Parsing[str]:
        """Read any white space, and return it."""
        skipped = []
        while (yield from self.peek()).isspace():
            skipped.append(self._take(1))
        return "".join(skipped)

    def token(self, literal: str) -> Parsing[bool]:
        """Read any white space, and then `accept` this text."""
        yield from self.space()
        return (yield from self.accept(literal))

    def until(self, markers: Sequence[str], emit: Emit) -> Parsing[str | None]:
        """Emit the text before the first marker. Return that marker unread, or None at the end.

        Of markers that start at the same place, the longest wins.
        """
        markers = sorted(markers, key=len, reverse=True)
        pattern = re.compile("|".join(map(re.escape, markers)) or _NEVER)
        longest = len(markers[0]) if markers else 0
        while True:
            found = pattern.search(self._text, self._position)
            end = self._text[max(self._position, len(self._text) - longest) :]
            held = 0 if self._has_ended else unfinished(end, markers)
            if found and found.start() < len(self._text) - held:
                emit(self._take_to(found.start()))
                return found[0]
            emit(self._take_to(len(self._text) - held))
            if self._has_ended:
                return None
            yield

    def text_before(self, *markers: str) -> Parsing[str]:
        """Read and return the text before the first marker."""
        parts: list[str] = []
        yield from self.until(markers, parts.append)
        return "".join(parts)

    def json_value(self, emit: Emit) -> Parsing[None]:
        """Emit one JSON value as it is written. Only its brackets and quotes are looked at."""
        depth = 0
        in_string = False
        while (yield from self.peek()):
            found = _JSON_SYNTAX.search(self._text, self._position)
            emit(self._take_to(found.start() if found else len(self._text)))
            if not found:
                continue
            mark = found[0]
            if not (depth or in_string or mark in '"{['):  # It ends a number or a word.
                return
            emit(self._take(1))
            if mark == "\\":
                if (yield from self.peek()):
                    emit(self._take(1))
            elif mark == '"':
                in_string = not in_string
            elif mark in "{[" and not in_string:
                depth += 1
            elif mark in "}]" and not in_string:
                depth -= 1
            if not (depth or in_string):
                return

    def json_text(self) -> Parsing[str]:
        """Read one JSON value, and return its text."""
        parts: list[str] = []
        yield from self.json_value(parts.append)
        return "".join(parts)
