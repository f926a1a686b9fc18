"""Sampling in one workgroup for each row, without a sort.

Each thread owns every 256th token. It keeps a list of those that can still be drawn, which a cheap
bound makes short; then each filter is a threshold, found by bisection on the floats' bits.
"""

from stretto.backends.gpu.arrays import Scratch
from stretto.backends.webgpu.kernels.functions import entry, reductions
from stretto.backends.webgpu.shader import Builder, Job, Shader, wgsl
from stretto.graph.ops import Sample
from stretto.graph.sampling import Slot

_HELPERS = """
var<workgroup> leaders: array<f32, 256>;
var<private> first: i32;  // of this thread's list, whose entries are 256 apart
var<private> end: i32;

fn keep_from(bound: f32) {
    var kept = first;
    for (var i = first; i < end; i += 256) {
        if $lists[i].x >= bound && $lists[i].x > -1e37 { $lists[kept] = $lists[i]; kept += 256; }
    }
    end = kept;
}
fn weight_from(bound: f32, by_mass: bool) -> f32 {
    var sum = 0.0;
    for (var i = first; i < end; i += 256) {
        let score = $lists[i].x;
        if score >= bound { sum += select(1.0, exp(score), by_mass); }
    }
    return total(sum);
}
// The highest bound from which the scores, none of them positive, weigh `goal` or more.
fn threshold(goal: f32, by_mass: bool) -> f32 {
    var bits = 0u;
    for (var bit = 1u << 30u; bit > 0u; bit >>= 1u) {
        let below = bits | (bit - 1u);
        if below < 0x7E000000u && weight_from(-bitcast<f32>(below), by_mass) < goal { bits |= bit; }
    }
    return -bitcast<f32>(bits);
}
fn mixed(x: u32) -> u32 {
    var h = (x ^ (x >> 16u)) * 0x85EBCA6Bu;
    h = (h ^ (h >> 13u)) * 0xC2B2AE35u;
    return h ^ (h >> 16u);
}
fn noise(token: f32, draw: i32) -> f32 {
    let key = bitcast<vec2u>(vec2i(word(draw + DRAWN_KEY_LOW), word(draw + DRAWN_KEY_HIGH)));
    let uniform = (f32(mixed(mixed(u32(token) + key.x) ^ key.y) >> 9u) + 0.5) / 8388608.0;
    let gap = 1.0 - uniform;  // Near 1, a GPU's logarithm has few digits.
    return -log(select(-log(uniform), gap * (1.0 + gap * (0.5 + gap / 3.0)), gap < 0.01));
}
fn drawn_token(draw: i32, own_best: f32) -> f32 {
    let k = word(draw + DRAWN_TOP_K);
    let p = float(draw + DRAWN_TOP_P);
    if k > 0 {
        // The k-th best of the threads' leaders is no better than the k-th best of all.
        leaders[t] = own_best;
        workgroupBarrier();
        var rivals = 0;
        for (var i = 0; i < 256; i++) { rivals += i32(leaders[i] >= own_best); }
        keep_from(highest(select(LOWEST, own_best, rivals >= k)));
        keep_from(threshold(f32(k), false));
    }
    var goal = 0.0;
    if p < 1.0 { goal = max(p * weight_from(LOWEST, true), 1.0); }
    keep_from(float(draw + DRAWN_LOG_MIN_P));
    if p < 1.0 { keep_from(threshold(goal, true)); }
    var own = vec2f(LOWEST, 0.0);
    for (var i = first; i < end; i += 256) {
        let tempered = $lists[i].x * float(draw + DRAWN_INVERSE_TEMPERATURE);
        let score = tempered + noise($lists[i].y, draw);
        if score > own.x { own = vec2f(score, $lists[i].y); }
    }
    return best(own).y;
}
// The best logit that comes after `last` in their ranking.
fn next_best(row: i32, last: vec2f) -> vec2f {
    var own = vec2f(LOWEST, 0.0);
    for (var i = t; i < $width; i += 256) {
        let x = $logits(row, i);
        if x > own.x && (x < last.x || (x == last.x && f32(i) > last.y)) { own = vec2f(x, f32(i)); }
    }
    return best(own);
}
fn put(row: i32, col: i32, x: f32) { if t == 0 { $out = x; } }
"""
_SAMPLE = """
    let row = group.x;
    let draw = word(HEADER_DRAWS_AT) + row * DRAWN_SIZE;
    let mask = word(draw + DRAWN_MASK);
    first = row * $width + t;
    end = (row + 1) * $width;
    var faults = 0.0;
    for (var i = t; i < $width; i += 256) {
        $lists[row * $width + i] = vec2f($logits(row, i), f32(i));
        faults += f32(!is_finite($logits(row, i)));
    }
    storageBarrier();
    let adjusted = word(draw + DRAWN_ADJUSTMENTS_END);
    for (var at = word(draw + DRAWN_ADJUSTMENTS) + 3 * t; at < adjusted; at += 3 * 256) {
        let x = $logits(row, word(at));
        let penalised = select(x * float(at + 1), x / float(at + 1), x > 0.0);
        $lists[row * $width + word(at)].x = penalised + float(at + 2);
    }
    storageBarrier();
    var own = vec2f(LOWEST, 0.0);
    for (var i = t; i < $width; i += 256) {
        let at = row * $width + i;
        if mask >= 0 && ((word(mask + i / 32) >> u32(i % 32)) & 1) == 0 { $lists[at].x = LOWEST; }
        if $lists[at].x > own.x { own = $lists[at]; }
    }
    let top = best(own);
    var token = select(-1.0, top.y, total(faults) == 0.0 && top.x > -1e37);
    if float(draw + DRAWN_INVERSE_TEMPERATURE) > 0.0 {
        for (var i = first; i < end; i += 256) { $lists[i].x -= top.x; }
        token = select(-1.0, drawn_token(draw, own.x - top.x), token >= 0.0);
    }
    put(row, $token_at, token);
    if t == 0 { $drawn[row] = i32(token); }
    if word(draw + DRAWN_ALTERNATIVES) < 0 { return; }
    var found = next_best(row, vec2f(-LOWEST, 0.0));
    var mass = 0.0;
    for (var i = t; i < $width; i += 256) { mass += exp($logits(row, i) - found.x); }
    let level = found.x + log(total(mass));
    put(row, $logprob_at, $logits(row, max(i32(token), 0)) - level);
    for (var rank = 0; rank < min(word(draw + DRAWN_ALTERNATIVES), $width); rank++) {
        put(row, $best_at + rank, found.y);
        put(row, $logprobs_at + rank, found.x - level);
        found = next_best(row, found);
    }
"""


def sample(builder: Builder, op: Sample) -> Job:
    shader, width = Shader(builder), op.logits.width
    lists = shader.bind(Scratch(8 * width, builder.limits.logits_rows), "vec2f", writes=True)
    names = {"width": width, "lists": lists, "logits": shader.value(op.logits)}
    body = wgsl(
        _SAMPLE,
        drawn=shader.bind(builder.drawn, "i32", writes=True),
        token_at=int(Slot.TOKEN),
        logprob_at=int(Slot.LOGPROB),
        best_at=int(Slot.BEST_TOKENS),
        logprobs_at=int(Slot.BEST_LOGPROBS),
        **names,
    )
    main = reductions(builder.adapter, 256) + wgsl(_HELPERS, out=shader.out(op), **names)
    return shader.job(main + entry(builder.adapter, 256, body), lambda shape: (shape.wanted, 1, 1))
