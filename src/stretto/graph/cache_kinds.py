"""The kinds of cache that layers keep: full, sliding-window, recurrent state and f16 tail.

Layers of one kind share page numbers, like a KV cache group in vLLM. Each kind has one pool of
pages, and each sequence has one page table (vLLM's block table) for each kind. Entry `n` of a table
belongs to positions `n * PAGE` to `(n + 1) * PAGE - 1`.

A kind knows which entries a row reads, how large its pool must be, how many sequences the pool
admits, and which of its pages are worth saving to disk.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from stretto.graph.step import PAGE, Span, Window, first_visible, pages_for


@dataclass(frozen=True)
class Workload:
    """What a pool of pages must have room for."""

    context: int  # tokens, which all running sequences share
    rows: int  # in one step
    sequences: int  # that run at the same time
    checkpoints: int = 0  # positions of finished sequences from which a later request can resume


@dataclass(frozen=True)
class PoolDemand:
    """The state of a pool, and what a set of sequences would ask of it."""

    pool_size: int
    available_pages: int
    sequences: int
    missing_entries: int  # that their page tables need for the tokens that they already have


class CacheKind(ABC):
    """One kind of cache.

    Kinds are dictionary keys in every step. Equal kinds are therefore one object, even after
    unpickling, and are hashed and compared by identity.
    """

    # Whether rows read the first page of their sequence, however far behind it lies.
    keeps_first_page: ClassVar[bool] = False
    # Whether rows overwrite what earlier rows left, so that a page cannot be cut back.
    updates_in_place: ClassVar[bool] = False
    # Whether every full page goes to disk. Otherwise only those that a checkpoint needs do.
    saves_every_page: ClassVar[bool] = True
    # How far a draft tree may extend past the committed tokens, or None for any distance.
    max_tree_depth: ClassVar[int | None] = None

    _instances: ClassVar[dict[tuple[Any, ...], Any]] = {}
    _arguments: tuple[int, ...]

    def __new__(cls, *arguments: int) -> Self:
        created = super().__new__(cls)
        created._arguments = arguments
        instance: Self = cls._instances.setdefault((cls, *arguments), created)
        return instance

    def __reduce__(self) -> tuple[type[Self], tuple[int, ...]]:
        return type(self), self._arguments

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self._arguments))})"

    @property
    @abstractmethod
    def file_tag(self) -> str:
        """What tells this kind's saved pages from others'. It is part of the format on disk."""

    @abstractmethod
    def first_entry(self, position: int) -> int:
        """The oldest entry that a row at `position` reads, apart from a kept first page."""

    def visible_entries(self, position: int, end: int) -> Sequence[int]:
        """The entries below `end` that rows from `position` on may read."""
        entries = range(self.first_entry(position), end)
        if self.keeps_first_page and entries.start:
            return [0, *entries]
        return entries

    def expired_entries(self, before: int, after: int) -> range:
        """The entries that a row at position `before` reads, and none from `after` on does."""
        first = self.first_entry(before)
        if self.keeps_first_page:
            first = max(first, 1)
        return range(first, self.first_entry(after))

    @abstractmethod
    def pool_size(self, workload: Workload) -> int:
        """The number of pages that the pool needs."""

    @abstractmethod
    def max_cached_pages(self, affordable: int, checkpoints: int) -> int:
        """How many unused pages stay cached, if the memory budget pays for `affordable` of them."""

    def admits(self, demand: PoolDemand) -> bool:
        """Whether the sequences can run together. Most pools are sized so that they always can."""
        return True


class FullCache(CacheKind):
    """The KV cache of layers that attend to every earlier position."""

    file_tag = "0"

    def first_entry(self, position: int) -> int:
        return 0

    def pool_size(self, workload: Workload) -> int:
        return pages_for(workload.context)

    def max_cached_pages(self, affordable: int, checkpoints: int) -> int:
        return affordable

    def admits(self, demand: PoolDemand) -> bool:
        """Each sequence needs room for its tokens so far, and one page to grow into."""
        return demand.missing_entries + demand.sequences <= demand.available_pages


class WindowedCache(CacheKind):
    """The KV cache of sliding-window layers. A page is released when it leaves the window."""

    def __init__(self, window: int, /) -> None:
        self.window = window  # the positions that a row sees, its own included

    @property
    def file_tag(self) -> str:
        return str(self.window)

    def first_entry(self, position: int) -> int:
        return first_visible(position, self.window) // PAGE

    def pool_size(self, workload: Workload) -> int:
        # Neither end of a window need lie on a page boundary.
        pages_per_window = pages_for(self.window) + 2
        windows = workload.sequences + workload.checkpoints
        needed = windows * pages_per_window + pages_for(workload.rows)
        return min(needed, pages_for(workload.context))

    def max_cached_pages(self, affordable: int, checkpoints: int) -> int:
        return affordable if checkpoints else 0


class RecurrentState(CacheKind):
    """The states of recurrent layers. A page is a record of them after the page's newest row.

    Consecutive entries of a page table may name one record, which rows then update in place.
    """

    file_tag = "-1"
    updates_in_place = True
    saves_every_page = False

    # A sequence holds its current record, its newest checkpoint, and the record to come.
    RECORDS_PER_SEQUENCE = 3
    # During one step, a sequence may hold two records, and one more for each new checkpoint.
    MIN_RECORDS = 8

    def first_entry(self, position: int) -> int:
        return max(0, position // PAGE - 1)

    def pool_size(self, workload: Workload) -> int:
        records = self.RECORDS_PER_SEQUENCE * (workload.sequences + workload.checkpoints)
        return max(records, self.MIN_RECORDS)

    def max_cached_pages(self, affordable: int, checkpoints: int) -> int:
        return min(affordable, self.RECORDS_PER_SEQUENCE * checkpoints)

    def max_sequences(self, pool_size: int) -> int:
        """How many sequences can run at once on a pool of that many records."""
        return pool_size // self.RECORDS_PER_SEQUENCE

    def admits(self, demand: PoolDemand) -> bool:
        return demand.sequences <= self.max_sequences(demand.pool_size)

    def records(self, span: Span, position: int) -> tuple[int | None, int]:
        """The records that a row at `position` reads and writes. Position 0 reads none."""
        table = span.pages[self]
        previous = table[(position - 1) // PAGE] if position else None
        return previous, table[position // PAGE]


class F16Tail(CacheKind):
    """The pages that layers with a quantised KV cache keep as f16, beside their quantised pages.

    A row reads its own page, the two before it and the sequence's first page as f16. It reads every
    other page in quantised form.
    """

    POSITIONS = 2 * PAGE  # before a row, that it always reads as f16
    # A sequence holds the four pages that a row reads, and one to grow into.
    PAGES_PER_SEQUENCE = 5
    # Checkpoints get at most one f16 page for so many pages of context, lest they outweigh what
    # quantising saves.
    _CONTEXT_PER_CHECKPOINT_PAGE = 16

    file_tag = "-2"
    keeps_first_page = True
    saves_every_page = False
    max_tree_depth = POSITIONS  # A tree's rows are not quantised until they are committed.

    def first_entry(self, position: int) -> int:
        return max(0, position - self.POSITIONS) // PAGE

    def pool_size(self, workload: Workload) -> int:
        context_pages = pages_for(workload.context)
        running = workload.sequences * self.PAGES_PER_SEQUENCE + pages_for(workload.rows)
        cached = min(
            workload.checkpoints * self.PAGES_PER_SEQUENCE,
            context_pages // self._CONTEXT_PER_CHECKPOINT_PAGE,
        )
        return min(running + cached, context_pages)

    def max_cached_pages(self, affordable: int, checkpoints: int) -> int:
        return min(affordable, self.PAGES_PER_SEQUENCE * checkpoints)

    def filled_pages(self, span: Span, rows: int) -> list[tuple[int, int]]:
        """The f16 pages that the span's first `rows` rows fill, each with its table entry."""
        entries = range(span.start // PAGE, (span.start + rows) // PAGE)
        return [(span.pages[self][entry], entry) for entry in entries]


FULL = FullCache()
STATE = RecurrentState()
TAIL = F16Tail()


def attention_kind(window: Window) -> CacheKind:
    """The kind of cache that attention with this window keeps."""
    return FULL if window is None else WindowedCache(window)
