"""Built-in chat templates, for a file that only names its template or has none.

The names are llama.cpp's, where it has the form. Each form is turned into Jinja, so it is rendered
like any other. Those with tools and reasoning of their own are in `full_forms`.
"""

import json
from collections.abc import Container
from dataclasses import dataclass, replace

from stretto.base.errors import InputError
from stretto.text.full_forms import FULL_FORMS
from stretto.text.full_forms.skeleton import FullForm


@dataclass(frozen=True)
class TurnForm:
    """How each role's turn is written, with `{}` for its text."""

    system: str | None  # None if the model has no system turn
    user: str
    assistant: str
    generation: str | None = None  # starts the answer; by default, as `assistant` starts
    start: str = ""  # of the whole prompt, after the BOS
    user_after_system: str | None = None  # if the system's text stands within that user's turn
    trims: bool = False  # whether white space around a text is removed

    def jinja(self) -> str:
        """The form as a chat template. `ChatFormat` fits a conversation to what it refuses."""
        text = "(message.content | trim)" if self.trims else "message.content"

        def branch(condition: str, turn: str) -> str:
            before, after = (json.dumps(part, ensure_ascii=False) for part in turn.split("{}"))
            return f"{{%- elif {condition} %}}{{{{ {before} ~ {text} ~ {after} }}}}"

        previous = "not loop.first and loop.previtem.role"
        refusal = "{{ raise_exception('the turns are out of order') }}"
        lines = [
            f"{{{{- {json.dumps(self.start, ensure_ascii=False)} }}}}",
            "{%- for message in messages %}",
            "{%- if message.role == 'tool' %}" + refusal,
            branch("message.role == 'assistant'", self.assistant),
        ]
        if self.system is None or self.user_after_system:
            # The system's text joins the user's, so the two roles must take turns.
            lines.append(f"{{%- elif {previous} == 'user' %}}{refusal}")
        if self.user_after_system:
            lines.append(branch(f"{previous} == 'system'", self.user_after_system))
        if self.system is not None:
            lines.append(branch("message.role == 'system'", self.system))
        lines += [
            branch("message.role == 'user'", self.user),
            "{%- else %}" + refusal,
            "{%- endif %}",
            "{%- endfor %}",
        ]
        generation = self.assistant.split("{}")[0] if self.generation is None else self.generation
        opening = json.dumps(generation, ensure_ascii=False)
        lines.append(f"{{%- if add_generation_prompt %}}{{{{ {opening} }}}}{{% endif %}}")
        return "\n".join(lines)


def _by_role(turn: str, assistant: str = "assistant") -> TurnForm:
    """A form that writes every turn alike, with its role in place of ROLE."""
    return TurnForm(
        turn.replace("ROLE", "system"),
        turn.replace("ROLE", "user"),
        turn.replace("ROLE", assistant),
    )


_CHATML = _by_role("<|im_start|>ROLE\n{}<|im_end|>\n")
_GRANITE = _by_role("<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n")
_LLAMA2_SYSTEM = TurnForm(
    "[INST] <<SYS>>\n{}\n<</SYS>>\n\n",
    "[INST] {} [/INST]",
    "{}</s>",
    user_after_system="{} [/INST]",
)
_VICUNA = TurnForm("{}\n\n", "USER: {}\n", "ASSISTANT: {}</s>\n", "ASSISTANT:")

