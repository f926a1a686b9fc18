"""Llama, and the families that differ from it in a detail: SmolLM, Mistral, Qwen and Phi-3."""

from stretto.graph.ops import Op
from stretto.models.layers import Config, attention, embed, feed_forward, logits, norm, rotations
from stretto.models.weights import Weights


def forward(c: Config, weights: Weights, *, adjacent: bool = True, head_norms: bool = False) -> Op:
    x, angles = embed(c, weights), rotations(c, weights)
    for w, window in zip(weights.blocks(c.layers), c.windows(), strict=True):
        h = norm(c, w, "attn_norm", x)
        x += attention(c, w, h, angles, window=window, adjacent=adjacent, head_norms=head_norms)
        x += feed_forward(c, w, norm(c, w, "ffn_norm", x))
    return logits(c, weights, x)
