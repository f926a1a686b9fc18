"""The text models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL. On text they are Qwen2 and Qwen3."""

from functools import partial

from stretto.formats.metadata import Metadata
from stretto.models.conversion.recipe import CheckpointType, Recipe, Values, default_sizes
from stretto.models.conversion.rope import rope_parameters
from stretto.models.decoder import decoder
from stretto.models.families import qwen
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys

# How many of RoPE's pairs follow an image's time, height and width, unless the config says.
_QWEN2_SECTIONS = [16, 24, 24]
_QWEN3_SECTIONS = [24, 20, 20]


def _add_sections(recipe: Recipe, config: Metadata, usual: list[int]) -> None:
    """The sections of M-RoPE change nothing in text, but llama.cpp opens no file without them."""
    sections = rope_parameters(config).items("mrope_section", int, usual)
    recipe.metadata["rope.dimension_sections"] = [*sections[:3], 0]


def dense_recipe(sections: list[int], architecture: str, config: Metadata) -> Recipe:
    recipe = qwen.dense_recipe(architecture, config)
    _add_sections(recipe, config, sections)
    return recipe


def moe_recipe(architecture: str, config: Metadata) -> Recipe:
    # transformers always normalises this model's expert weights, and never gives it a window.
    fixed = config.with_values({"norm_topk_prob": True, "use_sliding_window": False})
    recipe = qwen.moe_recipe(architecture, fixed)
    _add_sections(recipe, config, _QWEN3_SECTIONS)
    hidden_size = recipe.metadata["embedding_length"]
    expert_size = recipe.metadata["expert_feed_forward_length"]

    def with_rows(x: Values, rows: int) -> Values:
        """The published experts are transposed, and those that transformers saves are not."""
        return x if len(x) == rows else x.T

    recipe.splits["gate_up_exps.weight"] = {
        "gate_exps.weight": lambda x: with_rows(x, 2 * expert_size)[:expert_size],
        "up_exps.weight": lambda x: with_rows(x, 2 * expert_size)[expert_size:],
    }
    recipe.transforms["down_exps.weight"] = lambda x: with_rows(x, hidden_size)
    return recipe


_QWEN2_DEFAULTS = {
    **default_sizes(layers=80, hidden=8192, intermediate=29568, heads=64, context=32_768),
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "max_window_layers": 80,
}
_QWEN3_DEFAULTS = {
    **default_sizes(layers=32, hidden=4096, intermediate=22016, heads=32, context=128_000),
    "num_key_value_heads": 32,
    "head_dim": 128,
    "rope_theta": 5e5,
}
_MOE_DEFAULTS = {
    **default_sizes(layers=24, hidden=2048, intermediate=5632, heads=16, context=128_000),
    "num_key_value_heads": 16,
    "rope_theta": 5e5,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}
_CONFIG_KEYS = qwen.CONFIG_KEYS | KnownKeys(harmless=("vision_config",))

_QWEN2_TYPE = CheckpointType(partial(dense_recipe, _QWEN2_SECTIONS), _QWEN2_DEFAULTS, _CONFIG_KEYS)
_QWEN3_TYPE = CheckpointType(partial(dense_recipe, _QWEN3_SECTIONS), _QWEN3_DEFAULTS, _CONFIG_KEYS)

QWEN2_VL = Family(
    architecture="qwen2vl",
    forward=decoder,
    # The published configs have the text model's keys at the top, under the whole model's type.
    checkpoints=dict.fromkeys(
        ("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), _QWEN2_TYPE
    ),
    tensor_parallel=True,
    longest_answer=qwen.LONGEST_ANSWER,
)
QWEN3_VL = Family(
    architecture="qwen3vl",
    forward=qwen.qwen3_forward,
    checkpoints={"qwen3_vl_text": _QWEN3_TYPE},
    tensor_parallel=True,
    longest_answer=qwen.LONGEST_ANSWER,
)
QWEN3_VL_MOE = Family(
    architecture="qwen3vlmoe",
    forward=qwen.qwen3_forward,
    checkpoints={"qwen3_vl_moe_text": CheckpointType(moe_recipe, _MOE_DEFAULTS, _CONFIG_KEYS)},
    longest_answer=qwen.LONGEST_ANSWER,
)
