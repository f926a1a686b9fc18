"""OpenAI's Responses API, without stored state: each request carries its whole input."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from stretto.base.errors import InputError, StrettoError
from stretto.chat.conversation import Conversation
from stretto.server.answers import KEEP_ALIVE_SECONDS, Answers, Update
from stretto.server.body import Body, announce, read_body
from stretto.server.dialects.openai import BOOKKEEPING
from stretto.server.fields import (
    OTHER_SAMPLERS,
    AllowedTools,
    Format,
    Function,
    Reasoned,
    Sampling,
    required_text,
    text_of,
)
from stretto.server.wire import (
    Json,
    json_response,
    named_event,
    new_id,
    service_of,
    streamed,
)
from stretto.text.reply import Call, Delta, Kind
from stretto.text.tools.form import Tool

router = APIRouter()
Event = tuple[str, Json]

# A custom tool takes free text, which models write as the one argument of a function.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_OWN_TOOLS = ("function", "custom", "namespace")  # which the client runs


class AnyTool(Function):
    type: str
    name: str = Field(default="", max_length=256)
    format: dict[str, Any] = Field(default_factory=dict)
    tools: list["AnyTool"] = Field(default_factory=list)


class Item(BaseModel):
    """Of the input, as far as it brings tools."""

    tools: list[AnyTool] = Field(default_factory=list)


class Chosen(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class Allowed(AllowedTools):
    type: Literal["allowed_tools"]


class TextOptions(Body):
    format: Format | None = None


class Create(Sampling, Reasoned):
    without_effect = BOOKKEEPING | {"include", "client_metadata", "stream_options"}
    only_neutral: ClassVar = OTHER_SAMPLERS | {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "max_tool_calls"), ()),
        "background": (False,),
        "truncation": ("disabled", "auto"),  # Either way, a prompt that is too long is refused.
        "top_logprobs": (0,),
    }
    input: str | list[dict[str, Any]]
    items: str | list[Item] = Field(validation_alias="input")
    instructions: str = ""
    stream: bool = False
    tools: list[AnyTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Chosen | Allowed = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()

    @property
    def all_tools(self) -> list[AnyTool]:
        """A template has one place for them, wherever in the input they came."""
        items = [] if isinstance(self.items, str) else self.items
        return [*self.tools, *(tool for item in items for tool in item.tools)]

    def _choice(self) -> tuple[str, list[str] | None]:
        """Whether to call, and the names that may be called."""
        choice = self.tool_choice
        if isinstance(choice, Allowed):
            return choice.mode, [
                _flat_name(each.get("namespace"), required_text(each, "name", "tool_choice.tools"))
                for each in choice.tools
                if each.get("type") in _OWN_TOOLS
            ]
        if isinstance(choice, Chosen):
            return "required", [_flat_name(choice.namespace, choice.name)]
        return choice, None

    def conversation(self) -> Conversation:
        return Conversation(
            _messages(self),
            self.options(),
            [tool for tool, _, _ in _tools(self.all_tools)],
            *self._choice(),
            self.parallel_tool_calls and not isinstance(self.tool_choice, Chosen),
            self.text.format.constraint("text.format") if self.text.format else None,
            self.asked_thinking(),
            self.chat_template_kwargs,
        )


def _flat_name(namespace: Any, name: str) -> str:
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


def _tools(listed: list[AnyTool], namespace: str = "") -> Iterator[tuple[Tool, AnyTool, str]]:
    for each in listed:
        if each.type in _OWN_TOOLS and not each.name:
            raise InputError(f"tools: a {each.type} needs a name", "tools")
        name = _flat_name(namespace, each.name)
        if each.type == "namespace":
            yield from _tools(each.tools, each.name)
        elif each.type == "function":
            yield Tool(name, each.description, each.parameters), each, namespace
        elif each.type == "custom":
            syntax = each.format.get("definition")
            description = each.description + (
                f"\nThe input follows this grammar:\n{syntax}" if syntax else ""
            )
            yield Tool(name, description, _FREE_TEXT), each, namespace
        else:
            announce(f"the hosted tool {each.type}")


def _messages(body: Create) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": body.instructions}] * bool(
        body.instructions
    )

    def assistant() -> Json:
        """A turn's reasoning, text and calls arrive as separate items."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for number, item in enumerate(items):
        field, kind = f"input[{number}]", item.get("type", "message")
        if kind == "message" and item.get("role") == "assistant":
            assistant()["content"] += text_of(item.get("content"), f"{field}.content")
        elif kind == "message":
            messages.append(
                {
                    "role": item.get("role"),
                    "content": text_of(item.get("content"), f"{field}.content"),
                }
            )
        elif kind == "reasoning":
            assistant()["reasoning_content"] = text_of(
                item.get("content") or item.get("summary"), field
            )
        elif kind in ("function_call", "custom_tool_call"):
            arguments = (
                item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
            )
            name = _flat_name(item.get("namespace"), required_text(item, "name", field))
            call = {"id": item.get("call_id"), "function": {"name": name, "arguments": arguments}}
            assistant().setdefault("tool_calls", []).append(call)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            content = text_of(item.get("output"), f"{field}.output")
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
            )
        elif kind != "additional_tools":
            raise InputError(f"{field}.type: {kind!r:.40} is not supported", f"{field}.type")
    return messages


