"""Recurrent ops: the short convolution, Mamba-2 and the delta rule, and gated pooling.

Each thread keeps one column of a state in registers, `s_0`, `s_1` and so on, while it walks a
sequence's rows. A walk is a list of moves in the step's table. Each move is a row, with the record
to load before it and the record to store after it, if any.

A draft tree changes no record. The inputs of its rows are saved, and the accepted path is replayed
from them when it is committed.
"""

from collections.abc import Mapping

from stretto.backends.gpu.arrays import Stored
from stretto.backends.webgpu.kernels.functions import entry
from stretto.backends.webgpu.kernels.templates import ceil_div, wgsl
from stretto.backends.webgpu.shader import Builder, Job, Shader
from stretto.graph.recurrent import Convolution, Pooling, Recurrence, Recurrent

_THREADS = 64
_QUAD_BYTES = 16

# The grid is (group of columns, walk). A record lies as [quad of the column][column].
_WALK = """
    let col = THREADS * group.x + t;
    if col >= $width { return; }
    each($quads) var s_@ = vec4f();
    let walks_at = word(HEADER_WALKS_AT);
    for (var at = word(walks_at + group.y); at < word(walks_at + group.y + 1); at += MOVE_SIZE) {
        let row = word(at + MOVE_ROW);
        var record = word(at + MOVE_BEFORE);
        if record >= 0 {
            each($quads) s_@ = $records[(record * $quads + @) * $width + col];
        }
        $advance
        record = word(at + MOVE_AFTER);
        if record >= 0 {
            each($quads) $records[(record * $quads + @) * $width + col] = s_@;
        }
    }
"""


def _quads_per_column(op: Recurrent) -> int:
    if isinstance(op, Pooling):
        return 2 if op.overlaps else 1
    return ceil_div(op.state_shape[-2], 4)


def record_bytes(op: Recurrent) -> int:
    """The size of the op's state for one sequence."""
    return _QUAD_BYTES * _quads_per_column(op) * op.width


def _advance_convolution(
    shader: Shader, op: Convolution, inputs: Mapping[str, str], *, emits: bool
) -> str:
    """The state is the column's last few inputs, oldest first."""
    state = [f"s_{index // 4}[{index % 4}]" for index in range(len(op.taps) - 1)]
    statements = [f"let x = {inputs['x']}(row, col);"]
    if emits:
        taps = shader.constant(op.taps)
        terms = [f"{taps}[{tap * op.width} + col] * {x}" for tap, x in enumerate([*state, "x"])]
        out = shader.out(op)
        y = f"{shader.constant(op.bias)}[col] + {' + '.join(terms)}"
        statements.append(f"{out} = silu({y});" if op.has_silu else f"{out} = {y};")
    statements += [f"{old} = {new};" for old, new in zip(state, [*state[1:], "x"], strict=True)]
    return "\n".join(statements)


# The state is one column of a head's matrix from keys to values.
_RECURRENCE = """
        let head = col / $value_size;
        let key_col = $key_group * $key_size;
        let decay = $decay(row, head);
        var v = $values(row, col);
        each($quads) s_@ *= decay; $subtract_prediction
        v *= $strength(row, head);
        each($quads) s_@ += $key_quad * v;
"""
_ANSWER_QUERY = """
        var y = 0.0;
        each($quads) y += dot($query_quad, s_@);
        $out = y;
"""


def _advance_recurrence(
    shader: Shader, op: Recurrence, inputs: Mapping[str, str], *, emits: bool
) -> str:
    heads, key_size, value_size = op.state_shape

    def quad_of(function: str) -> str:
        """Quad `@` of the head's key or query, with zeros past its end."""
        components = (
            f"select(0.0, {function}(row, key_col + 4 * @ + {n}), 4 * @ + {n} < {key_size})"
            for n in range(4)
        )
        return f"vec4f({', '.join(components)})"

    key_quad = quad_of(inputs["keys"])
    quads = _quads_per_column(op)
    text = wgsl(
        _RECURRENCE,
        value_size=value_size,
        key_size=key_size,
        quads=quads,
        key_group=f"head % {op.groups}" if op.is_tiled else f"head / {heads // op.groups}",
        key_quad=key_quad,
        subtract_prediction=f"v -= dot({key_quad}, s_@);" if op.is_delta else "",
        decay=inputs["decay"],
        values=inputs["values"],
        strength=inputs["strength"],
    )
    if emits:
        query_quad = quad_of(shader.value(op.queries))
        text += wgsl(_ANSWER_QUERY, quads=quads, query_quad=query_quad, out=shader.out(op))
    return text


