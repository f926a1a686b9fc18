"""Compiled objects on disk, keyed by generator source, parameters, target and LLVM version."""

import hashlib
import inspect
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from stretto.base.files import cache_folder, read_checked, write_checked
from stretto.jit.compiler import LLVM_VERSION
from stretto.jit.targets import Target

log = logging.getLogger(__name__)

_MAX_AGE_SECONDS = 90 * 24 * 3600
_PACKAGE = Path(__file__).parents[1]
# Every file whose code can run while a kernel is traced.
_GENERATORS = (
    "base/limits.py",
    "formats/*.py",
    "jit/*.py",
    "graph/*.py",
    "backends/layout/*.py",
    "backends/cpu/**/*.py",
)
_CUDA_KERNELS = _PACKAGE / "backends/cuda/kernels"
_CUDA_GENERATORS = (*_GENERATORS, "backends/gpu/*.py", "backends/cuda/kernels/*.py")


def cached_object(
    kernel: object, target: Target, build: Callable[[], tuple[Any, bytes]]
) -> tuple[Any, bytes]:
    """What `build` returns, from the cache if it is there: metadata for JSON, and the code.

    A damaged file is built anew.
    """
    own_file = inspect.getfile(type(kernel))
    is_for_cuda = target.is_ptx or own_file.startswith(str(_CUDA_KERNELS))
    generators = _CUDA_GENERATORS if is_for_cuda else _GENERATORS
    identity = (
        _source_digest(own_file, generators),
        kernel,
        target,
        LLVM_VERSION,
    )
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    path = cache_folder() / "kernels" / f"{key[:40]}.o"
    if stored := read_checked(path):
        line, _, code = stored.partition(b"\n")
        return json.loads(line), code
    metadata, code = build()
    _delete_old_objects(path.parent)
    try:
        write_checked(path, json.dumps(metadata).encode() + b"\n" + code)
    except OSError as error:
        _warn_once(f"cannot cache kernels in {path.parent} ({error.strerror}); starts are slower")
    return metadata, code


@cache
def _delete_old_objects(folder: Path) -> None:
    """Each release has objects of its own. One that is still in use is rebuilt in a moment."""
    with suppress(OSError):
        for path in folder.glob("*.o"):
            if time.time() - path.stat().st_mtime > _MAX_AGE_SECONDS:
                path.unlink()


@cache
def _source_digest(own_file: str, generators: tuple[str, ...]) -> str:
    """A hash of the kernel's own file and of all generators.

    This file is among them, so a new layout of the cache never meets an old one.
    """
    return hashlib.sha256(Path(own_file).read_bytes() + _shared_digest(generators)).hexdigest()


@cache
def _shared_digest(generators: tuple[str, ...]) -> bytes:
    paths = sorted(path for pattern in generators for path in _PACKAGE.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
