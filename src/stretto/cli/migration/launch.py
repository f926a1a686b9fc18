"""Launch profiles: JSON that holds, by name, a server's command line and its environment."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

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
    try:
        with path.open("rb") as file:
            profiles = json.loads(file.read(MAX_BYTES))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check --launch") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}", "launch") from error
    if not isinstance(profiles, dict) or not profiles or isinstance(profiles.get("argv"), list):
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

    if not isinstance(entry, dict) or not isinstance(entry.get("argv"), list):
        raise InputError(f"{where} needs argv, a list of words", "launch")
    entry = {key: value for key, value in entry.items() if value is not None}
    environment, pins = entry.get("environment", {}), entry.get("benchmark_affinity", False)
    if not isinstance(environment, dict):
        raise InputError(f"{where} needs an object of names and values as its environment")
    if pins not in (True, False):
        raise InputError(f"{where} needs true or false as its benchmark_affinity", "launch")
    words = _arguments([substituted(word, "argv") for word in entry["argv"]], where)
    return Profile(
        ["--cpu-strict=1"] * bool(pins) + words,
        {name: substituted(value, name) for name, value in environment.items()},
        [key for key in entry if key not in KEYS],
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
