"""The matmul for a few rows, which streams each weight from memory once.

A block takes one panel. Its threads divide the panel into strips of rows and chunks of columns, and
the chunks' sums meet in shared memory, where they are added in order. Quantised weights meet int8
activations in dp4a. Float weights meet f32 activations in fused multiply-adds, for any number of
rows, so that no activation is rounded to 16 bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stretto.backends.cuda.kernels.matmul import Matmul, Work
from stretto.backends.cuda.kernels.outputs import RECORD_BYTES, BlockFacts
from stretto.backends.cuda.kernels.weights import (
    CHUNK,
    FLOAT_CHUNK,
    STRIP,
    SignedStrip,
    add_group,
    dot_start,
)
from stretto.backends.layout.activations import BLOCK
from stretto.backends.layout.panels import PANEL, FloatPanels, IntegerPanels
from stretto.jit.flow import when
from stretto.jit.maths import minimum
from stretto.jit.nvptx import WIDEST_ACCESS
from stretto.jit.primitives import fma, widen
from stretto.jit.simt import WARP, barrier, dot_bytes, shared, shares, steps, thread_index
from stretto.jit.values import Pointer, Value, Var, constant, f32, i32, i64, join

_MAX_THREADS = 256
_MAX_THREADS_FOR_ONE_ROW = 512
# A loop over columns is unrolled so that a thread has several loads in flight.
_UNROLLED_BLOCKS = 8
_UNROLLED_FLOATS = 4


@dataclass(frozen=True)
class StreamMatmul:
    """A block multiplies up to `rows` rows with one panel of each matrix."""

    matmul: Matmul
    rows: int

    panels = 1

    @property
    def _strip(self) -> int:
        """The rows of a panel that a thread takes, which make one 128-bit load."""
        layout = self.matmul.sections[0].panels
        return WIDEST_ACCESS // layout.format.size if isinstance(layout, FloatPanels) else STRIP

    @property
    def _chunks(self) -> int:
        is_float = isinstance(self.matmul.sections[0].panels, FloatPanels)
        return -(-self.matmul.x.columns // (FLOAT_CHUNK if is_float else CHUNK))

    @property
    def _slots(self) -> int:
        """How many chunks a block takes at a time. The rounds are about equally full."""
        strips = PANEL // self._strip
        most_threads = _MAX_THREADS_FOR_ONE_ROW if self.rows == 1 else _MAX_THREADS
        most_slots = most_threads // (self.matmul.matrices * max(strips, self.rows))
        rounds = -(-self._chunks // most_slots)
        slots = -(-self._chunks // rounds)
        return slots + -slots % (WARP // strips)

    @property
    def threads(self) -> int:
        return self.matmul.matrices * self._slots * PANEL // self._strip

    def trace(self) -> None:
        work = Work(self.matmul, self.rows, self.panels)
        matrices = range(self.matmul.matrices)
        with when(work.batch.rows > 0):
            totals = self._multiply(work)
            work.finish(lambda row, _: [totals + (n * self.rows + row) * PANEL for n in matrices])

    def _multiply(self, work: Work) -> Pointer:
        """Return the sums in shared memory, as [matrix][row][32]."""
        slots = self._slots
        count = self.matmul.matrices * self.rows * PANEL
        totals = shared(f32, count)
        of_chunks = shared(f32, slots * count)
        strips = PANEL // self._strip
        first_row = thread_index() % strips * self._strip
        slot = thread_index() // strips % slots
        matrix = thread_index() // (strips * slots)
        own_sums = of_chunks + (slot * count + matrix * (self.rows * PANEL) + first_row)
        inputs = [work.input_row(index) for index in range(self.rows)]

        for index in shares(count):
            totals[index] = 0.0
        for first_chunk in steps(0, self._chunks, slots):
            chunk = first_chunk + slot
            with when(chunk < self._chunks):
                for layout, panel in work.each_layout(matrix):
                    sums = [Var(constant(0, f32, self._strip)) for _ in inputs]
                    if isinstance(layout, FloatPanels):
                        self._add_floats(sums, inputs, panel.cast(layout.type) + first_row, chunk)
                    else:
                        self._add_quantised(sums, inputs, layout, panel, first_row, chunk)
                    for row, each in enumerate(sums):
                        own_sums[row * PANEL] = each
            barrier()
            for index in shares(count):
                total = Var(totals[index])
                for other in steps(0, minimum(self._chunks - first_chunk, slots)):
                    total += of_chunks[other * count + index]
                totals[index] = total
            barrier()
        return totals

    def _add_floats(
        self, sums: Sequence[Var], inputs: Sequence[Pointer], strip: Pointer, chunk: Value
    ) -> None:
        columns = self.matmul.x.columns
        unrolled = math.gcd(columns, _UNROLLED_FLOATS)
        first = chunk * FLOAT_CHUNK
        for column in steps(first, minimum(first + FLOAT_CHUNK, columns), unrolled):
            at = strip + column * PANEL
            weights = [widen(at.load(n * PANEL, self._strip)) for n in range(unrolled)]
            for total, row in zip(sums, inputs, strict=True):
                activations = row.cast(f32).load(column, unrolled)
                for n in range(unrolled):
                    total.set(fma(activations[n], weights[n], total))

    def _add_quantised(
        self,
        sums: Sequence[Var],
        inputs: Sequence[Pointer],
        layout: IntegerPanels,
        panel: Pointer,
        first_row: Value,
        chunk: Value,
    ) -> None:
        count = self.matmul.x.columns // BLOCK
        unrolled = math.gcd(count, _UNROLLED_BLOCKS if self.rows == 1 else 1)
        first = chunk * (CHUNK // BLOCK)
        for start in steps(first, minimum(first + CHUNK // BLOCK, count), unrolled):
            # Either these sub-blocks lie in one block of the format, or they begin with one.
            block = (start // layout.subblocks).to(i64)
            first_subblock = (start % layout.subblocks).to(i64)
            records = [row + start * RECORD_BYTES for row in inputs]
            for n in range(unrolled):
                later_blocks, later_subblocks = divmod(n, layout.subblocks)
                strip = SignedStrip.of(layout, panel, block + later_blocks, first_row)
                own_records = [record + n * RECORD_BYTES for record in records]
                _add_subblock(sums, own_records, strip, first_subblock + later_subblocks)


def _add_subblock(
    sums: Sequence[Var], records: Sequence[Pointer], strip: SignedStrip, subblock: Value
) -> None:
    """Add the terms of 32 columns to each row's sums."""
    layout = strip.layout
    groups = layout.activations.groups
    quad_count = layout.format.group // 4
    for group in range(groups):
        first_quad = group * quad_count
        codes = [strip.quad(subblock, first_quad + n).split(1) for n in range(quad_count)]
        factors = strip.factors()(subblock * groups + group)
        for total, record in zip(sums, records, strict=True):
            facts = BlockFacts.load(record)
            dots = [dot_start(layout, facts, group)] * STRIP
            activations = record.cast(i32).load(first_quad, quad_count).split(1)
            for quad, x in zip(codes, activations, strict=True):
                dots = [dot_bytes(each, x, dot) for each, dot in zip(quad, dots, strict=True)]
            total.set(add_group(layout, total.get(), join(dots), factors, facts, group))
