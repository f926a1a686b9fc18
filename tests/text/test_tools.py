"""Tool calls and reasoning: parsers, grammars, and the fitting of conversations to templates."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.engine.constraints import Constraints, ConstraintState
from stretto.models.checkpoints import recipe_for
from stretto.store.checkpoint import Checkpoint
from stretto.text.grammar import Grammars
from stretto.text.lark import Lark, json_grammar
from stretto.text.reply import Kind, Markers, Reply
from stretto.text.schemas.shapes import ANY_OBJECT
from tests.support import tiny
from tests.support.tool_calls import (
    ARGUMENTS,
    CALL,
    FORMS,
    THINK,
    TOOLS,
    chat_format,
    check_nothing_is_lost,
    form_of,
    tokenizer_with,
)

every_form = pytest.mark.parametrize("syntax", FORMS)


def parsed(form, text, size=10**6, tools=TOOLS):
    reply = Reply(THINK, False, form, tools)
    deltas = [d for at in range(0, len(text), size) for d in reply.feed(text[at : at + size])]
    return reply, deltas + reply.feed("", last=True)


@every_form
@pytest.mark.parametrize("size", [1, 2, 7, 10**6])
def test_calls_are_read_however_the_text_is_cut(syntax, size):
    form = form_of(syntax)
    before = "" if form.leads_answer else "Let me < see."
    reply, deltas = parsed(form, f"<think>\nHm.\n</think>\n\n{before}\n{FORMS[syntax]}\n", size)
    assert (reply.reasoning, reply.text) == ("Hm.", before)
    assert [(c.name, c.parsed) for c in reply.calls] == [("weather", ARGUMENTS)] * 2
    assert len({call.id for call in reply.calls}) == len(reply.calls)
    streamed = [d.text for d in deltas if d.kind is Kind.ARGUMENTS and d.call == 0]
    assert "".join(streamed) == reply.calls[0].arguments
    assert size > 1 or len(streamed) > 5


@every_form
@settings(max_examples=150)
@given(data=st.data())
def test_any_text_parses_the_same_in_pieces_and_what_is_no_call_is_kept(syntax, data):
    whole, form = FORMS[syntax], form_of(syntax)
    cuts = st.tuples(st.sampled_from([0, 0, 5, 14, 30, 60]), st.integers(0, 90))
    text = "".join(whole[at : at + size] for at, size in data.draw(st.lists(cuts, max_size=4)))
    (one, _), (other, _) = parsed(form, text), parsed(form, text, 1)
    assert (one.text, [c.arguments for c in one.calls]) == (
        other.text,
        [c.arguments for c in other.calls],
    )
    assert one.calls or one.text == text


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('<tool_call>{"arguments": {"a": 1}, "name": "f"}', '{"a": 1}'),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', '{"a": 1}'),
        ('<tool_call>{"name": "f"}</tool_call>', "{}"),
    ],
)
def test_the_slips_that_models_make(text, arguments):
    (call,) = parsed(form_of("hermes"), text)[0].calls
    assert (call.name, call.arguments) == ("f", arguments)


@every_form
@pytest.mark.parametrize("marker_kind", [3, 4], ids=["control", "plain"])
def test_the_grammar_takes_real_calls_and_makes_only_valid_ones(syntax, marker_kind):
    tokenizer, form, rng = (
        tokenizer_with(marker_kind=marker_kind),
        form_of(syntax),
        random.Random(0),
    )
    lark = Lark(tokenizer)
    start = Grammars(tokenizer).compile(
        lark.source(form.grammar(lark, [TOOLS[0].signature()], parallel=True)), "tools"
    )
    (matcher := start.copy()).consume([*tokenizer.encode(FORMS[syntax]), 2])
    assert not matcher.error
    endings = ("\n</parameter>\n", '<|"|>', "</arg_value>", "</｜DSML｜parameter>", '"')
    ending = next(each for each in endings if each in FORMS[syntax])
    endings = [tokenizer.encode(ending)]
    for _ in range(10):
        matcher, tokens = start.copy(), []
        while True:
            bits = np.unpackbits(np.frombuffer(matcher.allowed(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits).tolist()
            if 2 in allowed:  # the end of the turn
                break
            pool = [token for token in allowed if token < 131 or token > 258] or allowed
            next_tokens = [rng.choice(pool)]
            for ending in endings if len(allowed) > 100 and rng.random() < 0.3 else ():
                (trial := matcher.copy()).consume(ending)  # Free text would go on for ever.
                next_tokens = next_tokens if trial.error else ending
            matcher.consume(next_tokens)
            assert not matcher.error
            tokens += next_tokens
        reply, _ = parsed(form, tokenizer.decode(tokens))
        assert (bool(reply.calls), reply.text) == (True, "")
        for call in reply.calls:
            jsonschema.validate(json.loads(call.arguments), TOOLS[0].parameters)


@pytest.mark.parametrize("syntax", [syntax for syntax in FORMS if "bare" not in syntax])
def test_a_lazy_grammar_starts_at_a_call_even_within_reasoning(syntax):
    tokenizer, form = tokenizer_with(), form_of(syntax)
    lark, trigger = Lark(tokenizer), form.openings[0]
    grammar = lark.source(form.grammar(lark, [TOOLS[0].signature().in_any_order()], parallel=True))
    markers = Markers("<think>", "</think>", f"\n{trigger}")
    constraints = Constraints(
        matcher=Grammars(tokenizer).compile(grammar, "tools"),
        triggers=tuple(form.triggers(["weather"])),
        markers=markers,
    )
    steering, text, masks = (
        ConstraintState(constraints, tokenizer),
        f"<think>Hm.\n{FORMS[syntax]}",
        [],
    )
    for token in [*tokenizer.encode(text), 2]:
        masks.append(steering.allowed())
        assert masks[-1] is None or masks[-1][token // 8] >> token % 8 & 1
        steering.accept(token)
    assert masks.count(None) == len(tokenizer.encode(f"<think>Hm.\n{trigger}"))
    reply = Reply(markers, False, form, TOOLS)
    reply.feed(text, last=True)
    assert (reply.reasoning, [call.parsed for call in reply.calls]) == ("Hm.", [ARGUMENTS] * 2)


def test_json_may_be_indented_but_cannot_stall_in_white_space():
    tokenizer = tokenizer_with()
    start = Grammars(tokenizer).compile(json_grammar((ANY_OBJECT,)), "format")
    for text, is_valid in (
        (json.dumps(ARGUMENTS, indent=4, ensure_ascii=False), True),
        ("{" + "\n " * 3, False),
    ):
        (matcher := start.copy()).consume(tokenizer.encode(text))
        assert is_valid == (not matcher.error)


def test_a_template_that_knows_only_alternating_turns():
    strict = "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    strict += "{{ raise_exception('no') }}{% endif %}[{{ m.content }}]{% endfor %}"
    assert check_nothing_is_lost(chat_format(strict)).count(f"<tool_call>\n{CALL}") == 2


def test_deepseek4_is_given_a_template():
    config = Checkpoint.in_folder(tiny.FIXTURES / "deepseek4").json("config.json")
    chat = chat_format(recipe_for(config, "deepseek4").template)
    assert (
        f"QUESTION<｜Assistant｜></think>\n\n{FORMS['dsml']}<｜end▁of▁sentence｜>"
        in check_nothing_is_lost(chat)
    )
    prompt, _ = chat.render([{"role": "user", "content": "Hi"}], (), {"enable_thinking": True})
    assert prompt == "<|endoftext|><｜User｜>Hi<｜Assistant｜><think>"


def test_an_effort_is_put_in_the_templates_own_words():
    chat = chat_format("{{ reasoning_effort in ('xhigh', 'medium', 'low') }}")
    asked = (None, "none", "minimal", "medium", "high", "x-high", "max")
    assert list(map(chat.effort, asked)) == [None, None, "low", "medium", *["xhigh"] * 3]
    assert chat_format("{{ 'low' }}").effort("low") is None
