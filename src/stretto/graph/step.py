"""The input of one forward pass: a batch of token rows, grouped by sequence.

There is only one kind of step, so prefill, decode and speculation can share a batch (continuous
batching). Each sequence contributes a span of rows. In prefill the span is a chunk of the prompt,
in decode it is one row, and in speculative decoding it is a tree of drafted tokens.

The KV cache is paged, as in vLLM's PagedAttention. A page is what vLLM calls a block, and a span's
page tables (block tables) say which page holds each run of `PAGE` positions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.graph.sampling import SamplingParams

if TYPE_CHECKING:
    from stretto.graph.cache_kinds import CacheKind

PAGE = 32  # The positions in a page of the KV cache. Kernels and saved pages depend on this size.
MAX_TREE_ROWS = 128  # The most rows that the draft trees of one step may have together.
LOOK_BACK = 7  # How many tokens before a span an op may read, as n-gram embeddings do.

# How many positions a row attends to, its own included, or None for all of them.
Window: TypeAlias = int | None


def pages_for(positions: int) -> int:
    """The number of pages that hold that many positions."""
    return -(-positions // PAGE)


def tokens_before(tokens: Sequence[int], start: int) -> Sequence[int]:
    """The tokens that ops may read in front of a span that begins at `start`."""
    return tokens[max(start - LOOK_BACK, 0) : start]


def first_visible(position: int, window: Window, is_chunked: bool = False) -> int:
    """The oldest position that a row at `position` attends to.

    A chunked window does not slide: it starts anew at each multiple of its size.
    """
    if window is None:
        return 0
    if is_chunked:
        return position // window * window
    return max(0, position - window + 1)


@dataclass(frozen=True, slots=True)
class Placeholder:
    """The positions of a sequence that a picture, or one tile of it, takes in place of tokens.

    They are a grid of `height` by `width`, row after row.
    """

    start: int
    height: int
    width: int
    digest: bytes  # of everything that its embeddings depend on
    # Whether its rows attend to each other in both directions. A step cannot end among them.
    is_bidirectional: bool = False
    embeddings: NDArray[np.float32] | None = field(default=None, compare=False, repr=False)

    @property
    def end(self) -> int:
        return self.start + self.height * self.width

    @property
    def rope_lag(self) -> int:
        """By how much it sets M-RoPE back, in which it takes only its longer side's positions."""
        return self.height * self.width - max(self.height, self.width)

    def overlaps(self, start: int, end: int) -> bool:
        return self.start < end and start < self.end


def uncut_picture(pictures: Sequence[Placeholder], end: int) -> Placeholder | None:
    """The bidirectional picture that forbids a span to end before the position `end`, if any."""
    for picture in pictures:
        if picture.is_bidirectional and picture.start < end < picture.end:
            return picture
    return None


@dataclass(frozen=True, slots=True)
class Span:
    """The rows that one sequence has in a step. Row i writes to the KV cache at index `start + i`.

    A row attends to the `start` positions that are already cached, to its ancestors and to itself.
    Without `parents` the rows are a chain, in which each row follows the one before. With `parents`
    they are a draft tree, which stays tentative until `Program.commit` names the path to keep.
    """

    tokens: Sequence[int]
    start: int
    # The sequence's page table for each kind of cache. Entries that no row can see are never read.
    pages: Mapping["CacheKind", Sequence[int]]
    # The rows that yield logits, each with the parameters that sample its token.
    logits_indices: Mapping[int, SamplingParams]
    # Each row's parent: an earlier row, or -1 for a row that follows the cached positions.
    parents: Sequence[int] | None = None
    # How many leading positions stay visible when `--fa-window` limits attention.
    pinned: int = 0
    # The tokens in front of the span, as `tokens_before` gives them.
    before: Sequence[int] = ()
    # Whether the caller will read the logits. A remote device sends them only then.
    shows_logits: bool = False
    # Whether the caller reads only the hidden states, so that the output layer may be left out.
    needs_only_hidden: bool = False
    # For a cross-encoder: the row at which the second text of a pair begins, or 0 for one text.
    second_text_start: int = 0
    # The pictures that its rows belong to, with their embeddings.
    pictures: Sequence[Placeholder] = ()
    # The sum of `Placeholder.rope_lag` over the sequence's pictures before those.
    rope_lag: int = 0
    # The scale of each of the model's LoRA adapters. Without any, no adapter applies.
    adapter_scales: Sequence[float] = ()

    @property
    def has_branches(self) -> bool:
        """Whether the span is a tree that is more than a chain."""
        return any(parent != row - 1 for row, parent in enumerate(self.parents or ()))

    def path(self, row: int) -> Sequence[int]:
        """The row's ancestors, oldest first, and then the row itself."""
        if self.parents is None:
            return range(row + 1)
        path = [row]
        while self.parents[path[-1]] >= 0:
            path.append(self.parents[path[-1]])
        return path[::-1]

    def last_seen_row(self, row: int) -> int:
        """The last row of the bidirectional picture that the row belongs to, or else the row."""
        picture = uncut_picture(self.pictures, self.start + row + 1)
        return picture.end - 1 - self.start if picture else row

    def positions(self) -> Sequence[int]:
        """Each row's position in its sequence. Siblings in a tree have the same position."""
        if self.parents is None:
            return range(self.start, self.start + len(self.tokens))
        positions: list[int] = []
        for parent in self.parents:
            positions.append(self.start if parent < 0 else positions[parent] + 1)
        return positions


