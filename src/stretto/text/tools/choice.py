"""The forms that cannot be derived, because their templates never write a call themselves."""

from stretto.text.tools.form import ToolForm
from stretto.text.tools.framed import FramedForm
from stretto.text.tools.json_forms import BareJson, JsonArguments
from stretto.text.tools.markup import NAME
from stretto.text.tools.python_calls import PythonArguments

_OBJECT_HEAD = f'{{"name": "{NAME}", "arguments": '

# The form of Hermes. It is explained in the prompt when the template teaches no known form.
GENERIC = FramedForm(
    opening="<tool_call>",
    head=f"<tool_call>\n{_OBJECT_HEAD}",
    arguments=JsonArguments(),
    tail="}\n</tool_call>",
    separator="\n",
)
_GRANITE3 = FramedForm(
    opening="<|tool_call|>",
    slips=(("<tool_call>", "<|tool_call|>"),),
    start="<|tool_call|>[",
    head=_OBJECT_HEAD,
    arguments=JsonArguments(),
    tail="}",
    separator=", ",
    end="]",
)
_LFM2 = FramedForm(
    opening="<|tool_call_start|>",
    start="<|tool_call_start|>[",
    head=NAME,
    arguments=PythonArguments(),
    separator=", ",
    end="]<|tool_call_end|>",
)
_OLMO3 = FramedForm(
    opening="<function_calls>",
    start="<function_calls>",
    head=NAME,
    arguments=PythonArguments(),
    separator="\n",
    end="</function_calls>",
)
_GLM4 = FramedForm(head=f"{NAME}\n", arguments=JsonArguments(), separator=None)

# Each form, with the strings that show it in a template. The first whose strings all occur wins.
_FORMS: tuple[tuple[tuple[str, ...], ToolForm], ...] = (
    (("<|start_of_role|>", "<|tool_call|>"), _GRANITE3),
    (("<|start_header_id|>", '"parameters": '), BareJson()),
    (("<tool_call>", '"arguments"'), GENERIC),
    (("List of tools: ", "<|im_start|>"), _LFM2),
    (("<functions>", "<function_calls>"), _OLMO3),
    (("<|observation|>", "metadata"), _GLM4),
)


def form_described_in(template: str) -> ToolForm | None:
    """Recognise a form by the words of a template's source. Return None if it has none."""
    source = template.replace('\\"', '"')
    for signs, form in _FORMS:
        if all(sign in source for sign in signs):
            return form
    return None
