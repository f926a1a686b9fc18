"""The lines that the user has typed, which last from one chat to the next."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prompt_toolkit.history import FileHistory

from stretto.base.files import atomic_path, cache_folder

log = logging.getLogger(__name__)

MAX_BYTES = 4 << 20  # A larger file loses its older half.
_ENTRY_START = b"\n\n# "  # in prompt_toolkit's format
_PRIVATE = 0o600


def history_path() -> Path:
    return cache_folder() / "history" / "v1.txt"


class History(FileHistory):
    """A file that only its owner can read. If it cannot be used, the chat goes on without it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        self._has_warned = False

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            self._shorten()
        with suppress(OSError):
            return super().load_history_strings()
        return ()

    def store_string(self, string: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(_PRIVATE)
            super().store_string(string)
        except OSError as error:
            if not self._has_warned:
                log.warning("cannot keep the history in %s: %s", self._path, error.strerror)
            self._has_warned = True

    def _shorten(self) -> None:
        if self._path.stat().st_size > MAX_BYTES:
            newer_half = self._path.read_bytes()[-MAX_BYTES // 2 :]
            _, start, entries = newer_half.partition(_ENTRY_START)
            with atomic_path(self._path) as temporary:
                temporary.touch(_PRIVATE)
                temporary.write_bytes(start + entries)
