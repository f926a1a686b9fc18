"""What differs in Ollama's files, architecture by architecture.

The facts come from Ollama's converter, from its earlier engine, and from the patch with which it
gives these files to llama.cpp.
"""

from collections.abc import Callable

from stretto.base.errors import ModelError
from stretto.compat.ollama.edits import Edits
from stretto.compat.ollama.mtp import place_qwen35_head
from stretto.formats.metadata import Metadata

_NAMES = {
    "glm4moelite": "deepseek2",
    "gptoss": "gpt-oss",
    "olmo3": "olmo2",
    "qwen25vl": "qwen2vl",
}
_GEMMA3_SCALED_DEPTHS = (34, 48, 62)  # the layers of the 4B, 12B and 27B models
_GEMMA3_SCALED_CONTEXT = 131_072  # The smaller models have a shorter context, and no scaling.
_GEMMA_SOFTCAP = 30.0
_SIGMOID = 2  # as `expert_gating_func` numbers it
_EPSILON = "attention.layer_norm_rms_epsilon"


def usual_architecture(metadata: Metadata) -> str:
    """llama.cpp's name for a file's architecture."""
    name = metadata.text("general.architecture")
    if name == "nemotron_h_omni":
        return "nemotron_h_moe" if metadata.get(f"{name}.expert_count") else "nemotron_h"
    return _NAMES.get(name, name)


def translate(stated_architecture: str, edits: Edits) -> None:
    """Make the changes that a file with this `general.architecture` needs."""
    if stated_architecture in _TRANSLATIONS:
        _TRANSLATIONS[stated_architecture](edits)


def _llama(edits: Edits) -> None:
    """The converter divides the hidden size by the heads, though a head may have another size."""
    stated = edits.file.metadata.under(edits.architecture)
    if "attention.head_dim" in stated:
        head_size = stated.integer("attention.head_dim")
        edits.set("rope.dimension_count", head_size)
        edits.set_default("attention.value_length", head_size)


def _llama4(edits: Edits) -> None:
    _llama(edits)
    edits.rename_keys({"attention.chunk_size": "attention.sliding_window"})


def _gemma3(edits: Edits) -> None:
    keys = edits.keys
    if not edits.is_ollamas and _EPSILON in keys:
        return
    edits.is_ollamas = True
    edits.drop("mm_tokens_per_image")
    edits.set_default(_EPSILON, 1e-6)
    edits.set_default("rope.freq_base", 1e6)
    context = keys.integer("context_length", 0)
    window = keys.integer("attention.sliding_window", 0, least=0)
    if not 0 < window < context:  # Another maker's model, which borrows the architecture.
        return
    # The converter wrote this cap for checkpoints that have none, and no Gemma 3 has one.
    if keys.get("final_logit_softcapping") == _GEMMA_SOFTCAP:
        edits.drop("final_logit_softcapping")
    is_scaled = (
        context >= _GEMMA3_SCALED_CONTEXT or keys.get("block_count") in _GEMMA3_SCALED_DEPTHS
    )
    if is_scaled and "rope.scaling.type" not in keys:
        edits.set("rope.scaling.type", "linear")
        edits.set_default("rope.scaling.factor", 8.0)


def _gemma3n(edits: Edits) -> None:
    # The first is true in every checkpoint, and the second concerns training.
    if edits.keys.get("altup.correct_scale") is True:
        edits.drop("altup.correct_scale")
    edits.drop("altup.lr_multiplier")
    if "attention.key_length" in edits.keys:
        edits.set_default("attention.value_length", edits.keys.get("attention.key_length"))
    # The tokens of images and sound, which come last, have no embeddings for each layer.
    table = edits.tensors.get("token_embd.weight")
    per_layer_table = edits.tensors.get("per_layer_token_embd.weight")
    if table and per_layer_table and table.rows > per_layer_table.rows:
        edits.is_ollamas = True
        edits.tensors[table.name] = table.slice(0, per_layer_table.rows)


def _gemma4(edits: Edits) -> None:
    edits.rename_in_layers(
        {
            "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
            "layer_scalar": "layer_output_scale.weight",
            "attn_post_norm": "post_attention_norm",
            "ffn_pre_norm": "ffn_norm",
            "ffn_post_norm": "post_ffw_norm",
            "ffn_pre_norm_2": "pre_ffw_norm_2",
            "ffn_post_norm_1": "post_ffw_norm_1",
            "ffn_post_norm_2": "post_ffw_norm_2",
        }
    )


