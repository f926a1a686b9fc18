"""Paged attention with an online softmax, in the manner of FlashAttention.

A workgroup takes the queries of a few rows to one head of the KV cache, and walks the cache in
tiles of 64 positions. For the scores, each thread is one position of the tile. For the weighted sum
of values, each thread is one channel.

A step with few rows would leave the GPU idle, so its tiles are split among several workgroups, as
in flash-decoding. Each split writes a partial result, and a second kernel merges them.
"""

from dataclasses import dataclass
from functools import cache

from stretto.backends.gpu.arrays import Scratch
from stretto.backends.gpu.driver import Grid
from stretto.backends.gpu.tables import FEW_ROWS, MAX_SPLITS, Shape
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.kernels.functions import FUNCTIONS, entry
from stretto.backends.webgpu.kernels.heads import (
    THREADS,
    declare_head,
    define_head_loader,
    hadamard,
    times_sign,
)
from stretto.backends.webgpu.kernels.pages import Pages
from stretto.backends.webgpu.kernels.rows import row_count
from stretto.backends.webgpu.kernels.templates import ceil_div, each, wgsl
from stretto.backends.webgpu.shader import Builder, Job, Shader
from stretto.graph.attention import Attention
from stretto.graph.cache_kinds import TAIL
from stretto.graph.step import AttentionMask

# A workgroup holds its queries in workgroup memory and their sums in registers. These bound both.
_MAX_QUERY_VALUES = 3072
_MAX_QUERIES = 16
_MAX_HEADS = 8
_MAX_ROWS = 8

_NO_WINDOW = 1 << 30
_STATISTICS = 2  # A partial result ends with the top score and the sum of the weights.

