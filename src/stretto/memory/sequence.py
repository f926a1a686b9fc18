"""The pages of one sequence. A full page's key is a hash of every token up to its end.

Recurrent states cannot be cut back, so their table is special. Its entries name one record, which
is updated in place, until a checkpoint: there the record is published and the next one begins.
"""

import hashlib
from array import array
from collections.abc import Callable, Mapping

from stretto.graph.step import PAGE, STATE, TAIL, Window, first_visible, pages_for, visible_pages
from stretto.memory.pool import PagePool

GONE = -1  # in place of a page that has left its window
MOST_RECORDS = 8  # that one sequence holds during a step: two, and one for each new checkpoint


class Sequence:
    def __init__(
        self, tokens: list[int], pools: Mapping[Window, PagePool], *, shares: bool, pinned: int = 0
    ) -> None:
        self.tokens = tokens
        self.num_computed_tokens = 0  # leading tokens whose keys and values are in the pages
        self.tables: dict[Window, list[int]] = {window: [] for window in pools}
        self._pools, self.shares, self.pinned = pools, shares, pinned
        # Positions from which a later request is likely to go on: their windows are kept longest.
        self._checkpoints = {(len(tokens) - 1) // PAGE * PAGE, len(tokens) // PAGE * PAGE - PAGE}
        self.fork = 0  # another such position: where a request with the same beginning parts ways
        self._resumed = 0  # and another: up to where it last found its pages
        self._keys: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    def is_checkpoint(self, position: int) -> bool:
        return position in (*self._checkpoints, self.fork, self._resumed)

    def is_wanted_later(self, window: Window, place: int) -> bool:
        """Whether a request that goes on from a checkpoint reads that entry of a table."""
        ends = (*self._checkpoints, self.fork, self._resumed)
        return any(place in visible_pages(end, end // PAGE, window) for end in ends)

    def common_length(self, other: "Sequence") -> int:
        """Of the whole pages to come that the two have alike."""
        pages = range(
            self.num_computed_tokens // PAGE, min(self._shareable().stop, other._shareable().stop)
        )
        return PAGE * next((p for p in pages if self.key(p) != other.key(p)), pages.stop)

    def key(self, page: int) -> bytes:
        for number in range(len(self._keys), page + 1):
            content = array("I", self.tokens[number * PAGE : (number + 1) * PAGE]).tobytes()
            before = self._keys[-1] if self._keys else self._salt
            self._keys.append(hashlib.blake2b(before + content, digest_size=16).digest())
        return self._keys[page]

    def _shareable(self) -> range:
        """The pages to come that another sequence could supply. The last token must be run."""
        return range(
            self.num_computed_tokens // PAGE, (len(self.tokens) - 1) // PAGE if self.shares else 0
        )

    def keys_within(self, rows: int) -> list[bytes]:
        """The keys of the shareable pages that the next `rows` rows touch."""
        pages = self._shareable()
        return [
            self.key(page)
            for page in pages[: pages_for(self.num_computed_tokens + rows) - pages.start]
        ]

    def key_of_all(self) -> bytes:
        return hashlib.blake2b(
            self._salt + array("I", self.tokens).tobytes(), digest_size=16
        ).digest()

    @property
    def _salt(self) -> bytes:
        return f"pinned {self.pinned}".encode() if self.pinned else b""

    def reusable_pages(self, exists: Callable[[Window, bytes], bool]) -> int:
        """The furthest page from which it could go on with the pages that exist; 0 for none."""
        end, missing = 0, dict.fromkeys(self._pools, -1)
        if (
            TAIL in self._pools
            and self.num_computed_tokens < PAGE
            and self._shareable()
            and not exists(TAIL, self.key(0))
        ):
            return 0
        for page in self._shareable():
            missing |= {
                window: page for window in self._pools if not exists(window, self.key(page))
            }
            if missing.get(None) == page:
                if page * PAGE > self.num_computed_tokens:
                    self.fork = max(self.fork, page * PAGE)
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
            table, own = self.tables[window], self.num_computed_tokens // PAGE
            found = {
                n: pool.find(self.key(n))
                for n in visible_pages(end * PAGE, end, window)
                if n >= own
            }
            pages = {number: page for number, page in found.items() if page is not None}
            for page in pages.values():
                pool.hold(page)
            self._give_back(window, range(own, len(table)))
            table[own:] = [pages.get(number, GONE) for number in range(own, end)]
            self._give_back(window, _passed(0, end * PAGE, window))
        self._resumed = end * PAGE
        skipped, self.num_computed_tokens = end * PAGE - self.num_computed_tokens, end * PAGE
        return skipped

    def _entries(self, window: Window, rows: int) -> list[bool]:
        """For each entry that a table lacks, whether it needs a page of its own."""
        end = self.num_computed_tokens + rows
        starts = range(len(self.tables[window]) * PAGE, end, PAGE)
        if window != STATE:
            return [True] * len(starts)
        # The newest boundary is a checkpoint too: the answer may end, or be preempted, after it.
        newest = (self.num_computed_tokens, end // PAGE * PAGE)
        return [
            not at or (self.shares and (at in newest or self.is_checkpoint(at))) for at in starts
        ]

    def lacks(self, window: Window, rows: int) -> int:
        return sum(self._entries(window, rows))

    def reserve(self, rows: int) -> bool:
        """Take the pages for the next `rows` rows, unless a pool has too few."""
        entries = {window: self._entries(window, rows) for window in self._pools}
        if any(sum(entries[window]) > pool.available for window, pool in self._pools.items()):
            return False
        for window, pool in self._pools.items():
            table = self.tables[window]
            for is_own in entries[window]:
                table.append(pool.take() if is_own else table[-1])
                if not is_own:
                    pool.hold(table[-1])
        return True

    def filled(self, window: Window, rows: int) -> list[int]:
        """The entries whose pages the next `rows` rows leave final."""
        table, pages = (
            self.tables[window],
            range(self.num_computed_tokens // PAGE, (self.num_computed_tokens + rows) // PAGE),
        )
        return [
            page for page in pages if self.shares and table[page] not in table[page + 1 : page + 2]
        ]

    def advance(self, rows: int) -> None:
        """Those rows have been run: publish the pages they filled, and drop what left a window."""
        before = self.num_computed_tokens
        for window, pool in self._pools.items():
            for page in self.filled(window, rows):
                pool.publish(self.tables[window][page], self.key(page))
            self._give_back(window, _passed(before, before + rows, window))
        self.num_computed_tokens += rows

    def release(self) -> None:
        """Give back every page, last first, so that a prefix outlives what follows it."""
        for window, table in self.tables.items():
            self._give_back(window, range(len(table))[::-1], is_last=True)
            self._pools[window].end_prefix()
            table.clear()
        self.num_computed_tokens = 0

    def move_to(self, pools: Mapping[Window, PagePool]) -> None:
        """Start again in other pools."""
        self._pools, self.tables, self.num_computed_tokens = (
            pools,
            {window: [] for window in pools},
            0,
        )

    def _give_back(self, window: Window, places: range, *, is_last: bool = False) -> None:
        table, pool = self.tables[window], self._pools[window]
        for place in places:
            if table[place] != GONE:
                is_wanted = is_last or self.is_wanted_later(window, place)
                pool.release(table[place], likely_wanted=is_wanted)
                if window == STATE and not is_wanted:
                    pool.forget(table[place])  # A record is large, and a newer one has come.
                table[place] = GONE


def _first_page(position: int, window: Window) -> int:
    return first_visible(position, window) // PAGE


def _passed(before: int, after: int, window: Window) -> range:
    """The entries that leave the window between two positions."""
    return range(max(_first_page(before, window), int(window == TAIL)), _first_page(after, window))
