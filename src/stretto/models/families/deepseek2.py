"""DeepSeek-V2 and V3, Kimi K2 and GLM-4.7-Flash, all with multi-head latent attention.

Only one short latent vector is cached. A head's keys are linear in that vector, so their matrix is
applied to the query instead. Its values are linear in it too, so their matrix is applied after
attention.
"""

import math

from stretto.formats.metadata import Metadata
from stretto.formats.model_file import Stack
from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.ops import Concat, HeadLinear, Norm, Op, Slice
from stretto.models.config import MAX_HEAD_SIZE
from stretto.models.conversion.recipe import CheckpointType, Recipe, Values, default_sizes
from stretto.models.conversion.rope import rope_parameters
from stretto.models.conversion.steps import (
    add_expert_weights,
    add_experts,
    add_mtp_layer,
    add_sigmoid_routing,
    base_recipe,
)
from stretto.models.family import Family, MtpBlock
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import embed, fused_linear, linear, logits, norm
from stretto.models.mixture import Gating, dense_or_experts
from stretto.models.module import Layer, Model
from stretto.models.mtp import mtp_input, mtp_output
from stretto.models.rope import scaled_rotations

_LATENT_EPSILON = 1e-6  # The latent norms have this, whatever the other norms have.
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


def forward(model: Model) -> Op:
    rotations, score_gain = _rotations_and_score_gain(model)
    x = embed(model)
    for layer in model.layers():
        layer.mark_input(x)
        x = _run_layer(layer, x, rotations, score_gain)
    return logits(model, x)


def _run_layer(layer: Layer, x: Op, rotations: Rotations, score_gain: float) -> Op:
    x += _latent_attention(layer, norm(layer, "attn_norm", x), rotations, score_gain)
    # Early files of GLM-4.7-Flash do not name their gating. Only sigmoid routers have this bias.
    gating = Gating.SIGMOID if "exp_probs_b.bias" in layer.weights else Gating.SOFTMAX
    return x + dense_or_experts(layer, norm(layer, "ffn_norm", x), gating=gating, normalises=False)


def _mtp_forward(block: Layer, model: Model, embedding: Op, features: Op) -> tuple[Op, Op]:
    x = mtp_input(block, embedding, features)
    return mtp_output(block, model, _run_layer(block, x, *_rotations_and_score_gain(model)))


def _rotations_and_score_gain(model: Model) -> tuple[Rotations, float]:
    """YaRN's magnitude goes into every score here, and not only into the rotated part."""
    slope = model.metadata.number(_LOG_MULTIPLIER, 0, least=0)
    factor = model.metadata.number("rope.scaling.factor", 1, least=0)
    score_gain = (1 + slope * math.log(max(factor, 1))) ** 2
    rotations = scaled_rotations(model.with_keys({_LOG_MULTIPLIER: 1.0 if slope else 0.0}))
    return rotations, score_gain


def _latent_norm(layer: Layer, name: str, x: Op) -> Op:
    return Norm(x, layer.weights.vector(f"{name}.weight", x.width), _LATENT_EPSILON)


def _latent_attention(layer: Layer, x: Op, rotations: Rotations, score_gain: float) -> Op:
    config = layer.config
    keys = layer.metadata.under("attention")
    heads = config.heads
    rope_size = config.rotary_size
    rank = keys.integer("kv_lora_rank", most=MAX_HEAD_SIZE)
    size = keys.integer("key_length_mla", config.key_size, least=rope_size + 1, most=MAX_HEAD_SIZE)
    nope_size = size - rope_size  # the part of a head without RoPE
    to_latent, to_values = _head_matrices(layer, rank, nope_size)

    latent, k_rope = fused_linear(layer, "attn_kv_a_mqa", x, rank, rope_size)
    if "attn_q_a.weight" in layer.weights:
        q = linear(layer, "attn_q_a", x, keys.integer("q_lora_rank"))
        q = linear(layer, "attn_q_b", _latent_norm(layer, "attn_q_a_norm", q), heads * size)
    else:
        q = linear(layer, "attn_q", x, heads * size)
    latent = _latent_norm(layer, "attn_kv_a_norm", latent)
    q_nope = Slice(q, 0, nope_size, heads)
    q_rope = Slice(q, nope_size, rope_size, heads)
    k: Op = Concat(k_rope, latent)
    q = Concat(q_rope, HeadLinear(q_nope, to_latent), heads)
    k = Rope(k, rotations, rope_size + rank, interleaved=True)
    q = Rope(q, rotations, rope_size + rank, interleaved=True)
    y = Attention(q, KeyValues(k, rank, 1), score_gain / math.sqrt(size))
    return linear(layer, "attn_output", HeadLinear(y, to_values), config.hidden_size)


