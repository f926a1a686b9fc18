"""The page tables of one sequence, and its side of prefix caching.

A page is what vLLM calls a block: the KV cache of `PAGE` consecutive positions. A sequence has one
page table (block table) for each kind of cache in the model. Its life is `reuse`, then `reserve`
and `advance` around each step, and at last `release`.

Prefix caching. A full page is published in its pool under a key that hashes every token up to the
page's end, the digests of the pictures among them, and the sequence's cache salt. Any sequence that
computes the same key can hold the page instead of computing it. Published pages are never written
again, so nothing is copied on write.

Checkpoints. A full cache can resume at any page boundary. The other kinds drop old pages, so they
resume only where the pages that the next row reads still exist. A checkpoint is a position from
which a later request is likely to resume. The pages that it needs stay cached longest.

Recurrent states cannot be cut back. Consecutive entries of their table name one record, which is
updated in place, until a checkpoint. There the record is published and the next one begins.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Mapping

from stretto.graph.cache_kinds import FULL, CacheKind
from stretto.graph.step import PAGE, Placeholder, pages_for, uncut_picture
from stretto.memory.pool import PagePool

NO_PAGE = -1  # stands in a page table for a page that no row will read again
_KEY_BYTES = 16
_NO_TOKEN = 2**32 - 1  # In what a key hashes, it stands before each picture's digest.


class Sequence:
    """The tokens of one request, and the pages that hold their cache."""

    def __init__(
        self,
        tokens: list[int],
        pools: Mapping[CacheKind, PagePool],
        *,
        shares: bool,
        pinned: int = 0,
        cache_salt: bytes = b"",
        pictures: tuple[Placeholder, ...] = (),
        adapter_scales: tuple[float, ...] = (),
    ) -> None:
        self.tokens = tokens  # the prompt, to which the owner appends each generated token
        self.num_computed_tokens = 0  # the leading tokens whose cache is in the pages
        self.tables: dict[CacheKind, list[int]] = {kind: [] for kind in pools}
        self.shares = shares  # whether it takes part in prefix caching
        self.pinned = pinned  # leading tokens that stay visible under `--fa-window`
        self.cache_salt = cache_salt  # Only sequences with equal salts share anything.
        self.pictures = pictures  # of the prompt, in order
        self.adapter_scales = adapter_scales  # The salt must differ where these do.
        self._pools = pools

        # The same prompt may come again, and then resumes before its last token. The next turn of
        # a chat may rewrite the prompt's last few tokens, and then resumes a page earlier.
        self._prompt_checkpoints = (
            _round_down_to_page(len(tokens) - 1),
            _round_down_to_page(len(tokens)) - PAGE,
        )
        self.fork = 0  # a checkpoint where another request with the same beginning diverges
        self._resumed_at = 0  # a checkpoint where this sequence last found its pages in the cache

        # The salt is the key of a keyed hash, not part of its input, so that no choice of salt and
        # tokens imitates another. It is hashed first because such a key has at most 64 bytes.
        self._hash_key = hashlib.blake2b(cache_salt).digest() if cache_salt else b""
        # What the rows compute depends on the pinned tokens, so their number begins every key.
        self._key_prefix = f"pinned {pinned}".encode() if pinned else b""
        self._page_keys: list[bytes] = []

    @property
    def pending(self) -> int:
        """The number of tokens that have yet to be computed. It is 1 during decode."""
        return len(self.tokens) - self.num_computed_tokens

    @property
    def rope_lag(self) -> int:
        """By how much the pictures that have been computed set back M-RoPE's positions."""
        return sum(each.rope_lag for each in self.pictures if each.end <= self.num_computed_tokens)

    @property
    def fewest_rows(self) -> int:
        """The fewest rows that its next span may have: 1, or a bidirectional picture's rest."""
        picture = uncut_picture(self.pictures, self.num_computed_tokens + 1)
        return picture.end - self.num_computed_tokens if picture else 1

    def whole_rows(self, rows: int) -> int:
        """The most rows, up to `rows`, that do not end within a bidirectional picture."""
        picture = uncut_picture(self.pictures, self.num_computed_tokens + rows)
        return max(picture.start - self.num_computed_tokens, 0) if picture else rows

    @property
    def _current_entry(self) -> int:
        """The table entry that the next row is written to."""
        return self.num_computed_tokens // PAGE

    # Keys

    def page_key(self, entry: int) -> bytes:
        """The key of a full page: the hash of the previous page's key and of its own tokens."""
        for index in range(len(self._page_keys), entry + 1):
            previous = self._page_keys[-1] if self._page_keys else self._key_prefix
            self._page_keys.append(self._hash(previous, index * PAGE, (index + 1) * PAGE))
        return self._page_keys[entry]

    def whole_prompt_key(self) -> bytes:
        """A key for exactly these tokens, those of an unfinished last page included."""
        return self._hash(self._key_prefix, 0, len(self.tokens))

    def _hash(self, prefix: bytes, start: int, end: int) -> bytes:
        content = prefix + array("I", self.tokens[start:end]).tobytes()
        for picture in self.pictures:
            if picture.overlaps(start, end):
                content += array("I", [_NO_TOKEN, picture.start]).tobytes() + picture.digest
        return hashlib.blake2b(content, digest_size=_KEY_BYTES, key=self._hash_key).digest()

    def _shareable_entries(self) -> range:
        """The entries still to be computed that the cache could supply.

        The page of the last token is not among them, since that token must run to give logits.
        """
        end = (len(self.tokens) - 1) // PAGE if self.shares else 0
        return range(self._current_entry, end)

    def keys_within(self, rows: int) -> list[bytes]:
        """The keys of the shareable pages that the next `rows` rows write to."""
        shareable = self._shareable_entries()
        end = min(shareable.stop, pages_for(self.num_computed_tokens + rows))
        return [self.page_key(entry) for entry in range(shareable.start, end)]

    def common_length(self, other: "Sequence") -> int:
        """The number of leading tokens, in whole pages, that the two sequences can share."""
        end = min(self._shareable_entries().stop, other._shareable_entries().stop)
        for entry in range(self._current_entry, end):
            if self.page_key(entry) != other.page_key(entry):
                return entry * PAGE
        return end * PAGE

    # Checkpoints

    @property
    def _checkpoints(self) -> tuple[int, ...]:
        return (*self._prompt_checkpoints, self.fork, self._resumed_at)

    def checkpoint_needs(self, kind: CacheKind, entry: int) -> bool:
        """Whether a request that resumes from one of the checkpoints reads that entry."""
        return any(
            entry in kind.visible_entries(position, position // PAGE)
            for position in self._checkpoints
        )

    # Reusing cached pages

    def find_cached_prefix(self, is_cached: Callable[[CacheKind, bytes], bool]) -> int:
        """The furthest entry at which the sequence could resume, or 0 if it can skip nothing.

        It can resume at an entry if, for every kind, all pages that the entry's rows read are
        cached. Where the full cache's pages end, an earlier request diverged from this one. That
        position becomes the `fork` checkpoint.
        """
        shareable = self._shareable_entries()
        if 0 in shareable:
            for kind in self._pools:
                if kind.keeps_first_page and not is_cached(kind, self.page_key(0)):
                    return 0

        resume_entry = 0
        last_missing = dict.fromkeys(self._pools, -1)
        for entry in shareable:
            for kind in self._pools:
                if not is_cached(kind, self.page_key(entry)):
                    last_missing[kind] = entry
            if last_missing.get(FULL) == entry:  # Every later row would read the missing page.
                if entry * PAGE > self.num_computed_tokens:
                    self.fork = max(self.fork, entry * PAGE)
                break
            position = (entry + 1) * PAGE
            if all(missing < kind.first_entry(position) for kind, missing in last_missing.items()):
                resume_entry = entry + 1
        return resume_entry

    def reuse(self) -> int:
        """Skip ahead over pages that the pools have cached, and return the tokens skipped."""
        resume_entry = self.find_cached_prefix(
            lambda kind, key: self._pools[kind].find(key) is not None
        )
        if not resume_entry:
            return 0
        for kind in self._pools:
            self._adopt_cached_pages(kind, resume_entry)
        self._resumed_at = resume_entry * PAGE
        skipped = self._resumed_at - self.num_computed_tokens
        self.num_computed_tokens = self._resumed_at
        return skipped

    def _adopt_cached_pages(self, kind: CacheKind, resume_entry: int) -> None:
        """Fill a page table up to `resume_entry` with the cached pages that later rows read."""
        pool = self._pools[kind]
        table = self.tables[kind]
        first = self._current_entry
        adopted: dict[int, int] = {}
        for entry in kind.visible_entries(resume_entry * PAGE, resume_entry):
            page = pool.find(self.page_key(entry)) if entry >= first else None
            if page is not None:
                pool.hold(page)
                adopted[entry] = page
        self._release_entries(kind, range(first, len(table)))
        table[first:] = [adopted.get(entry, NO_PAGE) for entry in range(first, resume_entry)]
        self._release_entries(kind, kind.expired_entries(0, resume_entry * PAGE))

    # Allocating and releasing pages

    def missing_entries(self, kind: CacheKind) -> int:
        """How many more entries a page table needs for all the tokens that there are so far."""
        return pages_for(len(self.tokens)) - len(self.tables[kind])

    def _needs_new_page(self, kind: CacheKind, rows: int) -> list[bool]:
        """For each entry that `rows` more rows add to a table, whether it needs its own page.

        The other entries repeat the page before them, which is then updated in place.
        """
        end = self.num_computed_tokens + rows
        starts = range(len(self.tables[kind]) * PAGE, end, PAGE)
        if not kind.updates_in_place:
            return [True for _ in starts]
        boundaries = {0}
        if self.shares:
            # The newest boundaries count as checkpoints: the answer may end, or be preempted, next.
            newest = (self.num_computed_tokens, _round_down_to_page(end))
            boundaries.update(self._checkpoints, newest)
        return [start in boundaries for start in starts]

    def reserve(self, rows: int) -> bool:
        """Allocate the pages for the next `rows` rows. If any pool has too few, allocate none."""
        needs = {kind: self._needs_new_page(kind, rows) for kind in self._pools}
        if any(sum(needs[kind]) > pool.available for kind, pool in self._pools.items()):
            return False
        for kind, pool in self._pools.items():
            table = self.tables[kind]
            for needs_new_page in needs[kind]:
                if needs_new_page:
                    table.append(pool.allocate())
                else:
                    table.append(table[-1])
                    pool.hold(table[-1])
        return True

    def finished_entries(self, kind: CacheKind, rows: int) -> list[int]:
        """The entries whose pages can be published once the next `rows` rows have run."""
        if not self.shares:
            return []
        table = self.tables[kind]
        finished = []
        for entry in range(self._current_entry, (self.num_computed_tokens + rows) // PAGE):
            is_updated_further = entry + 1 < len(table) and table[entry + 1] == table[entry]
            if not is_updated_further:
                finished.append(entry)
        return finished

    def advance(self, rows: int) -> None:
        """Record that `rows` rows have run: publish finished pages, and release expired ones."""
        start = self.num_computed_tokens
        for kind, pool in self._pools.items():
            for entry in self.finished_entries(kind, rows):
                pool.publish(self.tables[kind][entry], self.page_key(entry))
            self._release_entries(kind, kind.expired_entries(start, start + rows))
        self.num_computed_tokens += rows

    def release(self) -> None:
        """Release every page. The last goes first, so that a prefix outlives what follows it."""
        for kind, table in self.tables.items():
            self._release_entries(kind, reversed(range(len(table))), keep_cached=True)
            self._pools[kind].end_prefix()
            table.clear()
        self.num_computed_tokens = 0

    def move_to(self, pools: Mapping[CacheKind, PagePool]) -> None:
        """Start again in other pools, after the pages of the old ones have been lost."""
        self._pools = pools
        self.tables = {kind: [] for kind in pools}
        self.num_computed_tokens = 0

    def _release_entries(
        self, kind: CacheKind, entries: Iterable[int], *, keep_cached: bool = False
    ) -> None:
        """Release their pages. Those that no checkpoint needs are evicted first, unless kept."""
        table = self.tables[kind]
        pool = self._pools[kind]
        for entry in entries:
            page = table[entry]
            if page == NO_PAGE:
                continue
            is_useful = keep_cached or self.checkpoint_needs(kind, entry)
            pool.release(page, evict_first=not is_useful)
            if kind.updates_in_place and not is_useful:
                pool.evict(page)  # A record is large, and a newer one has replaced it.
            table[entry] = NO_PAGE


def _round_down_to_page(position: int) -> int:
    return position // PAGE * PAGE
