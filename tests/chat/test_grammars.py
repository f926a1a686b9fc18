"""Response formats and tools, from their schemas to the masks and the check of the answer."""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import pathlib
import random
import socket
import time
from functools import cache
from types import SimpleNamespace
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from stretto.base.errors import InputError, StrettoError
from stretto.chat.grammars import Constraint, check_reply, with_grammar
from stretto.engine import constraints as masks
from stretto.engine.constraints import Constraints, ConstraintState
from stretto.text.grammar import Grammars
from stretto.text.reply import CHANNELS, Reply
from stretto.text.schemas import check
from stretto.text.tools.tool import Tool
from tests.support.tool_calls import FORMS, THINK, form_of, tokenizer_with

HERMES = "hermes"
QWEN = "qwen-xml"
LLAMA = "bare-json"
HARMONY = "channels"
END_OF_TURN = 2
INTEGER = {"type": "integer"}
STRING = {"type": "string"}
every_form = pytest.mark.parametrize("syntax", [*FORMS, HARMONY])


@cache
def model(syntax=HERMES):
    tokenizer = tokenizer_with()
    chat = SimpleNamespace(form=form_of(syntax))
    return SimpleNamespace(tokenizer=tokenizer, grammars=Grammars(tokenizer), chat=chat)


def of_format(source, kind="json_schema"):
    return Constraints(matcher=Constraint(kind, source, "format").compile(model()))


def of_tools(syntax, tools, must_call=False):
    start = Constraints(markers=CHANNELS if syntax == HARMONY else THINK)
    return with_grammar(
        start, model(syntax), None, tools, must_call=must_call, parallel_calls=False
    )


