"""How much memory programs take, known before anything loads."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from stretto.graph.cache_kinds import CacheKind


@dataclass(frozen=True)
class Footprint:
    """Bytes. In RAM, cache, workspace and expert slots become resident only as they are used."""

    weights: int = 0
    cache: int = 0
    workspace: int = 0
    page_bytes: Mapping[CacheKind, int] = field(default_factory=dict)
    slot_bytes: int = 0  # of one expert in every layer; the slots are among the weights
    states: int = 0  # of the cache, the part that does not grow with the context
    largest: int = 0  # of a GPU's arrays

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.workspace

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.weights + other.weights,
            self.cache + other.cache,
            self.workspace + other.workspace,
            Counter(self.page_bytes) + Counter(other.page_bytes),
            self.slot_bytes + other.slot_bytes,
            self.states + other.states,
            max(self.largest, other.largest),
        )
