"""Qwen2, which is Llama with biases, and Qwen3, which normalises queries and keys instead."""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import LAYER, add_experts, add_sliding_window, base_recipe
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import head_norm
from stretto.models.module import Model

LONGEST_ANSWER = 32_768


def qwen3_forward(model: Model) -> Op:
    return decoder(model, qk_norm=head_norm)


def dense_recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = base_recipe(architecture, config)
    if config.flag("use_sliding_window", False):
        first = config.integer("max_window_layers", 28, least=0)
        add_sliding_window(recipe, config, lambda layer: layer >= first)
    return recipe


def moe_recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = base_recipe(architecture, config)
    if config.flag("use_sliding_window", False):
        add_sliding_window(recipe, config)
    add_experts(recipe, config)
    recipe.metadata["expert_weights_norm"] = config.flag("norm_topk_prob", False)
    recipe.renames[rf"{LAYER}mlp\.(\w+)_proj"] = r"blk.\1.ffn_\2"  # of a dense layer
    return recipe


_QWEN2_DEFAULTS = {
    **default_sizes(layers=32, hidden=4096, intermediate=22016, heads=32, context=32_768),
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}
QWEN3_DEFAULTS = {**_QWEN2_DEFAULTS, "head_dim": 128}
_MOE_DEFAULTS = {
    **default_sizes(layers=24, hidden=2048, intermediate=6144, heads=32, context=32_768),
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
# The window counts only with `use_sliding_window`.
CONFIG_KEYS = KnownKeys(harmless=("sliding_window", "layer_types", "use_mrope"))

QWEN2 = Family(
    architecture="qwen2",
    forward=decoder,
    checkpoints={"qwen2": CheckpointType(dense_recipe, _QWEN2_DEFAULTS, CONFIG_KEYS)},
    tensor_parallel=True,
    longest_answer=LONGEST_ANSWER,
)
QWEN3 = Family(
    architecture="qwen3",
    forward=qwen3_forward,
    checkpoints={"qwen3": CheckpointType(dense_recipe, QWEN3_DEFAULTS, CONFIG_KEYS)},
    tensor_parallel=True,
    longest_answer=LONGEST_ANSWER,
)
QWEN3_MOE = Family(
    architecture="qwen3moe",
    forward=qwen3_forward,
    checkpoints={"qwen3_moe": CheckpointType(moe_recipe, _MOE_DEFAULTS, CONFIG_KEYS)},
    longest_answer=LONGEST_ANSWER,
)
