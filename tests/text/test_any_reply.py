"""Whatever a model writes, and whatever schema a tool has, the reply can be parsed."""

import json
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from stretto.text.lark import Lark
from stretto.text.reply import CHANNELS, Kind, Markers, Reply
from stretto.text.schemas.document import SchemaError
from stretto.text.tools import harmony
from stretto.text.tools.form import loads_or_text
from stretto.text.tools.tool import Tool
from tests.support.fuzzing import documents, tries
from tests.support.tool_calls import FORMS, THINK, TOOLS, form_of, tokenizer_with

CHANNELED = (
    f"{harmony.ANALYSIS}Hm.{CHANNELS.closing}<|channel|>commentary to=functions.weather json"
    f'{harmony.BODY}{{"days": 2}}{CHANNELS.closing}{harmony.FINAL}Sun.'
)
ANSWERS = {s: f" <think>\nHm. </think>\n{text} So." for s, text in FORMS.items()}
ANSWERS["channels"] = CHANNELED
SLIPS = [*'{}[]",:\\<> \n', '"name"', '"\\ud800"', "1e999", "9" * 5000, "[" * 2000, "null"]


@pytest.mark.parametrize("syntax", ANSWERS)
@tries(15)
@given(data=st.data())
def test_any_answer_parses_alike_however_it_is_cut(syntax, data):
    text, form = ANSWERS[syntax], form_of(syntax)
    for _ in range(data.draw(st.integers(0, 4))):
        start, other = (data.draw(st.integers(0, len(text))) for _ in range(2))
        slip = data.draw(st.sampled_from(["", text[other:][:30], *SLIPS]) | st.text(max_size=2))
        text = text[:start] + slip + text[start + data.draw(st.sampled_from([0, 1, 9, 999])) :]
    interrupted = Markers(THINK.opening, THINK.closing, f"\n{form.openings[0]}")
    kinds = [CHANNELS] if syntax == "channels" else [THINK, interrupted, None]
    start = data.draw(st.sampled_from(kinds)), data.draw(st.booleans()), form, TOOLS

    def parse(size):
        reply = Reply(*start)
        deltas = [d for at in range(0, len(text), size) for d in reply.feed(text[at : at + size])]
        deltas += reply.feed("", last=True)
        told = {kind: "".join(d.text for d in deltas if d.kind is kind) for kind in Kind}
        assert (told[Kind.REASONING], told[Kind.TEXT]) == (reply.reasoning, reply.text)
        assert told[Kind.ARGUMENTS] == "".join(call.arguments for call in reply.calls)
        calls = [(call.name, call.arguments, call.parsed) for call in reply.calls]
        json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()  # as the server must
        return reply.reasoning, reply.text, calls

    assert parse(len(text) + 1) == parse(1) == parse(data.draw(st.integers(2, 20)))


@pytest.mark.parametrize("text", ["1e999", '["\\ud800"]', "NaN", "[" * 70 + "]" * 70])
def test_json_that_cannot_be_sent_on_stays_text(text):
    assert loads_or_text(text) == text


KEYWORDS = ["type", "properties", "required", "anyOf", "enum", "items", "$ref", "#/properties"]
KEYWORDS += ["string", "array", "object", "city", "pattern", "maxLength", "minItems", "const"]


@tries(150)
@given(
    st.sampled_from(list(ANSWERS)),
    st.dictionaries(st.sampled_from(KEYWORDS), documents(KEYWORDS), max_size=3),
    st.sampled_from([{}, {"type": "string"}, {"type": "array"}, {"type": "object"}]),
)
@example("pairs", {"anyOf": 1}, {})
def test_any_schema_of_a_tool_lets_its_calls_be_read(syntax, schema, kind):
    form, tools = form_of(syntax), [Tool("weather", "", {"properties": {"city": schema | kind}})]
    with suppress(SchemaError):
        form.grammar(Lark(tokenizer_with()), [tools[0].signature()], parallel=True)
    reply = Reply(CHANNELS if syntax == "channels" else THINK, False, form, tools)
    reply.feed(ANSWERS[syntax], last=True)
    assert reply.calls[0].name == "weather"
