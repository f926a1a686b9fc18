"""From what a user calls a model to a GGUF file, downloading or converting it if need be."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import SHARD, open_model, read_metadata, shard_paths
from stretto.store import checkpoint, library
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert import DEFAULT_TYPE, check_type, convert, inspect_checkpoint
from stretto.store.convert_tokenizer import tokenizer_metadata
from stretto.store.library import Entry

if TYPE_CHECKING:
    from stretto.store.hub import Repository

DEFAULT_QUANT = "Q4_K_M"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_DRAFTER = re.compile(r"(MTP|DFLASH|EAGLE3|DSPARK)-", re.IGNORECASE)
_QUANT = re.compile(r"(?<![A-Z0-9])((UD-)?[IT]?Q\d(_[A-Z0-9]+)*|B?F16|F32|MXFP4(_MOE)?)$")


def parse(model: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The source, which is an absolute path or `owner/repo`, and any QUANT."""
    text = os.fspath(model)
    source, _, quant = text.rpartition(":")
    if _exists(text) or not (source and re.fullmatch(r"\w[\w.-]*", quant)):
        source, quant = text, ""
    is_repository = _REPOSITORY.fullmatch(source) and not source.lower().endswith(".gguf")
    if _exists(source) or not is_repository:
        source = os.path.abspath(os.path.expanduser(source)) if source else source  # noqa: PTH100, PTH111
    return source, quant.upper() or None


def could_be_model(text: str) -> bool:
    """False only for a sentence."""
    is_path = text.lower().endswith(".gguf") or text.startswith(("/", "./", "../", "~/"))
    return len(text.split()) < 2 or is_path or _exists(parse(text)[0])


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 (any text is safe here)


def _is_repository(source: str) -> bool:
    if source and not Path(source).is_absolute():
        return True
    if not _exists(source):
        raise ModelError(
            f"{source!r} does not exist; name a .gguf file, a folder or owner/repo[:QUANT]"
        )
    return False


def resolve(model: str | os.PathLike[str], *, offline: bool = False) -> Path:
    """A model that is in the cache is used without asking the network."""
    source, quant = parse(model)
    try:
        if _is_repository(source):
            return (library.find(source, quant) or _pull(source, quant, offline)).path
        if Path(source).is_dir():
            return _from_folder(Path(source), quant)
    except OSError as error:
        raise ModelError(f"cannot prepare {source}: {error}") from error
    if quant:
        raise ModelError(f"{source} is a file, so :{quant} cannot apply to it")
    return Path(source)


def tokenizer_keys(model: str | os.PathLike[str]) -> Metadata:
    """A checkpoint's come from its small files, so that no weights are fetched or converted."""
    source, quant = parse(model)
    found = None
    if _is_repository(source) and not library.find(source, quant):
        repository = _look_up(source, offline=False)
        if "tokenizer.json" in repository.files:
            with library.locked(source):
                found = _download_small_files(repository)
    elif Path(source, "tokenizer.json").exists():
        found = Checkpoint.in_folder(Path(source))
    if found is None:
        return read_metadata(resolve(model))
    return Metadata(source, tokenizer_metadata(found, found.json("config.json")))


@contextmanager
def open_checkpoint(source: str, *, offline: bool = False) -> Iterator[Checkpoint]:
    """A folder's or a repository's safetensors. Downloads last until the block succeeds."""
    if not _is_repository(source):
        yield Checkpoint.in_folder(Path(source))
        return
    with library.locked(source):
        yield _download_checkpoint(repository := _look_up(source, offline))
        _discard_downloads(repository, "*.safetensors")


def _from_folder(folder: Path, quant: str | None) -> Path:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    if not checkpoint.weight_files([path.name for path in files]):
        return folder / _choose_gguf(str(folder), [path.name for path in files], quant)[1]
    source, quant = str(folder), check_type(quant or DEFAULT_TYPE)
    used = (path for path in files if path.suffix in (".safetensors", ".json", ".jinja"))
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in used]
    revision = hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
    entry = Entry(source, quant, "model.gguf", revision, quant == DEFAULT_TYPE)
    if library.find(source, quant) != entry:
        with library.locked(source):
            if library.find(source, quant) != entry:
                convert(Checkpoint.in_folder(folder), entry.path, quant)
                entry.save()
    return entry.path


def _pull(source: str, quant: str | None, offline: bool) -> Entry:
    repository = _look_up(source, offline, quant)
    with library.locked(source):
        if entry := library.find(source, quant):  # Another process was quicker.
            return entry
        has_gguf = any(name.lower().endswith(".gguf") for name in repository.files)
        converts = checkpoint.weight_files(repository.files) and not (
            has_gguf and (quant or DEFAULT_QUANT) in _ggufs(repository.files)
        )
        if converts:
            quant = check_type(quant or DEFAULT_TYPE)
            is_default = quant == DEFAULT_TYPE and DEFAULT_QUANT not in _ggufs(repository.files)
            entry = Entry(source, quant, "model.gguf", repository.revision, is_default)
            convert(_download_checkpoint(repository), entry.path, quant)
        else:
            entry = _download_gguf(repository, quant)
        entry.save()
        used = ["*.safetensors"] if converts else [escape(p.name) for p in shard_paths(entry.path)]
        _discard_downloads(repository, *used)
        return entry


