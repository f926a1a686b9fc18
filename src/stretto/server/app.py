"""The application, and running it on a socket."""

import socket
import sys

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from stretto.base.errors import StrettoError
from stretto.server import openai
from stretto.server.wire import Service, json_response, status_of

# How long the engine's thread may wait for the GIL between two steps; Python's default is 5 ms.
SWITCH_INTERVAL = 2e-4


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.service = service
    app.include_router(openai.router)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.exception_handler(StrettoError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        status = error.status_code if isinstance(error, HTTPException) else status_of(error)
        return json_response(openai.error_body(error, status), status)

    return app


def create_server(service: Service) -> uvicorn.Server:
    return uvicorn.Server(uvicorn.Config(create_app(service), log_level="warning", lifespan="off"))


def serve(service: Service, listener: socket.socket) -> None:
    sys.setswitchinterval(SWITCH_INTERVAL)
    create_server(service).run([listener])
