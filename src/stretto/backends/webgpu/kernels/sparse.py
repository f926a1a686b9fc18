"""Entries: storing them, choosing among their groups, and attending to those chosen.

An array holds pairs of f16 as [page][slot][pair], and behind its pages the rows of trees.
"""

from dataclasses import dataclass

from stretto.backends.gpu.arrays import Scratch, Stored, padded
from stretto.backends.webgpu.kernels.functions import entry, reduction
from stretto.backends.webgpu.kernels.heads import STORED
from stretto.backends.webgpu.shader import Builder, Job, Shader, groups, wgsl
from stretto.base.errors import DeviceError
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer

_LARGEST_HEAD = 768  # whose four queries fit the 16 KiB of shared memory that every device has

_PLACES = """
fn ${name}_paged(span: i32, position: i32) -> i32 {
    let page = max(word(word(span + OF_SIZE + $window) + position / 32), 0);
    return (page * $slots + position % 32 / $period) * $pairs;
}
fn ${name}_aside(number: i32) -> i32 { return $aside + number * $pairs; }
// The entry of a position on the way to a row.
fn ${name}_at(row: i32, position: i32) -> i32 {
    let span = of_row(row, ROW_SPAN); let path = of_row(row, ROW_PATH);
    var depth = position - word(span + OF_START);
    if path < 0 || depth < 0 { return ${name}_paged(span, position); }
    var n = 0;
    for (; depth >= countOneBits(word(path + n)); n++) { depth -= countOneBits(word(path + n)); }
    var bits = word(path + n);
    for (; depth > 0; depth--) { bits &= bits - 1; }
    return ${name}_aside(word(span + OF_FIRST_TREE_ROW) + 32 * n + firstTrailingBit(bits));
}
fn ${name}_value(at: i32, i: i32) -> f32 { return unpack2x16float($array[at + i / 2])[i % 2]; }
"""


@dataclass(frozen=True)
class Store:
    op: Entries
    array: Stored

    @staticmethod
    def entry_bytes(op: Entries) -> int:
        return 4 * groups(op.width, 2)

    def bind(self, shader: Shader, name: str, *, writes: bool = False) -> str:
        op, builder, pairs = self.op, shader.builder, groups(self.op.width, 2)
        array = shader.bind(self.array, "u32", writes=writes)
        shader.add(
            _PLACES,
            name=name,
            array=array,
            window=builder.kinds.index(op.kind),
            slots=op.slots,
            period=op.period,
            pairs=pairs,
            aside=builder.limits.pages[op.kind] * op.slots * pairs,
        )
        return array


_STORE = """
    let row = group.y; let pair = 64 * group.x + t;
    let position = of_row(row, ROW_POSITION);
    if 2 * pair >= $width || (position + 1) % $period != 0 { return; }
    let both = vec2f(stored($x(row, 2 * pair)), stored($x(row, min(2 * pair + 1, $width - 1))));
    $array[own_at(row, position) + pair] = pack2x16float(both);
"""
_KEEP = """
    let kept = word(HEADER_KEPT_AT) + 3 * group.y; let pair = 64 * group.x + t;
    let position = word(kept + 2);
    if 2 * pair >= $width || (position + 1) % $period != 0 { return; }
    $array[own_paged(word(kept), position) + pair] = $array[own_aside(word(kept + 1)) + pair];
"""


def store(builder: Builder, own: Store) -> Job:
    op, shader, keeper = own.op, Shader(builder), Shader(builder)
    sizes, across = {"width": op.width, "period": op.period}, groups(op.width, 128)
    body = wgsl(_KEEP, array=own.bind(keeper, "own", writes=True), **sizes)
    builder.keeping.append(
        keeper.job(entry(builder.adapter, 64, body), lambda s: (across, s.kept, 1))
    )
    body = wgsl(_STORE, array=own.bind(shader, "own", writes=True), x=shader.value(op.x), **sizes)
    return shader.job(STORED + entry(builder.adapter, 64, body), lambda s: (across, s.rows, 1))


