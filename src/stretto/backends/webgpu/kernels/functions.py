"""What every shader may call: the step's table, `graph.functions`, and sums over a workgroup."""

from stretto.backends.gpu.tables import LOWEST
from stretto.backends.webgpu.adapters import Adapter
from stretto.graph.functions import CLAMP, CLAMPED_SLOPE, GELU_CUBIC, GELU_SLOPE, LEAST_SQUARE

PRELUDE = f"""
const LOWEST = {LOWEST}f;
var<private> t: i32;  // this thread's number in its workgroup
var<private> lanes: i32;  // of a subgroup
var<private> mean: f32;
var<private> factor: f32;

fn word(at: i32) -> i32 {{ return b0[at]; }}
fn float(at: i32) -> f32 {{ return bitcast<f32>(b0[at]); }}
fn of_row(row: i32, field: i32) -> i32 {{ return b0[b0[HEADER_ROWS_AT] + row * ROW_SIZE + field]; }}
fn wanted_row(number: i32) -> i32 {{ return b0[b0[HEADER_WANTED_AT] + number]; }}
fn bytes_of(word: u32) -> vec4u {{
    return (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u);
}}
fn signed_bytes(low: vec4u) -> vec4f {{
    return vec4f(bitcast<vec4i>(low << vec4u(24u)) >> vec4u(24u));
}}
// A compiler may assume that floats are finite, but not that bits are.
fn is_finite(x: f32) -> bool {{ return (bitcast<u32>(x) & 0x7F800000u) != 0x7F800000u; }}

fn sigmoid(x: f32) -> f32 {{ return 1.0 / (1.0 + exp(min(-x, 80.0))); }}
fn silu(x: f32) -> f32 {{ return x * sigmoid(x); }}
fn gelu(x: f32) -> f32 {{ return x * sigmoid({2 * GELU_SLOPE} * (x + {GELU_CUBIC} * x * x * x)); }}
fn relu2(x: f32) -> f32 {{ return select(x * x, 0.0, x < 0.0); }}
fn softplus(x: f32) -> f32 {{
    let e = exp(-abs(x));  // Near 0, adding 1 would round most of it away.
    let series = e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e * (0.25 - e * 0.2))));
    return max(x, 0.0) + select(log(1.0 + e), series, e < 0.06);
}}
fn signed_root(x: f32) -> f32 {{ return sign(x) * sqrt(max(abs(x), {LEAST_SQUARE})); }}
fn clamped_swiglu(x: f32, up: f32) -> f32 {{
    let gate = min(x, {CLAMP});
    return gate * sigmoid({CLAMPED_SLOPE} * gate) * (clamp(up, -{CLAMP}, {CLAMP}) + 1.0);
}}
"""

FUNCTIONS = {
    "add": "({0} + {1})",
    "multiply": "({0} * {1})",
    "minimum": "min({0}, {1})",
    "clip": "clamp({0}, -{1}, {1})",
    "root_softplus": "sqrt(softplus({0}))",
    "signed_root": "signed_root({0})",
    "tanh": "(2.0 * sigmoid(2.0 * {0}) - 1.0)",
    "swiglu": "(silu({0}) * {1})",
    "geglu": "(gelu({0}) * {1})",
    "clamped_swiglu": "clamped_swiglu({0}, {1})",
    **{name: f"{name}({{0}})" for name in ("exp", "sigmoid", "softplus", "silu", "gelu", "relu2")},
}


def _has_subgroups(adapter: Adapter) -> bool:
    return bool(adapter.features & {"subgroup", "subgroups"})


def entry(adapter: Adapter, threads: int, body: str) -> str:
    """The entry point. `group` is the workgroup's place in the grid.

    Shared memory starts with any contents.
    """
    size = ", @builtin(subgroup_size) size: u32" if _has_subgroups(adapter) else ""
    return f"""
@compute @workgroup_size({threads})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) index: u32{size}) {{
    let group = vec3i(id);
    t = i32(index);
    lanes = {f"min(i32(size), {threads})" if size else 1};
    {{ {body} }}
}}
"""


def repeated(adapter: Adapter, name: str, count: int, body: str) -> str:
    """Unrolled, so that a compiler folds the index; but Mesa's software one would take minutes."""
    if adapter.kind == "software":
        return f"for (var {name} = 0; {name} < {count}; {name}++) {{ {body} }}"
    return "".join(f"{{ let {name} = {n}; {body} }}\n" for n in range(count))


def reduction(
    adapter: Adapter, threads: int, name: str, combine: str, *, type: str = "f32", apart: int = 1
) -> str:
    """A function that all threads call together. It combines those that lie `apart` from another.

    First each subgroup exchanges registers, and then the subgroups meet in shared memory.
    """
    shuffles = f"""for (var step = {apart}; step < lanes; step *= 2) {{
        let b = subgroupShuffleXor(a, u32(step));
        a = {combine};
    }}"""
    return f"""
var<workgroup> {name}_parts: array<{type}, {threads}>;
fn {name}(own: {type}) -> {type} {{
    var a = own;
    {shuffles if _has_subgroups(adapter) else ""}
    {name}_parts[t] = a;
    workgroupBarrier();
    a = {name}_parts[t % {apart}];
    let stride = max(lanes, {apart});
    for (var i = t % {apart} + stride; i < {threads}; i += stride) {{
        let b = {name}_parts[i];
        a = {combine};
    }}
    workgroupBarrier();
    return a;
}}
"""


def reductions(adapter: Adapter, threads: int) -> str:
    """`total`, `highest`, and `best`: of (score, number), the highest with the lowest number."""
    better = "select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y))"
    return (
        reduction(adapter, threads, "total", "a + b")
        + reduction(adapter, threads, "highest", "max(a, b)")
        + reduction(adapter, threads, "best", better, type="vec2f")
    )


def table_look_up(levels: tuple[int, ...]) -> str:
    """An expression of `codes`, a vec4u. The table of up to 16 signed bytes stays in registers."""
    data = bytes(level % 256 for level in levels).ljust(16, b"\0")
    choices = [f"vec4u({int.from_bytes(data[at : at + 4], 'little')}u)" for at in range(0, 16, 4)]
    for bit in (4, 8):
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [f"select({a}, {b}, (codes & vec4u({bit}u)) != vec4u())" for a, b in pairs]
    return f"signed_bytes({choices[0]} >> (codes & vec4u(3u)) * 8u)"
