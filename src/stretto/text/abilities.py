"""What a chat template can render. Each ability is found by rendering a small probe."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from stretto.base.errors import InputError
from stretto.text.messages import Message
from stretto.text.template import ChatTemplate
from stretto.text.tools.choice import form_of
from stretto.text.tools.form import ToolForm
from stretto.text.tools.tool import Tool

_PROBE_WORD = re.compile(r"PROBE\d")


def turn(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def _call(number: int, name: str, arguments: Mapping[str, str]) -> Message:
    function = {"name": name, "arguments": arguments}
    return {"id": f"{number:09}", "type": "function", "function": function}


class Abilities:
    """The kinds of message that a template shows, rather than drops or refuses."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def in_content_form(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages, with their text as a list of parts if the template needs that."""
        return _as_parts(messages) if self._needs_parts else messages

    @cached_property
    def _needs_parts(self) -> bool:
        """The templates of some vision models drop content that is a plain string."""
        probe = [turn("user", "PROBE1")]
        return not self._shows(probe) and self._shows(_as_parts(probe))

    @cached_property
    def drops_questions(self) -> bool:
        """Whether the template runs, but never looks at what the user wrote."""
        if "content" in self._template.source:
            return False
        try:
            text = self._template.render(self.in_content_form([turn("user", "PROBE1")]))
        except InputError:
            return False
        return "PROBE1" not in text.upper()

    @cached_property
    def system(self) -> bool:
        return self._renders(turn("system", "PROBE1"), turn("user", "PROBE2"))

    @cached_property
    def late_system(self) -> bool:
        """Whether it shows a system message after the first turn."""
        return self._renders(
            turn("user", "PROBE1"),
            turn("assistant", "PROBE2"),
            turn("system", "PROBE3"),
            turn("user", "PROBE4"),
        )

    @cached_property
    def repeated_role(self) -> bool:
        return self._renders(turn("user", "PROBE1"), turn("user", "PROBE2"))

    @cached_property
    def tool_form(self) -> ToolForm | None:
        """The form of call that it teaches, if it shows tools and Stretto reads that form."""
        shows_tools = self._renders(turn("user", "Hi"), tools=[Tool("probe", "PROBE1")])
        return form_of(self._template.source) if shows_tools else None

    @cached_property
    def most_calls(self) -> int:
        """How many earlier calls it shows in one message: 0, 1, or 2 for any number."""
        if not self.tool_form:
            return 0
        calls = [_call(number, "probe", {"key": f"PROBE{number}"}) for number in range(2)]
        return sum(
            self._renders(
                turn("user", "Hi"),
                turn("assistant", "", tool_calls=calls[:count]),
                tools=[Tool("probe")],
            )
            for count in (1, 2)
        )

    @cached_property
    def results(self) -> bool:
        return self._renders_after_result()

    @cached_property
    def user_after_result(self) -> bool:
        return self._renders_after_result(turn("user", "PROBE2"))

    def _renders_after_result(self, *messages: Message) -> bool:
        call = _call(1, "f", {})
        return bool(self.tool_form) and self._renders(
            turn("user", "Hi"),
            turn("assistant", "", tool_calls=[call]),
            turn("tool", "PROBE1", tool_call_id=call["id"], name="f"),
            *messages,
            tools=[Tool("f")],
        )

    def _renders(self, *messages: Message, tools: Sequence[Tool] = ()) -> bool:
        return self._shows(self.in_content_form(messages), tools)

    def _shows(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> bool:
        """Whether every numbered word in the probe appears in the prompt, in order."""
        try:
            text = self._template.render(list(messages), [tool.for_template() for tool in tools])
        except InputError:
            return False
        expected = sorted(set(_PROBE_WORD.findall(repr((messages, tools)))))
        return list(dict.fromkeys(_PROBE_WORD.findall(text))) == expected


def _as_parts(messages: Sequence[Message]) -> list[Message]:
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
