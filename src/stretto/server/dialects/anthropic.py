"""Anthropic's Messages API."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from stretto.base.errors import ContextError, InputError
from stretto.chat.conversation import Conversation
from stretto.server.answers import Answers, Update
from stretto.server.body import Body, announce, read_body
from stretto.server.fields import Format, Function, Reasoned, Sampling, required_text, text_of
from stretto.server.wire import (
    Json,
    Service,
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
    name: str = Field(default="", max_length=256)  # which a hosted set of tools lacks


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
        for role, run in groupby(enumerate(self.messages), lambda each: each[1].role):
            messages += _turns(role, run)
        if not all(tool.name for tool in self.tools if tool.type == "custom"):
            raise InputError("tools: a custom tool needs a name", "tools")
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


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"text": content or ""}]


def _text(block: Any, field: str) -> str:
    """Of any block that holds nothing else."""
    match block:
        case {"type": "tool_reference", "tool_name": str(name)}:  # No tool is ever held back.
            return f"The tool {name} is available."
        case {"type": "document", "source": {"type": "text", "data": body}}:
            heads = "title", "context"
        case {"type": "document", "source": {"type": "content", "content": body}}:
            heads = "title", "context"
        case {"type": "search_result", "content": body}:
            heads = "title", "source"
        case {"type": kind} if kind != "text":
            raise InputError(f"{field}: {kind!r:.40} blocks are supported only as text", field)
        case _:
            return required_text(block, "text", field)
    return "\n".join(
        filter(None, (text_of(each, field) for each in (*map(block.get, heads), body)))
    )


def _turns(role: str, run: Iterable[tuple[int, Message]]) -> Iterator[Json]:
    """Numbered messages of one role are one turn. Its tool results become messages of their own."""
    turn: Json = {"role": role}
    texts, has_results = [], False
    blocks = ((f"messages[{n}].content", block) for n, m in run for block in _blocks(m.content))
    for field, block in blocks:
        match block.get("type"):
            case "thinking":
                thoughts = turn.get("reasoning_content"), required_text(block, "thinking", field)
                turn["reasoning_content"] = "\n".join(filter(None, thoughts))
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
                parts = (_text(part, field) for part in _blocks(block.get("content")))
                content = "Error: " * bool(block.get("is_error")) + "\n".join(parts)
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
                has_results = True
            case _:
                texts.append(_text(block, field))
    if texts or not has_results:
        yield turn | {"content": "\n".join(texts)}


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


def _block_end(kind: Kind, index: int) -> str:
    """Clients send reasoning back only if it was signed."""
    signed = {"type": "signature_delta", "signature": ""}
    signing = named_event("content_block_delta", index=index, delta=signed)
    return signing * (kind is Kind.REASONING) + named_event("content_block_stop", index=index)


def _stop(service: Service, update: Update) -> Json:
    done = update.done
    cut = "model_context_window_exceeded" if service.ran_out_of_context(done) else "max_tokens"
    ended = "stop_sequence" if done.stop else "tool_use" if update.ends_in_calls else "end_turn"
    return {
        "stop_reason": cut if done.finish_reason == "length" else ended,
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
    details = {"output_tokens_details": {"thinking_tokens": update.done.reasoning_tokens}}
    return _usage(timings.prompt_n, timings.cache_n, timings.predicted_n) | details


@router.post("/v1/messages")
async def messages(http: Request) -> Response:
    service, body = service_of(http), await read_body(http, Messages)
    prepared = await asyncio.to_thread(lambda: service.chat.prepare(body.conversation()))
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
                        yield _block_end(current, index)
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
                    yield _block_end(current, index)
                yield named_event(
                    "message_delta", delta=_stop(service, update), usage=_final_usage(update)
                )
                yield named_event("message_stop")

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
    service, body = service_of(http), await read_body(http, Messages)
    tokens = await asyncio.to_thread(lambda: service.chat.count_tokens(body.conversation()))
    return json_response({"input_tokens": tokens})
