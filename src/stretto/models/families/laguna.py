"""Laguna: experts behind gated attention. Windowed layers have their own heads and RoPE."""

from stretto.formats.metadata import Metadata
from stretto.graph.attention import Attention, Rotations
from stretto.graph.ops import Elementwise, Op
from stretto.graph.streams import Blend
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.rope import unscaled_rope
from stretto.models.conversion.steps import LAYER, add_experts, add_sliding_window, base_recipe
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import embed, kv_cache, linear, logits, norm, norm_and_rope, project_qkv
from stretto.models.mixture import Gating, dense_or_experts
from stretto.models.module import Layer, Model
from stretto.models.rope import (
    DEFAULT_BASE,
    scaled_rotations,
    unscaled_window_rotations,
    window_rotary_size,
)


def forward(model: Model) -> Op:
    x = embed(model)
    full_rotations = scaled_rotations(model)
    rotary_size = window_rotary_size(model, model.config.key_size)
    window_rotations = unscaled_window_rotations(model, rotary_size)
    windows = model.config.sliding_windows(period=4, first_full=0)
    for layer, window in zip(model.layers(), windows, strict=True):
        rotations = window_rotations if window else full_rotations
        layer.mark_input(x)
        x += _gated_attention(layer, norm(layer, "attn_norm", x), rotations, window)
        x += dense_or_experts(layer, norm(layer, "ffn_norm", x), gating=Gating.SIGMOID)
    return logits(model, x)


def _gated_attention(layer: Layer, x: Op, rotations: Rotations, window: int | None) -> Op:
    """Attention whose result is gated head by head, or value by value."""
    config = layer.config
    q, k, v = project_qkv(layer, x)
    q = norm_and_rope(layer, "attn_q_norm", q, rotations, config.key_size)
    k = norm_and_rope(layer, "attn_k_norm", k, rotations, config.key_size)
    y = Attention(q, kv_cache(layer, k, v, window), config.key_size**-0.5)
    is_per_head = layer.weights.tensor("attn_gate.weight", None, x.width).rows == config.heads
    gate_width = config.heads if is_per_head else y.width
    gate = Elementwise("softplus", linear(layer, "attn_gate", x, gate_width))
    gated = Blend(gate, y, heads=config.heads) if is_per_head else y * gate
    return linear(layer, "attn_output", gated, config.hidden_size)


def recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = base_recipe(architecture, config)
    recipe.named_like = "qwen3moe"
    recipe.renames = {
        rf"{LAYER}self_attn\.g_proj": r"blk.\1.attn_gate",
        rf"{LAYER}mlp\.\w+\.e_score_correction_bias": r"blk.\1.exp_probs_b.bias",
        rf"{LAYER}mlp\.shared_experts?\.(\w+)_proj": r"blk.\1.ffn_\2_shexp",
        rf"{LAYER}mlp\.(\w+)_proj": r"blk.\1.ffn_\2",
    }
    add_experts(recipe, config)
    add_sliding_window(recipe, config, lambda layer: False)
    metadata = recipe.metadata
    usual_heads = [metadata["attention.head_count"]] * metadata["block_count"]
    mlp_kinds = [*config.items("mlp_layer_types", str, ["dense"]), "sparse"]
    window_rope = unscaled_rope(config, "sliding_attention")
    rotary_share = window_rope.number("partial_rotary_factor", 1.0)
    metadata |= {
        "attention.head_count": config.items("num_attention_heads_per_layer", int, usual_heads),
        "rope.dimension_count_swa": int(metadata["attention.key_length"] * rotary_share),
        "rope.freq_base_swa": window_rope.number("rope_theta", DEFAULT_BASE),
        "leading_dense_block_count": mlp_kinds.index("sparse"),
        "expert_shared_feed_forward_length": config.integer("shared_expert_intermediate_size"),
        "expert_gating_func": Gating.SIGMOID.value,
        "expert_weights_norm": True,
        "expert_weights_scale": config.number("moe_routed_scaling_factor", 1.0),
        "router_logit_softcapping": config.number("moe_router_logit_softcapping", 0, least=0),
    }
    return recipe


_DEFAULTS = {
    **default_sizes(layers=40, hidden=2048, intermediate=8192, heads=48, context=131_072),
    "num_key_value_heads": 8,
    "head_dim": 128,
    "sliding_window": 512,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "rope_parameters": {"full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5}},
}
_CONFIG_KEYS = KnownKeys(
    harmless=("gating", "gating_types"),  # The gate's shape shows its kind.
    neutral={
        "moe_apply_router_weight_on_input": (False,),
        "moe_router_use_sigmoid": (True,),
        "swa_attention_sink_enabled": (False,),
        "swa_rope_parameters": (),
    },
)
# Ollama's converter writes these.
_GGUF_KEYS = KnownKeys(
    harmless=(  # The tensors or the rotated sizes say the same.
        "attention.gating_type",
        "decoder_sparse_step",
        "dense_layers",
        "rope.partial_rotary_factor",
        "rope.swa.partial_rotary_factor",
    ),
    neutral={
        "attention.qk_norm": (True,),
        "attention.sink_enabled": (False,),
        "rope.swa.scaling.factor": (0, 1),
        "rope.swa.scaling.type": ("default", "linear", "none"),
    },
)

LAGUNA = Family(
    architecture="laguna",
    forward=forward,
    checkpoints={"laguna": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS)},
    keys=_GGUF_KEYS,
    longest_answer=32_768,
)
