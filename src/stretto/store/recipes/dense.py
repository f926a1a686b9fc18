"""The dense families."""

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.models.gemma3 import attention_scale
from stretto.store.recipes.recipe import (
    Recipe,
    Values,
    add_window,
    basic,
    rope_parameters,
    with_defaults,
)


def llama(config: Metadata, architecture: str = "llama") -> Recipe:
    """GGUF's Llama rotates adjacent values, so each head's two halves are interleaved."""
    recipe = basic(architecture, config)
    size, half = (
        recipe.metadata["attention.key_length"],
        recipe.metadata["rope.dimension_count"] // 2,
    )
    order = [*(i + side for i in range(half) for side in (0, half)), *range(2 * half, size)]

    def interleave(values: Values) -> Values:
        return values.reshape(-1, size, *values.shape[1:])[:, order].reshape(values.shape)

    for name in ("attn_q.weight", "attn_k.weight", "attn_q.bias", "attn_k.bias"):
        recipe.changes[name] = interleave
    return recipe


def mistral(config: Metadata) -> Recipe:
    recipe = llama(config)
    add_window(recipe, config, lambda layer: True)
    return recipe


def ministral3(config: Metadata) -> Recipe:
    recipe, rope = llama(config, "mistral3"), rope_parameters(config)
    recipe.metadata["attention.temperature_scale"] = rope.number("llama_4_scaling_beta", 0, least=0)
    add_window(recipe, config, lambda layer: True)
    return recipe


def granite(config: Metadata, architecture: str = "granite") -> Recipe:
    recipe = llama(config, architecture)
    recipe.metadata |= {
        "embedding_scale": config.number("embedding_multiplier", 1.0),
        "residual_scale": config.number("residual_multiplier", 1.0),
        "attention.scale": config.number("attention_multiplier", 1.0),
        "logit_scale": config.number("logits_scaling", 1.0),
    }
    return recipe


def qwen(config: Metadata, architecture: str) -> Recipe:
    recipe = basic(architecture, config)
    if config.flag("use_sliding_window", False):
        first = config.integer("max_window_layers", 28, least=0)
        add_window(recipe, config, lambda layer: layer >= first)
    return recipe


def phi3(config: Metadata) -> Recipe:
    recipe = basic("phi3", config)
    add_window(recipe, config, lambda layer: True)
    return recipe


# A multimodal checkpoint's text_config leaves out whatever has its default value.
_GEMMA3_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
}


def gemma3(config: Metadata) -> Recipe:
    config = with_defaults(config, **_GEMMA3_DEFAULTS)
    if config.get("use_bidirectional_attention"):
        raise config.error("use_bidirectional_attention", "is set: this model does not generate")
    recipe = basic("gemma3", config, "gelu_pytorch_tanh")
    period = config.integer("sliding_window_pattern", config.integer("_sliding_window_pattern", 6))
    add_window(recipe, config, lambda layer: (layer + 1) % period > 0)
    local = config.mapping("rope_parameters").mapping("sliding_attention")
    meta = recipe.metadata
    meta["rope.freq_base_swa"] = local.number(
        "rope_theta", config.number("rope_local_base_freq", 1e4)
    )
    meta["final_logit_softcapping"] = config.number("final_logit_softcapping", 0, least=0)
    # GGUF has no key for this scale, so any difference from the implied one goes into the weights.
    sizes = ("block_count", "embedding_length", "attention.head_count", "attention.key_length")
    ratio = config.number("query_pre_attn_scalar") ** -0.5 / attention_scale(
        *map(meta.__getitem__, sizes)
    )
    recipe.changes["attn_q_norm.weight"] = lambda weight: (weight + 1) * np.float32(ratio)
    recipe.changes["norm.weight"] = lambda weight: weight + 1
    return recipe
