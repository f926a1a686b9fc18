"""Calls whose arguments are JSON: Hermes and Qwen, Granite, Llama 3 and Mistral."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stretto.text.grammar import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.tools.form import Calls, Tool, ToolForm, compact, loads_or_text, repeated


def _read_call(reader: Reader, calls: Calls, *, known_only: bool = False) -> Parsing[bool]:
    """One {"name": ..., "arguments": ...}, in either order. False if it is something else."""
    named, early = False, ""
    if not (yield from reader.token("{")):
        return False
    while (yield from reader.space()) is not None and (yield from reader.sees('"')):
        key = loads_or_text((yield from reader.json_text()))
        yield from reader.token(":")
        yield from reader.space()
        if key in ("arguments", "parameters") and named and (yield from reader.sees("{")):
            yield from reader.json_value(calls.arguments)
        else:
            text = yield from reader.json_text()
            value = loads_or_text(text)
            if key in ("arguments", "parameters"):
                early = value if isinstance(value, str) else text
            elif key == "name" and not named and text.endswith('"') and value != text:
                if known_only and value not in calls.tools:
                    return False
                calls.begin(value)
                named = True
            if named:
                calls.arguments(early)
                early = ""
        yield from reader.token(",")
    yield from reader.token("}")
    return named


def _call_rule(lark: Lark, tools: Sequence[Tool], key: str = "arguments") -> str:
    def one(tool: Tool) -> str:
        start = lark.literal(f'{{"name": {compact(tool.name)}, "{key}": ')
        return f'{start} {lark.json({"type": "object", **tool.parameters})} "}}"'

    return lark.rule(" | ".join(map(one, tools)))


class Hermes(ToolForm):
    """Also the form for templates that know nothing of tools."""

    openings, markers = ("<tool_call>",), ("</tool_call>",)

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept("<tool_call>")
        yield from _read_call(reader, calls)
        yield from reader.token("</tool_call>")

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        opening, closing = lark.literal("<tool_call>\n"), lark.literal("\n</tool_call>")
        return repeated(
            f"{opening} {_call_rule(lark, tools)} {closing}", '"\\n"', parallel=parallel
        )


@dataclass(frozen=True)
class Listed(ToolForm):
    """One marker, and then a JSON array of calls."""

    openings: tuple[str, ...]

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        for opening in self.openings:
            yield from reader.accept(opening)
        yield from reader.token("[")
        while (yield from _read_call(reader, calls)) and (yield from reader.token(",")):
            pass
        yield from reader.token("]")

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        listed = repeated(_call_rule(lark, tools), '", "', parallel=parallel)
        return f'{lark.literal(self.openings[0])} "[" {listed} "]"'

    def spell(self, calls: Sequence[Mapping[str, Any]]) -> str:
        return self.openings[0] + compact(calls)


class Llama3(ToolForm):
    """A bare JSON object, which is a call only if it names one of the tools."""

    openings, leads_answer = ("{", "<|python_tag|>"), True

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept("<|python_tag|>")
        while (yield from _read_call(reader, calls, known_only=True)):
            yield from reader.token(";")

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return _call_rule(lark, tools, "parameters")  # Its template takes one call a turn.

    def spell(self, calls: Sequence[Mapping[str, Any]]) -> str:
        return "; ".join(compact({"name": c["name"], "parameters": c["arguments"]}) for c in calls)


@dataclass(frozen=True)
class MistralNamed(ToolForm):
    """[TOOL_CALLS]name[CALL_ID]id[ARGS]{...}; newer models leave out the id."""

    has_id: bool
    openings, markers = ("[TOOL_CALLS]",), ("[CALL_ID]", "[ARGS]")

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept("[TOOL_CALLS]")
        name = yield from reader.text_before("[CALL_ID]", "[ARGS]", "{")
        yield from reader.text_before("[ARGS]", "{")
        if (yield from reader.accept("[ARGS]")) or (yield from reader.sees("{")):
            calls.begin(name.strip())
            yield from reader.space()
            yield from reader.json_value(calls.arguments)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        middle = f"{lark.literal('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/ " * self.has_id + lark.literal(
            "[ARGS]"
        )
        each = (
            f"{lark.literal(t.name)} {middle} {lark.json({'type': 'object', **t.parameters})}"
            for t in tools
        )
        return repeated(
            f"{lark.literal('[TOOL_CALLS]')} {lark.rule(' | '.join(each))}", "", parallel=parallel
        )
