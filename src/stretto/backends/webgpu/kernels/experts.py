"""The experts of a mixture of experts (MoE), once the router has chosen them.

A choice is one rank of one row: choice `row * ranks + rank` names one expert. In a step with few
rows, each choice is a matmul of its own. In a larger step the choices are first sorted by expert,
and each batch of one expert's choices is a tile of a grouped matmul. A last kernel adds up each
row's results, times their routing weights.
"""

import numpy as np

from stretto.backends.gpu.arrays import Array, Scratch, Stored, Weights, padded
from stretto.backends.gpu.lowered import ON_HOST, Mixture
from stretto.backends.gpu.tables import FEW_ROWS, Shape
from stretto.backends.webgpu.kernels.functions import FUNCTIONS, entry
from stretto.backends.webgpu.kernels.matmul import (
    TILE,
    Batches,
    Matmul,
    SectionShape,
    define_input,
    matmul_job,
)
from stretto.backends.webgpu.kernels.panels import define_weight_reader
from stretto.backends.webgpu.kernels.rows import row_count
from stretto.backends.webgpu.kernels.templates import ceil_div, wgsl
from stretto.backends.webgpu.shader import Builder, Job, Shader
from stretto.graph.experts import Experts, Projection
from stretto.graph.functions import LIMITS

_SORT_THREADS = 256
_SUM_THREADS = 64


_CHOICES = """
fn expert_of(choice: i32) -> i32 { return i32($routes(choice / $ranks, choice % $ranks)); }
fn choice_count() -> i32 { return $row_count * $ranks; }
"""
# A counting sort in one workgroup. It fills `order` with the number of batches, then with (expert,
# first, end) of each batch, and from `$choices_at` on with the sorted choices.
_SORT = """
    for (var i = t; i < $experts; i += THREADS) { atomicStore(&cursors[i], 0); }
    workgroupBarrier();
    for (var i = t; i < choice_count(); i += THREADS) {
        if expert_of(i) >= 0 { atomicAdd(&cursors[expert_of(i)], 1); }
    }
    workgroupBarrier();
    if t == 0 {  // Each expert's count becomes the place of its first choice.
        var first = $choices_at;
        var batches = 0;
        for (var expert = 0; expert < $experts; expert++) {
            let end = first + atomicExchange(&cursors[expert], first);
            for (; first < end; first = min(first + $tile, end)) {
                $order[1 + 3 * batches] = expert;
                $order[2 + 3 * batches] = first;
                $order[3 + 3 * batches] = min(first + $tile, end);
                batches++;
            }
        }
        $order[0] = batches;
    }
    workgroupBarrier();
    for (var i = t; i < choice_count(); i += THREADS) {
        if expert_of(i) >= 0 { $order[atomicAdd(&cursors[expert_of(i)], 1)] = i; }
    }
"""
# The functions that matmul.py asks for. Its rows are choices, and its matrices are slots.
_EXPERT_BATCHES = """
fn matrix_of(group: vec3i, batch: i32) -> i32 {
    var expert = -1;
    if batch == 1 {
        expert = expert_of(group.y);
    } else if group.y < $order[0] {
        expert = $order[1 + 3 * group.y];
    }
    let slot = $slot_of[max(expert, 0)] - $first_slot;
    return select(-1, slot, expert >= 0 && slot < $slot_count);
}
fn row_of(group: vec3i, batch: i32, i: i32) -> i32 {
    if batch == 1 { return group.y; }
    let at = $order[2 + 3 * group.y] + i;
    return select(-1, $order[at], at < $order[3 + 3 * group.y]);
}
fn emit_0(matrix: i32, row: i32, col: i32) { $out[row * $stride + col] = $value; }
"""
_WEIGHTED_SUM = """
    let row = group.y;
    let col = THREADS * group.x + t;
    if col >= $width { return; }
    var sum = 0.0;
    var uses_host = false;
    for (var rank = 0; rank < $ranks; rank++) {
        let expert = expert_of(row * $ranks + rank);
        if expert < 0 { continue; }
        if $slot_of[expert] == $on_host {
            uses_host = true;
            continue;
        }
        sum += $routes(row, $ranks + rank) * $results[(row * $ranks + rank) * $stride + col];
    }
    $out = sum + select(0.0, $from_host, uses_host);
"""


