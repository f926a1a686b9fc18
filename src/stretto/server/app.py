"""The application, and running it on a socket."""

import signal
import socket
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from stretto.base.errors import StrettoError
from stretto.server import pages, status
from stretto.server.dialects import anthropic, llamacpp, ollama, openai, responses
from stretto.server.guard import Access, Guard
from stretto.server.refusals import refusal
from stretto.server.wire import Service, status_of

# How long the engine's thread may wait for the GIL between two steps; Python's default is 5 ms.
SWITCH_INTERVAL = 2e-4


def create_app(service: Service) -> FastAPI:
    sys.setswitchinterval(SWITCH_INTERVAL)
    app = FastAPI(openapi_url=None)
    app.state.service = service
    for module in (openai, responses, anthropic, llamacpp, ollama, status):
        app.include_router(module.router)
    if service.has_pages:
        app.include_router(pages.router)

    @app.exception_handler(StrettoError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        return refusal(
            request,
            error,
            error.status_code if isinstance(error, HTTPException) else status_of(error),
        )

    return app


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    app = Guard(app, access, refusal)
    if not access.cors:
        return app
    origins = access.origin_pattern
    return CORSMiddleware(app, allow_origin_regex=origins, allow_methods=["*"], allow_headers=["*"])


def serve(
    app: ASGIApp,
    access: Access,
    listener: socket.socket,
    certificate: Path | None = None,
    key: Path | None = None,
) -> None:
    """Until a signal, after which answers under way are finished and no more are taken."""
    config = uvicorn.Config(
        guarded(app, access),
        log_level="warning",
        lifespan="off",
        ssl_certfile=certificate,
        ssl_keyfile=key,
        ws="none",
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again when it has drained, which must not skip our own closing.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])
