"""Which vision tower a model gets, and the memory that is set aside for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stretto.backends.cpu.program import footprint
from stretto.backends.footprint import Footprint
from stretto.backends.residency import RESIDENT
from stretto.base.errors import ModelError
from stretto.base.settings import PictureSettings
from stretto.compat.ollama.towers import holds_tower, tower_view
from stretto.formats.model_file import ModelFile
from stretto.graph.step import Limits, pages_for
from stretto.jit.targets import Target
from stretto.models import architecture, model_metadata, read_config
from stretto.store.opening import open_text_model
from stretto.store.projectors import projectors_beside

if TYPE_CHECKING:
    from stretto.models.towers.tower import Tower


@dataclass(frozen=True)
class TowerPlan:
    """A model's tower. It runs on the local CPU, and is loaded at the first picture."""

    tower: "Tower"
    limits: Limits
    footprint: Footprint
    uncut_rows: int  # the most rows of a picture that the decoder must take in one step


def choose_tower(file: ModelFile, settings: PictureSettings) -> tuple["Tower | None", str]:
    """The model's tower. If it has none, the text says why one that was found is not used.

    A projector that `--mmproj` names must fit. Otherwise the first that fits is taken: the tower in
    the model's own file, the projector of its Ollama manifest, or one that lies beside the file.
    """
    if not settings.mmproj_auto:
        return None, ""
    if settings.mmproj:
        return _fitting_tower(_open_projector(settings.mmproj), file, settings), ""
    openers: list[Callable[[], ModelFile]] = (
        [partial(tower_view, file)] if holds_tower(file) else []
    )
    paths = [file.projector] if file.projector else projectors_beside(file.path)
    openers += (partial(_open_projector, path) for path in paths)
    notice = ""
    for open_projector in openers:
        try:
            return _fitting_tower(open_projector(), file, settings), ""
        except ModelError as error:
            notice = notice or f"the model takes no pictures, because {error}"
    return None, notice


def plan_tower(tower: "Tower", file: ModelFile, target: Target) -> TowerPlan:
    tokens = tower.most_tile_tokens
    patches = tokens * tower.merge**2
    pages = dict.fromkeys(tower.graph.cache_kinds, pages_for(patches))
    limits = Limits(rows=patches, logits_rows=tokens, context=patches, pages=pages)
    (size,) = footprint([(tower.graph, limits, RESIDENT)], target)
    is_bidirectional = any(tower.bidirectional_layers(read_config(file, 1)))
    return TowerPlan(tower, limits, size, tokens if is_bidirectional else 0)


def _open_projector(path: Path) -> ModelFile:
    """It may also be one of Ollama's files, with a model beside the tower."""
    file = open_text_model(path)
    return tower_view(file) if holds_tower(file) else file


def _fitting_tower(projector: ModelFile, file: ModelFile, settings: PictureSettings) -> "Tower":
    from stretto.models.towers import read_tower
    from stretto.models.towers.tower import TokenLimits

    limits = TokenLimits(max(settings.image_min_tokens, 0), max(settings.image_max_tokens, 0))
    tower = read_tower(projector, limits)
    problem = tower.mismatch(architecture(file), model_metadata(file))
    if missing := tower.missing_markers(file.metadata):
        problem = problem or f"the model has no token {missing[0]}"
    if problem:
        raise ModelError(f"{projector.path} is not the projector of {file.path.name}: {problem}")
    return tower