class _LayerBuilder:
    """Builds the jobs of one MoE layer, and owns the arrays that they share."""

    def __init__(self, builder: Builder, op: Experts, slot_count: int) -> None:
        self._builder = builder
        self._op = op
        self._slot_count = slot_count
        self._experts = op.route.routing.experts
        self._ranks = op.route.routing.ranks
        self._max_rows = builder.max_rows(op)
        self._choices_at = 1 + 3 * self._max_batches(self._max_rows)
        order_bytes = 4 * (self._choices_at + self._max_rows * self._ranks)
        self._order = Scratch(order_bytes, 1, 1)  # Its size is that of one row, in every step.
        self.slot_of = Stored(4 * self._experts, np.arange(self._experts, dtype=np.int32))
        self.slots: list[list[tuple[Weights, Array]]] = []

    def _max_batches(self, rows: int) -> int:
        """Each chosen expert may have one batch that is not full."""
        choices = rows * self._ranks
        return min(self._experts, choices) + choices // TILE

    def _batches_for(self, shape: Shape) -> Batches:
        rows = shape.count(self._op.only_logits_rows)
        if rows <= FEW_ROWS:
            return Batches(1, rows * self._ranks)
        return Batches(TILE, self._max_batches(rows))

    def _new_shader(self) -> Shader:
        shader = Shader(self._builder)
        shader.add(
            _CHOICES,
            routes=shader.value(self._op.route),
            ranks=self._ranks,
            row_count=row_count(self._op),
        )
        return shader

    def array_by_choice(self, width: int) -> Scratch:
        """An array with `width` values for each choice."""
        return Scratch(4 * self._ranks * padded(width), self._max_rows)

    def sort(self) -> Job:
        """Sort the choices by expert. In a step with few rows, its grid is empty."""
        shader = self._new_shader()
        body = wgsl(
            _SORT,
            choices_at=self._choices_at,
            experts=self._experts,
            tile=TILE,
            order=shader.bind(self._order, "i32", writes=True),
        )
        cursors = f"var<workgroup> cursors: array<atomic<i32>, {self._experts}>;"
        main = cursors + entry(self._builder.adapter, _SORT_THREADS, body)

        def grid(shape: Shape) -> tuple[int, int, int]:
            is_needed = shape.count(self._op.only_logits_rows) > FEW_ROWS
            return 1 if is_needed else 0, 1, 1

        return shader.job(main, grid)

    def project(
        self,
        projections: tuple[Projection, ...],
        activation: str,
        x: Scratch,
        input_row: str,
        out: Scratch,
    ) -> list[Job]:
        """For each choice, `activation` of the projections of row `input_row` of `x`.

        `activation` has {0} and {1} for the projections. `input_row` is an expression of `row`, the
        choice. There is one job for each piece of the slots.
        """
        outputs, columns = projections[0].weights[0].shape
        matmul = Matmul(columns, (SectionShape(outputs, len(projections)),))
        stacks = [projection.weights for projection in projections]
        holds_all_experts = self._slot_count == self._experts
        slots: list[list[tuple[Weights, Array]]] = [[] for _ in projections]
        jobs = []
        for pieces in self._builder.pieces(*stacks, count=self._slot_count):
            shader = self._new_shader()
            define_input(shader, x, columns, columns, input_row)
            sums = []
            for matrix, (projection, piece) in enumerate(zip(projections, pieces, strict=True)):
                array = piece if holds_all_experts else Stored(piece.size)
                slots[matrix].append((piece, array))
                define_weight_reader(shader, f"w_0_{matrix}", piece, shader.bind(array, "vec4u"))
                bias = "0.0"
                if projection.bias is not None:
                    bias = f"{shader.constant(projection.bias)}[expert_of(row) * {outputs} + col]"
                sums.append(f"(sum_{matrix} + {bias})")
            shader.add(
                _EXPERT_BATCHES,
                order=shader.bind(self._order, "i32"),
                slot_of=shader.bind(self.slot_of, "i32"),
                first_slot=pieces[0].first,
                slot_count=pieces[0].count,
                out=shader.bind(out, writes=True),
                stride=padded(outputs),
                value=activation.format(*sums),
            )
            jobs.append(matmul_job(shader, matmul, self._batches_for))
        self.slots += slots
        return jobs

    def weighted_sum(
        self, results: Scratch, from_host: Scratch | None, wave_inputs: list[Scratch]
    ) -> Job:
        """Add up each row's results. The `wave_inputs` stay alive until then, for every wave."""
        shader = self._new_shader()
        op = self._op
        body = wgsl(
            _WEIGHTED_SUM,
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
        return shader.job(
            entry(self._builder.adapter, _SUM_THREADS, body),
            lambda shape: (ceil_div(op.width, _SUM_THREADS), shape.count(op.only_logits_rows), 1),
            holds=[self._order, *wave_inputs],
        )


def _activation(op: Experts) -> str:
    """The experts' activation, with {0} and {1} for its operands, clamped if there is a limit."""
    activation = FUNCTIONS[op.function]
    if not op.limit:
        return activation
    operands = [
        FUNCTIONS[clamp].format(operand, float(op.limit))
        for clamp, operand in zip(LIMITS, ("{0}", "{1}"), strict=True)
    ]
    return activation.format(*operands)


def mixture(builder: Builder, op: Experts, slot_count: int, host_rows: int) -> Mixture[Job]:
    """Lower one MoE layer. The CPU may compute experts for steps of up to `host_rows` rows."""
    routing = op.route.routing
    layer = _LayerBuilder(builder, op, slot_count)
    x = builder.result(op.x)
    hidden = layer.array_by_choice(op.intermediate_size)
    results = layer.array_by_choice(op.width)
    body = layer.project(op.ups, _activation(op), x, f"row / {routing.ranks}", hidden)
    body += layer.project((op.down,), "{0}", hidden, "row", results)
    from_host = None
    if slot_count < routing.experts:
        from_host = Scratch(4 * op.width, host_rows, lasting=True)
    weighing = layer.weighted_sum(results, from_host, [x, hidden])
    return Mixture(
        op=op,
        count=slot_count,
        slot_of=layer.slot_of,
        slots=layer.slots,
        from_host=from_host,
        host_inputs=[x],
        sorting=layer.sort(),
        body=body,
        weighing=weighing,
    )
