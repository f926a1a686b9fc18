"""The WebGPU driver. Every call that reaches wgpu passes through here, and is counted."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.backends.gpu.arrays import Array
from stretto.backends.gpu.driver import (
    Binder,
    Buffer,
    Bytes,
    Counts,
    Dispatch,
    Readback,
    Region,
    Upload,
)
from stretto.backends.gpu.tables import Shape
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.shader import Job
from stretto.base.errors import DeviceError

Writable: TypeAlias = tuple[bool, ...]  # for each of a shader's bindings, whether it writes it

# wgpu copies each upload into a staging buffer, which it holds until a submission has finished.
_MAX_STAGED_BYTES = 64 << 20
_BUFFER_ALIGNMENT = 16
_MIN_READBACK_BYTES = 4096
_MAX_GRID_SIZE = 65535  # the workgroups in one dimension that WebGPU guarantees
_MAX_TIMESTAMPS = 4096  # in one of WebGPU's query sets
_TIMESTAMP_BYTES = 8


class GpuContext:
    """One GPU in use. `gpu.driver.Driver` documents the methods that it shares with all drivers."""

    overlaps_uploads = False

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.counts = Counts()
        self._staged_bytes = 0
        self._pipelines: dict[str, Any] = {}  # by their source
        self._layouts: dict[Writable, Any] = {}
        self._idle_readback_buffers: list[Buffer] = []
        with self.guarded():
            self.handle = adapter.handle.request_device_sync(
                required_features=sorted(adapter.features)
            )
        self._queue = self.handle.queue

    @contextmanager
    def guarded(self) -> Iterator[None]:
        import wgpu

        try:
            yield
        except (wgpu.GPUError, RuntimeError) as error:
            detail = " ".join(str(error).split())
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "memory" in detail.lower():
                raise DeviceError(
                    f"{self.adapter} is out of memory; lower -ngl, --ctx-size or --gpu-memory"
                ) from error
            fault = "was lost" if "lost" in detail else f"failed ({detail:.300})"
            message = f"{self.adapter} {fault}; start again, or use --device cpu"
            raise DeviceError(message) from error

    def allocate(self, size: int, usage: str = "STORAGE|COPY_SRC|COPY_DST") -> Buffer:
        size = max(size + -size % _BUFFER_ALIGNMENT, _BUFFER_ALIGNMENT)
        self.counts.allocations += 1
        self.counts.bytes_held += size
        return self.handle.create_buffer(size=size, usage=usage)

    def free(self, buffer: Buffer) -> None:
        self.counts.bytes_held -= buffer.size
        buffer.destroy()

    def write(self, buffer: Buffer, data: NDArray[Any], offset: int = 0) -> None:
        flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        for first in range(0, len(flat), _MAX_STAGED_BYTES):
            piece = flat[first : first + _MAX_STAGED_BYTES]
            if self._staged_bytes + len(piece) > _MAX_STAGED_BYTES:
                self.read([Region(buffer, 0, 4)])  # Waiting for it frees the staging buffers.
            self._queue.write_buffer(buffer, offset + first, piece)
            self._staged_bytes += len(piece)
        self.counts.bytes_written += len(flat)

    def pin(self, memory: Bytes) -> None:
        """wgpu stages every upload, so it has no use for pinned memory."""

    def unpin(self, memory: Bytes) -> None:
        """Nothing has been pinned."""

    def upload(self, uploads: Sequence[Upload], meanwhile: Callable[[], object]) -> None:
        meanwhile()
        for each in uploads:
            self.write(*each)

    def read(self, regions: Sequence[Region]) -> list[Bytes]:
        commands = self.record(sum(region.size for region in regions))
        commands.fetch(regions)
        return self.submit(commands)()

    def _layout(self, writable: Writable) -> Any:
        if writable not in self._layouts:
            entries = [
                {
                    "binding": index,
                    "visibility": "COMPUTE",
                    "buffer": {"type": "storage" if is_written else "read-only-storage"},
                }
                for index, is_written in enumerate(writable)
            ]
            self._layouts[writable] = self.handle.create_bind_group_layout(entries=entries)
        return self._layouts[writable]

    def pipeline(self, source: str, writable: Writable) -> Any:
        """The compiled shader. Layers whose shaders have the same source share one."""
        if source not in self._pipelines:
            self.counts.allocations += 1
            layout = self.handle.create_pipeline_layout(bind_group_layouts=[self._layout(writable)])
            module = self.handle.create_shader_module(code=source)
            self._pipelines[source] = self.handle.create_compute_pipeline(
                layout=layout, compute={"module": module}
            )
        return self._pipelines[source]

    def bind_group(self, buffers: Sequence[Buffer], writable: Writable) -> Any:
        self.counts.allocations += 1
        entries = [
            {"binding": index, "resource": {"buffer": buffer}}
            for index, buffer in enumerate(buffers)
        ]
        return self.handle.create_bind_group(layout=self._layout(writable), entries=entries)

    def binder(self, buffer_of: Callable[[Array], Buffer]) -> Binder:
        pipelines: dict[tuple[Job, str], Any] = {}
        bind_groups: dict[Job, Any] = {}

        def bind(job: Job, shape: Shape) -> Dispatch | None:
            main, grid = job.plan(shape)
            if max(grid) > _MAX_GRID_SIZE:
                raise DeviceError("a step has too many rows for a GPU; lower --ubatch-size")
            if not all(grid):
                return None
            writable = tuple(job.shader.bindings.values())
            if (job, main) not in pipelines:
                pipelines[job, main] = self.pipeline(job.shader.source(main), writable)
            if job not in bind_groups:
                buffers = [buffer_of(array) for array, _ in job.shader.bindings]
                bind_groups[job] = self.bind_group(buffers, writable)
            return Dispatch(pipelines[job, main], bind_groups[job], grid)

        return bind

    def _take_readback_buffer(self, size: int) -> Buffer:
        """The smallest idle buffer that the host can map and that is large enough, or a new one."""
        fitting = [buffer for buffer in self._idle_readback_buffers if buffer.size >= size]
        if fitting:
            smallest = min(fitting, key=lambda buffer: buffer.size)
            self._idle_readback_buffers.remove(smallest)
            return smallest
        power_of_two = 1 << (size - 1).bit_length()
        return self.allocate(max(power_of_two, _MIN_READBACK_BYTES), "MAP_READ|COPY_DST")

    def record(self, fetch_bytes: int = 0) -> "Commands":
        readback_buffer = self._take_readback_buffer(fetch_bytes) if fetch_bytes else None
        return Commands(self.handle.create_command_encoder(), readback_buffer)

    def submit(self, commands: "Commands") -> Readback:
        self.counts.submissions += 1
        self.counts.dispatches += commands.dispatch_count
        self._queue.submit([commands.finish()])
        sizes = commands.fetched_sizes
        if not sum(sizes):
            self.discard(commands)
            return lambda: [np.empty(0, np.uint8)] * len(sizes)

        buffer = commands.readback_buffer
        staged_before = self._staged_bytes
        mapping = buffer.map_async("READ_NOSYNC", 0, sum(sizes))

        def wait_for_regions() -> list[Bytes]:
            mapping.sync_wait()
            data = np.frombuffer(buffer.read_mapped(), np.uint8)
            buffer.unmap()
            self._idle_readback_buffers.append(buffer)
            self._staged_bytes = max(self._staged_bytes - staged_before, 0)
            self.counts.bytes_read += len(data)
            return np.split(data, np.cumsum(sizes[:-1], dtype=int))

        return wait_for_regions

    def discard(self, commands: "Commands") -> None:
        if commands.readback_buffer:
            self._idle_readback_buffers.append(commands.readback_buffer)

    def time(self, dispatches: Sequence[Dispatch], *, together: bool) -> list[float]:
        count = 2 * len(dispatches)
        timestamps = self.allocate(count * _TIMESTAMP_BYTES, "QUERY_RESOLVE|COPY_SRC")
        if together and "timestamp-query" in self.adapter.features and count <= _MAX_TIMESTAMPS:
            seconds = self._time_together(dispatches, timestamps)
        else:
            seconds = [self._time_alone(dispatch, timestamps) for dispatch in dispatches]
        self.free(timestamps)
        return seconds

    def _time_alone(self, dispatch: Dispatch, any_buffer: Buffer) -> float:
        """Time one submission by the host's clock. It fetches a word only to be waited for."""
        commands = self.record(fetch_bytes=4)
        commands.run([dispatch])
        commands.fetch([Region(any_buffer, 0, 4)])
        return self._submit_timed(commands)[0]

    def _time_together(self, dispatches: Sequence[Dispatch], timestamps: Buffer) -> list[float]:
        """Time each dispatch of one submission by the GPU's clock."""
        count = 2 * len(dispatches)
        queries = self.handle.create_query_set(type="timestamp", count=count)
        commands = self.record(fetch_bytes=timestamps.size)
        for index, dispatch in enumerate(dispatches):
            timestamp_writes = {
                "query_set": queries,
                "beginning_of_pass_write_index": 2 * index,
                "end_of_pass_write_index": 2 * index + 1,
            }
            commands.run([dispatch], timestamp_writes)
        commands.encoder.resolve_query_set(queries, 0, count, timestamps, 0)
        commands.fetch([Region(timestamps, 0, count * _TIMESTAMP_BYTES)])
        elapsed, data = self._submit_timed(commands)
        ticks = data.view(np.uint64).astype(np.float64)
        durations = np.maximum(ticks[1::2] - ticks[::2], 1)
        # wgpu does not give a tick's length, so the ticks share out the time that the host saw.
        return [float(duration) for duration in durations * (elapsed / durations.sum())]

    def _submit_timed(self, commands: "Commands") -> tuple[float, Bytes]:
        commands.finish()
        started = time.perf_counter()
        (data,) = self.submit(commands)()
        return time.perf_counter() - started, data

    def close(self) -> None:
        """Drop every handle. wgpu frees whatever nothing refers to."""
        self._pipelines = {}
        self._layouts = {}
        self._idle_readback_buffers = []
        self._queue = None
        self.handle = None


