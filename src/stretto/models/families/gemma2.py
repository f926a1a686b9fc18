"""Gemma 2: norms on both sides of each branch, alternating windows, and soft-capped scores."""

import math

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import (
    add_sliding_window,
    base_recipe,
    with_gelu,
)
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import softcap
from stretto.models.module import Model

_WINDOW_PERIOD = 2
_LAYERS_OF_27B = 46
# The earliest files lack these keys. All published models have these values.
_WINDOW = 4096
_ATTENTION_SOFTCAP = 50.0
_FINAL_SOFTCAP = 30.0
_FOLDED_SCALE = "attention.folded_query_scale"  # what conversion has multiplied the queries by


def _attention_scale(layers: int, hidden_size: int, heads: int, head_size: int) -> float:
    """No GGUF file states it. The 27B model, known by its depth, differs from the others."""
    size = max(1, hidden_size // heads) if layers == _LAYERS_OF_27B else head_size
    return 1 / math.sqrt(size)


def forward(model: Model) -> Op:
    if "attention.sliding_window" not in model.metadata:
        model = model.with_keys({"attention.sliding_window": _WINDOW})
    config = model.config
    logits = decoder(
        model,
        window_period=_WINDOW_PERIOD,
        post_norms=True,
        activation="geglu",
        embedding_scale=math.sqrt(config.hidden_size),
        attention_scale=_attention_scale(
            config.layers, config.hidden_size, config.heads, config.key_size
        ),
        attention_softcap=model.metadata.number(
            "attn_logit_softcapping", _ATTENTION_SOFTCAP, least=0
        ),
    )
    return softcap(model, logits, default=_FINAL_SOFTCAP)


def recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = base_recipe(architecture, with_gelu(config, "hidden_activation"))
    metadata = recipe.metadata
    metadata["attention.sliding_window"] = 0  # An absent key would mean the usual window.
    add_sliding_window(recipe, config, lambda layer: (layer + 1) % _WINDOW_PERIOD != 0)
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        metadata[key] = config.number(key, 0, least=0)
    # GGUF has no key for this scale, so any difference from the implied one goes into the weights.
    implied_scale = _attention_scale(
        metadata["block_count"],
        metadata["embedding_length"],
        metadata["attention.head_count"],
        metadata["attention.key_length"],
    )
    ratio = np.float32(config.number("query_pre_attn_scalar") ** -0.5 / implied_scale)
    if ratio != 1:
        metadata[_FOLDED_SCALE] = float(ratio)
        for name in ("attn_q.weight", "attn_q.bias"):
            recipe.transforms[name] = lambda values: values * ratio
    # A checkpoint's norms add 1 to their weights, and GGUF's do not.
    recipe.transforms["norm.weight"] = lambda weight: weight + 1
    return recipe


def _checkpoint_keys(keys: Metadata) -> dict[str, float]:
    sizes = ("block_count", "embedding_length", "attention.head_count", "attention.key_length")
    scale = _attention_scale(*map(keys.integer, sizes)) * keys.number(_FOLDED_SCALE, 1.0)
    return {"query_pre_attn_scalar": scale**-2}


_DEFAULTS = {
    **default_sizes(layers=26, hidden=2304, intermediate=9216, heads=8, context=8192),
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": _WINDOW,
    "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": _ATTENTION_SOFTCAP,
    "final_logit_softcapping": _FINAL_SOFTCAP,
}
_CONFIG_KEYS = KnownKeys(
    # transformers does not read `hidden_act` for this family.
    harmless=("cache_implementation", "hidden_act"),
    repeats={"sliding_window_size": "sliding_window"},
)

GEMMA2 = Family(
    architecture="gemma2",
    forward=forward,
    checkpoints={"gemma2": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS)},
    keys=KnownKeys(harmless=(_FOLDED_SCALE,)),
    tensor_parallel=True,
    checkpoint_keys=_checkpoint_keys,
)
