"""Declaring routes with decorators.

Starlette is used without FastAPI, whose import alone would delay the first token by 0.2 seconds.
A handler takes the request, and reads its own parameters from it.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

Handler = TypeVar("Handler", bound=Callable[[Request], Awaitable[Response]])


class Router:
    """The routes of one module. One that answers GET answers HEAD too."""

    def __init__(self, prefix: str = "") -> None:
        self.routes: list[Route] = []
        self._prefix = prefix

    def get(self, path: str) -> Callable[[Handler], Handler]:
        return self._route("GET", path)

    def post(self, path: str) -> Callable[[Handler], Handler]:
        return self._route("POST", path)

    def delete(self, path: str) -> Callable[[Handler], Handler]:
        return self._route("DELETE", path)

    def _route(self, method: str, path: str) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.routes.append(Route(self._prefix + path, handler, methods=[method]))
            return handler

        return register
