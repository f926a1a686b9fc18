"""How much memory programs take. It is known before anything is loaded."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from stretto.graph.cache_kinds import CacheKind


@dataclass(frozen=True)
class Footprint:
    """The bytes that one or more programs need.

    In RAM, the KV cache, the workspace and the expert slots become resident only as they are used.
    """

    weights: int = 0  # the expert slots included
    cache: int = 0  # the KV cache and the recurrent states
    workspace: int = 0  # activations and other scratch memory
    page_bytes: Mapping[CacheKind, int] = field(default_factory=dict)  # one page of each kind
    slot_bytes: int = 0  # one expert slot in every layer
    states: int = 0  # the recurrent states, which do not grow with the context
    largest_buffer: int = 0  # on a GPU, where a buffer's size is limited

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.workspace

    @property
    def kv_cache(self) -> int:
        """The part of the cache that grows with the context."""
        return self.cache - self.states

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            weights=self.weights + other.weights,
            cache=self.cache + other.cache,
            workspace=self.workspace + other.workspace,
            page_bytes=Counter(self.page_bytes) + Counter(other.page_bytes),
            slot_bytes=self.slot_bytes + other.slot_bytes,
            states=self.states + other.states,
            largest_buffer=max(self.largest_buffer, other.largest_buffer),
        )
