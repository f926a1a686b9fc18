"""Splits a command line into flags and their values, whichever server the flags belong to."""

import difflib
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import click

from stretto.compat.flags.rows import Native, Row
from stretto.compat.flags.table import ROWS

MODEL = "MODEL"  # stands in `Argument.flag` for the positional argument


@dataclass(frozen=True)
class Argument:
    """One flag with its value, which is None for a switch."""

    flag: str
    value: str | None
    origin: str  # the flag or the variable that the user wrote, for messages

    @property
    def text(self) -> str:
        return self.value or ""


class FlagParser:
    """Knows the flags of the table and those of a click command."""

    def __init__(self, parameters: Iterable[click.Parameter]) -> None:
        self.options = {
            spelling: parameter
            for parameter in parameters
            if isinstance(parameter, click.Option)
            for spelling in (*parameter.opts, *parameter.secondary_opts)
        }

    def knows(self, flag: str) -> bool:
        return flag in ROWS or flag in self.options

    def row(self, flag: str) -> Row:
        """The flag's row. For one of the command's own flags, a row that describes its value."""
        if flag in ROWS and not isinstance(ROWS[flag], Native):
            return ROWS[flag]
        option = self.options[flag]
        if option.is_flag:
            return Native(flag)
        is_value_optional = isinstance(option.flag_value, str | float)
        if not is_value_optional:
            return Native(f"{flag} VALUE")
        return Native(f"{flag} [X]" if option.type is click.FLOAT else f"{flag} [VALUE]")

    def parse(self, line: Iterable[str]) -> Iterator[Argument]:
        words = deque(line)
        while words:
            word = words.popleft()
            if word == "--":
                yield from (Argument(MODEL, each, MODEL) for each in words)
                return
            if not word.startswith("-") or word == "-":
                yield Argument(MODEL, word, MODEL)
                continue
            flag, value = self._split_word(word)
            metavar = self.row(flag).metavar
            if value is not None and not metavar:
                raise click.UsageError(f"{flag} takes no value")
            if value is None and metavar:
                value = self._take_value(flag, metavar, words)
            yield Argument(flag, value, flag)

    def _take_value(self, flag: str, metavar: str, words: deque[str]) -> str | None:
        """Remove the flag's value from the words that follow the flag."""
        if metavar.startswith("["):
            has_value = words and not words[0].startswith("-") and fits(metavar, words[0])
            return words.popleft() if has_value else None
        if not words or (words[0].startswith("--") and self.knows(words[0])):
            raise click.UsageError(f"{flag} needs a value")
        return words.popleft()

    def _split_word(self, word: str) -> tuple[str, str | None]:
        """Return the flag in a word and any value attached to it, as in --port=80 and -t4."""
        flag, equals, value = word.partition("=")
        if flag.startswith("--"):
            flag = flag.replace("_", "-")
        if self.knows(flag):
            return flag, value if equals else None

        for dashes in ("--", "-"):
            meant = dashes + flag.lstrip("-")
            if self.knows(meant):
                raise click.UsageError(f"{flag} is not a known flag; did you mean {meant}?")
        known = [*self.options, *ROWS]
        short = self.options.get(word[:2])
        if short and not short.is_flag:
            # -afoo is -a foo, but -ngll is more likely a mistyped -ngl.
            looks_like_flag = re.fullmatch(r"[a-zA-Z-]+", flag)
            is_typo = difflib.get_close_matches(flag, known, cutoff=0.75)
            if not looks_like_flag or (short.type is click.STRING and not is_typo):
                return word[:2], word[2:]
        close = difflib.get_close_matches(flag, known, n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise click.UsageError(f"{flag:.80} is not a known flag{hint}")


def fits(metavar: str, value: str) -> bool:
    """Whether a value is of the kind that a row's `metavar` describes."""
    metavar = metavar.strip("[]")
    if "|" in metavar:
        return value.lower() in metavar.split("|")
    convert = {"N": int, "X": float}.get(metavar, str)
    try:
        convert(value)
    except ValueError:
        return False
    return True