# A thread scores one group at a time, for four heads at a time. A merit sorts as its score does.
_RATE = """
    let row = group.y; let count = (of_row(row, ROW_POSITION) + 1) / $period;
    if count <= $budget { return; }
    for (var n = 64 * group.x + t; n < count; n += 64 * $spread * word(HEADER_SPLITS)) {
        let at = keys_at(row, (n + 1) * $period - 1);
        var score = 0.0;
        for (var first = 0; first < $heads; first += 4) {
            let heads = min(first + vec4i(0, 1, 2, 3), vec4i($heads - 1));
            let places = row * $stride + heads * $size;
            var dots = vec4f();
            for (var i = 0; i < $size; i++) {
                let key = keys_value(at, i);
                each(4) dots[@] += $q[places[@] + i] * key;
            }
            each(4) score += select(0.0, max(dots[@], 0.0) * $weight, first + @ < $heads);
        }
        let bits = select(bitcast<u32>(score), 0u, score == 0.0);
        $merits[row * $most + n] = select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
    }
"""
# The highest merit that enough groups reach is found bit by bit. Then each thread lists those of a
# stretch of its own, behind those of the threads before it.
_CHOOSE = """
    let row = group.x; let count = (of_row(row, ROW_POSITION) + 1) / $period;
    if count <= $budget {
        for (var col = t; col < $budget; col += 256) { $out = select(0.0, f32(col), col < count); }
        return;
    }
    var least = 0u;
    for (var bit = 0x80000000u; bit > 0u; bit >>= 1u) {
        var reaching = 0;
        for (var n = t; n < count; n += 256) {
            reaching += i32($merits[row * $most + n] >= (least | bit));
        }
        least |= select(0u, bit, tally(reaching) >= $budget);
    }
    let share = (count + 255) / 256; let end = min((t + 1) * share, count);
    var own = vec2i();  // how many lie above it, and on it
    for (var n = t * share; n < end; n++) {
        let merit = $merits[row * $most + n];
        own += vec2i(i32(merit > least), i32(merit == least));
    }
    found[t] = own;
    let room = $budget - tally(own.x);
    var before = vec2i();
    for (var other = 0; other < t; other++) { before += found[other]; }
    for (var n = t * share; n < end; n++) {
        let merit = $merits[row * $most + n]; let col = before.x + min(before.y, room);
        if merit > least || (merit == least && before.y < room) { $out = f32(n); }
        before += vec2i(i32(merit > least), i32(merit == least));
    }
"""
_SPREAD = 4  # workgroups for each split of a step


def choose(builder: Builder, op: TopKIndexer, keys: Store) -> list[Job]:
    most, rater, chooser = (
        builder.limits.context // op.keys.period + 1,
        Shader(builder),
        Shader(builder),
    )
    merits, adapter = Scratch(4 * most, builder.limits.rows), builder.adapter
    sizes = {"period": op.keys.period, "budget": op.budget, "most": most}
    keys.bind(rater, "keys")
    rating = wgsl(
        _RATE,
        q=rater.bind(builder.result(op.queries)),
        stride=padded(op.queries.width),
        heads=op.heads,
        size=op.keys.width,
        weight=f"{rater.value(op.weights)}(row, heads[@])" if op.weights else "1.0",
        merits=rater.bind(merits, "u32", writes=True),
        spread=_SPREAD,
        **sizes,
    )
    choosing = wgsl(_CHOOSE, merits=chooser.bind(merits, "u32"), out=chooser.out(op), **sizes)
    shared = "var<workgroup> found: array<vec2i, 256>;"
    shared += reduction(adapter, 256, "tally", "a + b", type="i32")
    return [
        rater.job(entry(adapter, 64, rating), lambda s: (_SPREAD * s.splits, s.rows, 1)),
        chooser.job(shared + entry(adapter, 256, choosing), lambda s: (s.rows, 1, 1)),
    ]


