"""Qwen3.5, dense or with experts: three gated delta nets to each layer of gated attention."""

from stretto.graph.attention import Attention, Rope, Rotations
from stretto.graph.ops import Elementwise, Op, Slice
from stretto.models.config import Config
from stretto.models.layers import cached, embed, linear, logits, norm, project_heads, rotations
from stretto.models.mixture import dense_or_experts
from stretto.models.recurrent import gated_delta_net
from stretto.models.weights import Weights


def forward(c: Config, weights: Weights) -> Op:
    x, angles = embed(c, weights), rotations(c, weights)  # For text, M-RoPE is plain RoPE.
    for w in weights.blocks(c.layers):
        x = block(c, w, x, angles)
    return logits(c, weights, x)


def block(c: Config, w: Weights, x: Op, angles: Rotations) -> Op:
    h = norm(c, w, "attn_norm", x)
    x += gated_delta_net(c, w, h) if "ssm_out.weight" in w else _gated_attention(c, w, h, angles)
    return x + dense_or_experts(c, w, norm(c, w, "post_attention_norm", x))


def gated_heads(c: Config, w: Weights, x: Op, angles: Rotations) -> tuple[Op, Op, Op, Op]:
    """Queries, keys, values, and the gates of the result."""
    size = c.key_size
    if c.value_size != size:
        raise c.meta.error("attention.value_length", "differs from the length of a key")
    both, k, v = project_heads(c, w, x, query_size=2 * size)
    plain, gate = (Slice(both, first, size, c.heads) for first in (0, size))
    q = Rope(norm(c, w, "attn_q_norm", plain, size), angles, size, interleaved=False)
    k = Rope(norm(c, w, "attn_k_norm", k, size), angles, size, interleaved=False)
    return q, k, v, gate


def _gated_attention(c: Config, w: Weights, x: Op, angles: Rotations) -> Op:
    q, k, v, gate = gated_heads(c, w, x, angles)
    y = Attention(q, cached(c, k, v), c.key_size**-0.5) * Elementwise("sigmoid", gate)
    return linear(w, "attn_output", y, c.hidden_size)[0]
