"""The interface of a tool-call form: the syntax in which one family of models writes its calls."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from stretto.base.nesting import is_too_deep
from stretto.text.lark import Lark, Member
from stretto.text.reader import Parsing, Reader
from stretto.text.schemas.shapes import Object, Shape
from stretto.text.tools.tool import Signature, Tool


class Calls(Protocol):
    """Receives the calls that a parser finds."""

    tools: dict[str, Tool]  # by name

    def begin(self, name: str) -> None:
        """Start a call of the tool with this name."""

    def arguments(self, json_text: str) -> None:
        """Add a piece of JSON to the arguments of the latest call."""


@dataclass(frozen=True)
class Trigger:
    """Text that shows that the model has begun a call, so that the grammar starts to apply."""

    pattern: str  # a regular expression, searched for in the end of the answer so far
    proper_spelling: str  # of the same text in the grammar; it may refer to the pattern's groups


class ToolForm(ABC):
    """Reads one syntax of tool calls, and writes the grammar that enforces it."""

    one_call_a_turn = False  # whether the template needs each call directly before its result

    @property
    @abstractmethod
    def syntax(self) -> str:
        """A word or two for the syntax, to show to the user."""

    @property
    @abstractmethod
    def openings(self) -> tuple[str, ...]:
        """The markers that start a call. The grammar has the first."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Any other markup, which may hold control tokens too."""
        return ()

    @property
    def leads_answer(self) -> bool:
        """Whether ordinary text could hold the openings, so that a call must start a message."""
        return False

    def openings_in_text(self, names: Sequence[str]) -> Sequence[str]:
        """List what starts a call of these tools in the middle of an answer."""
        return () if self.leads_answer else self.openings

    @abstractmethod
    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        """Read calls, starting at one of the openings."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        """Write an expression for a call of one of these tools, or for several if `parallel`."""

    @abstractmethod
    def triggers(self, names: Sequence[str]) -> list[Trigger]:
        """List the ways in which a call of these tools can begin. Earlier entries win."""

    @abstractmethod
    def spell(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Write earlier calls into the history, for a template that does not write them itself."""

    def example(self) -> str:
        """Write a call with placeholders, which explains the form to a model or a user."""
        return self.spell([{"name": "NAME", "arguments": {"KEY": "VALUE"}}])


class ArgumentSyntax(ABC):
    """Reads and writes the arguments of one call, and writes the grammar that enforces them."""

    name: ClassVar[str]
    opening: ClassVar[str] = ""  # the bracket with which they begin, if they have one

    @property
    def markers(self) -> tuple[str, ...]:
        """Any markup that may hold control tokens."""
        return ()

    @abstractmethod
    def parse(self, reader: Reader, calls: Calls, tool_name: str) -> Parsing[None]:
        """Read the arguments of the latest call, and pass them on as JSON."""

    @abstractmethod
    def grammar(self, lark: Lark, tool: Signature) -> str:
        """Write an expression for the arguments of this tool."""

    @abstractmethod
    def spell(self, arguments: Mapping[str, Any]) -> str:
        """Write arguments as the model would."""


class ObjectWriter:
    """Writes the brackets, commas and keys of a call's arguments as JSON, around their values."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._is_empty = True

    def key(self, name: str) -> None:
        separator = "{" if self._is_empty else ", "
        self._calls.arguments(f"{separator}{compact(name)}: ")
        self._is_empty = False

    def close(self) -> None:
        self._calls.arguments("{}" if self._is_empty else "}")


def compact(value: Any) -> str:
    """Write a value as JSON on one line."""
    return json.dumps(value, ensure_ascii=False)


def loads_or_text(text: str) -> Any:
    """Parse JSON, or return the text itself if it is not JSON that could be sent to a client.

    NaN, 1e999, half a surrogate pair and very deep nesting could not be sent.
    """
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return text
    return text if is_too_deep(value) else value


def members_of(
    lark: Lark,
    option: Object,
    member: Callable[[str | None, Shape], str],
    separator: str = "",
) -> str:
    """Write an expression for the keys and values of an object, without its brackets.

    `member` writes one key with its value. It gets None for a key that the schema does not list.
    """
    members = [
        Member(member(name, shape), name in option.required)
        for name, shape in option.properties.items()
        if shape
    ]
    if option.any_order:
        return lark.unordered_members(members, separator)
    other = member(None, option.unlisted) if option.unlisted else ""
    return lark.members(members, separator, other)


def json_arguments(lark: Lark, tool: Signature) -> str:
    """Write an expression for a tool's arguments as a JSON object."""
    if not any(option.any_order for option in tool.options):
        return lark.json(tool.options)

    def member(name: str | None, shape: Shape) -> str:
        return f"{lark.around('', compact(name), ': ')} {lark.json(shape)}"

    insides = [members_of(lark, option, member, '", "') for option in tool.options]
    return f'"{{" {lark.choice(insides)} "}}"'
