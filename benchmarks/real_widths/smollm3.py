"""SmolLM3-3B with 4 layers, of which the last has no RoPE."""

from real_widths import Model, attention, ends, feed_forward, norms, sizes

_LAYER = {
    **norms(2048, "attn_norm", "ffn_norm"),
    **attention(2048, heads=16, kv_heads=4, head_size=128),
    **feed_forward(2048, 11008),
}
_METADATA = {
    **sizes(hidden=2048, intermediate=11008, heads=16, kv_heads=4, head_size=128, context=65_536),
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 5e6,
    "rope.dimension_count": 128,
}
_FAULTS = {
    "RoPE base": {"rope.freq_base": 1e6},
    "RoPE in every layer": {"attention.rope_pattern": [True] * 4},
}

MODELS = {"smollm3-3b": Model("smollm3", _METADATA, [_LAYER] * 4, ends(2048, tied=True), _FAULTS)}
