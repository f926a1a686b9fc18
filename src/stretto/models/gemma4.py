"""Gemma 4: Gemma 3 with wider global heads, and, as the size has them, experts beside the dense
layer, an embedding for each layer, and last layers that read an earlier layer's cache.
"""

import math
from dataclasses import replace

import numpy as np

from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.ops import Elementwise, Embed, Norm, Op, Slice
from stretto.graph.step import AttentionMask, Window
from stretto.models import layers
from stretto.models.config import Config
from stretto.models.layers import feed_forward, linear, norm, plain_norm
from stretto.models.mixture import experts, has_experts, route
from stretto.models.weights import Weights


def forward(c: Config, weights: Weights) -> Op:
    x = layers.embed(c, weights) * math.sqrt(c.hidden_size)
    owners = c.layers - c.meta.integer("attention.shared_kv_layers", 0, least=0, most=c.layers - 1)
    x = trunk(c, weights, x, {}, owners)
    return layers.capped(c, layers.logits(c, weights, x))


def trunk(c: Config, weights: Weights, x: Op, caches: dict[bool, KeyValues], owners: int) -> Op:
    """The first `owners` layers have caches. Any other reads the last one that is as windowed."""
    size = c.meta.integer("attention.key_length_swa", c.key_size, most=4096)
    near = layers.window_rotations(c, size)
    sight = AttentionMask.CAUSAL if owners else AttentionMask.PAST
    far, embeddings = layers.rotations(c, weights), _per_layer_embeddings(c, weights, x)
    for layer, (w, window) in enumerate(zip(weights.blocks(c.layers), c.windows(6), strict=True)):
        own, angles = c.of_layer(layer), near if window else far
        own = replace(own, key_size=size, value_size=size) if window else own
        h = norm(c, w, "attn_norm", x)
        if layer < owners:
            q, caches[bool(window)] = _queries_and_cache(own, w, h, angles, window)
        else:
            (q,) = linear(w, "attn_q", h, own.heads * own.key_size)
            w.skip("attn_k.", "attn_v.", "attn_k_norm.")  # which some checkpoints carry unused
        cache = caches.get(bool(window))
        if cache is None or cache.key_size != own.key_size or own.heads % cache.heads:
            raise c.meta.error(
                "attention.shared_kv_layers", f"leaves layer {layer} no cache to read"
            )
        q = Rope(
            norm(c, w, "attn_q_norm", q, own.key_size), angles, own.key_size, interleaved=False
        )
        (h,) = linear(w, "attn_output", Attention(q, cache, 1.0, sight=sight), c.hidden_size)
        x += norm(c, w, "post_attention_norm", h)
        x += norm(c, w, "post_ffw_norm", _feed_forward(own, w, x))
        if embeddings:
            width = embeddings.width // c.layers
            (gate,) = linear(w, "inp_gate", x, width)
            h = Elementwise("geglu", gate, Slice(embeddings, layer * width, width))
            x += norm(c, w, "post_norm", linear(w, "proj", h, c.hidden_size)[0])
        x *= np.repeat(w.vector("layer_output_scale.weight", 1, otherwise=1.0), c.hidden_size)
    return x


def _queries_and_cache(
    c: Config, w: Weights, x: Op, angles: Rotations, window: Window
) -> tuple[Op, KeyValues]:
    if "attn_k.weight" in w and "attn_v.weight" not in w:
        (q,) = linear(w, "attn_q", x, c.heads * c.key_size)
        k = v = linear(w, "attn_k", x, c.kv_heads * c.key_size)[0]
    else:
        q, k, v = layers.project_heads(c, w, x)
    k = Rope(norm(c, w, "attn_k_norm", k, c.key_size), angles, c.key_size, interleaved=False)
    return q, layers.cached(c, k, plain_norm(c, v, v.width // c.kv_heads), window)


def _feed_forward(c: Config, w: Weights, x: Op) -> Op:
    dense = feed_forward(c, w, norm(c, w, "ffn_norm", x), "geglu")
    if not has_experts(w):
        return dense
    scale = w.vector("ffn_gate_inp.scale", c.hidden_size) / np.float32(math.sqrt(c.hidden_size))
    h = norm(c, w, "pre_ffw_norm_2", x)
    sparse = experts(w, h, route(c, w, Norm(x, scale, c.epsilon)), "geglu")
    return norm(c, w, "post_ffw_norm_1", dense) + norm(c, w, "post_ffw_norm_2", sparse)


def _per_layer_embeddings(c: Config, w: Weights, x: Op) -> Op | None:
    """Those of all layers, side by side."""
    size = c.meta.integer("embedding_length_per_layer_input", 0, least=0)
    if not size:
        return None
    vocabulary = w.tensor("token_embd.weight", None, c.hidden_size).rows
    table = w.tensor("per_layer_token_embd.weight", vocabulary, c.layers * size)
    projected = linear(w, "per_layer_model_proj", x, c.layers * size)[0] * c.hidden_size**-0.5
    projected = norm(c, w, "per_layer_proj_norm", projected, size)
    return (projected + Embed(table) * math.sqrt(size)) * math.sqrt(0.5)
