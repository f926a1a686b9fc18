"""Heads on their way into attention: their norm, RoPE, and the write to the KV cache."""

from dataclasses import dataclass

from stretto.backends.cpu.kernels.rows import inverse_rms, pieces, row_of, write_row
from stretto.backends.layout.activations import BLOCK, RowLayout
from stretto.backends.layout.pages import PageLayout
from stretto.formats.caches import RUN, Basis
from stretto.graph.step import PAGE
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.maths import minimum
from stretto.jit.primitives import fma, table, to_half
from stretto.jit.values import Index, Pointer, Value, constant, f16, f32, i32, vector

_ROPE_PAIRS = BLOCK // 2  # that are rotated at a time
_UNROLLED_STORES = 8  # of a key's channels, each of which goes to another row of its panel


@dataclass(frozen=True)
class Heads:
    """How a kernel reads one head of the f32 rows in its argument `name`, with ops fused in.

    The norm's weights are the argument `{name}_weight`. Each row's cosines and sines are the
    argument `{name}_rotations`.
    """

    name: str
    count: int
    size: int
    epsilon: float | None = None  # of its RMS norm, if it has one
    rotary_size: int = 0  # leading values that RoPE rotates
    interleaved: bool = False  # whether RoPE pairs neighbours (GPT-J) or the two halves (NeoX)
    basis: Basis | None = None  # the rotation in which a quantised KV cache stores its heads

    def read(self, frame: Frame, row: Value, head: Value, out: Pointer, scale: float = 1) -> None:
        """Write the head to `out`: normalised, times `scale`, after RoPE, in the cache's basis."""
        x = row_of(frame, self.name, row, self.count * self.size).cast(f32) + head * self.size
        norm = None if self.epsilon is None else inverse_rms(x, self.size, self.epsilon)

        def load(offset: Index, lanes: int) -> Value:
            values = x.load(offset, lanes)
            if norm is not None:
                values *= norm * frame.pointer(f"{self.name}_weight", f32).load(offset, lanes)
            return values * scale

        half = self.rotary_size // 2
        if half:
            angles = row_of(frame, f"{self.name}_rotations", row, self.rotary_size).cast(f32)
            for i, lanes in pieces(half, _ROPE_PAIRS):
                cos = angles.load(i, lanes)
                sin = angles.load(half + i, lanes)
                if self.interleaved:
                    pairs = load(2 * i, 2 * lanes)
                    a, b = pairs[::2], pairs[1::2]
                    out[2 * i] = (a * cos - b * sin).interleave(a * sin + b * cos)
                else:
                    a, b = load(i, lanes), load(half + i, lanes)
                    out[i], out[half + i] = a * cos - b * sin, a * sin + b * cos
        for i, lanes in pieces(self.size - self.rotary_size):
            out[self.rotary_size + i] = load(self.rotary_size + i, lanes)
        if self.basis:
            rotate_into_basis(out, self.basis)


@dataclass(frozen=True)
class HeadsRow:
    """A tile writes one row of heads, for a consumer that cannot fuse their norm and RoPE."""

    heads: Heads
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        width = self.heads.count * self.heads.size
        row = frame.scratch(f32, width + BLOCK)
        for head in loop(self.heads.count):
            self.heads.read(frame, tile, head, row + head * self.heads.size)
        write_row(frame, tile, width, self.out_layout, row)


