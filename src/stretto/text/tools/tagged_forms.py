"""Calls whose strings stand unquoted between markers: Qwen's, Laguna's, DeepSeek's and Gemma's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stretto.base.errors import InputError
from stretto.text.grammar import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.tools.form import Calls, Tool, ToolForm, compact, loads_or_text, repeated

_MAX_DEPTH, _MAX_SCHEMA_DEPTH = 32, 12
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _stream_string(reader: Reader, endings: Sequence[str], calls: Calls) -> Parsing[None]:
    calls.arguments('"')
    yield from reader.until(endings, lambda text: calls.arguments(compact(text)[1:-1]))
    calls.arguments('"')


def _choices(schema: Any) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def _alternatives(tool: Tool, schema: Any) -> list[Any]:
    """The simpler schemas that this one is a choice of, or a reference to."""
    if isinstance(kinds := schema.get("type"), list):
        return [schema | {"type": kind} for kind in kinds]
    if isinstance(reference := schema.get("$ref"), str):
        found: Any = tool.parameters
        for key in reference.split("/")[1:]:
            found = found.get(key) if isinstance(found, dict) else None
        return [found]
    options = schema.get("anyOf") or schema.get("oneOf")
    return options if isinstance(options, list) else []


def _is_free_text(schema: Any) -> bool:
    return schema.get("type") == "string" and not _choices(schema)


def _may_be_text(schema: Any) -> bool:
    listed = schema.get("anyOf")
    options = [x for x in listed if isinstance(x, dict)] if isinstance(listed, list) else []
    kinds = [each.get("type") for each in (schema, *options)]
    return any(kind == "string" or (isinstance(kind, list) and "string" in kind) for kind in kinds)


def _read_untyped(
    reader: Reader, endings: Sequence[str], schema: Any, calls: Calls
) -> Parsing[None]:
    """A value whose type is not written, so that its schema says whether it is a string."""
    if schema.get("type") == "string":
        yield from _stream_string(reader, endings, calls)
        return
    text = yield from reader.text_before(*endings)
    value = loads_or_text(_PYTHON_WORDS.get(text.strip(), text))
    is_text = _may_be_text(schema) and value is not None and not isinstance(value, str)
    calls.arguments(compact(text if is_text else value))


def _untyped(lark: Lark, schema: Any, ending: str) -> str:
    """The grammar of such a value, with its ending."""
    if _is_free_text(schema):
        return lark.text_through(ending, schema)
    words = [each if isinstance(each, str) else compact(each) for each in _choices(schema)]
    listed = " | ".join(lark.literal(word + ending) for word in words)
    return f"({listed})" if words else f"{lark.json(schema)} {lark.literal(ending)}"


def _schemas(calls: Calls, name: str) -> dict[str, Any]:
    return {key: schema for key, schema, _ in calls.tools.get(name, Tool(name)).properties()}


class QwenXml(ToolForm):
    openings, markers = ("<tool_call>", "<function="), ("</tool_call>",)

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept("<tool_call>")  # which models sometimes forget
        if not (yield from reader.token("<function=")):
            return
        name = yield from reader.text_before(">")
        if not (yield from reader.accept(">")):
            return
        calls.begin(name)
        schemas, separator, endings = _schemas(calls, name), "{", ("\n</parameter>", "</parameter>")
        while (yield from reader.token("<parameter=")):
            key = yield from reader.text_before(">")
            yield from reader.accept(">")
            yield from reader.accept("\n")
            calls.arguments(f"{separator}{compact(key)}: ")
            separator = ", "
            yield from _read_untyped(reader, endings, schemas.get(key, {}), calls)
            yield from reader.token("</parameter>")
        calls.arguments("}" if separator == ", " else "{}")
        yield from reader.token("</function>")
        yield from reader.token("</tool_call>")

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        ending = "\n</parameter>\n"

        def function(tool: Tool) -> str:
            parts = [lark.literal(f"<function={tool.name}>\n")]
            for name, schema, required in tool.properties():
                opening = lark.literal(f"<parameter={name}>\n")
                parts.append(f"({opening} {_untyped(lark, schema, ending)})" + "?" * (not required))
            if "properties" not in tool.parameters:
                parts.append(f'("<parameter=" /[^>\\n]+/ ">\\n" {lark.text_through(ending, {})})*')
            return " ".join(parts)

        opening, closing = lark.literal("<tool_call>\n"), lark.literal("</function>\n</tool_call>")
        call = f"{opening} {lark.rule(' | '.join(map(function, tools)))} {closing}"
        return repeated(call, '"\\n"', parallel=parallel)


@dataclass(frozen=True)
class KeysAndValues(ToolForm):
    """The tool's name, and then each key and each value between tags of its own."""

    gap: str  # after each of those
    openings = ("<tool_call>",)
    markers = ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept("<tool_call>")
        yield from reader.space()
        name = (yield from reader.text_before("\n", "<")).strip()
        if not (name and (yield from reader.peek())):
            return
        calls.begin(name)
        schemas, separator = _schemas(calls, name), "{"
        while (yield from reader.token("<arg_key>")):
            key = (yield from reader.text_before("</arg_key>")).strip()
            yield from reader.accept("</arg_key>")
            yield from reader.token("<arg_value>")
            calls.arguments(f"{separator}{compact(key)}: ")
            separator = ", "
            yield from _read_untyped(reader, ["</arg_value>"], schemas.get(key, {}), calls)
            yield from reader.accept("</arg_value>")
        calls.arguments("}" if separator == ", " else "{}")
        yield from reader.token("</tool_call>")

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        gap, ending = lark.literal(self.gap), "</arg_value>"
        middle = lark.literal(f"</arg_key>{self.gap}<arg_value>")

        def function(tool: Tool) -> str:
            parts = [lark.literal(tool.name + self.gap)]
            for name, schema, required in tool.properties():
                key, value = lark.literal(f"<arg_key>{name}"), _untyped(lark, schema, ending)
                parts.append(f"({key} {middle} {value} {gap})" + "?" * (not required))
            if "properties" not in tool.parameters:
                key, value = lark.literal("<arg_key>"), lark.text_through(ending, {})
                parts.append(f"({key} /[^<\\n]+/ {middle} {value} {gap})*")
            return " ".join(parts)

        opening, closing = lark.literal("<tool_call>"), lark.literal("</tool_call>")
        call = f"{opening} {lark.rule(' | '.join(map(function, tools)))} {closing}"
        return repeated(call, gap, parallel=parallel)


