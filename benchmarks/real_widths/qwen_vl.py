"""Qwen2.5-VL-7B with 2 layers, and Qwen3-VL-4B and 30B-A3B (with 16 experts of 128) with 4.

llama.cpp needs more layers than the 3 that take features of images.
"""

from real_widths import Model, attention, ends, experts, feed_forward, norms, sizes

_QWEN2_LAYER = {
    **norms(3584, "attn_norm", "ffn_norm"),
    **attention(3584, heads=28, kv_heads=4, head_size=128, biases=True),
    **feed_forward(3584, 18944),
}
_QWEN2 = {
    **sizes(hidden=3584, intermediate=18944, heads=28, kv_heads=4, head_size=128, context=128_000),
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e6,
    "rope.dimension_sections": [16, 24, 24, 0],
}

_QWEN3_KEYS = {
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 5e6,
    "rope.dimension_sections": [24, 20, 20, 0],
    "n_deepstack_layers": 3,
}
_QWEN3_LAYER = {
    **norms(2560, "attn_norm", "ffn_norm"),
    **norms(128, "attn_q_norm", "attn_k_norm"),
    **attention(2560, heads=32, kv_heads=8, head_size=128),
    **feed_forward(2560, 9728),
}
_QWEN3 = {
    **sizes(hidden=2560, intermediate=9728, heads=32, kv_heads=8, head_size=128, context=262_144),
    **_QWEN3_KEYS,
}
_MOE_LAYER = {
    **norms(2048, "attn_norm", "ffn_norm"),
    **norms(128, "attn_q_norm", "attn_k_norm"),
    **attention(2048, heads=32, kv_heads=4, head_size=128),
    **experts(2048, 768, count=16),
}
_MOE = {
    **sizes(hidden=2048, intermediate=6144, heads=32, kv_heads=4, head_size=128, context=262_144),
    **_QWEN3_KEYS,
    "expert_count": 16,
    "expert_used_count": 8,
    "expert_feed_forward_length": 768,
}
_FAULTS = {"RoPE base": {"rope.freq_base": 5e5}}
_MOE_FAULTS = {"gating": {"expert_gating_func": 2}}

MODELS = {
    "qwen2.5-vl-7b": Model("qwen2vl", _QWEN2, [_QWEN2_LAYER] * 2, ends(3584), _FAULTS),
    "qwen3-vl-4b": Model("qwen3vl", _QWEN3, [_QWEN3_LAYER] * 4, ends(2560, tied=True), _FAULTS),
    "qwen3-vl-30b": Model("qwen3vlmoe", _MOE, [_MOE_LAYER] * 4, ends(2048), _MOE_FAULTS),
}
