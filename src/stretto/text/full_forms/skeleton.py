"""The loop over a conversation that all full forms share."""

from dataclasses import dataclass
from string import Template

_SKELETON = """
    {% set has_system = messages[0].role == "system" %}
    {% set system = messages[0].content if has_system else "" %}
    {% set turns = messages[1:] if has_system else messages %}
    {% set last = namespace(user=-1) %}
    {% for message in turns %}
        {% if message.role == "user" %}{% set last.user = loop.index0 %}{% endif %}
    {% endfor %}
    $opening
    {% for message in turns %}
        {% set text = message.content %}
        {% set calls = message.tool_calls | default([]) %}
        {% set thought = message.reasoning_content | default("", true) %}
        {% set is_current = loop.index0 >= last.user %}
        {% set before = "" if loop.first else loop.previtem.role %}
        {% set after = "" if loop.last else loop.nextitem.role %}
        {% if message.role == "user" %}$user
        {% elif message.role == "assistant" %}$assistant
        {% elif message.role == "tool" %}$result
        {% else %}{{ raise_exception("a system message must come first") }}
        {% endif %}
    {% endfor %}
    {% if add_generation_prompt %}$generation{% endif %}
"""
# An argument as forms with tags write it: a string as it is, and anything else as JSON.
VALUE = "(value if value is string else value | tojson)"


@dataclass(frozen=True)
class FullForm:
    """The parts of a chat template, each in Jinja. Line breaks and indents in them are dropped.

    Every part may use `system`, the system prompt's text. The part for a message may also use:

    - `text`, `calls` and `thought`: its content, tool calls and reasoning;
    - `is_current`: whether it is the user's last message or follows that;
    - `before` and `after`: the roles of its neighbours, or "".
    """

    opening: str  # up to the first turn, with the system prompt and the tools
    user: str
    assistant: str
    result: str  # of a tool call
    generation: str  # starts the answer

    def jinja(self) -> str:
        source = Template(_SKELETON).substitute(vars(self))
        return "".join(line.strip() for line in source.splitlines())
