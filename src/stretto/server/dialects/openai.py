"""OpenAI's chat completions and text completions."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import Response

from stretto.base.errors import ContextError, InputError, StrettoError
from stretto.base.pacing import Pause
from stretto.chat.answers import Update, in_order
from stretto.chat.body import Body
from stretto.chat.conversation import Conversation
from stretto.chat.fields import OTHER_SAMPLERS, ChatFields, Constrained, Salted, Sampling
from stretto.chat.prepared import MAX_CHOICES, Prepared, with_choices
from stretto.engine.request import Logprob
from stretto.server.answers import start_answers
from stretto.server.body import read_body
from stretto.server.catalog import UnknownModelError
from stretto.server.models import Named, service_for
from stretto.server.router import Router
from stretto.server.wire import (
    KEEP_ALIVE,
    Json,
    event,
    large_response,
    new_id,
    service_of,
    status_of,
    streamed,
    streamed_json,
)
from stretto.server.workers import in_worker
from stretto.text.reply import Call, Kind
from stretto.text.tokenizer import Tokenizer

router = Router()

# Fields that matter only to a hosted service.
BOOKKEEPING = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)


class StreamOptions(Body):
    """What a stream sends besides its text."""

    without_effect = frozenset({"include_obfuscation"})
    include_usage: bool = False


class Generate(Sampling, Constrained, Salted, Named):
    """The fields that chat and text completions share."""

    without_effect = BOOKKEEPING
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))


class Chat(Generate, ChatFields):
    """The body of `/v1/chat/completions`."""

    only_neutral: ClassVar = OTHER_SAMPLERS | {
        "modalities": (["text"],),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "verbosity": ("medium",),
        "echo": (False,),
        **dict.fromkeys(("audio", "web_search_options"), ()),
    }
    messages: list[Any]
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    add_generation_prompt: bool = True
    continue_final_message: Literal[True, False, "content"] | None = None

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true", "top_logprobs")
        self._check_continuation()
        options = self.options(logprobs=self.top_logprobs if self.logprobs else None)
        return self.conversation_of(self.messages, options)

    def _check_continuation(self) -> None:
        """vLLM's two switches may only confirm what the messages imply."""
        last = self.messages[-1] if len(self.messages) > 1 else None
        is_answer = isinstance(last, dict) and last.get("role") == "assistant"
        continues = isinstance(last, dict) and is_answer and not last.get("tool_calls")
        asked = self.continue_final_message
        if asked is not None and bool(asked) != continues:
            raise InputError(
                "continue_final_message: a last message is continued if, and only if, it is the "
                "assistant's text",
                "continue_final_message",
            )
        if not (self.add_generation_prompt or asked):
            raise InputError(
                "add_generation_prompt can be false only with continue_final_message",
                "add_generation_prompt",
            )


class Text(Generate):
    """The body of `/v1/completions`."""

    only_neutral: ClassVar = OTHER_SAMPLERS | {"best_of": (1,), "suffix": ("",)}
    prompt: str | list[int] | list[str] | list[list[int]]
    echo: bool = False
    logprobs: Any = None

    def prompts(self) -> list[Any]:
        """The batch of prompts, each of which is text or token ids."""
        given = self.prompt
        if isinstance(given, str) or not given or isinstance(given[0], int):
            return [given]
        if len(given) > MAX_CHOICES:
            raise InputError(f"prompt may be a batch of {MAX_CHOICES}", "prompt")
        return list(given)


def error_body(error: Exception, status: int) -> Json:
    code = None
    if isinstance(error, ContextError):
        code = "context_length_exceeded"
    elif isinstance(error, UnknownModelError):
        code = "model_not_found"
    elif status == 401:
        code = "invalid_api_key"
    return {
        "error": {
            "message": str(error),
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": getattr(error, "field", None),
            "code": code,
        }
    }


def _error_event(error: StrettoError) -> str:
    return event(error_body(error, status_of(error)))


def logprob_json(tokenizer: Tokenizer, scored: Logprob) -> Json:
    """A token's log-probability and its alternatives, as chat completions give them."""

    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.bytes_of(token)
        return {
            "id": token,
            "token": data.decode(errors="replace"),
            "logprob": logprob,
            "bytes": list(data),
        }

    alternatives = [entry(token, logprob) for token, logprob in scored.top]
    return entry(scored.token, scored.logprob) | {"top_logprobs": alternatives}


