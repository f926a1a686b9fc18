"""Constraints on an answer, through llguidance: JSON schemas, regular expressions and GBNF."""

import json
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from stretto.base.errors import InputError
from stretto.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS, MAX_RULES = 1 << 20, 20_000
# White space is bounded, or a model could stall in it. Calls are written on one line.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
_SHELVES, _REFERENCE = ("$defs", "definitions"), re.compile(r'"\$\w*[rR]ef": "([^"]*)"')


def _json_rule(schema: Any, layout: Mapping[str, Any]) -> str:
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return f"%json {json.dumps(schema | {'x-guidance': layout})}"


def _without_unused(schema: Any) -> Any:
    """Each argument of a tool comes with all the tool's definitions, and needs few of them."""
    if not isinstance(schema, dict):
        return schema
    shelves = {key: schema[key] for key in _SHELVES if isinstance(schema.get(key), dict)}
    kept: dict[str, dict[str, Any]] = {key: {} for key in shelves}
    parts = [schema | kept] if shelves else []
    while parts:
        for reference in _REFERENCE.findall(json.dumps(parts.pop(), ensure_ascii=False)):
            start, shelf, name, *_ = f"{reference}//".split("/")
            if start != "#" or name not in shelves.get(shelf, ()):
                return schema
            if name not in kept[shelf]:
                kept[shelf][name] = shelves[shelf][name]
                parts.append(shelves[shelf][name])
    return schema | kept


def json_grammar(schema: Any) -> str:
    return f"start: {_json_rule(schema, _INDENTED)}"


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, '')}/"


def regex_grammar(pattern: str) -> str:
    return f"start: {_regex(pattern)}"


def _from_gbnf(source: str) -> str:
    """The converter passes over all rules once for each link of a chain, unless leaves lead."""
    from llguidance.gbnf_to_lark import GrammarParser, RuleRefNode, resolve

    def named(node: Any) -> list[str]:
        own = [node.name] if isinstance(node, RuleRefNode) else []
        return own + [name for child in node.children() for name in named(child)]

    rules, order = GrammarParser().parse(source), list[str]()
    sorter = TopologicalSorter({name: named(rule) for name, rule in rules.items()})
    with suppress(CycleError):  # Rules that lead into a cycle may stand in any order.
        sorter.prepare()
    while ready := sorter.get_ready():
        order += ready
        sorter.done(*ready)
    resolve({name: rules[name] for name in (*order, *rules) if name in rules})
    return "\n".join(["%llguidance {}", *map(str, rules.values()), ""])


def gbnf_grammar(source: str, field: str) -> str:
    from llguidance.gbnf_to_lark import is_lark_syntax

    if len(source) > MAX_GRAMMAR_CHARACTERS or is_lark_syntax(re.sub(r"\n\s+", "\n", source)):
        return source
    try:
        return _from_gbnf(source)
    except Exception as error:  # The converter raises plain Exception.
        raise InputError(f"{field} is not valid GBNF: {error!s:.300}", field) from None


class Matcher:
    """Where one answer stands in its grammar."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def copy(self) -> "Matcher":
        return Matcher(self._state.deep_copy())

    def allowed(self) -> bytes:
        """One bit for each token, lowest first."""
        return bytes(self._state.compute_bitmask())

    def consume(self, tokens: list[int]) -> None:
        self._state.consume_tokens(tokens)

    @property
    def error(self) -> str:
        return str(self._state.get_error()).partition("\n")[0][:300]


class Grammars:
    """Compiles grammars for one vocabulary, whose index is built on first use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()

    @cached_property
    def _index(self) -> Any:
        import llguidance

        tokenizer, vocabulary = self._tokenizer, self._tokenizer.vocabulary
        if not vocabulary.stops:
            raise InputError("this model has no token that ends a turn, which a grammar needs")

        spellings = list(map(vocabulary.bytes_of, range(tokenizer.size)))
        controls = list(filter(vocabulary.is_control, range(tokenizer.size)))

        class Adapter:
            eos_token_id, bos_token_id = min(vocabulary.stops), vocabulary.bos
            tokens, special_token_ids = spellings, controls

            def __call__(self, text: bytes) -> list[int]:
                return tokenizer.encode_continuation(text.decode(), controls=False)

        wrapper = llguidance.TokenizerWrapper(Adapter())
        return llguidance.LLTokenizer(wrapper, tokenizer.size, sorted(vocabulary.stops))

    def compile(self, grammar: str, field: str) -> Matcher:
        import llguidance

        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"{field} is longer than {MAX_GRAMMAR_CHARACTERS} characters", field)
        with self._lock:
            index = self._index
        try:
            matcher = Matcher(llguidance.LLMatcher(index, grammar, log_level=0))
            matcher.allowed()
            problem = matcher.error
        except ValueError as error:
            problem = str(error)[:300]
        if problem:
            raise InputError(f"{field} cannot be enforced: {problem}", field)
        return matcher


class Lark:
    """A grammar in the making. Control tokens have no spelling, so they are named by id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []
        self._length = 0

    def literal(self, text: str) -> str:
        parts = self._tokenizer.split_at_controls(text)
        return " ".join(
            f"<[{p}]>" if isinstance(p, int) else json.dumps(p, ensure_ascii=False)
            for p in parts
            if p != ""
        )

    @property
    def next_name(self) -> str:
        """Of the next rule, so that it can refer to itself."""
        return f"rule{len(self._rules)}"

    def rule(self, expression: str, attributes: str = "") -> str:
        return self._add(self.next_name, expression, attributes)

    def _add(self, name: str, expression: str, attributes: str = "") -> str:
        self._length += len(expression)
        if len(self._rules) > MAX_RULES or self._length > MAX_GRAMMAR_CHARACTERS:
            raise InputError(
                f"tools: their schemas need more than {MAX_RULES} rules or "
                f"{MAX_GRAMMAR_CHARACTERS} characters of grammar",
                "tools",
            )
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def json(self, schema: Any) -> str:
        return self.rule(_json_rule(_without_unused(schema), _ONE_LINE))

    def nested(self, grammar: str) -> str:
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def text_through(self, marker: str, schema: Mapping[str, Any]) -> str:
        """A string of this schema, unquoted, and then the first `marker`."""
        ending, pattern = self.literal(marker), schema.get("pattern")
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if (
            pattern or most != ""
        ):  # Without the marker's first character, it cannot hold the marker.
            parts = [f"[^\\x{ord(marker[0]):02x}]{{{least},{most}}}"]
            if isinstance(pattern, str):
                before, after = (
                    ".*" * (not pattern.startswith("^")),
                    ".*" * (not pattern.endswith("$")),
                )
                parts.append(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}")
            name = self._add(self.next_name.upper(), " & ".join(map(_regex, parts)))
            return self.rule(f"{name} {ending}")
        if "<[" in ending:  # Any text before the control token would be taken for the string's.
            lead = next(iter(self._tokenizer.split_at_controls(marker)))
            lead = lead if isinstance(lead, str) else ""
            escaped = "".join(f"\\x{{{ord(letter):x}}}" for letter in lead)
            return self.rule(f"/(?s:.{{{least},}}){escaped}/ {self.literal(marker[len(lead) :])}")
        return self.rule(f"/(?s:.{{{least},}})/ {ending}", "[lazy]")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])
