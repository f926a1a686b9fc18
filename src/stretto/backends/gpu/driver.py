"""What the shared host code needs from a GPU driver: buffers, recorded commands and submission."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.backends.gpu.arrays import Array
from stretto.backends.gpu.tables import Shape

Buffer: TypeAlias = Any  # the driver's own handle
Bytes: TypeAlias = NDArray[np.uint8]
Grid: TypeAlias = tuple[int, int, int]  # workgroups in each dimension
# Waits for a submission, and returns the bytes of each region that it fetched.
Readback: TypeAlias = Callable[[], list[Bytes]]


class Region(NamedTuple):
    """A range of bytes in a buffer."""

    buffer: Buffer
    offset: int
    size: int


class Upload(NamedTuple):
    """Bytes in the host's memory, and their place in a buffer."""

    buffer: Buffer
    data: Bytes
    offset: int


class Dispatch(NamedTuple):
    """One launch of a kernel."""

    kernel: Any  # the driver's compiled kernel
    arguments: Any  # the driver's record of the buffers that it uses
    grid: Grid


# Turns one of the back end's jobs into its dispatch, or None if a step of this shape skips it.
Binder: TypeAlias = Callable[[Any, Shape], Dispatch | None]


@dataclass
class Counts:
    """What a driver has done since it was opened. Tests use these counts in place of timings."""

    submissions: int = 0
    dispatches: int = 0
    allocations: int = 0  # of buffers, kernels and their arguments
    bytes_held: int = 0
    bytes_written: int = 0
    bytes_read: int = 0
    f32_retries: int = 0


class CommandList(Protocol):
    """The commands of one submission. They run in the order in which they are recorded."""

    def copy(self, source: Region, destination: Buffer, offset: int = 0) -> None: ...

    def run(self, dispatches: Sequence[Dispatch]) -> None: ...

    def fetch(self, regions: Sequence[Region]) -> None:
        """Have the regions read back to the host."""
        ...

    def finish(self) -> object:
        """End the recording, so that submitting it later takes as little time as possible."""
        ...


class Driver(Protocol):
    """One GPU in use."""

    counts: Counts
    overlaps_uploads: bool  # whether kernels can run during `upload`

    def guarded(self) -> AbstractContextManager[None]:
        """A context that turns the driver's own errors into `DeviceError`."""
        ...

    def allocate(self, size: int) -> Buffer:
        """A new buffer that is filled with zeros."""
        ...

    def free(self, buffer: Buffer) -> None: ...

    def write(self, buffer: Buffer, data: NDArray[Any], offset: int = 0) -> None:
        """Upload data. It takes effect after earlier submissions and before later ones."""
        ...

    def pin(self, memory: Bytes) -> None:
        """Prepare host memory as a source of `upload`. It must stay unchanged until `unpin`."""
        ...

    def unpin(self, memory: Bytes) -> None: ...

    def upload(self, uploads: Sequence[Upload], meanwhile: Callable[[], object]) -> None:
        """Like `write`, from pinned memory. What `meanwhile` submits need not wait for it."""
        ...

    def read(self, regions: Sequence[Region]) -> list[Bytes]:
        """Wait for all earlier submissions, and read the regions back."""
        ...

    def binder(self, buffer_of: Callable[[Array], Buffer]) -> Binder:
        """A binder for these buffers. It is valid until one of them is replaced."""
        ...

    def record(self, fetch_bytes: int = 0) -> CommandList:
        """Begin a command list that may fetch up to `fetch_bytes` in all."""
        ...

    def submit(self, commands: Any) -> Readback:
        """Start a list from `record`, without waiting for it."""
        ...

    def discard(self, commands: Any) -> None:
        """Give up a list from `record` that will not be submitted."""
        ...

    def time(self, dispatches: Sequence[Dispatch], *, together: bool) -> list[float]:
        """The seconds that each dispatch takes, in one submission or in one each."""
        ...

    def close(self) -> None: ...
