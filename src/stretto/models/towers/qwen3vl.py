"""Qwen3-VL and Qwen3.5: a picture keeps about its own size, and the decoder sees it through M-RoPE.

In Qwen3-VL, a few of the tower's inner layers give further embeddings (DeepStack), which are added
to the picture's rows after the decoder's first layers.
"""

import math
from collections.abc import Sequence
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray

from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile, Tensor
from stretto.graph.attention import Rope
from stretto.graph.encoding import MergeRows
from stretto.graph.ops import Concat, Linear, Op, Rows
from stretto.images.patches import patch_coordinates
from stretto.images.sizes import Size, nearest_grid
from stretto.models.config import Config
from stretto.models.conversion.steps import require
from stretto.models.conversion.towers import TowerRecipe, rope_base, tower_recipe
from stretto.models.rope import DEFAULT_BASE, plain_frequencies
from stretto.models.towers.blocks import transformer_layer
from stretto.models.towers.tower import CHANNELS, Layout, Tile, TokenLimits, Tower

_USUAL_LEAST_TOKENS = 64
# As in llama.cpp. The published processors allow 16,384, which would take a CPU many minutes.
_DEFAULT_MOST_TOKENS = 4096
_FRAMES = 2  # The patches are those of a video, in which a picture is two equal frames.
# llama.cpp's spelling of M-RoPE's sections, and then Ollama's.
_SECTION_KEYS = ("rope.dimension_sections", "mrope_sections", "rope.mrope_section")

_VISUAL = r"(?:model\.)?visual\."
_LAYER = rf"{_VISUAL}blocks\.(\d+)\."
_RENAMES = {
    rf"{_VISUAL}patch_embed\.proj": "v.patch_embd",
    rf"{_VISUAL}pos_embed": "v.position_embd",
    rf"{_LAYER}norm([12])": r"v.blk.\1.ln\2",
    rf"{_LAYER}attn\.qkv": r"v.blk.\1.attn_qkv",
    rf"{_LAYER}attn\.proj": r"v.blk.\1.attn_out",
    rf"{_LAYER}mlp\.linear_fc1": r"v.blk.\1.ffn_up",
    rf"{_LAYER}mlp\.linear_fc2": r"v.blk.\1.ffn_down",
    rf"{_VISUAL}merger\.norm": "v.post_ln",
    rf"{_VISUAL}merger\.linear_fc1": "mm.0",
    rf"{_VISUAL}merger\.linear_fc2": "mm.2",
}


def _interpolated(table: Rows, count: int) -> Rows:
    """`count` entries along the table's first axis, evenly spaced from its first to its last."""
    places = np.linspace(0, len(table) - 1, count)
    before = places.astype(int)
    after = np.minimum(before + 1, len(table) - 1)
    share = (places - before).astype(np.float32)[:, None, None]
    return np.asarray(table[before] * (1 - share) + table[after] * share)


def _stretched(table: Rows, height: int, width: int) -> Rows:
    """A table of [y][x][value], interpolated bilinearly to this height and width."""
    if height > width:  # The shorter side goes first, so that the table in between stays small.
        return _stretched(table.swapaxes(0, 1), width, height).swapaxes(0, 1)
    by_y = _interpolated(table, height)
    return _interpolated(by_y.swapaxes(0, 1), width).swapaxes(0, 1)