class Commands:
    """The commands of one submission. Fetched regions go into `readback_buffer`, end to end."""

    def __init__(self, encoder: Any, readback_buffer: Buffer | None) -> None:
        self.encoder = encoder
        self.readback_buffer: Buffer = readback_buffer
        self.dispatch_count = 0
        self.fetched_sizes: list[int] = []
        self._finished = None

    def run(self, dispatches: Sequence[Dispatch], timestamp_writes: Any = None) -> None:
        # wgpu's Python wrappers take three times as long as its C functions. The errors that they
        # would check for are reported when the pass ends.
        from wgpu.backends.wgpu_native import ffi, lib

        compute_pass = self.encoder.begin_compute_pass(timestamp_writes=timestamp_writes)
        native = compute_pass._internal
        for pipeline, bind_group, grid in dispatches:
            lib.wgpuComputePassEncoderSetPipeline(native, pipeline._internal)
            lib.wgpuComputePassEncoderSetBindGroup(native, 0, bind_group._internal, 0, ffi.NULL)
            lib.wgpuComputePassEncoderDispatchWorkgroups(native, *grid)
        compute_pass.end()
        self.dispatch_count += len(dispatches)

    def copy(self, source: Region, destination: Buffer, offset: int = 0) -> None:
        if source.size:
            self.encoder.copy_buffer_to_buffer(
                source.buffer, source.offset, destination, offset, source.size
            )

    def fetch(self, regions: Sequence[Region]) -> None:
        for region in regions:
            self.copy(region, self.readback_buffer, sum(self.fetched_sizes))
            self.fetched_sizes.append(region.size)

    def finish(self) -> Any:
        if self._finished is None:
            self._finished = self.encoder.finish()
        return self._finished
