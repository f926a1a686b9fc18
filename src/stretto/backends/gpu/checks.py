"""Small graphs that reach every kernel of a GPU back end, and their comparison with the CPU.

The sizes are ragged where an op allows that, and each graph meets steps for decode and for prefill.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.gpu import diagnostics
from stretto.backends.interface import Device
from stretto.backends.residency import RESIDENT, Residency
from stretto.formats.blocks import WeightFormat
from stretto.formats.caches import CACHE_FORMATS
from stretto.formats.model_file import Stack, Tensor
from stretto.formats.weights import FORMATS
from stretto.graph import ops
from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.experts import Experts, Projection, Route, Routing
from stretto.graph.functions import FUNCTIONS
from stretto.graph.ops import Input, Op, Rows
from stretto.graph.program import Graph
from stretto.graph.recurrent import Convolution, Pooling, Recurrence
from stretto.graph.sampling import SamplingParams, Slot, noise_key
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.graph.step import Kept, Limits, Span, pages_for
from stretto.graph.streams import Blend, Moments, Sinkhorn
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import Target

# The largest relative error of a row that passes, by what the two devices may round differently.
_F32 = 1e-4
_F16 = 3e-3
_INT8 = 0.05  # The CPU quantises the result of one op for the matmul of the next.

_BLOCK = 32  # activations that share a scale
_MAX_ROWS = 160
_CONTEXT = 320
_TREE = (-1, 0, 0, -1, 2, 4)
_BINARY_FUNCTIONS = ("add", "multiply", "divide", "minimum", "maximum", "clip")
_SAMPLERS = (
    SamplingParams(alternatives=5),
    SamplingParams(temperature=1.5),
    SamplingParams(top_k=40, top_p=0.9, min_p=0.05, temperature=0.8),
    SamplingParams(top_k=700, temperature=3, allowed=bytes(range(200))),
    SamplingParams({5: (1.0, 9.0), 7: (2.0, -1.0)}, top_p=0.6, temperature=2, alternatives=0),
    SamplingParams(top_n_sigma=1, typical_p=0.9, xtc_probability=1, temperature=1),
)


@dataclass(frozen=True)
class Part:
    """One sequence's rows in a step."""

    sequence: int
    start: int
    rows: int
    is_tree: bool = False


_BATCHES = tuple((Part(0, 0, rows),) for rows in (1, 3, 7, 70))
# Two prompts, then decode beside prefill, a draft tree, and decode after the tree's accepted path.
_CONVERSATION = (
    (Part(0, 0, 125), Part(1, 0, 31)),
    (Part(1, 31, 1), Part(0, 125, 133)),
    (Part(0, 258, len(_TREE), is_tree=True),),
    (Part(0, 262, 1), Part(1, 32, 1)),
)
_ACCEPTED: Kept = {0: len(_TREE) - 1}


@dataclass(frozen=True)
class Case:
    """A graph with the steps to run on it."""

    name: str
    outputs: Mapping[str, Op]
    tolerance: float
    steps: Sequence[Sequence[Part]] = _BATCHES
    residency: Residency = field(default=RESIDENT, kw_only=True)

    @property
    def graph(self) -> Graph:
        inputs = [op for op in Graph(self.outputs).ops if isinstance(op, Input)]
        return Graph(self.outputs, {f"x{number}": op for number, op in enumerate(inputs)})


