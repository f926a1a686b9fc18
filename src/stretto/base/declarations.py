"""How a setting is declared.

A setting is one field of a `Group`, made by `setting`:

    parallel: int = setting(8, Integer(1, 256), "-np --parallel", "Maximum requests in a batch.")

Everything else follows from that line: the check of a value, the command line's flag and its help
(cli/flags.py), the Python keywords (config.py) and the fingerprint of saved KV pages. After a
change, `python -m stretto.keywords` writes the keywords' types for editors again.
"""

import difflib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

from stretto.base.errors import InputError

INT32_MAX = 2**31 - 1


class ValueType:
    """The values that a setting takes."""

    annotation = "str"  # the Python type of the keyword, as source text
    metavar = "TEXT"  # what stands for the value in --help; empty for a flag that takes none
    flag_type: type = str  # what the command line converts the flag's text to
    # For a flag that may be repeated, what turns all of its values into the setting's one.
    from_flags: Callable[[Sequence[str]], Any] | None = None

    def check(self, name: str, value: Any) -> Any:
        """Return the value in its canonical form, or raise an InputError that names the setting.

        A canonical value must pass the check again unchanged, because copies are checked too.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Integer(ValueType):
    """A whole number in a closed range."""

    minimum: int
    maximum: int = INT32_MAX
    annotation = "int"
    metavar = "N"
    flag_type = int

    def check(self, name: str, value: Any) -> int:
        if not _is_number(value, Integral) or not self.minimum <= value <= self.maximum:
            raise wrong_value(name, f"a whole number from {self.minimum} to {self.maximum}", value)
        return int(value)


@dataclass(frozen=True)
class Number(ValueType):
    """A real number in a closed range."""

    minimum: float
    maximum: float
    annotation = "float"
    metavar = "X"
    flag_type = float

    def check(self, name: str, value: Any) -> float:
        if not _is_number(value, Real) or not self.minimum <= value <= self.maximum:
            raise wrong_value(name, f"a number from {self.minimum} to {self.maximum}", value)
        return float(value)


class Switch(ValueType):
    """True or False. Its flag takes no value."""

    annotation = "bool"
    metavar = ""
    flag_type = bool

    def check(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool):
            raise wrong_value(name, "True or False", value)
        return value


class Choice(ValueType):
    """One of a few names, in any case. True and False stand for the names "on" and "off"."""

    def __init__(self, *names: str, aliases: Mapping[str, str] | None = None, metavar: str = ""):
        self.names = names
        self.aliases = aliases or {}
        self.metavar = metavar or "|".join(names)
        self.annotation = "str | bool" if "on" in names else "str"

    def check(self, name: str, value: Any) -> str:
        if isinstance(value, bool) and "on" in self.names:
            return "on" if value else "off"
        word = value.lower() if isinstance(value, str) else ""
        word = self.aliases.get(word, word)
        if word not in self.names:
            raise wrong_value(name, f"one of {', '.join(self.names)}", value)
        return word


@dataclass(frozen=True)
class Text(ValueType):
    """Any string."""

    metavar: str = "TEXT"

    def check(self, name: str, value: Any) -> str:
        if not isinstance(value, str):
            raise wrong_value(name, f"a string ({self.metavar})", value)
        return value


@dataclass(frozen=True)
class ForeignFile:
    """A reader for a file in another program's format, which compat/ puts in place of its path.

    The layer that uses the file declares a subclass with the methods that it needs.
    """

    path: str

    def __str__(self) -> str:
        return self.path


@dataclass(frozen=True)
class FilePath(ValueType):
    """The path of a file or a folder, which need not exist yet. It is kept as a string."""

    metavar: str = "FILE"
    annotation = "str | os.PathLike[str]"

    def check(self, name: str, value: Any) -> str | ForeignFile:
        if isinstance(value, ForeignFile):
            return value
        if not isinstance(value, str | os.PathLike):
            raise wrong_value(name, "a path", value)
        return os.fsdecode(value)


class ExistingFile(ValueType):
    """The path of a file that exists. It is kept as a `Path`."""

    annotation = FilePath.annotation
    flag_type = Path  # By this, cli/outputs.py knows it for an input.
    metavar = "FILE"

    def check(self, name: str, value: Any) -> Path:
        path = Path(str(FilePath().check(name, value))).expanduser()
        if not path.exists() or path.is_dir():
            raise InputError(f"{name} must name a file, and there is none at {path}", name)
        return path


@dataclass(frozen=True)
class Parsed(ValueType):
    """A value with a syntax of its own. `parse` does the job of `check`."""

    parse: Callable[[str, Any], Any]
    metavar: str
    annotation: str = "str"
    flag_type: type = str
    from_flags: Callable[[Sequence[str]], Any] | None = None

    def check(self, name: str, value: Any) -> Any:
        return self.parse(name, value)


def wrong_value(name: str, expected: str, value: Any) -> InputError:
    """The error for a value that a setting does not take."""
    return InputError(f"{name} must be {expected}, not {value!r:.40}", name)


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


@dataclass(frozen=True)
class Setting:
    """The declaration of one setting. `setting` describes the fields."""

    name: str
    default: Any
    type: ValueType
    flags: tuple[str, ...]
    help: str
    changes_kv: bool
    needs_gpu: bool
    bare: Any
    variable: str | None

    @property
    def keywords(self) -> list[str]:
        """The Python keywords that set it: its name, and each long flag with underscores."""
        positive = [flag.partition("/")[0] for flag in self.flags]
        return list(dict.fromkeys([self.name, *_as_keywords(positive)]))

    @property
    def negated_keywords(self) -> list[str]:
        """The keywords of a switch's negative flags, such as `no_ddtree`."""
        return _as_keywords(flag.partition("/")[2] for flag in self.flags)


