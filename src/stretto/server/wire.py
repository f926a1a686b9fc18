"""What every dialect shares: the served model, JSON, event streams and error statuses."""

import io
import json
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pydantic_core
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from stretto.base.errors import BusyError, ClientLeftError, DeviceError, InputError, StrettoError
from stretto.base.pacing import Pause
from stretto.chat.chat_model import ChatModel
from stretto.chat.fields import Salted
from stretto.engine.adapters import Scales
from stretto.engine.request import Completion, Piece
from stretto.runtime.encoder import Encoder
from stretto.runtime.model import Model
from stretto.server.body import TooLargeError
from stretto.server.catalog import Offer, UnknownModelError, canonical
from stretto.server.request_log import CLIENT_LEFT
from stretto.server.workers import in_worker
from stretto.text.template import ChatTemplate
from stretto.text.tokenizer import Tokenizer
from stretto.text.wordpieces import PieceTokenizer

Json = dict[str, Any]
SERVICE = "stretto.service"  # the key of a request's model in its scope
_IN_PARTS = (dict, Iterator, np.ndarray)  # A dict that holds one of these is written in parts.
KEEP_ALIVE = ": keep-alive\n\n"
_FEW_LOGPROBS = 64  # Even with 20 alternatives each, so many are written in a few milliseconds.


@dataclass(frozen=True)
class Service:
    """A loaded model, and how the server presents it."""

    loaded: ChatModel | Encoder
    offer: Offer
    adapter: str | None = None  # the adapter that the request has named in place of the model

    @property
    def encoder(self) -> Encoder | None:
        return self.loaded if isinstance(self.loaded, Encoder) else None

    @property
    def chat(self) -> ChatModel:
        """The model that generates text. Asking an encoder for it refuses the request."""
        if isinstance(self.loaded, Encoder):
            raise self.loaded.refusal_to_generate(self.name)
        return self.loaded

    @property
    def model(self) -> Model:
        return self.chat.model

    @property
    def name(self) -> str:
        return self.adapter or self.offer.name

    def adapter_scales(self, fields: Salted) -> Scales:
        """The scales that a request asks for, by its `model` or its `lora`."""
        if self.adapter and fields.lora:
            message = f"model names the adapter {self.adapter}; with lora, name {self.offer.name}"
            raise InputError(message, "lora")
        adapters = self.model.adapters
        return adapters.alone(self.adapter) if self.adapter else fields.adapter_scales(adapters)

    @property
    def pooling(self) -> str | None:
        """The pooling that a flag asks for, which wins over the file's own."""
        return self.offer.pooling

    @property
    def tokenizer(self) -> Tokenizer | PieceTokenizer:
        return (self.encoder or self.model).tokenizer

    @property
    def template(self) -> ChatTemplate | None:
        return None if self.encoder else self.model.template

    @property
    def context(self) -> int:
        return (self.encoder or self.model).plan.limits.context

    @property
    def ram_bytes(self) -> int:
        """The RAM that it has reserved. Its KV cache becomes resident only as it is used."""
        if self.encoder:
            return self.encoder.plan.footprint.total
        return self.model.plan.in_ram.total

    @property
    def gpu_bytes(self) -> int:
        if self.encoder:
            return 0
        plan = self.model.plan
        return plan.on_gpu.total if plan.gpu and not plan.gpu.uses_ram else 0

    @property
    def has_remote_devices(self) -> bool:
        return not self.encoder and bool(self.model.programs.remote)

    @property
    def is_busy(self) -> bool:
        """Whether it is generating. Only that is slowed much by tokenizing beside it."""
        return not self.encoder and self.model.engine.is_busy

    def close(self) -> None:
        (self.encoder or self.model).close()

    def is_named(self, name: str | None) -> bool:
        """Whether a request's `model` means this model, and not merely whichever is served."""
        wanted = canonical(name or "")
        return wanted in (canonical(self.name), self.name.lower().rpartition(":")[0] or None)

    def ran_out_of_context(self, done: Completion) -> bool:
        is_full = done.usage.total_tokens >= self.model.plan.limits.context
        return done.finish_reason == "length" and is_full


def timestamp(seconds: float | None = None) -> str:
    """A time in the form of RFC 3339. It is the present, unless `seconds` are given."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat().replace("+00:00", "Z")


def service_of(request: Request) -> Service:
    """The model that `service_for` has given this request."""
    service: Service = request.scope[SERVICE]
    return service


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def to_json(value: Any) -> str:
    """JSON in ASCII, so that no client takes a Unicode line separator for an event's end.

    An iterator is written as a list.
    """
    return json.dumps(value, separators=(",", ":"), default=list)


def _json_parts(value: Any, pause: Pause) -> Iterator[str]:
    """`to_json` in parts. Iterators, also within dicts, are made and written an item at a time."""
    if isinstance(value, Iterator):
        yield "["
        for number, item in enumerate(value):
            pause()
            yield "," if number else ""
            yield from _json_parts(item, pause)
        yield "]"
    elif isinstance(value, np.ndarray):  # It writes finite floats many times as fast as `json`.
        yield pydantic_core.to_json(value.tolist()).decode()
    elif isinstance(value, dict) and any(isinstance(v, _IN_PARTS) for v in value.values()):
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{to_json(key)}:"
            yield from _json_parts(item, pause)
        yield "}"
    else:
        yield to_json(value)


async def paced_json(http: Request, value: Json | Iterator[Json]) -> bytes:
    """The JSON of a value whose long lists are iterators, written in a worker's thread.

    Thousands of embeddings or log-probabilities take seconds to write, and one call of `to_json`
    would hold the GIL for all that time.
    """

    def write(pause: Pause) -> bytes:
        written = io.BytesIO()
        for part in _json_parts(value, pause):
            written.write(part.encode())
        return written.getvalue()

    return await in_worker(http, write)


async def large_response(http: Request, value: Json | Iterator[Json]) -> Response:
    """`json_response` for a value whose long lists are iterators."""
    return Response(await paced_json(http, value), media_type="application/json")


async def streamed_json(http: Request, value: Json, piece: Piece) -> str:
    """The JSON that a stream sends for a piece. Only a large one is worth a worker's thread."""
    if len(piece.prompt_logprobs) + len(piece.logprobs) <= _FEW_LOGPROBS:
        return to_json(value)
    return (await paced_json(http, value)).decode()


def json_response(value: Any, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status == 503 else None
    return Response(to_json(value), status, headers, "application/json")


def event(value: Any) -> str:
    """A server-sent event without a name."""
    return f"data: {to_json(value)}\n\n"


def named_event(type: str, **fields: Any) -> str:
    return f"event: {type}\n{event({'type': type, **fields})}"


def streamed(
    events: AsyncIterator[str],
    on_error: Callable[[StrettoError], str],
    media_type: str = "text/event-stream",
) -> Response:
    """A streamed response. Once it has begun, an error can only be its last event."""

    async def guarded() -> AsyncIterator[str]:
        try:
            async for each in events:
                yield each
        except StrettoError as error:
            yield on_error(error)

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(guarded(), headers=headers, media_type=media_type)


_STATUSES = (
    (TooLargeError, 413),
    (UnknownModelError, 404),
    (InputError, 400),
    (ClientLeftError, CLIENT_LEFT),
    (BusyError | DeviceError, 503),
)


def status_of(error: Exception) -> int:
    """The HTTP status for an error."""
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
