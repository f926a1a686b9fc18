"""Matmul in two forms: one that streams the weights for a few rows, and a tiled one for many.

Rows are tokens, and outputs are the rows of a weight matrix. One dispatch may compute several
sections, such as queries, keys and values, from one input. A section may have two matrices, such as
gate and up, whose sums are combined.

The calling shader defines the functions that say which rows meet which matrix, and what becomes of
the sums. `batch` is the number of rows that a workgroup takes.

    matrix_of(group, batch) -> i32             negative for a workgroup with nothing to do
    row_of(group, batch, i) -> i32             negative beyond the workgroup's last row
    input(matrix, row, quad) -> vec4f          see `define_input`
    w_N_M(matrix, row, subblock, quad)         matrix M of section N; see panels.py
    emit_N(matrix, row, output)                stores section N's result, from `sum_0` and `sum_1`
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from stretto.backends.gpu.arrays import Array, padded
from stretto.backends.gpu.driver import Grid
from stretto.backends.gpu.tables import FEW_ROWS, Shape
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.kernels.functions import entry, reduction, repeated
from stretto.backends.webgpu.kernels.templates import ceil_div, each, wgsl
from stretto.backends.webgpu.shader import Job, Shader

TILE = 64  # A workgroup of the tiled form computes so many outputs of so many rows.
_TILE_THREADS = 256
_STREAM_OUTPUTS = 16  # of a workgroup of the streaming form
_STREAM_ROWS = 4  # that share one pass over the weights, since their sums fill a vec4
_SUBBLOCK = 32  # columns


class SectionShape(NamedTuple):
    """The size of one of a matmul's independent results."""

    outputs: int
    matrices: int


@dataclass(frozen=True)
class Matmul:
    """All that the entry point of a matmul depends on."""

    columns: int
    sections: tuple[SectionShape, ...]
    # That of a fused RMS norm of the input. The shader then defines `norm_weight(quad)` too.
    epsilon: float | None = None

    @property
    def subblocks(self) -> int:
        return ceil_div(self.columns, _SUBBLOCK)


class Batches(NamedTuple):
    """How a step's rows are spread over the grid, whose x axis spans the outputs."""

    rows: int  # of one workgroup
    grid_y: int
    grid_z: int = 1


def batch_rows(step_rows: int) -> int:
    """How many of a step's rows one workgroup takes, which also chooses the form."""
    if step_rows == 1:
        return 1
    return _STREAM_ROWS if step_rows <= FEW_ROWS else TILE


def define_input(
    shader: Shader, x: Array, width: int, columns: int, row: str = "row", first: str = "0"
) -> None:
    """Define `input` as `columns` values of that row of `x`, from its column `first` on."""
    at = f"({row}) * {padded(width)} + {first}"
    if columns % _SUBBLOCK == 0:
        body = f"return {shader.bind(x, 'vec4f')}[({at}) / 4 + quad];"
    else:  # What lies behind a row may be anything, so it is masked.
        value = f"{shader.bind(x)}[{at} + 4 * quad + @]"
        components = each(f"select(0.0, {value}, 4 * quad + @ < {columns}),", 4)
        body = f"return vec4f({components});"
    shader.add("fn input(matrix: i32, row: i32, quad: i32) -> vec4f { $body }\n", body=body)


# Four neighbouring threads have four outputs each, and are one slice. The slices share out the
# columns, and `sum_slices` adds up their sums. The first 16 threads then emit one output each.
_STREAM = """
fn section_$section(group: vec3i, matrix: i32, first_output: i32) {
    let output = first_output + t % 4 * 4;
    each($rows) let row_@ = row_of(group, $rows, @);
    each($rows, $matrices) var sums_@_# = vec4f();
    var squares = vec4f();
    for (var subblock = t / 4; subblock < $subblocks; subblock += $slices) { $multiply_subblock }
    let norm_scales = $norm_scales;
    each($rows, $matrices) let sum_@_# = sum_slices(sums_@_#)[t / 4 % 4] * norm_scales[@];
    if t >= 16 || output + t / 4 >= $outputs { return; }
    each($rows) if row_@ >= 0 { $set_sums emit_$section(matrix, row_@, output + t / 4); }
}
"""
_STREAM_QUAD = """
    each($matrices) let weights_@ = w_${section}_@(matrix, output, subblock, quad);
    each($rows) let x_@ = input(matrix, max(row_@, 0), 8 * subblock + quad);
    each($rows) squares[@] += dot(x_@, x_@);
    each($rows, $matrices) sums_@_# += weights_# * (x_@ $times_norm);
"""


