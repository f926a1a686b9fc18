"""Kernels that take each row by itself: pointwise ops, norms, moments and Sinkhorn's iteration.

The first axis of each grid is the row.
"""

from dataclasses import dataclass

from stretto.backends.cuda.kernels.outputs import Output
from stretto.backends.cuda.kernels.terms import Term
from stretto.graph.streams import Moment
from stretto.jit.flow import when
from stretto.jit.maths import exp, maximum
from stretto.jit.primitives import fma, sqrt
from stretto.jit.simt import (
    WARP,
    barrier,
    block_index,
    block_reduce,
    shared,
    shares,
    steps,
    thread_index,
)
from stretto.jit.values import Value, Var, constant, f32

_SMALL_GROUP = 256  # One warp is enough to reduce so many values.
_LARGE_GROUP_THREADS = 256


@dataclass(frozen=True)
class Pointwise:
    """A thread computes one value. The grid is (row, run of columns)."""

    value: Term
    output: Output

    threads = 128

    @property
    def runs(self) -> int:
        return -(-self.output.width // self.threads)

    def trace(self) -> None:
        row = block_index(0)
        column = block_index(1) * self.threads + thread_index()
        with when(column < self.output.width):
            self.output.write(row, column, self.value.at(row, column))


@dataclass(frozen=True)
class Statistics:
    """How a block measures `size` neighbouring values of a row of `x`."""

    x: Term
    size: int
    is_centred: bool
    epsilon: float = 0.0

    @property
    def threads(self) -> int:
        return WARP if self.size <= _SMALL_GROUP else _LARGE_GROUP_THREADS

    def mean_and_variance(self, row: Value, first: Value) -> tuple[Value, Value]:
        """Unless it is centred, the mean counts as 0."""
        mean = constant(0, f32)
        if self.is_centred:
            total = Var(mean)
            for index in shares(self.size):
                total += self.x.at(row, first + index)
            mean = block_reduce(total.get()) / self.size
        squares = Var(constant(0, f32))
        for index in shares(self.size):
            deviation = self.x.at(row, first + index) - mean
            squares.set(fma(deviation, deviation, squares))
        return mean, block_reduce(squares.get()) / self.size

    def for_norm(self, row: Value, first: Value) -> list[Value]:
        """What a `Normalised` term needs to know."""
        mean, variance = self.mean_and_variance(row, first)
        return [mean, 1.0 / sqrt(variance + self.epsilon)]


@dataclass(frozen=True)
class Normalise:
    """A norm, with the pointwise ops that follow it. The grid is (row, group of columns)."""

    statistics: Statistics
    value: Term
    output: Output

    @property
    def threads(self) -> int:
        return self.statistics.threads

    def trace(self) -> None:
        row = block_index(0)
        first = block_index(1) * self.statistics.size
        known = self.statistics.for_norm(row, first)
        for index in shares(self.statistics.size):
            self.output.write(row, first + index, self.value.at(row, first + index, known))


@dataclass(frozen=True)
class MeasureRows:
    """The `Moments` of each row."""

    statistics: Statistics
    output: Output

    @property
    def threads(self) -> int:
        return self.statistics.threads

    def trace(self) -> None:
        row = block_index(0)
        column = thread_index()
        mean, variance = self.statistics.mean_and_variance(row, column * 0)
        moments = {
            Moment.MEAN: mean,
            Moment.DEVIATION: sqrt(variance),
            Moment.RMS: sqrt(fma(mean, mean, variance)),
        }
        for moment, value in moments.items():
            with when(column.equals(moment)):
                self.output.write(row, column, value)


@dataclass(frozen=True)
class Balance:
    """`Sinkhorn` for one row. A thread takes one line of the matrix at a time."""

    logits: Term
    size: int
    rounds: int
    epsilon: float
    output: Output

    threads = WARP

    def trace(self) -> None:
        row = block_index(0)
        size = self.size
        matrix = shared(f32, size * size)  # [result][part]

        def normalise_lines(line_stride: int, stride: int) -> None:
            barrier()
            for line in shares(size):
                values = matrix + line * line_stride
                total = Var(constant(self.epsilon, f32))
                for index in steps(0, size):
                    total += values[index * stride]
                for index in steps(0, size):
                    values[index * stride] /= total

        for part in shares(size):
            top = Var(self.logits.at(row, part * size))
            for result in steps(1, size):
                top.set(maximum(top, self.logits.at(row, part * size + result)))
            total = Var(constant(0, f32))
            for result in steps(0, size):
                weight = exp(self.logits.at(row, part * size + result) - top)
                matrix[result * size + part] = weight
                total += weight
            for result in steps(0, size):
                matrix[result * size + part] = matrix[result * size + part] / total + self.epsilon
        normalise_lines(size, 1)
        for _ in steps(1, self.rounds):
            normalise_lines(1, size)
            normalise_lines(size, 1)
        barrier()
        for column in shares(size * size):
            self.output.write(row, column, matrix[column])
