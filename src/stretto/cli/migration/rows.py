"""What can become of another server's flag: the kinds of row in the table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

# Our flags with their values; None for a switch.
Meaning = Mapping[str, str | None]


@dataclass(frozen=True)
class _Spelled:
    """`usage` is the spellings and then any value: N, X, a|b, another word, or one in brackets."""

    usage: str

    @property
    def spellings(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def value(self) -> str:
        return " ".join(word for word in self.usage.split() if not word.startswith("-"))


@dataclass(frozen=True)
class Native(_Spelled):
    """Flags of `serve` itself, which gives their values."""

    note: str = ""


@dataclass(frozen=True)
class Idle(_Spelled):
    """Flags that are accepted and change nothing."""

    note: str  # why


@dataclass(frozen=True)
class Refused(_Spelled):
    """Flags that would change an answer or a placement."""

    note: str  # the remedy
    neutral: tuple[str | float, ...] = ()  # values that change nothing, and so are accepted
    is_neutral: Callable[[str], bool] = lambda value: False  # for those that cannot be listed

    def accepts(self, value: str) -> bool:
        try:
            return float(value) in self.neutral or self.is_neutral(value)
        except ValueError:
            return value.lower() in self.neutral or self.is_neutral(value)


@dataclass(frozen=True)
class Alias(_Spelled):
    """Another name for `target`, which may carry its value. `convert` may raise a ValueError."""

    target: str
    note: str = ""
    convert: Callable[[str], Meaning] | None = None

    def meaning(self, value: str | None) -> Meaning:
        if self.convert:
            return self.convert(value or "")
        flag, _, fixed = self.target.partition(" ")
        return {flag: fixed or value}


Row = Native | Idle | Refused | Alias


@dataclass(frozen=True)
class Variable:
    """Environment variables, as shell patterns. One without a flag has no effect."""

    names: str
    flag: str = ""
    note: str = ""
    values: Mapping[str, str] | None = None  # the flag's for each of the variable's
