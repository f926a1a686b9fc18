"""Kernels whose tile is one row, seen as a small matrix."""

from dataclasses import dataclass
from functools import reduce

from stretto.backends.cpu.kernels.rows import pieces, row_of, write_row
from stretto.backends.layout.activations import BLOCK, RowLayout
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import exp, maximum
from stretto.jit.primitives import fma
from stretto.jit.values import Index, Value, Var, constant, f32, i64, select


@dataclass(frozen=True)
class BlendRow:
    """The rows of `weights` lie `stride` bytes apart; 0 repeats one row."""

    heads: int
    results: int
    parts: int
    columns: int
    form: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        head_size, width = self.parts * self.columns, self.heads * self.results * self.columns
        weights = (frame.pointer("weights") + tile * frame.integer("stride")).cast(f32)
        x = row_of(frame, "x", tile, self.heads * head_size).cast(f32)
        row = frame.scratch(f32, width + BLOCK)
        for result in loop(self.heads * self.results):
            head = x + result // self.results * head_size
            for at, lanes in pieces(self.columns):
                total = Var(constant(0, f32, lanes))
                for part in loop(self.parts):
                    values = head.load(part * self.columns + at, lanes)
                    total.set(fma(weights[result * self.parts + part], values, total))
                row[result * self.columns + at] = total
        write_row(frame, tile, width, self.form, row)


@dataclass(frozen=True)
class SinkhornRow:
    size: int
    rounds: int
    epsilon: float
    form: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        n, x = self.size, frame.scratch(f32, self.size**2 + BLOCK)

        def divide(first: Value, step: Index, epsilon: float, more: float = 0) -> None:
            """One row or column by its sum."""
            values = [x[first + i * step] for i in range(n)]
            total = sum(values[1:], values[0]) + epsilon
            for i, value in enumerate(values):
                x[first + i * step] = value / total + more

        for part in loop(n):
            given = row_of(frame, "logits", tile, n * n).cast(f32) + part * n
            top = reduce(maximum, (given[result] for result in range(n)))
            for result in loop(n):
                x[result * n + part] = exp(given[result] - top)
            divide(part, n, 0, self.epsilon)
        for turn in loop(2 * self.rounds - 1):
            is_of_results = (turn % 2).equals(0)
            for line in loop(n):
                step = select(is_of_results, constant(1, i64), n)
                divide(select(is_of_results, line * n, line), step, self.epsilon)
        write_row(frame, tile, n * n, self.form, x)