def _gpt_oss(edits: Edits) -> None:
    # Here the rows of the gate and up matrices alternate. Elsewhere this name means two halves.
    if any(".ffn_gate_up_exps." in name for name in edits.tensors):
        raise ModelError(
            f"{edits.file.path} is Ollama's first layout of gpt-oss, which Stretto does not run; "
            "`ollama pull` replaces it with the current one"
        )
    edits.set_default("rope.scaling.type", "yarn")
    edits.rename_in_layers(
        {
            "attn_out": "attn_output",
            "attn_sinks": "attn_sinks.weight",
            "ffn_norm": "post_attention_norm",
        }
    )


def _glm4_moe_lite(edits: Edits) -> None:
    """The sizes of a head and of the latent vector have each other's keys."""
    keys = edits.keys
    rank = keys.integer("attention.kv_lora_rank")
    edits.set("attention.key_length_mla", keys.integer("attention.key_length"))
    edits.set("attention.value_length_mla", keys.integer("attention.value_length"))
    edits.set("attention.key_length", rank + keys.integer("rope.dimension_count"))
    edits.set("attention.value_length", rank)
    edits.set("attention.head_count_kv", 1)
    edits.set_default("expert_gating_func", _SIGMOID)
    edits.set_default("expert_weights_norm", True)
    _deepseek2(edits)


def _deepseek2(edits: Edits) -> None:
    edits.rename_in_layers({"attn_out": "attn_output", "exp_probs_b": "exp_probs_b.bias"})


def _stated_yarn_magnitude(edits: Edits) -> None:
    """Ollama copies YaRN's whole magnitude into the key of a factor that multiplies it."""
    if edits.is_ollamas and edits.keys.get("rope.scaling.type") == "yarn":
        edits.rename_keys({"rope.scaling.attn_factor": "rope.scaling.yarn_attn_factor"})


def _laguna(edits: Edits) -> None:
    edits.rename_in_layers({"attn_g": "attn_gate", "exp_probs_b": "exp_probs_b.bias"})
    edits.rename_keys({"attention.layer_types": "attention.sliding_window_pattern"})
    _stated_yarn_magnitude(edits)


def _lfm2(edits: Edits) -> None:
    edits.rename_tensor("output_norm.weight", "token_embd_norm.weight")
    edits.rename_in_layers({"attn_out": "attn_output", "exp_probs_b": "exp_probs_b.bias"})
    # Some files give the size from before the checkpoint's own adjustment of it.
    gate = edits.tensors.get("blk.0.ffn_gate.weight")
    if gate and "output_norm.weight" in edits.file.tensors:
        edits.set("feed_forward_length", gate.rows)


def _nemotron_h(edits: Edits) -> None:
    edits.hide("mtp.")  # This head keeps the checkpoint's layout, and Ollama does not run it.
    for name, tensor in edits.tensors.items():
        if name.endswith(".ffn_latent_in.weight"):
            edits.set_default("moe_latent_size", tensor.rows)
    edits.rename_in_layers({"ffn_latent_in": "ffn_latent_down", "ffn_latent_out": "ffn_latent_up"})


def _qwen_hybrid(edits: Edits) -> None:
    edits.rename_in_layers({"ssm_dt": "ssm_dt.bias"})
    # The list has a zero for each recurrent layer, and no entry for an MTP block.
    if isinstance(edits.keys.get("attention.head_count_kv"), list):
        counts = set(edits.keys.items("attention.head_count_kv", int)) - {0}
        if len(counts) == 1:
            edits.set("attention.head_count_kv", counts.pop())
    place_qwen35_head(edits)


def _command_r(edits: Edits) -> None:
    edits.drop("max_position_embeddings")  # It repeats `context_length`.


_TRANSLATIONS: dict[str, Callable[[Edits], None]] = {
    "command-r": _command_r,
    "deepseek2": _deepseek2,
    "gemma3": _gemma3,
    "gemma3n": _gemma3n,
    "gemma4": _gemma4,
    "glm4moelite": _glm4_moe_lite,
    "gptoss": _gpt_oss,
    "laguna": _laguna,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "llama": _llama,
    "llama4": _llama4,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "nemotron_h_omni": _nemotron_h,
    "olmo2": _stated_yarn_magnitude,
    "olmo3": _stated_yarn_magnitude,
    "qwen35": _qwen_hybrid,
    "qwen35moe": _qwen_hybrid,
    "qwen3next": _qwen_hybrid,
}
