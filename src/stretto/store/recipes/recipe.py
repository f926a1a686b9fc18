"""A recipe, and the keys that all families share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.formats.metadata import Metadata
from stretto.models.rope import plain_frequencies

Values = NDArray[Any]
Change = Callable[[Values], Values]


@dataclass
class Recipe:
    architecture: str
    metadata: dict[str, Any]  # under the architecture's name
    extra: dict[str, NDArray[Any]] = field(default_factory=dict)  # tensors made from the config
    changes: dict[str, Change] = field(default_factory=dict)  # by the end of a tensor's GGUF name
    splits: dict[str, dict[str, Change]] = field(default_factory=dict)  # into those with such ends
    joins: dict[str, int] = field(default_factory=dict)  # the axis along which numbered parts meet
    constants: dict[str, str] = field(default_factory=dict)  # keys for integers, by a name's end
    # Patterns in a checkpoint's names, and what stands in their place, in this order. A name that
    # then starts with "blk." or follows "=" is the GGUF name, and an empty one is left out.
    renames: dict[str, str] = field(default_factory=dict)
    drafts_like: str = ""  # of a drafter: the architecture whose names its tensors have
    named_like: str = ""  # the same for a family that the gguf package does not know
    template: str = ""  # for chats, where the checkpoint has none


def with_defaults(config: Metadata, **defaults: Any) -> Metadata:
    given = {key: value for key, value in config.values.items() if value is not None}
    return Metadata(config.source, defaults | given)


def with_values(config: Metadata, **values: Any) -> Metadata:
    return Metadata(config.source, {**config.values, **values})


def basic(architecture: str, config: Metadata, activation: str = "silu") -> Recipe:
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


def rope_parameters(config: Metadata, layers: str = "full_attention") -> Metadata:
    """Newer configs gather these, by kind of layer or for all; older ones leave some at the top."""
    rope = config.mapping("rope_parameters" if "rope_parameters" in config else "rope_scaling")
    rope = rope.mapping(layers) if layers in rope else rope
    names = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    return Metadata(rope.source, {**{name: config.get(name) for name in names}, **rope.values})


def _add_rope(recipe: Recipe, config: Metadata, head_size: int) -> None:
    rope, context = rope_parameters(config), recipe.metadata["context_length"]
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
        case "proportional":  # Whole heads are paired, and the slowest pairs stand still.
            divisors = np.full(head_size // 2, 1e30)
            divisors[: rotated // 2] = rope.number("factor", 1.0)
            recipe.extra["rope_freqs.weight"], rotated = divisors, head_size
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


def add_window(recipe: Recipe, config: Metadata, windowed: Callable[[int], bool]) -> None:
    """`windowed` tells which layers have the window, unless the config lists them."""
    layers = range(recipe.metadata["block_count"])
    kinds = config.items("layer_types", str, [])
    pattern = [kind == "sliding_attention" for kind in kinds] or [windowed(n) for n in layers]
    if config.get("sliding_window") and any(pattern):
        recipe.metadata["attention.sliding_window"] = config.integer("sliding_window")
        recipe.metadata["attention.sliding_window_pattern"] = pattern
