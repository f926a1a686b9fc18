"""A mixture of experts. For few rows each choice is a product of its own; many are sorted first."""

from dataclasses import replace

import numpy as np

from stretto.backends.gpu.arrays import Array, Scratch, Stored, Weights, padded
from stretto.backends.gpu.lowered import ON_HOST, Mixture
from stretto.backends.gpu.tables import FEW_ROWS, Shape
from stretto.backends.webgpu.kernels.functions import FUNCTIONS, entry, reductions
from stretto.backends.webgpu.kernels.matmul import TILE, Product, multiply, read_input
from stretto.backends.webgpu.kernels.panels import read_weights
from stretto.backends.webgpu.kernels.rows import row_count, token_of
from stretto.backends.webgpu.shader import Builder, Job, Shader, groups, wgsl
from stretto.graph.experts import Experts, Projection, Route
from stretto.graph.functions import LIMITS

_ROUTE_SHARED = """
var<workgroup> merits: array<f32, $experts>;
var<workgroup> chosen: array<i32, $used>;
var<private> row: i32;
fn score(expert: i32) -> f32 { return $score; }
fn precedes(a: f32, i: i32, b: f32, j: i32) -> bool { return a > b || (a == b && i < j); }
fn merit_of_group(number: i32) -> f32 {
    var two = vec2f(-1e30);
    for (var i = number * $size; i < (number + 1) * $size; i++) {
        let x = score(i) + $bias[i];
        two = vec2f(max(two.x, x), max(two.y, min(two.x, x)));
    }
    return two.x + select(0.0, two.y, $counts_two);
}
"""
_BEST = """
    for (var i = t; i < $experts; i += 64) { merits[i] = score(i) + $bias[i]; }
    workgroupBarrier();
    for (var number = t; $groups > 1 && number < $groups; number += 64) {
        let merit = merit_of_group(number);
        var better = 0;
        for (var other = 0; other < $groups; other++) {
            let theirs = merit_of_group(other);
            better += i32(other != number && precedes(theirs, other, merit, number));
        }
        for (var i = 0; better >= $groups_used && i < $size; i++) {
            merits[number * $size + i] = LOWEST;
        }
    }
    workgroupBarrier();
    for (var rank = 0; rank < $used; rank++) {
        var pick = vec2f(LOWEST, 0.0);
        for (var i = t; i < $experts; i += 64) {
            if merits[i] > pick.x { pick = vec2f(merits[i], f32(i)); }
        }
        let expert = clamp(i32(best(pick).y), 0, $experts - 1);
        if t == 0 { chosen[rank] = expert; merits[expert] = LOWEST; }
        workgroupBarrier();
    }
"""
# Scores that are no numbers may share a rank, so every rank first gets some listed expert.
_LISTED = """
    let listed = $token * $used;
    let mine = i32($table[listed + min(t, $used - 1)]);
    if t < $used { chosen[t] = mine; }
    workgroupBarrier();
    var place = 0;
    for (var i = 0; i < $used; i++) {
        let theirs = i32($table[listed + i]);
        place += i32(select(precedes(score(theirs), i, score(mine), t), i < t, theirs == mine));
    }
    if t < $used { chosen[place] = mine; }
    workgroupBarrier();
"""
_ROUTE = """
    row = group.x;
    var own = LOWEST;
    for (var i = t; i < $experts; i += 64) { own = max(own, $logits(row, i)); }
    mean = highest(own);
    own = 0.0;
    for (var i = t; i < $experts; i += 64) { own += exp($logits(row, i) - mean); }
    factor = 1.0 / total(own);
    $choose
    var all = 0.0;
    var ranked = 0.0;
    var heavier = 0.0;
    let weight = score(chosen[min(t, $ranks - 1)]);
    for (var rank = 0; rank < $used; rank++) {
        let x = score(chosen[rank]);
        all += x;
        ranked += select(0.0, x, rank < $ranks);
        heavier += select(0.0, x, rank < $ranks && rank != t && precedes(x, rank, weight, t));
    }
    let is_kept = t < $ranks && ($share >= 1.0 || heavier == 0.0 || heavier < $share * ranked);
    let kept = total(select(0.0, weight, is_kept));
    if t < $ranks {
        $expert_out = select(-1.0, f32(chosen[t]), is_kept);
        let share = weight * $scale * $whole / (kept + 1e-20);
        $weight_out = select(0.0, share * $factors[chosen[t]], is_kept);
    }
"""


