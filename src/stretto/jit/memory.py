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
    count = shape if isinstance(shape, int) else math.prod(shape)
    return _map(count * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def _map(size: int) -> NDArray[np.uint8]:
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    try:
        if sys.platform == "win32":
            region = mmap.mmap(-1, max(1, size))
        else:
            region = mmap.mmap(-1, max(1, size + slack), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except OSError as error:
        raise MemoryError(f"the system refused {size} bytes") from error
    whole = np.frombuffer(region, np.uint8)
    if not slack or sys.platform != "linux":
        return whole[:size]
    with suppress(OSError):  # Huge pages save a TLB miss every 4 KiB of streamed weights.
        region.madvise(mmap.MADV_HUGEPAGE)
    start = -whole.ctypes.data % HUGE_PAGE
    return whole[start : start + size]


def lock(array: NDArray[Any]) -> bool:
    """Keep it in RAM until it is freed, if the system allows that."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.VirtualLock
        return bool(function(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)))
    return not ctypes.CDLL(None).mlock(
        ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
    )
