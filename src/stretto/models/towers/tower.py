"""What every vision tower has: how a picture enters the prompt, and the graph that embeds it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.graph.ops import Input, Op, Rows
from stretto.graph.program import Graph
from stretto.images.patches import cut_into_patches
from stretto.images.sizes import Size
from stretto.models.config import MAX_LAYERS, Config
from stretto.models.conversion.towers import TowerRecipe
from stretto.models.known_keys import KnownKeys, unsupported_key
from stretto.models.towers.blocks import Block
from stretto.models.weights import Weights

ARCHITECTURE = "clip"  # llama.cpp's name for that of every projector
MAX_PATCHES = 1 << 16  # in one forward pass of a tower
CHANNELS = 3
# The version of the embeddings' arithmetic. Raising it keeps saved pages of pictures from use.
_VERSION = 1

_KNOWN_KEYS = KnownKeys(
    harmless=(  # The tensors show these.
        "projector_type",
        "projection_dim",
        "feed_forward_length",
        "image_size",
        "is_deepstack_layers",
        "attention.head_count",
        "attention.head_count_kv",
        "attention.head_dim",
    ),
    neutral={"num_channels": (CHANNELS,)},
)


@dataclass(frozen=True)
class TokenLimits:
    """The fewest and the most tokens that the user wants for a picture. 0 leaves the model's."""

    least: int = 0
    most: int = 0


@dataclass(frozen=True)
class Tile:
    """A part of a picture that the tower takes in one forward pass. It is often the whole."""

    grid: Size  # in tokens
    size_index: int = 0  # which of the layout's sizes it is cut from
    left: int = 0  # in pixels
    top: int = 0


@dataclass(frozen=True)
class Layout:
    """How one picture enters the prompt."""

    sizes: Sequence[Size]  # It is resized to each of these in turn.
    parts: Sequence[str | Tile]  # its tiles, and the text around them, in the prompt's order


