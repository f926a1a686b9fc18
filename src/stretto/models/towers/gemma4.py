"""Gemma 4: a picture keeps its proportions, and is scaled to fill a budget of tokens.

Most sizes have a transformer with a RoPE for each axis. The "unified" ones have none: each large
patch goes through one matrix, and the decoder does the rest.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile, Tensor
from stretto.graph.attention import Rope
from stretto.graph.encoding import MergeRows
from stretto.graph.ops import Concat, Elementwise, Linear, Op, Rows, Slice
from stretto.images.patches import patch_coordinates
from stretto.images.sizes import Size, largest_grid
from stretto.models.config import Config
from stretto.models.conversion.recipe import Values
from stretto.models.conversion.steps import require
from stretto.models.conversion.towers import TowerRecipe, rope_base, tower_recipe
from stretto.models.families.gemma3 import WINDOW_PERIOD
from stretto.models.rope import plain_frequencies
from stretto.models.towers.blocks import Block, attend
from stretto.models.towers.tower import CHANNELS, Layout, Tile, TokenLimits, Tower

_USUAL_TOKENS = 280
_USUAL_MERGE = 3
_ROPE_BASE = 100.0
_LAYER_NORM_EPSILON = 1e-5  # of the unified tower, which no config states
_UNUSED_IMAGE_SIZE = 224  # llama.cpp opens no projector without one.
# llama.cpp's files have no keys for these two.
_BIDIRECTIONAL = "is_bidirectional"
_TOKENS = "max_soft_tokens"

_LAYER = r"model\.vision_tower\.encoder\.layers\.(\d+)\."
_RENAMES = {
    r"model\.vision_tower\.patch_embedder\.input_proj": "v.patch_embd",
    r"model\.vision_tower\.patch_embedder\.position_embedding_table": "v.position_embd.weight",
    r"model\.vision_tower\.std_(bias|scale)": r"v.std_\1",
    rf"{_LAYER}input_layernorm": r"v.blk.\1.ln1",
    rf"{_LAYER}post_attention_layernorm": r"v.blk.\1.attn_post_norm",
    rf"{_LAYER}pre_feedforward_layernorm": r"v.blk.\1.ln2",
    rf"{_LAYER}post_feedforward_layernorm": r"v.blk.\1.ffn_post_norm",
    rf"{_LAYER}self_attn\.([qkv])_proj(?:\.linear)?": r"v.blk.\1.attn_\2",
    rf"{_LAYER}self_attn\.o_proj(?:\.linear)?": r"v.blk.\1.attn_out",
    rf"{_LAYER}self_attn\.([qk])_norm": r"v.blk.\1.attn_\2_norm",
    rf"{_LAYER}mlp\.(gate|up|down)_proj(?:\.linear)?": r"v.blk.\1.ffn_\2",
    r"model\.embed_vision\.embedding_projection": "mm.input_projection",
}
_EMBEDDER = r"model\.(?:embed_vision|vision_embedder)\."
_UNIFIED_RENAMES = {
    rf"{_EMBEDDER}patch_ln([12])": r"v.patch_norm.\1",
    rf"{_EMBEDDER}patch_dense": "v.patch_embd",
    rf"{_EMBEDDER}pos_embedding": "v.position_embd.weight",
    rf"{_EMBEDDER}pos_norm": "v.patch_norm.3",
    rf"{_EMBEDDER}(?:multimodal_embedder\.)?embedding_projection": "mm.input_projection",
}


def _channels_first(x: Values) -> Values:
    """A checkpoint's patch has each pixel's channels together, and a projector's each channel."""
    return x.reshape(*x.shape[:-1], -1, CHANNELS).swapaxes(-1, -2).reshape(x.shape)


def _add_shared_keys(recipe: TowerRecipe, config: Metadata, processor: Metadata) -> None:
    attention = config.mapping("text_config").get("use_bidirectional_attention")
    merge = config.mapping("vision_config").integer("pooling_kernel_size", _USUAL_MERGE)
    recipe.metadata |= {
        "projector.scale_factor": merge,
        _BIDIRECTIONAL: attention == "vision",
        _TOKENS: processor.integer("max_soft_tokens", _USUAL_TOKENS),
    }


def _unnormalised(processor: Metadata) -> Metadata:
    """Unlike other image processors, Gemma 4's does not normalise unless its config says so."""
    return processor.with_values({"do_normalize": processor.flag("do_normalize", False)})


