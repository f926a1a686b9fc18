"""Ministral 3 and Mistral Small 3: Llama with queries that lengthen with their position."""

from stretto.formats.metadata import Metadata
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.rope import rope_parameters
from stretto.models.conversion.steps import add_sliding_window, interleaved_recipe
from stretto.models.families import llama
from stretto.models.family import Family


def recipe(architecture: str, config: Metadata) -> Recipe:
    rope = rope_parameters(config)
    temperature_scale = rope.number("llama_4_scaling_beta", 0, least=0)
    recipe = interleaved_recipe(architecture, config, rope)
    recipe.metadata["attention.temperature_scale"] = temperature_scale
    add_sliding_window(recipe, config)
    return recipe


_DEFAULTS = {
    **default_sizes(layers=34, hidden=4096, intermediate=14336, heads=32, context=262_144),
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}

MISTRAL3 = Family(
    architecture="mistral3",
    forward=llama.forward,
    checkpoints={"ministral3": CheckpointType(recipe, _DEFAULTS)},
    tensor_parallel=True,
)
