"""The other GGUF files on this machine, among which a model may find a drafter."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stretto.base.errors import ModelError
from stretto.store import foreign_files, library, ollama_store


def files_near(model: Path) -> dict[Path, str]:
    """The files in a model's folder and in every store, each with a name for messages.

    Only names are read. A file may be of any kind, or broken.
    """
    found: dict[Path, str] = {}
    for source in (_in_stores(), _in_folder(model.parent)):
        with suppress(OSError):  # A folder that cannot be read holds nothing for this user.
            for path, name in source:
                found.setdefault(path, name)
    return found


def _in_folder(folder: Path) -> Iterator[tuple[Path, str]]:
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() == ".gguf":
            yield path, str(path)


def _in_stores() -> Iterator[tuple[Path, str]]:
    for entry in library.entries():
        yield entry.path, entry.name
    for model in ollama_store.models():
        with suppress(ModelError):
            yield model.read().model, model.name
    for copy in foreign_files.copies():
        for path in copy.files.values():
            if path.suffix.lower() == ".gguf":
                yield path, str(path)
