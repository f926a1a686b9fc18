"""Converting a checkpoint's vision tower to a projector (mmproj) file, as llama.cpp has them."""

import logging
import re
from pathlib import Path

import numpy as np

from stretto.base.errors import ModelError
from stretto.base.files import atomic_path
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import Tensor
from stretto.models.checkpoints import text_config
from stretto.models.conversion.recipe import Transform
from stretto.models.conversion.towers import TowerRecipe
from stretto.models.towers import TOWERS, read_tower
from stretto.models.towers.tower import ARCHITECTURE, TokenLimits, Tower
from stretto.store.checkpoint import Checkpoint
from stretto.store.conversion import Conversion, Output, row_slices
from stretto.store.convert_tensors import TOWER_TENSOR
from stretto.store.convert_writer import writing
from stretto.store.opening import open_text_model, read_metadata
from stretto.store.stored_forms import FLOATS

log = logging.getLogger(__name__)

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_KEPT_AS_F32 = re.compile(r"patch_embd|position_embd")


def _tower_type(checkpoint: Checkpoint) -> type[Tower] | None:
    config = checkpoint.json("config.json")
    if "vision_config" not in config or not checkpoint.files.keys() & _PROCESSOR_FILES:
        return None
    model_type = config.get("model_type")
    return next((each for each in TOWERS.values() if model_type in each.checkpoints), None)


def has_tower(checkpoint: Checkpoint) -> bool:
    """Whether its config and its image processor's are those of a tower that Stretto runs."""
    return _tower_type(checkpoint) is not None


def is_converted_tower(path: Path) -> bool:
    """Whether a file is a projector that `convert_tower` wrote."""
    try:
        keys = read_metadata(path)
    except ModelError:
        return False
    return keys.get("general.architecture") == ARCHITECTURE and "stretto.conversion.version" in keys


def convert_tower(checkpoint: Checkpoint, path: Path, model_type: str) -> bool:
    """Write the checkpoint's tower to `path`, for a model that is converted to `model_type`.

    It returns whether there is one. The text model is of use without it, so a tower that cannot be
    converted only gets a warning. A tower is small and sensitive, so it is never quantised.
    """
    tower = _tower_type(checkpoint)
    if tower is None:
        return False
    type = model_type if model_type in FLOATS else "F16"
    try:
        conversion = _conversion(checkpoint, tower)
        with atomic_path(path) as temporary:
            with writing(conversion, temporary, type):
                pass
            try:
                read_tower(open_text_model(temporary), TokenLimits()).file.close()
            except ModelError as error:
                raise ModelError(str(error).replace(str(temporary), checkpoint.name)) from error
    except ModelError as error:
        log.warning("the model will take no pictures, as its tower does not convert: %s", error)
        return False
    return True


def _processor_config(checkpoint: Checkpoint) -> Metadata:
    """The image processor's config. Newer checkpoints nest it in that of the whole processor."""
    older, newer = map(checkpoint.json, _PROCESSOR_FILES)
    return older.with_values(newer.mapping("image_processor").values)


def _conversion(checkpoint: Checkpoint, tower: type[Tower]) -> Conversion:
    config = checkpoint.json("config.json")
    recipe = tower.recipe(config, _processor_config(checkpoint))
    outputs = {}
    for stored_name, tensor in checkpoint.tensors().items():
        name = _new_name(checkpoint, recipe, stored_name) if TOWER_TENSOR.match(stored_name) else ""
        if not name:
            continue
        if tensor.format.name not in FLOATS or 0 in tensor.shape:
            raise ModelError(f"{checkpoint.name}: {stored_name} is not a tensor of floats")
        whole = {name: recipe.transforms.get(name)}
        for output_name, transform in recipe.splits.get(name, whole).items():
            try:
                outputs[output_name] = _output(output_name, tensor, transform)
            except (ValueError, IndexError):
                raise ModelError(f"{checkpoint.name}: {name} does not fit config.json") from None
    if not outputs:
        raise ModelError(f"{checkpoint.name} has none of its tensors")
    width = text_config(config).integer("hidden_size", 0) or recipe.metadata["embedding_length"]
    metadata = {
        "general.type": "mmproj",
        "general.name": Path(checkpoint.name).name,
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        "clip.projector_type": tower.projector_type,
        "clip.vision.projection_dim": width,
        **{f"clip.vision.{key}": value for key, value in recipe.metadata.items()},
    }
    return Conversion(f"the vision tower of {checkpoint.name}", ARCHITECTURE, metadata, outputs)


def _new_name(checkpoint: Checkpoint, recipe: TowerRecipe, name: str) -> str:
    for pattern, replacement in recipe.renames.items():
        if found := re.match(pattern, name):
            return found.expand(replacement) + name[found.end() :]
    raise ModelError(f"{checkpoint.name} has the tensor {name!r:.80}, which its tower lacks")


def _output(name: str, tensor: Tensor, transform: Transform | None) -> Output:
    shape = transform(np.zeros(tensor.shape, np.float32)).shape if transform else tensor.shape
    fixed_format = "F32" if len(shape) == 1 or _KEPT_AS_F32.search(name) else None
    return Output([tensor] if transform else row_slices(tensor), shape, fixed_format, transform)
