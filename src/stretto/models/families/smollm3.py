"""SmolLM3: Llama without RoPE in every fourth layer."""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import add_sliding_window, interleaved_recipe
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.module import Model


def forward(model: Model) -> Op:
    uses_rope = model.config.layer_pattern("attention.rope_pattern", period=4)
    return decoder(model, interleaved_rope=True, uses_rope=uses_rope)


def recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = interleaved_recipe(architecture, config)
    layers = recipe.metadata["block_count"]
    period = config.integer("no_rope_layer_interval", 4)
    usual = [int((layer + 1) % period != 0) for layer in range(layers)]
    # Despite its name, this list has 1 for a layer with RoPE.
    uses_rope = [flag != 0 for flag in config.items("no_rope_layers", int, usual)[:layers]]
    if len(uses_rope) < layers:
        raise config.error("no_rope_layers", f"does not cover the {layers} layers")
    recipe.metadata["attention.rope_pattern"] = uses_rope
    has_window = config.flag("use_sliding_window", False)
    add_sliding_window(recipe, config, lambda layer: has_window and not uses_rope[layer])
    return recipe


_DEFAULTS = {
    **default_sizes(layers=36, hidden=2048, intermediate=11008, heads=16, context=32_768),
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
}

SMOLLM3 = Family(
    architecture="smollm3",
    forward=forward,
    checkpoints={"smollm3": CheckpointType(recipe, _DEFAULTS)},
    tensor_parallel=True,
)
