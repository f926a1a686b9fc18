"""The routes that only the chat page calls. They change with the page, and are no public API."""

import asyncio
import re
import time
from bisect import bisect_left
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from stretto.base.errors import ContextError, InputError
from stretto.base.files import decode_text, human_size
from stretto.base.pacing import Pause
from stretto.chat.answers import Update
from stretto.chat.body import Body
from stretto.chat.chat_model import ChatModel
from stretto.chat.conversation import Conversation
from stretto.chat.fields import text_of
from stretto.chat.prepared import Prepared
from stretto.server import management, pulling
from stretto.server.answers import start_answers
from stretto.server.body import TooLargeError, read_body, read_bytes
from stretto.server.dialects.openai import Chat, error_body
from stretto.server.models import models_of, service_for
from stretto.server.router import Router
from stretto.server.wire import (
    KEEP_ALIVE,
    Json,
    Service,
    event,
    json_response,
    large_response,
    status_of,
    streamed,
)
from stretto.server.workers import BODY_BYTES, in_worker
from stretto.text.reply import Kind

if TYPE_CHECKING:
    from stretto.server.markdown.blocks import GrowingText

router = Router(prefix="/ui")

MAX_FILE_BYTES = 4 << 20
MAX_TEXTS = 64  # in one call of /ui/render
# Rendering holds the GIL, which the engine needs between steps, so it mostly rests.
_MIN_REST_SECONDS = 0.06
_REST_PER_RENDER = 15
_MAX_REST_SECONDS = 3.0
# A prompt that fills more than the first share of the context is cut to the second. The gap lets
# the next few turns start alike, and so reuse the prefix cache.
_CROWDED = 0.75
_ROOMY = 0.5
_BINARY = re.compile(r"\A%PDF-|[\x00-\x06]")


class PageChat(Chat):
    """OpenAI's chat request. With `make_room`, the oldest turns may be left out."""

    make_room: bool = False


class Texts(Body):
    """The body of `/ui/render`."""

    texts: list[str] = Field(max_length=MAX_TEXTS)


class _Renderer:
    """Collects the pieces of one answer, and turns them into events with rendered blocks."""

    def __init__(self, answer_start: str) -> None:
        self.due = 0.0  # when the next event may be rendered, on the monotonic clock
        self._unsent = {"answer": answer_start, "reasoning": ""}
        self._texts: dict[str, GrowingText] = {}

    @property
    def has_news(self) -> bool:
        return any(self._unsent.values())

    def collect(self, update: Update) -> None:
        self._unsent["answer"] += update.text_of(Kind.TEXT)
        self._unsent["reasoning"] += update.text_of(Kind.REASONING)

    def render(self, pause: Pause, *, is_last: bool) -> Json:
        """For each text that has changed: its new source, the blocks to keep, and the next ones."""
        from stretto.server.markdown.blocks import GrowingText

        started = time.thread_time()
        news: Json = {}
        for name, piece in self._unsent.items():
            if piece or (is_last and name in self._texts):
                text = self._texts.setdefault(name, GrowingText())
                kept, blocks = text.add(piece, pause, is_last=is_last)
                news[name] = {"text": piece, "kept": kept, "blocks": blocks}
        self._unsent = dict.fromkeys(self._unsent, "")
        rest = _REST_PER_RENDER * (time.thread_time() - started)
        self.due = time.monotonic() + min(max(rest, _MIN_REST_SECONDS), _MAX_REST_SECONDS)
        return news


