"""Forms whose turns are ChatML's: Qwen3, Qwen3.5, Nemotron 3, LFM2 and OLMo 3."""

from dataclasses import replace

from stretto.text.full_forms.skeleton import VALUE, FullForm

_END = r"""{{ "<|im_end|>\n" }}"""
_USER = r"""{{ "<|im_start|>user\n" ~ text }}""" + _END
_ANSWER = r"""{{ "<|im_start|>assistant\n" }}"""
_SYSTEM = r"""{{ "<|im_start|>system\n" }}"""
_TOOL_LINES = r"""{% for tool in tools %}{{ tool | tojson ~ "\n" }}{% endfor %}"""

_QWEN_THOUGHT = r"""
    {% if thought and is_current %}{{ "<think>\n" ~ thought | trim ~ "\n</think>\n\n" }}{% endif %}
"""
_QWEN_RESULT = r"""
    {% if before != "tool" %}<|im_start|>user{% endif %}
    {{ "\n<tool_response>\n" ~ text ~ "\n</tool_response>" }}
    {% if after != "tool" %}{{ "<|im_end|>\n" }}{% endif %}
"""
_QWEN3 = FullForm(
    opening=r"""
        {% if has_system or tools %}{{ "<|im_start|>system\n" ~ system }}{% endif %}
        {% if tools %}
            {{ "\n\n" if has_system else "" }}
            {{ "# Tools\n\nYou may call one or more functions to assist with the user query." }}
            {{ "\n\nYou are provided with function signatures within <tools></tools> XML tags:" }}
            {{ "\n<tools>\n" }}TOOLS
            {{ "</tools>\n\nFor each function call, return a json object with function name " }}
            {{ "and arguments within <tool_call></tool_call> XML tags:\n<tool_call>\n" }}
            {{ '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>' }}
        {% endif %}
        {% if has_system or tools %}{{ "<|im_end|>\n" }}{% endif %}
    """.replace("TOOLS", _TOOL_LINES),
    user=_USER,
    assistant=_ANSWER
    + _QWEN_THOUGHT
    + r"""
        {{ text }}
        {% for call in calls %}
            {{ "\n" if text or not loop.first else "" }}
            {{ "<tool_call>\n" ~ call.function | tojson ~ "\n</tool_call>" }}
        {% endfor %}
    """
    + _END,
    result=_QWEN_RESULT,
    generation=_ANSWER + r"""{{ "<think>\n\n</think>\n\n" if enable_thinking is false else "" }}""",
)

_XML_CALL = r"""
    {{ "<tool_call>\n<function=" ~ call.function.name ~ ">\n" }}
    {% for key, value in call.function.arguments | items %}
        {{ "<parameter=" ~ key ~ ">\n" ~ VALUE ~ "\n</parameter>\n" }}
    {% endfor %}
    {{ "</function>\n</tool_call>" }}
""".replace("VALUE", VALUE)
_XML_TOOLS = r"""
    {{ "# Tools\n\nYou have access to the following functions:\n\n<tools>\n" }}TOOLS
    {{ "</tools>\n\nIf you choose to call a function ONLY reply in the following format with " }}
    {{ "NO suffix:\n\n<tool_call>\n<function=example_function_name>\n" }}
    {{ "<parameter=example_parameter_1>\nvalue_1\n</parameter>\n" }}
    {{ "<parameter=example_parameter_2>\nThis is the value for the second parameter\n" }}
    {{ "that can span\nmultiple lines\n</parameter>\n</function>\n</tool_call>\n\n" }}
    {{ "<IMPORTANT>\nReminder:\n- Function calls MUST follow the specified format: an inner " }}
    {{ "<function=...></function> block must be nested within <tool_call></tool_call> XML tags" }}
    {{ "\n- Required parameters MUST be specified\n- You may provide optional reasoning for " }}
    {{ "your function call in natural language BEFORE the function call, but NOT after\n" }}
    {{ "- If there is no function call available, answer the question like normal with your " }}
    {{ "current knowledge and do not tell the user about function calls\n</IMPORTANT>" }}
"""
_QWEN35 = FullForm(
    opening=r"""
        {% if has_system or tools %}
            {{ "<|im_start|>system\n" }}
            {% if tools %}TOOLS{{ "\n\n" if system else "" }}{% endif %}
            {{ system | trim ~ "<|im_end|>\n" }}
        {% endif %}
    """.replace("TOOLS", _XML_TOOLS.replace("TOOLS", _TOOL_LINES)),
    user=_USER.replace("text", "text | trim"),
    assistant=_ANSWER
    + r"""
        {% if is_current %}{{ "<think>\n" ~ thought | trim ~ "\n</think>\n\n" }}{% endif %}
        {{ text | trim }}
        {% for call in calls %}
            {{ ("\n\n" if text else "") if loop.first else "\n" }}CALL
        {% endfor %}
    """.replace("CALL", _XML_CALL)
    + _END,
    result=_QWEN_RESULT,
    generation=_ANSWER + r"""{{ "<think>\n" ~ ("\n</think>\n\n" if enable_thinking is false) }}""",
)

