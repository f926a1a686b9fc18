"""WGSL that every shader may use: the step's table, activation functions, and reductions."""

from stretto.backends.webgpu.adapters import Adapter
from stretto.graph.functions import (
    CLAMP,
    CLAMPED_SLOPE,
    ERFC_POLYNOMIAL,
    ERFC_SLOPE,
    GELU_CUBIC,
    GELU_SLOPE,
    LEAST_SQUARE,
)
from stretto.graph.step import PAGE

PRELUDE = f"""
const PAGE = {PAGE};
const LOWEST = -3e+38f;  // stands for minus infinity, which WGSL lacks
const MASKED = -1e30;  // a score that never wins, and from which others can still be subtracted
const MIN_EXPONENT = -100.0;  // The exponential of anything lower is as good as 0.
const F16_MAX = 65504.0;

var<private> t: i32;  // this thread's index in its workgroup
var<private> subgroup_lanes: i32;
// What a norm or a softmax subtracts from each value, and what it then multiplies by.
var<private> mean: f32;
var<private> factor: f32;

// Binding 0 is the step's table. These functions read it.
fn word(at: i32) -> i32 {{ return b0[at]; }}
fn float(at: i32) -> f32 {{ return bitcast<f32>(b0[at]); }}
fn row_field(row: i32, field: i32) -> i32 {{
    return b0[b0[HEADER_ROWS_AT] + row * ROW_SIZE + field];
}}
// The step's row that has that index among the rows with logits.
fn logits_row(index: i32) -> i32 {{ return b0[b0[HEADER_LOGITS_ROWS_AT] + index]; }}

fn bytes_of(bits: u32) -> vec4u {{
    return (vec4u(bits) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u);
}}
// The lowest byte of each component, as a signed number.
fn signed_bytes(bits: vec4u) -> vec4f {{
    return vec4f(bitcast<vec4i>(bits << vec4u(24u)) >> vec4u(24u));
}}
// It tests the exponent's bits, because a compiler may assume that floats are finite.
fn is_finite(x: f32) -> bool {{ return (bitcast<u32>(x) & 0x7F800000u) != 0x7F800000u; }}

fn sigmoid(x: f32) -> f32 {{ return 1.0 / (1.0 + exp(min(-x, 80.0))); }}
fn silu(x: f32) -> f32 {{ return x * sigmoid(x); }}
fn gelu(x: f32) -> f32 {{ return x * sigmoid({2 * GELU_SLOPE} * (x + {GELU_CUBIC} * x * x * x)); }}
fn gelu_erf(x: f32) -> f32 {{
    let t = 1.0 / (1.0 + {ERFC_SLOPE * 0.5**0.5} * abs(x));
    let series = dot(vec4f{ERFC_POLYNOMIAL[1:]}, vec4f(t, t * t, t * t * t, t * t * t * t));
    return max(x, 0.0) - abs(x) * 0.5 * t * ({ERFC_POLYNOMIAL[0]} + series) * exp(-0.5 * x * x);
}}
fn relu2(x: f32) -> f32 {{ return select(x * x, 0.0, x < 0.0); }}
fn softplus(x: f32) -> f32 {{
    let e = exp(-abs(x));
    // WGSL has no log1p. For a small e, adding 1 would round most of it away.
    let series = e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e * (0.25 - e * 0.2))));
    return max(x, 0.0) + select(log(1.0 + e), series, e < 0.06);
}}
fn signed_root(x: f32) -> f32 {{ return sign(x) * sqrt(max(abs(x), {LEAST_SQUARE})); }}
fn clamped_swiglu(x: f32, up: f32) -> f32 {{
    let gate = min(x, {CLAMP});
    return gate * sigmoid({CLAMPED_SLOPE} * gate) * (clamp(up, -{CLAMP}, {CLAMP}) + 1.0);
}}
"""

