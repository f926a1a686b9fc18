"""The dense families with LayerNorm, post-norms or parallel branches, with 1 to 4 layers each.

Sliding windows are cut from 4096 positions to 32, so that the text goes past them.
"""

from real_widths import VOCABULARY, Model, Random, attention, ends, feed_forward, norms, sizes

_WINDOW = {"attention.sliding_window": 32}
_WINDOW_FAULT = {"window": {"attention.sliding_window": 4096}}
_POST_NORMS = ("post_attention_norm", "post_ffw_norm")


def _with_biases(tensors):
    return tensors | {f"{name}.bias": shape[:1] for name, shape in tensors.items()}


def _ungated(hidden, intermediate):
    return {"ffn_up": (intermediate, hidden), "ffn_down": (hidden, intermediate)}


def _gemma2(hidden, intermediate, heads, kv_heads):
    layer = {
        **norms(hidden, "attn_norm", "ffn_norm", *_POST_NORMS),
        **attention(hidden, heads, kv_heads, head_size=256),
        **feed_forward(hidden, intermediate),
    }
    metadata = {
        **sizes(
            hidden=hidden,
            intermediate=intermediate,
            heads=heads,
            kv_heads=kv_heads,
            head_size=256,
            context=8192,
        ),
        **_WINDOW,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    faults = _WINDOW_FAULT | {"cap of scores": {"attn_logit_softcapping": 2.0}}
    # With weights near 1, the scaled embedding would give a row's own token all the probability.
    tensors = ends(hidden, tied=True) | {"output_norm": Random((hidden,))}
    return Model("gemma2", metadata, [layer] * 2, tensors, faults)


def _glm(architecture, epsilon, base, layer):
    layer = {
        **layer,
        **norms(4096, "attn_norm", "ffn_norm"),
        "ffn_up": (2 * 13696, 4096),
        "ffn_down": (4096, 13696),
    }
    metadata = {
        **sizes(
            hidden=4096, intermediate=13696, heads=32, kv_heads=2, head_size=128, context=32_768
        ),
        "attention.layer_norm_rms_epsilon": epsilon,
        "rope.freq_base": base,
        "rope.dimension_count": 64,
    }
    faults = {"rotary size": {"rope.dimension_count": 128}}
    return Model(architecture, metadata, [layer] * 2, ends(4096), faults)


def _olmo(hidden, intermediate, more_metadata, faults):
    heads = hidden // 128
    layer = {
        **norms(hidden, "attn_q_norm", "attn_k_norm", *_POST_NORMS),
        **attention(hidden, heads, heads, head_size=128),
        **feed_forward(hidden, intermediate),
    }
    metadata = {
        **sizes(
            hidden=hidden,
            intermediate=intermediate,
            heads=heads,
            kv_heads=heads,
            head_size=128,
            context=4096,
        ),
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 5e5,
        **more_metadata,
    }
    return Model("olmo2", metadata, [layer] * 2, ends(hidden), faults)


_OLMO3 = {
    **_WINDOW,
    "attention.sliding_window_pattern": [True, False],
    "context_length": 65_536,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 8.0,
    "rope.scaling.original_context_length": 8192,
    "rope.scaling.yarn_attn_factor": 1.2079441541679836,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
}


def _cohere(architecture, hidden, intermediate, layers, more_metadata, faults):
    heads = hidden // 128
    layer = {
        **norms(hidden, "attn_norm"),
        **attention(hidden, heads, kv_heads=8, head_size=128),
        **feed_forward(hidden, intermediate),
    }
    metadata = {
        **sizes(
            hidden=hidden,
            intermediate=intermediate,
            heads=heads,
            kv_heads=8,
            head_size=128,
            context=8192,
        ),
        "attention.layer_norm_epsilon": 1e-5,
        "rope.scaling.type": "none",
        **more_metadata,
    }
    faults = faults | {"logit scale": {"logit_scale": 1.0}}
    return Model(architecture, metadata, [layer] * layers, ends(hidden, tied=True), faults)


def _command_r_plus():
    """llama.cpp reads the QK norms only from 64 layers on, so here the widths are cut instead."""
    layer = {
        **norms(256, "attn_norm"),
        **attention(256, heads=2, kv_heads=2, head_size=128),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), Random((2, 128), mean=0.3, deviation=1.3)),
        **feed_forward(256, 768),
    }
    metadata = {
        **sizes(hidden=256, intermediate=768, heads=2, kv_heads=2, head_size=128, context=131_072),
        "attention.layer_norm_epsilon": 1e-5,
        "rope.freq_base": 7.5e7,
        "rope.scaling.type": "none",
        "logit_scale": 0.8333333,
    }
    faults = {"QK norm": {"attn_q_norm": None, "attn_k_norm": None}}
    return Model("command-r", metadata, [layer] * 64, ends(256, tied=True), faults)


