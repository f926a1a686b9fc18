"""From a file's rows to panels, without loss."""

from dataclasses import dataclass

from stretto.backends.cpu.panels import PANEL, FloatPanels, IntegerPanels, Panels, Strip
from stretto.formats.blocks import Source
from stretto.jit.flow import loop
from stretto.jit.kernel import Frame
from stretto.jit.primitives import look_up_words
from stretto.jit.values import Pointer, Value, u32

_LANES = 8


@dataclass(frozen=True)
class Repack:
    """Whole panels of rows. Up to three bytes past the last row are read and ignored."""

    layout: Panels

    def trace(self, tile: Value, frame: Frame) -> None:
        format, blocks = self.layout.format, frame.integer("blocks")  # in a row
        for panel in loop(frame.integer("panels")):
            rows = frame.pointer("source") + panel * PANEL * blocks * format.size
            out = frame.pointer("out") + panel * blocks * self.layout.panel_bytes(format.length)
            if isinstance(self.layout, FloatPanels):
                type = self.layout.type
                for column in loop(blocks):
                    for row in range(PANEL):
                        out.cast(type)[column * PANEL + row] = rows.cast(type)[
                            row * blocks + column
                        ]
            else:
                _repack_blocks(self.layout, frame, rows, blocks, out)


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
