"""The decoder of Llama, with a keyword for each detail in which its relatives differ."""

from collections.abc import Sequence
from dataclasses import replace

from stretto.graph.attention import Rotations
from stretto.graph.ops import Op
from stretto.models.layers import attention, embed, logits, norm
from stretto.models.mixture import dense_or_experts
from stretto.models.module import Layer, Model
from stretto.models.rope import scaled_rotations


def decoder(
    model: Model,
    *,
    interleaved_rope: bool = False,
    uses_rope: Sequence[bool] | None = None,
    window_period: int = 0,
    window_rotations: Rotations | None = None,
    qk_norm: bool = False,
    post_norms: bool = False,
    activation: str = "swiglu",
    embedding_scale: float = 1.0,
    attention_scale: float | None = None,
    residual_scale: float = 1.0,
) -> Op:
    """The logits of a stack of layers, each with attention and then an MLP or experts.

    Biases, fused matrices, experts, sliding windows and RoPE scaling follow from the file.

    interleaved_rope: RoPE pairs neighbouring values, instead of a head's two halves.
    uses_rope: says which layers have RoPE. By default all do.
    window_period: each layer of this period has full attention, unless the file lists the layers.
    window_rotations: the RoPE of layers with a sliding window, if they have their own.
    qk_norm: each head's query and key are normalised before RoPE.
    post_norms: a branch's result is normalised too, before it joins the residual stream.
    attention_scale: multiplies the scores in place of 1 / sqrt(head size).
    residual_scale: multiplies each branch's result.
    """

    def finish_branch(layer: Layer, post_norm: str, y: Op) -> Op:
        return (norm(layer, post_norm, y) if post_norms else y) * residual_scale

    x = embed(model) * embedding_scale
    rotations = scaled_rotations(model)
    query_rotations = _with_temperature(model, rotations)
    windows = model.config.sliding_windows(window_period)
    for layer, window in zip(model.layers(), windows, strict=True):
        own_rotations = window_rotations if window else None
        has_rope = uses_rope is None or uses_rope[layer.index]
        layer.mark_input(x)
        y = attention(
            layer,
            norm(layer, "attn_norm", x),
            (own_rotations or rotations) if has_rope else None,
            query_rotations=own_rotations or query_rotations,
            interleaved_rope=interleaved_rope,
            qk_norm=qk_norm,
            window=window,
            scale=attention_scale,
        )
        x += finish_branch(layer, "post_attention_norm", y)
        y = dense_or_experts(layer, norm(layer, "ffn_norm", x), activation)
        x += finish_branch(layer, "post_ffw_norm", y)
    return logits(model, x)


def _with_temperature(model: Model, rotations: Rotations) -> Rotations:
    """The rotations of queries. In Ministral 3 they lengthen with each original context."""
    metadata = model.metadata
    growth = metadata.number("attention.temperature_scale", 0, least=0)
    if not growth:
        return rotations
    if model.config.rotary_size != model.config.key_size:
        raise metadata.error("attention.temperature_scale", "needs heads that are rotated whole")
    trained_context = metadata.integer("context_length")
    period = metadata.integer("rope.scaling.original_context_length", trained_context)
    return replace(rotations, growth=growth, period=period)
