"""The forms of GLM-4.7 and Laguna, whose calls have a tag for each key and each value."""

from stretto.text.full_forms.skeleton import VALUE, FullForm


def _calls(gap: str) -> str:
    """An assistant's calls, with `gap` after each name and each closing tag."""
    return r"""
        {% for call in calls %}
            {{ "<tool_call>" ~ call.function.name ~ "GAP" }}
            {% for key, value in call.function.arguments | items %}
                {{ "<arg_key>" ~ key ~ "</arg_key>GAP<arg_value>" ~ VALUE ~ "</arg_value>GAP" }}
            {% endfor %}
            {{ "</tool_call>GAP" }}
        {% endfor %}
    """.replace("GAP", gap).replace("VALUE", VALUE)


_TOOL_LINES = r"""{% for tool in tools %}{{ tool | tojson ~ "\n" }}{% endfor %}"""
_THINKS_UNLESS_TOLD = """{{ "</think>" if enable_thinking is false else "<think>" }}"""

_GLM = FullForm(
    opening=r"""
        [gMASK]<sop>
        {% if tools %}
            {{ "<|system|>\n# Tools\n\nYou may call one or more functions to assist with the " }}
            {{ "user query.\n\nYou are provided with function signatures within <tools></tools> " }}
            {{ "XML tags:\n<tools>\n" }}TOOLS
            {{ "</tools>\n\nFor each function call, output the function name and arguments " }}
            {{ "within the following XML format:\n<tool_call>{function-name}" }}
            <arg_key>{arg-key-1}</arg_key><arg_value>{arg-value-1}</arg_value>
            <arg_key>{arg-key-2}</arg_key><arg_value>{arg-value-2}</arg_value>...</tool_call>
        {% endif %}
        {% if has_system %}<|system|>{{ system }}{% endif %}
    """.replace("TOOLS", _TOOL_LINES),
    user="<|user|>{{ text }}",
    assistant="""
        <|assistant|>
        {% if thought and is_current %}<think>{{ thought | trim }}{% endif %}
        </think>{{ text | trim }}
    """
    + _calls(""),
    result="""
        {% if before != "tool" %}<|observation|>{% endif %}
        <tool_response>{{ text }}</tool_response>
    """,
    generation="<|assistant|>" + _THINKS_UNLESS_TOLD,
)

_LAGUNA_SYSTEM = r"""
    {{ bos_token }}
    {% set system = system if has_system else "You are a helpful, conversationally-fluent " ~
        "assistant made by Poolside. You are here to be helpful to users through natural " ~
        "language conversations." %}
"""
_LAGUNA_TOOLS = (
    r"""
    {{ "\n\n### Tools\n\nYou may call functions to assist with the user query.\n" }}
    {{ "All available function signatures are listed below:\n<available_tools>\n" }}
    """
    + _TOOL_LINES
    + "</available_tools>"
)
_LAGUNA = FullForm(
    opening=_LAGUNA_SYSTEM
    + r"""
        {{ "<system>\n\n" ~ system }}
        {% if tools %}
            TOOLS{{ "\n\n" }}
            {% if enable_thinking %}
                {{ "Wrap your thinking in '<think>', '</think>' tags, followed by a function " }}
                {{ "call. " }}
            {% endif %}
            {{ "For each function call, return an unescaped XML-like object with function name " }}
            {{ "and arguments within '<tool_call>' and '</tool_call>' tags, like here:\n" }}
            {{ "<think> your thoughts here </think>\n" if enable_thinking else "" }}
            {{ "<tool_call>function-name\n<arg_key>argument-key</arg_key>\n" }}
            {{ "<arg_value>value-of-argument-key</arg_value>\n</tool_call>" }}
        {% endif %}
        {{ "\n</system>\n" }}
    """.replace("TOOLS", _LAGUNA_TOOLS),
    user=r"""{{ "<user>\n" ~ text ~ "\n</user>\n" }}""",
    assistant=r"""
        {{ "<assistant>\n" ~ ("<think>\n" ~ thought | trim ~ "\n" if thought else "") }}
        {{ "</think>\n" ~ (text | trim ~ "\n" if text else "") }}
    """
    + _calls(r"\n")
    + r"""{{ "</assistant>\n" }}""",
    result=r"""{{ "<tool_response>\n" ~ text ~ "\n</tool_response>\n" }}""",
    generation=r"""{{ "<assistant>\n" ~ ("<think>" if enable_thinking else "</think>") }}""",
)
_LAGUNA_S = FullForm(
    opening=_LAGUNA_SYSTEM
    + "<system>{{ system }}{% if tools %}"
    + _LAGUNA_TOOLS
    + r"""{% endif %}{{ "</system>\n" }}""",
    user=r"""{{ "<user>" ~ text ~ "</user>\n" }}""",
    assistant="""
        <assistant>{{ "" if enable_thinking is false else "<think>" ~ thought }}</think>{{ text }}
    """
    + _calls("")
    + r"""{{ "</assistant>\n" }}""",
    result=r"""{{ "<tool_response>" ~ text ~ "</tool_response>\n" }}""",
    generation="<assistant>" + _THINKS_UNLESS_TOLD,
)

FORMS = {"glm-4.7": _GLM, "laguna": _LAGUNA, "laguna-s": _LAGUNA_S}
