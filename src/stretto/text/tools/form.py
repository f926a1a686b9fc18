"""What every form of tool call offers."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from stretto.base.nesting import is_too_deep
from stretto.text.grammar import Lark
from stretto.text.reader import Parsing, Reader


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object"})

    def for_template(self) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {}, **self.parameters}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def unordered(self) -> "Tool":
        """A grammar fixes the order of arguments, and so can shut out an optional one."""
        listed = self.properties()
        return self if listed and all(required for _, _, required in listed) else Tool(self.name)

    def properties(self, schema: Any = None) -> list[tuple[str, Any, bool]]:
        """Of its parameters or a part: each name, its schema, and whether it is required."""
        schema = self.parameters if schema is None else schema
        listed, required = schema.get("properties"), schema.get("required")
        shared = {
            key: self.parameters[key] for key in ("$defs", "definitions") if key in self.parameters
        }
        needed = {x for x in required if isinstance(x, str)} if isinstance(required, list) else ()
        return [
            (name, shared | each if isinstance(each, dict) else {}, name in needed)
            for name, each in (listed.items() if isinstance(listed, dict) else ())
        ]


class Calls(Protocol):
    """Where a parser reports."""

    tools: dict[str, Tool]

    def begin(self, name: str) -> None: ...

    def arguments(self, json_text: str) -> None: ...


class ToolForm(ABC):
    openings: tuple[str, ...]  # the first is the proper one
    markers: tuple[str, ...] = ()  # any others that may be control tokens
    leads_answer = False  # whether a call can only stand at the start of an answer
    one_call_a_turn = False  # whether the template needs each call directly before its result

    @abstractmethod
    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        """Read calls from one of the openings on."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        """An expression for calls of these tools, from the proper opening on."""

    def spell(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Earlier calls, for a template that does not write them itself."""
        return "\n".join(f"<tool_call>\n{compact(call)}\n</tool_call>" for call in calls)


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def loads_or_text(text: str) -> Any:
    """What could not be written again stays text: NaN, 1e999, half a character, deep nesting."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return text
    return text if is_too_deep(value) else value


def repeated(call: str, separator: str, *, parallel: bool) -> str:
    return f"{call} ({separator} {call})*" if parallel else call
