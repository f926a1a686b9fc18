"""Llama, and the families that differ from it in a detail: SmolLM, Mistral, Qwen and Phi-3."""

from dataclasses import replace

from stretto.graph.attention import Rotations
from stretto.graph.ops import Op
from stretto.models.config import Config
from stretto.models.layers import attention, embed, logits, norm, rotations
from stretto.models.mixture import dense_or_experts
from stretto.models.weights import Weights


def forward(
    c: Config, weights: Weights, *, interleaved: bool = True, head_norms: bool = False
) -> Op:
    x, angles = embed(c, weights), rotations(c, weights)
    kind = {"interleaved": interleaved, "head_norms": head_norms}
    grown = _query_angles(c, angles)
    for w, window in zip(weights.blocks(c.layers), c.windows(), strict=True):
        h = norm(c, w, "attn_norm", x)
        x += attention(c, w, h, angles, window=window, query_angles=grown, **kind)
        x += dense_or_experts(c, w, norm(c, w, "ffn_norm", x))
    return logits(c, weights, x)


def _query_angles(c: Config, angles: Rotations) -> Rotations:
    """The queries of Ministral 3 and Mistral Small 3 grow with each original context."""
    growth = c.meta.number("attention.temperature_scale", 0, least=0)
    if not growth:
        return angles
    if c.rotated != c.key_size:
        raise c.meta.error("attention.temperature_scale", "needs heads that are rotated whole")
    period = c.meta.integer(
        "rope.scaling.original_context_length", c.meta.integer("context_length")
    )
    return replace(angles, growth=growth, period=period)