def _head_matrices(layer: Layer, rank: int, nope_size: int) -> tuple[Stack, Stack]:
    """For each head, the matrices from its query to the latent space and from there to a value."""
    weights = layer.weights
    heads = layer.config.heads
    value_size = layer.metadata.integer("attention.value_length_mla", layer.config.value_size)
    if nope_size <= 0:
        problem = "leaves no room beside the rotated values"
        raise layer.metadata.error("attention.key_length", problem)
    if "attn_kv_b.weight" in weights:  # Older files have one matrix, from the latent to both.
        both = weights.tensor("attn_kv_b.weight", heads * (nope_size + value_size), rank)
        to_latent = Stack(both, heads, 0, nope_size, is_transposed=True)
        return to_latent, Stack(both, heads, nope_size, value_size)
    to_latent = Stack(weights.tensor("attn_k_b.weight", heads, rank, nope_size), heads, 0, rank)
    to_values = weights.tensor("attn_v_b.weight", heads, value_size, rank)
    return to_latent, Stack(to_values, heads, 0, value_size)


def _latent_recipe(architecture: str, config: Metadata) -> Recipe:
    """All but the routing, in which the versions differ."""
    heads = config.integer("num_attention_heads")
    rank = config.integer("kv_lora_rank")
    nope_size = config.integer("qk_nope_head_dim")
    rope_size = config.integer("qk_rope_head_dim")
    one_kv_head = config.with_values({"head_dim": rope_size, "num_key_value_heads": 1})
    recipe = base_recipe(architecture, one_kv_head)
    add_experts(recipe, config)
    metadata = recipe.metadata
    metadata |= {
        "attention.kv_lora_rank": rank,
        "attention.q_lora_rank": config.integer("q_lora_rank", 0),
        "attention.key_length": rank + rope_size,
        "attention.value_length": rank,
        "attention.key_length_mla": nope_size + rope_size,
        "attention.value_length_mla": config.integer("v_head_dim"),
        "leading_dense_block_count": config.integer("first_k_dense_replace", 0, least=0),
    }
    if metadata.get("rope.scaling.type") == "yarn":
        multiplier = rope_parameters(config).number("mscale_all_dim", 0, least=0)
        metadata[_LOG_MULTIPLIER] = multiplier / 10  # This family's files hold a tenth of it.

    def by_head(x: Values) -> Values:
        return x.reshape(heads, -1, rank)

    recipe.splits["attn_kv_b.weight"] = {
        "attn_k_b.weight": lambda x: by_head(x)[:, :nope_size].transpose(0, 2, 1),
        "attn_v_b.weight": lambda x: by_head(x)[:, nope_size:],
    }
    return recipe


def v2_recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = _latent_recipe(architecture, config)
    add_expert_weights(recipe, config)
    match config.text("topk_method", "greedy"):
        case "greedy":
            pass
        case "group_limited_greedy":
            recipe.metadata["expert_group_count"] = config.integer("n_group")
            recipe.metadata["expert_group_used_count"] = config.integer("topk_group")
        case other:
            raise config.error("topk_method", f"is {other[:40]!r}, which this family lacks")
    return recipe


def v3_recipe(architecture: str, config: Metadata) -> Recipe:
    if not config.flag("rope_interleave", False):
        raise config.error("rope_interleave", "is not true, and GGUF has no key for that")
    recipe = _latent_recipe(architecture, config)
    add_sigmoid_routing(recipe, config)
    add_mtp_layer(recipe)
    return recipe


def glm_recipe(architecture: str, config: Metadata) -> Recipe:
    kinds = [*config.items("mlp_layer_types", str, ["dense"]), "sparse"]
    dense_layers = {"first_k_dense_replace": kinds.index("sparse")}
    return v3_recipe(architecture, config.with_values(dense_layers))


_V2_DEFAULTS = {
    **default_sizes(layers=32, hidden=4096, intermediate=11008, heads=32, context=2048),
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 1407,
    "num_experts": 64,
    "n_shared_experts": 2,
}
_V3_DEFAULTS = {
    **_V2_DEFAULTS,
    **default_sizes(layers=61, hidden=7168, intermediate=18432, heads=128, context=4096),
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_GLM_DEFAULTS = {
    **_V3_DEFAULTS,
    **default_sizes(layers=47, hidden=2048, intermediate=10240, heads=20, context=202_752),
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "moe_intermediate_size": 1536,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}
# The groups count only with a `topk_method` that has groups, and the head's size is a sum.
_CONFIG_KEYS = KnownKeys(harmless=("n_group", "topk_group", "qk_head_dim", "ep_size"))
_V3_KEYS = _CONFIG_KEYS | KnownKeys(
    harmless=("num_mtp_layers",),
    neutral={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
)

DEEPSEEK2 = Family(
    architecture="deepseek2",
    forward=forward,
    checkpoints={
        "deepseek_v2": CheckpointType(v2_recipe, _V2_DEFAULTS, _CONFIG_KEYS),
        "deepseek_v3": CheckpointType(v3_recipe, _V3_DEFAULTS, _V3_KEYS),
        "kimi_k2": CheckpointType(v3_recipe, _V3_DEFAULTS, _V3_KEYS),
        "glm4_moe_lite": CheckpointType(glm_recipe, _GLM_DEFAULTS, _V3_KEYS),
    },
    mtp=MtpBlock(_mtp_forward),
)
