"""gpt-oss's form: an answer is a row of messages, each with a header that names its channel."""

import re
from collections.abc import Sequence

from stretto.text.grammar import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.tools.form import Calls, Tool, ToolForm

NEXT_MESSAGE, BODY, END = "<|start|>assistant", "<|message|>", "<|end|>"
ANALYSIS, FINAL = f"<|channel|>analysis{BODY}", f"<|channel|>final{BODY}"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def read_header(reader: Reader) -> Parsing[str | None]:
    """None if the text goes on without one, as it does after a prefilled start."""
    yield from reader.accept(NEXT_MESSAGE)
    if not ((yield from reader.sees("<|channel|>")) or (yield from reader.sees(" to="))):
        return None
    header = yield from reader.text_before(BODY)
    return header if (yield from reader.accept(BODY)) else ""


def read_call(header: str, reader: Reader, calls: Calls) -> Parsing[bool]:
    """False if the message is addressed to no tool."""
    if not (recipient := _RECIPIENT.search(header)):
        return False
    calls.begin(recipient[1])
    yield from reader.until([END], calls.arguments)
    return True


class Harmony(ToolForm):
    """A call ends the turn, so there is one at a time."""

    openings, markers = ("<|channel|>commentary to=functions.",), ("<|constrain|>",)
    one_call_a_turn = True

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from read_call((yield from read_header(reader)) or "", reader, calls)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        kinds = " | ".join(
            lark.literal(kind) for kind in (" <|constrain|>json", "<|constrain|>json", " json")
        )
        header = lark.rule(f"({kinds})? {lark.literal(BODY)}")
        each = (
            f"{lark.literal(t.name)} {header} {lark.json({'type': 'object', **t.parameters})}"
            for t in tools
        )
        return f"{lark.literal(self.openings[0])} {lark.rule(' | '.join(each))}"
