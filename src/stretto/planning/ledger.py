"""The ledger of the bytes that loaded models have reserved in each memory domain.

The system's figure for free memory is not enough for planning a second model, because the first
one's KV cache and workspace become resident only as they are used.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class MemoryLedger:
    """Reserved bytes by memory domain. It may be used from any thread."""

    def __init__(self, budgets: Mapping[str, int] | None = None) -> None:
        """`budgets` limits the bytes that all models together may reserve in some domains."""
        self._budgets = dict(budgets or {})
        self._lock = threading.Lock()
        self._reserved: Counter[str] = Counter()
        self._capacity: dict[str, int] = {}  # what was free when nothing was reserved
        self._assumed_free: dict[str, int] = {}  # in place of what the system reports

    def reserved(self, domain: str) -> int:
        with self._lock:
            return self._reserved[domain]

    @property
    def is_empty(self) -> bool:
        with self._lock:
            return not any(self._reserved.values())

    def emptied(self) -> "MemoryLedger":
        """A ledger for planning as if every model had been unloaded."""
        emptied = MemoryLedger(self._budgets)
        with self._lock:
            emptied._assumed_free = {domain: self._capacity[domain] for domain in +self._reserved}
        return emptied

    def free(self, domain: str, measured: int) -> int:
        """The bytes that a new model may use, where the system reports `measured` bytes free.

        The resident part of a reservation is missing from `measured` already, so reservations are
        taken from what was free before them. `measured` still counts if others have taken memory.
        """
        measured = self._assumed_free.get(domain, measured)
        with self._lock:
            if not self._reserved[domain]:
                return min(measured, self._budgets.get(domain, measured))
            unreserved = self._capacity[domain] - self._reserved[domain]
            return max(min(measured, unreserved), 0)

    @contextmanager
    def reserve(self, domain: str, size: int, free: int) -> Iterator[None]:
        """Hold `size` bytes until the context ends. `free` is what the plan found to be free."""
        with self._lock:
            if not self._reserved[domain]:
                self._capacity[domain] = free
            self._reserved[domain] += size
        try:
            yield
        finally:
            with self._lock:
                self._reserved[domain] -= size
