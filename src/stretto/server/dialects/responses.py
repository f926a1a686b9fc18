"""OpenAI's Responses API, whose input is a list of items, or continues a stored response."""

import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from itertools import count
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from stretto.base.errors import InputError, StrettoError
from stretto.base.pacing import Pause
from stretto.chat.answers import Update
from stretto.chat.async_answers import KEEP_ALIVE_SECONDS
from stretto.chat.body import Body, announce
from stretto.chat.conversation import Conversation
from stretto.chat.fields import (
    OTHER_SAMPLERS,
    AllowedTools,
    Format,
    Function,
    Reasoned,
    Salted,
    Sampling,
    parts_of,
    required_text,
    text_of,
)
from stretto.chat.prepared import Prepared
from stretto.server.answers import start_answers
from stretto.server.body import read_body
from stretto.server.dialects.openai import BOOKKEEPING
from stretto.server.dialects.responses_output import Event, Origin, OutputItems
from stretto.server.guard import API_KEY
from stretto.server.models import Named, service_for
from stretto.server.router import Router
from stretto.server.stored_responses import History, StoredResponses
from stretto.server.wire import (
    Json,
    json_response,
    named_event,
    new_id,
    streamed,
    to_json,
)
from stretto.server.workers import BODY_BYTES, in_worker
from stretto.text.tools.tool import Tool

router = Router()

# A custom tool takes free text, which models write as the one argument of a function.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_OWN_TOOLS = ("function", "custom", "namespace")  # which the client runs


class AnyTool(Function):
    """A function, a custom tool, a namespace of those, or a tool that OpenAI hosts."""

    type: str
    name: str = Field(default="", max_length=256)
    format: dict[str, Any] = Field(default_factory=dict)
    tools: list["AnyTool"] = Field(default_factory=list)


class Item(BaseModel):
    """An item of the input, of which only the tools that it brings are read here."""

    tools: list[AnyTool] = Field(default_factory=list)


class Chosen(Body):
    """A `tool_choice` that names the one tool to call."""

    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class Allowed(AllowedTools):
    """A `tool_choice` that narrows the tools which may be called."""

    type: Literal["allowed_tools"]


class TextOptions(Body):
    """The format of the answer's text."""

    format: Format | None = None


class Create(Sampling, Reasoned, Salted, Named):
    """The body of `/v1/responses`."""

    without_effect = BOOKKEEPING | {"include", "client_metadata", "stream_options"}
    only_neutral: ClassVar = OTHER_SAMPLERS | {
        **dict.fromkeys(("conversation", "prompt", "max_tool_calls"), ()),
        "background": (False,),
        "truncation": ("disabled", "auto"),  # Either way, a prompt that is too long is refused.
        "top_logprobs": (0,),
    }
    input: str | list[dict[str, Any]]
    items: str | list[Item] = Field(validation_alias="input")
    previous_response_id: str | None = None
    store: bool = True
    instructions: str = ""
    stream: bool = False
    tools: list[AnyTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Chosen | Allowed = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()

    @property
    def input_items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input

    def after(self, history: History) -> "Create":
        """The request with the items of the earlier responses before its own."""
        if not history.items:
            return self
        items = [*history.items, *self.input_items]
        with_tools = [Item.model_validate(item) for item in items if "tools" in item]
        return self.model_copy(update={"input": items, "items": with_tools})

    @property
    def all_tools(self) -> list[AnyTool]:
        """The tools of the request and of its items. A template has one place for all."""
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
        announce("hosted tool", _hosted_types(self.all_tools))
        tool_choice, only_tools = self._choice()
        return Conversation(
            _messages(self),
            self.options(),
            [tool for tool, _ in _flat_tools(self.all_tools)],
            tool_choice=tool_choice,
            only_tools=only_tools,
            parallel_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, Chosen),
            constraint=self.text.format.constraint("text.format") if self.text.format else None,
            thinking=self.asked_thinking(),
            variables=self.chat_template_kwargs,
        )


def _flat_name(namespace: Any, name: str) -> str:
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


def _flat_tools(listed: list[AnyTool], namespace: str = "") -> Iterator[tuple[Tool, Origin]]:
    """Each tool as the function that the model sees, and as the client declared it."""
    for each in listed:
        if each.type in _OWN_TOOLS and not each.name:
            raise InputError(f"tools: a {each.type} needs a name", "tools")
        name = _flat_name(namespace, each.name)
        origin = Origin(each.name, namespace, is_custom=each.type == "custom")
        if each.type == "namespace":
            yield from _flat_tools(each.tools, each.name)
        elif each.type == "function":
            yield replace(each.tool(), name=name), origin
        elif each.type == "custom":
            description = each.description
            if each.format.get("definition"):
                description += f"\nThe input follows this grammar:\n{each.format['definition']}"
            yield Tool(name, description, _FREE_TEXT), origin


