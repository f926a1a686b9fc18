"""The cost of a grammar grows no faster than its source."""

import json

from llguidance import gbnf_to_lark

from stretto.text.gbnf import gbnf_grammar
from stretto.text.lark import Lark
from stretto.text.tools.tool import Tool
from tests.support.tool_calls import form_of, tokenizer_with


def test_a_grammar_holds_only_the_definitions_that_each_argument_needs():
    def grammar(count):
        shelf = {f"d{n}": {"items": {"$ref": f"#/$defs/e{n}"}} for n in range(count)}
        shelf |= {f"e{n}": {"const": f"word{n}"} for n in range(count)}
        listed = {f"p{n}": {"$ref": f"#/$defs/d{n}"} for n in range(count)}
        lark, tool = Lark(tokenizer_with()), Tool("f", "", {"$defs": shelf, "properties": listed})
        return lark.source(form_of("pairs").grammar(lark, [tool.signature()], parallel=False))

    assert len(grammar(200)) < 11 * len(grammar(20))
    assert grammar(20).count(json.dumps("word7")) == 1


def test_a_chain_of_gbnf_rules_is_converted_in_few_passes(monkeypatch):
    chain = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(200))
    source = f'root ::= r0 | "(" root ")"\n{chain}r200 ::= "b"'
    looks, original = [], gbnf_to_lark.RuleRefNode.is_terminal
    monkeypatch.setattr(
        gbnf_to_lark.RuleRefNode, "is_terminal", lambda node: looks.append(1) or original(node)
    )
    assert gbnf_grammar(source, "grammar").count("\nRULE") == 201  # All became terminals.
    assert 200 <= len(looks) < 1000