def _as_keywords(flags: Iterable[str]) -> list[str]:
    return [flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")]


def setting(
    default: Any,
    type: ValueType,
    flags: str,
    help: str,
    *,
    changes_kv: bool = False,
    needs_gpu: bool = False,
    bare: Any = None,
    variable: str | None = None,
) -> Any:
    """Declare a field of a `Group`.

    `flags` holds its spellings on the command line, separated by spaces. A switch that can be
    turned off is written `--name/--no-name`. Without flags, only Python and HTTP can set it.

    `changes_kv` says that it can change the bytes of a KV cache page. Pages that were saved under
    another value are then not reused. `needs_gpu` says that it has no effect without a GPU.
    `bare` is the value of a flag whose value may be left out. `variable` names an environment
    variable that stands in for the flag.
    """
    declared = Setting(
        "", default, type, tuple(flags.split()), help, changes_kv, needs_gpu, bare, variable
    )
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata={Setting: declared})
    return field(default=default, metadata={Setting: declared})


@dataclass(frozen=True)
class Group:
    """A frozen dataclass of settings, each of which is checked when the group is made."""

    def __post_init__(self) -> None:
        for declared in self.declarations().values():
            value = getattr(self, declared.name)
            is_unset = value is None and declared.default is None
            if not is_unset:
                object.__setattr__(self, declared.name, declared.type.check(declared.name, value))
        self.check()

    def check(self) -> None:
        """Raise an InputError if settings of the group contradict each other."""

    @classmethod
    @cache
    def declarations(cls) -> Mapping[str, Setting]:
        """The group's settings by name, in the order of their declaration."""
        return {each.name: replace(each.metadata[Setting], name=each.name) for each in fields(cls)}

    @classmethod
    def names(cls) -> list[str]:
        return list(cls.declarations())

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with these changes. A value of None leaves its setting as it is."""
        refuse_unknown(changes, self.declarations())
        given = {name: value for name, value in changes.items() if value is not None}
        return replace(self, **given)


def by_name(keywords: Mapping[str, Any], declarations: Iterable[Setting]) -> dict[str, Any]:
    """Return Python keywords under the names of their settings, whichever flags they spell.

    A value of None is dropped, since it means that the setting was not given.
    """
    names: dict[str, str] = {}
    negated: set[str] = set()
    for declared in declarations:
        names |= dict.fromkeys(declared.keywords + declared.negated_keywords, declared.name)
        negated.update(declared.negated_keywords)
    refuse_unknown(keywords, names)

    values: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for keyword, value in keywords.items():
        if value is None:
            continue
        name = names[keyword]
        if keyword in negated:
            value = not Switch().check(keyword, value)
        if name in values and values[name] != value:
            message = f"{spelled[name]} and {keyword} are the same setting; give only one of them"
            raise InputError(message, name)
        values[name] = value
        spelled[name] = keyword
    return values


def refuse_unknown(names: Collection[str], known: Collection[str]) -> None:
    """Raise an InputError, with the closest known name, for the first name that is not known."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InputError(f"{name!r} is not a known option{hint}", name)
