"""The built-in templates with tools write what the published ones write, and are read alike."""

from pathlib import Path

import pytest

from stretto.text.full_forms import FULL_FORMS
from stretto.text.reply import Reply
from stretto.text.sandbox import Template
from stretto.text.tools.tool import Tool
from stretto.text.turn_forms import form_shown_by
from tests.support.real_templates import model_with
from tests.support.system import llama_cpp_source

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "The city"},
        "days": {"type": "integer"},
        "unit": {"type": "string", "description": "The unit", "enum": ["c", "f"]},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["city"],
}
TOOLS = [Tool("weather", "Looks it up", SCHEMA).for_template()]
ARGUMENTS = {"city": "Oslo", "days": 2, "tags": ["a"]}
CALLS = [
    {"id": f"{n:09}", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    for n in range(2)
]
RESULTS = [
    {"role": "tool", "content": f"Result {n}", "name": "weather", "tool_call_id": f"{n:09}"}
    for n in range(2)
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "First"},
    {"role": "assistant", "content": "Answer"},
    {"role": "user", "content": "Second"},
]
PUBLISHED = {
    "gpt-oss": "openai-gpt-oss-120b",
    "gemma4-large": "google-gemma-4-31B-it",
    "glm-4.7": "GLM-4.7-Flash",
    "laguna": "poolside-Laguna-XS.2",
    "laguna-s": "poolside-Laguna-S-2.1",
    "lfm2": "LFM2.5-8B-A1B",
    "mistral-v11": "Mistral-Small-3.2-24B-Instruct-2506",
    "mistral-v13": "mistralai-Ministral-3-14B-Reasoning-2512",
    "nemotron-3": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "qwen3": "Qwen-Qwen3-0.6B",
    "qwen3.5": "Qwen3.5-4B",
}
WITHOUT_REASONING = ("mistral-v7-tekken", "mistral-v11", "olmo3", "qwen3-instruct")


def published_source(name):
    path = Path(llama_cpp_source(), "models/templates", f"{PUBLISHED[name]}.jinja")
    return path.read_text(encoding="utf-8")


def render(source, messages, **variables):
    values = {"add_generation_prompt": True, "bos_token": "", "eos_token": "</s>", **variables}
    return Template(source, "the template").render({"messages": messages, **values})


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
def test_a_form_writes_what_the_published_template_writes(name, variables):
    published = published_source(name)
    count = 1 if name == "gpt-oss" else 2  # It has one call in a turn.
    calling = {"role": "assistant", "content": "", "tool_calls": CALLS[:count]}
    session = [*CHAT, calling, *RESULTS[:count]]
    later = [*session, {"role": "assistant", "content": "Mild"}, CHAT[1]]
    cases = [(CHAT, {}), *((messages, {"tools": TOOLS}) for messages in (CHAT, session, later))]
    if name == "mistral-v11":  # That template does not move the tools on to the last question.
        cases.pop()
    for messages, tools in cases:
        expected = render(published, messages, **tools, **variables)
        # Laguna's template spells its BOS out, and gpt-oss's quotes a result, as Harmony does not.
        expected = expected.removeprefix("\u3008|EOS|\u3009").replace('"Result 0"', "Result 0")
        assert render(FULL_FORMS[name].jinja(), messages, **tools, **variables) == expected


@pytest.mark.parametrize("name", FULL_FORMS)
def test_a_forms_calls_are_read_back(name):
    source = FULL_FORMS[name].jinja()
    _, chat = model_with(source)
    assert chat.has_own_form
    calling = {"role": "assistant", "content": "", "tool_calls": CALLS[:1]}
    tools = [Tool("weather", "Looks it up", SCHEMA)]
    prompt, _ = chat.render([*CHAT, calling, RESULTS[0]], tools)
    assert all(text in prompt for text in ("Be brief.", "Looks it up", "Oslo", "Result 0"))
    reply = Reply(chat.markers, False, chat.form, tools)
    reply.feed(chat.form.spell([CALLS[0]["function"]]), last=True)
    assert [(call.name, call.parsed) for call in reply.calls] == [("weather", ARGUMENTS)]
    assert chat.reasons == (name not in WITHOUT_REASONING)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_form_is_read_as_the_published_template_is(name):
    _, own = model_with(FULL_FORMS[name].jinja())
    _, published = model_with(published_source(name))
    assert own.markers == published.markers
    call = [CALLS[0]["function"]]
    assert own.form.spell(call) == published.form.spell(call)


@pytest.mark.parametrize("name", FULL_FORMS)
def test_a_form_shows_every_part_of_a_nested_schema(name):
    inner = {"type": "object", "properties": {"WORD1": {"type": ["string", "null"]}}}
    fields = {
        "list": {"type": "array", "items": inner},
        "either": {"anyOf": [{"enum": ["WORD2"]}, {"type": "null"}], "description": "WORD3"},
        "type": {"type": "array"},
        "anything": True,
    }
    tools = [Tool("f", "WORD4", {"type": "object", "properties": fields}), Tool("bare")]
    text = render(FULL_FORMS[name].jinja(), CHAT, tools=[tool.for_template() for tool in tools])
    assert all(word in text for word in ("WORD1", "WORD2", "WORD3", "WORD4", "bare"))


@pytest.mark.parametrize(
    ("added", "name"),
    [
        ([], "mistral-v7-tekken"),
        (["[ARGS]", "[CALL_ID]"], "mistral-v11"),
        (["[ARGS]", "[CALL_ID]", "[THINK]"], "mistral-v13"),
    ],
)
def test_mistrals_tokens_show_its_version(added, name):
    tokens = ["[SYSTEM_PROMPT]", "[INST]", "[/INST]", *added]
    assert form_shown_by(tokens, is_byte_level=True) == name
