"""A model's sizes, read from its GGUF metadata."""

from dataclasses import dataclass
from typing import Any

from stretto.formats.metadata import Metadata
from stretto.graph.experts import ExpertPruning

MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_SIZE = 4096

# A file may list these layer by layer, with 0 for a layer that has no such part.
_PER_LAYER_KEYS = (
    "attention.head_count",
    "attention.head_count_kv",
    "expert_used_count",
    "feed_forward_length",
)


@dataclass(frozen=True)
class Config:
    """The sizes of a whole model or of one layer, and the metadata that they come from."""

    file_metadata: Metadata  # the keys under the architecture's name, as the file has them
    metadata: Metadata  # the same with one value for each size: the layer's own, or the largest
    context: int  # the context length that the user asked for
    pruning: ExpertPruning
    layers: int  # not counting the MTP blocks that the file carries
    hidden_size: int
    intermediate_size: int  # of the dense feed-forward network, or 0 if the file does not say
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    rotary_size: int  # how many of a head's values RoPE rotates
    norm_epsilon: float

    @staticmethod
    def read(
        file_metadata: Metadata, context: int, pruning: ExpertPruning, layer: int | None = None
    ) -> "Config":
        blocks = file_metadata.integer("block_count", most=MAX_LAYERS)
        metadata = file_metadata.with_values(_sizes_of_layer(file_metadata, blocks, layer))
        attention = metadata.under("attention")
        hidden_size = metadata.integer("embedding_length")
        heads = attention.integer("head_count", most=MAX_HEADS)
        kv_heads = attention.integer("head_count_kv", heads)
        key_size = attention.integer("key_length", hidden_size // heads, most=MAX_HEAD_SIZE)
        if heads % kv_heads:
            raise attention.error("head_count_kv", f"does not divide the {heads} heads")
        if not 0 < key_size <= MAX_HEAD_SIZE:
            raise attention.error("key_length", f"is {key_size}, outside 1 to {MAX_HEAD_SIZE}")
        if not attention.flag("causal", True):
            raise attention.error("causal", "is false, so this model does not generate text")

        epsilon_key = "layer_norm_rms_epsilon"
        if epsilon_key not in attention and "layer_norm_epsilon" in attention:
            epsilon_key = "layer_norm_epsilon"
        mtp_blocks = metadata.integer("nextn_predict_layers", 0, least=0, most=blocks)
        is_drafter = mtp_blocks == blocks  # Gemma 4's assistant counts all its layers there.
        default_intermediate_size = 0 if "expert_count" in metadata else None
        return Config(
            file_metadata=file_metadata,
            metadata=metadata,
            context=context,
            pruning=pruning,
            layers=blocks if is_drafter else blocks - mtp_blocks,
            hidden_size=hidden_size,
            intermediate_size=metadata.integer(
                "feed_forward_length", default_intermediate_size, least=0
            ),
            heads=heads,
            kv_heads=kv_heads,
            key_size=key_size,
            value_size=attention.integer("value_length", hidden_size // heads, most=MAX_HEAD_SIZE),
            rotary_size=metadata.integer("rope.dimension_count", key_size),
            norm_epsilon=attention.number(epsilon_key, least=0),
        )

    def of_layer(self, layer: int) -> "Config":
        return Config.read(self.file_metadata, self.context, self.pruning, layer)

    def with_keys(self, changes: dict[str, Any]) -> "Config":
        """The config that the file would have if these keys had these values."""
        return Config.read(self.file_metadata.with_values(changes), self.context, self.pruning)

    def layer_pattern(self, key: str, period: int, first_exception: int = -1) -> list[bool]:
        """Which layers have a feature. The key holds a list of flags, or a period.

        With a period, every layer has the feature except `first_exception` and each `period`-th
        layer from it. A period of 0 means that there is no exception.
        """
        listed = self.metadata.get(key)
        if isinstance(listed, list):
            if len(listed) != self.layers:
                raise self.metadata.error(key, f"does not cover the {self.layers} layers")
            return [bool(flag) for flag in listed]
        period = self.metadata.integer(key, period, least=0)
        if period == 0:
            return [True] * self.layers
        return [(layer - first_exception) % period != 0 for layer in range(self.layers)]

    def sliding_windows(self, period: int = 0, first_full: int = -1) -> list[int | None]:
        """Each layer's window, or None for full attention. The arguments are defaults."""
        window = self.metadata.integer("attention.sliding_window", 0, least=0) or None
        pattern = self.layer_pattern("attention.sliding_window_pattern", period, first_full)
        return [window if is_windowed else None for is_windowed in pattern]


def _sizes_of_layer(metadata: Metadata, blocks: int, layer: int | None) -> dict[str, int]:
    """One value for each size that the file lists by layer: the layer's own, or the largest."""
    sizes = {}
    for key in _PER_LAYER_KEYS:
        if not isinstance(metadata.get(key), list):
            continue
        listed = metadata.items(key, int)
        if len(listed) != blocks:
            raise metadata.error(key, f"does not cover the {blocks} layers")
        own = 0 if layer is None else listed[layer]
        sizes[key] = own or max(listed)
    return sizes
