"""Ops that take each row by itself: elementwise ops, norms, embeddings and linear layers."""

from collections.abc import Sequence
from typing import NamedTuple

from stretto.backends.gpu.arrays import Weights
from stretto.backends.gpu.tables import Shape
from stretto.backends.webgpu.kernels.functions import entry, reductions
from stretto.backends.webgpu.kernels.matmul import (
    Batches,
    Matmul,
    SectionShape,
    batch_rows,
    define_input,
    matmul_job,
)
from stretto.backends.webgpu.kernels.panels import define_weight_reader
from stretto.backends.webgpu.kernels.templates import ceil_div, wgsl
from stretto.backends.webgpu.shader import Builder, Job, Shader
from stretto.graph import ops
from stretto.graph.ngrams import NgramEmbed
from stretto.graph.ops import Op
from stretto.graph.streams import Moments

_THREADS = 64
# A norm over more values than this gets a larger workgroup.
_SMALL_NORM = 512
_LARGE_NORM_THREADS = 256


def row_count(op: Op) -> str:
    """An expression for the number of rows that the op has in this step."""
    return "word(HEADER_LOGITS_ROWS)" if op.only_logits_rows else "word(HEADER_ROWS)"


def token_of(shader: Shader, row: str) -> str:
    """An expression for a row's token. In a burst, that is what the step before it sampled."""
    sampled = shader.bind(shader.builder.sampled_tokens, "i32")
    token = f"row_field({row}, ROW_TOKEN)"
    return f"select({token}, max({sampled}[max(~{token}, 0)], 0), {token} < 0)"


_POINTWISE = """
    let row = group.y;
    let col = THREADS * group.x + t;
    if col < $width { $out = $value(row, col); }
"""


def pointwise(builder: Builder, op: Op) -> Job:
    """Compute each value of the op in a thread of its own."""
    shader = Shader(builder)
    body = wgsl(_POINTWISE, width=op.width, out=shader.out(op), value=shader.computed(op))
    return shader.job(
        entry(builder.adapter, _THREADS, body),
        lambda shape: (ceil_div(op.width, _THREADS), shape.count(op.only_logits_rows), 1),
    )


_FIND_MEAN = """
    var sum = 0.0;
    for (var i = t; i < $size; i += THREADS) {
        let x = $x(row, $first_col + i);
        sum += x;
    }
    mean = reduce_sum(sum) / $size;
"""
_NORM_STATISTICS = """{
    $find_mean
    var squares = 0.0;
    for (var i = t; i < $size; i += THREADS) {
        let x = $x(row, $first_col + i) - mean;
        squares += x * x;
    }
    factor = inverseSqrt(reduce_sum(squares) / $size + $epsilon);
}"""
_NORM = """
    let row = group.y;
    let first_col = group.x * $size;
    $statistics
    for (var col = first_col + t; col < first_col + $size; col += THREADS) {
        $out = $value(row, col);
    }
"""


def norm_statistics(shader: Shader, norm: ops.Norm, first_col: str) -> str:
    """Statements that set `mean` and `factor` for the part of `row` that begins at that column.

    After them, the shader's function for `norm` gives that part's normalised values.
    """
    values = {"size": len(norm.weight), "x": shader.define_norm(norm), "first_col": first_col}
    find_mean = wgsl(_FIND_MEAN, **values) if norm.is_centred else ""
    return wgsl(_NORM_STATISTICS, find_mean=find_mean, epsilon=norm.epsilon, **values)


