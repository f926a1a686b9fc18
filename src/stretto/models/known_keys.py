"""Accounting for metadata: a key is read, or known to be harmless, or the file is refused.

A key that nothing reads may describe a feature of the model, and leaving that feature out would
give wrong answers in silence. The tables here follow what the converters of llama.cpp and Ollama
write for the architectures that Stretto runs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata


@dataclass(frozen=True)
class KnownKeys:
    """What is known of the keys that a model's code may leave unread."""

    # Other spellings, each with the name under which the code reads it.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Shell patterns of keys that change no result, whatever their values.
    harmless: tuple[str, ...] = ()
    # Keys of features that are not implemented, with the values that switch the feature off.
    neutral: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # Keys that are harmless while they repeat the value of another key.
    repeats: Mapping[str, str] = field(default_factory=dict)

    def __or__(self, other: "KnownKeys") -> "KnownKeys":
        return KnownKeys(
            aliases={**self.aliases, **other.aliases},
            harmless=self.harmless + other.harmless,
            neutral={**self.neutral, **other.neutral},
            repeats={**self.repeats, **other.repeats},
        )

    def respelled(self, metadata: Metadata) -> Metadata:
        """A copy in which each alias has its usual name, and no key counts as read."""
        values = dict(metadata.values)
        for alias, usual in self.aliases.items():
            if alias not in metadata:
                continue
            value = values.pop(metadata.prefix + alias)
            stated = values.get(metadata.prefix + usual)
            if stated is not None and stated != value:
                problem = f"is {value!r:.40}, which contradicts {metadata.prefix}{usual}"
                raise metadata.error(alias, problem)
            values[metadata.prefix + usual] = value
        return Metadata(metadata.source, values, metadata.prefix)

    def unexplained(self, metadata: Metadata) -> dict[str, Any]:
        """The unread keys that are not known to be harmless at their values."""
        return {
            key: value
            for key, value in metadata.unread().items()
            if not self._is_harmless(metadata, key, value)
        }

    def _is_harmless(self, metadata: Metadata, key: str, value: Any) -> bool:
        if any(fnmatchcase(key, pattern) for pattern in self.harmless):
            return True
        if key in self.repeats:
            return bool(value == metadata.get(self.repeats[key]))
        per_layer = value if isinstance(value, list) else [value]
        return key in self.neutral and all(each in self.neutral[key] for each in per_layer)


def unsupported_key(metadata: Metadata, key: str, value: Any) -> ModelError:
    return metadata.error(
        key[:80],
        f"is {value!r:.40}. Stretto does not implement this key for this architecture, "
        "and ignoring it could change the model's answers",
    )


GGUF_KEYS = KnownKeys(
    harmless=(
        # Other parts of Stretto read these.
        "context_length",
        "pooling_type",
        # The tensors show these sizes, and which layers are of which kind.
        "vocab_size",
        "embedding_length_out",
        "embedding_length_per_layer_input",
        "expert_feed_forward_length",
        "expert_shared_count",
        "expert_shared_feed_forward_length",
        "leading_dense_block_count",
        "full_attention_interval",
        "attention.recurrent_layers",
        "attention.value_length_swa",
        "tensor_data_layout",
        # Each layer of the kind that these describe reads them, so the file has no such layer.
        "expert_count",
        "expert_used_count",
        "expert_group_count",
        "expert_group_used_count",
        "expert_gating_func",
        "expert_weights_norm",
        "expert_weights_scale",
        "moe_latent_size",
        "attention.q_lora_rank",
        "attention.layer_norm_epsilon",
        "attention.indexer.head_count",
        "attention.indexer.key_length",
        "attention.indexer.top_k",
        "ssm.conv_kernel",
        "ssm.group_count",
        "ssm.inner_size",
        "ssm.state_size",
        "ssm.time_step_rank",
        # These apply only beside YaRN or a temperature scale, and that feature is off.
        "attention.temperature_length",
        "rope.scaling.yarn_attn_factor",
        "rope.scaling.yarn_beta_fast",
        "rope.scaling.yarn_beta_slow",
        "rope.scaling.yarn_ext_factor",
        "rope.scaling.yarn_log_multiplier",
        "rope.scaling.yarn_truncate",
        # This is a remark on the model's training, except in Granite, which reads it.
        "rope.scaling.finetuned",
        # A vision tower reads M-RoPE's sections. In text they all have the same position.
        "mrope_sections",
        "rope.dimension_sections",
        "rope.mrope_interleaved",
        "rope.mrope_section",
        "rope.section_order",
        # These concern images, sound, or a head that is no part of the language model.
        "audio.*",
        "mm.*",
        "vision.*",
        "vision_*_token_id",
        "image_token_id",
        "image_token_index",
        "spatial_merge_size",
        "deepstack_mapping",
        "n_deepstack_layers",
        "classifier.*",
        "decision.*",
    ),
    neutral={
        "attention.clamp_kqv": (0,),
        "attention.max_alibi_bias": (0,),
        "attention.rope_pattern": (True,),
        "attention.scale": (0,),
        "attention.shared_kv_layers": (0,),
        "attention.sliding_window": (0,),
        "attention.temperature_scale": (0,),
        "attention.value_scale": (0, 1),
        "attn_logit_softcapping": (0,),
        "classifier_free_guidance": (0,),
        "embedding_scale": (0, 1),
        "final_logit_softcapping": (0,),
        "logit_scale": (0, 1),
        "residual_scale": (0, 1),
        "rope.scaling.alpha": (0,),
        "rope.scaling.mscale": (0, 1),
        "router_logit_softcapping": (0,),
        "ssm.v_head_reordered": (True,),
        "swiglu_clamp": (0,),
        "swiglu_clamp_exp": (0,),
        "swiglu_clamp_shexp": (0,),
        "use_parallel_residual": (False,),
    },
    repeats={
        "attention.key_length_swa": "attention.key_length",
        "rope.dimension_count_swa": "rope.dimension_count",
        "rope.freq_base_swa": "rope.freq_base",
    },
)

# These change the mathematics from outside the architecture's name: weights that are stored in a
# rotated basis, the parameters of an activation, and a variant of the DFlash drafter.
_FOREIGN_NAMESPACES = ("prism.", "xielu.", "lilicorr.")


def check_gguf_keys(metadata: Metadata, known: KnownKeys) -> None:
    """Refuse a file with a key that may matter and that building its graph did not read."""
    for key, value in metadata.values.items():
        if key.startswith(_FOREIGN_NAMESPACES):
            raise unsupported_key(Metadata(metadata.source, metadata.values), key, value)
    for key, value in known.unexplained(metadata).items():
        raise unsupported_key(metadata, key, value)
