"""Memory for kernels: zeroed, aligned, and resident only once it is touched."""

import ctypes
import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

HUGE_PAGE = 2 << 20
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # the memory plan does the accounting


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """A zeroed array in a mapping of its own, which goes back to the system with its last view."""
    count = shape if isinstance(shape, int) else math.prod(shape)
    return _map(count * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def _map(size: int) -> NDArray[np.uint8]:
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0  # for aligning the start to a huge page
    try:
        if sys.platform == "win32":
            region = mmap.mmap(-1, max(1, size))
        else:
            region = mmap.mmap(-1, max(1, size + slack), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except OSError as error:
        raise MemoryError(f"the system refused to allocate {size} bytes") from error
    whole = np.frombuffer(region, np.uint8)
    if not slack or sys.platform != "linux":
        return whole[:size]
    with suppress(OSError):  # Huge pages save a TLB miss every 4 KiB of streamed weights.
        region.madvise(mmap.MADV_HUGEPAGE)
    start = -whole.ctypes.data % HUGE_PAGE
    return whole[start : start + size]


def lock(array: NDArray[Any]) -> bool:
    """Keep the array in RAM until it is freed. Returns whether the system allowed that."""
    address = ctypes.c_void_p(array.ctypes.data)
    size = ctypes.c_size_t(array.nbytes)
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.VirtualLock(address, size))
    return not ctypes.CDLL(None).mlock(address, size)
