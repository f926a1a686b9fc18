"""A step as kernels read it: flat arrays that are refilled before each run."""

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.kernels.attention import ROWS_PER_ITEM, SEGMENT, Item
from stretto.backends.cpu.kernels.sample import Field, mask_words
from stretto.graph.sampling import Draw
from stretto.graph.step import PAGE, Limits, Span, Step, Window, first_visible, pages_for
from stretto.jit import memory

# Partials beyond one for each row. They let a short span give each segment its own tile.
SPARE_PARTIALS = 256


def _counter() -> NDArray[np.int64]:
    return np.zeros(1, np.int64)


def scratch_pages(limits: Limits) -> int:
    """Pages behind the pool's own, in which a tree's branches are laid out by position."""
    return limits.branch_rows * (pages_for(limits.rows) + 1)


class CacheTables:
    """Where rows are stored and what they attend to, for the layers with one window."""

    def __init__(self, limits: Limits, window: Window) -> None:
        self._window, self._first_scratch = window, limits.pages[window]
        self.pages = self._first_scratch + scratch_pages(limits)
        self.partials = limits.rows + SPARE_PARTIALS
        self.slots = memory.allocate(limits.rows, np.int32)
        self.bounds = memory.allocate(limits.rows + 1, np.int32)  # of each row's partials
        self.items, self.item_count = (
            memory.allocate(self.partials * Item.SIZE, np.int32),
            _counter(),
        )
        self.tables = memory.allocate(limits.rows * pages_for(limits.context), np.int32)
        self.copies = memory.allocate(2 * PAGE * scratch_pages(limits), np.int32)
        self.copy_count = _counter()

    def fill(self, step: Step) -> None:
        self._items: list[int] = []
        self._tables: list[int] = []
        self._copies: list[int] = []
        self._bounds, self._spare, self._scratch = [0], SPARE_PARTIALS, self._first_scratch
        slots: list[int] = []
        for span in step:
            table, chain = span.pages[self._window], span.chain_length
            indices = range(span.start, span.start + len(span.tokens))
            slots += [table[i // PAGE] * PAGE + i % PAGE for i in indices]
            self._attend(span.start, chain, list(table[: pages_for(span.start + chain)]))
            for row in range(chain, len(span.tokens)):
                self._attend_branch(span, row)
        for array, values in (
            (self.slots, slots),
            (self.bounds, self._bounds),
            (self.items, self._items),
            (self.tables, self._tables),
            (self.copies, self._copies),
        ):
            array[: len(values)] = values
        self.item_count[0] = len(self._items) // Item.SIZE
        self.copy_count[0] = len(self._copies) // 2

    def _attend(self, position: int, rows: int, table: list[int]) -> None:
        """Add the items of the next `rows` rows, a chain from `position` on."""
        offset, is_short = len(self._tables), rows <= ROWS_PER_ITEM
        self._tables += table
        for start in range(position, position + rows, ROWS_PER_ITEM):
            count = min(ROWS_PER_ITEM, position + rows - start)
            first = first_visible(start, self._window) // SEGMENT
            end = (start + count - 1) // SEGMENT + 1
            cuts = [first, end]
            if is_short and count * (end - first - 1) <= self._spare:
                self._spare -= count * (end - first - 1)
                cuts = list(range(first, end + 1))
            row, partial, parts = len(self._bounds) - 1, self._bounds[-1], len(cuts) - 1
            for part in range(parts):
                segments = cuts[part : part + 2]
                self._items += (row, count, start, offset, *segments, partial + part, parts)
            self._bounds += range(partial + parts, partial + parts * count + 1, parts)

    def _attend_branch(self, span: Span, row: int) -> None:
        """Copy the row's path to its true positions: a mask alone would reorder its sums."""
        table, shared = span.pages[self._window], span.start // PAGE
        indices = [*range(shared * PAGE, span.start), *(span.start + r for r in span.path(row))]
        for to, i in enumerate(indices, self._scratch * PAGE):
            self._copies += (table[i // PAGE] * PAGE + i % PAGE, to)
        own = range(self._scratch, self._scratch + pages_for(len(indices)))
        self._scratch = own.stop
        self._attend(shared * PAGE + len(indices) - 1, 1, [*table[:shared], *own])


class StepTables:
    def __init__(self, limits: Limits, vocabulary: int) -> None:
        self.tokens = memory.allocate(limits.rows, np.int32)
        self.positions = memory.allocate(limits.rows, np.int32)
        self.wanted = memory.allocate(limits.wanted, np.int32)
        self.draws = memory.allocate(limits.wanted * Field.SIZE, np.float64)
        self.adjustments = memory.allocate(3 * limits.wanted * vocabulary, np.float32)
        self.masks = memory.allocate((limits.wanted, 4 * mask_words(vocabulary)))
        self.caches = {window: CacheTables(limits, window) for window in limits.pages}
        self._counts: dict[tuple[bool, int], NDArray[np.int64]] = {}

    def count(self, only_wanted: bool, group: int = 1) -> NDArray[np.int64]:
        """A counter that will hold how many groups of rows each step has."""
        return self._counts.setdefault((only_wanted, group), _counter())

    def fill(self, step: Step) -> tuple[int, int]:
        """Returns how many rows the step has, and how many are wanted."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        draws: list[float] = []
        adjustments: list[float] = []
        for span in step:
            for row, draw in span.wanted.items():
                if draw.allowed is not None:
                    mask = self.masks[len(wanted)]
                    mask[:] = np.frombuffer(
                        draw.allowed.ljust(len(mask), b"\0"), np.uint8, len(mask)
                    )
                wanted.append(len(tokens) + row)
                draws += _fields(draw, len(adjustments) // 3)
                for token, change in draw.adjustments.items():
                    adjustments += (token, *change)
            tokens += span.tokens
            positions += span.positions()
        for array, values in (
            (self.tokens, tokens),
            (self.positions, positions),
            (self.wanted, wanted),
            (self.draws, draws),
            (self.adjustments, adjustments[: len(self.adjustments)]),  # empty without sampling
        ):
            array[: len(values)] = values
        for cache in self.caches.values():
            cache.fill(step)
        rows = (len(tokens), len(wanted))
        for (only_wanted, group), counter in self._counts.items():
            counter[0] = -(-rows[only_wanted] // group)
        return rows


def _fields(draw: Draw, first_adjustment: int) -> tuple[float, ...]:
    """In the order of `Field`."""
    return (
        first_adjustment,
        first_adjustment + len(draw.adjustments),
        min(draw.top_k, 2**31),
        draw.top_p,
        min(draw.log_min_p, 0),
        0 if draw.is_greedy else 1 / draw.temperature,
        draw.key % 2**32,
        draw.key >> 32,
        -1 if draw.alternatives is None else draw.alternatives,
        draw.allowed is not None,
    )
