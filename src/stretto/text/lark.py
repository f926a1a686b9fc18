"""Writing grammars in llguidance's Lark syntax: for JSON, regular expressions and tool calls."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stretto.base.errors import InputError
from stretto.text.grammar import MAX_GRAMMAR_CHARACTERS
from stretto.text.schemas.patterns import FORMATS, as_full_match
from stretto.text.schemas.shapes import Scalar, Shape, to_schema
from stretto.text.tokenizer import Tokenizer

MAX_RULES = 20_000
MAX_UNORDERED_MEMBERS = 64  # llguidance's rules take one parameter of 64 bits.

# White space is bounded, or a model could stall in it. Tool calls are written on one line.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,32}"}


def json_grammar(shape: Shape) -> str:
    """Write the grammar of an answer that is one JSON value."""
    return f"start: {_json(shape, _INDENTED)}"


def regex_grammar(pattern: str) -> str:
    """Write the grammar of an answer that matches a regular expression as a whole."""
    return f"start: {_regex(pattern)}"


def _json(shape: Shape, layout: Mapping[str, Any]) -> str:
    return f"%json {json.dumps(to_schema(shape) | {'x-guidance': layout})}"


def _regex(pattern: str, ascii_classes: str = "") -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, ascii_classes)}/"


def _text_without(marker: str) -> str:
    """Write a regular expression for text that lacks a marker, whose first character is unique.

    llguidance's negation would be shorter, but intersecting that with a bounded length makes it
    try every length, and run out of fuel in the middle of an answer.
    """
    first, *rest = (f"\\x{{{ord(character):x}}}" for character in marker)
    # After the first character, the text must stop or differ before the marker is complete.
    tail = f"(?:[^{first}{rest[-1]}][^{first}]*)?"
    for character in reversed(rest[:-1]):
        tail = f"(?:[^{first}{character}][^{first}]*|{character}{tail})?"
    return f"/[^{first}]*(?:{first}{tail})*/"


@dataclass(frozen=True)
class Member:
    """The expression for one key of an object together with its value."""

    expression: str
    is_required: bool


class Lark:
    """A grammar of tool calls that is being written. Its methods return expressions."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.reserved_names: dict[Hashable, str] = {}  # by what each rule matches, for its writer
        self._rules: list[str] = []
        self._name_count = 0
        self._names: dict[tuple[str, str], str] = {}  # by expression and attributes
        self._length = 0

    def literal(self, markup: str) -> str:
        """Match a form's own markup. Control tokens in it are matched by their ids."""
        return self.around(markup, "", "")

    def around(self, before: str, text: str, after: str) -> str:
        """Match a user's text, which is never a control token, between two pieces of markup."""
        split = self._tokenizer.split_at_controls
        parts: list[str | int] = []
        for part in (*split(before), text, *split(after)):
            if parts and isinstance(part, str) and isinstance(parts[-1], str):
                parts[-1] += part
            elif part != "":
                parts.append(part)
        return " ".join(
            f"<[{part}]>" if isinstance(part, int) else json.dumps(part, ensure_ascii=False)
            for part in parts
        )

    def new_name(self) -> str:
        """Reserve a name for `define`, so that a rule can refer to itself."""
        self._name_count += 1
        return f"rule{self._name_count}"

    def define(self, name: str, expression: str, attributes: str = "") -> str:
        """Add a rule under a reserved name, and return that name."""
        self._length += len(expression)
        if len(self._rules) > MAX_RULES or self._length > MAX_GRAMMAR_CHARACTERS:
            raise InputError(
                f"the tools need more than {MAX_RULES} rules or {MAX_GRAMMAR_CHARACTERS} "
                "characters of grammar; send fewer tools",
                "tools",
            )
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def rule(self, expression: str, attributes: str = "") -> str:
        """Give an expression a name. Equal expressions share one rule."""
        key = (expression, attributes)
        if key not in self._names:
            self._names[key] = self.define(self.new_name(), expression, attributes)
        return self._names[key]

    def choice(self, expressions: Sequence[str]) -> str:
        """Match any one of these expressions."""
        return self.rule(" | ".join(expressions))

    def json(self, shape: Shape) -> str:
        """Match a JSON value of this shape, written on one line."""
        return self.rule(_json(shape, _ONE_LINE))

    def nested(self, grammar: str) -> str:
        """Match what another whole grammar does."""
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def text_through(self, marker: str, string: Scalar | None = None) -> str:
        """Match a string that is written without quotes or escapes, and then the first `marker`."""
        string = string or Scalar("string")
        min_length = string.bounds.get("minLength", 0)
        max_length = string.bounds.get("maxLength", "")
        patterns = list(string.patterns)
        if string.format:
            patterns.append(FORMATS[string.format])
        text = f"/(?s:.{{{min_length},{max_length}}})/"
        if patterns or min_length > 1:
            # A marker that came before the string was valid would count as part of the string.
            conditions = [text, _text_without(marker.strip())]
            conditions += [_regex(as_full_match(pattern), "dw") for pattern in patterns]
            text = self.define(self.new_name().upper(), " & ".join(conditions))

        parts = self._tokenizer.split_at_controls(marker)
        if all(isinstance(part, str) for part in parts):
            return self.rule(f"{text} {self.literal(marker)}", "[lazy]")
        # The lexer is greedy, so any text before the control token joins the string's lexeme.
        lead = parts[0] if isinstance(parts[0], str) else ""
        lexeme = self.define(self.new_name().upper(), f"{text} {self.literal(lead)}")
        return self.rule(f"{lexeme} {self.literal(marker.removeprefix(lead))}")

    def members(self, members: Sequence[Member], separator: str, other: str = "") -> str:
        """Match these members in their order, and then any number of `other`."""
        if not separator:
            listed = [f"({m.expression}){'' if m.is_required else '?'}" for m in members]
            return " ".join([*listed, f"({other})*" if other else '""'])
        # From the last member backwards: `first` has no member before it, and `rest` has one.
        rest = self.rule(f"({separator} {other})*") if other else '""'
        first = self.rule(f"({other} {rest})?") if other else '""'
        for member in reversed(members):
            present = self.rule(f"{member.expression} {rest}")
            if member.is_required:
                first = present
                rest = self.rule(f"{separator} {present}")
            else:
                first = self.choice([present, first])
                rest = self.choice([f"{separator} {present}", rest])
        return first

    def unordered_members(self, members: Sequence[Member], separator: str) -> str:
        """Match these members in any order, each at most once.

        The rules have a parameter with one bit for each member that has been written. The required
        members have the lowest bits.
        """
        members = sorted(members, key=lambda member: not member.is_required)
        required = sum(1 for member in members if member.is_required)
        first = self.new_name()
        rest = self.new_name()
        steps = [
            f"{self.rule(member.expression)} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members)
        ]
        if not steps:
            return '""'
        end = f'"" %if is_ones([0:{required}])' if required else '""'
        self.define(first, " | ".join([end, *steps]), "::_")
        self.define(rest, " | ".join([end, *(f"{separator} {step}" for step in steps)]), "::_")
        return self.rule(f"{first}::0x0")

    def source(self, start: str) -> str:
        """Finish the grammar, with `start` as the expression for the whole answer."""
        return "\n".join([f"start: {start}", *self._rules])
