"""A model's files held open, for tensors that are read while it runs."""

import ctypes
import hashlib
import logging
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.header import damaged
from stretto.formats.model_file import Columns, Tensor, Transposed

log = logging.getLogger(__name__)

ALIGNMENT = 4096  # of the address, offset and size of a read that bypasses the page cache
CAN_READ_AT = hasattr(os, "preadv")


def pread_address() -> int:
    """Of the C function, for kernels; 0 where there is none."""
    return (ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value or 0) if CAN_READ_AT else 0


def staging_for(size: int) -> NDArray[np.uint8]:
    """Aligned memory for a read of `size` bytes at any offset."""
    whole = np.empty(size + 4 * ALIGNMENT, np.uint8)
    return whole[-whole.ctypes.data % ALIGNMENT :]


def _identity(path: Path) -> tuple[int, bytes]:
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_size, hashlib.sha256(file.read(1 << 16)).digest()


class OpenFiles:
    """A file that is deleted or replaced meanwhile is still read as it was."""

    def __init__(self, *, direct: bool = False) -> None:
        self.is_direct, self._lock = direct, threading.Lock()
        self._open: dict[Path, tuple[int, tuple[int, bytes]]] = {}

    def descriptor(self, path: Path) -> int:
        with self._lock:
            if path not in self._open:
                try:
                    identity = _identity(path)
                    self._open[path] = self._opened(path), identity
                except OSError as error:
                    raise ModelError(f"cannot read {path}: {error.strerror}") from error
            return self._open[path][0]

    def _opened(self, path: Path) -> int:
        if self.is_direct:
            with suppress(OSError):
                if sys.platform == "linux":
                    return os.open(path, os.O_RDONLY | os.O_DIRECT)
                if sys.platform == "darwin":
                    import fcntl

                    fcntl.fcntl(descriptor := os.open(path, os.O_RDONLY), fcntl.F_NOCACHE, 1)
                    return descriptor
            log.warning("--load-mode dio has no effect: %s allows no direct reads", path)
            self.is_direct = False
        return os.open(path, os.O_RDONLY)

    def read(self, tensor: Tensor, staging: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The part of `staging`, which is from `staging_for`, that starts with the tensor."""
        if isinstance(tensor, Transposed | Columns) or not CAN_READ_AT:
            tensor.read_into(staging)
            return staging
        try:
            return self._read(tensor, staging)
        except ModelError:
            if not self._reopen(tensor.path):
                raise
        return self._read(tensor, staging)

    def _read(self, tensor: Tensor, staging: NDArray[np.uint8]) -> NDArray[np.uint8]:
        descriptor, unit = self.descriptor(tensor.path), ALIGNMENT if self.is_direct else 1
        skip, done = tensor.offset % unit, 0
        end = skip + tensor.size
        while done < end:
            rest = staging[done : end + -end % unit].data
            try:
                count = os.preadv(descriptor, [rest], tensor.offset - skip + done)
            except OSError as error:
                raise ModelError(f"cannot read {tensor.path}: {error.strerror}") from error
            done += count
            if done < end and (not count or count % unit):
                raise damaged(tensor.path, f"it ends within {tensor.name}")
        return staging[skip:]

    def _reopen(self, path: Path) -> bool:
        """After a fault, take the file that has this name now if it looks like the same."""
        with self._lock, suppress(OSError, KeyError):
            descriptor, identity = self._open[path]
            if _identity(path) == identity:
                os.dup2(fresh := self._opened(path), descriptor, inheritable=False)
                os.close(fresh)
                return True
        return False

    def announce(self, tensor: Tensor) -> None:
        """Let the system start on a read that will come."""
        if sys.platform == "linux" and not self.is_direct:
            with suppress(OSError):
                descriptor = self.descriptor(tensor.path)
                os.posix_fadvise(descriptor, tensor.offset, tensor.size, os.POSIX_FADV_WILLNEED)

    def close(self) -> None:
        with self._lock:
            while self._open:
                os.close(self._open.popitem()[1][0])
