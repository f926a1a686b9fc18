"""From the layers of an Ollama manifest to a preset. Each layer is followed, named or refused."""

from typing import Any

from stretto.base.errors import InputError, ModelError
from stretto.base.options import Options
from stretto.store.ollama_store import Manifest
from stretto.store.presets import Preset
from stretto.text.messages import plain_messages

_FOLLOWED_LAYERS = (
    *("model", "adapter", "projector"),
    *("system", "params", "messages", "template", "prompt"),
)
# No answer to a text depends on these. Ollama itself ignores the last.
_UNUSED_LAYERS = ("license", "draft", "embed")

_SAME_NAMES = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)
_OPTION_OF_PARAMETER = {name: name for name in _SAME_NAMES} | {"num_predict": "max_tokens"}
# These tune Ollama's own runner, or apply only beside a parameter that is named if it is on.
_UNUSED_PARAMETERS = (
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "draft_num_predict", "numa"),
    *("use_mmap", "use_mlock", "low_vram", "f16_kv", "num_gqa", "mirostat_eta", "mirostat_tau"),
)
_NEUTRAL_PARAMETERS = {"mirostat": 0, "tfs_z": 1, "penalize_newline": True}

# Ollama writes the prompts of recent models in code, which a manifest's config names.
_FORM_OF_RENDERER = {
    "glm-4.7": "glm-4.7",
    "laguna": "laguna",
    "poolside-v1": "laguna-s",
    "lfm2": "lfm2",
    "lfm2-thinking": "lfm2",
    "nemotron-3-nano": "nemotron-3",
    "olmo3": "olmo3",
    "olmo3.1": "olmo3",
    "olmo3-think": "olmo3-think",
    "olmo3-32b-think": "olmo3-think",
    "qwen3-vl-instruct": "qwen3-instruct",
    "qwen3-vl-thinking": "qwen3-thinking",
    "qwen3.5": "qwen3.5",
}
# Older models have a template in Go's language. The first of these that it contains shows its form.
_FORM_OF_MARKER = {
    "<|im_sep|>": "phi4",
    "<|im_start|>": "chatml",
    "<<SYS>>": "llama2-sys",
    "GPT4 Correct": "openchat",
    "ASSISTANT:": "vicuna",
}
_BARE_TEMPLATE = "{{.Prompt}}"


def preset_of(manifest: Manifest) -> Preset:
    name = f"Ollama's {manifest.name}"
    for kind, _ in manifest.layers:
        if kind not in (*_FOLLOWED_LAYERS, *_UNUSED_LAYERS):
            raise ModelError(
                f"{name} has a layer of the unknown type {kind!r:.80}; "
                f"for the model without it, name the file {manifest.model}"
            )
    parameters = manifest.json("params") or {}
    if not isinstance(parameters, dict):
        raise ModelError(f"{name} has parameters that are not a JSON object")
    context = parameters.pop("num_ctx", 0)
    if type(context) is not int:
        raise ModelError(f"{name} has the parameter num_ctx {context!r:.40}, which is no integer")
    options, notices = _options(name, parameters)
    form, template_notice = _form(name, manifest)
    return Preset(
        options=options,
        context=max(context, 0),
        system=manifest.text("system"),
        messages=_messages(name, manifest.json("messages")),
        form=form,
        projector=dict(manifest.layers).get("projector"),
        adapters=manifest.adapters,
        notices=notices,
        template_notice=template_notice,
    )


def _options(name: str, parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The parameters as sampling options, and a notice for each one that cannot be followed."""
    options: dict[str, Any] = {}
    notices = []
    for key, value in parameters.items():
        if key in _UNUSED_PARAMETERS or value == _NEUTRAL_PARAMETERS.get(key):
            continue
        left_out = f"{name} sets {key[:40]!r} to {value!r:.40}, which is left out"
        if key not in _OPTION_OF_PARAMETER:
            notices.append(f"{left_out}: Stretto has no such option")
            continue
        if key == "num_predict" and isinstance(value, int):
            value = max(value, -1)  # Ollama's -2 fills the context, as -1 does here.
        option = {_OPTION_OF_PARAMETER[key]: value}
        try:
            Options().changed(option)
        except InputError as error:
            notices.append(f"{left_out}: {error}")
        else:
            options |= option
    return options, notices


def _messages(name: str, messages: Any) -> list[dict[str, Any]]:
    try:
        return plain_messages(messages) if messages else []
    except InputError as error:
        raise ModelError(f"{name} has preset messages that are not valid: {error}") from None


def _form(name: str, manifest: Manifest) -> tuple[str | None, str | None]:
    """The built-in form that stands for Ollama's way to write prompts, and a notice of any gap."""
    config = manifest.json("config")
    renderer = config.get("renderer") if isinstance(config, dict) else None
    if renderer and isinstance(renderer, str):  # A renderer imitates the model's own template.
        return _FORM_OF_RENDERER.get(renderer), None
    template = manifest.text("template") or manifest.text("prompt")
    if "".join(template.split()) in ("", _BARE_TEMPLATE):
        return None, None
    form = next((form for marker, form in _FORM_OF_MARKER.items() if marker in template), None)
    notice = (
        f"{name} has a Go template, which Stretto does not run: chats use the model's standard "
        "template. If you wrote your own, give it in Jinja with --chat-template-file"
    )
    return form, notice
