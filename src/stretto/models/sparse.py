"""The sizes that families with sparse attention and several residual streams share."""

from dataclasses import dataclass

from stretto.graph.ops import Op
from stretto.graph.sparse import Entries, TopKIndexer
from stretto.models.config import MAX_HEAD_SIZE, MAX_HEADS
from stretto.models.module import Module

_MAX_GROUPS = 1 << 24  # A group's index travels as f32, which is exact up to here.
_MAX_STREAMS = 16
_MAX_COMPRESS_RATIO = 4096


def stream_count(module: Module) -> int:
    """How many residual streams the hyper-connections mix."""
    return module.metadata.integer("hyper_connection.count", most=_MAX_STREAMS)


def compress_ratios(module: Module) -> list[int]:
    """For each layer, how many positions one compressed entry sums up; 0 where it has none."""
    key = "attention.compress_ratios"
    layers = module.config.layers
    ratios = module.metadata.items(key, int)
    if len(ratios) < layers or not 0 <= min(ratios) <= max(ratios) <= _MAX_COMPRESS_RATIO:
        raise module.metadata.error(key, f"does not suit the {layers} layers")
    return ratios


@dataclass(frozen=True)
class Indexer:
    """The sizes of the small attention that picks the entries for the real one."""

    heads: int
    head_size: int
    top_k: int

    @staticmethod
    def read(layer: Module) -> "Indexer":
        keys = layer.metadata.under("attention.indexer")
        rotary_size = layer.config.rotary_size
        return Indexer(
            heads=keys.integer("head_count", most=MAX_HEADS),
            head_size=keys.integer("key_length", least=rotary_size, most=MAX_HEAD_SIZE),
            top_k=keys.integer("top_k"),
        )

    def select(
        self, layer: Module, queries: Op, keys: Entries, head_weights: Op | None = None
    ) -> TopKIndexer:
        """The op that picks, for each row, the `top_k` entries whose keys score highest."""
        groups = layer.config.context // keys.period
        if groups > _MAX_GROUPS:
            problem = "is too small for so long a context; choose a smaller --ctx-size"
            raise layer.metadata.error("attention.compress_ratios", problem)
        return TopKIndexer(queries, keys, min(self.top_k, groups + 1), head_weights)