def route(builder: Builder, op: Route) -> Job:
    shader, r = Shader(builder), op.routing
    logits = shader.value(op.logits)
    names = {
        "experts": r.experts,
        "used": r.used,
        "size": r.group_size,
        "bias": shader.constant(op.bias),
    }
    score = f"exp({logits}(row, expert) - mean) * factor"
    if r.scoring != "softmax":
        score = FUNCTIONS[r.scoring].format(f"{logits}(row, expert)")
    choose = wgsl(_BEST, groups=r.groups, groups_used=r.groups_used, **names)
    if op.table is not None:
        token = token_of(shader, "wanted_row(row)" if op.only_logits_rows else "row")
        choose = wgsl(_LISTED, token=token, table=shader.constant(op.table, "u32"), used=r.used)
    counts_two = str(r.is_sigmoid and r.group_size > 1).lower()
    body = wgsl(
        _ROUTE,
        logits=logits,
        choose=choose,
        ranks=r.ranks,
        share=float(r.pruning.share),
        scale=float(r.scale),
        whole="1.0" if r.normalises else "all",
        factors=shader.constant(op.factors),
        expert_out=shader.out(op, col="t"),
        weight_out=shader.out(op, col=f"{r.ranks} + t"),
        **names,
    )
    main = wgsl(_ROUTE_SHARED, score=score, counts_two=counts_two, **names) + reductions(
        builder.adapter, 64
    )
    return shader.job(
        main + entry(builder.adapter, 64, body),
        lambda shape: (shape.count(op.only_logits_rows), 1, 1),
    )


# A choice is a row's rank. `order` has the number of batches, then (expert, first, end) of each,
# and then the choices, sorted by expert.
_CHOICES = """
fn expert_of(choice: i32) -> i32 { return i32($routes(choice / $ranks, choice % $ranks)); }
fn choices() -> i32 { return $rows * $ranks; }
"""
_SORT = """
    for (var i = t; i < $experts; i += 256) { atomicStore(&places[i], 0); }
    workgroupBarrier();
    for (var i = t; i < choices(); i += 256) {
        if expert_of(i) >= 0 { atomicAdd(&places[expert_of(i)], 1); }
    }
    workgroupBarrier();
    if t == 0 {
        var first = $choices_at;
        var batches = 0;
        for (var expert = 0; expert < $experts; expert++) {
            let end = first + atomicExchange(&places[expert], first);
            for (; first < end; first = min(first + 64, end)) {
                $order[1 + 3 * batches] = expert;
                $order[2 + 3 * batches] = first;
                $order[3 + 3 * batches] = min(first + 64, end);
                batches++;
            }
        }
        $order[0] = batches;
    }
    workgroupBarrier();
    for (var i = t; i < choices(); i += 256) {
        if expert_of(i) >= 0 { $order[atomicAdd(&places[expert_of(i)], 1)] = i; }
    }
"""
_BATCHES = """
fn matrix_of(group: vec3i, at_once: i32) -> i32 {
    var expert = -1;
    if at_once == 1 {
        expert = expert_of(group.y);
    } else if group.y < $order[0] {
        expert = $order[1 + 3 * group.y];
    }
    let slot = $slot_of[max(expert, 0)] - $first;
    return select(-1, slot, expert >= 0 && slot < $count);
}
fn row_of(group: vec3i, at_once: i32, i: i32) -> i32 {
    if at_once == 1 { return group.y; }
    let at = $order[2 + 3 * group.y] + i;
    return select(-1, $order[at], at < $order[3 + 3 * group.y]);
}
fn emit_0(matrix: i32, row: i32, col: i32) { $out[row * $stride + col] = $value; }
"""
_WEIGH = """
    let row = group.y; let col = 64 * group.x + t;
    if col >= $width { return; }
    var sum = 0.0;
    var is_shared = false;
    for (var rank = 0; rank < $ranks; rank++) {
        let expert = expert_of(row * $ranks + rank);
        if expert < 0 { continue; }
        if $slot_of[expert] == $on_host { is_shared = true; continue; }
        sum += $routes(row, $ranks + rank) * $results[(row * $ranks + rank) * $stride + col];
    }
    $out = sum + select(0.0, $from_host, is_shared);
"""


