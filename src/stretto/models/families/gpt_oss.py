"""gpt-oss: attention with sinks, every other layer windowed, and experts with a clamped gate."""

from stretto.formats.metadata import Metadata
from stretto.graph.functions import CLAMP, CLAMPED_SLOPE
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import add_experts, add_sliding_window, base_recipe, require
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import attention, embed, logits, norm
from stretto.models.mixture import experts, route
from stretto.models.module import Model
from stretto.models.rope import scaled_rotations


def forward(model: Model) -> Op:
    truncate = "rope.scaling.yarn_truncate"  # Few files have the key, and the model does not.
    model = model.with_keys({truncate: model.metadata.flag(truncate, False)})
    x = embed(model)
    rotations = scaled_rotations(model)
    for layer, window in zip(model.layers(), model.config.sliding_windows(period=2), strict=True):
        layer.mark_input(x)
        x += attention(layer, norm(layer, "attn_norm", x), rotations, window=window, has_sinks=True)
        y = norm(layer, "post_attention_norm", x)
        x += experts(layer, y, route(layer, y), "clamped_swiglu")
    return logits(model, x)


def recipe(architecture: str, config: Metadata) -> Recipe:
    require(config, "swiglu_limit", CLAMP)
    require(config, "swiglu_alpha", CLAMPED_SLOPE)
    recipe = base_recipe(architecture, config)
    add_sliding_window(recipe, config, lambda layer: layer % 2 == 0)
    add_experts(recipe, config)
    recipe.renames[r"\.sinks$"] = ".sinks.weight"
    # Gate and up alternate. Floats are stored as [input][output], and MXFP4 the other way round.
    recipe.transforms["down_exps.weight"] = lambda x: x.T
    recipe.splits["gate_up_exps.weight"] = {
        "gate_exps.weight": lambda x: x.T[::2],
        "up_exps.weight": lambda x: x.T[1::2],
    }
    recipe.splits["gate_up_exps.bias"] = {
        "gate_exps.bias": lambda x: x[:, ::2],
        "up_exps.bias": lambda x: x[:, 1::2],
    }
    recipe.splits["gate_up_exps.blocks"] = {
        "gate_exps.weight": lambda x: x[::2],
        "up_exps.weight": lambda x: x[1::2],
    }
    recipe.splits["down_exps.blocks"] = {"down_exps.weight": lambda x: x}
    return recipe


_DEFAULTS = {
    **default_sizes(layers=36, hidden=2880, intermediate=2880, heads=64, context=131_072),
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
# The published configs repeat two keys under the names of OpenAI's own code.
_CONFIG_KEYS = KnownKeys(harmless=("experts_per_token", "initial_context_length"))

GPT_OSS = Family(
    architecture="gpt-oss",
    forward=forward,
    checkpoints={"gpt_oss": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS)},
)
