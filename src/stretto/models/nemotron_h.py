"""Nemotron-H: each layer is one of Mamba-2, attention without positions, and a squared ReLU."""

from stretto.graph.ops import Op
from stretto.models.config import Config
from stretto.models.layers import attention, embed, feed_forward, linear, logits, norm
from stretto.models.mixture import SIGMOID, experts, has_experts, route
from stretto.models.recurrent import mamba2
from stretto.models.weights import Weights


def forward(whole: Config, weights: Weights) -> Op:
    x = embed(whole, weights)
    for layer, w in enumerate(weights.blocks(whole.layers)):
        c = whole.of_layer(layer)
        h = norm(c, w, "attn_norm", x)
        if "ssm_out.weight" in w:
            x += mamba2(c, w, h)
        elif "attn_output.weight" in w:
            x += attention(c, w, h, None)
        else:
            x += mixture(c, w, h) if has_experts(w) else feed_forward(c, w, h, "relu2")
    return logits(whole, weights, x)


def mixture(c: Config, w: Weights, x: Op) -> Op:
    chosen = route(c, w, x, gating=SIGMOID, normalises=False)
    if "ffn_latent_down.weight" in w:
        (narrow,) = linear(w, "ffn_latent_down", x, c.meta.integer("moe_latent_size"))
        (y,) = linear(w, "ffn_latent_up", experts(w, narrow, chosen, "relu2"), c.hidden_size)
    else:
        y = experts(w, x, chosen, "relu2")
    return y + feed_forward(c, w, x, "relu2", "_shexp")
