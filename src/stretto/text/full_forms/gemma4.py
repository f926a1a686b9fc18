"""The form of Gemma 4, in which calls and their results lie within the model's own turn."""

from dataclasses import replace

from stretto.text.full_forms.skeleton import FullForm

# Values are like JSON, but keys are bare and sorted, and a token of its own quotes a string.
_NOTATION = r"""
    {% macro written(value) %}
        {% if value is string %}<|"|>{{ value }}<|"|>
        {% elif value is mapping %}
            {{ "{" }}
            {% for key, item in value | dictsort %}
                {{ ("" if loop.first else ",") ~ key ~ ":" ~ written(item) }}
            {% endfor %}
            {{ "}" }}
        {% elif value is sequence %}
            [{% for item in value %}{{ ("" if loop.first else ",") ~ written(item) }}{% endfor %}]
        {% else %}{{ value | tojson }}
        {% endif %}
    {% endmacro %}
    {% macro declared(schema) %}
        {% set comma = joiner(",") %}
        {{ "{" }}
        {% for key in ("anyOf", "description", "enum", "items", "nullable", "oneOf") +
                ("properties", "required", "type") if schema is mapping and schema.get(key) %}
            {{ comma() ~ key ~ ":" }}
            {% if key == "items" %}{{ declared(schema[key]) }}
            {% elif key == "type" and schema[key] is string %}{{ written(schema[key] | upper) }}
            {% elif key == "properties" %}
                {{ "{" }}
                {% for name, field in schema[key] | dictsort %}
                    {{ ("" if loop.first else ",") ~ name ~ ":" ~ declared(field) }}
                {% endfor %}
                {{ "}" }}
            {% else %}{{ written(schema[key]) }}
            {% endif %}
        {% endfor %}
        {{ "}" }}
    {% endmacro %}
"""
_OPENING = r"""
    {{ bos_token }}
    {% if system or tools or enable_thinking %}
        {{ "<|turn>system\n" ~ ("<|think|>\n" if enable_thinking else "") ~ system | trim }}
        {% for function in tools | default([], true) | map(attribute="function") %}
            {{ "<|tool>declaration:" ~ function.name }}
            {{ "{description:" ~ written(function.description | default("", true)) }}
            {% if function.parameters %},parameters:{{ declared(function.parameters) }}{% endif %}
            {{ "}<tool|>" }}
        {% endfor %}
        {{ "<turn|>\n" }}
    {% endif %}
"""
_ASSISTANT = r"""
    {% if before != "tool" %}{{ "<|turn>model\n" }}{% endif %}
    {% if thought and calls and is_current %}
        {{ "<|channel>thought\n" ~ thought ~ "\n<channel|>" }}
    {% endif %}
    {{ text | trim }}
    {% for call in calls %}
        <|tool_call>call:{{ call.function.name ~ written(call.function.arguments) }}<tool_call|>
    {% endfor %}
    {% if after != "tool" %}{{ "<turn|>\n" }}{% endif %}
"""
_RESULT = r"""
    {% if before not in ("assistant", "tool") %}{{ "<|turn>model\n" }}{% endif %}
    <|tool_response>response:{{ message.name ~ written({"value": text}) }}<tool_response|>
    {% if after == "user" %}{{ "<turn|>\n" }}{% endif %}
"""
_GENERATION = r"""{% if (turns | last).role != "tool" %}{{ "<|turn>model\n" }}%s{% endif %}"""
# The larger models would reason unasked, so their answer starts after an empty thought.
_EMPTY_THOUGHT = r"""{{ "" if enable_thinking else "<|channel>thought\n<channel|>" }}"""

_SMALL = FullForm(
    opening=_NOTATION + _OPENING,
    user=r"""{{ "<|turn>user\n" ~ text | trim ~ "<turn|>\n" }}""",
    assistant=_ASSISTANT,
    result=_RESULT,
    generation=_GENERATION.replace("%s", ""),
)
FORMS = {
    "gemma4": _SMALL,
    "gemma4-large": replace(_SMALL, generation=_GENERATION.replace("%s", _EMPTY_THOUGHT)),
}