def _hosted_types(listed: list[AnyTool]) -> Iterator[str]:
    for each in listed:
        if each.type == "namespace":
            yield from _hosted_types(each.tools)
        elif each.type not in _OWN_TOOLS:
            yield each.type


def _messages(body: Create) -> list[Json]:
    """The instructions and the input's items, as chat messages."""
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})

    def assistant() -> Json:
        """The assistant's current turn, whose reasoning, text and calls are separate items."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for number, item in enumerate(body.input_items):
        field = f"input[{number}]"
        kind = item.get("type", "message")
        if kind == "message" and item.get("role") == "assistant":
            assistant()["content"].append(text_of(item.get("content"), f"{field}.content"))
        elif kind == "message":
            content = parts_of(item.get("content"), f"{field}.content")
            messages.append({"role": item.get("role"), "content": content})
        elif kind == "reasoning":
            thought = item.get("content") or item.get("summary")
            assistant()["reasoning_content"] = text_of(thought, field)
        elif kind in ("function_call", "custom_tool_call"):
            assistant().setdefault("tool_calls", []).append(_earlier_call(item, field))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = parts_of(item.get("output"), f"{field}.output")
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": result}
            )
        elif kind != "additional_tools":
            raise InputError(f"{field}.type: {kind!r:.40} is not supported", f"{field}.type")
    for message in messages:
        if message["role"] == "assistant":  # Adding to a string each time would be quadratic.
            message["content"] = "".join(message["content"])
    return messages


def _earlier_call(item: Json, field: str) -> Json:
    is_custom = item["type"] == "custom_tool_call"
    arguments = {"input": item.get("input")} if is_custom else item.get("arguments")
    name = _flat_name(item.get("namespace"), required_text(item, "name", field))
    return {"id": item.get("call_id"), "function": {"name": name, "arguments": arguments}}


def _ending(update: Update) -> Json:
    """The fields that a response gains when its answer ends."""
    done = update.done
    is_cut = done.finish_reason == "length"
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


async def _read_with_history(http: Request) -> tuple[Create, History]:
    """The request with its whole conversation as input, and that conversation as a history."""
    body = await read_body(http, Create)
    stored: StoredResponses = http.app.state.stored_responses
    earlier = stored.history(http.scope.get(API_KEY), body.previous_response_id)
    http.scope[BODY_BYTES] += earlier.size
    body = await in_worker(http, lambda _: body.after(earlier))
    return body, History(tuple(body.input_items), http.scope[BODY_BYTES])


def _store(http: Request, response: Json, history: History) -> None:
    output = response["output"]
    whole = History((*history.items, *output), history.size + len(to_json(output)))
    stored: StoredResponses = http.app.state.stored_responses
    stored.store(http.scope.get(API_KEY), response["id"], whole)


@router.post("/v1/responses")
async def create(http: Request) -> Response:
    body, history = await _read_with_history(http)
    service = await service_for(http, body.model)

    def prepare(pause: Pause) -> tuple[Prepared, OutputItems]:
        origins = {tool.name: origin for tool, origin in _flat_tools(body.all_tools)}
        return service.chat.prepare(body.conversation(), pause), OutputItems(origins)

    prepared, output = await in_worker(http, prepare)
    answers = await start_answers(http, [prepared], body, streams=body.stream)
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
        **body.model_dump(
            include={
                "tool_choice",
                "parallel_tool_calls",
                "instructions",
                "previous_response_id",
                "store",
            }
        ),
        "tools": [
            tool.model_dump(exclude_unset=True) for tool in body.tools if tool.type in _OWN_TOOLS
        ],
    }
    numbers = count()

    def numbered(type: str, fields: Json) -> str:
        return named_event(type, sequence_number=next(numbers), **fields)

    def absorb(update: Update) -> Iterator[Event]:
        """Add the update to the response, and yield the events that say so."""
        for delta in update.deltas:
            yield from output.add(delta, update)
        if update.piece.completion:
            response.update(_ending(update))
            yield from output.close(str(response["status"]))
            if body.store:
                _store(http, response, history)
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
    body, _ = await _read_with_history(http)
    service = await service_for(http, body.model)
    chat = service.chat
    tokens = await in_worker(http, lambda pause: chat.count_tokens(body.conversation(), pause))
    return json_response({"object": "response.input_tokens", "input_tokens": tokens})
