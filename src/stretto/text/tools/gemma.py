"""Gemma's form: `call:name{key:value,...}`, with bare keys and a marker for each quotation mark."""

from collections.abc import Sequence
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
from stretto.text.tools.form import Calls, ToolForm, compact, members_of, repeated
from stretto.text.tools.tool import Signature

_MAX_DEPTH = 32  # of the brackets that the parser follows; anything deeper is read as text
_CLOSING_BRACKETS = {"{": "}", "[": "]"}
_EVERY_TYPE: Shape = (
    *map(Scalar, ("string", "number", "boolean", "null")),
    Array(items=ANY),
    ANY_OBJECT,
)


@dataclass(frozen=True)
class Gemma(ToolForm):
    """Gemma 4 and FunctionGemma share this syntax, and spell its markers differently."""

    openings: tuple[str, ...]
    markers: tuple[str, ...]  # the end of a call, and the quotation mark

    def parse(self, reader: Reader, calls: Calls) -> Parsing[None]:
        yield from reader.accept(self.openings[0])
        yield from reader.token("call:")
        name = yield from reader.text_before("{")
        if (yield from reader.sees("{")):
            calls.begin(name.strip())
            yield from self._read_value(reader, calls, depth=0)
            yield from reader.token(self.markers[0])

    def _read_value(self, reader: Reader, calls: Calls, depth: int) -> Parsing[None]:
        """Read a value of any type, and pass it on as JSON."""
        end_of_call, quote = self.markers
        if (yield from reader.token(quote)):
            yield from unquoted.stream_string(reader, [quote], calls)
            yield from reader.accept(quote)
            return
        bracket = yield from reader.peek()
        if bracket not in _CLOSING_BRACKETS or depth == _MAX_DEPTH:
            word = yield from reader.text_before(",", "}", "]", end_of_call)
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

    def grammar(self, lark: Lark, tools: Sequence[Signature], *, parallel: bool) -> str:
        end_of_call, quote = self.markers
        values = _ValueRules(lark, quote)
        functions = [
            f"{lark.around('', tool.name, '')} {values.of_shape(tool.options)}" for tool in tools
        ]
        opening = lark.literal(f"{self.openings[0]}call:")
        call = f"{opening} {lark.choice(functions)} {lark.literal(end_of_call)}"
        return repeated(call, "", parallel=parallel)


class _ValueRules:
    """Writes the rules for values in Gemma's syntax, one for each option of a shape."""

    def __init__(self, lark: Lark, quote: str) -> None:
        self._lark = lark
        self._quote = quote
        self._names: dict[Option, str] = {}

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
