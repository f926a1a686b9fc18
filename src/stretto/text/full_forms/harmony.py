"""Harmony, the form of gpt-oss: messages in channels, and tools declared as TypeScript."""

from stretto.text.full_forms.skeleton import FullForm

_DECLARATIONS = r"""
    {% macro type_of(schema) %}
        {% if schema is not mapping %}any
        {% elif schema.enum %}{{ schema.enum | map("tojson") | join(" | ") }}
        {% elif schema.oneOf or schema.anyOf %}
            {% for each in schema.oneOf or schema.anyOf %}
                {{ type_of(each) }}{{ "" if loop.last else " | " }}
            {% endfor %}
        {% elif schema.type is iterable and schema.type is not string and schema.type %}
            {% for each in schema.type %}
                {{ type_of(dict(schema, type=each)) }}{{ "" if loop.last else " | " }}
            {% endfor %}
        {% elif schema.type == "array" %}
            {% set item = type_of(schema.get("items")) %}
            {{ ("(" ~ item ~ ")" if " | " in item else item) ~ "[]" }}
        {% elif schema.properties %}{{ fields_of(schema) }}
        {% elif schema.type == "integer" %}number
        {% else %}{{ schema.type | default("any", true) }}
        {% endif %}
    {% endmacro %}
    {% macro fields_of(schema) %}
        {{ "{\n" }}
        {% for name, field in schema.properties | items %}
            {% if field.description %}{{ "// " ~ field.description ~ "\n" }}{% endif %}
            {{ name ~ (": " if name in schema.required | default([], true) else "?: ") }}
            {{ type_of(field) ~ "," }}
            {% if field.default is defined %}{{ " // default: " ~ field.default | tojson }}
            {% endif %}
            {{ "\n" }}
        {% endfor %}
        {{ "}" }}
    {% endmacro %}
"""
_OPENING = r"""
    {{ "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n" }}
    {{ "Knowledge cutoff: 2024-06\nCurrent date: " ~ strftime_now("%Y-%m-%d") ~ "\n\n" }}
    {{ "Reasoning: " ~ reasoning_effort | default("medium", true) ~ "\n\n" }}
    {{ "# Valid channels: analysis, commentary, final. " }}
    {{ "Channel must be included for every message." }}
    {% if tools %}
        {{ "\nCalls to these tools must go to the commentary channel: 'functions'." }}
    {% endif %}
    <|end|>
    {% if system or tools %}
        <|start|>developer<|message|>
        {% if system %}{{ "# Instructions\n\n" ~ system ~ "\n\n" }}{% endif %}
        {% if tools %}
            {{ "# Tools\n\n## functions\n\nnamespace functions {\n\n" }}
            {% for function in tools | map(attribute="function") %}
                {% if function.description %}{{ "// " ~ function.description ~ "\n" }}{% endif %}
                {{ "type " ~ function.name ~ " = (" }}
                {% if function.parameters and function.parameters.properties %}
                    {{ "_: " ~ fields_of(function.parameters) }}
                {% endif %}
                {{ ") => any;\n\n" }}
            {% endfor %}
            {{ "} // namespace functions" }}
        {% endif %}
        <|end|>
    {% endif %}
"""
_ASSISTANT = r"""
    {% if calls and is_current and (thought or text) %}
        <|start|>assistant<|channel|>analysis<|message|>{{ thought or text }}<|end|>
    {% endif %}
    {% for call in calls %}
        {{ "<|start|>assistant to=functions." ~ call.function.name }}
        <|channel|>commentary json<|message|>{{ call.function.arguments | tojson }}<|call|>
    {% else %}
        <|start|>assistant<|channel|>final<|message|>{{ text }}<|end|>
    {% endfor %}
"""
_RESULT = r"""
    {{ "<|start|>functions." ~ message.name ~ " to=assistant" }}
    <|channel|>commentary<|message|>{{ text }}<|end|>
"""

FORMS = {
    "gpt-oss": FullForm(
        opening=_DECLARATIONS + _OPENING,
        user="<|start|>user<|message|>{{ text }}<|end|>",
        assistant=_ASSISTANT,
        result=_RESULT,
        generation="<|start|>assistant",
    )
}
