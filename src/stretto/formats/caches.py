"""Formats of cached keys and values: their declarations, and their meaning in NumPy.

A head is first turned by a fixed rotation, which spreads any outlier over all its values. Once a
page is full it is packed, and each value then reads as

    level[code] / 128 * scale + mean

where a level is a signed byte, a scale belongs to a position, and a mean, which only keys have, to
a channel of that page.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

RUN = 32  # codes that are packed together: of a key's channels, or of a value's positions
UNIT = 128
# A trellis walks a run in this order, which is that of the bits in its word.
WALK = tuple(4 * (step % 8) + step // 8 for step in range(RUN))


@dataclass(frozen=True)
class CacheFormat:
    name: str
    fields: tuple[int, ...]  # widths of the parts of a code, highest first; 16 or 32 for a float
    levels: tuple[int, ...] = ()  # ascending; without them a code is its own level
    # Levels in one deviation of a head, whose length then gives its scale. Without it, each run of
    # channels has a scale that puts its peak at the lowest level.
    spread: float = 0
    centres_keys: bool = True
    is_trellis: bool = False  # whether a code's last bit is a branch: see `subset`
    sketches: int = 1  # rotations of a key that are stored side by side
    gain: float = 1.0

    @property
    def bits(self) -> int:
        return sum(self.fields)

    @property
    def is_float(self) -> bool:
        return self.bits >= 16

    @property
    def thresholds(self) -> list[float]:
        return [(low + high) / 2 for low, high in pairwise(self.levels)]

    def __repr__(self) -> str:
        return f"{self.name}{self.fields}{self.levels}{self.spread}"


def _for_gaussians(name: str, fields: tuple[int, ...], *upper: float, **more: bool) -> CacheFormat:
    """From the upper half of the levels for a deviation of 1."""
    spread = 127 / upper[-1]
    levels = tuple(round(level * spread) for level in (*(-x for x in upper[::-1]), *upper))
    return CacheFormat(name, fields, levels, spread, **more)


F16, F32 = CacheFormat("f16", (16,)), CacheFormat("f32", (32,))
CACHE_FORMATS = {
    format.name: format
    for format in (
        F16,
        CacheFormat("q8_0", (8,), centres_keys=False),
        CacheFormat("q4_0", (4,), tuple(range(-128, 128, 16))),
        # Lloyd-Max levels, and for the trellis those on which its own encoder settles.
        _for_gaussians("turbo4", (4,), 0.1284, 0.388, 0.6568, 0.9423, 1.2562, 1.618, 2.069, 2.7326),
        _for_gaussians("turbo3", (2, 1), 0.2451, 0.756, 1.3439, 2.1519),
        _for_gaussians(
            "tcq3", (2, 1), 0.089, 0.309, 0.505, 0.743, 0.983, 1.291, 1.699, 2.361, is_trellis=True
        ),
        # The gain makes a score unbiased.
        CacheFormat("qjl", (1,), (-127, 127), 127, sketches=2, gain=math.sqrt(math.pi / 2)),
    )
}


@dataclass(frozen=True)
class Basis:
    """Random signs and then a Walsh-Hadamard transform of each `block`. Dot products stay."""

    size: int  # of a head, which zeros fill up to whole runs
    block: int
    sketches: int = 1

    @property
    def padded(self) -> int:
        return self.size + -self.size % RUN

    @property
    def width(self) -> int:
        return self.sketches * self.padded

    @property
    def norm(self) -> float:
        return 1 / math.sqrt(self.block * self.sketches)

    def signs(self, sketch: int) -> list[float]:
        """They count from the end, so that a latent key and its value turn alike."""
        noise = hashlib.shake_128(bytes([sketch])).digest(self.padded)
        return [1.0 if byte % 2 else -1.0 for byte in reversed(noise)]

    @cached_property
    def matrix(self) -> Floats:
        """[size, width]"""
        i = np.arange(self.padded)
        turn = (-1.0) ** np.bitwise_count(i[:, None] & i & (self.block - 1))
        turn *= (i[:, None] // self.block == i // self.block) * self.norm
        sketches = [np.array(self.signs(n))[:, None] * turn for n in range(self.sketches)]
        return np.hstack(sketches)[: self.size].astype(np.float32)


def basis_for(format: CacheFormat, size: int, *other_sizes: int) -> Basis | None:
    """With the largest block that divides all the sizes."""
    whole = math.gcd(*(each + -each % RUN for each in (size, *other_sizes)))
    return None if format.is_float else Basis(size, whole & -whole, format.sketches)


def subset(branches: int) -> int:
    """Which quarter of the levels the last three branches choose. The newest is the lowest bit."""
    return 2 * ((branches ^ branches >> 2) & 1) + (branches >> 1 & 1)


def _nearest(format: CacheFormat, y: Floats) -> Floats:
    if not format.levels:
        return np.clip(np.rint(y), -UNIT, UNIT - 1)
    return np.array(format.levels, np.float32)[np.searchsorted(format.thresholds, y)]


def _viterbi(format: CacheFormat, runs: Floats) -> Floats:
    """The levels of the best walk through each run. A state is the last two branches."""
    quarters = np.array(format.levels, np.float32).reshape(4, 4).T
    costs = [np.full(len(runs), np.inf if state else 0, np.float32) for state in range(4)]
    walks = [np.zeros_like(runs)] * 4
    for place in WALK:
        y, ways = runs[:, place], []
        for branches in range(8):
            levels = quarters[subset(branches)]
            walk = walks[branches >> 1].copy()
            walk[:, place] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, y)]
            ways.append((costs[branches >> 1] + (walk[:, place] - y) ** 2, walk))
        pairs = list(zip(ways[:4], ways[4:], strict=True))
        costs = [np.minimum(a[0], b[0]) for a, b in pairs]
        walks = [np.where((b[0] < a[0])[:, None], b[1], a[1]) for a, b in pairs]
    return np.asarray(np.stack(walks)[np.argmin(costs, axis=0), np.arange(len(runs))])


def as_half(x: Floats) -> Floats:
    largest = np.finfo(np.float16).max
    return x.clip(-largest, largest).astype(np.float16).astype(np.float32)


def _ratio(x: Floats, y: NDArray[np.floating]) -> Floats:
    return np.asarray(x / np.where(y == 0, np.float32(np.inf), y))


def packed(format: CacheFormat, x: Floats, *, is_keys: bool) -> Floats:
    """What one head of a full page, [position, channel], reads as once it is packed."""
    if format.is_float:
        return x
    mean = np.zeros(x.shape[1], np.float32)
    if is_keys and format.centres_keys:
        step = as_half(abs(x.mean(axis=0)).max(keepdims=True) * (UNIT / 127)) / UNIT
        mean = np.rint(_ratio(x.mean(axis=0), step)).clip(-127, 127) * step
    groups = (x - mean).reshape(
        len(x), 1 if format.spread else -1, x.shape[1] if format.spread else RUN
    )
    if format.spread:
        deviation = np.sqrt((groups**2).mean(axis=2, keepdims=True))
        y = _ratio(groups, deviation) * format.spread
    else:
        scale = as_half(-np.take_along_axis(groups, abs(groups).argmax(2, keepdims=True), 2))
        y = _ratio(groups, scale) * UNIT
    if not format.is_trellis:
        levels = _nearest(format, y)
    elif is_keys:
        levels = _viterbi(format, y.reshape(-1, RUN)).reshape(y.shape)
    else:
        levels = _viterbi(format, y[:, 0].T).T[:, None]
    if format.spread:
        length = np.sqrt((levels**2).mean(axis=2, keepdims=True))
        scale = as_half(deviation / length * (UNIT * format.gain))
    return np.asarray((levels / UNIT * scale).reshape(x.shape) + mean)