def _phi2():
    layer = norms(2560, "attn_norm") | attention(2560, 32, 32, 80) | _ungated(2560, 10240)
    metadata = {
        **sizes(hidden=2560, intermediate=10240, heads=32, kv_heads=32, head_size=80, context=2048),
        "attention.layer_norm_epsilon": 1e-5,
        "rope.dimension_count": 32,
    }
    tensors = ends(2560) | {"output_norm.bias": (2560,), "output.bias": (VOCABULARY,)}
    faults = {"output bias": {"output.bias": None}, "norm's bias": {"attn_norm.bias": None}}
    return Model("phi2", metadata, [_with_biases(layer)] * 2, tensors, faults)


def _starcoder2():
    layer = (
        norms(3072, "attn_norm", "ffn_norm") | attention(3072, 24, 2, 128) | _ungated(3072, 12288)
    )
    metadata = {
        **sizes(
            hidden=3072, intermediate=12288, heads=24, kv_heads=2, head_size=128, context=16_384
        ),
        "attention.layer_norm_epsilon": 1e-5,
        "rope.freq_base": 999_999.44,
    }
    tensors = ends(3072, tied=True) | {"output_norm.bias": (3072,)}
    faults = {"MLP's bias": {"ffn_up.bias": None}}
    return Model("starcoder2", metadata, [_with_biases(layer)] * 2, tensors, faults)


def _gpt2():
    """The widths of GPT-2 XL, which are no multiple of 256."""
    layer = {
        **norms(1600, "attn_norm", "ffn_norm"),
        "attn_qkv": (3 * 1600, 1600),
        "attn_output": (1600, 1600),
        **_ungated(1600, 6400),
    }
    metadata = {
        **sizes(hidden=1600, intermediate=6400, heads=25, kv_heads=25, head_size=64, context=1024),
        "attention.layer_norm_epsilon": 1e-5,
    }
    tensors = ends(1600, tied=True) | {"output_norm.bias": (1600,), "position_embd": (1024, 1600)}
    faults = {"QKV bias": {"attn_qkv.bias": None}}
    return Model("gpt2", metadata, [_with_biases(layer)] * 2, tensors, faults)


_FUSED_QKV = {"attn_qkv": (4608, 4096), "attn_qkv.bias": (4608,), "attn_output": (4096, 4096)}
_COMMAND_R7B = {**_WINDOW, "rope.freq_base": 5e4, "rope.dimension_count": 128, "logit_scale": 0.25}

MODELS = {
    "gemma2-2b": _gemma2(2304, 9216, heads=8, kv_heads=4),
    "gemma2-9b": _gemma2(3584, 14336, heads=16, kv_heads=8),
    "glm4-9b-chat": _glm("chatglm", 1.5625e-7, 5e6, _FUSED_QKV),
    "glm4-9b-0414": _glm(
        "glm4", 1e-5, 1e4, attention(4096, 32, 2, 128, biases=True) | norms(4096, *_POST_NORMS)
    ),
    "olmo2-1b": _olmo(2048, 8192, {}, {"RoPE base": {"rope.freq_base": 1e4}}),
    "olmo3-7b": _olmo(4096, 11008, _OLMO3, _WINDOW_FAULT | {"YaRN": {"rope.scaling.type": "none"}}),
    "command-r-35b": _cohere(
        "command-r", 8192, 24576, 1, {"rope.freq_base": 4e6, "logit_scale": 0.0625}, {}
    ),
    "command-r-plus": _command_r_plus(),
    "command-r7b": _cohere("cohere2", 4096, 14336, 4, _COMMAND_R7B, _WINDOW_FAULT),
    "phi2": _phi2(),
    "starcoder2-3b": _starcoder2(),
    "gpt2-xl": _gpt2(),
}
