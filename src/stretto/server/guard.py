"""Who may talk to the server: the Host header, the page's origin, and the API key."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

API_KEY = "stretto.api_key"  # in a request's scope: the server's key that the client showed

_LOCAL_NAME = (
    r"(localhost|[\w.-]+\.localhost|127(\.\d{1,3}){3}|\[::1\]|0\.0\.0\.0|host\.docker\.internal)"
)
_PATHS_WITHOUT_KEY = re.compile(r"/(|status|static/.*|(v1/)?health)")


@dataclass(frozen=True)
class Access:
    """Which clients, pages and host names the server accepts."""

    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # besides local ones; "*" for all
    cors: bool = True
    allowed_hosts: Sequence[str] = ()  # from --allowed-host
    listen_host: str = "127.0.0.1"  # from --host
    is_loopback: bool = True  # whether only this machine can connect

    @property
    def origin_pattern(self) -> str:
        """A regular expression for the origins whose pages may call the server."""
        if not self.cors:
            return "(?!)"
        named = (".*" if each == "*" else re.escape(each.rstrip("/")) for each in self.origins)
        return "|".join([rf"https?://{_LOCAL_NAME}(:\d+)?", *named])

    def allows_host(self, name: str) -> bool:
        """Whether a request may have this Host, in lower case and without a port.

        A web page can point a public name of its own at this machine (DNS rebinding), and the
        browser then takes the server for part of that page. The page cannot forge the Host header.
        """
        named = [each.lower() for each in (self.listen_host, *self.allowed_hosts)]
        if name in named or re.fullmatch(_LOCAL_NAME, name):
            return True
        if self.is_loopback:
            return False
        if self.api_keys and not self.allowed_hosts:
            return True  # Such a page does not have the key.
        is_single_label = "." not in name
        is_own = name == socket.gethostname().lower()
        return is_single_label or is_own or name.endswith(".local") or _is_address(name)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return False
    return True


class Guard:
    """ASGI middleware that refuses the requests which `Access` does not allow."""

    def __init__(
        self, app: ASGIApp, access: Access, refuse: Callable[[Request, Exception, int], Response]
    ) -> None:
        self._app = app
        self._access = access
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        scope[API_KEY] = self._matching_key(request.headers)
        problem = self._problem(request)
        if problem is None:
            await self._app(scope, receive, send)
            return
        status, message = problem
        response = self._refuse(request, PermissionError(message), status)
        await response(scope, receive, send)

    def _problem(self, request: Request) -> tuple[int, str] | None:
        """The status and the message of a refusal, or None if the request may pass."""
        access = self._access
        host = request.headers.get("host", "localhost").lower()
        if not access.allows_host(re.sub(r":\d+$", "", host).removesuffix(".")):
            return 403, "this Host is not allowed; add it with --allowed-host"
        # Browsers send some requests without asking first, so withholding a header is not enough.
        origin = request.headers.get("origin")
        is_foreign = origin and origin.partition("://")[2] != host
        if origin and is_foreign and not re.fullmatch(access.origin_pattern, origin):
            return 403, "this origin is not allowed; add it with --cors-origin"
        needs_key = access.api_keys and not _PATHS_WITHOUT_KEY.fullmatch(request.scope["path"])
        if needs_key and request.scope[API_KEY] is None:
            return 401, "the API key is missing or wrong"
        return None

    def _matching_key(self, headers: Headers) -> str | None:
        bearer = re.sub("(?i)^bearer ", "", headers.get("authorization", ""))
        for offered in (bearer, headers.get("x-api-key", "")):
            for key in self._access.api_keys:
                if secrets.compare_digest(offered.encode("latin-1"), key.encode()):
                    return key
        return None
