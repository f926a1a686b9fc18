"""Tool calls and reasoning: parsers, grammars, and the fitting of conversations to templates."""

import json
import os
import random
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.engine.constraints import Constraints, ConstraintState
from stretto.formats.metadata import Metadata
from stretto.models.checkpoints import recipe_for
from stretto.store.checkpoint import Checkpoint
from stretto.text.chat_format import ChatFormat
from stretto.text.grammar import Grammars, Lark, json_grammar
from stretto.text.reply import Kind, Markers, Reply
from stretto.text.template import ChatTemplate
from stretto.text.tokenizer import Tokenizer
from stretto.text.tools.choice import form_of
from stretto.text.tools.form import Tool
from tests.support import tiny

PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string", "pattern": r"^\d+$", "maxLength": 2},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"]}
TOOLS = [Tool("weather", "Forecast", SCHEMA | {"additionalProperties": False})]
ARGUMENTS = {"city": 'Å "x" }\n1', "days": 2, "tags": ["a"]}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL = f'{{"name": "weather", "arguments": {JSON}}}'
XML = "".join(
    f"<parameter={name}>\n{value if name == 'city' else json.dumps(value)}\n</parameter>\n"
    for name, value in ARGUMENTS.items()
)
XML = f"<tool_call>\n<function=weather>\n{XML}</function>\n</tool_call>"
GEMMA = f"{{city:'{ARGUMENTS['city']}',days:2,tags:['a']}}".replace("'", '<|"|>')
GEMMA = f"<|tool_call>call:weather{GEMMA}<tool_call|>"
PAIRS = "".join(
    f"<arg_key>{name}</arg_key>~<arg_value>{value if name == 'city' else json.dumps(value)}"
    "</arg_value>~"
    for name, value in ARGUMENTS.items()
)
PAIRS = "~".join([f"<tool_call>weather~{PAIRS}</tool_call>"] * 2)
DSML = "".join(
    f'<~parameter name="{name}" string="{json.dumps(name == "city")}">'
    f"{value if name == 'city' else json.dumps(value)}</~parameter>\n"
    for name, value in ARGUMENTS.items()
)
DSML = f'<~invoke name="weather">\n{DSML}</~invoke>\n'
DSML = f"<~tool_calls>\n{DSML * 2}</~tool_calls>".replace("~", "｜DSML｜")
# The signs of a template, and how its model writes calls.
FORMS = {
    '<tool_call> "arguments"': "\n".join([f"<tool_call>\n{CALL}\n</tool_call>"] * 2),
    "<function= <parameter=": f"{XML}\n{XML}",
    "<|tool_call>": GEMMA * 2,
    "｜DSML｜ tool_calls>": DSML,
    "<arg_key>": PAIRS.replace("~", ""),
    "<arg_key> </arg_key>\\n": PAIRS.replace("~", "\n"),
    "[TOOL_CALLS]": f"[TOOL_CALLS][{CALL}, {CALL}]",
    "[TOOL_CALLS] [ARGS]": f"[TOOL_CALLS]weather[ARGS]{JSON}" * 2,
    "[TOOL_CALLS] [ARGS] [CALL_ID]": f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{JSON}" * 2,
    "<|start_of_role|> <|tool_call|>": f"<|tool_call|>[{CALL}, {CALL}]",
    '<|start_header_id|> "parameters": ': CALL.replace("arguments", "parameters"),
}
MARKERS = [
    "<tool_call>",
    "</tool_call>",
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "[TOOL_CALLS]",
    "[ARGS]",
    "<arg_key>",
    "</arg_value>",
    "｜DSML｜",
]
THINK = Markers("<think>", "</think>")
every_form = pytest.mark.parametrize("signs", FORMS)


def tokenizer_with(template="", marker_kind=3):
    values = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tiny.TOKENS + MARKERS,
        "merges": tiny.MERGES,
    }
    values |= {"token_type": [3] * 3 + [1] * 266 + [marker_kind] * len(MARKERS), "bos_token_id": 0}
    keys = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return Tokenizer(Metadata("test", keys | {"tokenizer.chat_template": template}))


