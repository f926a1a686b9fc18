"""Granite: Llama with a multiplier on embeddings, scores, each branch and the logits."""

from stretto.graph.ops import Op
from stretto.models.layers import Config, attention, embed, feed_forward, logits, norm, rotations
from stretto.models.weights import Weights


def forward(c: Config, weights: Weights) -> Op:
    names = ("embedding_scale", "residual_scale", "logit_scale")
    embedding, branch, divisor = (c.meta.number(name, 0, least=0) or 1.0 for name in names)
    scale = c.meta.number("attention.scale", 0, least=0)
    if not c.meta.flag("rope.scaling.finetuned", True):
        raise c.meta.error("rope.scaling.finetuned", "is false: Granite without RoPE does not run")
    x, angles = embed(c, weights) * embedding, rotations(c, weights)
    for w in weights.blocks(c.layers):
        x += (
            attention(c, w, norm(c, w, "attn_norm", x), angles, adjacent=True, scale=scale) * branch
        )
        x += feed_forward(c, w, norm(c, w, "ffn_norm", x)) * branch
    return logits(c, weights, x) * (1 / divisor)
