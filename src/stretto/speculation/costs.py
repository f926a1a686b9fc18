"""A running estimate of how long a forward pass takes, by its number of rows."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from statistics import median_low
from typing import Protocol

_MAX_SAMPLES = 5  # kept for each row count; their median ignores a stray slow step
_MIN_SAMPLES = 2  # before a row count's cost is trusted

# The controller avoids a row count that measured slow, and so would never measure it again. Its
# cost therefore fades while it is unused, until it is tried once more. Ages are in steps. From
# the stale age on, a new sample also displaces the earlier ones.
_STALE_AGE = 48  # A retry loses about a third of a step, which is then under 1% of the time.
_DISCOUNT_PER_STEP = 0.004  # so that the row counts that lost most narrowly are retried first
_MAX_DISCOUNT = 0.2  # about the most by which a busy moment inflates a median
_MAX_AGE = 500  # The samples are then dropped, since the context has grown and changed the shape.
_FADING_PERIOD = 8  # While only the fading changes the shape, it is recomputed this rarely.

# The level moves by the ratio of measured to predicted time, raised to one of these powers. With an
# unchanged row count, a surprise must come from the machine. Otherwise the shape may be at fault.
_GAIN_SAME_ROWS = 0.5
_GAIN_OTHER_ROWS = 0.2
_MAX_SURPRISE = 2  # bounds that ratio in both directions, so one outlier moves the level little

_MIN_ROW_COST = 0.02  # assumed of each row beyond those measured, as a share of the smallest step
# That hope extends only to about this many times the most rows measured, and further rows count in
# full. Otherwise the first long draft could cost a CPU five steps.
_MAX_GROWTH = 2


class Costs(Protocol):
    def seconds(self, rows: int) -> float:
        """Predict the time that the decoding requests owe for so many rows in a step."""
        ...

    def discount(self, rows: int) -> float:
        """Return the share by which so many rows may be cheaper than when they were last timed."""
        ...


@dataclass(frozen=True)
class CostsBesidePrefill:
    """The costs of decode rows in a step that also has a chunk of a prompt.

    That step is bound by arithmetic, so no draft token is free: each delays every request by the
    time of one row. An accepted token saves its share of a later step that only decodes.
    """

    batch_size: int
    plain_seconds: float  # of a step in which the same requests only decode
    row_seconds: float

    def seconds(self, rows: int) -> float:
        return self.plain_seconds + (rows - self.batch_size) * self.row_seconds

    def discount(self, rows: int) -> float:
        return 0.0


class StepCosts:
    """Predicts the seconds of a step as `level * shape[rows]`.

    The level follows the machine's present speed, which drifts with load and context length. The
    shape holds what each row count costs relative to the others. It is a table and not a line,
    because kernels take rows in tiles, so the cost rises in leaps.
    """

    def __init__(self) -> None:
        self._level = 1.0
        self._steps = 0
        self._previous_rows = 0
        self._samples: dict[int, deque[float]] = {}  # seconds / level, by row count
        self._last_used: dict[int, int] = {}  # the step, by row count
        self._row_counts: list[int] = []  # those with samples, ascending
        self._shape: list[float] = []  # the relative cost of each of those

    def is_measured(self, rows: int) -> bool:
        return len(self._samples.get(rows, ())) >= _MIN_SAMPLES

    def record(self, rows: int, seconds: float) -> None:
        """Learn from one step.

        The shape learns only when the row count changes. That compares two row counts in
        neighbouring steps, which meet the same noise. Every step corrects the level.
        """
        is_measured = self.is_measured(rows)
        is_repeat = rows == self._previous_rows
        self._steps += 1
        samples = self._samples.setdefault(rows, deque(maxlen=_MAX_SAMPLES))
        relative = seconds / self._level
        surprise = relative / median_low(samples) if is_measured else 1.0

        while self._age(rows) > _STALE_AGE and len(samples) > 1:
            samples.popleft()
        if not (is_repeat and is_measured):
            samples.append(relative)

        surprise = min(max(surprise, 1 / _MAX_SURPRISE), _MAX_SURPRISE)
        self._level *= surprise ** (_GAIN_SAME_ROWS if is_repeat else _GAIN_OTHER_ROWS)
        self._previous_rows = rows
        self._last_used[rows] = self._steps
        if not (is_repeat and is_measured) or self._steps % _FADING_PERIOD == 0:
            self._update_shape()

    def _age(self, rows: int) -> int:
        return self._steps - self._last_used.get(rows, 0)

    def discount(self, rows: int) -> float:
        staleness = max(self._age(rows) - _STALE_AGE, 0)
        return min(staleness * _DISCOUNT_PER_STEP, _MAX_DISCOUNT)

    def _update_shape(self) -> None:
        for rows in [rows for rows in self._last_used if self._age(rows) > _MAX_AGE]:
            del self._samples[rows]
            del self._last_used[rows]
        self._row_counts = sorted(self._samples)
        shape = [median_low(self._samples[rows]) for rows in self._row_counts]
        for i in reversed(range(len(shape) - 1)):  # Fewer rows never take longer.
            shape[i] = min(shape[i], shape[i + 1])
        for i in range(1, len(shape)):
            discount = self.discount(self._row_counts[i])
            shape[i] = max(shape[i] * (1 - discount), shape[i - 1])
        self._shape = shape

    def seconds(self, rows: int) -> float:
        """Predict a step's time. An unmeasured row count gets a low figure, to get it tried."""
        counts = self._row_counts
        shape = self._shape
        if not counts:
            return 0.0
        above = bisect_left(counts, rows)
        if above < len(counts):
            # The next larger count's cost for each row, but no less than the next smaller count.
            pro_rata = shape[above] * rows / counts[above]
            return self._level * max(pro_rata, shape[above - 1] if above else 0)
        slope = (shape[-1] - shape[0]) / max(counts[-1] - counts[0], 1)
        row_cost = max(slope, _MIN_ROW_COST * shape[0])
        hopeful_rows = min(rows, _MAX_GROWTH * (counts[-1] + 1))
        hopeful = shape[-1] + (hopeful_rows - counts[-1]) * row_cost
        return self._level * hopeful * rows / hopeful_rows
