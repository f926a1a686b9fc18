"""The two small matmuls of LoRA, with f16 weights and f32 activations.

A row pays only for the adapters that it uses: `ShrinkRows` writes zeros for the others without
reading their weights, and `Expansion` skips zeros. Each row is computed by itself, so its bits
depend neither on the batch nor on the other adapters that are loaded.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from stretto.backends.cpu.kernels.rows import row_of
from stretto.backends.layout.activations import BLOCK, blocks_in
from stretto.backends.layout.panels import PANEL
from stretto.graph.adapters import RANK_GROUP
from stretto.jit.flow import loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import lane_sum, minimum
from stretto.jit.module import target
from stretto.jit.primitives import any_lane, fma, prefetch, widen
from stretto.jit.values import Index, Pointer, Value, Var, constant, f16, f32, i32, select, vector

ROWS_PER_TILE = 16
_GROUP_VALUES = RANK_GROUP * PANEL  # of one group of ranks, for 32 inputs or outputs
_BLOCKS_AHEAD = 8


@dataclass(frozen=True)
class ShrinkRows:
    """A tile multiplies a few rows by one group of ranks.

    `down` lies as [group][block of 32 inputs][rank in the group][input in the block].
    """

    inputs: int

    def trace(self, tile: Value, frame: Frame) -> None:
        groups = frame.integer("groups")
        group = tile % groups
        first_row = tile // groups * ROWS_PER_TILE
        down = frame.pointer("down", f16) + group * (blocks_in(self.inputs) * _GROUP_VALUES)
        owner = frame.pointer("owners", i32)[group]
        for row in loop(first_row, minimum(first_row + ROWS_PER_TILE, frame.count("rows"))):
            scale = _row(frame, "scales", row)[owner]
            out = _row(frame, "out", row) + group * RANK_GROUP
            out[0] = constant(0, f32, RANK_GROUP)
            with when(~scale.equals(0.0)):
                x = row_of(frame, "x", row, self.inputs).cast(f32)
                for rank, total in enumerate(self._dots(x, down)):
                    out[rank] = total * scale

    def _dots(self, x: Pointer, down: Pointer) -> list[Value]:
        lanes = min(2 * target().lanes, BLOCK)
        sums = [Var(constant(0, f32, lanes)) for _ in range(RANK_GROUP)]

        def add(block: Index, values: Value) -> None:
            weights = down + block * _GROUP_VALUES
            prefetch(weights + _BLOCKS_AHEAD * _GROUP_VALUES, _GROUP_VALUES * f16.size)
            for first, part in zip(range(0, BLOCK, lanes), values.split(lanes), strict=True):
                for rank, total in enumerate(sums):
                    total.set(fma(widen(weights.load(rank * BLOCK + first, lanes)), part, total))

        whole_blocks, rest = divmod(self.inputs, BLOCK)
        for block in loop(whole_blocks):
            add(block, x.load(block * BLOCK, BLOCK))
        if rest:
            exists = vector(range(BLOCK), i32) < rest
            add(whole_blocks, select(exists, x.load(whole_blocks * BLOCK, BLOCK), 0.0))
        return [lane_sum(total.get()) for total in sums]


def _row(frame: Frame, name: str, row: Value) -> Pointer:
    return (frame.pointer(name) + row * frame.integer(f"{name}_stride")).cast(f32)


class Expansion:
    """The low-rank part of a formula's matmul, for one block of 32 outputs.

    Its arguments are the rows `shrunk{name}`, of which it reads `rank{name}` columns from
    `first{name}` on, and the panels `up{name}`.
    """

    def __init__(self, frame: Frame, name: str, block: Value) -> None:
        self._frame = frame
        self._name = name
        self._rank = frame.integer(f"rank{name}")
        self._up = frame.pointer(f"up{name}", f16) + block * self._rank * PANEL

    def _used_groups(self, row: Value) -> Iterator[tuple[Pointer, Pointer]]:
        """Emit a loop over the groups of ranks that are not zero: their values and weights."""
        first = self._frame.integer(f"first{self._name}")
        shrunk = _row(self._frame, f"shrunk{self._name}", row) + first
        for rank in loop(0, self._rank, RANK_GROUP):
            with when(any_lane(~shrunk.load(rank, RANK_GROUP).equals(0.0))):
                yield shrunk + rank, self._up + rank * PANEL

    def prefetch(self, row: Value) -> None:
        for _, weights in self._used_groups(row):
            prefetch(weights, _GROUP_VALUES * f16.size, level=2)

    def added_to(self, result: Value, row: Value) -> Value:
        """A row's 32 results of the matmul, with its adapters."""
        total = Var(result)
        for values, weights in self._used_groups(row):
            for rank in range(RANK_GROUP):
                total.set(fma(widen(weights.load(rank * PANEL, PANEL)), values[rank], total))
        return total.get()
