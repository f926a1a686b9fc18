"""SmolVLM and Idefics3: SigLIP on each tile of a picture, and then on a small copy of it all."""

import math
from functools import cached_property

from stretto.formats.metadata import Metadata
from stretto.graph.encoding import MergeRows
from stretto.graph.ops import Op
from stretto.images.sizes import Size, in_whole_tiles, with_longest_side
from stretto.models.conversion.towers import TowerRecipe
from stretto.models.towers.siglip import MAX_IMAGE_SIZE, SiglipTower, siglip_recipe
from stretto.models.towers.tower import Layout, Tile

_AROUND = "<fake_token_around_image>"
_USUAL_TILES = 4  # along the longer side, for files that do not say
_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


class SmolVlmTower(SiglipTower):
    projector_type = "idefics3"
    architectures = ("llama",)
    checkpoints = ("idefics3", "smolvlm")
    slot = "<image>"
    markers = (_AROUND, "<image>")
    placeholder_token = "<image>"
    resampling = "lanczos"
    obeys = ("most",)

    @staticmethod
    def recipe(config: Metadata, processor: Metadata) -> TowerRecipe:
        vision = config.mapping("vision_config")
        recipe = siglip_recipe(vision, processor, r"model\.vision_model\.", _DEFAULTS)
        tile = recipe.metadata["image_size"]
        longest = processor.mapping("size").integer("longest_edge", _USUAL_TILES * tile)
        is_tiled = processor.flag("do_image_splitting", True)
        recipe.metadata["preproc_image_size"] = longest if is_tiled else tile
        recipe.metadata["projector.scale_factor"] = config.integer("scale_factor", 2)
        recipe.renames[r"model\.connector\.modality_projection\.proj"] = "mm.model.fc"
        return recipe

    def _read_merge(self) -> int:
        return self.keys.integer("projector.scale_factor", 2, most=16)

    @cached_property
    def _longest_side(self) -> int:
        stated = self.keys.integer("preproc_image_size", _USUAL_TILES * self.image_size)
        return min(stated, MAX_IMAGE_SIZE)

    def check(self) -> None:
        _ = self._longest_side
        super().check()

    def layout(self, size: Size) -> Layout:
        tile = self.image_size
        for longest in range(self._longest_side, 0, -tile):
            scaled = with_longest_side(size, longest)
            tiled = in_whole_tiles(scaled, tile)
            tokens = (math.prod(tiled) // tile**2 + 1) * self.most_tile_tokens
            if not self.limits.most or tokens <= self.limits.most:
                break
        whole = Size(tile, tile)
        parts: list[str | Tile] = []
        if tiled != whole:
            for row, top in enumerate(range(0, tiled.height, tile), 1):
                for column, left in enumerate(range(0, tiled.width, tile), 1):
                    parts += (f"{_AROUND}<row_{row}_col_{column}>", Tile(self.grid, 1, left, top))
                parts.append("\n")
            parts.append("\n")
        parts += (f"{_AROUND}<global-img>", Tile(self.grid, 2), _AROUND)
        return Layout((scaled, tiled, whole), parts)

    def forward(self, patches: Op) -> Op:
        shuffled = MergeRows(self.encode(patches), self.merge**2)  # the "pixel shuffle"
        return self.root.linear("mm.model.fc", shuffled)
