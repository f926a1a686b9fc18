"""Forms whose arguments are JSON: those of Hermes and Qwen, Granite, Llama 3 and Mistral."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stretto.text.lark import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.tools.form import (
    TOOL_CALL_TRIGGERS,
    Calls,
    ToolForm,
    Trigger,
    compact,
    json_arguments,
    loads_or_text,
    repeated,
)
from stretto.text.tools.tool import Signature

_ARGUMENT_KEYS = ("arguments", "parameters")


def _read_call(reader: Reader, calls: Calls, *, known_only: bool = False) -> Parsing[bool]:
    """Read `{"name": ..., "arguments": ...}`, in either order. Return whether it was a call.

    With `known_only`, an object that names no known tool is not a call.
    """
    if not (yield from reader.token("{")):
        return False
    has_name = False
    unsent_arguments = ""  # which must wait if they come before the name
    while True:
        yield from reader.space()
        if not (yield from reader.sees('"')):
            break
        key = loads_or_text((yield from reader.json_text()))
        yield from reader.token(":")
        yield from reader.space()
        if key in _ARGUMENT_KEYS and has_name and (yield from reader.sees("{")):
            yield from reader.json_value(calls.arguments)
        else:
            text = yield from reader.json_text()
            value = loads_or_text(text)
            is_whole_string = text.endswith('"') and value != text
            if key in _ARGUMENT_KEYS:
                # Some models write the arguments as a string that holds JSON.
                unsent_arguments = value if isinstance(value, str) else text
            elif key == "name" and is_whole_string and not has_name:
                if known_only and value not in calls.tools:
                    return False
                calls.begin(value)
                has_name = True
            if has_name:
                calls.arguments(unsent_arguments)
                unsent_arguments = ""
        yield from reader.token(",")
    yield from reader.token("}")
    return has_name


def _call_rule(lark: Lark, tools: Sequence[Signature], key: str = "arguments") -> str:
    """Write an expression for an object with a tool's name, and its arguments under `key`."""

    def call(tool: Signature) -> str:
        start = lark.around('{"name": ', compact(tool.name), f', "{key}": ')
        return f'{start} {json_arguments(lark, tool)} "}}"'

    return lark.choice([call(tool) for tool in tools])


class Hermes(ToolForm):
    """A JSON object between tags. It is also the form for templates that know nothing of tools."""

    openings = ("<tool_call>",)
    markers = ("</tool_call>",)

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept("<tool_call>")
        yield from _read_call(reader, calls)
        yield from reader.token("</tool_call>")

    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        opening = lark.literal("<tool_call>\n")
        closing = lark.literal("\n</tool_call>")
        call = f"{opening} {_call_rule(lark, tools)} {closing}"
        return repeated(call, lark.literal("\n"), parallel=parallel)

    def triggers(self, names: Sequence[str]) -> list[Trigger]:
        return list(TOOL_CALL_TRIGGERS)


@dataclass(frozen=True)
class Listed(ToolForm):
    """One marker, and then a JSON array of calls."""

    openings: tuple[str, ...]

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        for opening in self.openings:
            yield from reader.accept(opening)
        yield from reader.token("[")
        while (yield from _read_call(reader, calls)):
            if not (yield from reader.token(",")):
                break
        yield from reader.token("]")

    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        listed = repeated(_call_rule(lark, tools), '", "', parallel=parallel)
        return f'{lark.literal(self.openings[0])} "[" {listed} "]"'

    def spell(self, calls: Sequence[Mapping[str, Any]]) -> str:
        return self.openings[0] + compact(calls)


class Llama3(ToolForm):
    """A bare JSON object, which is a call only if it names one of the tools."""

    openings = ("{", "<|python_tag|>")
    leads_answer = True

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept("<|python_tag|>")
        while (yield from _read_call(reader, calls, known_only=True)):
            yield from reader.token(";")

    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        return repeated(_call_rule(lark, tools, "parameters"), '"; "', parallel=parallel)

    def triggers(self, names: Sequence[str]) -> list[Trigger]:
        # Any other JSON is an ordinary answer, so the grammar waits for the name of a tool.
        name = "|".join(re.escape(compact(each)) for each in names)
        start = r'\A\s*(?:<\|python_tag\|>\s*)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*'
        return [
            Trigger(rf"{start}({name}),\s+", r'{"name": \1, '),
            Trigger(f"{start}({name})", r'{"name": \1'),
        ]

    def spell(self, calls: Sequence[Mapping[str, Any]]) -> str:
        objects = ({"name": call["name"], "parameters": call["arguments"]} for call in calls)
        return "; ".join(map(compact, objects))


@dataclass(frozen=True)
class MistralNamed(ToolForm):
    """`[TOOL_CALLS]name[CALL_ID]id[ARGS]{...}`. Newer models leave out the id."""

    has_id: bool
    openings = ("[TOOL_CALLS]",)
    markers = ("[CALL_ID]", "[ARGS]")

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept("[TOOL_CALLS]")
        name = yield from reader.text_before("[CALL_ID]", "[ARGS]", "{")
        yield from reader.text_before("[ARGS]", "{")
        if (yield from reader.accept("[ARGS]")) or (yield from reader.sees("{")):
            calls.begin(name.strip())
            yield from reader.space()
            yield from reader.json_value(calls.arguments)

    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        after_name = lark.literal("[ARGS]")
        if self.has_id:
            after_name = f"{lark.literal('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/ {after_name}"
        calls = [
            f"{lark.around('', tool.name, '')} {after_name} {json_arguments(lark, tool)}"
            for tool in tools
        ]
        call = f"{lark.literal('[TOOL_CALLS]')} {lark.choice(calls)}"
        return repeated(call, "", parallel=parallel)
