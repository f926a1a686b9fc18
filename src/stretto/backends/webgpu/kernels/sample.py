"""Sampling on the GPU, in one workgroup for each row. graph/sampling.py defines the result.

Each thread owns every 256th token, and keeps a list of those that can still be sampled. An entry is
(score, token id), with scores relative to the row's best, so none is positive. Nothing is sorted.
Each filter finds a bound, by bisection on the bits of a float where it has to, and then each thread
compacts its list.
"""

from stretto.backends.gpu.arrays import Scratch
from stretto.backends.layout.sampling import ADJUSTMENT_WORDS, FILTER_BITS, Param
from stretto.backends.webgpu.kernels.functions import entry, reductions
from stretto.backends.webgpu.kernels.templates import wgsl
from stretto.backends.webgpu.shader import Builder, Job, Shader
from stretto.graph.ops import Sample
from stretto.graph.sampling import MAX_SIGMA_GAP, Filter, Slot

_THREADS = 256

_CONSTANTS = "".join(
    f"const {name} = {value};\n"
    for name, value in {
        **{f"PARAM_{each.name}": each.value for each in Param},
        **{f"FILTER_{each.name}": each.value for each in Filter},
        **{f"SLOT_{each.name}": each.value for each in Slot},
        "PARAM_SIZE": len(Param),
        "FILTER_BITS": f"{FILTER_BITS}u",
        "FILTER_MASK": (1 << FILTER_BITS) - 1,
        "ADJUSTMENT_WORDS": ADJUSTMENT_WORDS,
        "MAX_SIGMA_GAP": MAX_SIGMA_GAP,
        "BANNED": -1e37,  # WGSL has no infinity, so a score at or below this marks a banned token.
        "LEAST_MASS": 1e-30,  # asked for in place of none, so that typical_p keeps one token
    }.items()
)

_LISTS = """
var<private> record: i32;  // where the row's sampling parameters are
var<private> first: i32;  // the start of this thread's list, whose entries are THREADS apart
var<private> end: i32;
var<private> own_best: f32;  // the best score in this thread's list
// Filters rank scores by their nearness to this. At 0, that is by the scores themselves.
var<private> centre: f32;

fn param(name: i32) -> i32 { return word(record + name); }
fn real_param(name: i32) -> f32 { return float(record + name); }
fn nearness(score: f32) -> f32 { return -abs(score - centre); }

// Compacts the list to the entries whose nearness reaches `bound`, with scores up to `ceiling`.
fn keep(bound: f32, ceiling: f32) {
    var kept = first;
    own_best = LOWEST;
    for (var i = first; i < end; i += THREADS) {
        let score = $lists[i].x;
        if score > BANNED && nearness(score) >= bound && score <= ceiling {
            $lists[kept] = $lists[i];
            kept += THREADS;
            own_best = max(own_best, score);
        }
    }
    end = kept;
}
fn keep_from(bound: f32) { keep(bound, 0.0); }

// Replaces each score with (score - top) * scale.
fn rescale(top: f32, scale: f32) {
    for (var i = first; i < end; i += THREADS) {
        if $lists[i].x > BANNED { $lists[i].x = ($lists[i].x - top) * scale; }
    }
    if own_best > BANNED { own_best = (own_best - top) * scale; }
}

// The number, or the unnormalised probability, of the row's entries whose nearness reaches `bound`.
fn weight_from(bound: f32, by_mass: bool) -> f32 {
    var sum = 0.0;
    for (var i = first; i < end; i += THREADS) {
        let score = $lists[i].x;
        if nearness(score) >= bound { sum += select(1.0, exp(score), by_mass); }
    }
    return reduce_sum(sum);
}

// The highest bound from which the entries weigh `goal` or more. It finds the bits of the bound's
// magnitude from the top down, and stays below 0x7E000000 (4e37) so as not to form an infinity.
fn threshold(goal: f32, by_mass: bool) -> f32 {
    var bits = 0u;
    for (var bit = 1u << 30u; bit > 0u; bit >>= 1u) {
        let below = bits | (bit - 1u);
        if below < 0x7E000000u && weight_from(-bitcast<f32>(below), by_mass) < goal { bits |= bit; }
    }
    return -bitcast<f32>(bits);
}
"""

