"""What a sweep measures: lists of models and settings, from a TOML file and from flags."""

import itertools
import logging
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field

from stretto.base import documents
from stretto.base.documents import Amount, Count, Document
from stretto.base.errors import InputError, StrettoError
from stretto.base.settings import PlacementSettings, SchedulerSettings, Settings
from stretto.bench.peer import Peer
from stretto.formats.model_file import open_model
from stretto.store import resolve

log = logging.getLogger(__name__)

GRID_VERSION = 1
PLACEHOLDER = "{quant}"

T = TypeVar("T")
Several = Annotated[
    list[T], Field(min_length=1), BeforeValidator(lambda v: v if isinstance(v, list) else [v])
]

_OTHER_NAMES = {"model": "models", "quant": "quants"} | dict.fromkeys(
    ("quantisations", "quantizations"), "quants"
)
_SETTINGS = ("threads", "batch_size", "ubatch_size", "cache_type_k", "cache_type_v")


class Grid(Document):
    """Its keys are the long flags."""

    models: Several[str] = Field(default_factory=list)
    quants: Several[str] = Field(default_factory=list)
    threads: Several[int] = Field(default=[-1])
    batch_size: Several[int] = Field(default=[SchedulerSettings.batch_size])
    ubatch_size: Several[int] = Field(default=[SchedulerSettings.ubatch_size])
    cache_type_k: Several[str] = Field(default=["f16"])
    cache_type_v: Several[str] = Field(default=["f16"])
    n_depth: Several[Count] = Field(default=[0])
    n_prompt: Several[Count] = Field(default=[512])
    n_gen: Several[Count] = Field(default=[128])
    repetitions: Annotated[int, Field(ge=1)] = 5
    peer: str = ""
    peer_args: str = ""
    device: str = PlacementSettings.device
    cpu_target: str = PlacementSettings.cpu_target
    offline: bool = False
    timeout: Annotated[Amount, Field(le=1e6)] = 0


@dataclass(frozen=True)
class Subject:
    """A model of the grid. One that cannot be opened has an `error`, which its cells record."""

    path: str
    repo: str | None
    quant: str | None
    size: int = 0
    error: str = ""


@dataclass(frozen=True)
class Cell:
    subject: Subject
    flags: dict[str, Any]  # for `stretto bench`

    @property
    def params(self) -> dict[str, Any]:
        """With the three of llama-bench's switches that such reports carry, which are never set."""
        model = self.subject
        named = {"model_path": model.path, "model_repo": model.repo, "quantization": model.quant}
        return named | self.flags | {"numa": None, "priority": 0, "progress": False}


def read_grid(text: str, path: Path) -> dict[str, Any]:
    """The keys that the file sets. Its paths are relative to it."""
    document = documents.parse(text, str(path), "TOML")
    documents.Version("version", GRID_VERSION).check(document, str(path))
    document.pop("version", None)
    given: dict[str, Any] = {}
    for key, value in document.items():
        name = _OTHER_NAMES.get(key, key.replace("-", "_"))
        if name in given:
            raise InputError(f"{path}: {key} sets {name} a second time; keep one", key)
        given[name] = value
    documents.check_names(given, Grid.model_fields, "key of a sweep", str(path))
    grid = documents.validate(Grid, given, str(path))
    grid.models = [_beside(path.parent, model) for model in grid.models]
    if grid.peer and (path.parent / grid.peer).is_file():
        grid.peer = str((path.parent / grid.peer).absolute())
    return grid.model_dump(include=set(given))


def _beside(folder: Path, model: str) -> str:
    """`owner/repo` is left as it is, unless there is such a folder."""
    is_local = model.lower().endswith(".gguf") or (folder / model.partition(":")[0]).exists()
    return str(folder / model) if is_local and not model.startswith("~") else model


def common_flags(grid: Grid) -> dict[str, Any]:
    """What all cells share."""
    if grid.peer_args and not grid.peer:
        raise InputError("--peer-args needs --peer", "peer_args")
    try:
        peer = str(Peer(grid.peer, shlex.split(grid.peer_args)).path) if grid.peer else ""
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"peer_args cannot be split into words: {error}", "peer_args") from None
    settings = Settings(device=grid.device, cpu_target=grid.cpu_target)
    return {
        "repetitions": grid.repetitions,
        "device": settings.placement.device,
        "cpu_target": settings.placement.cpu_target,
        "peer": peer,
        "peer_args": grid.peer_args,
    }


def combinations(grid: Grid) -> list[dict[str, Any]]:
    """The flags of one model's cells, each checked, and each once."""
    found = []
    for values in itertools.product(*(getattr(grid, name) for name in _SETTINGS)):
        settings = Settings().changed(dict(zip(_SETTINGS, values, strict=True)))
        flags = {name: settings.by_name()[name] for name in _SETTINGS}
        flags |= {"threads": settings.placement.workers, "repetitions": grid.repetitions}
        for depth, prompt, generated in itertools.product(grid.n_depth, grid.n_prompt, grid.n_gen):
            if prompt or generated:
                found.append(flags | {"n_depth": depth, "n_prompt": prompt, "n_gen": generated})
    if not found:
        raise InputError("n_prompt and n_gen are both 0, so nothing is measured; raise one")
    return list({tuple(flags.values()): flags for flags in found}.values())


def model_names(grid: Grid) -> list[str]:
    """The name of each model in each quantisation."""
    return [name for model in grid.models for name in _quantised(model, grid.quants)]


def subjects(grid: Grid) -> list[Subject]:
    """Downloads and conversions happen here, so that no cell's time includes them."""
    names = model_names(grid)
    if grid.quants and names == grid.models:
        log.warning("--quant has no effect: write %s in the name of a file", PLACEHOLDER)
    found = (_subject(name, grid.offline) for name in dict.fromkeys(names))
    return list({subject.path: subject for subject in found}.values())


def _quantised(model: str, quants: list[str]) -> list[str]:
    if PLACEHOLDER in model:
        if not quants:
            raise InputError(f"{model} needs a list of quantisations; give --quant", "quants")
        return [model.replace(PLACEHOLDER, quant) for quant in quants]
    source, own = resolve.parse(model)
    is_fixed = own or source.lower().endswith(".gguf") or Path(source).is_file()
    return [model] if is_fixed or not quants else [f"{model}:{quant}" for quant in quants]


def _subject(name: str, offline: bool) -> Subject:
    source, quant = resolve.parse(name)
    repo = None if source.lower().endswith(".gguf") or Path(source).is_file() else source
    try:
        file = open_model(resolve.resolve(name, offline=offline))
        return Subject(str(file.path), repo, quant or file.quantisation, file.size)
    except (StrettoError, OSError) as error:
        return Subject(f"{source}:{quant}" if quant else source, repo, quant, error=str(error))
