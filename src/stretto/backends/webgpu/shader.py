"""Writing a shader. Each op that it reads becomes a function of a row and a column.

That function loads the op's result or, for an op that only picks or combines values and has no
other reader, computes it on the spot. So fusion is a matter of which function gets written.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.backends.gpu.arrays import STEP, Array, Scratch, Stored, Weights, padded
from stretto.backends.gpu.driver import Grid
from stretto.backends.gpu.tables import Header, Move, Of, Row, Shape
from stretto.backends.layout.panels import packed_size
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.kernels.functions import FUNCTIONS, PRELUDE
from stretto.base.errors import DeviceError
from stretto.formats.model_file import Stack, Tensor
from stretto.graph import ops
from stretto.graph.attention import Rope, Rotations
from stretto.graph.cache_kinds import STATE
from stretto.graph.ops import Op
from stretto.graph.program import Graph
from stretto.graph.step import Limits
from stretto.graph.streams import Blend, Sinkhorn
from stretto.jit.targets import Target

POINTWISE = (
    ops.Elementwise | ops.Slice | ops.Concat | ops.GatherRows | ops.Overlay | Rope | Rotations
)
_UNROLLED = re.compile(r"each\(([\d, ]+)\) (.*)")
_FUSED_BINDINGS = 9  # Beyond these, operands are loaded: a device may allow only 16.

# The fields of a step's table, under names such as ROW_TOKEN, and each record's size.
CONSTANTS = "".join(
    f"const {kind.__name__.upper()}_{name} = {value};\n"
    for kind in (Header, Row, Of, Move)
    for name, value in (*((each.name, each.value) for each in kind), ("SIZE", len(kind)))
)


def wgsl(text: str, **values: object) -> str:
    """`$name` stands for a value, and a line behind `each(N)` or `each(N, M)` is unrolled."""
    return _UNROLLED.sub(
        lambda found: each(found[2], *map(int, found[1].split(","))),
        Template(text).substitute(values),
    )


def each(line: str, *counts: int) -> str:
    """The line unrolled, with `@` for the first index and `#` for the second."""
    pairs = ((a, b) for a in range(counts[0]) for b in range(math.prod(counts[1:])))
    return "\n".join(line.replace("@", str(a)).replace("#", str(b)) for a, b in pairs)


def groups(count: int, size: int) -> int:
    return -(-count // size)


class Builder:
    """What every op's lowering works with."""

    def __init__(self, graph: Graph, limits: Limits, adapter: Adapter, target: Target) -> None:
        self.limits, self.adapter, self.target = limits, adapter, target
        self.kinds = [kind for kind in graph.cache_kinds if kind is not STATE]
        self.hashed = graph.hashed
        self.given = set(graph.inputs.values())
        self._readers = Counter(each for op in graph.ops for each in op.inputs)
        self.results: dict[Op, Scratch] = {}  # of the ops that somebody loads
        for op in (*graph.inputs.values(), *graph.outputs.values()):
            self.results[op] = Scratch(4 * padded(op.width), self.most_rows(op), lasting=True)
        self._ends = set(self.results)
        self.drawn, self.overflow = Stored(4 * limits.logits_rows), Stored(4)
        self.keeping: list[Job] = []  # what makes the kept paths of trees last
        self._constants: dict[bytes, Stored] = {}

    def most_rows(self, op: Op) -> int:
        return self.limits.logits_rows if op.only_logits_rows else self.limits.rows

    def result(self, op: Op) -> Scratch:
        if op not in self.results:
            self.results[op] = Scratch(4 * padded(op.width), self.most_rows(op))
        return self.results[op]

    def is_private(self, op: Op) -> bool:
        return self._readers[op] == 1 and op not in self._ends

    def constant(self, data: NDArray[Any]) -> Stored:
        return self._constants.setdefault(data.tobytes(), Stored(data.nbytes + 128, data))

    def pieces(self, *sources: Tensor | Stack, count: int = 0) -> list[tuple[Weights, ...]]:
        """The sources, all cut alike. `count` overrides the number of a stack's matrices."""
        units = [s[0] if isinstance(s, Stack) else s.slice(0, 1) for s in sources]
        sizes, first = [packed_size(unit, self.target) for unit in units], sources[0]
        total, unit = (count or len(first), 1) if isinstance(first, Stack) else (first.rows, 32)
        most = min(self.adapter.binding_limit // max(sizes), 1 << 14) * unit
        if not most:
            raise DeviceError(f"{units[0].name} is too large for {self.adapter}; use --device cpu")
        cuts = [(at, min(most, total - at)) for at in range(0, total, most)]
        return [
            tuple(
                Weights(s, at, n, size * groups(n, unit))
                for s, size in zip(sources, sizes, strict=True)
            )
            for at, n in cuts
        ]


@dataclass(frozen=True, eq=False)
class Job:
    shader: "Shader"
    plan: Callable[[Shape], tuple[str, Grid]]  # a step's entry point, and its workgroups
    holds: tuple[Array, ...] = ()  # which must last until then, since their readers run in waves

    @property
    def arrays(self) -> list[Array]:
        return [*(array for array, _ in self.shader.bindings), *self.holds]


class Shader:
    def __init__(self, builder: Builder) -> None:
        self.builder, self._parts = builder, [CONSTANTS, PRELUDE]
        self.bindings: dict[tuple[Array, str], bool] = {(STEP, "i32"): False}  # True if written
        self._functions: dict[Op, str] = {}

    def bind(self, array: Array, element: str = "f32", *, writes: bool = False) -> str:
        self.bindings.setdefault((array, element), writes)
        return f"b{list(self.bindings).index((array, element))}"

    def constant(self, data: NDArray[Any], element: str = "f32") -> str:
        kind = np.uint32 if element == "u32" else np.float32
        return self.bind(self.builder.constant(np.ascontiguousarray(data, kind)), element)

    def add(self, text: str, **values: object) -> None:
        self._parts.append(wgsl(text, **values))

    def source(self, main: str) -> str:
        declarations = (
            f"@group(0) @binding({n}) var<storage, {'read_write' if writes else 'read'}> "
            f"b{n}: array<{element}>;\n"
            for n, ((_, element), writes) in enumerate(self.bindings.items())
        )
        return "".join(["enable f16;\n" * ("<f16>" in main), *declarations, *self._parts, main])

    def job(self, main: str, grid: Callable[[Shape], Grid], holds: Iterable[Array] = ()) -> Job:
        return Job(self, lambda shape: (main, grid(shape)), tuple(holds))

    def define(self, op: Op, expression: str) -> str:
        name = self._functions[op] = f"v{len(self._functions)}"
        self._parts.append(f"fn {name}(row: i32, col: i32) -> f32 {{ {expression} }}\n")
        return name

    def out(self, op: Op, row: str = "row", col: str = "col") -> str:
        """The place of one of its values."""
        return (
            f"{self.bind(self.builder.result(op), writes=True)}[{row} * {padded(op.width)} + {col}]"
        )

    def value(self, op: Op) -> str:
        if op in self._functions:
            return self._functions[op]
        if (
            isinstance(op, POINTWISE)
            and self.builder.is_private(op)
            and len(self.bindings) < _FUSED_BINDINGS
        ):
            return self.computed(op)
        return self.define(
            op, f"return {self.bind(self.builder.result(op))}[row * {padded(op.width)} + col];"
        )

    def computed(self, op: Op) -> str:
        return self._functions.get(op) or self.define(op, self._expression(op))

    def fusable(self, op: Op) -> list[Op]:
        """The ops, this one first, that only it reads, at its own row and column."""
        inputs = op.inputs if isinstance(op, ops.Elementwise) else []
        own = [each for each in inputs if self.builder.is_private(each) and each.width == op.width]
        return [op, *(found for each in own for found in self.fusable(each))]

    def normed(self, op: ops.Norm) -> str:
        """Defines it by the variables `mean` and `factor`. Returns its input's function."""
        x, weight = self.value(op.x), self.constant(op.weight)
        self.define(
            op, f"return ({x}(row, col) - mean) * factor * {weight}[col % {len(op.weight)}];"
        )
        return x

    def _operand(self, of: Op, value: ops.Operand) -> str:
        if isinstance(value, np.ndarray):
            return f"{self.constant(value)}[col]"
        if isinstance(value, Op):
            return f"{self.value(value)}(row, {'col' if value.width == of.width else 0})"
        return f"{float(value)!r}f"

    def _expression(self, op: Op) -> str:
        match op:
            case ops.Elementwise():
                operands = [self._operand(op, each) for each in (op.x, op.y) if each is not None]
                return f"return {FUNCTIONS[op.function].format(*operands)};"
            case ops.Slice():
                column = (
                    f"col / {op.size} * {op.x.width // op.heads} + {op.first} + col % {op.size}"
                )
                return f"return {self.value(op.x)}(row, {column});"
            case ops.Concat():
                a, b = op.x.width // op.heads, op.y.width // op.heads
                return wgsl(_JOIN, x=self.value(op.x), y=self.value(op.y), a=a, b=b)
            case ops.AllReduce():
                return f"return {self.value(op.x)}(row, col);"
            case ops.GatherRows():
                return f"return {self.value(op.x)}(wanted_row(row), col);"
            case ops.Overlay():
                return wgsl(_OVERLAY, x=self.value(op.x), y=self.value(op.y))
            case Rope():
                x, angles, half = (
                    self.value(op.x),
                    self.value(op.rotations),
                    op.rotations.width // 2,
                )
                apart = 1 if op.interleaved else half
                return wgsl(_ROPE, x=x, angles=angles, size=op.head_size, half=half, apart=apart)
            case Rotations():
                turns = op.frequencies / math.tau % 1 * 2**32
                return wgsl(
                    _ROTATIONS,
                    whole=self.constant(turns // 1, "u32"),
                    rest=self.constant(turns % 1),
                    half=len(turns),
                    magnitude=float(op.magnitude),
                    growth=float(op.growth),
                    period=op.period,
                    group=op.group,
                )
            case Blend():
                if isinstance(op.weights, Op):
                    weight = f"{self.value(op.weights)}(row, at)"
                else:
                    weight = f"{self.constant(op.weights)}[at]"
                sizes = {"results": op.results, "parts": op.parts, "columns": op.columns}
                return wgsl(_BLEND, weight=weight, x=self.value(op.x), **sizes)
            case Sinkhorn():
                logits, epsilon = self.value(op.logits), float(op.epsilon)
                return wgsl(_SINKHORN, logits=logits, n=op.size, rounds=op.rounds, epsilon=epsilon)
        raise DeviceError(f"the GPU back end cannot run {op!r}; use --device cpu")


_JOIN = """
    let head = col / ($a + $b); let i = col % ($a + $b);
    if i < $a { return $x(row, head * $a + i); }
    return $y(row, head * $b + i - $a);
"""
_OVERLAY = """
    let own = of_row(row, ROW_WANTED);
    if own >= 0 { return $y(own, col); }
    return $x(row, col);
"""
_ROPE = """
    let i = col % $size;
    if i >= 2 * $half { return $x(row, col); }
    let pair = i / (2 * $apart) * $apart + i % $apart;
    let side = 2 * (i / $apart % 2) - 1;
    let other = f32(side) * $x(row, col - side * $apart);
    return $x(row, col) * $angles(row, pair) + other * $angles(row, $half + pair);
"""
# An angle is counted in 2**-32 turns, so that whole turns wrap away before it becomes a float.
_ROTATIONS = """
    let at = of_row(row, ROW_POSITION) / $group * $group; let i = col % $half;
    let turned = u32(at) * $whole[i] + u32(f32(at) * $rest[i]);
    let angle = f32(bitcast<i32>(turned)) * (6.283185307179586 / 4294967296.0);
    let grown = 1.0 + $growth * log(1.0 + f32(at / $period));
    return select(sin(angle), cos(angle), col < $half) * $magnitude * grown;
"""
_BLEND = """
    let result = col / $columns;
    let first = result / $results * $parts * $columns + col % $columns;
    var sum = 0.0;
    for (var part = 0; part < $parts; part++) {
        let at = result * $parts + part;
        sum += $weight * $x(row, first + part * $columns);
    }
    return sum;
"""
# The matrix is so small that each thread works out all of it.
_SINKHORN = """
    var x: array<f32, $n * $n>;
    for (var part = 0; part < $n; part++) {
        var top = LOWEST;
        var sum = 0.0;
        for (var i = 0; i < $n; i++) { top = max(top, $logits(row, part * $n + i)); }
        for (var i = 0; i < $n; i++) { sum += exp($logits(row, part * $n + i) - top); }
        for (var i = 0; i < $n; i++) {
            x[i * $n + part] = exp($logits(row, part * $n + i) - top) / sum + $epsilon;
        }
    }
    for (var turn = 0; turn < 2 * $rounds - 1; turn++) {
        let apart = select(vec2i(1, $n), vec2i($n, 1), turn % 2 == 0);
        for (var line = 0; line < $n; line++) {
            var sum = $epsilon;
            for (var i = 0; i < $n; i++) { sum += x[line * apart.x + i * apart.y]; }
            for (var i = 0; i < $n; i++) { x[line * apart.x + i * apart.y] /= sum; }
        }
    }
    return x[col];
"""
