"""Sample turns of the assistant, rendered by a chat template to show how its model writes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stretto.base.errors import InputError
from stretto.text.messages import Message
from stretto.text.template import ChatTemplate
from stretto.text.tools.derive import SAMPLE_ARGUMENTS, SAMPLE_IDS, SAMPLE_NAMES
from stretto.text.tools.form import compact
from stretto.text.tools.tool import Tool

QUESTION = "PROBE_QUESTION"
THOUGHT = "PROBE_THOUGHT"
TEXT = "PROBE_TEXT"

_PROPERTIES = {
    "probe_key": {"type": "string", "description": "A string."},
    "probe_list": {"type": "array", "items": {"type": "string"}, "description": "A list."},
    "probe_number": {"type": "integer", "description": "A number."},
}
SAMPLE_TOOLS = tuple(
    Tool(name, "A tool.", {"type": "object", "properties": _PROPERTIES, "required": []})
    for name in SAMPLE_NAMES
)
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in the name.
# No sample holds this much markup. The limit keeps a template from making comparisons slow.
_MAX_TURN_CHARACTERS = 4096


@dataclass(frozen=True)
class CallStyle:
    """How a template expects the fields of an earlier message with calls."""

    arguments_as_text: bool = False  # JSON in a string, rather than a mapping
    blank_content: str | None = ""  # what stands for no text
    names_in_ids: bool = False  # Kimi's templates write only a call's id: `functions.NAME:0`.

    def applied(self, messages: Sequence[Message]) -> list[Message]:
        """Rewrite the calls in a conversation, and the ids of their results."""
        ids: dict[str, str] = {}
        count = 0
        styled = []
        for message in messages:
            if "tool_calls" in message:
                calls = []
                for call in message["tool_calls"]:
                    function = call["function"]
                    if self.names_in_ids:
                        ids[call["id"]] = f"functions.{function['name']}:{count}"
                        count += 1
                    if self.arguments_as_text:
                        function = function | {"arguments": compact(function["arguments"])}
                    calls.append(
                        call | {"id": ids.get(call["id"], call["id"]), "function": function}
                    )
                content = message["content"] or self.blank_content
                message = message | {"content": content, "tool_calls": calls}
            elif message["role"] == "tool" and message.get("tool_call_id") in ids:
                message = message | {"tool_call_id": ids[message["tool_call_id"]]}
            styled.append(message)
        return styled


_STYLES = (
    CallStyle(),
    CallStyle(arguments_as_text=True),
    CallStyle(blank_content=None),
    CallStyle(arguments_as_text=True, blank_content=None),
    CallStyle(names_in_ids=True),
)


class Probes:
    """Renders samples. Each is the text that follows the user's question, or empty on failure."""

    def __init__(
        self, template: ChatTemplate, adapt: Callable[[Sequence[Message]], Sequence[Message]]
    ) -> None:
        """`adapt` puts messages into the shape that the template needs, apart from their calls."""
        self.source = template.source
        self._template = template
        self._adapt = adapt
        vocabulary = template.vocabulary
        self._vocabulary = vocabulary
        self._stops = [vocabulary.tokens[token] for token in vocabulary.stops]

    @cached_property
    def prompt(self) -> str:
        """The end of the prompt that asks for an answer."""
        return self._render([])

    @cached_property
    def answer(self) -> str:
        return self._render([{"role": "assistant", "content": TEXT}])

    @cached_property
    def reasoned_answer(self) -> str:
        thought = dict.fromkeys(_REASONING_FIELDS, THOUGHT)
        return self._render([{"role": "assistant", "content": TEXT, **thought}])

    @cached_property
    def style(self) -> CallStyle | None:
        """The first style in which the template writes a call, if it writes calls at all."""
        if "tool_calls" not in self.source:
            return None
        for style in _STYLES:
            sample = self._render_calls(style, [SAMPLE_ARGUMENTS], {})
            is_printed_dict = repr(SAMPLE_ARGUMENTS) in sample
            if SAMPLE_NAMES[0] in sample and "PROBE_VALUE" in sample and not is_printed_dict:
                return style
        return None

    def calls(self, *arguments: Mapping[str, Any], text: str = "", thought: str = "") -> str:
        """Render a turn that calls the sample tools, one for each set of arguments."""
        if self.style is None:
            return ""
        fields = dict.fromkeys(_REASONING_FIELDS, thought) if thought else {}
        return self._render_calls(self.style, arguments, fields | {"content": text})

    def is_control(self, text: str) -> bool:
        """Tell whether this text is the spelling of one control token."""
        token = self._vocabulary.ids.get(text)
        return token is not None and self._vocabulary.is_control(token)

    def before_stop(self, text: str) -> str | None:
        """Cut text at the token that ends the turn. Return None if it has no such token."""
        places = [text.index(stop) for stop in self._stops if stop and stop in text]
        return text[: min(places)] if places else None

    def _render_calls(
        self, style: CallStyle, arguments: Sequence[Mapping[str, Any]], fields: Message
    ) -> str:
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": each}}
            for call_id, name, each in zip(SAMPLE_IDS, SAMPLE_NAMES, arguments, strict=False)
        ]
        message = {"role": "assistant", "content": "", "tool_calls": calls} | fields
        return self._render(style.applied([message]))

    def _render(self, answers: Sequence[Message]) -> str:
        messages = self._adapt([{"role": "user", "content": QUESTION}, *answers])
        variables = {
            "add_generation_prompt": not answers,
            "enable_thinking": True,
            "thinking": True,
        }
        tools = [tool.for_template() for tool in SAMPLE_TOOLS]
        try:
            text = self._template.render(messages, tools, variables)
        except InputError:
            return ""
        return text.partition(QUESTION)[2][:_MAX_TURN_CHARACTERS]
