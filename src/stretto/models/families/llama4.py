"""Llama 4's text model: three layers with RoPE and chunked attention to each one with neither.

llama.cpp's files leave out the chunk size, the temperature and the QK norm. The defaults here are
those of the two published models, Scout and Maverick.
"""

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.graph.attention import Attention, Rope, Rotations
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import add_experts, base_recipe, layer_types
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import (
    embed,
    feed_forward,
    kv_cache,
    linear,
    logits,
    norm,
    project_qkv,
    unweighted_norm,
)
from stretto.models.mixture import expert_of_weighted_input, has_experts
from stretto.models.module import Layer, Model
from stretto.models.rope import scaled_rotations

_CHUNK = 8192  # positions
_PERIOD = 4  # layers
_TEMPERATURE_SCALE = 0.1
_TEMPERATURE_LENGTH = 8192  # positions
_MAVERICK_EXPERTS = 128  # Only this number tells Maverick, which has no QK norm, from Scout.


def forward(model: Model) -> Op:
    config = model.config
    metadata = model.metadata
    chunk = metadata.integer("attention.sliding_window", _CHUNK, least=0) or None
    is_chunked = config.layer_pattern("attention.sliding_window_pattern", _PERIOD)
    uses_rope = config.layer_pattern("attention.rope_pattern", _PERIOD if chunk else 0)
    is_maverick = metadata.integer("expert_count", 0, least=0) == _MAVERICK_EXPERTS
    has_qk_norm = metadata.flag("use_qk_norm", not is_maverick)
    rotations = scaled_rotations(model)
    if has_qk_norm and rotations.magnitude != 1:
        raise metadata.error("rope.scaling.type", "lengthens queries and keys that have a norm")
    temperature = _temperature(model)

    x = embed(model)
    for layer in model.layers():
        layer.mark_input(x)
        size = layer.config.key_size
        q, k, v = project_qkv(layer, norm(layer, "attn_norm", x))
        if uses_rope[layer.index]:
            # transformers normalises after RoPE. A rotation keeps lengths, so the order is free,
            # and this one lets the norm fuse into the attention kernels.
            if has_qk_norm:
                q = unweighted_norm(layer, q, size)
                k = unweighted_norm(layer, k, size)
            q = Rope(q, rotations, size, interleaved=True)
            k = Rope(k, rotations, size, interleaved=True)
        elif temperature.growth:
            q = Rope(q, temperature, size, interleaved=True)
        cache = kv_cache(layer, k, v, chunk if is_chunked[layer.index] else None)
        heads = Attention(q, cache, size**-0.5, is_chunked=cache.window is not None)
        x += linear(layer, "attn_output", heads, config.hidden_size)
        x += _mlp(layer, norm(layer, "ffn_norm", x))
    return logits(model, x)


def _temperature(model: Model) -> Rotations:
    """Rotations by no angle, which only lengthen the queries of later positions."""
    keys = model.metadata.under("attention")
    if model.config.key_size % 2:
        raise keys.error("key_length", "is odd, so a head's values cannot be paired")
    return Rotations(
        frequencies=np.zeros(model.config.key_size // 2),
        growth=keys.number("temperature_scale", _TEMPERATURE_SCALE, least=0),
        period=keys.integer("temperature_length", _TEMPERATURE_LENGTH),
        growth_offset=1,
    )


def _mlp(layer: Layer, x: Op) -> Op:
    if not has_experts(layer):
        return feed_forward(layer, x)
    return expert_of_weighted_input(layer, x) + feed_forward(layer, x, suffix="_shexp")


def recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = base_recipe(architecture, config)
    add_experts(recipe, config)
    if recipe.metadata["expert_used_count"] != 1:
        raise config.error("num_experts_per_tok", "is not 1, which this family needs")
    layers = recipe.metadata["block_count"]
    period = config.integer("no_rope_layer_interval", _PERIOD)
    # Despite its name, this list has 1 for a layer with RoPE. An empty one means the usual.
    uses_rope = [flag != 0 for flag in config.items("no_rope_layers", int, [])[:layers]]
    uses_rope = uses_rope or [(layer + 1) % period != 0 for layer in range(layers)]
    if len(uses_rope) < layers:
        raise config.error("no_rope_layers", f"does not cover the {layers} layers")
    chunk = config.integer("attention_chunk_size", 0)
    kinds = layer_types(config, layers, ("chunked_attention", "full_attention"))
    is_chunked = [kind == "chunked_attention" for kind in kinds]
    is_chunked = is_chunked or [has_rope and chunk > 0 for has_rope in uses_rope]
    temperature_scale = config.number("attn_scale", _TEMPERATURE_SCALE, least=0)
    has_temperature = config.get("attn_temperature_tuning")  # Early configs have 4 for true.
    recipe.metadata |= {
        "feed_forward_length": config.integer("intermediate_size_mlp"),
        "interleave_moe_layer_step": config.integer("interleave_moe_layer_step", 1),
        "use_qk_norm": config.flag("use_qk_norm", False),
        "attention.rope_pattern": uses_rope,
        "attention.sliding_window": chunk,
        "attention.sliding_window_pattern": is_chunked,
        "attention.temperature_scale": temperature_scale if has_temperature else 0.0,
        "attention.temperature_length": config.integer("floor_scale", _TEMPERATURE_LENGTH),
    }
    # The experts' matrices are stored with one row for each input.
    expert_size = recipe.metadata["expert_feed_forward_length"]
    recipe.splits["gate_up_exps.weight"] = {
        "gate_exps.weight": lambda x: x.T[:expert_size],
        "up_exps.weight": lambda x: x.T[expert_size:],
    }
    recipe.transforms["down_exps.weight"] = np.transpose
    return recipe


_DEFAULTS = {
    **default_sizes(layers=48, hidden=5120, intermediate=8192, heads=40, context=131_072),
    "intermediate_size_mlp": 16384,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "num_experts": 16,
    "num_experts_per_tok": 1,
    "use_qk_norm": True,
    "attention_chunk_size": _CHUNK,
    "attn_temperature_tuning": True,
}
_CONFIG_KEYS = KnownKeys(harmless=("moe_layers", "cache_implementation", "for_llm_compressor"))
_GGUF_KEYS = KnownKeys(
    harmless=("interleave_moe_layer_step",),  # The tensors show which layers have experts.
)

LLAMA4 = Family(
    architecture="llama4",
    forward=forward,
    checkpoints={"llama4_text": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS)},
    keys=_GGUF_KEYS,
)