class _Output:
    """Turns deltas into output items, and into the events that build them."""

    def __init__(self, origins: dict[str, tuple[AnyTool, str]]) -> None:
        self.items: list[Json] = []
        self._origins, self._text = origins, ""
        self._kind: Kind | None = None
        self._call = Call("")

    def _event(self, type: str, **fields: Any) -> Event:
        place = {"output_index": len(self.items) - 1, "item_id": self.items[-1]["id"]}
        return f"response.{type}", place | fields

    def _part(self) -> Json:
        if self._kind is Kind.REASONING:
            return {"type": "reasoning_text", "text": self._text}
        return {"type": "output_text", "text": self._text, "annotations": []}

    def add(self, delta: Delta, update: Update) -> Iterator[Event]:
        if delta.kind is Kind.CALL or (
            delta.kind is not Kind.ARGUMENTS and delta.kind is not self._kind
        ):
            yield from self.close()
            yield from self._open(delta, update)
        if delta.kind is Kind.CALL:
            return
        self._text += delta.text
        if delta.kind is not Kind.ARGUMENTS:
            yield self._event(
                f"{self._part()['type']}.delta", content_index=0, delta=delta.text, logprobs=[]
            )
        elif self.items[-1]["type"] == "function_call":
            yield self._event("function_call_arguments.delta", delta=delta.text)

    def _open(self, delta: Delta, update: Update) -> Iterator[Event]:
        self._kind, self._text = delta.kind, ""
        item: Json = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        if delta.kind is Kind.REASONING:
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        elif delta.kind is Kind.CALL:
            self._call = call = update.reply.calls[delta.call]
            tool, namespace = self._origins.get(call.name, (AnyTool(type="function"), ""))
            is_custom = tool.type == "custom"
            item = (
                {"type": "custom_tool_call", "input": ""}
                if is_custom
                else {"type": "function_call", "arguments": ""}
            )
            item |= {"id": new_id("fc_"), "call_id": call.id, "name": tool.name or call.name}
            item |= {"namespace": namespace} if namespace else {}
        self.items.append(item | {"status": "in_progress"})
        yield self._event("output_item.added", item=dict(self.items[-1]))
        if delta.kind is not Kind.CALL:
            yield self._event("content_part.added", content_index=0, part=self._part())

    def close(self, status: str = "completed") -> Iterator[Event]:
        if self._kind is None:
            return
        item = self.items[-1]
        if item["type"] == "custom_tool_call":
            item["input"] = str(self._call.parsed.get("input", self._text))
            yield self._event("custom_tool_call_input.delta", delta=item["input"])
            yield self._event("custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "function_call":
            item["arguments"] = self._text
            yield self._event(
                "function_call_arguments.done", name=item["name"], arguments=self._text
            )
        else:
            item["content"] = [part := self._part()]
            yield self._event(f"{part['type']}.done", content_index=0, text=self._text, logprobs=[])
            yield self._event("content_part.done", content_index=0, part=part)
        item["status"], self._kind = status, None
        yield self._event("output_item.done", item=item)


def _ending(update: Update) -> Json:
    done, is_cut = update.done, update.done.finish_reason == "length"
    return {
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "usage": {
            "input_tokens": done.usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": done.timings.cache_n,
                "cache_write_tokens": 0,
            },
            "output_tokens": done.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
            "total_tokens": done.usage.total_tokens,
        },
    }


@router.post("/v1/responses")
async def create(http: Request) -> Response:
    service, body = service_of(http), await read_body(http, Create)
    prepared = await asyncio.to_thread(lambda: service.chat.prepare(body.conversation()))
    answers = Answers(http, [prepared], streams=body.stream)
    output = _Output({tool.name: (origin, space) for tool, origin, space in _tools(body.all_tools)})
    response = {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": service.name,
        "status": "in_progress",
        "output": output.items,
        "error": None,
        "incomplete_details": None,
        "temperature": prepared.request.options.temperature,
        "top_p": prepared.request.options.top_p,
        **body.model_dump(include={"tool_choice", "parallel_tool_calls", "instructions"}),
        "tools": [
            tool.model_dump(exclude_unset=True) for tool in body.tools if tool.type in _OWN_TOOLS
        ],
    }
    numbers = count()

    def numbered(type: str, fields: Json) -> str:
        return named_event(type, sequence_number=next(numbers), **fields)

    def absorb(update: Update) -> Iterator[Event]:
        for delta in update.deltas:
            yield from output.add(delta, update)
        if update.piece.completion:
            response.update(_ending(update))
            yield from output.close(str(response["status"]))
            yield f"response.{response['status']}", {"response": response}

    async def events() -> AsyncIterator[str]:
        for type in ("response.created", "response.in_progress"):
            yield numbered(type, {"response": response})
        last_event = time.monotonic()
        async for update in answers.updates():
            found = list(absorb(update)) if update else []
            # Clients' idle timers count events, not comments, and a custom tool's input sends none.
            if not found and time.monotonic() - last_event >= KEEP_ALIVE_SECONDS:
                found = [("response.in_progress", {"response": response})]
            if found:
                last_event = time.monotonic()
                yield "".join(numbered(*each) for each in found)

    def failure(error: StrettoError) -> str:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return numbered("response.failed", {"response": response | failed})

    if body.stream:
        return streamed(events(), failure)
    list(absorb((await answers.whole())[0]))
    return json_response(response)


@router.post("/v1/responses/input_tokens")
async def input_tokens(http: Request) -> Response:
    service, body = service_of(http), await read_body(http, Create)
    tokens = await asyncio.to_thread(lambda: service.chat.count_tokens(body.conversation()))
    return json_response({"object": "response.input_tokens", "input_tokens": tokens})
