"""What the two matmul kernels share: their sections, their batches of rows and their epilogue.

`stream.py` has the kernel for a few rows, and `tiles.py` the one for many. Both leave a panel's
sums in shared memory. A warp then takes one row of 32 results through the ops that follow, and can
quantise it for the next matmul. The grid of both is (batch of rows, run of panels, head).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

from stretto.backends.cuda.kernels.outputs import Output, norm_factor
from stretto.backends.cuda.kernels.step import row_count
from stretto.backends.cuda.kernels.terms import Term
from stretto.backends.layout.panels import PANEL, Panels
from stretto.jit.flow import when
from stretto.jit.maths import minimum
from stretto.jit.nvptx import Parameter, current_ptx
from stretto.jit.simt import WARP, block_index, lane_index, steps, warp_index
from stretto.jit.values import Index, Pointer, Value, constant, i32, i64, join, select


class Batch(NamedTuple):
    """The rows that one block multiplies with one matrix."""

    rows: Value  # The block is idle unless this is positive.
    matrix: Value  # its index in a stack
    row: Callable[[Value], Value]  # from an index below `rows` to the row of the result


class Batching(Protocol):
    """A frozen dataclass that deals a step's rows to the blocks."""

    @property
    def results_per_input(self) -> int:
        """How many consecutive rows of the result read one row of the activations."""
        ...

    def batch(self, size: int) -> Batch:
        """This block's batch, of at most `size` rows."""
        ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class DenseBatches:
    """Consecutive rows. Each head has the matrix of its number."""

    only_logits_rows: bool

    results_per_input = 1

    def batch(self, size: int) -> Batch:
        first = block_index(0) * size
        count = minimum(row_count(self.only_logits_rows) - first, size)
        return Batch(count, block_index(2), lambda index: first + index)


@dataclass(frozen=True)
class Activations:
    """A matmul's input, as f32 or as int8 records."""

    array: Parameter
    row_bytes: int
    head_bytes: int
    columns: int  # of one head
    epsilon: float | None = None  # of the RMSNorm that the records stand for

    def of(self, batching: Batching, row: Value) -> Pointer:
        """The address of the block's head of the input, for a row of the result."""
        offset = (row // batching.results_per_input).to(i64) * self.row_bytes
        return self.array.pointer() + offset + block_index(2) * self.head_bytes


@dataclass(frozen=True)
class Section:
    """One result of a kernel: a pointwise function of one or two matmuls of equal layout."""

    panels: Panels
    weights: tuple[Parameter, ...]
    matrix_bytes: int  # from one matrix of a stack to the next
    outputs: int  # the rows of a matrix
    value: Term  # It is `Given` the matmuls' results.
    output: Output

    @property
    def panel_count(self) -> int:
        return -(-self.outputs // PANEL)


@dataclass(frozen=True)
class Matmul:
    """Sections that read one input. They have equally many matrices, all quantised or none."""

    x: Activations
    sections: tuple[Section, ...]
    batching: Batching

    @property
    def matrices(self) -> int:
        return len(self.sections[0].weights)

    def run_ends(self, panels_per_run: int) -> list[int]:
        """For each section, where its runs of panels end on the grid's second axis."""
        return list(accumulate(-(-each.panel_count // panels_per_run) for each in self.sections))


class Work:
    """One block's share of a matmul: up to `rows` rows, and a run of `panels` panels."""

    def __init__(self, matmul: Matmul, rows: int, panels: int) -> None:
        self.matmul = matmul
        self.batch = matmul.batching.batch(rows)
        self._panels = panels
        run = block_index(1)
        self._section = constant(0, i32)
        self._first_panel = run * panels
        for number, end in enumerate(matmul.run_ends(panels)[:-1], 1):
            self._section = select(run >= end, number, self._section)
            self._first_panel = select(run >= end, (run - end) * panels, self._first_panel)

    def input_row(self, index: Index) -> Pointer:
        """The activations of the batch's row `index`. Its last row stands in for any later one."""
        row = self.batch.row(minimum(self.batch.rows - 1, index))
        return self.matmul.x.of(self.matmul.batching, row)

    def each_layout(self, matrix: Value, panel: Index = 0) -> Iterator[tuple[Panels, Pointer]]:
        """Trace the body once for each layout of weights, with the address of a panel of the run.

        Only the body for the block's own section runs. Its last panel stands in for any later one.
        """
        sections = self.matmul.sections
        for layout in dict.fromkeys(section.panels for section in sections):
            numbers = [n for n, section in enumerate(sections) if section.panels == layout]
            address = self._panel_address(sections[numbers[0]], matrix, panel)
            is_own = self._section.equals(numbers[0])
            for number in numbers[1:]:
                other = self._panel_address(sections[number], matrix, panel)
                address = address.unless(self._section.equals(number), other)
                is_own |= self._section.equals(number)
            with when(is_own):
                yield layout, address

    def _panel_address(self, section: Section, matrix: Value, panel: Index) -> Pointer:
        weights = section.weights[0].pointer()
        for number, other in enumerate(section.weights[1:], 1):
            weights = weights.unless(matrix.equals(number), other.pointer())
        number_in_matrix = minimum(self._first_panel + panel, section.panel_count - 1)
        panel_bytes = section.panels.panel_bytes(self.matmul.x.columns)
        offset = self.batch.matrix.to(i64) * section.matrix_bytes
        return weights + offset + number_in_matrix.to(i64) * panel_bytes

    def finish(self, sums_at: Callable[[Value, Value], Sequence[Pointer]]) -> None:
        """The epilogue. `sums_at(index, panel)` gives each matrix's 32 sums for a row."""
        x = self.matmul.x
        for index in steps(warp_index(), self.batch.rows, current_ptx().threads // WARP):
            factor = None
            if x.epsilon is not None:
                factor = norm_factor(self.input_row(index), x.columns, x.epsilon)
            for number, section in enumerate(self.matmul.sections):
                is_inside = self._first_panel * PANEL + lane_index() < section.outputs
                with when(self._section.equals(number) & is_inside):
                    self._finish_row(section, index, sums_at, factor)

    def _finish_row(
        self,
        section: Section,
        index: Value,
        sums_at: Callable[[Value, Value], Sequence[Pointer]],
        factor: Value | None,
    ) -> None:
        """A thread takes its lane of all panels at once, so that their loads overlap.

        Where a panel lies past the section's end, the thread repeats its lane of the first one.
        """
        row = self.batch.row(index)
        first = self._first_panel * PANEL + lane_index()
        columns = []
        values = []
        for number in range(self._panels):
            panel = select(first + number * PANEL < section.outputs, constant(number, i32), 0)
            sums = [at[lane_index()] for at in sums_at(index, panel)]
            known = sums if factor is None else [each * factor for each in sums]
            columns.append(block_index(2) * section.outputs + first + panel * PANEL)
            values.append(section.value.at(row, columns[-1], known))
        section.output.write(row, join(columns), join(values))
