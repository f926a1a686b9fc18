"""The models in the cache folder: `models/NAME/QUANT/` holds GGUF files and an `entry.json`.

The entry is written last, so a folder without one is unfinished work.
"""

import errno
import hashlib
import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock

from stretto.base.errors import ModelError
from stretto.base.files import atomic_path, cache_folder, remove_orphans
from stretto.formats.model_file import shard_paths

log = logging.getLogger(__name__)

ENTRY_VERSION = 1
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SHUT = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST)


def folder_of(source: str, quant: str = "") -> Path:
    """A repository's letter case does not matter; a local folder is told apart by its path."""
    if Path(source).is_absolute():
        digest = hashlib.sha256(source.encode(errors="replace")).hexdigest()[:12]
        source = f"local/{Path(source).name[:60]}-{digest}"
    name = re.sub(r"[^\w.-]", "_", source.lower().replace("/", "--"))
    return cache_folder() / "models" / name / quant


@dataclass(frozen=True)
class Entry:
    source: str  # owner/repo, or the absolute path of a folder
    quant: str
    file: str  # the first, if there are several
    revision: str  # a commit, or a fingerprint of the folder
    is_default: bool  # what the source means without a QUANT
    version: int = ENTRY_VERSION

    @property
    def name(self) -> str:
        return f"{self.source}:{self.quant}"

    @property
    def path(self) -> Path:
        return folder_of(self.source, self.quant) / self.file

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in shard_paths(self.path))

    def save(self) -> None:
        with atomic_path(self.path.with_name("entry.json")) as temporary:
            temporary.write_text(json.dumps(asdict(self), indent=2), encoding="utf-8")


def entries(source: str | None = None) -> list[Entry]:
    """The finished models, of one source or of all."""
    folders = [folder_of(source)] if source else (cache_folder() / "models").glob("*")
    found = []
    for path in sorted(path for folder in folders for path in folder.glob("*/entry.json")):
        with suppress(OSError, ValueError, TypeError):  # A damaged one is fetched again.
            entry = Entry(**json.loads(path.read_bytes()))
            if entry.version == ENTRY_VERSION and all(p.exists() for p in shard_paths(entry.path)):
                found.append(entry)
    return found


def find(source: str, quant: str | None) -> Entry | None:
    matches = (
        e
        for e in entries(source)
        if (quant in (e.quant, e.quant.removeprefix("UD-")) if quant else e.is_default)
    )
    return next(matches, None)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        root = cache_folder()
        place = Path(error.filename) if isinstance(error.filename, str) else root
        is_ours = place.is_relative_to(root) or root.is_relative_to(place)
        if not (is_ours and error.errno in (*_FULL, *_SHUT)):
            raise
        remedy = "make room" if error.errno in _FULL else "make it writable"
        raise ModelError(
            f"cannot write in the cache folder {root}: {error.strerror}; {remedy}, "
            "or name another with STRETTO_CACHE"
        ) from error


@contextmanager
def locked(source: str) -> Iterator[None]:
    """Keep other processes away from this source's folder, in order to write in it."""
    folder = folder_of(source)
    with _explained():
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"))
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            log.info("waiting for another process that is fetching %s", source)
            lock.acquire()
        try:
            for each in folder.glob("*"):
                remove_orphans(each)
            yield
        finally:
            lock.release()


def remove(source: str, quant: str | None) -> int:
    """Delete one quantisation, or all and any unfinished download. Returns the bytes freed."""
    entry = find(source, quant) if quant else None
    folder = folder_of(source, entry.quant if entry else quant or "")
    if not folder.is_dir():
        name = f"{source}:{quant}" if quant else source
        raise ModelError(f"{name} is not in the cache; `stretto list` shows what is")
    with locked(source):
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        shutil.rmtree(folder)
        with suppress(OSError):
            folder_of(source).rmdir()
    return size
