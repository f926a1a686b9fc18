"""The application, and running it on a socket."""

import signal
import socket
import sys

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from stretto.base.errors import StrettoError
from stretto.server import pages, status
from stretto.server.dialects import anthropic, llamacpp, ollama, openai, responses
from stretto.server.guard import Access, Guard
from stretto.server.wire import Service, json_response, status_of

# How long the engine's thread may wait for the GIL between two steps; Python's default is 5 ms.
SWITCH_INTERVAL = 2e-4

_ERROR_SHAPES = {
    "/v1/messages": anthropic.error_body,
    "/v1/": openai.error_body,
    "/api/": ollama.error_body,
    "": llamacpp.error_body,
}


def _refusal(request: Request, error: Exception, status: int) -> Response:
    shape = next(
        shape for start, shape in _ERROR_SHAPES.items() if request.scope["path"].startswith(start)
    )
    return json_response(shape(error, status), status)


def create_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.service = service
    for module in (openai, responses, anthropic, llamacpp, ollama, status, pages):
        app.include_router(module.router)
    app.add_middleware(Guard, access=access, refuse=_refusal)
    if access.cors:
        app.add_middleware(
            CORSMiddleware,
            allow_origin_regex=access.origin_pattern,
            allow_methods=["*"],
            allow_headers=["*"],
        )

    @app.exception_handler(StrettoError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        return _refusal(
            request,
            error,
            error.status_code if isinstance(error, HTTPException) else status_of(error),
        )

    return app


def serve(service: Service, access: Access, listener: socket.socket) -> None:
    """Until a signal, after which answers under way are finished and no more are taken."""
    sys.setswitchinterval(SWITCH_INTERVAL)
    config = uvicorn.Config(create_app(service, access), log_level="warning", lifespan="off")
    server = uvicorn.Server(config)
    # uvicorn raises the signal again when it has drained, which must not skip our own closing.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])
