"""Splitting an answer, as it streams, into reasoning, text and tool calls."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import groupby
from typing import Any

from stretto.text.reader import Emit, Parsing, Reader
from stretto.text.tools import harmony
from stretto.text.tools.form import ToolForm, loads_or_text
from stretto.text.tools.tool import Tool


@dataclass(frozen=True)
class Markers:
    """The strings that enclose a model's reasoning."""

    opening: str
    closing: str
    interruption: str = ""  # the start of a call, which also ends it, as models forget to close it
    answer: str = ""  # the header of the answer itself, for a model that writes in channels

    @property
    def spelled(self) -> list[str]:
        """The markers whose control tokens the parser must see as text."""
        return [self.opening, self.closing, self.answer]

    def has_begun_answer(self, prompt: str) -> bool:
        """Tell whether the prompt's last message already has the answer's header."""
        last_message = prompt.rpartition(harmony.NEXT_MESSAGE)[2]
        return bool(self.answer) and self.answer in last_message


CHANNELS = Markers(harmony.ANALYSIS, harmony.END + harmony.NEXT_MESSAGE, answer=harmony.FINAL)


class Kind(Enum):
    """The part of a reply that a delta belongs to."""

    REASONING = auto()
    TEXT = auto()
    CALL = auto()  # The start of a tool call. Its text is the tool's name.
    ARGUMENTS = auto()  # a piece of the latest call's arguments, as JSON


@dataclass(frozen=True)
class Delta:
    """A piece that has been added to a reply."""

    kind: Kind
    text: str
    call: int = -1  # the index of the reply's latest call, or -1 before the first


class _TextBuffer:
    """Text that is joined only when it is read, since adding to a string copies it."""

    def __init__(self) -> None:
        self._parts: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._parts)

    def __str__(self) -> str:
        text = "".join(self._parts)
        self._parts = [text] if text else []
        return text

    def add(self, text: str) -> None:
        if text:
            self._parts.append(text)


