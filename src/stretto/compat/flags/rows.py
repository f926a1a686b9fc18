"""The kinds of row in the table, one for each thing that can become of another server's flag."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

# Stretto's own flags with their values. A switch has the value None.
OwnFlags = Mapping[str, str | None]


@dataclass(frozen=True)
class _FlagRow:
    """`usage` lists the flags and ends with the value that they take, if they take one.

    That value is N for a whole number, X for any number, a|b for a choice, or another word for
    text. In brackets, it may be left out.
    """

    usage: str

    @property
    def spellings(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def metavar(self) -> str:
        """The value's part of `usage`, which is empty for a switch."""
        return " ".join(word for word in self.usage.split() if not word.startswith("-"))


@dataclass(frozen=True)
class Native(_FlagRow):
    """Flags that `stretto serve` declares itself. The declaration says what value they take."""

    note: str = ""


@dataclass(frozen=True)
class Ignored(_FlagRow):
    """Flags that are accepted and change nothing. The note gives the reason."""

    note: str


@dataclass(frozen=True)
class Refused(_FlagRow):
    """Flags that are not implemented, and that would change an answer or a placement.

    The note gives the reason or the remedy. A neutral value is one with which the flag changes
    nothing, and so is accepted. `is_neutral` tests for those that cannot be listed.
    """

    note: str
    neutral: tuple[str | float, ...] = ()
    is_neutral: Callable[[float], bool] = lambda number: False

    def accepts(self, value: str) -> bool:
        try:
            number = float(value)
        except ValueError:
            return value.lower() in self.neutral
        return number in self.neutral or self.is_neutral(number)


@dataclass(frozen=True)
class Alias(_FlagRow):
    """Other names for the flag `target`, which may be followed by a fixed value.

    `convert` translates a value that needs it, and raises a ValueError for a wrong one.
    """

    target: str
    note: str = ""
    convert: Callable[[str], OwnFlags] | None = None

    def own_flags(self, value: str | None) -> OwnFlags:
        if self.convert:
            return self.convert(value or "")
        flag, _, fixed_value = self.target.partition(" ")
        return {flag: fixed_value or value}


Row = Native | Ignored | Refused | Alias


@dataclass(frozen=True)
class Variable:
    """Environment variables that stand for `flag`. Without a flag, they are ignored."""

    patterns: str  # shell patterns for their names, separated by spaces
    flag: str = ""
    note: str = ""
    values: Mapping[str, str] | None = None  # the flag's value for each value of the variable
