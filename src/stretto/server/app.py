"""The application: its routes, and the middleware around them."""

import socket
import sys
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from stretto.base.errors import StrettoError
from stretto.server import (
    adapters,
    connections,
    embedding,
    management,
    page_api,
    pages,
    pulling,
    status,
)
from stretto.server.dialects import anthropic, llamacpp, ollama, openai, responses
from stretto.server.guard import Access, Guard
from stretto.server.models import Models, releasing_models
from stretto.server.refusals import refusal
from stretto.server.request_log import RequestLog, attach_record, logging_in_background
from stretto.server.stored_responses import StoredResponses
from stretto.server.wire import status_of
from stretto.server.workers import Workers

# How long the engine's thread may wait for the GIL between two steps. Python's default is 5 ms.
SWITCH_INTERVAL = 2e-4

_API_MODULES = (
    openai,
    responses,
    anthropic,
    llamacpp,
    ollama,
    embedding,
    management,
    adapters,
    pulling,
    status,
)
_API_ROUTES = [route for module in _API_MODULES for route in module.router.routes]
_PAGE_ROUTES = pages.router.routes + page_api.router.routes


def create_app(models: Models, *, has_pages: bool = True) -> ASGIApp:
    """The routes of a server's models. With replicas, each of them runs this application."""
    sys.setswitchinterval(SWITCH_INTERVAL)
    routes = _API_ROUTES + _PAGE_ROUTES if has_pages else _API_ROUTES
    handlers = {StrettoError: _refuse, HTTPException: _refuse}
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.state.models = models
    app.state.workers = Workers(lambda: models.is_busy)
    app.state.stored_responses = StoredResponses()
    return attach_record(releasing_models(app))


async def _refuse(request: Request, error: Exception) -> Response:
    code = error.status_code if isinstance(error, HTTPException) else status_of(error)
    return refusal(request, error, code)


def serve(
    app: ASGIApp,
    access: Access,
    listener: socket.socket,
    timeout: float,
    certificate: Path | None = None,
    key: Path | None = None,
) -> None:
    """Serve the application behind the access rules and the request log, until a signal."""
    app = Guard(app, access, refusal)
    if access.cors:
        app = CORSMiddleware(
            app, allow_origin_regex=access.origin_pattern, allow_methods=["*"], allow_headers=["*"]
        )
    routes = _API_ROUTES + _PAGE_ROUTES
    with logging_in_background():
        connections.run(RequestLog(app, routes), listener, timeout, certificate, key)
