"""An error in the form of the dialect that a path belongs to."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from stretto.server.dialects import anthropic, llamacpp, ollama, openai
from stretto.server.wire import Json, event, json_response, named_event, status_of, to_json

_ERROR_SHAPES = {
    "/v1/messages": anthropic.error_body,
    "/v1/": openai.error_body,
    "/ui/": openai.error_body,
    "/api/": ollama.error_body,
    "": llamacpp.error_body,
}


def _body(path: str, error: Exception, status: int) -> Json:
    if isinstance(error, HTTPException):
        error = Exception(error.detail)  # Its own text would repeat the status.
    shape = next(shape for start, shape in _ERROR_SHAPES.items() if path.startswith(start))
    return shape(error, status)


def refusal(request: Request, error: Exception, status: int) -> Response:
    """The response for an error that came before anything was sent."""
    return json_response(_body(request.scope["path"], error, status), status)


def last_event(path: str, error: Exception, number: int) -> str:
    """The error event that ends a stream which a replica began, after `number` events."""
    body = _body(path, error, status_of(error))
    if path.startswith("/api/"):
        return to_json(body) + "\n"
    if path.startswith("/v1/responses"):
        return named_event(
            "error", code="server_error", message=str(error), sequence_number=number, **body
        )
    return named_event(**body) if path.startswith("/v1/messages") else event(body)
