"""From the content blocks of Anthropic's messages to messages in OpenAI's form."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

from stretto.base.errors import InputError
from stretto.chat.body import Body
from stretto.chat.fields import parts_of, required_text
from stretto.server.wire import Json
from stretto.text.messages import EARLIER, is_media
from stretto.text.tools.form import compact
from stretto.text.tools.tool import Tool


class Message(Body):
    """One of the request's `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class TurnReader:
    """Reads a request's messages, and notes which of the deferred tools they load.

    A deferred tool is defined where its `tool_reference` stands, and not in the list of tools at
    the prompt's start. So loading a tool leaves all that precedes it in the prefix cache.
    """

    def __init__(self, messages: Sequence[Message], deferred: Mapping[str, Tool]) -> None:
        self._deferred = deferred
        self.defined: set[str] = set()  # the deferred tools whose definitions are in the turns
        self.called: set[str] = set()
        spoken = [number for number, each in enumerate(messages) if each.role == "user"]
        self._last_user_message = max(spoken, default=None)
        self.turns: list[Json] = []
        for role, run in groupby(enumerate(messages), lambda each: each[1].role):
            self.turns += self._turns(role, list(run))

    def _turns(self, role: str, run: Sequence[tuple[int, Message]]) -> Iterator[Json]:
        """Consecutive messages of one role are one turn, but each tool result is a message."""
        turn: Json = {"role": role}
        parts: list[Json] = []
        thoughts: list[str] = []
        has_results = False
        for number, message in run:
            field = f"messages[{number}].content"
            for block in _blocks(message.content):
                match block.get("type"):
                    case "thinking":
                        thoughts.append(required_text(block, "thinking", field))
                    case "redacted_thinking":
                        pass
                    case "tool_use":
                        turn.setdefault("tool_calls", []).append(self._call(block, field))
                    case "tool_result":
                        yield self._result(block, field)
                        has_results = True
                    case _ if _is_media(block):  # `plain_messages` decides whether to refuse it.
                        parts.append(block | {EARLIER: number != self._last_user_message})
                    case _:
                        parts += self._parts(block, field)
        if thoughts:
            turn["reasoning_content"] = "\n".join(filter(None, thoughts))
        if parts or not has_results:
            yield turn | {"content": parts}

    def _call(self, block: Json, field: str) -> Json:
        name = required_text(block, "name", field)
        self.called.add(name)
        return {"id": block.get("id"), "function": {"name": name, "arguments": block.get("input")}}

    def _result(self, block: Json, field: str) -> Json:
        blocks = _blocks(block.get("content"))
        content = [part for each in blocks for part in self._parts(each, field)]
        if block.get("is_error"):
            first = content.pop(0)["text"] if content and not is_media(content[0]) else ""
            content.insert(0, {"text": f"Error: {first}"})
        return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}

    def _parts(self, block: Any, field: str) -> list[Json]:
        """The content parts that stand for a block which is neither a call nor a result."""
        if _is_media(block):
            return [block]
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                return [{"text": self._reference(name)}]
            case {"type": "document", "source": {"type": "text", "data": body}}:
                headings = ("title", "context")
            case {"type": "document", "source": {"type": "content", "content": body}}:
                headings = ("title", "context")
            case {"type": "search_result", "content": body}:
                headings = ("title", "source")
            case {"type": kind} if kind != "text":
                raise InputError(f"{field}: {kind!r:.40} blocks are not supported", field)
            case _:
                return [{"text": required_text(block, "text", field)}]
        parts = [
            part for each in (*map(block.get, headings), body) for part in parts_of(each, field)
        ]
        kept = [part | {EARLIER: True} for part in parts if is_media(part) or part["text"]]
        return kept or [{"text": ""}]

    def _reference(self, name: str) -> str:
        if name not in self._deferred or name in self.defined:
            return f"The tool {name} is available."
        self.defined.add(name)
        definition = compact(self._deferred[name].for_template()["function"])
        return f"The tool {name} is available, and is called like the others:\n{definition}"


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"text": content or ""}]


def _is_media(block: Any) -> bool:
    """A document is read if its source is text, and is like a picture if it is a PDF."""
    match block:
        case {"type": "document", "source": {"type": "text" | "content"}}:
            return False
    return is_media(block)
