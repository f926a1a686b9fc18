"""Everything that the engine runs on. It is replaced as a whole when a device is lost."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stretto.engine.prefix_cache import PrefixCache
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.program import Bursting, Program
from stretto.graph.step import Limits
from stretto.memory.pool import PagePool
from stretto.speculation.speculator import Speculator


@dataclass(frozen=True)
class ModelRunner:
    """A loaded program with its KV cache pools, prefix cache and speculator."""

    program: Program
    limits: Limits
    pools: Mapping[CacheKind, PagePool]
    prefix_cache: PrefixCache
    speculator: Speculator | None
    features: str | None  # the name of the program's output that a draft network reads
    unload: Callable[[], None]
    bursts: Bursting | None = None  # the program, if it may run several decode steps at once
    picture_cache_bytes: int = 0  # for the embeddings of recent pictures
