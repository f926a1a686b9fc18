"""What every dialect shares: the served model, JSON, event streams and error statuses."""

import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from stretto.base.errors import BusyError, InputError
from stretto.engine.model import Model
from stretto.server.body import TooLargeError

KEEP_ALIVE = ": keep-alive\n\n"


@dataclass(frozen=True)
class Service:
    model: Model
    name: str
    started: int = field(default_factory=lambda: int(time.time()))


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def to_json(value: Any) -> str:
    """ASCII, so that no client mistakes a Unicode line separator for the end of an event."""
    return json.dumps(value, separators=(",", ":"))


def json_response(value: Any, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status == 503 else None
    return Response(to_json(value), status, headers, "application/json")


def event(value: Any) -> str:
    return f"data: {to_json(value)}\n\n"


def event_stream(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


def status_of(error: Exception) -> int:
    statuses = ((TooLargeError, 413), (InputError, 400), (BusyError, 503))
    return next((status for kind, status in statuses if isinstance(error, kind)), 500)
