"""OLMo 2 and 3: norms after the branches, and over all heads of the queries and of the keys.

OLMo 3 has a sliding window, with unscaled RoPE, in three of every four layers.
"""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.rope import unscaled_rope
from stretto.models.conversion.steps import (
    add_sliding_window,
    base_recipe,
    require,
)
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.layers import norm
from stretto.models.module import Model
from stretto.models.rope import DEFAULT_BASE, unscaled_window_rotations

_WINDOW_PERIOD = 4
_OLMO3_BASE = 500_000.0


def forward(model: Model) -> Op:
    base = model.metadata.number("rope.freq_base", DEFAULT_BASE)
    return decoder(
        model,
        window_period=_WINDOW_PERIOD,
        window_rotations=unscaled_window_rotations(model, model.config.rotary_size, base),
        qk_norm=norm,
        pre_norms=False,
        post_norms=True,
    )


def olmo3_recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = base_recipe(architecture, config)
    window_rope = unscaled_rope(config, "sliding_attention")
    require(window_rope, "partial_rotary_factor", 1)
    recipe.metadata["rope.freq_base_swa"] = window_rope.number("rope_theta", _OLMO3_BASE)
    add_sliding_window(recipe, config, lambda layer: (layer + 1) % _WINDOW_PERIOD != 0)
    return recipe


_DEFAULTS = {
    **default_sizes(layers=32, hidden=4096, intermediate=11008, heads=32, context=2048),
    "rms_norm_eps": 1e-5,
}
_OLMO3_DEFAULTS = {**_DEFAULTS, "rope_theta": _OLMO3_BASE, "sliding_window": 4096}

OLMO2 = Family(
    architecture="olmo2",
    forward=forward,
    checkpoints={
        "olmo2": CheckpointType(base_recipe, _DEFAULTS),
        "olmo3": CheckpointType(olmo3_recipe, _OLMO3_DEFAULTS),
    },
)
