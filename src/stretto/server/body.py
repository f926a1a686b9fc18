"""From a request's bytes to a typed body, within limits."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count, islice
from typing import Any, ClassVar, TypeAlias, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from stretto.base.errors import InputError
from stretto.base.nesting import MAX_NESTING, is_too_deep

log = logging.getLogger(__name__)

MAX_BODY_BYTES, MAX_OBJECTS = 16 << 20, 1 << 17
_MOST_ANNOUNCED = 16  # of one object's unknown fields
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]|\x00")


class TooLargeError(InputError):
    pass


@lru_cache(maxsize=1024)
def announce(what: str) -> None:
    log.warning("requests give %s, which has no effect here", ascii(what[:80])[1:-1])


def _stop_at_first_fault(schema: Any) -> None:
    """Or pydantic describes each wrong item of a list, once for each member of a union."""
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
    """A field is implemented, refused, or announced as having no effect. Null means absent.

    Clients add fields all the time, so one that is unknown is announced in the log.
    """

    model_config = ConfigDict(strict=True)

    without_effect: ClassVar[frozenset[str]] = frozenset()  # as the docs say
    # Fields that are not implemented, with the values for which that makes no difference.
    only_neutral: ClassVar[dict[str, Neutral]] = {}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler, /) -> Any:
        _stop_at_first_fault(schema := handler(source))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {name: value for name, value in data.items() if value is not None}
        others = data.keys() - _spellings(cls) - cls.without_effect
        for name in others & cls.only_neutral.keys():
            _check_neutral(name, data[name], cls.only_neutral[name])
        for name in islice(others - cls.only_neutral.keys(), _MOST_ANNOUNCED):
            announce(f"the field {name}")
        return data


class _UnsupportedError(Exception):
    """Holds the arguments of an InputError. Pydantic would wrap that, as it is a ValueError."""


@cache
def _spellings(kind: type[Body]) -> set[Any]:
    aliases = ((name, field.validation_alias) for name, field in kind.model_fields.items())
    return {each for name, alias in aliases for each in getattr(alias, "choices", [alias or name])}


B = TypeVar("B", bound=Body)


async def read_body(request: Request, kind: type[B]) -> B:
    data = await _read_json(request)
    try:
        return kind.model_validate(data)
    except _UnsupportedError as error:
        raise InputError(*error.args) from None
    except ValidationError as error:
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        field = _field_name(data, problem["loc"], is_missing=problem["type"] == "missing")
        raise InputError(f"{field}: {problem['msg']}", field) from None


def _field_name(data: Any, location: tuple[int | str, ...], *, is_missing: bool) -> str:
    """The path within `data`, without the names that pydantic gives a union's members."""
    name = ""
    for number, step in enumerate(location, 1):
        if isinstance(step, int) and isinstance(data, list):
            name, data = f"{name}[{step}]", data[step]
        elif isinstance(data, dict) and (step in data or (is_missing and number == len(location))):
            name, data = f"{name}.{step!s:.80}", data.get(step)
    return name.lstrip(".") or "body"


async def read_bytes(request: Request) -> bytes:
    raw, declared = bytearray(), request.headers.get("content-length", "")
    too_large = TooLargeError(f"the body is larger than {MAX_BODY_BYTES} bytes")
    if declared.isdigit() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    try:
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise InputError("the client has left") from None
    return bytes(raw)


async def _read_json(request: Request) -> dict[str, Any]:
    raw, objects = await read_bytes(request), count(1)

    def counted(value: dict[str, Any]) -> dict[str, Any]:
        if next(objects) > MAX_OBJECTS:
            raise TooLargeError(f"the body holds more than {MAX_OBJECTS} objects")
        return value

    try:
        data = json.loads(raw, parse_constant=_refuse_constant, object_hook=counted)
        if _SURROGATE.search(raw):
            json.dumps(data, ensure_ascii=False).encode()  # Half of a pair is no character.
    except RecursionError:
        data = None
    except TooLargeError:
        raise
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict) or is_too_deep(data):
        raise InputError(f"the body must be a JSON object, nested at most {MAX_NESTING} deep")
    return data


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")
