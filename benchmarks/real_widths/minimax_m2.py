"""MiniMax-M2 with 2 layers, and 16 experts of 256."""

from real_widths import Model, attention, ends, experts, norms, sizes

_LAYER = {
    **norms(3072, "attn_norm", "ffn_norm"),
    **attention(3072, heads=48, kv_heads=8, head_size=128),
    "attn_q_norm": (48 * 128,),
    "attn_k_norm": (8 * 128,),
    **experts(3072, 1536, count=16),
    "exp_probs_b.bias": (16,),
}
_METADATA = {
    **sizes(hidden=3072, intermediate=1536, heads=48, kv_heads=8, head_size=128, context=196_608),
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 5e6,
    "rope.dimension_count": 64,
    "expert_count": 16,
    "expert_used_count": 8,
    "expert_feed_forward_length": 1536,
    "expert_gating_func": 2,
}
_FAULTS = {"gating": {"expert_gating_func": 1}, "router's bias": {"exp_probs_b.bias": None}}

MODELS = {"minimax-m2": Model("minimax-m2", _METADATA, [_LAYER] * 2, ends(3072), _FAULTS)}
