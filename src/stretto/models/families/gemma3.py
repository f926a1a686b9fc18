"""Gemma 3: norms on both sides of each branch, and five windowed layers to each global one."""

import math

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.rope import unscaled_rope
from stretto.models.conversion.steps import add_sliding_window, base_recipe, require
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import head_norm, softcap
from stretto.models.module import Model
from stretto.models.rope import DEFAULT_BASE, unscaled_window_rotations

WINDOW_PERIOD = 6
_LAYERS_OF_27B = 62


def _attention_scale(layers: int, hidden_size: int, heads: int, head_size: int) -> float:
    """No GGUF file states it. The 27B model, known by its depth, differs from the others."""
    size = max(1, hidden_size // heads) if layers == _LAYERS_OF_27B else head_size
    return 1 / math.sqrt(size)


def forward(model: Model) -> Op:
    config = model.config
    scale = _attention_scale(config.layers, config.hidden_size, config.heads, config.key_size)
    logits = decoder(
        model,
        window_period=WINDOW_PERIOD,
        window_rotations=unscaled_window_rotations(model, config.rotary_size),
        qk_norm=head_norm,
        post_norms=True,
        activation="geglu",
        embedding_scale=math.sqrt(config.hidden_size),
        attention_scale=scale,
    )
    return softcap(model, logits)


def gemma_recipe(architecture: str, config: Metadata) -> Recipe:
    """What Gemma 3 and Gemma 4 have in common."""
    require(config, "hidden_activation", "gelu_pytorch_tanh")
    # transformers does not read `hidden_act` for these families.
    recipe = base_recipe(architecture, config.with_values({"hidden_act": None}))
    window_rope = unscaled_rope(config, "sliding_attention")
    require(window_rope, "partial_rotary_factor", 1)
    older_base = config.number("rope_local_base_freq", DEFAULT_BASE)
    recipe.metadata |= {
        "rope.freq_base_swa": window_rope.number("rope_theta", older_base),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0, least=0),
    }
    return recipe


def recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = gemma_recipe(architecture, config)
    period = config.integer("sliding_window_pattern", WINDOW_PERIOD)
    add_sliding_window(recipe, config, lambda layer: (layer + 1) % period != 0)
    # GGUF has no key for this scale, so any difference from the implied one goes into the weights.
    implied_scale = _attention_scale(
        recipe.metadata["block_count"],
        recipe.metadata["embedding_length"],
        recipe.metadata["attention.head_count"],
        recipe.metadata["attention.key_length"],
    )
    ratio = np.float32(config.number("query_pre_attn_scalar") ** -0.5 / implied_scale)
    # A checkpoint's norms add 1 to their weights, and GGUF's do not.
    recipe.transforms["attn_q_norm.weight"] = lambda weight: (weight + 1) * ratio
    recipe.transforms["norm.weight"] = lambda weight: weight + 1
    return recipe


_DEFAULTS = {
    **default_sizes(layers=26, hidden=2304, intermediate=9216, heads=8, context=131_072),
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
}
_CONFIG_KEYS = KnownKeys(harmless=("cache_implementation",))

GEMMA3 = Family(
    architecture="gemma3",
    forward=forward,
    checkpoints={"gemma3_text": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS)},
    tensor_parallel=True,
)
