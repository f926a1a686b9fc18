"""GLM-4.5 and 4.6: attention with partial RoPE, and experts that are routed as in DeepSeek-V3."""

from stretto.formats.metadata import Metadata
from stretto.graph.attention import Rotations
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import (
    LAYER,
    add_experts,
    add_mtp_layer,
    add_sigmoid_routing,
    base_recipe,
)
from stretto.models.family import Family, MtpBlock
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import attention, embed, head_norm, logits, norm
from stretto.models.mixture import Gating, dense_or_experts
from stretto.models.module import Layer, Model
from stretto.models.mtp import mtp_input, mtp_output
from stretto.models.rope import scaled_rotations


def forward(model: Model) -> Op:
    x = embed(model)
    rotations = scaled_rotations(model)
    for layer in model.layers():
        layer.mark_input(x)
        x = _run_layer(layer, x, rotations)
    return logits(model, x)


def _run_layer(layer: Layer, x: Op, rotations: Rotations) -> Op:
    qk_norm = head_norm if "attn_q_norm.weight" in layer.weights else None  # Air has none.
    x += attention(layer, norm(layer, "attn_norm", x), rotations, qk_norm=qk_norm)
    y = norm(layer, "post_attention_norm", x)
    return x + dense_or_experts(layer, y, gating=Gating.SIGMOID, normalises=False)


def _mtp_forward(block: Layer, model: Model, embedding: Op, features: Op) -> tuple[Op, Op]:
    x = _run_layer(block, mtp_input(block, embedding, features), scaled_rotations(model))
    return mtp_output(block, model, x)


def recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = base_recipe(architecture, config)
    add_experts(recipe, config)
    add_sigmoid_routing(recipe, config)
    add_mtp_layer(recipe)
    recipe.metadata["leading_dense_block_count"] = config.integer("first_k_dense_replace", least=0)
    recipe.renames[rf"{LAYER}post_attention_layernorm"] = r"blk.\1.post_attention_norm"
    return recipe


_DEFAULTS = {
    **default_sizes(layers=46, hidden=4096, intermediate=10944, heads=96, context=131_072),
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
}
_CONFIG_KEYS = KnownKeys(harmless=("num_mtp_layers",))

GLM4_MOE = Family(
    architecture="glm4moe",
    forward=forward,
    checkpoints={"glm4_moe": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS)},
    mtp=MtpBlock(_mtp_forward),
)
