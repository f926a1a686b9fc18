"""A conversation, fitted to what a model's template can render.

Templates differ in what they take: system messages, tools, earlier calls, results. What a template
lacks is written into ordinary messages. All that the caller wrote is escaped first, so that only
the template and the notices of this module can write control tokens.
"""

import hashlib
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from stretto.base.errors import InputError
from stretto.base.pacing import Pause, never_pause
from stretto.text.abilities import Abilities, turn
from stretto.text.escaping import Escaper
from stretto.text.messages import Message, plain_messages
from stretto.text.picture_marks import as_picture_parts, without_slots
from stretto.text.reply import Markers
from stretto.text.template import REMEDY, ChatTemplate
from stretto.text.tools.choice import GENERIC
from stretto.text.tools.form import ToolForm, compact, loads_or_text
from stretto.text.tools.tool import Tool

# Claude Code starts its system prompt with a line that changes in every request.
_BILLING_HEADER = re.compile(r"(?m)^x-anthropic-billing-header:.*\n?")
# What may stand in for an effort of reasoning that a template does not know.
_NEAR_EFFORTS = {
    "minimal": ("low",),
    "high": ("xhigh",),
    "xhigh": ("high",),
    "max": ("xhigh", "high"),
}
_TOOLS_NOTICE = (
    "You can call these functions:\n{tools}\n\nTo call one, write this and nothing after it:\n"
    "{example}\n"
    "When a function has returned, answer the user in plain words."
)


class ChatFormat:
    """How a model's conversations are written: its template, reasoning markers and tool form."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._abilities = Abilities(template)
        tool_template = template.for_tools()
        self._for_tools = ChatFormat(tool_template) if tool_template else self

    @cached_property
    def _reasoning(self) -> tuple[Markers, bool]:
        markers, reasons = self._abilities.reasoning
        if reasons or self._for_tools is self or not self._for_tools.reasons:
            return markers, reasons
        return self._for_tools.markers, True

    @property
    def markers(self) -> Markers:
        """The strings around the model's reasoning and the text of its answer."""
        return self._reasoning[0]

    @property
    def reasons(self) -> bool:
        """Whether the template knows of reasoning."""
        return self._reasoning[1]

    @property
    def form(self) -> ToolForm:
        """The form in which the model is asked to write its tool calls."""
        return self._for_tools._abilities.tool_form or GENERIC

    @property
    def has_own_form(self) -> bool:
        """Whether that form is the template's, rather than the generic one."""
        return self._for_tools._abilities.tool_form is not None

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self._reserved_spellings())

    @cached_property
    def _answer_escaper(self) -> Escaper:
        """For the assistant's own text, in which the markers of its reasoning stay markers."""
        # The markers of channels also end turns, so those are not spared.
        spared = self.markers.opening + self.markers.closing if self.markers.is_inline else ""
        return Escaper(each for each in self._reserved_spellings() if each not in spared)

    def _reserved_spellings(self) -> list[str]:
        vocabulary = self._template.vocabulary
        return [vocabulary.tokens[token] for token in vocabulary.reserved]

    def effort(self, asked: str | None) -> str | None:
        """The template's own word for an effort of reasoning, if it has one."""
        source = self._template.source
        if not asked or "reasoning_effort" not in source:
            return None
        word = asked.replace("-", "")
        for candidate in (word, *_NEAR_EFFORTS.get(word, ())):
            if f"'{candidate}'" in source or f'"{candidate}"' in source:
                return candidate
        return None

    def render(
        self,
        messages: Any,
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        pause: Pause = never_pause,
        picture_slot: str = "",
    ) -> tuple[str, str]:
        """The prompt up to the assistant's turn, and any start of that turn that the caller wrote.

        Both are escaped. The tokenizer reads them as they are, and `unescape` makes them readable.
        If the messages have marks of pictures, `picture_slot` is what a template writes for one.
        """
        if tools and self._for_tools is not self:
            return self._for_tools.render(messages, tools, variables, pause, picture_slot)
        if self._abilities.drops_questions and not self._template.is_given:
            message = f"this model's chat template leaves out the messages; {REMEDY}"
            raise InputError(message, "messages")
        turns = [
            self._escaped(message, f"messages[{number}]", pause)
            for number, message in enumerate(plain_messages(messages))
        ]
        answer_start = ""
        if len(turns) > 1 and turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]:
            answer_start = turns.pop()["content"]
        definitions = [
            self.escaper.escape(self._abilities.definition(tool), pause) for tool in tools
        ]
        if definitions and not self._abilities.lists_tools:
            listed = "\n".join(compact(each["function"]) for each in definitions)
            place = 1 if turns[0]["role"] == "system" else 0
            notice = _TOOLS_NOTICE.format(tools=listed, example=self.form.example())
            turns.insert(place, turn("system", notice))
            definitions = []
        if self.form.one_call_a_turn:
            turns = _one_call_a_turn(turns)
        fitted = self._abilities.adapted(self._fitted(turns))
        if picture_slot and self._abilities.writes_slot(picture_slot):
            rendered = self._template.render(
                as_picture_parts(fitted), definitions, variables, pause
            )
            prompt = without_slots(rendered, picture_slot)
        else:
            prompt = self._template.render(fitted, definitions, variables, pause)
        if answer_start:
            prompt += self.markers.answer
        return prompt, answer_start

    def _escaped(self, message: Message, field: str, pause: Pause) -> Message:
        """The message with its calls in one form, and all of its text escaped."""
        others = {key: value for key, value in message.items() if key not in ("role", "content")}
        if "tool_calls" in others:  # first, since their arguments may be JSON within a string
            others["tool_calls"] = _parsed_calls(others["tool_calls"], f"{field}.tool_calls")
        if others.get("tool_call_id"):
            others["tool_call_id"] = _short_id(others["tool_call_id"])
        escaper = self._answer_escaper if message["role"] == "assistant" else self.escaper
        escaped = {key: self.escaper.escape(value, pause) for key, value in others.items()}
        return message | escaped | {"content": escaper.escape(message["content"], pause)}

    def _fitted(self, turns: list[Message]) -> list[Message]:
        """The turns in roles that the template shows, joined where it takes no such sequence."""
        fitted: list[Message] = []
        texts: list[list[str]] = []  # of the turns that each fitted one is made of
        unanswered: OrderedDict[str, str] = OrderedDict()  # the calls' names, by id
        for each in turns:
            previous = fitted[-1]["role"] if fitted else None
            is_first = previous is None or (previous == "system" and len(fitted) == 1)
            if each["role"] == "system":
                content = _BILLING_HEADER.sub("", each["content"])
                if each["content"] and not content:
                    continue
                is_shown = self._abilities.system if is_first else self._abilities.late_system
                each = turn("system" if is_shown else "user", content)
            elif each["role"] == "tool":
                each = self._result(each, unanswered)
            elif "tool_calls" in each:
                each = self._calling(each, unanswered)
            match previous, each["role"]:
                case "system", "system":
                    joins = is_first
                case "user", "user":
                    joins = not self._abilities.repeated_role
                case "tool", "user":
                    joins = not self._abilities.user_after_result
                case _:
                    joins = False
            if joins:
                texts[-1].append(each["content"])
            else:
                fitted.append(each)
                texts.append([each["content"]])
        return [
            each | {"content": "\n\n".join(parts)}
            for each, parts in zip(fitted, texts, strict=True)
        ]

    def _calling(self, message: Message, unanswered: dict[str, str]) -> Message:
        """A message with calls. If the template cannot show them, they are written in its text."""
        calls = message["tool_calls"]
        for call in calls:
            unanswered[call["id"]] = call["function"]["name"]
        if min(len(calls), 2) <= self._abilities.most_calls:
            return message
        spelled = self.form.spell([call["function"] for call in calls])
        return turn("assistant", "\n".join(filter(None, (message["content"], spelled))))

    def _result(self, message: Message, unanswered: dict[str, str]) -> Message:
        """A tool's result. One without an id answers the oldest call that is still open."""
        call_id = message.get("tool_call_id") or next(iter(unanswered), _short_id(None))
        name = unanswered.pop(call_id, "")
        if not self._abilities.results:
            return turn("user", f"The function {name or 'call'} returned:\n{message['content']}")
        before, after = self._abilities.result_tags
        content = f"{before}{message['content']}{after}"
        return {"name": name, **message, "content": content, "tool_call_id": call_id}


