"""The cache folder, and writes that leave either the whole file or none of it."""

import glob
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path

import platformdirs
import psutil

from stretto.base.errors import InputError

_TEMPORARY = re.compile(r"\..+\.([0-9]{1,9})\.[0-9a-f]{8}\.tmp")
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
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:  # A full disk names no file, and the temporary one is no help.
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def remove_orphans(folder: Path, names: str = "*") -> None:
    """Delete what killed writers of the files that match `names` left behind."""
    with suppress(OSError):
        for path in folder.glob(f".{names}.*.tmp"):
            with suppress(OSError, psutil.Error):
                if (found := _TEMPORARY.fullmatch(path.name)) and _is_left(path, int(found[1])):
                    path.unlink()


def _is_left(path: Path, writer: int) -> bool:
    """A container's next process gets the number of its last, but is younger than the file."""
    try:
        return psutil.Process(writer).create_time() > path.stat().st_mtime + _CLOCK_SLACK
    except psutil.NoSuchProcess:
        return True


_remove_orphans_once = cache(remove_orphans)


def write_checked(path: Path, data: bytes) -> None:
    """Write a cache file that `read_checked` knows to be whole, and to belong under its name."""
    _remove_orphans_once(path.parent)  # Its files are many, and a lost one may never come again.
    with _replacing(path) as temporary:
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
