"""A step as the kernels read it: flat arrays of integers that the host refills before each run.

This is what vLLM calls the input batch and the attention metadata. The arrays are allocated once,
for the largest step, so the kernels' arguments never change. `fill` describes the next step, and
`commit` describes which paths of its draft trees were accepted. This code runs between any two
steps, so its time is added to every token. That is why one record object serves all rows.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.kernels.attention import (
    ITEM_SIZE,
    MAX_ITEM_ROWS,
    NO_TREE,
    WorkItem,
    item_fields,
)
from stretto.backends.cpu.kernels.encoding import QueryBlockField
from stretto.backends.cpu.kernels.recurrent import MoveField
from stretto.backends.cpu.kernels.segments import SEGMENT
from stretto.backends.cpu.kernels.sparse import ROW_INFO_SIZE, RowInfo, row_info_fields
from stretto.backends.layout.sampling import max_sampling_words, sampling_table
from stretto.graph.cache_kinds import STATE, TAIL, CacheKind
from stretto.graph.encoding import TypeEmbed, rows_of_inputs
from stretto.graph.ngrams import NgramEmbed
from stretto.graph.ops import Embed, PositionEmbed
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

# Partial softmax states beyond one for each row. They let a short span give each segment its own
# work item.
SPARE_PARTIALS = 256
ROWS_PER_ITEM = 24  # They share each segment's keys and values while those are in the CPU's cache.


def counter() -> NDArray[np.int64]:
    """A number that kernels and the thread pool read anew in each run."""
    return np.zeros(1, np.int64)


def _table(size: int) -> NDArray[np.int32]:
    return memory.allocate(size, np.int32)


def _write(table: NDArray[np.int32], values: Sequence[int]) -> None:
    """`table[: len(values)] = values`, in less time than NumPy takes for a long list."""
    struct.pack_into(f"{len(values)}i", table, 0, *values)  # type: ignore[arg-type]


@dataclass(frozen=True)
class AttentionPattern:
    """What attention layers must have in common to share their work items."""

    only_logits_rows: bool
    mask: AttentionMask
    window: int | None
    keeps_pinned: bool  # whether a span's pinned positions stay visible outside the window
    is_quantised: bool
    is_chunked: bool  # whether the window is a chunk, which does not slide
    sees_whole_pictures: bool = False


class WorkItems:
    """Cuts a step's attention into the work items of `kernels/attention.py`."""

    def __init__(self, limits: Limits, pattern: AttentionPattern) -> None:
        rows = limits.logits_rows if pattern.only_logits_rows else limits.rows
        self._pattern = pattern
        self._is_causal = pattern.mask.is_causal
        self._window_slides = pattern.mask is AttentionMask.CAUSAL
        self._item = WorkItem(*[0] * ITEM_SIZE)
        self.max_partials = rows + SPARE_PARTIALS
        self.bounds = _table(rows + 1)  # of each row's slots for partial states
        self.items = _table(self.max_partials * ITEM_SIZE)
        self.count = counter()

    def fill(self, spans: Iterable[tuple[Span, int, int]]) -> None:
        """Each span comes with the starts of its tree and of its page table."""
        item = self._item
        items: list[int] = []
        bounds = [0]
        spare_partials = SPARE_PARTIALS
        for span, tree_start, page_table_start in spans:
            item.window_end, item.last_visible = self._pattern.mask.first_row_bounds(span)
            item.tree_start = tree_start
            item.page_table_start = page_table_start
            item.pinned = span.pinned if self._pattern.keeps_pinned else 0
            for run, picture_last in self._by_picture(span):
                item.picture_last = picture_last
                for index, rows, first_f16_page in self._cut(span, run):
                    item.first_row = len(bounds) - 1
                    item.rows = rows
                    item.index_in_span = index
                    item.first_f16_page = first_f16_page
                    item.first_partial = bounds[-1]
                    segments, end = self._visible_segments(item)
                    extra_partials = rows * (len(segments) - 1)
                    if len(run) <= ROWS_PER_ITEM and 0 < extra_partials <= spare_partials:
                        # Split-KV: as one item, so few rows would leave threads without work.
                        spare_partials -= extra_partials
                        item.partials_per_row = len(segments)
                        for segment in segments:
                            item.first_segment = segment
                            item.end_segment = segment + 1
                            items += item_fields(item)
                            item.first_partial += 1
                    else:
                        item.partials_per_row = 1
                        item.first_segment = segments[0] if segments else end
                        item.end_segment = end
                        items += item_fields(item)
                    each = item.partials_per_row
                    bounds += range(bounds[-1] + each, bounds[-1] + each * rows + 1, each)
        _write(self.items, items)
        _write(self.bounds, bounds)
        self.count[0] = len(items) // ITEM_SIZE

    def _by_picture(self, span: Span) -> list[tuple[range, int]]:
        """The span's runs, cut where pictures begin and end, each with its `picture_last`."""
        runs = self._runs(span)
        if not (span.pictures and self._pattern.sees_whole_pictures):
            return [(run, 0) for run in runs]

        def picture_last(row: int) -> int:
            last_seen = span.last_seen_row(row)
            return span.start + last_seen if last_seen > row else 0

        groups = ((list(rows), last) for run in runs for last, rows in groupby(run, picture_last))
        return [(range(rows[0], rows[-1] + 1), last) for rows, last in groups]

    def _runs(self, span: Span) -> list[range]:
        """The span's rows that have queries, as ranges of consecutive rows."""
        if not self._pattern.only_logits_rows:
            return [range(len(span.tokens))]
        runs: list[range] = []
        for row in span.logits_indices:
            if runs and runs[-1].stop == row:
                runs[-1] = range(runs[-1].start, row + 1)
            else:
                runs.append(range(row, row + 1))
        return runs

    def _cut(self, span: Span, run: range) -> list[tuple[int, int, int]]:
        """Cut a run into items: for each its first row, its number of rows, and its first f16 page.

        In a quantised cache, the rows of an item must agree on which pages they read as f16.
        """
        if not self._pattern.is_quantised:
            return [(row, min(ROWS_PER_ITEM, run.stop - row), 0) for row in run[::ROWS_PER_ITEM]]
        positions = span.positions() if self._is_causal else [span.start] * run.stop
        items = []
        for first_f16_page, group in groupby(run, lambda row: TAIL.first_entry(positions[row])):
            rows = list(group)
            for row in rows[::MAX_ITEM_ROWS]:
                items.append((row, min(MAX_ITEM_ROWS, rows[-1] + 1 - row), first_f16_page))
        return items

    def _visible_segments(self, item: WorkItem[int]) -> tuple[Sequence[int], int]:
        """The segments that any row of the item attends to, and the end of those."""
        window_end = item.window_end
        if self._window_slides and item.tree_start == NO_TREE:  # A tree's row may have depth 0.
            window_end += item.index_in_span
        last_visible = item.last_visible
        if self._is_causal:
            last_visible = max(last_visible + item.index_in_span + item.rows - 1, item.picture_last)
        pattern = self._pattern
        first = first_visible(window_end, pattern.window, pattern.is_chunked) // SEGMENT
        end = last_visible // SEGMENT + 1
        if not item.pinned:
            return range(first, end), end
        pinned_end = -(-item.pinned // SEGMENT)
        return [*range(min(pinned_end, first)), *range(first, end)], end


class CacheTables:
    """Where rows are stored and what they attend to, for the layers with one kind of KV cache."""

    def __init__(self, limits: Limits, kind: CacheKind) -> None:
        self._limits = limits
        self._kind = kind
        self._has_f16_tail = TAIL in limits.pages
        self._work_items: dict[AttentionPattern, WorkItems] = {}
        self.pages = limits.pages[kind]
        self.slots = _table(limits.rows)  # vLLM's slot mapping
        # The spans' page tables, end to end. Kernels prefetch one entry past the last.
        self.page_tables = _table(limits.rows * pages_for(limits.context) + 1)
        self.trees = _table(2 * limits.tree_rows)  # (depth, parent) of each row of a tree
        self.copies = _table(2 * limits.tree_rows)  # (from, to) slots of the accepted rows
        self.copy_count = counter()
        self.any_copy = counter()
        # Pairs of an f16 page that has become full, and the page to quantise it into.
        self.full_pages = _table(2 * limits.rows)
        self.full_count = counter()

    def work_items(self, pattern: AttentionPattern) -> WorkItems:
        """The work items for layers with this pattern. Every later step fills them."""
        if pattern not in self._work_items:
            self._work_items[pattern] = WorkItems(self._limits, pattern)
        return self._work_items[pattern]

    def fill(self, step: Step) -> None:
        slots: list[int] = []
        page_tables: list[int] = []
        trees: list[int] = []
        spans = []
        for span in step:
            end = span.start + len(span.tokens)
            tree_start = NO_TREE
            if span.parents and span.has_branches:
                tree_start = len(trees)
                for position, parent in zip(span.positions(), span.parents, strict=True):
                    trees += (position - span.start, parent)
            spans.append((span, tree_start, len(page_tables)))
            slots += self._slots(span, range(span.start, end))
            page_tables += span.pages[self._kind][: pages_for(end)]
        _write(self.slots, slots)
        _write(self.page_tables, page_tables)
        if trees:
            _write(self.trees, trees)
        for work_items in self._work_items.values():
            work_items.fill(spans)
        if self._has_f16_tail:
            self._list_full_pages((span, len(span.tokens)) for span in step if span.parents is None)

    def commit(self, step: Step, kept: Kept) -> None:
        paths = kept_paths(step, kept)
        pairs: list[int] = []
        for _, span, path in paths:
            for depth, row in enumerate(path):
                if row != depth:
                    pairs += self._slots(span, (span.start + row, span.start + depth))
        _write(self.copies, pairs)
        self.copy_count[0] = len(pairs) // 2
        self.any_copy[0] = 1 if pairs else 0
        if self._has_f16_tail:
            self._list_full_pages((span, len(path)) for _, span, path in paths)

    def _slots(self, span: Span, indices: Iterable[int]) -> list[int]:
        page_table = span.pages[self._kind]
        return [page_table[i // PAGE] * PAGE + i % PAGE for i in indices]

    def _list_full_pages(self, spans: Iterable[tuple[Span, int]]) -> None:
        """Each span comes with the number of its rows that are final."""
        pairs: list[int] = []
        for span, rows in spans:
            for f16_page, entry in TAIL.filled_pages(span, rows):
                pairs += (f16_page, span.pages[self._kind][entry])
        _write(self.full_pages, pairs)
        self.full_count[0] = len(pairs) // 2


class StateTables:
    """How each row moves the recurrent states. One record behind the pool's own holds zeros.

    A scan is one sequence's moves, end to end, each as the (row, before, after) of `MoveField`.
    """

    def __init__(self, limits: Limits) -> None:
        self._zero_record = limits.pages.get(STATE, 0)
        self.pages = self._zero_record + 1
        self.moves = _table(limits.rows * MoveField.SIZE)
        self.bounds = _table(limits.rows + 1)  # of each sequence's moves
        self.sequence_count = counter()
        self.tree_rows = _table(limits.tree_rows)  # The inputs of these rows are saved for replay.
        self.tree_row_count = counter()

    def fill(self, step: Step) -> None:
        scans = []
        tree_rows: list[int] = []
        first_row = 0
        for span in step:
            rows = range(first_row, first_row + len(span.tokens))
            if span.parents is None:
                scans.append(self._scan_chain(span, rows))
            else:
                scans.append(self._scan_tree(span, span.parents, first_row))
                tree_rows += rows
            first_row = rows.stop
        self._write_scans(scans)
        _write(self.tree_rows, tree_rows)
        self.tree_row_count[0] = len(tree_rows)

    def commit(self, step: Step, kept: Kept) -> None:
        """Describe the replay of each accepted path, whose rows are numbered among `tree_rows`."""
        first_rows = [0, *accumulate(len(span.parents or ()) for span in step)]
        scans = [
            self._scan_chain(span, (first_rows[number] + row for row in path))
            for number, span, path in kept_paths(step, kept)
        ]
        self._write_scans(scans)

    def _scan_chain(self, span: Span, rows: Iterable[int]) -> list[int]:
        scan: list[int] = []
        for position, row in enumerate(rows, span.start):
            before, after = STATE.records(span, position)
            scan += (row, self._zero_record if before is None else before, after)
        return scan

    def _scan_tree(self, span: Span, parents: Sequence[int], first_row: int) -> list[int]:
        """A row's last child takes over its scratch place, so a chain stays in the CPU's cache."""
        committed, _ = STATE.records(span, span.start)
        places = {-1: self._zero_record if committed is None else committed}
        last_child = {parent: row for row, parent in enumerate(parents) if parent >= 0}
        scan: list[int] = []
        for row, parent in enumerate(parents):
            before = places[parent]
            after = before if last_child.get(parent) == row else ~row
            places[row] = after
            scan += (first_row + row, before, after)
        return scan

    def _write_scans(self, scans: list[list[int]]) -> None:
        moves: list[int] = []
        bounds = [0]
        for scan in scans:
            moves += scan
            bounds.append(len(moves) // MoveField.SIZE)
        _write(self.bounds, bounds)
        _write(self.moves, moves)
        self.sequence_count[0] = len(scans)


class EntryTables:
    """Where each row finds the entries of sparse attention, in pages and among its ancestors."""

    def __init__(self, limits: Limits) -> None:
        self.row_infos = _table(limits.rows * ROW_INFO_SIZE)
        # Each tree row's ancestors and itself. The rows of all trees are numbered together.
        self.paths = _table(limits.tree_rows**2)
        self.accepted = _table(limits.tree_rows)  # rows of the step
        self.accepted_count = counter()

    def fill(self, step: Step) -> None:
        info = RowInfo()
        row_infos: list[int] = []
        paths: list[int] = []
        first_node = 0
        for span in step:
            end = span.start + len(span.tokens)
            info.tree_position = span.start if span.parents else end
            for row, position in enumerate(span.positions()):
                info.position = position
                info.path_start = len(paths)
                row_infos += row_info_fields(info)
                if span.parents:
                    paths += (first_node + node for node in span.path(row))
            info.page_table_start += pages_for(end)
            first_node += len(span.parents or ())
        _write(self.row_infos, row_infos)
        _write(self.paths, paths)

    def commit(self, step: Step, kept: Kept) -> None:
        first_rows = [0, *accumulate(len(span.tokens) for span in step)]
        rows = [first_rows[n] + row for n, _, path in kept_paths(step, kept) for row in path]
        _write(self.accepted, rows)
        self.accepted_count[0] = len(rows)


class QueryBlocks:
    """Cuts each whole input of an encoder's step into the query blocks of `kernels/encoding.py`."""

    def __init__(self, limits: Limits, queries: int) -> None:
        self._queries = queries
        self.records = _table(limits.rows * QueryBlockField.SIZE)
        self.count = counter()

    def fill(self, step: Step) -> None:
        records: list[int] = []
        for rows in rows_of_inputs(step):
            for first_query in range(0, len(rows), self._queries):
                records += (rows.start, len(rows), first_query)
        _write(self.records, records)
        self.count[0] = len(records) // QueryBlockField.SIZE

    def commit(self, step: Step, kept: Kept) -> None:
        """An encoder keeps nothing."""


class StepTables:
    """All the tables of one program. Lowering asks for those that its kernels read."""

    def __init__(self, limits: Limits, vocabulary: int) -> None:
        self._limits = limits
        self._vocabulary = vocabulary  # 0 for a program that does not sample
        self.tokens = _table(limits.rows)
        self.positions = _table(limits.rows)
        self.logits_indices = _table(limits.logits_rows)  # among all of the step's rows
        self.sampling = _table(max_sampling_words(limits.logits_rows, vocabulary))
        self.caches = {
            kind: CacheTables(limits, kind) for kind in limits.pages if kind is not STATE
        }
        self.states = StateTables(limits)
        self.by_kind = {kind: self.caches.get(kind, self.states) for kind in limits.pages}
        self._row_counts: dict[tuple[bool, int], NDArray[np.int64]] = {}
        self._own_ids: dict[Embed, NDArray[np.int32]] = {}
        self._query_blocks: dict[int, QueryBlocks] = {}
        self._in_use: list[CacheTables | StateTables | EntryTables | QueryBlocks]
        self._in_use = [*self.by_kind.values()]

    @cached_property
    def entries(self) -> EntryTables:
        """These are filled only if a kernel has asked for them."""
        tables = EntryTables(self._limits)
        self._in_use.append(tables)
        return tables

    def query_blocks(self, queries: int) -> QueryBlocks:
        """The step's inputs in blocks of so many queries. Every later step fills them."""
        if queries not in self._query_blocks:
            self._query_blocks[queries] = QueryBlocks(self._limits, queries)
            self._in_use.append(self._query_blocks[queries])
        return self._query_blocks[queries]

    def ids(self, op: Embed) -> NDArray[np.int32]:
        """An array that will hold the rows of the op's table that each step reads."""
        if isinstance(op, PositionEmbed):
            return self.positions
        if not isinstance(op, NgramEmbed | TypeEmbed):
            return self.tokens
        return self._own_ids.setdefault(op, _table(self._limits.rows * op.heads))

    def row_count(self, *, only_logits_rows: bool = False, group: int = 1) -> NDArray[np.int64]:
        """A counter that will hold how many rows each step has, or how many groups of them."""
        return self._row_counts.setdefault((only_logits_rows, group), counter())

    def fill(self, step: Step) -> tuple[int, int]:
        """Describe a step. Returns how many rows it has, and how many of those yield logits."""
        tokens: list[int] = []
        positions: list[int] = []
        logits_indices: list[int] = []
        for span in step:
            for row in span.logits_indices:
                logits_indices.append(len(tokens) + row)
            tokens += span.tokens
            positions += span.positions()
        _write(self.tokens, tokens)
        _write(self.positions, positions)
        _write(self.logits_indices, logits_indices)
        for op, ids in self._own_ids.items():
            _write(ids, op.ids(step))
        if self._vocabulary:
            words = sampling_table(step, self._vocabulary)
            self.sampling[: len(words)] = words
        for tables in self._in_use:
            tables.fill(step)
        for (only_logits_rows, group), count in self._row_counts.items():
            rows = len(logits_indices) if only_logits_rows else len(tokens)
            count[0] = -(-rows // group)
        return len(tokens), len(logits_indices)

    def commit(self, step: Step, kept: Kept) -> None:
        for tables in self._in_use:
            tables.commit(step, kept)
