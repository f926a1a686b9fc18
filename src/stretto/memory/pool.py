"""A pool of page numbers. Each page is free, held by sequences, or idle and findable by its key."""

import heapq


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size))  # a heap: reusing low pages keeps the rest untouched
        self._holders: dict[int, int] = {}
        self._idle: dict[int, None] = {}  # least recently used first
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

    def take(self) -> int:
        """A page to write to, which evicts the oldest idle one if none is free."""
        if self._free:
            page = heapq.heappop(self._free)
        else:
            page = next(iter(self._idle))
            del self._page_of[self._key_of.pop(page)]
        self.hold(page)
        return page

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

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            if page in self._key_of:
                self._idle[page] = None
            else:
                heapq.heappush(self._free, page)
