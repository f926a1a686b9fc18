"""The one kind of step: rows of tokens, grouped by sequence.

Prefill is a long chain of rows, decoding is one row for each sequence, and a draft is a tree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from stretto.graph.sampling import SamplingParams

PAGE = 32  # positions in a page of keys and values
MAX_TREE_ROWS = 128
LOOK_BACK = 7  # tokens before a span that an op may read

# How many positions a layer sees, its own included; None for all. Layers with one window share
# page numbers, and a sequence has one page table for each window.
Window: TypeAlias = int | None

# The window of the recurrent layers. Their page is a record of their states after the page's
# newest row. Consecutive entries of a table may be one record, which rows then update in place.
STATE = -1
RECORDS_EACH = 3  # of recurrent states: its own, its newest checkpoint, and the one to come

# The window of the f16 pages of layers with a packed cache. A row reads its own page, the two
# before it and the first of all from these, and every other page in its packed form.
TAIL = -2
TAIL_POSITIONS = 2 * PAGE
TAIL_PAGES = 3  # full ones that a row reads as f16


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


def tokens_before(tokens: Sequence[int], start: int) -> Sequence[int]:
    return tokens[max(start - LOOK_BACK, 0) : start]


def first_visible(position: int, window: Window) -> int:
    if window is None:
        return 0
    return max(0, position - {STATE: PAGE, TAIL: TAIL_POSITIONS}.get(window, window - 1))


def visible_pages(position: int, end: int, window: Window) -> Sequence[int]:
    """The entries of a table, below `end`, that rows from this position on may read."""
    pages = range(first_visible(position, window) // PAGE, end)
    return [0, *pages] if window == TAIL and pages.start else pages


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's rows. Row i stores its keys and values at index `start + i`.

    A row sees the `start` positions that are already stored, its ancestors, and itself. A span
    with parents is a tree: it is tentative until the program is told which path to keep.
    """

    tokens: Sequence[int]
    start: int
    pages: Mapping[Window, Sequence[int]]  # entries that no row can see are never read
    logits_indices: Mapping[
        int, SamplingParams
    ]  # the rows that yield logits, and how each picks its token
    parents: Sequence[int] | None = None  # an earlier row, or -1; None for a chain
    pinned: int = 0  # leading positions that stay in view of attention with a limited reach
    before: Sequence[int] = ()  # as `tokens_before` gives them
    shows_logits: bool = False  # whether they will be read: from far away, they come only then

    @property
    def has_branches(self) -> bool:
        return any(parent != row - 1 for row, parent in enumerate(self.parents or ()))

    def path(self, row: int) -> Sequence[int]:
        """The row's ancestors, oldest first, and then the row."""
        if self.parents is None:
            return range(row + 1)
        path = [row]
        while self.parents[path[-1]] >= 0:
            path.append(self.parents[path[-1]])
        return path[::-1]

    def filled(self, rows: int) -> list[tuple[int, int]]:
        """The f16 pages that so many rows complete, each with its entry in the tables."""
        entries = range(self.start // PAGE, (self.start + rows) // PAGE)
        return [(self.pages[TAIL][entry], entry) for entry in entries]

    def records(self, position: int) -> tuple[int | None, int]:
        """Where the states lie before this position, if anywhere, and after it."""
        table = self.pages[STATE]
        return table[(position - 1) // PAGE] if position else None, table[position // PAGE]

    def positions(self) -> Sequence[int]:
        if self.parents is None:
            return range(self.start, self.start + len(self.tokens))
        positions: list[int] = []
        for parent in self.parents:
            positions.append(self.start if parent < 0 else positions[parent] + 1)
        return positions


class AttentionMask(Enum):
    """What a row attends to. All but the first are for drafters."""

    CAUSAL = "its ancestors and itself, within a window that ends with it"
    STAIR = "the same, but the span's wanted rows share the window of the first of them"
    BLOCK = "the whole span, within that shared window"
    PAST = "only what was stored before the span"

    @property
    def is_causal(self) -> bool:
        return self in (AttentionMask.CAUSAL, AttentionMask.STAIR)

    @property
    def has_stairs(self) -> bool:
        return self in (AttentionMask.STAIR, AttentionMask.BLOCK)

    def reach(self, span: Span) -> tuple[int, int]:
        """For a row of depth 0: the position where its window ends, and the last it sees."""
        if self is AttentionMask.CAUSAL:
            return span.start, span.start
        if self is AttentionMask.PAST:
            return span.start, span.start - 1
        last = span.start + (len(span.tokens) - 1) * (self is AttentionMask.BLOCK)
        return span.start + min(span.logits_indices, default=0), last


Step: TypeAlias = Sequence[Span]
# For some trees of a step, by their place in it, the last row to keep.
Kept: TypeAlias = Mapping[int, int]


def kept_paths(step: Step, kept: Kept) -> list[tuple[int, Span, Sequence[int]]]:
    """Each of those trees with its place and the rows that it keeps."""
    for number, row in kept.items():
        if not (0 <= number < len(step) and 0 <= row < len(step[number].parents or ())):
            raise ValueError("only a row of a tree of the last step can be kept")
    return [(number, step[number], step[number].path(row)) for number, row in kept.items()]


@dataclass(frozen=True)
class Limits:
    """The largest step that a program takes."""

    rows: int
    logits_rows: int
    context: int
    pages: Mapping[Window, int]
    tree_rows: int = 0  # in all the trees of a step

    def __post_init__(self) -> None:
        if self.tree_rows > MAX_TREE_ROWS:
            raise ValueError(f"a tree has at most {MAX_TREE_ROWS} rows")

    def check(self, step: Step, vocabulary: int) -> None:
        """Kernels check nothing, so every size and id is checked here."""
        if not 0 < sum(len(span.tokens) for span in step) <= self.rows:
            raise ValueError(f"a step needs 1 to {self.rows} rows")
        if sum(len(span.logits_indices) for span in step) > self.logits_rows:
            raise ValueError(f"a step yields logits for at most {self.logits_rows} rows")
        if sum(len(span.tokens) for span in step if span.parents is not None) > self.tree_rows:
            raise ValueError(f"the trees of a step have at most {self.tree_rows} rows")
        for span in step:
            self._check_span(span, vocabulary)

    def _check_span(self, span: Span, vocabulary: int) -> None:
        rows = len(span.tokens)
        if not (rows and 0 <= span.start <= self.context - rows):
            raise ValueError("a span is empty or lies outside the context")
        _check_range("token", span.tokens, vocabulary)
        _check_range("wanted row", list(span.logits_indices), rows)
        for window, count in self.pages.items():
            table, end = span.pages[window], pages_for(span.start + rows)
            if len(table) < end:
                raise ValueError("a page table is too short for its span")
            _check_range("page", table[first_visible(span.start, window) // PAGE : end], count)
            _check_range("page", table[: window == TAIL], count)
        if span.parents is not None and not (
            len(span.parents) == rows and all(-1 <= p < row for row, p in enumerate(span.parents))
        ):
            raise ValueError("each row's parent must come before it")
        if (
            span.parents
            and TAIL in self.pages
            and max(span.positions()) > span.start + TAIL_POSITIONS
        ):
            raise ValueError(f"on a packed cache, a tree is at most {TAIL_POSITIONS} deep")
        if not 0 <= span.pinned <= self.context:
            raise ValueError("more positions are pinned than the context has")
        for draw in span.logits_indices.values():
            _check_range("adjusted token", list(draw.adjustments), vocabulary)


def _check_range(what: str, values: Sequence[int], stop: int) -> None:
    if values and not (min(values) >= 0 and max(values) < stop):
        raise ValueError(f"a {what} lies outside 0 to {stop - 1}")
