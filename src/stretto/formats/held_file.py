"""A model's file, held open from the first byte of its header to the last read of a weight."""

import hashlib
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stretto.base.errors import ModelError

CAN_READ_AT = hasattr(os, "preadv")

_SAMPLE_BYTES = 4096
# Each sample costs a seek when the file is opened. Another model differs in nearly all of them.
_GUARD_SAMPLES = 32


class FileChangedError(ModelError):
    """A model's file was written to while it was in use."""


class HeldFile:
    """One descriptor through which every read of a file goes, so that two models never blend.

    If the file is deleted or renamed, or another file takes its name, reads still give the
    original bytes. If it is written to in place, those bytes are gone, and every later read
    raises `FileChangedError`. Safe from any thread. The descriptor closes with the last reference.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seek_lock = threading.Lock()
        self._has_changed = False
        with self.reading():
            self._stream = path.open("rb", buffering=0)
            weakref.finalize(self, self._stream.close)
            status = os.fstat(self.descriptor)
            self.size = status.st_size
            self.modified_ns = status.st_mtime_ns
            self._identity = (status.st_dev, status.st_ino, self.size, self.modified_ns)
            self._inode_changed_ns = status.st_ctime_ns
            self._guard_digest = self._hash_samples(_GUARD_SAMPLES)

    def __repr__(self) -> str:
        return f"HeldFile({str(self.path)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeldFile) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def descriptor(self) -> int:
        """For reads that bypass this class. Call `check_unchanged` before their bytes are used."""
        return self._stream.fileno()

    @property
    def has_changed(self) -> bool:
        """Whether a read has found the file changed, so that every later one fails."""
        return self._has_changed

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer` from `offset` on, and return the count, which is less at the file's end."""
        with self.reading():
            count = self._read_unchecked(buffer, offset)
        self.check_unchanged()
        return count

    def read(self, offset: int, size: int) -> bytes:
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: self.read_into(buffer, offset)])

    def sampled_digest(self, samples: int) -> str:
        """A hash of the size and of evenly spaced samples. Hashing a whole model takes minutes."""
        with self.reading():
            digest = self._hash_samples(samples)
        self.check_unchanged()
        return digest

    def check_unchanged(self) -> None:
        """Raise if the file has been written to since it was opened.

        A write updates the file's time before its bytes, so a check that follows a read vouches
        for that read.
        """
        with self.reading():
            status = os.fstat(self.descriptor)
            if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
                self._has_changed = True
            elif status.st_ctime_ns != self._inode_changed_ns:
                # Either a harmless rename, link or chmod, or a write that put the old time back.
                if self._hash_samples(_GUARD_SAMPLES) != self._guard_digest:
                    self._has_changed = True
                self._inode_changed_ns = status.st_ctime_ns
        if self._has_changed:
            raise FileChangedError(
                f"{self.path.name} was changed while the model was in use; load the model again. "
                "To update a file that is in use, rename the new file over it"
            )

    def reconnect(self) -> bool:
        """Open the path again after a read error, as when a network share has been mounted anew.

        The descriptor keeps its number. Returns False if the path leads to other contents.
        """
        try:
            fresh = HeldFile(self.path)
        except ModelError:
            return False
        is_same = (
            fresh.modified_ns == self.modified_ns and fresh._guard_digest == self._guard_digest
        )
        if is_same:
            os.dup2(fresh.descriptor, self.descriptor, inheritable=False)
        fresh.close()
        return is_same

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn the system's errors into a `ModelError` that names the file."""
        try:
            yield
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from error

    def close(self) -> None:
        self._stream.close()

    def _read_unchecked(self, buffer: memoryview, offset: int) -> int:
        done = 0
        while done < len(buffer):
            if CAN_READ_AT:
                count = os.preadv(self.descriptor, [buffer[done:]], offset + done)
            else:
                with self._seek_lock:
                    self._stream.seek(offset + done)
                    count = self._stream.readinto(buffer[done:])
            if not count:
                break
            done += count
        return done

    def _hash_samples(self, samples: int) -> str:
        digest = hashlib.sha256(str(self.size).encode())
        sample = memoryview(bytearray(_SAMPLE_BYTES))
        for offset in range(0, self.size, max(self.size // samples, _SAMPLE_BYTES)):
            digest.update(sample[: self._read_unchecked(sample, offset)])
        return digest.hexdigest()
