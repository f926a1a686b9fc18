"""Kernels whose tile is one row, seen as a small matrix."""

from dataclasses import dataclass

from stretto.backends.cpu.forms import BLOCK, Form
from stretto.backends.cpu.kernels.rows import pieces, row_of, write_row
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.primitives import fma
from stretto.jit.values import Value, Var, constant, f32


@dataclass(frozen=True)
class BlendRow:
    """The rows of `weights` lie `stride` bytes apart; 0 repeats one row."""

    heads: int
    results: int
    parts: int
    columns: int
    form: Form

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
