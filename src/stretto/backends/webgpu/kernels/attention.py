"""Attention over pages, with a running softmax.

A workgroup takes a few rows' queries to one head of the cache, 64 positions at a time. For scores a
thread is a position, and for the weighted values a channel. Few rows split their positions among
several workgroups, whose partial results are then folded.
"""

from functools import cache

from stretto.backends.gpu.arrays import Scratch
from stretto.backends.gpu.driver import Grid
from stretto.backends.gpu.tables import FEW_ROWS, MOST_SPLITS, Shape
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.kernels.functions import entry
from stretto.backends.webgpu.kernels.heads import THREADS, hadamard, load_head, shared_head, signs
from stretto.backends.webgpu.kernels.pages import Pages
from stretto.backends.webgpu.kernels.rows import row_count
from stretto.backends.webgpu.shader import Builder, Job, Shader, groups, wgsl
from stretto.graph.attention import Attention
from stretto.graph.cache_kinds import TAIL
from stretto.graph.step import AttentionMask

_QUERY_VALUES = 3072  # of a workgroup's queries, or of their results

_SIGHT = """
struct Sight { span: i32, start: i32, first: i32, last: i32, pinned: i32, path: i32, tail: i32 }
fn row_count() -> i32 { return $rows; }
fn sight_of(number: i32) -> Sight {
    let row = $row;
    let span = of_row(row, ROW_SPAN);
    let start = word(span + OF_START);
    let origin = $origin;
    let first = max(origin - $window + 1, 0);
    return Sight(span, start, first, start + $last, $pinned, $path, $tail);
}
fn sees(s: Sight, index: i32) -> bool {
    if index > s.last { return false; }
    var position = index;
    if s.path >= 0 && index >= s.start {
        let node = index - s.start;
        let bits = bitcast<u32>(word(s.path + node / 32)) << u32(31 - node % 32);
        if bits < 0x80000000u { return false; }
        position = s.start + i32(countOneBits(bits)) - 1;
        for (var n = 0; n < node / 32; n++) { position += countOneBits(word(s.path + n)); }
    }
    return position >= s.first || position < s.pinned;
}
fn is_packed(s: Sight, entry: i32) -> bool { return entry > 0 && entry < s.tail; }
fn page_of(s: Sight, entry: i32, head: i32) -> i32 {
    if is_packed(s, entry) { return ${packed}_at(s.span, entry, head); }
    return exact_at(s.span, entry, head);
}
fn key(packed: bool, at: i32, position: i32, quad: i32) -> vec4f {
    if packed { return ${packed}_key(at, position, quad); }
    return exact_key(at, position, quad);
}
fn value(packed: bool, at: i32, quad: i32, channel: i32) -> vec4f {
    if packed { return ${packed}_value(at, quad, channel); }
    return exact_value(at, quad, channel);
}
// A partial result has the weighted values, the top score, and the sum of the weights.
fn partial(row: i32, split: i32, head: i32) -> i32 {
    return ((row * word(HEADER_SPLITS) + split) * $heads + head) * $size;
}
fn store(at: i32, x: f32) { $partials[at] = x; }
"""
_SHARED = """
var<workgroup> queries: array<vec4f, $count * $quads>;
var<workgroup> weights: array<f32, $count * 64>;
var<workgroup> tops: array<f32, $count>;
var<workgroup> shrinking: array<f32, $count>;
fn four_weights(at: i32) -> vec4f {
    return vec4f(weights[at], weights[at + 1], weights[at + 2], weights[at + 3]);
}
"""
_ATTEND = """
    let first_head = group.x * $together;
    let own_head = first_head / $sharing;
    let first_row = group.y * $rows;
    let rows = min(row_count() - first_row, $rows);
    for (var query = 0; query < rows * $together; query++) {
        load_query(first_row + query / $together, first_head + query % $together);
        for (var i = t; i < $quads; i += 64) {
            let four = vec4f(head[4 * i], head[4 * i + 1], head[4 * i + 2], head[4 * i + 3]);
            queries[query * $quads + i] = four * $scale;
        }
    }
    if t < $count { tops[t] = -1e30; }
    workgroupBarrier();
    each($count) var mass_@ = 0.0;
    each($count, $turns) var sum_@_# = 0.0;
    // Rows that read the same pages go together.
    for (var lead = 0; lead < rows;) {
        var all = sight_of(first_row + lead);
        var end = lead + 1;
        for (; end < rows; end++) {
            let next = sight_of(first_row + end);
            if next.span != all.span || next.tail != all.tail { break; }
            all.first = min(all.first, next.first);
            all.last = max(all.last, next.last);
        }
        each($rows) var sight_@ = sight_of(first_row + clamp(@, lead, end - 1));
        each($rows) if @ < lead || @ >= end { sight_@.last = -1; }
        for (var tile = 64 * group.z; tile <= all.last; tile += 64 * word(HEADER_SPLITS)) {
            if tile + 64 <= all.first && tile >= all.pinned { continue; }
            let entry = min(tile + t, all.last) / 32;
            let at = page_of(all, entry, own_head);
            each($count) var score_@ = 0.0;
            for (var quad = 0; quad < $quads; quad++) {
                let k = key(is_packed(all, entry), at, t % 32, quad);
                each($count) score_@ += dot(k, queries[@ * $quads + quad]);
            }
            var seen: array<bool, $rows>;
            each($rows) seen[@] = sees(sight_@, tile + t);
            each($count) weights[64 * @ + t] = select(-1e30, score_@, seen[@ / $together]);
            workgroupBarrier();
            if t < $count {
                var top = tops[t];
                for (var i = 0; i < 64; i++) { top = max(top, weights[64 * t + (i + t) % 64]); }
                shrinking[t] = exp(max(tops[t] - top, -100.0));
                tops[t] = top;
            }
            workgroupBarrier();
            each($count) score_@ = select(0.0, exp(score_@ - tops[@]), seen[@ / $together]);
            each($count) weights[64 * @ + t] = score_@; mass_@ *= shrinking[@];
            each($count, $turns) sum_@_# *= shrinking[@];
            workgroupBarrier();
            for (var quad = 0; quad < 16 && tile + 4 * quad <= all.last; quad++) {
                let entry = tile / 32 + quad / 8;
                let at = page_of(all, entry, own_head);
                let packed = is_packed(all, entry);
                each($turns) let v_@ = value(packed, at, quad % 8, min(64 * @ + t, $size - 1));
                each($count) let p_@ = four_weights(64 * @ + 4 * quad);
                each($count) mass_@ += dot(p_@, vec4f(1.0));
                each($count, $turns) sum_@_# += dot(p_@, v_#);
            }
            workgroupBarrier();
        }
        lead = end;
    }
    let stored = rows * $together;
    each($count) let to_@ = partial(first_row + @ / $together, group.z, first_head + @ % $together);
    each($count, $turns) if @ < stored && 64 * # + t < $size { store(to_@ + 64 * # + t, sum_@_#); }
    each($count) if @ < stored && t < 2 { store(to_@ + $size + t, select(tops[@], mass_@, t > 0)); }
"""


