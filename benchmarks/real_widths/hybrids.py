"""Qwen3-Next, Granite 4 and LFM2, each with 2 or 3 layers that cover its kinds of layer.

The models with experts have fewer of them: 32 for Qwen3-Next, and 16 for the others.
"""

import numpy as np

from real_widths import (
    VOCABULARY,
    Model,
    Random,
    attention,
    ends,
    experts,
    feed_forward,
    norms,
    sizes,
)


def _ssm_keys(*, heads, groups, inner_size):
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": inner_size,
    }


def _decays(heads):
    """The states of the heads last from a few rows to hundreds."""
    return -np.geomspace(0.02, 2, heads)


def _qwen3_next(*, is_older):
    """Qwen3-Next-80B-A3B. Its older files have one matrix for queries, keys, values and gate."""
    shared = {
        **norms(2048, "attn_norm", "post_attention_norm"),
        **experts(2048, 512, count=32),
        **feed_forward(2048, 512, "_shexp"),
        "ffn_gate_inp_shexp": Random((2048,), deviation=2048**-0.5),
    }
    newer = {"attn_qkv": (8192, 2048), "attn_gate": (4096, 2048)}
    delta_net = {
        **({"ssm_in": (12288, 2048)} if is_older else newer),
        "ssm_ba": (64, 2048),
        "ssm_conv1d": (8192, 4),
        "ssm_dt.bias": Random((32,), mean=-1.0),
        "ssm_a.": _decays(32),
        "ssm_norm": (128,),
        "ssm_out": (2048, 4096),
    }
    gated_attention = {
        **attention(2048, heads=16, kv_heads=2, head_size=256),
        **norms(256, "attn_q_norm", "attn_k_norm"),
        "attn_q": (8192, 2048),
    }
    metadata = {
        **sizes(hidden=2048, intermediate=5120, heads=16, kv_heads=2, head_size=256, context=2**18),
        **_ssm_keys(heads=32, groups=16, inner_size=4096),
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "expert_count": 32,
        "expert_used_count": 10,
        "expert_feed_forward_length": 512,
        "expert_shared_feed_forward_length": 512,
        "attention.recurrent_layers": [False, True],
    }
    faults = {"the rotated part": {"rope.dimension_count": 256}}
    # After a random delta net, all rows are so alike that attention would hardly matter.
    layers = [shared | gated_attention, shared | delta_net]
    return Model("qwen3next", metadata, layers, ends(2048), faults)


def _granite_keys(*, logit_scale, attention_scale):
    return {
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e4,
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "logit_scale": logit_scale,
        "attention.scale": attention_scale,
    }


def _granite_ends(hidden, logit_scale):
    """Small embeddings and a large head make up for the multipliers, as training does."""
    return ends(hidden) | {
        "token_embd": Random((VOCABULARY, hidden), deviation=0.01),
        "output": Random((VOCABULARY, hidden), deviation=1.5 * logit_scale / hidden**0.5),
    }


def _granite_attention(hidden, heads, kv_heads):
    """Granite's scores are divided by the head size instead of its root, so queries are large."""
    head_size = hidden // heads
    queries = Random((hidden, hidden), deviation=1.5 * (head_size / hidden) ** 0.5)
    return attention(hidden, heads, kv_heads, head_size) | {"attn_q": queries}


def _granite_hybrid(*, hidden, heads, kv_heads, logit_scale, mlp, mlp_keys):
    inner_size = 2 * hidden
    mamba_heads = inner_size // 64
    head_size = hidden // heads
    channels = inner_size + 2 * 128
    mamba = {
        "ssm_in": (inner_size + channels + mamba_heads, hidden),
        "ssm_conv1d": (channels, 4),
        "ssm_conv1d.bias": Random((channels,), deviation=0.7),
        "ssm_dt.bias": Random((mamba_heads,), mean=-3.0),
        "ssm_a.": _decays(mamba_heads)[:, None],
        "ssm_d.": Random((mamba_heads, 1), mean=1.0, deviation=0.2),
        "ssm_norm": Random((1, inner_size), mean=1.0, deviation=0.2),
        "ssm_out": (hidden, inner_size),
    }
    metadata = {
        **_granite_keys(logit_scale=logit_scale, attention_scale=1 / head_size),
        **_ssm_keys(heads=mamba_heads, groups=1, inner_size=inner_size),
        **mlp_keys,
        "context_length": 2**20,
        "embedding_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": [0, kv_heads],
        "rope.dimension_count": head_size,
        "rope.scaling.finetuned": False,
    }
    shared = norms(hidden, "attn_norm", "ffn_norm") | mlp
    layers = [shared | mamba, shared | _granite_attention(hidden, heads, kv_heads)]
    faults = {"NoPE": {"rope.scaling.finetuned": True}, "a bias": {"ssm_conv1d.bias": None}}
    return Model("granitehybrid", metadata, layers, _granite_ends(hidden, logit_scale), faults)