def _hadamard(x: Pointer, basis: Basis, width: int) -> None:
    """The unscaled Walsh-Hadamard transform, in place, of each `basis.block` of `width` values."""
    for at in loop(0, width, RUN):  # the butterflies within one vector
        run = x.load(at, RUN)
        for distance in (1, 2, 4, 8, 16):
            signs = vector([-1 if lane & distance else 1 for lane in range(RUN)], f32)
            run = fma(run, signs, run.shuffle([lane ^ distance for lane in range(RUN)]))
        x[at] = run
    distance = RUN
    while distance < basis.block:  # those between vectors
        for pair in loop(0, width // 2, RUN):
            low = x + (pair // distance * (2 * distance) + pair % distance)
            a, b = low.load(0, RUN), low.load(distance, RUN)
            low[0], low[distance] = a + b, a - b
        distance *= 2


def _apply_signs(x: Pointer, basis: Basis, sketch: int, out: Pointer) -> None:
    """Multiply by the basis's random signs, and by the factor that keeps lengths."""
    factors = table(tuple(sign * basis.norm for sign in basis.signs(sketch)), f32)
    for at in loop(0, basis.padded, RUN):
        out[at] = x.load(at, RUN) * factors.load(at, RUN)


def rotate_into_basis(x: Pointer, basis: Basis) -> None:
    """Rotate a head in place. `x` has room for `basis.width` values."""
    if basis.size < basis.padded:
        x[basis.size] = constant(0, f32, basis.padded - basis.size)
    for sketch in reversed(range(basis.sketches)):  # The first overwrites the input.
        _apply_signs(x, basis, sketch, x + sketch * basis.padded)
    _hadamard(x, basis, basis.width)


def rotate_from_basis(x: Pointer, basis: Basis) -> None:
    """Undo `rotate_into_basis` in place, for a basis with one sketch."""
    _hadamard(x, basis, basis.padded)
    _apply_signs(x, basis, 0, x)


@dataclass(frozen=True)
class StoreHeads:
    """Writes new keys and values to their f16 pages, like vLLM's `reshape_and_cache`.

    `slots` maps each row to `page * PAGE + position in the page`. A tile is one KV head of up to
    `PAGE` rows, because neighbouring positions share the cache lines of their keys.
    """

    layout: PageLayout
    keys: Heads
    values: Heads | None  # None in a latent cache

    def trace(self, tile: Value, frame: Frame) -> None:
        layout = self.layout
        size = layout.keys.size
        row_groups = frame.count("row_groups")
        head = tile // row_groups
        first_row = tile % row_groups * PAGE
        key = frame.scratch(f32, size)
        key_f16 = frame.scratch(f16, size)
        value = frame.scratch(f32, layout.values.rows)
        for row in loop(first_row, minimum(first_row + PAGE, frame.count("rows"))):
            slot = frame.pointer("slots", i32)[row]
            key_out, value_out = _slot_addresses(layout, frame, slot, head)
            self.keys.read(frame, row, head, key)
            for offset, lanes in pieces(size):
                key_f16[offset] = to_half(key.load(offset, lanes))
            if self.values:
                self.values.read(frame, row, head, value)
                for at in loop(0, layout.values.rows, RUN):
                    value_out[at * PAGE] = to_half(value.load(at, RUN))
            for offset, lanes in pieces(size, _UNROLLED_STORES):
                for i in range(lanes):
                    key_out[(offset + i) * PAGE] = key_f16[offset + i]


def _slot_addresses(
    layout: PageLayout, frame: Frame, slot: Value, head: Value
) -> tuple[Pointer, Pointer]:
    """The addresses of the first channel of a slot's key, and of its value."""
    page = layout.head(frame.pointer("cache"), slot // PAGE, head)
    position = slot % PAGE
    return page.cast(f16) + position, (page + layout.values_offset).cast(f16) + position * RUN


@dataclass(frozen=True)
class CopySlots:
    """Moves the accepted path of a draft tree from its nodes' slots to its true positions.

    A tile is one KV head. It copies the (from, to) pairs of slots in their order.
    """

    layout: PageLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        layout = self.layout
        pairs = frame.pointer("pairs", i32)
        value_rows = 0 if layout.is_latent else layout.values.rows
        for pair in loop(frame.count("pair_count")):
            old_key, old_value = _slot_addresses(layout, frame, pairs[2 * pair], tile)
            new_key, new_value = _slot_addresses(layout, frame, pairs[2 * pair + 1], tile)
            for at in loop(0, layout.keys.size * PAGE, PAGE):
                new_key[at] = old_key[at]
            for at in loop(0, value_rows * PAGE, RUN * PAGE):
                new_value[at] = old_value.load(at, RUN)