def parsed(form, text, size=10**6, tools=TOOLS):
    reply = Reply(THINK, False, form, tools)
    deltas = [d for at in range(0, len(text), size) for d in reply.feed(text[at : at + size])]
    return reply, deltas + reply.feed("", last=True)


@every_form
@pytest.mark.parametrize("size", [1, 2, 7, 10**6])
def test_calls_are_read_however_the_text_is_cut(signs, size):
    form = form_of(signs)
    before = "" if form.leads_answer else "Let me < see."
    reply, deltas = parsed(form, f"<think>\nHm.\n</think>\n\n{before}\n{FORMS[signs]}\n", size)
    assert (reply.reasoning, reply.text) == ("Hm.", before)
    assert [(c.name, c.parsed) for c in reply.calls] == [("weather", ARGUMENTS)] * (
        2 - form.leads_answer
    )
    assert len({call.id for call in reply.calls}) == len(reply.calls)
    streamed = [d.text for d in deltas if d.kind is Kind.ARGUMENTS and d.call == 0]
    assert "".join(streamed) == reply.calls[0].arguments
    assert size > 1 or len(streamed) > 5


@every_form
@settings(max_examples=150)
@given(data=st.data())
def test_any_text_parses_the_same_in_pieces_and_what_is_no_call_is_kept(signs, data):
    whole, form = FORMS[signs], form_of(signs)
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
    (call,) = parsed(form_of('<tool_call> "arguments"'), text)[0].calls
    assert (call.name, call.arguments) == ("f", arguments)


@every_form
@pytest.mark.parametrize("marker_kind", [3, 4], ids=["control", "plain"])
def test_the_grammar_takes_real_calls_and_makes_only_valid_ones(signs, marker_kind):
    tokenizer, form, rng = tokenizer_with(marker_kind=marker_kind), form_of(signs), random.Random(0)
    lark = Lark(tokenizer)
    start = Grammars(tokenizer).compile(
        lark.source(form.grammar(lark, TOOLS, parallel=True)), "tools"
    )
    (matcher := start.copy()).consume([*tokenizer.encode(FORMS[signs]), 2])
    assert not matcher.error
    endings = ("\n</parameter>\n", '<|"|>', "</arg_value>", "</｜DSML｜parameter>", '"')
    ending = next(each for each in endings if each in FORMS[signs])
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


