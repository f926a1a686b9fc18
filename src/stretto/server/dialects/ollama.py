"""Ollama's routes that run a model. `management.py` and `pulling.py` have the others."""

import re
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from stretto.base.errors import InputError
from stretto.base.pacing import Pause
from stretto.chat.answers import Update
from stretto.chat.conversation import Conversation
from stretto.chat.fields import FunctionTool, Salted, Sampling
from stretto.chat.grammars import Constraint
from stretto.chat.prepared import Prepared
from stretto.chat.thinking import Thinking
from stretto.server.answers import start_answers
from stretto.server.body import read_body
from stretto.server.dialects.openai import logprob_json
from stretto.server.management import unload_model
from stretto.server.models import Named, keep_alive_seconds, offer_for, service_for
from stretto.server.router import Router
from stretto.server.wire import (
    Json,
    Service,
    json_response,
    large_response,
    service_of,
    streamed,
    streamed_json,
    timestamp,
    to_json,
)
from stretto.server.workers import in_worker
from stretto.text.infill import infill_prompt
from stretto.text.reply import Kind
from stretto.text.tokenizer import checked_ids

router = Router(prefix="/api")

API_VERSION = "0.12.0"  # of Ollama; clients compare it with the least that they need


class ModelOptions(Sampling):
    """The `options` of a request. Those for loading a model are the server's flags here."""

    without_effect = frozenset(
        {"num_ctx", "num_keep", "num_batch", "num_thread", "num_gpu", "use_mmap"}
    )
    only_neutral: ClassVar = Sampling.only_neutral | {"lora": ([],)}  # It stands beside `options`.


class KeptAlive(Named):
    """A request that may say for how long its model stays in memory afterwards."""

    keep_alive: Any = None


class Common(Salted, KeptAlive):
    """The fields that `/api/chat` and `/api/generate` share."""

    only_neutral: ClassVar = {"images": ([],), "context": ([],), "template": ("",)}
    stream: bool = True
    options: ModelOptions = ModelOptions()
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def constraint(self) -> Constraint | None:
        schema = {"type": "object"} if self.format == "json" else self.format
        return Constraint("json_schema", schema, "format") if self.format else None

    def sampling(self) -> Json:
        options = self.options.options(logprobs=self.top_logprobs if self.logprobs else None)
        if options["max_tokens"] == -2:  # Ollama's "fill the context"
            options["max_tokens"] = -1
        return options

    def conversation(self, messages: list[Json], tools: list[FunctionTool]) -> Conversation:
        think = self.think
        return Conversation(
            messages,
            self.sampling(),
            [tool.function.tool() for tool in tools],
            constraint=self.constraint(),
            thinking=Thinking.of_effort(think) if isinstance(think, str) else Thinking(think),
        )


class Chat(Common):
    """The body of `/api/chat`."""

    messages: list[dict[str, Any]] = Field(default_factory=list)
    tools: list[FunctionTool] = Field(default_factory=list)


class Generate(Common):
    """The body of `/api/generate`."""

    only_neutral: ClassVar = {"template": ("",)}
    prompt: str = ""
    images: list[str] = Field(default_factory=list)  # in base64
    suffix: str = ""
    system: str = ""
    raw: bool = False
    context: list[int] = Field(default_factory=list)  # the tokens of the conversation so far

    @property
    def uses_template(self) -> bool:
        return not (self.raw or self.suffix)


def error_body(error: Exception, status: int) -> Json:
    return {"error": str(error)}


def _message(given: Json) -> Json:
    """One of Ollama's messages in OpenAI's form."""
    content = given.get("content") or ""
    if given.get("images"):
        images = given["images"] if isinstance(given["images"], list) else [None]
        content = [*({"type": "image", "image": each} for each in images), {"text": content}]
    return {
        "role": given.get("role"),
        "content": content,
        "tool_calls": given.get("tool_calls"),
        "reasoning_content": given.get("thinking"),
        "name": given.get("tool_name"),
        "tool_call_id": given.get("tool_call_id"),
    }


def _texts(update: Update | None, key: str) -> Json:
    """The new text under `key`, and any new reasoning."""
    if update is None:
        return {key: ""}
    texts = {key: update.text_of(Kind.TEXT)}
    thinking = update.text_of(Kind.REASONING)
    return texts | {"thinking": thinking} if thinking else texts


def _asks_to_unload(body: Common) -> bool:
    return body.keep_alive is not None and keep_alive_seconds(body.keep_alive) == 0


async def _unload(http: Request, body: Common, content: Json) -> Response:
    """Answer an empty request with a `keep_alive` of 0, which is how Ollama's clients unload."""
    offer = await offer_for(http, body.model)
    await unload_model(http, offer)
    fields = {"model": offer.name, "created_at": timestamp(), **content}
    return json_response(fields | {"done": True, "done_reason": "unload"})


@router.post("/chat")
async def chat(http: Request) -> Response:
    body = await read_body(http, Chat)
    if not body.messages and _asks_to_unload(body):
        return await _unload(http, body, {"message": {"role": "assistant", "content": ""}})
    service = await service_for(http, body.model, body.keep_alive)

    def prepare(pause: Pause) -> Prepared:
        messages = list(map(_message, body.messages))
        return service.chat.prepare(body.conversation(messages, body.tools), pause)

    def content(update: Update | None) -> Json:
        message = {"role": "assistant"} | _texts(update, "content")
        # Arguments are objects here, so the calls come whole, at the end.
        if update and update.piece.completion and update.reply.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "function": {"index": index, "name": call.name, "arguments": call.parsed},
                }
                for index, call in enumerate(update.reply.calls)
                if call.is_whole
            ]
        return {"message": message}

    prepared = await in_worker(http, prepare) if body.messages else None
    return await _respond(http, body, prepared, content)