class Dsml(ToolForm):
    """DeepSeek's markup: one block of calls, where each value says whether it is a string."""

    MARK = "\uff5cDSML\uff5c"
    openings, markers = (f"<{MARK}tool_calls>",), (MARK,)
    _INVOKE, _PARAMETER = f'<{MARK}invoke name="', f'<{MARK}parameter name="'
    _VALUE_END, _CALL_END, _END = (
        f"</{MARK}parameter>",
        f"</{MARK}invoke>",
        f"</{MARK}tool_calls>",
    )

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept(self.openings[0])
        while (yield from reader.token(self._INVOKE)):
            name = yield from reader.text_before('">')
            if not (yield from reader.accept('">')):
                return
            calls.begin(name)
            separator = "{"
            while (yield from reader.token(self._PARAMETER)):
                key, _, kind = (yield from reader.text_before('">')).partition('" string="')
                yield from reader.accept('">')
                calls.arguments(f"{separator}{compact(key)}: ")
                separator, schema = ", ", {} if kind == "false" else {"type": "string"}
                yield from _read_untyped(reader, [self._VALUE_END], schema, calls)
                yield from reader.accept(self._VALUE_END)
            calls.arguments("}" if separator == ", " else "{}")
            yield from reader.token(self._CALL_END)
        yield from reader.token(self._END)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        def value(schema: Any) -> str:
            if choices := _choices(schema):
                words = (
                    (isinstance(x, str), x if isinstance(x, str) else compact(x)) for x in choices
                )
                spelled = (
                    f'{compact(is_text)}">{word}{self._VALUE_END}' for is_text, word in words
                )
                return " | ".join(map(lark.literal, spelled))
            end = lark.literal(self._VALUE_END)
            text = lark.literal('true">') + " " + lark.text_through(self._VALUE_END, schema)
            other = lark.literal('false">') + f" {lark.json(schema)} {end}"
            if _is_free_text(schema):
                return text
            return f"{text} | {other}" if _may_be_text(schema) or not schema else other

        def function(tool: Tool) -> str:
            parts, kind = [lark.literal(f'{tool.name}">\n')], lark.literal('" string="')
            for name, schema, required in tool.properties():
                key = lark.literal(self._PARAMETER + name)
                parts.append(f'({key} {kind} ({value(schema)}) "\\n")' + "?" * (not required))
            if "properties" not in tool.parameters:
                key = f'{lark.literal(self._PARAMETER)} /[^"\\n]+/'
                parts.append(f'({key} {kind} ({value({})}) "\\n")*')
            return " ".join(parts) + ' "\\n"?' * (not tool.properties())

        each, end = lark.rule(" | ".join(map(function, tools))), lark.literal(self._CALL_END + "\n")
        calls = repeated(f"{lark.literal(self._INVOKE)} {each} {end}", "", parallel=parallel)
        return f'{lark.literal(self.openings[0])} "\\n" {calls} {lark.literal(self._END)}'