def admits(constraints, text):
    tokenizer = model().tokenizer
    state = ConstraintState(constraints, tokenizer)
    for token in [*tokenizer.encode(text), END_OF_TURN]:
        mask = state.allowed()
        if mask is not None and not mask[token // 8] >> token % 8 & 1:
            return False
        state.accept(token)
    return True


def random_answer(constraints, rng):
    """Follow the masks at random, and leave free text soon."""
    tokenizer = model().tokenizer
    endings = ("\n</parameter>\n", '<|"|>', "</arg_value>", "</｜DSML｜parameter>", '"', "]", "}")
    matcher = constraints.matcher.copy()
    tokens = []
    while len(tokens) < 5000:
        bits = np.unpackbits(np.frombuffer(matcher.allowed(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits).tolist()
        if END_OF_TURN in allowed:
            return tokenizer.decode(tokens)
        pool = [token for token in allowed if token < 131 or token > 258] or allowed
        chosen = [rng.choice(pool)]
        tries_to_end = len(allowed) > 8 and rng.random() < 0.5
        for ending in rng.sample(endings, len(endings)) if tries_to_end else ():
            trial = matcher.copy()
            trial.consume(tokenizer.encode(ending))
            if not trial.error:
                chosen = tokenizer.encode(ending)
                break
        matcher.consume(chosen)
        assert not matcher.error
        tokens += chosen
    raise AssertionError(tokenizer.decode(tokens))


def read(text, syntax=None, tools=()):
    reply = Reply(CHANNELS if syntax == HARMONY else None, False, syntax and form_of(syntax), tools)
    reply.feed(text, last=True)
    return reply


def check_value(schema, value):
    check_reply(read(json.dumps(value)), Constraint("json_schema", schema, "format"), ())


def listing(required=True, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties] if required else [],
    }


class Colour(enum.Enum):
    RED = "red"
    ONE = "1"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Ordinary(pydantic.BaseModel):
    tags: set[str] = pydantic.Field(max_length=1)
    path: pathlib.Path
    key: pydantic.UUID4
    data: bytes
    counts: dict[Colour, int]
    colour: Colour
    price: decimal.Decimal = pydantic.Field(ge=0, le=100)
    pair: tuple[bool, Colour]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    address: ipaddress.IPv4Address
    day: datetime.date
    large: int = pydantic.Field(ge=0, lt=2**64)
    note: str | None = pydantic.Field(None, max_length=3)


ORDINARY = Ordinary.model_json_schema()
A, B = listing(a=INTEGER), listing(b=INTEGER)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (A, {"a": 1}, {"a": 1, "z": 1}),
        ({"items": listing(x=A)}, [{"x": {"a": 1}}], [{"x": {"a": 1, "z": 1}}]),
        ({"$ref": "#/$defs/a~1b", "$defs": {"a/b": A}}, {"a": 1}, {"a": 1, "z": 1}),
        ({"$ref": "#it", "definitions": {"a": A | {"$anchor": "it"}}}, {"a": 1}, {}),
        ({"anyOf": [A, B]}, {"b": 1}, {"b": 1, "z": 1}),
        ({"oneOf": [A, B]}, {"b": 1}, {"b": 1, "z": 1}),
        ({"allOf": [A, B]}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "z": 1}),
        ({"allOf": [listing(x=A), listing(x=B)]}, {"x": {"a": 1, "b": 2}}, {"x": {"a": 1}}),
        ({"$ref": "#/$defs/a", "$defs": {"a": A}} | B, {"a": 1, "b": 2}, {"b": 2}),
        (A | {"oneOf": [B, listing(c=STRING)]}, {"a": 1, "c": ""}, {"a": 1}),
        (A | {"required": ["a", "q"]}, {"a": 1, "q": []}, {"a": 1, "q": [], "z": 1}),
        (A | {"additionalProperties": STRING}, {"a": 1, "z": ""}, {"a": 1, "z": 1}),
        (A | {"minProperties": 2}, {"a": 1, "z": ""}, {"a": 1}),
        (A | {"if": {"required": ["a"]}, "then": B}, {"a": 1, "b": 2}, {"a": 1, "z": 2}),
        (A | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1, "z": 2}),
        ({"type": "object"}, {"z": {"y": 1}}, []),
        (listing(False, next={"$ref": "#"}), {"next": {"next": {}}}, {"next": {"z": 1}}),
        (listing(False, a={"not": {}}, b=INTEGER), {"b": 1}, {"a": 1}),
        (listing(pattern=STRING, type=INTEGER), {"pattern": "(", "type": 1}, {"pattern": 1}),
        ({"propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, {"z": 1}),
        ({"propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"z": 1}),
        ({"patternProperties": {"a": INTEGER, "b": INTEGER}}, {"ab": 1}, {"ab": ""}),
        ({"items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
        ({"type": "number", "multipleOf": 0.01}, 0.07, 0.071),
        ({"type": "integer", "minimum": 3, "maximum": 1.8e300}, 3, 2),
        ({"type": "STRING", "nullable": True, "maxLength": 2**53}, None, 1),
        ({"properties": {"a": {"required": True}}}, {"a": 1}, {}),
        ({"type": "string", "format": "no-such-format"}, "any", 1),
        ({"pattern": r"^(?=.*\d)(?!_)[a-z\d]+\b$"}, "a1", "A1"),
        ({"enum": ["a", "bb", 1], "type": "string", "not": {"const": "a"}}, "bb", "a"),
        (listing(False, **{f"p{n}": STRING for n in range(500)}), {"p7": "", "p499": ""}, {"z": 1}),
        (listing(False, **{f"p{n}": STRING for n in range(3000)}), {"p7": ""}, {"z": ""}),
    ],
    ids=itertools.count(),
)
def test_what_a_format_admits(schema, good, bad):
    constraints = of_format(schema)
    assert admits(constraints, json.dumps(good))
    assert not admits(constraints, json.dumps(bad))
    check_value(schema, good)


def test_answers_in_a_pydantic_schema_have_exactly_its_fields():
    constraints = of_format(ORDINARY)
    rng = random.Random(0)
    for _ in range(5):
        value = json.loads(random_answer(constraints, rng))
        jsonschema.validate(value, ORDINARY)
        assert value.keys() <= Ordinary.model_fields.keys()
        assert pydantic.TypeAdapter(pydantic.UUID4).validate_python(value["key"])


@pytest.mark.parametrize("name", check.FORMATS)
@pytest.mark.slow
def test_the_check_accepts_every_format_that_the_grammar_writes(name):
    schema = {"type": "string", "format": name}
    constraints = of_format(schema)
    rng = random.Random(0)
    for _ in range(10):
        check_value(schema, json.loads(random_answer(constraints, rng)))
    with pytest.raises(StrettoError, match=name):
        check_value(schema, " ")


@every_form
def test_calls_in_a_pydantic_schema_satisfy_it(syntax):
    tools = [Tool("f", "", ORDINARY, strict=True)]
    constraints = of_tools(syntax, tools, must_call=True)
    rng = random.Random(1)
    for _ in range(3):
        (call,) = read(random_answer(constraints, rng), syntax, tools).calls
        # A bound over 2^53 is left to the final check.
        jsonschema.validate(call.parsed | {"large": min(call.parsed["large"], 2**63)}, ORDINARY)
        assert call.parsed.keys() <= Ordinary.model_fields.keys()
        assert call.parsed["pet"].keys() <= {"kind", "lives", "friend"}
        ipaddress.IPv4Address(call.parsed["address"])


def written_call(syntax, **arguments):
    """Have the form's grammar write a call with exactly these arguments."""
    schema = listing(**{name: {"const": value} for name, value in arguments.items()})
    constraints = of_tools(syntax, [Tool("f", "", schema)], must_call=True)
    return random_answer(constraints, random.Random(0))


@every_form
def test_a_strict_tool_is_held_to_its_schema_under_auto_beside_awkward_tools(syntax):
    schema = listing(a={"type": "integer", "maximum": 5}, b=INTEGER) | {"required": ["a"]}
    tools = [
        Tool("broken", "", {"properties": {"x": {"$ref": "#/nowhere"}}}),
        Tool("huge", "", listing(x={"enum": [f"{n:0100}" for n in range(11_000)]})),
        Tool("f", "", schema, strict=True),
    ]
    constraints = of_tools(syntax, tools)
    assert admits(constraints, "No call. ")
    assert admits(constraints, written_call(syntax, a=1, b=2))
    for wrong in ({"a": 6}, {"b": 1}, {"a": 1, "z": 1}):
        assert not admits(constraints, written_call(syntax, **wrong))


@every_form
def test_a_tool_that_is_not_strict_takes_its_own_arguments_once_in_any_order(syntax):
    schema = listing(c=INTEGER, b=INTEGER, a=INTEGER) | {"required": ["b"]}
    constraints = of_tools(syntax, [Tool("f", "", schema)])
    assert admits(constraints, written_call(syntax, a=1, b="two", c=3))
    assert admits(constraints, written_call(syntax, b=2))
    assert not admits(constraints, written_call(syntax, a=1))
    assert not admits(constraints, written_call(syntax, b=2, z=1))
    assert not admits(constraints, written_call(syntax, b=2, Z=1).replace("Z", "b"))


@every_form
@pytest.mark.parametrize("count", [0, 1000])
def test_a_tool_may_have_no_arguments_or_very_many(syntax, count):
    names = [f"p{n:04}" for n in range(count)]
    tool = Tool("f", "", listing(False, **dict.fromkeys(names, INTEGER)), strict=True)
    constraints = of_tools(syntax, [tool])
    assert admits(constraints, written_call(syntax, **dict.fromkeys(names[-1:], 1)))
    assert not admits(constraints, written_call(syntax, z=1))


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}'),
        (LLAMA, ' {\n  "name": "f", "parameters": {"a": 1}}'),
        (QWEN, "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"),
        (HARMONY, ' to=functions.f<|channel|>commentary json<|message|>{"a": 1}'),
        (HARMONY, '<|channel|>analysis to=functions.f<|message|>{"a": 1}'),
        ("granite", '<tool_call>[{"name": "f", "arguments": {"a": 1}}]'),
    ],
)
def test_the_grammar_applies_however_a_call_begins(syntax, text):
    constraints = of_tools(syntax, [Tool("f", "", A, strict=True)])
    assert admits(constraints, text)
    assert not admits(constraints, text.replace("1", "true"))


@pytest.mark.parametrize("text", ['{"name": "Ann"}', 'Say {"name": "f", "x": 1}', '{"name": "ff"}'])
def test_json_that_is_no_call_of_llama_3_stays_free(text):
    assert admits(of_tools(LLAMA, [Tool("f", "", A, strict=True)]), text)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string", "maxLength": 9}, "a\n<b", "a\n<b"),
        ({"pattern": r"\S", "minLength": 2, "maxLength": 5000}, "</p>\n<", "</p>\n<"),
        ({"type": "string", "pattern": "^a|b$"}, "axx", "axx"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"allOf": [{"enum": ["1", "true"]}]}, "true", "true"),
    ],
)
def test_values_without_quotes_take_their_type_from_the_schema(schema, text, value):
    tools = [Tool("f", "", listing(a=schema), strict=True)]
    call = (
        f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    assert admits(of_tools(QWEN, tools), call)
    assert read(call, QWEN, tools).calls[0].parsed == {"a": value}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, [1, True, {"a": 1}], [{"a": 1}, {"a": 1.0}]),
        ({"pattern": r"^(?=.*\d)\w+$"}, "a1", "ab"),
        ({"pattern": r"^(?<x>.)\k<x>$"}, "aa", "aa\n"),
        ({"oneOf": [{"type": "number"}, INTEGER]}, 1.5, 1),
        ({"type": "integer", "not": {"const": 3}}, 2, 3),
        ({"if": {"minimum": 5}, "then": {"multipleOf": 2}}, 3, 7),
        ({"type": "integer", "maximum": 2**64}, 2**64, 2**64 + 1),
        ({"contains": STRING}, [1, ""], [1]),
        ({"patternProperties": {"a": INTEGER, "b": STRING}}, {"a": 1}, {"ab": 1}),
    ],
    ids=itertools.count(),
)
def test_what_the_grammar_lets_through_is_checked_afterwards(schema, good, bad):
    schema = listing(outer={"items": listing(inner=schema)})
    good, bad = ({"outer": [{"inner": each}]} for each in (good, bad))
    assert admits(of_format(schema), json.dumps(bad))
    check_value(schema, good)
    with pytest.raises(StrettoError, match=r"schema in format: at \$\.outer\[0\]\.inner"):
        check_value(schema, bad)

    text = f'<tool_call>{{"name": "f", "arguments": {json.dumps(bad)}}}'
    tools = [Tool("f", "", schema)]
    check_reply(read(text, HERMES, tools), None, tools)
    with pytest.raises(StrettoError, match=r"strict tool 'f'.*\$\.outer\[0\]\.inner"):
        check_reply(read(text, HERMES, tools), None, [Tool("f", "", schema, strict=True)])