@router.post("/chat/completions")
@router.post("/v1/chat/completions")
async def chat(http: Request) -> Response:
    body = await read_body(http, Chat)
    service = await service_for(http, body.model)
    prepared = await in_worker(http, lambda pause: service.chat.prepare(body.conversation(), pause))
    started: set[int] = set()

    def choice(update: Update) -> Json:
        message = _delta(update) if body.stream else _message(update)
        if update.index not in started:
            started.add(update.index)
            message = {"role": "assistant", "content": ""} | message
        entry: Json = {"delta" if body.stream else "message": message, "logprobs": None}
        if body.logprobs:
            scores = (logprob_json(service.model.tokenizer, each) for each in update.piece.logprobs)
            entry["logprobs"] = {"content": scores}
        done = update.piece.completion
        if done:
            entry["finish_reason"] = "tool_calls" if update.ends_in_calls else done.finish_reason
        if done and prepared.request.constraints.budget is not None:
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
    if reply.calls:
        message["tool_calls"] = [_call(call, call.arguments) for call in reply.calls]
    return message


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
    if calls:
        delta["tool_calls"] = list(calls.values())
    return delta


@router.post("/v1/completions")
async def text(http: Request) -> Response:
    body = await read_body(http, Text)
    service = await service_for(http, body.model)
    tokenizer = service.model.tokenizer
    prompts = body.prompts()
    echoes: list[str] = []

    def prepare(pause: Pause) -> list[Prepared]:
        options = body.options(logprobs=body.logprobs)
        scores_prompt = body.echo and body.logprobs is not None
        batch = []
        for prompt, raw in zip(
            prompts,
            service.chat.prepare_raw(prompts, options, body.constraint(), pause),
            strict=True,
        ):
            batch.append(replace(raw, request=replace(raw.request, scores_prompt=scores_prompt)))
            if body.echo:
                is_text = isinstance(prompt, str)
                echoes.append(prompt if is_text else tokenizer.decode(prompt, pause=pause))
        return batch

    batch = await in_worker(http, prepare)
    text_offsets: dict[int, int] = {}  # where the next token of each choice starts

    def choice(update: Update) -> Json:
        piece = update.piece
        number = update.index // body.n
        scored: list[tuple[int, Logprob | None]] = [
            (each.token, each) for each in (*piece.prompt_logprobs, *piece.logprobs)
        ]
        echo = ""
        if body.echo and update.index not in text_offsets:
            echo = echoes[number]
            scored.insert(0, (batch[number].request.prompt[0], None))  # Nothing predicts it.
        logprobs = _legacy_logprobs(tokenizer, scored, text_offsets.get(update.index, 0))
        text_offsets[update.index] = logprobs["text_offset"].pop()
        return {
            "text": echo + piece.text,
            "logprobs": None if body.logprobs is None else logprobs,
            "finish_reason": piece.completion and piece.completion.finish_reason,
        }

    return await _respond(http, body, batch, choice, "cmpl-", "text_completion")


def _legacy_logprobs(
    tokenizer: Tokenizer, scored: Sequence[tuple[int, Logprob | None]], offset: int
) -> Json:
    """Log-probabilities as text completions give them, with one more offset for the end."""

    def spelled(token: int) -> str:
        return tokenizer.bytes_of(token).decode(errors="replace")

    def alternatives(each: Logprob) -> Json:
        """The top tokens and the sampled one. Of two with one spelling, the likelier stays."""
        ranked = [(each.token, each.logprob), *reversed(each.top)]
        return {spelled(token): logprob for token, logprob in ranked}

    tokens = [spelled(token) for token, _ in scored]
    return {
        "tokens": tokens,
        "token_logprobs": [each and each.logprob for _, each in scored],
        "top_logprobs": (each and alternatives(each) for _, each in scored),
        "text_offset": list(accumulate(map(len, tokens), initial=offset)),
    }


async def _respond(
    http: Request,
    body: Generate,
    batch: list[Prepared],
    choice: Callable[[Update], Json],
    id_prefix: str,
    kind: str,
) -> Response:
    """Answer with one object or a stream of chunks. `choice` describes an update of one choice."""
    choices = await in_worker(http, lambda _: with_choices(batch, body.n))
    answers = await start_answers(http, choices, body, streams=body.stream, n=body.n)
    head = {
        "id": new_id(id_prefix),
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
            yield f"data: {await streamed_json(http, chunk, update.piece)}\n\n"
        if body.stream_options.include_usage:
            yield event(head | {"choices": []} | _totals(finished, body.n))
        yield "data: [DONE]\n\n"

    if body.stream:
        return streamed(events(), _error_event)
    whole = await answers.whole()
    return await large_response(
        http, head | {"choices": map(entry, whole)} | _totals(whole, body.n)
    )


def _totals(updates: list[Update], n: int) -> Json:
    """The usage and timings of finished choices. A prompt counts once, however many it has."""
    done = [update.done for update in in_order(updates)]
    first_choices = done[::n]
    prompt = sum(each.usage.prompt_tokens for each in first_choices)
    cached = sum(each.timings.cache_n for each in first_choices)
    completion = sum(each.usage.completion_tokens for each in done)
    reasoning = sum(each.reasoning_tokens for each in done)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
    return {"usage": usage, "timings": dict(done[0].timings)}
