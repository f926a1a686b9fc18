"""Calls in JSON: arguments as an object, and an object that holds the name as well."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stretto.text.lark import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.tools.form import (
    ArgumentSyntax,
    Calls,
    ToolForm,
    Trigger,
    compact,
    json_arguments,
    loads_or_text,
)
from stretto.text.tools.tool import Signature

_USUAL_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True)
class JsonArguments(ArgumentSyntax):
    """Arguments as one JSON object."""

    name = "JSON"
    opening = "{"

    def parse(self, reader: Reader, calls: Calls, tool_name: str) -> Parsing[None]:
        yield from reader.space()
        yield from reader.json_value(calls.arguments)

    def grammar(self, lark: Lark, tool: Signature) -> str:
        return json_arguments(lark, tool)

    def spell(self, arguments: Mapping[str, Any]) -> str:
        return compact(arguments)


def read_call_object(
    reader: Reader, calls: Calls, name_key: str, arguments_key: str, *, known_only: bool
) -> Parsing[bool]:
    """Read `{"name": ..., "arguments": ...}`, in either order. Return whether it was a call.

    With `known_only`, an object that names no known tool is not a call.
    """
    if not (yield from reader.token("{")):
        return False
    argument_keys = (arguments_key, *_USUAL_ARGUMENT_KEYS)
    has_name = False
    unsent_arguments = ""  # which must wait if they come before the name
    while True:
        yield from reader.space()
        if not (yield from reader.sees('"')):
            break
        key = loads_or_text((yield from reader.json_text()))
        yield from reader.token(":")
        yield from reader.space()
        if key in argument_keys and has_name and (yield from reader.sees("{")):
            yield from reader.json_value(calls.arguments)
        else:
            text = yield from reader.json_text()
            value = loads_or_text(text)
            is_whole_string = text.endswith('"') and value != text
            if key in argument_keys:
                # Some models write the arguments as a string that holds JSON.
                unsent_arguments = value if isinstance(value, str) else text
            elif key == name_key and is_whole_string and not has_name:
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


@dataclass(frozen=True)
class BareJson(ToolForm):
    """A JSON object without any marker, as Llama writes. It is a call only if it names a tool."""

    arguments_key: str = "parameters"
    separator: str = "; "

    syntax = "JSON"
    openings = ("{", "<|python_tag|>")
    leads_answer = True

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept("<|python_tag|>")
        key = self.arguments_key
        while (yield from read_call_object(reader, calls, "name", key, known_only=True)):
            yield from reader.token(self.separator.strip() or ";")

    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        def call_of(tool: Signature) -> str:
            start = lark.around('{"name": ', compact(tool.name), f', "{self.arguments_key}": ')
            return f'{start} {json_arguments(lark, tool)} "}}"'

        call = lark.choice([call_of(tool) for tool in tools])
        return f"{call} ({lark.literal(self.separator)} {call})*" if parallel else call

    def triggers(self, names: Sequence[str]) -> list[Trigger]:
        # Any other JSON is an ordinary answer, so the grammar waits for the name of a tool.
        name = "|".join(re.escape(compact(each)) for each in names)
        start = r'\A\s*(?:<\|python_\w+\|>\s*)*\{\s*(?:"type":\s*"function",\s*)?"name":\s*'
        return [
            Trigger(rf"{start}({name}),\s+", r'{"name": \1, '),
            Trigger(f"{start}({name})", r'{"name": \1'),
        ]

    def spell(self, calls: Sequence[Mapping[str, Any]]) -> str:
        objects = ({"name": call["name"], self.arguments_key: call["arguments"]} for call in calls)
        return self.separator.join(map(compact, objects))
