"""Recurrent ops. A thread keeps one column of a state in registers while it walks the rows.

The inputs of a tree's rows are saved, and the kept path is replayed from them.
"""

from collections.abc import Mapping

from stretto.backends.gpu.arrays import Stored
from stretto.backends.gpu.tables import STAY
from stretto.backends.webgpu.kernels.functions import entry
from stretto.backends.webgpu.shader import Builder, Job, Shader, each, groups, wgsl
from stretto.graph.recurrent import Convolution, Pooling, Recurrence, Recurrent

# A record is [row of the state][column].
_WALK = """
    let col = 64 * group.x + t;
    if col >= $width { return; }
    $declare
    let walks = word(HEADER_WALKS_AT);
    for (var at = word(walks + group.y); at < word(walks + group.y + 1); at += MOVE_SIZE) {
        let row = word(at + MOVE_ROW);
        var record = word(at + MOVE_BEFORE);
        if record >= 0 { $load }
        $advance
        record = word(at + MOVE_AFTER);
        if record != $stay { $store }
    }
"""


def _height(op: Recurrent) -> int:
    """Of a column, in vectors of four."""
    return 1 + op.overlaps if isinstance(op, Pooling) else groups(op.state_shape[-2], 4)


def record_bytes(op: Recurrent) -> int:
    return 16 * _height(op) * op.width


def _convolve(shader: Shader, op: Convolution, inputs: Mapping[str, str], *, emits: bool) -> str:
    count, text = len(op.taps) - 1, f"let x = {inputs['x']}(row, col);"
    state = [f"s_{n // 4}[{n % 4}]" for n in range(count)]
    if emits:
        taps = shader.constant(op.taps)
        terms = (f"{taps}[{n * op.width} + col] * {x}" for n, x in enumerate([*state, "x"]))
        text += f"{shader.out(op)} = silu({shader.constant(op.bias)}[col] + {' + '.join(terms)});"
    return text + "".join(
        f"{old} = {new};" for old, new in zip(state, [*state[1:], "x"], strict=True)
    )


_RECUR = """
        let own = col / $value_size;
        let first = $group * $key_size;
        let decay = $decay(row, own);
        var v = $values(row, col);
        $decaying
        v *= $strength(row, own);
        $adding
"""


def _recur(shader: Shader, op: Recurrence, inputs: Mapping[str, str], *, emits: bool) -> str:
    heads, key_size, value_size = op.state_shape

    def quad(function: str) -> str:
        values = (
            f"select(0.0, {function}(row, first + 4 * @ + {n}), 4 * @ + {n} < {key_size})"
            for n in range(4)
        )
        return f"vec4f({', '.join(values)})"

    keys, height = quad(inputs["keys"]), _height(op)
    text = wgsl(
        _RECUR,
        value_size=value_size,
        key_size=key_size,
        group=f"own % {op.groups}" if op.is_tiled else f"own / {heads // op.groups}",
        decaying=each("s_@ *= decay;" + f"v -= dot({keys}, s_@);" * op.is_delta, height),
        adding=each(f"s_@ += {keys} * v;", height),
        **{name: inputs[name] for name in ("decay", "values", "strength")},
    )
    if emits:
        text += "var y = 0.0;" + each(f"y += dot({quad(shader.value(op.queries))}, s_@);", height)
        text += f"{shader.out(op)} = y;"
    return text


# A vector holds a half's top gate, sum of weights, weighted sum, and count of the group's rows.
_POOL = """{
    let at = $half * $width + col;
    let gate = $gates(row, at) + $bias[phase * $whole + at];
    let old = select(gate, s_$half.x, s_$half.y > 0.0);
    let top = max(old, gate);
    let sums = s_$half.yz * exp(old - top) + vec2f(1.0, $x(row, at)) * exp(gate - top);
    s_$half = vec4f(top, sums, f32(phase + 1));
}"""


def _pool(shader: Shader, op: Pooling, inputs: Mapping[str, str], *, emits: bool) -> str:
    last, bias = int(op.overlaps), shader.constant(op.bias)
    text = f"let phase = i32(s_0.w) % {len(op.bias)};"
    text += f"if phase == 0 {{ s_{last} = s_0; s_0 = vec4f(); }}"
    for half in range(last + 1):
        text += wgsl(_POOL, half=half, width=op.width, whole=op.x.width, bias=bias, **inputs)
    return text + (f"{shader.out(op)} = s_{last}.z / s_{last}.y;" if emits else "")


def _walk(
    shader: Shader, op: Recurrent, records: Stored, inputs: Mapping[str, str], *, emits: bool
) -> Job:
    height, array = _height(op), shader.bind(records, "vec4f", writes=True)
    place = f"{array}[(record * {height} + @) * {op.width} + col]"
    if isinstance(op, Convolution):
        advance = _convolve(shader, op, inputs, emits=emits)
    elif isinstance(op, Pooling):
        advance = _pool(shader, op, inputs, emits=emits)
    else:
        assert isinstance(op, Recurrence)
        advance = _recur(shader, op, inputs, emits=emits)
    body = wgsl(
        _WALK,
        width=op.width,
        declare=each("var s_@ = vec4f();", height),
        load=each(f"s_@ = {place};", height),
        advance=advance,
        stay=STAY,
        store=each(f"{place} = s_@;", height),
    )
    return shader.job(
        entry(shader.builder.adapter, 64, body),
        lambda shape: (groups(op.width, 64), shape.walks, 1),
    )


def recur(builder: Builder, op: Recurrent, records: Stored) -> list[Job]:
    shader, moving = Shader(builder), op.moving
    jobs = [_walk(shader, op, records, {n: shader.value(x) for n, x in moving.items()}, emits=True)]
    if not builder.limits.tree_rows:
        return jobs
    width, first = sum(x.width for x in moving.values()), 0
    saved, saver, replay = (
        Stored(4 * width * builder.limits.tree_rows),
        Shader(builder),
        Shader(builder),
    )
    body, inputs = (
        "let col = 64 * group.x + t; let row = word(word(HEADER_TREE_ROWS_AT) + group.y);",
        {},
    )
    for name, x in moving.items():
        to = f"{saver.bind(saved, writes=True)}[group.y * {width} + {first} + col]"
        body += f"if col < {x.width} {{ {to} = {saver.value(x)}(row, col); }}"
        inputs[name] = f"saved_{name}"
        load = f"{replay.bind(saved)}[row * {width} + {first} + col]"
        replay.add(
            "fn saved_$name(row: i32, col: i32) -> f32 { return $load; }\n", name=name, load=load
        )
        first += x.width
    builder.keeping.append(_walk(replay, op, records, inputs, emits=False))
    widest = groups(max(x.width for x in moving.values()), 64)
    return [
        *jobs,
        saver.job(entry(builder.adapter, 64, body), lambda shape: (widest, shape.tree_rows, 1)),
    ]
