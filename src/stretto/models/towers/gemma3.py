"""Gemma 3: SigLIP on the picture stretched square, pooled to 256 tokens that see each other."""

import math

from stretto.formats.metadata import Metadata
from stretto.formats.model_file import Transposed
from stretto.graph.encoding import MergeRows
from stretto.graph.ops import Linear, Op
from stretto.images.sizes import Size
from stretto.models.config import Config
from stretto.models.conversion.steps import require
from stretto.models.conversion.towers import TowerRecipe
from stretto.models.towers.siglip import SiglipTower, siglip_recipe
from stretto.models.towers.tower import Layout, Tile

_DEFAULTS = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}


class Gemma3Tower(SiglipTower):
    projector_type = "gemma3"
    architectures = ("gemma3",)
    checkpoints = ("gemma3",)
    slot = "<start_of_image>"
    markers = ("<start_of_image>", "<end_of_image>")
    placeholder_token = "<pad>"
    resampling = "bilinear"

    @staticmethod
    def recipe(config: Metadata, processor: Metadata) -> TowerRecipe:
        require(processor, "do_pan_and_scan", False)
        prefix = r"(?:model\.)?vision_tower\.(?:vision_model\.)?"
        recipe = siglip_recipe(config.mapping("vision_config"), processor, prefix, _DEFAULTS)
        patches = recipe.metadata["image_size"] // recipe.metadata["patch_size"]
        tokens = math.isqrt(config.integer("mm_tokens_per_image", 256))
        recipe.metadata["projector.scale_factor"] = patches // tokens
        projector = r"(?:model\.)?multi_modal_projector\."
        recipe.renames[f"{projector}mm_input_projection_weight"] = "mm.input_projection.weight"
        recipe.renames[f"{projector}mm_soft_emb_norm"] = "mm.soft_emb_norm"
        recipe.transforms["mm.soft_emb_norm.weight"] = lambda weight: weight + 1
        return recipe

    def _read_merge(self) -> int:
        return self.keys.integer("projector.scale_factor", 4, most=16)

    def layout(self, size: Size) -> Layout:
        parts = ("\n\n<start_of_image>", Tile(self.grid), "<end_of_image>\n\n")
        return Layout([Size(self.image_size, self.image_size)], parts)

    def forward(self, patches: Op) -> Op:
        pooled = MergeRows(self.encode(patches), self.merge**2, averages=True)
        projection = self.root.weights.tensor("mm.input_projection.weight", pooled.width, None)
        return Linear(self.root.rms_norm("mm.soft_emb_norm", pooled), Transposed.of(projection))

    def bidirectional_layers(self, decoder: Config) -> list[bool]:
        return [True] * decoder.layers
