"""One NVIDIA GPU in use. `gpu.driver.Driver` documents the methods that all drivers share.

One stream keeps all commands in order, and a second one uploads experts beside them. A list of
commands that is submitted for the second time is captured as a CUDA graph, and from then on takes
one call. What changes from step to step is in the step's table, so no graph is ever patched.
"""

import ctypes
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cuda.binding import Constant, CudaError
from stretto.backends.cuda.cards import Card, explained, open_cuda
from stretto.backends.cuda.lowering.builder import Job
from stretto.backends.cuda.transfers import HostBuffer, Transfers
from stretto.backends.gpu.arrays import Array
from stretto.backends.gpu.driver import Binder, Bytes, Counts, Dispatch, Readback, Region, Upload
from stretto.backends.gpu.tables import Shape
from stretto.base.errors import DeviceError
from stretto.jit.nvptx import Ptx, PtxKernel, compile_ptx
from stretto.jit.targets import Target

_MAX_GRID_SIZE = 65535  # blocks along the second and third axes
_MAX_GRAPHS = 1024  # A layer with hybrid experts has two or three for each shape of step.
_MAX_GRAPH_NODES = 1 << 16  # in all graphs together, since each takes some of the GPU's memory
_LOG_BYTES = 2048


@dataclass(frozen=True, eq=False)
class Buffer:
    address: int
    size: int


class Function(NamedTuple):
    """A kernel that the driver has compiled."""

    handle: int
    threads: int


class Arguments:
    """The addresses that a kernel is launched with, in the form that the driver takes."""

    def __init__(self, addresses: Sequence[int]) -> None:
        self._values = (ctypes.c_uint64 * len(addresses))(*addresses)
        first = ctypes.addressof(self._values)
        self.pointers = (ctypes.c_void_p * len(addresses))(
            *range(first, first + 8 * len(addresses), 8)
        )


class _Copy(NamedTuple):
    source: int
    destination: int
    size: int


class _Fetch(NamedTuple):
    source: int
    offset: int  # in the host's buffer
    size: int


class Commands:
    """The commands of one submission. Equal lists of commands share a graph."""

    def __init__(self) -> None:
        self.items: list[Dispatch | _Copy | _Fetch] = []
        self.dispatch_count = 0
        self.fetched_sizes: list[int] = []

    def copy(self, source: Region, destination: Buffer, offset: int = 0) -> None:
        if source.size:
            start = source.buffer.address + source.offset
            self.items.append(_Copy(start, destination.address + offset, source.size))

    def run(self, dispatches: Sequence[Dispatch]) -> None:
        self.items += dispatches
        self.dispatch_count += len(dispatches)

    def fetch(self, regions: Sequence[Region]) -> None:
        for buffer, offset, size in regions:
            if size:
                self.items.append(_Fetch(buffer.address + offset, sum(self.fetched_sizes), size))
            self.fetched_sizes.append(size)

    def finish(self) -> None:
        """Nothing can be done ahead: a graph is found, or captured, when the list is submitted."""


@dataclass
class _Graph:
    """A list of commands that has been submitted, and its graph once it has come a second time."""

    nodes: int
    last_use: int
    handle: int = 0


