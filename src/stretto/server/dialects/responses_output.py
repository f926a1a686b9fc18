"""The output of the Responses API: its items, and the events of a stream that build them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stretto.chat.answers import Update
from stretto.server.wire import Json, new_id
from stretto.text.reply import Call, Delta, Kind

Event = tuple[str, Json]  # a type, and its fields


@dataclass(frozen=True)
class Origin:
    """A tool as the client declared it. The model sees only functions with flat names."""

    name: str
    namespace: str = ""
    is_custom: bool = False  # whether it takes free text instead of JSON arguments


class OutputItems:
    """Turns deltas into output items, and into the events that build them."""

    def __init__(self, origins: Mapping[str, Origin]) -> None:
        """`origins` has an entry for each name under which the model knows a tool."""
        self.items: list[Json] = []
        self._origins = origins
        self._kind: Kind | None = None  # of the open item
        self._text = ""  # of the open item
        self._call = Call("")

    def _event(self, type: str, **fields: Any) -> Event:
        place = {"output_index": len(self.items) - 1, "item_id": self.items[-1]["id"]}
        return f"response.{type}", place | fields

    def _part(self) -> Json:
        if self._kind is Kind.REASONING:
            return {"type": "reasoning_text", "text": self._text}
        return {"type": "output_text", "text": self._text, "annotations": []}

    def add(self, delta: Delta, update: Update) -> Iterator[Event]:
        if delta.kind is Kind.CALL or delta.kind not in (self._kind, Kind.ARGUMENTS):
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
        self._kind = delta.kind
        self._text = ""
        item: Json
        if delta.kind is Kind.REASONING:
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        elif delta.kind is Kind.CALL:
            self._call = update.reply.calls[delta.call]
            item = self._call_item(self._call)
        else:
            item = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        self.items.append(item | {"status": "in_progress"})
        yield self._event("output_item.added", item=dict(self.items[-1]))
        if delta.kind is not Kind.CALL:
            yield self._event("content_part.added", content_index=0, part=self._part())

    def _call_item(self, call: Call) -> Json:
        origin = self._origins.get(call.name, Origin(call.name))
        item = {"type": "function_call", "arguments": ""}
        if origin.is_custom:
            item = {"type": "custom_tool_call", "input": ""}
        item |= {"id": new_id("fc_"), "call_id": call.id, "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        return item

    def close(self, status: str = "completed") -> Iterator[Event]:
        """End the open item, if there is one."""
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
            part = self._part()
            item["content"] = [part]
            yield self._event(f"{part['type']}.done", content_index=0, text=self._text, logprobs=[])
            yield self._event("content_part.done", content_index=0, part=part)
        item["status"] = status
        self._kind = None
        yield self._event("output_item.done", item=item)
