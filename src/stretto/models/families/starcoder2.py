"""StarCoder2: Llama with LayerNorm, biases and an ungated MLP."""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import (
    add_sliding_window,
    layer_norm_recipe,
    with_gelu,
)
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import layer_norm
from stretto.models.module import Model

# The 3B, 7B and 15B models have this window, which llama.cpp's converter leaves out of their files.
_PUBLISHED_WINDOW = 4096
_PUBLISHED_DEPTHS = (30, 32, 40)


def forward(model: Model) -> Op:
    is_published = model.config.layers in _PUBLISHED_DEPTHS
    if is_published and "attention.sliding_window" not in model.metadata:
        model = model.with_keys({"attention.sliding_window": _PUBLISHED_WINDOW})
    return decoder(model, normalise=layer_norm, activation="gelu")


def recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = layer_norm_recipe(architecture, with_gelu(config), "norm_epsilon")
    recipe.metadata["attention.sliding_window"] = 0  # An absent key may mean the usual window.
    add_sliding_window(recipe, config)
    return recipe


_DEFAULTS = {
    **default_sizes(layers=30, hidden=3072, intermediate=12288, heads=24, context=4096),
    "num_key_value_heads": 2,
    "norm_epsilon": 1e-5,
}
_CONFIG_KEYS = KnownKeys(
    harmless=("use_bias",),  # The tensors show it.
    neutral={"mlp_type": ("default",), "norm_type": ("layer_norm",)},
)

STARCODER2 = Family(
    architecture="starcoder2",
    forward=forward,
    checkpoints={"starcoder2": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS)},
    tensor_parallel=True,
)
