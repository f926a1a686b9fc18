"""Forms that put each argument between tags: Qwen's XML, Laguna's pairs and DeepSeek's DSML."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stretto.text.lark import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.schemas.shapes import ANY, Shape
from stretto.text.tools import unquoted
from stretto.text.tools.form import (
    TOOL_CALL_TRIGGERS,
    Calls,
    ToolForm,
    Trigger,
    compact,
    members_of,
    repeated,
)
from stretto.text.tools.tool import Signature


class _ObjectWriter:
    """Writes the brackets, commas and keys of a call's arguments as JSON, around their values."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._is_empty = True

    def key(self, name: str) -> None:
        separator = "{" if self._is_empty else ", "
        self._calls.arguments(f"{separator}{compact(name)}: ")
        self._is_empty = False

    def close(self) -> None:
        self._calls.arguments("{}" if self._is_empty else "}")


def _arguments(lark: Lark, tool: Signature, member: Callable[[str | None, Shape], str]) -> str:
    return lark.choice([members_of(lark, option, member) for option in tool.options])


class QwenXml(ToolForm):
    """`<function=name>`, and then `<parameter=key>` and a value for each argument."""

    openings = ("<tool_call>", "<function=")
    markers = ("</tool_call>",)

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept("<tool_call>")  # Models sometimes forget it.
        if not (yield from reader.token("<function=")):
            return
        name = yield from reader.text_before(">")
        if not (yield from reader.accept(">")):
            return
        calls.begin(name)
        writer = _ObjectWriter(calls)
        while (yield from reader.token("<parameter=")):
            key = yield from reader.text_before(">")
            yield from reader.accept(">")
            yield from reader.accept("\n")
            writer.key(key)
            shape = unquoted.argument_shape(calls, name, key)
            yield from unquoted.read_value(reader, ("\n</parameter>", "</parameter>"), shape, calls)
            yield from reader.token("</parameter>")
        writer.close()
        yield from reader.token("</function>")
        yield from reader.token("</tool_call>")

    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        def member(name: str | None, shape: Shape) -> str:
            if name is None:
                key = r'"<parameter=" /[^>\n]+/ ">\n"'
            else:
                key = lark.around("<parameter=", name, ">\n")
            value = unquoted.value_rule(lark, shape, "\n</parameter>\n")
            return f"{key} {value}"

        def function(tool: Signature) -> str:
            start = lark.around("<function=", tool.name, ">\n")
            return f"{start} {_arguments(lark, tool, member)}"

        opening = lark.literal("<tool_call>\n")
        closing = lark.literal("</function>\n</tool_call>")
        call = f"{opening} {lark.choice([function(tool) for tool in tools])} {closing}"
        return repeated(call, lark.literal("\n"), parallel=parallel)

    def triggers(self, names: Sequence[str]) -> list[Trigger]:
        return [*TOOL_CALL_TRIGGERS, Trigger("<function=", "<tool_call>\n<function=")]


@dataclass(frozen=True)
class KeysAndValues(ToolForm):
    """The tool's name, and then each key and each value between tags of its own."""

    gap: str  # the white space after the name, a key or a value
    openings = ("<tool_call>",)
    markers = ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept("<tool_call>")
        yield from reader.space()
        name = (yield from reader.text_before("\n", "<")).strip()
        if not (name and (yield from reader.peek())):
            return
        calls.begin(name)
        writer = _ObjectWriter(calls)
        while (yield from reader.token("<arg_key>")):
            key = (yield from reader.text_before("</arg_key>")).strip()
            yield from reader.accept("</arg_key>")
            yield from reader.token("<arg_value>")
            writer.key(key)
            shape = unquoted.argument_shape(calls, name, key)
            yield from unquoted.read_value(reader, ["</arg_value>"], shape, calls)
            yield from reader.accept("</arg_value>")
        writer.close()
        yield from reader.token("</tool_call>")

    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        gap = lark.literal(self.gap)
        after_key = f"</arg_key>{self.gap}<arg_value>"

        def member(name: str | None, shape: Shape) -> str:
            if name is None:
                key = rf"{lark.literal('<arg_key>')} /[^<\n]+/ {lark.literal(after_key)}"
            else:
                key = lark.around("<arg_key>", name, after_key)
            return f"{key} {unquoted.value_rule(lark, shape, '</arg_value>')} {gap}"

        functions = [
            f"{lark.around('', tool.name, self.gap)} {_arguments(lark, tool, member)}"
            for tool in tools
        ]
        opening = lark.literal("<tool_call>")
        closing = lark.literal("</tool_call>")
        return repeated(f"{opening} {lark.choice(functions)} {closing}", gap, parallel=parallel)


class Dsml(ToolForm):
    """DeepSeek's markup: one block of calls, in which each value says whether it is a string."""

    MARK = "\uff5cDSML\uff5c"
    openings = (f"<{MARK}tool_calls>",)
    markers = (MARK,)
    _INVOKE = f'<{MARK}invoke name="'
    _PARAMETER = f'<{MARK}parameter name="'
    _AFTER_KEY = '" string="'
    _VALUE_END = f"</{MARK}parameter>"
    _CALL_END = f"</{MARK}invoke>"
    _END = f"</{MARK}tool_calls>"

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept(self.openings[0])
        while (yield from reader.token(self._INVOKE)):
            name = yield from reader.text_before('">')
            if not (yield from reader.accept('">')):
                return
            calls.begin(name)
            writer = _ObjectWriter(calls)
            while (yield from reader.token(self._PARAMETER)):
                attributes = yield from reader.text_before('">')
                yield from reader.accept('">')
                key, _, string_flag = attributes.partition(self._AFTER_KEY)
                writer.key(key)
                if string_flag == "false":
                    yield from unquoted.read_value(reader, [self._VALUE_END], ANY, calls)
                else:
                    yield from unquoted.stream_string(reader, [self._VALUE_END], calls)
                yield from reader.accept(self._VALUE_END)
            writer.close()
            yield from reader.token(self._CALL_END)
        yield from reader.token(self._END)

    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        newline = lark.literal("\n")

        def value(shape: Shape) -> str:
            rules_by_flag = {
                'true">': unquoted.string_rules(lark, shape, self._VALUE_END),
                'false">': unquoted.json_rules(lark, shape, self._VALUE_END),
            }
            flagged = [
                f"{lark.literal(flag)} {lark.choice(rules)}"
                for flag, rules in rules_by_flag.items()
                if rules
            ]
            return lark.choice(flagged)

        def member(name: str | None, shape: Shape) -> str:
            if name is None:
                key = rf'{lark.literal(self._PARAMETER)} /[^"\n]+/ {lark.literal(self._AFTER_KEY)}'
            else:
                key = lark.around(self._PARAMETER, name, self._AFTER_KEY)
            return f"{key} {value(shape)} {newline}"

        def function(tool: Signature) -> str:
            start = lark.around("", tool.name, '">\n')
            # The template writes an empty line for a call without arguments.
            may_be_empty = any(not option.required for option in tool.options)
            empty_line = f" | {newline}" if may_be_empty else ""
            return f"{start} ({_arguments(lark, tool, member)}{empty_line})"

        functions = lark.choice([function(tool) for tool in tools])
        call = f"{lark.literal(self._INVOKE)} {functions} {lark.literal(self._CALL_END)} {newline}"
        calls = repeated(call, "", parallel=parallel)
        return f"{lark.literal(self.openings[0])} {newline} {calls} {lark.literal(self._END)}"