def _clamped(block: Block, name: str, x: Op) -> Op:
    for function, suffix in (("maximum", "_min"), ("minimum", "_max")):
        if name + suffix in block.weights:
            # As a row rather than a number, a bound needs no kernel of its own.
            bound = np.repeat(block.weights.vector(name + suffix, 1), x.width)
            x = Elementwise(function, x, bound)
    return x


def _clipped_linear(block: Block, name: str, x: Op) -> Op:
    """A matmul whose inputs and outputs are clamped to the ranges of its training, if any."""
    return _clamped(
        block, f"{name}.output", block.linear(name, _clamped(block, f"{name}.input", x))
    )


class _Gemma4Layout(Tower):
    """What both kinds share: the layout, the learned positions and the decoder's attention."""

    architectures = ("gemma4",)
    slot = "<|image|>"
    markers = ("<|image>", "<image|>")
    placeholder_token = "<pad>"  # The decoder looks up this token's embeddings for each layer.
    resampling = "bicubic"
    obeys = ("most",)

    def __init__(self, file: ModelFile, limits: TokenLimits) -> None:
        super().__init__(file, limits)
        self._usual_tokens = self.keys.integer(_TOKENS, _USUAL_TOKENS)
        self._is_bidirectional = self.keys.get(_BIDIRECTIONAL)

    def _read_merge(self) -> int:
        return self.keys.integer("projector.scale_factor", _USUAL_MERGE, most=16)

    @property
    def _position_tables(self) -> Tensor:
        """One for x and one for y."""
        return self.root.weights.tensor("v.position_embd.weight", 2, None, self.hidden_size)

    @property
    def most_tile_tokens(self) -> int:
        """A picture may be one token high, and each of its patches needs a learned position."""
        learned = self._position_tables.shape[1] // self.merge
        return max(min(self.limits.most or self._usual_tokens, learned), 1)

    def layout(self, size: Size) -> Layout:
        grid = largest_grid(size, self.cell, self.most_tile_tokens)
        resized = Size(grid.width * self.cell, grid.height * self.cell)
        return Layout([resized], ("<|image>", Tile(grid), "<image|>"))

    def position_inputs(self, grid: Size) -> dict[str, Rows]:
        tables = self._position_tables
        x, y = patch_coordinates(grid, self.merge)
        of_x = tables.slice(0, grid.width * self.merge).values()
        of_y = tables.slice(tables.shape[1], grid.height * self.merge).values()
        return {"positions": of_x[x] + of_y[y]}

    def _positions(self) -> Op:
        return self.input("positions", self._position_tables.columns)

    def _project(self, x: Op) -> Op:
        return _clipped_linear(self.root, "mm.input_projection", self.root.unweighted_norm(x))

    def bidirectional_layers(self, decoder: Config) -> list[bool]:
        """Only layers with a sliding window, and not in the small models, E2B and E4B."""
        is_bidirectional = self._is_bidirectional
        if is_bidirectional is None:  # Those two alone have an embedding for each layer.
            is_bidirectional = not decoder.metadata.get("embedding_length_per_layer_input")
        windows = decoder.sliding_windows(WINDOW_PERIOD)
        return [bool(is_bidirectional and window) for window in windows]