class _Layer:
    def __init__(self, builder: Builder, op: Experts, count: int) -> None:
        self._builder, self._op, self._count = builder, op, count
        self._experts, self._ranks = op.route.routing.experts, op.route.routing.ranks
        self._rows = builder.most_rows(op)
        self._choices_at = 1 + 3 * self._batches(self._rows)
        self._order = Scratch(4 * (self._choices_at + self._rows * self._ranks), 1, 1)
        self.slot_of = Stored(4 * self._experts, np.arange(self._experts, dtype=np.int32))
        self.slots: list[list[tuple[Weights, Array]]] = []

    def _batches(self, rows: int) -> int:
        return min(self._experts, rows * self._ranks) + rows * self._ranks // TILE

    def _shader(self) -> Shader:
        shader = Shader(self._builder)
        shader.add(
            _CHOICES,
            routes=shader.value(self._op.route),
            ranks=self._ranks,
            rows=row_count(self._op),
        )
        return shader

    def by_choice(self, width: int) -> Scratch:
        return Scratch(4 * self._ranks * padded(width), self._rows)

    def sort(self) -> Job:
        shader, only_logits_rows = self._shader(), self._op.only_logits_rows
        order = shader.bind(self._order, "i32", writes=True)
        body = wgsl(_SORT, choices_at=self._choices_at, experts=self._experts, order=order)
        main = f"var<workgroup> places: array<atomic<i32>, {self._experts}>;" + entry(
            self._builder.adapter, 256, body
        )
        return shader.job(main, lambda shape: (int(shape.count(only_logits_rows) > FEW_ROWS), 1, 1))

    def project(
        self, projections: tuple[Projection, ...], function: str, x: Scratch, row: str, out: Scratch
    ) -> list[Job]:
        def batches(shape: Shape) -> tuple[int, int, int]:
            rows = shape.count(self._op.only_logits_rows)
            return (
                (1, rows * self._ranks, 1) if rows <= FEW_ROWS else (TILE, self._batches(rows), 1)
            )

        jobs, (height, columns) = [], projections[0].weights[0].shape
        slots: list[list[tuple[Weights, Array]]] = [[] for _ in projections]
        for pieces in self._builder.pieces(*(p.weights for p in projections), count=self._count):
            shader, sums = self._shader(), []
            read_input(shader, x, columns, columns, row)
            for m, (projection, piece) in enumerate(zip(projections, pieces, strict=True)):
                slots[m].append(
                    (piece, array := piece if self._count == self._experts else Stored(piece.size))
                )
                read_weights(shader, f"w_0_{m}", piece, shader.bind(array, "vec4u"))
                bias = (
                    "0.0"
                    if projection.bias is None
                    else f"{shader.constant(projection.bias)}[expert_of(row) * {height} + col]"
                )
                sums.append(f"(sum_{m} + {bias})")
            shader.add(
                _BATCHES,
                order=shader.bind(self._order, "i32"),
                slot_of=shader.bind(self.slot_of, "i32"),
                first=pieces[0].first,
                count=pieces[0].count,
                out=shader.bind(out, writes=True),
                stride=padded(height),
                value=function.format(*sums),
            )
            jobs.append(multiply(shader, Product(columns, ((height, len(projections)),)), batches))
        self.slots += slots
        return jobs

    def weigh(self, results: Scratch, from_host: Scratch | None) -> Job:
        shader, op = self._shader(), self._op
        body = wgsl(
            _WEIGH,
            width=op.width,
            ranks=self._ranks,
            slot_of=shader.bind(self.slot_of, "i32"),
            on_host=ON_HOST,
            routes=shader.value(op.route),
            results=shader.bind(results),
            stride=padded(op.width),
            from_host=f"{shader.bind(from_host)}[row * {op.width} + col]" if from_host else "0.0",
            out=shader.out(op),
        )
        main = entry(self._builder.adapter, 64, body)
        return shader.job(
            main,
            lambda shape: (groups(op.width, 64), shape.count(op.only_logits_rows), 1),
            [self._order],
        )


def mixture(builder: Builder, op: Experts, count: int, host_rows: int) -> Mixture[Job]:
    layer, x = _Layer(builder, op, count), builder.result(op.x)
    hidden, results = layer.by_choice(op.hidden), layer.by_choice(op.width)
    function = FUNCTIONS[op.function]
    if op.limit:
        limited = (
            FUNCTIONS[name].format(f"{{{n}}}", float(op.limit)) for n, name in enumerate(LIMITS)
        )
        function = function.format(*limited)
    body = layer.project(op.ups, function, x, f"row / {op.route.routing.ranks}", hidden)
    body += layer.project((op.down,), "{0}", hidden, "row", results)
    from_host = (
        Scratch(4 * op.width, host_rows, lasting=True) if count < op.route.routing.experts else None
    )
    weighing = layer.weigh(results, from_host)
    weighing = replace(weighing, holds=(*weighing.holds, x, hidden))
    return Mixture(op, count, layer.slot_of, layer.slots, from_host, layer.sort(), body, weighing)
