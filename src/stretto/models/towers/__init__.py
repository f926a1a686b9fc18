"""Vision towers, which turn pictures into embeddings. They read llama.cpp's mmproj files."""

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.models.towers.gemma3 import Gemma3Tower
from stretto.models.towers.gemma4 import Gemma4Tower, Gemma4UnifiedTower
from stretto.models.towers.qwen3vl import Qwen3VlTower
from stretto.models.towers.smolvlm import SmolVlmTower
from stretto.models.towers.tower import ARCHITECTURE, TokenLimits, Tower

TOWERS: dict[str, type[Tower]] = {
    each.projector_type: each
    for each in (Gemma3Tower, Gemma4Tower, Gemma4UnifiedTower, Qwen3VlTower, SmolVlmTower)
}


def tower_type(metadata: Metadata) -> type[Tower]:
    """The kind of tower that a projector's keys name."""
    source = metadata.source
    if metadata.get("general.architecture") != ARCHITECTURE:
        raise ModelError(f"{source} is not a projector (mmproj) file")
    if not metadata.flag("clip.has_vision_encoder", False):
        raise ModelError(f"{source} has no vision tower, and Stretto takes no sound")
    name = metadata.text("clip.projector_type", "") or metadata.text("clip.vision.projector_type")
    if name not in TOWERS:
        known = ", ".join(TOWERS)
        raise ModelError(f"{source} has the projector type {name!r:.40}, and Stretto runs {known}")
    return TOWERS[name]


def read_tower(file: ModelFile, limits: TokenLimits) -> Tower:
    """The tower in a projector's file. Every key and tensor is checked, and no matrix is read."""
    tower = tower_type(file.metadata)(file, limits)
    tower.check()
    return tower


def could_see(model: Metadata) -> bool:
    """Whether some kind of tower serves a model's architecture, and finds its tokens there."""
    architecture = model.get("general.architecture")
    kinds = (each for each in TOWERS.values() if architecture in each.architectures)
    return any(not each.missing_markers(model) for each in kinds)
