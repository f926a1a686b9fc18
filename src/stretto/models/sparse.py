"""The sizes that families with sparse attention and several residual streams share."""

from dataclasses import dataclass

from stretto.graph.ops import Op
from stretto.graph.sparse import Entries, TopKIndexer
from stretto.models.config import Config

_MOST_GROUPS = 1 << 24  # an f32 holds each one's number


def streams(c: Config) -> int:
    return c.meta.integer("hyper_connection.count", most=16)


def ratios(c: Config) -> list[int]:
    """For each layer, the positions in a group; 0 where it has no groups."""
    listed = c.meta.items("attention.compress_ratios", int)
    if len(listed) < c.layers or not 0 <= min(listed) <= max(listed) <= 4096:
        raise c.meta.error("attention.compress_ratios", f"does not suit the {c.layers} layers")
    return listed


@dataclass(frozen=True)
class Indexer:
    heads: int
    size: int
    budget: int

    @staticmethod
    def read(c: Config) -> "Indexer":
        meta = c.meta.under("attention.indexer")
        size = meta.integer("key_length", least=c.rotated, most=4096)
        return Indexer(meta.integer("head_count", most=1024), size, meta.integer("top_k"))

    def choice(
        self, c: Config, queries: Op, keys: Entries, weights: Op | None = None
    ) -> TopKIndexer:
        groups = c.context // keys.period
        if groups > _MOST_GROUPS:
            raise c.meta.error("attention.compress_ratios", "is too small for so long a context")
        return TopKIndexer(queries, keys, min(self.budget, groups + 1), weights)
