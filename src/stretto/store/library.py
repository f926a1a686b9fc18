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

from stretto.base.errors import ModelError
from stretto.base.files import atomic_path, cache_folder, remove_orphans
from stretto.formats.model_file import shard_paths
from stretto.store.gguf_names import matching_quant
from stretto.store.projectors import is_projector

log = logging.getLogger(__name__)

ENTRY_VERSION = 1
REPOSITORY_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
QUANT_NAME = re.compile(r"\w[\w.-]*")

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_WRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST)


def folder_of(source: str) -> Path:
    """The folder of all quantisations of a source, which is `owner/repo` or an absolute path.

    A repository's letter case does not matter. Local folders are told apart by a hash of the path.
    """
    if Path(source).is_absolute():
        digest = hashlib.sha256(source.encode(errors="replace")).hexdigest()[:12]
        source = f"local/{Path(source).name[:60]}-{digest}"
    elif not REPOSITORY_NAME.fullmatch(source) or "--" in source:
        # The hub allows no "--" in a name. Here it stands for the slash, and would be ambiguous.
        raise ModelError(f"{source!r} is neither a file nor a valid repository name")
    name = re.sub(r"[^\w.-]", "_", source.lower().replace("/", "--"))
    return cache_folder() / "models" / name


@dataclass(frozen=True)
class Entry:
    """One finished model. Its fields are the keys of `entry.json`."""

    source: str  # owner/repo, or the absolute path of a folder
    quant: str
    file: str  # the name of the GGUF file, or of its first shard
    revision: str  # a commit, or a fingerprint of the folder
    is_default: bool  # whether the source means this model when no QUANT is given
    version: int = ENTRY_VERSION

    @property
    def name(self) -> str:
        return f"{self.source}:{self.quant}"

    @property
    def path(self) -> Path:
        return folder_of(self.source) / self.quant / self.file

    @property
    def size(self) -> int:
        projectors = [path for path in self.path.parent.iterdir() if is_projector(path.name)]
        return sum(path.stat().st_size for path in {*shard_paths(self.path), *projectors})

    def save(self) -> None:
        with atomic_path(self.path.with_name("entry.json")) as temporary:
            temporary.write_text(json.dumps(asdict(self), indent=2), encoding="utf-8")


def link(path: Path, place: Path) -> None:
    """Give a file a second name in the cache. It is copied if it lies on another file system."""
    place.unlink(missing_ok=True)
    try:
        place.hardlink_to(path.resolve())
    except OSError:
        with atomic_path(place) as temporary:
            shutil.copyfile(path, temporary)


def entries(source: str | None = None) -> list[Entry]:
    """List the finished models of one source, or of all sources."""
    if source is None:
        paths = (cache_folder() / "models").glob("*/*/entry.json")
    else:
        paths = folder_of(source).glob("*/entry.json")
    found = []
    for path in sorted(paths):
        with suppress(OSError, ValueError, TypeError, ModelError):  # Damaged: it is fetched again.
            entry = Entry(**json.loads(path.read_bytes()))
            is_in_place = entry.path.parent == path.parent
            is_whole = all(shard.exists() for shard in shard_paths(entry.path))
            if entry.version == ENTRY_VERSION and is_in_place and is_whole:
                found.append(entry)
    return found


def find(source: str, quant: str | None) -> Entry | None:
    """Find a source's model of one QUANT, or its default model."""
    stored = {entry.quant: entry for entry in entries(source)}
    if not quant:
        return next((entry for entry in stored.values() if entry.is_default), None)
    label = matching_quant(quant, stored)
    return stored[label] if label else None


@contextmanager
def locked(source: str) -> Iterator[None]:
    """Keep other processes away from a source's folder, in order to write in it."""
    import filelock

    folder = folder_of(source)
    with _write_errors_explained():
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"))
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            log.info("waiting for another process that is fetching %s", source)
            lock.acquire()
        try:
            for subfolder in folder.glob("*"):
                remove_orphans(subfolder)
            yield
        finally:
            lock.release()


def folder_to_remove(source: str, quant: str | None) -> Path:
    """The folder that `remove` would delete. It always belongs to exactly one source."""
    folder = folder_of(source)
    if quant:
        entry = find(source, quant)
        folder /= entry.quant if entry else quant
    if (quant and not QUANT_NAME.fullmatch(quant)) or not folder.is_dir():
        name = f"{source}:{quant}" if quant else source
        raise ModelError(f"{name} is not in the cache; `stretto list` shows what is")
    return folder


def remove(source: str, quant: str | None) -> int:
    """Delete one quantisation, or all of them and any unfinished download. Return the bytes freed.

    A folder that is a symbolic link loses only the link.
    """
    folder = folder_to_remove(source, quant)
    with locked(source):
        if folder.is_symlink():
            size = 0
            folder.unlink()
        else:
            size = sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())
            shutil.rmtree(folder)
        with suppress(OSError):  # It stays if it holds another quantisation.
            folder_of(source).rmdir()
    return size


@contextmanager
def _write_errors_explained() -> Iterator[None]:
    """Name the remedy when the cache folder is full or cannot be written."""
    try:
        yield
    except OSError as error:
        root = cache_folder()
        place = Path(error.filename) if isinstance(error.filename, str) else root
        concerns_cache = place.is_relative_to(root) or root.is_relative_to(place)
        if not concerns_cache or error.errno not in (*_DISK_FULL, *_NOT_WRITABLE):
            raise
        remedy = "make room" if error.errno in _DISK_FULL else "make it writable"
        raise ModelError(
            f"cannot write in the cache folder {root}: {error.strerror}; {remedy}, "
            "or name another with STRETTO_CACHE"
        ) from error
