"""Continuous batching: which requests take part in the next step, and with how many rows.

A row is one token of one sequence. The scheduler sees token counts and page numbers, never
tensors. A page is vLLM's KV cache block, and a slot is a place among the running requests
(`--parallel`, vLLM's `max_num_seqs`). Before each step the scheduler does four things:

1. It retires the requests that have ended, and frees their pages.
2. It admits waiting requests while a slot and KV cache pages are free.
3. It deals out the step's rows: one to each request that decodes, and the rest to chunks of
   prompts (chunked prefill).
4. It reserves the pages for those rows. If they run out, it preempts the youngest request, which
   later resumes from the prefix cache or by recomputing, with the same bits either way.
"""

import logging
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from stretto.base.errors import DeviceError, StrettoError, as_stretto_error
from stretto.graph.cache_kinds import CacheKind, PoolDemand
from stretto.graph.step import Limits
from stretto.memory.pool import PagePool
from stretto.memory.sequence import Sequence

log = logging.getLogger(__name__)

# While any request decodes, a step has at most this many rows of prefill. Every stream waits for
# the whole step, so a larger chunk would stall them.
PREFILL_ROWS_BESIDE_DECODE = 96


@dataclass(frozen=True, eq=False)
class Group:
    """The requests that one call brought, such as its `n` choices. They count as one client."""

    size: int = 1


class Schedulable(Protocol):
    """What the scheduler needs of a request that is under way."""

    sequence: Sequence
    group: Group
    is_over: bool  # Another thread may set it at any moment, to cancel the request.
    wants_all_logits: bool  # for every row of its prompt, and not only for the last

    def reuse_prefix(self) -> None:
        """Skip the tokens whose pages are in the prefix cache."""

    def lacks_pictures(self, rows: int) -> bool:
        """Whether a picture among its next rows has yet to be encoded."""

    def fail(self, error: StrettoError) -> None:
        """End the request with this error."""


R = TypeVar("R", bound=Schedulable)