_MASK = """
const TILE = THREADS;

// What one row attends to.
struct Mask {
    span: i32,  // where the span's record is in the step's table
    start: i32,  // the span's first index in the KV cache
    first: i32,  // the oldest position in the window
    last: i32,  // the last index that may be visible
    pinned: i32,  // So many leading positions are visible even outside the window.
    path: i32,  // in a draft tree, where the bit set of the row's ancestors is; otherwise -1
    tail: i32  // the first entry of the f16 tail; 0 if the KV cache is not quantised
}
fn row_count() -> i32 { return $row_count; }
fn mask_of(query_row: i32) -> Mask {
    let row = $step_row;
    let span = row_field(row, ROW_SPAN);
    let start = word(span + SPAN_START);
    let window_end = $window_end;
    let first = $first;
    return Mask(span, start, first, start + $last_row, $pinned, $path, $tail);
}
fn is_visible(mask: Mask, index: i32) -> bool {
    if index > mask.last { return false; }
    var position = index;
    if mask.path >= 0 && index >= mask.start {
        // Only ancestors are visible. A node's depth is the number of ancestors before it.
        let node = index - mask.start;
        let bits = bitcast<u32>(word(mask.path + node / 32)) << u32(31 - node % 32);
        if bits < 0x80000000u { return false; }
        position = mask.start + i32(countOneBits(bits)) - 1;
        for (var n = 0; n < node / 32; n++) { position += countOneBits(word(mask.path + n)); }
    }
    return position >= mask.first || position < mask.pinned;
}

fn is_quantised(mask: Mask, entry: i32) -> bool { return entry > 0 && entry < mask.tail; }
fn find_head(mask: Mask, entry: i32, kv_head: i32) -> i32 {
    if is_quantised(mask, entry) { return ${older}_at(mask.span, entry, kv_head); }
    return f16_at(mask.span, entry, kv_head);
}
fn read_key(quantised: bool, head_at: i32, position: i32, quad: i32) -> vec4f {
    if quantised { return ${older}_key(head_at, position, quad); }
    return f16_key(head_at, position, quad);
}
fn read_value(quantised: bool, head_at: i32, quad: i32, channel: i32) -> vec4f {
    if quantised { return ${older}_value(head_at, quad, channel); }
    return f16_value(head_at, quad, channel);
}

// A partial result has the weighted sum of values, the top score, and the sum of the weights.
fn partial_at(row: i32, split: i32, query_head: i32) -> i32 {
    return ((row * word(HEADER_SPLITS) + split) * $heads + query_head) * $partial_size;
}
fn store(at: i32, x: f32) { $partials[at] = x; }
"""
_WORKGROUP_MEMORY = """
var<workgroup> queries: array<vec4f, $queries * $key_quads>;
var<workgroup> weights: array<f32, $queries * TILE>;  // a tile's scores, and then their weights
var<workgroup> tops: array<f32, $queries>;  // the highest score so far
var<workgroup> rescales: array<f32, $queries>;  // what the newest top makes of the earlier sums
fn four_weights(at: i32) -> vec4f {
    return vec4f(weights[at], weights[at + 1], weights[at + 2], weights[at + 3]);
}
"""
# The grid is (group of query heads, group of rows, split). Query `@` belongs to row `@ / $heads`.
_ATTEND = """
    let first_head = group.x * $heads;
    let kv_head = first_head / $heads_per_kv_head;
    let first_row = group.y * $rows;
    let rows = min(row_count() - first_row, $rows);
    for (var query = 0; query < rows * $heads; query++) {
        load_query(first_row + query / $heads, first_head + query % $heads);
        for (var i = t; i < $key_quads; i += THREADS) {
            let quad = vec4f(head[4 * i], head[4 * i + 1], head[4 * i + 2], head[4 * i + 3]);
            queries[query * $key_quads + i] = quad * $scale;
        }
    }
    if t < $queries { tops[t] = MASKED; }
    workgroupBarrier();
    each($queries) var weight_sum_@ = 0.0;
    each($queries, $channels) var sum_@_# = 0.0;

    // Consecutive rows that read the same pages walk them together. The others are masked.
    for (var begin = 0; begin < rows;) {
        var joint = mask_of(first_row + begin);
        var end = begin + 1;
        for (; end < rows; end++) {
            let next = mask_of(first_row + end);
            if next.span != joint.span || next.tail != joint.tail { break; }
            joint.first = min(joint.first, next.first);
            joint.last = max(joint.last, next.last);
        }
        each($rows) var mask_@ = mask_of(first_row + clamp(@, begin, end - 1));
        each($rows) if @ < begin || @ >= end { mask_@.last = -1; }

        for (var tile = TILE * group.z; tile <= joint.last; tile += TILE * word(HEADER_SPLITS)) {
            if tile + TILE <= joint.first && tile >= joint.pinned { continue; }

            // Score this thread's position for every query.
            let entry = min(tile + t, joint.last) / PAGE;
            let head_at = find_head(joint, entry, kv_head);
            each($queries) var score_@ = 0.0;
            for (var quad = 0; quad < $key_quads; quad++) {
                let k = read_key(is_quantised(joint, entry), head_at, t % PAGE, quad);
                each($queries) score_@ += dot(k, queries[@ * $key_quads + quad]);
            }
            $cap_scores
            var visible: array<bool, $rows>;
            each($rows) visible[@] = is_visible(mask_@, tile + t);
            each($queries) weights[TILE * @ + t] = select(MASKED, score_@, visible[@ / $heads]);
            workgroupBarrier();

            // One thread for each query updates its top score.
            if t < $queries {
                var top = tops[t];
                for (var i = 0; i < TILE; i++) {
                    top = max(top, weights[TILE * t + (i + t) % TILE]);
                }
                rescales[t] = exp(max(tops[t] - top, MIN_EXPONENT));
                tops[t] = top;
            }
            workgroupBarrier();
            each($queries) score_@ = select(0.0, exp(score_@ - tops[@]), visible[@ / $heads]);
            each($queries) weights[TILE * @ + t] = score_@; weight_sum_@ *= rescales[@];
            each($queries, $channels) sum_@_# *= rescales[@];
            workgroupBarrier();

            // Add the tile's values to this thread's channels, four positions at a time.
            for (var quad = 0; quad < 16 && tile + 4 * quad <= joint.last; quad++) {
                let entry = tile / PAGE + quad / 8;
                let head_at = find_head(joint, entry, kv_head);
                let quantised = is_quantised(joint, entry);
                $read_values
                each($queries) let p_@ = four_weights(TILE * @ + 4 * quad);
                each($queries) weight_sum_@ += dot(p_@, vec4f(1.0));
                each($queries, $channels) sum_@_# += dot(p_@, v_#);
            }
            workgroupBarrier();
        }
        begin = end;
    }

    let query_count = rows * $heads;
    each($queries) let to_@ = partial_at(first_row + @ / $heads, group.z, first_head + @ % $heads);
    $store_sums
    $store_statistics
"""
_READ_VALUES = (
    "each($channels) let v_@ = "
    "read_value(quantised, head_at, quad % 8, min(THREADS * @ + t, $value_size - 1));"
)
_STORE_SUMS = (
    "each($queries, $channels) if @ < query_count && THREADS * # + t < $value_size "
    "{ store(to_@ + THREADS * # + t, sum_@_#); }"
)
_STORE_STATISTICS = (
    "each($queries) if @ < query_count && t < 2 "
    "{ store(to_@ + $value_size + t, select(tops[@], weight_sum_@, t > 0)); }"
)


