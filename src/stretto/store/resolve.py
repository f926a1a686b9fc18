"""From a model's name to a local GGUF file, which is downloaded or converted if need be.

A name means the first of these that it fits:

1. A GGUF file or a folder, with an optional `:QUANT`.
2. `owner/repo[:QUANT]` in Stretto's cache.
3. A model of Ollama's, under Ollama's name for it. For `hf.co/owner/repo` this comes before 2.
4. A repository's GGUF file that the Hugging Face cache, llama.cpp or LM Studio holds.
5. A repository on the hub, as `owner/repo[:QUANT]`, with `hf.co/` before it, or as a URL.

The modules for downloads and conversion are imported only when they are needed, because they are
slow to import.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import shard_paths
from stretto.store import checkpoint, foreign_files, gguf_names, library, ollama_store, projectors
from stretto.store.checkpoint import Checkpoint
from stretto.store.hub_names import hub_name
from stretto.store.library import QUANT_NAME, REPOSITORY_NAME, Entry
from stretto.store.ollama_presets import preset_of
from stretto.store.ollama_store import OllamaModel
from stretto.store.opening import read_metadata
from stretto.store.presets import NO_PRESET, Preset
from stretto.store.quantised_copies import copy_in_type, fingerprint, float_source

log = logging.getLogger(__name__)

OLLAMA = "Ollama"
_FORMS = "name a .gguf file, a folder, owner/repo[:QUANT], or a model that `stretto list` shows"


@dataclass(frozen=True)
class Foreign:
    """A model that another program holds."""

    owner: str  # that program
    path: Path  # of the GGUF file, or of Ollama's manifest
    ollama: OllamaModel | None = None


def parse(model: str | os.PathLike[str]) -> tuple[str, str | None]:
    """Split a name into its source, which is an absolute path or `owner/repo`, and any QUANT."""
    text = os.fspath(model)
    if not text:
        raise ModelError(f"the model's name is empty; {_FORMS}")
    if not _exists(text) and (on_hub := hub_name(text)):
        return on_hub.repository, on_hub.quant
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
    """Return a model's GGUF file. One that is on this machine is used without asking the network.

    Unless `must_run` is false, a download ends as soon as its header shows that it cannot run.
    """
    return resolve_with_preset(model, offline=offline, must_run=must_run)[0]


def resolve_with_preset(
    model: str | os.PathLike[str], *, offline: bool = False, must_run: bool = True
) -> tuple[Path, Preset]:
    """Return a model's GGUF file, and the defaults that come with its name."""
    foreign = find_foreign(model)
    if foreign and foreign.ollama:
        manifest = foreign.ollama.read()
        return manifest.model, preset_of(manifest) if must_run else NO_PRESET
    if foreign:
        return foreign.path, NO_PRESET
    source, quant = parse(model)
    try:
        if _is_repository(source, model):
            return _resolve_repository(model, offline, must_run), NO_PRESET
        if Path(source).is_dir():
            return _resolve_folder(Path(source), quant), NO_PRESET
        if quant:
            return copy_in_type(source, Path(source), quant), NO_PRESET
    except OSError as error:
        raise ModelError(f"cannot prepare {source}: {error}") from error
    return Path(source), NO_PRESET


def find_foreign(model: str | os.PathLike[str]) -> Foreign | None:
    """The model that a name means, if another program holds it. See the order above."""
    text = os.fspath(model)
    if not isinstance(model, str) or _exists(text):
        return None
    on_hub = hub_name(text)
    source, quant = parse(text)
    is_repository = not Path(source).is_absolute() and "--" not in source
    is_own = is_repository and library.find(source, quant) is not None
    is_folder = _exists(source) and gguf_names.is_weight_type(quant or "")
    if (on_hub or not is_own) and not is_folder and (found := ollama_store.find(text)):
        return Foreign(OLLAMA, found.manifest_path, found)
    file = on_hub.file if on_hub else None
    if not is_repository or (is_own and not file):
        return None
    for copy in foreign_files.copies(source):
        if file:
            path = copy.files[file] if copy.is_whole(file) else None
        else:
            path = copy.of_quant(quant or gguf_names.DEFAULT_QUANT)
        if path:
            return Foreign(copy.owner, path)
    return None


