"""The chat page, the status page and the files that they load."""

from importlib.resources import files

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from stretto.server.router import Router

MEDIA_TYPES = {
    "css": "text/css",
    "html": "text/html",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
POLICY = (
    "default-src 'self'",
    "img-src 'self' data:",
    "object-src 'none'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types rendered",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A browser may look up the host of a link that a model wrote.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
# A request picks among these names, and never reaches the file system.
FILES = {
    file.name: (file.read_bytes(), media_type)
    for file in (files("stretto.server") / "static").iterdir()
    if (media_type := MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}

router = Router()


@router.get("/")
async def chat_page(http: Request) -> Response:
    return _file("chat.html")


@router.get("/status")
async def status_page(http: Request) -> Response:
    return _file("status.html")


@router.get("/static/{name}")
async def static_file(http: Request) -> Response:
    return _file(http.path_params["name"])


def _file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404)
    content, media_type = FILES[name]
    return Response(content, headers=HEADERS, media_type=media_type)