@dataclass(frozen=True)
class _Workgroup:
    """The work of one workgroup: `heads` query heads of each of `rows` rows."""

    rows: int
    heads: int
    heads_per_kv_head: int
    key_size: int
    value_size: int
    scale: float
    softcap: float


@cache
def _entry_point(adapter: Adapter, work: _Workgroup) -> str:
    sizes = {
        "rows": work.rows,
        "heads": work.heads,
        "queries": work.rows * work.heads,
        "key_quads": ceil_div(work.key_size, 4),
        "value_size": work.value_size,
        "channels": ceil_div(work.value_size, THREADS),  # of each thread
    }
    capped = FUNCTIONS["tanh"].format(f"(score_@ / {work.softcap})")
    cap_scores = each(f"score_@ = {work.softcap} * {capped};", sizes["queries"])
    body = wgsl(
        _ATTEND,
        cap_scores=cap_scores if work.softcap else "",
        heads_per_kv_head=work.heads_per_kv_head,
        scale=work.scale,
        read_values=wgsl(_READ_VALUES, **sizes),
        store_sums=wgsl(_STORE_SUMS, **sizes),
        store_statistics=wgsl(_STORE_STATISTICS, **sizes),
        **sizes,
    )
    return wgsl(_WORKGROUP_MEMORY, **sizes) + entry(adapter, THREADS, body)


def _define_mask(shader: Shader, op: Attention, partials: Scratch, *, is_quantised: bool) -> None:
    """Define what a row attends to, as `AttentionMask` says, and where its partial results go."""
    mask = op.mask
    if mask is AttentionMask.CAUSAL:
        window_end = "row_field(row, ROW_POSITION)"
    elif mask is AttentionMask.PAST:
        window_end = "start"
    else:
        window_end = "start + word(span + SPAN_FIRST_LOGITS_ROW)"
    window = op.lossy_window or op.cache.window or _NO_WINDOW
    if op.is_chunked:
        first = f"window_end / {window} * {window}"
    else:
        first = f"max(window_end - {window} + 1, 0)"
    if mask is AttentionMask.BLOCK:
        last_row = "word(span + SPAN_LENGTH) - 1"
    elif mask is AttentionMask.PAST:
        last_row = "-1"
    elif op.sees_whole_pictures:
        last_row = "row_field(row, ROW_LAST_SEEN)"
    else:
        last_row = "row_field(row, ROW_INDEX)"
    shader.add(
        _MASK,
        row_count=row_count(op),
        step_row="logits_row(query_row)" if op.only_logits_rows else "query_row",
        window_end=window_end,
        first=first,
        last_row=last_row,
        pinned="word(span + SPAN_PINNED)" if op.lossy_window else 0,
        path="row_field(row, ROW_PATH)" if mask.is_causal else -1,
        tail=f"max(window_end - {TAIL.POSITIONS}, 0) / PAGE" if is_quantised else 0,
        older="quantised" if is_quantised else "f16",
        partials=shader.bind(partials, writes=True),
        heads=op.heads,
        partial_size=op.cache.stored_sizes[1] + _STATISTICS,
    )


