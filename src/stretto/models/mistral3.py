"""Ministral 3 and Mistral Small 3: Llama, whose queries grow with each original context."""

from dataclasses import replace

from stretto.graph.ops import Op
from stretto.models.layers import Config, attention, embed, feed_forward, logits, norm, rotations
from stretto.models.weights import Weights


def forward(c: Config, weights: Weights) -> Op:
    x, angles = embed(c, weights), rotations(c, weights)
    growth = c.meta.number("attention.temperature_scale", 0, least=0)
    period = c.meta.integer(
        "rope.scaling.original_context_length", c.meta.integer("context_length")
    )
    if growth and c.rotated != c.key_size:
        raise c.meta.error("attention.temperature_scale", "needs heads that are rotated whole")
    grown = replace(angles, growth=growth, period=period)
    for w, window in zip(weights.blocks(c.layers), c.windows(), strict=True):
        h = norm(c, w, "attn_norm", x)
        x += attention(c, w, h, angles, window=window, adjacent=True, query_angles=grown)
        x += feed_forward(c, w, norm(c, w, "ffn_norm", x))
    return logits(c, weights, x)
