"""Gemma 3: norms on both sides of each branch, and five windowed layers to each global one."""

import math

from stretto.graph.attention import Rotations
from stretto.graph.ops import Op
from stretto.models.config import Config
from stretto.models.layers import attention, capped, embed, feed_forward, logits, norm, rotations
from stretto.models.rope import plain_frequencies
from stretto.models.weights import Weights


def attention_scale(layers: int, width: int, heads: int, key_size: int) -> float:
    """No file states it. The 27B model, known by its depth, differs from the others."""
    return 1 / math.sqrt(max(1, width // heads) if layers == 62 else key_size)


def forward(c: Config, weights: Weights) -> Op:
    x, far = embed(c, weights) * math.sqrt(c.hidden_size), rotations(c, weights)
    near = Rotations(
        plain_frequencies(c.meta.number("rope.freq_base_swa", 1e4, least=1), c.rotated)
    )
    scale = attention_scale(c.layers, c.hidden_size, c.heads, c.key_size)
    for w, window in zip(weights.blocks(c.layers), c.windows(period=6), strict=True):
        h = norm(c, w, "attn_norm", x)
        h = attention(c, w, h, near if window else far, window=window, head_norms=True, scale=scale)
        x += norm(c, w, "post_attention_norm", h)
        x += norm(c, w, "post_ffw_norm", feed_forward(c, w, norm(c, w, "ffn_norm", x), "geglu"))
    return capped(c, logits(c, weights, x))
