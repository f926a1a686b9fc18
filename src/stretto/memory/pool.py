"""The allocator of page numbers for one kind of cache, with its index of cached prefixes."""

import heapq
from collections import OrderedDict


class PagePool:
    """Page numbers below `size`, like vLLM's block pool. Each page is in one of three states.

    A free page holds nothing. A held page is in the page table of at least one sequence. An idle
    page is held by nobody, but has been published, so it can be found by its key until it is
    evicted. The least recently released idle page is evicted first.
    """

    def __init__(
        self, size: int, max_idle: int | None = None, max_prefixes: int | None = None
    ) -> None:
        """Idle pages are limited to `max_idle`, and to those of `max_prefixes` sequences."""
        self.size = size
        self._max_idle = max_idle
        self._max_prefixes = max_prefixes
        # A heap. Reusing the lowest pages first leaves the memory of the others untouched.
        self._free = list(range(size))
        self._ref_counts: dict[int, int] = {}
        # Each idle page with the number of the prefix that released it, in the order of eviction.
        self._idle: OrderedDict[int, int] = OrderedDict()
        self._current_prefix = 0
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        """The number of pages that sequences hold."""
        return len(self._ref_counts)

    @property
    def idle(self) -> int:
        """The number of pages that are cached and that no sequence holds."""
        return len(self._idle)

    @property
    def available(self) -> int:
        """The number of pages that `allocate` can still supply."""
        return len(self._free) + len(self._idle)

    @property
    def _has_too_many_idle(self) -> bool:
        return self._max_idle is not None and len(self._idle) > self._max_idle

    def allocate(self) -> int:
        """Hold a page to write to. An idle page is evicted if none is free or too many are idle."""
        if not self._free or self._has_too_many_idle:
            self._evict_next()
        page = heapq.heappop(self._free)
        self.hold(page)
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Let `find` return a full page, unless it knows the key. The page is not written again."""
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def find(self, key: bytes) -> int | None:
        """The page published under the key. Any `allocate` may evict it until it is held."""
        return self._page_by_key.get(key)

    def hold(self, page: int) -> None:
        """Add a reference to a page."""
        self._idle.pop(page, None)
        self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def release(self, page: int, *, evict_first: bool = False) -> None:
        """Drop a reference. After the last, a published page becomes idle and any other free."""
        self._ref_counts[page] -= 1
        if self._ref_counts[page]:
            return
        del self._ref_counts[page]
        if page in self._key_by_page:
            self._idle[page] = self._current_prefix
            self._idle.move_to_end(page, last=not evict_first)
        else:
            heapq.heappush(self._free, page)

    def evict(self, page: int) -> None:
        """Free the page at once if it is idle."""
        if page in self._idle:
            del self._idle[page]
            del self._page_by_key[self._key_by_page.pop(page)]
            heapq.heappush(self._free, page)

    def _evict_next(self) -> None:
        self.evict(next(iter(self._idle)))

    def end_prefix(self) -> None:
        """Count the pages released since the last call as one prefix, and enforce the limits."""
        self._current_prefix += 1
        while self._has_too_many_idle:
            self._evict_next()
        if self._max_prefixes is None:
            return
        newest_first = sorted(set(self._idle.values()), reverse=True)
        kept = set(newest_first[: self._max_prefixes])
        for page, prefix in list(self._idle.items()):
            if prefix not in kept:
                self.evict(page)
