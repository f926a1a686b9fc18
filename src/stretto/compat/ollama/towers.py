"""The vision tower inside one of Ollama's files, seen as a projector file of llama.cpp's."""

import math
import re
from dataclasses import replace
from typing import Any

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile, Tensor

_QWEN = "qwen3vl_merger"
_PROJECTOR_TYPES = {
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), _QWEN),
}
# Ollama's names for the keys under "vision.", where they differ.
_KEYS = {"shortest_edge": "image_min_pixels", "longest_edge": "image_max_pixels"}
# The tensors show these.
_UNNEEDED_KEYS = ("deepstack_visual_indexes", "temporal_patch_size", "num_positional_embeddings")
_TENSOR_NAMES = {
    r"^v\.patch_embed(ding)?\.": "v.patch_embd.",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm)\.": "v.post_ln.",
    r"^v\.merger\.linear_fc1\.": "mm.0.",
    r"^v\.merger\.linear_fc2\.": "mm.2.",
    r"^mm\.mm_": "mm.",
    r"\.(layer_)?norm([12])\.": r".ln\2.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
}
# Gemma 4's `v.clamp_data` has these four bounds for each of these matmuls of each layer.
_CLAMPED = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down")
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def holds_tower(file: ModelFile) -> bool:
    """Whether the plain view of a file has set aside the tensors of a vision tower."""
    return any(name.startswith("v.") for name in file.other_tensors)


def tower_view(file: ModelFile) -> ModelFile:
    """The tower that the plain view of a file has set aside. It reads the same open file."""
    architecture = file.metadata.text("general.architecture")
    if architecture not in _PROJECTOR_TYPES:
        raise ModelError(f"{file.path} has a vision tower of a kind that Stretto does not run")
    projector_type = _PROJECTOR_TYPES[architecture]
    own = file.metadata.under(architecture)
    if "v.patch_norm.1.weight" in file.other_tensors:
        projector_type = "gemma4uv"
    values = {
        "general.architecture": "clip",
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        "clip.projector_type": projector_type,
        **{f"clip.vision.{key}": value for key, value in _keys(own, projector_type).items()},
        **{key: value for key, value in file.metadata.values.items() if key.startswith("clip.")},
    }
    tensors = _tensors(file.other_tensors, own.items("vision.deepstack_visual_indexes", int, []))
    return ModelFile(file.path, Metadata(file.metadata.source, values), tensors)


def _keys(own: Metadata, projector_type: str) -> dict[str, Any]:
    is_normalised = not projector_type.startswith("gemma4")
    keys: dict[str, Any] = {
        "attention.layer_norm_epsilon": 1e-6,
        "block_count": 0,
        "image_mean": [0.5 if is_normalised else 0.0] * 3,
        "image_std": [0.5 if is_normalised else 1.0] * 3,
    }
    stated = Metadata(own.source, own.values, own.prefix).under("vision").unread()
    for key, value in stated.items():
        if value and key not in _UNNEEDED_KEYS:  # Ollama writes a zero for what a config lacks.
            keys[_KEYS.get(key, key)] = value
    tokens = own.integer("mm.tokens_per_image", 0, least=0)
    if tokens:
        patches = own.integer("vision.image_size") // own.integer("vision.patch_size")
        keys["projector.scale_factor"] = patches // math.isqrt(tokens)
    return keys


def _tensors(stored: dict[str, Tensor], deepstack_layers: list[int]) -> dict[str, Tensor]:
    names = dict(_TENSOR_NAMES)
    for number, layer in enumerate(deepstack_layers):
        names[rf"^v\.deepstack_merger\.{number}\.(linear_)?"] = f"v.deepstack.{layer}."
    tensors = {}
    for name, tensor in stored.items():
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = replace(tensor, name=name)
    packed = tensors.pop("v.clamp_data", None)
    if packed and not any(name.startswith("v.") and name.endswith(_BOUNDS) for name in tensors):
        tensors |= _unpacked_bounds(packed)
    return tensors


def _unpacked_bounds(packed: Tensor) -> dict[str, Tensor]:
    """Each bound as a tensor of its own. Four more follow, for a projector that has none."""
    if packed.format.name != "F32":
        raise ModelError(f"{packed.path}: v.clamp_data is not F32")
    column = replace(packed, shape=(math.prod(packed.shape), 1))
    layers = column.rows // (len(_CLAMPED) * len(_BOUNDS))
    names = [
        f"v.blk.{layer}.{matmul}.{bound}"
        for layer in range(layers)
        for matmul in _CLAMPED
        for bound in _BOUNDS
    ]
    return {name: replace(column.slice(n, 1), name=name) for n, name in enumerate(names)}
