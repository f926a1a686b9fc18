"""LFM2, dense or with experts: gated short convolutions in place of most attention layers."""

import math

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import add_experts, base_recipe, layer_types
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import head_norm, norm
from stretto.models.mixture import Gating
from stretto.models.module import Model, Module
from stretto.models.recurrent import short_convolution


def forward(model: Model) -> Op:
    if model.metadata.integer("expert_count", 0, least=0):
        # As in llama.cpp, the file must state it. The usual default, softmax, would be wrong.
        model.metadata.integer("expert_gating_func")
    return decoder(model, recurrent=short_convolution, normalise=_norm, qk_norm=head_norm)


def _norm(module: Module, name: str, x: Op) -> Op:
    """The files name the final norm after the embeddings, although it does not apply to them."""
    return norm(module, "token_embd_norm" if name == "output_norm" else name, x)


def _shared_recipe(architecture: str, config: Metadata) -> Recipe:
    epsilon = config.number("norm_eps", least=0)
    recipe = base_recipe(architecture, config.with_values({"rms_norm_eps": epsilon}))
    metadata = recipe.metadata
    layers = range(metadata["block_count"])
    kinds = layer_types(config, len(layers), ("conv", "full_attention"))
    attending = config.items("full_attn_idxs", int, list(layers))
    if kinds:
        attending = [layer for layer in layers if kinds[layer] == "full_attention"]
    kv_heads = metadata["attention.head_count_kv"]
    metadata |= {
        "attention.head_count_kv": [kv_heads if layer in attending else 0 for layer in layers],
        "shortconv.l_cache": config.integer("conv_L_cache"),
    }
    recipe.transforms["shortconv.conv.weight"] = lambda x: x[:, 0]
    return recipe


def _dense_recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = _shared_recipe(architecture, config)
    size = config.integer("block_ff_dim", config.integer("intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim", False):
        size = 2 * size // 3
        if "block_ffn_dim_multiplier" in config:
            multiple = config.integer("block_multiple_of")
            size = int(size * config.number("block_ffn_dim_multiplier"))
            size = multiple * math.ceil(size / multiple)
    recipe.metadata["feed_forward_length"] = size
    return recipe


def _moe_recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = _shared_recipe(architecture, config)
    recipe.renames = {
        r"(experts\.\d+)\.w1": r"\1.gate_proj",
        r"(experts\.\d+)\.w2": r"\1.down_proj",
        r"(experts\.\d+)\.w3": r"\1.up_proj",
        r".*\.expert_bias$": r"\g<0>.bias" if config.flag("use_expert_bias", False) else "",
    }
    add_experts(recipe, config)
    recipe.metadata |= {
        "leading_dense_block_count": config.integer("num_dense_layers", least=0),
        "expert_gating_func": Gating.SIGMOID.value,
        "expert_weights_norm": config.flag("norm_topk_prob", False),
        "expert_weights_scale": config.number("routed_scaling_factor"),
    }
    return recipe


_SHARED_DEFAULTS = {
    "num_key_value_heads": 8,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
}
_DENSE_DEFAULTS = {
    **default_sizes(layers=32, hidden=2560, intermediate=12288, heads=32, context=128_000),
    **_SHARED_DEFAULTS,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
_MOE_DEFAULTS = {
    **default_sizes(layers=32, hidden=2048, intermediate=7168, heads=32, context=128_000),
    **_SHARED_DEFAULTS,
    "moe_intermediate_size": 1792,
    "num_dense_layers": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "use_expert_bias": True,
}
_CONFIG_KEYS = KnownKeys(
    harmless=(
        "*_init",
        "*_init_scale",
        # The tensors show these.
        "block_dim",
        "block_ffn_dim_multiplier",
        "block_multiple_of",
        "conv_bias",
        "conv_dim*",
        "tie_embedding",
    ),
    neutral={"block_use_swiglu": (True,), "use_pos_enc": (True,)},
    repeats={"block_norm_eps": "norm_eps", "num_heads": "num_attention_heads"},
)

LFM2 = Family(
    architecture="lfm2",
    forward=forward,
    checkpoints={"lfm2": CheckpointType(_dense_recipe, _DENSE_DEFAULTS, _CONFIG_KEYS)},
)
LFM2_MOE = Family(
    architecture="lfm2moe",
    forward=forward,
    checkpoints={"lfm2_moe": CheckpointType(_moe_recipe, _MOE_DEFAULTS, _CONFIG_KEYS)},
)
