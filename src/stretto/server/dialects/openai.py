"""OpenAI's chat completions, text completions, embeddings and model list."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from stretto.base.errors import ContextError, InputError, StrettoError
from stretto.chat.conversation import Conversation
from stretto.chat.prepared import MAX_CHOICES, Prepared, with_choices
from stretto.engine.request import Logprob
from stretto.server.answers import Answers, Update
from stretto.server.body import Body, read_body
from stretto.server.embedding import embed
from stretto.server.fields import (
    OTHER_SAMPLERS,
    AllowedTools,
    Constrained,
    FunctionTool,
    Reasoned,
    required_text,
)
from stretto.server.wire import (
    KEEP_ALIVE,
    Json,
    event,
    json_response,
    new_id,
    service_of,
    status_of,
    streamed,
    timestamp,
)
from stretto.text.reply import Call, Kind
from stretto.text.tokenizer import Tokenizer

router = APIRouter()

BOOKKEEPING = frozenset(
    {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)


class StreamOptions(Body):
    without_effect = frozenset({"include_obfuscation"})
    include_usage: bool = False


class Generate(Constrained):
    without_effect = BOOKKEEPING
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))


class Allowed(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Chat(Generate, Reasoned):
    only_neutral: ClassVar = OTHER_SAMPLERS | {
        "modalities": (["text"],),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "verbosity": ("medium",),
        "echo": (False,),
        **dict.fromkeys(("audio", "web_search_options"), ()),
    }
    messages: list[Any]
    tools: list[FunctionTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | Allowed = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    add_generation_prompt: bool = True
    continue_final_message: Literal[True, False, "content"] | None = None
    reasoning_format: str = "auto"

    def _turns(self) -> list[Any]:
        """Earlier reasoning may come under either name that an answer gives it."""
        turns = [
            {"reasoning_content": turn["reasoning"]} | turn
            if isinstance(turn, dict) and isinstance(turn.get("reasoning"), str)
            else turn
            for turn in self.messages
        ]
        last = turns[-1] if len(turns) > 1 and isinstance(turns[-1], dict) else {}
        continues = last.get("role") == "assistant" and not last.get("tool_calls")
        rule = "a last message is continued if, and only if, it is the assistant's text"
        if (asked := self.continue_final_message) is not None and bool(asked) != continues:
            raise InputError(f"continue_final_message: {rule}", "continue_final_message")
        if not (self.add_generation_prompt or asked):
            raise InputError(
                "add_generation_prompt can be false only with continue_final_message",
                "add_generation_prompt",
            )
        return turns

    def _choice(self) -> tuple[str, list[str] | None]:
        """Whether to call, and the names that may be called."""
        choice = self.tool_choice
        if isinstance(choice, Allowed):
            field, allowed = "tool_choice.allowed_tools.tools.function", choice.allowed_tools
            names = [required_text(each.get("function"), "name", field) for each in allowed.tools]
            return allowed.mode, names
        return (choice, None) if isinstance(choice, str) else ("required", [choice.function.name])

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true", "top_logprobs")
        return Conversation(
            self._turns(),
            self.options(logprobs=self.top_logprobs if self.logprobs else None),
            [tool.function.tool() for tool in self.tools],
            *self._choice(),
            self.parallel_tool_calls and not isinstance(self.tool_choice, FunctionTool),
            self.constraint(),
            self.asked_thinking(),
            self.chat_template_kwargs,
            splits_reasoning=self.reasoning_format != "none",
        )


class Text(Generate):
    only_neutral: ClassVar = OTHER_SAMPLERS | {"best_of": (1,), "suffix": ("",)}
    prompt: str | list[int] | list[str] | list[list[int]]
    echo: bool = False
    logprobs: Any = None


class Embeddings(Body):
    without_effect = BOOKKEEPING
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def error_body(error: Exception, status: int) -> Json:
    codes = {401: "invalid_api_key"}
    return {
        "error": {
            "message": str(error),
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": getattr(error, "field", None),
            "code": "context_length_exceeded"
            if isinstance(error, ContextError)
            else codes.get(status),
        }
    }


def error_event(error: StrettoError) -> str:
    return event(error_body(error, status_of(error)))


def described(tokenizer: Tokenizer, each: Logprob) -> Json:
    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.bytes_of(token)
        return {
            "id": token,
            "token": data.decode(errors="replace"),
            "logprob": logprob,
            "bytes": list(data),
        }

    return entry(each.token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]}


@router.get("/models")
@router.get("/v1/models")
@router.get("/v1/models/{name:path}")
async def models(http: Request) -> Response:
    service = service_of(http)
    model = {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "stretto",
        # Anthropic's clients ask at the same path.
        "type": "model",
        "display_name": service.name,
        "created_at": timestamp(service.started),
        "lifecycle": "active",
        "max_input_tokens": service.model.plan.limits.context,
    }
    # Codex reads `models`, and falls back to its own defaults for one that is not listed there.
    listing = {"object": "list", "data": [model], "models": [], "has_more": False}
    return json_response(model if http.path_params.get("name") else listing)


@router.post("/chat/completions")
@router.post("/v1/chat/completions")
async def chat(http: Request) -> Response:
    service, body = service_of(http), await read_body(http, Chat)
    prepared = await asyncio.to_thread(lambda: service.chat.prepare(body.conversation()))
    started: set[int] = set()

    def choice(update: Update) -> Json:
        message = _delta(update) if body.stream else _message(update)
        if update.index not in started:
            started.add(update.index)
            message = {"role": "assistant", "content": ""} | message
        content = [described(service.model.tokenizer, each) for each in update.piece.logprobs]
        entry: Json = {"delta" if body.stream else "message": message}
        entry["logprobs"] = {"content": content} if body.logprobs else None
        if done := update.piece.completion:
            entry["finish_reason"] = "tool_calls" if update.ends_in_calls else done.finish_reason
            if prepared.request.constraints.budget is not None:
                entry["finish_details"] = {
                    "close_kind": "hard" if done.reasoning_was_cut else "natural",
                    "thinking_tokens": done.reasoning_tokens,
                    "content_tokens": len(done.tokens) - done.reasoning_tokens,
                    "total_tokens": len(done.tokens),
                }
        return entry

    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return await _respond(http, body, [prepared], choice, "chatcmpl-", kind)


def _call(call: Call, arguments: str) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


def _message(update: Update) -> Json:
    reply = update.reply
    message: Json = {"content": reply.text or (None if reply.calls else "")}
    if reply.reasoning:
        message |= {"reasoning_content": reply.reasoning, "reasoning": reply.reasoning}
    return message | (
        {"tool_calls": [_call(c, c.arguments) for c in reply.calls]} if reply.calls else {}
    )


def _delta(update: Update) -> Json:
    delta: Json = {}
    calls: dict[int, Json] = {}
    for each in update.deltas:
        if each.kind is Kind.CALL:
            calls[each.call] = {"index": each.call, **_call(update.reply.calls[each.call], "")}
        elif each.kind is Kind.ARGUMENTS:
            call = calls.setdefault(each.call, {"index": each.call, "function": {"arguments": ""}})
            call["function"]["arguments"] += each.text
        else:
            key = "content" if each.kind is Kind.TEXT else "reasoning_content"
            delta[key] = delta.get(key, "") + each.text
    return delta | ({"tool_calls": list(calls.values())} if calls else {})


@router.post("/v1/completions")
async def text(http: Request) -> Response:
    service, body = service_of(http), await read_body(http, Text)
    given: Any = body.prompt
    prompts = (
        given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
    )
    tokenizer, options = service.model.tokenizer, body.options(logprobs=body.logprobs)
    if len(prompts) > MAX_CHOICES:
        raise InputError(f"prompt may be a batch of {MAX_CHOICES}", "prompt")

    def prepared(prompt: Any) -> Prepared:
        raw = service.chat.prepare_raw(prompt, options, body.constraint())
        scores_prompt = body.echo and body.logprobs is not None
        return replace(raw, request=replace(raw.request, scores_prompt=scores_prompt))

    batch = await asyncio.to_thread(lambda: list(map(prepared, prompts)))
    offsets: dict[int, int] = {}

    def spelled(token: int) -> str:
        return tokenizer.bytes_of(token).decode(errors="replace")

    def alternatives(each: Logprob) -> Json:
        """With the token itself. Where two have one spelling, the likelier stands for both."""
        return {spelled(t): p for t, p in [(each.token, each.logprob), *each.top[::-1]]}

    def choice(update: Update) -> Json:
        piece, number = update.piece, update.index // body.n
        echoes, opening = body.echo and update.index not in offsets, ""
        scored: list[tuple[int, Logprob | None]] = [
            (e.token, e) for e in (*piece.prompt_logprobs, *piece.logprobs)
        ]
        if echoes:
            ids = batch[number].request.prompt
            opening = prompts[number] if isinstance(prompts[number], str) else tokenizer.decode(ids)
            scored.insert(0, (ids[0], None))  # Nothing predicts the first token.
        tokens, starts = [spelled(token) for token, _ in scored], [offsets.get(update.index, 0)]
        for token in tokens:
            starts.append(starts[-1] + len(token))
        offsets[update.index] = starts.pop()
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [each and each.logprob for _, each in scored],
            "top_logprobs": [each and alternatives(each) for _, each in scored],
            "text_offset": starts,
        }
        return {
            "text": opening + piece.text,
            "logprobs": None if body.logprobs is None else logprobs,
            "finish_reason": piece.completion and piece.completion.finish_reason,
        }

    return await _respond(http, body, batch, choice, "cmpl-", "text_completion")


async def _respond(
    http: Request,
    body: Generate,
    prepared: list[Prepared],
    choice: Callable[[Update], Json],
    prefix: str,
    kind: str,
) -> Response:
    answers = Answers(http, with_choices(prepared, body.n), streams=body.stream)
    head = {
        "id": new_id(prefix),
        "object": kind,
        "created": int(time.time()),
        "model": service_of(http).name,
    }

    def entry(update: Update) -> Json:
        return {"index": update.index, "finish_reason": None} | choice(update)

    async def events() -> AsyncIterator[str]:
        finished = []
        async for update in answers.updates():
            if update is None:
                yield KEEP_ALIVE
                continue
            chunk = head | {"choices": [entry(update)]}
            if update.piece.completion:
                finished.append(update)
                chunk["timings"] = dict(update.done.timings)
            yield event(chunk)
        if body.stream_options.include_usage:
            yield event(head | {"choices": []} | _totals(finished, body.n))
        yield "data: [DONE]\n\n"

    if body.stream:
        return streamed(events(), error_event)
    whole = await answers.whole()
    return json_response(head | {"choices": list(map(entry, whole))} | _totals(whole, body.n))


def _totals(updates: list[Update], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    done = [update.done for update in sorted(updates, key=lambda update: update.index)]
    prompt = sum(each.usage.prompt_tokens for each in done[::n])
    completion = sum(each.usage.completion_tokens for each in done)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.timings.cache_n for each in done[::n])},
        "completion_tokens_details": {
            "reasoning_tokens": sum(each.reasoning_tokens for each in done)
        },
    }
    return {"usage": usage, "timings": dict(done[0].timings)}


@router.post("/v1/embeddings")
async def embeddings(http: Request) -> Response:
    body = await read_body(http, Embeddings)
    if not all(isinstance(each, str) for each in body.input):
        raise InputError(
            "input must be text: clients send another model's token ids "
            "(in LangChain, set check_embedding_ctx_length=False)",
            "input",
        )
    vectors, tokens = await embed(http, body.input, body.dimensions)
    as_text = body.encoding_format == "base64"
    encoded = [base64.b64encode(v.tobytes()).decode() if as_text else v.tolist() for v in vectors]
    data = [
        {"object": "embedding", "index": n, "embedding": each} for n, each in enumerate(encoded)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response(
        {"object": "list", "data": data, "model": service_of(http).name, "usage": usage}
    )
