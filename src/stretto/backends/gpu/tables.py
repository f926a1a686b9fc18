"""A step as a GPU's kernels read it: one array of i32, whose header points to its parts.

The enums give the fields of the header and of each kind of record. A field whose name ends in
`_AT`, and any other reference to a part, is an index into the array.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from stretto.backends.layout.sampling import sampling_table
from stretto.graph.cache_kinds import STATE, TAIL, CacheKind
from stretto.graph.ops import Embed
from stretto.graph.step import MAX_TREE_ROWS, PAGE, Kept, Span, Step, kept_paths, pages_for

# A step of up to so many rows is run as decode: its matmuls stream the weights, and its attention
# is split along the context. In a larger step the rows share tiles of the weights.
FEW_ROWS = 16
# Decode attention uses a workgroup for each so many positions, up to `MAX_SPLITS` workgroups.
POSITIONS_PER_SPLIT = 64
MAX_SPLITS = 16

# These stand in a `Move` in place of a record of recurrent states.
STAY = -1  # The state stays in registers: it is not loaded, or not stored.
ZEROS = -2  # The state starts as zeros.
REPEATED = -3  # The state is not stored, and an earlier walk gives this row's result.

_PATH_WORDS = MAX_TREE_ROWS // 32


class Header(IntEnum):
    """The fields at the start of the table."""

    ROWS = 0
    LOGITS_ROWS = auto()
    SPLITS = auto()
    COPIES = auto()
    ROWS_AT = auto()  # a `Row` record for each row
    LOGITS_ROWS_AT = auto()  # the index of each row that yields logits
    SAMPLING_AT = auto()  # the table of `layout/sampling.py`, which comes last
    COPIES_AT = auto()  # (span, old index, new index) of each accepted row that moves in the cache
    FILLED_PAGES_AT = auto()  # (span, page table entry) of each f16 page that is to be quantised
    WALKS_AT = auto()  # where each walk's `Move` records begin, and then where the last ones end
    TREE_ROWS_AT = auto()  # the index of each row that belongs to a draft tree
    ACCEPTED_AT = auto()  # (span, index among the trees' rows, position) of each accepted row
    IDS_AT = auto()  # the table rows that n-gram embeddings read, one embedding after another


class Row(IntEnum):
    """The record of one row."""

    TOKEN = 0  # In a burst it may be ~n, for the token that logits row n sampled last.
    POSITION = auto()
    SPAN = auto()  # where its span's record is
    INDEX = auto()  # within its span
    PATH = auto()  # in a tree, where the bit mask of its ancestors and itself is; otherwise -1
    LOGITS_INDEX = auto()  # its index among the rows that yield logits, or -1
    LAST_SEEN = auto()  # `Span.last_seen_row`, for attention that `sees_whole_pictures`


class SpanField(IntEnum):
    """The record of one span. Behind it stands where each cache kind's page table is."""

    START = 0
    LENGTH = auto()
    PINNED = auto()
    FIRST_LOGITS_ROW = auto()
    FIRST_TREE_ROW = auto()


class Move(IntEnum):
    """One row of a walk, which is a run of rows that a recurrent layer takes one after another."""

    ROW = 0
    BEFORE = auto()  # the record to load the state from, `STAY` or `ZEROS`
    AFTER = auto()  # the record to store the state in, `STAY` or `REPEATED`


@dataclass(frozen=True)
class Shape:
    """All that a step's commands depend on. Steps of one shape differ only in their tables."""

    rows: int = 0
    logits_rows: int = 0
    tree_rows: int = 0
    splits: int = 1  # of attention along the context
    filled_pages: int = 0
    walks: int = 0
    accepted_rows: int = 0  # in a commit
    copies: int = 0  # in a commit
    in_f16: bool = False  # whether matmuls take their activations as f16

    def count(self, only_logits_rows: bool) -> int:
        """The number of rows that an op computes."""
        return self.logits_rows if only_logits_rows else self.rows


