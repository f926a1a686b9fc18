"""llama-server's own routes."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any, ClassVar

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import Response

import stretto
from stretto.base.errors import ContextError, InputError
from stretto.base.options import Options
from stretto.base.pacing import Pause
from stretto.chat.answers import Update
from stretto.chat.body import Body
from stretto.chat.chat_model import MAX_TEXT_TOKENS
from stretto.chat.fields import OTHER_SAMPLERS, Constrained, Salted, Sampling
from stretto.chat.prepared import Prepared
from stretto.engine.request import Completion
from stretto.server.answers import start_answers
from stretto.server.body import read_body
from stretto.server.dialects.openai import Chat, logprob_json
from stretto.server.models import Named, models_of, offer_for, service_for
from stretto.server.router import Router
from stretto.server.wire import (
    KEEP_ALIVE,
    Json,
    Service,
    event,
    json_response,
    large_response,
    service_of,
    status_of,
    streamed,
    streamed_json,
    to_json,
)
from stretto.server.workers import in_worker
from stretto.text.infill import infill_prompt
from stretto.text.tokenizer import Tokenizer
from stretto.text.wordpieces import PieceTokenizer

router = Router()

_TOKENS_BETWEEN_PAUSES = 4096
_MEDIA_MARKER = "<__media__>"  # stands for a picture in a raw prompt

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    503: "unavailable_error",
}


class MultimodalPrompt(Body):
    """A raw prompt with a marker for each of its pictures, which are in base64."""

    prompt_string: str
    multimodal_data: list[str] = Field(default_factory=list)


class Complete(Sampling, Constrained, Salted, Named):
    """The body of `/completion`."""

    without_effect = frozenset(
        {"id_slot", "slot_id", "n_keep", "t_max_prompt_ms", "timings_per_token"}
    )
    only_neutral: ClassVar = OTHER_SAMPLERS | dict.fromkeys(("n", "n_cmpl"), (1,))
    prompt: str | list[str | int] | MultimodalPrompt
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
    """Another file that helps to fill in the middle."""

    text: str
    filename: str = "tmp"


class Infill(Complete):
    """The body of `/infill`."""

    prompt: str = ""
    input_prefix: str
    input_suffix: str
    input_extra: list[Chunk] = Field(default_factory=list)


class Tokenize(Named):
    """The body of `/tokenize`."""

    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Named):
    """The body of `/detokenize`."""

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


def _mixed_prompt(service: Service, prompt: str | list[str | int], pause: Pause) -> Sequence[int]:
    """The ids of a prompt that is text, or a list of texts and ids."""
    parts = [prompt] if isinstance(prompt, str) else prompt
    if len(parts) > 1 and all(isinstance(part, str) for part in parts):
        raise InputError("prompt: send a batch to /v1/completions", "prompt")
    ids: list[int] = []
    for part in parts:
        if isinstance(part, int):
            ids.append(part)
        elif ids:
            room = service.chat.most_counted_tokens - len(ids)
            ids += service.model.tokenizer.encode(part, limit=room, pause=pause)
        else:
            ids += service.chat.encode(part, pause)
        if len(ids) > service.chat.most_counted_tokens:
            break  # The engine refuses it.
    return ids


@router.post("/completion")
@router.post("/completions")
async def completion(http: Request) -> Response:
    body = await read_body(http, Complete)
    service = await service_for(http, body.model)
    return await _respond(http, body, partial(_prepare_completion, service, body))


def _prepare_completion(service: Service, body: Complete, pause: Pause) -> Prepared:
    prompt = body.prompt
    if not isinstance(prompt, MultimodalPrompt):
        return _prepare_ids(service, body, _mixed_prompt(service, prompt, pause), pause)
    pictures = prompt.multimodal_data
    if not pictures:
        return _prepare_ids(service, body, service.chat.encode(prompt.prompt_string, pause), pause)
    first, *texts = prompt.prompt_string.split(_MEDIA_MARKER)
    if len(texts) != len(pictures):
        message = f"prompt has {len(texts)} times {_MEDIA_MARKER}, and {len(pictures)} pictures"
        raise InputError(message, "prompt")
    pieces: list[str | int] = [first]
    for number, text in enumerate(texts):
        pieces += (number, text)
    sources = [(each, f"prompt.multimodal_data[{n}]") for n, each in enumerate(pictures)]
    return service.chat.prepare_raw_pictures(
        pieces, sources, body.sampling(), body.constraint(), pause
    )


def _prepare_ids(service: Service, body: Complete, ids: Sequence[int], pause: Pause) -> Prepared:
    return service.chat.prepare_raw([ids], body.sampling(), body.constraint(), pause)[0]


@router.post("/infill")
async def infill(http: Request) -> Response:
    body = await read_body(http, Infill)
    service = await service_for(http, body.model)

    def prepare(pause: Pause) -> Prepared:
        ids = infill_prompt(
            service.model.tokenizer,
            body.input_prefix + body.prompt,
            body.input_suffix,
            [(chunk.filename, chunk.text) for chunk in body.input_extra],
            service.chat.most_counted_tokens,
            pause,
        )
        return _prepare_ids(service, body, ids, pause)

    return await _respond(http, body, prepare)


def _settings(options: Options) -> Json:
    settings = asdict(options.in_effect()) | {"n_predict": options.max_tokens}
    del settings["logit_bias"]  # which may hold -inf
    return settings


def _ending(service: Service, done: Completion) -> Json:
    """The fields that only the last result of a completion has."""
    stop_type = "limit" if done.finish_reason == "length" else "eos"
    return {
        "model": service.name,
        "has_new_line": "\n" in done.text,
        "stop_type": "word" if done.stop else stop_type,
        "stopping_word": done.stop or "",
        "tokens_cached": done.usage.total_tokens
        - (1 if done.tokens else 0),  # The last one never ran.
        "tokens_evaluated": done.usage.prompt_tokens,
        "tokens_predicted": done.usage.completion_tokens,
        "truncated": service.ran_out_of_context(done),
        "timings": dict(done.timings),
    }


def _selected(result: Json, paths: list[str]) -> Json:
    """The fields that `response_fields` names, such as "timings/prompt_n"; all without any."""
    chosen: Json = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            chosen[path] = value
    return chosen if paths else result


async def _respond(
    http: Request, body: Complete, prepare_raw: Callable[[Pause], Prepared]
) -> Response:
    service = service_of(http)
    asked: Json = {}  # The last result repeats the request.

    def prepare(pause: Pause) -> Prepared:
        raw = prepare_raw(pause)
        asked["generation_settings"] = _settings(raw.request.options)
        if not body.response_fields or "prompt" in body.response_fields:
            asked["prompt"] = service.model.tokenizer.decode(raw.request.prompt, pause=pause)
        deadline = body.t_max_predict_ms / 1000
        request = replace(raw.request, least_indent=body.n_indent, line_deadline=deadline)
        return replace(raw, request=request)

    prepared = await in_worker(http, prepare)
    answers = await start_answers(http, [prepared], body, streams=body.stream)

    def result(update: Update) -> Json:
        piece = update.piece
        fields: Json = {"index": 0, "content": piece.text, "stop": piece.completion is not None}
        fields["tokens"] = piece.tokens if body.stream or body.return_tokens else []
        if body.n_probs:
            fields["completion_probabilities"] = (
                logprob_json(service.model.tokenizer, each) for each in piece.logprobs
            )
        if not piece.completion:
            return fields
        return _selected(fields | asked | _ending(service, piece.completion), body.response_fields)

    async def events() -> AsyncIterator[str]:
        async for update in answers.updates():
            if update is None:
                yield KEEP_ALIVE
            else:
                yield f"data: {await streamed_json(http, result(update), update.piece)}\n\n"

    if body.stream:
        return streamed(events(), lambda error: event(error_body(error, status_of(error))))
    (whole,) = await answers.whole()
    return await large_response(http, result(whole))


@router.post("/tokenize")
async def tokenize(http: Request) -> Response:
    body = await read_body(http, Tokenize)
    service = await service_for(http, body.model)
    tokenizer = service.tokenizer
    limit = max(MAX_TEXT_TOKENS, service.context)

    def result(pause: Pause) -> bytes:
        ids = tokenizer.encode(
            body.content,
            body.add_special,
            parse_special=body.parse_special,
            limit=limit,
            pause=pause,
        )
        if len(ids) > limit:
            message = f"content has more than {limit} tokens; send less at a time"
            raise InputError(message, "content")
        # The JSON is written in slices, because one call for it all would hold the GIL for long.
        entry = cache(partial(_piece_json, tokenizer)) if body.with_pieces else str
        slices = []
        for first in range(0, len(ids), _TOKENS_BETWEEN_PAUSES):
            slices.append(",".join(map(entry, ids[first : first + _TOKENS_BETWEEN_PAUSES])))
            pause()
        return b'{"tokens":[%b]}' % ",".join(slices).encode()

    return Response(await in_worker(http, result), media_type="application/json")


def _piece_json(tokenizer: Tokenizer | PieceTokenizer, token: int) -> str:
    """A token with its text, or with its bytes if they are not whole characters."""
    data = tokenizer.bytes_of(token)
    text = data.decode(errors="ignore")
    return to_json({"id": token, "piece": text if text.encode() == data else list(data)})


@router.post("/detokenize")
async def detokenize(http: Request) -> Response:
    body = await read_body(http, Detokenize)
    service = await service_for(http, body.model)
    tokenizer = service.tokenizer
    return await in_worker(
        http, lambda pause: json_response({"content": tokenizer.decode(body.tokens, pause=pause)})
    )


@router.post("/apply-template")
async def apply_template(http: Request) -> Response:
    body = await read_body(http, Chat)
    service = await service_for(http, body.model)
    chat = service.chat

    def result(pause: Pause) -> Response:
        return json_response(
            {"prompt": chat.readable_prompt(body.conversation(), _MEDIA_MARKER, pause)}
        )

    return await in_worker(http, result)


@router.get("/props")
async def props(http: Request) -> Response:
    model = http.query_params.get("model")
    autoload = http.query_params.get("autoload", "true")
    build = {"build_info": f"stretto-{stretto.__version__}"}
    models = models_of(http)
    if models.catalog.answers_any_name:
        return json_response(_properties(await service_for(http, model)) | build)
    if model is None:
        return json_response({"role": "router", **build})  # as llama-server with several models
    offer = await offer_for(http, model)
    if autoload in ("false", "0") and models.state(offer.name) == "unloaded":
        raise InputError(f"the model {offer.name!r} is not loaded, and autoload is off", "model")
    properties = _properties(await service_for(http, model))
    return json_response(properties | {"model_path": offer.path.name} | build)


def _properties(service: Service) -> Json:
    if service.encoder:
        return {
            "default_generation_settings": {"n_ctx": service.context},
            "model_alias": service.name,
            "model_path": str(service.encoder.file.path),
        }
    model = service.model
    defaults = _settings(service.chat.defaults)
    return {
        "default_generation_settings": {"n_ctx": model.plan.limits.context, "params": defaults},
        "total_slots": model.settings.scheduler.parallel,
        "model_alias": service.name,
        "model_path": str(model.file.path),
        "chat_template": model.template.source,
        "modalities": {"vision": model.sees_pictures, "audio": False},
        "media_marker": _MEDIA_MARKER,
    }


@router.get("/health")
@router.get("/v1/health")
async def health(http: Request) -> Response:
    return json_response({"status": "ok"})
