"""Converting llama.cpp's GBNF grammars to llguidance's Lark syntax."""

import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

from stretto.base.errors import InputError
from stretto.text.grammar import check_length


def gbnf_grammar(source: str, field: str) -> str:
    """Convert a GBNF grammar. One that is already in Lark's syntax is returned as it is."""
    from llguidance.gbnf_to_lark import is_lark_syntax

    check_length(source, field)
    # llguidance's test for the syntax takes quadratic time on a run of empty lines.
    if is_lark_syntax(re.sub(r"\n\s+", "\n", source)):
        return source
    try:
        return _convert(source)
    except Exception as error:  # The converter raises plain Exception.
        raise InputError(f"{field} is not valid GBNF: {error!s:.300}", field) from None


def _convert(source: str) -> str:
    from llguidance.gbnf_to_lark import GrammarParser, resolve

    rules = GrammarParser().parse(source)
    # `resolve` passes over all the rules once for each link in a chain of rules, unless every rule
    # comes after those that it uses.
    sorter = TopologicalSorter({name: _used_rules(rule) for name, rule in rules.items()})
    with suppress(CycleError):  # Rules that lead into a cycle may stand in any order.
        sorter.prepare()
    order: list[str] = []
    while ready := sorter.get_ready():
        order += ready
        sorter.done(*ready)
    resolve({name: rules[name] for name in (*order, *rules) if name in rules})
    return "\n".join(["%llguidance {}", *map(str, rules.values()), ""])


def _used_rules(node: Any) -> list[str]:
    from llguidance.gbnf_to_lark import RuleRefNode

    own = [node.name] if isinstance(node, RuleRefNode) else []
    return own + [name for child in node.children() for name in _used_rules(child)]
