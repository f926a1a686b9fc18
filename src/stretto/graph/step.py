"""The one kind of step: rows of tokens, grouped by sequence.

Prefill is a long chain of rows, decoding is one row for each sequence, and a draft is a tree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

from stretto.graph.sampling import SamplingParams

if TYPE_CHECKING:
    from stretto.graph.cache_kinds import CacheKind

PAGE = 32  # positions in a page of keys and values
MAX_TREE_ROWS = 128
LOOK_BACK = 7  # tokens before a span that an op may read

# How many positions a row attends to, its own included, or None for all of them.
Window: TypeAlias = int | None


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


def tokens_before(tokens: Sequence[int], start: int) -> Sequence[int]:
    return tokens[max(start - LOOK_BACK, 0) : start]


def first_visible(position: int, window: Window) -> int:
    if window is None:
        return 0
    return max(0, position - window + 1)


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's rows. Row i stores its keys and values at index `start + i`.

    A row sees the `start` positions that are already stored, its ancestors, and itself. A span
    with parents is a tree: it is tentative until the program is told which path to keep.
    """

    tokens: Sequence[int]
    start: int
    pages: Mapping["CacheKind", Sequence[int]]  # entries that no row can see are never read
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
    pages: Mapping["CacheKind", int]
    tree_rows: int = 0  # in all the trees of a step

    def __post_init__(self) -> None:
        if self.tree_rows > MAX_TREE_ROWS:
            raise ValueError(f"a tree has at most {MAX_TREE_ROWS} rows")

    @cached_property
    def max_tree_depth(self) -> int:
        """How far a draft tree may extend past its root."""
        return min(
            (kind.max_tree_depth or self.context for kind in self.pages), default=self.context
        )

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
        for kind, count in self.pages.items():
            table, end = span.pages[kind], pages_for(span.start + rows)
            if len(table) < end:
                raise ValueError("a page table is too short for its span")
            _check_range("page", table[kind.first_entry(span.start) : end], count)
            if kind.keeps_first_page:
                _check_range("page", table[:1], count)
        if span.parents is not None and not (
            len(span.parents) == rows and all(-1 <= p < row for row, p in enumerate(span.parents))
        ):
            raise ValueError("each row's parent must come before it")
        if (
            rows > self.max_tree_depth
            and span.parents
            and max(span.positions()) > span.start + self.max_tree_depth
        ):
            raise ValueError(f"on this cache, a tree is at most {self.max_tree_depth} deep")
        if not 0 <= span.pinned <= self.context:
            raise ValueError("more positions are pinned than the context has")
        for draw in span.logits_indices.values():
            _check_range("adjusted token", list(draw.adjustments), vocabulary)


def _check_range(what: str, values: Sequence[int], stop: int) -> None:
    if values and not (min(values) >= 0 and max(values) < stop):
        raise ValueError(f"a {what} lies outside 0 to {stop - 1}")
