"""Pages on disk: `FOLDER/FINGERPRINT/KEY.kv`, each with a checksum, within a budget of bytes."""

import logging
import os
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stretto.base.errors import InputError
from stretto.base.files import read_checked, write_checked

log = logging.getLogger(__name__)

_PAGES_IN_FLIGHT = 16


class DiskTier:
    """One thread writes. The least recently used files go first, whichever model's they are."""

    def __init__(self, root: Path, fingerprint: str, budget: int) -> None:
        self._folder, self._budget, self._has_warned = root / fingerprint, budget, False
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot use {root} for the cache: {error.strerror}", "kv_cache_dir"
            ) from error
        found = []
        for path in root.glob("v[0-9]*-*/*.kv"):
            with suppress(OSError):
                found.append((path.stat().st_mtime_ns, path, path.stat().st_size))
        self._sizes = {path: size for _, path, size in sorted(found)}  # oldest first
        self._jobs: queue.Queue[tuple[Sequence[str], bytes | None] | None] = queue.Queue(
            _PAGES_IN_FLIGHT
        )
        self._trim(0)
        self._thread = threading.Thread(target=self._work, name="stretto-disk", daemon=True)
        self._thread.start()

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.kv"

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def read(self, name: str) -> bytes | None:
        data = read_checked(self._path(name))
        if data is None:
            with suppress(OSError):
                self._path(name).unlink()
        return data

    def write(self, name: str, data: bytes, needs: Sequence[str]) -> None:
        """`needs` are the pages before it, which it is useless without and so never evicts."""
        self._jobs.put(([*needs, name], data))

    def touch(self, chain: Sequence[str]) -> None:
        self._jobs.put((chain, None))

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        while job := self._jobs.get():
            chain, data = [self._path(name) for name in job[0]], job[1]
            for path in reversed(chain):  # A prefix stays newer than what follows it.
                if path in self._sizes:
                    self._sizes[path] = self._sizes.pop(path)
                    if data is None:
                        with suppress(OSError):
                            os.utime(path, ns=(now := time.time_ns(), now))
            if data is not None and self._trim(len(data) + 32, spared=set(chain)):
                self._save(chain[-1], data)

    def _save(self, path: Path, data: bytes) -> None:
        try:
            write_checked(path, data)
            self._sizes[path] = path.stat().st_size
        except OSError as error:
            if not self._has_warned:
                log.warning("cannot save prefixes in %s: %s", self._folder, error.strerror)
            self._has_warned = True

    def _trim(self, room: int, spared: frozenset[Path] | set[Path] = frozenset()) -> bool:
        excess = sum(self._sizes.values()) + room - self._budget
        for path in [path for path in self._sizes if path not in spared] if excess > 0 else ():
            if excess > 0:
                excess -= self._sizes.pop(path)
                with suppress(OSError):
                    path.unlink()
        return excess <= 0
