"""Mistral's forms for the Tekken vocabulary, which are named for their tokenizers' versions."""

from stretto.text.full_forms.skeleton import FullForm

_SYSTEM = "{% if system %}[SYSTEM_PROMPT]{{ system }}[/SYSTEM_PROMPT]{% endif %}"
_TOOLS = "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
_USER = "[INST]{{ text }}[/INST]"
# Until version 13, the tools stand before the user's last message.
_USER_WITH_TOOLS = "{% if is_current %}" + _TOOLS + "{% endif %}" + _USER
_RESULT_WITH_ID = "[TOOL_RESULTS]{{ message.tool_call_id }}[TOOL_CONTENT]{{ text }}[/TOOL_RESULTS]"

_V7_ASSISTANT = """
    {{ text }}
    {% if calls %}
        [TOOL_CALLS][
        {% for call in calls %}
            {{ ("" if loop.first else ", ") ~ dict(call.function, id=call.id) | tojson }}
        {% endfor %}
        ]
    {% endif %}
    </s>
"""
_V11_ASSISTANT = """
    {{ text }}
    {% for call in calls %}
        [TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}
        [ARGS]{{ call.function.arguments | tojson }}
    {% endfor %}
    </s>
"""
_V13_ASSISTANT = """
    {% if thought and is_current %}[THINK]{{ thought }}[/THINK]{% endif %}
    {{ text }}
    {% for call in calls %}
        [TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
    {% endfor %}
    </s>
"""

FORMS = {
    "mistral-v7-tekken": FullForm(_SYSTEM, _USER_WITH_TOOLS, _V7_ASSISTANT, _RESULT_WITH_ID, ""),
    "mistral-v11": FullForm(_SYSTEM, _USER_WITH_TOOLS, _V11_ASSISTANT, _RESULT_WITH_ID, ""),
    "mistral-v13": FullForm(
        opening=_SYSTEM + _TOOLS,
        user=_USER,
        assistant=_V13_ASSISTANT,
        result="[TOOL_RESULTS]{{ text }}[/TOOL_RESULTS]",
        generation="",
    ),
}
