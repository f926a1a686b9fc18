"""What `stretto tune` has found to be fastest on this processor. It is kept in the cache folder.

No choice changes a bit of any result. A file that is absent or damaged means the defaults.
"""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from stretto.base import machine
from stretto.base.files import cache_folder, read_checked, write_checked

_FORMAT_VERSION = 1  # It is part of each file's name, so no other format is ever read.


@dataclass(frozen=True)
class Tuning:
    """The choices that differ from the defaults. `jit/targets.py` explains those of kernels."""

    streams: int | None = None
    prefetch_distance: int | None = None
    prefetch_level: int | None = None
    tile_rows: int | None = None
    streamed_rows: int | None = None
    threads: int | None = None
    uses_matrix_unit: bool = False


def stored_tuning(cpu_target: str) -> Tuning | None:
    """The choices for a value of --cpu-target, or None if this processor has not been tuned."""
    data = read_checked(_path(cpu_target))
    return Tuning(**json.loads(data)) if data else None


def store_tuning(cpu_target: str, tuning: Tuning) -> None:
    write_checked(_path(cpu_target), json.dumps(asdict(tuning)).encode())


def forget_tuning(cpu_target: str) -> None:
    _path(cpu_target).unlink(missing_ok=True)


def should_tune(cpu_target: str) -> bool:
    """Whether a command should tune by itself: it has not been done, nor turned off."""
    return os.environ.get("STRETTO_TUNE") != "0" and stored_tuning(cpu_target) is None


def _path(cpu_target: str) -> Path:
    """A process that is confined to fewer cores has other choices, and so another file."""
    key = (machine.cpu_identity(), len(machine.allowed_cpus()), machine.default_threads())
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    return cache_folder() / "tuning" / f"v{_FORMAT_VERSION}-{cpu_target}-{digest}"
