"""Gemma's arguments: `{key:value,...}`, with bare keys and a marker for each quotation mark."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from stretto.text.lark import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.schemas.shapes import (
    ANY,
    ANY_OBJECT,
    Anything,
    Array,
    Constants,
    Object,
    Option,
    Scalar,
    Shape,
)
from stretto.text.tools import unquoted
from stretto.text.tools.form import ArgumentSyntax, Calls, compact, members_of
from stretto.text.tools.tool import Signature

_MAX_DEPTH = 32  # of the brackets that the parser follows; anything deeper is read as text
_CLOSING_BRACKETS = {"{": "}", "[": "]"}
_EVERY_TYPE: Shape = (
    *map(Scalar, ("string", "number", "boolean", "null")),
    Array(items=ANY),
    ANY_OBJECT,
)


@dataclass(frozen=True)
class GemmaArguments(ArgumentSyntax):
    """Gemma 4 and FunctionGemma share this syntax, and spell its quotation mark differently."""

    quote: str

    name = "Gemma"
    opening = "{"

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.quote,)

    def parse(self, reader: Reader, calls: Calls, tool_name: str) -> Parsing[None]:
        yield from self._read_value(reader, calls, depth=0)

    def _read_value(self, reader: Reader, calls: Calls, depth: int) -> Parsing[None]:
        """Read a value of any type, and pass it on as JSON."""
        quote = self.quote
        if (yield from reader.token(quote)):
            yield from unquoted.stream_string(reader, [quote], calls)
            yield from reader.accept(quote)
            return
        bracket = yield from reader.peek()
        if bracket not in _CLOSING_BRACKETS or depth == _MAX_DEPTH:
            word = yield from reader.text_before(",", "}", "]", "<")
            calls.arguments(compact(unquoted.parse_word(word.strip())))
            return

        yield from reader.accept(bracket)
        calls.arguments(bracket)
        is_first = True
        while not (yield from reader.token(_CLOSING_BRACKETS[bracket])):
            if not is_first:
                if not (yield from reader.token(",")):
                    break
                calls.arguments(", ")
            is_first = False
            if bracket == "{":
                key = yield from reader.text_before(":")
                yield from reader.accept(":")
                calls.arguments(compact(key.replace(quote, "").strip(' "')) + ": ")
            yield from self._read_value(reader, calls, depth + 1)
        calls.arguments(_CLOSING_BRACKETS[bracket])

    def grammar(self, lark: Lark, tool: Signature) -> str:
        return _ValueRules(lark, self.quote).of_shape(tool.options)

    def spell(self, arguments: Mapping[str, Any]) -> str:
        return self._spell_value(arguments)

    def _spell_value(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self.quote}{value}{self.quote}"
        if isinstance(value, Mapping):
            members = (f"{key}:{self._spell_value(value[key])}" for key in sorted(value))
            return f"{{{','.join(members)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self._spell_value, value))}]"
        return compact(value)


class _ValueRules:
    """Writes the rules for values in Gemma's syntax, one for each option of a shape."""

    def __init__(self, lark: Lark, quote: str) -> None:
        self._lark = lark
        self._quote = quote
        self._names = lark.reserved_names  # The tools of one grammar share their rules.

    def of_shape(self, shape: Shape) -> str:
        names = []
        for option in shape:
            if option not in self._names:  # It is named first, since it may contain itself.
                self._names[option] = self._lark.new_name()
                self._lark.define(self._names[option], self._expression(option))
            names.append(self._names[option])
        return self._lark.choice(names)

    def _expression(self, option: Option) -> str:
        lark = self._lark
        if isinstance(option, Anything):
            return self.of_shape(_EVERY_TYPE)
        if isinstance(option, Constants):
            return " | ".join(map(self._constant, option.values))
        if isinstance(option, Array):
            return f'"[" {self._items(option)} "]"'
        if isinstance(option, Object):
            # The template writes keys in alphabetical order, so the model has learnt that order.
            ordered = replace(option, properties=dict(sorted(option.properties.items())))
            members = members_of(lark, ordered, self._member, separator='","')
            return f'"{{" {members} "}}"'
        if option.type == "string":
            return f"{lark.literal(self._quote)} {lark.text_through(self._quote, option)}"
        return lark.json((option,))

    def _member(self, name: str | None, shape: Shape) -> str:
        key = '/[^:,{}]+/ ":"' if name is None else self._lark.around("", name, ":")
        return f"{key} {self.of_shape(shape)}"

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._lark.around(self._quote, value, self._quote)
        if isinstance(value, list):
            items = ' "," '.join(map(self._constant, value))
            return f'"[" {items} "]"'
        if isinstance(value, dict):
            members = ' "," '.join(
                f"{self._lark.around('', name, ':')} {self._constant(value[name])}"
                for name in sorted(value)
            )
            return f'"{{" {members} "}}"'
        return self._lark.literal(compact(value))

    def _items(self, array: Array) -> str:
        """Write an expression for the items of an array, without its brackets."""
        if array.max_items == 0:
            return '""'
        # The first item has no comma before it, so it counts as part of the prefix.
        prefix = array.prefix[: array.max_items] or [array.items]
        rest = '""'
        if array.items and array.max_items != len(prefix):
            least = max(array.min_items - len(prefix), 0)
            most = "" if array.max_items is None else array.max_items - len(prefix)
            rest = f'("," {self.of_shape(array.items)}){{{least},{most}}}'
        for index in reversed(range(len(prefix))):
            comma = '","' if index else ""
            optional = "?" if index >= array.min_items else ""
            rest = self._lark.rule(f"({comma} {self.of_shape(prefix[index])} {rest}){optional}")
        return rest
