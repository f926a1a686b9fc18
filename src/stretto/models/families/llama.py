"""Llama 2 and 3, and the models that share their architecture: SmolLM, SmolLM2 and Mistral."""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import add_sliding_window, interleaved_recipe
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.module import Model


def forward(model: Model) -> Op:
    return decoder(model, interleaved_rope=True)


def mistral_recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = interleaved_recipe(architecture, config)
    add_sliding_window(recipe, config)
    return recipe


DEFAULTS = default_sizes(layers=32, hidden=4096, intermediate=11008, heads=32, context=2048)
_MISTRAL_DEFAULTS = {
    **default_sizes(layers=32, hidden=4096, intermediate=14336, heads=32, context=131_072),
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}

LLAMA = Family(
    architecture="llama",
    forward=forward,
    checkpoints={
        "llama": CheckpointType(interleaved_recipe, DEFAULTS),
        "mistral": CheckpointType(mistral_recipe, _MISTRAL_DEFAULTS),
    },
    tensor_parallel=True,
)
