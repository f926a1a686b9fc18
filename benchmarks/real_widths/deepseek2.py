"""GLM-4.7-Flash and Kimi K2, each with a dense layer and a layer of 12 experts (of 64 and 384)."""

import math

from real_widths import QUERY_GAIN, Model, Random, ends, experts, feed_forward, norms

_EXPERTS = 12
_RANK = 512
_ROPE_SIZE = 64


def _model(keys, faults, *, hidden, intermediate, heads, query_rank, nope_size, value_size):
    expert_size = keys["expert_feed_forward_length"]
    # YaRN doubles Kimi's scores. The queries undo that, since the bound assumes the usual scores.
    factor = keys.get("rope.scaling.factor", 1)
    deviation = QUERY_GAIN / (1 + 0.1 * math.log(factor)) ** 2 / math.sqrt(query_rank)
    shared = {
        **norms(hidden, "attn_norm", "ffn_norm"),
        "attn_q_a": (query_rank, hidden),
        "attn_q_a_norm": (query_rank,),
        "attn_q_b": Random((heads * (nope_size + _ROPE_SIZE), query_rank), deviation=deviation),
        "attn_kv_a_mqa": (_RANK + _ROPE_SIZE, hidden),
        "attn_kv_a_norm": (_RANK,),
        "attn_k_b": Random((heads, _RANK, nope_size), deviation=_RANK**-0.5),  # It is transposed.
        "attn_v_b": (heads, value_size, _RANK),
        "attn_output": (hidden, heads * value_size),
    }
    sparse = {
        **experts(hidden, expert_size, _EXPERTS),
        **feed_forward(hidden, expert_size, "_shexp"),
        "exp_probs_b.bias": (_EXPERTS,),
    }
    metadata = {
        "embedding_length": hidden,
        "feed_forward_length": intermediate,
        "attention.head_count": heads,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": query_rank,
        "attention.kv_lora_rank": _RANK,
        "attention.key_length": _RANK + _ROPE_SIZE,
        "attention.value_length": _RANK,
        "attention.key_length_mla": nope_size + _ROPE_SIZE,
        "attention.value_length_mla": value_size,
        "rope.dimension_count": _ROPE_SIZE,
        "leading_dense_block_count": 1,
        "expert_count": _EXPERTS,
        "expert_shared_count": 1,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        **keys,
    }
    layers = [shared | feed_forward(hidden, intermediate), shared | sparse]
    faults = {"gating": {"expert_gating_func": 1}, **faults}
    return Model("deepseek2", metadata, layers, ends(hidden), faults)


_GLM = {
    "context_length": 202_752,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 1e6,
    "expert_used_count": 4,
    "expert_feed_forward_length": 1536,
    "expert_weights_scale": 1.8,
}
# These are the keys of K2.5. The first K2 has a `yarn_beta_fast` of 1, which llama.cpp ignores.
_KIMI = {
    "context_length": 262_144,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 5e4,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 64.0,
    "rope.scaling.original_context_length": 4096,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
    "rope.scaling.yarn_log_multiplier": 0.1,
    "expert_used_count": 8,
    "expert_feed_forward_length": 2048,
    "expert_weights_scale": 2.827,
}

MODELS = {
    "glm-4.7-flash": _model(
        _GLM,
        {"RoPE base": {"rope.freq_base": 1e4}},
        hidden=2048,
        intermediate=10240,
        heads=20,
        query_rank=768,
        nope_size=192,
        value_size=256,
    ),
    "kimi-k2": _model(
        _KIMI,
        {"YaRN's magnitude": {"rope.scaling.yarn_log_multiplier": None}},
        hidden=7168,
        intermediate=18432,
        heads=64,
        query_rank=1536,
        nope_size=128,
        value_size=128,
    ),
}
