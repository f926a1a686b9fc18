"""Matrix products: streamed for a few rows, and in tiles of shared memory for many.

A shader supplies the functions that say which rows meet which matrix, and what becomes of the sums:

    matrix_of(group, at_once) -> i32     negative for a workgroup with nothing to do
    row_of(group, at_once, i) -> i32     negative beyond its last row
    input(matrix, row, quad) -> vec4f
    emit_N(matrix, row, column)          for section N, from the variables `sum_0` and `sum_1`
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from stretto.backends.gpu.arrays import Array, padded
from stretto.backends.gpu.driver import Grid
from stretto.backends.gpu.tables import FEW_ROWS, Shape
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.kernels.functions import entry, reduction, repeated
from stretto.backends.webgpu.shader import Job, Shader, each, groups, wgsl

TILE = 64  # rows, and results for each
_STREAMED = 16  # results of a workgroup that streams


@dataclass(frozen=True)
class Product:
    """Sections are independent results of one input. Section N has the matrices `w_N_0`..."""

    columns: int
    sections: tuple[tuple[int, int], ...]  # the results of each, and its number of matrices
    epsilon: float | None = None  # The input is normalised, and times `norm_weight(quad)`.


def read_input(
    shader: Shader, x: Array, width: int, columns: int, row: str = "row", first: str = "0"
) -> None:
    """Defines `input`, as `columns` values from column `first` on."""
    at = f"({row}) * {padded(width)} + {first}"
    if columns % 32 == 0:
        body = f"return {shader.bind(x, 'vec4f')}[({at}) / 4 + quad];"
    else:  # What lies behind a row may be anything.
        values = each(
            f"select(0.0, {shader.bind(x)}[{at} + 4 * quad + @], 4 * quad + @ < {columns}),", 4
        )
        body = f"return vec4f({values});"
    shader.add("fn input(matrix: i32, row: i32, quad: i32) -> vec4f { $body }\n", body=body)


# Four threads share 16 results, and each further four take other columns.
_STREAM = """
fn section_$n(group: vec3i, matrix: i32, first: i32) {
    let own = first + t % 4 * 4;
    each($rows) let row_@ = row_of(group, $rows, @);
    each($rows, $count) var sums_@_# = vec4f();
    var squares = vec4f();
    for (var part = t / 4; part < $parts; part += $slices) { $quads }
    let factors = $factors;
    each($rows, $count) let sum_@_# = across(sums_@_#)[t / 4 % 4] * factors[@];
    if t >= 16 || own + t / 4 >= $height { return; }
    each($rows) if row_@ >= 0 { $sums emit_$n(matrix, row_@, own + t / 4); }
}
"""
_QUAD = """
    each($count) let m_@ = w_${n}_@(matrix, own, part, quad);
    each($rows) let x_@ = input(matrix, max(row_@, 0), 8 * part + quad);
    each($rows) squares[@] += dot(x_@, x_@);
    each($rows, $count) sums_@_# += m_# * (x_@ $weighed);
