"""The formats of the KV cache: their declarations, and their meaning in NumPy.

For a quantised format, each head is first rotated by a fixed orthogonal matrix, which spreads any
outlier over all its channels. A page is quantised once it is full, and each value then reads as

    level[code] / 128 * scale + mean

A level is a signed byte, and a scale belongs to a position. Only keys have a mean, which belongs to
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

RUN = 32  # Codes are packed in runs of this many: along a key's channels, or a value's positions.
UNIT = 128  # the level that stands for one whole scale
# A trellis visits the codes of a run in this order, which is the order of their bits in a word.
WALK = tuple(4 * (step % 8) + step // 8 for step in range(RUN))


@dataclass(frozen=True)
class CacheFormat:
    """A type of the K cache or the V cache, as `--cache-type-k` and `--cache-type-v` name it."""

    name: str
    fields: tuple[int, ...]  # the bit widths of a code's parts, highest first; 16 or 32 for a float
    levels: tuple[int, ...] = ()  # in ascending order; without them, a code is its own level
    # The level that stands for a head's root mean square. The head then has one scale, which keeps
    # its norm. If this is 0, each run of channels has a scale that maps its peak to level -128.
    spread: float = 0
    centres_keys: bool = True  # whether each channel's mean over the page is subtracted from keys
    is_trellis: bool = False  # whether a code's last bit is a branch: see `subset`
    sketches: int = 1  # rotations of a key that are stored side by side
    gain: float = 1.0  # a factor on the scale
    is_integer: bool = False  # whether codes of 16 bits are integers, not floats

    @property
    def bits(self) -> int:
        return sum(self.fields)

    @property
    def is_float(self) -> bool:
        return self.bits >= 16 and not self.is_integer

    @property
    def thresholds(self) -> list[float]:
        """The midpoints between neighbouring levels."""
        return [(low + high) / 2 for low, high in pairwise(self.levels)]

    def __repr__(self) -> str:
        return f"{self.name}{self.fields}{self.levels}{self.spread}"


def _for_gaussians(name: str, fields: tuple[int, ...], *upper: float, **more: bool) -> CacheFormat:
    """Declare a symmetric format from its positive levels for a standard normal distribution."""
    spread = 127 / upper[-1]
    lower = [-level for level in reversed(upper)]
    levels = tuple(round(level * spread) for level in (*lower, *upper))
    return CacheFormat(name, fields, levels, spread, **more)


F16 = CacheFormat("f16", (16,))
F32 = CacheFormat("f32", (32,))
CACHE_FORMATS = {
    format.name: format
    for format in (
        F16,
        CacheFormat("q8_0", (8,), centres_keys=False),
        CacheFormat("q4_0", (4,), tuple(range(-128, 128, 16))),
        # These have Lloyd-Max levels. The trellis has the levels on which its own encoder settles.
        _for_gaussians("turbo4", (4,), 0.1284, 0.388, 0.6568, 0.9423, 1.2562, 1.618, 2.069, 2.7326),
        _for_gaussians("turbo3", (2, 1), 0.2451, 0.756, 1.3439, 2.1519),
        _for_gaussians(
            "tcq3", (2, 1), 0.089, 0.309, 0.505, 0.743, 0.983, 1.291, 1.699, 2.361, is_trellis=True
        ),
        # Only signs are stored. The gain makes the estimate of an attention score unbiased.
        CacheFormat("qjl", (1,), (-127, 127), 127, sketches=2, gain=math.sqrt(math.pi / 2)),
    )
}


@dataclass(frozen=True)
class Basis:
    """The rotation of a head: random signs, then a Walsh-Hadamard transform of each `block`.

    It keeps dot products, so queries are rotated likewise and attention scores do not change.
    """

    size: int  # channels in a head, before it is padded with zeros to whole runs
    block: int
    sketches: int = 1

    @property
    def padded(self) -> int:
        return self.size + -self.size % RUN

    @property
    def width(self) -> int:
        """The channels of a rotated head, with all its sketches."""
        return self.sketches * self.padded

    @property
    def norm(self) -> float:
        """The factor that makes the transform keep lengths."""
        return 1 / math.sqrt(self.block * self.sketches)

    def signs(self, sketch: int) -> list[float]:
        """Return each channel's sign.

        Signs count from the last channel, so that a latent key and its value are rotated alike.
        """
        noise = hashlib.shake_128(bytes([sketch])).digest(self.padded)
        return [1.0 if byte % 2 else -1.0 for byte in reversed(noise)]

    @cached_property
    def matrix(self) -> Floats:
        """The rotation as a matrix of shape [size, width]."""
        column = np.arange(self.padded)
        row = column[:, None]
        hadamard = (-1.0) ** np.bitwise_count(row & column & (self.block - 1))
        is_same_block = row // self.block == column // self.block
        hadamard *= np.where(is_same_block, self.norm, 0.0)
        sketches = [np.array(self.signs(n))[:, None] * hadamard for n in range(self.sketches)]
        return np.hstack(sketches)[: self.size].astype(np.float32)


def basis_for(format: CacheFormat, size: int, *other_sizes: int) -> Basis | None:
    """Return a head's rotation, if the format has one, with a block that suits all the sizes."""
    if format.is_float:
        return None
    divisor = math.gcd(*(each + -each % RUN for each in (size, *other_sizes)))
    largest_power_of_two = divisor & -divisor
    return Basis(size, largest_power_of_two, format.sketches)


