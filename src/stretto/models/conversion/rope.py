"""A config's RoPE parameters as GGUF keys and tensors."""

import math
from typing import Any

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.models.conversion.config_keys import ROPE_KEYS, check_config_keys
from stretto.models.conversion.recipe import Recipe
from stretto.models.rope import DEFAULT_BASE, plain_frequencies, yarn_growth

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_NO_ROTATION = 1e30  # a divisor that brings a frequency to nothing


def rope_parameters(config: Metadata) -> Metadata:
    """The parameters of layers with full attention, gathered as transformers gathers them.

    Newer configs have `rope_parameters`, for all layers or by kind of layer. Older ones have
    `rope_scaling`, and leave some parameters at the top.
    """
    listed = config.mapping("rope_parameters")
    scaling = config.mapping("rope_scaling")
    if "full_attention" in scaling:
        listed, scaling = scaling, Metadata(scaling.source, {})
    values = {
        key: config.get(key) for key in ("rope_theta", "partial_rotary_factor", _ORIGINAL_CONTEXT)
    }
    if "full_attention" in listed:
        values |= {**listed.mapping("full_attention").values, **scaling.values}
    else:
        values |= scaling.values or listed.values
        if _ORIGINAL_CONTEXT in config:
            values[_ORIGINAL_CONTEXT] = config.get(_ORIGINAL_CONTEXT)
    return Metadata((scaling if scaling.values else listed).source, values)


def rope_type(rope: Metadata) -> str:
    return rope.text("rope_type", rope.text("type", "default"))


def unscaled_rope(config: Metadata, layer_kind: str) -> Metadata:
    """The parameters of a second kind of layer, for whose scaling GGUF has no keys."""
    rope = config.mapping("rope_parameters").mapping(layer_kind)
    if rope_type(rope) != "default":
        raise rope.error("rope_type", "is not default, and GGUF has no key for that")
    return rope


def add_rope(recipe: Recipe, rope: Metadata) -> None:
    head_size = recipe.metadata["attention.key_length"]
    context = recipe.metadata["context_length"]
    base = rope.number("rope_theta", DEFAULT_BASE)
    rotary_size = int(head_size * rope.number("partial_rotary_factor", 1.0))
    original = rope.integer(_ORIGINAL_CONTEXT, context)
    factor = rope.number("factor", context / original)
    scaling: dict[str, Any] = {"original_context_length": original}
    kind = rope_type(rope)
    match kind:
        case "default" | "dynamic" | "mrope":  # Dynamic scaling starts beyond the model's context.
            pass
        case "linear":
            scaling |= {"type": kind, "factor": factor}
        case "yarn":
            scaling |= {"type": kind, "factor": factor, **_yarn_keys(rope, factor)}
        case "llama3":
            revolutions = original * plain_frequencies(base, rotary_size) / math.tau
            low = rope.number("low_freq_factor", 1.0)
            high = rope.number("high_freq_factor", 4.0)
            unscaled = np.clip((revolutions - low) / max(high - low, 1e-9), 0, 1)
            recipe.extra_tensors["rope_freqs.weight"] = 1 / (unscaled + (1 - unscaled) / factor)
        case "proportional":  # The whole head is paired, and the slowest pairs stand still.
            divisors = np.full(head_size // 2, _NO_ROTATION)
            divisors[: rotary_size // 2] = rope.number("factor", 1.0)
            recipe.extra_tensors["rope_freqs.weight"] = divisors
            rotary_size = head_size
        case "longrope" | "su":
            magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
            scaling["attn_factor"] = rope.number("attention_factor", magnitude)
            for length in ("long", "short"):
                divisors = np.array(rope.numbers(f"{length}_factor"))
                recipe.extra_tensors[f"rope_factors_{length}.weight"] = divisors
        case _:
            raise rope.error("rope_type", f"is {kind[:40]!r}, which Stretto does not know")
    recipe.metadata |= {"rope.freq_base": base, "rope.dimension_count": rotary_size}
    recipe.metadata |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
    recipe.ignored_keys += check_config_keys(rope, ROPE_KEYS)


def _yarn_keys(rope: Metadata, factor: float) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "yarn_beta_fast": rope.number("beta_fast", 32.0),
        "yarn_beta_slow": rope.number("beta_slow", 1.0),
        "yarn_truncate": rope.flag("truncate", True),
    }
    if "attention_factor" in rope:
        keys["yarn_attn_factor"] = rope.number("attention_factor")
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = yarn_growth(factor)
        all_dimensions = rope.number("mscale_all_dim")
        magnitude = 1 + growth * rope.number("mscale")
        keys["yarn_attn_factor"] = magnitude / (1 + growth * all_dimensions)
        keys["yarn_log_multiplier"] = all_dimensions
    return keys
