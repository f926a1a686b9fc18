"""GLM-4.5-Air and GLM-4.6, each with a dense layer, a layer of 12 experts, and Air's MTP block."""

from real_widths import VOCABULARY, Model, attention, ends, experts, feed_forward, norms, sizes

_EXPERTS = 12  # of 128 and 160
_FAULTS = {"gating": {"expert_gating_func": 1}, "rotated size": {"rope.dimension_count": 128}}


def _model(hidden, intermediate, expert_size, scale, *, has_qk_norm, has_mtp):
    shared = {
        **norms(hidden, "attn_norm", "post_attention_norm"),
        **attention(hidden, heads=96, kv_heads=8, head_size=128, biases=True),
    }
    if has_qk_norm:
        shared |= norms(128, "attn_q_norm", "attn_k_norm")
    sparse = {
        **shared,
        **experts(hidden, expert_size, _EXPERTS),
        **feed_forward(hidden, expert_size, "_shexp"),
        "exp_probs_b.bias": (_EXPERTS,),
    }
    layers = [shared | feed_forward(hidden, intermediate), sparse]
    metadata = {
        **sizes(
            hidden=hidden,
            intermediate=intermediate,
            heads=96,
            kv_heads=8,
            head_size=128,
            context=131_072,
        ),
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e6,
        "rope.dimension_count": 64,
        "leading_dense_block_count": 1,
        "expert_count": _EXPERTS,
        "expert_used_count": 8,
        "expert_shared_count": 1,
        "expert_feed_forward_length": expert_size,
        "expert_gating_func": 2,
        "expert_weights_scale": scale,
        "expert_weights_norm": True,
    }
    if has_mtp:
        mtp = {
            **norms(hidden, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"),
            "nextn.eh_proj": (hidden, 2 * hidden),
            "nextn.embed_tokens": (VOCABULARY, hidden),
            "nextn.shared_head_head": (VOCABULARY, hidden),
        }
        layers.append(sparse | mtp)
        metadata["nextn_predict_layers"] = 1
    return Model("glm4moe", metadata, layers, ends(hidden), _FAULTS)


MODELS = {
    "glm-4.5-air": _model(4096, 10944, 1408, 1.0, has_qk_norm=False, has_mtp=True),
    "glm-4.6": _model(5120, 12288, 1536, 2.5, has_qk_norm=True, has_mtp=False),
}
