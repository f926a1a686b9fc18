"""Checking that a node has the same Stretto and the same model files as the engine's machine.

The errors here complete a sentence that begins with the node's name.
"""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypeAlias

from stretto.base.errors import ModelError
from stretto.base.files import cache_folder
from stretto.formats.held_file import HeldFile

# Hashing all of a model would take minutes, so a file's digest covers so many samples of it.
_DIGEST_SAMPLES = 256

# A file's absolute path, the parts of its path within the cache folder, and its digest. The types
# are plain, so that a node with another Stretto can unpickle them and report the difference.
FileDescription: TypeAlias = tuple[str, list[str], str]


@cache
def version() -> str:
    """The package's version, with a digest of its source that ignores the kind of line ending."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes().replace(b"\r\n", b"\n") for path in sources))
    return f"{metadata.version('stretto')}+{digest.hexdigest()[:8]}"


def describe(files: Iterable[HeldFile]) -> dict[str, FileDescription]:
    """On the engine's machine: describe each file, under its path."""
    root = cache_folder().absolute()
    descriptions = {}
    for file in files:
        path = file.path.absolute()
        in_cache = list(path.relative_to(root).parts) if path.is_relative_to(root) else [path.name]
        descriptions[str(file.path)] = (str(path), in_cache, file.sampled_digest(_DIGEST_SAMPLES))
    return descriptions


def locate(engine_version: str, files: Mapping[str, FileDescription]) -> dict[str, HeldFile]:
    """On a node: open its own copy of each file, in its cache folder or under the same path."""
    if engine_version != version():
        raise ModelError(f"has Stretto {version()}, not {engine_version}; install the same there")
    return {name: _find_copy(*description) for name, description in files.items()}


def _find_copy(path: str, in_cache: list[str], digest: str) -> HeldFile:
    candidates = [cache_folder().joinpath(*in_cache), Path(path)]
    existing = [candidate for candidate in candidates if candidate.is_file()]
    if not existing:
        raise ModelError(f"lacks {path}; copy it there, or into {cache_folder()}")
    for candidate in existing:
        file = HeldFile(candidate)
        if file.sampled_digest(_DIGEST_SAMPLES) == digest:
            return file
        file.close()
    raise ModelError(f"has another file at {existing[0]}; copy this machine's file there")
