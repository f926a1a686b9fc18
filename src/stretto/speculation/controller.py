"""How wide a step should be: the width that gives most tokens a second, by measured costs."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median_low

from stretto.speculation.tree import Draft, Node

_SAMPLES, _SETTLED = 5, 2
_LIFETIME = 500  # steps, after which a width that nobody has used is tried afresh
_FRESH = 48  # steps, after which a cost fades, and a new sample outweighs the earlier ones
_DOUBT_A_STEP, _MOST_DOUBT = 0.004, 0.2  # shares of a cost
_LEAST_SLOPE = 0.02  # the hope for a row that has not been measured, as a share of the step
_MARGIN = 1.02  # by which a draft must beat none
_LEAST_CHANCE = 0.04


class Costs:
    """Seconds for a step of so many rows: a level that follows the machine, times a shape."""

    def __init__(self) -> None:
        self._level, self._steps, self._previous = 1.0, 0, 0
        self._samples: dict[int, deque[float]] = {}
        self._seen: dict[int, int] = {}
        self._known: list[int] = []
        self._shape: list[float] = []

    def knows(self, rows: int) -> bool:
        return len(self._samples.get(rows, ())) >= _SETTLED

    def record(self, rows: int, seconds: float) -> None:
        """Two widths are compared only in neighbouring steps, which meet the same noise."""
        is_known, self._steps = self.knows(rows), self._steps + 1
        samples = self._samples.setdefault(rows, deque(maxlen=_SAMPLES))
        surprise = seconds / self._level / median_low(samples) if is_known else 1.0
        while self._steps - self._seen.get(rows, 0) > _FRESH and len(samples) > 1:
            samples.popleft()
        if rows != self._previous or not is_known:
            samples.append(seconds / self._level)
        self._level *= min(max(surprise, 0.5), 2) ** (0.5 if rows == self._previous else 0.2)
        self._previous, self._seen[rows] = rows, self._steps
        self._reshape()

    def _reshape(self) -> None:
        """A width that met a slow moment would never be chosen again, so its cost fades."""
        for stale in [n for n, step in self._seen.items() if self._steps - step > _LIFETIME]:
            del self._samples[stale], self._seen[stale]
        self._known = known = sorted(self._samples)
        self._shape = shape = [median_low(self._samples[n]) for n in known]
        for i in reversed(range(len(known) - 1)):  # Fewer rows never take longer.
            shape[i] = min(shape[i : i + 2])
        for i in range(1, len(known)):
            staleness = max(self._steps - self._seen[known[i]] - _FRESH, 0)
            doubt = min(staleness * _DOUBT_A_STEP, _MOST_DOUBT)
            shape[i] = max(shape[i] * (1 - doubt), shape[i - 1])

    def seconds(self, rows: int) -> float:
        """Hopeful where nothing has been measured, so that it will be."""
        known, shape = self._known, self._shape
        if not known:
            return 0.0
        right = bisect_left(known, rows)
        if right < len(known):
            return self._level * max(
                shape[right] * rows / known[right], shape[right - 1] if right else 0
            )
        slope = (shape[-1] - shape[0]) / max(known[-1] - known[0], 1)
        return self._level * (shape[-1] + (rows - known[-1]) * max(slope, _LEAST_SLOPE * shape[0]))


class Round:
    """The drafts of one step, while they grow. `room` is the most rows that they may add."""

    def __init__(self, drafts: list[Draft], rows: int, room: int, costs: Costs | None) -> None:
        """Without costs, every draft is run as far as its limits allow."""
        self.drafts, self._rows, self._room, self._costs = drafts, rows, room, costs
        self._all = drafts  # `drafts` are those that are to grow
        self.least = 0.0  # the chance below which no node can pay for its row
        if costs:
            plain = costs.seconds(rows)
            slopes = ((costs.seconds(rows + more) / plain - 1) / more for more in (1, 4))
            self.least = max(rows * min(slopes), _LEAST_CHANCE)
        self._started, self._seconds = time.perf_counter(), list[float]()

    @property
    def is_probe(self) -> bool:
        """A new answer may suit a drafter that the last one did not."""
        return self._rows == 1 and self.drafts[0].is_first

    def _ranked(self) -> list[tuple[float, Node, Draft]]:
        found = [(*each, draft) for draft in self._all for each in draft.best_first(self.least)]
        return sorted(found, key=lambda each: -each[0])[: self._room]

    def _best(self, chances: Sequence[float], more_seconds: float = 0) -> tuple[float, int]:
        """The most tokens a second, and how many of these nodes give them."""
        assert self._costs
        known = range(len(self._seconds), len(chances) + 1)
        self._seconds += [self._costs.seconds(self._rows + count) for count in known]
        spent, tokens = time.perf_counter() - self._started + more_seconds, float(self._rows)
        best = (_MARGIN * tokens / (spent + self._seconds[0]), 0)
        for count, chance in enumerate(chances, 1):
            tokens += chance
            best = max(best, (tokens / (spent + self._seconds[count]), count))
        return best

    def pays(self, steps: Iterable[tuple[list[float], float]]) -> bool:
        """Whether some first of a drafter's steps are worth their time: (new chances, seconds)."""
        if not self._costs:
            return True
        chances, spent = [chance for chance, _, _ in self._ranked()], 0.0
        without = self._best(chances)[0]
        for gains, seconds in steps:
            chances, spent = sorted(chances + gains, reverse=True)[: self._room], spent + seconds
            if self._best(chances, spent)[0] > without:
                return True
        return False

    def choose(self) -> dict[Draft, list[Node]]:
        ranked, chosen = self._ranked(), dict[Draft, list[Node]]()
        if self._costs and ranked:
            ranked = ranked[: self._best([chance for chance, _, _ in ranked])[1]]
        for _, node, draft in ranked:
            chosen.setdefault(draft, []).append(node)
        return chosen
