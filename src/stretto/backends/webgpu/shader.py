"""Building a shader. Each op that it reads becomes a WGSL function of a row and a column.

That function loads the op's result from a buffer. But if the op only picks or combines values and
has no other reader, the function computes it on the spot. Kernel fusion is thus a matter of which
of the two functions gets written.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.backends.gpu.arrays import STEP, Array, Scratch, Stored, Weights, padded
from stretto.backends.gpu.driver import Grid
from stretto.backends.gpu.tables import Header, Move, Row, Shape, SpanField
from stretto.backends.layout.panels import PANEL, packed_size
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.kernels import pointwise
from stretto.backends.webgpu.kernels.functions import FUNCTIONS, PRELUDE
from stretto.backends.webgpu.kernels.templates import ceil_div, wgsl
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

# The ops that are cheap enough to be computed inside the kernel that reads them.
POINTWISE = (
    ops.Elementwise | ops.Slice | ops.Concat | ops.GatherRows | ops.Overlay | Rope | Rotations
)
# A shader with so many bindings fuses no further op, because a device may allow only 16.
_MAX_BINDINGS_TO_FUSE = 9
# The most panels or matrices in one piece of a weight. It keeps grids within WebGPU's limit.
_MAX_UNITS_PER_PIECE = 1 << 14
# A matmul reads its norm's weight in whole blocks of 32 floats, and so may read past the end.
_CONSTANT_PADDING = 128

# The fields of a step's table, under names such as ROW_TOKEN, and each record's size.
_TABLE_CONSTANTS = "".join(
    f"const {prefix}_{name} = {value};\n"
    for prefix, record in {"HEADER": Header, "ROW": Row, "SPAN": SpanField, "MOVE": Move}.items()
    for name, value in (*((field.name, field.value) for field in record), ("SIZE", len(record)))
)


class Builder:
    """What the lowerings of all ops of one graph share: its limits, and the arrays of results."""

    def __init__(self, graph: Graph, limits: Limits, adapter: Adapter, target: Target) -> None:
        self.limits = limits
        self.adapter = adapter
        self.target = target  # the CPU's, whose layout of weights the GPU shares
        # The kinds of cache whose page tables are in the step's table, in that order.
        self.table_kinds = [kind for kind in graph.cache_kinds if kind is not STATE]
        self.hashed = graph.ngram_embeddings
        self.graph_inputs = set(graph.inputs.values())
        self._reader_counts = Counter(source for op in graph.ops for source in op.inputs)
        self._graph_ends = {*graph.inputs.values(), *graph.outputs.values()}
        self._constants: dict[bytes, Stored] = {}
        # The array of each op whose result is loaded by some kernel or by the host.
        self.results: dict[Op, Scratch] = {}
        for op in (*graph.inputs.values(), *graph.host_rows, *graph.outputs.values()):
            self.results[op] = Scratch(4 * padded(op.width), self.max_rows(op), lasting=True)
        self.sampled_tokens = Stored(4 * limits.logits_rows)  # the newest of each logits row
        self.overflow = Stored(4)  # set by a matmul in f16 that meets too large a value
        self.commit_jobs: list[Job] = []  # the jobs that commit the accepted paths of draft trees

    def max_rows(self, op: Op) -> int:
        """The most rows that the op has in a step."""
        return self.limits.logits_rows if op.only_logits_rows else self.limits.rows

    def result(self, op: Op) -> Scratch:
        """The array of the op's result. Asking for it means that the op needs a job of its own."""
        if op not in self.results:
            self.results[op] = Scratch(4 * padded(op.width), self.max_rows(op))
        return self.results[op]

    def has_one_reader(self, op: Op) -> bool:
        """Whether one op reads it and the host does not, so that its result need not be stored."""
        return self._reader_counts[op] == 1 and op not in self._graph_ends

    def constant(self, data: NDArray[Any]) -> Stored:
        """An array with that content. Equal constants share one."""
        return self._constants.setdefault(
            data.tobytes(), Stored(data.nbytes + _CONSTANT_PADDING, data)
        )

    def pieces(self, *sources: Tensor | Stack, count: int = 0) -> list[tuple[Weights, ...]]:
        """Cut the sources, all at the same places, into pieces that each fit one binding.

        A matrix is cut between panels of rows, and a stack between its matrices. `count` overrides
        the number of matrices in a stack.
        """
        units = [
            source[0] if isinstance(source, Stack) else source.slice(0, 1) for source in sources
        ]
        unit_bytes = [packed_size(unit, self.target) for unit in units]
        if isinstance(sources[0], Stack):
            total = count or len(sources[0])
            unit_length = 1
        else:
            total = sources[0].rows
            unit_length = PANEL
        units_per_piece = min(self.adapter.binding_limit // max(unit_bytes), _MAX_UNITS_PER_PIECE)
        if not units_per_piece:
            raise DeviceError(f"{units[0].name} is too large for {self.adapter}; use --device cpu")
        piece_length = units_per_piece * unit_length
        pieces = []
        for first in range(0, total, piece_length):
            length = min(piece_length, total - first)
            piece = (
                Weights(source, first, length, size * ceil_div(length, unit_length))
                for source, size in zip(sources, unit_bytes, strict=True)
            )
            pieces.append(tuple(piece))
        return pieces


@dataclass(frozen=True, eq=False)
class Job:
    """One dispatch of a compute shader in each step."""

    shader: "Shader"
    # For a step of that shape: the WGSL of the entry point, and the grid of workgroups.
    plan: Callable[[Shape], tuple[str, Grid]]
    # Arrays whose memory must not be reused before this job, since their readers may run again.
    holds: tuple[Array, ...] = ()

    @property
    def arrays(self) -> list[Array]:
        """Every array that must be alive when the job runs."""
        return [*(array for array, _ in self.shader.bindings), *self.holds]


class Shader:
    """The bindings and helper functions of a shader. Its methods return names for use in WGSL."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        # For each array and element type, whether it is written. Binding 0 is the step's table.
        self.bindings: dict[tuple[Array, str], bool] = {(STEP, "i32"): False}
        self._definitions = [_TABLE_CONSTANTS, PRELUDE]
        self._functions: dict[Op, str] = {}

    def bind(self, array: Array, element: str = "f32", *, writes: bool = False) -> str:
        """The name of a storage buffer that shows the array as elements of that type."""
        self.bindings.setdefault((array, element), writes)
        return f"b{list(self.bindings).index((array, element))}"

    def constant(self, data: NDArray[Any], element: str = "f32") -> str:
        """The name of a storage buffer with that content."""
        dtype = np.uint32 if element == "u32" else np.float32
        return self.bind(self.builder.constant(np.ascontiguousarray(data, dtype)), element)

    def add(self, template: str, **values: object) -> None:
        """Add definitions to the shader, from a template as `wgsl` takes it."""
        self._definitions.append(wgsl(template, **values))

    def source(self, main: str) -> str:
        """The whole WGSL module, with `main` as its entry point."""
        lines = ["enable f16;\n"] if "<f16>" in main else []
        for index, ((_, element), writes) in enumerate(self.bindings.items()):
            access = "read_write" if writes else "read"
            lines.append(
                f"@group(0) @binding({index}) var<storage, {access}> b{index}: array<{element}>;\n"
            )
        return "".join([*lines, *self._definitions, main])

    def job(self, main: str, grid: Callable[[Shape], Grid], holds: Iterable[Array] = ()) -> Job:
        """A job whose entry point is the same for steps of every shape."""
        return Job(self, lambda shape: (main, grid(shape)), tuple(holds))

    def define(self, op: Op, body: str) -> str:
        """Define the op's function of `row` and `col`, and return its name."""
        name = f"v{len(self._functions)}"
        self._functions[op] = name
        self._definitions.append(f"fn {name}(row: i32, col: i32) -> f32 {{ {body} }}\n")
        return name

    def out(self, op: Op, row: str = "row", col: str = "col") -> str:
        """An expression to which one value of the op's result can be assigned."""
        array = self.bind(self.builder.result(op), writes=True)
        return f"{array}[{row} * {padded(op.width)} + {col}]"

    def value(self, op: Op) -> str:
        """The name of a function that gives the op's values: fused if it can be, or else loaded."""
        if op in self._functions:
            return self._functions[op]
        has_room = len(self.bindings) < _MAX_BINDINGS_TO_FUSE
        if isinstance(op, POINTWISE) and self.builder.has_one_reader(op) and has_room:
            return self.computed(op)
        array = self.bind(self.builder.result(op))
        return self.define(op, f"return {array}[row * {padded(op.width)} + col];")

    def computed(self, op: Op) -> str:
        """The name of a function that computes the op's values from those of its inputs."""
        return self._functions.get(op) or self.define(op, self._body(op))

    def fusable(self, op: Op) -> list[Op]:
        """The op, and then the ops that only it reads, element by element, directly or not."""
        found = [op]
        if isinstance(op, ops.Elementwise):
            for source in op.inputs:
                if self.builder.has_one_reader(source) and source.width == op.width:
                    found += self.fusable(source)
        return found

    def define_norm(self, op: ops.Norm) -> str:
        """Define a norm by the variables `mean` and `factor`, and return its input's function."""
        x = self.value(op.x)
        weight = self.constant(op.weight)
        value = f"({x}(row, col) - mean) * factor * {weight}[col % {len(op.weight)}]"
        if op.bias is not None:
            value += f" + {self.constant(op.bias)}[col]"
        self.define(op, f"return {value};")
        return x

    def _operand(self, op: Op, operand: ops.Operand) -> str:
        """An expression for an operand of an elementwise op. One of width 1 is broadcast."""
        if isinstance(operand, np.ndarray):
            return f"{self.constant(operand)}[col]"
        if isinstance(operand, Op):
            col = "col" if operand.width == op.width else "0"
            return f"{self.value(operand)}(row, {col})"
        return f"{float(operand)!r}f"

    def _body(self, op: Op) -> str:
        """The statements that compute one value of the op."""
        match op:
            case ops.Elementwise():
                operands = [self._operand(op, x) for x in (op.x, op.y) if x is not None]
                return f"return {FUNCTIONS[op.function].format(*operands)};"
            case ops.Slice():
                head_size = op.x.width // op.heads
                col = f"col / {op.size} * {head_size} + {op.first} + col % {op.size}"
                return f"return {self.value(op.x)}(row, {col});"
            case ops.Concat():
                return wgsl(
                    pointwise.CONCAT,
                    x=self.value(op.x),
                    y=self.value(op.y),
                    x_size=op.x.width // op.heads,
                    y_size=op.y.width // op.heads,
                )
            case ops.AllReduce():  # The host adds the other shards' values after this job.
                return f"return {self.value(op.x)}(row, col);"
            case ops.GatherRows():
                return f"return {self.value(op.x)}(logits_row(row), col);"
            case ops.Overlay():
                return wgsl(pointwise.OVERLAY, x=self.value(op.x), y=self.value(op.y))
            case Rope():
                pairs = op.rotations.width // 2
                return wgsl(
                    pointwise.ROPE,
                    x=self.value(op.x),
                    angles=self.value(op.rotations),
                    head_size=op.head_size,
                    pairs=pairs,
                    distance=1 if op.interleaved else pairs,
                )
            case Rotations():
                turns = op.frequencies / math.tau % 1 * 2**32
                return wgsl(
                    pointwise.ROTATIONS,
                    whole=self.constant(turns // 1, "u32"),
                    fraction=self.constant(turns % 1),
                    pairs=len(turns),
                    magnitude=float(op.magnitude),
                    growth=float(op.growth),
                    growth_offset=op.growth_offset,
                    period=op.period,
                    group=op.group,
                )
            case Blend():
                if isinstance(op.weights, Op):
                    weight = f"{self.value(op.weights)}(row, weight_at)"
                else:
                    weight = f"{self.constant(op.weights)}[weight_at]"
                return wgsl(
                    pointwise.BLEND,
                    weight=weight,
                    x=self.value(op.x),
                    results=op.results,
                    parts=op.parts,
                    columns=op.columns,
                )
            case Sinkhorn():
                return wgsl(
                    pointwise.SINKHORN,
                    logits=self.value(op.logits),
                    n=op.size,
                    rounds=op.rounds,
                    epsilon=float(op.epsilon),
                )
        raise DeviceError(f"the GPU back end cannot run {op!r}; use --device cpu")