def normed(builder: Builder, op: Op, norm: ops.Norm) -> Job:
    """Compute `op`, which is the norm or an elementwise function of it."""
    shader = Shader(builder)
    size = len(norm.weight)
    threads = _THREADS if size <= _SMALL_NORM else _LARGE_NORM_THREADS
    body = wgsl(
        _NORM,
        size=size,
        statistics=norm_statistics(shader, norm, "first_col"),
        out=shader.out(op),
        value=shader.computed(op),
    )
    main = reductions(builder.adapter, threads) + entry(builder.adapter, threads, body)
    return shader.job(main, lambda shape: (op.width // size, shape.count(op.only_logits_rows), 1))


# The first threads write the columns, in the order of `Moment`.
_MOMENTS = """
    let row = group.y;
    $find_mean
    var squares = 0.0;
    for (var i = t; i < $size; i += THREADS) {
        let x = $x(row, i) - mean;
        squares += x * x;
    }
    let variance = reduce_sum(squares) / $size;
    let moments = vec3f(mean, sqrt(variance), sqrt(mean * mean + variance));
    let col = t;
    if col < 3 { $out = moments[col]; }
"""


def moments(builder: Builder, op: Moments) -> Job:
    """Measure each row in a workgroup of its own."""
    shader = Shader(builder)
    threads = _THREADS if op.x.width <= _SMALL_NORM else _LARGE_NORM_THREADS
    values = {"size": op.x.width, "x": shader.value(op.x)}
    find_mean = wgsl(_FIND_MEAN, first_col=0, **values)
    body = wgsl(_MOMENTS, find_mean=find_mean, out=shader.out(op), **values)
    main = reductions(builder.adapter, threads) + entry(builder.adapter, threads, body)
    return shader.job(main, lambda shape: (1, shape.count(op.only_logits_rows), 1))


# The grid is (part of the row, row, head). The table is read four of its rows at a time.
_EMBED = """
    let row = group.y;
    let quad = THREADS * group.x + t;
    let id = $id - $first_id;
    if id < 0 || id >= $id_count || 4 * quad >= $width { return; }
    let values = transpose(table(0, id, quad / 8, quad % 8))[id % 4];
    each(4) if 4 * quad + @ < $width { $out = values[@]; }
"""


def _embedding_id(shader: Shader, op: ops.Embed) -> str:
    """An expression for the row of the table that `row` looks up for the head `group.z`."""
    if isinstance(op, ops.PositionEmbed):
        op.check_covers(shader.builder.limits)
        return "row_field(row, ROW_POSITION)"
    if not isinstance(op, NgramEmbed):
        return token_of(shader, "row")
    earlier_heads = sum(other.heads for other in shader.builder.hashed if other.serial < op.serial)
    ids_at = f"word(HEADER_IDS_AT) + word(HEADER_ROWS) * {earlier_heads}"
    return f"word({ids_at} + row * {op.heads} + group.z)"


def embed(builder: Builder, op: ops.Embed) -> list[Job]:
    """One job for each piece of the table. It fills the rows whose ids lie in that piece."""
    width = op.table.columns
    grid_x = ceil_div(width, 4 * _THREADS)
    jobs = []
    for (piece,) in builder.pieces(op.table):
        shader = Shader(builder)
        define_weight_reader(shader, "table", piece, shader.bind(piece, "vec4u"))
        body = wgsl(
            _EMBED,
            width=width,
            out=shader.out(op, col=f"group.z * {width} + 4 * quad + @"),
            id=_embedding_id(shader, op),
            first_id=piece.first,
            id_count=piece.count,
        )
        main = entry(builder.adapter, _THREADS, body)
        jobs.append(shader.job(main, lambda shape: (grid_x, shape.rows, op.heads)))
    return jobs


_DENSE_BATCHES = """
fn matrix_of(group: vec3i, batch: i32) -> i32 { return group.z; }
fn row_of(group: vec3i, batch: i32, i: i32) -> i32 {
    let row = group.y * batch + i;
    return select(-1, row, row < $row_count);
}
"""
_EMIT = """
fn emit_$section(matrix: i32, row: i32, output: i32) {
    let col = $first_col + output;
    $out = $value;
}
"""


def _dense_matmul(shader: Shader, op: Op, matmul: Matmul, matrices: int = 1) -> Job:
    """A matmul in which every row of the op meets each of `matrices` matrices."""

    def batches_for(shape: Shape) -> Batches:
        step_rows = shape.count(op.only_logits_rows)
        rows = batch_rows(step_rows)
        return Batches(rows, ceil_div(step_rows, rows), matrices)

    shader.add(_DENSE_BATCHES, row_count=row_count(op))
    return matmul_job(shader, matmul, batches_for)


class Section(NamedTuple):
    """One result of a matmul job: an elementwise function of one or two linear layers."""

    op: Op
    linears: list[ops.Linear]
    pieces: tuple[Weights, ...]  # of each layer's weight


def linear(builder: Builder, sections: Sequence[Section]) -> Job:
    """Compute sections that all have one input. An RMS norm of its whole rows is fused in."""
    shader = Shader(builder)
    x = sections[0].linears[0].x
    epsilon = None
    if (
        isinstance(x, ops.Norm)
        and len(x.weight) == x.width
        and not x.is_centred
        and x not in builder.graph_inputs
    ):
        weight = shader.constant(x.weight, "vec4f")
        shader.add("fn norm_weight(quad: i32) -> vec4f { return $weight[quad]; }\n", weight=weight)
        epsilon = x.epsilon
        x = x.x
    define_input(shader, builder.result(x), x.width, x.width)
    shapes = []
    for index, (op, linears, pieces) in enumerate(sections):
        for matrix, (layer, piece) in enumerate(zip(linears, pieces, strict=True)):
            define_weight_reader(shader, f"w_{index}_{matrix}", piece, shader.bind(piece, "vec4u"))
            shader.define(layer, f"return sum_{matrix};")
        shader.add(
            _EMIT,
            section=index,
            first_col=pieces[0].first,
            out=shader.out(op),
            value=f"{shader.computed(op)}(row, col)",
        )
        shapes.append(SectionShape(pieces[0].count, len(pieces)))
    return _dense_matmul(shader, sections[0].op, Matmul(x.width, tuple(shapes), epsilon))


def head_linear(builder: Builder, op: ops.HeadLinear) -> list[Job]:
    """Multiply each head of a row by a matrix of its own, with one job for each piece of them."""
    outputs, columns = op.weights[0].shape
    matmul = Matmul(columns, (SectionShape(outputs, 1),))
    jobs = []
    for (piece,) in builder.pieces(op.weights):
        shader = Shader(builder)
        head = f"({piece.first} + matrix)"
        define_input(shader, builder.result(op.x), op.x.width, columns, first=f"{head} * {columns}")
        define_weight_reader(shader, "w_0_0", piece, shader.bind(piece, "vec4u"))
        shader.add(
            _EMIT, section=0, first_col=f"{head} * {outputs}", out=shader.out(op), value="sum_0"
        )
        jobs.append(_dense_matmul(shader, op, matmul, piece.count))
    return jobs
