"""Phi-3: Llama with fused matrices and LongRoPE, both of which its files show."""

from stretto.formats.metadata import Metadata
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.rope import rope_parameters, rope_type
from stretto.models.conversion.steps import add_sliding_window, base_recipe
from stretto.models.decoder import decoder
from stretto.models.family import Family


def recipe(architecture: str, config: Metadata) -> Recipe:
    rope = rope_parameters(config)
    if rope_type(rope) == "yarn":  # Early checkpoints of this family call LongRoPE so.
        rope = rope.with_values({"rope_type": "longrope"})
    recipe = base_recipe(architecture, config, rope)
    add_sliding_window(recipe, config)
    return recipe


_DEFAULTS = {
    **default_sizes(layers=32, hidden=3072, intermediate=8192, heads=32, context=4096),
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}

PHI3 = Family(
    architecture="phi3",
    forward=decoder,
    checkpoints={"phi3": CheckpointType(recipe, _DEFAULTS)},
    tensor_parallel=True,
)
