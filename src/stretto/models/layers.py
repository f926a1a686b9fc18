"""The building blocks that families share: embeddings, norms, matmuls, attention and the MLP."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from stretto.base.errors import InputError
from stretto.formats.blocks import BlockFormat
from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.functions import LIMITS, UNGATED
from stretto.graph.ops import Elementwise, Embed, Linear, Norm, Op, PositionEmbed
from stretto.models.module import Model, Module

MAX_VOCABULARY = 1 << 24  # Token ids travel as f32, which is exact up to here.

# A kind of norm, such as `norm` or `layer_norm`: from the module, its tensors' name and the input.
NormLayer: TypeAlias = Callable[[Module, str, Op], Op]


def embed(model: Model) -> Op:
    table = model.weights.tensor("token_embd.weight", None, model.config.hidden_size)
    if table.rows > MAX_VOCABULARY:
        raise model.metadata.error("vocab_size", f"is over the limit of {MAX_VOCABULARY}")
    return Embed(table)


def embed_positions(model: Model) -> Op:
    """Learned absolute positions. The context cannot be longer than their table."""
    positions = model.metadata.integer("context_length")
    table = model.weights.tensor("position_embd.weight", positions, model.config.hidden_size)
    if model.config.context > positions:
        raise InputError(
            f"{model.metadata.source} has learned only {positions} positions, and cannot run a "
            f"context of {model.config.context} tokens; use --ctx-size {positions} or less",
            "ctx_size",
        )
    return PositionEmbed(table)


def norm(module: Module, name: str, x: Op, size: int | None = None) -> Op:
    """RMSNorm with a learned weight, over the whole row or over each head of `size` values."""
    weight = module.weights.vector(f"{name}.weight", size or x.width)
    return Norm(x, weight, module.config.norm_epsilon)


def head_norm(module: Module, name: str, x: Op) -> Op:
    """RMSNorm of each head of queries or keys, with a weight that the heads share."""
    return norm(module, name, x, module.config.key_size)


def layer_norm(module: Module, name: str, x: Op) -> Op:
    """LayerNorm over the whole row, with its bias if the file has one."""
    weights = module.weights
    weight = weights.vector(f"{name}.weight", x.width)
    bias = weights.vector(f"{name}.bias", x.width) if f"{name}.bias" in weights else None
    return Norm(x, weight, module.config.norm_epsilon, is_centred=True, bias=bias)


def unweighted_norm(module: Module, x: Op, size: int) -> Op:
    """RMSNorm without a learned weight, over each group of `size` values."""
    return Norm(x, np.ones(size, np.float32), module.config.norm_epsilon)


def fused_linear(module: Module, name: str, x: Op, *widths: int) -> list[Op]:
    """Matmuls with a matrix that stacks several projections of these widths, with any bias."""
    weights = module.weights
    matrix = weights.tensor(f"{name}.weight", sum(widths), x.width)
    bias = weights.vector(f"{name}.bias", sum(widths)) if f"{name}.bias" in weights else None
    results = []
    first = 0
    for width in widths:
        y: Op = Linear(x, matrix.slice(first, width))
        results.append(y if bias is None else y + bias[first : first + width])
        first += width
    return results


def linear(module: Module, name: str, x: Op, width: int) -> Op:
    """A matmul with `width` outputs, and its bias if the file has one."""
    return fused_linear(module, name, x, width)[0]


def project_qkv(layer: Module, x: Op, query_size: int = 0) -> list[Op]:
    """Queries, keys and values, from one fused matrix or from three."""
    config = layer.config
    widths = {
        "attn_q": config.heads * (query_size or config.key_size),
        "attn_k": config.kv_heads * config.key_size,
        "attn_v": config.kv_heads * config.value_size,
    }
    if "attn_qkv.weight" in layer.weights:
        return fused_linear(layer, "attn_qkv", x, *widths.values())
    return [linear(layer, name, x, width) for name, width in widths.items()]


def norm_and_rope(layer: Module, name: str, x: Op, rotations: Op, head_size: int) -> Op:
    """RMSNorm of each head, and then RoPE that pairs a head's first half with its second."""
    return Rope(norm(layer, name, x, head_size), rotations, head_size, interleaved=False)


