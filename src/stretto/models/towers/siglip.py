"""SigLIP, the vision transformer of SmolVLM and Gemma 3. It takes squares of one size."""

from functools import cached_property

from stretto.formats.metadata import Metadata
from stretto.formats.model_file import Tensor
from stretto.graph.ops import Linear, Op, Rows
from stretto.images.patches import patch_coordinates
from stretto.images.sizes import Size
from stretto.models.conversion.steps import require
from stretto.models.conversion.towers import TowerRecipe, tower_recipe
from stretto.models.towers.blocks import transformer_layer
from stretto.models.towers.tower import Tower

MAX_IMAGE_SIZE = 4096

_LAYER = r"encoder\.layers\.(\d+)\."
_RENAMES = {
    r"head\..*": "",  # SigLIP's own pooling, which no projector uses
    r"embeddings\.patch_embedding": "v.patch_embd",
    r"embeddings\.position_embedding": "v.position_embd",
    rf"{_LAYER}layer_norm([12])": r"v.blk.\1.ln\2",
    rf"{_LAYER}self_attn\.(q|k|v|out)_proj": r"v.blk.\1.attn_\2",
    rf"{_LAYER}mlp\.fc1": r"v.blk.\1.ffn_up",
    rf"{_LAYER}mlp\.fc2": r"v.blk.\1.ffn_down",
    "post_layernorm": "v.post_ln",
}


def siglip_recipe(
    vision: Metadata, processor: Metadata, prefix: str, defaults: dict[str, int]
) -> TowerRecipe:
    """`prefix` matches the start of the names of SigLIP's tensors in the checkpoint."""
    require(vision, "hidden_act", "gelu_pytorch_tanh")
    sizes = {key: vision.integer(key, default) for key, default in defaults.items()}
    recipe = tower_recipe(
        processor,
        hidden_size=sizes["hidden_size"],
        intermediate_size=vision.integer("intermediate_size", 3072),
        layers=vision.integer("num_hidden_layers", 12),
        heads=sizes["num_attention_heads"],
        patch_size=sizes["patch_size"],
        image_size=vision.integer("image_size", 224),
        epsilon=vision.number("layer_norm_eps", 1e-6),
    )
    recipe.renames = {prefix + pattern: name for pattern, name in _RENAMES.items()}
    return recipe


class SiglipTower(Tower):
    """A tower whose subclass adds the projector and the layout."""

    @cached_property
    def image_size(self) -> int:
        size = self.keys.integer("image_size", most=MAX_IMAGE_SIZE)
        if size % self.cell:
            raise self.keys.error("image_size", f"is not a multiple of {self.cell}")
        return size

    @property
    def grid(self) -> Size:
        """That of every tile."""
        return Size(self.image_size // self.cell, self.image_size // self.cell)

    @property
    def most_tile_tokens(self) -> int:
        return self.grid.width * self.grid.height

    @property
    def _position_table(self) -> Tensor:
        patches = self.most_tile_tokens * self.merge**2
        return self.root.weights.tensor("v.position_embd.weight", patches, self.hidden_size)

    @cached_property
    def _positions(self) -> Rows:
        x, y = patch_coordinates(self.grid, self.merge)
        return self._position_table.values().take(y * self.grid.width * self.merge + x, axis=0)

    def position_inputs(self, grid: Size) -> dict[str, Rows]:
        return {"positions": self._positions}

    def encode(self, patches: Op) -> Op:
        """The transformer's output, with a row for each patch."""
        self.require_gelu()
        root = self.root
        heads = self.keys.integer("attention.head_count")
        x: Op = Linear(patches, root.kernel("v.patch_embd.weight", self.hidden_size))
        x = root.with_bias("v.patch_embd", x)
        x += self.input("positions", self._position_table.columns)
        for block in self.blocks():
            x = transformer_layer(block, x, heads)
        return root.layer_norm("v.post_ln", x)
