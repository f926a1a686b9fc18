"""Which form a chat template teaches its model."""

from stretto.text.tools.form import ToolForm
from stretto.text.tools.harmony import ANALYSIS, Harmony
from stretto.text.tools.json_forms import Hermes, Listed, Llama3, MistralNamed
from stretto.text.tools.tagged_forms import Dsml, Gemma, KeysAndValues, QwenXml

GENERIC = Hermes()

# The first whose signs all stand in the template.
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
    """None if it teaches none that Stretto reads; the generic form is then put in the prompt."""
    source = template.replace('\\"', '"')
    return next((form for signs, form in _FORMS if all(sign in source for sign in signs)), None)
