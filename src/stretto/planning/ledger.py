"""The ledger of the bytes that loaded models have reserved in each memory domain.

The system's figure for free memory is not enough for planning a second model, because the first
one's KV cache and workspace become resident only as they are used.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class MemoryLedger:
    """Reserved bytes by memory domain. It may be used from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reserved: Counter[str] = Counter()
        self._capacity: dict[str, int] = {}  # what was free when nothing was reserved

    def reserved(self, domain: str) -> int:
        with self._lock:
            return self._reserved[domain]

    def free(self, domain: str, measured: int) -> int:
        """The bytes that a new model may use, where the system reports `measured` bytes free.

        The resident part of a reservation is missing from `measured` already, so reservations are
        taken from what was free before them. `measured` still counts if others have taken memory.
        """
        with self._lock:
            if not self._reserved[domain]:
                return measured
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
