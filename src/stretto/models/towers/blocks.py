"""The building blocks that vision towers share, under llama.cpp's names for their tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from stretto.formats.model_file import Tensor
from stretto.graph.attention import Attention, KeyValues
from stretto.graph.ops import Elementwise, Linear, Norm, Op
from stretto.graph.step import AttentionMask
from stretto.models.weights import Weights


def matmul(x: Op, weight: Tensor) -> Op:
    return Linear(x, weight, allows_integers=True)


def attend(q: Op, k: Op, v: Op, kv_heads: int, scale: float) -> Op:
    """Attention among all patches of a tile. It uses the decoder's kernels, and so its pages."""
    cache = KeyValues(k, v, kv_heads, allows_integers=True, is_transient=True)
    return Attention(q, cache, scale, mask=AttentionMask.BLOCK)


@dataclass(frozen=True)
class Block:
    """A tower's tensors whose names have one prefix, such as those of a layer."""

    weights: Weights
    epsilon: float

    def under(self, prefix: str) -> "Block":
        return replace(self, weights=self.weights.under(prefix))

    def kernel(self, name: str, outputs: int) -> Tensor:
        """A convolution's kernel, in any shape, as the matrix that multiplies a whole patch."""
        stored = self.weights.any_shape(name)
        columns, rest = divmod(math.prod(stored.shape), outputs)
        if rest or columns % stored.format.length:
            raise ValueError(f"{name} is no kernel with {outputs} outputs")
        return replace(stored, shape=(outputs, columns))

    def with_bias(self, name: str, y: Op) -> Op:
        has_bias = f"{name}.bias" in self.weights
        return y + self.weights.vector(f"{name}.bias", y.width) if has_bias else y

    def linear(self, name: str, x: Op) -> Op:
        return self.with_bias(name, matmul(x, self.weights.matrix(f"{name}.weight", x.width)))

    def layer_norm(self, name: str, x: Op) -> Op:
        weight = self.weights.vector(f"{name}.weight", x.width)
        bias = self.weights.vector(f"{name}.bias", x.width)
        return Norm(x, weight, self.epsilon, is_centred=True, bias=bias)

    def rms_norm(self, name: str, x: Op, size: int | None = None) -> Op:
        return Norm(x, self.weights.vector(f"{name}.weight", size or x.width), self.epsilon)

    def unweighted_norm(self, x: Op, size: int | None = None) -> Op:
        return Norm(x, np.ones(size or x.width, np.float32), self.epsilon)

    def mlp(self, up: str, activation: str, down: str, x: Op) -> Op:
        return self.linear(down, Elementwise(activation, self.linear(up, x)))


def _project_qkv(block: Block, x: Op) -> list[Op]:
    weights = block.weights
    if "attn_qkv.weight" not in weights:
        return [block.linear(name, x) for name in ("attn_q", "attn_k", "attn_v")]
    matrix = weights.tensor("attn_qkv.weight", 3 * x.width, x.width)
    biases = np.split(weights.vector("attn_qkv.bias", 3 * x.width), 3)
    return [matmul(x, matrix.slice(n * x.width, x.width)) + bias for n, bias in enumerate(biases)]


def transformer_layer(
    block: Block, x: Op, heads: int, rotate: Callable[[Op], Op] | None = None
) -> Op:
    """A layer of SigLIP's kind: a LayerNorm before attention, and one before an MLP with GELU."""
    q, k, v = _project_qkv(block, block.layer_norm("ln1", x))
    if rotate:
        q = rotate(q)
        k = rotate(k)
    x += block.linear("attn_out", attend(q, k, v, heads, (k.width / heads) ** -0.5))
    up, down = "ffn_up", "ffn_down"
    if block.weights.any_shape("ffn_up.weight").columns != x.width:
        up, down = down, up  # llama.cpp's earlier converters swapped the two names.
    return x + block.mlp(up, "gelu", down, block.layer_norm("ln2", x))
