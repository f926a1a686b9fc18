"""How keys and values lie in a page of the KV cache, which holds 32 positions.

Each is a panel of 32 lanes, so scores and weighted values are ordinary matmuls: keys lie as
[channel][position], and values as [run of 32 channels][position][channel in the run]. A "row" of
a panel is one such vector of 32 lanes. `formats/caches.py` defines what quantised codes mean.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from stretto.formats.blocks import EACH_BYTE
from stretto.formats.caches import F16, F32, RUN, UNIT, CacheFormat
from stretto.graph.attention import KeyValues
from stretto.graph.step import PAGE
from stretto.jit.flow import loop
from stretto.jit.primitives import CACHE_LINE, fma, look_up_bytes, widen
from stretto.jit.values import Index, Pointer, Value, f16, f32, i8, i32, i64, index, u32

QUADS = RUN // 4  # in a run; a quad is four consecutive rows

# A level is read by moving its byte to the top of an i32, which extends its sign.
_LEVEL_SHIFT = 24
LEVEL_SCALE = 2.0**-_LEVEL_SHIFT / UNIT


@dataclass(frozen=True)
class KVPanel:
    """The keys or the values of one head in one page, and the code that reads them.

    A float panel is just its rows. A quantised one has codes, then f16 scales[group][position],
    and for centred keys each channel's mean, as signed bytes behind one f16 scale. A code is cut
    into the format's fields. A lane's word holds one field of four rows, a byte apart, and of more
    rows at higher bits.
    """

    format: CacheFormat
    size: int  # channels of a head
    is_keys: bool

    @property
    def runs(self) -> int:
        """How many runs of 32 channels cover the head."""
        return -(-self.size // RUN)

    @property
    def rows(self) -> int:
        return self.size if self.is_keys else self.runs * RUN

    @property
    def groups(self) -> int:
        """How many scales a position has: none, one for the head, or one for each run."""
        if self.format.is_float:
            return 0
        return 1 if self.format.spread else self.runs

    @property
    def has_means(self) -> bool:
        return self.is_keys and self.format.centres_keys and not self.format.is_float

    @property
    def _code_bytes(self) -> int:
        return self.rows * PAGE * self.format.bits // 8

    @property
    def bytes(self) -> int:
        mean_bytes = f16.size + self.size if self.has_means else 0
        return self._code_bytes + f16.size * PAGE * self.groups + mean_bytes

    @property
    def unpacked(self) -> "KVPanel":
        """The layout of the same numbers as f32."""
        return KVPanel(F32, self.size, self.is_keys)

    def floats(self, at: Pointer, row: Index = 0) -> Pointer:
        """The address of a row of the float panel at `at`."""
        return at.cast(f16 if self.format == F16 else f32) + row * PAGE

    def scales(self, at: Pointer, run: Index) -> Pointer:
        """The address of each position's scale for a run."""
        first = (at + self._code_bytes).cast(f16)
        return first if self.groups == 1 else first + run * PAGE

    def means(self, at: Pointer) -> tuple[Pointer, Pointer]:
        """The addresses of the means' scale and of their codes."""
        scale = self.scales(at, 0) + self.groups * PAGE
        return scale, (scale + 1).cast(i8)

    def locate(self, at: Pointer, run: Index, field: int, quad: Index) -> tuple[Pointer, Value]:
        """The words that hold one field of a quad, and the field's shift in each of their bytes."""
        earlier_words = sum(self.format.fields[:field])
        bit = index(quad) * self.format.fields[field]
        words = at.cast(u32) + (bit // 8 + run * self.format.bits + earlier_words) * PAGE
        return words, (bit % 8).to(u32)

    def levels(self, at: Pointer, run: Index, quad: Value, first: Index, lanes: int) -> list[Value]:
        """The levels of a quad's four rows as f32, each times 2**_LEVEL_SHIFT."""
        format = self.format
        fields = []
        for field, width in enumerate(format.fields):
            words, shift = self.locate(at, run, field, quad)
            fields.append((words.load(first, lanes), shift, width))
        if format.is_trellis:  # This is `formats.caches.subset`, for a whole run at once.
            branches, shift, _ = fields.pop()
            fields.append((branches ^ branches << 2, shift, 1))
            fields.append((branches << 1, shift, 1))
        codes = None
        for word, shift, width in fields:
            bits = word if width == 8 else word >> shift & (2**width - 1) * EACH_BYTE
            codes = bits if codes is None else codes << width | bits
        assert codes is not None
        levels = look_up_bytes(format.levels, codes) if format.levels else codes
        top_byte = 0xFF << _LEVEL_SHIFT
        return [(levels << (_LEVEL_SHIFT - 8 * n) & top_byte).view(i32).to(f32) for n in range(4)]

    def dequantise(
        self, at: Pointer, run: Index, first: Index, lanes: int, spare: Pointer
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Yield each quad of a quantised run: the number of its first row, and its rows as f32.

        Only `lanes` lanes from `first` on are read. `spare` is scratch memory for one f32 of each
        row: the scale of a value's position, or the mean of a key's channel.
        """
        scales = self.scales(at, run)
        if not self.is_keys:
            spare[0] = widen(scales.load(0, PAGE)) * LEVEL_SCALE
        elif self.has_means:
            scale, means = self.means(at)
            spare[0] = means.load(run * RUN, RUN).to(f32) * (widen(scale[0]) * (1 / UNIT))
        lane_scales = widen(scales.load(first, lanes)) * LEVEL_SCALE
        for quad in loop(QUADS):
            levels = self.levels(at, run, quad, first, lanes)
            by_row = spare + 4 * quad
            first_row = 4 * quad
            if self.has_means:
                yield first_row, [fma(row, lane_scales, by_row[n]) for n, row in enumerate(levels)]
            elif self.is_keys:
                yield first_row, [row * lane_scales for row in levels]
            else:
                yield first_row, [row * by_row[n] for n, row in enumerate(levels)]


@dataclass(frozen=True)
class PageLayout:
    """One layer's part of a page: for each KV head, its keys and then its values.

    A latent cache (MLA) holds keys alone. Their last channels are the values, and are transposed
    when they are needed.
    """

    heads: int
    keys: KVPanel
    values: KVPanel
    is_latent: bool = False
    page_stride: int = 0  # bytes; a page holds all layers, so it is resident only while in use

    @property
    def values_offset(self) -> int:
        """Bytes from a head's keys to its values."""
        return self.keys.bytes + -self.keys.bytes % CACHE_LINE

    @property
    def head_bytes(self) -> int:
        if not self.is_latent:
            return self.values_offset + self.values.bytes
        # Values are read in whole runs, so the last one may reach past the keys.
        return self.values_offset + f16.size * PAGE * (self.values.rows - self.values.size)

    @property
    def layer_bytes(self) -> int:
        return self.heads * self.head_bytes

    def head(self, cache: Pointer, page: Value, head: Index = 0) -> Pointer:
        """The address of a head's keys in a page."""
        return cache + page.to(i64) * self.page_stride + head * self.head_bytes


def page_layout(cache: KeyValues, *, is_packed: bool) -> PageLayout:
    """The layout of a layer's pages in the cache's own formats, or else that of its f16 pages."""
    key_size, value_size = cache.stored_sizes
    keys = KVPanel(cache.key_format if is_packed else F16, key_size, is_keys=True)
    values = KVPanel(cache.value_format if is_packed else F16, value_size, is_keys=False)
    return PageLayout(cache.heads, keys, values, is_latent=isinstance(cache.values, int))
