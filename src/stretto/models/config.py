"""A model's sizes, read from its metadata."""

from dataclasses import dataclass, replace
from typing import Any

from stretto.formats.metadata import Metadata
from stretto.graph.experts import ExpertPruning
from stretto.graph.step import Window

# A file may list these layer by layer, with 0 for a layer that has no such part.
_BY_LAYER = ("head_count", "head_count_kv", "feed_forward_length", "expert_used_count")


@dataclass(frozen=True)
class Config:
    listed: Metadata  # under the architecture's name, as the file has it
    meta: Metadata  # the same with one value for each size: a layer's own, or else the largest
    context: int  # that the user asked for
    pruning: ExpertPruning
    layers: int  # without those of a drafter that the file carries
    hidden_size: int
    intermediate_size: int  # of the feed-forward network
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    rotated: int  # values of a head that RoPE turns
    epsilon: float

    @staticmethod
    def read(
        listed: Metadata, context: int, pruning: ExpertPruning, layer: int | None = None
    ) -> "Config":
        blocks = listed.integer("block_count", most=1024)
        sizes = {}
        for key, values in listed.values.items():
            if key.startswith(listed.prefix) and key.endswith(_BY_LAYER) and type(values) is list:
                name = key.removeprefix(listed.prefix)
                if len(listed.items(name, int)) != blocks:
                    raise listed.error(name, f"does not cover the {blocks} layers")
                sizes[key] = (0 if layer is None else values[layer]) or max(values)
        meta = replace(listed, values={**listed.values, **sizes})
        width, attention = meta.integer("embedding_length"), meta.under("attention")
        heads = attention.integer("head_count", most=1024)
        kv_heads = attention.integer("head_count_kv", heads)
        key_size = attention.integer("key_length", width // heads, most=4096)
        rotated = meta.integer("rope.dimension_count", key_size)
        if heads % kv_heads:
            raise attention.error("head_count_kv", f"does not divide the {heads} heads")
        if not 0 < key_size <= 4096:
            raise attention.error("key_length", f"is {key_size}")
        if not attention.flag("causal", True):
            raise attention.error("causal", "is false: this model does not generate text")
        has_rms = "layer_norm_rms_epsilon" in attention or "layer_norm_epsilon" not in attention
        return Config(
            listed=listed,
            meta=meta,
            context=context,
            pruning=pruning,
            layers=blocks - meta.integer("nextn_predict_layers", 0, least=0, most=blocks) % blocks,
            hidden_size=width,
            intermediate_size=meta.integer(
                "feed_forward_length", 0 if "expert_count" in meta else None, least=0
            ),
            heads=heads,
            kv_heads=kv_heads,
            key_size=key_size,
            value_size=attention.integer("value_length", width // heads, most=4096),
            rotated=rotated,
            epsilon=attention.number(f"layer_norm{'_rms' * has_rms}_epsilon", least=0),
        )

    def of_layer(self, layer: int) -> "Config":
        return Config.read(self.listed, self.context, self.pruning, layer)

    def with_keys(self, changes: dict[str, Any]) -> "Config":
        values = {**self.listed.values, **{self.listed.prefix + k: v for k, v in changes.items()}}
        return Config.read(replace(self.listed, values=values), self.context, self.pruning)

    def windows(self, period: int = 0, first_full: int = -1) -> list[Window]:
        """Each layer's window. Unless the file says otherwise, each `period`-th layer has none."""
        attention, key = self.meta.under("attention"), "sliding_window_pattern"
        window = attention.integer("sliding_window", 0, least=0) or None
        if isinstance(attention.get(key), list):
            pattern = attention.get(key)
            if len(pattern) != self.layers:
                raise attention.error(key, f"does not cover the {self.layers} layers")
        else:
            period = attention.integer(key, period, least=0)
            pattern = [not period or (layer - first_full) % period for layer in range(self.layers)]
        return [window if windowed else None for windowed in pattern]
