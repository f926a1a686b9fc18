"""The decoder of Llama, with a keyword for each detail in which its relatives differ."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from stretto.graph.attention import Rotations
from stretto.graph.ops import Op
from stretto.models.layers import NormLayer, attention, embed, embed_positions, logits, norm
from stretto.models.mixture import dense_or_experts
from stretto.models.module import Layer, Model
from stretto.models.recurrent import is_recurrent
from stretto.models.rope import scaled_rotations


def decoder(
    model: Model,
    *,
    recurrent: Callable[[Layer, Op], Op] | None = None,
    learned_positions: bool = False,
    interleaved_rope: bool = False,
    uses_rope: Sequence[bool] | None = None,
    window_period: int = 0,
    window_rotations: Rotations | None = None,
    normalise: NormLayer = norm,
    qk_norm: NormLayer | None = None,
    pre_norms: bool = True,
    post_norms: bool = False,
    parallel_residual: bool = False,
    activation: str = "swiglu",
    embedding_scale: float = 1.0,
    attention_scale: float | None = None,
    attention_softcap: float = 0.0,
    residual_scale: float = 1.0,
) -> Op:
    """The logits of a stack of layers, each with attention and then an MLP or experts.

    Biases, fused matrices, experts, sliding windows and RoPE scaling follow from the file.

    recurrent: stands in for attention in the layers whose tensors show a recurrent state.
    learned_positions: a table's row for each position is added to the embedding, in place of RoPE.
    interleaved_rope: RoPE pairs neighbouring values, instead of a head's two halves.
    uses_rope: says which layers have RoPE. By default all do.
    window_period: each layer of this period has full attention, unless the file lists the layers.
    window_rotations: the RoPE of layers with a sliding window, if they have their own.
    normalise: the kind of norm around the branches and before the output layer.
    qk_norm: the kind of norm that queries and keys pass before RoPE, if any.
    pre_norms: a branch's input is normalised.
    post_norms: a branch's result is normalised before it joins the residual stream.
    parallel_residual: the MLP reads the same input as attention, instead of following it.
    attention_scale: multiplies the scores in place of 1 / sqrt(head size).
    attention_softcap: bounds the scores by cap * tanh(score / cap), unless it is 0.
    residual_scale: multiplies each branch's result.
    """

    def begin_branch(layer: Layer, pre_norm: str, x: Op) -> Op:
        return normalise(layer, pre_norm, x) if pre_norms else x

    def finish_branch(layer: Layer, post_norm: str, y: Op) -> Op:
        return (normalise(layer, post_norm, y) if post_norms else y) * residual_scale

    x = embed(model) * embedding_scale
    if learned_positions:
        x += embed_positions(model)
        rotations = query_rotations = None
    else:
        rotations = scaled_rotations(model)
        query_rotations = _with_temperature(model, rotations)
    windows = model.config.sliding_windows(window_period)
    for layer, window in zip(model.layers(), windows, strict=True):
        own_rotations = window_rotations if window else None
        has_rope = uses_rope is None or uses_rope[layer.index]
        layer.mark_input(x)
        branch_input = begin_branch(layer, "attn_norm", x)
        if recurrent and is_recurrent(layer):
            y = recurrent(layer, branch_input)
        else:
            y = attention(
                layer,
                branch_input,
                (own_rotations or rotations) if has_rope else None,
                query_rotations=own_rotations or query_rotations,
                interleaved_rope=interleaved_rope,
                qk_norm=qk_norm,
                window=window,
                scale=attention_scale,
                score_cap=attention_softcap,
            )
        x += finish_branch(layer, "post_attention_norm", y)
        if not parallel_residual:
            branch_input = begin_branch(layer, "ffn_norm", x)
        y = dense_or_experts(layer, branch_input, activation)
        x += finish_branch(layer, "post_ffw_norm", y)
    return logits(model, x, normalise)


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
