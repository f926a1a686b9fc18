"""Page-locked host memory, through which data reaches a GPU and comes back without a wait."""

import ctypes
from dataclasses import dataclass

import numpy as np

from stretto.backends.cuda.binding import Constant, Cuda
from stretto.backends.gpu.driver import Bytes

_RING_HALF_BYTES = 4 << 20
_ALIGNMENT = 64
_MIN_LANDING_BYTES = 4096
_MAX_PINNED_LANDING_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class HostBuffer:
    """Host memory, with an event that tells when the GPU is done with it."""

    memory: Bytes
    address: int
    event: int
    is_pinned: bool


class Transfers:
    """The host's buffers for one stream."""

    def __init__(self, cuda: Cuda, stream: int) -> None:
        self.allocations = 0
        self._cuda = cuda
        self._stream = stream
        self._buffers: list[HostBuffer] = []
        self._idle_landings: list[HostBuffer] = []
        self._ring: list[HostBuffer] = []  # Its first half is being filled.
        self._filled_bytes = 0

    def _allocate(self, size: int, *, is_pinned: bool = True) -> HostBuffer:
        self.allocations += 1
        event = self._cuda.get("cuEventCreate", Constant.CU_EVENT_DISABLE_TIMING)
        if is_pinned:
            address = self._cuda.get("cuMemHostAlloc", size, 0)
            memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        else:
            memory = np.empty(size, np.uint8)
        self._buffers.append(HostBuffer(memory, memory.ctypes.data, event, is_pinned))
        return self._buffers[-1]

    def upload(self, address: int, data: Bytes) -> None:
        """Queue a copy to the GPU. `data` may change as soon as this returns."""
        if not self._ring:
            self._ring = [self._allocate(_RING_HALF_BYTES) for _ in range(2)]
        for first in range(0, len(data), _RING_HALF_BYTES):
            piece = data[first : first + _RING_HALF_BYTES]
            if self._filled_bytes + len(piece) > _RING_HALF_BYTES:
                self._cuda.cuEventRecord(self._ring[0].event, self._stream)
                self._ring.reverse()
                self._cuda.cuEventSynchronize(self._ring[0].event)
                self._filled_bytes = 0
            half = self._ring[0]
            start = self._filled_bytes
            half.memory[start : start + len(piece)] = piece
            self._cuda.cuMemcpyHtoDAsync_v2(
                address + first, half.address + start, len(piece), self._stream
            )
            self._filled_bytes += len(piece) + -len(piece) % _ALIGNMENT

    def take_landing(self, size: int) -> HostBuffer:
        """A buffer for `size` bytes from the GPU. Equal requests get the same few in turn."""
        if size > _MAX_PINNED_LANDING_BYTES:
            return self._allocate(size, is_pinned=False)
        rounded = max(1 << (size - 1).bit_length(), _MIN_LANDING_BYTES)
        for landing in self._idle_landings:
            if len(landing.memory) == rounded:
                self._idle_landings.remove(landing)
                return landing
        return self._allocate(rounded)

    def collect(self, landing: HostBuffer, size: int) -> Bytes:
        """Wait for a landing's event, give the landing back, and return its bytes."""
        self._cuda.cuEventSynchronize(landing.event)
        if landing.is_pinned:
            self._idle_landings.append(landing)
            return landing.memory[:size].copy()
        self._buffers.remove(landing)
        self._cuda.cuEventDestroy_v2(landing.event)
        return landing.memory

    def releases(self) -> list[tuple[str, int]]:
        """The calls that free all that it holds, each with its argument."""
        events = [("cuEventDestroy_v2", each.event) for each in self._buffers]
        return events + [
            ("cuMemFreeHost", each.address) for each in self._buffers if each.is_pinned
        ]
