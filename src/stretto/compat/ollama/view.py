"""The steps that turn any model file into its plain view, and the sign that Ollama wrote one."""

from stretto.compat.ollama import architectures, vocabulary
from stretto.compat.ollama.edits import Edits
from stretto.formats.model_file import ModelFile

# The encoders of images and sound, and their projectors. The text model uses none of them.
_OTHER_MODALITIES = ("v.", "a.", "mm.", "model.vision_tower.")
# llama.cpp's converter writes none of these.
_OWN_KEYS = (
    "general.parameter_count",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
    "tokenizer.ggml.eos_token_ids",
)
_SPELLINGS = {
    "attention.head_dim": "attention.key_length",
    "head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.freq_base_local": "rope.freq_base_swa",
    "rope.swa.freq_base": "rope.freq_base_swa",
    "rope.swa.dimension_count": "rope.dimension_count_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# Ollama's converter writes a zero for each of these that a checkpoint's config leaves out.
_ZERO_IF_ABSENT = (
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "feed_forward_length",
    "rope.freq_base",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
)
# It copies these from the config too, where they mean that RoPE is not scaled.
_UNSCALED = ("", "default", "mrope")


def plain_view(file: ModelFile) -> ModelFile:
    """The file's text model under llama.cpp's names, with the keys that Ollama leaves out.

    What a file states rightly stays as it is, so every file can be opened through this view.
    """
    if not isinstance(file.metadata.get("general.architecture"), str):
        return file  # Whatever needs the architecture names the fault.
    if file.metadata.get("general.architecture") == "clip":
        return file  # It is a projector, and has no text model.
    edits = Edits(file, is_ollamas=_is_ollamas(file))
    edits.set_aside(*_OTHER_MODALITIES)
    stated_architecture = edits.architecture
    edits.rename_architecture(architectures.usual_architecture(file.metadata))
    edits.rename_keys(_SPELLINGS)
    if edits.keys.get("rope.scaling.type") in _UNSCALED:
        edits.drop("rope.scaling.type")
    if edits.is_ollamas:
        edits.drop(*(key for key in _ZERO_IF_ABSENT if edits.keys.get(key) == 0))
    architectures.translate(stated_architecture, edits)
    vocabulary.translate(edits)
    return edits.result()


def _is_ollamas(file: ModelFile) -> bool:
    metadata = file.metadata
    architecture = metadata.text("general.architecture")
    keys = metadata.under(architecture)
    return (
        architecture != architectures.usual_architecture(metadata)
        or any(key in metadata for key in _OWN_KEYS)
        or any(key in keys for key in (*_SPELLINGS, "vision.block_count", "mm.tokens_per_image"))
        or any(name.startswith(_OTHER_MODALITIES) for name in file.tensors)
        or any(name.endswith((".ssm_dt", ".attn_g.weight")) for name in file.tensors)
    )
