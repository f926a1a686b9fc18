"""Markup: the fixed text that a model writes around names, keys and values.

It is a string with holes, each of which is one private-use character. A grammar enforces markup
exactly. A parser reads it word by word, with any white space between the words.
"""

import re
from itertools import takewhile

from stretto.text.lark import Lark
from stretto.text.reader import Parsing, Reader

NAME = "\ue000"  # the name of the tool
CALL_ID = "\ue001"  # an id that the model invents, and that is thrown away
INDEX = "\ue002"  # the number of the call, which is thrown away too
_HOLE = re.compile(f"([{NAME}{CALL_ID}{INDEX}])")
_HOLE_RULES = {CALL_ID: "/[a-zA-Z0-9]{9}/", INDEX: "/[0-9]{1,4}/"}

# Text that prose hardly ever holds, and that is often a control token.
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\]|```json")
_ATOM = re.compile(rf"{MARKER.pattern}|<[^<>\n]*>?|\w+|.", re.DOTALL)
_WORD = re.compile(rf"{MARKER.pattern}|<[^<>\s]*|(?:(?!{MARKER.pattern})[^<\s])+")


def atoms(text: str) -> list[str]:
    """Cut text into tags, words and single characters, which a comparison never cuts further."""
    return _ATOM.findall(text)


def common_prefix(first: str, second: str) -> str:
    """Find the atoms with which two texts begin."""
    return "".join(_shared_start(atoms(first), atoms(second)))


def common_suffix(first: str, second: str) -> str:
    """Find the atoms with which two texts end."""
    return "".join(reversed(_shared_start(atoms(first)[::-1], atoms(second)[::-1])))


def _shared_start(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def words(text: str) -> list[str]:
    """Cut text without holes at its white space and around its markers."""
    return _WORD.findall(text)


def literals(markup: str) -> list[str]:
    """List the texts before, between and after the holes. Some may be empty."""
    return _HOLE.split(markup)[::2]


def filled(markup: str, name: str, index: int) -> str:
    """Write markup out for one call."""
    values = {NAME: name, CALL_ID: f"{index:09}", INDEX: str(index)}
    return _HOLE.sub(lambda hole: values[hole[0]], markup)


def rule(lark: Lark, markup: str, name: str = "") -> str:
    """Write an expression for markup, with this name in it."""
    expressions = []
    for part in re.split(f"([{CALL_ID}{INDEX}])", markup):
        if part in _HOLE_RULES:
            expressions.append(_HOLE_RULES[part])
            continue
        before, *afters = part.split(NAME)
        if not afters:
            expressions.append(lark.literal(before))
        for after in afters:
            expressions.append(lark.around(before, name, after))
            before = ""
    return " ".join(expressions)


def accept(reader: Reader, text: str) -> Parsing[bool]:
    """Read all the words of a text without holes, or else nothing."""
    return reader.attempt(_read_every_word(reader, text))


def _read_every_word(reader: Reader, text: str) -> Parsing[bool]:
    for word in words(text):
        if not (yield from reader.token(word)):
            return False
    return True


def skim(reader: Reader, markup: str) -> Parsing[bool]:
    """Read as much of the markup as the model wrote. Tell whether its last word was there."""
    texts = literals(markup)
    was_found = True
    for number, text in enumerate(texts):
        if number and was_found:
            yield from read_hole(reader, text)
        for word in words(text):
            was_found = yield from accept(reader, word)
    return was_found


def read_hole(reader: Reader, following: str, *endings: str) -> Parsing[str]:
    """Read a name, a key or an id. It ends at the text that follows it, or with its line."""
    ending = following.strip()[:1] or "<"
    return (yield from reader.text_before(ending, "\n", *filter(None, endings))).strip()