def _look_up(source: str, offline: bool, quant: str | None = None) -> "Repository":
    from stretto.store.hub import Repository, UnreachableError  # slow to import

    try:
        if offline:
            raise UnreachableError(
                f"{source} is not in the cache, and --offline forbids a download"
            )
        return Repository.look_up(source)
    except UnreachableError:
        cached = Repository.from_hub_cache(source)
        if cached and _is_enough(cached.files, quant):
            return cached
        raise


def _is_enough(files: list[str], quant: str | None) -> bool:
    """Whether these of a repository's files give the model without a download."""
    if "config.json" in files and checkpoint.weight_files(files):
        return True
    try:
        first = _choose_gguf("", files, quant)[1]
    except ModelError:
        return False
    return all(shard.as_posix() in files for shard in shard_paths(Path(first)))


def _downloads(repository: "Repository") -> Path:
    return library.folder_of(repository.name, ".downloads") / re.sub(r"\W", "", repository.revision)


def _discard_downloads(repository: "Repository", *used: str) -> None:
    """All but this revision's unfinished work, which belongs to another quantisation."""
    current = _downloads(repository)
    for path in [path for pattern in used for path in current.glob(pattern)]:
        path.unlink()
    for folder in list(current.parent.glob("*")):
        if folder != current or not any(folder.glob("*.part")):
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        current.parent.rmdir()


def _download_checkpoint(repository: "Repository") -> Checkpoint:
    folder, weights = _downloads(repository), checkpoint.weight_files(repository.files)
    if not weights:
        raise ModelError(f"{repository.name} has no safetensors to convert")
    small = _download_small_files(repository)
    inspect_checkpoint(small)  # before gigabytes are spent on it
    return Checkpoint(
        small.name, {**small.files, **{n: repository.fetch(n, folder) for n in weights}}
    )


def _download_small_files(repository: "Repository") -> Checkpoint:
    names, folder = set(checkpoint.SMALL_FILES) & set(repository.files), _downloads(repository)
    return Checkpoint(repository.name, {name: repository.fetch(name, folder) for name in names})


def _download_gguf(repository: "Repository", wanted: str | None) -> Entry:
    quant, first = _choose_gguf(repository.name, repository.files, wanted)
    is_only = repository.is_whole and len(_ggufs(repository.files)) == 1
    is_default = quant == DEFAULT_QUANT or is_only
    name = re.sub(r"[\\:]", "_", PurePosixPath(first).name)
    entry = Entry(repository.name, quant, name, repository.revision, is_default)
    if library.find(repository.name, quant):
        return entry
    entry.path.parent.mkdir(parents=True, exist_ok=True)
    shards = [path.as_posix() for path in shard_paths(Path(first))]
    fetched = [repository.fetch(shard, _downloads(repository)) for shard in shards]
    for path, place in zip(fetched, shard_paths(entry.path), strict=True):
        place.unlink(missing_ok=True)
        try:
            place.hardlink_to(path.resolve())
        except OSError:
            shutil.copyfile(path, place)
    open_model(entry.path)
    return entry


def _ggufs(files: list[str]) -> dict[str, str]:
    """For each quantisation, its file or first shard. The shortest name wins, but no drafter's."""
    found: dict[str, str] = {}
    for file in sorted(files, key=lambda f: (bool(_DRAFTER.match(Path(f).name)), len(f), f)):
        name = PurePosixPath(file).name.upper().replace("FP16", "F16")
        if name.endswith(".GGUF") and "MMPROJ" not in name and "IMATRIX.GGUF" not in name[:12]:
            stem = shard[1] if (shard := SHARD.fullmatch(name)) else name.removesuffix(".GGUF")
            label = _QUANT.search(stem) or _QUANT.search(re.sub(r"[-.][A-Z]+$", "", stem))
            quant = label[1] if label else re.sub(r"^\W+|[^\w.-]", "_", stem) or "GGUF"
            found.setdefault(quant, shard_paths(Path(file))[0].as_posix())
    return found


def quant_of(file: str) -> str | None:
    """The QUANT that picks a repository's file of this name, if it is a model in GGUF."""
    return next(iter(_ggufs([file])), None)


def _choose_gguf(source: str, files: list[str], quant: str | None) -> tuple[str, str]:
    choices = _ggufs(files)
    if not choices:
        raise ModelError(f"{source} holds neither GGUF files nor safetensors")
    quant = quant or (next(iter(choices)) if len(choices) == 1 else DEFAULT_QUANT)
    for label in (quant, f"UD-{quant}"):
        if label in choices:
            return label, choices[label]
    raise ModelError(
        f"{source} has no {quant} file; add :QUANT, one of {', '.join(sorted(choices))}"
    )