def test_an_answer_is_checked_when_its_reasoning_stays_in_the_text():
    constraint = Constraint("json_schema", {"uniqueItems": True}, "format")
    with pytest.raises(StrettoError, match="repeated"):
        check_reply(read("Hm.</think>[1, 1]"), constraint, (), THINK)


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        ({"type": "wat"}, "/type"),
        ({"minLength": "3"}, "/minLength"),
        ({"pattern": "("}, "/pattern"),
        ({"pattern": "((a{999}){999}){999}"}, "/pattern"),
        ({"$ref": "http://localhost/schema.json"}, r"/\$ref"),
        ({"not": {"$ref": "#/nowhere"}}, r"/not/\$ref"),
        ({"$ref": "#/properties/a"}, " leads"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, " cannot be satisfied"),
        (False, " cannot be satisfied"),
    ],
)
def test_a_refusal_names_the_tool_and_the_path(schema, path, monkeypatch):
    monkeypatch.delattr(socket, "socket")  # Nothing may be fetched.
    with pytest.raises(InputError, match=f"tool 'f'.*#/properties/a{path}"):
        of_tools(HERMES, [Tool("g"), Tool("f", "", listing(a=schema), strict=True)])
    with pytest.raises(InputError, match=f"format.*#/properties/a{path}"):
        of_format(listing(a=schema))


