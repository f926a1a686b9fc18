"""Which of a layer's experts have a slot in the fast tier. The least used of late makes way."""

from collections.abc import Container, Iterable, Mapping, Sequence

HALF_LIFE = 16.0  # rows, after which a use counts half. Below 1, this is plain LRU.


class ExpertSlots:
    def __init__(self, slots: int, prior: Sequence[float], *, adapts: bool = True) -> None:
        """`prior` is each expert's expected uses in a row. Unless it adapts, that ranking stays."""
        self.slot_of: dict[int, int] = {}
        self._free, self._adapts = list(range(slots))[::-1], adapts
        # Old uses do not shrink; new ones weigh ever more. Use / weight is the uses in a row.
        self._use, self._weight = list(prior), 1.0

    def note(self, uses: Mapping[int, int], rows: int) -> None:
        """How often each expert was chosen in a step of `rows` rows."""
        if not self._adapts:
            return
        grown = self._weight * 2.0 ** min(rows / HALF_LIFE, 64)
        worth, self._weight = (grown - self._weight) / rows, grown
        for expert, count in uses.items():
            self._use[expert] += count * worth
        if grown > 1e200:
            self._use, self._weight = [use / grown for use in self._use], 1.0

    def ranked(self, experts: Iterable[int]) -> list[int]:
        """The least used first."""
        return sorted(experts, key=self._use.__getitem__)

    def admit(self, experts: Sequence[int], busy: Container[int] = ()) -> list[int]:
        """Give slots to as many of these as there are slots that no busy expert has."""
        if (lacking := len(experts) - len(self._free)) > 0:
            for victim in self.ranked(e for e in self.slot_of if e not in busy)[:lacking]:
                self.drop(victim)
        admitted = list(experts[: len(self._free)])
        for expert in admitted:
            self.slot_of[expert] = self._free.pop()
        return admitted

    def drop(self, expert: int) -> None:
        self._free.append(self.slot_of.pop(expert))
