"""Accounting for the keys of config.json that a recipe does not read.

transformers defines what a checkpoint computes. A recipe reads or explains every key that
transformers knows for its type. Published configs hold many more, most of them notes of the tools
that made them. Of those, a key that names a known change to the mathematics is refused, and any
other is reported.
"""

from stretto.formats.metadata import Metadata
from stretto.models.known_keys import KnownKeys, unsupported_key

CONFIG_KEYS = KnownKeys(
    aliases={"n_routed_experts": "num_experts", "num_local_experts": "num_experts"},
    harmless=(
        # Names, and settings of the programs that load the checkpoint.
        "_*",
        "*_version",
        "*dtype",
        "architectures",
        "auto_map",
        "chunk_size_feed_forward",
        "id2label",
        "is_encoder_decoder",
        "is_llama_config",
        "label2id",
        "model_type",
        "num_logits_to_keep",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "pretraining_tp",
        "problem_type",
        "return_dict",
        "transformers.js_config",
        "unsloth_*",
        "use_cache",
        # Older versions of transformers wrote these into every nested config.
        "*no_repeat_ngram_size",
        "*suppress_tokens",
        "add_cross_attention",
        "bad_words_ids",
        "diversity_penalty",
        "do_sample",
        "early_stopping",
        "is_decoder",
        "length_penalty",
        "max_length",
        "min_length",
        "num_beam*",
        "num_return_sequences",
        "output_scores",
        "pruned_heads",
        "remove_invalid_values",
        "repetition_penalty",
        "return_dict_in_generate",
        "temperature",
        "tf_legacy_loss",
        "tie_encoder_decoder",
        "top_k",
        "top_p",
        "torchscript",
        "typical_p",
        "use_bfloat16",
        # SmolVLM's text model has these of its vision tower, and of a resampler that it lacks.
        "perceiver_config",
        "pixel_shuffle_factor",
        # Training.
        "*dropout",
        "*_pdrop",
        "aux_loss_alpha",
        "initializer_range",
        "neftune_noise_alpha",
        "router_aux_loss_coef",
        "router_jitter_noise",
        "seq_aux",
        # The converter reads these itself.
        "*_token_id",
        "quantization_config",
        "compression_config",
        "tie_word_embeddings",
        # The tensors show these.
        "attention_bias",
        "decoder_sparse_step",
        "mlp_bias",
        "mlp_only_layers",
        "moe_layer_freq",
        "mtp_*",
        "num_nextn_predict_layers",
        "use_qk_norm",
        "vocab_size",
        # A family with such a window reads these when the window is switched on.
        "max_window_layers",
    ),
    neutral={
        "alibi": (False,),
        "attention_chunk_size": (0,),
        "attention_multiplier": (),
        "attn_logit_softcapping": (0,),
        "clip_qkv": (0,),
        "embedding_multiplier": (1,),
        "final_logit_softcapping": (0,),
        "is_causal": (True,),
        "layer_types": ("full_attention",),
        "logit_scale": (1,),
        "logits_scaling": (1,),
        "n_group": (1,),
        "no_rope_layers": (1,),
        "norm_topk_prob": (True,),
        "qk_layer_norms": (False,),
        "query_pre_attn_scalar": (),
        "residual_multiplier": (1,),
        "rope_interleaved": (False,),
        "rope_traditional": (False,),
        "rotary_pct": (1,),
        "routed_scaling_factor": (1,),
        "scale_depth": (),
        "scale_emb": (1,),
        "scoring_func": ("softmax",),
        "swiglu_limit": (0,),
        "topk_group": (1,),
        "use_alibi": (False,),
        "use_bidirectional_attention": (False,),
        "use_parallel_residual": (False,),
        "use_resampler": (False,),
        "use_sliding_window": (False,),
    },
)

# The same for the keys within `rope_parameters` or `rope_scaling`.
ROPE_KEYS = KnownKeys(
    harmless=(
        "finetuned",
        "max_position_embeddings",
        "mrope_*",  # A family that takes pictures reads the sections.
        # Each kind of scaling reads its own, and transformers ignores the others.
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
    neutral={
        "alpha": (1,),
        "extrapolation_factor": (1,),
        "llama_4_scaling_beta": (0,),
        "long_mscale": (),
        "short_mscale": (),
    },
)


def check_config_keys(config: Metadata, known: KnownKeys) -> list[str]:
    """Refuse an unread key that changes the mathematics. Returns those of unknown meaning."""
    unexplained = known.unexplained(config)
    for key, value in unexplained.items():
        if key in known.neutral:
            raise unsupported_key(config, key, value)
    return list(unexplained)