@dataclass(frozen=True)
class Gemma(ToolForm):
    """call:name{key:value,...}, with bare keys and a marker for each quotation mark."""

    openings: tuple[str, ...]
    markers: tuple[str, ...]  # the end of a call, and the quotation mark

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept(self.openings[0])
        yield from reader.token("call:")
        name = yield from reader.text_before("{")
        if (yield from reader.sees("{")):
            calls.begin(name.strip())
            yield from self._read_value(reader, calls, _MAX_DEPTH)
            yield from reader.token(self.markers[0])

    def _read_value(self, reader: Reader, calls: Calls, depth: int) -> Parsing[None]:
        closing, quote = self.markers
        if (yield from reader.token(quote)):
            yield from _stream_string(reader, [quote], calls)
            yield from reader.accept(quote)
            return
        bracket = yield from reader.peek()
        if not (depth and bracket and bracket in "{["):
            word = (yield from reader.text_before(",", "}", "]", closing)).strip()
            calls.arguments(compact(loads_or_text(_PYTHON_WORDS.get(word, word))))
            return
        yield from reader.accept(bracket)
        calls.arguments(bracket)
        end, separator = "}" if bracket == "{" else "]", ""
        while not (yield from reader.token(end)) and (
            not separator or (yield from reader.token(","))
        ):
            calls.arguments(separator)
            separator = ", "
            if bracket == "{":
                key = yield from reader.text_before(":")
                yield from reader.accept(":")
                calls.arguments(compact(key.replace(quote, "").strip(' "')) + ": ")
            yield from self._read_value(reader, calls, depth - 1)
        calls.arguments(end)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        closing, quote = self.markers

        def string(schema: Any) -> str:
            return lark.rule(f"{lark.literal(quote)} {lark.text_through(quote, schema)}")

        text = string({})
        scalar = lark.json({"type": ["number", "boolean", "null"]})
        anything = lark.next_name
        pair = f'/[^:,{{}}]+/ ":" {anything}'
        array, mapping = (
            f'"[" ({anything} ("," {anything})*)? "]"',
            f'"{{" ({pair} ("," {pair})*)? "}}"',
        )
        lark.rule(f"{text} | {scalar} | {array} | {mapping}")

        def spelled(choice: Any) -> str:
            return lark.literal(
                quote + choice + quote if isinstance(choice, str) else compact(choice)
            )

        def value(tool: Tool, schema: Any, depth: int) -> str:
            if not isinstance(schema, dict):
                return anything
            if depth > _MAX_SCHEMA_DEPTH:
                raise InputError(
                    f"tools: the schema of {tool.name} is recursive or too deep", "tools"
                )
            kind, options = schema.get("type"), _alternatives(tool, schema)
            if _choices(schema):
                return lark.rule(" | ".join(map(spelled, _choices(schema))))
            if options:
                return lark.rule(" | ".join(value(tool, each, depth + 1) for each in options))
            if kind == "array":
                item = value(tool, schema.get("items"), depth + 1)
                least, most = schema.get("minItems", 0), schema.get("maxItems")
                more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
                listed = "" if most == 0 else f'({item} ("," {item}){more})' if most != 1 else item
                return lark.rule(f'"[" {listed}{"?" * bool(listed and not least)} "]"')
            if kind == "object":
                return members(tool, schema, depth + 1)
            if kind in ("number", "integer", "boolean", "null"):
                return lark.json(schema)
            return string(schema) if kind == "string" else anything

        def members(tool: Tool, schema: Any, depth: int = 0) -> str:
            """In the template's order, which is the alphabet's. `rest` follows some member."""
            if "properties" not in schema:
                return mapping
            first, rest = '"}"', '"}"'
            for name, each, required in sorted(tool.properties(schema), key=lambda p: p[0])[::-1]:
                member = f"{lark.literal(name + ':')} {value(tool, each, depth)} {rest}"
                first = lark.rule(member if required else f"{member} | {first}")
                rest = lark.rule(f'"," {member}' if required else f'"," {member} | {rest}')
            return f'"{{" {first}'

        each = " | ".join(f"{lark.literal(t.name)} {members(t, t.parameters)}" for t in tools)
        call = (
            f"{lark.literal(self.openings[0] + 'call:')} {lark.rule(each)} {lark.literal(closing)}"
        )
        return repeated(call, "", parallel=parallel)
