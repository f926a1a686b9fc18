"""How keys and values lie in a page.

Each is a panel of 32 lanes, so scores and weighted values are ordinary matrix products: keys as
[channel][position], and values as [block of channels][position][channel in the block].
"""

from collections.abc import Iterator
from dataclasses import dataclass

from stretto.formats.caches import F16, F32, RUN, UNIT, CacheFormat
from stretto.graph.attention import KeyValues
from stretto.graph.step import PAGE
from stretto.jit.flow import loop
from stretto.jit.primitives import CACHE_LINE, fma, look_up_bytes, widen
from stretto.jit.values import Index, Pointer, Value, f16, f32, i8, i32, i64, index, u32

QUADS = RUN // 4
_BYTES = 0x01010101


@dataclass(frozen=True)
class Panel:
    """Floats, or else codes, then f16 scales[group][position], then the means of keys.

    A lane's word holds a field of four rows, a byte apart, and of more rows at higher bits.
    The means are signed bytes behind one f16 scale.
    """

    format: CacheFormat
    size: int  # of a head
    is_keys: bool

    @property
    def runs(self) -> int:
        return -(-self.size // RUN)

    @property
    def rows(self) -> int:
        return self.size if self.is_keys else self.runs * RUN

    @property
    def groups(self) -> int:
        return 0 if self.format.is_float else 1 if self.format.spread else self.runs

    @property
    def has_means(self) -> bool:
        return self.is_keys and self.format.centres_keys and not self.format.is_float

    @property
    def bytes(self) -> int:
        codes = self.rows * PAGE * self.format.bits // 8
        return codes + 2 * PAGE * self.groups + (2 + self.size) * self.has_means

    def floats(self, at: Pointer, row: Index = 0) -> Pointer:
        return at.cast(f16 if self.format == F16 else f32) + row * PAGE

    def scales(self, at: Pointer, run: Index) -> Pointer:
        first = (at + self.rows * PAGE * self.format.bits // 8).cast(f16)
        return first if self.groups == 1 else first + run * PAGE

    def means(self, at: Pointer) -> tuple[Pointer, Pointer]:
        scale = self.scales(at, 0) + self.groups * PAGE
        return scale, (scale + 1).cast(i8)

    def place(self, at: Pointer, run: Index, field: int, quad: Index) -> tuple[Pointer, Value]:
        """The words that hold a field of four rows, and its shift in them."""
        before, bit = sum(self.format.fields[:field]), index(quad) * self.format.fields[field]
        return at.cast(u32) + (bit // 8 + run * self.format.bits + before) * PAGE, (bit % 8).to(u32)

    def _levels(
        self, at: Pointer, run: Index, quad: Value, first: Index, lanes: int
    ) -> list[Value]:
        """Of four rows, times 2**24."""
        format, parts = self.format, []
        for field, width in enumerate(format.fields):
            words, shift = self.place(at, run, field, quad)
            parts.append((words.load(first, lanes), shift, width))
        if format.is_trellis:  # `subset`, for a whole run at once
            branches, shift, _ = parts.pop()
            parts += [(branches ^ branches << 2, shift, 1), (branches << 1, shift, 1)]
        codes = None
        for word, shift, width in parts:
            part = word if width == 8 else word >> shift & (2**width - 1) * _BYTES
            codes = part if codes is None else codes << width | part
        assert codes is not None
        levels = look_up_bytes(format.levels, codes) if format.levels else codes
        return [(levels << 24 - 8 * n & 0xFF000000).view(i32).to(f32) for n in range(4)]

    def read(
        self, at: Pointer, run: Index, first: Index, lanes: int, spare: Pointer
    ) -> Iterator[tuple[Value, list[Value]]]:
        """A packed run's rows, a few at a time, with the number of the first. `spare` holds 32."""
        scales = self.scales(at, run)
        if not self.is_keys:
            spare[0] = widen(scales.load(0, PAGE)) * (2.0**-24 / UNIT)
        elif self.has_means:
            scale, means = self.means(at)
            spare[0] = means.load(run * RUN, RUN).to(f32) * (widen(scale[0]) * (1 / UNIT))
        by_lane = widen(scales.load(first, lanes)) * (2.0**-24 / UNIT)
        for quad in loop(QUADS):
            levels, own = self._levels(at, run, quad, first, lanes), spare + 4 * quad
            if self.has_means:
                yield 4 * quad, [fma(row, by_lane, own[n]) for n, row in enumerate(levels)]
            else:
                yield (
                    4 * quad,
                    [x * (by_lane if self.is_keys else own[n]) for n, x in enumerate(levels)],
                )

    @property
    def opened(self) -> "Panel":
        return Panel(F32, self.size, self.is_keys)


@dataclass(frozen=True)
class PageLayout:
    """For each head, its keys and then its values.

    A latent cache holds keys alone, whose last channels are transposed when they are needed.
    """

    heads: int
    keys: Panel
    values: Panel
    is_latent: bool = False
    page_stride: int = 0  # bytes; a page holds all layers, so it is resident only while in use

    @property
    def values_from(self) -> int:
        return self.keys.bytes + -self.keys.bytes % CACHE_LINE

    @property
    def head_bytes(self) -> int:
        overhang = 2 * PAGE * (self.values.rows - self.values.size)  # read with a latent's last run
        return self.values_from + (overhang if self.is_latent else self.values.bytes)

    @property
    def layer_bytes(self) -> int:
        return self.heads * self.head_bytes

    def head(self, cache: Pointer, page: Value, head: Index = 0) -> Pointer:
        return cache + page.to(i64) * self.page_stride + head * self.head_bytes


def page_layout(cache: KeyValues, *, is_packed: bool) -> PageLayout:
    formats = (cache.key_format, cache.value_format) if is_packed else (F16, F16)
    keys, values = map(Panel, formats, cache.stored_sizes, (True, False))
    return PageLayout(cache.heads, keys, values, isinstance(cache.values, int))