def kv_cache(layer: Module, keys: Op, values: Op, window: int | None = None) -> KeyValues:
    """The layer's KV cache. A window that covers the whole context is no window."""
    if window is not None and window >= layer.config.context:
        window = None
    heads = layer.config.kv_heads
    return KeyValues(keys, values, heads, window, allows_integers=_follows_quantised_matmul(keys))


def _follows_quantised_matmul(x: Op) -> bool:
    while x.inputs and not isinstance(x, Linear):
        x = x.inputs[0]
    return isinstance(x, Linear) and isinstance(x.weight.format, BlockFormat)


def attention(
    layer: Module,
    x: Op,
    rotations: Rotations | None,
    *,
    interleaved_rope: bool = False,
    qk_norm: NormLayer | None = None,
    has_sinks: bool = False,
    window: int | None = None,
    scale: float | None = None,
    score_cap: float = 0.0,
    query_rotations: Rotations | None = None,
) -> Op:
    """Grouped-query self-attention, with its projections. Without `rotations` it has no RoPE."""
    config = layer.config
    q, k, v = project_qkv(layer, x)
    if qk_norm:
        q = qk_norm(layer, "attn_q_norm", q)
        k = qk_norm(layer, "attn_k_norm", k)
    if rotations:
        q = Rope(q, query_rotations or rotations, config.key_size, interleaved_rope)
        k = Rope(k, rotations, config.key_size, interleaved_rope)
    sinks = layer.weights.vector("attn_sinks.weight", config.heads) if has_sinks else None
    cache = kv_cache(layer, k, v, window)
    heads = Attention(q, cache, scale or config.key_size**-0.5, sinks, softcap=score_cap)
    return linear(layer, "attn_output", heads, config.hidden_size)


def feed_forward(
    layer: Module, x: Op, activation: str = "swiglu", suffix: str = "", limit: float | None = None
) -> Op:
    """The MLP, down(activation(gate(x), up(x))). The activations in `UNGATED` have no gate.

    The tensors of a shared expert have a `suffix`. `limit` clamps the activation's arguments.
    """
    config = layer.config
    gate, up, down = (f"ffn_{name}{suffix}" for name in ("gate", "up", "down"))
    stated_size = None if suffix else config.intermediate_size or None
    size = layer.weights.tensor(f"{down}.weight", config.hidden_size, stated_size).columns
    if activation in UNGATED:
        arguments = [linear(layer, up, x, size)]
    elif f"{gate}.weight" in layer.weights:
        arguments = [linear(layer, gate, x, size), linear(layer, up, x, size)]
    else:
        arguments = fused_linear(layer, up, x, size, size)
    if limit:
        clamps = zip(LIMITS, arguments, strict=False)
        arguments = [Elementwise(clamp, argument, limit) for clamp, argument in clamps]
    return linear(layer, down, Elementwise(activation, *arguments), config.hidden_size)


def output_layer(model: Model, x: Op) -> Op:
    """The LM head, which shares the embedding table unless the file has a matrix for it."""
    name = "output" if "output.weight" in model.weights else "token_embd"
    return linear(model, name, x, model.vocabulary)


def logits(model: Model, x: Op, final_norm: NormLayer = norm) -> Op:
    """The final norm and the LM head, applied to what leaves the last layer."""
    model.mark_final_state(x)
    return output_layer(model, final_norm(model, "output_norm", x))


def softcap(module: Module, x: Op, key: str = "final_logit_softcapping", default: float = 0) -> Op:
    """cap * tanh(x / cap), with the cap under `key`. A cap of 0 leaves x as it is."""
    cap = module.metadata.number(key, default, least=0)
    return Elementwise("tanh", x * (1 / cap)) * cap if cap else x
