"""Phi-1 and Phi-2: attention and an ungated MLP side by side after one LayerNorm."""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import (
    layer_norm_recipe,
    require,
    with_gelu,
)
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.layers import layer_norm
from stretto.models.module import Model


def forward(model: Model) -> Op:
    return decoder(model, normalise=layer_norm, parallel_residual=True, activation="gelu")


def recipe(architecture: str, config: Metadata) -> Recipe:
    require(config, "qk_layernorm", False)
    return layer_norm_recipe(architecture, with_gelu(config), "layer_norm_eps")


_DEFAULTS = {
    **default_sizes(layers=24, hidden=2048, intermediate=8192, heads=32, context=2048),
    "layer_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
}

PHI2 = Family(
    architecture="phi2",
    forward=forward,
    checkpoints={"phi": CheckpointType(recipe, _DEFAULTS)},
    tensor_parallel=True,
)