def _granite_mlp_keys(*, size, shared_size, count, used):
    return {
        "feed_forward_length": size,
        "expert_shared_feed_forward_length": shared_size,
        "expert_count": count,
        "expert_used_count": used,
    }


_GRANITE_DENSE_KEYS = _granite_mlp_keys(size=8192, shared_size=8192, count=0, used=0)


def _granite_micro():
    """Granite 4.0 Micro has only attention, but its files carry the keys of Mamba-2."""
    metadata = {
        **sizes(hidden=2560, intermediate=8192, heads=40, kv_heads=8, head_size=64, context=2**17),
        **_granite_keys(logit_scale=10.0, attention_scale=1 / 64),
        **_ssm_keys(heads=128, groups=1, inner_size=5120),
        **_GRANITE_DENSE_KEYS,
        "attention.head_count_kv": [8, 8],
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.scaling.finetuned": True,
    }
    layer = norms(2560, "attn_norm", "ffn_norm") | feed_forward(2560, 8192)
    layer |= _granite_attention(2560, heads=40, kv_heads=8)
    faults = {"RoPE": {"rope.scaling.finetuned": False}}
    return Model("granite", metadata, [layer] * 2, _granite_ends(2560, 10.0), faults)


def _lfm2(architecture, intermediate, last_mlp, more_keys, faults):
    convolution = {
        "shortconv.in_proj": (6144, 2048),
        "shortconv.conv": (2048, 3),
        "shortconv.out_proj": (2048, 2048),
    }
    attending = attention(2048, heads=32, kv_heads=8, head_size=64)
    attending |= norms(64, "attn_q_norm", "attn_k_norm")
    shared = norms(2048, "attn_norm", "ffn_norm")
    dense = shared | feed_forward(2048, intermediate)
    metadata = {
        "context_length": 128_000,
        "embedding_length": 2048,
        "feed_forward_length": intermediate,
        "attention.head_count": 32,
        "attention.head_count_kv": [0, 8, 0],
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e6,
        "shortconv.l_cache": 3,
        **more_keys,
    }
    layers = [dense | convolution, dense | attending, shared | last_mlp | convolution]
    tensors = {"token_embd": (VOCABULARY, 2048), "token_embd_norm": (2048,)}
    return Model(architecture, metadata, layers, tensors, faults)


_LFM2_EXPERT_KEYS = {
    "expert_count": 16,
    "expert_used_count": 4,
    "expert_feed_forward_length": 1792,
    "expert_gating_func": 2,
    "leading_dense_block_count": 2,
}

MODELS = {
    "qwen3-next": _qwen3_next(is_older=False),
    "qwen3-next-older": _qwen3_next(is_older=True),
    "granite-4-h-micro": _granite_hybrid(
        hidden=2048,
        heads=32,
        kv_heads=8,
        logit_scale=8.0,
        mlp=feed_forward(2048, 8192),
        mlp_keys=_GRANITE_DENSE_KEYS,
    ),
    "granite-4-h-tiny": _granite_hybrid(
        hidden=1536,
        heads=12,
        kv_heads=4,
        logit_scale=6.0,
        mlp=experts(1536, 512, count=16) | feed_forward(1536, 1024, "_shexp"),
        mlp_keys=_granite_mlp_keys(size=512, shared_size=1024, count=16, used=6),
    ),
    "granite-4-micro": _granite_micro(),
    "lfm2-1.2b": _lfm2(
        "lfm2", 8192, feed_forward(2048, 8192), {}, {"RoPE's base": {"rope.freq_base": 1e4}}
    ),
    "lfm2-8b-a1b": _lfm2(
        "lfm2moe",
        7168,
        experts(2048, 1792, count=16) | {"exp_probs_b.bias": (16,)},
        _LFM2_EXPERT_KEYS,
        {"the gating": {"expert_gating_func": 1}, "the bias": {"exp_probs_b.bias": None}},
    ),
}