class Qwen3VlTower(Tower):
    projector_type = "qwen3vl_merger"
    architectures = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
    checkpoints = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    slot = "<|vision_start|><|image_pad|><|vision_end|>"
    markers = ("<|vision_start|>", "<|vision_end|>")
    placeholder_token = "<|image_pad|>"
    resampling = "bicubic"
    obeys = ("least", "most")

    def __init__(self, file: ModelFile, limits: TokenLimits) -> None:
        super().__init__(file, limits)
        self._heads = self.keys.integer("attention.head_count")
        base = self.keys.number("rope.freq_base", DEFAULT_BASE)
        self._frequencies = plain_frequencies(base, self.hidden_size // self._heads // 2)
        area = self.cell**2
        least = self.keys.integer("image_min_pixels", _USUAL_LEAST_TOKENS * area) // area
        most = self.keys.integer("image_max_pixels", _DEFAULT_MOST_TOKENS * area) // area
        self._most_tokens = limits.most or max(min(most, _DEFAULT_MOST_TOKENS), limits.least, 1)
        self._least_tokens = min(limits.least or least, self._most_tokens)

    @staticmethod
    def recipe(config: Metadata, processor: Metadata) -> TowerRecipe:
        vision = config.mapping("vision_config")
        require(vision, "hidden_act", "gelu_pytorch_tanh")
        require(vision, "temporal_patch_size", _FRAMES)
        layers = vision.integer("depth", 27)
        patch_size = vision.integer("patch_size", 16)
        recipe = tower_recipe(
            processor,
            hidden_size=vision.integer("hidden_size", 1152),
            intermediate_size=vision.integer("intermediate_size", 4304),
            layers=layers,
            heads=vision.integer("num_heads", 16),
            patch_size=patch_size,
            image_size=math.isqrt(vision.integer("num_position_embeddings", 2304)) * patch_size,
            epsilon=1e-6,
        )
        has_deepstack = config.text("model_type").startswith("qwen3_vl")
        deepstack = vision.items("deepstack_visual_indexes", int, [8, 16, 24]) * has_deepstack
        recipe.metadata |= {
            "spatial_merge_size": vision.integer("spatial_merge_size", 2),
            "is_deepstack_layers": [layer in deepstack for layer in range(layers)],
            "rope.freq_base": rope_base(vision, DEFAULT_BASE),
        }
        for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            if pixels := processor.integer(name, processor.mapping("size").integer(edge, 0)):
                recipe.metadata[f"image_{name}"] = pixels
        recipe.renames = dict(_RENAMES)
        for number, layer in enumerate(deepstack):
            merger = rf"{_VISUAL}deepstack_merger_list\.{number}\.(?:linear_)?"
            recipe.renames[merger] = f"v.deepstack.{layer}."
        recipe.splits["v.patch_embd.weight"] = {
            "v.patch_embd.weight": lambda kernel: kernel[:, :, 0],
            "v.patch_embd.weight.1": lambda kernel: kernel[:, :, 1],
        }
        return recipe

    def _read_merge(self) -> int:
        return self.keys.integer("spatial_merge_size", 2, most=16)

    @property
    def most_tile_tokens(self) -> int:
        return self._most_tokens

    @cached_property
    def deepstack_layers(self) -> Sequence[int]:
        weights = self.root.weights
        return [n for n in range(self.layers) if f"v.deepstack.{n}.norm.weight" in weights]

    def mismatch(self, architecture: str, decoder: Metadata) -> str | None:
        """Qwen3-VL and Qwen3.5 have sizes with equal widths. Only the first has DeepStack."""
        if architecture in self.architectures:
            has_deepstack = architecture.startswith("qwen3vl")
            if has_deepstack != bool(self.deepstack_layers):
                return f"it is for {'Qwen3.5' if has_deepstack else 'Qwen3-VL'}"
        return super().mismatch(architecture, decoder)

    def layout(self, size: Size) -> Layout:
        grid = nearest_grid(size, self.cell, self._least_tokens, self._most_tokens)
        resized = Size(grid.width * self.cell, grid.height * self.cell)
        return Layout([resized], ("<|vision_start|>", Tile(grid), "<|vision_end|>"))

    @property
    def _position_table(self) -> Tensor:
        """The learned positions of a square grid, which is stretched over each picture."""
        table = self.root.weights.tensor("v.position_embd.weight", None, self.hidden_size)
        if math.isqrt(table.rows) ** 2 != table.rows:
            raise ValueError("the learned positions are not those of a square")
        return table

    def position_inputs(self, grid: Size) -> dict[str, Rows]:
        table = self._position_table
        square = table.values().reshape(math.isqrt(table.rows), -1, table.columns)
        learned = _stretched(square, grid.height * self.merge, grid.width * self.merge)
        x, y = patch_coordinates(grid, self.merge)
        angles = np.hstack([np.outer(y, self._frequencies), np.outer(x, self._frequencies)])
        rotations = np.hstack([np.cos(angles), np.sin(angles)])
        return {"positions": learned[y, x], "rotations": rotations}

    def forward(self, patches: Op) -> Op:
        self.require_gelu()
        root = self.root
        rotations = self.input("rotations", 4 * len(self._frequencies))

        def rotate(x: Op) -> Op:
            return Rope(x, rotations, self.hidden_size // self._heads, interleaved=False)

        x = self._embed(patches) + self.input("positions", self._position_table.columns)
        deepstack = []
        for number, block in enumerate(self.blocks()):
            x = transformer_layer(block, x, self._heads, rotate)
            if number in self.deepstack_layers:
                merger = root.under(f"v.deepstack.{number}.")
                merged = merger.layer_norm("norm", MergeRows(x, self.merge**2))
                deepstack.append(merger.mlp("fc1", "gelu_erf", "fc2", merged))
        merged = MergeRows(root.layer_norm("v.post_ln", x), self.merge**2)
        return reduce(Concat, deepstack, root.mlp("mm.0", "gelu_erf", "mm.2", merged))

    def _embed(self, patches: Op) -> Op:
        """llama.cpp's files have a kernel for each frame, and Ollama's have one for both."""
        root = self.root
        kernel = root.kernel("v.patch_embd.weight", self.hidden_size)
        if "v.patch_embd.weight.1" in root.weights:
            second = root.kernel("v.patch_embd.weight.1", self.hidden_size)
            x = Linear(patches, kernel) + Linear(patches, second)
        else:
            x = Linear(Concat(patches, patches, CHANNELS), kernel)
        return root.with_bias("v.patch_embd", x)

    def mrope_axes(self, decoder: Config, pairs: int) -> NDArray[np.intp]:
        """The pairs take time, y and x in turn, for as long as the sections of y and x last."""
        metadata = decoder.metadata
        key = next((key for key in _SECTION_KEYS if key in metadata), _SECTION_KEYS[0])
        sections = metadata.items(key, int)
        if len(sections) < 3:
            raise metadata.error(key, "should have sections for time, y and x")
        turn, axes = np.divmod(np.arange(pairs), 3)
        return np.where(turn < np.array(sections)[axes], axes, 0)
