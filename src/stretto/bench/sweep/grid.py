"""What a sweep measures: lists of models and settings, from a TOML file and from flags.

Each combination of one model with one value from every list is a cell of the grid.
"""

import itertools
import logging
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field

from stretto.base import documents
from stretto.base.documents import Amount, Count, Document, Version
from stretto.base.errors import InputError, StrettoError
from stretto.base.settings import PlacementSettings, SchedulerSettings, Settings
from stretto.bench.peer import Peer
from stretto.store import resolve
from stretto.store.opening import open_text_model
from stretto.store.quantised_copies import is_unquantised

log = logging.getLogger(__name__)

GRID_VERSION = Version("version", 1)
QUANT_PLACEHOLDER = "{quant}"

_KEY_ALIASES = {
    "model": "models",
    "quant": "quants",
    "quantisations": "quants",
    "quantizations": "quants",
}
_SWEPT_SETTINGS = ("threads", "batch_size", "ubatch_size", "cache_type_k", "cache_type_v")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


T = TypeVar("T")
OneOrMore = Annotated[list[T], Field(min_length=1), BeforeValidator(_as_list)]


class Grid(Document):
    """The keys of a grid file, which are the long flags of `stretto sweep`."""

    models: OneOrMore[str] = Field(default_factory=list)
    quants: OneOrMore[str] = Field(default_factory=list)
    threads: OneOrMore[int] = Field(default=[-1])
    batch_size: OneOrMore[int] = Field(default=[SchedulerSettings.batch_size])
    ubatch_size: OneOrMore[int] = Field(default=[SchedulerSettings.ubatch_size])
    cache_type_k: OneOrMore[str] = Field(default=["f16"])
    cache_type_v: OneOrMore[str] = Field(default=["f16"])
    n_depth: OneOrMore[Count] = Field(default=[0])
    n_prompt: OneOrMore[Count] = Field(default=[512])
    n_gen: OneOrMore[Count] = Field(default=[128])
    repetitions: Annotated[int, Field(ge=1)] = 5
    peer: str = ""
    peer_args: str = ""
    device: str = PlacementSettings.device
    cpu_target: str = PlacementSettings.cpu_target
    offline: bool = False
    timeout: Annotated[Amount, Field(le=1e6)] = 0


@dataclass(frozen=True)
class GridModel:
    """A model of the grid. One that cannot be opened has an `error`, which its cells record."""

    path: str
    repo: str | None  # the repository, folder or float file that it came from
    quant: str | None
    size: int = 0
    error: str = ""


@dataclass(frozen=True)
class Cell:
    """One run of `stretto bench`: a model and the flags for it."""

    model: GridModel
    flags: dict[str, Any]

    @property
    def params(self) -> dict[str, Any]:
        """The cell as a report records it."""
        return {
            "model_path": self.model.path,
            "model_repo": self.model.repo,
            "quantization": self.model.quant,
            **self.flags,
            # Reports of this form carry these switches of llama-bench, which Stretto never sets.
            "numa": None,
            "priority": 0,
            "progress": False,
        }


def read_grid(path: Path) -> dict[str, Any]:
    """Return the keys that a grid file sets, checked. Paths in the file are relative to it."""
    data = documents.read(path, "TOML", version=GRID_VERSION)
    data.pop(GRID_VERSION.key, None)
    given: dict[str, Any] = {}
    for key, value in data.items():
        name = _KEY_ALIASES.get(key, key.replace("-", "_"))
        if name in given:
            raise InputError(f"{path}: {key} sets {name} a second time; keep only one", key)
        given[name] = value
    documents.check_names(given, Grid.model_fields, "key of a sweep", str(path))
    grid = documents.validate(Grid, given, str(path))
    grid.models = [_relative_to(path.parent, model) for model in grid.models]
    if grid.peer and (path.parent / grid.peer).is_file():
        grid.peer = str((path.parent / grid.peer).absolute())
    return grid.model_dump(include=set(given))


