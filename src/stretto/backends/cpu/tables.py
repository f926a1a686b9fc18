"""A step as kernels read it: flat arrays that are refilled before each run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.kernels.attention import Item
from stretto.backends.cpu.kernels.recurrent import Move
from stretto.backends.cpu.kernels.segments import SEGMENT
from stretto.backends.cpu.kernels.sparse import Place
from stretto.backends.layout.sampling import max_sampling_words, sampling_table
from stretto.graph.cache_kinds import STATE, TAIL, CacheKind
from stretto.graph.ngrams import NgramEmbed
from stretto.graph.ops import Embed
from stretto.graph.step import (
    PAGE,
    AttentionMask,
    Kept,
    Limits,
    Span,
    Step,
    first_visible,
    kept_paths,
    pages_for,
)
from stretto.jit import memory

# Partials beyond one for each row. They let a short span give each segment its own tile.
SPARE_PARTIALS = 256
ROWS_PER_ITEM = 24  # share each segment while it is in the cache


def counter() -> NDArray[np.int64]:
    return np.zeros(1, np.int64)


def _fill(*tables: tuple[NDArray[Any], Sequence[float]]) -> None:
    for array, values in tables:
        array[: len(values)] = values


@dataclass(frozen=True)
class View:
    """What kinds of attention must have in common to share their items."""

    only_logits_rows: bool
    sight: AttentionMask
    window: int | None
    reach: int | None
    is_packed: bool


class Items:
    """The work of attention, for all of a step's rows or for its wanted ones."""

    def __init__(self, limits: Limits, view: View) -> None:
        rows = limits.logits_rows if view.only_logits_rows else limits.rows
        self._window, self._view = view.reach or view.window, view
        self.partials = rows + SPARE_PARTIALS
        self.bounds = memory.allocate(rows + 1, np.int32)  # of each row's partials
        self.items, self.count = memory.allocate(self.partials * Item.SIZE, np.int32), counter()

    def _runs(self, span: Span) -> list[range]:
        """Of rows that follow each other."""
        if not self._view.only_logits_rows:
            return [range(len(span.tokens))]
        runs: list[range] = []
        for row in span.logits_indices:
            first = runs.pop().start if runs and runs[-1].stop == row else row
            runs.append(range(first, row + 1))
        return runs

    def _cut(self, span: Span, run: range) -> list[tuple[int, int, int]]:
        """For each item its first row, its rows, and the page where their tail begins."""
        if not self._view.is_packed:
            return [(row, min(ROWS_PER_ITEM, run.stop - row), 0) for row in run[::ROWS_PER_ITEM]]
        positions = span.positions() if self._view.sight.is_causal else [span.start] * run.stop
        alike = groupby(run, lambda row: TAIL.first_entry(positions[row]))
        groups = [(tail, list(rows)) for tail, rows in alike]
        return [
            (r, min(PAGE, rows[-1] + 1 - r), tail) for tail, rows in groups for r in rows[::PAGE]
        ]

    def fill(self, spans: Iterable[tuple[Span, int, int]]) -> None:
        """Each span comes with the starts of its tree and its page table."""
        items: list[int] = []
        bounds, spare, sight = [0], SPARE_PARTIALS, self._view.sight
        slides, grows = sight is AttentionMask.CAUSAL, sight.is_causal
        for span, tree, table in spans:
            (origin, last), pinned = sight.reach(span), span.pinned if self._view.reach else 0
            for run in self._runs(span):
                for index, count, tail in self._cut(span, run):
                    first = first_visible(origin + index * (slides and tree < 0), self._window)
                    end = (last + (index + count - 1) * grows) // SEGMENT + 1
                    seen = [
                        *range(min(-(-pinned // SEGMENT), first // SEGMENT)),
                        *range(first // SEGMENT, end),
                    ]
                    cuts = [(seen[0] if seen else end, end)]
                    if len(run) <= ROWS_PER_ITEM and 0 < count * (len(seen) - 1) <= spare:
                        spare -= count * (len(seen) - 1)
                        cuts = [(segment, segment + 1) for segment in seen]
                    row, partial, parts = len(bounds) - 1, bounds[-1], len(cuts)
                    for part, cut in enumerate(cuts):
                        items += (row, count, index, origin, last, tree, table, tail, pinned)
                        items += (*cut, partial + part, parts)
                    bounds += range(partial + parts, partial + parts * count + 1, parts)
        _fill((self.items, items), (self.bounds, bounds))
        self.count[0] = len(items) // Item.SIZE


class CacheTables:
    """Where rows are stored and what they attend to, for the layers with one kind of cache."""

    def __init__(self, limits: Limits, kind: CacheKind) -> None:
        self._limits, self._kind, self.pages = limits, kind, limits.pages[kind]
        self.slots = memory.allocate(limits.rows, np.int32)
        self.tables = memory.allocate(limits.rows * pages_for(limits.context) + 1, np.int32)
        self.trees = memory.allocate(2 * limits.tree_rows, np.int32)
        self.copies = memory.allocate(2 * limits.tree_rows, np.int32)
        self.copy_count, self.any_copy = counter(), counter()
        # Pairs of an f16 page that has become full, and the page to pack it into.
        self.full, self.full_count = memory.allocate(2 * limits.rows, np.int32), counter()
        self._items: dict[View, Items] = {}

    def items(self, view: View) -> Items:
        if view not in self._items:
            self._items[view] = Items(self._limits, view)
        return self._items[view]

    def _note_full(self, spans: Iterable[tuple[Span, int]]) -> None:
        if TAIL in self._limits.pages:
            pairs = [
                (p, s.pages[self._kind][n])
                for s, rows in spans
                for p, n in TAIL.filled_pages(s, rows)
            ]
            _fill((self.full, [page for pair in pairs for page in pair]))
            self.full_count[0] = len(pairs)

    def _slots(self, span: Span, indices: Iterable[int]) -> list[int]:
        table = span.pages[self._kind]
        return [table[i // PAGE] * PAGE + i % PAGE for i in indices]

    def fill(self, step: Step) -> None:
        slots, tables, trees, spans = list[int](), list[int](), list[int](), []
        for span in step:
            end, has_branches = span.start + len(span.tokens), span.parents and span.has_branches
            spans.append((span, len(trees) if has_branches else -1, len(tables)))
            slots += self._slots(span, range(span.start, end))
            tables += span.pages[self._kind][: pages_for(end)]
            if has_branches:
                for position, parent in zip(span.positions(), span.parents or (), strict=True):
                    trees += (position - span.start, parent)
                _fill((self.trees, trees))
        _fill((self.slots, slots), (self.tables, tables))
        for items in self._items.values():
            items.fill(spans)
        self._note_full((span, len(span.tokens)) for span in step if span.parents is None)

    def commit(self, step: Step, kept: Kept) -> None:
        pairs: list[int] = []
        for _, span, path in kept_paths(step, kept):
            for depth, row in enumerate(path):
                if row != depth:
                    pairs += self._slots(span, (span.start + row, span.start + depth))
        _fill((self.copies, pairs))
        self.copy_count[0], self.any_copy[0] = len(pairs) // 2, bool(pairs)
        self._note_full((span, len(path)) for _, span, path in kept_paths(step, kept))


class StateTables:
    """How each row moves the recurrent states. The record behind the pool's own holds zeros."""

    def __init__(self, limits: Limits) -> None:
        self._zeros = limits.pages.get(STATE, 0)
        self.pages = self._zeros + 1
        self.bounds = memory.allocate(limits.rows + 1, np.int32)  # of each sequence's moves
        self.moves = memory.allocate(limits.rows * Move.SIZE, np.int32)
        self.tree_rows = memory.allocate(limits.tree_rows, np.int32)
        self.count, self.tree_count = counter(), counter()

    def _chain(self, span: Span, rows: Iterable[int]) -> list[int]:
        moves: list[int] = []
        for position, row in enumerate(rows, span.start):
            before, after = STATE.records(span, position)
            moves += (row, self._zeros if before is None else before, after)
        return moves

    def _tree(self, span: Span, parents: Sequence[int], first: int) -> list[int]:
        """A row's last child takes over its place, so a chain stays in the cache."""
        places, moves = {-1: self._chain(span, [0])[Move.BEFORE]}, list[int]()
        heirs = {parent: row for row, parent in enumerate(parents) if parent >= 0}
        for row, parent in enumerate(parents):
            places[row] = places[parent] if heirs.get(parent) == row else ~row
            moves += (first + row, places[parent], places[row])
        return moves

    def fill(self, step: Step) -> None:
        walks, tree_rows, rows = [], list[int](), range(0)
        for span in step:
            rows = range(rows.stop, rows.stop + len(span.tokens))
            if span.parents is None:
                walks.append(self._chain(span, rows))
            else:
                walks.append(self._tree(span, span.parents, rows.start))
                tree_rows += rows
        self._walk(walks)
        _fill((self.tree_rows, tree_rows))
        self.tree_count[0] = len(tree_rows)

    def commit(self, step: Step, kept: Kept) -> None:
        firsts = [0, *accumulate(len(span.parents or ()) for span in step)]
        paths = kept_paths(step, kept)
        self._walk(
            [self._chain(span, (firsts[n] + row for row in path)) for n, span, path in paths]
        )

    def _walk(self, walks: list[list[int]]) -> None:
        bounds = [0, *accumulate(len(moves) // Move.SIZE for moves in walks)]
        _fill((self.bounds, bounds), (self.moves, [n for moves in walks for n in moves]))
        self.count[0] = len(walks)


class Places:
    """Where each row finds the entries on its way. Those of trees are numbered among themselves."""

    def __init__(self, limits: Limits) -> None:
        self.rows = memory.allocate(limits.rows * Place.SIZE, np.int32)
        self.paths = memory.allocate(limits.tree_rows**2, np.int32)
        self.kept, self.kept_count = memory.allocate(limits.tree_rows, np.int32), counter()

    def fill(self, step: Step) -> None:
        rows, paths, table, aside = list[int](), list[int](), 0, 0
        for span in step:
            end = span.start + len(span.tokens)
            for row, position in enumerate(span.positions()):
                rows += (position, table, span.start if span.parents else end, len(paths))
                if span.parents:
                    paths += (aside + each for each in span.path(row))
            table, aside = table + pages_for(end), aside + len(span.parents or ())
        _fill((self.rows, rows), (self.paths, paths))

    def commit(self, step: Step, kept: Kept) -> None:
        firsts = [0, *accumulate(len(span.tokens) for span in step)]
        rows = [firsts[n] + row for n, _, path in kept_paths(step, kept) for row in path]
        _fill((self.kept, rows))
        self.kept_count[0] = len(rows)


class StepTables:
    def __init__(self, limits: Limits, vocabulary: int) -> None:
        self._limits = limits
        self.tokens = memory.allocate(limits.rows, np.int32)
        self.positions = memory.allocate(limits.rows, np.int32)
        self.wanted = memory.allocate(limits.logits_rows, np.int32)
        self._vocabulary = vocabulary  # 0 for a program that does not sample
        self.sampling = memory.allocate(
            max_sampling_words(limits.logits_rows, vocabulary), np.int32
        )
        self.caches = {
            kind: CacheTables(limits, kind) for kind in limits.pages if kind is not STATE
        }
        self.states = StateTables(limits)
        self.by_kind = {kind: self.caches.get(kind, self.states) for kind in limits.pages}
        self._counts: dict[tuple[bool, int], NDArray[np.int64]] = {}
        self._hashed: dict[Embed, NDArray[np.int32]] = {}
        self._by_sequence: list[CacheTables | StateTables | Places] = [*self.by_kind.values()]

    @cached_property
    def places(self) -> Places:
        self._by_sequence.append(places := Places(self._limits))
        return places

    def ids(self, op: Embed) -> NDArray[np.int32]:
        """An array that will hold the rows of its table that each step reads."""
        if not isinstance(op, NgramEmbed):
            return self.tokens
        return self._hashed.setdefault(op, memory.allocate(self._limits.rows * op.heads, np.int32))

    def count(self, only_logits_rows: bool, group: int = 1) -> NDArray[np.int64]:
        """A counter that will hold how many groups of rows each step has."""
        return self._counts.setdefault((only_logits_rows, group), counter())

    def fill(self, step: Step) -> tuple[int, int]:
        """Returns how many rows the step has, and how many are wanted."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for span in step:
            wanted += (len(tokens) + row for row in span.logits_indices)
            tokens += span.tokens
            positions += span.positions()
        _fill(
            (self.tokens, tokens),
            (self.positions, positions),
            (self.wanted, wanted),
            *((array, op.ids(step)) for op, array in self._hashed.items()),
        )
        if self._vocabulary:
            words = sampling_table(step, self._vocabulary)
            self.sampling[: len(words)] = words
        for tables in self._by_sequence:
            tables.fill(step)
        rows = (len(tokens), len(wanted))
        for (only_logits_rows, group), count in self._counts.items():
            count[0] = -(-rows[only_logits_rows] // group)
        return rows

    def commit(self, step: Step, kept: Kept) -> None:
        for tables in self._by_sequence:
            tables.commit(step, kept)
