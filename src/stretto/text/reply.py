"""Splitting an answer, as it streams, into reasoning, text and tool calls."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from itertools import groupby
from typing import Any

from stretto.text.reader import Emit, Parsing, Reader
from stretto.text.tools import harmony
from stretto.text.tools.form import ToolForm, loads_or_text
from stretto.text.tools.markup import MARKER
from stretto.text.tools.tool import Tool


@dataclass(frozen=True)
class Markers:
    """The strings that enclose a model's reasoning, and for some models the answer's text."""

    opening: str
    closing: str
    interruption: str = ""  # the start of a call, which also ends it, as models forget to close it
    answer: str = ""  # the header of the answer itself, for a model that writes in channels
    text_opening: str = ""  # These two wrap the answer's text, and are no part of it.
    text_closing: str = ""
    aside_opening: str = ""  # in place of `text_opening`, for text that calls will follow
    wraps_always: bool = True  # If not, the text is wrapped only after reasoning.
    space_before_closing: str = ""  # the white space that the model writes around `closing`
    space_after_closing: str = ""

    @property
    def spaced_closing(self) -> str:
        """The end of the reasoning as the model knows it. It may overlook a bare marker."""
        return f"{self.space_before_closing}{self.closing}{self.space_after_closing}"

    @property
    def header(self) -> str:
        """What the model writes before the text of every answer."""
        return self.answer or (self.text_opening if self.wraps_always else "")

    @property
    def is_inline(self) -> bool:
        """Whether the reasoning has markers of its own, rather than being a separate message."""
        return bool(MARKER.fullmatch(self.closing))

    def without_reasoning(self) -> "Markers | None":
        """Keep only the wrapper of the text, if there is one."""
        is_wrapped = self.wraps_always and (self.text_opening or self.text_closing)
        return replace(self, opening="", closing="", interruption="") if is_wrapped else None

    @property
    def spelled(self) -> list[str]:
        """The markers whose control tokens the parser must see as text."""
        wrappers = (self.text_opening, self.text_closing, self.aside_opening)
        return [self.opening, self.closing, self.answer, *wrappers]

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
        has_reasoned = False
        if markers and markers.opening:
            has_reasoned = yield from self._parse_reasoning(markers, is_reasoning)
        dropped: list[str] = []
        if markers:
            dropped = yield from self._parse_text_opening(markers, has_reasoned)
        if form or dropped:
            yield from self._parse_text(form, dropped)
        if not self.calls:
            self._add(Kind.TEXT, str(self._held_space))
        yield from self._reader.until([], partial(self._add, Kind.TEXT))

    def _parse_reasoning(self, markers: Markers, is_reasoning: bool) -> Parsing[bool]:
        """Parse the reasoning, drop the white space around it, and tell whether there was any."""
        reader = self._reader
        self._held_space.add((yield from reader.space()))
        has_opened = yield from reader.accept(markers.opening)
        if not (has_opened or is_reasoning):
            # Some models say that they skip the reasoning by writing only its closing marker.
            if markers.closing.startswith("</") and (yield from reader.accept(markers.closing)):
                yield from self._drop_space()
            return False
        yield from self._drop_space()
        endings = [marker for marker in (markers.closing, markers.interruption) if marker]
        yield from reader.until(endings, self._holding_space(Kind.REASONING))
        yield from reader.token(markers.closing)
        yield from self._drop_space()
        return True

    def _drop_space(self) -> Parsing[None]:
        yield from self._reader.space()
        self._held_space = _TextBuffer()

    def _parse_text_opening(self, markers: Markers, has_reasoned: bool) -> Parsing[list[str]]:
        """Read the marker before the text, and list the markers to drop from the rest."""
        if not (markers.wraps_always or has_reasoned):
            return []
        dropped = [markers.text_closing]
        if markers.text_opening:
            self._held_space.add((yield from self._reader.space()))
            is_opened = yield from self._reader.accept(markers.text_opening.lstrip())
            if markers.aside_opening and not is_opened:
                is_opened = yield from self._reader.accept(markers.aside_opening.lstrip())
            if is_opened:
                self._held_space = _TextBuffer()
            elif not markers.wraps_always:
                return []
            if not markers.is_inline:  # What ends a message of reasoning ends one of text too.
                dropped += [markers.closing + markers.text_opening, markers.closing]
        return [marker for marker in dropped if MARKER.search(marker)]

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

    def _parse_text(self, form: ToolForm | None, dropped: Sequence[str]) -> Parsing[None]:
        """Parse text and calls, and leave out the `dropped` markers."""
        reader = self._reader
        emit = self._holding_space(Kind.TEXT)
        if form and form.leads_answer:
            emit((yield from reader.space()))
            yield from self._parse_calls(form, emit)
        openings = form.openings_in_text(list(self.tools)) if form else ()
        while marker := (yield from reader.until([*openings, *dropped], emit)):
            if form and marker in openings:
                if not (yield from self._parse_calls(form, emit)):
                    emit((yield from reader.character()))
            else:
                yield from reader.accept(marker)
                self._held_space = _TextBuffer()
                if form and form.leads_answer:  # A new message may begin here.
                    yield from self._parse_calls(form, emit)

    def _parse_calls(self, form: ToolForm, emit: Emit) -> Parsing[bool]:
        """Parse calls, or emit what only began like one. Tell whether anything was read."""
        reader = self._reader
        reader.consumed = []
        yield from form.parse(reader, self)
        self._close_call()
        has_call = reader.consumed is None
        text = "".join(reader.consumed or ())
        reader.consumed = None
        emit(text)
        return has_call or bool(text)
