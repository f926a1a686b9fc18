"""Values in the forms that write a string as it is, up to a marker, without quotes or escapes."""

import ast
import json
from collections.abc import Sequence
from typing import Any

from stretto.text.lark import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.schemas.shapes import (
    ANY,
    Array,
    Constants,
    Object,
    Option,
    Scalar,
    Shape,
    is_string,
    types_of,
)
from stretto.text.tools.form import Calls, compact, loads_or_text

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def argument_shape(calls: Calls, tool_name: str, name: str) -> Shape:
    """Find the shape of an argument of a tool, which the model may have invented."""
    return calls.tools[tool_name].argument_shape(name) if tool_name in calls.tools else ANY


def stream_string(reader: Reader, endings: Sequence[str], calls: Calls) -> Parsing[None]:
    """Pass on the text before one of `endings` as a JSON string, piece by piece."""
    calls.arguments('"')
    yield from reader.until(endings, lambda text: calls.arguments(compact(text)[1:-1]))
    calls.arguments('"')


def parse_word(text: str) -> Any:
    """Parse JSON, or Python's spelling of a word, a list or a dict. Return other text as it is."""
    value = loads_or_text(_PYTHON_WORDS.get(text.strip(), text))
    if not (value is text and text.lstrip().startswith(("[", "{"))):
        return value
    try:
        tree = _JsonWords().visit(ast.parse(text.strip(), mode="eval"))
        as_json = json.dumps(ast.literal_eval(tree))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return text
    value = loads_or_text(as_json)
    return text if value is as_json else value


class _JsonWords(ast.NodeTransformer):
    """Reads true, false and null inside a literal of Python."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_json_word = node.id in _PYTHON_WORDS.values()
        return ast.Constant(json.loads(node.id)) if is_json_word else node


def read_value(reader: Reader, endings: Sequence[str], shape: Shape, calls: Calls) -> Parsing[None]:
    """Read a value whose type is not written, so that its shape says whether it is a string."""
    if all(map(is_string, shape)):
        yield from stream_string(reader, endings, calls)
        return
    text = yield from reader.text_before(*endings)
    value = parse_word(text)
    may_be_text = any(_admits_type(option, text) for option in shape)
    may_be_value = not isinstance(value, str) and any(_admits_type(each, value) for each in shape)
    calls.arguments(compact(text if may_be_text and not may_be_value else value))


def _admits_type(option: Option, value: Any) -> bool:
    """Tell whether an option names this value, or its type."""
    if isinstance(option, Constants):
        return value in option.values
    if isinstance(option, Scalar):
        return option.type in types_of(value)
    if isinstance(option, Array):
        return isinstance(value, list)
    return isinstance(option, Object) and isinstance(value, dict)


def string_rules(lark: Lark, shape: Shape, ending: str) -> list[str]:
    """Write an expression for each kind of string in a shape, followed by `ending`."""
    if shape == ANY:
        return [lark.text_through(ending)]
    rules = []
    for option in filter(is_string, shape):
        if isinstance(option, Constants):
            rules += [lark.around("", value, ending) for value in option.values]
        elif isinstance(option, Scalar):
            rules.append(lark.text_through(ending, option))
    return rules


def json_rules(lark: Lark, shape: Shape, ending: str) -> list[str]:
    """Write an expression for the values of a shape that are not strings, if it has any."""
    others = tuple(option for option in shape if not is_string(option))
    return [f"{lark.json(others)} {lark.literal(ending)}"] if others else []


def value_rule(lark: Lark, shape: Shape, ending: str) -> str:
    """Write an expression for what `read_value` reads, followed by `ending`."""
    if shape == ANY:  # Any JSON is also text.
        return lark.text_through(ending)
    return lark.choice(string_rules(lark, shape, ending) + json_rules(lark, shape, ending))
