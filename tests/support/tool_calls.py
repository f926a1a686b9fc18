"""A tool, its calls in every form, and a tokenizer that has the forms' markers."""

import json
from functools import cache

from stretto.formats.metadata import Metadata
from stretto.text.chat_format import ChatFormat
from stretto.text.reply import Markers
from stretto.text.template import ChatTemplate
from stretto.text.tokenizer import Tokenizer
from stretto.text.tools.choice import form_described_in
from stretto.text.tools.derive import SAMPLE_ARGUMENTS, SAMPLE_NAMES, derive_form
from stretto.text.tools.harmony import Harmony
from stretto.text.tools.tool import Tool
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


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _unquoted(value):
    return value if isinstance(value, str) else _json(value)


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _tagged(member):
    return lambda arguments: "".join(
        member.format(key, _unquoted(value), _json(isinstance(value, str)))
        for key, value in arguments.items()
    )


def _python(arguments):
    return ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())


def _writer(call, arguments=_json, separator="", whole="@"):
    """Make a function that writes calls. In `call`, $ is the name and @ the arguments."""

    def write(names, values):
        calls = (call.replace("$", name).replace("@", arguments(values)) for name in names)
        return whole.replace("@", separator.join(calls))

    return write


_OBJECT = '{"name": "$", "arguments": @}'
_WRITERS = {
    "hermes": _writer(f"<tool_call>\n{_OBJECT}\n</tool_call>", separator="\n"),
    "qwen-xml": _writer(
        "<tool_call>\n<function=$>\n@</function>\n</tool_call>",
        _tagged("<parameter={}>\n{}\n</parameter>\n"),
        "\n",
    ),
    "gemma": _writer("<|tool_call>call:$@<tool_call|>", _gemma),
    "dsml": _writer(
        '<｜DSML｜invoke name="$">\n@</｜DSML｜invoke>\n',
        _tagged('<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n'),
        whole="<｜DSML｜tool_calls>\n@</｜DSML｜tool_calls>",
    ),
    "pairs": _writer(
        "<tool_call>$@</tool_call>", _tagged("<arg_key>{}</arg_key><arg_value>{}</arg_value>")
    ),
    "pairs-in-lines": _writer(
        "<tool_call>$\n@</tool_call>",
        _tagged("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"),
        "\n",
    ),
    "listed": _writer(_OBJECT, separator=", ", whole="[TOOL_CALLS][@]"),
    "named": _writer("[TOOL_CALLS]$[ARGS]@"),
    "named-with-id": _writer("[TOOL_CALLS]$[CALL_ID]probeid0a[ARGS]@"),
    "python": _writer("$(@)", _python, ", ", "<tool_call>[@]</tool_call>"),
    "bare-python": _writer("$(@)", _python, ", ", "[@]"),
    "bare-json": _writer('{"name": "$", "parameters": @}', separator="; "),
}
# Two calls in each form.
FORMS = {kind: write(["weather"] * 2, ARGUMENTS) for kind, write in _WRITERS.items()}
FORMS["granite"] = f"<|tool_call|>[{CALL}, {CALL}]"


@cache
def form_of(kind):
    """Derive a form from two sample calls in it."""
    if kind == "channels":
        return Harmony()
    if kind == "granite":
        return form_described_in("<|start_of_role|> <|tool_call|>")
    return derive_form(_WRITERS[kind](SAMPLE_NAMES, SAMPLE_ARGUMENTS), "")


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
