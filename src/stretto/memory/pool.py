"""A pool of page numbers. Each page is free, held by sequences, or idle and findable by its key."""

import heapq
from collections import OrderedDict


class PagePool:
    def __init__(
        self, size: int, most_idle: int | None = None, most_prefixes: int | None = None
    ) -> None:
        self.size, self._most_idle, self._most_prefixes = size, most_idle, most_prefixes
        self._free = list(range(size))  # a heap: reusing low pages keeps the rest untouched
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, int] = (
            OrderedDict()
        )  # next to go first; with its prefix's number
        self._prefix = 0
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def _has_too_many_idle(self) -> bool:
        return self._most_idle is not None and len(self._idle) > self._most_idle

    def take(self) -> int:
        """A page to write to. It evicts the oldest idle one if none is free or too many idle."""
        if not self._free or self._has_too_many_idle:
            self._evict()
        self.hold(page := heapq.heappop(self._free))
        return page

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        heapq.heappush(self._free, page)

    def publish(self, page: int, key: bytes) -> None:
        """Make a full page findable. Nobody writes to it from now on."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def find(self, key: bytes) -> int | None:
        """Until it is held, the page may be evicted by any `take`."""
        return self._page_of.get(key)

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, page: int, *, likely_wanted: bool = True) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._key_of:
            self._idle[page] = self._prefix
            self._idle.move_to_end(page, last=likely_wanted)
        else:
            heapq.heappush(self._free, page)

    def forget(self, page: int) -> None:
        """Free it now if it is idle."""
        if page in self._idle:
            self._idle.move_to_end(page, last=False)
            self._evict()

    def end_prefix(self) -> None:
        """The pages released since the last call are one prefix. Evict what exceeds the limits."""
        self._prefix += 1
        while self._has_too_many_idle:
            self._evict()
        if self._most_prefixes is not None:
            kept = set(sorted(set(self._idle.values()), reverse=True)[: self._most_prefixes])
            for page in [page for page, prefix in self._idle.items() if prefix not in kept]:
                self.forget(page)
