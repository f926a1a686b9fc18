"""A step as shaders read it: one array of i32, with a header that points to its parts."""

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

FEW_ROWS = 16  # Up to so many, a matrix is streamed for each few rows; more share tiles of it.
POSITIONS, MOST_SPLITS = 64, 16  # Attention takes so many at a time, in so many workgroups.
LOWEST = -3e38  # WGSL has no infinity.
STAY, ZEROS = -1, -2  # in place of a record


class Header(IntEnum):
    ROWS = 0
    WANTED = auto()
    SPLITS = auto()
    COPIES = auto()
    ROWS_AT = auto()
    WANTED_AT = auto()  # their rows
    SAMPLING_AT = auto()  # the table of backends/layout/sampling.py, which comes last
    COPIES_AT = auto()  # span, index and new index of each kept row that moves
    FULL_AT = auto()  # span and entry of each page to pack
    WALKS_AT = auto()  # where each walk's moves begin, and the last one's end
    TREE_ROWS_AT = auto()
    KEPT_AT = auto()  # span, number among the rows of trees, and position of each kept row
    IDS_AT = auto()  # the rows that hashed embeddings read, one embedding after another


class Row(IntEnum):
    TOKEN = 0  # or the complement of the wanted row whose last draw it is
    POSITION = auto()
    SPAN = auto()  # where its record is
    INDEX = auto()
    PATH = auto()  # in a tree, where a bit for each of its ancestors and itself is; else -1
    WANTED = auto()  # its number among those; else -1


class Of(IntEnum):
    """A span's record. Behind it is the place of each kind's page table."""

    START = 0
    LENGTH = auto()
    PINNED = auto()
    FIRST_WANTED = auto()
    FIRST_TREE_ROW = auto()


class Move(IntEnum):
    ROW = 0
    BEFORE = auto()  # the record to load first
    AFTER = auto()  # the record to store in


@dataclass(frozen=True)
class Shape:
    """All that a step's commands depend on."""

    rows: int = 0
    wanted: int = 0
    splits: int = 1
    copies: int = 0
    full: int = 0
    walks: int = 0
    tree_rows: int = 0
    kept: int = 0
    in_halves: bool = False

    def count(self, only_logits_rows: bool) -> int:
        return self.wanted if only_logits_rows else self.rows


def _words(number: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}i", number.to_bytes(4 * count, "little"))


