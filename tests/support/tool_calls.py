"""A tool, its calls in every form, and a tokenizer that has the forms' markers."""

import json

from stretto.formats.metadata import Metadata
from stretto.text.chat_format import ChatFormat
from stretto.text.reply import Markers
from stretto.text.template import ChatTemplate
from stretto.text.tokenizer import Tokenizer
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
