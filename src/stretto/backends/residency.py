"""Which weights a back end holds, and how it reads the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stretto.formats.model_file import Tensor


@dataclass(frozen=True)
class Residency:
    slots: int = 0  # experts of each layer that are held at a time; 0 for all
    profile: Sequence[Sequence[float]] = ()  # for each layer, each expert's uses in a row
    adapts: bool = True  # whether use changes the ranking that the profile gave
    lazy: frozenset[Tensor] = frozenset()  # look-up tables that stay in their file
    announces_rows: bool = False  # whether a step's rows of those are all asked for first
    is_direct: bool = False  # whether reads bypass the page cache
    is_locked: bool = False  # whether what is held is kept from being swapped out
    gpu_layers: int = 0  # the last ones, with the output layer as one; there `slots` apply
    upload_share: float = 0.17  # on a GPU, of the experts that a small step misses

    @property
    def holding_all(self) -> "Residency":
        """For a drafter, which must be quick, and for the RAM behind a GPU's slots."""
        return replace(self, slots=0, profile=())


RESIDENT = Residency()
