"""The hub repositories that other programs have downloaded. Their folders are only ever read.

- The Hugging Face cache, which llama.cpp also fills: `models--OWNER--REPO/snapshots/COMMIT/FILE`.
- llama.cpp's own folder has that layout too. Its older versions wrote `OWNER_REPO_FILE`, and
  beside it `manifest=OWNER=REPO=TAG.json`.
- LM Studio: `OWNER/REPO/FILE`.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from stretto.formats.model_file import shard_paths
from stretto.store.gguf_names import gguf_files, matching_quant

HUB_CACHE = "the Hugging Face cache"
LLAMA_CPP = "llama.cpp"
LM_STUDIO = "LM Studio"


@dataclass(frozen=True)
class Copy:
    """What one program holds of one repository."""

    owner: str  # the program
    repository: str | None  # None for files whose origin is not recorded
    files: dict[str, Path]  # by their paths within the repository

    def is_whole(self, file: str) -> bool:
        """Whether this file is here, with any other shards."""
        # A link in the hub's cache may have lost its blob.
        return file in self.files and all(map(os.path.isfile, shard_paths(self.files[file])))

    def of_quant(self, quant: str) -> Path | None:
        choices = gguf_files(list(self.files))
        label = matching_quant(quant, choices)
        return self.files[choices[label]] if label and self.is_whole(choices[label]) else None


def copies(repository: str | None = None) -> list[Copy]:
    """What the programs hold of one repository, or of all. The order is that of preference."""
    llama_cache = _llama_cache()
    found: list[Copy] = []
    for each in (
        _snapshots(HUB_CACHE, _hub_cache(), repository),
        _snapshots(LLAMA_CPP, llama_cache, repository),
        _flat_files(llama_cache, repository),
        _lm_studio_folders(repository),
    ):
        with suppress(OSError):  # A folder that cannot be read holds nothing for this user.
            found += each
    return found


def _variable(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(value).expanduser().absolute() if value else None


def _hub_cache() -> Path:
    """The folder that the hub's client uses. That client is too slow to import for this."""
    caches = _variable("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    home = _variable("HF_HOME") or caches / "huggingface"
    return _variable("HF_HUB_CACHE") or _variable("HUGGINGFACE_HUB_CACHE") or home / "hub"


def _llama_cache() -> Path:
    usual = platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    return _variable("LLAMA_CACHE") or usual


def _lm_studio_models() -> Path:
    older_home = Path("~/.cache/lm-studio").expanduser()
    home = _variable("LMSTUDIO_HOME")
    if home is None:
        home = older_home if older_home.exists() else Path("~/.lmstudio").expanduser()
        with suppress(OSError, ValueError):
            pointer = Path("~/.lmstudio-home-pointer").expanduser()
            home = Path(pointer.read_text(encoding="utf-8").strip() or home)
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        chosen = Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
        if chosen.is_absolute():
            return chosen
    return home / "models"


def _is_meant(name: str, repository: str | None) -> bool:
    return repository is None or name.lower() == repository.lower()


def _files_under(folder: Path) -> dict[str, Path]:
    paths = sorted(path for path in folder.rglob("*") if not path.is_dir())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _snapshots(owner: str, cache: Path, repository: str | None) -> Iterator[Copy]:
    """Each revision is a copy of its own: that of the main branch first, and then the newest."""
    for folder in sorted(cache.glob("models--*--*")):
        name = folder.name.removeprefix("models--").replace("--", "/", 1)
        if not _is_meant(name, repository):
            continue
        main = ""
        with suppress(OSError):
            main = (folder / "refs" / "main").read_text(errors="replace").strip()
        snapshots = [path for path in folder.glob("snapshots/*") if path.is_dir()]
        snapshots.sort(key=lambda path: (path.name == main, path.stat().st_mtime), reverse=True)
        for snapshot in snapshots:
            yield Copy(owner, name, _files_under(snapshot))


def _flat_files(cache: Path, repository: str | None) -> Iterator[Copy]:
    """Names may have underscores, so only a manifest or the user can say where a file's begins."""
    manifests = (path.name.split("=") for path in sorted(cache.glob("manifest=*=*=*.json")))
    names = {f"{parts[1]}/{parts[2]}" for parts in manifests}
    if repository and not any(_is_meant(name, repository) for name in names):
        names.add(repository)
    unclaimed = sorted(cache.glob("*.gguf"))
    for name in sorted(names, key=lambda name: (-len(name), name)):
        prefix = f"{name.replace('/', '_')}_".lower()
        own = [path for path in unclaimed if path.name.lower().startswith(prefix)]
        unclaimed = [path for path in unclaimed if path not in own]
        if own and _is_meant(name, repository):
            yield Copy(LLAMA_CPP, name, {path.name[len(prefix) :]: path for path in own})
    if repository is None:
        yield Copy(LLAMA_CPP, None, {path.name: path for path in unclaimed})


def _lm_studio_folders(repository: str | None) -> Iterator[Copy]:
    for folder in sorted(_lm_studio_models().glob("*/*")):
        name = f"{folder.parent.name}/{folder.name}"
        if _is_meant(name, repository) and folder.is_dir():
            # Its safetensors are MLX's, which Stretto does not convert.
            files = _files_under(folder)
            ggufs = {file: path for file, path in files.items() if file.lower().endswith(".gguf")}
            yield Copy(LM_STUDIO, name, ggufs)
