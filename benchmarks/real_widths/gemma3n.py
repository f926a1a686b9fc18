"""Gemma 3n E2B with its first 5 layers, under the keys of its first published files.

llama.cpp shares KV caches from layer 20 on, whatever the file says, so these layers share none.
"""

from real_widths import VOCABULARY, Model, Random, attention, ends, feed_forward, norms, sizes

_LAYERS = 5
_LAYER = {
    **norms(2048, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"),
    **norms(2048, "post_norm", "laurel_post_norm"),
    **attention(2048, heads=8, kv_heads=2, head_size=256),
    **feed_forward(2048, 8192),
    # The scores have no scale but that of these norms.
    "attn_q_norm": Random((256,), mean=0.3, deviation=0.05),
    "attn_k_norm": Random((256,), mean=0.3, deviation=0.05),
    "inp_gate": (256, 2048),
    "proj": (2048, 256),
    "laurel_l": (64, 2048),
    "laurel_r": (2048, 64),
    # The router's input is divided by the hidden size.
    "altup_router_norm": Random((2048,), mean=1000.0, deviation=200.0),
    "altup_router": (4, 2048),
    "altup_predict_coef": Random((16, 4), deviation=0.2),
    "altup_correct_coef": Random((4, 4), deviation=0.2),
    "altup_correct_scale": Random((2048,), mean=0.5, deviation=0.2),
}
_TENSORS = {
    **ends(2048, tied=True),
    "altup_proj": (3, 2048, 2048),
    "altup_unembd_proj": (3, 2048, 2048),
    "per_layer_token_embd": (VOCABULARY, _LAYERS * 256),
    "per_layer_model_proj": (_LAYERS * 256, 2048),
    "per_layer_proj_norm": (256,),
}
_METADATA = {
    **sizes(hidden=2048, intermediate=8192, heads=8, kv_heads=2, head_size=256, context=32_768),
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.sliding_window": 512,
    "attention.sliding_window_pattern": [True, True, True, True, False],
    "attention.shared_kv_layers": 0.0,
    "rope.freq_base": 1e6,
    "altup.active_idx": 0,
    "altup.num_inputs": 4,
    "embedding_length_per_layer_input": 256,
    "activation_sparsity_scale": [1.6448533535003662] * _LAYERS,
}
_FAULTS = {
    "the sparsity": {"activation_sparsity_scale": [1.0] * _LAYERS},
    "the window": {"attention.sliding_window": 1024},
}

MODELS = {
    "gemma-3n-e2b": Model(
        "gemma3n", _METADATA, [_LAYER] * _LAYERS, _TENSORS, _FAULTS, tokens=736, compared_rows=32
    )
}