def attend(
    builder: Builder, op: Attention, f16_pages: Pages, quantised_pages: Pages | None
) -> list[Job]:
    """The job that computes partial results, and the job that merges them."""
    shader = Shader(builder)
    key_size, value_size = op.cache.stored_sizes
    split_rows = min(builder.max_rows(op), FEW_ROWS) * MAX_SPLITS
    partials = Scratch(4 * op.heads * (value_size + _STATISTICS), builder.max_rows(op), split_rows)
    f16_pages.define_readers(shader, "f16")
    if quantised_pages:
        quantised_pages.define_readers(shader, "quantised")
    define_head_loader(shader, "query", op.queries, op.cache.key_size, op.cache.bases[0])
    _define_mask(shader, op, partials, is_quantised=quantised_pages is not None)
    head = declare_head(builder, key_size)

    # All of a workgroup's heads must share one KV head, so their number divides that of the group.
    max_queries = min(max(_MAX_QUERY_VALUES // max(key_size, value_size), 1), _MAX_QUERIES)
    heads_per_kv_head = op.heads // op.cache.heads
    candidates = range(1, min(max_queries, _MAX_HEADS) + 1)
    heads = max(count for count in candidates if heads_per_kv_head % count == 0)

    def plan(shape: Shape) -> tuple[str, Grid]:
        step_rows = shape.count(op.only_logits_rows)
        rows = min(max_queries // heads, _MAX_ROWS) if step_rows > FEW_ROWS else 1
        work = _Workgroup(
            rows, heads, heads_per_kv_head, key_size, value_size, float(op.scale), float(op.softcap)
        )
        grid = (op.heads // heads, ceil_div(step_rows, rows), shape.splits)
        return head + _entry_point(builder.adapter, work), grid

    return [Job(shader, plan), _merge_splits(builder, op, partials)]


# The grid is (query head, row). An attention sink is one more score, which has no value.
_MERGE = """
    let row = group.y;
    let splits = word(HEADER_SPLITS);
    let first_at = (row * splits * $heads + group.x) * ($size + 2);
    let stride = $heads * ($size + 2);
    var top = $sink;
    for (var split = 0; split < splits; split++) {
        top = max(top, $partials[first_at + split * stride + $size]);
    }
    for (var i = t; i < $size; i += THREADS) {
        var sum = 0.0;
        var weight_sum = $sink_weight;
        for (var at = first_at; at < first_at + splits * stride; at += stride) {
            let rescale = exp(max($partials[at + $size] - top, MIN_EXPONENT));
            sum += rescale * $partials[at + i];
            weight_sum += rescale * $partials[at + $size + 1];
        }
        head[i] = sum / weight_sum;
    }
    workgroupBarrier();
    $hadamard
    for (var i = t; i < $head_size; i += THREADS) {
        let col = group.x * $head_size + i;
        $out = head[i] $times_sign;
    }
"""


def _merge_splits(builder: Builder, op: Attention, partials: Scratch) -> Job:
    """Merge each head's partial results, and rotate it back from the KV cache's basis."""
    shader = Shader(builder)
    stored_size = op.cache.stored_sizes[1]
    basis = op.cache.bases[1]
    if op.sinks is None:
        sink = "MASKED"
        sink_weight = "0.0"
    else:
        sink = f"{shader.constant(op.sinks)}[group.x]"
        sink_weight = f"exp({sink} - top)"
    body = wgsl(
        _MERGE,
        heads=op.heads,
        size=stored_size,
        sink=sink,
        sink_weight=sink_weight,
        partials=shader.bind(partials),
        hadamard=hadamard(basis),
        head_size=op.cache.value_size,
        out=shader.out(op),
        times_sign=times_sign(shader, basis),
    )
    main = declare_head(builder, stored_size) + entry(builder.adapter, THREADS, body)
    return shader.job(main, lambda shape: (op.heads, shape.count(op.only_logits_rows), 1))