class Gemma4Tower(_Gemma4Layout):
    projector_type = "gemma4v"
    checkpoints = ("gemma4",)

    @staticmethod
    def recipe(config: Metadata, processor: Metadata) -> TowerRecipe:
        vision = config.mapping("vision_config")
        require(vision, "hidden_activation", "gelu_pytorch_tanh")
        patch_size = vision.integer("patch_size", 16)
        recipe = tower_recipe(
            _unnormalised(processor),
            hidden_size=vision.integer("hidden_size", 768),
            intermediate_size=vision.integer("intermediate_size", 3072),
            layers=vision.integer("num_hidden_layers", 16),
            heads=vision.integer("num_attention_heads", 12),
            patch_size=patch_size,
            image_size=_UNUSED_IMAGE_SIZE,
            epsilon=vision.number("rms_norm_eps", 1e-6),
        )
        _add_shared_keys(recipe, config, processor)
        recipe.metadata["rope.freq_base"] = rope_base(vision, _ROPE_BASE)
        recipe.renames = _RENAMES
        kernel_shape = (-1, CHANNELS, patch_size, patch_size)
        recipe.transforms["v.patch_embd.weight"] = lambda x: _channels_first(x).reshape(
            kernel_shape
        )
        return recipe

    @cached_property
    def _head_size(self) -> int:
        return self.root.weights.any_shape("v.blk.0.attn_q_norm.weight").columns

    @cached_property
    def _frequencies(self) -> Rows:
        base = self.keys.number("rope.freq_base", _ROPE_BASE)
        return plain_frequencies(base, self._head_size // 2)

    def position_inputs(self, grid: Size) -> dict[str, Rows]:
        inputs = super().position_inputs(grid)
        for name, positions in zip("xy", patch_coordinates(grid, self.merge), strict=True):
            angles = np.outer(positions, self._frequencies)
            inputs[name] = np.hstack([np.cos(angles), np.sin(angles)])
        return inputs

    def forward(self, patches: Op) -> Op:
        root = self.root
        x: Op = Linear(patches * 2.0 + -1.0, root.kernel("v.patch_embd.weight", self.hidden_size))
        x += self._positions()
        rotations = [self.input(name, 2 * len(self._frequencies)) for name in "xy"]
        for block in self.blocks():
            y = self._attention(block, block.rms_norm("ln1", x), rotations)
            x += block.rms_norm("attn_post_norm", y)
            y = block.rms_norm("ln2", x)
            gate, up = (_clipped_linear(block, name, y) for name in ("ffn_gate", "ffn_up"))
            y = _clipped_linear(block, "ffn_down", Elementwise("geglu", gate, up))
            x += block.rms_norm("ffn_post_norm", y)
            if "out_scale.weight" in block.weights:
                x *= np.repeat(block.weights.vector("out_scale.weight", 1), x.width)
        x = MergeRows(x, self.merge**2, averages=True) * math.sqrt(self.hidden_size)
        if "v.std_bias" in root.weights:
            x += -root.weights.vector("v.std_bias", x.width)
            x *= root.weights.vector("v.std_scale", x.width)
        return self._project(x)

    def _attention(self, block: Block, x: Op, rotations: list[Op]) -> Op:
        size = self._head_size
        half = size // 2

        def rotated(name: str) -> Op:
            """The first half of each head turns with the patch's x, and the second with its y."""
            y = block.rms_norm(f"{name}_norm", _clipped_linear(block, name, x), size)
            heads = y.width // size
            first, second = (
                Rope(Slice(y, axis * half, half, heads), rotations[axis], half, interleaved=False)
                for axis in (0, 1)
            )
            return Concat(first, second, heads)

        q = rotated("attn_q")
        k = rotated("attn_k")
        v = block.unweighted_norm(_clipped_linear(block, "attn_v", x), size)
        return _clipped_linear(block, "attn_out", attend(q, k, v, k.width // size, 1.0))


class Gemma4UnifiedTower(_Gemma4Layout):
    projector_type = "gemma4uv"
    checkpoints = ("gemma4_unified",)

    def __init__(self, file: ModelFile, limits: TokenLimits) -> None:
        super().__init__(file, limits)
        self.patch_size = self.cell  # Its patches are merged before they are embedded.
        self.merge = 1

    @staticmethod
    def recipe(config: Metadata, processor: Metadata) -> TowerRecipe:
        vision = config.mapping("vision_config")
        recipe = tower_recipe(
            _unnormalised(processor),
            hidden_size=vision.integer("mm_embed_dim", 3840),
            intermediate_size=0,
            layers=0,
            heads=0,
            patch_size=vision.integer("patch_size", 16),
            image_size=_UNUSED_IMAGE_SIZE,
            epsilon=vision.number("rms_norm_eps", 1e-6),
        )
        _add_shared_keys(recipe, config, processor)
        recipe.renames = _UNIFIED_RENAMES
        in_patch_order = ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias")
        recipe.transforms = dict.fromkeys(in_patch_order, _channels_first)
        recipe.transforms["v.position_embd.weight"] = lambda table: table.swapaxes(0, 1)
        return recipe

    def forward(self, patches: Op) -> Op:
        root = replace(self.root, epsilon=_LAYER_NORM_EPSILON)
        x = root.linear("v.patch_embd", root.layer_norm("v.patch_norm.1", patches))
        x = root.layer_norm("v.patch_norm.2", x) + self._positions()
        return self._project(MergeRows(root.layer_norm("v.patch_norm.3", x), 1))
