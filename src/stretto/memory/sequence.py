"""The pages of one sequence. A full page's key is a hash of every token up to its end."""

import hashlib
from array import array
from collections.abc import Callable, Mapping

from stretto.graph.step import PAGE, Window, first_visible, pages_for
from stretto.memory.pool import PagePool

GONE = -1  # in place of a page that has left its window


class Sequence:
    def __init__(
        self, tokens: list[int], pools: Mapping[Window, PagePool], *, shares: bool
    ) -> None:
        self.tokens = tokens
        self.stored = 0  # leading tokens whose keys and values are in the pages
        self.tables: dict[Window, list[int]] = {window: [] for window in pools}
        self._pools, self.shares = pools, shares
        # Positions from which a later request is likely to go on: their windows are kept longest.
        self._checkpoints = {(len(tokens) - 1) // PAGE * PAGE, len(tokens) // PAGE * PAGE - PAGE}
        self._keys: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.stored

    def key(self, page: int) -> bytes:
        for number in range(len(self._keys), page + 1):
            content = array("I", self.tokens[number * PAGE : (number + 1) * PAGE]).tobytes()
            before = self._keys[-1] if self._keys else b""
            self._keys.append(hashlib.blake2b(before + content, digest_size=16).digest())
        return self._keys[page]

    def _shareable(self) -> range:
        """The pages to come that another sequence could supply. The last token must be run."""
        return range(self.stored // PAGE, (len(self.tokens) - 1) // PAGE if self.shares else 0)

    def keys_within(self, rows: int) -> list[bytes]:
        """The keys of the shareable pages that the next `rows` rows touch."""
        pages = self._shareable()
        return [self.key(page) for page in pages[: pages_for(self.stored + rows) - pages.start]]

    def key_of_all(self) -> bytes:
        return hashlib.blake2b(array("I", self.tokens).tobytes(), digest_size=16).digest()

    def reusable_pages(self, exists: Callable[[Window, bytes], bool]) -> int:
        """The furthest page from which it could go on with the pages that exist; 0 for none."""
        end, missing = 0, dict.fromkeys(self._pools, -1)
        for page in self._shareable():
            missing |= {
                window: page for window in self._pools if not exists(window, self.key(page))
            }
            if missing.get(None) == page:
                self._checkpoints.add(page * PAGE)  # Two requests have parted ways here.
                break
            if all(last < _first_page((page + 1) * PAGE, w) for w, last in missing.items()):
                end = page + 1
        return end

    def reuse(self) -> int:
        """Skip ahead over pages that are already computed, and return the tokens skipped."""
        end = self.reusable_pages(lambda window, key: self._pools[window].find(key) is not None)
        if not end:
            return 0
        for window, pool in self._pools.items():
            table, first = self.tables[window], _first_page(end * PAGE, window)
            kept = max(first, self.stored // PAGE)
            found = [pool.find(self.key(page)) for page in range(kept, end)]
            pages = [page for page in found if page is not None]
            for page in pages:
                pool.hold(page)
            self._give_back(window, range(self.stored // PAGE, len(table)))
            table[self.stored // PAGE :] = [GONE] * (kept - self.stored // PAGE) + pages
            self._give_back(window, range(first))
        skipped, self.stored = end * PAGE - self.stored, end * PAGE
        return skipped

    def lacks(self, window: Window, rows: int) -> int:
        return max(0, pages_for(self.stored + rows) - len(self.tables[window]))

    def reserve(self, rows: int) -> bool:
        """Take the pages for the next `rows` rows, unless a pool has too few."""
        if any(self.lacks(window, rows) > pool.available for window, pool in self._pools.items()):
            return False
        for window, pool in self._pools.items():
            self.tables[window] += [pool.take() for _ in range(self.lacks(window, rows))]
        return True

    def advance(self, rows: int) -> None:
        """Those rows have been run: publish the pages they filled, and drop what left a window."""
        before, self.stored = self.stored, self.stored + rows
        for window, pool in self._pools.items():
            for page in range(before // PAGE, self.stored // PAGE if self.shares else 0):
                pool.publish(self.tables[window][page], self.key(page))
            self._give_back(
                window, range(_first_page(before, window), _first_page(self.stored, window))
            )

    def release(self) -> None:
        """Give back every page, last first, so that a prefix outlives what follows it."""
        for window, table in self.tables.items():
            self._give_back(window, range(len(table))[::-1], is_last=True)
            self._pools[window].end_prefix()
            table.clear()
        self.stored = 0

    def _give_back(self, window: Window, places: range, *, is_last: bool = False) -> None:
        table = self.tables[window]
        for place in places:
            if table[place] != GONE:
                seen_from = (
                    c for c in self._checkpoints if _first_page(c, window) <= place < c // PAGE
                )
                self._pools[window].release(table[place], likely_wanted=is_last or any(seen_from))
                table[place] = GONE


def _first_page(position: int, window: Window) -> int:
    return first_visible(position, window) // PAGE
