"""Which weights a back end holds in memory, and how it reads the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stretto.formats.model_file import Tensor


@dataclass(frozen=True)
class Residency:
    """The planner's decision on where a program's weights live. The default holds them all."""

    # The expert cache.
    slots: int = 0  # experts of each layer that are held at a time; 0 holds all of them
    profile: Sequence[Sequence[float]] = ()  # for each layer, each expert's expected uses per row
    adapts: bool = True  # whether actual use changes the ranking that the profile gave
    upload_share: float = 0.17  # of the experts that a small step misses on a GPU

    # Embedding tables that stay in the model file, and are read a row at a time.
    lazy: frozenset[Tensor] = frozenset()
    announces_rows: bool = False  # whether the system is asked to prefetch a step's rows

    is_direct: bool = False  # whether reads bypass the system's page cache
    is_locked: bool = False  # whether the weights are locked against being swapped out
    gpu_layers: int = 0  # how many of the last layers go to the GPU; the output layer counts as one

    @property
    def holding_all(self) -> "Residency":
        """A copy without an expert cache: for a drafter, and for the RAM behind a GPU's slots."""
        return replace(self, slots=0, profile=())


RESIDENT = Residency()