def _with_room(chat: ChatModel, whole: Conversation, pause: Pause) -> tuple[Prepared, int]:
    """The request, and how many of the oldest turns it leaves out to have room for an answer."""
    context = chat.model.plan.limits.context
    messages = whole.messages
    questions = [number for number, each in enumerate(messages) if _has_role(each, "user")] or [0]

    def without(turns: int) -> Prepared:
        kept = messages[: questions[0]] + messages[questions[turns] :]
        return chat.prepare(replace(whole, messages=kept), pause)

    @cache
    def length_without(turns: int) -> int:
        try:
            return len(without(turns).request.prompt)
        except ContextError as error:
            return error.tokens

    def is_roomy_without(turns: int) -> bool:
        return length_without(turns) <= _ROOMY * context

    dropped = 0
    if length_without(0) > _CROWDED * context:
        dropped = bisect_left(range(len(questions) - 1), True, key=is_roomy_without)
    return without(dropped), dropped


def _has_role(message: object, role: str) -> bool:
    return isinstance(message, dict) and message.get("role") == role


def _ending(service: Service, update: Update) -> Json:
    done = update.done
    ending = "context" if service.ran_out_of_context(done) else done.finish_reason
    return {"ending": ending, "timings": dict(done.timings)}


@router.post("/chat")
async def chat(http: Request) -> Response:
    """Stream an answer as source and as HTML, so that an update needs no round trip."""
    body = await read_body(http, PageChat)
    service = await service_for(http, body.model)

    def prepare(pause: Pause) -> tuple[Prepared, int]:
        if body.make_room:
            return _with_room(service.chat, body.conversation(), pause)
        return service.chat.prepare(body.conversation(), pause), 0

    prepared, dropped = await in_worker(http, prepare)
    is_continued = len(body.messages) > 1 and _has_role(body.messages[-1], "assistant")
    answer_start = text_of(body.messages[-1].get("content"), "messages") if is_continued else ""
    renderer = _Renderer(answer_start)
    answers = await start_answers(http, [prepared], body, streams=True)
    http.scope[BODY_BYTES] = 0  # From here on, its jobs are small ones.

    async def events() -> AsyncIterator[str]:
        yield event({"model": service.name, "context": service.context, "dropped": dropped})
        async for update in answers.updates():
            if update:
                renderer.collect(update)
            if update and update.piece.completion:
                news = await in_worker(http, lambda pause: renderer.render(pause, is_last=True))
                yield event(news | _ending(service, update))
            elif renderer.has_news and time.monotonic() >= renderer.due:
                news = await in_worker(http, lambda pause: renderer.render(pause, is_last=False))
                yield event(news)
            elif update is None:
                yield KEEP_ALIVE

    return streamed(events(), lambda error: event(error_body(error, status_of(error))))


@router.post("/render")
async def render(http: Request) -> Response:
    """The blocks of stored texts. The page stores only their source, and so trusts no file."""
    body = await read_body(http, Texts)

    def rendered(pause: Pause) -> list[list[str]]:
        from stretto.server.markdown import blocks

        return [blocks.render(text, pause) for text in body.texts]

    return await large_response(http, {"blocks": iter(await in_worker(http, rendered))})


@router.post("/text")
async def text(http: Request) -> Response:
    """The text of an attached file, which is the request's body."""
    raw = await read_bytes(http)
    if len(raw) > MAX_FILE_BYTES:
        raise TooLargeError(f"the file is larger than the limit of {human_size(MAX_FILE_BYTES)}")
    http.scope[BODY_BYTES] = len(raw)

    def decoded(_: Pause) -> Response:
        found = decode_text(raw, "the file")
        if _BINARY.search(found):
            raise InputError("the file is not plain text")
        return json_response({"text": found})

    return await in_worker(http, decoded)


@router.get("/models")
async def list_models(http: Request) -> Response:
    """The models, and why this client may not download others, if it may not. It loads none."""
    models = models_of(http)
    entries = await asyncio.to_thread(
        lambda: [management.summary(models, offer) for offer in models.catalog.offers()]
    )
    refusal = None
    try:
        pulling.check_may_change_files(http)
    except HTTPException as error:
        refusal = error.detail
    except InputError as error:
        refusal = str(error)
    return json_response({"models": entries, "pull_refusal": refusal})
