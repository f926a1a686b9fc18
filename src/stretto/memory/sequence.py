"""The pages of one sequence. A full page's key is a hash of every token up to its end.

Recurrent states cannot be cut back, so their table is special. Its entries name one record, which
is updated in place, until a checkpoint: there the record is published and the next one begins.
"""

import hashlib
from array import array
from collections.abc import Callable, Mapping

from stretto.graph.cache_kinds import (
    FULL,
    CacheKind,
)
from stretto.graph.step import PAGE, pages_for
from stretto.memory.pool import PagePool

GONE = -1  # in place of a page that has left its kind


class Sequence:
    def __init__(
        self,
        tokens: list[int],
        pools: Mapping[CacheKind, PagePool],
        *,
        shares: bool,
        pinned: int = 0,
    ) -> None:
        self.tokens = tokens
        self.num_computed_tokens = 0  # leading tokens whose keys and values are in the pages
        self.tables: dict[CacheKind, list[int]] = {kind: [] for kind in pools}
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

    def is_wanted_later(self, kind: CacheKind, place: int) -> bool:
        """Whether a request that goes on from a checkpoint reads that entry of a table."""
        ends = (*self._checkpoints, self.fork, self._resumed)
        return any(place in kind.visible_entries(end, end // PAGE) for end in ends)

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

    def reusable_pages(self, exists: Callable[[CacheKind, bytes], bool]) -> int:
        """The furthest page from which it could go on with the pages that exist; 0 for none."""
        end, missing = 0, dict.fromkeys(self._pools, -1)
        if (
            self.num_computed_tokens < PAGE
            and self._shareable()
            and any(kind.keeps_first_page and not exists(kind, self.key(0)) for kind in self._pools)
        ):
            return 0
        for page in self._shareable():
            missing |= {kind: page for kind in self._pools if not exists(kind, self.key(page))}
            if missing.get(FULL) == page:
                if page * PAGE > self.num_computed_tokens:
                    self.fork = max(self.fork, page * PAGE)
                break
            if all(last < w.first_entry((page + 1) * PAGE) for w, last in missing.items()):
                end = page + 1
        return end

    def reuse(self) -> int:
        """Skip ahead over pages that are already computed, and return the tokens skipped."""
        end = self.reusable_pages(lambda kind, key: self._pools[kind].find(key) is not None)
        if not end:
            return 0
        for kind, pool in self._pools.items():
            table, own = self.tables[kind], self.num_computed_tokens // PAGE
            found = {
                n: pool.find(self.key(n)) for n in kind.visible_entries(end * PAGE, end) if n >= own
            }
            pages = {number: page for number, page in found.items() if page is not None}
            for page in pages.values():
                pool.hold(page)
            self._give_back(kind, range(own, len(table)))
            table[own:] = [pages.get(number, GONE) for number in range(own, end)]
            self._give_back(kind, kind.expired_entries(0, end * PAGE))
        self._resumed = end * PAGE
        skipped, self.num_computed_tokens = end * PAGE - self.num_computed_tokens, end * PAGE
        return skipped

    def _entries(self, kind: CacheKind, rows: int) -> list[bool]:
        """For each entry that a table lacks, whether it needs a page of its own."""
        end = self.num_computed_tokens + rows
        starts = range(len(self.tables[kind]) * PAGE, end, PAGE)
        if not kind.updates_in_place:
            return [True] * len(starts)
        # The newest boundary is a checkpoint too: the answer may end, or be preempted, after it.
        newest = (self.num_computed_tokens, end // PAGE * PAGE)
        return [
            not at or (self.shares and (at in newest or self.is_checkpoint(at))) for at in starts
        ]

    def missing_entries(self, kind: CacheKind) -> int:
        return pages_for(len(self.tokens)) - len(self.tables[kind])

    def lacks(self, kind: CacheKind, rows: int) -> int:
        return sum(self._entries(kind, rows))

    def reserve(self, rows: int) -> bool:
        """Take the pages for the next `rows` rows, unless a pool has too few."""
        entries = {kind: self._entries(kind, rows) for kind in self._pools}
        if any(sum(entries[kind]) > pool.available for kind, pool in self._pools.items()):
            return False
        for kind, pool in self._pools.items():
            table = self.tables[kind]
            for is_own in entries[kind]:
                table.append(pool.take() if is_own else table[-1])
                if not is_own:
                    pool.hold(table[-1])
        return True

    def filled(self, kind: CacheKind, rows: int) -> list[int]:
        """The entries whose pages the next `rows` rows leave final."""
        table, pages = (
            self.tables[kind],
            range(self.num_computed_tokens // PAGE, (self.num_computed_tokens + rows) // PAGE),
        )
        return [
            page for page in pages if self.shares and table[page] not in table[page + 1 : page + 2]
        ]

    def advance(self, rows: int) -> None:
        """Those rows have been run: publish the pages they filled, and drop what left a kind."""
        before = self.num_computed_tokens
        for kind, pool in self._pools.items():
            for page in self.filled(kind, rows):
                pool.publish(self.tables[kind][page], self.key(page))
            self._give_back(kind, kind.expired_entries(before, before + rows))
        self.num_computed_tokens += rows

    def release(self) -> None:
        """Give back every page, last first, so that a prefix outlives what follows it."""
        for kind, table in self.tables.items():
            self._give_back(kind, range(len(table))[::-1], is_last=True)
            self._pools[kind].end_prefix()
            table.clear()
        self.num_computed_tokens = 0

    def move_to(self, pools: Mapping[CacheKind, PagePool]) -> None:
        """Start again in other pools."""
        self._pools, self.tables, self.num_computed_tokens = (
            pools,
            {kind: [] for kind in pools},
            0,
        )

    def _give_back(self, kind: CacheKind, places: range, *, is_last: bool = False) -> None:
        table, pool = self.tables[kind], self._pools[kind]
        for place in places:
            if table[place] != GONE:
                is_wanted = is_last or self.is_wanted_later(kind, place)
                pool.release(table[place], likely_wanted=is_wanted)
                if kind.updates_in_place and not is_wanted:
                    pool.forget(table[place])  # A record is large, and a newer one has come.
                table[place] = GONE
