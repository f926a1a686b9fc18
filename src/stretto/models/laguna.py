"""Laguna: experts behind gated attention. Windowed layers have heads and rotations of their own."""

from stretto.graph.attention import Attention, Rope, Rotations
from stretto.graph.ops import Elementwise, Op
from stretto.graph.step import Window
from stretto.graph.streams import Blend
from stretto.models import layers
from stretto.models.config import Config
from stretto.models.layers import linear, norm
from stretto.models.mixture import SIGMOID, dense_or_experts
from stretto.models.weights import Weights


def forward(c: Config, weights: Weights) -> Op:
    x, far = layers.embed(c, weights), layers.rotations(c, weights)
    near = layers.window_rotations(c, c.key_size)
    windows = c.windows(period=4, first_full=0)
    for layer, (w, window) in enumerate(zip(weights.blocks(c.layers), windows, strict=True)):
        h = norm(c, w, "attn_norm", x)
        x += _gated_attention(c.of_layer(layer), w, h, near if window else far, window)
        x += dense_or_experts(c, w, norm(c, w, "ffn_norm", x), gating=SIGMOID)
    return layers.logits(c, weights, x)


def _gated_attention(c: Config, w: Weights, x: Op, angles: Rotations, window: Window) -> Op:
    q, k, v = layers.project_heads(c, w, x)
    q = Rope(norm(c, w, "attn_q_norm", q, c.key_size), angles, c.key_size, interleaved=False)
    k = Rope(norm(c, w, "attn_k_norm", k, c.key_size), angles, c.key_size, interleaved=False)
    y = Attention(q, layers.cached(c, k, v, window), c.key_size**-0.5)
    is_by_head = w.tensor("attn_gate.weight", None, c.hidden_size).rows == c.heads
    gate = Elementwise("softplus", linear(w, "attn_gate", x, c.heads if is_by_head else y.width)[0])
    gated = Blend(gate, y, heads=c.heads) if is_by_head else y * gate
    return linear(w, "attn_output", gated, c.hidden_size)[0]
