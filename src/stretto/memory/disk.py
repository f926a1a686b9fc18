"""The disk tier of the prefix cache: pages saved as `ROOT/FINGERPRINT/NAME.kv`.

Each file has a checksum. All fingerprints under one root share a budget of bytes, and the least
recently used files are deleted first, whichever model they belong to.
"""

import logging
import os
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stretto.base.errors import InputError
from stretto.base.files import read_checked, remove_orphans, write_checked

log = logging.getLogger(__name__)

# The engine waits when so many jobs are queued, which bounds the memory that their pages take.
_MAX_QUEUED_JOBS = 16
_CHECKSUM_BYTES = 32


class _FileId(NamedTuple):
    """Names a saved page. Each write looks up a whole chain of them, and paths would be slow."""

    fingerprint: str
    name: str


@dataclass(frozen=True)
class _Job:
    """Mark a chain of pages as used. With `data`, also save that as the chain's last page."""

    chain: Sequence[str]
    data: bytes | None = None


class DiskTier:
    """The saved pages of one fingerprint. The caller reads them, and a background thread writes."""

    def __init__(self, root: Path, fingerprint: str, budget: int) -> None:
        self._root = root
        self._fingerprint = fingerprint
        self._folder = root / fingerprint
        self._budget = budget
        self._has_warned = False
        try:
            self._make_folder()
        except OSError as error:
            raise InputError(
                f"cannot use {root} for the cache: {error.strerror}; "
                "give --kv-cache-dir a folder that you can write to",
                "kv_cache_dir",
            ) from error
        self._file_sizes = _scan(root)  # least recently used first
        self._total_bytes = sum(self._file_sizes.values())
        self._make_room(0)
        self._jobs: queue.Queue[_Job | None] = queue.Queue(_MAX_QUEUED_JOBS)
        self._thread = threading.Thread(target=self._run_jobs, name="stretto-disk", daemon=True)
        self._thread.start()

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.kv"

    def __contains__(self, name: str) -> bool:
        return os.path.exists(self._path(name))  # noqa: PTH110 (Unlike Path.exists, it never raises.)

    def read(self, name: str) -> bytes | None:
        """A page's bytes, or None if its file is absent or damaged. A damaged file is deleted."""
        data = read_checked(self._path(name))
        if data is None:
            with suppress(OSError):
                self._path(name).unlink()
        return data

    def write(self, name: str, data: bytes, needs: Sequence[str]) -> None:
        """Queue a page to be saved. It never evicts the earlier pages that it `needs`."""
        self._jobs.put(_Job([*needs, name], data))

    def touch(self, chain: Sequence[str]) -> None:
        """Mark these pages as recently used, in a way that outlasts the process."""
        self._jobs.put(_Job(chain))

    def close(self) -> None:
        """Wait until every queued page has been saved."""
        self._jobs.put(None)
        self._thread.join()

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            self._mark_used(job.chain, on_disk=job.data is None)
            if job.data is None:
                continue
            if self._make_room(len(job.data) + _CHECKSUM_BYTES, spared=job.chain):
                self._save(job.chain[-1], job.data)

    def _mark_used(self, chain: Sequence[str], *, on_disk: bool) -> None:
        for name in reversed(chain):  # A prefix stays newer than what follows it.
            file = _FileId(self._fingerprint, name)
            if file not in self._file_sizes:
                continue
            self._file_sizes.move_to_end(file)
            if on_disk:
                now = time.time_ns()
                with suppress(OSError):
                    os.utime(self._path(name), ns=(now, now))

    def _save(self, name: str, data: bytes) -> None:
        file = _FileId(self._fingerprint, name)
        try:
            self._make_folder()  # The user may have deleted it since the start.
            write_checked(self._path(name), data)
            size = self._path(name).stat().st_size
        except OSError as error:
            if not self._has_warned:
                log.warning("cannot save prefixes in %s: %s", self._folder, error.strerror)
            self._has_warned = True
            return
        self._total_bytes += size - self._file_sizes.get(file, 0)
        self._file_sizes[file] = size

    def _make_room(self, size: int, spared: Sequence[str] = ()) -> bool:
        """Delete old files until `size` more bytes fit the budget, and return whether they do.

        The spared pages must be the most recently used, since deleting stops at the first of them.
        """
        while self._file_sizes and self._total_bytes + size > self._budget:
            oldest = next(iter(self._file_sizes))
            if oldest.fingerprint == self._fingerprint and oldest.name in spared:
                break
            self._total_bytes -= self._file_sizes.pop(oldest)
            with suppress(OSError):
                (self._root / oldest.fingerprint / f"{oldest.name}.kv").unlink()
        return self._total_bytes + size <= self._budget


def _scan(root: Path) -> OrderedDict[_FileId, int]:
    """The size of every saved page under `root`, oldest first. Half-written files are deleted."""
    statuses: dict[_FileId, os.stat_result] = {}
    for folder in root.glob("v[0-9]*-*"):
        remove_orphans(folder)
        for path in folder.glob("*.kv"):
            with suppress(OSError):
                statuses[_FileId(folder.name, path.stem)] = path.stat()
    oldest_first = sorted(statuses, key=lambda file: (statuses[file].st_mtime_ns, file))
    return OrderedDict((file, statuses[file].st_size) for file in oldest_first)
