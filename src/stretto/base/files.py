"""The cache folder, atomic writes, and reading the text files that users name."""

import glob
import hashlib
import logging
import math
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

import platformdirs
import psutil

from stretto.base.errors import InputError

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 1 << 30

# In order of preference. UTF-16 and UTF-32 count only with a byte-order mark. Other code pages
# are left out because a short text cannot tell them from Windows-1252.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]
_READ_BYTES = 1 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_TEMPORARY_NAME = re.compile(r"\..+\.(?P<pid>[0-9]{1,9})\.[0-9a-f]{8}\.tmp")
_CLOCK_SLACK = 2.0  # seconds by which a process's start, or a file's time, may be off


def cache_folder() -> Path:
    chosen = os.environ.get("STRETTO_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("stretto")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an error."""
    remove_orphans(path.parent, glob.escape(path.name))
    with _replacing(path) as temporary:
        yield temporary


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    with scratch_path(path) as temporary:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)


@contextmanager
def scratch_path(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`. The file there is deleted when the block ends.

    So are the folders that had to be made for it, if they are still empty.
    """
    new_folders = list(takewhile(lambda folder: not folder.exists(), path.parents))
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
    except OSError as error:
        # The error of a full disk names no file, and the temporary name means nothing to the user.
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()
        with suppress(OSError):
            for folder in new_folders:
                folder.rmdir()


def remove_orphans(folder: Path, names: str = "*") -> None:
    """Delete the temporary files that killed processes left while writing files like `names`."""
    with suppress(OSError):
        for path in folder.glob(f".{names}.*.tmp"):
            match = _TEMPORARY_NAME.fullmatch(path.name)
            with suppress(OSError, psutil.Error):
                if match and _has_writer_died(path, int(match["pid"])):
                    path.unlink()


def _has_writer_died(path: Path, pid: int) -> bool:
    try:
        # A restarted container reuses process ids, but its process is younger than the file.
        return psutil.Process(pid).create_time() > path.stat().st_mtime + _CLOCK_SLACK
    except psutil.NoSuchProcess:
        return True


_remove_orphans_once = cache(remove_orphans)


def write_checked(path: Path, data: bytes) -> None:
    """Write a cache file atomically, behind a checksum of its name and contents."""
    # A cache has many files, and the one that a killed process was writing may never come again.
    _remove_orphans_once(path.parent)
    with _replacing(path) as temporary:
        temporary.write_bytes(_checksum(path, data) + data)


def read_checked(path: Path) -> bytes | None:
    """Read a file of `write_checked`. Return None if it is absent, damaged or renamed."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    data = stored[_CHECKSUM_BYTES:]
    return data if stored[:_CHECKSUM_BYTES] == _checksum(path, data) else None


def _checksum(path: Path, data: bytes) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(data)
    return digest.digest()


def human_size(size: float) -> str:
    """Format a number of bytes in decimal units, such as "1.5 GB"."""
    if size < 1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.1f} TB"


def decode_text(data: bytes, source: str) -> str:
    """Decode a user's text, and turn Windows line ends into plain ones. `source` is its name."""
    from charset_normalizer import from_bytes  # Most commands read no text, and start sooner.

    # Without a threshold, every encoding that can decode the bytes is a match. So valid UTF-8 is
    # always read as UTF-8, however short or odd it looks.
    matches = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not matches:
        raise InputError(f"{source} is not text in a known encoding; save it as UTF-8")
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding))
    if match.encoding == "cp1252":
        log.warning("%s is not UTF-8, so it is read as Windows-1252", source)
    return str(match).replace("\r\n", "\n")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a user's text file, which may be a pipe, and refuse one of more than `max_bytes`."""
    data = bytearray()
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            data += chunk
            if len(data) > max_bytes:
                raise InputError(f"{path} is larger than the limit of {human_size(max_bytes)}")
    return decode_text(bytes(data), str(path))
