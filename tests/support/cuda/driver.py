"""The functions of NVIDIA's driver API that Stretto calls, with the rules of the real ones."""

import ctypes
import threading
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from itertools import count
from math import prod
from typing import NamedTuple

import numpy as np

from stretto.backends.cuda.binding import PROTOTYPES
from stretto.jit import memory
from tests.support.cuda.streams import Mark, Stream, nothing_seen
from tests.support.ptx.assembler import assemble
from tests.support.ptx.faults import Fault, Kind
from tests.support.ptx.machine import Machine
from tests.support.ptx.state import EVERY_DEVICE, MAX_STREAMS


class Constant(IntEnum):
    """Values of `cuda.h`, under their names there."""

    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NOT_INITIALIZED = 3
    CUDA_ERROR_NO_DEVICE = 100
    CUDA_ERROR_INVALID_DEVICE = 101
    CUDA_ERROR_INVALID_CONTEXT = 201
    CUDA_ERROR_INVALID_PTX = 218
    CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222
    CUDA_ERROR_INVALID_HANDLE = 400
    CUDA_ERROR_NOT_FOUND = 500
    CUDA_ERROR_NOT_READY = 600
    CUDA_ERROR_ILLEGAL_ADDRESS = 700
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712
    CUDA_ERROR_LAUNCH_FAILED = 719
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901
    CUDA_ERROR_UNKNOWN = 999
    CU_DEVICE_ATTRIBUTE_CLOCK_RATE = 13
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
    CU_DEVICE_ATTRIBUTE_INTEGRATED = 18
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    CU_STREAM_NON_BLOCKING = 1
    CU_EVENT_DISABLE_TIMING = 2
    CU_JIT_ERROR_LOG_BUFFER = 5
    CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6


C = Constant
_ERROR_NAMES = {value: name for name, value in C.__members__.items() if "ERROR_" in name[:11]}
# After one of these, every call on that card fails until the process ends.
_STICKY = (C.CUDA_ERROR_ILLEGAL_ADDRESS, C.CUDA_ERROR_LAUNCH_FAILED)
_BEFORE_INIT = ("cuInit", "cuDriverGetVersion", "cuGetErrorName")
_WITHOUT_CONTEXT = (*_BEFORE_INIT, "cuDevice", "cuCtxSetCurrent")
_NOT_IN_CAPTURE = (
    *("cuMemAlloc", "cuMemFree", "cuMemHost", "cuModuleLoad", "cuModuleUnload"),
    *("cuStreamSynchronize", "cuEventSynchronize", "cuCtxSynchronize"),
)
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_SHARED_BYTES = 48 << 10  # unless a kernel opts in to more
# Simulated time, so that timings are positive and repeatable.
_SECONDS_PER_LAUNCH = 1e-6
_SECONDS_PER_INSTRUCTION = 1e-9
_SECONDS_PER_BYTE = 1e-10


class Card(NamedTuple):
    capability: tuple[int, int] = (8, 0)
    memory: int = 1 << 30
    name: str = "Interpreted GPU"
    multiprocessors: int = 4
    is_integrated: bool = False


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]


class _Failure(Exception):
    """A status that a correct program may meet, and so is no fault."""

    def __init__(self, status):
        self.status = status


@dataclass
class _Context:
    device: int
    references: int = 0
    error: int = 0


@dataclass
class _Module:
    device: int
    kernel: object
    is_loaded: bool = True


@dataclass
class _Function:
    device: int
    module: _Module


@dataclass
class _Event:
    device: int
    has_timing: bool
    mark: Mark | None = None


@dataclass
class _Graph:
    device: int
    nodes: list = field(default_factory=list)


class _Executable(_Graph):
    pass


