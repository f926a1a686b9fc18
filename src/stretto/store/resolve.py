"""From a model's name to a local GGUF file, which is downloaded or converted if need be.

A name is a GGUF file, a folder or `owner/repo`. The last two may end in `:QUANT`. The modules for
downloads are imported only when they are needed, because the hub's client is slow to import.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import shard_paths
from stretto.store import checkpoint, gguf_names, library
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert import DEFAULT_TYPE, check_type, convert, is_up_to_date
from stretto.store.convert_tokenizer import tokenizer_metadata
from stretto.store.library import QUANT_NAME, REPOSITORY_NAME, Entry
from stretto.store.opening import read_metadata

_FORMS = "name a .gguf file, a folder or owner/repo[:QUANT]"


def parse(model: str | os.PathLike[str]) -> tuple[str, str | None]:
    """Split a name into its source, which is an absolute path or `owner/repo`, and any QUANT."""
    text = os.fspath(model)
    if not text:
        raise ModelError(f"the model's name is empty; {_FORMS}")
    source, _, quant = text.rpartition(":")
    if _exists(text) or not (source and QUANT_NAME.fullmatch(quant)):
        source = text
        quant = ""
    is_repository = REPOSITORY_NAME.fullmatch(source) and not source.lower().endswith(".gguf")
    if _exists(source) or not is_repository:
        source = os.path.abspath(os.path.expanduser(source))  # noqa: PTH100, PTH111
    return source, quant.upper() or None


def could_be_model(text: str) -> bool:
    """Whether a command-line argument may name a model. Only a sentence may not."""
    is_path = text.lower().endswith(".gguf") or text.startswith(("/", "./", "../", "~/"))
    return len(text.split()) < 2 or is_path or _exists(parse(text)[0])


def resolve(model: str | os.PathLike[str], *, offline: bool = False, must_run: bool = True) -> Path:
    """Return a model's GGUF file. One that is in the cache is used without asking the network.

    Unless `must_run` is false, a download ends as soon as its header shows that it cannot run.
    """
    source, quant = parse(model)
    try:
        if _is_repository(source):
            if entry := library.find(source, quant):
                return entry.path
            from stretto.store import downloads

            return downloads.pull(source, quant, offline=offline, must_run=must_run).path
        if Path(source).is_dir():
            return _resolve_folder(Path(source), quant)
    except OSError as error:
        raise ModelError(f"cannot prepare {source}: {error}") from error
    if quant:
        raise ModelError(f"{source} is a file, so :{quant} cannot apply to it")
    return Path(source)


def local_files(model: str | os.PathLike[str]) -> list[Path]:
    """List the files on this machine that resolving a name may read. Nothing is downloaded."""
    source, _ = parse(model)
    files: list[Path] = []
    with suppress(ModelError):  # `resolve` explains a name that is not valid.
        files += (shard for entry in library.entries(source) for shard in shard_paths(entry.path))
        if not Path(source).is_absolute():
            from stretto.store.hub import hub_cache_folder

            files += hub_cache_folder(source).rglob("*")
        elif Path(source).is_dir():
            files += Path(source).iterdir()
            # A file that took one of these names would become part of the checkpoint.
            files += (Path(source, name) for name in checkpoint.SMALL_FILES)
        else:
            files += shard_paths(Path(source))
    return files


def tokenizer_keys(model: str | os.PathLike[str]) -> Metadata:
    """Return the metadata of a model's tokenizer. A checkpoint's weights are not fetched for it."""
    source, quant = parse(model)
    found = None
    if _is_repository(source) and not library.find(source, quant):
        from stretto.store import downloads

        repository = downloads.look_up(source, offline=False)
        if any(name in repository.files for name in checkpoint.TOKENIZER_FILES):
            with library.locked(source):
                found = downloads.download_small_files(repository)
    elif any(Path(source, name).exists() for name in checkpoint.TOKENIZER_FILES):
        found = Checkpoint.in_folder(Path(source))
    if found is None:
        return read_metadata(resolve(model, must_run=False))
    return Metadata(source, tokenizer_metadata(found, found.json("config.json")))


@contextmanager
def open_checkpoint(source: str, *, offline: bool = False) -> Iterator[Checkpoint]:
    """Yield a folder's or a repository's checkpoint. Downloads stay until the block succeeds."""
    if not _is_repository(source):
        yield Checkpoint.in_folder(Path(source))
        return
    from stretto.store import downloads

    with library.locked(source):
        repository = downloads.look_up(source, offline=offline)
        yield downloads.download_checkpoint(repository)
        downloads.discard_downloads(repository, checkpoint.weight_files(repository.files))


def _exists(path: str) -> bool:
    # Unlike pathlib, these functions raise for no text, however long or odd.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _is_repository(source: str) -> bool:
    """Tell a repository from a local path, and refuse a path that does not exist."""
    if not Path(source).is_absolute():
        return True
    if not _exists(source):
        raise ModelError(f"{source!r} does not exist; {_FORMS}")
    return False


def _resolve_folder(folder: Path, quant: str | None) -> Path:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    names = [path.name for path in files]
    source = str(folder)
    if not checkpoint.weight_files(names):
        chosen, name = gguf_names.choose_gguf(source, names, quant)
        if not quant and len(gguf_names.gguf_files(names)) > 1:
            gguf_names.announce_choice(source, chosen)
        return folder / name
    quant = check_type(quant or DEFAULT_TYPE)
    entry = Entry(source, quant, "model.gguf", _fingerprint(files), quant == DEFAULT_TYPE)
    original = Checkpoint.in_folder(folder)

    def is_converted() -> bool:
        return library.find(source, quant) == entry and is_up_to_date(original, entry.path)

    if not is_converted():
        with library.locked(source):
            if not is_converted():  # Another process may have been quicker.
                convert(original, entry.path, quant)
                entry.save()
    return entry.path


def _fingerprint(files: list[Path]) -> str:
    """A hash that changes when any file that conversion reads does."""
    used = (path for path in files if path.suffix in (".safetensors", ".json", ".jinja"))
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in used]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
