"""Repacking weights from a file's rows into panels, without loss."""

from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from stretto.backends.layout.panels import PANEL, FloatPanels, IntegerPanels, Panels, Strip
from stretto.formats.blocks import Source, scale_bits
from stretto.formats.model_file import Stack, Tensor
from stretto.jit.flow import call_for_integer, loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, minimum
from stretto.jit.primitives import look_up_words, prefetch
from stretto.jit.values import Index, Pointer, Value, i32, i64, index, join, u8, u32

OVERREAD = 16  # bytes; a block is read four words at a time, whatever its size
_LANES = 8  # rows that are repacked together
_PREFETCH_BYTES = 2048  # ahead of the output, since what is written must first be fetched
_FETCHED_BYTES = 96 << 10  # at a time: they are still in the core's cache when they are repacked


@dataclass(frozen=True)
class Repack:
    """Repacks whole panels of rows. Up to `OVERREAD` bytes past them are read and ignored."""

    layout: Panels

    def trace(self, tile: Value, frame: Frame) -> None:
        source = frame.pointer("source")
        out = frame.pointer("out")
        scale = _matrix_scale(self.layout, frame, 0)
        _repack(self.layout, source, frame.integer("panels"), frame.integer("blocks"), out, scale)


class FetchField(IntEnum):
    """Offsets in the record of an expert that is on its way from the file into a slot."""

    EXPERT = 0
    SLOT = auto()
    HAS_FAILED = auto()  # set by the kernel
    SIZE = auto()


@dataclass(frozen=True)
class FetchExpert:
    """A tile reads a few panels of one expert's matrix with `pread`, and repacks them."""

    layout: Panels
    rows: int
    columns: int

    @property
    def _row_bytes(self) -> int:
        return self.columns // self.layout.format.length * self.layout.format.size

    @property
    def _rows_per_tile(self) -> int:
        return max(1, _FETCHED_BYTES // (PANEL * self._row_bytes)) * PANEL

    @property
    def tiles(self) -> int:
        """How many tiles share an expert's matrix."""
        return -(-self.rows // self._rows_per_tile)

    def trace(self, tile: Value, frame: Frame) -> None:
        fetch = frame.pointer("fetches", i64) + tile // self.tiles * FetchField.SIZE
        first_row = tile % self.tiles * self._rows_per_tile
        rows = minimum(self.rows - first_row, self._rows_per_tile)
        staging = frame.scratch(u8, self._rows_per_tile * self._row_bytes + OVERREAD)

        matrix = frame.integer("offset") + fetch[FetchField.EXPERT] * frame.integer("expert_bytes")
        size = rows * self._row_bytes
        offset = matrix + first_row * self._row_bytes
        pread = frame.integer("pread")
        bytes_read = call_for_integer(pread, frame.count("file").to(i32), staging, size, offset)
        with when(bytes_read < size):
            fetch[FetchField.HAS_FAILED] = 1

        out = frame.pointer("slots") + fetch[FetchField.SLOT] * frame.integer("slot_bytes")
        out += first_row // PANEL * self.layout.panel_bytes(self.columns)
        blocks = index(self.columns // self.layout.format.length)
        scale = _matrix_scale(self.layout, frame, fetch[FetchField.EXPERT])
        _repack(self.layout, staging, ceil_divide(rows, PANEL), blocks, out, scale)


def scale_arguments(matrices: Stack | list[Tensor]) -> dict[str, NDArray[np.uint32]]:
    """The further arguments that either kernel takes for these matrices, which share a format."""
    if not matrices[0].format.has_matrix_scale:
        return {}
    return {"scales": scale_bits([scale for matrix in matrices for scale in matrix.scales])}


def _matrix_scale(layout: Panels, frame: Frame, matrix: Index) -> Value | None:
    if not layout.format.has_matrix_scale:
        return None
    return frame.pointer("scales", u32)[matrix].broadcast(_LANES)


def _repack(
    layout: Panels, source: Pointer, panels: Value, blocks: Value, to: Pointer, scale: Value | None
) -> None:
    """Repack `panels` panels. `blocks` is the length of a row, in the format's blocks."""
    for panel in loop(panels):
        rows = source + panel * PANEL * blocks * layout.format.size
        out = to + panel * blocks * layout.panel_bytes(layout.format.length)
        if isinstance(layout, FloatPanels):
            for column in loop(blocks):
                for row in range(PANEL):
                    value = rows.cast(layout.type)[row * blocks + column]
                    out.cast(layout.type)[column * PANEL + row] = value
        else:
            _repack_blocks(layout, rows, blocks, out, scale)


def _transposed_words(rows: list[Pointer], first_word: int) -> list[Value]:
    """Four words of eight rows, as a vector for each word. No shuffle crosses a vector's halves."""

    def unpack(a: Value, b: Value, picks: tuple[int, ...]) -> list[Value]:
        """x86's unpack-low and unpack-high, within each half."""
        low = [pick + half for half in (0, 4) for pick in picks]
        return [a.shuffle(low, b), a.shuffle([lane + 2 for lane in low], b)]

    single_words, word_pairs = (0, 8, 1, 9), (0, 1, 8, 9)
    a, b, c, d = (
        join([rows[n].load(first_word, 4), rows[n + 4].load(first_word, 4)]) for n in range(4)
    )
    halves = zip(unpack(a, b, single_words), unpack(c, d, single_words), strict=True)
    return [word for x, y in halves for word in unpack(x, y, word_pairs)]


def _repack_blocks(
    layout: IntegerPanels, rows: Pointer, blocks: Value, out: Pointer, scale: Value | None
) -> None:
    """Repack one quantised panel, by running the format's own `unpack` on a vector of rows."""
    size = layout.format.size
    words_per_block = -(-size // u32.size)
    strip_bytes = layout.block_bytes * _LANES // PANEL
    for block in loop(blocks):
        for row in loop(0, PANEL, _LANES):
            stored = [(rows + ((row + n) * blocks + block) * size).cast(u32) for n in range(_LANES)]
            out_block = out + block * layout.block_bytes
            later = out_block + max(layout.block_bytes, _PREFETCH_BYTES)
            prefetch(later + row // _LANES * strip_bytes, strip_bytes)
            words = []
            for first_word in range(0, words_per_block, 4):
                words += _transposed_words(stored, first_word)
            fields = layout.format.unpack(Source(words.__getitem__, look_up_words, scale))
            Strip(layout, out_block, row, _LANES).store(fields)