class AttentionMask(Enum):
    """What a row attends to. Models use the causal mask, and only drafters use the others."""

    CAUSAL = "its ancestors and itself, within a window that ends at the row"
    STAIR = "its ancestors and itself, within a window that ends at the span's first logits row"
    BLOCK = "the whole span, within a window that ends at the span's first logits row"
    PAST = "only what was cached before the span"

    @property
    def is_causal(self) -> bool:
        """Whether a row sees its ancestors and itself, and no other row of its span."""
        return self in (AttentionMask.CAUSAL, AttentionMask.STAIR)

    @property
    def has_stairs(self) -> bool:
        """Whether the span's rows share the window of its first logits row."""
        return self in (AttentionMask.STAIR, AttentionMask.BLOCK)

    def first_row_bounds(self, span: Span) -> tuple[int, int]:
        """For the span's first row: the position where its window ends, and the last it sees."""
        window_end = span.start
        if self.has_stairs:
            window_end += min(span.logits_indices, default=0)
        if self is AttentionMask.PAST:
            return window_end, span.start - 1
        if self is AttentionMask.BLOCK:
            return window_end, span.start + len(span.tokens) - 1
        return window_end, span.start


Step: TypeAlias = Sequence[Span]
# The accepted part of some of a step's trees: the last row to keep, by the span's index.
Kept: TypeAlias = Mapping[int, int]


def kept_paths(step: Step, kept: Kept) -> list[tuple[int, Span, Sequence[int]]]:
    """For each tree in `kept`: its index in the step, its span, and the rows that it keeps."""
    paths = []
    for index, row in kept.items():
        if not (0 <= index < len(step) and 0 <= row < len(step[index].parents or ())):
            raise ValueError("only a row of a tree of the last step can be kept")
        paths.append((index, step[index], step[index].path(row)))
    return paths


@dataclass(frozen=True)
class Limits:
    """The largest step that a program takes. Its buffers are allocated for these sizes."""

    rows: int
    logits_rows: int
    context: int  # the most positions that one sequence may have
    pages: Mapping["CacheKind", int]  # the size of each kind's pool
    tree_rows: int = 0  # in all the trees of a step together

    def __post_init__(self) -> None:
        if self.tree_rows > MAX_TREE_ROWS:
            raise ValueError(f"a tree has at most {MAX_TREE_ROWS} rows")

    @cached_property
    def max_tree_depth(self) -> int:
        """How many positions a draft tree may extend past its root."""
        depths = [kind.max_tree_depth for kind in self.pages if kind.max_tree_depth is not None]
        return min(depths, default=self.context)

    def check(self, step: Step, vocabulary: int) -> None:
        """Raise ValueError unless every size and id is in range. Kernels check none of them."""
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
        if not 0 <= span.pinned <= self.context:
            raise ValueError("more positions are pinned than the context has")
        _check_range("token", span.tokens, vocabulary)
        _check_range("logits index", list(span.logits_indices), rows)
        for params in span.logits_indices.values():
            _check_range("token with an adjusted logit", params.named_tokens, vocabulary)
        self._check_page_tables(span)
        if span.pictures:
            self._check_pictures(span)
        if span.parents is not None:
            self._check_tree(span, span.parents)

    def _check_page_tables(self, span: Span) -> None:
        end = pages_for(span.start + len(span.tokens))
        for kind, pool_size in self.pages.items():
            table = span.pages[kind]
            if len(table) < end:
                raise ValueError("a page table is too short for its span")
            _check_range("page", table[kind.first_entry(span.start) : end], pool_size)
            if kind.keeps_first_page:
                _check_range("page", table[:1], pool_size)

    def _check_pictures(self, span: Span) -> None:
        if span.parents is not None:
            raise ValueError("a draft tree cannot hold a picture")
        if uncut_picture(span.pictures, span.start + len(span.tokens)):
            raise ValueError("a span ends within a bidirectional picture")

    def _check_tree(self, span: Span, parents: Sequence[int]) -> None:
        rows = len(span.tokens)
        are_in_order = all(-1 <= parent < row for row, parent in enumerate(parents))
        if len(parents) != rows or not are_in_order:
            raise ValueError("each row's parent must come before it")
        if rows > self.max_tree_depth and max(span.positions()) > span.start + self.max_tree_depth:
            raise ValueError(f"this KV cache allows trees at most {self.max_tree_depth} deep")


def _check_range(what: str, values: Sequence[int], stop: int) -> None:
    if values and not (min(values) >= 0 and max(values) < stop):
        raise ValueError(f"a {what} lies outside 0 to {stop - 1}")
