"""One GPU in use. Everything that reaches wgpu passes here, and is counted."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.backends.webgpu.adapters import Adapter
from stretto.base.errors import DeviceError

Buffer: TypeAlias = Any
Bytes: TypeAlias = NDArray[np.uint8]
Grid: TypeAlias = tuple[int, int, int]
Dispatch: TypeAlias = tuple[Any, Any, Grid]  # a pipeline, its bind group and its workgroups
Region: TypeAlias = tuple[Buffer, int, int]  # with its offset and size

STAGING_BYTES = 64 << 20  # on their way to the device at one time


@dataclass
class Counts:
    """Since the start."""

    submissions: int = 0
    dispatches: int = 0
    allocations: int = 0  # of buffers, bind groups and pipelines
    bytes_held: int = 0
    bytes_written: int = 0
    bytes_read: int = 0
    f32_retries: int = 0


class GpuContext:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.counts, self._staged = adapter, Counts(), 0
        self._pipelines: dict[str, Any] = {}
        self._layouts: dict[tuple[bool, ...], Any] = {}
        self._spare: list[Buffer] = []  # for reading back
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
            said = " ".join(str(error).split())
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "memory" in said.lower():
                raise DeviceError(
                    f"{self.adapter} is out of memory; lower -ngl, --ctx-size or --gpu-memory"
                ) from error
            what = "was lost" if "lost" in said else f"failed ({said:.300})"
            raise DeviceError(f"{self.adapter} {what}; start again, or use --device cpu") from error

    def allocate(self, size: int, usage: str = "STORAGE|COPY_SRC|COPY_DST") -> Buffer:
        size = max(size + -size % 16, 16)
        self.counts.allocations += 1
        self.counts.bytes_held += size
        return self.handle.create_buffer(size=size, usage=usage)

    def free(self, buffer: Buffer) -> None:
        self.counts.bytes_held -= buffer.size
        buffer.destroy()

    def write(self, buffer: Buffer, data: NDArray[Any], offset: int = 0) -> None:
        """It takes effect after what has been submitted, and before what will be."""
        flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        for first in range(0, len(flat), STAGING_BYTES):
            piece = flat[first : first + STAGING_BYTES]
            if self._staged + len(piece) > STAGING_BYTES:
                self.read([(buffer, 0, 4)])
            self._queue.write_buffer(buffer, offset + first, piece)
            self._staged += len(piece)
        self.counts.bytes_written += len(flat)

    def _layout(self, writes: tuple[bool, ...]) -> Any:
        if writes not in self._layouts:
            kinds = ["storage" if each else "read-only-storage" for each in writes]
            entries = [
                {"binding": n, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for n, kind in enumerate(kinds)
            ]
            self._layouts[writes] = self.handle.create_bind_group_layout(entries=entries)
        return self._layouts[writes]

    def pipeline(self, source: str, writes: tuple[bool, ...]) -> Any:
        if source not in self._pipelines:
            self.counts.allocations += 1
            self._pipelines[source] = self.handle.create_compute_pipeline(
                layout=self.handle.create_pipeline_layout(
                    bind_group_layouts=[self._layout(writes)]
                ),
                compute={"module": self.handle.create_shader_module(code=source)},
            )
        return self._pipelines[source]

    def group(self, buffers: Sequence[Buffer], writes: tuple[bool, ...]) -> Any:
        self.counts.allocations += 1
        entries = [{"binding": n, "resource": {"buffer": each}} for n, each in enumerate(buffers)]
        return self.handle.create_bind_group(layout=self._layout(writes), entries=entries)

    def mailbox(self, size: int) -> Buffer:
        """A buffer that the host can read. `submit` takes it back."""
        for buffer in self._spare:
            if buffer.size >= size:
                self._spare.remove(buffer)
                return buffer
        return self.allocate(max(1 << (size - 1).bit_length(), 4096), "MAP_READ|COPY_DST")

    def submit(self, commands: "Commands") -> Callable[[], list[Bytes]]:
        """The function that it returns waits for the regions that the commands fetch."""
        self.counts.submissions += 1
        self.counts.dispatches += commands.dispatches
        self._queue.submit([commands.finish()])
        box, sizes = commands.mailbox, commands.fetched
        if not sum(sizes):
            self.discard(commands)
            return lambda: [np.empty(0, np.uint8)] * len(sizes)
        staged, promise = self._staged, box.map_async("READ_NOSYNC", 0, sum(sizes))

        def result() -> list[Bytes]:
            promise.sync_wait()
            data = np.frombuffer(box.read_mapped(), np.uint8)
            box.unmap()
            self._spare = sorted([*self._spare, box], key=lambda buffer: buffer.size)
            self._staged = max(self._staged - staged, 0)
            self.counts.bytes_read += len(data)
            return np.split(data, np.cumsum(sizes[:-1], dtype=int))

        return result

    def read(self, regions: Sequence[Region]) -> list[Bytes]:
        commands = Commands(self, sum(size for _, _, size in regions))
        commands.fetch(regions)
        return self.submit(commands)()

    def discard(self, commands: "Commands") -> None:
        self._spare += [commands.mailbox] if commands.mailbox else []

    def time(self, dispatches: Sequence[Dispatch], *, together: bool) -> list[float]:
        """Seconds of each: by the GPU's clock in one submission, or by the host's in one each."""
        marks, seconds = self.allocate(16 * len(dispatches), "QUERY_RESOLVE|COPY_SRC"), []
        is_stamped = (
            together and "timestamp-query" in self.adapter.features and len(dispatches) <= 2048
        )
        for batch in [dispatches] if is_stamped else [[each] for each in dispatches]:
            commands, count = Commands(self, marks.size), 2 * len(batch)
            if is_stamped:
                queries = self.handle.create_query_set(type="timestamp", count=count)
                for n, each in enumerate(batch):
                    ends = {
                        "beginning_of_pass_write_index": 2 * n,
                        "end_of_pass_write_index": 2 * n + 1,
                    }
                    commands.run([each], {"query_set": queries, **ends})
                commands.encoder.resolve_query_set(queries, 0, count, marks, 0)
            else:
                commands.run(batch)
            commands.fetch([(marks, 0, 8 * count)])
            commands.finish()
            started = time.perf_counter()
            ticks = self.submit(commands)()[0].view(np.uint64).astype(np.float64)
            elapsed = time.perf_counter() - started
            # A tick's length is not told, so the ticks share out the time that the host saw.
            spans = np.maximum(ticks[1::2] - ticks[::2], 1)
            seconds += (spans * (elapsed / spans.sum())).tolist()
        self.free(marks)
        return seconds

    def close(self) -> None:
        """wgpu frees what nothing refers to."""
        self._pipelines, self._layouts, self._spare, self.handle, self._queue = (
            {},
            {},
            [],
            None,
            None,
        )


class Commands:
    """What one submission does. It may fetch `room` bytes in all."""

    def __init__(self, device: GpuContext, room: int = 0) -> None:
        self.encoder, self.dispatches = device.handle.create_command_encoder(), 0
        self.mailbox: Buffer = device.mailbox(room) if room else None
        self.fetched: list[int] = []
        self._finished = None

    def run(self, dispatches: Sequence[Dispatch], timestamps: Any = None) -> None:
        computing = self.encoder.begin_compute_pass(timestamp_writes=timestamps)
        # wgpu's own wrappers take thrice as long. A pass reports any error when it ends.
        from wgpu.backends.wgpu_native import ffi, lib

        own = computing._internal
        for pipeline, group, grid in dispatches:
            lib.wgpuComputePassEncoderSetPipeline(own, pipeline._internal)
            lib.wgpuComputePassEncoderSetBindGroup(own, 0, group._internal, 0, ffi.NULL)
            lib.wgpuComputePassEncoderDispatchWorkgroups(own, *grid)
        computing.end()
        self.dispatches += len(dispatches)

    def copy(self, source: Region, to: Buffer, offset: int = 0) -> None:
        if source[2]:
            self.encoder.copy_buffer_to_buffer(source[0], source[1], to, offset, source[2])

    def fetch(self, regions: Sequence[Region]) -> None:
        for region in regions:
            self.copy(region, self.mailbox, sum(self.fetched))
            self.fetched.append(region[2])

    def finish(self) -> Any:
        self._finished = self._finished or self.encoder.finish()
        return self._finished