def _parsed_calls(given: Any, field: str) -> list[Message]:
    """Earlier calls as templates expect them: with a short id, and arguments as a mapping."""
    calls = []
    listed: list[Any] = given if isinstance(given, list) else [None]
    for number, call in enumerate(listed):
        function = call.get("function") if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise InputError(f"{field} must each have a function with a name", field)
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = loads_or_text(arguments)
        if not isinstance(arguments, Mapping):
            arguments = {"arguments": arguments}
        calls.append(
            {
                "id": _short_id(call.get("id") or (field, number)),
                "type": "function",
                "function": {"name": function["name"], "arguments": arguments},
            }
        )
    return calls


def _one_call_a_turn(turns: list[Message]) -> list[Message]:
    """Each call as a turn of its own, before its result, and with the reasoning that led to it."""
    split: list[Message] = []
    waiting: OrderedDict[int, Message] = OrderedDict()  # calls, by their places in the message
    places: defaultdict[str | None, deque[int]] = defaultdict(deque)  # of the calls with each id
    thought = ""  # goes with the first of the calls
    for each in [*turns, {"role": ""}]:
        if each["role"] == "tool" and waiting:
            named = places[each.get("tool_call_id") or None]
            while named and named[0] not in waiting:
                named.popleft()
            call = waiting.pop(named[0] if named else next(iter(waiting)))
            split += [turn("assistant", thought, tool_calls=[call]), each]
            thought = ""
            continue
        for call in waiting.values():  # These got no result.
            split.append(turn("assistant", thought, tool_calls=[call]))
            thought = ""
        waiting.clear()
        places.clear()
        if "tool_calls" in each:
            for place, call in enumerate(each["tool_calls"]):
                waiting[place] = call
                places[call["id"]].append(place)
            said = (each.get("reasoning_content"), each["content"])
            thought = "\n".join(text for text in said if text and isinstance(text, str))
        elif each["role"]:
            split.append(each)
    return split


def _short_id(given: Any) -> str:
    """An id of nine letters and digits, on which Mistral's templates insist."""
    return hashlib.sha256(repr(given).encode()).hexdigest()[:9]
