"""Bringing a repository's model into the cache: as a GGUF file, or converted from safetensors.

Files arrive in `models/NAME/.downloads/REVISION/`, and stay there until the model is finished.
"""

import logging
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from stretto.base.errors import ModelError
from stretto.compat.ollama import plain_view
from stretto.formats.header import TruncatedHeaderError, read_header
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile, shard_paths, weight_format
from stretto.models import architecture, is_drafter_architecture
from stretto.models.towers import could_see, tower_type
from stretto.store import checkpoint, library, projectors
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert import DEFAULT_TYPE, check_type, convert, inspect_checkpoint
from stretto.store.convert_tokenizer import tokenizer_metadata
from stretto.store.convert_tower import convert_tower, has_tower
from stretto.store.gguf_names import (
    DEFAULT_QUANT,
    accompanying_head,
    announce_choice,
    choose_gguf,
    default_quant,
    gguf_files,
    matching_quant,
    model_files,
    quant_of,
)
from stretto.store.hub import Repository, UnreachableError, local_name
from stretto.store.library import Entry
from stretto.store.opening import open_text_model, read_metadata
from stretto.store.quantised_copies import float_source, write_copy
from stretto.text.encoder import pre_tokenizer
from stretto.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)


class _UnusableProjectorError(ModelError):
    """A repository's projector is damaged, or has a tower that Stretto does not run."""


def pull(source: str, quant: str | None, *, offline: bool, must_run: bool = True) -> Entry:
    """Download a model. With `must_run`, a GGUF file that cannot run is refused by its header."""
    repository = look_up(source, quant, offline=offline)
    with library.locked(source):
        if entry := library.find(source, quant):  # Another process was quicker.
            return entry
        ggufs = gguf_files(repository.files)
        has_safetensors = bool(checkpoint.weight_files(repository.files))
        if has_safetensors and not matching_quant(quant or DEFAULT_QUANT, ggufs):
            entry = _convert_safetensors(repository, quant)
            used = checkpoint.weight_files(repository.files)
        elif quant and (floats := float_source(repository.files, quant)):
            original = _download_gguf(repository, floats, ggufs[floats], must_run)
            original.save()  # Other types can then be made without a download.
            entry = Entry(source, quant, "model.gguf", repository.revision, is_default=False)
            write_copy(original.path, entry)
            used = [shard.name for shard in shard_paths(original.path)]
        else:
            label, first = choose_gguf(source, repository.files, quant)
            if not quant:
                announce_choice(source, label)
            entry = _download_gguf(repository, label, first, must_run)
            used = [shard.name for shard in shard_paths(entry.path)]
            is_model = first in model_files(repository.files)
            if is_model and (head := accompanying_head(repository.files)):
                log.info("the repository also has a draft head: add `-md %s:%s`", source, head)
        entry.save()
        discard_downloads(repository, used)
        return entry


def pull_file(source: str, file: str, *, offline: bool, must_run: bool = True) -> Entry:
    """Download the model that has this very file. If no QUANT picks the file, its path is one."""
    first = shard_paths(Path(file))[0].as_posix()
    own_label = re.sub(r"^\W|[^\w.-]", "_", first).upper()
    if entry := library.find(source, own_label):
        return entry
    namesakes = (entry for entry in library.entries(source) if entry.file == local_name(first))
    stored = next((entry for entry in namesakes if not entry.quant.endswith(".GGUF")), None)
    if stored and "/" not in first:  # Within a folder, the name might be another file's too.
        return stored
    try:
        repository = look_up(source, quant_of(first), offline=offline)
    except UnreachableError:
        if stored:
            return stored
        raise
    if first not in repository.files:
        raise ModelError(f"{source} has no file {first}")
    labels = {path: label for label, path in gguf_files(repository.files).items()}
    with library.locked(source):
        label = labels.get(first, own_label)
        taken = library.find(source, label)
        if taken and taken.file != local_name(
            first
        ):  # It was converted, or is of another revision.
            label = own_label
        entry = _download_gguf(repository, label, first, must_run)
        entry.save()
        discard_downloads(repository, [shard.name for shard in shard_paths(entry.path)])
        return entry


