"""From a request's bytes to a typed body, within limits."""

import json
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request

from stretto.base.errors import ClientLeftError, InputError
from stretto.base.nesting import MAX_NESTING
from stretto.base.pacing import Pause, never_pause
from stretto.chat.body import B, validate
from stretto.server.workers import BODY_BYTES, in_worker
from stretto.text.unicode import well_formed

MAX_BODY_BYTES = 16 << 20
# The JSON parser holds the GIL to its end, so its work is bounded before it starts. A body has
# room for the ids of a context of a million tokens.
MAX_VALUES = (1 << 20) + (1 << 16)
MAX_OBJECTS = 1 << 17
_NOT_AN_OBJECT = f"the body must be a JSON object, nested at most {MAX_NESTING} deep"
_VALUES_BETWEEN_PAUSES = 4096


class TooLargeError(InputError):
    """A request's body exceeds one of the limits on its size."""


async def read_body(request: Request, kind: type[B]) -> B:
    """The request's JSON body as that kind, or an `InputError` that names the wrong field."""
    raw = await read_bytes(request)
    request.scope[BODY_BYTES] = len(raw)
    return await in_worker(request, lambda pause: validate(kind, parse_body(raw, pause)))


async def read_bytes(request: Request) -> bytes:
    """The request's body. One that is too large is refused as soon as that is known."""
    too_large = TooLargeError(f"the body is larger than {MAX_BODY_BYTES} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdigit() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    raw = bytearray()
    try:
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ClientLeftError from None
    return bytes(raw)


def parse_body(raw: bytes, pause: Pause = never_pause) -> dict[str, Any]:
    """The JSON object in a body, with well-formed text, if it keeps within the limits."""
    # Every value but the first follows a comma or a bracket. Those within strings count too, but
    # a text with a million of them has a million tokens.
    if raw.count(b",") + raw.count(b"[") > MAX_VALUES:
        raise TooLargeError(f"the body holds more than {MAX_VALUES} values or commas")
    objects = 0

    def count_object(value: dict[str, Any]) -> dict[str, Any]:
        nonlocal objects
        objects += 1
        if objects > MAX_OBJECTS:
            raise TooLargeError(f"the body holds more than {MAX_OBJECTS} objects")
        return value

    try:
        data = json.loads(raw, parse_constant=_refuse_constant, object_hook=count_object)
    except RecursionError:
        raise InputError(_NOT_AN_OBJECT) from None
    except TooLargeError:
        raise
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise InputError(_NOT_AN_OBJECT)
    mended: dict[str, Any] = _mended(data, 1, pause)
    return mended


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _mended(value: Any, depth: int, pause: Pause) -> Any:
    """The value with well-formed text in all of its strings and keys, if it is not too deep."""
    if isinstance(value, str):
        return well_formed(value)
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_NESTING:
        raise InputError(_NOT_AN_OBJECT)
    items = []
    for number, item in enumerate(value.values() if isinstance(value, dict) else value):
        if number % _VALUES_BETWEEN_PAUSES == 0:
            pause()
        items.append(_mended(item, depth + 1, pause))
    return (
        items if isinstance(value, list) else dict(zip(map(well_formed, value), items, strict=True))
    )