class Table:
    """The table of one step, which either `describe_run` or `describe_commit` completes.

    `kinds` are the cache kinds whose page tables the kernels read.
    """

    def __init__(self, step: Step, kinds: Sequence[CacheKind]) -> None:
        self._step = step
        self._kinds = kinds
        self._words = [0] * len(Header)
        self._sampling: NDArray[np.int32] = np.empty(0, np.int32)
        tree_sizes = (len(span.parents or ()) for span in step)
        self._first_tree_rows = list(accumulate(tree_sizes, initial=0))
        self._span_records = list(map(self._add_span, step, self._first_tree_rows))

    @property
    def size(self) -> int:
        """The number of words."""
        return len(self._words) + len(self._sampling)

    def write_to(self, array: NDArray[np.int32]) -> None:
        """Copy the table to the start of an array."""
        self._words[Header.SAMPLING_AT] = len(self._words)
        array[: len(self._words)] = self._words
        array[len(self._words) : self.size] = self._sampling

    def _add(self, words: Iterable[int], field: Header | None = None) -> int:
        """Append a part and return where it is. The header's `field` points to it."""
        start = len(self._words)
        self._words += words
        if field is not None:
            self._words[field] = start
        return start

    def _add_span(self, span: Span, first_tree_row: int) -> int:
        entries = pages_for(span.start + len(span.tokens))
        page_tables = [self._add(span.pages[kind][:entries]) for kind in self._kinds]
        first_logits_row = min(span.logits_indices, default=0)
        record = (span.start, len(span.tokens), span.pinned, first_logits_row, first_tree_row)
        return self._add((*record, *page_tables))

    def _add_path(self, span: Span, row: int) -> int:
        mask = sum(1 << ancestor for ancestor in span.path(row))
        return self._add(
            struct.unpack(f"<{_PATH_WORDS}i", mask.to_bytes(4 * _PATH_WORDS, "little"))
        )

    def _add_cache_updates(
        self, chains: dict[int, Sequence[int]], tree_walks: list[list[int]]
    ) -> tuple[int, int]:
        """Add the pages to quantise and the recurrent layers' walks, and return both counts.

        `chains` has, by the span's index, the rows that become a lasting part of its sequence.
        """
        filled: list[tuple[int, int]] = []
        walks = list(tree_walks)
        for index, rows in chains.items():
            span = self._step[index]
            if TAIL in self._kinds:
                for _, entry in TAIL.filled_pages(span, len(rows)):
                    filled.append((self._span_records[index], entry))
            if STATE in span.pages:
                walks.append(_chain_walk(span, rows))
        self._add((word for page in filled for word in page), Header.FILLED_PAGES_AT)
        first_move = self._add(word for walk in walks for word in walk)
        self._add(accumulate(map(len, walks), initial=first_move), Header.WALKS_AT)
        return len(filled), len(walks)

    def describe_run(
        self, vocabulary: int, ngram_embeddings: Iterable[Embed], *, is_fed: bool = False
    ) -> Shape:
        """Add what the kernels need to run the step. `vocabulary` is 0 if nothing is sampled.

        With `is_fed`, each span's one token is the one that the span sampled in the previous step.
        """
        step = self._step
        self._add((row for op in ngram_embeddings for row in op.ids(step)), Header.IDS_AT)
        if vocabulary:
            self._sampling = sampling_table(step, vocabulary)

        row_records: list[int] = []
        logits_rows: list[int] = []
        tree_rows: list[int] = []
        chains: dict[int, Sequence[int]] = {}
        tree_walks: list[list[int]] = []
        row_count = 0
        for index, span in enumerate(step):
            rows = range(row_count, row_count + len(span.tokens))
            row_count = rows.stop
            logits_index = {row: n for n, row in enumerate(span.logits_indices, len(logits_rows))}
            logits_rows += (rows[row] for row in span.logits_indices)
            if span.parents is None:
                chains[index] = rows
            else:
                tree_rows += rows
                if STATE in span.pages:
                    tree_walks += _tree_walks(span, rows.start)
            for row, position in enumerate(span.positions()):
                token = ~index if is_fed else span.tokens[row]
                path = -1 if span.parents is None else self._add_path(span, row)
                span_record = self._span_records[index]
                row_records += (token, position, span_record, row, path, logits_index.get(row, -1))
                row_records.append(span.last_seen_row(row))
        self._add(row_records, Header.ROWS_AT)
        self._add(logits_rows, Header.LOGITS_ROWS_AT)
        self._add(tree_rows, Header.TREE_ROWS_AT)
        filled_pages, walks = self._add_cache_updates(chains, tree_walks)

        splits = 1
        if row_count <= FEW_ROWS:
            longest = max(span.start + len(span.tokens) for span in step)
            splits = min(-(-longest // POSITIONS_PER_SPLIT), MAX_SPLITS)
        self._words[Header.ROWS] = row_count
        self._words[Header.LOGITS_ROWS] = len(logits_rows)
        self._words[Header.SPLITS] = splits
        return Shape(
            rows=row_count,
            logits_rows=len(logits_rows),
            tree_rows=len(tree_rows),
            splits=splits,
            filled_pages=filled_pages,
            walks=walks,
        )

    def describe_commit(self, kept: Kept) -> Shape:
        """Add what the kernels need to make the accepted paths of the step's trees last."""
        accepted: list[tuple[int, int, int]] = []
        copies: list[tuple[int, int, int]] = []
        chains: dict[int, Sequence[int]] = {}
        for index, span, path in kept_paths(self._step, kept):
            span_record = self._span_records[index]
            first_tree_row = self._first_tree_rows[index]
            chains[index] = [first_tree_row + row for row in path]
            for depth, row in enumerate(path):
                accepted.append((span_record, first_tree_row + row, span.start + depth))
                if row != depth:
                    copies.append((span_record, span.start + row, span.start + depth))
        self._add((word for copy in copies for word in copy), Header.COPIES_AT)
        self._add((word for row in accepted for word in row), Header.ACCEPTED_AT)
        self._words[Header.COPIES] = len(copies)
        filled_pages, walks = self._add_cache_updates(chains, [])
        return Shape(
            filled_pages=filled_pages, walks=walks, accepted_rows=len(accepted), copies=len(copies)
        )


def _initial_record(span: Span) -> int:
    """The record of recurrent states that the span's first row starts from."""
    record, _ = STATE.records(span, span.start)
    return ZEROS if record is None else record


def _chain_walk(span: Span, rows: Sequence[int]) -> list[int]:
    """The moves along a chain. The state is stored only at the last row of each record."""
    records = span.pages[STATE]
    moves: list[int] = []
    for position, row in enumerate(rows, span.start):
        record = records[position // PAGE]
        ends_record = row == rows[-1] or record != records[(position + 1) // PAGE]
        before = _initial_record(span) if position == span.start else STAY
        moves += (row, before, record if ends_record else STAY)
    return moves


def _tree_walks(span: Span, first_row: int) -> list[list[int]]:
    """A walk to each leaf, which stores no state. Where walks overlap, their results are equal."""
    leaves = sorted(set(range(len(span.tokens))) - set(span.parents or ()))
    walks = []
    visited: set[int] = set()
    for leaf in leaves:
        moves: list[int] = []
        for depth, row in enumerate(span.path(leaf)):
            before = _initial_record(span) if depth == 0 else STAY
            moves += (first_row + row, before, REPEATED if row in visited else STAY)
            visited.add(row)
        walks.append(moves)
    return walks
