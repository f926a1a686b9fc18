"""Launch profiles: JSON that holds, by name, a server's command line and its environment."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from stretto.base.errors import InputError

MAX_BYTES = 16 << 20
KEYS = ("argv", "environment", "benchmark_affinity", "path_substitutions_only")

_REFERENCE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_UNSET = re.compile("\0(\\w+)\0")  # No real argument can hold a NUL.
_UNSPEAKABLE = re.compile("[\0\ud800-\udfff]")
_SERVERS = ("llama-server", "dflash_server", "stretto")


@dataclass(frozen=True)
class Profile:
    """A variable that is not set stays marked in its text, since that text may never be used."""

    words: list[str]
    environment: dict[str, str]
    other_keys: list[str]


def unset_in(text: str | None) -> list[str]:
    return _UNSET.findall(text or "")


def assignments(given: Iterable[str]) -> dict[str, str]:
    matches = {each: re.fullmatch(r"(?s)(\w+)=(.*)", each) for each in given}
    if wrong := [each for each, match in matches.items() if not match]:
        raise InputError(f"--set takes NAME=VALUE, not {wrong[0]!r:.80}", "set")
    return {match[1]: match[2] for match in matches.values() if match}


def read_launch(reference: str, variables: Mapping[str, str]) -> Profile:
    file, _, name = reference.rpartition(":")
    if not file or re.search(r"[/\\]", name):
        file, name = reference, ""
    profiles = _profiles(Path(file).expanduser())
    if not name and len(profiles) == 1:
        (name,) = profiles
    if name not in profiles:
        close = difflib.get_close_matches(name, profiles, n=1)
        fault = f"{file} has no profile {name!r}" if name else f"write --launch {file}:NAME"
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise InputError(f"{fault}{hint}; its profiles are {', '.join(profiles):.400}", "launch")
    return _profile(profiles[name], f"the profile {name!r} of {file}", variables)


def _profiles(path: Path) -> dict[str, Any]:
    from stretto.base import documents  # pydantic is slow to import.

    profiles = documents.load(path, dict[str, Any], max_bytes=MAX_BYTES)
    if not profiles or isinstance(profiles.get("argv"), list):
        raise InputError(f'{path} should hold profiles, as in {{"NAME": {{"argv": [...]}}}}')
    return profiles


def _profile(entry: Any, where: str, variables: Mapping[str, str]) -> Profile:
    def substituted(value: Any, key: str) -> str:
        if not isinstance(value, str | int | float) or _UNSPEAKABLE.search(str(value)):
            raise InputError(f"{where} has {json.dumps(value):.40} in {key}; write text", "launch")
        return _REFERENCE.sub(
            lambda m: variables.get(m[1]) or (f"\0{m[1]}\0" if m[2] is None else m[2]),
            value if isinstance(value, str) else json.dumps(value),
        )

    from stretto.base import documents

    class Entry(documents.Document, extra="allow"):
        argv: list[Any]
        environment: dict[str, Any] | None = None
        benchmark_affinity: Literal[True, False, 0, 1] | None = None

    checked = documents.validate(Entry, entry, where)
    words = _arguments([substituted(word, "argv") for word in checked.argv], where)
    environment = checked.environment or {}
    return Profile(
        ["--cpu-strict=1", *words] if checked.benchmark_affinity else words,
        {name: substituted(value, name) for name, value in environment.items()},
        [key for key, value in entry.items() if key not in KEYS and value is not None],
    )


def _arguments(words: list[str], where: str) -> list[str]:
    """All but the program, which is never run."""
    if not words or words[0].startswith("-"):
        return words
    program, rest = PureWindowsPath(words[0]).stem, words[1:]
    if program not in _SERVERS and any(PureWindowsPath(word).stem in _SERVERS[:2] for word in rest):
        raise InputError(
            f"{where} starts its server through {program}, and a profile never runs a program; "
            "begin argv with the server",
            "launch",
        )
    return rest[1:] if program == "stretto" and rest[:1] == ["serve"] else rest
