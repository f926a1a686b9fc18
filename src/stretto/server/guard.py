"""Who may talk to the server: the Host header, the page's origin, and the API key."""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

_LOCAL = (
    r"(localhost|[\w.-]+\.localhost|127(\.\d{1,3}){3}|\[::1\]|0\.0\.0\.0|host\.docker\.internal)"
)
_OPEN_PATHS = re.compile(r"/(|status|static/.*|(v1/)?health)")


@dataclass(frozen=True)
class Access:
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # besides local ones; "*" for all
    cors: bool = True
    hosts: Sequence[str] | None = ()  # besides local names; None for all

    @property
    def origin_pattern(self) -> str:
        named = (".*" if each == "*" else re.escape(each.rstrip("/")) for each in self.origins)
        return "|".join([rf"https?://{_LOCAL}(:\d+)?", *named]) if self.cors else "(?!)"


class Guard:
    def __init__(
        self, app: ASGIApp, access: Access, refuse: Callable[[Request, Exception, int], Response]
    ) -> None:
        self._app, self._access, self._refuse = app, access, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (problem := self._problem(request := Request(scope))):
            await self._refuse(request, PermissionError(problem[1]), problem[0])(
                scope, receive, send
            )
        else:
            await self._app(scope, receive, send)

    def _problem(self, request: Request) -> tuple[int, str] | None:
        access, headers = self._access, request.headers
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        # A page elsewhere can point its own name at loopback, but cannot forge this header.
        name = re.sub(r":\d+$", "", host)
        if not (access.hosts is None or re.fullmatch(_LOCAL, name) or name in access.hosts):
            return 403, "this Host is not allowed; add it with --allowed-host"
        # Browsers send some requests without asking first, so withholding a header is not enough.
        if (
            origin
            and origin.partition("://")[2] != host
            and not re.fullmatch(access.origin_pattern, origin)
        ):
            return 403, "this origin is not allowed; add it with --cors-origin"
        if not access.api_keys or _OPEN_PATHS.fullmatch(request.scope["path"]):
            return None
        offered = (
            re.sub("(?i)^bearer ", "", headers.get("authorization", "")),
            headers.get("x-api-key", ""),
        )
        if any(
            secrets.compare_digest(a.encode("latin-1"), b.encode())
            for a in offered
            for b in access.api_keys
        ):
            return None
        return 401, "the API key is missing or wrong"
