"""The eviction policy of the expert cache: which of a layer's experts have a slot in fast memory.

It is LFU with exponential decay. The expert with the fewest recent uses is evicted first.
"""

from collections.abc import Container, Iterable, Mapping, Sequence

# After so many rows, a use counts half. Below 1, the policy is plain LRU.
HALF_LIFE = 16.0
# These two limits keep the weights well inside the range of a float.
_MAX_DOUBLINGS_PER_STEP = 64
_RESCALE_ABOVE = 1e200


class ExpertSlots:
    """The assignment of one layer's experts to a fixed number of slots."""

    def __init__(self, slots: int, prior: Sequence[float], *, adapts: bool = True) -> None:
        """`prior` is each expert's expected uses per row. Unless it `adapts`, that stays."""
        self.slot_of: dict[int, int] = {}
        self._free_slots = list(reversed(range(slots)))
        self._adapts = adapts
        # Rather than shrink all old uses at each step, each new use weighs more than the last.
        # An expert's score divided by the current weight is its recent uses per row.
        self._scores = list(prior)
        self._weight = 1.0

    def note(self, uses: Mapping[int, int], rows: int) -> None:
        """Record how often each expert was chosen in a step of `rows` rows."""
        if not self._adapts:
            return
        new_weight = self._weight * 2.0 ** min(rows / HALF_LIFE, _MAX_DOUBLINGS_PER_STEP)
        score_per_use = (new_weight - self._weight) / rows
        self._weight = new_weight
        for expert, count in uses.items():
            self._scores[expert] += count * score_per_use
        if new_weight > _RESCALE_ABOVE:
            self._scores = [score / new_weight for score in self._scores]
            self._weight = 1.0

    def ranked(self, experts: Iterable[int]) -> list[int]:
        """The experts in order of their recent use, the least used first."""
        return sorted(experts, key=self._scores.__getitem__)

    def admit(self, experts: Sequence[int], busy: Container[int] = ()) -> list[int]:
        """Give slots to as many of `experts` as fit, and return those. No busy one is evicted."""
        shortfall = len(experts) - len(self._free_slots)
        if shortfall > 0:
            evictable = (expert for expert in self.slot_of if expert not in busy)
            for victim in self.ranked(evictable)[:shortfall]:
                self.drop(victim)
        admitted = list(experts[: len(self._free_slots)])
        for expert in admitted:
            self.slot_of[expert] = self._free_slots.pop()
        return admitted

    def drop(self, expert: int) -> None:
        """Free the expert's slot."""
        self._free_slots.append(self.slot_of.pop(expert))
