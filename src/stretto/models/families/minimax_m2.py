"""MiniMax-M2: sigmoid-routed experts in every layer, and a QK norm over all heads together."""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import LAYER, add_experts, base_recipe
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import attention, embed, logits, norm
from stretto.models.mixture import Gating, dense_or_experts
from stretto.models.module import Model
from stretto.models.rope import scaled_rotations


def forward(model: Model) -> Op:
    x = embed(model)
    rotations = scaled_rotations(model)
    for layer in model.layers():
        layer.mark_input(x)
        x += attention(layer, norm(layer, "attn_norm", x), rotations, qk_norm=norm)
        x += dense_or_experts(layer, norm(layer, "ffn_norm", x), gating=Gating.SIGMOID)
    return logits(model, x)


def recipe(architecture: str, config: Metadata) -> Recipe:
    head_size = config.integer("head_dim")
    rotary_size = config.integer("rotary_dim", head_size)
    if "partial_rotary_factor" not in config:
        config = config.with_values({"partial_rotary_factor": rotary_size / head_size})
    recipe = base_recipe(architecture, config)
    block = rf"{LAYER}(?:block_sparse_moe|mlp)\."
    recipe.renames = {
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
        rf"{block}gate\.": r"blk.\1.ffn_gate_inp.",
        rf"{block}e_score_correction_bias": r"blk.\1.exp_probs_b.bias",
    }
    add_experts(recipe, config)
    recipe.metadata["expert_gating_func"] = Gating.SIGMOID.value
    return recipe


_DEFAULTS = {
    **default_sizes(layers=62, hidden=3072, intermediate=1536, heads=48, context=196_608),
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e6,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
# The published config also has keys of its makers' other models, and counts MTP blocks that the
# checkpoint does not hold.
_CONFIG_KEYS = KnownKeys(
    harmless=("mlp_intermediate_size", "num_mtp_modules", "shared_moe_mode", "use_mtp"),
    neutral={
        "attn_type_list": (1,),
        "layernorm_full_attention_beta": (1,),
        "layernorm_linear_attention_beta": (1,),
        "layernorm_mlp_beta": (1,),
        "qk_norm_type": ("per_layer",),
        "scoring_func": ("sigmoid",),
        "shared_intermediate_size": (0,),
        "use_routing_bias": (True,),
    },
)

MINIMAX_M2 = Family(
    architecture="minimax-m2",
    forward=forward,
    checkpoints={"minimax_m2": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS)},
)
