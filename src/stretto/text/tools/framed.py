"""The general form of tool calls: markup around a name and its arguments, in some syntax."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stretto.text.lark import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.tools import markup
from stretto.text.tools.form import ArgumentSyntax, Calls, ToolForm, Trigger, compact
from stretto.text.tools.json_forms import JsonArguments, read_call_object
from stretto.text.tools.markup import NAME
from stretto.text.tools.tool import Signature

# The head of a call that is one JSON object. The groups are what stands before the object, the key
# of the name, and the key of the arguments.
CALL_OBJECT = re.compile(
    rf'([^{NAME}]*)\{{[^{{}}]*"(\w+)":\s*"{NAME}"[^{{}}]*"(\w+)":\s*', re.DOTALL
)


@dataclass(frozen=True, kw_only=True)
class FramedForm(ToolForm):
    """Calls that are written as `start head ARGUMENTS tail separator head ARGUMENTS tail end`."""

    start: str = ""
    head: str  # It holds the tool's name.
    arguments: ArgumentSyntax
    tail: str = ""
    separator: str | None = ""  # None if the template shows only one call in a turn
    end: str = ""
    trailing_space: str = ""  # which the model may write before it ends its turn
    # The first part of `start + head`, which no ordinary answer holds. Without one, a call is
    # known only by the name of a tool at the start of a message.
    opening: str = ""
    # What models write by mistake in place of the call's first words, each with those words.
    slips: tuple[tuple[str, str], ...] = ()

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.opening or self._lead, *(written for written, _ in self.slips))

    @property
    def markers(self) -> tuple[str, ...]:
        frame = (self.start + self.head, self.tail, self.separator or "", self.end)
        return (*frame, *self.arguments.markers)

    @property
    def leads_answer(self) -> bool:
        return not self.opening

    @property
    def _lead(self) -> str:
        """The markup before the name in the first call."""
        return self.start + self.head.partition(NAME)[0]

    @property
    def _after_name(self) -> str:
        """The first thing that follows the name, which shows that the name is complete."""
        return markup.atoms(self.head.partition(NAME)[2] + self.arguments.opening + "\n")[0]

    @property
    def _later_lead(self) -> str:
        """For a form without an opening: what leads to a call that follows a message of text."""
        separator = self.separator or ""
        is_message_break = separator.strip(" \n,;") or markup.MARKER.search(self._lead)
        return (separator + self._lead).lstrip() if is_message_break else ""

    def openings_in_text(self, names: Sequence[str]) -> Sequence[str]:
        if self.opening:
            return self.openings
        if not self._later_lead:
            return ()
        return [f"{self._later_lead}{name}{self._after_name}" for name in names]

    def triggers(self, names: Sequence[str]) -> list[Trigger]:
        if not self.opening:
            leads = [rf"\A\s*{re.escape(self._lead.lstrip())}"]
            if self._later_lead:
                leads.append(re.escape(self._later_lead))
            name = "|".join(map(re.escape, names))
            pattern = f"(?:{'|'.join(leads)})({name}){re.escape(self._after_name)}"
            return [Trigger(pattern, rf"{_as_is(self._lead)}\g<1>{_as_is(self._after_name)}")]
        spellings = [(self.opening, self.opening), *self.slips]
        triggers = [Trigger(re.escape(written), _as_is(proper)) for written, proper in spellings]
        gap = markup.leading_space(self._lead.removeprefix(self.opening))
        if gap:  # The token that ends the opening may carry the wrong white space, or none.
            pattern = rf"{re.escape(self.opening)}(?:\s+|(?=\S))"
            triggers.insert(0, Trigger(pattern, _as_is(self.opening + gap)))
        return triggers

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        if self.opening:
            for written, proper in self.slips:
                if written not in proper:
                    yield from reader.accept(written)
            has_call = yield from self._read_call(reader, calls, self.start, is_first=True)
        else:
            has_call = yield from reader.attempt(self._read_named_call(reader, calls))
        if not has_call:
            return
        while has_call:
            if self.end.strip() and (yield from markup.accept(reader, self.end)):
                return
            has_call = yield from reader.attempt(self._read_later_call(reader, calls))
        yield from markup.skim(reader, self.end)

    def _read_named_call(self, reader: Reader, calls: Calls) -> Parsing[bool]:
        """Read the first call of a form without an opening, if a tool's name comes next."""
        yield from markup.accept(reader, self.separator or "")
        yield from reader.space()
        for name in calls.tools:
            if (yield from reader.sees(f"{self._lead.lstrip()}{name}{self._after_name}")):
                return (yield from self._read_call(reader, calls, self.start, is_first=True))
        return False

    def _read_later_call(self, reader: Reader, calls: Calls) -> Parsing[bool]:
        yield from markup.accept(reader, self.separator or "")
        return (yield from self._read_call(reader, calls, "", is_first=False))

    def _read_call(
        self, reader: Reader, calls: Calls, start: str, *, is_first: bool
    ) -> Parsing[bool]:
        """Read one call. An opening has announced the first, so it may lack other markup."""
        as_object = self._as_object()
        lead, _, after_name = self.head.partition(NAME)
        if as_object:
            lead = as_object[1]
        first_text = markup.literals(start + lead)[0]
        if not (is_first or (yield from markup.accept(reader, first_text))):
            return False
        unread = start + lead if is_first else lead.removeprefix(first_text)
        has_lead = yield from markup.skim(reader, unread)

        if as_object:
            is_call = yield from read_call_object(
                reader, calls, as_object[2], as_object[3], known_only=self.leads_answer
            )
            if is_call:
                yield from markup.skim(reader, self.tail.partition("}")[2])
            return is_call

        if not has_lead:
            return False
        yield from reader.space()
        bracket = self.arguments.opening
        name = yield from markup.read_hole(reader, markup.literals(after_name)[0], bracket)
        is_complete = yield from reader.peek()
        is_announced = self.opening and (is_first or first_text.strip())
        if not (name and is_complete and (is_announced or name in calls.tools)):
            return False
        has_arguments = yield from markup.skim(reader, after_name)
        if bracket and not (has_arguments and after_name.strip()):
            yield from reader.space()
            has_arguments = yield from reader.sees(bracket)
        if not has_arguments:
            return False
        calls.begin(name)
        yield from self.arguments.parse(reader, calls, name)
        yield from markup.skim(reader, self.tail)
        return True

    def _as_object(self) -> re.Match[str] | None:
        is_json = isinstance(self.arguments, JsonArguments)
        return CALL_OBJECT.fullmatch(self.head) if is_json else None

    def _written_name(self, name: str) -> str:
        return compact(name)[1:-1] if self._as_object() else name

    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        lead, _, after_name = self.head.partition(NAME)

        def from_name(tool: Signature) -> str:
            name = self._written_name(tool.name)
            head = markup.rule(lark, NAME + after_name, name)
            arguments = self.arguments.grammar(lark, tool)
            return f"{head} {arguments} {markup.rule(lark, self.tail, name)}"

        call = lark.choice([from_name(tool) for tool in tools])
        expressions = [markup.rule(lark, self._lead), call]
        if parallel and self.separator is not None:
            expressions.append(f"({markup.rule(lark, self.separator + lead)} {call})*")
        expressions.append(markup.rule(lark, self.end))
        if self.trailing_space:
            expressions.append(f"({lark.literal(self.trailing_space)})?")
        return " ".join(expressions)

    def spell(self, calls: Sequence[Mapping[str, Any]]) -> str:
        written = []
        for index, call in enumerate(calls):
            name = self._written_name(call["name"])
            head = markup.filled(self.head, name, index)
            tail = markup.filled(self.tail, name, index)
            written.append(head + self.arguments.spell(call["arguments"]) + tail)
        separator = "\n" if self.separator is None else self.separator
        return self.start + separator.join(written) + self.end

    def example(self) -> str:
        if isinstance(self.arguments, JsonArguments):
            return self.spell([{"name": "NAME", "arguments": {}}]).replace("{}", "{...}")
        return super().example()

    @property
    def syntax(self) -> str:
        return self.arguments.name


def _as_is(text: str) -> str:
    """Escape text for a trigger's spelling, in which a backslash would refer to a group."""
    return text.replace("\\", r"\\")