def default_gguf(source: str, *, offline: bool) -> str | None:
    """Ask which QUANT the repository's name alone means. It is None if that is a conversion."""
    repository = look_up(source, offline=offline)
    if not repository.is_complete:
        raise UnreachableError(f"cannot ask which files {source} has")
    quant = default_quant(repository.files)
    return quant if quant and _is_default_gguf(repository, quant) else None


def look_up(source: str, quant: str | None = None, *, offline: bool) -> Repository:
    """List a repository. Without a network, the hub's own cache stands in if it has the model."""
    try:
        if offline:
            raise UnreachableError(
                f"{source} is not in the cache, and --offline forbids a download"
            )
        return Repository.look_up(source)
    except UnreachableError:
        cached = Repository.from_hub_cache(source)
        if cached and _holds_model(cached.files, quant):
            return cached
        raise


def download_checkpoint(repository: Repository) -> Checkpoint:
    """Download a repository's safetensors, once its config and tokenizer are known to convert."""
    weight_files = checkpoint.weight_files(repository.files)
    if not weight_files:
        raise ModelError(f"{repository.name} has no safetensors to convert")
    small = download_small_files(repository)
    if not inspect_checkpoint(small).is_drafter:
        tokenizer_metadata(small, Metadata(small.name, {}))
    folder = _downloads_folder(repository)
    weights = {name: repository.fetch(name, folder) for name in weight_files}
    return Checkpoint(small.name, {**small.files, **weights})


def download_small_files(repository: Repository) -> Checkpoint:
    """Download a checkpoint's config and tokenizer, without its weights."""
    folder = _downloads_folder(repository)
    names = set(checkpoint.SMALL_FILES) & set(repository.files)
    # A file keeps its subfolder, since a pooling module has a config.json of its own.
    files = {name: repository.fetch(name, (folder / name).parent) for name in names}
    return Checkpoint(repository.name, files)


def discard_downloads(repository: Repository, used: Iterable[str]) -> None:
    """Delete the downloads, except this revision's unfinished work on another quantisation."""
    current = _downloads_folder(repository)
    for name in used:
        (current / local_name(name)).unlink(missing_ok=True)
    for folder in list(current.parent.glob("*")):
        if folder != current or not any(folder.glob("*.part")):
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        current.parent.rmdir()


def _downloads_folder(repository: Repository) -> Path:
    revision = re.sub(r"\W", "", repository.revision)
    return library.folder_of(repository.name) / ".downloads" / revision


def _holds_model(files: list[str], quant: str | None) -> bool:
    """Whether these of a repository's files give the model without a download."""
    if "config.json" in files and checkpoint.weight_files(files):
        return True
    try:
        _, first = choose_gguf("", files, quant)
    except ModelError:
        return False
    return all(shard.as_posix() in files for shard in shard_paths(Path(first)))


def _convert_safetensors(repository: Repository, quant: str | None) -> Entry:
    quant = check_type(quant or DEFAULT_TYPE)
    has_default_gguf = matching_quant(DEFAULT_QUANT, gguf_files(repository.files))
    is_default = quant == DEFAULT_TYPE and not has_default_gguf
    entry = Entry(repository.name, quant, "model.gguf", repository.revision, is_default)
    original = download_checkpoint(repository)
    convert(original, entry.path, quant)
    convert_tower(original, entry.path.with_name(projectors.CONVERTED), quant)
    return entry


