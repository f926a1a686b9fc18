"""Finds the sizes at which matmuls run fastest on this processor, by timing a few candidates.

It changes one choice at a time. A candidate alternates with the best so far, and replaces it only
if it gives the same bits, is clearly faster at one kind of step, and is clearly slower at none.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from stretto.backends.cpu.kernels.strips import OPERAND_REGISTERS
from stretto.base import machine
from stretto.base.errors import StrettoError
from stretto.base.tuning import Tuning, store_tuning
from stretto.bench.trials import DECODE, PREFILL, VERIFY, Trials, Workload
from stretto.jit.primitives import NO_CACHE
from stretto.jit.targets import Target, choose_target

_ROUNDS = 11
_MIN_WINS = 10  # By chance, one of two equal candidates wins as many in 6 of 1,000 comparisons.
_MIN_GAIN = 1.03  # of the medians
_MIN_CPU_SHARE = 0.85  # of its threads' time, below which a comparison measured other programs
_MAX_DISTURBED_COMPARISONS = 10
_TRIED_STREAMED_ROWS = 12  # Each further row has code of its own, which takes time to compile.
# Their tile registers have different shapes, and their codes are unpacked in different ways.
_CHECKED_FORMATS = ("Q8_0", "Q6_K", "Q3_K")


class BusyError(StrettoError):
    """Other programs are using the processor, so its speed cannot be measured."""


@dataclass(frozen=True)
class Finding:
    """How one candidate did."""

    choice: str  # a field of `Tuning`
    value: int
    speedups: dict[str, float]  # over the best so far, by the name of a workload
    is_chosen: bool


def candidates(target: Target) -> Iterator[tuple[str, int, tuple[Workload, ...]]]:
    """Each choice of a kernel with a value to try, and the workloads that it affects."""
    for streams in (2, 8, 1):
        yield "streams", streams, (DECODE,)
    for distance in (target.prefetch_distance // 2, target.prefetch_distance * 3):
        yield "prefetch_distance", distance, (DECODE,)
    for level in (2, NO_CACHE):
        yield "prefetch_level", level, (DECODE, VERIFY)
    tile = target.integer_tile
    most_rows = (target.registers - OPERAND_REGISTERS) * target.lanes // tile.columns
    for rows in (tile.rows - 1, tile.rows + 2, tile.rows * 2):
        if rows <= most_rows:
            yield "tile_rows", rows, (VERIFY, PREFILL)
    rows = min(most_rows, _TRIED_STREAMED_ROWS)
    if rows > target.integer_pass_rows:
        yield "streamed_rows", rows, (replace(VERIFY, name=f"{rows} rows", rows=rows),)


def thread_counts() -> list[int]:
    """Fewer threads may already fill the memory's bandwidth; hyperthreads may hide its latency."""
    default = machine.default_threads()
    counts = {default * 3 // 4, default // 2} if default >= 4 else set()
    return sorted((counts | {machine.max_threads()}) - {default}, reverse=True)


def tune(cpu_target: str, report: Callable[[Finding], None]) -> Tuning:
    """Measure the candidates for a value of --cpu-target, and store the choices."""
    with closing(Trials()) as trials:
        search = _Search(cpu_target, trials, report)
        for choice, value, workloads in candidates(choose_target(cpu_target, Tuning())):
            search.consider(choice, value, workloads)
        for threads in thread_counts():
            search.consider("threads", threads, (DECODE, PREFILL))
        # If the matrix unit ends this process, the other choices stand and it is not tried again.
        store_tuning(cpu_target, search.best)
        if search.has_right_matrix_unit():
            search.consider("uses_matrix_unit", True, (PREFILL,))
            store_tuning(cpu_target, search.best)
    return search.best


def is_clearly_faster(speedups: list[float]) -> bool:
    """Whether the speed-ups of alternated rounds are more than noise."""
    wins = sum(speedup > 1 for speedup in speedups)
    return wins >= _MIN_WINS and statistics.median(speedups) >= _MIN_GAIN


class _Search:
    def __init__(self, cpu_target: str, trials: Trials, report: Callable[[Finding], None]) -> None:
        self.best = Tuning()
        self._cpu_target = cpu_target
        self._trials = trials
        self._report = report
        self._disturbed_comparisons = 0

    def consider(self, choice: str, value: int, workloads: tuple[Workload, ...]) -> None:
        """Compare the best so far with the same but for one choice, and keep the better."""
        candidate = replace(self.best, **{choice: value})  # type: ignore[arg-type]
        speedups = {each.name: self._speedups(candidate, each) for each in workloads}
        is_chosen = (
            any(map(is_clearly_faster, speedups.values()))
            and all(statistics.median(each) > 1 / _MIN_GAIN for each in speedups.values())
            and all(self._has_same_bits(candidate, each) for each in workloads)
        )
        medians = {name: statistics.median(each) for name, each in speedups.items()}
        self._report(Finding(choice, value, medians, is_chosen))
        if is_chosen:
            self.best = candidate

    def has_right_matrix_unit(self) -> bool:
        """Whether there is a matrix unit to choose, and it gives the bits of the vector code."""
        candidate = replace(self.best, uses_matrix_unit=True)
        if self._setup(candidate) == self._setup(self.best):
            return False
        workloads = (replace(PREFILL, format=name, rows=45) for name in _CHECKED_FORMATS)
        return all(self._has_same_bits(candidate, each) for each in workloads)

    def _setup(self, tuning: Tuning) -> tuple[Target, int]:
        threads = tuning.threads or machine.default_threads()
        return choose_target(self._cpu_target, tuning), threads

    def _has_same_bits(self, candidate: Tuning, workload: Workload) -> bool:
        ours, theirs = (
            self._trials.result(workload, *self._setup(each)) for each in (self.best, candidate)
        )
        return np.array_equal(ours, theirs)

    def _speedups(self, candidate: Tuning, workload: Workload) -> list[float]:
        """The candidate's speed over that of the best so far, in each of the alternated rounds."""
        setups = [self._setup(each) for each in (self.best, candidate)]
        for setup in setups:
            self._seconds(workload, *setup)  # This compiles its kernel.
        while self._disturbed_comparisons <= _MAX_DISTURBED_COMPARISONS:
            # A running thread's time is counted only at the system's ticks, which can be as long as
            # a sample. So it is read once for all rounds.
            cpu_start = time.process_time()
            rounds = [[self._seconds(workload, *setup) for setup in setups] for _ in range(_ROUNDS)]
            cpu_seconds = time.process_time() - cpu_start
            thread_seconds = (np.array(rounds) * [threads for _, threads in setups]).sum()
            if cpu_seconds >= _MIN_CPU_SHARE * thread_seconds:
                return [best / other for best, other in rounds]
            self._disturbed_comparisons += 1
        raise BusyError("the processor is too busy to be tuned now")

    def _seconds(self, workload: Workload, target: Target, threads: int) -> float:
        """The time of one sample."""
        run = self._trials.prepare(workload, target, threads)
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
