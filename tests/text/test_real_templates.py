"""Every template of llama.cpp's that writes a call has that call read back and enforced."""

import json
from functools import cache
from types import SimpleNamespace

import pytest

from stretto.chat.grammars import with_grammar
from stretto.engine.constraints import Constraints, ConstraintState
from stretto.text.escaping import unescape
from stretto.text.grammar import Grammars
from stretto.text.reply import Kind, Reply
from stretto.text.tools.tool import Tool
from tests.support.real_templates import model_with, template_paths
from tests.support.tool_calls import check_nothing_is_lost

pytestmark = pytest.mark.llama_cpp

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "code": {"type": "string", "description": "Digits."},
    "days": {"type": "integer", "description": "How long."},
    "exact": {"type": "boolean", "description": "How well."},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Any."},
}
TOOLS = [
    Tool("weather", "Forecast", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),
    Tool("weather_now", "Now", {"type": "object", "properties": {}, "required": []}),
]
ARGUMENTS = {"city": "Å < {x}\n1", "code": "007", "days": 2, "exact": True, "tags": ["a", "b"]}
CALLS = [("weather", ARGUMENTS), ("weather_now", {})]
# Its arrays and objects are nested tags, so it is given the generic form.
UNREAD = {"MiniMax-M3"}


@cache
def load(name):
    (path,) = (path for path in template_paths() if path.stem == name)
    return model_with(path.read_text(encoding="utf-8"))


