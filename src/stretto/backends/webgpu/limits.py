"""What a GPU can do at best, timed with a shader that only reads and one that only computes."""

import statistics
import time
from collections.abc import Callable

import numpy as np

from stretto.backends.gpu.driver import CommandList, Dispatch, Region
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.device import GpuContext

# The comparison at the end keeps the compiler from dropping the work.
_SHADER = """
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

_BYTES_PER_WORKGROUP = 4096 * 16  # 4096 vectors of 16 bytes
_OPERATIONS_PER_WORKGROUP = 256 * 8 * 32 * 8  # 256 threads, 8 rounds, 32 fma, each of 8 operations
_OUTPUT_BYTES = 256 * 16
_TIMED_RUNS = 3


class WebGpuLimits:
    """Times the two shaders over a buffer of `size` bytes."""

    def __init__(self, adapter: Adapter, size: int) -> None:
        self._context = context = GpuContext(adapter)
        self._workgroups = size // _BYTES_PER_WORKGROUP
        self._runs_per_submission = 1 if adapter.kind == "software" else 16
        # The data is noise, because a GPU might compress zeros.
        noise = np.random.default_rng(0).random(_BYTES_PER_WORKGROUP // 4, np.float32)
        with context.guarded():
            self._data = context.allocate(self._workgroups * _BYTES_PER_WORKGROUP)
            self._output = context.allocate(_OUTPUT_BYTES)
            for workgroup in range(self._workgroups):
                context.write(self._data, noise, workgroup * _BYTES_PER_WORKGROUP)

    def _runs_per_second(self, record: Callable[[CommandList], None]) -> float:
        def seconds() -> float:
            started = time.perf_counter()
            commands = self._context.record(fetch_bytes=4)
            for _ in range(self._runs_per_submission):
                record(commands)
            commands.fetch([Region(self._output, 0, 4)])
            self._context.submit(commands)()
            return time.perf_counter() - started

        with self._context.guarded():
            seconds()  # to warm up
            median = statistics.median(seconds() for _ in range(_TIMED_RUNS))
        return self._runs_per_submission / median

    def _workgroups_per_second(self, body: str) -> float:
        context = self._context
        writable = (False, True)
        with context.guarded():
            dispatch = Dispatch(
                context.pipeline(_SHADER.replace("BODY", body), writable),
                context.bind_group([self._data, self._output], writable),
                (self._workgroups, 1, 1),
            )
        return self._workgroups * self._runs_per_second(lambda commands: commands.run([dispatch]))

    def copy_bandwidth(self) -> float:
        source = Region(self._data, 0, self._workgroups * _BYTES_PER_WORKGROUP)
        with self._context.guarded():
            copy = self._context.allocate(source.size)
        rate = self._runs_per_second(lambda commands: commands.copy(source, copy))
        self._context.free(copy)
        return 2 * source.size * rate

    def read_bandwidth(self) -> float:
        return _BYTES_PER_WORKGROUP * self._workgroups_per_second(_READ)

    def peak(self) -> float:
        return _OPERATIONS_PER_WORKGROUP * self._workgroups_per_second(_MULTIPLY)

    def close(self) -> None:
        self._context.free(self._data)
        self._context.close()
