"""Pages of 16-bit integers, which take the place of f16 pages in a model with quantised weights.

x86 processors multiply 16-bit integers twice as fast as f32, and such integers are as accurate as
f16. An instruction multiplies two of them in each 32-bit lane and adds both products, so a panel's
words hold pairs along the dimension that attention sums over:

    keys    [pair of neighbouring channels][position]
    values  [run of 32 channels][positions n and n + 16][channel in the run]

Behind each panel lies one bf16 scale for each position. The scales keep every sum within an i32:

- A key and a query are each scaled to the Euclidean length `LENGTH`, which bounds their dot
  product by its square.
- The weights of a segment are scaled to that length too, so 256 of them add up to at most 16 times
  as much. A value's channels are at most `MAX_VALUE`, which is the factor that still fits.
"""

from dataclasses import replace

from stretto.backends.layout.pages import PageLayout
from stretto.formats.caches import RUN, CacheFormat
from stretto.graph.attention import KeyValues
from stretto.graph.step import PAGE
from stretto.jit.primitives import has_word_dot
from stretto.jit.targets import Target
from stretto.jit.values import Index, Pointer, bf16, i16, i32

LENGTH = 32_700  # It leaves room for rounding errors below 2**15.
MAX_VALUE = 4095
PAIRS = PAGE // 2  # of positions in a page

# Its one scale for each position takes as many bytes as that of a quantised format.
_INT16 = CacheFormat("i16", (16,), spread=1, centres_keys=False, is_integer=True)


def stores_integers(cache: KeyValues, target: Target) -> bool:
    """Whether the CPU keeps this cache as integers. Otherwise its attention computes in f32."""
    is_latent = isinstance(cache.values, int)
    has_pairs = cache.key_size % 2 == 0
    is_suitable = has_pairs and not is_latent and not cache.is_packed
    return cache.allows_integers and is_suitable and has_word_dot(target)


def as_integers(layout: PageLayout) -> PageLayout:
    """The layout of integer pages with the heads of these f16 pages."""
    keys = replace(layout.keys, format=_INT16)
    return replace(layout, keys=keys, values=replace(layout.values, format=_INT16))


def key_words(head: Pointer, pair: Index) -> Pointer:
    """The address of one pair of channels, for all positions. `head` is that of a page's head."""
    return head.cast(i32) + pair * PAGE


def value_words(layout: PageLayout, head: Pointer, run: Index, pair: Index) -> Pointer:
    """The address of one pair of positions, for all channels of a run."""
    return (head + layout.values_offset).cast(i32) + (run * PAIRS + pair) * RUN


def value_codes(layout: PageLayout, head: Pointer, run: Index, position: Index) -> Pointer:
    """The address of a position's first code in a run. Every second i16 from there is its own."""
    return value_words(layout, head, run, position % PAIRS).cast(i16) + position // PAIRS


def key_scales(layout: PageLayout, head: Pointer) -> Pointer:
    return layout.keys.scales(head, 0).cast(bf16)


def value_scales(layout: PageLayout, head: Pointer) -> Pointer:
    return layout.values.scales(head + layout.values_offset, 0).cast(bf16)
