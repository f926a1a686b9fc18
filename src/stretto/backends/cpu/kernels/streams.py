"""Kernels whose tile is one row, seen as a small matrix. `graph/streams.py` defines their ops."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from stretto.backends.cpu.kernels.rows import pieces, row_of, write_row
from stretto.backends.layout.activations import BLOCK, RowLayout
from stretto.graph.streams import Moment
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import exp, lane_sum, maximum
from stretto.jit.primitives import fma, sqrt
from stretto.jit.values import Index, Value, Var, constant, f32, i64, select


@dataclass(frozen=True)
class BlendRow:
    """For each head of a row: weights[result][part] @ x[part][column].

    The rows of `weights` lie `stride` bytes apart; 0 repeats one row.
    """

    heads: int
    results: int
    parts: int
    columns: int
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        head_size = self.parts * self.columns
        width = self.heads * self.results * self.columns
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
        write_row(frame, tile, width, self.out_layout, row)


@dataclass(frozen=True)
class SinkhornRow:
    """From logits[part][result], weights[result][part] whose rows and columns sum to about 1."""

    size: int
    rounds: int
    epsilon: float
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        size = self.size
        matrix = frame.scratch(f32, size**2 + BLOCK)

        def normalise(first: Value, step: Index, sum_epsilon: float, added: float = 0) -> None:
            """Divide one row or column by its sum."""
            values = [matrix[first + i * step] for i in range(size)]
            total = sum(values[1:], values[0]) + sum_epsilon
            for i, value in enumerate(values):
                matrix[first + i * step] = value / total + added

        for part in loop(size):  # Each column is a softmax.
            logits = row_of(frame, "logits", tile, size**2).cast(f32) + part * size
            highest = reduce(maximum, (logits[result] for result in range(size)))
            for result in loop(size):
                matrix[result * size + part] = exp(logits[result] - highest)
            normalise(part, size, 0, added=self.epsilon)
        for turn in loop(2 * self.rounds - 1):
            is_rows = (turn % 2).equals(0)
            for line in loop(size):
                step = select(is_rows, constant(1, i64), size)
                normalise(select(is_rows, line * size, line), step, self.epsilon)
        write_row(frame, tile, size**2, self.out_layout, matrix)


@dataclass(frozen=True)
class MomentsRow:
    """A row's mean, standard deviation and root mean square."""

    width: int
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        x = row_of(frame, "x", tile, self.width).cast(f32)
        in_whole_blocks = self.width - self.width % BLOCK

        def mean_of(term: Callable[[Value], Value]) -> Value:
            lane_sums = Var(constant(0, f32, BLOCK))
            for at in loop(0, in_whole_blocks, BLOCK):
                lane_sums += term(x.load(at, BLOCK))
            total = Var(lane_sum(lane_sums.get()))
            for at in loop(in_whole_blocks, self.width):
                total += term(x[at])
            return total.get() / self.width

        mean = mean_of(lambda values: values)
        variance = mean_of(lambda values: (values - mean) * (values - mean))
        row = frame.scratch(f32, BLOCK)
        row[0] = constant(0, f32, BLOCK)
        row[Moment.MEAN] = mean
        row[Moment.DEVIATION] = sqrt(variance)
        row[Moment.RMS] = sqrt(fma(mean, mean, variance))
        write_row(frame, tile, len(Moment), self.out_layout, row)
