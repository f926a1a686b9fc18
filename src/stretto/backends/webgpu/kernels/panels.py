"""Reading weights, which lie on the device exactly as in the CPU's panels.

Neighbouring threads take neighbouring rows, four each, so their loads coalesce.
"""

from collections.abc import Sequence

from stretto.backends.gpu.arrays import Weights
from stretto.backends.layout.panels import PANEL, QUADS, FloatPanels, IntegerPanels, panels_for
from stretto.backends.webgpu.kernels.functions import table_look_up
from stretto.backends.webgpu.shader import Shader, wgsl
from stretto.formats.blocks import EACH_BYTE, FloatKind
from stretto.formats.model_file import Stack

_VECTOR = 16  # bytes


def _halves(w: str, at: str, kind: FloatKind) -> str:
    """Of 32 at that place, the four of rows `r`."""
    pair = f"select({w}[{at} + r / 2].xy, {w}[{at} + r / 2].zw, r % 2 == 1)"
    if kind == "bf16":
        return f"bitcast<vec4f>(({pair}.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xFFFF0000u))"
    return f"vec4f(unpack2x16float({pair}.x), unpack2x16float({pair}.y))"


def _floats(name: str, w: str, layout: FloatPanels, columns: int) -> str:
    kind, size = layout.format.kind, layout.panel_bytes(1) // _VECTOR
    load = f"bitcast<vec4f>({w}[at + r])" if kind == "f32" else _halves(w, "at", kind)
    return f"""
fn {name}_column(panel: i32, column: i32, r: i32) -> vec4f {{
    if column >= {columns} {{ return vec4f(); }}
    let at = panel + column * {size};
    return {load};
}}
fn {name}_block(panel: i32, part: i32, quad: i32, r: i32) -> mat4x4f {{
    let first = 32 * part + 4 * quad;
    return mat4x4f({", ".join(f"{name}_column(panel, first + {n}, r)" for n in range(4))});
}}
"""


_INTEGERS = """
fn ${name}_levels(codes: vec4u) -> vec4f { return $levels; }
fn ${name}_block(panel: i32, part: i32, quad: i32, r: i32) -> mat4x4f {
    let block = panel + part / $parts * $block_size;
    let words = block + $header_size + part % $parts * $bits * 8 + r;
    let group = (part % $parts * 32 + 4 * quad) / $group;
    let smalls = block + $smalls_at + group * $smalls_size + r / 4;
    let codes = $codes;
    let scale = $scale;
    let minimum = $minimum;
    return mat4x4f($columns);
}
"""


def _by_quad(numbers: Sequence[int]) -> str:
    """One of eight numbers below 16, without a branch."""
    packed = sum(number << 4 * quad for quad, number in enumerate(numbers))
    return f"{numbers[0]}u" if len(set(numbers)) == 1 else f"(({packed}u >> u32(4 * quad)) & 15u)"


def _codes(w: str, layout: IntegerPanels) -> str:
    """A quad with fewer pieces than another repeats its last."""
    quads, terms = [layout.pieces(quad) for quad in range(QUADS)], []
    for n in range(max(map(len, quads))):
        nth = (pieces[min(n, len(pieces) - 1)] for pieces in quads)
        word, shift, low, width = map(_by_quad, zip(*nth, strict=True))
        terms.append(
            f"((({w}[words + i32({word}) * 8] >> vec4u({shift}))"
            f" & vec4u(((1u << {width}) - 1u) * {EACH_BYTE}u)) << vec4u({low}))"
        )
    return " | ".join(terms)


def _integers(name: str, w: str, layout: IntegerPanels) -> str:
    format = layout.format
    scale = f"{_halves(w, 'block', format.scale_kind)} * {float(format.factor)}"
    minimum = _halves(w, "block + 4", "f16") if format.has_minimum else "vec4f()"
    if format.subscale_bits == 4:
        scale += f" * vec4f(bytes_of({w}[smalls][r % 4]) & vec4u(15u))"
        minimum += f" * vec4f(bytes_of({w}[smalls][r % 4]) >> vec4u(4u))"
    elif format.subscale_bits:
        scale += f" * signed_bytes(bytes_of({w}[smalls][r % 4]))"
        minimum += f" * signed_bytes(bytes_of({w}[smalls + 2][r % 4]))" * format.has_minimum
    if format.table:
        levels = table_look_up(format.table)
    elif layout.is_signed:
        levels = "signed_bytes(codes)"
    else:
        levels = f"vec4f(codes & vec4u(255u)) - {float(format.zero)}"
    return wgsl(
        _INTEGERS,
        name=name,
        levels=levels,
        parts=layout.subblocks,
        block_size=layout.block_bytes // _VECTOR,
        header_size=layout.header_bytes // _VECTOR,
        smalls_at=2 * layout.factor_count * PANEL // _VECTOR,
        smalls_size=layout.bytes_per_group * PANEL // _VECTOR,
        bits=format.bits,
        group=format.group,
        codes=_codes(w, layout),
        scale=scale,
        minimum=minimum,
        columns=", ".join(
            f"{name}_levels(codes >> vec4u({n}u)) * scale + minimum" for n in (0, 8, 16, 24)
        ),
    )


def read_weights(shader: Shader, name: str, weights: Weights, array: str) -> None:
    """Defines `name(matrix, row, part, quad)`: four rows, by the four columns of a part's quad."""
    matrix = weights.source[0] if isinstance(weights.source, Stack) else weights.source
    layout = panels_for(matrix.format, shader.builder.target)
    shader.add(
        """$block
fn $name(matrix: i32, row: i32, part: i32, quad: i32) -> mat4x4f {
    return ${name}_block(matrix * $matrix_size + row / 32 * $panel_size, part, quad, row % 32 / 4);
}
""",
        block=_floats(name, array, layout, matrix.columns)
        if isinstance(layout, FloatPanels)
        else _integers(name, array, layout),
        name=name,
        matrix_size=weights.size // weights.count // _VECTOR
        if isinstance(weights.source, Stack)
        else 0,
        panel_size=layout.panel_bytes(matrix.columns) // _VECTOR,
    )
