"""`MODEL:QUANT` for a GGUF file: a copy in another type, which is kept in the cache folder."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from stretto.base.errors import ModelError
from stretto.formats.model_file import open_model, shard_paths
from stretto.store import gguf_names, library, projectors
from stretto.store.library import Entry

_FLOATS = ("BF16", "F16", "F32")  # A source is chosen in this order.


def float_source(files: Sequence[str], quant: str | None) -> str | None:
    """If a QUANT is not among these GGUF files: the QUANT of the one that it can be made from."""
    choices = gguf_names.gguf_files(files)
    if not quant or gguf_names.matching_quant(quant, choices):
        return None
    from stretto.quantisers.mixes import FLOAT_TYPES, TYPES

    if quant not in TYPES or quant in FLOAT_TYPES or not gguf_names.are_one_model(files):
        return None
    return next((label for label in _FLOATS if label in choices), None)


def is_unquantised(path: Path) -> bool:
    """Whether this is a GGUF file with float weights. One that cannot be opened is not."""
    try:
        return open_model(path).quantisation in _FLOATS
    except ModelError:
        return False


def copy_in_type(source: str, path: Path, quant: str) -> Path:
    """The model at `path` in the type `quant`. The cache lists a copy as `source:quant`."""
    if open_model(path).quantisation == quant:
        return path
    used = [*shard_paths(path), *projectors.projectors_beside(path)[:1]]
    entry = Entry(source, quant, "model.gguf", fingerprint(used), is_default=False)
    if library.find(source, quant) != entry:
        with library.locked(source):
            if library.find(source, quant) != entry:  # Another process may have been quicker.
                write_copy(path, entry)
                entry.save()
    return entry.path


def write_copy(path: Path, entry: Entry) -> None:
    """Write the entry's file. It gets the original's projector, so that it sees pictures too."""
    from stretto.store.convert import check_type, write
    from stretto.store.convert_gguf import from_gguf

    write(from_gguf(path), entry.path, check_type(entry.quant))
    place = entry.path.with_name(projectors.CONVERTED)
    place.unlink(missing_ok=True)
    for projector in projectors.projectors_beside(path)[:1]:
        library.link(projector, place)


def fingerprint(files: Iterable[Path]) -> str:
    """A hash that changes when any of the files does."""
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
