"""Anthropic's Messages API."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from stretto.base.errors import ContextError, InputError
from stretto.chat.answers import Update
from stretto.chat.body import Body, announce
from stretto.chat.conversation import Conversation
from stretto.chat.fields import Format, Function, Reasoned, Salted, Sampling, text_of
from stretto.server.answers import start_answers
from stretto.server.body import read_body
from stretto.server.dialects.anthropic_turns import Message, TurnReader
from stretto.server.models import Named, service_for
from stretto.server.router import Router
from stretto.server.wire import (
    Json,
    Service,
    json_response,
    named_event,
    new_id,
    status_of,
    streamed,
)
from stretto.server.workers import in_worker
from stretto.text.reply import Call, Kind

router = Router()

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.ARGUMENTS: ("input_json_delta", "partial_json"),
}


class AnyTool(Function):
    """A tool of the client's ("custom"), or one that Anthropic hosts."""

    without_effect = Function.without_effect | {"cache_control", "eager_input_streaming"}
    type: str = "custom"
    name: str = Field(default="", max_length=256)  # which a hosted set of tools lacks
    defer_loading: bool = False


class ToolChoice(Body):
    """Whether the answer must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Body):
    """The effort of reasoning, and the format of the answer."""

    effort: str | None = None
    format: Format | None = None


class Messages(Sampling, Reasoned, Salted, Named):
    """The body of `/v1/messages`."""

    without_effect = frozenset({"metadata", "service_tier", "cache_control", "context_management"})
    messages: list[Message] = Field(min_length=1)
    system: str | list[dict[str, Any]] = ""
    stream: bool = False
    tools: list[AnyTool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None

    def conversation(self) -> Conversation:
        custom = [tool for tool in self.tools if tool.type == "custom"]
        if not all(tool.name for tool in custom):
            raise InputError("tools: a custom tool needs a name", "tools")
        hosted = {tool.type for tool in self.tools} - {"custom"}
        announce("hosted tool", hosted)
        # A deferred tool needs a tool of the client's to load it. Hosted ones never run here.
        can_load = not all(tool.defer_loading for tool in custom)
        can_load &= not any(each.startswith("tool_search") for each in hosted)
        deferred = {tool.name: tool.tool() for tool in custom if tool.defer_loading and can_load}
        reader = TurnReader(self.messages, deferred)
        # One that is in use without a reference, as after a compaction, is listed with the others.
        in_use = reader.called | {self.tool_choice.name}
        unlisted = {name for name in deferred if name in reader.defined or name not in in_use}

        system = text_of(self.system, "system")
        messages = reader.turns
        if system:
            messages = [{"role": "system", "content": system}, *messages]
        choice = self.tool_choice
        format = self.output_config.format or self.output_format
        return Conversation(
            messages,
            self.options(),
            [tool.tool() for tool in custom],
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            only_tools=[choice.name] if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            constraint=format.constraint("output_config.format") if format else None,
            thinking=self.asked_thinking(self.output_config.effort if self.thinking else "none"),
            variables=self.chat_template_kwargs,
            unlisted_tools=frozenset(unlisted),
        )


def error_body(error: Exception, status: int) -> Json:
    message = str(error)
    if isinstance(error, ContextError):  # Claude Code reads this form, and then compacts.
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum ({message})"
    type = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": type, "message": message}}


def _block(kind: Kind, text: str, call: Call | None = None, arguments: Any = None) -> Json:
    if call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments or {}}
    if kind is Kind.REASONING:
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


class _BlockStream:
    """Turns an answer's deltas into the events that open, extend and close its content blocks."""

    def __init__(self) -> None:
        self._index = -1
        self._kind: Kind | None = None  # of the open block

    def events(self, update: Update) -> Iterator[str]:
        for delta in update.deltas:
            if delta.kind is Kind.CALL or delta.kind not in (self._kind, Kind.ARGUMENTS):
                yield from self.close()
                self._index += 1
                self._kind = delta.kind
                call = update.reply.calls[delta.call] if delta.kind is Kind.CALL else None
                yield self._event("content_block_start", content_block=_block(delta.kind, "", call))
            if delta.kind in _DELTAS:
                type, key = _DELTAS[delta.kind]
                yield self._event("content_block_delta", delta={"type": type, key: delta.text})

    def close(self) -> Iterator[str]:
        if self._kind is Kind.REASONING:  # Clients send reasoning back only if it was signed.
            signature = {"type": "signature_delta", "signature": ""}
            yield self._event("content_block_delta", delta=signature)
        if self._kind:
            yield self._event("content_block_stop")

    def _event(self, type: str, **fields: Any) -> str:
        return named_event(type, index=self._index, **fields)


def _stop(service: Service, update: Update) -> Json:
    done = update.done
    if service.ran_out_of_context(done):
        reason = "model_context_window_exceeded"
    elif done.finish_reason == "length":
        reason = "max_tokens"
    elif done.stop:
        reason = "stop_sequence"
    else:
        reason = "tool_use" if update.ends_in_calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": done.stop}


def _usage(computed: int, cached: int = 0, generated: int = 0) -> Json:
    return {
        "input_tokens": computed,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }


def _final_usage(update: Update) -> Json:
    timings = update.done.timings
    details = {"output_tokens_details": {"thinking_tokens": update.done.reasoning_tokens}}
    return _usage(timings.prompt_n, timings.cache_n, timings.predicted_n) | details


@router.post("/v1/messages")
async def messages(http: Request) -> Response:
    body = await read_body(http, Messages)
    service = await service_for(http, body.model)
    prepared = await in_worker(http, lambda pause: service.chat.prepare(body.conversation(), pause))
    answers = await start_answers(http, [prepared], body, streams=body.stream)
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": service.name}

    async def events() -> AsyncIterator[str]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _usage(len(prepared.request.prompt))
        yield named_event("message_start", message=head | empty | {"usage": usage})
        blocks = _BlockStream()
        async for update in answers.updates():
            if update is None:
                yield named_event("ping")
                continue
            found = list(blocks.events(update))
            if update.piece.completion:
                found += blocks.close()
                stop = _stop(service, update)
                found.append(named_event("message_delta", delta=stop, usage=_final_usage(update)))
                found.append(named_event("message_stop"))
            if found:
                yield "".join(found)

    if body.stream:
        return streamed(events(), lambda error: named_event(**error_body(error, status_of(error))))
    (whole,) = await answers.whole()
    texts = {Kind.REASONING: whole.reply.reasoning, Kind.TEXT: whole.reply.text}
    content = [_block(kind, text) for kind, text in texts.items() if text]
    content += [_block(Kind.CALL, "", call, call.parsed) for call in whole.reply.calls]
    return json_response(
        head | _stop(service, whole) | {"content": content, "usage": _final_usage(whole)}
    )


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: Request) -> Response:
    body = await read_body(http, Messages)
    service = await service_for(http, body.model)
    chat = service.chat
    tokens = await in_worker(http, lambda pause: chat.count_tokens(body.conversation(), pause))
    return json_response({"input_tokens": tokens})
