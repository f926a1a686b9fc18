"""From a file's rows to panels, without loss."""

from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.backends.cpu.panels import PANEL, FloatPanels, IntegerPanels, Panels, Strip
from stretto.formats.blocks import Source
from stretto.jit.flow import call_for_integer, loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, minimum
from stretto.jit.primitives import look_up_words
from stretto.jit.values import Pointer, Value, i32, i64, index, u8, u32

_LANES = 8
_FETCHED_BYTES = 96 << 10  # at a time: they are still in the core's cache when they are repacked


@dataclass(frozen=True)
class Repack:
    """Whole panels of rows. Up to three bytes past the last row are read and ignored."""

    layout: Panels

    def trace(self, tile: Value, frame: Frame) -> None:
        source, out = frame.pointer("source"), frame.pointer("out")
        _repack(self.layout, frame, source, frame.integer("panels"), frame.integer("blocks"), out)


class Fetching(IntEnum):
    """An expert on its way into a slot."""

    EXPERT = 0
    SLOT = auto()
    HAS_FAILED = auto()
    SIZE = auto()


@dataclass(frozen=True)
class Fetch:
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
        return -(-self.rows // self._rows_per_tile)

    def trace(self, tile: Value, frame: Frame) -> None:
        fetching = frame.pointer("fetching", i64) + tile // self.tiles * Fetching.SIZE
        first = tile % self.tiles * self._rows_per_tile
        rows = minimum(self.rows - first, self._rows_per_tile)
        staging = frame.scratch(u8, self._rows_per_tile * self._row_bytes + 4)
        offset = frame.integer("offset") + fetching[Fetching.EXPERT] * frame.integer("spacing")
        request = (staging, rows * self._row_bytes, offset + first * self._row_bytes)
        count = call_for_integer(frame.integer("pread"), frame.count("file").to(i32), *request)
        with when(count < rows * self._row_bytes):
            fetching[Fetching.HAS_FAILED] = 1
        out = frame.pointer("slots") + fetching[Fetching.SLOT] * frame.integer("slot_bytes")
        out += first // PANEL * self.layout.panel_bytes(self.columns)
        blocks = index(self.columns // self.layout.format.length)
        _repack(self.layout, frame, staging, ceil_divide(rows, PANEL), blocks, out)


def _repack(
    layout: Panels, frame: Frame, source: Pointer, panels: Value, blocks: Value, to: Pointer
) -> None:
    """`blocks` is the length of a row, in the format's blocks."""
    for panel in loop(panels):
        rows = source + panel * PANEL * blocks * layout.format.size
        out = to + panel * blocks * layout.panel_bytes(layout.format.length)
        if isinstance(layout, FloatPanels):
            rows, out = rows.cast(layout.type), out.cast(layout.type)
            for column in loop(blocks):
                for row in range(PANEL):
                    out[column * PANEL + row] = rows[row * blocks + column]
        else:
            _repack_blocks(layout, frame, rows, blocks, out)


def _repack_blocks(
    layout: IntegerPanels, frame: Frame, rows: Pointer, blocks: Value, out: Pointer
) -> None:
    size = layout.format.size
    words = -(-size // 4)
    transposed = frame.scratch(u32, words * PANEL)  # [word][row]
    for block in loop(blocks):
        for row in loop(PANEL):
            stored = (rows + (row * blocks + block) * size).cast(u32)
            for word in range(words):
                transposed[word * PANEL + row] = stored[word]
        for row in loop(0, PANEL, _LANES):
            columns = [transposed.load(word * PANEL + row, _LANES) for word in range(words)]
            unpacked = layout.format.unpack(Source(columns.__getitem__, look_up_words))
            Strip(layout, out + block * layout.block_bytes, row, _LANES).store(unpacked)
