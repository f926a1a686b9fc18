"""The ops of attention: RoPE, the paged KV cache, and attention over that cache."""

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
    """For each row's position, the cosines and then the sines of RoPE's angles."""

    frequencies: NDArray[np.float64]  # the angle per position, for each pair of values
    magnitude: float = 1.0
    # The magnitude is multiplied by 1 + growth * ln(1 + (position + growth_offset) // period).
    growth: float = 0.0
    period: int = 1
    group: int = 1  # Positions are rounded down to a multiple of this.
    growth_offset: int = 0

    @cached_property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def define(self, context: Context, *inputs: Rows) -> Rows:
        positions = np.array([position for span in context.step for position in span.positions()])
        positions -= positions % self.group
        angles = np.outer(positions, self.frequencies)
        gain = 1 + self.growth * np.log1p((positions[:, None] + self.growth_offset) // self.period)
        cos_and_sin = np.hstack([np.cos(angles), np.sin(angles)])
        return np.asarray(cos_and_sin * self.magnitude * gain, np.float32)


@dataclass(frozen=True, eq=False, repr=False)
class Rope(Op):
    """Rotate the first `rotations.width` values of each head, two at a time."""

    x: Op
    rotations: Op
    head_size: int
    interleaved: bool  # Value 2i pairs with 2i + 1. Otherwise the first half pairs with the second.

    def is_well_formed(self) -> bool:
        return self.x.width % self.head_size == 0 and self.rotations.width <= self.head_size

    def define(self, context: Context, *inputs: Rows) -> Rows:
        heads = inputs[0].reshape(len(inputs[0]), -1, self.head_size).copy()
        cos, sin = np.split(inputs[1][:, None], 2, axis=2)
        rotated = heads[..., : self.rotations.width]
        if self.interleaved:
            a, b = rotated[..., ::2], rotated[..., 1::2]
        else:
            a, b = np.split(rotated, 2, axis=2)
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos
        return heads.reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class KeyValues(Op):
    """A layer's KV cache. It stores each row's keys and values in the row's page, as f16.

    A quantised cache also quantises each page once that is full. The op's result is the cache
    itself, as [page][position][head][key and value], with the f16 pages before the quantised ones.
    """

    keys: Op
    values: Op | int  # In latent attention, a number: each key's last values are its value too.
    heads: int
    window: Window = None
    key_format: CacheFormat = F16
    value_format: CacheFormat = F16
    # Whether a back end may hold 16-bit integers in place of f16, and round queries and attention
    # weights likewise. Quantised matmuls round their activations to int8, which is far coarser.
    allows_integers: bool = False
    # Whether only its own layer reads it, and only in the step that fills it, as in a vision tower.
    is_transient: bool = False

    @property
    def key_size(self) -> int:
        return self.keys.width // self.heads

    @property
    def value_size(self) -> int:
        return self.values if isinstance(self.values, int) else self.values.width // self.heads

    @property
    def is_packed(self) -> bool:
        """Whether full pages are quantised."""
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
        """The rotated bases in which keys and values are stored, where their formats have one."""
        # A latent key's basis must not mix the part that serves as its value with the rest.
        sizes = (self.key_size, self.value_size) if isinstance(self.values, int) else ()
        return (
            basis_for(self.key_format, self.key_size, *sizes),
            basis_for(self.value_format, self.value_size, *sizes),
        )

    @property
    def stored_sizes(self) -> tuple[int, int]:
        """The sizes of a stored key and a stored value, which a basis may pad."""
        key_basis, value_basis = self.bases
        key_size = key_basis.width if key_basis else self.key_size
        value_size = value_basis.width if value_basis else self.value_size
        return key_size, value_size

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
        stored = [in_basis(x, basis) for x, basis in zip(heads, self.bases, strict=False)]
        both = np.concatenate(stored, axis=2)
        if isinstance(self.values, int):
            both = np.concatenate([both, both[..., -self.values :]], axis=2)
        rows = iter(as_half(both))
        for span in context.step:
            for index in range(span.start, span.start + len(span.tokens)):
                cache[span.pages[self.f16_kind][index // PAGE], index % PAGE] = next(rows)
            if not span.parents:  # A draft tree's pages are quantised when it is committed.
                self._quantise_full_pages(context, span, len(span.tokens))
        return cache

    def _quantise_full_pages(self, context: Context, span: Span, rows: int) -> None:
        if not self.is_packed:
            return
        cache = context.state[self]
        for page, entry in TAIL.filled_pages(span, rows):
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
        """The page from which a row at `position` reads each of these indices of its sequence."""
        entries = indices // PAGE
        pages: Rows = np.array(span.pages[self.kind])[entries]
        if not self.is_packed:
            return pages
        is_f16 = (entries == 0) | (entries >= TAIL.first_entry(position))
        f16_pages: Rows = np.array(span.pages[TAIL])[entries]
        return np.where(is_f16, f16_pages, limits.pages[TAIL] + pages)

    def commit(self, context: Context, kept: Kept) -> None:
        cache = context.state[self]
        for _, span, path in kept_paths(context.step, kept):
            table = np.array(span.pages[self.f16_kind])
            old = span.start + np.array(path)
            new = span.start + np.arange(len(path))
            cache[table[new // PAGE], new % PAGE] = cache[table[old // PAGE], old % PAGE]
            self._quantise_full_pages(context, span, len(path))


def in_basis(heads: Rows, basis: Basis | None) -> Rows:
    """The heads in the basis in which the cache stores them."""
    return heads @ basis.matrix if basis else heads


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    """softmax(scale * q . k) v. Consecutive query heads share a KV head (GQA)."""

    queries: Op
    cache: KeyValues
    scale: float
    sinks: NDArray[np.float32] | None = None  # for each head, the score of a key with no value
    mask: AttentionMask = AttentionMask.CAUSAL
    # The window of `--fa-window`, for a cache that has none. Pinned positions stay visible.
    lossy_window: int | None = None
    softcap: float = 0.0  # Unless it is 0, each score becomes softcap * tanh(score / softcap).
    # Whether a row sees only its own chunk of positions. A chunk is as long as the cache's window.
    is_chunked: bool = False
    # Whether a row of a bidirectional picture also sees that picture's later rows.
    sees_whole_pictures: bool = False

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
        if self.lossy_window and self.cache.window:
            return False
        if self.is_chunked and not (self.cache.window and self.mask is AttentionMask.CAUSAL):
            return False
        if self.sees_whole_pictures and self.mask is not AttentionMask.CAUSAL:
            return False
        if self.cache.is_packed and self.mask.has_stairs:
            return False
        sinks_fit = self.sinks is None or len(self.sinks) == self.heads
        return sinks_fit and self.queries.width % self.cache.keys.width == 0

    def _visible(self, context: Context, span: Span, row: int, cache: Rows) -> Rows:
        """The keys and values that a row attends to, as [position][head][key and value]."""
        window_end, last = self.mask.first_row_bounds(span)
        indices = np.arange(last + 1)
        if self.mask.is_causal:
            indices = np.r_[: span.start, span.start + np.array(span.path(row))]
        if self.mask is AttentionMask.CAUSAL:
            window_end = len(indices) - 1
        if self.sees_whole_pictures and span.pictures:
            indices = np.arange(span.start + span.last_seen_row(row) + 1)
        first = first_visible(window_end, self.lossy_window or self.cache.window, self.is_chunked)
        pinned = min(first, span.pinned) if self.lossy_window else 0
        indices = np.r_[indices[:pinned], indices[first:]]
        pages = self.cache.pages_of(context.limits, span, window_end, indices)
        return np.asarray(cache[pages, indices % PAGE])

    def define(self, context: Context, *inputs: Rows) -> Rows:
        queries = iter(inputs[0])
        results = []
        for span in context.step:
            rows = span.logits_indices if self.only_logits_rows else range(len(span.tokens))
            for row in rows:
                visible = self._visible(context, span, row, inputs[1])
                results.append(self._attend(next(queries), visible))
        return np.array(results, np.float32).reshape(-1, self.width)

    def _attend(self, query: Rows, visible: Rows) -> Rows:
        # The axes are h for a KV head, g for a query in its group, p for a position, d for a value.
        key_basis, value_basis = self.cache.bases
        k, v = np.split(visible, [self.cache.stored_sizes[0]], axis=2)
        q = in_basis(query.reshape(self.cache.heads, -1, self.cache.key_size), key_basis)
        sinks = -np.inf if self.sinks is None else self.sinks.reshape(self.cache.heads, -1, 1)
        scores = np.einsum("hgd,phd->hgp", q, k) * self.scale
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        top = np.maximum(scores.max(axis=2, keepdims=True), sinks)
        weights = np.exp(scores - top)
        weights /= weights.sum(axis=2, keepdims=True) + np.exp(sinks - top)
        heads = np.einsum("hgp,phd->hgd", weights, v)
        if value_basis:
            heads = heads @ value_basis.matrix.T
        return np.asarray(heads).ravel()