def history(calls, **fields):
    listed = [
        {"id": f"c{number}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "RESULT"} for c in listed]
    turn = {"role": "assistant", "content": "", "tool_calls": listed, **fields}
    return [{"role": "user", "content": "QUESTION"}, turn, *results]


@cache
def writers():
    """The templates that write a call themselves, in any of the ways that fields are given."""
    names = []
    for path in template_paths():
        _, chat = load(path.stem)
        if chat._abilities._probes.style:
            names.append(path.stem)
    return names


def own_turn(name, calls):
    """What a model with this template would write for these calls, up to its stop token."""
    _, chat = load(name)
    probes = chat._abilities._probes
    functions = [{"name": each, "arguments": arguments} for each, arguments in calls]
    listed = [
        {"id": f"abcdefgh{number}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]
    messages = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": "", "tool_calls": listed},
    ]
    tools = [tool.for_template() for tool in TOOLS]
    variables = {"add_generation_prompt": False}
    text = chat._template.render(chat._abilities.adapted(messages), tools, variables)
    text = text.partition("QUESTION")[2]
    start = text.index("weather")
    opening = " to=" if chat.markers.answer else chat.form.openings[0]
    start = text.rindex(opening, 0, start + len(opening)) if opening else start
    return probes.before_stop(text[start:]) or text[start:]


def read(name, text, size=10**6, is_reasoning=False):
    """Parse an answer as the engine passes it on: without the control tokens that are not shown."""
    tokenizer, chat = load(name)
    shown = tokenizer.controls_in([*chat.markers.spelled, *chat.form.openings, *chat.form.markers])
    parts = tokenizer.split_at_controls(text)
    kept = (part for part in parts if isinstance(part, str) or part in shown)
    text = "".join(part if isinstance(part, str) else tokenizer.decode([part]) for part in kept)
    reply = Reply(chat.markers, is_reasoning, chat.form, TOOLS)
    deltas = [d for at in range(0, len(text), size) for d in reply.feed(text[at : at + size])]
    deltas += reply.feed("", last=True)
    streamed = "".join(delta.text for delta in deltas if delta.kind is Kind.ARGUMENTS)
    assert streamed == "".join(call.arguments for call in reply.calls)
    return reply


def calls_of(reply):
    return [(call.name, call.parsed) for call in reply.calls]


def test_calls_round_trip_in_each_templates_own_form():
    assert {name for name in writers() if not load(name)[1].has_own_form} == UNREAD
    assert len(UNREAD) <= 0.05 * len(writers())
    for name in sorted(set(writers()) - UNREAD):
        chat = load(name)[1]
        calls = CALLS[: chat._abilities.most_calls]
        for each in (calls, CALLS[1:]):
            text = own_turn(name, each)
            for size in (1, 5, 10**6):
                reply = read(name, text, size)
                assert calls_of(reply) == each, (name, text)
                # Command R+ writes a message of its own after a turn that it does not end.
                assert not reply.text or "command-r-plus" in name, (name, text)


def test_whole_agent_sessions_are_rendered_with_their_calls():
    for name in sorted(set(writers()) - UNREAD):
        chat = load(name)[1]
        prompt, _ = chat.render(history(CALLS, content="Let me see."), TOOLS)
        turns = unescape(prompt).partition("QUESTION")[2]
        assert all(word in turns for word in ("weather_now", "007", "RESULT")), name
        assert "Forecast" in prompt, name
        check_nothing_is_lost(chat)


@cache
def constraints_of(name, must_call):
    tokenizer, chat = load(name)
    model = SimpleNamespace(tokenizer=tokenizer, grammars=Grammars(tokenizer), chat=chat)
    start = Constraints(markers=chat.markers)
    return with_grammar(start, model, None, TOOLS, must_call=must_call, parallel_calls=True)


def passes(name, text, *, must_call):
    """Tell whether the masks let a model write this text and then end its turn."""
    tokenizer, _ = load(name)
    state = ConstraintState(constraints_of(name, must_call), tokenizer)
    for token in [*tokenizer.encode_continuation(text), tokenizer.vocabulary.eos]:
        mask = state.allowed()
        if mask is not None and not mask[token // 8] >> token % 8 & 1:
            return False
        state.accept(token)
    return True


def test_the_grammar_of_each_form_takes_its_calls_and_no_others():
    forms = {repr(load(name)[1].form): name for name in writers() if name not in UNREAD}
    for name in forms.values():
        form = load(name)[1].form
        is_single = form.one_call_a_turn or getattr(form, "separator", "") is None
        calls = CALLS[:1] if is_single else CALLS
        good = form.spell([{"name": each, "arguments": arguments} for each, arguments in calls])
        bad = form.spell([{"name": "weather", "arguments": {"town": "Oslo"}}])
        assert calls_of(read(name, good)) == calls, (name, good)
        for must_call in (False, True):
            assert passes(name, good, must_call=must_call), (name, good)
            assert not passes(name, bad, must_call=must_call), (name, bad)
        prose = "The weather to=be: [1] <b> {x}\n>>> weather"
        assert passes(name, prose, must_call=False), name
        assert read(name, prose, 3).text == prose, name


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\nHm.\n</think>\n\nSun."),
        ("MiniMax-M3", "<mm:think>Hm.</mm:think>Sun."),
        ("tencent-Hy3", "<think:opensource>Hm.</think:opensource>Sun."),
        (
            "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
            "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Sun.<|END_RESPONSE|>",
        ),
        ("ibm-granite-granite-3.3-2B-Instruct", "<think>Hm.</think><response>Sun.</response>"),
        (
            "unsloth-Apriel-1.5",
            "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\nSun.\n[END FINAL RESPONSE]",
        ),
        ("upstage-Solar-Open-100B", "<|think|>Hm.<|end|><|begin|>assistant<|content|>Sun."),
        ("muse-spark", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Sun."),
        (
            "thinkingmachines-Inkling",
            "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Sun."
            "<|end_message|>",
        ),
        (
            "Kimi-K3",
            "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|>Sun."
            "<|close|>response<|sep|><|close|>message<|sep|>",
        ),
    ],
)
@pytest.mark.parametrize("size", [1, 10**6])
def test_reasoning_and_wrappers_are_taken_off_the_text(name, answer, size):
    reply = read(name, answer, size)
    assert (reply.reasoning, reply.text) == ("Hm.", "Sun.")


def test_text_and_reasoning_before_calls_are_told_apart_from_them():
    for name in sorted(set(writers()) - UNREAD):
        chat = load(name)[1]
        probes = chat._abilities._probes
        turn = probes.calls({"probe_number": 1}, text="Sun.", thought="Hm.")
        if chat.markers.answer or not 0 <= turn.find("Hm.") < turn.find("Sun.") < turn.find(
            "probe_"
        ):
            continue
        answer = turn[turn.index("Hm.") :]
        reply = Reply(chat.markers, True, chat.form, [Tool("probe_first")])
        for character in probes.before_stop(answer) or answer:
            reply.feed(character)
        reply.feed("", last=True)
        assert (reply.reasoning, reply.text) == ("Hm.", "Sun."), (name, answer)
        assert calls_of(reply) == [("probe_first", {"probe_number": 1})], (name, answer)


def test_an_answer_that_only_looks_like_granites_wrapper_is_kept():
    answer = "<response>Sun.</response>"
    assert read("ibm-granite-granite-3.3-2B-Instruct", answer).text == answer


def test_a_template_that_lists_no_tools_gets_them_with_its_own_form():
    _, chat = load("deepseek-ai-DeepSeek-V3.1")
    prompt, _ = chat.render([{"role": "user", "content": "Hi"}], TOOLS)
    assert "Forecast" in prompt
    assert "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜>" in prompt
