"""A GBNF grammar means what it means in llama.cpp."""

import pytest

from stretto.base.errors import ClientLeftError, InputError
from stretto.chat.conversation import Conversation
from stretto.chat.grammars import Constraint
from stretto.text.gbnf import gbnf_grammar
from stretto.text.grammar import Grammars
from tests.support.tool_calls import tokenizer_with

END_OF_TURN = 2


def admits(source, text):
    tokenizer = tokenizer_with()
    matcher = Grammars(tokenizer).compile(gbnf_grammar(source, "grammar"), "grammar")
    matcher.consume([*tokenizer.encode(text), END_OF_TURN])
    return not matcher.error


@pytest.mark.parametrize(
    "names", [("start", "end"), ("a-b", "a_b"), ("Word", "word"), ("1st", "2nd"), ("rule2", "ROOT")]
)
def test_rules_may_have_any_names(names):
    first, second = names
    source = f'root ::= {first} {second}\n{first} ::= "a"\n{second} ::= "b" | "(" {second} ")"'
    assert admits(source, "a(b)")
    assert not admits(source, "aa")


def test_a_grammar_in_lark_syntax_is_taken_as_it_is():
    assert admits('word: "a"\n  start : word "b"', "ab")


def test_a_dot_matches_a_line_break():
    assert admits('root ::= "<" .{3} ">"', "<a\nb>")
    assert not admits('root ::= "<" [.] ">"', "<\n>")


@pytest.mark.parametrize(
    ("source", "cause"),
    [('root ::= a\na ::= "x" rule1', "rule a uses rule1"), ('a ::= "x"', "no rule named root")],
)
def test_a_missing_rule_is_named(source, cause):
    with pytest.raises(InputError, match=cause):
        gbnf_grammar(source, "grammar")


@pytest.mark.parametrize("body", ['"' + "a" * 1000 + '"', ". " * 1000])
def test_a_long_grammar_pauses_while_it_is_parsed(body):
    pauses = []

    def pause():
        pauses.append(None)
        if len(pauses) == 900:
            raise ClientLeftError

    with pytest.raises(ClientLeftError):  # before the mistake at the end is reached
        gbnf_grammar(f"root ::= {body} )", "grammar", pause)


def test_a_request_hands_its_pause_to_the_conversion(llm):
    constraint = Constraint("gbnf", f'root ::= "{"a" * 1000}"', "grammar")
    pauses = []
    llm._chat.prepare_raw([[5]], {}, constraint, lambda: pauses.append("raw"))
    conversation = Conversation([{"role": "user", "content": "a"}], constraint=constraint)
    llm._chat.prepare(conversation, lambda: pauses.append("chat"))
    assert min(pauses.count("raw"), pauses.count("chat")) > 1000
