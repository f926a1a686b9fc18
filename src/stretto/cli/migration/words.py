"""Splitting a command line into flags and values, whichever server's the flags are."""

import difflib
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import click

from stretto.cli.migration.rows import Native, Row
from stretto.cli.migration.table import ROWS

MODEL = "MODEL"  # in place of a flag, for the argument


@dataclass(frozen=True)
class Given:
    flag: str
    value: str | None
    origin: str  # the flag or the variable that the user wrote


class Grammar:
    """The table's flags, and those of a command."""

    def __init__(self, parameters: Iterable[click.Parameter]) -> None:
        self.options = {
            spelling: each
            for each in parameters
            if isinstance(each, click.Option)
            for spelling in (*each.opts, *each.secondary_opts)
        }

    def knows(self, flag: str) -> bool:
        return flag in ROWS or flag in self.options

    def row(self, flag: str) -> Row:
        """For a flag of our own, one that says what value it takes."""
        if flag in ROWS and not isinstance(ROWS[flag], Native):
            return ROWS[flag]
        option = self.options[flag]
        if option.is_flag:
            return Native(flag)
        is_optional = isinstance(option.flag_value, str | float)
        kind = "X" if option.type is click.FLOAT and is_optional else "VALUE"
        return Native(f"{flag} [{kind}]" if is_optional else f"{flag} {kind}")

    def split(self, line: Iterable[str]) -> Iterator[Given]:
        words = deque(line)
        while words:
            word = words.popleft()
            if word == "--":
                yield from (Given(MODEL, each, MODEL) for each in words)
                return
            if not word.startswith("-") or word == "-":
                yield Given(MODEL, word, MODEL)
                continue
            flag, value = self._flag_in(word)
            wanted = self.row(flag).value
            if value is not None and not wanted:
                raise click.UsageError(f"{flag} takes no value")
            if value is None and wanted.startswith("["):
                is_value = words and not words[0].startswith("-") and fits(wanted, words[0])
                value = words.popleft() if is_value else None
            elif value is None and wanted:
                if not words or (words[0].startswith("--") and self.knows(words[0])):
                    raise click.UsageError(f"{flag} needs a value")
                value = words.popleft()
            yield Given(flag, value, flag)

    def _flag_in(self, word: str) -> tuple[str, str | None]:
        """With any value that is attached, as in --port=80 and -t4."""
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-") if flag.startswith("--") else flag
        if self.knows(flag):
            return flag, value if equals else None
        known = [*self.options, *ROWS]
        for dashes in ("--", "-"):
            if (meant := dashes + flag.lstrip("-")) in known:
                raise click.UsageError(f"{flag} is not a known flag; did you mean {meant}?")
        close = difflib.get_close_matches(flag, known, n=1)
        if (short := self.options.get(word[:2])) and not short.is_flag:
            is_name = short.type is click.STRING and not difflib.get_close_matches(
                flag, known, cutoff=0.75
            )
            if is_name or not re.fullmatch(r"[a-zA-Z-]+", flag):
                return word[:2], word[2:]
        hint = f"; did you mean {close[0]}?" if close else ""
        raise click.UsageError(f"{flag:.80} is not a known flag{hint}")


def fits(wanted: str, value: str) -> bool:
    wanted = wanted.strip("[]")
    if "|" in wanted:
        return value.lower() in wanted.split("|")
    try:
        {"N": int, "X": float}.get(wanted, str)(value)
    except ValueError:
        return False
    return True
