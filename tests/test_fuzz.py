"""Whatever a parser is given, it answers or refuses. STRETTO_FUZZ=50 tries 50 times as much."""

import json
import os
from contextlib import suppress

import click
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stretto import StrettoError
from stretto.base import rules
from stretto.base.settings import Settings
from stretto.cli import stretto as group
from stretto.cli.migration import devices
from stretto.cli.migration.table import PROFILE_VARIABLES, ROWS, VARIABLES
from stretto.cli.serve import serve
from stretto.formats.header import read_header
from stretto.formats.model_file import open_model
from stretto.planning.fitting import make_plan
from stretto.text.grammar import Lark
from stretto.text.reply import CHANNELS, Kind, Markers, Reply
from stretto.text.tokenizer import Tokenizer
from stretto.text.tools import harmony
from stretto.text.tools.choice import form_of
from stretto.text.tools.form import Tool, loads_or_text
from tests.compat.test_rules import NOW
from tests.support import tiny
from tests.text.test_tools import FORMS, THINK, TOOLS, tokenizer_with


def tries(count):
    return settings(max_examples=count * int(os.environ.get("STRETTO_FUZZ", "1")))


def documents(words):
    return st.recursive(
        st.sampled_from([None, True, 0, 1, -1, 2.5, 10**30, 1e999, "", "\ud800", *words]),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(words), inner, max_size=3)
        ),
        max_leaves=8,
    )


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@tries(120)
@given(st.sampled_from(sorted(tiny.FIXTURES.glob("*/peer.gguf"))), st.data())
def test_a_damaged_file_of_any_family_is_planned_or_refused(scratch, source, data):
    """A byte is changed where it means something: in the type or the value that follows a name."""
    content, header = bytearray(source.read_bytes()), read_header(source)
    names = st.sampled_from(list(header.values)) | st.sampled_from([e.name for e in header.entries])
    byte = st.sampled_from([0, 1, 2, 3, 5, 6, 8, 9, 12, 32, 127, 128, 255])
    for name, skip, value in data.draw(st.lists(st.tuples(names, st.integers(0, 27), byte))):
        content[source.read_bytes().index(name.encode()) + len(name) + skip] = value
    kept = data.draw(st.sampled_from([None] * 5 + [-40]) | st.integers(0, header.size))
    (path := scratch / "damaged.gguf").write_bytes(content[:kept])
    try:
        file = open_model(path)
        make_plan(file, Settings(device="cpu", ctx_size=64))
        Tokenizer(file.metadata).encode("Hi there")
    except StrettoError as error:
        assert str(error).isprintable()
    else:
        assert kept is None


CHANNELED = (
    f"{harmony.ANALYSIS}Hm.{CHANNELS.closing}<|channel|>commentary to=functions.weather json"
    f'{harmony.BODY}{{"days": 2}}{CHANNELS.closing}{harmony.FINAL}Sun.'
)
ANSWERS = {s: f" <think>\nHm. </think>\n{text} So." for s, text in FORMS.items()}
ANSWERS[f"{harmony.ANALYSIS} <|call|>"] = CHANNELED
SLIPS = [*'{}[]",:\\<> \n', '"name"', '"\\ud800"', "1e999", "9" * 5000, "[" * 2000, "null"]