FORMS: dict[str, TurnForm | FullForm] = {
    **FULL_FORMS,
    "chatml": _CHATML,
    "phi4": _by_role("<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
    "phi3": _by_role("<|ROLE|>\n{}<|end|>\n"),
    "zephyr": _by_role("<|ROLE|>\n{}<|endoftext|>\n"),
    "falcon3": _by_role("<|ROLE|>\n{}\n"),
    "chatglm4": replace(_by_role("<|ROLE|>\n{}"), start="[gMASK]<sop>"),
    "llama2": TurnForm(None, "[INST] {} [/INST]", "{}</s>"),
    "llama2-sys": _LLAMA2_SYSTEM,
    "llama2-sys-strip": replace(_LLAMA2_SYSTEM, trims=True),
    "llama2-sys-bos": replace(_LLAMA2_SYSTEM, assistant="{}</s><s>"),
    "llama3": replace(
        _by_role("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>"), trims=True
    ),
    "llama4": replace(_by_role("<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>"), trims=True),
    "mistral-v1": TurnForm(None, " [INST] {} [/INST]", " {}</s>", ""),
    "mistral-v3": TurnForm(None, "[INST] {}[/INST]", " {}</s>", ""),
    "mistral-v3-tekken": TurnForm(None, "[INST]{}[/INST]", "{}</s>"),
    "mistral-v7": TurnForm("[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]", "[INST] {}[/INST]", " {}</s>", ""),
    "gemma": replace(
        _by_role("<start_of_turn>ROLE\n{}<end_of_turn>\n", "model"), system=None, trims=True
    ),
    **dict.fromkeys(("granite", "granite-4.0", "granite-4.1"), _GRANITE),
    "deepseek": TurnForm("{}", "### Instruction:\n{}\n", "### Response:\n{}\n<|EOT|>\n"),
    "deepseek2": TurnForm(
        "{}\n\n", "User: {}\n\n", "Assistant: {}<｜end▁of▁sentence｜>", "Assistant:"
    ),
    "deepseek3": TurnForm("{}\n\n", "<｜User｜>{}", "<｜Assistant｜>{}<｜end▁of▁sentence｜>"),
    "command-r": TurnForm(
        "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
        "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
        "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
        trims=True,
    ),
    "kimi-k2": _by_role("<|im_ROLE|>ROLE<|im_middle|>{}<|im_end|>"),
    "openchat": TurnForm(
        "{}<|end_of_turn|>",
        "GPT4 Correct User: {}<|end_of_turn|>",
        "GPT4 Correct Assistant: {}<|end_of_turn|>",
        "GPT4 Correct Assistant:",
    ),
    "vicuna": _VICUNA,
    "vicuna-orca": replace(_VICUNA, system="SYSTEM: {}\n"),
    "smolvlm": TurnForm(
        "{}\n\n",
        "User: {}<end_of_utterance>\n",
        "Assistant: {}<end_of_utterance>\n",
        "Assistant:",
        start="<|im_start|>",
    ),
}

# The first form whose markers are all tokens of a vocabulary is the one that it shows. A fine-tune
# adds ChatML's markers to its base model's, so ChatML comes before the forms of base models.
_MARKERS = {
    "phi4": ("<|im_start|>", "<|im_sep|>", "<|im_end|>"),
    "kimi-k2": ("<|im_user|>", "<|im_middle|>", "<|im_end|>"),
    "smolvlm": ("<|im_start|>", "<end_of_utterance>"),
    "lfm2": ("<|im_start|>", "<|tool_call_start|>", "<|tool_call_end|>"),
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "llama4": ("<|header_start|>", "<|header_end|>", "<|eot|>"),
    "gemma4": ("<|turn>", "<turn|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "granite": ("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"),
    "gpt-oss": ("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
    "deepseek3": ("<｜User｜>", "<｜Assistant｜>"),
    "command-r": ("<|START_OF_TURN_TOKEN|>", "<|USER_TOKEN|>", "<|CHATBOT_TOKEN|>"),
    "chatglm4": ("[gMASK]", "<sop>", "<|user|>", "<|assistant|>"),
    "phi3": ("<|user|>", "<|assistant|>", "<|end|>"),
    "mistral-v13": ("[SYSTEM_PROMPT]", "[INST]", "[ARGS]", "[THINK]"),
    "mistral-v11": ("[SYSTEM_PROMPT]", "[INST]", "[ARGS]", "[CALL_ID]"),
    "mistral-v7": ("[SYSTEM_PROMPT]", "[INST]", "[/INST]"),
    "mistral-v3": ("[INST]", "[/INST]"),
}


def form_shown_by(tokens: Container[str], *, is_byte_level: bool) -> str | None:
    """The name of the form whose markers a vocabulary has, if there is one."""
    for name, markers in _MARKERS.items():
        if all(marker in tokens for marker in markers):
            tekken = f"{name}-tekken"
            return tekken if is_byte_level and tekken in FORMS else name
    return None


def is_jinja(source: str) -> bool:
    return "{{" in source or "{%" in source


def check_given_template(given: str | None) -> None:
    """Refuse a value of --chat-template that is neither a template nor the name of a form."""
    if given and not is_jinja(given) and given.strip() not in FORMS:
        message = f"--chat-template must be Jinja text or one of {', '.join(sorted(FORMS))}"
        raise InputError(message, "chat_template")
