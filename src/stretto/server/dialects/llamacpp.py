"""llama-server's own routes."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

import stretto
from stretto.base.errors import ContextError, InputError
from stretto.base.options import Options
from stretto.engine.request import Completion
from stretto.server.answers import Answers, Update
from stretto.server.body import Body, read_body
from stretto.server.dialects.openai import Chat, described
from stretto.server.fields import OTHER_SAMPLERS, Constrained
from stretto.server.wire import (
    KEEP_ALIVE,
    Json,
    Service,
    event,
    json_response,
    service_of,
    status_of,
    streamed,
)
from stretto.text.infill import infill_prompt

router = APIRouter()

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    503: "unavailable_error",
}


class Complete(Constrained):
    without_effect = frozenset(
        {"model", "id_slot", "slot_id", "n_keep", "t_max_prompt_ms", "timings_per_token"}
    )
    only_neutral: ClassVar = OTHER_SAMPLERS | dict.fromkeys(("n", "n_cmpl"), (1,))
    prompt: str | list[str | int]
    stream: bool = False
    n_probs: int = Field(
        0, ge=0, le=20, strict=False, validation_alias=AliasChoices("n_probs", "logprobs")
    )
    return_tokens: bool = False
    response_fields: list[str] = Field(default_factory=list)
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = 0

    def sampling(self) -> Json:
        return self.options(logprobs=self.n_probs or None)


class Chunk(Body):
    text: str
    filename: str = "tmp"


class Infill(Complete):
    prompt: str = ""
    input_prefix: str
    input_suffix: str
    input_extra: list[Chunk] = Field(default_factory=list)


class Tokenize(Body):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Body):
    tokens: list[int] = Field(default_factory=list)


def error_body(error: Exception, status: int) -> Json:
    body = {"code": status, "message": str(error)}
    body["type"] = _ERROR_TYPES.get(
        status, "invalid_request_error" if status < 500 else "server_error"
    )
    if isinstance(error, ContextError):
        body |= {
            "type": "exceed_context_size_error",
            "n_prompt_tokens": error.tokens,
            "n_ctx": error.limit + 1,
        }
    return {"error": body}


def _mixed_prompt(service: Service, prompt: str | list[str | int]) -> Sequence[int]:
    if isinstance(prompt, str):
        return service.model.prompt(prompt)
    if len(prompt) > 1 and all(isinstance(part, str) for part in prompt):
        raise InputError("prompt: send a batch to /v1/completions", "prompt")
    ids: list[int] = []
    for part in prompt:
        encode = service.model.tokenizer.encode if ids else service.model.prompt
        ids += [part] if isinstance(part, int) else encode(part)
    return ids


@router.post("/completion")
@router.post("/completions")
async def completion(http: Request) -> Response:
    body = await read_body(http, Complete)
    return await _respond(
        http, body, await asyncio.to_thread(_mixed_prompt, service_of(http), body.prompt)
    )


@router.post("/infill")
async def infill(http: Request) -> Response:
    body, tokenizer = await read_body(http, Infill), service_of(http).model.tokenizer
    files = [(chunk.filename, chunk.text) for chunk in body.input_extra]
    ids = await asyncio.to_thread(
        infill_prompt, tokenizer, body.input_prefix + body.prompt, body.input_suffix, files
    )
    return await _respond(http, body, ids)


def _settings(options: Options) -> Json:
    settings = asdict(options.in_effect()) | {"n_predict": options.max_tokens}
    del settings["logit_bias"]  # which may hold -inf
    return settings


def _ending(service: Service, done: Completion) -> Json:
    return {
        "model": service.name,
        "has_new_line": "\n" in done.text,
        "stop_type": "word" if done.stop else "limit" if done.finish_reason == "length" else "eos",
        "stopping_word": done.stop or "",
        "tokens_cached": done.usage.total_tokens - bool(done.tokens),
        "tokens_evaluated": done.usage.prompt_tokens,
        "tokens_predicted": done.usage.completion_tokens,
        "truncated": service.ran_out_of_context(done),
        "timings": dict(done.timings),
    }


def _selected(result: Json, paths: list[str]) -> Json:
    chosen: Json = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        chosen |= {} if value is None else {path: value}
    return chosen if paths else result


async def _respond(http: Request, body: Complete, prompt: Sequence[int]) -> Response:
    service = service_of(http)
    prepared = await asyncio.to_thread(
        lambda: service.chat.prepare_raw(prompt, body.sampling(), body.constraint())
    )
    request = replace(
        prepared.request, least_indent=body.n_indent, line_deadline=body.t_max_predict_ms / 1000
    )
    asked: Json = {"generation_settings": _settings(request.options)}
    service.model.engine.check(request)
    if "prompt" in (body.response_fields or ["prompt"]):
        asked["prompt"] = await asyncio.to_thread(service.model.tokenizer.decode, prompt)
    answers = Answers(http, [replace(prepared, request=request)], streams=body.stream)

    def result(update: Update) -> Json:
        piece = update.piece
        fields: Json = {"index": 0, "content": piece.text, "stop": piece.completion is not None}
        fields["tokens"] = piece.tokens if body.stream or body.return_tokens else []
        if body.n_probs:
            fields["completion_probabilities"] = [
                described(service.model.tokenizer, e) for e in piece.logprobs
            ]
        if not piece.completion:
            return fields
        return _selected(fields | asked | _ending(service, piece.completion), body.response_fields)

    if body.stream:
        events = (event(result(each)) if each else KEEP_ALIVE async for each in answers.updates())
        return streamed(events, lambda error: event(error_body(error, status_of(error))))
    return json_response(result((await answers.whole())[0]))


@router.post("/tokenize")
async def tokenize(http: Request) -> Response:
    body, tokenizer = await read_body(http, Tokenize), service_of(http).model.tokenizer
    ids = await asyncio.to_thread(
        tokenizer.encode, body.content, body.add_special, parse_special=body.parse_special
    )

    def piece(data: bytes) -> str | list[int]:
        text = data.decode(errors="ignore")
        return text if text.encode() == data else list(data)

    described = ({"id": token, "piece": piece(tokenizer.bytes_of(token))} for token in ids)
    return json_response({"tokens": list(described) if body.with_pieces else ids})


@router.post("/detokenize")
async def detokenize(http: Request) -> Response:
    body = await read_body(http, Detokenize)
    return json_response(
        {"content": await asyncio.to_thread(service_of(http).model.tokenizer.decode, body.tokens)}
    )


@router.post("/apply-template")
async def apply_template(http: Request) -> Response:
    body = await read_body(http, Chat)
    rendered = await asyncio.to_thread(lambda: service_of(http).chat.render(body.conversation()))
    return json_response({"prompt": rendered.text})


@router.get("/props")
async def props(http: Request) -> Response:
    service = service_of(http)
    model, defaults = service.model, _settings(service.chat.defaults)
    return json_response(
        {
            "default_generation_settings": {"n_ctx": model.plan.limits.context, "params": defaults},
            "total_slots": model.settings.scheduler.parallel,
            "model_alias": service.name,
            "model_path": str(model.file.path),
            "chat_template": model.template.source,
            "modalities": {"vision": False, "audio": False},
            "build_info": f"stretto-{stretto.__version__}",
        }
    )


@router.get("/health")
@router.get("/v1/health")
async def health() -> Response:
    return json_response({"status": "ok"})
