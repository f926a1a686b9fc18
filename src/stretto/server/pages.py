"""The chat page, the status page and the files that they load."""

from importlib.resources import files

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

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
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
# A request picks among these names, and never reaches the file system.
FILES = {
    file.name: (file.read_bytes(), media_type)
    for file in (files("stretto.server") / "static").iterdir()
    if (media_type := MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}

router = APIRouter()


@router.api_route("/", methods=["GET", "HEAD"])
async def chat_page() -> Response:
    return await static_file("chat.html")


@router.api_route("/status", methods=["GET", "HEAD"])
async def status_page() -> Response:
    return await static_file("status.html")


@router.api_route("/static/{name}", methods=["GET", "HEAD"])
async def static_file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404)
    content, media_type = FILES[name]
    return Response(content, headers=HEADERS, media_type=media_type)