def _host_bytes(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def _require(condition, complaint):
    if not condition:
        raise Fault(Kind.MISUSE, complaint)


class FakeCuda:
    """Stands where the driver's ctypes library stands.

    What a real driver would let pass, or would answer with an error that only a mistake in the
    caller explains, is kept in `faults`. With `interprets` off, kernels and copies do nothing.
    """

    def __init__(self, cards=None, *, version=13000, check_races=True, interprets=True):
        self.cards = [Card()] if cards is None else list(cards)
        self.version = version
        self.interprets = interprets
        self.machine = Machine(check_races=check_races)
        self.calls = Counter()
        self.launches = []  # that have run
        self.modules = []  # the text of each that was loaded
        self.faults = []
        self._contexts = [_Context(device) for device in range(len(self.cards))]
        self._objects = {}
        self._handles = count(0x1000, 16)
        self._is_initialised = False
        self._thread = threading.local()
        self._lock = threading.RLock()
        self._host_seen = nothing_seen()
        self._snapshots = {}  # the range of pinned memory that each pending upload reads
        self._failures = {}
        self._kept_alive = []

    # For tests

    def fail(self, name, status, *, after=0):
        """Have one call return `status`, once `after` more calls of that function have passed."""
        self._failures[name, self.calls[name] + after + 1] = status

    def check(self):
        """Finish all work, and raise the first fault."""
        with self._lock:
            for device in range(len(self.cards)):
                self._finish(device)
        if self.faults:
            raise self.faults[0]

    def bytes_held(self, device=0):
        allocations = self.machine.allocations.values()
        return sum(len(each.data) for each in allocations if each.device == device)

    # Calls

    def __getattr__(self, name):
        if name not in PROTOTYPES:
            raise AttributeError(name)
        method = getattr(self, f"_{name}")
        # ctypes would hand a callback a copy of a `char *`, which may be a buffer to fill.
        types = [ctypes.c_void_p if each is ctypes.c_char_p else each for each in PROTOTYPES[name]]
        callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(partial(self._call, name, method))
        self._kept_alive.append(callback)
        setattr(self, name, ctypes.cast(callback, type(callback)))
        return getattr(self, name)

    def _call(self, name, method, *arguments):
        with self._lock:
            self.calls[name] += 1
            try:
                self._admit(name)
                method(*arguments)
                if not name.startswith(_WITHOUT_CONTEXT):
                    return self._context.error
            except _Failure as failure:
                return failure.status
            except Exception as error:  # ctypes would print it, and return nonsense.
                error.add_note(f"in {name}")
                self.faults.append(error)
                return C.CUDA_ERROR_UNKNOWN
            return 0

    def _admit(self, name):
        needs_context = not name.startswith(_WITHOUT_CONTEXT)
        _require(self._is_initialised or name in _BEFORE_INIT, "cuInit was not called")
        if needs_context:
            _require(self._context and self._context.references, "this thread has no context")
        if status := self._failures.pop((name, self.calls[name]), 0):
            if status in _STICKY and needs_context:
                self._context.error = status
            raise _Failure(status)
        if needs_context and self._context.error:
            raise _Failure(self._context.error)
        if name.startswith(_NOT_IN_CAPTURE):
            for stream in self._streams():
                if stream.capturing_thread == threading.get_ident():
                    stream.is_capture_spoilt = True
                    raise Fault(Kind.MISUSE, f"{name} while this thread captures a graph")

    @property
    def _context(self):
        return getattr(self._thread, "context", None)

    @property
    def _device(self):
        return self._context.device

    def _add(self, out, created):
        out[0] = next(self._handles)
        self._objects[out[0]] = created

    def _get(self, handle, kind, *, any_device=False):
        found = self._objects.get(handle)
        _require(type(found) is kind, f"{handle} is no live {kind.__name__.strip('_').lower()}")
        _require(any_device or found.device == self._device, "the handle is of another context")
        return found

    def _remove(self, handle, kind):
        found = self._get(handle, kind, any_device=True)
        del self._objects[handle]
        return found

    # Devices and contexts

    def _cuInit(self, flags):
        if not self.cards:
            raise _Failure(C.CUDA_ERROR_NO_DEVICE)
        self._is_initialised = True

    def _cuDriverGetVersion(self, out):
        out[0] = self.version

    def _cuGetErrorName(self, status, out):
        if status not in _ERROR_NAMES:
            raise _Failure(C.CUDA_ERROR_INVALID_VALUE)
        name = _ERROR_NAMES[status] + (f" [{self.faults[0]}]" if self.faults else "")
        self._kept_alive.append(ctypes.create_string_buffer(name.encode()))
        out[0] = ctypes.addressof(self._kept_alive[-1])

    def _card(self, device):
        if not 0 <= device < len(self.cards):
            raise _Failure(C.CUDA_ERROR_INVALID_DEVICE)
        return self.cards[device]

    def _cuDeviceGetCount(self, out):
        out[0] = len(self.cards)

    def _cuDeviceGet(self, out, ordinal):
        self._card(ordinal)
        out[0] = ordinal

    def _cuDeviceGetName(self, buffer, size, device):
        name = self._card(device).name.encode()[: size - 1] + b"\0"
        ctypes.memmove(buffer, name, len(name))

    def _cuDeviceTotalMem_v2(self, out, device):
        out[0] = self._card(device).memory

    def _cuDeviceGetAttribute(self, out, attribute, device):
        card = self._card(device)
        out[0] = {
            C.CU_DEVICE_ATTRIBUTE_CLOCK_RATE: 1_000_000,
            C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: card.multiprocessors,
            C.CU_DEVICE_ATTRIBUTE_INTEGRATED: card.is_integrated,
            C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: card.capability[0],
            C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: card.capability[1],
        }[attribute]

    def _cuDevicePrimaryCtxRetain(self, out, device):
        self._card(device)
        self._contexts[device].references += 1
        out[0] = device + 1

    def _cuDevicePrimaryCtxRelease_v2(self, device):
        """The last release destroys everything that the context holds."""
        context = self._contexts[device]
        _require(context.references, "the context was released more often than retained")
        context.references -= 1
        if not context.references:
            self._finish(device)
            self._objects = {h: each for h, each in self._objects.items() if each.device != device}
            for allocation in list(self.machine.allocations.values()):
                if allocation.device == device:
                    self.machine.free(allocation.start)

    def _cuCtxSetCurrent(self, handle):
        self._thread.context = self._contexts[handle - 1] if handle else None

    def _cuCtxSynchronize(self):
        self._finish(self._device)

    # Memory

    def _cuMemGetInfo_v2(self, free, total):
        total[0] = self.cards[self._device].memory
        free[0] = total[0] - self.bytes_held(self._device)

    def _cuMemAlloc_v2(self, out, size):
        _require(size, "an allocation of no bytes")
        if self.bytes_held(self._device) + size > self.cards[self._device].memory:
            raise _Failure(C.CUDA_ERROR_OUT_OF_MEMORY)
        out[0] = self.machine.allocate(size, self._device).start

    def _release(self, address, device):
        """The driver waits for the device before it frees memory."""
        allocation = self.machine.allocations.get(address)
        _require(allocation and allocation.device == device, "that memory is not allocated")
        self._finish(self._device)
        self.machine.free(address)

    def _cuMemFree_v2(self, address):
        self._release(address, self._device)

    def _cuMemHostAlloc(self, out, size, flags):
        _require(size, "an allocation of no bytes")
        data = memory.allocate(size)
        if self.interprets:  # Otherwise nothing arrives here, and zeros read as valid tokens.
            data[: 1 << 20] = 0xFF
        out[0] = self.machine.pin(data).start

    def _cuMemHostRegister_v2(self, address, size, flags):
        _require(size, "an allocation of no bytes")
        for start, allocation in self.machine.allocations.items():
            if start < address + size and address < start + len(allocation.data):
                raise _Failure(C.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        self.machine.pin(_host_bytes(address, size))

    def _cuMemFreeHost(self, address):
        self._release(address, EVERY_DEVICE)

    _cuMemHostUnregister = _cuMemFreeHost

    # Work. A node is called when it is queued, and returns the function of an `Order` that runs it.

    def _submit(self, stream, nodes):
        if stream.capture is not None:
            stream.capture.extend(nodes)
        elif self.interprets:
            for node in nodes:
                stream.enqueue(partial(self._run, stream, node()), self._host_seen)
        else:
            stream.enqueue(partial(self._run, stream, lambda order: 0), self._host_seen)

    def _run(self, stream, work, order):
        context = self._contexts[stream.device]
        try:
            if not context.error:
                stream.seconds += _SECONDS_PER_LAUNCH + work(order)
        except Fault as fault:
            self.faults.append(fault)
            context.error = C.CUDA_ERROR_ILLEGAL_ADDRESS

    def _is_pinned(self, address, size, stream):
        is_pinned = self.machine.find(address) is not None
        _require(is_pinned or stream.capture is None, "a graph copies pageable memory")
        _require(is_pinned or not self.machine.find(address + size - 1), "partly pinned memory")
        return is_pinned

    def _cuMemsetD8Async(self, address, value, size, handle):
        def fill(order):
            self.machine.access(address, size, order, writes=True)[:] = value
            return size * _SECONDS_PER_BYTE

        self._submit(self._get(handle, Stream), [lambda: fill])

    def _cuMemcpyDtoDAsync_v2(self, target, source, size, handle):
        _require(abs(target - source) >= size, "a copy's two ranges overlap")

        def copy(order):
            data = self.machine.access(source, size, order, writes=False)
            self.machine.access(target, size, order, writes=True)[:] = data
            return size * _SECONDS_PER_BYTE

        self._submit(self._get(handle, Stream), [lambda: copy])

    def _cuMemcpyHtoDAsync_v2(self, target, source, size, handle):
        """Pageable memory is read before the call returns, and pinned memory when the copy runs."""
        stream = self._get(handle, Stream)
        is_pinned = self._is_pinned(source, size, stream)

        def node():
            _require(not is_pinned or self.machine.find(source), "the pinned memory was freed")
            snapshot = _host_bytes(source, size).copy()
            key = object()
            self._snapshots[key] = range(source, source + size)

            def copy(order):
                data = (
                    self.machine.access(source, size, order, writes=False)
                    if is_pinned
                    else snapshot
                )
                if self._snapshots.pop(key, None) and not np.array_equal(data, snapshot):
                    raise Fault(Kind.HOST_RACE, f"an upload of {size} bytes")
                self.machine.access(target, size, order, writes=True)[:] = data
                return size * _SECONDS_PER_BYTE

            return copy

        self._submit(stream, [node])

    def _cuMemcpyDtoHAsync_v2(self, target, source, size, handle):
        """A copy to pageable memory is over when the call returns."""
        stream = self._get(handle, Stream)
        is_pinned = self._is_pinned(target, size, stream)

        def copy(order):
            data = self.machine.access(source, size, order, writes=False)
            if is_pinned:
                self.machine.access(target, size, order, writes=True)
            _host_bytes(target, size)[:] = data
            for key, read in list(self._snapshots.items()):  # This change is not the host's.
                if read.start < target + size and target < read.stop:
                    del self._snapshots[key]
            return size * _SECONDS_PER_BYTE

        self._submit(stream, [lambda: copy])
        if not is_pinned:
            self._wait(stream.mark(self._host_seen))

    # Modules and launches

    def _cuModuleLoadDataEx(self, out, image, option_count, options, values):
        text = ctypes.string_at(image).decode()
        kernel = assemble(text)
        major, minor = self.cards[self._device].capability
        # CUDA 11.0 came with PTX 7.0, 12.0 with 8.0, and so on. 12.6 added none.
        release, update = divmod(self.version // 10, 100)
        newest_isa = (release - 4, update - 1 if release == 12 and update > 5 else update)
        if kernel.entry.isa > newest_isa:
            status, log = C.CUDA_ERROR_UNSUPPORTED_PTX_VERSION, b"Unsupported .version"
        elif kernel.entry.architecture > 10 * major + minor:
            status, log = C.CUDA_ERROR_INVALID_PTX, b"SM version is higher than the device's"
        else:
            self.modules.append(text)
            self._add(out, _Module(self._device, kernel))
            return
        given = {options[number]: values[number] for number in range(option_count)}
        if buffer := given.get(C.CU_JIT_ERROR_LOG_BUFFER):
            log = log[: given[C.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES] - 1] + b"\0"
            ctypes.memmove(buffer, log, len(log))
        raise _Failure(status)

    def _cuModuleUnload(self, handle):
        self._finish(self._device)
        self._remove(handle, _Module).is_loaded = False

    def _cuModuleGetFunction(self, out, handle, name):
        module = self._get(handle, _Module)
        if ctypes.string_at(name).decode() != module.kernel.entry.name:
            raise _Failure(C.CUDA_ERROR_NOT_FOUND)
        self._add(out, _Function(self._device, module))

    def _cuLaunchKernel(self, function, *rest):
        *sizes, dynamic_bytes, stream, parameters, extra = rest
        grid, block = tuple(sizes[:3]), tuple(sizes[3:])
        module = self._get(function, _Function).module
        entry = module.kernel.entry
        shared = sum(each.size or 0 for each in entry.variables if each.space == "shared")
        _require(not extra, "parameters in `extra` are not modelled")
        _require(
            all(0 < n <= most for n, most in zip(grid, _MAX_GRID, strict=True)), f"grid {grid}"
        )
        _require(0 < prod(block) <= entry.max_threads, f"block {block}")
        _require(entry.required_block in (None, block), f"block {block}")
        _require(shared + dynamic_bytes <= _MAX_SHARED_BYTES, "too much shared memory")
        arguments = [
            ctypes.string_at(parameters[number], parameter.size)
            for number, parameter in enumerate(entry.parameters)
        ]

        def launch(order):
            _require(module.is_loaded, "the kernel's module was unloaded")
            self.launches.append(Launch(entry.name, grid, block))
            before = self.machine.executed
            self.machine.launch(module.kernel, grid, block, arguments, order, dynamic_bytes)
            return (self.machine.executed - before) * _SECONDS_PER_INSTRUCTION

        self._submit(self._get(stream, Stream), [lambda: launch])

    # Streams and events

    def _streams(self):
        return [each for each in self._objects.values() if isinstance(each, Stream)]

    def _wait(self, mark):
        mark.stream.run_to(mark)
        self._host_seen = np.maximum(self._host_seen, mark.seen)

    def _finish(self, device):
        for stream in self._streams():
            if stream.device == device:
                self._wait(stream.mark(self._host_seen))

    def _not_capturing(self, handle):
        stream = self._get(handle, Stream)
        _require(stream.capture is None, "the stream is capturing a graph")
        return stream

    def _cuStreamCreate(self, out, flags):
        _require(flags == C.CU_STREAM_NON_BLOCKING, "the default stream's waits are not modelled")
        number = min(set(range(MAX_STREAMS)) - {stream.number for stream in self._streams()})
        self._add(out, Stream(self.machine, self._device, number))

    def _cuStreamDestroy_v2(self, handle):
        self._cuStreamSynchronize(handle)
        self._remove(handle, Stream)

    def _cuStreamSynchronize(self, handle):
        self._wait(self._not_capturing(handle).mark(self._host_seen))

    def _cuStreamWaitEvent(self, handle, event, flags):
        if mark := self._get(event, _Event, any_device=True).mark:
            self._not_capturing(handle).wait_for(mark, self._host_seen)

    def _cuEventCreate(self, out, flags):
        self._add(out, _Event(self._device, has_timing=not flags & C.CU_EVENT_DISABLE_TIMING))

    def _cuEventDestroy_v2(self, handle):
        self._remove(handle, _Event)

    def _cuEventRecord(self, event, handle):
        self._get(event, _Event).mark = self._not_capturing(handle).mark(self._host_seen)

    def _cuEventSynchronize(self, event):
        if mark := self._get(event, _Event, any_device=True).mark:
            self._wait(mark)

    def _cuEventQuery(self, event):
        """Work ends only after the host has once found it unfinished."""
        mark = self._get(event, _Event, any_device=True).mark
        if mark and mark.seen is None:
            mark.stream.run_to(mark)
            raise _Failure(C.CUDA_ERROR_NOT_READY)
        self._cuEventSynchronize(event)

    def _cuEventElapsedTime(self, out, *handles):
        start, end = events = [self._get(handle, _Event) for handle in handles]
        _require(all(each.has_timing and each.mark for each in events), "the events have no times")
        _require(all(each.mark.seen is not None for each in events), "the events are not reached")
        out[0] = 1000 * (end.mark.seconds - start.mark.seconds)

    # Graphs

    def _cuStreamBeginCapture_v2(self, handle, mode):
        stream = self._not_capturing(handle)
        stream.capture = []
        stream.capturing_thread = threading.get_ident()
        stream.is_capture_spoilt = False

    def _cuStreamEndCapture(self, handle, out):
        stream = self._get(handle, Stream)
        _require(stream.capturing_thread == threading.get_ident(), "this thread began no capture")
        graph = _Graph(self._device, stream.capture)
        stream.capture = None
        stream.capturing_thread = None
        if stream.is_capture_spoilt:
            raise _Failure(C.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        self._add(out, graph)

    def _cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._add(out, _Executable(self._device, self._get(graph, _Graph).nodes))

    def _cuGraphLaunch(self, graph, handle):
        self._submit(self._not_capturing(handle), self._get(graph, _Executable).nodes)

    def _cuGraphDestroy(self, handle):
        self._remove(handle, _Graph)

    def _cuGraphExecDestroy(self, handle):
        self._remove(handle, _Executable)
