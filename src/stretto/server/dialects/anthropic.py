"""Anthropic's Messages API."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from stretto.base.errors import ContextError, InputError
from stretto.server.answers import Answers, Update
from stretto.server.body import Body, announce, read_body
from stretto.server.conversation import Conversation, prepare, render
from stretto.server.fields import Format, Function, Reasoned, Sampling, required_text, text_of
from stretto.server.wire import (
    Json,
    json_response,
    named_event,
    new_id,
    service_of,
    status_of,
    streamed,
)
from stretto.text.reply import Call, Kind

router = APIRouter()

_ERROR_TYPES = {
    400: "invalid_request_error",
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
    without_effect = Function.without_effect | {
        "cache_control",
        "eager_input_streaming",
        "defer_loading",
    }
    type: str = "custom"


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Body):
    effort: str | None = None
    format: Format | None = None


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class Messages(Sampling, Reasoned):
    without_effect = frozenset(
        {"model", "metadata", "service_tier", "cache_control", "context_management"}
    )
    messages: list[Message] = Field(min_length=1)
    system: str | list[dict[str, Any]] = ""
    stream: bool = False
    tools: list[AnyTool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None

    def conversation(self) -> Conversation:
        system, choice = text_of(self.system, "system"), self.tool_choice
        messages = [{"role": "system", "content": system}] * bool(system)
        messages += [
            each
            for n, m in enumerate(self.messages)
            for each in _turns(m, f"messages[{n}].content")
        ]
        for hosted in {tool.type for tool in self.tools} - {"custom"}:
            announce(f"the hosted tool {hosted}")
        format = self.output_config.format or self.output_format
        return Conversation(
            messages,
            self.options(),
            [tool.tool() for tool in self.tools if tool.type == "custom"],
            "required" if choice.type in ("any", "tool") else choice.type,
            [choice.name] if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use and choice.type != "tool",
            format.constraint("output_config.format") if format else None,
            self.asked_thinking(self.output_config.effort if self.thinking else "none"),
            self.chat_template_kwargs,
        )


def _turns(message: Message, field: str) -> Iterator[Json]:
    """Tool results come inside a user's message, and become messages of their own."""
    turn: Json = {"role": message.role}
    texts, has_results = [], False
    blocks = message.content
    for block in [{"text": blocks}] if isinstance(blocks, str) else blocks:
        match block.get("type", "text"):
            case "text":
                texts.append(required_text(block, "text", field))
            case "thinking":
                turn["reasoning_content"] = required_text(block, "thinking", field)
            case "redacted_thinking":
                pass
            case "tool_use":
                function = {
                    "name": required_text(block, "name", field),
                    "arguments": block.get("input"),
                }
                turn.setdefault("tool_calls", []).append(
                    {"id": block.get("id"), "function": function}
                )
            case "tool_result":
                content = "Error: " * bool(block.get("is_error")) + text_of(
                    block.get("content"), field
                )
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
                has_results = True
            case other:
                raise InputError(f"{field}: {other!r:.40} blocks are not supported", field)
    if texts or not has_results:
        yield turn | {"content": "\n".join(texts)}


def error_body(error: Exception, status: int) -> Json:
    message = str(error)
    if isinstance(error, ContextError):  # Claude Code reads this form, and then compacts.
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum ({message})"
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message},
    }


def _block(kind: Kind, text: str, call: Call | None = None, arguments: Any = None) -> Json:
    if call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments or {}}
    if kind is Kind.REASONING:
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _stop(update: Update) -> Json:
    done = update.done
    ended = "stop_sequence" if done.stop else "tool_use" if update.ends_in_calls else "end_turn"
    return {
        "stop_reason": "max_tokens" if done.finish_reason == "length" else ended,
        "stop_sequence": done.stop,
    }


def _usage(read: int, cached: int = 0, written: int = 0) -> Json:
    return {
        "input_tokens": read,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": written,
    }


def _final_usage(update: Update) -> Json:
    timings = update.done.timings
    return _usage(timings.prompt_n, timings.cache_n, timings.predicted_n)


@router.post("/v1/messages")
async def messages(http: Request) -> Response:
    service, body = service_of(http), await read_body(http, Messages)
    prepared = await asyncio.to_thread(lambda: prepare(service, body.conversation()))
    answers = Answers(http, [prepared], streams=body.stream)
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": service.name}

    async def events() -> AsyncIterator[str]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield named_event(
            "message_start", message=head | empty | {"usage": _usage(len(prepared.request.prompt))}
        )
        index, current = -1, None
        async for update in answers.updates():
            if update is None:
                yield named_event("ping")
                continue
            for delta in update.deltas:
                if delta.kind is Kind.CALL or delta.kind not in (current, Kind.ARGUMENTS):
                    if current:
                        yield named_event("content_block_stop", index=index)
                    index, current = index + 1, delta.kind
                    call = update.reply.calls[delta.call] if current is Kind.CALL else None
                    yield named_event(
                        "content_block_start", index=index, content_block=_block(current, "", call)
                    )
                if delta.kind in _DELTAS:
                    type, key = _DELTAS[delta.kind]
                    yield named_event(
                        "content_block_delta", index=index, delta={"type": type, key: delta.text}
                    )
            if update.piece.completion:
                if current:
                    yield named_event("content_block_stop", index=index)
                yield named_event("message_delta", delta=_stop(update), usage=_final_usage(update))
                yield named_event("message_stop")

    if body.stream:
        return streamed(events(), lambda error: named_event(**error_body(error, status_of(error))))
    (whole,) = await answers.whole()
    texts = {Kind.REASONING: whole.reply.reasoning, Kind.TEXT: whole.reply.text}
    content = [_block(kind, text) for kind, text in texts.items() if text]
    content += [_block(Kind.CALL, "", call, call.parsed) for call in whole.reply.calls]
    return json_response(head | _stop(whole) | {"content": content, "usage": _final_usage(whole)})


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: Request) -> Response:
    service, body = service_of(http), await read_body(http, Messages)
    encode = service.model.tokenizer.encode_prompt
    ids = await asyncio.to_thread(lambda: encode(render(service, body.conversation())[0]))
    return json_response({"input_tokens": len(ids)})
