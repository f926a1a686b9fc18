"""The cache folder, and writes that leave either the whole file or none of it."""

import glob
import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import platformdirs
import psutil

from stretto.base.errors import InputError


def cache_folder() -> Path:
    chosen = os.environ.get("STRETTO_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("stretto")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_orphans(path)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _remove_orphans(path: Path) -> None:
    """Delete what killed writers of `path` left behind."""
    for orphan in path.parent.glob(f".{glob.escape(path.name)}.*.*.tmp"):
        with suppress(OSError, ValueError, OverflowError):
            if not psutil.pid_exists(int(orphan.name.split(".")[-3])):
                orphan.unlink()


def write_checked(path: Path, data: bytes) -> None:
    """Write a cache file that `read_checked` knows to be whole, and to belong under its name."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(_checksum(path, data) + data)


def read_checked(path: Path) -> bytes | None:
    """None if the file is absent, damaged or another's."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, data = stored[:32], stored[32:]
    return data if checksum == _checksum(path, data) else None


def _checksum(path: Path, data: bytes) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(data)
    return digest.digest()


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def decode_text(data: bytes, source: str) -> str:
    """Text as people save it: with or without a byte-order mark, with any line ends."""
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{source} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None


def read_text(path: Path, most_bytes: int = 1 << 30) -> str:
    with path.open("rb") as file:
        data = b"".join(islice(iter(lambda: file.read(1 << 20), b""), (most_bytes >> 20) + 1))
    if len(data) > most_bytes:
        raise InputError(f"{path} is larger than {human_size(most_bytes)}")
    return decode_text(data, str(path))
