"""Llama 4 with 4 layers, of which the last has no RoPE.

Scout has 2 experts of 16. Maverick needs all 128 to be told from Scout, so they have 256 rows
instead of 8192. A third model is narrow, so that it can afford to pass the first chunk.
"""

from dataclasses import replace

import numpy as np

from real_widths import Model, Random, attention, ends, experts, feed_forward, norms, sizes


def _model(faults, *, hidden, heads, kv_heads, count, expert_size, step):
    intermediate = 16384 * hidden // 5120
    shared = norms(hidden, "attn_norm", "ffn_norm") | attention(hidden, heads, kv_heads, 128)
    sparse = experts(hidden, expert_size, count) | feed_forward(hidden, expert_size, "_shexp")
    if count == 128:
        # Among so many, rounding changes some rows' only expert. With weaker experts, those rows
        # do not spoil the others through the keys and values of later layers.
        shape = sparse["ffn_down_exps"]
        sparse["ffn_down_exps"] = Random(shape, deviation=0.3 / expert_size**0.5)
    dense = feed_forward(hidden, intermediate)
    metadata = {
        **sizes(
            hidden=hidden,
            intermediate=intermediate,
            heads=heads,
            kv_heads=kv_heads,
            head_size=128,
            context=1_048_576,
        ),
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
        "rope.dimension_count": 128,
        "expert_count": count,
        "expert_used_count": 1,
        "expert_feed_forward_length": expert_size,
        "interleave_moe_layer_step": step,
    }
    layers = [shared | (dense if (index + 1) % step else sparse) for index in range(4)]
    return Model("llama4", metadata, layers, ends(hidden), faults)


_WIDTHS = {"hidden": 5120, "heads": 40, "kv_heads": 8}
_SCOUT = _model({"QK norm": {"use_qk_norm": False}}, **_WIDTHS, count=2, expert_size=8192, step=1)
_MAVERICK = _model(
    {"QK norm": {"use_qk_norm": True}}, **_WIDTHS, count=128, expert_size=256, step=2
)
_NARROW = _model(
    {"chunk size": {"attention.chunk_size": 16384}},
    hidden=256,
    heads=1,
    kv_heads=1,
    count=2,
    expert_size=256,
    step=1,
)
# Scout's pairs that revolve less than once in 8192 positions are slowed 16 times.
_REVOLUTIONS = 8192 * 5e5 ** (-np.arange(64) / 64) / (2 * np.pi)
_SCOUT_ROPE = {"rope_freqs": np.where(_REVOLUTIONS < 1, 16.0, 1.0)}

MODELS = {
    "llama4-scout": replace(_SCOUT, tensors=_SCOUT.tensors | _SCOUT_ROPE),
    "llama4-maverick": _MAVERICK,
    "llama4-narrow": replace(_NARROW, tokens=8448, compared_rows=255),
}
