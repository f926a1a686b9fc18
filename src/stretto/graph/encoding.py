"""The ops of encoders. Each span of a step is one whole input, so nothing is cached."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stretto.formats.model_file import Tensor
from stretto.graph.ops import Context, Embed, GatherRows, Op, Rows, logits_rows_of
from stretto.graph.step import Step


def rows_of_inputs(step: Step) -> list[range]:
    """The rows of each span. Raises ValueError unless every span is a whole input."""
    ranges = []
    first = 0
    for span in step:
        if span.start or span.parents is not None:
            raise ValueError("an encoder's span must be a chain that starts at position 0")
        ranges.append(range(first, first + len(span.tokens)))
        first += len(span.tokens)
    return ranges


@dataclass(frozen=True, eq=False, repr=False)
class TypeEmbed(Embed):
    """BERT's token types: row 0 of the table for a pair's first text, and row 1 for its second."""

    @property
    def vocabulary(self) -> int:
        """Any token id is safe, since none is read."""
        return 2**31

    def ids(self, step: Step) -> list[int]:
        second_type = min(1, self.table.rows - 1)  # RoBERTa has only one type.
        return [
            second_type if 0 < span.second_text_start <= row else 0
            for span in step
            for row in range(len(span.tokens))
        ]


@dataclass(frozen=True, eq=False, repr=False)
class ColumnLinear(Op):
    """The terms of x @ weight.T that come from a few columns of `x`, always in f32."""

    x: Op
    weight: Tensor
    columns: tuple[int, ...]

    @cached_property
    def width(self) -> int:
        return self.weight.rows

    @cached_property
    def factors(self) -> NDArray[np.float32]:
        """For each of the columns, its weight in every output."""
        return np.ascontiguousarray(self.weight.values()[:, self.columns].T)

    def is_well_formed(self) -> bool:
        are_in_range = all(0 <= column < self.x.width for column in self.columns)
        return bool(self.columns) and are_in_range and self.x.width == self.weight.columns

    def define(self, context: Context, *inputs: Rows) -> Rows:
        return np.asarray(inputs[0][:, self.columns] @ self.factors)


@dataclass(frozen=True, eq=False, repr=False)
class SpanAttention(Op):
    """softmax(scale * q . k) v among the rows of each span. Query heads share KV heads (GQA)."""

    queries: Op
    keys: Op
    values: Op
    kv_heads: int
    scale: float
    # How many rows a row sees on each side of itself. None means all of them.
    rows_before: int | None = None
    rows_after: int | None = None

    @property
    def key_size(self) -> int:
        return self.keys.width // self.kv_heads

    @property
    def value_size(self) -> int:
        return self.values.width // self.kv_heads

    @property
    def heads(self) -> int:
        return self.queries.width // self.key_size

    @cached_property
    def width(self) -> int:
        return self.heads * self.value_size

    def is_well_formed(self) -> bool:
        has_heads = self.keys.width % self.kv_heads == self.values.width % self.kv_heads == 0
        reaches = (self.rows_before or 0, self.rows_after or 0)
        return (
            has_heads
            and self.queries.width % self.keys.width == 0
            and all(0 <= reach < 2**31 for reach in reaches)
            and not self.only_logits_rows
        )

    def define(self, context: Context, *inputs: Rows) -> Rows:
        spans = rows_of_inputs(context.step)
        return np.vstack([self._attend(*(each[rows] for each in inputs)) for rows in spans])

    def _attend(self, queries: Rows, keys: Rows, values: Rows) -> Rows:
        # The axes are q and k for rows, h for a KV head, g for a query in its group, d for a value.
        length = len(queries)
        q = queries.reshape(length, self.kv_heads, -1, self.key_size)
        k = keys.reshape(length, self.kv_heads, -1)
        v = values.reshape(length, self.kv_heads, -1)
        scores = np.einsum("qhgd,khd->hgqk", q, k) * self.scale
        ahead = np.arange(length) - np.arange(length)[:, None]
        if self.rows_before is not None:
            scores[..., -ahead > self.rows_before] = -np.inf
        if self.rows_after is not None:
            scores[..., ahead > self.rows_after] = -np.inf
        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        weights /= weights.sum(axis=3, keepdims=True)
        return np.asarray(np.einsum("hgqk,khd->qhgd", weights, v)).reshape(length, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class MeanPool(GatherRows):
    """For each logits row, the mean of its span's rows up to and including that row."""

    def define(self, context: Context, *inputs: Rows) -> Rows:
        means = [
            inputs[0][rows[: last + 1]].mean(axis=0)
            for span, rows in zip(context.step, rows_of_inputs(context.step), strict=True)
            for last in span.logits_indices
        ]
        return np.array(means, np.float32).reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class MergeRows(GatherRows):
    """For each logits row, the `count` rows that end at it: side by side, or else their mean.

    Rows that would lie before the step's first are taken to be that one.
    """

    count: int
    averages: bool = False

    @cached_property
    def width(self) -> int:
        return self.x.width if self.averages else self.count * self.x.width

    def define(self, context: Context, *inputs: Rows) -> Rows:
        lasts = np.array(logits_rows_of(context.step), int)
        groups = inputs[0][np.maximum(lasts[:, None] + np.arange(1 - self.count, 1), 0)]
        return np.asarray(groups.mean(axis=1) if self.averages else groups).reshape(-1, self.width)