_TOOLS_AS_TAGS = r"""
    {% macro tag(name, value) %}{{ "<%s>%s</%s>\n" | format(name, VALUE, name) }}{% endmacro %}
    {% for function in tools | map(attribute="function") %}
        {% set schema = function.parameters | default({}, true) %}
        {{ "<function>\n" ~ tag("name", function.name) }}
        {{ tag("description", function.description) if function.description }}
        {{ "<parameters>\n" }}
        {% for name, field in schema.properties | items if field is mapping %}
            {% set usual = ("type", "description", "enum") %}
            {{ "<parameter>\n" ~ tag("name", name) }}
            {% for key in usual if key in field %}{{ tag(key, field[key]) }}{% endfor %}
            {% for key in field if key not in usual %}{{ tag(key, field[key]) }}{% endfor %}
            {{ "</parameter>\n" }}
        {% endfor %}
        {% for key in schema if key not in ("type", "properties") %}{{ tag(key, schema[key]) }}
        {% endfor %}
        {{ "</parameters>\n</function>\n" }}
    {% endfor %}
""".replace("VALUE", VALUE)
_NEMOTRON3 = FullForm(
    opening=_SYSTEM
    + r"""{{ system }}{% if tools %}{{ "\n\n" if system else "" }}"""
    + _XML_TOOLS.replace("TOOLS", _TOOLS_AS_TAGS)
    + "{% endif %}"
    + _END,
    user=_USER,
    assistant=_ANSWER
    + r"""
        {% if thought and is_current %}{{ "<think>\n" ~ thought | trim ~ "\n</think>\n" }}
        {% else %}<think></think>{{ "\n" if thought or calls else "" }}
        {% endif %}
        {{ text | trim ~ ("\n" if text and calls else "") }}
        {% for call in calls %}CALL{{ "\n" }}{% endfor %}
    """.replace("CALL", _XML_CALL)
    + _END,
    result=r"""
        {% if before != "tool" %}{{ "<|im_start|>user\n" }}{% endif %}
        {{ "<tool_response>\n" ~ text ~ "\n</tool_response>\n" }}
        {% if after != "tool" %}{{ "<|im_end|>\n" }}{% endif %}
    """,
    generation=_ANSWER
    + r"""{{ "<think></think>" if enable_thinking is false else "<think>\n" }}""",
)

_PYTHON_CALL = """
    {{ call.function.name }}(
    {% for key, value in call.function.arguments | items %}
        {{ ("" if loop.first else ", ") ~ key ~ "=" ~ SPELLED }}
    {% endfor %}
    )
"""
_LFM2 = FullForm(
    opening=r"""
        {{ bos_token }}
        {% if system or tools %}
            {{ "<|im_start|>system\n" ~ system ~ ("\n" if system and tools else "") }}
            {% if tools %}{{ "List of tools: " ~ tools | tojson }}{% endif %}
            {{ "<|im_end|>\n" }}
        {% endif %}
    """,
    user=_USER,
    assistant=_ANSWER
    + """
        {% if thought and is_current %}<think>{{ thought }}</think>{% endif %}
        {{ text }}
        {% if calls %}
            <|tool_call_start|>[
            {% for call in calls %}{{ "" if loop.first else ", " }}CALL{% endfor %}
            ]<|tool_call_end|>
        {% endif %}
    """.replace("CALL", _PYTHON_CALL.replace("SPELLED", "([value] | string)[1:-1]"))
    + _END,
    result=r"""{{ "<|im_start|>tool\n" ~ text }}""" + _END,
    generation=_ANSWER,
)

_OLMO3 = FullForm(
    opening=_SYSTEM
    + """
        {% if has_system %}{{ system }}
        {% else %}
            {{ "You are a helpful function-calling AI assistant. " }}
            {% if tools %}
                {{ "You are provided with function signatures within <functions></functions> " }}
                {{ "XML tags. You may call one or more functions to assist with the user query. " }}
                {{ "Output any function calls within <function_calls></function_calls> XML tags." }}
                {{ " Do not make assumptions about what values to plug into functions." }}
            {% else %}
                {{ "You do not currently have access to any functions. <functions></functions>" }}
            {% endif %}
        {% endif %}
        {% if tools %}<functions>{{ tools | tojson }}</functions>{% endif %}
    """
    + _END,
    user=_USER,
    assistant=_ANSWER
    + r"""
        {{ text }}
        {% if calls %}
            <function_calls>
            {% for call in calls %}{{ "" if loop.first else "\n" }}CALL{% endfor %}
            </function_calls>
        {% endif %}
    """.replace("CALL", _PYTHON_CALL.replace("SPELLED", "value | tojson"))
    + _END,
    result=r"""{{ "<|im_start|>environment\n" ~ text }}""" + _END,
    generation=_ANSWER,
)

FORMS = {
    "qwen3": _QWEN3,
    "qwen3-instruct": replace(
        _QWEN3, assistant=_QWEN3.assistant.replace(_QWEN_THOUGHT, ""), generation=_ANSWER
    ),
    "qwen3-thinking": replace(_QWEN3, generation=_ANSWER + r"""{{ "<think>\n" }}"""),
    "qwen3.5": _QWEN35,
    "nemotron-3": _NEMOTRON3,
    "lfm2": _LFM2,
    "olmo3": _OLMO3,
    "olmo3-think": replace(
        _OLMO3,
        opening=_OLMO3.opening.replace("function-calling ", ""),
        generation=_ANSWER + "<think>{# The model ends its reasoning with </think>. #}",
    ),
}
