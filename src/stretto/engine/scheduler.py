"""Which rows run next. It sees token counts and page numbers, never tensors."""

from collections import deque
from collections.abc import Mapping
from typing import Generic, Protocol, TypeVar

from stretto.graph.cache_kinds import CacheKind, PoolDemand
from stretto.graph.step import Limits
from stretto.memory.pool import PagePool
from stretto.memory.sequence import Sequence

# A prompt is read in chunks of this size while others stream, so that they never stall for long.
ROWS_BESIDE_DECODING = 96


class Work(Protocol):
    sequence: Sequence
    is_over: bool
    wants_all_logits: bool

    def reuse(self) -> None: ...


W = TypeVar("W", bound=Work)


class Scheduler(Generic[W]):
    def __init__(self, limits: Limits, pools: Mapping[CacheKind, PagePool], parallel: int) -> None:
        self._limits, self._pools, self._parallel = limits, pools, parallel
        self.waiting: deque[W] = deque()
        self.running: list[W] = []  # oldest first
        self.preemptions = 0

    def schedule(self) -> list[tuple[W, int]]:
        """Each work that takes part in the next step, and its rows, whose pages are reserved."""
        self._retire()
        self._admit()
        while True:
            plan = self._plan()
            if all(work.sequence.reserve(rows) for work, rows in plan):
                return plan
            # The youngest makes way. Its rows give the same bits when they are run again.
            victim = self.running.pop()
            self.preemptions += 1
            victim.sequence.release()
            self.waiting.appendleft(victim)

    def restart(self, limits: Limits, pools: Mapping[CacheKind, PagePool]) -> None:
        """All pages have been lost."""
        self._limits, self._pools = limits, pools
        self.running, self.waiting = [], deque([*self.running, *self.waiting])
        for work in self.waiting:
            work.sequence.move_to(pools)

    def _retire(self) -> None:
        for work in list(self.running):
            if work.is_over:  # Asked only once: another thread may cancel it at any moment.
                work.sequence.release()
                self.running.remove(work)
        self.waiting = deque(work for work in self.waiting if not work.is_over)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._parallel:
            work = self.waiting[0]
            work.reuse()
            if self.running and not self._fits([*self.running, work]):
                work.sequence.release()
                return
            self.running.append(self.waiting.popleft())

    def _fits(self, works: list[W]) -> bool:
        """Whether every pool admits these works together."""
        for kind, pool in self._pools.items():
            missing = sum(work.sequence.missing_entries(kind) for work in works)
            if not kind.admits(PoolDemand(pool.size, pool.available, len(works), missing)):
                return False
        return True

    def _plan(self) -> list[tuple[W, int]]:
        """Those with least to read go first: one row for each that decodes, then prompts."""
        rows_left, wanted_left = self._limits.rows, self._limits.logits_rows
        plan, claimed = [], dict[bytes, Sequence]()
        decoding = sum(work.sequence.pending == 1 for work in self.running)
        if decoding:
            rows_left = min(rows_left, decoding + ROWS_BESIDE_DECODING)
        for work in sorted(self.running, key=lambda work: work.sequence.pending):
            if work.sequence.pending > 1:
                work.reuse()
            rows = min(work.sequence.pending, rows_left)
            if work.wants_all_logits:
                rows = min(rows, wanted_left)
            keys = work.sequence.keys_within(rows)
            # If another computes its next page in this step, it reuses that page in the next.
            if keys and (leader := claimed.get(keys[0])):
                leader.fork = max(leader.fork, work.sequence.common_length(leader))
            elif rows and wanted_left:
                plan.append((work, rows))
                claimed |= dict.fromkeys(keys, work.sequence)
                rows_left -= rows
                wanted_left -= rows if work.wants_all_logits else 1
        return plan
