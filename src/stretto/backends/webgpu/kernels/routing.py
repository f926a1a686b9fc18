"""The router of a mixture of experts, as `graph.experts.Route` defines it.

One workgroup handles one row. It scores the experts, chooses the top k, and weighs those that
expert pruning keeps.
"""

from stretto.backends.webgpu.kernels.functions import FUNCTIONS, entry, reductions
from stretto.backends.webgpu.kernels.rows import token_of
from stretto.backends.webgpu.kernels.templates import wgsl
from stretto.backends.webgpu.shader import Builder, Job, Shader
from stretto.graph.experts import Route

_THREADS = 64  # Each rank needs a thread of its own.

_HELPERS = """
var<workgroup> biased_scores: array<f32, $experts>;
var<workgroup> chosen: array<i32, $used>;  // the expert of each rank
var<private> row: i32;
fn score(expert: i32) -> f32 { return $score; }
// Whether score a of candidate i ranks above score b of candidate j. Ties go to the lower index.
fn precedes(a: f32, i: i32, b: f32, j: i32) -> bool { return a > b || (a == b && i < j); }
fn group_score(expert_group: i32) -> f32 {
    var top_two = vec2f(MASKED);
    for (var i = expert_group * $group_size; i < (expert_group + 1) * $group_size; i++) {
        let x = score(i) + $bias[i];
        top_two = vec2f(max(top_two.x, x), max(top_two.y, min(top_two.x, x)));
    }
    return top_two.x + select(0.0, top_two.y, $counts_two);
}
"""
_CHOOSE_TOP_K = """
    for (var i = t; i < $experts; i += THREADS) { biased_scores[i] = score(i) + $bias[i]; }
    workgroupBarrier();
    // Only the experts of the best groups take part.
    for (var own = t; $groups > 1 && own < $groups; own += THREADS) {
        let own_score = group_score(own);
        var better_groups = 0;
        for (var other = 0; other < $groups; other++) {
            let other_score = group_score(other);
            better_groups += i32(other != own && precedes(other_score, other, own_score, own));
        }
        for (var i = 0; better_groups >= $groups_used && i < $group_size; i++) {
            biased_scores[own * $group_size + i] = LOWEST;
        }
    }
    workgroupBarrier();
    for (var rank = 0; rank < $used; rank++) {
        var candidate = vec2f(LOWEST, 0.0);
        for (var i = t; i < $experts; i += THREADS) {
            if biased_scores[i] > candidate.x { candidate = vec2f(biased_scores[i], f32(i)); }
        }
        let expert = clamp(i32(reduce_argmax(candidate).y), 0, $experts - 1);
        if t == 0 {
            chosen[rank] = expert;
            biased_scores[expert] = LOWEST;
        }
        workgroupBarrier();
    }
"""
# A table lists each token's experts, and the scores only rank them. Scores that are not numbers may
# give two experts one rank, so every rank first gets some listed expert.
_CHOOSE_FROM_TABLE = """
    let list_at = $token * $used;
    let own = i32($table[list_at + min(t, $used - 1)]);
    if t < $used { chosen[t] = own; }
    workgroupBarrier();
    var rank = 0;
    for (var i = 0; i < $used; i++) {
        let other = i32($table[list_at + i]);
        rank += i32(select(precedes(score(other), i, score(own), t), i < t, other == own));
    }
    if t < $used { chosen[rank] = own; }
    workgroupBarrier();
"""
_ROUTE = """
    row = group.x;
    // A softmax subtracts `mean`, which is here the top logit, and multiplies by `factor`.
    var part = LOWEST;
    for (var i = t; i < $experts; i += THREADS) { part = max(part, $logits(row, i)); }
    mean = reduce_max(part);
    part = 0.0;
    for (var i = t; i < $experts; i += THREADS) { part += exp($logits(row, i) - mean); }
    factor = 1.0 / reduce_sum(part);

    $choose

    // From here on, thread t has rank t. Pruning keeps the first `ranks`, and of those only the
    // heaviest, until they have a given share of the weight.
    var used_sum = 0.0;
    var ranks_sum = 0.0;
    var heavier_sum = 0.0;
    let weight = score(chosen[min(t, $ranks - 1)]);
    for (var other = 0; other < $used; other++) {
        let x = score(chosen[other]);
        used_sum += x;
        ranks_sum += select(0.0, x, other < $ranks);
        heavier_sum += select(
            0.0, x, other < $ranks && other != t && precedes(x, other, weight, t)
        );
    }
    let is_kept = t < $ranks
        && ($share >= 1.0 || heavier_sum == 0.0 || heavier_sum < $share * ranks_sum);
    let kept_sum = reduce_sum(select(0.0, weight, is_kept));
    if t < $ranks {
        $expert_out = select(-1.0, f32(chosen[t]), is_kept);
        let normalised = weight * $scale * $target_sum / (kept_sum + 1e-20);
        $weight_out = select(0.0, normalised * $factors[chosen[t]], is_kept);
    }
"""


def route(builder: Builder, op: Route) -> Job:
    """Write each row's experts, with -1 for a pruned one, and then their weights."""
    shader = Shader(builder)
    routing = op.routing
    logits = shader.value(op.logits)
    values = {
        "experts": routing.experts,
        "used": routing.used,
        "group_size": routing.group_size,
        "bias": shader.constant(op.bias),
    }
    if routing.scoring == "softmax":
        score = f"exp({logits}(row, expert) - mean) * factor"
    else:
        score = FUNCTIONS[routing.scoring].format(f"{logits}(row, expert)")
    if op.table is None:
        choose = wgsl(
            _CHOOSE_TOP_K, groups=routing.groups, groups_used=routing.groups_used, **values
        )
    else:
        token = token_of(shader, "logits_row(row)" if op.only_logits_rows else "row")
        table = shader.constant(op.table, "u32")
        choose = wgsl(_CHOOSE_FROM_TABLE, token=token, table=table, used=routing.used)
    body = wgsl(
        _ROUTE,
        logits=logits,
        choose=choose,
        ranks=routing.ranks,
        share=float(routing.pruning.share),
        scale=float(routing.scale),
        target_sum="1.0" if routing.normalises else "used_sum",
        factors=shader.constant(op.factors),
        expert_out=shader.out(op, col="t"),
        weight_out=shader.out(op, col=f"{routing.ranks} + t"),
        **values,
    )
    counts_two = "true" if routing.is_sigmoid and routing.group_size > 1 else "false"
    main = (
        wgsl(_HELPERS, score=score, counts_two=counts_two, **values)
        + reductions(builder.adapter, _THREADS)
        + entry(builder.adapter, _THREADS, body)
    )
    return shader.job(main, lambda shape: (shape.count(op.only_logits_rows), 1, 1))
