"""Which existing files a command may overwrite.

Every command calls `check_output` for each file that it will write, before its long work starts.
"""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stretto.base.errors import InputError

_MAX_REPORT_BYTES = 256 << 20  # A larger file is a model or a data set, named by mistake.


@dataclass(frozen=True)
class FileKind:
    """A kind of file that a command writes, known by its first bytes or by its JSON keys."""

    name: str  # with its article, for messages
    magic: bytes = b""
    json_keys: tuple[str, ...] = ()

    def matches(self, path: Path) -> bool:
        with suppress(OSError, InputError):
            if self.magic:
                with path.open("rb") as file:
                    return file.read(len(self.magic)) == self.magic
            if path.stat().st_size <= _MAX_REPORT_BYTES:
                from stretto.base import documents  # pydantic is slow to import.

                data = documents.read(path)
                return isinstance(data, dict) and all(key in data for key in self.json_keys)
        return False


GGUF = FileKind("a GGUF file", magic=b"GGUF")
PNG = FileKind("a PNG picture", magic=b"\x89PNG\r\n\x1a\n")
EXPERT_PROFILE = FileKind("an expert profile", json_keys=("expert_profile_version",))
GATE_REPORT = FileKind("a report of `stretto gate`", json_keys=("report_version", "variants"))
SWEEP_REPORT = FileKind(
    "a report of `stretto sweep`", json_keys=("report_version", "bench_binary", "runs")
)


def check_output(path: Path, kind: FileKind, inputs: Iterable[Path], *, force: bool) -> None:
    """Refuse to write a file of `kind` at `path` if that would lose data, or would fail.

    An input is never overwritten. Any other file is, if it is empty, if it is of the same kind,
    or with `force`. The check itself leaves nothing behind.
    """
    check_not_an_input(path, inputs)
    if path.exists():
        if not path.is_file():
            raise InputError(f"{path} is not a plain file; name another output", "output")
        if not (force or path.stat().st_size == 0 or kind.matches(path)):
            raise InputError(
                f"{path} exists and is not {kind.name}; name another output, "
                "or add --force to overwrite it",
                "output",
            )
    _check_writable(path)


def check_not_an_input(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is an input under any name, through a symbolic or a hard link."""
    for each in inputs:
        if _is_same_file(path, each):
            alias = "" if path == each else f" ({each})"
            raise InputError(
                f"{path} is an input of this command{alias}, and an input is never overwritten; "
                "name another output",
                "output",
            )


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:  # A file that does not exist yet has only its name.
        return os.path.realpath(first) == os.path.realpath(second)


def _check_writable(path: Path) -> None:
    try:
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}; name another place for the output"
        raise InputError(message, "output") from error
