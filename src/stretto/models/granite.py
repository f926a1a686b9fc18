"""Granite, dense or sparse: Llama with multipliers on embeddings, scores, branches and logits."""

from stretto.graph.ops import Op
from stretto.models.config import Config
from stretto.models.layers import attention, embed, logits, norm, rotations
from stretto.models.mixture import dense_or_experts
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
            attention(c, w, norm(c, w, "attn_norm", x), angles, interleaved=True, scale=scale)
            * branch
        )
        x += dense_or_experts(c, w, norm(c, w, "ffn_norm", x)) * branch
    return logits(c, weights, x) * (1 / divisor)