_FILTERS = """
var<workgroup> leaders: array<f32, THREADS>;

// A cheap lower bound of the k-th best score: the k-th best of the threads' own best scores.
fn leaders_bound(k: i32) -> f32 {
    leaders[t] = own_best;
    workgroupBarrier();
    var rivals = 0;
    for (var i = 0; i < THREADS; i++) { rivals += i32(leaders[i] >= own_best); }
    return reduce_max(select(LOWEST, own_best, rivals >= k));
}

fn sigma() -> f32 {
    keep_from(LOWEST);
    let count = weight_from(LOWEST, false);
    var sum = 0.0;
    for (var i = first; i < end; i += THREADS) { sum += max($lists[i].x, -MAX_SIGMA_GAP); }
    let average = reduce_sum(sum) / count;
    var squares = 0.0;
    for (var i = first; i < end; i += THREADS) {
        let deviation = max($lists[i].x, -MAX_SIGMA_GAP) - average;
        squares += deviation * deviation;
    }
    return sqrt(reduce_sum(squares) / count);
}

fn expected_score(mass: f32) -> f32 {
    var sum = 0.0;
    for (var i = first; i < end; i += THREADS) {
        if $lists[i].x > BANNED { sum += exp($lists[i].x) * $lists[i].x; }
    }
    return reduce_sum(sum) / mass;
}

// The highest score that XTC leaves.
fn xtc_ceiling(mass: f32) -> f32 {
    keep_from(LOWEST);
    var lowest = 0.0;
    for (var i = first; i < end; i += THREADS) {
        let score = $lists[i].x;
        if exp(score) >= mass * real_param(PARAM_XTC_THRESHOLD) { lowest = min(lowest, score); }
    }
    let ceiling = -reduce_max(-lowest);
    var left = 0.0;
    for (var i = first; i < end; i += THREADS) { left += f32($lists[i].x <= ceiling); }
    return select(0.0, ceiling, reduce_sum(left) >= f32(param(PARAM_MIN_KEEP)));
}

// Each filter states what it keeps: the entries from `bound` up, or enough of them to reach a mass,
// and in any case `count` of them. The bisections then stand in the code only once.
fn apply_filter(stage: i32, next_stage: i32) {
    var bound = 0.0;
    var ceiling = 0.0;
    var goal = 0.0;
    var count = param(PARAM_MIN_KEEP);
    var mass = 0.0;
    let may_remove_best = stage == FILTER_TYPICAL_P || stage == FILTER_XTC;
    if may_remove_best || stage == FILTER_TOP_P { mass = weight_from(LOWEST, true); }

    if stage == FILTER_TOP_N_SIGMA {
        bound = -real_param(PARAM_TOP_N_SIGMA) * sigma();
        count = 0;
    } else if stage == FILTER_TOP_K {
        count = param(PARAM_TOP_K);
        keep_from(leaders_bound(count));
    } else if stage == FILTER_TYPICAL_P {
        centre = expected_score(mass);
        goal = max(real_param(PARAM_TYPICAL_P) * mass, LEAST_MASS);
    } else if stage == FILTER_TOP_P {
        goal = max(real_param(PARAM_TOP_P) * mass, 1.0);  // The best token's mass is 1.
        // What min_p is about to remove need not slow the bisection down.
        if next_stage == FILTER_MIN_P && count <= 1 { keep_from(real_param(PARAM_LOG_MIN_P)); }
    } else if stage == FILTER_MIN_P {
        bound = real_param(PARAM_LOG_MIN_P);
    } else {
        ceiling = xtc_ceiling(mass);
        bound = LOWEST;
        count = 0;
    }

    if stage == FILTER_TYPICAL_P || stage == FILTER_TOP_P { bound = threshold(goal, true); }
    if count > 1 { bound = min(bound, threshold(f32(count), false)); }
    keep(bound, ceiling);
    centre = 0.0;
    if may_remove_best { rescale(reduce_max(own_best), 1.0); }
}
"""

_CHOICE = """
fn mixed(x: u32) -> u32 {
    var h = (x ^ (x >> 16u)) * 0x85EBCA6Bu;
    h = (h ^ (h >> 13u)) * 0xC2B2AE35u;
    return h ^ (h >> 16u);
}
fn gumbel_noise(token: f32) -> f32 {
    let key = bitcast<vec2u>(vec2i(param(PARAM_KEY_LOW), param(PARAM_KEY_HIGH)));
    let uniform = (f32(mixed(mixed(u32(token) + key.x) ^ key.y) >> 9u) + 0.5) / 8388608.0;
    let gap = 1.0 - uniform;  // Near 1, a GPU's logarithm has few digits, so a series replaces it.
    return -log(select(-log(uniform), gap * (1.0 + gap * (0.5 + gap / 3.0)), gap < 0.01));
}

// Applies the row's filters in their order, and returns the token that wins among the rest.
fn filter_and_choose() -> f32 {
    var scale = real_param(PARAM_INVERSE_TEMPERATURE);  // 1 once the temperature is applied
    for (var stages = param(PARAM_FILTERS); stages != 0; stages >>= FILTER_BITS) {
        if (stages & FILTER_MASK) == FILTER_TEMPERATURE {
            rescale(0.0, scale);
            scale = 1.0;
        } else {
            apply_filter(stages & FILTER_MASK, (stages >> FILTER_BITS) & FILTER_MASK);
        }
    }
    var own = vec2f(LOWEST, 0.0);
    for (var i = first; i < end; i += THREADS) {
        var score = $lists[i].x;
        if score <= BANNED { continue; }
        if param(PARAM_IS_GREEDY) == 0 { score = score * scale + gumbel_noise($lists[i].y); }
        if score > own.x { own = vec2f(score, $lists[i].y); }
    }
    return reduce_argmax(own).y;
}

// Applies the list of adjustments between two offsets of the sampling table.
fn adjust(row: i32, start: i32, stop: i32) {
    for (var at = start + ADJUSTMENT_WORDS * t; at < stop; at += ADJUSTMENT_WORDS * THREADS) {
        let entry = word(HEADER_SAMPLING_AT) + at;
        let token = i32(float(entry));
        let logit = $logits(row, token);
        var score = LOWEST;
        if is_finite_word(entry + 2) {
            let penalty = float(entry + 1);
            score = select(logit * penalty, logit / penalty, logit > 0.0) + float(entry + 2);
        }
        $lists[row * $vocab_size + token].x = score;
    }
    storageBarrier();
}
// Tests a word of the table without loading it as a float, which a compiler may assume is finite.
fn is_finite_word(at: i32) -> bool { return (word(at) & 0x7F800000) != 0x7F800000; }

// The (logit, token) that follows `last` when the row's raw logits are ranked.
fn next_best(row: i32, last: vec2f) -> vec2f {
    var own = vec2f(LOWEST, 0.0);
    for (var i = t; i < $vocab_size; i += THREADS) {
        let x = $logits(row, i);
        if x > own.x && (x < last.x || (x == last.x && f32(i) > last.y)) { own = vec2f(x, f32(i)); }
    }
    return reduce_argmax(own);
}
fn put(row: i32, col: i32, x: f32) { if t == 0 { $out = x; } }
"""

