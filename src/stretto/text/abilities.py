"""What a chat template can render. Each ability is found by rendering a small probe."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from stretto.base.errors import InputError
from stretto.text.derivation import derive_markers, derive_tool_form
from stretto.text.messages import Message
from stretto.text.picture_marks import as_picture_parts, mark, without_slots
from stretto.text.probes import TEXT, CallStyle, Probes
from stretto.text.reply import Markers
from stretto.text.template import ChatTemplate
from stretto.text.tools.choice import form_described_in
from stretto.text.tools.derive import SAMPLE_ARGUMENTS, SAMPLE_NAMES
from stretto.text.tools.form import ToolForm
from stretto.text.tools.tool import Tool

_PROBE_WORD = re.compile(r"PROBE\d")
_RESULT_TAGS = ("<tool_response>", "</tool_response>")


def turn(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def _call(number: int, name: str, arguments: Mapping[str, str]) -> Message:
    function = {"name": name, "arguments": arguments}
    return {"id": f"{number:09}", "type": "function", "function": function}


class Abilities:
    """The kinds of message that a template shows, rather than drops or refuses."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._writes_slot: dict[str, bool] = {}

    def adapted(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages, with their fields in the shapes that the template needs."""
        if any("tool_calls" in each for each in messages):
            if self._text_hides_calls:
                messages = [m | {"content": ""} if "tool_calls" in m else m for m in messages]
            messages = (self._probes.style or CallStyle()).applied(messages)
        return self._in_content_form(messages)

    def _in_content_form(self, messages: Sequence[Message]) -> Sequence[Message]:
        if any(each["role"] == "assistant" for each in messages) and self._needs_reasoning:
            messages = _with_reasoning(messages)
        return _as_parts(messages) if self._needs_parts else messages

    def definition(self, tool: Tool) -> dict[str, Any]:
        """A tool as the template needs it described."""
        properties = tool.parameters.get("properties")
        if isinstance(properties, dict) and self._needs_descriptions:
            described = {
                name: {"description": ""} | schema if isinstance(schema, dict) else schema
                for name, schema in properties.items()
            }
            tool = replace(tool, parameters={**tool.parameters, "properties": described})
        return tool.for_template()

    @cached_property
    def _needs_descriptions(self) -> bool:
        """Some templates fail on an argument that has no description."""
        tool = Tool("probe", "PROBE1", {"properties": {"key": {"type": "string"}}})
        return self.lists_tools and not self._renders(turn("user", "Hi"), tools=[tool])

    @cached_property
    def _probes(self) -> Probes:
        return Probes(self._template, self._in_content_form)

    @cached_property
    def _needs_reasoning(self) -> bool:
        """Some templates refuse an earlier answer that has no field for its reasoning."""
        probe = [turn("user", "PROBE1"), turn("assistant", "PROBE2")]
        if "reasoning_content" not in self._template.source or self._needs_parts:
            return False
        return not self._shows(probe) and self._shows(_with_reasoning(probe))

    @cached_property
    def _text_hides_calls(self) -> bool:
        """Whether the template writes the calls of a message only if it has no text."""
        if self._probes.style is None:
            return False
        sample = self._probes.calls(SAMPLE_ARGUMENTS, text=TEXT)
        return bool(sample) and SAMPLE_NAMES[0] not in sample

    @cached_property
    def _needs_parts(self) -> bool:
        """The templates of some vision models drop content that is a plain string."""
        probe = [turn("user", "PROBE1")]
        return not self._shows(probe) and self._shows(_as_parts(probe))

    def writes_slot(self, slot: str) -> bool:
        """Whether it takes a picture as a part of a user's message, and writes `slot` for it."""
        if slot not in self._writes_slot:
            probe = as_picture_parts([turn("user", f"{mark(0)}PROBE1")])
            try:
                text = self._template.render(probe)
            except InputError:
                text = ""
            self._writes_slot[slot] = "PROBE1" in text and without_slots(text, slot) != text
        return self._writes_slot[slot]

    @cached_property
    def drops_questions(self) -> bool:
        """Whether the template runs, but never looks at what the user wrote."""
        if "content" in self._template.source:
            return False
        try:
            text = self._template.render(self.adapted([turn("user", "PROBE1")]))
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
    def reasoning(self) -> tuple[Markers, bool]:
        """The markers of an answer, and whether the template knows of reasoning at all."""
        return derive_markers(self._probes)

    @cached_property
    def lists_tools(self) -> bool:
        """Whether it describes the tools to the model, for a form of call that Stretto reads."""
        return self._shows_tools and self.tool_form is not None

    @cached_property
    def _shows_tools(self) -> bool:
        return self._renders(turn("user", "Hi"), tools=[Tool("probe", "PROBE1")])

    @cached_property
    def tool_form(self) -> ToolForm | None:
        """The form of call that it writes or describes, if Stretto reads that form."""
        markers, _ = self.reasoning
        form = derive_tool_form(self._probes, markers)
        if form is None and self._shows_tools:
            return form_described_in(self._template.source)
        return form

    @cached_property
    def most_calls(self) -> int:
        """How many earlier calls it shows in one message: 0, 1, or 2 for any number."""
        if not self.tool_form:
            return 0
        return sum(map(self._renders_calls, (1, 2)))

    def _renders_calls(self, count: int) -> bool:
        calls = [_call(number, "probe", {"key": f"PROBE{number}"}) for number in range(count)]
        asked = [turn("user", "Hi"), turn("assistant", "", tool_calls=calls)]
        results = [turn("tool", "Done", tool_call_id=call["id"], name="probe") for call in calls]
        # Some templates take the last message for an unfinished one, and leave out its calls.
        probes = (asked, asked + results)
        return any(self._renders(*probe, tools=[Tool("probe")]) for probe in probes)

    @cached_property
    def results(self) -> bool:
        return self._renders_after_result()

    @cached_property
    def result_tags(self) -> tuple[str, str]:
        """The tags to put around a result, if the template writes it just like a user's message.

        SmolLM3's does, and the model then takes the result for the user's own words.
        """
        if not all(tag in self._template.vocabulary.ids for tag in _RESULT_TAGS):
            return "", ""
        start = [turn("user", "Hi"), turn("assistant", "Wait.")]
        try:
            as_result, as_question = (
                self._template.render(self.adapted([*start, turn(role, "PROBE1")]))
                for role in ("tool", "user")
            )
        except InputError:
            return "", ""
        if as_result.split() != as_question.split():
            return "", ""
        return f"{_RESULT_TAGS[0]}\n", f"\n{_RESULT_TAGS[1]}"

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
        return self._shows(self.adapted(messages), tools)

    def _shows(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> bool:
        """Whether every numbered word in the probe appears in the prompt, in order."""
        try:
            text = self._template.render(list(messages), [tool.for_template() for tool in tools])
        except InputError:
            return False
        expected = sorted(set(_PROBE_WORD.findall(repr((messages, tools)))))
        return list(dict.fromkeys(_PROBE_WORD.findall(text))) == expected


def _with_reasoning(messages: Sequence[Message]) -> list[Message]:
    return [
        each | {"reasoning_content": each.get("reasoning_content") or ""}
        if each["role"] == "assistant"
        else each
        for each in messages
    ]


def _as_parts(messages: Sequence[Message]) -> list[Message]:
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