class Call:
    """One tool call, whose arguments grow as the model writes them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.id = f"call_{secrets.token_hex(12)}"
        self.written = _TextBuffer()

    @property
    def arguments(self) -> str:
        """The arguments so far, as JSON text."""
        return str(self.written)

    @property
    def is_whole(self) -> bool:
        """Whether the arguments are a complete JSON object."""
        return isinstance(loads_or_text(self.arguments), dict)

    @property
    def parsed(self) -> dict[str, Any]:
        """The arguments as a dict, which is empty if they were cut short."""
        value = loads_or_text(self.arguments)
        return value if isinstance(value, dict) else {}


class Reply:
    """Parses one answer. It returns deltas as it is fed, and keeps the whole.

    Text that starts like a tool call but turns out not to be one stays text.
    """

    def __init__(
        self,
        markers: Markers | None = None,
        is_reasoning: bool = False,
        form: ToolForm | None = None,
        tools: Sequence[Tool] = (),
    ) -> None:
        """`is_reasoning` says that the prompt has already opened the reasoning."""
        self.tools = {tool.name: tool for tool in tools}
        self._texts = {Kind.REASONING: _TextBuffer(), Kind.TEXT: _TextBuffer()}
        self.calls: list[Call] = []
        self._reader = Reader()
        self._deltas: list[Delta] = []  # since the last `feed`
        self._held_space = _TextBuffer()  # white space that is dropped if a marker follows
        if markers and markers.answer:
            self._parser = self._parse_channels(is_reasoning)
        else:
            self._parser = self._parse(markers, is_reasoning, form)

    @property
    def reasoning(self) -> str:
        return str(self._texts[Kind.REASONING])

    @property
    def text(self) -> str:
        return str(self._texts[Kind.TEXT])

    def feed(self, text: str, *, last: bool = False) -> list[Delta]:
        """Parse the next piece of the answer. Neighbouring deltas of one kind are joined."""
        self._reader.feed(text, last=last)
        next(self._parser, None)
        runs = groupby(self._deltas, lambda delta: (delta.kind, delta.call))
        self._deltas = []
        return [Delta(kind, "".join(d.text for d in run), call) for (kind, call), run in runs]

    def begin(self, name: str) -> None:
        """Start a call. A form's parser calls this."""
        self._close_call()
        self._held_space = _TextBuffer()
        self._reader.consumed = None  # What was read belongs to the call, and is not text.
        self.calls.append(Call(name))
        self._add(Kind.CALL, name)

    def arguments(self, json_text: str) -> None:
        """Add to the latest call's arguments. A form's parser calls this."""
        self.calls[-1].written.add(json_text)
        self._add(Kind.ARGUMENTS, json_text)

    def _close_call(self) -> None:
        """Give the latest call an empty object, if the model wrote no arguments."""
        if self.calls and not self.calls[-1].written:
            self.arguments("{}")

    def _add(self, kind: Kind, text: str) -> None:
        if kind in self._texts:
            self._texts[kind].add(text)
        if text or kind is Kind.CALL:
            self._deltas.append(Delta(kind, text, len(self.calls) - 1))

    def _holding_space(self, kind: Kind) -> Emit:
        """Make an emitter that holds back white space until more text follows it."""

        def emit(text: str) -> None:
            body = text.rstrip()
            if body:
                self._add(kind, f"{self._held_space}{body}")
                self._held_space = _TextBuffer()
            self._held_space.add(text[len(body) :])

        return emit

    def _parse(
        self, markers: Markers | None, is_reasoning: bool, form: ToolForm | None
    ) -> Parsing[None]:
        """Parse any reasoning, and then text with calls in it."""
        if markers:
            yield from self._parse_reasoning(markers, is_reasoning)
        if form:
            yield from self._parse_calls(form)
        if not self.calls:
            self._add(Kind.TEXT, str(self._held_space))
        yield from self._reader.until([], partial(self._add, Kind.TEXT))

    def _parse_reasoning(self, markers: Markers, is_reasoning: bool) -> Parsing[None]:
        """Parse the reasoning, if there is any, and drop the white space around it."""
        reader = self._reader
        self._held_space.add((yield from reader.space()))
        has_opened = yield from reader.accept(markers.opening)
        if not (has_opened or is_reasoning):
            return
        yield from reader.space()
        self._held_space = _TextBuffer()
        endings = [marker for marker in (markers.closing, markers.interruption) if marker]
        yield from reader.until(endings, self._holding_space(Kind.REASONING))
        yield from reader.token(markers.closing)
        yield from reader.space()
        self._held_space = _TextBuffer()

    def _parse_channels(self, is_reasoning: bool) -> Parsing[None]:
        """Parse gpt-oss's messages, each of which is reasoning, text or a call."""
        reader = self._reader
        header = harmony.ANALYSIS if is_reasoning else (yield from harmony.read_header(reader))
        while True:
            header = header or ""
            if self.tools and (yield from harmony.read_call(header, reader, self)):
                self._close_call()
            else:
                is_for_user = "<|channel|>analysis" not in header and "to=" not in header
                kind = Kind.TEXT if is_for_user else Kind.REASONING
                yield from reader.until([harmony.END], partial(self._add, kind))
            if not (yield from reader.accept(harmony.END)):
                return
            header = yield from harmony.read_header(reader)

    def _parse_calls(self, form: ToolForm) -> Parsing[None]:
        """Parse text and calls, until no further call can come."""
        reader = self._reader
        emit = self._holding_space(Kind.TEXT)
        while True:
            if form.leads_answer:
                emit((yield from reader.space()))
            elif not (yield from reader.until(form.openings, emit)):
                return
            reader.consumed = []
            yield from form.parse(reader, self)
            self._close_call()
            emit("".join(reader.consumed or ()))  # It is None if a call began.
            reader.consumed = None
            if form.leads_answer:
                return