@pytest.mark.parametrize("signs", [signs for signs in FORMS if "header" not in signs])
def test_a_lazy_grammar_starts_at_a_call_even_within_reasoning(signs):
    tokenizer, form = tokenizer_with(), form_of(signs)
    lark, trigger = Lark(tokenizer), form.openings[0]
    grammar = lark.source(form.grammar(lark, [TOOLS[0].unordered()], parallel=True))
    markers = Markers("<think>", "</think>", f"\n{trigger}")
    constraints = Constraints(
        matcher=Grammars(tokenizer).compile(grammar, "tools"), trigger=trigger, markers=markers
    )
    steering, text, masks = (
        ConstraintState(constraints, tokenizer),
        f"<think>Hm.\n{FORMS[signs]}",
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
    start = Grammars(tokenizer).compile(json_grammar({"type": "object"}), "format")
    for text, is_valid in (
        (json.dumps(ARGUMENTS, indent=4, ensure_ascii=False), True),
        ("{" + "\n " * 3, False),
    ):
        (matcher := start.copy()).consume(tokenizer.encode(text))
        assert is_valid == (not matcher.error)


def chat_format(template):
    return ChatFormat(ChatTemplate(tokenizer_with(template).vocabulary))


def call(number):
    return {"id": f"call_{number}", "function": {"name": "weather", "arguments": JSON}}


AGENT = [
    {"role": "system", "content": "x-anthropic-billing-header: cch=1;\nRULES"},
    {"role": "user", "content": "CONTEXT"},
    {"role": "user", "content": "QUESTION"},
    {"role": "assistant", "content": None, "tool_calls": [call(1), call(2)]},
    {"role": "tool", "tool_call_id": "call_1", "content": "SUNNY"},
    {"role": "tool", "tool_call_id": "call_2", "content": "RAINY"},
    {"role": "user", "content": "ASIDE"},
    {"role": "assistant", "content": "ANSWER", "tool_calls": None},
    {"role": "system", "content": "REMINDER"},
    {"role": "user", "content": "MORE"},
]


def check_nothing_is_lost(chat):
    prompt, _ = chat.render(AGENT, TOOLS)
    places = [
        prompt.index(word)
        for word in ("QUESTION", "SUNNY", "RAINY", "ASIDE", "ANSWER", "REMINDER", "MORE")
    ]
    assert places == sorted(places)
    assert all(word in prompt for word in ("RULES", "Forecast"))
    assert "billing" not in prompt
    return prompt


def test_a_template_that_knows_only_alternating_turns():
    strict = "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    strict += "{{ raise_exception('no') }}{% endif %}[{{ m.content }}]{% endfor %}"
    assert check_nothing_is_lost(chat_format(strict)).count(f"<tool_call>\n{CALL}") == 2


@pytest.mark.skipif(
    "LLAMA_CPP_SOURCE" not in os.environ, reason="set LLAMA_CPP_SOURCE to a checkout"
)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "Hermes"),
        ("Qwen-Qwen3-0.6B", "Hermes"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "Hermes"),
        ("ibm-granite-granite-4.0", "Hermes"),
        ("Qwen3-Coder", "QwenXml"),
        ("Qwen3.5-4B", "QwenXml"),
        ("meta-llama-Llama-3.1-8B-Instruct", "Llama3"),
        ("meta-llama-Llama-3.2-3B-Instruct", "Llama3"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "Listed"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "MistralNamed"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "MistralNamed"),
        ("ibm-granite-granite-3.3-2B-Instruct", "Listed"),
        ("poolside-Laguna-XS.2", "KeysAndValues"),
        ("poolside-Laguna-XS-2.1", "KeysAndValues"),
        ("poolside-Laguna-S-2.1", "KeysAndValues"),
        ("deepseek-ai-DeepSeek-V4", "Dsml"),
        ("deepseek-ai-DeepSeek-V4-Flash-0731", "Dsml"),
        ("google-gemma-4-31B-it", "Gemma"),
        ("google-gemma-2-2b-it", "Hermes"),
        ("microsoft-Phi-3.5-mini-instruct", "Hermes"),
    ],
)
def test_real_templates_write_calls_that_we_read(name, form):
    path = Path(os.environ["LLAMA_CPP_SOURCE"], "models/templates", f"{name}.jinja")
    chat = chat_format(path.read_text(encoding="utf-8"))
    assert type(chat.form).__name__ == form
    turn = check_nothing_is_lost(chat).partition("QUESTION")[2].partition("SUNNY")[0]
    reply, _ = parsed(chat.form, turn[turn.index(chat.form.openings[0]) :])
    assert [(call.name, call.parsed) for call in reply.calls] == [("weather", ARGUMENTS)] * 2


def test_deepseek4_is_given_a_template():
    config = Checkpoint.in_folder(tiny.FIXTURES / "deepseek4").json("config.json")
    chat = chat_format(recipe_for(config, "deepseek4").template)
    assert (
        f"QUESTION<｜Assistant｜></think>\n\n{DSML}<｜end▁of▁sentence｜>"
        in check_nothing_is_lost(chat)
    )
    prompt, _ = chat.render([{"role": "user", "content": "Hi"}], (), {"enable_thinking": True})
    assert prompt == "<|endoftext|><｜User｜>Hi<｜Assistant｜><think>"


def test_an_effort_is_put_in_the_templates_own_words():
    chat = chat_format("{{ reasoning_effort in ('xhigh', 'medium', 'low') }}")
    asked = (None, "none", "minimal", "medium", "high", "x-high", "max")
    assert list(map(chat.effort, asked)) == [None, None, "low", "medium", *["xhigh"] * 3]
    assert chat_format("{{ 'low' }}").effort("low") is None
