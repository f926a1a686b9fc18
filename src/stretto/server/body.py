"""From a request's bytes to a typed body, within limits."""

import json
from typing import Any, ClassVar, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from stretto.base.errors import InputError

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64


class TooLargeError(InputError):
    pass


class Body(BaseModel):
    """Every field is implemented, listed as having no effect, or refused. Null means absent."""

    model_config = ConfigDict(strict=True, extra="forbid")

    without_effect: ClassVar[frozenset[str]] = frozenset()
    # Fields that are not implemented, with the values for which that makes no difference.
    only_neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if value is not None
            and name not in cls.without_effect
            and value not in cls.only_neutral.get(name, ())
        }


B = TypeVar("B", bound=Body)


async def read_body(request: Request, kind: type[B]) -> B:
    data = await _read_json(request)
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        field = _field_name(data, problem["loc"], is_missing=problem["type"] == "missing")
        reason = (
            "this field is not supported"
            if problem["type"] == "extra_forbidden"
            else problem["msg"]
        )
        raise InputError(f"{field}: {reason}", field) from None


def _field_name(data: Any, location: tuple[int | str, ...], *, is_missing: bool) -> str:
    """The path within `data`, without the names that pydantic gives a union's members."""
    name = ""
    for number, step in enumerate(location, 1):
        if isinstance(step, int) and isinstance(data, list):
            name, data = f"{name}[{step}]", data[step]
        elif isinstance(data, dict) and (step in data or (is_missing and number == len(location))):
            name, data = f"{name}.{step!s:.80}", data.get(step)
    return name.lstrip(".") or "body"


async def _read_json(request: Request) -> dict[str, Any]:
    raw, declared = bytearray(), request.headers.get("content-length", "")
    too_large = TooLargeError(f"the body is larger than {MAX_BODY_BYTES} bytes")
    if declared.isdigit() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    try:
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > MAX_BODY_BYTES:
                raise too_large
        data = json.loads(raw)
    except RecursionError:
        data = None
    except (ValueError, ClientDisconnect) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict) or _is_too_deep(data):
        raise InputError(f"the body must be a JSON object, nested at most {MAX_NESTING} deep")
    return data


def _is_too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(MAX_NESTING):
        children = (
            c for each in level for c in (each.values() if isinstance(each, dict) else each)
        )
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)
