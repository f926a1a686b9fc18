"""Whether a GPU computes what the CPU does, on a small layer with random weights."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.gpu.submit_policy import submit_policy_for
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.device import GpuContext
from stretto.backends.webgpu.program import GpuProgram
from stretto.base.settings import GpuSettings
from stretto.formats.blocks import FloatFormat, WeightFormat
from stretto.formats.held_file import HeldFile
from stretto.formats.model_file import Tensor
from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.cache_kinds import FULL
from stretto.graph.ops import Elementwise, Embed, Linear, Norm, Sample
from stretto.graph.program import Graph, wanted
from stretto.graph.sampling import SamplingParams, Slot, sample
from stretto.graph.step import Limits, Span
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import Target

TOLERANCE = 0.03  # of the results' length: the CPU rounds activations to bytes
_WIDTH, _BLOCKS = 256, 256


def random_matrix(folder: Path, format: WeightFormat, rows: int, columns: int) -> Tensor:
    """Of blocks that are drawn from some whose values are about 1."""
    rng, path = np.random.default_rng(0), folder / f"{format.name}-{rows}-{columns}"
    blocks = rng.integers(0, 256, (100 * _BLOCKS, format.size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = abs(format.dequantise(blocks).reshape(len(blocks), -1)).max(axis=1)
    blocks = blocks[(peaks > (0.01 if isinstance(format, FloatFormat) else 0.3)) & (peaks < 3)]
    with path.open("wb") as file:
        for first in range(0, rows, 1024):
            count = min(rows - first, 1024) * columns // format.length
            file.write(blocks[rng.integers(0, len(blocks), count)].tobytes())
    return Tensor(format.name, (rows, columns), format, HeldFile(path), 0)


def bare_program(graph: Graph, limits: Limits, device: GpuContext, target: Target) -> GpuProgram:
    policy = submit_policy_for(
        GpuSettings(),
        graph,
        "",
        1,
        _WIDTH,
        adapter=device.adapter,
        has_lazy_tables=False,
        drafts=False,
    )
    return GpuProgram(graph, limits, device, policy, target, ThreadPool(2))


def _layer(table: Tensor) -> Graph:
    x = Norm(Embed(table), np.full(_WIDTH, _WIDTH**-0.5, np.float32), 1e-6)
    angles = Rotations(100.0 ** -np.linspace(0, 1, 32))
    q, k, v = (Linear(x, table.slice(n, _WIDTH)) for n in (0, 32, 64))
    queries, keys = (Rope(each, angles, 64, False) for each in (q, k))
    y = Elementwise(
        "swiglu",
        Attention(queries, KeyValues(keys, v, 4), 0.02),
        Linear(x, table.slice(96, _WIDTH)),
    )
    logits = wanted(Linear(y, table))
    return Graph({"logits": logits, "sample": Sample(logits)})


def deviation(adapter: Adapter, target: Target, format: WeightFormat) -> float:
    """The worst of a prompt and a decoding step, as a share of the results' length."""
    limits, draw, pages = (
        Limits(40, 1, 64, {FULL: 2}),
        SamplingParams(top_k=9, temperature=1, key=1),
        [1, 0],
    )
    steps = [
        [Span(range(40), 0, {FULL: pages}, {39: draw})],
        [Span([7], 40, {FULL: pages}, {0: draw})],
    ]
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder, closing(GpuContext(adapter)) as device:
        graph = _layer(random_matrix(Path(folder), format, 2 * _WIDTH, _WIDTH))
        with (
            closing(bare_program(graph, limits, device, target)) as gpu,
            closing(CpuProgram(graph, limits, target, ThreadPool(1))) as cpu,
        ):
            for step in steps:
                ours, expected = gpu.run(step), cpu.run(step)["logits"]
                error = float(np.linalg.norm(ours["logits"] - expected) / np.linalg.norm(expected))
                is_drawn = (
                    ours["sample"][0, Slot.TOKEN] == sample(ours["logits"][0], draw)[Slot.TOKEN]
                )
                worst = max(worst, error if is_drawn and np.isfinite(error) else np.inf)
    return worst