# A workgroup has one row and four of the queries that share a head of the cache. A thread scores
# one of 64 entries, and then sums every 64th channel of them all. A summary's place is negative.
_SHARED = """
var<workgroup> q: array<vec4f, $size>;
var<workgroup> weights: array<vec4f, 64>;
var<workgroup> places: array<i32, 64>;
fn seen(at: i32, i: i32) -> f32 {
    if at < 0 { return far_value(~at, i); }
    return near_value(at, i);
}
"""
_ATTEND = """
    let row = group.y; let end = of_row(row, ROW_POSITION) + 1;
    let heads = group.z * $sharing + min(4 * group.x + vec4i(0, 1, 2, 3), vec4i($sharing - 1));
    for (var i = t; i < $size; i += 64) {
        each(4) q[i][@] = $queries(row, heads[@] * $size + i) * $scale;
    }
    let far = min(end / $period, $most) * $each; let start = $start;
    let count = far + end - start; let key = group.z * $head_width;
    var top = $sinks;
    var mass = select(vec4f(), vec4f(1.0), top > vec4f(LOWEST));
    var sums: array<vec4f, $channels>;
    for (var first = 0; first < count; first += 64) {
        workgroupBarrier();
        let n = min(first + t, count - 1);
        var at = near_at(row, min(start + max(n - far, 0), end - 1));
        if n < far { let number = $number; at = $far_place; }
        var score = vec4f();
        for (var i = 0; i < $size; i++) { score += q[i] * seen(at, key + i); }
        let higher = max(top, peak(score));
        let fading = exp(max(top - higher, vec4f(-100.0)));
        top = higher;
        places[t] = at;
        weights[t] = select(vec4f(), exp(score - top), first + t < count);
        mass = mass * fading + summed(weights[t]);
        for (var c = 0; c < $channels; c++) {
            let value = key + $head_width - $size + min(64 * c + t, $size - 1);
            var sum = sums[c] * fading;
            for (var i = 0; i < min(count - first, 64); i++) {
                sum += weights[i] * seen(places[i], value);
            }
            sums[c] = sum;
        }
    }
    for (var c = 0; c < $channels && 64 * c + t < $size; c++) {
        each(4) { let col = heads[@] * $size + 64 * c + t; $out = sums[c][@] / mass[@]; }
    }
"""


def attend(builder: Builder, op: SparseAttention, near: Store, far: Store | None) -> Job:
    if op.size > _LARGEST_HEAD:
        raise DeviceError(f"heads of {op.size} are too large for the GPU; use --device cpu")
    shader, sharing, context = Shader(builder), op.heads // op.cache_heads, builder.limits.context
    near.bind(shader, "near")
    (far or near).bind(shader, "far")
    period = op.period or context + 1
    each, start = 1, f"max(end - {op.cache.window or context}, 0)"
    far_place = f"~far_at(row, (number + 1) * {period} - 1)"
    if op.opens_groups:
        each, start = period, f"end / {period} * {period}"
        far_place = f"near_at(row, number * {period} + n % {period})"
    sinks = "vec4f(LOWEST)"
    if op.sinks is not None:
        sinks = f"vec4f({', '.join(f'{shader.constant(op.sinks)}[heads[{n}]]' for n in range(4))})"
    body = wgsl(
        _ATTEND,
        queries=shader.value(op.queries),
        sharing=sharing,
        size=op.size,
        scale=float(op.scale),
        head_width=op.cache.width // op.cache_heads,
        channels=groups(op.size, 64),
        period=period,
        most=op.choice.budget if op.choice else context,
        each=each,
        start=start,
        number=f"i32({shader.value(op.choice)}(row, n / {each}))" if op.choice else "n",
        far_place=far_place,
        sinks=sinks,
        out=shader.out(op),
    )
    main = wgsl(_SHARED, size=op.size)
    for name, combine in (("peak", "max(a, b)"), ("summed", "a + b")):
        main += reduction(builder.adapter, 64, name, combine, type="vec4f")
    main += entry(builder.adapter, 64, body)
    return shader.job(main, lambda shape: (groups(sharing, 4), shape.rows, op.cache_heads))
