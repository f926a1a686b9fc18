"""Arguments between tags, as in Qwen's XML, GLM's pairs and DeepSeek's DSML."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stretto.text.lark import Lark
from stretto.text.reader import Parsing, Reader
from stretto.text.schemas.shapes import ANY, Shape, types_of
from stretto.text.tools import markup, unquoted
from stretto.text.tools.form import ArgumentSyntax, Calls, ObjectWriter, compact, members_of
from stretto.text.tools.tool import Signature

CDATA_START = "<![CDATA["
_CDATA_END = "]]>"


@dataclass(frozen=True)
class TypeLabel:
    """A word between a key and its value that says whether the value is a string."""

    of_string: str
    of_others: tuple[str, ...]
    after: str  # the markup between the word and the value


@dataclass(frozen=True, kw_only=True)
class TaggedArguments(ArgumentSyntax):
    """Each argument is `before_key KEY after_key VALUE after_value`. A string has no quotes."""

    before_key: str
    after_key: str
    after_value: str
    separator: str = ""
    label: TypeLabel | None = None  # It follows `after_key`.
    when_empty: str = ""  # the white space that the template writes in place of no arguments
    has_cdata: bool = False  # whether a string may be wrapped as in XML

    name = "tagged"

    @property
    def markers(self) -> tuple[str, ...]:
        after_label = self.label.after if self.label else ""
        return (self.before_key, self.after_key, after_label, self.after_value, self.separator)

    @property
    def _value_end(self) -> str:
        """The part of `after_value` that ends a string."""
        return markup.leading_space(self.after_value) + self.after_value.split()[0]

    def parse(self, reader: Reader, calls: Calls, tool_name: str) -> Parsing[None]:
        writer = ObjectWriter(calls)
        endings = (self._value_end, self._value_end.lstrip())
        before_key = self.before_key
        while (yield from markup.accept(reader, before_key)):
            before_key = self.separator + self.before_key
            key = yield from markup.read_hole(reader, self.after_key)
            writer.key(key)
            yield from markup.skim(reader, self.after_key)
            shape = unquoted.argument_shape(calls, tool_name, key)
            is_string = False
            before_value = self.after_key
            if self.label:
                label = yield from markup.read_hole(reader, self.label.after)
                yield from markup.skim(reader, self.label.after)
                is_string = label not in self.label.of_others
                shape = ANY
                before_value = self.label.after
            yield from reader.accept(before_value[len(before_value.rstrip()) :])

            if self.has_cdata and (yield from reader.accept(CDATA_START)):
                yield from unquoted.stream_string(reader, [_CDATA_END + endings[1]], calls)
                yield from reader.accept(_CDATA_END)
            elif is_string:
                yield from unquoted.stream_string(reader, endings, calls)
            else:
                yield from unquoted.read_value(reader, endings, shape, calls)
            yield from markup.skim(reader, self.after_value)
        writer.close()

    def grammar(self, lark: Lark, tool: Signature) -> str:
        def member(name: str | None, shape: Shape) -> str:
            if name is None:
                ending = ord(self.after_key.strip()[0])
                any_key = rf"/[^\x{{{ending:x}}}\n]+/"
                key = f"{lark.literal(self.before_key)} {any_key} {lark.literal(self.after_key)}"
            else:
                key = lark.around(self.before_key, name, self.after_key)
            rest = lark.literal(self.after_value.removeprefix(self._value_end))
            return f"{key} {self._value_rule(lark, shape)} {rest}"

        separator = lark.literal(self.separator)
        choices = [members_of(lark, option, member, separator) for option in tool.options]
        if self.when_empty and any(not option.required for option in tool.options):
            choices.append(lark.literal(self.when_empty))
        return lark.choice(choices)

    def _value_rule(self, lark: Lark, shape: Shape) -> str:
        if not self.label:
            return unquoted.value_rule(lark, shape, self._value_end)
        rules_by_labels = {
            (self.label.of_string,): unquoted.string_rules(lark, shape, self._value_end),
            self.label.of_others: unquoted.json_rules(lark, shape, self._value_end),
        }
        labelled = [
            f"{lark.literal(label + self.label.after)} {lark.choice(rules)}"
            for labels, rules in rules_by_labels.items()
            for label in labels
            if rules
        ]
        return lark.choice(labelled)

    def spell(self, arguments: Mapping[str, Any]) -> str:
        members = []
        for key, value in arguments.items():
            text = value if isinstance(value, str) else compact(value)
            members.append(
                f"{self.before_key}{key}{self.after_key}{self._label_of(value)}"
                f"{text}{self.after_value}"
            )
        return self.separator.join(members) or self.when_empty

    def _label_of(self, value: Any) -> str:
        if not self.label:
            return ""
        if isinstance(value, str):
            return self.label.of_string + self.label.after
        fitting = (label for label in self.label.of_others if label in types_of(value))
        return next(fitting, self.label.of_others[0]) + self.label.after