# An online softmax over the rows of a group. Each half of the input has one quad of state: the top
# gate, the sum of the weights, the weighted sum, and the number of the group's rows so far.
_START_POOL = """
    let phase = i32(s_0.w) % $period;
    if phase == 0 {
        s_$last = s_0;
        s_0 = vec4f();
    }
"""
_POOL_HALF = """{
    let input_col = $half * $width + col;
    let gate = $gates(row, input_col) + $bias[phase * $input_width + input_col];
    let old_top = select(gate, s_$half.x, s_$half.y > 0.0);
    let top = max(old_top, gate);
    let sums = s_$half.yz * exp(old_top - top) + vec2f(1.0, $x(row, input_col)) * exp(gate - top);
    s_$half = vec4f(top, sums, f32(phase + 1));
}"""


def _advance_pooling(shader: Shader, op: Pooling, inputs: Mapping[str, str], *, emits: bool) -> str:
    halves = _quads_per_column(op)
    last = halves - 1
    bias = shader.constant(op.bias)
    text = wgsl(_START_POOL, period=len(op.bias), last=last)
    for half in range(halves):
        text += wgsl(
            _POOL_HALF, half=half, width=op.width, input_width=op.x.width, bias=bias, **inputs
        )
    if emits:
        text += f"{shader.out(op)} = s_{last}.z / s_{last}.y;"
    return text


def _walk(
    shader: Shader, op: Recurrent, records: Stored, inputs: Mapping[str, str], *, emits: bool
) -> Job:
    """Advance the states, and write the op's result if it `emits`. `inputs` names functions."""
    array = shader.bind(records, "vec4f", writes=True)
    if isinstance(op, Convolution):
        advance = _advance_convolution(shader, op, inputs, emits=emits)
    elif isinstance(op, Pooling):
        advance = _advance_pooling(shader, op, inputs, emits=emits)
    else:
        assert isinstance(op, Recurrence)
        advance = _advance_recurrence(shader, op, inputs, emits=emits)
    body = wgsl(
        _WALK,
        width=op.width,
        quads=_quads_per_column(op),
        records=array,
        advance=advance,
    )
    return shader.job(
        entry(shader.builder.adapter, _THREADS, body),
        lambda shape: (ceil_div(op.width, _THREADS), shape.walks, 1),
    )


_FIND_TREE_ROW = """
    let col = THREADS * group.x + t;
    let row = word(word(HEADER_TREE_ROWS_AT) + group.y);
"""
_SAVE_INPUT = """
    if col < $width { $saved[group.y * $stride + $offset + col] = $value(row, col); }
"""
_LOAD_INPUT = """
fn saved_$name(row: i32, col: i32) -> f32 { return $saved[row * $stride + $offset + col]; }
"""


def _save_and_replay(builder: Builder, op: Recurrent, records: Stored) -> tuple[Job, Job]:
    """The job that saves the inputs of the trees' rows, and the job that replays accepted rows."""
    saver = Shader(builder)
    replayer = Shader(builder)
    stride = sum(x.width for x in op.state_inputs.values())  # A row's inputs lie side by side.
    saved = Stored(4 * stride * builder.limits.tree_rows)
    body = _FIND_TREE_ROW
    offset = 0
    for name, x in op.state_inputs.items():
        body += wgsl(
            _SAVE_INPUT,
            width=x.width,
            saved=saver.bind(saved, writes=True),
            stride=stride,
            offset=offset,
            value=saver.value(x),
        )
        replayer.add(
            _LOAD_INPUT, name=name, saved=replayer.bind(saved), stride=stride, offset=offset
        )
        offset += x.width
    grid_x = ceil_div(max(x.width for x in op.state_inputs.values()), _THREADS)
    saving = saver.job(
        entry(builder.adapter, _THREADS, body), lambda shape: (grid_x, shape.tree_rows, 1)
    )
    saved_inputs = {name: f"saved_{name}" for name in op.state_inputs}
    return saving, _walk(replayer, op, records, saved_inputs, emits=False)


def recur(builder: Builder, op: Recurrent, records: Stored) -> list[Job]:
    """The op's jobs in a step. The job that commits draft trees is added to the builder."""
    shader = Shader(builder)
    inputs = {name: shader.value(x) for name, x in op.state_inputs.items()}
    walking = _walk(shader, op, records, inputs, emits=True)
    if not builder.limits.tree_rows:
        return [walking]
    saving, replaying = _save_and_replay(builder, op, records)
    builder.commit_jobs.append(replaying)
    return [walking, saving]