def _normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def format_case(folder: Path, format: WeightFormat) -> Case:
    """The matmuls and the embedding lookup of one weight format."""
    columns = max(3 * format.length, 544 // format.length * format.length)
    weight = diagnostics.random_matrix(folder, format, 77, columns)
    outputs = {"product": ops.Linear(Input(columns), weight), "rows": ops.Embed(weight)}
    return Case(format.name, outputs, _F16)


def _fused_matmuls(folder: Path) -> Iterator[Case]:
    def matrix(name: str, rows: int, columns: int) -> Tensor:
        return diagnostics.random_matrix(folder, FORMATS[name], rows, columns)

    residual = Input(288)
    x = ops.Norm(residual, 0.1 * _normal(288), 0.01)
    both = matrix("Q4_0", 192, 288)
    gate, up = (ops.Linear(x, both.slice(first, 96)) for first in (0, 96))
    down = ops.Linear(ops.Elementwise("swiglu", gate, up), matrix("Q8_0", 288, 96))
    yield Case("fused MLP", {"y": down + _normal(288) + residual}, _INT8)
    heads = ops.HeadLinear(Input(96), Stack(matrix("F16", 63, 32), 3, 0, 21))
    positions = ops.PositionEmbed(matrix("F16", _CONTEXT, 40))
    yield Case("head matmuls", {"heads": heads, "positions": positions}, _F16)


def _row_ops() -> Iterator[Case]:
    x, y = Input(90), Input(90)
    positive = y * y + 0.5
    functions: dict[str, Op] = {}
    for name in FUNCTIONS:
        is_binary = name in _BINARY_FUNCTIONS or "glu" in name
        functions[name] = ops.Elementwise(name, x * 2.0, positive if is_binary else None)
    yield Case("activations", functions, _F32)
    norms = {
        "rms": ops.Norm(x, _normal(90), 0.1),
        "layer": ops.Norm(x, _normal(90), 0.1, is_centred=True, bias=_normal(90)),
        "heads": ops.Norm(x, _normal(30), 0.1),
    }
    yield Case("norms", norms, _F32)
    moved = {
        "spliced": ops.Concat(ops.Slice(x, 3, 20, 3), y, 3),
        "overlaid": ops.Overlay(x, ops.GatherRows(y) * 2.0),
    }
    yield Case("slices", moved, _F32)
    logits = Input(3001, is_gathered=True) * 4.0
    yield Case("sampling", {"sample": ops.Sample(logits)}, _F32)


def _attentions() -> Iterator[Case]:
    def rotated(heads: int, size: int, *, interleaved: bool) -> Op:
        angles = Rotations(100.0 ** -np.linspace(0, 1, size // 4))
        return Rope(ops.Norm(Input(heads * size), _normal(size), 0.01), angles, size, interleaved)

    cache = KeyValues(rotated(2, 128, interleaved=False), Input(256), 2)
    grouped = Attention(rotated(6, 128, interleaved=False), cache, 0.1)
    yield Case("attention", {"y": grouped}, _F16, _CONVERSATION)
    cache = KeyValues(rotated(1, 80, interleaved=True), Input(48), 1, window=45)
    windowed = Attention(rotated(1, 80, interleaved=True), cache, 0.2, _normal(1), softcap=1.5)
    yield Case("windowed attention", {"y": windowed}, _F16, _CONVERSATION)
    latent = Attention(Input(3 * 96), KeyValues(Input(96), 64, 1), 0.2)
    yield Case("latent attention", {"y": latent}, _F16, _CONVERSATION)
    for keys, values in (("q8_0", "q4_0"), ("turbo4", "turbo3")):
        cache = KeyValues(Input(64), Input(64), 1, None, CACHE_FORMATS[keys], CACHE_FORMATS[values])
        # A value within a rounding of a threshold may take either code.
        quantised = {"y": Attention(Input(128), cache, 0.2)}
        yield Case(f"{keys} and {values} KV cache", quantised, _INT8, _CONVERSATION)


def _experts(folder: Path) -> Iterator[Case]:
    count = 12

    def projection(name: str, rows: int, columns: int) -> Projection:
        tensor = diagnostics.random_matrix(folder, FORMATS[name], count * rows, columns)
        return Projection(Stack(tensor, count, 0, rows), _normal(count, rows))

    def route(routing: Routing) -> Route:
        return Route(Input(count), routing, 0.01 * _normal(count), 1 + 0.1 * _normal(count))

    grouped = Routing(count, 3, scoring="sigmoid", groups=4, groups_used=2, scale=2)
    yield Case("routing", {"softmax": route(Routing(count, 3)), "groups": route(grouped)}, _F32)
    ups = projection("Q4_0", 96, 64), projection("Q8_0", 96, 64)
    y = Experts(Input(64), route(Routing(count, 3)), "swiglu", ups, projection("Q4_0", 70, 96))
    yield Case("experts", {"y": y}, _INT8)
    yield Case("hybrid experts", {"y": y}, _INT8, residency=Residency(slots=5))


def _recurrences() -> Iterator[Case]:
    convolved = Convolution(Input(70), _normal(4, 70), _normal(70))
    yield Case("convolution", {"y": convolved}, _F32, _CONVERSATION)
    for name, is_delta in (("gated delta net", True), ("Mamba-2", False)):
        queries, keys = Input(2 * 16), Input(2 * 16) * 0.25
        decay, strength = (ops.Elementwise("sigmoid", Input(4)) for _ in range(2))
        y = Recurrence(queries, keys, Input(4 * 24), decay, strength, 2, is_delta, is_delta)
        yield Case(name, {"y": y}, _F32, _CONVERSATION)


def _sparse_ops() -> Iterator[Case]:
    choice = TopKIndexer(Input(4), Entries(Input(4), 4), 6)
    recent = Entries(Input(33), window=37)
    y = SparseAttention(Input(99), recent, 1, 33, 0.1, choice, Entries(Input(33), 4), _normal(3))
    pooled = Pooling(Input(40), Input(40), _normal(4, 40), overlaps=True)
    yield Case("sparse attention", {"y": y, "pooled": pooled}, _F16, _CONVERSATION)
    streams = {
        "mixing": Sinkhorn(Input(16), 20, 0.01),
        "moments": Moments(Input(37) + 0.5),
        "blend": Blend(Input(2 * 4 * 3), Input(2 * 3 * 37), parts=3, heads=2),
    }
    yield Case("residual streams", streams, _F32)


def op_cases(folder: Path) -> list[Case]:
    """The cases for all ops but the plain matmul. Their weights are written to `folder`."""
    return [
        *_fused_matmuls(folder),
        *_row_ops(),
        *_attentions(),
        *_experts(folder),
        *_recurrences(),
        *_sparse_ops(),
    ]


def _random_rows(rng: np.random.Generator, rows: int, width: int) -> Rows:
    """Values in [-2, 2] that lose nothing as int8 with a scale for each block, or as f16."""
    codes = rng.integers(-127, 128, (rows, width))
    codes[:, ::_BLOCK] = rng.choice([-127, 127], codes[:, ::_BLOCK].shape)
    return (codes / 64).astype(np.float32)


def _span(part: Part, limits: Limits) -> Span:
    count = pages_for(_CONTEXT)
    pages = list(reversed(range(part.sequence * count, (part.sequence + 1) * count)))
    rows = range(part.rows)
    sampled = {
        row: replace(_SAMPLERS[row % len(_SAMPLERS)], key=noise_key(part.rows, row))
        for row in rows
        if row % 5 != 1
    }
    parents = _TREE if part.is_tree else None
    tokens = [row * 7 % 71 for row in rows]
    return Span(tokens, part.start, dict.fromkeys(limits.pages, pages), sampled, parents)


def _worst_row(op: Op, actual: Rows, expected: Rows) -> float:
    """The largest error of a row, relative to the typical row. A wrong token counts as infinite."""
    if isinstance(op, ops.Sample):
        return 0.0 if (actual == expected)[:, Slot.TOKEN].all() else math.inf
    typical = np.linalg.norm(expected) / math.sqrt(len(expected))
    error = float(np.linalg.norm(actual - expected, axis=1).max() / typical)
    return error if math.isfinite(error) else math.inf


def error_of(case: Case, device: Device, target: Target) -> float:
    """The worst relative error of any row of any output, on a device that supports the case."""
    graph = case.graph
    pages = dict.fromkeys(graph.cache_kinds, 2 * pages_for(_CONTEXT))
    limits = Limits(_MAX_ROWS, _MAX_ROWS, _CONTEXT, pages, len(_TREE))
    rng = np.random.default_rng(0)
    worst = 0.0
    with (
        diagnostics.load(device, graph, limits, target, case.residency) as gpu,
        closing(ThreadPool(1)) as pool,
        closing(CpuProgram(graph, limits, target, pool)) as cpu,
    ):
        for parts in case.steps:
            step = [_span(part, limits) for part in parts]
            rows = sum(len(span.tokens) for span in step)
            logits_rows = sum(len(span.logits_indices) for span in step)
            inputs = {
                name: _random_rows(rng, logits_rows if op.only_logits_rows else rows, op.width)
                for name, op in graph.inputs.items()
            }
            actual, expected = gpu.run(step, inputs), cpu.run(step, inputs)
            for name, op in graph.outputs.items():
                worst = max(worst, _worst_row(op, actual[name], expected[name]))
            if parts[0].is_tree:
                gpu.commit(_ACCEPTED)
                cpu.commit(_ACCEPTED)
    return worst
