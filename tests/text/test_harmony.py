"""gpt-oss's channels: the parser, the template, and a server whose model is made to write them."""

import json
from pathlib import Path

import openai
import pytest

from stretto import LLM, load_tokenizer
from stretto.text.reply import CHANNELS, Reply
from tests.support import tiny
from tests.support.serving import LETTERS, server
from tests.support.system import llama_cpp_source
from tests.support.tool_calls import ARGUMENTS, JSON, TOOLS, chat_format, check_nothing_is_lost

CONTROLS = [
    f"<|{n}|>" for n in ("start", "end", "message", "channel", "constrain", "return", "call")
]
THOUGHT = "<|channel|>analysis<|message|>Hm <|.<|end|><|start|>assistant"
TEMPLATE = (
    "<|start|>system<|message|>{{ reasoning_effort }}{{ tools | tojson if tools }}<|end|>"
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0] | tojson }}<|call|>{% endif %}<|end|>{% endfor %}"
    "<|start|>assistant{# <|channel|>analysis<|message|> #}"
)


@pytest.mark.parametrize("size", [1, 3, 10**6])
@pytest.mark.parametrize(
    ("rest", "text", "calls"),
    [
        ("<|channel|>final<|message|>Yes <|.", "Yes <|.", 0),
        (f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}", "", 1),
        (f" to=functions.weather<|channel|>commentary json<|message|>{JSON}", "", 1),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.weather<|constrain|>json<|message|>{JSON}",
            "Wait.",
            1,
        ),
        ("<|channel|>fin", "", 0),
    ],
)
def test_channels_are_parted_however_the_text_is_cut(rest, text, calls, size):
    reply, whole = Reply(CHANNELS, tools=TOOLS), THOUGHT + rest
    for at in range(0, len(whole), size):
        reply.feed(whole[at : at + size])
    reply.feed("", last=True)
    assert (reply.reasoning, reply.text) == ("Hm <|.", text)
    assert [(call.name, call.parsed) for call in reply.calls] == [("weather", ARGUMENTS)] * calls


@pytest.mark.llama_cpp
def test_the_real_template_writes_calls_that_we_read():
    path = Path(llama_cpp_source(), "models/templates/openai-gpt-oss-120b.jinja")
    turns = check_nothing_is_lost(chat_format(path.read_text(encoding="utf-8"))).split("<|call|>")
    assert len(turns) == 3
    reply = Reply(CHANNELS, tools=TOOLS)
    reply.feed(turns[0].rpartition("<|start|>assistant")[2], last=True)
    assert [(call.name, call.parsed) for call in reply.calls] == [("weather", ARGUMENTS)]


def test_calls_made_together_are_told_one_by_one():
    prompt = check_nothing_is_lost(chat_format(TEMPLATE))
    assert [part.count("SUNNY") for part in prompt.split("<|call|>")] == [0, 1, 0]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    tokens = [*tiny.SPECIAL, *CONTROLS]
    ids = [0, 1, 2, *range(len(tiny.TOKENS), len(tiny.TOKENS) + len(CONTROLS))]
    pipeline = tiny.tokenizer_json(added_tokens=list(map(tiny.added_token, ids, tokens)))
    folder = tmp_path_factory.mktemp("harmony")
    return tiny.write_model(folder, pipeline=pipeline, template=TEMPLATE, vocab_size=ids[-1] + 1)


@pytest.fixture(scope="module")
def ask(path):
    with server(path) as process, openai.OpenAI(base_url=f"{process.url}/v1", api_key="-") as sdk:
        asked = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "seed": 1}
        yield lambda **more: sdk.chat.completions.create(**asked, **more).choices[0]


def test_a_message_ends_without_ending_the_turn(path):
    tokenizer = load_tokenizer(path)
    stops = {tokenizer.decode([token]) for token in tokenizer.vocabulary.stops}
    assert stops & set(CONTROLS) == {"<|return|>", "<|call|>"}


def test_python_gets_the_answer_without_headers(path):
    with LLM(path) as llm:
        bias = {llm.tokenize("<|channel|>")[0]: 100}
        done = llm.chat([{"role": "user", "content": "Hi"}], logit_bias=bias, max_tokens=3)
        assert (len(done.tokens), done.text) == (3, "")


def test_a_required_call_after_reasoning_that_is_cut_short(ask):
    schema = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"]}
    function = {"name": "f", "parameters": schema | {"additionalProperties": False}}
    choice = ask(
        tools=[{"type": "function", "function": function}],
        tool_choice="required",
        logit_bias=LETTERS,
        extra_body={"thinking": {"type": "enabled", "budget_tokens": 5}},
    )
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"n": 7})
    assert len(choice.message.reasoning_content.strip()) == 5
    assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")


def test_a_schema_holds_within_the_final_channel(ask):
    format = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": [[1, 2]]}}}
    assert json.loads(ask(response_format=format).message.content) == [1, 2]


def test_a_call_without_a_result_stays_in_the_conversation():
    call = {"function": {"name": "weather", "arguments": {}}}
    said = {"role": "assistant", "content": "LOOKING", "tool_calls": [call]}
    turns = [{"role": "user", "content": "Hi"}, said, {"role": "user", "content": "Never mind"}]
    before, after = chat_format(TEMPLATE).render(turns, TOOLS)[0].split("<|call|>")
    assert "LOOKING" in before
    assert "Never mind" in after


def test_stop_strings_wait_for_the_answer(ask):
    format = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": [[1, 2]]}}}
    content = ask(response_format=format, stop=["<", "final", ">", "2"]).message.content
    assert "".join(content.split()) == "[1,"
