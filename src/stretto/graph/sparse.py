"""Sparse attention: a row attends to a few groups of consecutive positions, and to recent ones.

`Entries` is the cache, `TopKIndexer` selects the groups, and `SparseAttention` attends to them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stretto.formats.caches import as_half
from stretto.graph.cache_kinds import CacheKind, attention_kind
from stretto.graph.ops import Context, Op, Rows
from stretto.graph.step import PAGE, Kept, Span, Step, Window, first_visible, kept_paths


def _rows(step: Step) -> Iterator[tuple[Span, int, int]]:
    """Each row's span, its number there, and its position."""
    for span in step:
        yield from ((span, row, position) for row, position in enumerate(span.positions()))


@dataclass(frozen=True, eq=False, repr=False)
class Entries(Op):
    """A cache with one f16 entry for each group of `period` positions: the group's last row.

    An entry lies in that row's page. A draft tree's rows are held aside until they are committed.
    """

    x: Op
    period: int = 1
    window: Window = None

    @cached_property
    def kind(self) -> CacheKind:
        return attention_kind(self.window)

    @property
    def slots(self) -> int:
        """The most entries that one page holds."""
        return -(-PAGE // self.period)

    def is_well_formed(self) -> bool:
        return self.period > 0 and not self.only_logits_rows

    def define(self, context: Context, *inputs: Rows) -> Rows:
        shape = (context.limits.pages[self.kind], self.slots, self.width)
        rows = as_half(inputs[0])
        pages = context.state[self][0] if self in context.state else np.zeros(shape, np.float32)
        aside: dict[tuple[int, int], Rows] = {}
        context.state[self] = pages, aside
        for (span, row, position), values in zip(_rows(context.step), rows, strict=True):
            aside[id(span), row] = values
            if span.parents is None:
                self._store(context, span, row, position)
        return rows

    def commit(self, context: Context, kept: Kept) -> None:
        for _, span, path in kept_paths(context.step, kept):
            for position, row in enumerate(path, span.start):
                self._store(context, span, row, position)

    def _place(self, span: Span, position: int) -> tuple[int, int]:
        """The page and the slot of the entry that ends at this position."""
        return span.pages[self.kind][position // PAGE], position % PAGE // self.period

    def _store(self, context: Context, span: Span, row: int, position: int) -> None:
        pages, aside = context.state[self]
        if (position + 1) % self.period == 0:
            pages[self._place(span, position)] = aside[id(span), row]

    def read(self, context: Context, span: Span, row: int, groups: Rows) -> Rows:
        """The entries of these groups, as the row sees them along its path in the span."""
        pages, aside = context.state[self]
        path = span.path(row)
        found = []
        for group in groups.tolist():
            last = (group + 1) * self.period - 1
            if last < span.start:
                found.append(pages[self._place(span, last)])
            else:
                found.append(aside[id(span), path[last - span.start]])
        return np.array(found, np.float32).reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class TopKIndexer(Op):
    """The indices of the `top_k` best complete groups in ascending order, padded with zeros.

    A group's score is the sum over heads of weight * relu(query . key). A tie goes to the earliest.
    """

    queries: Op
    keys: Entries
    top_k: int
    weights: Op | None = None  # one for each head; by default all are 1

    @property
    def heads(self) -> int:
        return self.queries.width // self.keys.width

    @cached_property
    def width(self) -> int:
        return self.top_k

    def is_well_formed(self) -> bool:
        weights_fit = self.weights is None or self.weights.width == self.heads
        heads_fit = self.queries.width % self.keys.width == 0
        return weights_fit and heads_fit and self.top_k > 0 and self.keys.window is None

    def define(self, context: Context, *inputs: Rows) -> Rows:
        chosen = np.zeros((len(inputs[0]), self.top_k), np.float32)
        for index, (span, row, position) in enumerate(_rows(context.step)):
            keys = self.keys.read(context, span, row, np.arange((position + 1) // self.keys.period))
            matches = np.maximum(keys @ inputs[0][index].reshape(self.heads, -1).T, 0)
            scores = matches @ inputs[2][index] if self.weights else matches.sum(axis=1)
            best = np.sort(np.argsort(-scores, kind="stable")[: self.top_k])
            chosen[index, : len(best)] = best
        return chosen


@dataclass(frozen=True, eq=False, repr=False)
class SparseAttention(Op):
    """softmax(scale * q . k) v over the selected groups, or all, and then the recent positions.

    With `summaries`, a row attends to each group's compressed entry there, and the recent positions
    are the window of `cache`. Without them, it attends to every position of each selected group,
    and the recent positions are those of the unfinished group.
    """

    queries: Op
    cache: Entries  # for each of its heads a key, and then a value unless the key is that too
    cache_heads: int
    size: int  # of a query, a key and a value
    scale: float
    indexer: TopKIndexer | None = None
    summaries: Entries | None = None
    sinks: NDArray[np.float32] | None = None  # for each head, the score of a key with no value

    @property
    def heads(self) -> int:
        return self.queries.width // self.size

    @property
    def period(self) -> int:
        """The positions in a group, or 0 if there are no groups."""
        groups = self.summaries or (self.indexer and self.indexer.keys)
        return groups.period if groups else 0

    @property
    def expands_groups(self) -> bool:
        """Whether a row attends to every position of a selected group, and not to a summary."""
        return bool(self.indexer and not self.summaries)

    def is_well_formed(self) -> bool:
        key_width = self.cache_heads * self.size
        grouped = self.summaries or self.cache
        return (
            self.cache.period == 1
            and self.queries.width % key_width == 0
            and grouped.width == self.cache.width
            and self.cache.width in (key_width, 2 * key_width)
            and not (self.period and grouped.window)
            and (self.indexer is None or self.indexer.keys.period == self.period)
            and (self.sinks is None or len(self.sinks) == self.heads)
        )

    def _visible(
        self, context: Context, span: Span, row: int, position: int, selected: Rows
    ) -> Rows:
        """The cache entries that a row attends to. `selected` is the indexer's row, if any."""
        complete = (position + 1) // self.period if self.period else 0
        groups = selected[:complete].astype(int) if self.indexer else np.arange(complete)
        if self.expands_groups:
            in_groups = (groups[:, None] * self.period + np.arange(self.period)).ravel()
            positions = np.r_[in_groups, complete * self.period : position + 1]
            return self.cache.read(context, span, row, positions)
        recent = np.arange(first_visible(position, self.cache.window), position + 1)
        summaries = (self.summaries or self.cache).read(context, span, row, groups)
        return np.vstack([summaries, self.cache.read(context, span, row, recent)])

    def define(self, context: Context, *inputs: Rows) -> Rows:
        rows_of = dict(zip(self.inputs, inputs, strict=True))
        sinks = -np.inf if self.sinks is None else self.sinks.reshape(self.cache_heads, -1, 1)
        results = []
        for index, (span, row, position) in enumerate(_rows(context.step)):
            selected = rows_of[self.indexer][index] if self.indexer else np.empty(0)
            visible = self._visible(context, span, row, position, selected)
            visible = visible.reshape(len(visible), self.cache_heads, -1, self.size)
            k, v = visible[:, :, 0], visible[:, :, -1]
            q = rows_of[self.queries][index].reshape(self.cache_heads, -1, self.size)
            scores = np.einsum("hgd,phd->hgp", q, k) * self.scale
            log_total = np.logaddexp(np.logaddexp.reduce(scores, axis=2, keepdims=True), sinks)
            results.append(np.einsum("hgp,phd->hgd", np.exp(scores - log_total), v))
        return np.array(results, np.float32).reshape(-1, self.width)
