"""The ops of attention: positions, the cache, and what a row makes of it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stretto.formats.caches import F16, Basis, CacheFormat, as_half, basis_for, packed
from stretto.graph.cache_kinds import TAIL, CacheKind, attention_kind
from stretto.graph.ops import Context, Op, Rows
from stretto.graph.step import (
    PAGE,
    AttentionMask,
    Kept,
    Limits,
    Span,
    Window,
    first_visible,
    kept_paths,
)


@dataclass(frozen=True, eq=False, repr=False)
class Rotations(Op):
    """For each row's position, the cosines and then the sines of its angles."""

    frequencies: NDArray[np.float64]
    magnitude: float = 1.0
    growth: float = 0.0  # the magnitude is times 1 + growth * ln(1 + position // period)
    period: int = 1
    group: int = 1  # positions are rounded down to a multiple of it

    @cached_property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def define(self, context: Context, *inputs: Rows) -> Rows:
        positions = [at - at % self.group for span in context.step for at in span.positions()]
        angles = np.outer(positions, self.frequencies)
        grown = 1 + self.growth * np.log1p(np.array(positions)[:, None] // self.period)
        return np.asarray(
            np.hstack([np.cos(angles), np.sin(angles)]) * self.magnitude * grown, "f4"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Rope(Op):
    """Rotate the first `rotations.width` values of each head, two at a time."""

    x: Op
    rotations: Op
    head_size: int
    interleaved: bool  # value 2i pairs with 2i + 1; otherwise value i with the one half-way on

    def is_well_formed(self) -> bool:
        return self.x.width % self.head_size == 0 and self.rotations.width <= self.head_size

    def define(self, context: Context, *inputs: Rows) -> Rows:
        heads = inputs[0].reshape(len(inputs[0]), -1, self.head_size).copy()
        cos, sin = np.split(inputs[1][:, None], 2, axis=2)
        turned = heads[..., : self.rotations.width]
        a, b = (turned[..., ::2], turned[..., 1::2]) if self.interleaved else np.split(turned, 2, 2)
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos
        return heads.reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class KeyValues(Op):
    """Store each row's keys and values as f16 in its page, and in other formats pack full pages.

    The result is the cache itself: [page, position, head, key and value], with the packed pages
    behind the f16 ones.
    """

    keys: Op
    values: Op | int  # a number: so many last values of each key are its value too
    heads: int
    window: Window = None
    key_format: CacheFormat = F16
    value_format: CacheFormat = F16

    @property
    def key_size(self) -> int:
        return self.keys.width // self.heads

    @property
    def value_size(self) -> int:
        return self.values if isinstance(self.values, int) else self.values.width // self.heads

    @property
    def is_packed(self) -> bool:
        return not (self.key_format.is_float and self.value_format.is_float)

    @cached_property
    def kind(self) -> CacheKind:
        """The kind of the pages that hold this cache in its own format."""
        return attention_kind(self.window)

    @cached_property
    def f16_kind(self) -> CacheKind:
        """The kind of the f16 pages that new rows are written to."""
        return TAIL if self.is_packed else self.kind

    @cached_property
    def bases(self) -> tuple[Basis | None, Basis | None]:
        """In which keys and values are stored."""
        sizes = (self.key_size, self.value_size) * isinstance(self.values, int)
        return (
            basis_for(self.key_format, self.key_size, *sizes),
            basis_for(self.value_format, self.value_size, *sizes),
        )

    @property
    def stored_sizes(self) -> tuple[int, int]:
        keys, values = self.bases
        return keys.width if keys else self.key_size, values.width if values else self.value_size

    def is_well_formed(self) -> bool:
        if isinstance(self.values, int) and not (
            0 < self.values <= self.key_size
            and self.key_format == self.value_format
            and self.stored_sizes == (self.key_size, self.values)
        ):
            return False
        has_heads = all(op.width % self.heads == 0 for op in self.inputs)
        return has_heads and not self.only_logits_rows and self.value_format.sketches == 1

    def define(self, context: Context, *inputs: Rows) -> Rows:
        if self not in context.state:
            pages = sum(context.limits.pages[kind] for kind in {self.kind, self.f16_kind})
            context.state[self] = np.zeros((pages, PAGE, self.heads, sum(self.stored_sizes)), "f4")
        cache: Rows = context.state[self]
        heads = [x.reshape(len(x), self.heads, -1) for x in inputs]
        both = np.concatenate([turned(*pair) for pair in zip(heads, self.bases, strict=False)], 2)
        if isinstance(self.values, int):
            both = np.concatenate([both, both[..., -self.values :]], axis=2)
        rows = iter(as_half(both))
        for span in context.step:
            for index in range(span.start, span.start + len(span.tokens)):
                cache[span.pages[self.f16_kind][index // PAGE], index % PAGE] = next(rows)
            self._pack(context, span, 0 if span.parents else len(span.tokens))
        return cache

    def _pack(self, context: Context, span: Span, rows: int) -> None:
        cache = context.state[self]
        for page, entry in TAIL.filled_pages(span, rows) if self.is_packed else ():
            for head in range(self.heads):
                keys, values = np.split(cache[page, :, head], [self.stored_sizes[0]], axis=1)
                keys = packed(self.key_format, keys, is_keys=True)
                if isinstance(self.values, int):
                    values = keys[:, -self.values :]
                else:
                    values = packed(self.value_format, values, is_keys=False)
                place = context.limits.pages[TAIL] + span.pages[self.kind][entry]
                cache[place, :, head] = np.hstack([keys, values])

    def pages_of(self, limits: Limits, span: Span, position: int, indices: Rows) -> Rows:
        """Where a row at this position finds those indices."""
        entries = indices // PAGE
        pages: Rows = np.array(span.pages[self.kind])[entries]
        if not self.is_packed:
            return pages
        is_exact = (entries == 0) | (entries >= TAIL.first_entry(position))
        exact: Rows = np.array(span.pages[TAIL])[entries]
        return np.where(is_exact, exact, limits.pages[TAIL] + pages)

    def commit(self, context: Context, kept: Kept) -> None:
        cache = context.state[self]
        for _, span, path in kept_paths(context.step, kept):
            table = np.array(span.pages[self.f16_kind])
            old, new = span.start + np.array(path), span.start + np.arange(len(path))
            cache[table[new // PAGE], new % PAGE] = cache[table[old // PAGE], old % PAGE]
            self._pack(context, span, len(path))


def turned(heads: Rows, basis: Basis | None) -> Rows:
    return heads @ basis.matrix if basis else heads


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    """softmax(scale * q . k) v. Consecutive query heads share a head of the cache."""

    queries: Op
    cache: KeyValues
    scale: float
    sinks: NDArray[np.float32] | None = None  # for each head, the score of a key with no value
    sight: AttentionMask = AttentionMask.CAUSAL
    reach: int | None = None  # a window for a cache that has none; pinned positions stay in view

    @property
    def heads(self) -> int:
        return self.queries.width // self.cache.key_size

    @cached_property
    def width(self) -> int:
        return self.heads * self.cache.value_size

    @property
    def row_inputs(self) -> list[Op]:
        return [self.queries]

    def is_well_formed(self) -> bool:
        if (self.reach and self.cache.window) or (self.cache.is_packed and self.sight.has_stairs):
            return False
        has_sinks = self.sinks is None or len(self.sinks) == self.heads
        return has_sinks and self.queries.width % self.cache.keys.width == 0

    def _seen(self, context: Context, span: Span, row: int, cache: Rows) -> Rows:
        origin, last = self.sight.reach(span)
        indices = np.r_[: last + 1]
        if self.sight.is_causal:
            indices = np.r_[: span.start, span.start + np.array(span.path(row))]
        origin = len(indices) - 1 if self.sight is AttentionMask.CAUSAL else origin
        first = first_visible(origin, self.reach or self.cache.window)
        indices = np.r_[indices[: min(first, span.pinned if self.reach else 0)], indices[first:]]
        return np.asarray(
            cache[self.cache.pages_of(context.limits, span, origin, indices), indices % PAGE]
        )

    def define(self, context: Context, *inputs: Rows) -> Rows:
        queries, (key_basis, value_basis), results = iter(inputs[0]), self.cache.bases, []
        sinks = -np.inf if self.sinks is None else self.sinks.reshape(self.cache.heads, -1, 1)
        for span in context.step:
            for row in span.logits_indices if self.only_logits_rows else range(len(span.tokens)):
                seen = self._seen(context, span, row, inputs[1])
                k, v = np.split(seen, [self.cache.stored_sizes[0]], axis=2)
                q = next(queries).reshape(self.cache.heads, -1, self.cache.key_size)
                scores = np.einsum("hgd,phd->hgp", turned(q, key_basis), k) * self.scale
                top = np.maximum(scores.max(axis=2, keepdims=True), sinks)
                weights = np.exp(scores - top)
                weights /= weights.sum(axis=2, keepdims=True) + np.exp(sinks - top)
                heads = np.einsum("hgp,phd->hgd", weights, v)
                results.append((heads @ value_basis.matrix.T if value_basis else heads).ravel())
        return np.array(results, np.float32).reshape(-1, self.width)
