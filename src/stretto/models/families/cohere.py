"""Command-R and Cohere 2: attention and the MLP side by side after a LayerNorm, and scaled logits.

Cohere 2 has a sliding window in three of every four layers, and RoPE only in those.
"""

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Norm, Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import (
    add_sliding_window,
    layer_norm_recipe,
)
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import layer_norm
from stretto.models.module import Model, Module

_WINDOW_PERIOD = 4


def _head_layer_norm(layer: Module, name: str, x: Op) -> Op:
    """The QK norm of Command-R+: LayerNorm of each head, with a weight for each head."""
    size = layer.config.key_size
    weights = layer.weights.tensor(f"{name}.weight", x.width // size, size).values()
    centred = Norm(x, np.ones(size, np.float32), layer.config.norm_epsilon, is_centred=True)
    return centred * weights.reshape(x.width)


def forward(model: Model, uses_rope: list[bool] | None = None) -> Op:
    has_qk_norm = "blk.0.attn_q_norm.weight" in model.weights
    logits = decoder(
        model,
        interleaved_rope=True,
        uses_rope=uses_rope,
        window_period=_WINDOW_PERIOD,
        normalise=layer_norm,
        qk_norm=_head_layer_norm if has_qk_norm else None,
        parallel_residual=True,
    )
    return logits * (model.metadata.number("logit_scale", 0, least=0) or 1.0)


def cohere2_forward(model: Model) -> Op:
    if "attention.sliding_window" not in model.metadata:  # Then no layer would have RoPE.
        raise model.metadata.error("attention.sliding_window", "is missing")
    windows = model.config.sliding_windows(_WINDOW_PERIOD)
    return forward(model, uses_rope=[window is not None for window in windows])


def recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = layer_norm_recipe(architecture, config, "layer_norm_eps")
    # The first Command-R states its whole context only under this name.
    context = config.integer("model_max_length", recipe.metadata["context_length"])
    recipe.metadata |= {"context_length": context, "logit_scale": config.number("logit_scale")}
    return recipe


def cohere2_recipe(architecture: str, config: Metadata) -> Recipe:
    made = recipe(architecture, config)
    made.metadata["attention.sliding_window"] = 0
    period = config.integer("sliding_window_pattern", _WINDOW_PERIOD)
    add_sliding_window(made, config, lambda layer: (layer + 1) % period != 0)
    return made


_DEFAULTS = {
    **default_sizes(layers=40, hidden=8192, intermediate=22528, heads=64, context=8192),
    "layer_norm_eps": 1e-5,
    "logit_scale": 0.0625,
}
# Published configs describe the architecture with these keys, which transformers does not read.
_CONFIG_KEYS = KnownKeys(
    harmless=(
        "cache_implementation",
        "layer_switch",
        "use_embedding_sharing",
        "use_parallel_embedding",
    ),
    neutral={
        "order_of_interleaved_layers": ("local_attn_first",),
        "position_embedding_type": ("rope_gptj",),
        "use_gated_activation": (True,),
        "use_parallel_block": (True,),
    },
)

COMMAND_R = Family(
    architecture="command-r",
    forward=forward,
    checkpoints={
        "cohere": CheckpointType(recipe, {**_DEFAULTS, "rope_theta": 500_000.0}, _CONFIG_KEYS)
    },
    tensor_parallel=True,
)
COHERE2 = Family(
    architecture="cohere2",
    forward=cohere2_forward,
    checkpoints={
        "cohere2": CheckpointType(
            cohere2_recipe, {**_DEFAULTS, "sliding_window": 4096}, _CONFIG_KEYS
        )
    },
    tensor_parallel=True,
)
