"""Whether a node has the same Stretto and the same model files as the machine that asks."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

from stretto.base.errors import ModelError
from stretto.base.files import cache_folder
from stretto.formats.held_file import HeldFile

_SAMPLES = 256


@cache
def version() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes().replace(b"\r\n", b"\n") for path in sources))
    return f"{metadata.version('stretto')}+{digest.hexdigest()[:8]}"


def describe(files: Iterable[HeldFile]) -> dict[str, tuple[str, list[str], str]]:
    """For each file, in plain types: its full path, its place in the cache folder, its digest."""
    root, found = cache_folder().absolute(), {}
    for file in files:
        whole = file.path.absolute()
        within = whole.relative_to(root).parts if whole.is_relative_to(root) else (whole.name,)
        found[str(file.path)] = str(whole), list(within), file.sampled_digest(_SAMPLES)
    return found


def locate(
    their_version: str, files: Mapping[str, tuple[str, list[str], str]]
) -> dict[str, HeldFile]:
    """On a node: its own copy of each file, in its cache folder or under the same path."""
    if their_version != version():
        raise ModelError(f"has Stretto {version()}, not {their_version}; install the same there")
    found = {}
    for name, (whole, within, digest) in files.items():
        places = [
            path for path in (cache_folder().joinpath(*within), Path(whole)) if path.is_file()
        ]
        if not places:
            raise ModelError(f"lacks {whole}; copy it there, or into {cache_folder()}")
        same = [file for file in map(HeldFile, places) if file.sampled_digest(_SAMPLES) == digest]
        if not same:
            raise ModelError(f"has another file at {places[0]}; copy this machine's there")
        found[name] = same[0]
    return found