# The expression for each function in graph/functions.py, with {0} and {1} for its operands.
FUNCTIONS = {
    "add": "({0} + {1})",
    "multiply": "({0} * {1})",
    "divide": "({0} / {1})",
    "minimum": "min({0}, {1})",
    "maximum": "max({0}, {1})",
    "clip": "clamp({0}, -{1}, {1})",
    "exp": "exp({0})",
    "sigmoid": "sigmoid({0})",
    "softplus": "softplus({0})",
    "root_softplus": "sqrt(softplus({0}))",
    "signed_root": "signed_root({0})",
    "tanh": "(2.0 * sigmoid(2.0 * {0}) - 1.0)",
    "silu": "silu({0})",
    "gelu": "gelu({0})",
    "gelu_erf": "gelu_erf({0})",
    "relu2": "relu2({0})",
    "swiglu": "(silu({0}) * {1})",
    "geglu": "(gelu({0}) * {1})",
    "geglu_erf": "(gelu_erf({0}) * {1})",
    "clamped_swiglu": "clamped_swiglu({0}, {1})",
}


def _has_subgroups(adapter: Adapter) -> bool:
    return bool(adapter.features & {"subgroup", "subgroups"})


def entry(adapter: Adapter, threads: int, body: str) -> str:
    """The entry point for workgroups of `threads` threads. It defines `THREADS`, `t` and `group`.

    Workgroup memory is not cleared, so it starts with any contents.
    """
    parameters = "@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) index: u32"
    lanes = "1"
    if _has_subgroups(adapter):
        parameters += ", @builtin(subgroup_size) size: u32"
        lanes = "min(i32(size), THREADS)"
    return f"""
const THREADS = {threads};
@compute @workgroup_size({threads})
fn main({parameters}) {{
    let group = vec3i(id);
    t = i32(index);
    subgroup_lanes = {lanes};
    {{ {body} }}
}}
"""


def repeated(adapter: Adapter, index: str, count: int, body: str) -> str:
    """Statements that run `body` for each value of `index` below `count`.

    They are unrolled, so that the compiler folds the index. Mesa's software driver gets a loop,
    because it would take minutes to compile the unrolled form.
    """
    if adapter.kind == "software":
        return f"for (var {index} = 0; {index} < {count}; {index}++) {{ {body} }}"
    return "".join(f"{{ let {index} = {value}; {body} }}\n" for value in range(count))


def reduction(
    adapter: Adapter, threads: int, name: str, combine: str, *, type: str = "f32", stride: int = 1
) -> str:
    """Define `name(x)`, which all threads of a workgroup call together to combine their values.

    `combine` is an expression of `a` and `b`. With a stride, only threads whose indices differ by a
    multiple of it are combined. First each subgroup shuffles registers, and then the subgroups meet
    in workgroup memory.
    """
    shuffles = ""
    if _has_subgroups(adapter):
        shuffles = f"""for (var distance = {stride}; distance < subgroup_lanes; distance *= 2) {{
        let b = subgroupShuffleXor(a, u32(distance));
        a = {combine};
    }}"""
    return f"""
var<workgroup> {name}_parts: array<{type}, {threads}>;
fn {name}(x: {type}) -> {type} {{
    var a = x;
    {shuffles}
    {name}_parts[t] = a;
    workgroupBarrier();
    a = {name}_parts[t % {stride}];
    let distance = max(subgroup_lanes, {stride});
    for (var i = t % {stride} + distance; i < {threads}; i += distance) {{
        let b = {name}_parts[i];
        a = {combine};
    }}
    workgroupBarrier();
    return a;
}}
"""


def reductions(adapter: Adapter, threads: int) -> str:
    """Define `reduce_sum`, `reduce_max` and `reduce_argmax` over a workgroup.

    The last takes vec2f(score, index). Of equal scores, the one with the lowest index wins.
    """
    better = "select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y))"
    return (
        reduction(adapter, threads, "reduce_sum", "a + b")
        + reduction(adapter, threads, "reduce_max", "max(a, b)")
        + reduction(adapter, threads, "reduce_argmax", better, type="vec2f")
    )


def table_look_up(levels: tuple[int, ...]) -> str:
    """An expression for the levels of `codes`, a vec4u, in a table of up to 16 signed bytes.

    The table stays in four registers. A code's upper two bits pick one, and its lower two a byte.
    """
    data = bytes(level % 256 for level in levels).ljust(16, b"\0")
    choices = [f"vec4u({int.from_bytes(data[at : at + 4], 'little')}u)" for at in range(0, 16, 4)]
    for bit in (4, 8):
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [f"select({a}, {b}, (codes & vec4u({bit}u)) != vec4u())" for a, b in pairs]
    return f"signed_bytes({choices[0]} >> (codes & vec4u(3u)) * 8u)"