class Table:
    def __init__(self, step: Step, kinds: Sequence[CacheKind]) -> None:
        self._step, self._kinds, self.words = step, kinds, [0] * len(Header)
        self._sampling: NDArray[np.int32] = np.empty(0, np.int32)
        self._firsts = [0, *accumulate(len(span.parents or ()) for span in step)]  # tree rows
        self._spans = list(map(self._span, step, self._firsts))

    def _add(self, words: Iterable[int], field: Header | None = None) -> int:
        at = len(self.words)
        self.words += words
        if field is not None:
            self.words[field] = at
        return at

    def _span(self, span: Span, first: int) -> int:
        end = pages_for(span.start + len(span.tokens))
        tables = [self._add(span.pages[kind][:end]) for kind in self._kinds]
        return self._add(
            (
                span.start,
                len(span.tokens),
                span.pinned,
                min(span.logits_indices, default=0),
                first,
                *tables,
            )
        )

    @property
    def size(self) -> int:
        """The number of words."""
        return len(self.words) + len(self._sampling)

    def write_to(self, array: NDArray[np.int32]) -> None:
        """Copy the table to the start of an array. The sampling part can be long."""
        self.words[Header.SAMPLING_AT] = len(self.words)
        array[: len(self.words)] = self.words
        array[len(self.words) : self.size] = self._sampling

    def _finish(
        self, chains: list[tuple[int, Sequence[int]]], walks: list[list[int]]
    ) -> tuple[int, int]:
        """For the spans with these numbers, these rows become lasting."""
        full: list[int] = []
        for number, rows in chains:
            span = self._step[number]
            if TAIL in self._kinds:
                full += (
                    w
                    for _, entry in TAIL.filled_pages(span, len(rows))
                    for w in (self._spans[number], entry)
                )
            if STATE in span.pages:
                walks.append(_chain(span, rows))
        self._add(full, Header.FULL_AT)
        first = self._add(word for moves in walks for word in moves)
        self._add(accumulate(map(len, walks), initial=first), Header.WALKS_AT)
        return len(full) // 2, len(walks)

    def for_running(self, vocabulary: int, *, is_fed: bool = False) -> Shape:
        """`vocabulary` is 0 where nothing is drawn. A fed row's token is its span's last draw."""
        if vocabulary:
            self._sampling = sampling_table(self._step, vocabulary)
        rows, wanted, tree_rows = list[int](), list[int](), list[int]()
        chains, walks, first = list[tuple[int, Sequence[int]]](), list[list[int]](), 0
        for number, span in enumerate(self._step):
            own, numbers = range(first, first + len(span.tokens)), {}
            for row in span.logits_indices:
                numbers[row] = len(wanted)
                wanted.append(first + row)
            paths = [-1] * len(own)
            if span.parents is None:
                chains.append((number, own))
            else:
                bits = (sum(1 << each for each in span.path(row)) for row in range(len(own)))
                paths = [self._add(_words(each, MAX_TREE_ROWS // 32)) for each in bits]
                walks += _branches(span, first) if STATE in span.pages else ()
                tree_rows += own
            for row, (token, position) in enumerate(
                zip(span.tokens, span.positions(), strict=True)
            ):
                rows += (~number if is_fed else token, position, self._spans[number], row)
                rows += (paths[row], numbers.get(row, -1))
            first = own.stop
        parts = (Header.ROWS_AT, Header.WANTED_AT, Header.TREE_ROWS_AT)
        for field, words in zip(parts, (rows, wanted, tree_rows), strict=True):
            self._add(words, field)
        longest = max(span.start + len(span.tokens) for span in self._step)
        splits = min(-(-longest // POSITIONS), MOST_SPLITS) if first <= FEW_ROWS else 1
        self.words[: Header.COPIES] = first, len(wanted), splits
        return Shape(first, len(wanted), splits, 0, *self._finish(chains, walks), len(tree_rows))

    def look_up(self, embeddings: Iterable[Embed]) -> None:
        self._add((number for op in embeddings for number in op.ids(self._step)), Header.IDS_AT)

    def for_keeping(self, kept: Kept) -> Shape:
        copies, rows, chains = list[int](), list[int](), list[tuple[int, Sequence[int]]]()
        for number, span, path in kept_paths(self._step, kept):
            chains.append((number, [self._firsts[number] + row for row in path]))
            for depth, row in enumerate(path):
                rows += (self._spans[number], self._firsts[number] + row, span.start + depth)
                copies += (self._spans[number], span.start + row, span.start + depth) * (
                    row != depth
                )
        self._add(copies, Header.COPIES_AT)
        self._add(rows, Header.KEPT_AT)
        self.words[Header.COPIES] = len(copies) // 3
        return Shape(0, 0, 1, len(copies) // 3, *self._finish(chains, []), kept=len(rows) // 3)


def _start(span: Span) -> int:
    before = STATE.records(span, span.start)[0]
    return ZEROS if before is None else before


def _chain(span: Span, rows: Sequence[int]) -> list[int]:
    """The state stays in registers, and is stored where its record ends."""
    table, moves = span.pages[STATE], list[int]()
    for position, row in enumerate(rows, span.start):
        record = table[position // PAGE]
        is_last = row == rows[-1] or record != table[(position + 1) // PAGE]
        moves += (row, STAY if moves else _start(span), record if is_last else STAY)
    return moves


def _branches(span: Span, first: int) -> list[list[int]]:
    """One walk to each leaf. Where they overlap, they write the same results."""
    leaves = sorted(set(range(len(span.tokens))) - set(span.parents or ()))
    return [
        [
            w
            for n, row in enumerate(span.path(leaf))
            for w in (first + row, STAY if n else _start(span), STAY)
        ]
        for leaf in leaves
    ]
