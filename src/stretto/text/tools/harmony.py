"""gpt-oss's form: an answer is a series of messages, each with a header that names its channel."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from stretto.text.lark import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.tools.form import Calls, ToolForm, Trigger, compact, json_arguments
from stretto.text.tools.tool import Signature

NEXT_MESSAGE = "<|start|>assistant"
BODY = "<|message|>"
END = "<|end|>"
ANALYSIS = f"<|channel|>analysis{BODY}"
FINAL = f"<|channel|>final{BODY}"

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def read_header(reader: Reader) -> Parsing[str | None]:
    """Read a message's header. Return None if it has none, as after a prefilled start."""
    yield from reader.accept(NEXT_MESSAGE)
    if not ((yield from reader.sees("<|channel|>")) or (yield from reader.sees(" to="))):
        return None
    header = yield from reader.text_before(BODY)
    is_complete = yield from reader.accept(BODY)
    return header if is_complete else ""


def read_call(header: str, reader: Reader, calls: Calls) -> Parsing[bool]:
    """Read a message's body as a call. Return False if the header addresses no tool."""
    recipient = _RECIPIENT.search(header)
    if not recipient:
        return False
    calls.begin(recipient[1])
    yield from reader.until([END], calls.arguments)
    return True


class Harmony(ToolForm):
    """A message that is addressed to a function. It ends the turn, so calls come one at a time."""

    syntax = "channels"
    openings = ("<|channel|>commentary to=functions.",)
    markers = ("<|constrain|>",)
    one_call_a_turn = True

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        header = yield from read_header(reader)
        yield from read_call(header or "", reader, calls)

    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        content_types = (" <|constrain|>json", "<|constrain|>json", " json", " <|constrain|> json")
        content_type = lark.choice([lark.literal(each) for each in content_types])
        channel = lark.literal("<|channel|>commentary")  # if the recipient came before it
        header = lark.rule(f"({channel})? {content_type}? {lark.literal(BODY)}")
        calls = [
            f"{lark.around('', tool.name, '')} {header} {json_arguments(lark, tool)}"
            for tool in tools
        ]
        return f"{lark.literal(self.openings[0])} {lark.choice(calls)}"

    def triggers(self, names: Sequence[str]) -> list[Trigger]:
        # The recipient may follow any channel, or come first in the header.
        before = rf"<\|channel\|>\w+|{re.escape(NEXT_MESSAGE)}|\A"
        return [Trigger(rf"(?:{before}) to=functions\.", self.openings[0])]

    def spell(self, calls: Sequence[Mapping[str, Any]]) -> str:
        return (END + NEXT_MESSAGE).join(
            f"{self.openings[0]}{call['name']} json{BODY}{compact(call['arguments'])}"
            for call in calls
        )