class Scheduler(Generic[R]):
    """Holds the waiting and running requests, and plans each step."""

    def __init__(self, limits: Limits, pools: Mapping[CacheKind, PagePool], slots: int) -> None:
        self._limits = limits
        self._pools = pools
        self._slots = slots  # the most requests that run together
        self.waiting: deque[R] = deque()
        self.running: list[R] = []  # oldest first
        self.preemptions = 0
        self.shares_processor = False  # whether another model's streams wait for each step too

    def schedule(self) -> list[tuple[R, int]]:
        """The requests of the next step, each with its number of rows. Their pages are reserved."""
        self._retire()
        self._admit()
        while True:
            plan = self._deal_rows()
            if all(request.sequence.reserve(rows) for request, rows in plan):
                return plan
            self._preempt(self.running[-1])

    def could_admit(self) -> bool:
        """Whether a waiting request could get a slot before the next step."""
        candidate = self._next_in_line()
        if candidate is None:
            return False
        return len(self.running) < self._slots or self._victim_for(candidate) is not None

    def restart(self, limits: Limits, pools: Mapping[CacheKind, PagePool]) -> None:
        """Start every request again in new pools, after a device has lost its pages."""
        self._limits = limits
        self._pools = pools
        self.waiting.extendleft(reversed(self.running))
        self.running = []
        for request in self.waiting:
            request.sequence.move_to(pools)

    def _retire(self) -> None:
        for request in list(self.running):
            if request.is_over:  # It is read only once, since it may change in between.
                self.running.remove(request)
                request.sequence.release()
        self.waiting = deque(request for request in self.waiting if not request.is_over)

    def _preempt(self, victim: R) -> None:
        """Free a request's slot and pages, and put it at the head of the queue."""
        self.running.remove(victim)
        victim.sequence.release()
        self.waiting.appendleft(victim)
        self.preemptions += 1

    # Admission

    def _admit(self) -> None:
        """Start waiting requests, if need be in place of those of a group that holds too many."""
        while self.could_admit():
            candidate = self._next_in_line()
            assert candidate is not None
            if not self._reuse_prefix(candidate):
                self.waiting.remove(candidate)
                candidate.sequence.release()
            elif len(self.running) < self._slots and self._has_pages_for(candidate):
                self._start(candidate)
            else:
                candidate.sequence.release()  # It holds no cached pages while it waits.
                victim = self._victim_for(candidate)
                if victim is None:
                    return  # Nobody passes the candidate, or a long prompt would never get in.
                self._preempt(victim)

    def _next_in_line(self) -> R | None:
        """The first waiting request among those whose group holds the fewest slots."""
        if not self.waiting:
            return None
        held = Counter(request.group for request in self.running)
        candidate = min(self.waiting, key=lambda request: held[request.group])
        # A group that needs several rounds anyway leaves one slot free for whoever comes next.
        is_large = candidate.group.size > self._slots
        if is_large and held[candidate.group] >= max(self._slots - 1, 1):
            return None
        return candidate

    def _victim_for(self, candidate: R) -> R | None:
        """The youngest request of a group that holds more than its share, if there is one."""
        held = Counter(request.group for request in self.running)
        youngest = max(reversed(self.running), key=lambda each: held[each.group], default=None)
        if youngest is None or held[youngest.group] < held[candidate.group] + 2:
            return None  # With a lead of one, the two groups would only trade places.
        return youngest

    def _has_pages_for(self, candidate: R) -> bool:
        """Whether every pool has room for the candidate beside those that run."""
        if not self.running:
            return True  # The pools are sized for one whole context.
        requests = [*self.running, candidate]
        for kind, pool in self._pools.items():
            missing = sum(request.sequence.missing_entries(kind) for request in requests)
            if not kind.admits(PoolDemand(pool.size, pool.available, len(requests), missing)):
                return False
        return True

    def _start(self, request: R) -> None:
        """Give the request a slot. The rest of its group goes to the back of the queue."""
        self.waiting.remove(request)
        self.running.append(request)
        if request.group.size > 1:
            self.waiting = deque(sorted(self.waiting, key=lambda each: each.group is request.group))

    def _reuse_prefix(self, request: R) -> bool:
        """Look the request up in the prefix cache. If that fails, only this request fails."""
        try:
            request.reuse_prefix()
        except DeviceError:
            raise  # The engine loads the model again, and then every request starts over.
        except Exception as error:
            log.debug("a request could not be admitted", exc_info=True)
            request.fail(as_stretto_error(error, "the request could not be admitted"))
            return False
        return True

    # Dealing out the rows of a step

    def _deal_rows(self) -> list[tuple[R, int]]:
        """Divide the step's two budgets, of rows and of rows with logits, among the requests.

        Requests with the fewest pending tokens go first: those that decode, then prompts. Short
        prompts would starve a long one, so half of the rows for prefill are held for the oldest
        prompt. A prompt waits until the pictures that a whole step of it would reach are encoded.
        """
        decoding = [request for request in self.running if request.sequence.pending == 1]
        prefilling = [request for request in self.running if request.sequence.pending > 1]
        # Pages may have been published since the last step.
        prefilling = [request for request in prefilling if self._reuse_prefix(request)]
        rows_left = self._limits.rows
        prefilling = [request for request in prefilling if not request.lacks_pictures(rows_left)]
        if decoding or self.shares_processor:
            rows_left = min(rows_left, len(decoding) + PREFILL_ROWS_BESIDE_DECODE)
        logits_left = self._limits.logits_rows
        oldest = prefilling[0] if prefilling else None
        held_rows = 0
        held_logits = 0
        if oldest is not None and rows_left > 1:
            half = max((rows_left - len(decoding)) // 2, 1)
            # A bidirectional picture is never cut, so it may make the step longer.
            fewest = oldest.sequence.fewest_rows
            rows_left = min(max(rows_left, len(decoding) + fewest), self._limits.rows)
            held_rows = min(oldest.sequence.pending, max(half, fewest))
            held_logits = min(logits_left - 1, 1)

        plan = []
        writers: dict[bytes, Sequence] = {}  # of the shareable pages that this step computes
        for request in sorted(decoding + prefilling, key=lambda each: each.sequence.pending):
            sequence = request.sequence
            if request is oldest:
                held_rows = 0
                held_logits = 0
            rows = min(sequence.pending, rows_left - held_rows)
            if request.wants_all_logits:
                rows = min(rows, logits_left - held_logits)
            rows = sequence.whole_rows(rows)
            page_keys = sequence.keys_within(rows)
            if page_keys and page_keys[0] in writers:
                # Another request computes its next page in this step. It waits, and reuses it.
                # Windowed and recurrent layers can resume only at a checkpoint, so the writer keeps
                # one where the two prompts diverge.
                writer = writers[page_keys[0]]
                writer.fork = max(writer.fork, sequence.common_length(writer))
            elif rows > 0 and logits_left > held_logits:
                plan.append((request, rows))
                writers |= dict.fromkeys(page_keys, sequence)
                rows_left -= rows
                logits_left -= rows if request.wants_all_logits else 1
        return plan
