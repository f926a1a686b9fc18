"""Typed fields of a request. Each is implemented, refused, or announced as having no effect."""

import json
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice
from typing import Any, ClassVar, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator

from stretto.base.errors import InputError

log = logging.getLogger(__name__)

_MOST_ANNOUNCED = 16  # of one request's unknown fields or hosted tools
_building = threading.RLock()


def announce(kind: str, names: Iterable[str]) -> None:
    """Say in the log, once for each, that these fields or tools of a request have no effect."""
    for name in islice(names, _MOST_ANNOUNCED):
        _announce_once(f"the {kind} {name}"[:80])


@lru_cache(maxsize=1024)
def _announce_once(what: str) -> None:
    log.warning("requests give %s, which has no effect here", ascii(what)[1:-1])


def _stop_at_first_fault(schema: Any) -> None:
    """Make the lists of a core schema fail fast.

    Otherwise pydantic describes each wrong item of a list, once for each member of a union.
    """
    if isinstance(schema, dict):
        if schema.get("type") == "list":
            schema["fail_fast"] = True
        schema = [part for key, part in schema.items() if key not in ("default", "metadata")]
    for part in schema if isinstance(schema, list | tuple) else ():
        _stop_at_first_fault(part)


@dataclass(frozen=True)
class NeutralRange:
    """The numbers that switch a sampler off, and the one that an error message suggests."""

    is_neutral: Callable[[float], bool]
    suggested: float


Neutral: TypeAlias = tuple[Any, ...] | NeutralRange


def _check_neutral(name: str, value: Any, neutral: Neutral) -> None:
    """Refuse a field that is not implemented, unless its value makes no difference."""
    if isinstance(neutral, NeutralRange):
        is_neutral = isinstance(value, int | float) and neutral.is_neutral(value)
        suggested = [neutral.suggested]
    else:
        is_neutral = value in neutral
        suggested = list(neutral[:1])
    if not is_neutral:
        remedy = "".join(f" or set it to {json.dumps(each)}" for each in suggested)
        raise _UnsupportedError(f"{name} is not supported; leave it out{remedy}", name)


class Body(BaseModel):
    """The base of a request's JSON objects, in which null means absent.

    Clients add fields all the time, so one that is unknown is announced in the log.
    """

    # A validator is built by the first request that needs it, and not at the start.
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)

    without_effect: ClassVar[frozenset[str]] = frozenset()  # known fields that change nothing
    # Fields that are not implemented, with the values for which that makes no difference.
    only_neutral: ClassVar[dict[str, Neutral]] = {}

    @classmethod
    def model_rebuild(cls, **options: Any) -> bool | None:
        """Pydantic calls this to build a deferred validator, and does not guard against threads."""
        with _building:
            return super().model_rebuild(**options)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler, /) -> Any:
        schema = handler(source)
        _stop_at_first_fault(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {name: value for name, value in data.items() if value is not None}
        for name in (data.keys() & cls.only_neutral.keys()) - _spellings(cls):
            _check_neutral(name, data[name], cls.only_neutral[name])
        return data


class _UnsupportedError(Exception):
    """Holds the arguments of an InputError. Pydantic would wrap that, as it is a ValueError."""


@cache
def _spellings(kind: type[Body]) -> set[Any]:
    """The names of its fields, with their aliases."""
    aliases = ((name, field.validation_alias) for name, field in kind.model_fields.items())
    return {each for name, alias in aliases for each in getattr(alias, "choices", [alias or name])}


B = TypeVar("B", bound=Body)


def validate(kind: type[B], data: dict[str, Any]) -> B:
    """The data as that kind of body, or an `InputError` that names the wrong field."""
    try:
        body = kind.model_validate(data)
    except _UnsupportedError as error:
        raise InputError(*error.args) from None
    except ValidationError as error:
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        field = _field_name(data, problem["loc"], is_missing=problem["type"] == "missing")
        raise InputError(f"{field}: {problem['msg']}", field) from None
    # Only now, because validation also tries the members of a union that do not fit.
    announce("field", _unknown_fields(body))
    return body


def _unknown_fields(value: Any) -> Iterator[str]:
    """The names of the fields that a body, or any body within it, does not know."""
    if isinstance(value, Body):
        known = _spellings(type(value)) | value.without_effect | value.only_neutral.keys()
        yield from (name for name in value.model_extra or () if name not in known)
    if isinstance(value, BaseModel):
        for name in type(value).model_fields:
            yield from _unknown_fields(getattr(value, name))
    elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
        for each in value:
            yield from _unknown_fields(each)


def _field_name(data: Any, location: tuple[int | str, ...], *, is_missing: bool) -> str:
    """The path within `data`, without the names that pydantic gives a union's members."""
    name = ""
    for number, step in enumerate(location, 1):
        if isinstance(step, int) and isinstance(data, list):
            name += f"[{step}]"
            data = data[step]
        elif isinstance(data, dict) and (step in data or (is_missing and number == len(location))):
            name += f".{step!s:.80}"
            data = data.get(step)
    return name.lstrip(".") or "body"
