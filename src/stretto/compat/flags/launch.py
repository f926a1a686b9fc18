"""Launch profiles: a JSON file that holds, by name, servers' command lines and environments."""

import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from stretto.base import documents
from stretto.base.errors import InputError
from stretto.compat.flags.substitution import substitute

MAX_BYTES = 16 << 20

_OTHER_SERVERS = ("llama-server", "dflash_server")
_NOT_IN_ARGUMENTS = re.compile("[\0\ud800-\udfff]")


def _as_word(value: Any) -> str:
    """A number or a boolean stands for its JSON text."""
    if not isinstance(value, str | int | float) or _NOT_IN_ARGUMENTS.search(str(value)):
        raise ValueError("should be text or a number")
    return value if isinstance(value, str) else json.dumps(value)


def _as_switch(value: Any) -> bool:
    if value not in (True, False):  # which 1 and 0 are too
        raise ValueError("should be true or false")
    return bool(value)


_Word = Annotated[str, BeforeValidator(_as_word)]


class _Entry(documents.Document):
    """A profile as the file has it."""

    argv: list[_Word]
    environment: dict[str, _Word] = Field(default_factory=dict)
    benchmark_affinity: Annotated[bool, BeforeValidator(_as_switch)] = False
    path_substitutions_only: Any = None  # It is a known key, so no notice names it.


@dataclass(frozen=True)
class Profile:
    """A profile whose ${NAME} references have been substituted."""

    words: list[str]  # the command line, without the program
    environment: dict[str, str]
    unknown_keys: list[str]


def read_profile(reference: str, variables: Mapping[str, str]) -> Profile:
    """Read the profile that FILE:NAME names. If the file has only one, FILE alone is enough."""
    file, _, name = reference.rpartition(":")
    if not file or re.search(r"[/\\]", name):  # The colon is absent, or a Windows drive's.
        file = reference
        name = ""
    profiles = documents.read(Path(file).expanduser(), max_bytes=MAX_BYTES)
    if not isinstance(profiles, dict) or not profiles or isinstance(profiles.get("argv"), list):
        message = f'{file} should hold profiles, as in {{"NAME": {{"argv": [...]}}}}'
        raise InputError(message, "launch")
    if not name and len(profiles) == 1:
        (name,) = profiles
    if name not in profiles:
        close = difflib.get_close_matches(name, profiles, n=1)
        fault = f"{file} has no profile {name!r}" if name else f"write --launch {file}:NAME"
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise InputError(f"{fault}{hint}; its profiles are {', '.join(profiles):.400}", "launch")
    return _profile(profiles[name], f"the profile {name!r} of {file}", variables)


def _profile(data: Any, where: str, variables: Mapping[str, str]) -> Profile:
    if isinstance(data, dict):
        data = {key: value for key, value in data.items() if value is not None}
    entry = documents.validate(_Entry, data, where)
    words = _without_program([substitute(word, variables) for word in entry.argv], where)
    if entry.benchmark_affinity:
        words = ["--cpu-strict=1", *words]
    environment = {name: substitute(text, variables) for name, text in entry.environment.items()}
    return Profile(words, environment, [key for key in data if key not in _Entry.model_fields])


def _without_program(words: list[str], where: str) -> list[str]:
    """Drop the first word if it names a program. That program is never run."""
    if not words or words[0].startswith("-"):
        return words
    program = _program_name(words[0])
    arguments = words[1:]
    if program == "stretto":
        return arguments[1:] if arguments[:1] == ["serve"] else arguments
    is_wrapper = any(_program_name(word) in _OTHER_SERVERS for word in arguments)
    if is_wrapper and program not in _OTHER_SERVERS:
        raise InputError(
            f"{where} starts its server through {program}, and a profile never runs a program; "
            "begin argv with the server",
            "launch",
        )
    return arguments


def _program_name(word: str) -> str:
    return PureWindowsPath(word).stem  # It takes both kinds of slash, and drops ".exe".
