"""Ollama's API. Whatever model a request names, the served one answers."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from stretto import models
from stretto.base.errors import InputError
from stretto.chat.conversation import Conversation
from stretto.chat.grammars import Constraint
from stretto.chat.prepared import Prepared
from stretto.chat.thinking import Thinking
from stretto.server.answers import Answers, Update
from stretto.server.body import Body, read_body
from stretto.server.dialects.openai import described
from stretto.server.embedding import embed
from stretto.server.fields import FunctionTool, Sampling
from stretto.server.wire import (
    Json,
    Service,
    json_response,
    service_of,
    streamed,
    timestamp,
    to_json,
)
from stretto.text.grammar import json_grammar
from stretto.text.infill import infill_prompt
from stretto.text.reply import Kind

router = APIRouter(prefix="/api")

API_VERSION = "0.12.0"  # of Ollama; clients compare it with the least that they need


class ModelOptions(Sampling):
    without_effect = frozenset(
        {"num_ctx", "num_keep", "num_batch", "num_thread", "num_gpu", "use_mmap"}
    )


class Common(Body):
    without_effect = frozenset({"model", "keep_alive"})
    only_neutral: ClassVar = {"images": ([],), "context": ([],), "template": ("",)}
    stream: bool = True
    options: ModelOptions = ModelOptions()
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def constraint(self) -> Constraint | None:
        schema = {"type": "object"} if self.format == "json" else self.format
        return Constraint(json_grammar(schema), "format") if self.format else None

    def sampling(self) -> Json:
        options = self.options.options(logprobs=self.top_logprobs if self.logprobs else None)
        return options | (
            {"max_tokens": -1} if options["max_tokens"] == -2 else {}
        )  # "fill the context"

    def conversation(self, messages: list[Json], tools: list[FunctionTool]) -> Conversation:
        thinking = (
            Thinking.of_effort(self.think) if isinstance(self.think, str) else Thinking(self.think)
        )
        listed = [tool.function.tool() for tool in tools]
        return Conversation(
            messages, self.sampling(), listed, constraint=self.constraint(), thinking=thinking
        )


class Chat(Common):
    messages: list[dict[str, Any]] = Field(default_factory=list)
    tools: list[FunctionTool] = Field(default_factory=list)


class Generate(Common):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False


class Embed(Body):
    without_effect = frozenset(
        {"model", "keep_alive", "options", "truncate"}
    )  # It never truncates.
    input: str | list[str] = ""
    dimensions: int | None = None


class EmbedOne(Body):
    without_effect = Embed.without_effect
    prompt: str = ""


def error_body(error: Exception, status: int) -> Json:
    return {"error": str(error)}


def _message(given: Json, number: int) -> Json:
    if given.get("images"):
        raise InputError(
            f"messages[{number}].images: images are not supported", f"messages[{number}].images"
        )
    renamed = {
        "reasoning_content": given.get("thinking"),
        "name": given.get("tool_name"),
        "tool_call_id": given.get("tool_call_id"),
    }
    message = {
        "role": given.get("role"),
        "content": given.get("content") or "",
        "tool_calls": given.get("tool_calls"),
    }
    return {
        key: value
        for key, value in (message | renamed).items()
        if value is not None and value != []
    }


def _texts(update: Update | None, key: str) -> Json:
    deltas = update.deltas if update else []
    text, thinking = (
        "".join(d.text for d in deltas if d.kind is kind) for kind in (Kind.TEXT, Kind.REASONING)
    )
    return {key: text} | ({"thinking": thinking} if thinking else {})


@router.post("/chat")
async def chat(http: Request) -> Response:
    service, body = service_of(http), await read_body(http, Chat)
    messages = [_message(each, number) for number, each in enumerate(body.messages)]

    def content(update: Update | None) -> Json:
        message = {"role": "assistant"} | _texts(update, "content")
        if (
            update and update.piece.completion and update.reply.calls
        ):  # Arguments are objects, so whole.
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "function": {"index": n, "name": call.name, "arguments": call.parsed},
                }
                for n, call in enumerate(update.reply.calls)
                if call.is_whole
            ]
        return {"message": message}

    def prepared() -> Prepared | None:
        return service.chat.prepare(body.conversation(messages, body.tools)) if messages else None

    return await _respond(http, body, await asyncio.to_thread(prepared), content)


@router.post("/generate")
async def generate(http: Request) -> Response:
    service, body = service_of(http), await read_body(http, Generate)

    def prepared() -> Prepared | None:
        if body.suffix:
            ids = infill_prompt(service.model.tokenizer, body.prompt, body.suffix, [])
            return service.chat.prepare_raw(ids, body.sampling(), body.constraint())
        if not body.prompt:
            return None
        if body.raw:
            return service.chat.prepare_raw(body.prompt, body.sampling(), body.constraint())
        system = [{"role": "system", "content": body.system}] * bool(body.system)
        return service.chat.prepare(
            body.conversation([*system, {"role": "user", "content": body.prompt}], [])
        )

    return await _respond(
        http, body, await asyncio.to_thread(prepared), lambda update: _texts(update, "response")
    )


async def _respond(
    http: Request, body: Common, prepared: Prepared | None, content: Callable[[Update | None], Json]
) -> Response:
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
            fields["logprobs"] = [described(service.model.tokenizer, each) for each in scores]
        if not (update and update.piece.completion):
            return fields
        done, timings = update.done, update.done.timings
        return fields | {
            "done": True,
            "done_reason": done.finish_reason,
            "total_duration": int(1e6 * (timings.prompt_ms + timings.predicted_ms)),
            "load_duration": 0,
            "prompt_eval_count": done.usage.prompt_tokens,
            "prompt_eval_duration": int(1e6 * timings.prompt_ms),
            "eval_count": timings.predicted_n,
            "eval_duration": int(1e6 * timings.predicted_ms),
        }

    if prepared is None:  # An empty request only asks that the model be loaded.
        return json_response(result(None) | {"done": True, "done_reason": "load"})
    answers = Answers(http, [prepared], streams=body.stream)
    if not body.stream:
        return json_response(result((await answers.whole())[0]))
    lines = (to_json(result(update)) + "\n" async for update in answers.updates())
    return streamed(
        lines, lambda error: to_json(error_body(error, 500)) + "\n", "application/x-ndjson"
    )


@router.post("/embed")
async def embeddings(http: Request) -> Response:
    body = await read_body(http, Embed)
    vectors, tokens = await embed(http, body.input, body.dimensions) if body.input else ([], 0)
    result = {"embeddings": [vector.tolist() for vector in vectors], "prompt_eval_count": tokens}
    return json_response({"model": service_of(http).name, **result})


@router.post("/embeddings")
async def embedding(http: Request) -> Response:
    """The older route, for one text."""
    body = await read_body(http, EmbedOne)
    vector = (await embed(http, body.prompt, None))[0][0].tolist() if body.prompt else []
    return json_response({"embedding": vector})


def _summary(service: Service) -> Json:
    file = service.model.file
    family, size, quantisation = models.describe(file).split(" ", 2)
    details = {"parent_model": "", "format": "gguf", "family": family, "families": [family]}
    return {
        "name": service.name,
        "model": service.name,
        "modified_at": timestamp(service.started),
        "size": file.size,
        "digest": hashlib.sha256(f"{service.name} {file.size}".encode()).hexdigest(),
        "details": details | {"parameter_size": size, "quantization_level": quantisation},
    }


@router.get("/tags")
async def tags(http: Request) -> Response:
    return json_response({"models": [_summary(service_of(http))]})


@router.get("/ps")
async def running(http: Request) -> Response:
    service = service_of(http)
    loaded = {
        "expires_at": timestamp(2**32),
        "size_vram": 0,
        "context_length": service.model.plan.limits.context,
    }
    return json_response({"models": [_summary(service) | loaded]})


@router.post("/show")
async def show(http: Request) -> Response:
    service = service_of(http)
    model, summary = service.model, _summary(service)
    info = {
        key: value
        for key, value in model.file.metadata.values.items()
        if isinstance(value, str | int)
    }
    info[f"{models.architecture(model.file)}.context_length"] = model.plan.limits.context
    return json_response(
        {
            **{key: summary[key] for key in ("details", "modified_at")},
            "modelfile": "",
            "parameters": "",
            "template": model.template.source,
            "model_info": info | {"general.parameter_count": model.file.parameters},
            "capabilities": ["completion", "tools", *["thinking"] * model.chat.reasons],
        }
    )


@router.get("/version")
async def version() -> Response:
    return json_response({"version": API_VERSION})
