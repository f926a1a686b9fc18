"""gpt-oss: attention with sinks, every other layer windowed, and experts with a clamped gate."""

from stretto.graph.ops import Op
from stretto.models.config import Config
from stretto.models.layers import attention, embed, logits, norm, rotations
from stretto.models.mixture import experts, route
from stretto.models.weights import Weights


def forward(c: Config, weights: Weights) -> Op:
    truncates = "rope.scaling.yarn_truncate"  # Few files have the key, and the model does not.
    c = c.with_keys({truncates: c.meta.flag(truncates, False)})
    x, angles = embed(c, weights), rotations(c, weights)
    for w, window in zip(weights.blocks(c.layers), c.windows(period=2), strict=True):
        x += attention(c, w, norm(c, w, "attn_norm", x), angles, window=window, has_sinks=True)
        h = norm(c, w, "post_attention_norm", x)
        x += experts(w, h, route(c, w, h), "clamped_swiglu")
    return logits(c, weights, x)
