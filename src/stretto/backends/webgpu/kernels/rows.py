"""Ops that take each row by itself."""

from collections.abc import Sequence

from stretto.backends.gpu.arrays import Weights
from stretto.backends.gpu.tables import Shape
from stretto.backends.webgpu.kernels.functions import entry, reductions
from stretto.backends.webgpu.kernels.matmul import Product, at_once_for, multiply, read_input
from stretto.backends.webgpu.kernels.panels import read_weights
from stretto.backends.webgpu.shader import Builder, Job, Shader, each, groups, wgsl
from stretto.graph import ops
from stretto.graph.ngrams import NgramEmbed
from stretto.graph.ops import Op


def row_count(op: Op) -> str:
    return "word(HEADER_WANTED)" if op.only_logits_rows else "word(HEADER_ROWS)"


def pointwise(builder: Builder, op: Op) -> Job:
    shader = Shader(builder)
    body = f"""let row = group.y; let col = 64 * group.x + t;
        if col < {op.width} {{ {shader.out(op)} = {shader.computed(op)}(row, col); }}"""
    return shader.job(
        entry(builder.adapter, 64, body),
        lambda s: (groups(op.width, 64), s.count(op.only_logits_rows), 1),
    )


def find_factor(shader: Shader, norm: ops.Norm, threads: int, first: str) -> str:
    """Statements that set `mean` and `factor` for the stretch of a `row` from that column on."""
    size, x = len(norm.weight), shader.normed(norm)
    loop = f"for (var i = t; i < {size}; i += {threads}) {{ let x = {x}(row, {first} + i)"
    centring = f"var sum = 0.0; {loop}; sum += x; }} mean = total(sum) / {size};"
    return f"""{{ {centring * norm.is_centred}
        var squares = 0.0; {loop} - mean; squares += x * x; }}
        factor = inverseSqrt(total(squares) / {size} + {norm.epsilon}); }}"""


def normed(builder: Builder, op: Op, norm: ops.Norm) -> Job:
    """`op` is the norm, or is computed from it."""
    shader, size = Shader(builder), len(norm.weight)
    threads = 64 if size <= 512 else 256
    body = f"""let row = group.y; let first = group.x * {size};
        {find_factor(shader, norm, threads, "first")}
        for (var col = first + t; col < first + {size}; col += {threads}) {{
            {shader.out(op)} = {shader.computed(op)}(row, col);
        }}"""
    main = reductions(builder.adapter, threads) + entry(builder.adapter, threads, body)
    return shader.job(main, lambda shape: (op.width // size, shape.count(op.only_logits_rows), 1))


def token_of(shader: Shader, row: str) -> str:
    drawn, token = shader.bind(shader.builder.drawn, "i32"), f"of_row({row}, ROW_TOKEN)"
    return f"select({token}, max({drawn}[max(~{token}, 0)], 0), {token} < 0)"


def _id(shader: Shader, op: ops.Embed) -> str:
    """The table's row for the head `group.z`."""
    if not isinstance(op, NgramEmbed):
        return token_of(shader, "row")
    earlier = sum(each.heads for each in shader.builder.hashed if each.serial < op.serial)
    return f"word(word(HEADER_IDS_AT) + word(HEADER_ROWS) * {earlier} + row * {op.heads} + group.z)"


_EMBED = """
    let row = group.y; let quad = 64 * group.x + t;
    let token = $id - $first;
    if token < 0 || token >= $count || 4 * quad >= $width { return; }
    let values = transpose(table(0, token, quad / 8, quad % 8))[token % 4];
    $store
"""


def embed(builder: Builder, op: ops.Embed) -> list[Job]:
    jobs, width = [], op.table.columns
    for (piece,) in builder.pieces(op.table):
        shader = Shader(builder)
        read_weights(shader, "table", piece, shader.bind(piece, "vec4u"))
        out = shader.out(op, col=f"group.z * {width} + 4 * quad + @")
        store = each(f"if 4 * quad + @ < {width} {{ {out} = values[@]; }}", 4)
        rows = {"id": _id(shader, op), "first": piece.first, "count": piece.count}
        main = entry(builder.adapter, 64, wgsl(_EMBED, width=width, store=store, **rows))
        jobs.append(shader.job(main, lambda shape: (groups(width, 256), shape.rows, op.heads)))
    return jobs


_BATCHES = """
fn matrix_of(group: vec3i, at_once: i32) -> i32 { return group.z; }
fn row_of(group: vec3i, at_once: i32, i: i32) -> i32 {
    let row = group.y * at_once + i;
    return select(-1, row, row < $rows);
}
"""
_EMIT = """
fn emit_$n(matrix: i32, row: i32, column: i32) { let col = $first + column; $out = $value; }
"""


def _all_rows(shader: Shader, op: Op, product: Product, matrices: int = 1) -> Job:
    def batches(shape: Shape) -> tuple[int, int, int]:
        at_once = at_once_for(rows := shape.count(op.only_logits_rows))
        return at_once, groups(rows, at_once), matrices

    shader.add(_BATCHES, rows=row_count(op))
    return multiply(shader, product, batches)


Section = tuple[Op, list[ops.Linear], tuple[Weights, ...]]  # a result, and the products in it


def linear(builder: Builder, sections: Sequence[Section]) -> Job:
    """All have one input. A norm of its whole rows is applied as it is read."""
    shader, x, epsilon = Shader(builder), sections[0][1][0].x, None
    if (
        isinstance(x, ops.Norm)
        and len(x.weight) == x.width
        and not (x.is_centred or x in builder.given)
    ):
        weight = shader.constant(x.weight, "vec4f")
        shader.add("fn norm_weight(quad: i32) -> vec4f { return $weight[quad]; }\n", weight=weight)
        epsilon, x = x.epsilon, x.x
    read_input(shader, builder.result(x), x.width, x.width)
    for n, (op, products, pieces) in enumerate(sections):
        for m, (product, piece) in enumerate(zip(products, pieces, strict=True)):
            read_weights(shader, f"w_{n}_{m}", piece, shader.bind(piece, "vec4u"))
            shader.define(product, f"return sum_{m};")
        shader.add(
            _EMIT,
            n=n,
            first=pieces[0].first,
            out=shader.out(op),
            value=f"{shader.computed(op)}(row, col)",
        )
    sizes = tuple((pieces[0].count, len(pieces)) for _, _, pieces in sections)
    return _all_rows(shader, sections[0][0], Product(x.width, sizes, epsilon))


def head_linear(builder: Builder, op: ops.HeadLinear) -> list[Job]:
    jobs, (height, columns) = [], op.weights[0].shape
    for (piece,) in builder.pieces(op.weights):
        shader, head = Shader(builder), f"({piece.first} + matrix)"
        read_input(shader, builder.result(op.x), op.x.width, columns, first=f"{head} * {columns}")
        read_weights(shader, "w_0_0", piece, shader.bind(piece, "vec4u"))
        shader.add(_EMIT, n=0, first=f"{head} * {height}", out=shader.out(op), value="sum_0")
        jobs.append(_all_rows(shader, op, Product(columns, ((height, 1),)), piece.count))
    return jobs