def _raw_pieces(body: Generate) -> list[str | int]:
    """A raw prompt's texts and pictures. `[img-N]` places a picture, and the others come first."""
    if body.suffix:
        raise InputError("images cannot be combined with suffix", "images")
    split = enumerate(re.split(r"\[img-(\d{1,9})\]", body.prompt))
    pieces = [int(piece) if index % 2 else piece for index, piece in split]
    placed = {piece for piece in pieces if isinstance(piece, int)}
    if max(placed, default=0) >= len(body.images):
        raise InputError(f"prompt has [img-{max(placed)}], but images has no such entry", "prompt")
    return [*(number for number in range(len(body.images)) if number not in placed), *pieces]


def _context(prepared: Prepared, answer: list[int]) -> list[int]:
    """The ids that a later request may continue. They cannot hold pictures, which are left out."""
    ids = [*prepared.request.prompt, *answer]
    for picture in reversed(prepared.request.pictures):
        del ids[picture.placeholder.start : picture.placeholder.end]
    return ids


def _prepare_generate(service: Service, body: Generate, pause: Pause) -> Prepared:
    if body.uses_template:
        messages = [_message({"role": "user", "content": body.prompt, "images": body.images})]
        # Clients repeat the system prompt with every turn, but the model needs it only once.
        tokenizer = service.model.tokenizer
        ids = checked_ids(body.context, tokenizer.size, "context")
        history = tokenizer.decode(ids, pause=pause)
        if body.system.strip() not in history:
            messages.insert(0, {"role": "system", "content": body.system})
        conversation = replace(body.conversation(messages, []), history=body.context)
        return service.chat.prepare(conversation, pause)
    if body.context:
        raise InputError("context cannot be combined with raw or suffix", "context")
    if body.images:
        sources = [(image, f"images[{number}]") for number, image in enumerate(body.images)]
        pieces = _raw_pieces(body)
        return service.chat.prepare_raw_pictures(
            pieces, sources, body.sampling(), body.constraint(), pause
        )
    prompt: str | list[int] = body.prompt
    if body.suffix:
        limit = service.chat.most_counted_tokens
        prompt = infill_prompt(service.model.tokenizer, body.prompt, body.suffix, [], limit, pause)
    return service.chat.prepare_raw([prompt], body.sampling(), body.constraint(), pause)[0]


@router.post("/generate")
async def generate(http: Request) -> Response:
    body = await read_body(http, Generate)
    is_empty = not (body.prompt or body.suffix or body.images)
    if is_empty and _asks_to_unload(body):
        return await _unload(http, body, {"response": ""})
    service = await service_for(http, body.model, body.keep_alive)
    prepared = None
    if not is_empty:
        prepared = await in_worker(http, lambda pause: _prepare_generate(service, body, pause))

    def content(update: Update | None) -> Json:
        fields = _texts(update, "response")
        if prepared and update and update.piece.completion and body.uses_template:
            fields["context"] = _context(prepared, update.done.tokens)
        return fields

    return await _respond(http, body, prepared, content)


async def _respond(
    http: Request, body: Common, prepared: Prepared | None, content: Callable[[Update | None], Json]
) -> Response:
    """Answer with one object or with lines of JSON. `content` gives the route's own fields."""
    service = service_of(http)

    def result(update: Update | None) -> Json:
        fields = {
            "model": service.name,
            "created_at": timestamp(),
            **content(update),
            "done": False,
        }
        if update and update.piece.logprobs:
            scores = update.piece.logprobs
            fields["logprobs"] = (logprob_json(service.model.tokenizer, each) for each in scores)
        if not (update and update.piece.completion):
            return fields
        timings = update.done.timings
        return fields | {  # Durations are in nanoseconds.
            "done": True,
            "done_reason": update.done.finish_reason,
            "total_duration": int(1e6 * (timings.prompt_ms + timings.predicted_ms)),
            "load_duration": 0,
            "prompt_eval_count": update.done.usage.prompt_tokens,
            "prompt_eval_duration": int(1e6 * timings.prompt_ms),
            "eval_count": timings.predicted_n,
            "eval_duration": int(1e6 * timings.predicted_ms),
        }

    if prepared is None:  # An empty request only asks that the model be loaded.
        return json_response(result(None) | {"done": True, "done_reason": "load"})
    answers = await start_answers(http, [prepared], body, streams=body.stream)
    if not body.stream:
        (whole,) = await answers.whole()
        return await large_response(http, result(whole))

    async def lines() -> AsyncIterator[str]:
        async for update in answers.updates():
            fields = result(update)
            line = await streamed_json(http, fields, update.piece) if update else to_json(fields)
            yield line + "\n"

    return streamed(
        lines(), lambda error: to_json(error_body(error, 500)) + "\n", "application/x-ndjson"
    )


@router.get("/version")
async def version(http: Request) -> Response:
    return json_response({"version": API_VERSION})
