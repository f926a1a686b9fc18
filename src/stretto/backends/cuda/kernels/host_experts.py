"""The CPU's kernel for the experts that a GPU has no slot for, with the GPU's own arithmetic.

It reads the GPU's activations, and forms each sum in the order of `stream.py`. So a row's bits do
not depend on which experts were in the cache. A lane of a vector here is a thread there.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.backends.cpu.kernels.functions import FUNCTIONS
from stretto.backends.cuda.kernels.outputs import (
    RECORD_BYTES,
    SQUARES_WORD,
    BlockFacts,
    inverse_rms,
    quantised,
)
from stretto.backends.cuda.kernels.weights import CHUNK, FLOAT_CHUNK, add_scaled_group
from stretto.backends.gpu.arrays import padded
from stretto.backends.layout.activations import BLOCK
from stretto.backends.layout.panels import PANEL, FloatPanels, IntegerPanels, Panels, Strip
from stretto.graph.functions import LIMITS
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import lane_sum, maximum, minimum, reduce
from stretto.jit.module import target
from stretto.jit.primitives import ByteDot, absolute, fma, prefetch, widen
from stretto.jit.simt import WARP
from stretto.jit.values import Pointer, Value, Var, constant, f32, i8, i32, i64, join

_BLOCKS_AHEAD = 2  # of the weights, beyond the target's own distance of prefetching


class BatchField(IntEnum):
    """The record of one expert that the CPU runs."""

    EXPERT = 0
    SLOT = auto()  # in RAM
    FIRST = auto()  # where its choices begin in the argument `choices`
    END = auto()


@dataclass(frozen=True)
class HostMatmul:
    """The rows in the argument `x{name}` times one matrix of a slot, plus any `bias{name}`."""

    name: str
    panels: Panels
    columns: int
    offset: int  # of the matrix in a slot
    row_bytes: int  # of the activations
    epsilon: float | None  # of the RMSNorm that the activations stand for
    has_bias: bool

    def product(self, frame: Frame, row: Value, slot: Pointer, panel_number: Value) -> Value:
        x = frame.pointer(f"x{self.name}") + row * self.row_bytes
        panel = slot + (self.offset + panel_number * self.panels.panel_bytes(self.columns))
        chunk = FLOAT_CHUNK if isinstance(self.panels, FloatPanels) else CHUNK
        total = Var(constant(0, f32, PANEL))
        for first in loop(0, self.columns, chunk):
            sums = Var(constant(0, f32, PANEL))
            end = minimum(first + chunk, self.columns)
            if isinstance(self.panels, FloatPanels):
                for column in loop(first, end):
                    weights = panel.cast(self.panels.type).load(column * PANEL, PANEL)
                    sums.set(fma(x.cast(f32)[column], widen(weights), sums))
            else:
                _add_quantised(sums, x, self.panels, panel, first, end)
            total.set(total + sums)
        if self.epsilon is None:
            return total.get()
        return total * inverse_rms(_sum_of_squares(x, self.columns), self.columns, self.epsilon)


def _add_quantised(
    sums: Var, x: Pointer, layout: IntegerPanels, panel: Pointer, first: Value, end: Value
) -> None:
    length = layout.format.length
    distance = target().prefetch_distance + _BLOCKS_AHEAD * layout.block_bytes
    share = layout.block_bytes // layout.subblocks
    for block in loop(first // length, end // length):
        strip = Strip(layout, panel + block * layout.block_bytes, 0, PANEL)
        factors = strip.factors()
        for subblock in loop(layout.subblocks):
            prefetch(strip.block + (distance + subblock * share), share)
            record = x + (block * layout.subblocks + subblock) * RECORD_BYTES
            facts = BlockFacts.load(record)
            for group in range(layout.activations.groups):
                dots = _dots(strip, subblock, record, facts, group)
                own_factors = factors(subblock * layout.activations.groups + group)
                scaled = dots.to(f32) * facts.scale
                sums.set(add_scaled_group(layout, sums.get(), scaled, own_factors, facts, group))


def _dots(strip: Strip, subblock: Value, record: Pointer, facts: BlockFacts, group: int) -> Value:
    """The exact dot products of one group, without the weights' zero point."""
    activations = strip.layout.activations
    start = facts.sum_of(group, activations.group) * -activations.zero
    dot = ByteDot(strip.layout.dot_bits, lambda: start)
    quads = activations.group // 4
    for quad in range(group * quads, (group + 1) * quads):
        dot.add(strip.codes(subblock, quad), record.cast(i32)[quad])
    return dot.total()


def _sum_of_squares(records: Pointer, width: int) -> Value:
    """The sum that `norm_factor` forms: within each lane of a warp, and then between neighbours."""
    sums = [constant(0, f32)] * WARP
    for block in range(width // BLOCK):
        sums[block % WARP] += (records + block * RECORD_BYTES).cast(f32)[SQUARES_WORD]
    while len(sums) > 1:
        sums = [a + b for a, b in zip(sums[::2], sums[1::2], strict=True)]
    return sums[0]


@dataclass(frozen=True)
class HostProjection:
    """A tile is one panel of one expert's results, for each choice of that expert."""

    matmuls: tuple[HostMatmul, ...]
    outputs: int
    function: str | None  # of the matmuls' results
    limit: float | None
    choices_per_input: int
    out_row_bytes: int
    writes_int8: bool

    @property
    def panels(self) -> int:
        return -(-self.outputs // PANEL)

    def trace(self, tile: Value, frame: Frame) -> None:
        batch = frame.pointer("batches", i32) + tile // self.panels * len(BatchField)
        expert, slot_number, first, end = (batch[field].to(i64) for field in BatchField)
        slot = frame.pointer("slots") + slot_number * frame.integer("slot_bytes")
        panel = tile % self.panels
        for index in loop(first, end):
            choice = frame.pointer("choices", i32)[index].to(i64)
            operands = []
            for matmul, clamp in zip(self.matmuls, LIMITS, strict=False):
                value = matmul.product(frame, choice // self.choices_per_input, slot, panel)
                if matmul.has_bias:
                    bias = frame.pointer(f"bias{matmul.name}", f32)
                    value += bias.load(expert * padded(self.outputs) + panel * PANEL, PANEL)
                if self.limit:
                    value = FUNCTIONS[clamp](value, constant(self.limit, f32))
                operands.append(value)
            values = FUNCTIONS[self.function](*operands) if self.function else operands[0]
            out = frame.pointer("out") + choice * self.out_row_bytes
            if self.writes_int8:
                _write_record(out + panel * RECORD_BYTES, values)
            else:
                out.cast(f32)[panel * PANEL] = values


def _write_record(record: Pointer, values: Value) -> None:
    largest = reduce(absolute(values).view(i32), maximum).view(f32)
    codes, scale = quantised(values, largest)
    record.cast(i8)[0] = codes.to(i8)
    facts = [scale, lane_sum(codes), lane_sum(codes[: BLOCK // 2]), constant(0, i32)]
    (record + BLOCK).cast(i32)[0] = join(facts)
