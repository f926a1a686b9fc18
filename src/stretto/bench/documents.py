"""Grids, thresholds and reports: checked so that a mistake names its key, and written whole."""

import difflib
import json
import tempfile
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from stretto.base.errors import InputError
from stretto.base.files import atomic_path

T = TypeVar("T")

Amount = Annotated[float, Field(strict=True, ge=0, le=1e30, allow_inf_nan=False)]
Count = Annotated[int, Field(strict=True, ge=0, lt=2**31)]

_RULES = {  # where pydantic's words are Python's
    "model_type": "should be an object",
    "dict_type": "should be an object",
    "too_short": "should have a value",
}


class Shape(BaseModel):
    """The keys that a reader needs. Others are left alone."""

    model_config = ConfigDict(strict=True, protected_namespaces=())


def _uncommented(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _uncommented(v) for k, v in value.items() if not k.startswith("_comment")}
    return [_uncommented(each) for each in value] if isinstance(value, list) else value


def parse(text: str, source: str, language: str = "JSON") -> Any:
    try:
        return _uncommented(tomllib.loads(text) if language == "TOML" else json.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid {language}: {error}") from None


def checked(shape: type[T], document: Any, source: str) -> T:
    try:
        return TypeAdapter(shape).validate_python(document)
    except ValidationError as errors:
        error = errors.errors()[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in error["loc"])
    key = "".join(steps).removeprefix(".") or "the top level"
    if error["type"] == "missing":
        raise InputError(f"{source} lacks {key}; is it the right file?", key)
    rule = _RULES.get(error["type"]) or error["msg"].partition(" ")[2]
    found = json.dumps(error["input"], default=str, ensure_ascii=False)
    raise InputError(f"{source}: {key} {rule}, not {found:.40}", key)


def check_version(document: Any, key: str, newest: int, source: str) -> None:
    """A file without the key is of version 1."""
    version = document.get(key, 1) if isinstance(document, dict) else 1
    if type(version) is not int or version < 1:
        raise InputError(f"{source}: {key} should be {newest}, not {version!r:.40}", key)
    if version > newest:
        raise InputError(f"{source} has {key} {version}; upgrade Stretto to read it", key)


def check_names(names: Iterable[str], known: Collection[str], noun: str, where: str) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
            raise InputError(f"{where}: {name[:60]!r} is not a {noun}; {hint}", name)


def check_writable(path: Path) -> None:
    """Before the minutes are spent whose results are to go there."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file; name one for the report", "report")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}; name another place for the report"
        raise InputError(message, "report") from error


def write_json(path: Path, document: Any) -> None:
    with atomic_path(path.resolve()) as temporary:
        temporary.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