@cache
def _attend(
    adapter: Adapter, rows: int, together: int, sharing: int, sizes: tuple[int, int], scale: float
) -> str:
    names = {"count": rows * together, "quads": groups(sizes[0], 4), "size": sizes[1]}
    body = wgsl(
        _ATTEND,
        rows=rows,
        together=together,
        sharing=sharing,
        turns=groups(sizes[1], THREADS),
        scale=scale,
        **names,
    )
    return wgsl(_SHARED, **names) + entry(adapter, THREADS, body)


def attend(builder: Builder, op: Attention, exact: Pages, packed: Pages | None) -> list[Job]:
    shader, sizes, sight = Shader(builder), op.cache.stored_sizes, op.sight
    least = min(builder.most_rows(op), FEW_ROWS) * MOST_SPLITS
    partials = Scratch(4 * op.heads * (sizes[1] + 2), builder.most_rows(op), least)
    exact.read(shader, "exact")
    if packed:
        packed.read(shader, "packed")
    load_head(shader, "query", op.queries, op.cache.key_size, op.cache.bases[0])
    origins = {AttentionMask.CAUSAL: "of_row(row, ROW_POSITION)", AttentionMask.PAST: "start"}
    lasts = {AttentionMask.BLOCK: "word(span + OF_LENGTH) - 1", AttentionMask.PAST: "-1"}
    shader.add(
        _SIGHT,
        rows=row_count(op),
        row="wanted_row(number)" if op.only_logits_rows else "number",
        origin=origins.get(sight, "start + word(span + OF_FIRST_WANTED)"),
        window=op.reach or op.cache.window or 1 << 30,
        last=lasts.get(sight, "of_row(row, ROW_INDEX)"),
        pinned="word(span + OF_PINNED)" if op.reach else 0,
        path="of_row(row, ROW_PATH)" if sight.is_causal else -1,
        tail=f"max(origin - {TAIL.POSITIONS}, 0) / 32" if packed else 0,
        packed="packed" if packed else "exact",
        partials=shader.bind(partials, writes=True),
        heads=op.heads,
        size=sizes[1] + 2,
    )
    sharing, most = op.heads // op.cache.heads, min(max(_QUERY_VALUES // max(sizes), 1), 16)
    head = shared_head(builder, sizes[0])

    def plan(shape: Shape) -> tuple[str, Grid]:
        count = shape.count(op.only_logits_rows)
        together = max(n for n in range(1, min(most, 8) + 1) if sharing % n == 0)
        rows = min(most // together, 8) if count > FEW_ROWS else 1
        main = head + _attend(builder.adapter, rows, together, sharing, sizes, float(op.scale))
        return main, (op.heads // together, groups(count, rows), shape.splits)

    return [Job(shader, plan), _finish(builder, op, partials)]


_FINISH = """
    let row = group.y; let splits = word(HEADER_SPLITS);
    let first = (row * splits * $heads + group.x) * ($size + 2); let stride = $heads * ($size + 2);
    var top = $sink;
    for (var n = 0; n < splits; n++) { top = max(top, $partials[first + n * stride + $size]); }
    for (var i = t; i < $size; i += 64) {
        var sum = 0.0;
        var mass = $sink_mass;
        for (var at = first; at < first + splits * stride; at += stride) {
            let weight = exp(max($partials[at + $size] - top, -100.0));
            sum += weight * $partials[at + i];
            mass += weight * $partials[at + $size + 1];
        }
        head[i] = sum / mass;
    }
    workgroupBarrier();
    $turn
    for (var i = t; i < $width; i += 64) { let col = group.x * $width + i; $out = head[i] $signed; }
"""


def _finish(builder: Builder, op: Attention, partials: Scratch) -> Job:
    shader, size, basis = Shader(builder), op.cache.stored_sizes[1], op.cache.bases[1]
    sink = None if op.sinks is None else f"{shader.constant(op.sinks)}[group.x]"
    body = wgsl(
        _FINISH,
        heads=op.heads,
        size=size,
        sink=sink or "-1e30",
        sink_mass=f"exp({sink} - top)" if sink else "0.0",
        partials=shader.bind(partials),
        turn=hadamard(basis) if basis else "",
        width=op.cache.value_size,
        out=shader.out(op),
        signed=f"* {signs(shader, basis)}[i]" if basis else "",
    )
    main = shared_head(builder, size) + entry(builder.adapter, THREADS, body)
    return shader.job(main, lambda shape: (op.heads, shape.count(op.only_logits_rows), 1))
