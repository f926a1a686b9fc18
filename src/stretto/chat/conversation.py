"""The one form of a chat request. Every HTTP dialect, `LLM.chat` and `stretto run` build it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stretto.base.errors import InputError
from stretto.chat.grammars import Constraint
from stretto.chat.thinking import Thinking
from stretto.text.tools.tool import Tool

MAX_TOOLS = 512


@dataclass(frozen=True)
class Conversation:
    """Messages, and everything that the caller asks of the assistant's next turn."""

    messages: Any  # in OpenAI's form; `ChatFormat.render` checks them
    options: Mapping[str, Any] = field(default_factory=dict)  # None leaves the model's default
    tools: Sequence[Tool] = ()
    tool_choice: str = "auto"  # or "none" or "required"
    only_tools: Sequence[str] | None = None  # the names that may be called; None allows all
    parallel_calls: bool = True
    constraint: Constraint | None = None
    thinking: Thinking = field(default_factory=Thinking)
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    splits_reasoning: bool = True  # False leaves the reasoning in the answer's text
    unlisted_tools: frozenset[str] = frozenset()  # that the prompt's list of tools leaves out
    history: Sequence[int] = ()  # the ids of an earlier prompt and answer, which `messages` follow

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise InputError(f"tools: a request may have {MAX_TOOLS} tools", "tools")

    def listed_tools(self) -> list[Tool]:
        """The tools that the chat template shows to the model."""
        if self.tool_choice == "none":
            return []
        return [tool for tool in self.tools if tool.name not in self.unlisted_tools]

    def callable_tools(self) -> list[Tool]:
        """The tools that the answer may call."""
        tools = list(self.tools)
        if self.only_tools is not None:
            unknown = sorted(set(self.only_tools) - {tool.name for tool in tools})
            if unknown:
                message = f"tool_choice names {unknown[0]!r:.80}, which is not in tools"
                raise InputError(message, "tool_choice")
            tools = [tool for tool in tools if tool.name in self.only_tools]
        if self.tool_choice == "required" and not tools:
            raise InputError("tool_choice requires a call, but there are no tools", "tool_choice")
        return [] if self.tool_choice == "none" else tools