def local_files(model: str | os.PathLike[str]) -> list[Path]:
    """List the files on this machine that resolving a name may read. Nothing is downloaded."""
    files: list[Path] = []
    with suppress(ModelError):  # `resolve` explains a name that is not valid.
        foreign = find_foreign(model)
        if foreign and foreign.ollama:
            return foreign.ollama.files()
        source, _ = parse(model)
        files += (shard for entry in library.entries(source) for shard in shard_paths(entry.path))
        if not Path(source).is_absolute():
            from stretto.store.hub import hub_cache_folder

            files += (path for copy in foreign_files.copies(source) for path in copy.files.values())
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
    on_hub = hub_name(os.fspath(model))
    if find_foreign(model) or (on_hub and on_hub.file):
        pass  # The name means a GGUF file.
    elif _is_repository(source, model) and not library.find(source, quant):
        from stretto.store import downloads

        repository = downloads.look_up(source, offline=False)
        if any(name in repository.files for name in checkpoint.TOKENIZER_FILES):
            with library.locked(source):
                found = downloads.download_small_files(repository)
    elif any(Path(source, name).exists() for name in checkpoint.TOKENIZER_FILES):
        found = Checkpoint.in_folder(Path(source))
    if found is None:
        return read_metadata(resolve(model, must_run=False))
    from stretto.store.convert_tokenizer import tokenizer_metadata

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


def small_files(model: str, *, offline: bool = False) -> Checkpoint | None:
    """The config and tokenizer of a folder or repository with safetensors. Any other has None."""
    source, quant = parse(model)
    if quant or find_foreign(model):
        return None
    if not _is_repository(source):
        has_config = (Path(source) / "config.json").is_file()
        return Checkpoint.in_folder(Path(source)) if has_config else None
    if library.find(source, quant):
        return None
    from stretto.store import downloads

    repository = downloads.look_up(source, offline=offline)
    has_weights = checkpoint.weight_files(repository.files)
    return downloads.download_small_files(repository) if has_weights else None


def _exists(path: str) -> bool:
    # Unlike pathlib, these functions raise for no text, however long or odd.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _is_repository(source: str, name: str | os.PathLike[str] = "") -> bool:
    """Tell a repository from a local path, and refuse a path that does not exist."""
    if not Path(source).is_absolute():
        return True
    if _exists(source):
        return False
    if tags := ollama_store.other_tags(os.fspath(name)):
        raise ModelError(f"Ollama does not hold {name}; it has {', '.join(tags)}")
    raise ModelError(f"{source!r} does not exist; {_FORMS}")


def _resolve_repository(model: str | os.PathLike[str], offline: bool, must_run: bool) -> Path:
    source, quant = parse(model)
    on_hub = hub_name(os.fspath(model))
    file = on_hub.file if on_hub else None
    if not file and (entry := library.find(source, quant)):
        return entry.path
    from stretto.store import downloads

    if file:
        return downloads.pull_file(source, file, offline=offline, must_run=must_run).path
    if not quant and (path := _foreign_default(source, offline)):
        return path
    return downloads.pull(source, quant, offline=offline, must_run=must_run).path


def _foreign_default(source: str, offline: bool) -> Path | None:
    """Another program's file that the repository's name alone means, though it is no Q4_K_M.

    The hub says which that is. If the hub cannot, the nearest file on this machine stands in.
    """
    from stretto.store import downloads

    held: dict[str, Path] = {}
    for copy in foreign_files.copies(source):
        for file in filter(copy.is_whole, gguf_names.model_files(list(copy.files))):
            held.setdefault(file, copy.files[file])
    if not held:
        return None
    choices = gguf_names.gguf_files(list(held))
    try:
        quant = downloads.default_gguf(source, offline=offline)
    except ModelError:
        quant = gguf_names.default_quant(list(held))
        if quant:
            log.warning("the hub cannot be asked about %s, so the %s here is used", source, quant)
    return held[choices[quant]] if quant in choices else None


def _resolve_folder(folder: Path, quant: str | None) -> Path:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    names = [path.name for path in files]
    source = str(folder)
    if not checkpoint.weight_files(names):
        if quant and (floats := float_source(names, quant)):
            return copy_in_type(source, folder / gguf_names.gguf_files(names)[floats], quant)
        chosen, name = gguf_names.choose_gguf(source, names, quant)
        if not quant and len(gguf_names.gguf_files(names)) > 1:
            gguf_names.announce_choice(source, chosen)
        return folder / name
    from stretto.store.convert import DEFAULT_TYPE, check_type, convert, is_up_to_date
    from stretto.store.convert_tower import convert_tower, has_tower

    quant = check_type(quant or DEFAULT_TYPE)
    used = [path for path in files if path.suffix in (".safetensors", ".json", ".jinja")]
    small = (folder / name for name in checkpoint.SMALL_FILES)  # Some lie in subfolders.
    used += [path for path in small if path not in used and path.is_file()]
    entry = Entry(source, quant, "model.gguf", fingerprint(used), quant == DEFAULT_TYPE)
    original = Checkpoint.in_folder(folder)
    projector = entry.path.with_name(projectors.CONVERTED)

    def is_converted() -> bool:
        return library.find(source, quant) == entry and is_up_to_date(original, entry.path)

    if not is_converted():
        with library.locked(source):
            if not is_converted():  # Another process may have been quicker.
                projector.unlink(missing_ok=True)
                convert(original, entry.path, quant)
                entry.save()
    if not projector.exists() and has_tower(original):
        with library.locked(source):
            convert_tower(original, projector, quant)
    return entry.path