SLOW_PATTERN = "^(a|aa)+(?=b)"
DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(30)} | {"30": {}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW_PATTERN}, "a" * 99),
        ({"unevaluatedProperties": False, "patternProperties": {SLOW_PATTERN: {}}}, {"a" * 99: 1}),
        ({"$ref": "#/$defs/0", "$defs": DOUBLING}, 1),
    ],
    ids=["pattern", "key", "references"],
)
def test_a_check_that_would_never_end_is_stopped(schema, value, monkeypatch):
    monkeypatch.setattr(check, "MAX_CHECK_SECONDS", 0.05)
    of_format(schema)
    with pytest.raises(StrettoError, match="took over"):
        check_value(schema, value)


def test_unions_that_multiply_keep_all_their_properties():
    pairs = [{"anyOf": [listing(**{f"{x}{n}": INTEGER}) for x in "ab"]} for n in range(30)]
    assert admits(of_format({"allOf": pairs}), json.dumps({f"b{n}": 1 for n in range(30)}))


def test_an_ambiguous_grammar_runs_out_of_time(monkeypatch):
    monkeypatch.setattr(masks, "MASK_RESERVE_SECONDS", 0.01)
    monkeypatch.setattr(masks, "MASK_SECONDS_PER_TOKEN", 0.002)
    constraints = of_format('root ::= s "!"\ns ::= s s | s s s | "a"', "gbnf")
    assert admits(constraints, "aaa!")
    with pytest.raises(InputError, match="format is too slow to enforce"):
        admits(constraints, "a" * 2000)


def test_a_draft_has_its_own_time_for_masks(monkeypatch):
    clock = itertools.count(step=masks.DRAFT_MASK_SECONDS / 7.5)
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    (letter,) = model().tokenizer.encode("a")
    state = ConstraintState(of_format("a*", "regex"), model().tokenizer)
    for _ in range(200):  # In all, these drafts take far more than the answer's reserve.
        node = state
        for _ in range(4):
            node = node.after(letter)
            assert node.allowed() == state.allowed()
        with pytest.raises(InputError):
            node.after(letter)
        state.accept(letter)


def test_a_long_chain_of_rules_does_not_overflow_the_stack():
    chain = "".join(f'r{n} ::= "a" r{n + 1} | "b" r0\n' for n in range(5000))
    constraints = of_format(f'root ::= r0 | "c"\n{chain}r5000 ::= "a"', "gbnf")
    assert admits(constraints, "c")
    with pytest.raises(InputError, match="rules and brackets"):
        of_format("start: " + '("a")' * 100_000, "gbnf")