"""


def _stream(adapter: Adapter, product: Product, n: int, at_once: int, slices: int) -> str:
    (height, count), is_normed = product.sections[n], product.epsilon is not None
    names = {"n": n, "rows": at_once, "count": count}
    quad = wgsl(_QUAD, weighed="* norm_weight(8 * part + quad)" * is_normed, **names)
    factors = f"inverseSqrt(across(squares) / {product.columns} + {product.epsilon})"
    return wgsl(
        _STREAM,
        parts=groups(product.columns, 32),
        slices=slices,
        quads=repeated(adapter, "quad", 8, quad),
        factors=factors if is_normed else "vec4f(1.0)",
        height=height,
        sums="".join(f"sum_{m} = sum_@_{m};" for m in range(count)),
        **names,
    )


_TILES = """
var<workgroup> xs: array<vec4<$type>, 64 * 9>;  // [row][quad], with a gap against bank conflicts
var<workgroup> ws: array<vec4<$type>, $count * 32 * 16>;  // [matrix][column][four results]
var<workgroup> squares: array<f32, 256>;
fn narrowed(x: vec4f) -> vec4<$type> { $check return vec4<$type>(x); }
"""
_CHECK = "if any((bitcast<vec4u>(x) & vec4u(0x7FFFFFFFu)) > vec4u(0x477FE000u)) { overflowed(); }"
# A thread loads a quarter of a row, and sums four rows by four results.
_TILE = """
fn section_$n(group: vec3i, matrix: i32, first: i32) {
    let loaded = row_of(group, 64, t / 4);
    let own = first + t % 16 * 4;
    let quads = select(0, 8, row_of(group, 64, t / 16 * 4) >= 0);  // A tile is seldom full.
    var scale = 1.0;
    $norm
    each(4, $count) var sums_@_# = vec4f();
    for (var part = 0; part < $parts; part++) {
        for (var quad = t % 4; quad < 8; quad += 4) {
            var x = vec4f();
            if loaded >= 0 { x = input(matrix, loaded, 8 * part + quad) $weighed; }
            xs[t / 4 * 9 + quad] = narrowed(x);
        }
        if t / 128 < $count {
            var m = mat4x4f();
            if own < $height {
                each($count) if t / 128 == @ { m = w_${n}_@(matrix, own, part, t / 16 % 8); }
            }
            each(4) ws[(t / 16 * 4 + @) * 16 + t % 16] = narrowed(m[@]);
        }
        workgroupBarrier();
        for (var quad = 0; quad < quads; quad++) {
            each($count, 4) let w_@# = vec4f(ws[(32 * @ + 4 * quad + #) * 16 + t % 16]);
            each(4) let x_@ = vec4f(xs[(t / 16 * 4 + @) * 9 + quad]);
            each(4, $count) sums_@_# += mat4x4f(w_#0, w_#1, w_#2, w_#3) * x_@;
        }
        workgroupBarrier();
    }
    each($count) var all_@ = mat4x4f(sums_0_@, sums_1_@, sums_2_@, sums_3_@);
    for (var i = 0; i < 16; i++) {
        let row = row_of(group, 64, t / 16 * 4 + i / 4);
        let column = own + i % 4;
        each($count) sum_@ = all_@[i / 4][i % 4];
        if row >= 0 && column < $height { emit_$n(matrix, row, column); }
    }
}
"""
_NORM = """
    var share = 0.0;
    for (var quad = t % 4; quad < 8 * $parts; quad += 4) {
        let x = input(matrix, max(loaded, 0), quad);
        share += dot(x, x);
    }
    squares[t] = share;
    workgroupBarrier();
    let at = t / 4 * 4;
    let whole = squares[at] + squares[at + 1] + squares[at + 2] + squares[at + 3];
    scale = inverseSqrt(whole / $columns + $epsilon);
"""


def _tile(product: Product, n: int) -> str:
    (height, count), parts = product.sections[n], groups(product.columns, 32)
    is_normed = product.epsilon is not None
    return wgsl(
        _TILE,
        n=n,
        norm=wgsl(_NORM, parts=parts, columns=product.columns, epsilon=product.epsilon) * is_normed,
        weighed="* scale * norm_weight(8 * part + quad)" * is_normed,
        parts=parts,
        count=count,
        height=height,
    )


@cache
def _main(product: Product, adapter: Adapter, at_once: int, in_halves: bool) -> tuple[str, int]:
    """The entry point, and the workgroups that span the results."""
    numbers = range(len(product.sections))
    if at_once == TILE:
        count = max(count for _, count in product.sections)
        text = wgsl(
            _TILES, type="f16" if in_halves else "f32", count=count, check=_CHECK * in_halves
        )
        text, threads, width = text + "".join(_tile(product, n) for n in numbers), 256, TILE
    else:
        slices = 16 if product.columns <= 1024 else 32 if product.columns <= 2048 else 64
        text, threads = (
            "".join(_stream(adapter, product, n, at_once, slices) for n in numbers),
            4 * slices,
        )
        text, width = (
            text + reduction(adapter, threads, "across", "a + b", type="vec4f", apart=4),
            _STREAMED,
        )
    edges = [0, *accumulate(groups(height, width) for height, _ in product.sections)]
    body = f"let matrix = matrix_of(group, {at_once}); if matrix < 0 {{ return; }}"
    for n in numbers:
        call = f"section_{n}(group, matrix, (group.x - {edges[n]}) * {width});"
        body += f"else if group.x < {edges[n + 1]} {{ {call} }}"
    return text + entry(adapter, threads, body), edges[-1]


def at_once_for(rows: int) -> int:
    return 1 if rows == 1 else 4 if rows <= FEW_ROWS else TILE


def multiply(shader: Shader, product: Product, batches: Callable[[Shape], Sequence[int]]) -> Job:
    """`batches` gives the rows that a workgroup takes at once, and the grid's other two sizes."""
    flag = shader.bind(shader.builder.overflow, "u32", writes=True)
    shader.add(
        "var<private> sum_0: f32; var<private> sum_1: f32; fn overflowed() { $flag[0] = 1u; }",
        flag=flag,
    )

    def plan(shape: Shape) -> tuple[str, Grid]:
        at_once, y, z = batches(shape)
        main, x = _main(
            product, shader.builder.adapter, at_once, shape.in_halves and at_once == TILE
        )
        return main, (x, y, z)

    return Job(shader, plan)
