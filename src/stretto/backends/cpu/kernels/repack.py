"""From a file's rows to panels, without loss."""

from dataclasses import dataclass
from enum import IntEnum, auto

from stretto.backends.layout.panels import PANEL, FloatPanels, IntegerPanels, Panels, Strip
from stretto.formats.blocks import Source
from stretto.jit.flow import call_for_integer, loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, minimum
from stretto.jit.primitives import look_up_words, prefetch
from stretto.jit.values import Pointer, Value, i32, i64, index, join, u8, u32

OVERREAD = 16
_LANES = 8
_AHEAD = 2048  # bytes; what is written must first be fetched
_FETCHED_BYTES = 96 << 10  # at a time: they are still in the core's cache when they are repacked


@dataclass(frozen=True)
class Repack:
    """Whole panels of rows. Up to `OVERREAD` bytes past the last row are read and ignored."""

    layout: Panels

    def trace(self, tile: Value, frame: Frame) -> None:
        source, out = frame.pointer("source"), frame.pointer("out")
        _repack(self.layout, source, frame.integer("panels"), frame.integer("blocks"), out)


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
        staging = frame.scratch(u8, self._rows_per_tile * self._row_bytes + OVERREAD)
        offset = frame.integer("offset") + fetching[Fetching.EXPERT] * frame.integer("spacing")
        request = (staging, rows * self._row_bytes, offset + first * self._row_bytes)
        count = call_for_integer(frame.integer("pread"), frame.count("file").to(i32), *request)
        with when(count < rows * self._row_bytes):
            fetching[Fetching.HAS_FAILED] = 1
        out = frame.pointer("slots") + fetching[Fetching.SLOT] * frame.integer("slot_bytes")
        out += first // PANEL * self.layout.panel_bytes(self.columns)
        blocks = index(self.columns // self.layout.format.length)
        _repack(self.layout, staging, ceil_divide(rows, PANEL), blocks, out)


def _repack(layout: Panels, source: Pointer, panels: Value, blocks: Value, to: Pointer) -> None:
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
            _repack_blocks(layout, rows, blocks, out)


def _columns(rows: list[Pointer], word: int) -> list[Value]:
    """Four words of eight rows, a vector for each word. No shuffle crosses a vector's halves."""

    def pairs(a: Value, b: Value, picks: tuple[int, ...]) -> list[Value]:
        return [
            a.shuffle([p + half + side for half in (0, 4) for p in picks], b) for side in (0, 2)
        ]

    a, b, c, d = (join([rows[n].load(word, 4), rows[n + 4].load(word, 4)]) for n in range(4))
    upper, lower = pairs(a, b, (0, 8, 1, 9)), pairs(c, d, (0, 8, 1, 9))
    return [
        column for x, y in zip(upper, lower, strict=True) for column in pairs(x, y, (0, 1, 8, 9))
    ]


def _repack_blocks(layout: IntegerPanels, rows: Pointer, blocks: Value, out: Pointer) -> None:
    size, share = layout.format.size, layout.block_bytes * _LANES // PANEL
    for block in loop(blocks):
        for row in loop(0, PANEL, _LANES):
            stored = [(rows + ((row + n) * blocks + block) * size).cast(u32) for n in range(_LANES)]
            to = out + block * layout.block_bytes
            prefetch(to + max(layout.block_bytes, _AHEAD) + row // _LANES * share, share)
            columns = [
                each for word in range(0, -(-size // 4), 4) for each in _columns(stored, word)
            ]
            unpacked = layout.format.unpack(Source(columns.__getitem__, look_up_words))
            Strip(layout, to, row, _LANES).store(unpacked)
