"""A conversation, fitted to what a model's template can render.

Templates differ in what they take: system messages, tools, earlier calls, results. Each ability is
found by rendering a probe, and what a template lacks is written into ordinary messages.
"""

import hashlib
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from stretto.base.errors import InputError
from stretto.text.reply import CHANNELS, Markers
from stretto.text.template import ChatTemplate, plain_messages
from stretto.text.tools.choice import GENERIC, form_of
from stretto.text.tools.form import Tool, ToolForm, compact, loads_or_text

Message = dict[str, Any]

# Claude Code starts its system prompt with a line that changes in every request.
_BILLING_HEADER = re.compile(r"(?m)^x-anthropic-billing-header:.*\n?")
_REASONING = (
    Markers("<|channel>thought", "<channel|>"),
    Markers("[THINK]", "[/THINK]"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("<think>", "</think>"),
)
# What may stand in for an effort of reasoning that a template does not know.
_NEAR_EFFORTS = {
    "minimal": ("low",),
    "high": ("xhigh",),
    "xhigh": ("high",),
    "max": ("xhigh", "high"),
}
_TOOLS_NOTICE = (
    "You can call these functions:\n{tools}\n\nTo call one, write this and nothing after it:\n"
    '<tool_call>\n{{"name": "NAME", "arguments": {{...}}}}\n</tool_call>\n'
    "When a function has returned, answer the user in plain words."
)


def _say(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def _probe_call(number: int) -> Message:
    function = {"name": "probe", "arguments": {"key": f"PROBE{number}"}}
    return {"id": f"{number:09}", "type": "function", "function": function}


class ChatFormat:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        found = (markers for markers in _REASONING if markers.closing in template.source)
        has_channels = CHANNELS.opening in template.source
        self.markers = CHANNELS if has_channels else next(found, _REASONING[-1])
        self.reasons = has_channels or self.markers.closing in template.source

    def effort(self, asked: str | None) -> str | None:
        """The template's own word for it, if it has one. Some refuse any other."""
        source = self._template.source
        if not asked or "reasoning_effort" not in source:
            return None
        words = (word := asked.replace("-", ""), *_NEAR_EFFORTS.get(word, ()))
        return next(
            (each for each in words if f"'{each}'" in source or f'"{each}"' in source), None
        )

    def _renders(self, *messages: Message, tools: Sequence[Tool] = ()) -> bool:
        """Whether every numbered word in the probe appears, in order."""
        try:
            text = self._template.render(list(messages), [tool.for_template() for tool in tools])
        except InputError:
            return False
        expected = sorted(set(re.findall(r"PROBE\d", repr((messages, tools)))))
        return list(dict.fromkeys(re.findall(r"PROBE\d", text))) == expected

    @cached_property
    def _takes_system(self) -> bool:
        return self._renders(_say("system", "PROBE1"), _say("user", "PROBE2"))

    @cached_property
    def _takes_late_system(self) -> bool:
        before = _say("user", "PROBE1"), _say("assistant", "PROBE2")
        return self._renders(*before, _say("system", "PROBE3"), _say("user", "PROBE4"))

    @cached_property
    def _native_form(self) -> ToolForm | None:
        shows_tools = self._renders(_say("user", "Hi"), tools=[Tool("probe", "PROBE1")])
        return form_of(self._template.source) if shows_tools else None

    @cached_property
    def _most_calls(self) -> int:
        """In one message: 0, 1, or 2 for any number."""
        turns = (_say("assistant", "", tool_calls=list(map(_probe_call, range(n)))) for n in (1, 2))
        renders = (self._renders(_say("user", "Hi"), turn, tools=[Tool("probe")]) for turn in turns)
        return sum(renders) if self._native_form else 0

    def _renders_after_result(self, *messages: Message) -> bool:
        call = _probe_call(1) | {"function": {"name": "f", "arguments": {}}}
        result = _say("tool", "PROBE1", tool_call_id=f"{1:09}", name="f")
        before = _say("user", "Hi"), _say("assistant", "", tool_calls=[call]), result
        return bool(self._native_form) and self._renders(*before, *messages, tools=[Tool("f")])

    @cached_property
    def _takes_results(self) -> bool:
        return self._renders_after_result()

    @cached_property
    def _takes_user_after_result(self) -> bool:
        return self._renders_after_result(_say("user", "PROBE2"))

    @cached_property
    def _takes_repeated_role(self) -> bool:
        return self._renders(_say("user", "PROBE1"), _say("user", "PROBE2"))

    @property
    def form(self) -> ToolForm:
        return self._native_form or GENERIC

    def render(
        self, messages: Any, tools: Sequence[Tool] = (), variables: Mapping[str, Any] | None = None
    ) -> tuple[str, str]:
        """The prompt up to the assistant's turn, and any start of it that the caller wrote."""
        turns, prefill = plain_messages(messages), ""
        if len(turns) > 1 and turns[-1]["role"] == "assistant" and not turns[-1].get("tool_calls"):
            prefill = turns.pop()["content"]
        listed = [tool.for_template() for tool in tools]
        if listed and not self._native_form:
            notice = _TOOLS_NOTICE.format(tools="\n".join(compact(t["function"]) for t in listed))
            turns.insert(int(turns[0]["role"] == "system"), _say("system", notice))
            listed = []
        if self.form.one_call_a_turn:
            turns = _one_call_a_turn(turns)
        prompt = self._template.render(self._fitted(turns), listed, variables)
        return prompt + self.markers.answer * bool(prefill), prefill

    def _fitted(self, turns: list[Message]) -> list[Message]:
        fitted: list[Message] = []
        texts: list[list[str]] = []  # of the turns that each is made of
        unanswered = OrderedDict[str, str]()  # the calls' names, by id
        for number, turn in enumerate(turns):
            previous = fitted[-1]["role"] if fitted else None
            is_first = previous is None or (previous == "system" and len(fitted) == 1)
            if turn["role"] == "system":
                content = _BILLING_HEADER.sub("", turn["content"])
                if turn["content"] and not content:
                    continue
                is_taken = self._takes_system if is_first else self._takes_late_system
                turn = _say("system" if is_taken else "user", content)
            elif turn["role"] == "tool":
                turn = self._result(turn, unanswered)
            elif turn.get("tool_calls"):
                turn = self._calling(turn, unanswered, f"messages[{number}].tool_calls")
            match previous, turn["role"]:
                case "system", "system":
                    joins = is_first
                case "user", "user":
                    joins = not self._takes_repeated_role
                case "tool", "user":
                    joins = not self._takes_user_after_result
                case _:
                    joins = False
            if joins:
                texts[-1].append(turn["content"])
            else:
                fitted.append(turn)
                texts.append([turn["content"]])
        return [t | {"content": "\n\n".join(each)} for t, each in zip(fitted, texts, strict=True)]

    def _calling(self, turn: Message, names: dict[str, str], field: str) -> Message:
        calls: list[Message] = []
        listed: list[Any] = turn["tool_calls"] if isinstance(turn["tool_calls"], list) else [None]
        for call in listed:
            function = call.get("function") if isinstance(call, Mapping) else None
            if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
                raise InputError(f"{field} must each have a function with a name", field)
            given = function.get("arguments") or {}
            given = loads_or_text(given) if isinstance(given, str) else given
            arguments = given if isinstance(given, Mapping) else {"arguments": given}
            names[short := _short_id(call.get("id") or (field, len(calls)))] = function["name"]
            calls.append(
                {
                    "id": short,
                    "type": "function",
                    "function": {"name": function["name"], "arguments": arguments},
                }
            )
        if min(len(calls), 2) <= self._most_calls:
            return turn | {"tool_calls": calls}
        spelled = self.form.spell([call["function"] for call in calls])
        return _say("assistant", "\n".join(filter(None, (turn["content"], spelled))))

    def _result(self, turn: Message, names: dict[str, str]) -> Message:
        """One without an id answers the oldest call that is still open."""
        given = turn.get("tool_call_id")
        short = _short_id(given) if given else next(iter(names), _short_id(None))
        name = names.pop(short, "")
        if not self._takes_results:
            return _say("user", f"The function {name or 'call'} returned:\n{turn['content']}")
        return {"name": name, **turn, "tool_call_id": short}


def _one_call_a_turn(turns: list[Message]) -> list[Message]:
    """Each call as a turn of its own, before its result, and with the reasoning that led to it."""
    split: list[Message] = []
    waiting = OrderedDict[int, Any]()  # by their places in the message
    places = defaultdict[str, deque[int]](deque)  # by id
    thought = ""
    for turn in [*turns, {"role": ""}]:
        calls = turn.get("tool_calls")
        if turn["role"] == "tool" and waiting:
            named = places[repr(turn.get("tool_call_id"))]
            while named and named[0] not in waiting:
                named.popleft()
            call = waiting.pop(named[0] if named else next(iter(waiting)))
            split += [_say("assistant", thought, tool_calls=[call]), turn]
            thought = ""
            continue
        for number, call in enumerate(waiting.values()):  # which got no result
            split.append(_say("assistant", "" if number else thought, tool_calls=[call]))
        waiting.clear()
        places.clear()
        if calls and isinstance(calls, list) and all(isinstance(call, Mapping) for call in calls):
            for place, call in enumerate(calls):
                waiting[place] = call
                places[repr(call.get("id"))].append(place)
            said = turn.get("reasoning_content"), turn["content"]
            thought = "\n".join(text for text in said if text and isinstance(text, str))
        elif turn["role"]:
            split.append(turn)
    return split


def _short_id(given: Any) -> str:
    """Mistral's templates insist on nine letters and digits."""
    return hashlib.sha256(repr(given).encode()).hexdigest()[:9]