def common_flags(grid: Grid) -> dict[str, Any]:
    """Check and return the flags that all cells share."""
    if grid.peer_args and not grid.peer:
        raise InputError("--peer-args needs --peer", "peer_args")
    try:
        shlex.split(grid.peer_args)
    except ValueError as error:
        raise InputError(f"peer_args cannot be split into words: {error}", "peer_args") from None
    placement = Settings(device=grid.device, cpu_target=grid.cpu_target).placement
    return {
        "repetitions": grid.repetitions,
        "device": placement.device,
        "cpu_target": placement.cpu_target,
        "peer": str(Peer(grid.peer).path) if grid.peer else "",
        "peer_args": grid.peer_args,
    }


def combinations(grid: Grid) -> list[dict[str, Any]]:
    """Check and return the flags of each of one model's cells, without duplicates."""
    distinct = {}
    for values in itertools.product(*(getattr(grid, name) for name in _SWEPT_SETTINGS)):
        settings = Settings().changed(dict(zip(_SWEPT_SETTINGS, values, strict=True)))
        flags = {name: settings.by_name()[name] for name in _SWEPT_SETTINGS}
        flags |= {"threads": settings.placement.workers, "repetitions": grid.repetitions}
        for n_depth, n_prompt, n_gen in itertools.product(grid.n_depth, grid.n_prompt, grid.n_gen):
            if n_prompt or n_gen:
                cell = flags | {"n_depth": n_depth, "n_prompt": n_prompt, "n_gen": n_gen}
                distinct[tuple(cell.values())] = cell
    if not distinct:
        raise InputError("n_prompt and n_gen are both 0, so nothing is measured; raise one")
    return list(distinct.values())


def model_names(grid: Grid) -> list[str]:
    """List the name of each model in each quantisation."""
    return [name for model in grid.models for name in _in_quants(model, grid.quants)]


def prepare_models(grid: Grid) -> list[GridModel]:
    """Download and convert the grid's models now, so that no cell's time includes that."""
    names = model_names(grid)
    if grid.quants and names == grid.models:
        log.warning(
            "--quant has no effect: name an F16 or BF16 file, or write %s in the name of a file",
            QUANT_PLACEHOLDER,
        )
    models = [_prepare(name, grid.offline) for name in dict.fromkeys(names)]
    return list({model.path: model for model in models}.values())


def _relative_to(folder: Path, model: str) -> str:
    """Place a model's name in `folder`. `owner/repo` stays, unless there is such a folder."""
    is_local = model.lower().endswith(".gguf") or (folder / model.partition(":")[0]).exists()
    return str(folder / model) if is_local and not model.startswith("~") else model


def _in_quants(model: str, quants: list[str]) -> list[str]:
    """Expand one model's name. A quantised file, or a name with a QUANT, stays as it is."""
    if QUANT_PLACEHOLDER in model:
        if not quants:
            raise InputError(f"{model} needs a list of quantisations; give --quant", "quants")
        return [model.replace(QUANT_PLACEHOLDER, quant) for quant in quants]
    source, own_quant = resolve.parse(model)
    if own_quant or _is_ollamas(model) or not quants:
        return [model]
    if _is_file(source) and not is_unquantised(Path(source)):
        return [model]
    return [f"{model}:{quant}" for quant in quants]


def _is_file(source: str) -> bool:
    return source.lower().endswith(".gguf") or Path(source).is_file()


def _is_ollamas(name: str) -> bool:
    """Such a name is one file, and its tag is no quantisation."""
    foreign = resolve.find_foreign(name)
    return foreign is not None and foreign.ollama is not None


def _prepare(name: str, offline: bool) -> GridModel:
    source, quant = (name, None) if _is_ollamas(name) else resolve.parse(name)
    repo = None if _is_file(source) and not quant else source
    try:
        file = open_text_model(resolve.resolve(name, offline=offline))
    except (StrettoError, OSError) as error:
        return GridModel(f"{source}:{quant}" if quant else source, repo, quant, error=str(error))
    return GridModel(str(file.path), repo, quant or file.quantisation, file.size)
