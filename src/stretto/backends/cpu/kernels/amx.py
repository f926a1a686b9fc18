"""A matmul's pass on Intel's AMX: up to 16 rows by a whole panel, over an unpacked chunk.

Tile registers compute each span's exact integers, and vector code scales and adds them as every
other pass does (`subblocks.py`). So the results have the bits of the `avx512` target.
"""

from stretto.backends.cpu.kernels.prefetching import Prefetcher
from stretto.backends.cpu.kernels.subblocks import SpanFactors, quads_of, spans
from stretto.backends.cpu.kernels.unpacked import UnpackedSubblock, unpacked_lane_bytes
from stretto.backends.layout.panels import PANEL, IntegerPanels
from stretto.jit import matrix_units as tiles
from stretto.jit.flow import loop, subroutine, when
from stretto.jit.matrix_units import TILE_CONFIG_BYTES, TILE_LANES, TILE_ROWS
from stretto.jit.values import Pointer, Stored, Value, i32

ROWS = TILE_ROWS
_HALVES = range(PANEL // TILE_LANES)  # of a panel's lanes
_MAX_SPANS = 2
_SPAN_WORDS = ROWS * PANEL  # the integers of one span
# Two sub-blocks' integers: one is being stored while the other is being read.
SCRATCH_BYTES = TILE_CONFIG_BYTES + 2 * _MAX_SPANS * _SPAN_WORDS * i32.size

# The tile registers. Those below the first hold the integers of each half of each span.
_ACTIVATIONS = _MAX_SPANS * len(_HALVES)
_CODES = _ACTIVATIONS + 1  # one for each half


@subroutine
def make_pass(
    layout: IntegerPanels,
    x_stride: int,
    rows: Value,
    subblocks: Value,
    x: Pointer,
    weights: Pointer,  # unpacked in strips of a whole panel
    out: Pointer,
    prefetch_from: Pointer,
    passes: Value,  # over this chunk; they share the prefetching
    scratch: Pointer,
) -> None:
    """out[row][lane] += x[row] . weights[lane], over `subblocks` sub-blocks of K."""
    own_spans = list(enumerate(spans(layout)))
    span_quads = len(quads_of(layout, spans(layout)[0]))
    lane_bytes = TILE_LANES * i32.size
    panel_bytes = PANEL * i32.size

    def subblock_at(number: Value) -> UnpackedSubblock:
        start = weights + number * (PANEL * unpacked_lane_bytes(layout))
        return UnpackedSubblock(layout, start, PANEL)

    def record_at(number: Value) -> Pointer:
        return x + number * layout.activations.block_bytes

    def integers_at(number: Value, span_number: int) -> Pointer:
        slot = (number & 1) * _MAX_SPANS + span_number
        return (scratch + TILE_CONFIG_BYTES).cast(i32) + slot * _SPAN_WORDS

    def multiply(number: Value) -> None:
        for span_number, span in own_spans:
            quad = quads_of(layout, span).start
            codes = subblock_at(number).address("codes", quad)
            tiles.load_tile(_ACTIVATIONS, record_at(number).cast(i32) + quad, x_stride)
            for half in _HALVES:
                result = span_number * len(_HALVES) + half
                tiles.load_tile(_CODES + half, codes + half * TILE_LANES, panel_bytes)
                tiles.zero_tile(result)
                tiles.multiply_tiles(result, _ACTIVATIONS, _CODES + half)

    def store(number: Value) -> None:
        for span_number, _ in own_spans:
            for half in _HALVES:
                at = integers_at(number, span_number) + half * TILE_LANES
                tiles.store_tile(span_number * len(_HALVES) + half, at, panel_bytes)

    def accumulate(number: Value) -> None:
        subblock = subblock_at(number)
        factors = [SpanFactors(subblock, span) for _, span in own_spans]
        for row in loop(rows):
            record = record_at(number) + row * x_stride
            total = Stored(out + row * PANEL, PANEL)
            for span_number, span in own_spans:
                dot = integers_at(number, span_number).load(row * PANEL, PANEL)
                integer = dot + subblock.start_value(span, record)
                factors[span_number].add_terms(total, integer, record)

    tiles.configure_tiles(
        scratch,
        [
            *[(rows, lane_bytes)] * _ACTIVATIONS,
            (rows, span_quads * i32.size),
            *[(span_quads, lane_bytes)] * len(_HALVES),
        ],
    )
    step_bytes = layout.block_bytes // layout.subblocks
    prefetcher = Prefetcher(prefetch_from, passes, step_bytes, is_reused=True)
    # A software pipeline of three stages, since tile instructions have long latencies.
    for number in loop(subblocks + 2):
        with when((number >= 1) & (number <= subblocks)):
            store(number - 1)
        with when(number < subblocks):
            prefetcher.advance()
            multiply(number)
        with when(number >= 2):
            accumulate(number - 2)
    tiles.release_tiles()
