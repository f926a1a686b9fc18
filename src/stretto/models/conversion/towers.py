"""The recipe that converts a checkpoint's vision tower to a projector (mmproj) file."""

from dataclasses import dataclass, field
from typing import Any

from stretto.formats.metadata import Metadata
from stretto.models.conversion.recipe import Transform
from stretto.models.conversion.steps import require


@dataclass
class TowerRecipe:
    """The keys under "clip.vision.", and how the tensors are named and changed."""

    metadata: dict[str, Any]
    # Patterns for the start of a checkpoint's name, with what replaces that. "" drops the tensor.
    renames: dict[str, str] = field(default_factory=dict)
    transforms: dict[str, Transform] = field(default_factory=dict)  # by the tensors' new names
    splits: dict[str, dict[str, Transform]] = field(default_factory=dict)  # one tensor into several


def tower_recipe(
    processor: Metadata,
    *,
    hidden_size: int,
    intermediate_size: int,
    layers: int,
    heads: int,
    patch_size: int,
    image_size: int,
    epsilon: float,
) -> TowerRecipe:
    """A recipe with the keys that llama.cpp needs in every projector."""
    require(processor, "do_rescale", True)
    require(processor, "do_resize", True)
    if abs(processor.number("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        raise processor.error("rescale_factor", "must be 1/255")
    mean = [0.0] * 3
    deviation = [1.0] * 3
    if processor.flag("do_normalize", True):
        mean = list(map(float, processor.numbers("image_mean")))
        deviation = list(map(float, processor.numbers("image_std")))
    return TowerRecipe(
        {
            "embedding_length": hidden_size,
            "feed_forward_length": intermediate_size,
            "block_count": layers,
            "attention.head_count": heads,
            "attention.layer_norm_epsilon": epsilon,
            "patch_size": patch_size,
            "image_size": image_size,
            "image_mean": mean,
            "image_std": deviation,
        }
    )


def rope_base(vision: Metadata, default: float) -> float:
    return vision.mapping("rope_parameters").number("rope_theta", default)
