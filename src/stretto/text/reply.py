"""An answer as it streams, split into reasoning, text and tool calls."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

from stretto.text.reader import Emit, Parsing, Reader
from stretto.text.tools import harmony
from stretto.text.tools.form import Tool, ToolForm, loads_or_text


@dataclass(frozen=True)
class Markers:
    """What encloses a model's reasoning."""

    opening: str
    closing: str
    interruption: str = ""  # a call that also ends it, since models forget to close it first
    answer: str = ""  # the header of the answer itself, for a model that writes in channels

    @property
    def spelled(self) -> list[str]:
        return [self.opening, self.closing, self.answer]

    def has_begun_answer(self, prompt: str) -> bool:
        return bool(self.answer) and self.answer in prompt.rpartition(harmony.NEXT_MESSAGE)[2]


CHANNELS = Markers(harmony.ANALYSIS, harmony.END + harmony.NEXT_MESSAGE, answer=harmony.FINAL)


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()  # its text is the tool's name
    ARGUMENTS = auto()  # of the latest call, as JSON


@dataclass(frozen=True)
class Delta:
    kind: Kind
    text: str
    call: int = -1  # its number in the reply


@dataclass
class Call:
    name: str
    arguments: str = ""
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")

    @property
    def is_whole(self) -> bool:
        return isinstance(loads_or_text(self.arguments), dict)

    @property
    def parsed(self) -> dict[str, Any]:
        """Empty if the arguments were cut short."""
        value = loads_or_text(self.arguments)
        return value if isinstance(value, dict) else {}


class Reply:
    """Feed it text; it returns deltas and gathers the whole. What is no call stays text."""

    def __init__(
        self,
        markers: Markers | None = None,
        is_reasoning: bool = False,
        form: ToolForm | None = None,
        tools: Sequence[Tool] = (),
    ) -> None:
        self.reasoning, self.text, self.tools = "", "", {tool.name: tool for tool in tools}
        self.calls: list[Call] = []
        self._reader, self._deltas = Reader(), list[Delta]()
        self._held = ""  # white space that is dropped if a marker follows
        if markers and markers.answer:
            self._parser = self._parse_channels(is_reasoning)
        else:
            self._parser = self._parse(markers, is_reasoning, form)

    def feed(self, text: str, *, last: bool = False) -> list[Delta]:
        self._reader.feed(text, last=last)
        next(self._parser, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def begin(self, name: str) -> None:
        self._close_call()
        self._held, self._reader.consumed = "", None
        self.calls.append(Call(name))
        self._add(Kind.CALL, name)

    def arguments(self, json_text: str) -> None:
        self.calls[-1].arguments += json_text
        self._add(Kind.ARGUMENTS, json_text)

    def _close_call(self) -> None:
        if self.calls and not self.calls[-1].arguments:
            self.arguments("{}")

    def _add(self, kind: Kind, text: str) -> None:
        self.reasoning += text * (kind is Kind.REASONING)
        self.text += text * (kind is Kind.TEXT)
        if kind is not Kind.CALL and self._deltas and self._deltas[-1].kind is kind:
            text = self._deltas.pop().text + text
        if text or kind is Kind.CALL:
            self._deltas.append(Delta(kind, text, len(self.calls) - 1))

    def _holding_space(self, kind: Kind) -> Emit:
        def emit(text: str) -> None:
            if body := text.rstrip():
                self._add(kind, self._held + body)
                self._held = ""
            self._held += text[len(body) :]

        return emit

    def _parse(
        self, markers: Markers | None, is_reasoning: bool, form: ToolForm | None
    ) -> Parsing[None]:
        reader = self._reader
        if markers:
            self._held = yield from reader.space()
            if (yield from reader.accept(markers.opening)) or is_reasoning:
                yield from reader.space()
                self._held = ""
                yield from reader.until(
                    list(filter(None, (markers.closing, markers.interruption))),
                    self._holding_space(Kind.REASONING),
                )
                yield from reader.token(markers.closing)
                yield from reader.space()
                self._held = ""
        if form:
            yield from self._parse_calls(form)
        self._add(Kind.TEXT, "" if self.calls else self._held)
        yield from reader.until([], lambda text: self._add(Kind.TEXT, text))

    def _parse_channels(self, is_reasoning: bool) -> Parsing[None]:
        reader = self._reader
        header = harmony.ANALYSIS if is_reasoning else (yield from harmony.read_header(reader))
        while True:
            if self.tools and (yield from harmony.read_call(header or "", reader, self)):
                self._close_call()
            else:
                is_aside = "<|channel|>analysis" in (header or "") or "to=" in (header or "")
                kind = Kind.REASONING if is_aside else Kind.TEXT
                yield from reader.until([harmony.END], partial(self._add, kind))
            if not (yield from reader.accept(harmony.END)):
                return
            header = yield from harmony.read_header(reader)

    def _parse_calls(self, form: ToolForm) -> Parsing[None]:
        reader, emit = self._reader, self._holding_space(Kind.TEXT)
        while True:
            if form.leads_answer:
                emit((yield from reader.space()))
            elif not (yield from reader.until(form.openings, emit)):
                return
            reader.consumed = []
            yield from form.parse(reader, self)
            self._close_call()
            emit("".join(reader.consumed or ()))  # Beginning a call has cleared it.
            reader.consumed = None
            if form.leads_answer:
                return
