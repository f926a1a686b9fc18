"""Reading and dequantising weights, which lie on the device exactly as in the CPU's panels.

A panel has 32 rows of a matrix (layout/panels.py), and is read as vectors of 16 bytes. Each thread
takes four of its rows, a `row_quad`. Neighbouring threads take neighbouring rows, so their loads
coalesce. Columns come in sub-blocks of 32, each of eight quads.
"""

from collections.abc import Sequence

from stretto.backends.gpu.arrays import Weights
from stretto.backends.layout.panels import PANEL, QUADS, FloatPanels, IntegerPanels, panels_for
from stretto.backends.webgpu.kernels.functions import table_look_up
from stretto.backends.webgpu.kernels.templates import wgsl
from stretto.backends.webgpu.shader import Shader
from stretto.formats.blocks import EACH_BYTE, SUBSCALE_BIAS, SUBSCALE_SHIFT, FloatKind
from stretto.formats.model_file import Stack

_VECTOR_BYTES = 16

_READ_WEIGHTS = """
$read_block
fn $name(matrix: i32, row: i32, subblock: i32, quad: i32) -> mat4x4f {
    return ${name}_block(
        matrix * $matrix_size + row / 32 * $panel_size, subblock, quad, row % 32 / 4
    );
}
"""
_FLOAT_BLOCK = """
fn ${name}_column(panel_at: i32, column: i32, row_quad: i32) -> vec4f {
    if column >= $columns { return vec4f(); }
    let column_at = panel_at + column * $column_size;
    return $load;
}
fn ${name}_block(panel_at: i32, subblock: i32, quad: i32, row_quad: i32) -> mat4x4f {
    let first_column = 32 * subblock + 4 * quad;
    return mat4x4f($four_columns);
}
"""
# Each component of `codes` belongs to one row, and has the codes of four columns in its bytes.
_INTEGER_BLOCK = """
fn ${name}_levels(codes: vec4u) -> vec4f { return $levels; }
fn ${name}_block(panel_at: i32, subblock: i32, quad: i32, row_quad: i32) -> mat4x4f {
    let block_at = panel_at + subblock / $subblocks * $block_size;
    let codes_at = block_at + $header_size + subblock % $subblocks * $bits * 8 + row_quad;
    let scale_group = (subblock % $subblocks * 32 + 4 * quad) / $group_length;
    let subscales_at = block_at + $subscales_offset + scale_group * $subscales_size + row_quad / 4;
    let codes = $codes;
    let scale = $scale;
    let minimum = $minimum;
    return mat4x4f($four_columns);
}
"""


def define_weight_reader(shader: Shader, name: str, weights: Weights, array: str) -> None:
    """Define `NAME(matrix, row, subblock, quad)`: four rows by four columns of weights, as f32."""
    if isinstance(weights.source, Stack):
        matrix = weights.source[0]
        matrix_bytes = weights.size // weights.count
    else:
        matrix = weights.source
        matrix_bytes = 0
    layout = panels_for(matrix.format, shader.builder.target)
    if isinstance(layout, FloatPanels):
        read_block = _float_block(name, array, layout, matrix.columns)
    else:
        read_block = _integer_block(name, array, layout)
    shader.add(
        _READ_WEIGHTS,
        read_block=read_block,
        name=name,
        matrix_size=matrix_bytes // _VECTOR_BYTES,
        panel_size=layout.panel_bytes(matrix.columns) // _VECTOR_BYTES,
    )


def _load_floats(array: str, at: str, kind: FloatKind) -> str:
    """An expression for the thread's four of the 32 floats that begin at vector `at`."""
    if kind == "f32":
        return f"bitcast<vec4f>({array}[{at} + row_quad])"
    vector = f"{array}[{at} + row_quad / 2]"
    words = f"select({vector}.xy, {vector}.zw, row_quad % 2 == 1)"
    if kind == "bf16":
        return f"bitcast<vec4f>(({words}.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xFFFF0000u))"
    return f"vec4f(unpack2x16float({words}.x), unpack2x16float({words}.y))"


