"""What a GPU can do at best, and how near its kernels come."""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.check import bare_program, random_matrix
from stretto.backends.webgpu.device import Commands, GpuContext
from stretto.formats.blocks import WeightFormat
from stretto.graph.ops import Input, Linear
from stretto.graph.program import Graph
from stretto.graph.step import Limits, Span
from stretto.jit.targets import Target

_KERNEL = """
@group(0) @binding(0) var<storage, read> data: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> out: array<vec4f>;
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) t: u32) {
    var a = data[group.x * 4096u + t];
    var b = a + 1.0;
    BODY
    if a.x + b.x == 12345.0 { out[t] = a + b; }
}
"""
_READ = "".join(f"a += data[group.x * 4096u + {256 * n}u + t];" for n in range(1, 16))
_MULTIPLY = "for (var i = 0; i < 8; i++) {" + "a = fma(a, b, b); b = fma(b, a, a);" * 16 + "}"
_GROUP_BYTES, _GROUP_OPERATIONS = 4096 * 16, 256 * 8 * 32 * 8
_COLUMNS = 4096


def _region_bytes(adapter: Adapter) -> int:
    """Beyond any GPU's cache, where there is room."""
    most = 16 << 20 if adapter.kind == "software" else 512 << 20
    return max(min(most, adapter.binding_limit, adapter.memory // 32), 1 << 20)


def _seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


class GpuLimits:
    def __init__(self, adapter: Adapter) -> None:
        self._device, self._groups = GpuContext(adapter), _region_bytes(adapter) // _GROUP_BYTES
        self._repeats = 1 if adapter.kind == "software" else 16
        with self._device.guarded():
            self._data, self._out = map(self._device.allocate, (self._groups * _GROUP_BYTES, 4096))
            noise = np.random.default_rng(0).random(_GROUP_BYTES // 4, np.float32)
            for group in range(self._groups):  # Zeros might be compressed.
                self._device.write(self._data, noise, group * _GROUP_BYTES)

    def _groups_per_second(self, body: str) -> float:
        device, writes = self._device, (False, True)

        def run() -> None:
            commands = Commands(device, 4)
            commands.run([(pipeline, group, (self._groups, 1, 1))] * self._repeats)
            commands.fetch([(self._out, 0, 4)])
            device.submit(commands)()

        with device.guarded():
            pipeline = device.pipeline(_KERNEL.replace("BODY", body), writes)
            group = device.group([self._data, self._out], writes)
            return self._repeats * self._groups / _seconds(run)

    def read_bandwidth(self) -> float:
        """Bytes a second."""
        return _GROUP_BYTES * self._groups_per_second(_READ)

    def peak(self) -> float:
        """Operations on f32 a second; a product and its addition are two."""
        return _GROUP_OPERATIONS * self._groups_per_second(_MULTIPLY)

    def close(self) -> None:
        self._device.free(self._data)
        self._device.close()


def product_speeds(adapter: Adapter, target: Target, format: WeightFormat) -> tuple[float, float]:
    """Bytes a second for one row, and operations a second for many."""
    height = max(_region_bytes(adapter) // (_COLUMNS // format.length * format.size) // 64, 1) * 64
    rows = 64 if adapter.kind == "software" else 256
    with tempfile.TemporaryDirectory() as folder, closing(GpuContext(adapter)) as device:
        x, matrix = Input(_COLUMNS), random_matrix(Path(folder), format, height, _COLUMNS)
        graph, speeds = Graph({"y": Linear(x, matrix)}, {"x": x}), []
        with closing(bare_program(graph, Limits(rows, 1, rows, {}), device, target)) as program:
            for count in (1, rows):
                step, inputs = (
                    [Span([0] * count, 0, {}, {})],
                    {"x": np.ones((count, _COLUMNS), "f4")},
                )
                runs = [program.profile(step, inputs)[0].seconds for _ in range(3)]
                speeds.append(1 / statistics.median(runs))
    return matrix.size * speeds[0], 2 * rows * height * _COLUMNS * speeds[1]