def _download_gguf(repository: Repository, quant: str, first: str, must_run: bool) -> Entry:
    """Store the model whose file or first shard is `first`, under the name `quant`."""
    is_default = _is_default_gguf(repository, quant)
    entry = Entry(repository.name, quant, local_name(first), repository.revision, is_default)
    if stored := library.find(repository.name, quant):
        return replace(stored, is_default=is_default)
    fetched: list[Path] = []
    for shard in shard_paths(Path(first)):
        name = shard.as_posix()
        check = partial(_check_header, f"{repository.name}/{name}", is_first_shard=not fetched)
        folder = _downloads_folder(repository)
        fetched.append(repository.fetch(name, folder, check if must_run else None))
    entry.path.parent.mkdir(parents=True, exist_ok=True)
    for path, place in zip(fetched, shard_paths(entry.path), strict=True):
        library.link(path, place)
    open_text_model(entry.path).close()
    if must_run:
        _download_projector(repository, first, entry)
    return entry


def _download_projector(repository: Repository, model: str, entry: Entry) -> None:
    """Put the projector of the repository's file `model` beside the entry, if Stretto runs it."""
    names = projectors.projectors_for(model, repository.files)
    if not names or not could_see(read_metadata(entry.path)):
        return
    check = partial(_check_projector_header, f"{repository.name}/{names[0]}")
    try:
        path = repository.fetch(names[0], _downloads_folder(repository), check)
    except _UnusableProjectorError as error:
        log.warning("the model will take no pictures, because %s", error)
        return
    library.link(path, entry.path.with_name(local_name(names[0])))
    (_downloads_folder(repository) / local_name(names[0])).unlink(missing_ok=True)


def _check_projector_header(name: str, path: Path) -> bool:
    """Refuse an unknown kind of tower. Return False if the header is incomplete."""
    try:
        tower_type(Metadata(name, read_header(path).values))
    except TruncatedHeaderError:
        return False
    except ModelError as error:
        raise _UnusableProjectorError(str(error).replace(str(path), name)) from error
    return True


def add_projector(entry: Entry) -> None:
    """Fetch or convert the projector of a stored model that could see and has none."""
    if projectors.projectors_beside(entry.path) or not could_see(read_metadata(entry.path)):
        return
    repository = look_up(entry.source, entry.quant, offline=False)
    with library.locked(entry.source):
        own = (file for file in repository.files if local_name(file) == entry.file)
        model = next(own, None) or next(iter(gguf_files(repository.files).values()), None)
        if model:
            _download_projector(repository, model, entry)
        is_missing = not projectors.projectors_beside(entry.path)
        if is_missing and has_tower(download_small_files(repository)):
            place = entry.path.with_name(projectors.CONVERTED)
            convert_tower(download_checkpoint(repository), place, entry.quant)
        discard_downloads(repository, checkpoint.weight_files(repository.files))


def _is_default_gguf(repository: Repository, quant: str) -> bool:
    """Whether the repository's name alone means its GGUF file of this QUANT."""
    if not repository.is_complete:  # A nearer file may exist that the hub's cache lacks.
        return quant == DEFAULT_QUANT
    if checkpoint.weight_files(repository.files):  # Converting comes before a nearest file.
        return quant == matching_quant(DEFAULT_QUANT, gguf_files(repository.files))
    return quant == default_quant(repository.files)


def _check_header(name: str, path: Path, *, is_first_shard: bool) -> bool:
    """Refuse an unknown architecture, tokenizer or weight type.

    Return False if the header is incomplete.
    """
    try:
        header = read_header(path)
    except TruncatedHeaderError:
        return False
    except ModelError as error:
        raise ModelError(str(error).replace(str(path), name)) from error
    if is_first_shard:
        file = plain_view(ModelFile(Path(name), Metadata(name, header.values), {}))
        declared = file.metadata.text("general.architecture")
        if not is_drafter_architecture(declared):  # A drafter is checked beside its model.
            architecture(file)
            pre_tokenizer(Vocabulary(file.metadata))
    for entry in header.entries:
        weight_format(Path(name), entry)
    return True