class CudaDriver:
    """A card's primary context, with everything that has been allocated in it."""

    overlaps_uploads = True

    def __init__(self, card: Card, target: Target) -> None:
        self.card = card
        self.counts = Counts()
        self._target = target
        self._cuda = cuda = open_cuda()
        self._buffers: set[Buffer] = set()
        self._functions: dict[str, Function] = {}  # by their PTX
        self._graphs: dict[Hashable, _Graph] = {}
        self._pinned: list[Bytes] = []
        self._releases: list[tuple[str, int]] = []  # the calls that free the other handles
        with explained(card):
            self._device = cuda.get("cuDeviceGet", card.number)
            self._context = cuda.get("cuDevicePrimaryCtxRetain", self._device)
        self._stream = self._upload_stream = 0
        self._transfers = Transfers(cuda, 0)
        try:
            with self.guarded():
                self._stream = self._new_stream()
                self._upload_stream = self._new_stream()
                self._handover = self._new_event(Constant.CU_EVENT_DISABLE_TIMING)
                self._transfers = Transfers(cuda, self._stream)
        except DeviceError:
            self.close()
            raise

    def _new_stream(self) -> int:
        stream = self._cuda.get("cuStreamCreate", Constant.CU_STREAM_NON_BLOCKING)
        self._releases.append(("cuStreamDestroy_v2", stream))
        return stream

    def _new_event(self, flags: int) -> int:
        event = self._cuda.get("cuEventCreate", flags)
        self._releases.append(("cuEventDestroy_v2", event))
        return event

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """It also makes the context current, which each thread must do for itself."""
        with explained(self.card):
            self._cuda.cuCtxSetCurrent(self._context)
            yield

    def _release(self, calls: Sequence[tuple[str, int]]) -> None:
        """Wait for the GPU, and make calls that free things. After a fault, all of them fail."""
        streams = filter(None, (self._stream, self._upload_stream))
        waits = [("cuStreamSynchronize", stream) for stream in streams]
        for name, argument in [("cuCtxSetCurrent", self._context), *waits, *calls]:
            with suppress(CudaError):
                getattr(self._cuda, name)(argument)

    def allocate(self, size: int) -> Buffer:
        size = max(size, 1)
        buffer = Buffer(self._cuda.get("cuMemAlloc_v2", size), size)
        self._buffers.add(buffer)
        self.counts.allocations += 1
        self.counts.bytes_held += size
        self._cuda.cuMemsetD8Async(buffer.address, 0, size, self._stream)
        return buffer

    def free(self, buffer: Buffer) -> None:
        if buffer in self._buffers:
            self._buffers.remove(buffer)
            self.counts.bytes_held -= buffer.size
            # A graph may name the buffer, whose address a later one could get.
            self._release(
                [*self._forget_graphs(list(self._graphs)), ("cuMemFree_v2", buffer.address)]
            )

    def write(self, buffer: Buffer, data: NDArray[Any], offset: int = 0) -> None:
        flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        if offset + len(flat) > buffer.size:
            raise ValueError("a write reaches past the end of its buffer")
        self._transfers.upload(buffer.address + offset, flat)
        self.counts.bytes_written += len(flat)

    def pin(self, memory: Bytes) -> None:
        # If the system will not lock so much, the driver stages each upload, which is only slower.
        with suppress(CudaError):
            self._cuda.cuMemHostRegister_v2(memory.ctypes.data, memory.nbytes, 0)
            self._pinned.append(memory)

    def unpin(self, memory: Bytes) -> None:
        """It waits for the uploads, so the memory may be freed afterwards."""
        calls = [
            ("cuMemHostUnregister", each.ctypes.data) for each in self._pinned if each is memory
        ]
        self._pinned = [each for each in self._pinned if each is not memory]
        self._release(calls)

    def upload(self, uploads: Sequence[Upload], meanwhile: Callable[[], object]) -> None:
        cuda = self._cuda
        self._hand_over(self._stream, self._upload_stream)
        for buffer, data, offset in uploads:
            address = buffer.address + offset
            cuda.cuMemcpyHtoDAsync_v2(address, data.ctypes.data, data.nbytes, self._upload_stream)
            self.counts.bytes_written += data.nbytes
        meanwhile()
        self._hand_over(self._upload_stream, self._stream)

    def _hand_over(self, stream: int, to_stream: int) -> None:
        """Have later commands of `to_stream` wait for those that `stream` has now."""
        self._cuda.cuEventRecord(self._handover, stream)
        self._cuda.cuStreamWaitEvent(to_stream, self._handover, 0)

    def read(self, regions: Sequence[Region]) -> list[Bytes]:
        commands = Commands()
        commands.fetch(regions)
        return self.submit(commands)()

    def _load(self, ptx: Ptx) -> Function:
        """The driver compiles PTX for the card, and keeps the result in a cache of its own."""
        if ptx.text not in self._functions:
            log = ctypes.create_string_buffer(_LOG_BYTES)
            options = (ctypes.c_int * 2)(
                Constant.CU_JIT_ERROR_LOG_BUFFER, Constant.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES
            )
            values = (ctypes.c_void_p * 2)(ctypes.addressof(log), _LOG_BYTES)
            try:
                module = self._cuda.get("cuModuleLoadDataEx", ptx.text.encode(), 2, options, values)
            except CudaError as error:
                detail = " ".join(log.value.decode(errors="replace").replace(";", ",").split())
                raise CudaError(
                    f"{error} of {ptx.name} {detail:.200}".rstrip(), error.status
                ) from error
            self._releases.append(("cuModuleUnload", module))
            self.counts.allocations += 1
            handle = self._cuda.get("cuModuleGetFunction", module, ptx.name.encode())
            self._functions[ptx.text] = Function(handle, ptx.threads)
        return self._functions[ptx.text]

    def prepare(
        self, kernel: PtxKernel, buffer_at: Callable[[int], Buffer]
    ) -> tuple[Function, Arguments]:
        """A kernel's function and arguments. `buffer_at` gives a parameter's buffer by number."""
        ptx = compile_ptx(kernel, self._target)
        return self._load(ptx), Arguments([buffer_at(number).address for number in ptx.parameters])

    def binder(self, buffer_of: Callable[[Array], Buffer]) -> Binder:
        prepared: dict[tuple[Job, int], tuple[Function, Arguments]] = {}

        def bind(job: Job, shape: Shape) -> Dispatch | None:
            kernel, grid = job.plan(shape)
            if not all(grid):
                return None
            if max(grid[1:]) > _MAX_GRID_SIZE:
                raise DeviceError(f"a layer is too wide for {self.card}; use --device cpu")
            key = (job, id(kernel))  # A job keeps its kernels alive, and they are slow to hash.
            if key not in prepared:
                prepared[key] = self.prepare(kernel, lambda number: buffer_of(job.arrays[number]))
            return Dispatch(*prepared[key], grid)

        return bind

    def record(self, fetch_bytes: int = 0) -> Commands:
        return Commands()

    def discard(self, commands: Commands) -> None:
        """A list of commands holds nothing until it is submitted."""

    def submit(self, commands: Commands) -> Readback:
        self.counts.submissions += 1
        self.counts.dispatches += commands.dispatch_count
        sizes = commands.fetched_sizes
        total = sum(sizes)
        allocations = self._transfers.allocations
        landing = self._transfers.take_landing(total) if total else None
        self.counts.allocations += self._transfers.allocations - allocations
        if graph := self._graph_for(commands, landing):
            self._cuda.cuGraphLaunch(graph, self._stream)
        else:
            self._issue(commands.items, landing)
        if landing:
            self._cuda.cuEventRecord(landing.event, self._stream)

        def wait_for_regions() -> list[Bytes]:
            data = self._transfers.collect(landing, total) if landing else np.empty(0, np.uint8)
            self.counts.bytes_read += total
            return [data[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]

        return wait_for_regions

    def _issue(
        self, items: Sequence[Dispatch | _Copy | _Fetch], landing: HostBuffer | None
    ) -> None:
        cuda = self._cuda
        stream = self._stream
        for item in items:
            if isinstance(item, Dispatch):
                function, arguments, grid = item
                block = (function.threads, 1, 1)
                cuda.cuLaunchKernel(
                    function.handle, *grid, *block, 0, stream, arguments.pointers, None
                )
            elif isinstance(item, _Copy):
                cuda.cuMemcpyDtoDAsync_v2(item.destination, item.source, item.size, stream)
            else:
                assert landing
                cuda.cuMemcpyDtoHAsync_v2(
                    landing.address + item.offset, item.source, item.size, stream
                )

    def _graph_for(self, commands: Commands, landing: HostBuffer | None) -> int:
        """The graph of these commands, or 0 if they are new or gain nothing from one."""
        if commands.dispatch_count < 2 or (landing and not landing.is_pinned):
            return 0
        now = self.counts.submissions
        graph = self._graphs.setdefault(
            (landing, *commands.items), _Graph(len(commands.items), now)
        )
        if graph.last_use == now:
            self._limit_graphs()
            return 0
        graph.last_use = now
        if not graph.handle:
            graph.handle = self._capture(commands, landing)
        return graph.handle

    def _capture(self, commands: Commands, landing: HostBuffer | None) -> int:
        cuda = self._cuda
        captured = ctypes.c_void_p()
        cuda.cuStreamBeginCapture_v2(self._stream, Constant.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            self._issue(commands.items, landing)
        finally:
            cuda.cuStreamEndCapture(self._stream, ctypes.byref(captured))
        try:
            self.counts.allocations += 1
            return cuda.get("cuGraphInstantiateWithFlags", captured, 0)
        finally:
            cuda.cuGraphDestroy(captured)

    def _limit_graphs(self) -> None:
        """When there are too many, forget the half that has gone unused the longest."""
        nodes = sum(graph.nodes for graph in self._graphs.values())
        if len(self._graphs) > _MAX_GRAPHS or nodes > _MAX_GRAPH_NODES:
            oldest_first = sorted(self._graphs, key=lambda key: self._graphs[key].last_use)
            self._release(self._forget_graphs(oldest_first[: len(oldest_first) // 2]))

    def _forget_graphs(self, keys: Sequence[Hashable]) -> list[tuple[str, int]]:
        """Return the calls that destroy them."""
        handles = [self._graphs.pop(key).handle for key in keys]
        return [("cuGraphExecDestroy", handle) for handle in handles if handle]

    def time(self, dispatches: Sequence[Dispatch], *, together: bool) -> list[float]:
        """The GPU's own clock times each dispatch, so it makes no difference how they are sent."""
        cuda = self._cuda
        events = [
            cuda.get("cuEventCreate", Constant.CU_EVENT_DEFAULT) for _ in range(len(dispatches) + 1)
        ]
        try:
            cuda.cuEventRecord(events[0], self._stream)
            for dispatch, event in zip(dispatches, events[1:], strict=True):
                self._issue([dispatch], None)
                cuda.cuEventRecord(event, self._stream)
            cuda.cuEventSynchronize(events[-1])
            milliseconds = ctypes.c_float()
            seconds = []
            for start, end in pairwise(events):
                cuda.cuEventElapsedTime(ctypes.byref(milliseconds), start, end)
                seconds.append(milliseconds.value / 1000)
            return seconds
        finally:
            self._release([("cuEventDestroy_v2", event) for event in events])

    def close(self) -> None:
        """Free everything. The driver resets a context when its last user has released it."""
        if not self._context:
            return
        self._release(
            [
                *self._forget_graphs(list(self._graphs)),
                *(("cuMemHostUnregister", memory.ctypes.data) for memory in self._pinned),
                *(("cuMemFree_v2", buffer.address) for buffer in self._buffers),
                *self._transfers.releases(),
                *reversed(self._releases),
                ("cuDevicePrimaryCtxRelease_v2", self._device),
            ]
        )
        self._context = 0
        self._buffers.clear()
        self._pinned.clear()
        self.counts.bytes_held = 0