def _float_block(name: str, array: str, layout: FloatPanels, columns: int) -> str:
    load = _load_floats(array, "column_at", layout.format.kind)
    four_columns = (f"{name}_column(panel_at, first_column + {n}, row_quad)" for n in range(4))
    return wgsl(
        _FLOAT_BLOCK,
        name=name,
        columns=columns,
        column_size=layout.panel_bytes(1) // _VECTOR_BYTES,
        load=load,
        four_columns=", ".join(four_columns),
    )


def _select_by_quad(numbers: Sequence[int]) -> str:
    """An expression for `numbers[quad]` without a branch. There are eight, each below 16."""
    if len(set(numbers)) == 1:
        return f"{numbers[0]}u"
    nibbles = sum(number << 4 * quad for quad, number in enumerate(numbers))
    return f"(({nibbles}u >> u32(4 * quad)) & 15u)"


def _load_codes(array: str, layout: IntegerPanels) -> str:
    """An expression that gathers a quad's codes from their pieces.

    A quad with fewer pieces than another repeats its last one, which changes nothing.
    """
    pieces_by_quad = [layout.pieces(quad) for quad in range(QUADS)]
    terms = []
    for index in range(max(map(len, pieces_by_quad))):
        pieces = [own[min(index, len(own) - 1)] for own in pieces_by_quad]
        word = _select_by_quad([piece.word for piece in pieces])
        shift = _select_by_quad([piece.shift for piece in pieces])
        low = _select_by_quad([piece.low for piece in pieces])
        width = _select_by_quad([piece.width for piece in pieces])
        shifted = f"({array}[codes_at + i32({word}) * 8] >> vec4u({shift}))"
        mask = f"vec4u(((1u << {width}) - 1u) * {EACH_BYTE}u)"
        terms.append(f"(({shifted} & {mask}) << vec4u({low}))")
    return " | ".join(terms)


def _scale_and_minimum(array: str, layout: IntegerPanels) -> tuple[str, str]:
    """Expressions for the four rows' scales and minimums, with their group's subscales applied."""
    format = layout.format
    scale = f"{_load_floats(array, 'block_at', format.scale_kind)} * {float(format.factor)}"
    minimum = _load_floats(array, "block_at + 4", "f16") if format.has_minimum else "vec4f()"
    subscales = f"bytes_of({array}[subscales_at][row_quad % 4])"
    if format.has_float_subscales:
        bits = f"({subscales} + vec4u({SUBSCALE_BIAS}u)) << vec4u({SUBSCALE_SHIFT}u)"
        scale += f" * bitcast<vec4f>({bits})"
    elif format.subscale_bits == 4:  # A subscale and a subminimum share a byte.
        scale += f" * vec4f({subscales} & vec4u(15u))"
        minimum += f" * vec4f({subscales} >> vec4u(4u))"
    elif format.subscale_bits:
        scale += f" * signed_bytes({subscales})"
        if format.has_minimum:
            minimum += f" * signed_bytes(bytes_of({array}[subscales_at + 2][row_quad % 4]))"
    return scale, minimum


def _integer_block(name: str, array: str, layout: IntegerPanels) -> str:
    format = layout.format
    if format.table:
        levels = table_look_up(format.table)
    elif layout.is_signed:
        levels = "signed_bytes(codes)"
    else:
        levels = f"vec4f(codes & vec4u(255u)) - {float(format.zero)}"
    scale, minimum = _scale_and_minimum(array, layout)
    four_columns = (
        f"{name}_levels(codes >> vec4u({shift}u)) * scale + minimum" for shift in (0, 8, 16, 24)
    )
    return wgsl(
        _INTEGER_BLOCK,
        name=name,
        levels=levels,
        subblocks=layout.subblocks,
        block_size=layout.block_bytes // _VECTOR_BYTES,
        header_size=layout.header_bytes // _VECTOR_BYTES,
        subscales_offset=layout.factor_bytes * PANEL // _VECTOR_BYTES,
        subscales_size=layout.bytes_per_group * PANEL // _VECTOR_BYTES,
        bits=format.bits,
        group_length=format.group,
        codes=_load_codes(array, layout),
        scale=scale,
        minimum=minimum,
        four_columns=", ".join(four_columns),
    )
