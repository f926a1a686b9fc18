"""Every model on this machine, each under a name that means exactly that model."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from stretto.base.errors import ModelError
from stretto.formats.header import read_general_keys
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import shard_paths
from stretto.models import is_drafter_architecture
from stretto.models.checkpoints import is_family_checkpoint
from stretto.store import checkpoint, foreign_files, gguf_names, library, ollama_store
from stretto.store.foreign_files import Copy
from stretto.store.resolve import OLLAMA, find_foreign, parse

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listed:
    """A model that can be opened without a download."""

    name: str
    size: int  # in bytes
    path: Path  # of its file or first shard, or of a checkpoint's folder
    owner: str | None = None  # the other program that holds it


def all_models() -> list[Listed]:
    """Stretto's own models, and then other programs'. A broken one is logged and left out."""
    found = [Listed(entry.name, entry.size, entry.path) for entry in library.entries()]
    for model in ollama_store.models():
        try:
            path = model.read().model
            listed = Listed(model.name, path.stat().st_size, path, OLLAMA)
        except (ModelError, OSError) as error:
            log.warning("skipped: %s", error)
            continue
        meant = find_foreign(model.name)
        is_clear = meant is not None and meant.ollama == model
        found.append(listed if is_clear else replace(listed, name=model.full_name))
    seen: set[str] = set()
    for copy in foreign_files.copies():
        for listed in (*_gguf_models(copy), *_checkpoints(copy)):
            # Revisions of a repository share the files that did not change.
            identity = os.path.realpath(listed.path) if listed.path.is_file() else listed.name
            if identity not in seen:
                seen.add(identity)
                found.append(listed)
    return found


def owner_of(name: str) -> str | None:
    """The other program that holds a model of this name, of this path, or of this repository."""
    if foreign := find_foreign(name):
        return foreign.owner
    source, quant = parse(name)
    if not Path(source).is_absolute():
        held = (copy for copy in foreign_files.copies(source) if copy.files and not quant)
        return next((copy.owner for copy in held), None)
    if any(Path(source).is_relative_to(store) for store in ollama_store.stores()):
        return OLLAMA
    held = (copy for copy in foreign_files.copies() if Path(source) in copy.files.values())
    return next((copy.owner for copy in held), None)


def _gguf_models(copy: Copy) -> Iterator[Listed]:
    """A file whose repository and QUANT mean another file is listed under its path."""
    names = list(copy.files)
    quants = {file: quant for quant, file in gguf_names.gguf_files(names).items()}
    for file in gguf_names.model_files(names):
        if not copy.is_whole(file):
            where = f"{copy.repository}/{file}" if copy.repository else file
            log.warning("skipped: %s has only a part of %s", copy.owner, where)
            continue
        path = copy.files[file]
        try:
            if not _is_model(Metadata(str(path), read_general_keys(path))):
                continue
            size = sum(shard.stat().st_size for shard in shard_paths(path))
        except (ModelError, OSError) as error:
            log.warning("skipped: %s", error)
            continue
        name = f"{copy.repository}:{quants.get(file)}"
        meant = find_foreign(name) if copy.repository and file in quants else None
        is_clear = meant is not None and os.path.realpath(meant.path) == os.path.realpath(path)
        yield Listed(name if is_clear else str(path), size, path, copy.owner)


def _is_model(keys: Metadata) -> bool:
    """Whether a file is a model of its own, and no projector, drafter or adapter."""
    architecture = keys.text("general.architecture", "")
    is_drafter = is_drafter_architecture(architecture) or "eagle" in architecture
    is_model = keys.text("general.type", "model") == "model"
    return is_model and not is_drafter and architecture not in ("", "clip")


def _checkpoints(copy: Copy) -> Iterator[Listed]:
    """Safetensors of a known family that are all here, and that have not been converted yet."""
    names = list(copy.files)
    weights = checkpoint.weight_files(names)
    if not (copy.repository and weights and {"config.json", "tokenizer.json"} <= set(names)):
        return
    config = copy.files["config.json"]
    try:
        if library.find(copy.repository, None) or find_foreign(copy.repository):
            return
        if not is_family_checkpoint(Metadata(str(config), dict(json.loads(config.read_bytes())))):
            return
        if checkpoint.INDEX in copy.files:
            index = json.loads(copy.files[checkpoint.INDEX].read_bytes())
            weights = sorted(set(index["weight_map"].values()))
        size = sum(copy.files[name].stat().st_size for name in weights)
    except (
        ModelError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ):
        log.warning("skipped: %s has only a part of %s", copy.owner, copy.repository)
        return
    yield Listed(copy.repository, size, config.parent, copy.owner)
