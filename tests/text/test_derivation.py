"""Forms and markers are derived from small templates in the styles of several families."""

import pytest

from stretto.base.errors import InputError
from stretto.text.chat_format import ChatFormat
from stretto.text.escaping import unescape
from stretto.text.reply import Reply
from stretto.text.sandbox import Template
from stretto.text.template import ChatTemplate
from tests.support.real_templates import model_with
from tests.support.tool_calls import AGENT, ARGUMENTS, JSON, TOOLS, form_of, tokenizer_with

USER = [{"role": "user", "content": "Hi"}]


def template(calls, listing="{{ tools | tojson if tools }}", text="{{ m.content }}"):
    """Make a template that writes `calls` for a message `m` with calls, and `text` otherwise."""
    return (
        f"{listing}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}:"
        f"{{% if m.tool_calls %}}{calls}{{% else %}}{text}{{% endif %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )


def each_call(body, separator=""):
    return (
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{body}"
        f"{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}"
    )


def calls_in(form, text):
    found = []
    for size in (1, len(text)):
        reply = Reply(form=form, tools=TOOLS)
        for at in range(0, len(text), size):
            reply.feed(text[at : at + size])
        reply.feed("", last=True)
        found.append((reply.text, [(call.name, call.parsed) for call in reply.calls]))
    assert found[0] == found[1]
    return found[0]


KEYWORDS = (
    "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %})"
)
PYTHON = 'weather(city="Å \\"x\\" }\\n1", days=2, tags=["a"])'
PARAMETERS = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
STYLES = {
    "llama4": (
        "<|python_start|>{{ m.content }}<|python_end|>" + each_call(PARAMETERS),
        f'{{"name": "weather", "parameters": {JSON}}}',
    ),
    "llama4-python": (f"[{each_call(KEYWORDS, ', ')}]", f"[{PYTHON}]"),
    "olmo3": (
        "<function_calls>" + each_call(KEYWORDS, "\n") + "</function_calls>",
        f"<function_calls>{PYTHON}</function_calls>",
    ),
    "kimi-by-id": (
        each_call("<|call_begin|>{{ c.id }}<|arguments|>{{ f.arguments | tojson }}<|call_end|>"),
        f"<|call_begin|>functions.weather:7<|arguments|>{JSON}<|call_end|>",
    ),
    "name-last": (
        each_call('<c>{"args": {{ f.arguments | tojson }}, "tool": "{{ f.name }}"}</c>'),
        f'<c>{{"args": {JSON}, "tool": "weather"}}</c>',
    ),
    "arguments-as-text": (
        each_call("{{ '<c>' + f.name + '<a>' + f.arguments + '</c>' }}"),
        f"<c>weather<a>{JSON}</c>",
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_a_form_is_derived_from_the_way_a_template_writes_calls(style):
    calls, answer = STYLES[style]
    _, chat = model_with(template(calls))
    assert chat.has_own_form
    assert calls_in(chat.form, answer) == ("", [("weather", ARGUMENTS)])
    assert calls_in(chat.form, "[weather] {or} <b>not") == ("[weather] {or} <b>not", [])
    assert chat.render(AGENT, TOOLS)[0].partition("QUESTION")[2].count("weather") >= 2


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("List of tools: ", f"<|tool_call_start|>[{PYTHON}]<|tool_call_end|>"),
        ("<functions> <function_calls>", f"<function_calls>{PYTHON}</function_calls>"),
        ("<|observation|> metadata", f"\nweather\n{JSON}"),
    ],
    ids=["lfm2", "olmo3", "glm4"],
)
def test_a_template_that_writes_no_call_is_known_by_its_words(words, answer):
    _, chat = model_with(template("", words + "{{ tools }}"))
    assert calls_in(chat.form, answer) == ("", [("weather", ARGUMENTS)])
    earlier_calls = chat.render(AGENT, TOOLS)[0].partition("QUESTION")[2]
    assert chat.form.spell([{"name": "weather", "arguments": ARGUMENTS}] * 2) in earlier_calls


def test_text_after_a_list_of_calls_that_is_not_closed_stays_text():
    text, calls = calls_in(form_of("python"), "<tool_call>[weather()] Done (at last).")
    assert (text.strip(), calls) == ("Done (at last).", [("weather", {})])


def test_a_form_that_cannot_be_read_back_is_not_used():
    _, chat = model_with(template(each_call("<c>{{ f.name }} {{ f.arguments.values() | join }}")))
    assert not chat.has_own_form
    assert '<tool_call>\n{"name": "NAME", "arguments": {...}}' in chat.render(USER, TOOLS)[0]


def test_the_template_for_tool_use_is_read_when_there_are_tools():
    for_tools = template(STYLES["olmo3"][0], listing="TOOLS:{{ tools | tojson }}")
    _, chat = model_with(template("", listing="PLAIN"), tool_use=for_tools)
    assert chat.render(USER)[0].startswith("PLAIN")
    assert chat.render(USER, TOOLS)[0].startswith('TOOLS:[{"type"')
    assert chat.form.openings == ("<function_calls>",)


def test_tools_reach_a_template_that_calls_them_xml_tools():
    listing = '{{ xml_tools }} <tool_call>{"name": N, "arguments": A}</tool_call>'
    _, chat = model_with(template("", listing))
    assert chat.has_own_form
    assert unescape(chat.render(USER, TOOLS)[0]).startswith("[{'type': 'function'")


@pytest.mark.parametrize(("role", "is_tagged"), [("user", True), ("tool", False)])
def test_a_result_that_would_pass_for_the_users_words_is_tagged(role, is_tagged):
    source = template("", '{{ tools }} <tool_call> "arguments"')
    source = source.replace("m.role", f"m.role.replace('tool', {role!r})")
    vocabulary = tokenizer_with(source).vocabulary
    vocabulary.ids |= {"<tool_response>": 3, "</tool_response>": 4}
    prompt, _ = ChatFormat(ChatTemplate(vocabulary)).render(AGENT, TOOLS)
    assert ("<tool_response>\nSUNNY\n</tool_response>" in prompt) == is_tagged


def test_a_wrapper_is_dropped_from_the_text():
    _, chat = model_with(template("", text="<|text|>{{ m.content }}<|done|>"))
    assert chat.markers.header == "<|text|>"
    reply = Reply(chat.markers.without_reasoning())
    reply.feed("<|text|><think>a<|done|>", last=True)
    assert reply.text == "<think>a"


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r"'it\'s \x41\u00e5\ud83d\ude00 \d'", "it's Aå😀 \\d"),
        ("'it's'", "it's"),
        (r'"\ud800"', r"\ud800"),
        ("['a,)', (1, None), {'k': true}]", ["a,)", [1, None], {"k": True}]),
        ("-1.5e3", -1500.0),
        ("False", False),
        ("[open('x')]", "[open('x')]"),
    ],
)
def test_pythons_literals(written, value):
    _, calls = calls_in(form_of("bare-python"), f"[weather(city={written}, days=1)]")
    assert calls == [("weather", {"city": value, "days": 1})]


def test_a_template_may_keep_a_queue_in_a_namespace_but_changes_no_list():
    source = (
        "{% set q = namespace(ids=given) %}{% set _ = q.ids.append(2) %}"
        "{% set first = q.ids.pop(0) %}{{ first }}{{ q.ids }}{{ given }}"
    )
    assert Template(source, "test").render({"given": [1]}) == "1[2][1]"
    with pytest.raises(InputError, match="unsafe"):
        model_with("{{ messages.append(1) }}{# content #}")[1].render(USER)
