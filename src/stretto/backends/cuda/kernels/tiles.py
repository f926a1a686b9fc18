"""The matmul of quantised weights for many rows, on the int8 tensor cores.

A block has four warps, and each warp takes one panel of one matrix for all of the block's rows.
The warps share the activations, which `cp.async` brings into shared memory one stage ahead. No two
warps share a weight, so those go straight into registers, one sub-block ahead.

Panels feed `mma` as they lie. Lane `4 * g + t` loads the strip of rows 4g to 4g + 3, which stand
for rows g and g + 8 of two products. Its quads are those that meet the activations' quads at the
same place. The integer sums are exact, and are scaled exactly as `stream.py` scales them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stretto.backends.cuda.kernels.matmul import Matmul, Work
from stretto.backends.cuda.kernels.outputs import RECORD_BYTES, BlockFacts
from stretto.backends.cuda.kernels.weights import CHUNK, STRIP, SignedStrip, add_group, dot_start
from stretto.backends.layout.activations import BLOCK
from stretto.backends.layout.panels import PANEL, IntegerPanels
from stretto.jit.flow import when
from stretto.jit.maths import minimum
from stretto.jit.nvptx import WIDEST_ACCESS
from stretto.jit.simt import (
    WARP,
    Fragments,
    barrier,
    finish_copies,
    lane_index,
    mma_bytes,
    shared,
    start_copy,
    steps,
    thread_index,
    warp_index,
)
from stretto.jit.values import Pointer, Value, Var, constant, f32, i32, join, u8

_WARPS = 4
_MMA_ROWS = 8  # of activations, which are the columns of its B
# The rows behind one branch, by a sub-block's groups of weights and whether they have minima.
_BRANCH_ROWS = {(1, False): 32, (1, True): 16, (2, False): 8, (2, True): 8}
_STAGE_BLOCKS = 4  # the records of a row that one stage holds
_STAGES_PER_CHUNK = CHUNK // BLOCK // _STAGE_BLOCKS
# Rows are padded, so that the lanes of a warp meet different banks of shared memory.
_STAGE_ROW_BYTES = _STAGE_BLOCKS * RECORD_BYTES + 32
_RESULT_STRIDE = PANEL + 4


@dataclass(frozen=True)
class TileMatmul:
    """A block multiplies up to `rows` rows, a multiple of 32, with four panels in all."""

    matmul: Matmul
    rows: int

    threads = _WARPS * WARP

    @property
    def panels(self) -> int:
        """The panels that a block takes of each matrix."""
        return _WARPS // self.matmul.matrices

    @property
    def _blocks(self) -> int:
        return self.matmul.x.columns // BLOCK

    def trace(self) -> None:
        work = Work(self.matmul, self.rows, self.panels)
        matrices = self.matmul.matrices
        stage_bytes = 2 * self.rows * _STAGE_ROW_BYTES
        result_bytes = _WARPS * self.rows * _RESULT_STRIDE * f32.size
        memory = shared(u8, max(stage_bytes, result_bytes))  # the stages, and then the results

        def results(warp: Value, row: Value) -> Pointer:
            return memory.cast(f32) + (warp * self.rows + row) * _RESULT_STRIDE

        with when(work.batch.rows > 0):
            warp = warp_index()
            for layout, panel in work.each_layout(warp % matrices, warp // matrices):
                assert isinstance(layout, IntegerPanels)
                totals = self._multiply(work, layout, panel, memory)
                barrier()
                for number, total in enumerate(totals):
                    results(warp, _own_row(number))[lane_index() // 4 * STRIP] = total
            barrier()
            work.finish(
                lambda row, panel: [results(panel * matrices + n, row) for n in range(matrices)]
            )

    def _multiply(
        self, work: Work, layout: IntegerPanels, panel: Pointer, stages: Pointer
    ) -> list[Var]:
        """The sums of the thread's strip, for each of the rows that `_own_row` names."""
        stage_count = -(-self._blocks // _STAGE_BLOCKS)
        threads_per_row = self.threads // self.rows
        copied_row = thread_index() // threads_per_row
        first_piece = thread_index() % threads_per_row * WIDEST_ACCESS
        source = work.input_row(copied_row) + first_piece

        def buffer_of(stage: Value) -> Pointer:
            return stages + stage % 2 * (self.rows * _STAGE_ROW_BYTES)

        def start_stage(stage: Value) -> None:
            start = stage * (_STAGE_BLOCKS * RECORD_BYTES)
            to = buffer_of(stage) + (copied_row * _STAGE_ROW_BYTES + first_piece)
            for at in range(0, _STAGE_BLOCKS * RECORD_BYTES, threads_per_row * WIDEST_ACCESS):
                with when(start + first_piece + at < self._blocks * RECORD_BYTES):
                    start_copy(to + at, source + start + at)

        def new_sums() -> list[Var]:
            return [Var(constant(0, f32, STRIP)) for _ in range(2 * self.rows // _MMA_ROWS)]

        totals = new_sums()
        start_stage(constant(0, i32))
        weights = [Var(each) for each in _load_subblock(layout, panel, constant(0, i32))]
        for first_stage in steps(0, stage_count, _STAGES_PER_CHUNK):
            sums = new_sums()
            for stage in steps(first_stage, minimum(first_stage + _STAGES_PER_CHUNK, stage_count)):
                finish_copies()
                barrier()  # This stage has arrived, and no warp still reads the one before.
                start_stage(stage + 1)
                first = stage * _STAGE_BLOCKS
                for block in steps(first, minimum(first + _STAGE_BLOCKS, self._blocks)):
                    upcoming = _load_subblock(layout, panel, minimum(block + 1, self._blocks - 1))
                    records = buffer_of(stage) + (block - first) * RECORD_BYTES
                    _add_to_rows(sums, records, layout, weights, work.batch.rows)
                    for variable, value in zip(weights, upcoming, strict=True):
                        variable.set(value)
            for total, of_chunk in zip(totals, sums, strict=True):
                total.set(total + of_chunk)
        return totals


def _own_row(number: int) -> Value:
    """The row of activations to which a thread's sums of this number belong."""
    return lane_index() % 4 * 2 + (number // 2 * _MMA_ROWS + number % 2)


def _load_subblock(layout: IntegerPanels, panel: Pointer, number: Value) -> list[Value]:
    """The thread's two quads of its strip, and then each group's factors."""
    groups = layout.activations.groups
    strip = SignedStrip.of(layout, panel, number // layout.subblocks, lane_index() // 4 * STRIP)
    subblock = number % layout.subblocks
    # With one group, neighbouring quads share a word of 4-bit codes and a load of activations.
    choices = (range(0, 8, 2), range(1, 8, 2)) if groups == 1 else (range(4), range(4, 8))
    loaded = [strip.chosen_quad(subblock, quads, lane_index() % 4) for quads in choices]
    for group in range(groups):
        loaded += strip.factors()(subblock * groups + group)
    return loaded


def _add_to_rows(
    sums: Sequence[Var],
    records: Pointer,
    layout: IntegerPanels,
    weights: Sequence[Var],
    rows: Value,
) -> None:
    """Skip the rows that the batch lacks. The branches also keep ptxas from spilling registers."""
    branch_rows = _BRANCH_ROWS[layout.activations.groups, layout.format.has_minimum]
    count = 2 * branch_rows // _MMA_ROWS
    for number, first in enumerate(range(0, len(sums), count)):
        first_row = number * branch_rows
        with when(rows > first_row):
            own_records = records + first_row * _STAGE_ROW_BYTES
            loaded = [each.get() for each in weights]
            _add_subblock(sums[first : first + count], own_records, layout, loaded)


def _add_subblock(
    sums: Sequence[Var], records: Pointer, layout: IntegerPanels, weights: Sequence[Value]
) -> None:
    """Add the terms of 32 columns. `weights` come from `_load_subblock`."""
    groups = layout.activations.groups
    quads = [each.split(1) for each in weights[:2]]
    own_codes = (records + lane_index() // 4 * _STAGE_ROW_BYTES).cast(i32)
    own_facts = records + _own_row(0) * _STAGE_ROW_BYTES
    for number in range(0, len(sums), 2):
        offset = number // 2 * _MMA_ROWS * _STAGE_ROW_BYTES
        codes = own_codes + offset // i32.size
        if groups == 1:
            activations = codes.load(lane_index() % 4 * 2, 2).split(1)
        else:
            activations = [(codes + lane_index() % 4)[first] for first in (0, 4)]
        facts = [BlockFacts.load(own_facts + (offset + n * _STAGE_ROW_BYTES)) for n in range(2)]

        for group in range(groups):
            parts = range(2) if groups == 1 else [group]
            starts = join([dot_start(layout, each, group) for each in facts] * 2)
            upper, lower = (
                mma_bytes(
                    starts,
                    [Fragments(quads[n][row], quads[n][row + 1], activations[n]) for n in parts],
                )
                for row in (0, 2)
            )
            factors = weights[2 + group * layout.factor_count :][: layout.factor_count]
            for n, total in enumerate(sums[number : number + 2]):
                dots = upper.shuffle([n, n + 2, n + 4, n + 6], lower)
                total.set(add_group(layout, total.get(), dots, factors, facts[n], group))