def _slices(matmul: Matmul) -> int:
    """The slices of a streaming workgroup: about one for every two sub-blocks, from 16 to 64."""
    if matmul.columns <= 1024:
        return 16
    return 32 if matmul.columns <= 2048 else 64


def _streamed_section(adapter: Adapter, matmul: Matmul, section: int, rows: int) -> str:
    outputs, matrices = matmul.sections[section]
    if matmul.epsilon is None:
        times_norm = ""
        norm_scales = "vec4f(1.0)"
    else:
        times_norm = "* norm_weight(8 * subblock + quad)"
        norm_scales = f"inverseSqrt(sum_slices(squares) / {matmul.columns} + {matmul.epsilon})"
    sizes = {"section": section, "rows": rows, "matrices": matrices}
    multiply_quad = wgsl(_STREAM_QUAD, times_norm=times_norm, **sizes)
    return wgsl(
        _STREAM,
        subblocks=matmul.subblocks,
        slices=_slices(matmul),
        multiply_subblock=repeated(adapter, "quad", _SUBBLOCK // 4, multiply_quad),
        norm_scales=norm_scales,
        outputs=outputs,
        set_sums="".join(f"sum_{matrix} = sum_@_{matrix};" for matrix in range(matrices)),
        **sizes,
    )


_TILE_MEMORY = """
const TILE = $tile;
// One sub-block of the inputs, as [row][quad]. The ninth quad is a gap against bank conflicts.
var<workgroup> x_tile: array<vec4<$type>, TILE * 9>;
// One sub-block of the weights, as [matrix][column][quad of outputs].
var<workgroup> w_tile: array<vec4<$type>, $matrices * 32 * 16>;
var<workgroup> squares: array<f32, THREADS>;
fn narrowed(x: vec4f) -> vec4<$type> { $check_range return vec4<$type>(x); }
"""
# 0x477FE000 is the largest f16, as the bits of an f32.
_CHECK_F16_RANGE = (
    "if any((bitcast<vec4u>(x) & vec4u(0x7FFFFFFFu)) > vec4u(0x477FE000u)) { overflowed(); }"
)
# For each sub-block, a thread loads a quarter of one row's inputs, and perhaps four by four
# weights. It then adds to the sums of its own four rows by four outputs.
_TILED = """
fn section_$section(group: vec3i, matrix: i32, first_output: i32) {
    let loaded_row = row_of(group, TILE, t / 4);
    let output = first_output + t % 16 * 4;
    // A tile is seldom full, and a thread that has no rows multiplies nothing.
    let quads = select(0, 8, row_of(group, TILE, t / 16 * 4) >= 0);
    var norm_scale = 1.0;
    $find_norm_scale
    each(4, $matrices) var sums_@_# = vec4f();
    for (var subblock = 0; subblock < $subblocks; subblock++) {
        for (var quad = t % 4; quad < 8; quad += 4) {
            var x = vec4f();
            if loaded_row >= 0 { x = input(matrix, loaded_row, 8 * subblock + quad) $times_norm; }
            x_tile[t / 4 * 9 + quad] = narrowed(x);
        }
        if t / 128 < $matrices {  // Each half of the threads loads one matrix.
            var w = mat4x4f();
            if output < $outputs {
                $load_weights
            }
            each(4) w_tile[(t / 16 * 4 + @) * 16 + t % 16] = narrowed(w[@]);
        }
        workgroupBarrier();
        for (var quad = 0; quad < quads; quad++) {
            each($matrices, 4) let w_@# = vec4f(w_tile[(32 * @ + 4 * quad + #) * 16 + t % 16]);
            each(4) let x_@ = vec4f(x_tile[(t / 16 * 4 + @) * 9 + quad]);
            each(4, $matrices) sums_@_# += mat4x4f(w_#0, w_#1, w_#2, w_#3) * x_@;
        }
        workgroupBarrier();
    }
    each($matrices) var results_@ = mat4x4f(sums_0_@, sums_1_@, sums_2_@, sums_3_@);
    for (var i = 0; i < 16; i++) {
        let row = row_of(group, TILE, t / 16 * 4 + i / 4);
        let column = output + i % 4;
        each($matrices) sum_@ = results_@[i / 4][i % 4];
        if row >= 0 && column < $outputs { emit_$section(matrix, row, column); }
    }
}
"""
# The four threads that load a row each sum a quarter of its squares.
_TILE_NORM = """
    var own_squares = 0.0;
    for (var quad = t % 4; quad < 8 * $subblocks; quad += 4) {
        let x = input(matrix, max(loaded_row, 0), quad);
        own_squares += dot(x, x);
    }
    squares[t] = own_squares;
    workgroupBarrier();
    let at = t / 4 * 4;
    let row_squares = squares[at] + squares[at + 1] + squares[at + 2] + squares[at + 3];
    norm_scale = inverseSqrt(row_squares / $columns + $epsilon);
"""


def _tiled_section(matmul: Matmul, section: int) -> str:
    outputs, matrices = matmul.sections[section]
    find_norm_scale = ""
    times_norm = ""
    if matmul.epsilon is not None:
        find_norm_scale = wgsl(
            _TILE_NORM, subblocks=matmul.subblocks, columns=matmul.columns, epsilon=matmul.epsilon
        )
        times_norm = "* norm_scale * norm_weight(8 * subblock + quad)"
    load = f"if t / 128 == @ {{ w = w_{section}_@(matrix, output, subblock, t / 16 % 8); }}"
    return wgsl(
        _TILED,
        section=section,
        find_norm_scale=find_norm_scale,
        times_norm=times_norm,
        load_weights=each(load, matrices),
        subblocks=matmul.subblocks,
        matrices=matrices,
        outputs=outputs,
    )


@cache
def _entry_point(matmul: Matmul, adapter: Adapter, rows: int, in_f16: bool) -> tuple[str, int]:
    """The WGSL for workgroups of `rows` rows, and how many workgroups span all the outputs."""
    sections = range(len(matmul.sections))
    if rows == TILE:
        threads = _TILE_THREADS
        group_outputs = TILE
        functions = wgsl(
            _TILE_MEMORY,
            tile=TILE,
            type="f16" if in_f16 else "f32",
            matrices=max(section.matrices for section in matmul.sections),
            check_range=_CHECK_F16_RANGE if in_f16 else "",
        )
        functions += "".join(_tiled_section(matmul, section) for section in sections)
    else:
        threads = 4 * _slices(matmul)
        group_outputs = _STREAM_OUTPUTS
        functions = "".join(_streamed_section(adapter, matmul, n, rows) for n in sections)
        functions += reduction(adapter, threads, "sum_slices", "a + b", type="vec4f", stride=4)

    # The sections lie side by side along the grid's x axis.
    body = f"let matrix = matrix_of(group, {rows}); if matrix < 0 {{ return; }}"
    groups = 0
    for index, section in enumerate(matmul.sections):
        call = f"section_{index}(group, matrix, (group.x - {groups}) * {group_outputs});"
        groups += ceil_div(section.outputs, group_outputs)
        body += f"else if group.x < {groups} {{ {call} }}"
    return functions + entry(adapter, threads, body), groups


_SUMS_AND_OVERFLOW = """
var<private> sum_0: f32;
var<private> sum_1: f32;
fn overflowed() { $flag[0] = 1u; }  // The host then runs the step again in f32.
"""


def matmul_job(shader: Shader, matmul: Matmul, batches_for: Callable[[Shape], Batches]) -> Job:
    """The job for a shader that has defined the functions that the module's docstring lists."""
    shader.add(_SUMS_AND_OVERFLOW, flag=shader.bind(shader.builder.overflow, "u32", writes=True))

    def plan(shape: Shape) -> tuple[str, Grid]:
        batches = batches_for(shape)
        in_f16 = shape.in_f16 and batches.rows == TILE
        main, grid_x = _entry_point(matmul, shader.builder.adapter, batches.rows, in_f16)
        return main, (grid_x, batches.grid_y, batches.grid_z)

    return Job(shader, plan)
