"""A segment's pages in attention: the scores of their keys, and the weighted sum of their values.

A few queries read packed pages as they are. For more, the pages are first opened into the very
floats that those would get.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stretto.backends.cpu.kernels.matmul import add_outer_product, strips
from stretto.backends.layout.pages import KVPanel, PageLayout
from stretto.formats.caches import F32, RUN
from stretto.graph.step import MAX_TREE_ROWS, PAGE
from stretto.jit.flow import cases, loop, subroutine, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, maximum, minimum, transpose
from stretto.jit.module import target
from stretto.jit.primitives import prefetch, table, widen
from stretto.jit.targets import Tile
from stretto.jit.values import Index, Pointer, Value, constant, f32, i32, i64, select, u8

SEGMENT = 256
SCORES = SEGMENT + MAX_TREE_ROWS  # of one query
_FEW = 4


def _tile(panel: KVPanel) -> Tile:
    """Unpacking needs half of the registers."""
    tile = target().float_tile
    return tile if panel.format.is_float else replace(tile, rows=tile.rows // 2)


def _rows(
    panel: KVPanel, at: Pointer, run: Index, count: Index, first: Index, lanes: int, spare: Pointer
) -> Iterator[tuple[Value, list[Value]]]:
    """`count` rows from the start of a run, a few at a time. Packed runs are read whole."""
    if panel.format.is_float:
        for row in loop(count):
            yield row, [widen(panel.floats(at, run * RUN + row).load(first, lanes))]
    elif panel.is_keys:
        for each in loop(panel.runs):
            for row, some in panel.dequantise(at, each, first, lanes, spare):
                yield each * RUN + row, some
    else:
        yield from panel.dequantise(at, run, first, lanes, spare)


def _keys(
    layout: PageLayout, at: Pointer, following: Pointer, first: Index, lanes: int, spare: Pointer
) -> Iterator[tuple[Value, Value]]:
    """Each channel of a page's keys. Meanwhile its values and the following keys are fetched."""
    keys = layout.keys
    for i, rows in _rows(keys, at, 0, keys.size, first, lanes, spare):
        if keys.format != F32:
            step, values_step = (-(-panel.bytes // keys.size) for panel in (keys, layout.values))
            prefetch(following + i * step, len(rows) * step)
            if not layout.is_latent:
                prefetch(
                    at + layout.values_offset + i * values_step, len(rows) * values_step, level=2
                )
        yield from ((i + n, row) for n, row in enumerate(rows))


@subroutine
def _scores(
    layout: PageLayout,
    count: int,
    cache: Pointer,
    pages: Pointer,
    first: Value,
    end: Value,
    q: Pointer,
    out: Pointer,
    spare: Pointer,
) -> None:
    """out[query][position] = q[query] . key[position]"""
    for page in loop(first, end):
        at, following = (layout.head(cache, pages[page + n]) for n in (0, 1))
        for lane, sums in strips(_tile(layout.keys), count, out + page * PAGE, SCORES):
            for i, channel in _keys(layout, at, following, lane, sums[0].lanes, spare):
                add_outer_product(sums, q + i, layout.keys.size, channel)


@subroutine
def _weigh(
    layout: PageLayout,
    count: int,
    stride: int,
    cache: Pointer,
    pages: Pointer,
    first: Value,
    stop: Value,
    p: Pointer,
    out: Pointer,
    spare: Pointer,
) -> None:
    """out[query] += the sum of p[query][position] * value[position], for positions below `stop`."""
    values = layout.values
    for run in loop(values.runs):
        for lane, sums in strips(_tile(values), count, out + run * RUN, stride, resume=True):
            for page in loop(first, ceil_divide(stop, PAGE)):
                at = layout.head(cache, pages[page]) + layout.values_offset
                stored = minimum(stop - page * PAGE, PAGE)
                for i, rows in _rows(values, at, run, stored, lane, sums[0].lanes, spare):
                    for n, row in enumerate(rows):
                        add_outer_product(sums, p + page * PAGE + i + n, SCORES, row)


@dataclass(frozen=True)
class Source:
    """One head's pages, by their number within the segment."""

    layout: PageLayout
    cache: Pointer
    pages: Pointer

    def __getitem__(self, number: Value) -> Pointer:
        return self.layout.head(self.cache, self.pages[number])

    @staticmethod
    def scratch(frame: Frame, keys: KVPanel, values: KVPanel, count: int) -> "Source":
        layout = PageLayout(1, keys, values)
        layout = replace(layout, page_stride=layout.head_bytes)
        return Source(
            layout,
            frame.scratch(u8, count * layout.head_bytes),
            table(tuple(range(count + 1)), i32),
        )


@dataclass(frozen=True)
class _Stretch:
    keys: Source
    values: Source
    first: Value  # page
    end: Value
    most: int  # queries at a time

    def within(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """Its pages among those positions."""
        return maximum(self.first, start // PAGE), minimum(self.end, ceil_divide(stop, PAGE))


class Segment:
    """Its stretches of pages, in the order of their positions."""

    def __init__(
        self,
        frame: Frame,
        exact: Source,
        packed: Source | None,
        base: Value,
        tail: Value,
        queries: Value,
    ) -> None:
        """`base` is the number of its first page, and `tail` that of the first recent f16 page."""
        layout, most = exact.layout, target().float_tile.rows
        self._spare, self._packed = frame.scratch(f32, RUN * PAGE), packed
        zero, end, values = constant(0, i64), constant(SCORES // PAGE, i64), exact
        if layout.is_latent:
            values = Source.scratch(
                frame, replace(layout.keys, size=0), layout.values, SCORES // PAGE
            )
        if not packed:
            self._stretches = [_Stretch(exact, values, zero, end, most)]
            return
        first = select(base.equals(0), 1, zero)
        tail = maximum(tail - base, first)
        opened = Source.scratch(
            frame, layout.keys.unpacked, layout.values.unpacked, SEGMENT // PAGE
        )
        direct_end = first if layout.is_latent else select(queries <= _FEW, tail, first)
        self._opened = _Stretch(opened, opened, direct_end, tail, most)
        self._stretches = [
            _Stretch(exact, values, zero, first, most),
            *[_Stretch(packed, packed, first, direct_end, _FEW)] * (not layout.is_latent),
            self._opened,
            _Stretch(exact, values, tail, end, most),
        ]

    def prepare(self, start: Value, stop: Value) -> None:
        """Fill the scratch pages of those positions."""
        if packed := self._packed:
            for page in loop(*self._opened.within(start, stop)):
                self._open(packed, page)
        for stretch in self._stretches if self._stretches[0].keys.layout.is_latent else ():
            keys, values = stretch.keys.layout.keys, stretch.values.layout.values
            for page in loop(*stretch.within(start, stop)):
                out = stretch.values[page] + stretch.values.layout.values_offset
                for row in loop(0, values.rows, RUN):
                    square = keys.floats(stretch.keys[page], keys.size - values.size + row)
                    transpose(square, PAGE, self._spare.cast(square.type), values.floats(out, row))

    def _open(self, packed: Source, page: Value) -> None:
        layout, at, out = packed.layout, packed[page], self._opened.keys[page].cast(f32)
        for i, channel in _keys(layout, at, packed[page + 1], 0, PAGE, self._spare):
            out[i * PAGE] = channel
        for run in () if layout.is_latent else loop(layout.values.runs):
            for i, rows in _rows(
                layout.values, at + layout.values_offset, run, RUN, 0, PAGE, self._spare
            ):
                for n, row in enumerate(rows):
                    out[(layout.keys.size + run * RUN + i + n) * PAGE] = row

    def _each(
        self, count: Value, start: Value, stop: Value
    ) -> Iterator[tuple[_Stretch, int, Value, Value]]:
        for stretch in self._stretches:
            first, end = stretch.within(start, stop)
            with when(first < end):
                for n in cases(count, range(1, stretch.most + 1)):
                    yield stretch, n, first, end

    def score(self, q: Pointer, count: Value, start: Value, stop: Value, out: Pointer) -> None:
        for stretch, n, first, end in self._each(count, start, stop):
            keys = stretch.keys
            _scores(keys.layout, n, keys.cache, keys.pages, first, end, q, out, self._spare)

    def weigh(
        self, p: Pointer, count: Value, start: Value, stop: Value, out: Pointer, stride: int
    ) -> None:
        for stretch, n, first, end in self._each(count, start, stop):
            values, last = stretch.values, minimum(stop, end * PAGE)
            _weigh(
                values.layout,
                n,
                stride,
                values.cache,
                values.pages,
                first,
                last,
                p,
                out,
                self._spare,
            )
