"""OpenAI's chat and text completions."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, ClassVar

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from stretto.base.errors import ContextError, InputError, StrettoError
from stretto.base.settings import Options
from stretto.engine.model import Model
from stretto.engine.request import Completion, Piece, Request
from stretto.server.answers import Answers
from stretto.server.body import Body, read_body
from stretto.server.wire import (
    KEEP_ALIVE,
    event,
    event_stream,
    json_response,
    service_of,
    status_of,
)

MAX_CHOICES = 128

router = APIRouter()
Json = dict[str, Any]


class StreamOptions(Body):
    without_effect = frozenset({"include_obfuscation"})
    include_usage: bool = False


class Generate(Body):
    without_effect = frozenset({"model", "user", "metadata", "store", "service_tier"})

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    # `Options` checks these.
    max_tokens: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    seed: Any = None
    repeat_penalty: Any = None
    repeat_last_n: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    stop: Any = None
    ignore_eos: Any = None
    cache_prompt: Any = None

    def requests(self, model: Model, prompts: list[Sequence[int]], **changes: Any) -> list[Request]:
        given = {
            name: getattr(self, name) for name in Options.names() if name in Generate.model_fields
        }
        options = model.defaults.changed(given).changed(changes)
        if len(prompts) * self.n > MAX_CHOICES:
            raise InputError(f"a request may have {MAX_CHOICES} choices in all", "n")
        seeds = [None if options.seed == -1 else (options.seed + n) % 2**64 for n in range(self.n)]
        return [Request(prompt, options.changed({"seed": s})) for prompt in prompts for s in seeds]


class Chat(Generate):
    only_neutral: ClassVar = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
    }
    messages: list[Any]
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)


class Text(Generate):
    only_neutral: ClassVar = {"echo": (False,), "best_of": (1,), "suffix": ("",)}
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: Any = None


def error_body(error: Exception, status: int) -> Json:
    return {
        "error": {
            "message": str(error),
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": getattr(error, "field", None),
            "code": "context_length_exceeded" if isinstance(error, ContextError) else None,
        }
    }


@router.get("/v1/models")
async def models(http: HttpRequest) -> Response:
    service = service_of(http)
    model = {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "stretto",
    }
    return json_response({"object": "list", "data": [model]})


@router.post("/v1/chat/completions")
async def chat(http: HttpRequest) -> Response:
    model, body = service_of(http).model, await read_body(http, Chat)
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs to be true", "top_logprobs")
    prompt = await asyncio.to_thread(model.chat_prompt, body.messages)
    logprobs = body.top_logprobs if body.logprobs else None
    requests = body.requests(
        model, [prompt], max_tokens=body.max_completion_tokens, logprobs=logprobs
    )
    started: set[int] = set()

    def described(token: int, logprob: float) -> Json:
        data = model.tokenizer.bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    def choice(index: int, part: Piece | Completion) -> Json:
        message = {"content": part.text} | ({} if index in started else {"role": "assistant"})
        started.add(index)
        content = [
            described(each.token, each.logprob)
            | {"top_logprobs": [described(*t) for t in each.top]}
            for each in part.logprobs
        ]
        return {
            "delta" if body.stream else "message": message,
            "logprobs": {"content": content} if body.logprobs else None,
        }

    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return await _respond(http, body, requests, choice, "chatcmpl", kind)


@router.post("/v1/completions")
async def text(http: HttpRequest) -> Response:
    model, body = service_of(http).model, await read_body(http, Text)
    given: Any = body.prompt
    is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
    prompts = await asyncio.to_thread(list, map(model.prompt, given if is_batch else [given]))
    requests = body.requests(model, prompts, logprobs=body.logprobs)
    offsets = [0] * len(requests)

    def spelled(token: int) -> str:
        return model.tokenizer.bytes_of(token).decode(errors="replace")

    def choice(index: int, part: Piece | Completion) -> Json:
        tokens, starts = [spelled(each.token) for each in part.logprobs], []
        for token in tokens:
            starts.append(offsets[index])
            offsets[index] += len(token)
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [each.logprob for each in part.logprobs],
            "top_logprobs": [{spelled(t): p for t, p in each.top} for each in part.logprobs],
            "text_offset": starts,
        }
        return {"text": part.text, "logprobs": None if body.logprobs is None else logprobs}

    return await _respond(http, body, requests, choice, "cmpl", "text_completion")


async def _respond(
    http: HttpRequest,
    body: Generate,
    requests: list[Request],
    choice: Callable[[int, Piece | Completion], Json],
    prefix: str,
    kind: str,
) -> Response:
    service = service_of(http)
    answers = Answers(service.model.engine, requests, http, streams=body.stream)
    head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
    head["model"] = service.name

    def entry(index: int, part: Piece | Completion, done: Completion | None) -> Json:
        return {"index": index, **choice(index, part), "finish_reason": done and done.finish_reason}

    async def events() -> AsyncIterator[str]:
        finished: dict[int, Completion] = {}
        try:
            async for each in answers.pieces():
                if each is None:
                    yield KEEP_ALIVE
                    continue
                index, piece = each
                chunk = head | {"choices": [entry(index, piece, piece.completion)]}
                if piece.completion:
                    finished[index] = piece.completion
                    chunk["timings"] = dict(piece.completion.timings)
                yield event(chunk)
            if body.stream_options.include_usage:
                in_order = [finished[index] for index in range(len(requests))]
                yield event(head | {"choices": []} | _totals(in_order, body.n))
        except StrettoError as error:
            yield event(error_body(error, status_of(error)))
        yield "data: [DONE]\n\n"

    if body.stream:
        return event_stream(events())
    done = await answers.completions()
    choices = [entry(index, each, each) for index, each in enumerate(done)]
    return json_response(head | {"choices": choices} | _totals(done, body.n))


def _totals(done: list[Completion], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt = sum(each.usage.prompt_tokens for each in done[::n])
    completion = sum(each.usage.completion_tokens for each in done)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.timings.cache_n for each in done[::n])},
    }
    return {"usage": usage, "timings": dict(done[0].timings)}
