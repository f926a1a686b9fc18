"""The ops of attention: positions, the cache, and what a row makes of it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stretto.graph.ops import Context, Op, Rows
from stretto.graph.step import PAGE, Kept, Sight, Window, first_visible, kept_paths


@dataclass(frozen=True, eq=False, repr=False)
class Rotations(Op):
    """For each row's position, the cosines and then the sines of its angles."""

    frequencies: NDArray[np.float64]
    magnitude: float = 1.0
    growth: float = 0.0  # the magnitude is times 1 + growth * ln(1 + position // period)
    period: int = 1

    @cached_property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def define(self, context: Context, *inputs: Rows) -> Rows:
        positions = [position for span in context.step for position in span.positions()]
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
    adjacent: bool  # value 2i pairs with 2i + 1; otherwise value i with the one half-way on

    def is_well_formed(self) -> bool:
        return self.x.width % self.head_size == 0 and self.rotations.width <= self.head_size

    def define(self, context: Context, *inputs: Rows) -> Rows:
        heads = inputs[0].reshape(len(inputs[0]), -1, self.head_size).copy()
        cos, sin = np.split(inputs[1][:, None], 2, axis=2)
        turned = heads[..., : self.rotations.width]
        a, b = (turned[..., ::2], turned[..., 1::2]) if self.adjacent else np.split(turned, 2, 2)
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos
        return heads.reshape(-1, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class KeyValues(Op):
    """Store each row's keys and values as f16 in its page. The result is the cache itself."""

    keys: Op
    values: Op | int  # a number: so many last values of each key are its value too
    heads: int
    window: Window = None

    @property
    def key_size(self) -> int:
        return self.keys.width // self.heads

    @property
    def value_size(self) -> int:
        return self.values if isinstance(self.values, int) else self.values.width // self.heads

    def is_well_formed(self) -> bool:
        if isinstance(self.values, int) and not 0 < self.values <= self.key_size:
            return False
        return not self.only_wanted and all(op.width % self.heads == 0 for op in self.inputs)

    def define(self, context: Context, *inputs: Rows) -> Rows:
        if self not in context.state:
            shape = (context.limits.pages[self.window], PAGE, self.heads)
            context.state[self] = np.zeros((*shape, self.key_size + self.value_size), np.float16)
        cache: Rows = context.state[self]
        largest = np.finfo(np.float16).max
        both = np.concatenate([x.reshape(len(x), self.heads, -1) for x in inputs], axis=2)
        if isinstance(self.values, int):
            both = np.concatenate([both, both[..., -self.values :]], axis=2)
        rows = iter(both.clip(-largest, largest))
        for span in context.step:
            for index in range(span.start, span.start + len(span.tokens)):
                cache[span.pages[self.window][index // PAGE], index % PAGE] = next(rows)
        return cache

    def keep(self, context: Context, kept: Kept) -> None:
        cache = context.state[self]
        for _, span, path in kept_paths(context.step, kept):
            table = np.array(span.pages[self.window])
            old, new = span.start + np.array(path), span.start + np.arange(len(path))
            cache[table[new // PAGE], new % PAGE] = cache[table[old // PAGE], old % PAGE]


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    """softmax(scale * q . k) v. Consecutive query heads share a head of the cache."""

    queries: Op
    cache: KeyValues
    scale: float
    sinks: NDArray[np.float32] | None = None  # for each head, the score of a key with no value
    sight: Sight = Sight.CAUSAL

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
        has_sinks = self.sinks is None or len(self.sinks) == self.heads
        return has_sinks and self.queries.width % self.cache.keys.width == 0

    def define(self, context: Context, *inputs: Rows) -> Rows:
        queries, cache, window, results = iter(inputs[0]), inputs[1], self.cache.window, []
        sinks = -np.inf if self.sinks is None else self.sinks.reshape(self.cache.heads, -1, 1)
        for span in context.step:
            for row in span.wanted if self.only_wanted else range(len(span.tokens)):
                origin, last = self.sight.reach(span)
                indices = np.r_[: last + 1]
                if self.sight.is_causal:
                    indices = np.r_[: span.start, span.start + np.array(span.path(row))]
                origin = len(indices) - 1 if self.sight is Sight.CAUSAL else origin
                indices = indices[first_visible(origin, window) :]
                seen = cache[np.array(span.pages[window])[indices // PAGE], indices % PAGE]
                k, v = np.split(seen.astype(np.float32), [self.cache.key_size], axis=2)
                q = next(queries).reshape(self.cache.heads, -1, self.cache.key_size)
                scores = np.einsum("hgd,phd->hgp", q, k) * self.scale
                top = np.maximum(scores.max(axis=2, keepdims=True), sinks)
                weights = np.exp(scores - top)
                weights /= weights.sum(axis=2, keepdims=True) + np.exp(sinks - top)
                results.append(np.einsum("hgp,phd->hgd", weights, v).reshape(-1))
        return np.array(results, np.float32).reshape(-1, self.width)
