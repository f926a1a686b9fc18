"""Reading tensors into staging buffers, through the page cache or with direct I/O."""

import ctypes
import logging
import os
import sys
import threading
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.header import damaged
from stretto.formats.held_file import CAN_READ_AT, FileChangedError, HeldFile
from stretto.formats.model_file import Tensor

log = logging.getLogger(__name__)

ALIGNMENT = 4096  # Direct I/O needs the address, offset and size of a read to be multiples of it.


def pread_address() -> int:
    """The address of C's `pread`, for kernels that read experts, or 0 where there is none."""
    if not CAN_READ_AT:
        return 0
    return ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value or 0


def staging_for(size: int) -> NDArray[np.uint8]:
    """Allocate aligned memory with room for a direct read of `size` bytes at any offset."""
    whole = np.empty(size + 4 * ALIGNMENT, np.uint8)
    return whole[-whole.ctypes.data % ALIGNMENT :]


class OpenFiles:
    """The descriptors through which one program reads its weights. Safe from any thread.

    Each refers to the very file whose header was parsed, whatever has happened to its name since.
    With `direct`, reads bypass the page cache where the file system allows it.
    """

    def __init__(self, *, direct: bool = False) -> None:
        self.is_direct = direct
        self._lock = threading.Lock()
        self._descriptors: dict[HeldFile, int] = {}

    def descriptor(self, file: HeldFile) -> int:
        """Whoever reads through it must call `check_unchanged` before the bytes are used."""
        with self._lock:
            if file not in self._descriptors:
                self._descriptors[file] = self._open(file)
            return self._descriptors[file]

    def check_unchanged(self) -> None:
        """Raise `ModelError` if any of the files has been written to since it was opened."""
        for file in list(self._descriptors):
            file.check_unchanged()

    def read(self, tensor: Tensor, staging: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Read into a buffer from `staging_for`, and return its part that starts at the tensor."""
        is_derived = type(tensor) is not Tensor  # Its bytes are not those of the file.
        if is_derived or not CAN_READ_AT:
            tensor.read_into(staging)
            return staging
        try:
            return self._read(tensor, staging)
        except FileChangedError:
            raise
        except ModelError:
            if not self._reconnect(tensor.file):
                raise
        return self._read(tensor, staging)

    def announce(self, tensor: Tensor) -> None:
        """Ask the system to start reading a tensor that will be needed soon."""
        if sys.platform == "linux" and not self.is_direct:
            with suppress(OSError):
                descriptor = self.descriptor(tensor.file)
                os.posix_fadvise(descriptor, tensor.offset, tensor.size, os.POSIX_FADV_WILLNEED)

    def close(self) -> None:
        with self._lock:
            while self._descriptors:
                _, descriptor = self._descriptors.popitem()
                os.close(descriptor)

    def _open(self, file: HeldFile) -> int:
        if self.is_direct:
            descriptor = _open_direct(file)
            if descriptor is not None:
                return descriptor
            log.warning("--load-mode dio has no effect: %s allows no direct reads", file.path)
            self.is_direct = False
        with file.reading():
            return os.dup(file.descriptor)

    def _read(self, tensor: Tensor, staging: NDArray[np.uint8]) -> NDArray[np.uint8]:
        descriptor = self.descriptor(tensor.file)
        alignment = ALIGNMENT if self.is_direct else 1
        skipped = tensor.offset % alignment
        needed = skipped + tensor.size
        aligned_size = needed + -needed % alignment
        done = 0
        with tensor.file.reading():
            while done < needed:
                rest = staging[done:aligned_size].data
                count = os.preadv(descriptor, [rest], tensor.offset - skipped + done)
                done += count
                if not count or count % alignment:  # Either means the end of the file.
                    break
        tensor.file.check_unchanged()
        if done < needed:
            raise damaged(tensor.path, f"it ends within {tensor.name}")
        return staging[skipped:]

    def _reconnect(self, file: HeldFile) -> bool:
        """Open a file again after a read error. Kernels know its descriptor, so that stays."""
        with self._lock:
            if file not in self._descriptors or not file.reconnect():
                return False
            fresh = self._open(file)
            os.dup2(fresh, self._descriptors[file], inheritable=False)
            os.close(fresh)
            return True


def _open_direct(file: HeldFile) -> int | None:
    """Open a second descriptor of the file that bypasses the page cache, if there can be one."""
    with suppress(OSError):
        if sys.platform == "linux":
            # This name leads to the held file even if its own name leads elsewhere.
            return os.open(f"/proc/self/fd/{file.descriptor}", os.O_RDONLY | os.O_DIRECT)
        if sys.platform == "darwin":
            import fcntl

            fcntl.fcntl(file.descriptor, fcntl.F_NOCACHE, 1)
            return os.dup(file.descriptor)
    return None