class Tower(ABC):
    """One kind of tower with its projector, read from a file."""

    projector_type: ClassVar[str]  # the value of `clip.projector_type`
    architectures: ClassVar[tuple[str, ...]]  # of the decoders that it can serve
    checkpoints: ClassVar[tuple[str, ...]]  # the values of `model_type` that convert to it
    slot: ClassVar[str]  # what the model's chat template writes for a picture
    markers: ClassVar[tuple[str, ...]]  # tokens that the decoder's vocabulary must have
    placeholder_token: ClassVar[str]  # whose id stands in the prompt for each row of a picture
    resampling: ClassVar[str]  # Pillow's name of the filter
    obeys: ClassVar[tuple[str, ...]] = ()  # the fields of `TokenLimits` that have an effect

    def __init__(self, file: ModelFile, limits: TokenLimits) -> None:
        self.file = file
        self.limits = limits
        self.keys = Metadata(file.metadata.source, file.metadata.values).under("clip.vision")
        self.hidden_size = self.keys.integer("embedding_length")
        self.layers = self.keys.integer("block_count", least=0, most=MAX_LAYERS)
        self.patch_size = self.keys.integer("patch_size", most=256)
        self.merge = self._read_merge()  # the patches along a side of one token
        self.root = Block(Weights(file), self.keys.number("attention.layer_norm_epsilon"))
        self._mean = self._channel_values("image_mean")
        self._deviation = self._channel_values("image_std")
        self._inputs: dict[str, Op] = {}

    # What each tower defines

    @staticmethod
    @abstractmethod
    def recipe(config: Metadata, processor: Metadata) -> TowerRecipe:
        """How a checkpoint's tower converts, from its config and that of its image processor."""

    @abstractmethod
    def _read_merge(self) -> int: ...

    @property
    @abstractmethod
    def most_tile_tokens(self) -> int:
        """The most tokens that one tile becomes."""

    @abstractmethod
    def layout(self, size: Size) -> Layout:
        """The sizes and the tiles for a picture of this size."""

    @abstractmethod
    def forward(self, patches: Op) -> Op:
        """The embeddings, with a logits row for each token. It runs once."""

    @abstractmethod
    def position_inputs(self, grid: Size) -> dict[str, Rows]:
        """The rows of the graph's other inputs, for a tile with this grid of tokens."""

    def bidirectional_layers(self, decoder: Config) -> list[bool]:
        """For each of the decoder's layers, whether a picture's rows all see each other in it."""
        return [False] * decoder.layers

    def mrope_axes(self, decoder: Config, pairs: int) -> NDArray[np.intp] | None:
        """For each pair of the decoder's RoPE, whether it follows time, y or x, if it is M-RoPE."""
        return None

    @property
    def deepstack_layers(self) -> Sequence[int]:
        """The tower's layers that each give one more embedding, for one of the decoder's first."""
        return ()

    def mismatch(self, architecture: str, decoder: Metadata) -> str | None:
        """Why it cannot serve the decoder that has these keys, if it cannot."""
        if architecture not in self.architectures:
            return f"it is for {' or '.join(self.architectures)} models, not for {architecture}"
        hidden_size = decoder.integer("embedding_length")
        if self.embedding_size != hidden_size:
            return f"its embeddings have {self.embedding_size} values, not {hidden_size}"
        return None

    # What all towers share

    @classmethod
    def missing_markers(cls, model: Metadata) -> list[str]:
        """Those of its markers that the vocabulary in a model's keys lacks."""
        tokens = model.get("tokenizer.ggml.tokens") or ()
        return [marker for marker in cls.markers if marker not in tokens]

    def input(self, name: str, width: int) -> Op:
        """Declare an input of the graph, with a row for each patch."""
        self._inputs[name] = Input(width)
        return self._inputs[name]

    def blocks(self) -> list[Block]:
        return [self.root.under(f"v.blk.{number}.") for number in range(self.layers)]

    @cached_property
    def graph(self) -> Graph:
        embeddings = self.forward(self.input("patches", CHANNELS * self.patch_size**2))
        return Graph({"embeddings": embeddings}, self._inputs)

    @property
    def embedding_size(self) -> int:
        """The hidden size of the decoder that it serves."""
        return self.graph.outputs["embeddings"].width // (1 + len(self.deepstack_layers))

    @property
    def cell(self) -> int:
        """The pixels along a side of one token."""
        return self.patch_size * self.merge

    def check(self) -> None:
        """Refuse a file with a tensor or a key that may matter and that the tower does not read."""
        try:
            _ = self.graph
        except ValueError as error:
            raise ModelError(f"{self.file.path}: its tensors do not fit together") from error
        most_tokens = MAX_PATCHES // self.merge**2
        if self.most_tile_tokens > most_tokens:
            message = f"{self.file.path} can make at most {most_tokens} tokens of a picture"
            raise ModelError(f"{message}; lower --image-max-tokens or --image-min-tokens")
        self.root.weights.skip("a.", "mm.a.")  # the encoder of sound
        self.root.weights.check_all_used()
        for key, value in _KNOWN_KEYS.unexplained(self.keys).items():
            raise unsupported_key(self.keys, key, value)

    def require_gelu(self) -> None:
        if not self.file.metadata.flag("clip.use_gelu", False):
            raise self.file.metadata.error("clip.use_gelu", "must be true for this tower")

    def tile_inputs(self, pixels: NDArray[np.uint8], tile: Tile) -> Mapping[str, Rows]:
        """The graph's inputs for a tile, from the resized picture that it is cut from."""
        bottom = tile.top + tile.grid.height * self.cell
        right = tile.left + tile.grid.width * self.cell
        own = pixels[tile.top : bottom, tile.left : right]
        patches = cut_into_patches(own, self.patch_size, self.merge) / np.float32(255)
        patches -= self._mean
        patches /= self._deviation
        return {"patches": patches.reshape(len(patches), -1), **self.position_inputs(tile.grid)}

    @cached_property
    def digest(self) -> bytes:
        """It differs for towers that may give different embeddings for the same pixels."""
        facts: list[Any] = [_VERSION, sorted(self.file.metadata.values.items())]
        for tensor in self.file.tensors.values():
            facts.append((tensor.name, tensor.shape, tensor.format.name, tensor.file.modified_ns))
        digest = hashlib.sha256(repr(facts).encode())
        for tensor in self.file.tensors.values():
            digest.update(tensor.slice(0, 1).values().tobytes())
        return digest.digest()

    def _channel_values(self, key: str) -> NDArray[np.float32]:
        values = np.array(self.keys.numbers(key), np.float32)
        is_divisor = key == "image_std"
        if len(values) != CHANNELS or not np.isfinite(values).all() or (is_divisor and 0 in values):
            raise self.keys.error(key, "should be one usable number for each of red, green, blue")
        return values[:, None]
