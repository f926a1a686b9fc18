"""An answer as it streams, split into reasoning, text and tool calls."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import groupby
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


class _Growing:
    """Text that is joined only when it is read, since adding to a string copies it."""

    def __init__(self, text: str = "") -> None:
        self._parts = [text] if text else []

    def __bool__(self) -> bool:
        return bool(self._parts)

    def __str__(self) -> str:
        self._parts[:] = filter(None, ["".join(self._parts)])
        return "".join(self._parts)

    def add(self, text: str) -> None:
        if text:
            self._parts.append(text)


class Call:
    def __init__(self, name: str) -> None:
        self.name, self.written, self.id = name, _Growing(), f"call_{secrets.token_hex(12)}"

    @property
    def arguments(self) -> str:
        return str(self.written)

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
        self.tools = {tool.name: tool for tool in tools}
        self._said = {Kind.REASONING: _Growing(), Kind.TEXT: _Growing()}
        self.calls: list[Call] = []
        self._reader, self._deltas = Reader(), list[Delta]()
        self._held = _Growing()  # white space that is dropped if a marker follows
        if markers and markers.answer:
            self._parser = self._parse_channels(is_reasoning)
        else:
            self._parser = self._parse(markers, is_reasoning, form)

    @property
    def reasoning(self) -> str:
        return str(self._said[Kind.REASONING])

    @property
    def text(self) -> str:
        return str(self._said[Kind.TEXT])

    def feed(self, text: str, *, last: bool = False) -> list[Delta]:
        self._reader.feed(text, last=last)
        next(self._parser, None)
        runs, self._deltas = groupby(self._deltas, lambda delta: (delta.kind, delta.call)), []
        return [Delta(kind, "".join(d.text for d in run), call) for (kind, call), run in runs]

    def begin(self, name: str) -> None:
        self._close_call()
        self._held, self._reader.consumed = _Growing(), None
        self.calls.append(Call(name))
        self._add(Kind.CALL, name)

    def arguments(self, json_text: str) -> None:
        self.calls[-1].written.add(json_text)
        self._add(Kind.ARGUMENTS, json_text)

    def _close_call(self) -> None:
        if self.calls and not self.calls[-1].written:
            self.arguments("{}")

    def _add(self, kind: Kind, text: str) -> None:
        if kind in self._said:
            self._said[kind].add(text)
        if text or kind is Kind.CALL:
            self._deltas.append(Delta(kind, text, len(self.calls) - 1))

    def _holding_space(self, kind: Kind) -> Emit:
        def emit(text: str) -> None:
            if body := text.rstrip():
                self._add(kind, f"{self._held}{body}")
                self._held = _Growing()
            self._held.add(text[len(body) :])

        return emit

    def _parse(
        self, markers: Markers | None, is_reasoning: bool, form: ToolForm | None
    ) -> Parsing[None]:
        reader = self._reader
        if markers:
            self._held.add((yield from reader.space()))
            if (yield from reader.accept(markers.opening)) or is_reasoning:
                yield from reader.space()
                self._held = _Growing()
                yield from reader.until(
                    list(filter(None, (markers.closing, markers.interruption))),
                    self._holding_space(Kind.REASONING),
                )
                yield from reader.token(markers.closing)
                yield from reader.space()
                self._held = _Growing()
        if form:
            yield from self._parse_calls(form)
        self._add(Kind.TEXT, "" if self.calls else str(self._held))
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
