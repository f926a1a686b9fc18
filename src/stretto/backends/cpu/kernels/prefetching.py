"""Software prefetches of a matmul's weights, into the cache that the target names."""

from stretto.jit.module import target
from stretto.jit.primitives import CACHE_LINE, NO_CACHE, keep_order, prefetch
from stretto.jit.values import Index, Pointer, Value, Var, u8


class Prefetcher:
    """Spreads the prefetches of the weights to come evenly over the arithmetic.

    For each `step_bytes` of weights that a pass reads, it moves on by `step_bytes / runs`, so that
    all `runs` together fetch one chunk. `min_runs` bounds the cache lines that a step can need.
    """

    def __init__(
        self, start: Pointer, runs: Value, step_bytes: int, min_runs: int = 1, *, is_reused: bool
    ) -> None:
        self._start = start.cast(u8)
        self._offset = Var(0)
        self._step = (step_bytes + runs - 1) // runs
        self._lines = -(-step_bytes // (min_runs * CACHE_LINE))
        self._level = target().prefetch_level
        if is_reused and self._level == NO_CACHE:
            self._level = 1

    def seek(self, offset: Index, steps: Index) -> None:
        """Go on from `offset` bytes after the start, as if so many steps had been taken there."""
        self._offset.set(self._step * steps + offset)

    def advance(self, piece: int = 0, pieces: int = 1) -> None:
        """Emit one piece of a step's prefetches. In one burst, they would hold up the loads."""
        first, end = (self._lines * n // pieces * CACHE_LINE for n in (piece, piece + 1))
        prefetch(self._start + self._offset + first, end - first, level=self._level)
        keep_order()
        if piece + 1 == pieces:
            self._offset += self._step
