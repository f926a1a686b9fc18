"""llama-server's `--models-preset` files: an INI section of flags for each model.

A key is a flag without its dashes, or the name of its variable. The section [*] is for all models.
"""

import configparser
from dataclasses import dataclass, field
from pathlib import Path

from stretto.base.errors import InputError
from stretto.base.files import read_text
from stretto.compat.flags.parser import FlagParser

EVERY_MODEL = "*"
_MAX_BYTES = 1 << 20
_BEFORE_SECTIONS = "\0"  # for the keys at the file's start, of which only `version` is known
# One is for the process that llama-server gives each model, and one only shortens its listing.
_IGNORED_KEYS = ("stop-timeout", "dedup-cache-models")


@dataclass
class Section:
    """The flags of one model, or of all."""

    words: list[str] = field(default_factory=list)  # as on a command line
    loads_on_startup: bool | None = None


def read_presets(path: Path, parser: FlagParser) -> dict[str, Section]:
    """The file's sections, by the names of their models."""
    ini = configparser.ConfigParser(
        delimiters="=",
        interpolation=None,
        inline_comment_prefixes=(";", "#"),
        default_section="\1",
        strict=False,  # The last of two values counts. llama-server's own example repeats a key.
    )
    ini.optionxform = str  # type: ignore[method-assign, assignment]  # -c and -C differ.
    # Without its indents, no line is taken for the continuation of a value.
    lines = [line.strip() for line in read_text(path, _MAX_BYTES).splitlines()]
    try:
        ini.read_string("\n".join([f"[{_BEFORE_SECTIONS}]", *lines]), str(path))
    except configparser.ParsingError as error:
        number, _ = error.errors[0]
        raise InputError(
            f"{path}, line {number - 1}, should be `key = value` or `[model]`"
        ) from None
    if dict(ini[_BEFORE_SECTIONS]) not in ({}, {"version": "1"}):
        raise InputError(f"{path} may have only `version = 1` before its first [section]")
    return {
        name.strip(): _section(ini[name], parser, f"{path}, [{name}]")
        for name in ini.sections()
        if name != _BEFORE_SECTIONS
    }


def _section(values: configparser.SectionProxy, parser: FlagParser, where: str) -> Section:
    section = Section()
    for key, value in values.items():
        if key == "load-on-startup":
            section.loads_on_startup = _is_true(key, value, where)
        elif key not in _IGNORED_KEYS:
            section.words += _words(key, value, parser, where)
    return section


def _words(key: str, value: str, parser: FlagParser, where: str) -> list[str]:
    name = key.lstrip("-").replace("_", "-")
    if key.startswith("LLAMA_ARG_"):
        name = name.removeprefix("LLAMA-ARG-").lower()
    flag = next((each for each in (f"--{name}", f"-{name}") if parser.knows(each)), None)
    if flag is None:
        raise InputError(f"{where}: {key!r:.60} is not a flag of `stretto serve`")
    if parser.row(flag).metavar:
        return [f"{flag}={value}"]
    if _is_true(key, value, where):
        return [flag]
    opposite = f"--{name.removeprefix('no-')}" if name.startswith("no-") else f"--no-{name}"
    return [opposite] if parser.knows(opposite) else []


def _is_true(key: str, value: str, where: str) -> bool:
    state = configparser.ConfigParser.BOOLEAN_STATES.get(value.lower())
    if state is None:
        raise InputError(f"{where}: {key} must be true or false, not {value!r:.40}")
    return state
