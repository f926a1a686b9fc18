"""Attention to a few of many positions, which are taken in groups of consecutive ones."""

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
    """Store as f16 the last row of each group of `period` positions, whole, in that row's page.

    A tree's rows lie aside until they are kept.
    """

    x: Op
    period: int = 1
    window: Window = None

    @cached_property
    def kind(self) -> CacheKind:
        return attention_kind(self.window)

    @property
    def slots(self) -> int:
        """In a page."""
        return -(-PAGE // self.period)

    def is_well_formed(self) -> bool:
        return self.period > 0 and not self.only_logits_rows

    def define(self, context: Context, *inputs: Rows) -> Rows:
        shape, rows = (
            (context.limits.pages[self.kind], self.slots, self.width),
            as_half(inputs[0]),
        )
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
        return span.pages[self.kind][position // PAGE], position % PAGE // self.period

    def _store(self, context: Context, span: Span, row: int, position: int) -> None:
        pages, aside = context.state[self]
        if (position + 1) % self.period == 0:
            pages[self._place(span, position)] = aside[id(span), row]

    def read(self, context: Context, span: Span, row: int, groups: Rows) -> Rows:
        """The entries of those groups, on the way to a row."""
        (pages, aside), path = context.state[self], span.path(row)
        found = [
            pages[self._place(span, at)]
            if at < span.start
            else aside[id(span), path[at - span.start]]
            for at in ((groups + 1) * self.period - 1).tolist()
        ]
        return np.array(found, np.float32).reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class TopKIndexer(Op):
    """The numbers of the `budget` best complete groups, ascending, and then zeros.

    A group scores the sum over heads of weight * relu(query . key). Ties go to the earliest.
    """

    queries: Op
    keys: Entries
    budget: int
    weights: Op | None = None  # of each head; all 1 without them

    @property
    def heads(self) -> int:
        return self.queries.width // self.keys.width

    @cached_property
    def width(self) -> int:
        return self.budget

    def is_well_formed(self) -> bool:
        has_weights = self.weights is None or self.weights.width == self.heads
        has_heads = self.queries.width % self.keys.width == 0
        return has_weights and has_heads and self.budget > 0 and self.keys.window is None

    def define(self, context: Context, *inputs: Rows) -> Rows:
        chosen = np.zeros((len(inputs[0]), self.budget), np.float32)
        for n, (span, row, position) in enumerate(_rows(context.step)):
            keys = self.keys.read(context, span, row, np.arange((position + 1) // self.keys.period))
            matches = np.maximum(keys @ inputs[0][n].reshape(self.heads, -1).T, 0)
            scores = matches @ inputs[2][n] if self.weights else matches.sum(axis=1)
            best = np.sort(np.argsort(-scores, kind="stable")[: self.budget])
            chosen[n, : len(best)] = best
        return chosen


@dataclass(frozen=True, eq=False, repr=False)
class SparseAttention(Op):
    """softmax(scale * q . k) v over the chosen groups, or all, and then the recent positions.

    With `summaries`, a group is seen as its entry there, and the recent positions are the window of
    `cache`. Otherwise it is seen position by position, and they are those of the unfinished group.
    """

    queries: Op
    cache: Entries  # for each of its heads a key, and then a value unless the key is that too
    cache_heads: int
    size: int  # of a query, a key and a value
    scale: float
    choice: TopKIndexer | None = None
    summaries: Entries | None = None
    sinks: NDArray[np.float32] | None = None  # for each head, the score of a key with no value

    @property
    def heads(self) -> int:
        return self.queries.width // self.size

    @property
    def period(self) -> int:
        """Of the groups; 0 if there are none."""
        groups = self.summaries or (self.choice and self.choice.keys)
        return groups.period if groups else 0

    @property
    def opens_groups(self) -> bool:
        return bool(self.choice and not self.summaries)

    def is_well_formed(self) -> bool:
        keys, far = self.cache_heads * self.size, self.summaries or self.cache
        return (
            self.cache.period == 1
            and self.queries.width % keys == 0
            and far.width == self.cache.width in (keys, 2 * keys)
            and not (self.period and far.window)
            and (self.choice is None or self.choice.keys.period == self.period)
            and (self.sinks is None or len(self.sinks) == self.heads)
        )

    def _seen(self, context: Context, span: Span, row: int, position: int, chosen: Rows) -> Rows:
        complete = (position + 1) // self.period if self.period else 0
        groups = chosen[:complete].astype(int) if self.choice else np.arange(complete)
        if self.opens_groups:
            opened = (groups[:, None] * self.period + np.arange(self.period)).ravel()
            positions = np.r_[opened, complete * self.period : position + 1]
            return self.cache.read(context, span, row, positions)
        recent = np.arange(first_visible(position, self.cache.window), position + 1)
        far = (self.summaries or self.cache).read(context, span, row, groups)
        return np.vstack([far, self.cache.read(context, span, row, recent)])

    def define(self, context: Context, *inputs: Rows) -> Rows:
        given, results = dict(zip(self.inputs, inputs, strict=True)), []
        sinks = -np.inf if self.sinks is None else self.sinks.reshape(self.cache_heads, -1, 1)
        for n, place in enumerate(_rows(context.step)):
            seen = self._seen(
                context, *place, given[self.choice][n] if self.choice else np.empty(0)
            )
            seen = seen.reshape(len(seen), self.cache_heads, -1, self.size)
            q = given[self.queries][n].reshape(self.cache_heads, -1, self.size)
            scores = np.einsum("hgd,phd->hgp", q, seen[:, :, 0]) * self.scale
            total = np.logaddexp(np.logaddexp.reduce(scores, axis=2, keepdims=True), sinks)
            results.append(np.einsum("hgp,phd->hgd", np.exp(scores - total), seen[:, :, -1]))
        return np.array(results, np.float32).reshape(-1, self.width)