@pytest.mark.parametrize("signs", ANSWERS)
@tries(15)
@given(data=st.data())
def test_any_answer_parses_alike_however_it_is_cut(signs, data):
    text, form = ANSWERS[signs], form_of(signs)
    for _ in range(data.draw(st.integers(0, 4))):
        start, other = (data.draw(st.integers(0, len(text))) for _ in range(2))
        slip = data.draw(st.sampled_from(["", text[other:][:30], *SLIPS]) | st.text(max_size=2))
        text = text[:start] + slip + text[start + data.draw(st.sampled_from([0, 1, 9, 999])) :]
    interrupted = Markers(THINK.opening, THINK.closing, f"\n{form.openings[0]}")
    kinds = [CHANNELS] if "<|call|>" in signs else [THINK, interrupted, None]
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
@example("<arg_key>", {"anyOf": 1}, {})
def test_any_schema_of_a_tool_lets_its_calls_be_read(signs, schema, kind):
    form, tools = form_of(signs), [Tool("weather", "", {"properties": {"city": schema | kind}})]
    with suppress(StrettoError, TypeError):  # The server turns the latter into the former.
        form.grammar(Lark(tokenizer_with()), tools, parallel=True)
    reply = Reply(CHANNELS if "<|call|>" in signs else THINK, False, form, tools)
    reply.feed(ANSWERS[signs], last=True)
    assert reply.calls[0].name == "weather"


RULE_WORDS = ["context", "template", "{modelId}", "in", "eq", "gt", "contains", "_", "hiddenSize"]
ENTRIES = st.fixed_dictionaries(
    {"value": documents(RULE_WORDS)},
    optional={"match": st.dictionaries(st.sampled_from(list(rules.FACTS)), documents(RULE_WORDS))},
)


@tries(150)
@given(st.sampled_from(list(rules.DEFAULTS)), st.lists(ENTRIES, max_size=2), st.data())
def test_any_file_of_rules_decides_or_is_refused(scratch, name, table, data):
    text = json.dumps({name: [*table, *rules.DEFAULTS[name]]})
    slip = data.draw(st.sampled_from(["1", "9" * 5000, "[" * 900 + "]" * 900, "\0", "\udcff"]))
    (path := scratch / "rules.json").write_text(
        text.replace("1", slip, 1), errors="surrogateescape"
    )
    try:
        assert rules.Rules.load(path).decide(name, NOW).entry >= 0
    except StrettoError as error:
        assert path.name in str(error)


FLAGS = {*ROWS, *(flag for each in serve.params for flag in each.opts if flag.startswith("-"))}
FLAGS -= {"-h", "--help", "--help-all", "--usage", "--version", "--list-devices", "--log-file"}
NAMES = [name for row in (*VARIABLES, *PROFILE_VARIABLES) for name in row.names.split()]
VALUES = st.sampled_from(
    [
        *("", " ", "0", "1", "-1", "0.5", "nan", "inf", "1e999", "9" * 30, "9" * 5000, "²", "٣"),
        *("on", "off", "none", "all", "auto", "CUDA0,CUDA1", "0,0", "3-1", "0-99999999999", ","),
        *("${UNSET}", "${UNSET:-2}", "~nobody-at-all/x", "\ud800", "{", "[]", "a{9999999999}=CPU"),
        *("(" * 2000 + "=CPU", "[" * 2000, "1+inf", "0xf", "a/b:c", 7, 0.5, True),
    ]
)


@tries(150)
@given(
    st.dictionaries(st.sampled_from(sorted(FLAGS)), st.lists(VALUES, max_size=1), max_size=2),
    st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=1),
    st.just({}) | st.dictionaries(st.sampled_from(["argv", "environment", "x"]), documents(["-t"])),
    st.integers(0, 2),
)
@example({"--override-tensor": ["a{9999999999}=CPU"]}, {}, {}, 0)
@example({"--api-key-file": ["\ud800"]}, {}, {}, 0)
def test_any_launch_file_resolves_or_is_refused(scratch, flags, environment, changes, gpus):
    words = ["-m", "m.gguf", *(word for flag, value in flags.items() for word in (flag, *value))]
    profile = {"argv": words, "environment": environment} | changes
    (path := scratch / "launch.json").write_text(json.dumps({"chat": profile}))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(scratch)
        patch.setattr(devices, "hardware_gpus", lambda: gpus)
        patch.setattr("stretto.cli.serve.hardware_gpus", lambda: gpus)
        with suppress(StrettoError, click.ClickException, OSError):  # Each is told in one line.
            group(["serve", "--dry-run", "--launch", str(path)], standalone_mode=False)