def subset(branches: int) -> int:
    """Return which quarter of a trellis's levels its last three branches choose.

    The newest branch is the lowest bit. Quarter q holds every fourth level, starting at level q.
    """
    return 2 * ((branches ^ (branches >> 2)) & 1) + ((branches >> 1) & 1)


def _nearest(format: CacheFormat, y: Floats) -> Floats:
    """Round each value to the format's nearest level."""
    if not format.levels:
        return np.clip(np.rint(y), -UNIT, UNIT - 1)
    return np.array(format.levels, np.float32)[np.searchsorted(format.thresholds, y)]


def _viterbi(format: CacheFormat, runs: Floats) -> Floats:
    """Quantise each run to the levels of the trellis walk with the least squared error.

    A state is the last two branches. For each state, `walks` holds the best walk that ends in it.
    """
    quarters = np.array(format.levels, np.float32).reshape(4, 4).T
    costs = [np.full(len(runs), np.inf if state else 0, np.float32) for state in range(4)]
    walks = [np.zeros_like(runs)] * 4
    for place in WALK:
        y = runs[:, place]
        new_costs = []
        new_walks = []
        for branches in range(8):
            previous_state = branches >> 1
            levels = quarters[subset(branches)]
            walk = walks[previous_state].copy()
            walk[:, place] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, y)]
            new_costs.append(costs[previous_state] + (walk[:, place] - y) ** 2)
            new_walks.append(walk)
        # Two walks lead into each state. They differ in their oldest branch.
        for state in range(4):
            is_second_better = new_costs[state + 4] < new_costs[state]
            costs[state] = np.minimum(new_costs[state], new_costs[state + 4])
            walks[state] = np.where(
                is_second_better[:, None], new_walks[state + 4], new_walks[state]
            )
    return np.asarray(np.stack(walks)[np.argmin(costs, axis=0), np.arange(len(runs))])


def as_half(x: Floats) -> Floats:
    """Round to the nearest finite f16."""
    largest = np.finfo(np.float16).max
    return x.clip(-largest, largest).astype(np.float16).astype(np.float32)


def _ratio(x: Floats, y: NDArray[np.floating]) -> Floats:
    """Divide, with a result of 0 where the divisor is 0."""
    return np.asarray(x / np.where(y == 0, np.float32(np.inf), y))


def packed(format: CacheFormat, x: Floats, *, is_keys: bool) -> Floats:
    """Quantise and dequantise one rotated head of a full page, of shape [position, channel]."""
    if format.is_float:
        return x
    mean = np.zeros(x.shape[1], np.float32)
    if is_keys and format.centres_keys:
        step = as_half(abs(x.mean(axis=0)).max(keepdims=True) * (UNIT / 127)) / UNIT
        mean = np.rint(_ratio(x.mean(axis=0), step)).clip(-127, 127) * step
    group_size = x.shape[1] if format.spread else RUN  # channels that share a scale
    groups = (x - mean).reshape(len(x), -1, group_size)
    if format.spread:
        deviation = np.sqrt((groups**2).mean(axis=2, keepdims=True))
        y = _ratio(groups, deviation) * format.spread
    else:
        peak = np.take_along_axis(groups, abs(groups).argmax(2, keepdims=True), 2)
        scale = as_half(-peak)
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
