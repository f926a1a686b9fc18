"""A small kernel for the tests of what compiles and runs kernels."""

from dataclasses import dataclass

from stretto.jit.flow import loop
from stretto.jit.primitives import Atomic
from stretto.jit.values import Var, i64


@dataclass(frozen=True)
class AddSum:
    """out[tile] += sum(x) + offset: wrong if a tile runs twice, never, or too early."""

    offset: int

    def trace(self, tile, frame):
        total = Var(self.offset)
        for i in loop(frame.integer("size")):
            total += frame.pointer("x", i64)[i]
        Atomic(frame.pointer("out", i64) + tile).add(total)
