"""What each family's config.json and tensors become in GGUF, as llama.cpp names them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.formats.metadata import Metadata
from stretto.models.gemma3 import attention_scale
from stretto.models.rope import plain_frequencies

Values = NDArray[np.float32]
Change = Callable[[Values], Values]


@dataclass
class Recipe:
    architecture: str
    metadata: dict[str, Any]  # under the architecture's name
    extra: dict[str, NDArray[Any]] = field(default_factory=dict)  # tensors made from the config
    changes: dict[str, Change] = field(default_factory=dict)  # by the end of a tensor's GGUF name


def _dense(architecture: str, config: Metadata, activation: str = "silu") -> Recipe:
    named = config.text("hidden_activation", config.text("hidden_act", activation))
    if named != activation:
        raise config.error("hidden_act", f"is {named!r}; this family runs with {activation!r}")
    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_size = config.integer("head_dim", width // heads, most=4096)
    recipe = Recipe(
        architecture,
        {
            "block_count": config.integer("num_hidden_layers", most=1024),
            "context_length": config.integer("max_position_embeddings", 2048),
            "embedding_length": width,
            "feed_forward_length": config.integer("intermediate_size"),
            "attention.head_count": heads,
            "attention.head_count_kv": config.integer("num_key_value_heads", heads),
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6, least=0),
        },
    )
    _add_rope(recipe, config, head_size)
    return recipe


def _rope_parameters(config: Metadata, layers: str = "full_attention") -> Metadata:
    """Newer configs gather these, by kind of layer or for all; older ones leave some at the top."""
    rope = config.mapping("rope_parameters" if "rope_parameters" in config else "rope_scaling")
    rope = rope.mapping(layers) if layers in rope else rope
    names = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    return Metadata(rope.source, {**{name: config.get(name) for name in names}, **rope.values})


def _add_rope(recipe: Recipe, config: Metadata, head_size: int) -> None:
    rope, context = _rope_parameters(config), recipe.metadata["context_length"]
    base = rope.number("rope_theta", 10_000.0)
    rotated = int(head_size * rope.number("partial_rotary_factor", 1.0))
    original = rope.integer("original_max_position_embeddings", context)
    factor = rope.number("factor", context / original)
    scaling: dict[str, Any] = {"original_context_length": original}
    match kind := rope.text("rope_type", rope.text("type", "default")):
        case "default" | "dynamic":  # Dynamic scaling starts only beyond the model's context.
            pass
        case "linear":
            scaling |= {"type": kind, "factor": factor}
        case "yarn":
            scaling |= {"type": kind, "factor": factor, **_yarn(rope, factor)}
        case "llama3":
            turns = original * plain_frequencies(base, rotated) / math.tau
            low, high = rope.number("low_freq_factor", 1.0), rope.number("high_freq_factor", 4.0)
            kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
            recipe.extra["rope_freqs.weight"] = 1 / (kept + (1 - kept) / factor)
        case "longrope" | "su":
            growth = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
            scaling["attn_factor"] = rope.number("attention_factor", growth)
            for length in ("long", "short"):
                recipe.extra[f"rope_factors_{length}.weight"] = np.array(
                    rope.numbers(f"{length}_factor")
                )
        case _:
            raise rope.error("rope_type", f"is {kind[:40]!r}, which Stretto does not know")
    recipe.metadata |= {"rope.freq_base": base, "rope.dimension_count": rotated}
    recipe.metadata |= {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _yarn(rope: Metadata, factor: float) -> dict[str, Any]:
    found: dict[str, Any] = {
        "yarn_beta_fast": rope.number("beta_fast", 32.0),
        "yarn_beta_slow": rope.number("beta_slow", 1.0),
        "yarn_truncate": rope.flag("truncate", True),
    }
    if "attention_factor" in rope:
        found["yarn_attn_factor"] = rope.number("attention_factor")
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        growth, below = 0.1 * math.log(max(factor, 1)), rope.number("mscale_all_dim")
        found["yarn_attn_factor"] = (1 + growth * rope.number("mscale")) / (1 + growth * below)
        found["yarn_log_multiplier"] = below
    return found


def _add_window(recipe: Recipe, config: Metadata, windowed: Callable[[int], bool]) -> None:
    """`windowed` tells which layers have the window, unless the config lists them."""
    layers = range(recipe.metadata["block_count"])
    kinds = config.items("layer_types", str, [])
    pattern = [kind == "sliding_attention" for kind in kinds] or [windowed(n) for n in layers]
    if config.get("sliding_window") and any(pattern):
        recipe.metadata["attention.sliding_window"] = config.integer("sliding_window")
        recipe.metadata["attention.sliding_window_pattern"] = pattern


def llama(config: Metadata, architecture: str = "llama") -> Recipe:
    """GGUF's Llama rotates adjacent values, so each head's two halves are interleaved."""
    recipe = _dense(architecture, config)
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
    _add_window(recipe, config, lambda layer: True)
    return recipe


def ministral3(config: Metadata) -> Recipe:
    recipe, rope = llama(config, "mistral3"), _rope_parameters(config)
    recipe.metadata["attention.temperature_scale"] = rope.number("llama_4_scaling_beta", 0, least=0)
    _add_window(recipe, config, lambda layer: True)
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
    recipe = _dense(architecture, config)
    if config.flag("use_sliding_window", False):
        first = config.integer("max_window_layers", 28, least=0)
        _add_window(recipe, config, lambda layer: layer >= first)
    return recipe


def phi3(config: Metadata) -> Recipe:
    recipe = _dense("phi3", config)
    _add_window(recipe, config, lambda layer: True)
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
    config = Metadata(config.source, {**_GEMMA3_DEFAULTS, **config.values})
    if config.get("use_bidirectional_attention"):
        raise config.error("use_bidirectional_attention", "is set: this model does not generate")
    recipe = _dense("gemma3", config, "gelu_pytorch_tanh")
    period = config.integer("sliding_window_pattern", config.integer("_sliding_window_pattern", 6))
    _add_window(recipe, config, lambda layer: (layer + 1) % period > 0)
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


RECIPES: Mapping[str, Callable[[Metadata], Recipe]] = {
    "llama": llama,
    "mistral": mistral,
    "ministral3": ministral3,
    "granite": granite,
    "qwen2": lambda config: qwen(config, "qwen2"),
    "qwen3": lambda config: qwen(config, "qwen3"),
    "phi3": phi3,
    "gemma3_text": gemma3,
}
