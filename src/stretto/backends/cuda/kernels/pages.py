"""How the KV cache lies on the GPU, and how a warp reads a tile of 32 positions from it.

Each layer has one array for each kind of page that it keeps. Within a page, each head has its keys
and then its values. As f16, both lie as [position][channel], so that a thread loads eight channels
at once. Quantised panels have the same layout as on the CPU (`layout/pages.py`).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from stretto.backends.cuda.kernels.step import page_of, word
from stretto.backends.gpu.tables import Header
from stretto.backends.layout.pages import LEVEL_SCALE, KVPanel, PageLayout
from stretto.formats.caches import RUN, UNIT
from stretto.graph.step import PAGE
from stretto.jit.maths import minimum
from stretto.jit.nvptx import Parameter
from stretto.jit.primitives import CACHE_LINE, fma, widen
from stretto.jit.simt import WARP, block_index, read_lane, round_to_halves, shares, steps
from stretto.jit.values import Pointer, Value, f16, f32, i64, join

OCTET = 8  # the channels of f16 in one 128-bit load

# From a multiple of 8 to the f16 of the eight channels from there on, of one or of four positions.
KeyReader: TypeAlias = Callable[[Value], Value]
ValueReader: TypeAlias = Callable[[Value], list[Value]]


def position_stride(panel: KVPanel) -> int:
    """The values from one position of an f16 panel to the next. Zeros fill the gap."""
    return panel.size + -panel.size % OCTET


def panel_bytes(panel: KVPanel) -> int:
    if panel.format.is_float:
        return PAGE * position_stride(panel) * f16.size
    return panel.bytes + -panel.bytes % CACHE_LINE


def head_bytes(layout: PageLayout) -> int:
    """The size of one head in a page. A latent cache (MLA) has no separate values."""
    return panel_bytes(layout.keys) + (0 if layout.is_latent else panel_bytes(layout.values))


def value_lead(layout: PageLayout) -> int:
    """How many channels a reader gives ahead of a value, to keep its loads aligned."""
    return (layout.keys.size - layout.values.size) % OCTET if layout.is_latent else 0


@dataclass(frozen=True)
class Pages:
    """One layer's pages of one kind. `kind` is the number of their table in a span's record."""

    array: Parameter
    layout: PageLayout
    kind: int

    def slot(self, span: Value, index: Value) -> Value:
        """Where an index of a sequence lies: 32 times its page, plus its place in the page."""
        return page_of(span, self.kind, index // PAGE) * PAGE + index % PAGE

    def panel(self, panel: KVPanel, page: Value, head: Value) -> Pointer:
        """The address of a head's keys or values in a page."""
        layout = self.layout
        number = (page * layout.heads + head).to(i64)
        offset = 0 if panel.is_keys else panel_bytes(layout.keys)
        return self.array.pointer() + number * head_bytes(layout) + offset

    def halves(self, panel: KVPanel, slot: Value, head: Value) -> Pointer:
        """The address of a slot's channels in an f16 panel."""
        start = self.panel(panel, slot // PAGE, head).cast(f16)
        return start + slot % PAGE * position_stride(panel)

    @property
    def panels(self) -> list[KVPanel]:
        layout = self.layout
        return [layout.keys] if layout.is_latent else [layout.keys, layout.values]


@dataclass(frozen=True)
class PageTile:
    """32 positions of one head. Lane n has the `slot` of position n.

    A channel beyond a head's end reads as an earlier one, which is harmless times a zero.
    """

    pages: Pages
    slot: Value  # In a quantised page, all slots are in their order.
    head: Value

    @property
    def is_quantised(self) -> bool:
        return not all(panel.format.is_float for panel in self.pages.panels)

    def key(self, position: Value) -> KeyReader:
        return self._channels(self.pages.layout.keys, position)

    def values(self, first_position: Value) -> ValueReader:
        """The reader of four positions, from a multiple of 4 on."""
        layout = self.pages.layout
        if not (layout.is_latent or layout.values.format.is_float):
            return self._quantised_values(first_position)
        panel = layout.keys if layout.is_latent else layout.values
        skipped = panel.size - layout.values.size - value_lead(layout)
        readers = [self._channels(panel, first_position + n) for n in range(4)]
        return lambda channel: [read(channel + skipped) for read in readers]

    def _channels(self, panel: KVPanel, position: Value) -> KeyReader:
        last_octet = position_stride(panel) - OCTET
        if panel.format.is_float:
            halves = self.pages.halves(panel, read_lane(self.slot, position), self.head)
            return lambda channel: halves.load(minimum(channel, last_octet), OCTET)

        at = self.pages.panel(panel, self.slot // PAGE, self.head)

        def read(channel: Value) -> Value:
            channel = minimum(channel, last_octet)
            run = channel // RUN
            quads = (channel % RUN // 4 + n for n in range(2))
            levels = join([x for quad in quads for x in panel.levels(at, run, quad, position, 1)])
            scale = widen(panel.scales(at, run)[position]) * LEVEL_SCALE
            if not panel.has_means:
                return round_to_halves(levels * scale)
            mean_scale, codes = panel.means(at)
            means = join([(codes + channel)[n].to(f32) for n in range(OCTET)])
            return round_to_halves(fma(levels, scale, means * (widen(mean_scale[0]) * (1 / UNIT))))

        return read

    def _quantised_values(self, first_position: Value) -> ValueReader:
        panel = self.pages.layout.values
        at = self.pages.panel(panel, self.slot // PAGE, self.head)

        def read(channel: Value) -> list[Value]:
            channel = minimum(channel, panel.size - OCTET)
            run = channel // RUN
            levels = panel.levels(at, run, first_position // 4, channel % RUN, OCTET)
            scales = widen(panel.scales(at, run).load(first_position, 4)) * LEVEL_SCALE
            return [round_to_halves(each * scales[n]) for n, each in enumerate(levels)]

        return read


@dataclass(frozen=True)
class MoveAccepted:
    """Moves the accepted rows of draft trees to consecutive positions. A block has one KV head.

    One move may overwrite the source of an earlier one. But a thread has the same channels of
    every position, so the moves keep their order.
    """

    pages: Pages

    threads = WARP

    def trace(self) -> None:
        pages = self.pages
        head = block_index(0)
        for number in steps(0, word(Header.COPIES)):
            span, old, new = (word(word(Header.COPIES_AT) + 3 * number + n) for n in range(3))
            for panel in pages.panels:
                source = pages.halves(panel, pages.slot(span, old), head)
                destination = pages.halves(panel, pages.slot(span, new), head)
                for octet in shares(position_stride(panel) // OCTET):
                    destination[octet * OCTET] = source.load(octet * OCTET, OCTET)
