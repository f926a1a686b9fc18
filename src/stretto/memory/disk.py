"""Pages on disk: `FOLDER/FINGERPRINT/KEY.kv`, each with a checksum, within a budget of bytes."""

import logging
import os
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stretto.base.errors import InputError
from stretto.base.files import read_checked, remove_orphans, write_checked

log = logging.getLogger(__name__)

_PAGES_IN_FLIGHT = 16


class DiskTier:
    """One thread writes. The least recently used files go first, whichever model's they are."""

    def __init__(self, root: Path, fingerprint: str, budget: int) -> None:
        self._root, self._folder = root, root / fingerprint
        self._budget, self._has_warned = budget, False
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot use {root} for the cache: {error.strerror}", "kv_cache_dir"
            ) from error
        found = []
        for folder in root.glob("v[0-9]*-*"):
            remove_orphans(folder)
            for path in folder.glob("*.kv"):
                with suppress(OSError):
                    facts = path.stat()
                    found.append((facts.st_mtime_ns, (folder.name, path.stem), facts.st_size))
        # By folder and name, oldest first. Each write looks up a whole chain, so no paths.
        self._sizes = OrderedDict((key, size) for _, key, size in sorted(found))
        self._total = sum(self._sizes.values())
        self._jobs: queue.Queue[tuple[Sequence[str], bytes | None] | None] = queue.Queue(
            _PAGES_IN_FLIGHT
        )
        self._trim(0)
        self._thread = threading.Thread(target=self._work, name="stretto-disk", daemon=True)
        self._thread.start()

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.kv"

    def __contains__(self, name: str) -> bool:
        return os.path.exists(self._path(name))  # noqa: PTH110 (which never raises)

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
        own = self._folder.name
        while job := self._jobs.get():
            chain, data = job
            for name in reversed(chain):  # A prefix stays newer than what follows it.
                if (key := (own, name)) in self._sizes:
                    self._sizes.move_to_end(key)
                    if data is None:
                        with suppress(OSError):
                            os.utime(self._path(name), ns=(now := time.time_ns(), now))
            if data is not None and self._trim(len(data) + 32, spared=chain):
                self._save(chain[-1], data)

    def _save(self, name: str, data: bytes) -> None:
        key = self._folder.name, name
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # if it has been cleared
            write_checked(self._path(name), data)
            size = self._path(name).stat().st_size
            self._total += size - self._sizes.get(key, 0)
            self._sizes[key] = size
        except OSError as error:
            if not self._has_warned:
                log.warning("cannot save prefixes in %s: %s", self._folder, error.strerror)
            self._has_warned = True

    def _trim(self, room: int, spared: Sequence[str] = ()) -> bool:
        """The spared are the newest."""
        while self._sizes and self._total + room > self._budget:
            folder, name = next(iter(self._sizes))
            if folder == self._folder.name and name in spared:
                break
            self._total -= self._sizes.pop((folder, name))
            with suppress(OSError):
                (self._root / folder / f"{name}.kv").unlink()
        return self._total + room <= self._budget
