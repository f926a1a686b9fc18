"""DeepSeek-V2: all heads attend to one short latent vector, which is all that is cached.

A head's keys are linear in that vector, so their matrix is applied to the query instead; and its
values are, so theirs is applied after attention.
"""

import math

from stretto.formats.model_file import Stack
from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.ops import Concat, HeadLinear, Norm, Op, Slice
from stretto.models.config import Config
from stretto.models.layers import embed, linear, logits, norm, rotations
from stretto.models.mixture import dense_or_experts
from stretto.models.weights import Weights

_LATENT_EPSILON = 1e-6  # whatever the other norms have


def forward(c: Config, weights: Weights) -> Op:
    if c.meta.number("attention.temperature_scale", 0, least=0):
        raise c.meta.error("attention.temperature_scale", "is set: this variant does not run")
    # YaRN's magnitude goes into every score, and not only into the rotated part.
    scaling = c.meta.under("rope.scaling")
    slope = scaling.number("yarn_log_multiplier", 0, least=0)
    gain = (1 + slope * math.log(max(scaling.number("factor", 1, least=0), 1))) ** 2
    angles = rotations(c.with_keys({"rope.scaling.yarn_log_multiplier": float(slope > 0)}), weights)
    x = embed(c, weights)
    for w in weights.blocks(c.layers):
        x += _latent_attention(c, w, norm(c, w, "attn_norm", x), angles, gain)
        x += dense_or_experts(c, w, norm(c, w, "ffn_norm", x), normalises=False)
    return logits(c, weights, x)


def _latent_attention(c: Config, w: Weights, x: Op, angles: Rotations, gain: float) -> Op:
    meta, heads, turned = c.meta.under("attention"), c.heads, c.rotated
    rank = meta.integer("kv_lora_rank", most=4096)
    size = meta.integer("key_length_mla", c.key_size, least=turned + 1, most=4096)
    to_keys, to_values = _matrices(c, w, rank, size - turned)

    def latent_norm(name: str, y: Op) -> Op:
        return Norm(y, w.vector(f"{name}_norm.weight", y.width), _LATENT_EPSILON)

    latent, position = linear(w, "attn_kv_a_mqa", x, rank, turned)
    if "attn_q_a.weight" in w:
        (narrow,) = linear(w, "attn_q_a", x, meta.integer("q_lora_rank"))
        (q,) = linear(w, "attn_q_b", latent_norm("attn_q_a", narrow), heads * size)
    else:
        (q,) = linear(w, "attn_q", x, heads * size)
    latent = latent_norm("attn_kv_a", latent)
    plain, rotary = Slice(q, 0, size - turned, heads), Slice(q, size - turned, turned, heads)
    joined = Concat(position, latent), Concat(rotary, HeadLinear(plain, to_keys), heads)
    k, q = (Rope(each, angles, turned + rank, interleaved=True) for each in joined)
    y = Attention(q, KeyValues(k, rank, 1), gain / math.sqrt(size))
    return linear(w, "attn_output", HeadLinear(y, to_values), c.hidden_size)[0]


def _matrices(c: Config, w: Weights, rank: int, plain: int) -> tuple[Stack, Stack]:
    """For each head: from its query to the latent vector, and from that to its value."""
    heads, value_size = c.heads, c.meta.integer("attention.value_length_mla", c.value_size)
    if plain <= 0:
        raise c.meta.error("attention.key_length", "leaves no room beside the rotated values")
    if "attn_kv_b.weight" in w:  # Older files have one matrix, from the latent vector to both.
        both = w.tensor("attn_kv_b.weight", heads * (plain + value_size), rank)
        return Stack(both, heads, 0, plain, is_transposed=True), Stack(
            both, heads, plain, value_size
        )
    return (
        Stack(w.tensor("attn_k_b.weight", heads, rank, plain), heads, 0, rank),
        Stack(w.tensor("attn_v_b.weight", heads, value_size, rank), heads, 0, value_size),
    )
