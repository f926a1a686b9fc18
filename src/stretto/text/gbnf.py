"""Converting llama.cpp's GBNF grammars to llguidance's Lark syntax."""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

from stretto.base.errors import InputError, StrettoError
from stretto.base.pacing import Pause, never_pause
from stretto.text.grammar import check_length

Rules = dict[str, Any]  # llguidance's syntax tree of each rule, by the rule's name

# llguidance's own test takes GBNF's `start ::=` for Lark, and is quadratic on empty lines.
_LARK_SYNTAX = re.compile(r"^[ \t]*(%llguidance|start\s*:(?!:=))", re.MULTILINE)


def gbnf_grammar(source: str, field: str, pause: Pause = never_pause) -> str:
    """Convert a GBNF grammar. One that is already in Lark's syntax is returned as it is."""
    check_length(source, field)
    if _LARK_SYNTAX.search(source):
        return source
    try:
        return _convert(source, pause)
    except StrettoError:  # from `pause`
        raise
    except Exception as error:  # The converter raises plain Exception.
        raise InputError(f"{field} is not valid GBNF: {error!s:.300}", field) from None


def _convert(source: str, pause: Pause) -> str:
    from llguidance.gbnf_to_lark import resolve

    rules = _parse(source, pause)
    uses = _adapt_to_lark(rules, pause)
    by_new_name = {rule.name: rule for rule in rules.values()}
    # `resolve` passes over all the rules once for each link in a chain of rules, unless every rule
    # comes after those that it uses.
    sorter = TopologicalSorter(uses)
    with suppress(CycleError):  # Rules that lead into a cycle may stand in any order.
        sorter.prepare()
    order: list[str] = []
    while ready := sorter.get_ready():
        pause()
        order += ready
        sorter.done(*ready)
    resolve({name: by_new_name[name] for name in (*order, *by_new_name)})
    lines = ["%llguidance {}"]
    for rule in rules.values():
        pause()
        lines.append(str(rule))
    return "\n".join([*lines, ""])


def _parse(source: str, pause: Pause) -> Rules:
    from llguidance.gbnf_to_lark import GrammarParser

    class PacedParser(GrammarParser):
        """llguidance's parser, which pauses between symbols and within long literals."""

        def _skip_space(self, pos: Any, allow_newlines: bool) -> Any:
            pause()
            return super()._skip_space(pos, allow_newlines)

        def _parse_char(self, pos: Any) -> Any:
            pause()
            return super()._parse_char(pos)

    return PacedParser().parse(source)


def _adapt_to_lark(rules: Rules, pause: Pause) -> dict[str, list[str]]:
    """Mend what Lark would read differently, and return the rules that each rule uses.

    Rules are renamed to numbers. GBNF may have a rule `start` or `2nd`, and tells `a-b` from `a_b`
    and `Word` from `word`, none of which Lark can. GBNF's dot also matches a line break.
    """
    from llguidance.gbnf_to_lark import RegexNode, RuleRefNode

    new_names = {name: f"rule{number}" for number, name in enumerate(rules)}
    if "root" not in rules:
        raise ValueError("it has no rule named root")
    new_names["root"] = "root"
    uses: dict[str, list[str]] = {}
    for name, rule in rules.items():
        rule.name = new_names[name]
        uses[rule.name] = []
        for node in _descendants(rule):
            pause()
            if isinstance(node, RuleRefNode):
                if node.name not in new_names:
                    raise ValueError(f"the rule {name} uses {node.name}, which is not defined")
                node.name = new_names[node.name]
                uses[rule.name].append(node.name)
            elif isinstance(node, RegexNode) and node.rx == ".":
                node.rx = "(?s:.)"
    return uses


def _descendants(node: Any) -> Iterator[Any]:
    for child in node.children():
        yield child
        yield from _descendants(child)
