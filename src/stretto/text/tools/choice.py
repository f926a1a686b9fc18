"""Recognising which form of tool call a chat template teaches its model."""

from stretto.text.tools.form import ToolForm
from stretto.text.tools.gemma import Gemma
from stretto.text.tools.harmony import ANALYSIS, Harmony
from stretto.text.tools.json_forms import Hermes, Listed, Llama3, MistralNamed
from stretto.text.tools.tagged_forms import Dsml, KeysAndValues, QwenXml

GENERIC = Hermes()  # It is explained in the prompt when the template teaches no known form.

# Each form, with the strings that show it in a template. The first whose strings all occur wins.
_FORMS: tuple[tuple[tuple[str, ...], ToolForm], ...] = (
    ((ANALYSIS, "<|call|>"), Harmony()),
    (("<function=", "<parameter="), QwenXml()),
    ((Dsml.MARK, "tool_calls>"), Dsml()),
    (("<arg_key>", "</arg_key>\\n"), KeysAndValues("\n")),
    (("<arg_key>",), KeysAndValues("")),
    (("<|tool_call>",), Gemma(("<|tool_call>",), ("<tool_call|>", '<|"|>'))),
    (
        ("<start_function_call>",),
        Gemma(("<start_function_call>",), ("<end_function_call>", "<escape>")),
    ),
    (("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), MistralNamed(has_id=True)),
    (("[TOOL_CALLS]", "[ARGS]"), MistralNamed(has_id=False)),
    (("[TOOL_CALLS]",), Listed(("[TOOL_CALLS]",))),
    (("<|start_of_role|>", "<|tool_call|>"), Listed(("<|tool_call|>", "<tool_call>"))),
    (("<|start_header_id|>", '"parameters": '), Llama3()),
    (("<tool_call>", '"arguments"'), Hermes()),
)


def form_of(template: str) -> ToolForm | None:
    """Find the form that a template's source writes. Return None if it has no known form."""
    source = template.replace('\\"', '"')
    for signs, form in _FORMS:
        if all(sign in source for sign in signs):
            return form
    return None
