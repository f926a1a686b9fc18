"""The one loader of JSON and TOML files that users write, and of Stretto's own reports.

A reader declares a pydantic model and calls `load`. A mistake becomes an `InputError` that names
the file, the key and the value. Any key that starts with `_comment` is ignored.
"""

import difflib
import json
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from stretto.base.errors import InputError
from stretto.base.files import MAX_TEXT_BYTES, atomic_path, read_text
from stretto.base.nesting import MAX_NESTING, is_too_deep

T = TypeVar("T")
Language = Literal["JSON", "TOML"]

Amount = Annotated[float, Field(strict=True, ge=0, le=1e30, allow_inf_nan=False)]
Count = Annotated[int, Field(strict=True, ge=0, lt=2**31)]

# These replace pydantic's messages where those speak of Python's types.
_REQUIREMENTS = {
    "model_type": "should be an object",
    "dict_type": "should be an object",
    "too_short": "should have a value",
}


class Document(BaseModel):
    """The base of the models of files. No type is coerced, and undeclared keys are ignored."""

    model_config = ConfigDict(strict=True, protected_namespaces=())


@dataclass(frozen=True)
class Version:
    """The key that holds a format's version, and the newest version that Stretto reads."""

    key: str
    newest: int

    def check(self, data: Any, source: str) -> None:
        """Refuse a file from a newer Stretto. A file without the key is of version 1."""
        version = data.get(self.key, 1) if isinstance(data, dict) else 1
        if type(version) not in (int, float) or version < 1 or version % 1 != 0:
            message = f"{source}: {self.key} should be {self.newest}, not {version!r:.40}"
            raise InputError(message, self.key)
        if version > self.newest:
            message = f"{source} has the newer {self.key} {version}; upgrade Stretto to read it"
            raise InputError(message, self.key)


def load(
    path: Path, model: type[T], *, version: Version | None = None, max_bytes: int = MAX_TEXT_BYTES
) -> T:
    """Read a JSON file as an instance of `model`, which may be any type that pydantic knows."""
    return validate(model, read(path, version=version, max_bytes=max_bytes), str(path))


def read(
    path: Path,
    language: Language = "JSON",
    *,
    version: Version | None = None,
    max_bytes: int = MAX_TEXT_BYTES,
    keeps_comments: bool = False,
) -> Any:
    """Read a file as plain data, for a reader that must look at it before it calls `validate`."""
    try:
        text = read_text(path, max_bytes)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    data = parse(text, str(path), language, keeps_comments=keeps_comments)
    if version:
        version.check(data, str(path))
    return data


def parse(
    text: str, source: str, language: Language = "JSON", *, keeps_comments: bool = False
) -> Any:
    """Parse text as plain data without its comment keys. `source` names the text in messages."""
    try:
        data = tomllib.loads(text) if language == "TOML" else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid {language}: {error}") from None
    if is_too_deep(data):
        raise InputError(f"{source} is nested more than {MAX_NESTING} levels deep")
    return data if keeps_comments else _without_comments(data)


def validate(model: type[T], data: Any, source: str) -> T:
    """Convert plain data to `model`, or raise an `InputError` about the first wrong key."""
    try:
        return TypeAdapter(model).validate_python(data)
    except ValidationError as errors:
        error = errors.errors()[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in error["loc"])
    key = "".join(steps).removeprefix(".") or "the top level"
    if error["type"] == "missing":
        raise InputError(f"{source} lacks {key}; is it the right file?", key)
    if error["type"] == "value_error":  # from a model's own validator
        requirement = str(error["ctx"]["error"])
    else:  # pydantic's messages begin with a subject, as in "Input should be a valid list".
        requirement = _REQUIREMENTS.get(error["type"]) or error["msg"].partition(" ")[2]
    found = json.dumps(error["input"], default=str, ensure_ascii=False)
    raise InputError(f"{source}: {key} {requirement}, not {found:.40}", key)


def check_names(names: Iterable[str], known: Collection[str], noun: str, where: str) -> None:
    """Refuse the first name that is not in `known`, and suggest the closest that is."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
            raise InputError(f"{where}: {name[:60]!r} is not a {noun}; {hint}", name)


def write_json(path: Path, data: Any, *, indent: int | None = 2) -> None:
    """Write a JSON file atomically. A symbolic link is followed, and so stays a link."""
    with atomic_path(path.resolve()) as temporary:
        temporary.write_text(json.dumps(data, indent=indent) + "\n", encoding="utf-8")


def _without_comments(data: Any) -> Any:
    if isinstance(data, list):
        return [_without_comments(item) for item in data]
    if isinstance(data, dict):
        return {
            key: _without_comments(value)
            for key, value in data.items()
            if not key.startswith("_comment")
        }
    return data
