"""Arguments in Python's syntax, `(city="Oslo", days=2)`, as LFM2 and OLMo 3 write them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stretto.text.lark import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.schemas.shapes import ANY, Constants, Option, Scalar, Shape
from stretto.text.tools import unquoted
from stretto.text.tools.form import (
    ArgumentSyntax,
    Calls,
    ObjectWriter,
    compact,
    loads_or_text,
    members_of,
)
from stretto.text.tools.tool import Signature

_QUOTES = ('"', "'")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {c: c for c in "\\/'\""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}  # after each letter that starts a numeric escape
_SINGLE_QUOTED = r"/'([^'\\]|\\[\\'\x22nrt])*'/"
_WORDS_BY_TYPE = {"boolean": ("True", "False"), "null": ("None",)}


@dataclass(frozen=True)
class PythonArguments(ArgumentSyntax):
    """Keyword arguments. A value is a literal of Python or of JSON, since models mix the two."""

    name = "Python"
    opening = "("

    def parse(self, reader: Reader, calls: Calls, tool_name: str) -> Parsing[None]:
        yield from reader.token("(")
        writer = ObjectWriter(calls)
        while not (yield from reader.token(")")):
            key = yield from reader.text_before("=", ")")
            if not (yield from reader.accept("=")):
                yield from reader.accept(")")
                break
            writer.key(key.strip())
            yield from reader.space()
            if (yield from reader.peek()) in _QUOTES:
                yield from _stream_string(reader, calls)
            else:
                text = yield from _read_literal(reader)
                calls.arguments(compact(unquoted.parse_word(text.strip())))
            yield from reader.token(",")
        writer.close()

    def grammar(self, lark: Lark, tool: Signature) -> str:
        def member(name: str | None, shape: Shape) -> str:
            key = "/[A-Za-z_][A-Za-z0-9_-]*=/" if name is None else lark.around("", name, "=")
            return f"{key} {_value_rule(lark, shape)}"

        insides = [members_of(lark, option, member, '", "') for option in tool.options]
        return f'"(" {lark.choice(insides)} ")"'

    def spell(self, arguments: Mapping[str, Any]) -> str:
        members = (
            f"{key}={repr(value) if isinstance(value, bool | None) else compact(value)}"
            for key, value in arguments.items()
        )
        return f"({', '.join(members)})"


def _stream_string(reader: Reader, calls: Calls) -> Parsing[None]:
    """Pass on a quoted string as JSON, piece by piece.

    Some templates do not escape quotes, so a quote ends the string only if the argument ends too.
    """

    def emit(text: str) -> None:
        calls.arguments(compact(text)[1:-1])

    quote = yield from reader.character()
    calls.arguments('"')
    while (yield from reader.until([quote, "\\"], emit)):
        if (yield from reader.character()) == "\\":
            emit((yield from _read_escape(reader)))
            continue
        space = yield from reader.space()
        if (yield from reader.peek()) in (",", ")", ""):
            break
        emit(quote + space)
    calls.arguments('"')


def _read_escape(reader: Reader) -> Parsing[str]:
    """Read what follows a backslash. An escape that means nothing stays as it is, as in Python."""
    letter = yield from reader.character()
    if letter not in _HEX_DIGITS:
        return _ESCAPES.get(letter, f"\\{letter}")
    digits = yield from _read_hex(reader, _HEX_DIGITS[letter])
    code = int(digits, 16) if len(digits) == _HEX_DIGITS[letter] else -1
    written = f"\\{letter}{digits}"
    if 0xD800 <= code <= 0xDFFF:  # JSON writes a rare character as two such escapes.
        if (yield from reader.accept("\\u")):
            written += "\\u" + (yield from _read_hex(reader, 4))
        pair = loads_or_text(f'"{written}"')
        return pair if len(pair) == 1 else written
    return chr(code) if 0 <= code <= 0x10FFFF else written


def _read_hex(reader: Reader, most: int) -> Parsing[str]:
    digits = ""
    while len(digits) < most and re.fullmatch("[0-9a-fA-F]", (yield from reader.peek())):
        digits += yield from reader.character()
    return digits


def _read_literal(reader: Reader) -> Parsing[str]:
    """Read the text of a value, up to the comma or bracket that ends its argument."""
    parts: list[str] = []
    depth = 0
    quote = ""
    while True:
        marks = [quote, "\\"] if quote else [*_QUOTES, *"()[]{},"]
        mark = yield from reader.until(marks, parts.append)
        if mark is None or (not (quote or depth) and mark in ",)"):
            return "".join(parts)
        parts.append((yield from reader.character()))
        if mark == "\\":
            parts.append((yield from reader.character()))
        elif mark in _QUOTES:
            quote = "" if quote else mark
        elif mark in "([{":
            depth += 1
        elif mark != ",":
            depth = max(depth - 1, 0)


def _value_rule(lark: Lark, shape: Shape) -> str:
    """Write an expression for a value as JSON, or in Python's spelling where that is simple."""
    if shape == ANY:
        return _any_value_rule(lark)
    spellings = [rule for option in shape for rule in _python_spellings(lark, option)]
    return lark.choice([lark.json(shape), *spellings])


def _python_spellings(lark: Lark, option: Option) -> list[str]:
    if isinstance(option, Constants):
        simple = (each for each in option.values if isinstance(each, str | bool | None))
        return [lark.around("", repr(each), "") for each in simple]
    if option == Scalar("string"):
        return [_SINGLE_QUOTED]
    if isinstance(option, Scalar):
        return [lark.literal(word) for word in _WORDS_BY_TYPE.get(option.type, ())]
    return []


def _any_value_rule(lark: Lark) -> str:
    return lark.nested(
        rf"""start: value
value: STRING | NUMBER | WORD | "[" (value (COMMA value)*)? "]" | "{{" (pair (COMMA pair)*)? "}}"
pair: STRING /: ?/ value
COMMA: /, ?/
STRING: {_SINGLE_QUOTED} | /"([^"\\]|\\.)*"/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?/
WORD: /True|False|None|true|false|null/"""
    )