_MAIN = """
    let row = group.x;
    record = word(HEADER_SAMPLING_AT) + row * PARAM_SIZE;
    first = row * $vocab_size + t;
    end = (row + 1) * $vocab_size;

    var faults = 0.0;
    for (var i = t; i < $vocab_size; i += THREADS) {
        $lists[row * $vocab_size + i] = vec2f($logits(row, i), f32(i));
        faults += f32(!is_finite($logits(row, i)));
    }
    storageBarrier();
    adjust(row, param(PARAM_BIASES), param(PARAM_BIASES_END));
    adjust(row, param(PARAM_ADJUSTMENTS), param(PARAM_ADJUSTMENTS_END));

    let has_mask = param(PARAM_MASK) >= 0;
    let mask = word(HEADER_SAMPLING_AT) + param(PARAM_MASK);
    var own = vec2f(LOWEST, 0.0);
    for (var i = t; i < $vocab_size; i += THREADS) {
        let at = row * $vocab_size + i;
        if has_mask && ((word(mask + i / 32) >> u32(i % 32)) & 1) == 0 { $lists[at].x = LOWEST; }
        if $lists[at].x > own.x { own = $lists[at]; }
    }
    let top = reduce_argmax(own);
    var token = select(-1.0, top.y, reduce_sum(faults) == 0.0 && top.x > BANNED);
    if param(PARAM_IS_GREEDY) == 0 || param(PARAM_FILTERS) != 0 {
        own_best = own.x;
        rescale(top.x, 1.0);
        token = select(-1.0, filter_and_choose(), token >= 0.0);
    }
    put(row, SLOT_TOKEN, token);
    if t == 0 { $sampled[row] = i32(token); }

    if param(PARAM_ALTERNATIVES) < 0 { return; }
    var found = next_best(row, vec2f(-LOWEST, 0.0));
    var mass = 0.0;
    for (var i = t; i < $vocab_size; i += THREADS) { mass += exp($logits(row, i) - found.x); }
    let log_sum = found.x + log(reduce_sum(mass));
    put(row, SLOT_LOGPROB, $logits(row, max(i32(token), 0)) - log_sum);
    for (var rank = 0; rank < min(param(PARAM_ALTERNATIVES), $vocab_size); rank++) {
        put(row, SLOT_BEST_TOKENS + rank, found.y);
        put(row, SLOT_BEST_LOGPROBS + rank, found.x - log_sum);
        found = next_best(row, found);
    }
"""


def sample(builder: Builder, op: Sample) -> Job:
    """Return the job that samples each row. It also leaves the tokens where a burst reads them."""
    shader = Shader(builder)
    vocab_size = op.logits.width
    lists = shader.bind(Scratch(8 * vocab_size, builder.limits.logits_rows), "vec2f", writes=True)
    names = {"vocab_size": vocab_size, "lists": lists, "logits": shader.value(op.logits)}
    main = wgsl(_MAIN, sampled=shader.bind(builder.sampled_tokens, "i32", writes=True), **names)
    functions = wgsl(_LISTS + _FILTERS + _CHOICE, out=shader.out(op), **names)
    source = _CONSTANTS + reductions(builder.adapter, _THREADS) + functions
    source += entry(builder.adapter, _THREADS, main)
    return shader.job(source, lambda shape: (shape.logits_rows, 1, 1))
