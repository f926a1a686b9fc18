"""DeepSeek-V4. All heads attend to one vector for each recent position, and to one that sums up
each group of positions: to every large group, or to the small ones that an indexer chooses.
Layers read and write several residual streams, and the first ones route by token.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from stretto.formats.model_file import Stack
from stretto.graph.attention import Rope, Rotations
from stretto.graph.ops import Concat, Elementwise, HeadLinear, Op, Slice
from stretto.graph.recurrent import Pooling
from stretto.graph.sparse import Entries, SparseAttention
from stretto.graph.streams import Blend, Sinkhorn
from stretto.models.config import Config
from stretto.models.layers import embed, feed_forward, linear, logits, norm, plain_norm, rotations
from stretto.models.mixture import ROOT_SOFTPLUS, experts, route
from stretto.models.sparse import Indexer, ratios, streams
from stretto.models.weights import Weights


def forward(c: Config, weights: Weights) -> Op:
    near = _Turning(rotations(c.with_keys({"rope.scaling.type": "none"}), weights))
    changes = {
        "rope.freq_base": c.meta.number("attention.compress_rope_freq_base"),
        "rope.scaling.yarn_attn_factor": c.meta.number("rope.scaling.yarn_attn_factor", 1.0),
    }
    far, e = _Turning(rotations(c.with_keys(changes), weights)), embed(c, weights)
    x, vocabulary = (
        reduce(Concat, [e] * streams(c)),
        weights.tensor("token_embd.weight", None, None).rows,
    )
    for layer, (w, ratio) in enumerate(zip(weights.blocks(c.layers), ratios(c), strict=False)):
        h, write = _connection(c, w, "hc_attn", x)
        x = write(_attention(c, w, norm(c, w, "attn_norm", h), far if ratio else near, ratio))
        h, write = _connection(c, w, "hc_ffn", x)
        x = write(_mixture(c, w, norm(c, w, "ffn_norm", h), layer, vocabulary))
    (reading,) = _mixing(c, weights, "output_hc", x, streams(c))
    return logits(c, weights, _read(c, reading, x))


def _mixing(c: Config, w: Weights, name: str, x: Op, *widths: int) -> list[Op]:
    """Logits that say how the streams are read and written, in parts of these widths."""
    (y,) = linear(w, f"{name}_fn", plain_norm(c, x, x.width), sum(widths))
    y *= np.repeat(w.vector(f"{name}_scale.weight", len(widths)), widths)
    y += w.vector(f"{name}_base.weight", sum(widths))
    return [Slice(y, sum(widths[:n]), width) for n, width in enumerate(widths)]


def _epsilon(c: Config) -> float:
    return c.meta.number("hyper_connection.epsilon", least=0)


def _read(c: Config, shares: Op, x: Op) -> Op:
    return Blend(Elementwise("sigmoid", shares) + _epsilon(c), x, streams(c))


def _connection(c: Config, w: Weights, name: str, x: Op) -> tuple[Op, Callable[[Op], Op]]:
    """A layer's input, and how its result joins the streams, which mix with each other too."""
    n, rounds = streams(c), c.meta.integer("hyper_connection.sinkhorn_iterations", most=1024)
    reading, writing, mixing = _mixing(c, w, name, x, n, n, n * n)
    shares, mix = Elementwise("sigmoid", writing) * 2.0, Sinkhorn(mixing, rounds, _epsilon(c))
    return _read(c, reading, x), lambda y: Blend(Concat(mix, shares, n), Concat(x, y), n + 1)


class _Turning:
    """RoPE of the last values of each head. The pairs before them have the frequency 0."""

    def __init__(self, usual: Rotations) -> None:
        self._usual, self._made = usual, dict[tuple[int, int, int], Rotations]()

    def __call__(self, x: Op, size: int, *, group: int = 1, sign: int = 1) -> Op:
        usual, key = self._usual, (size, group, sign)
        if key not in self._made:
            frequencies = np.pad(usual.frequencies, ((size - usual.width) // 2, 0))
            self._made[key] = Rotations(sign * frequencies % math.tau, group=group)
        if usual.magnitude != 1:
            head = np.repeat([1, usual.magnitude], [size - usual.width, usual.width])
            x *= np.tile(head.astype(np.float32), x.width // size)
        return Rope(x, self._made[key], size, interleaved=True)


def _attention(c: Config, w: Weights, x: Op, turn: _Turning, ratio: int) -> Op:
    meta, size = c.meta.under("attention"), c.key_size
    if size % 2:
        raise meta.error("key_length", "is odd")
    narrow = norm(c, w, "attn_q_a_norm", linear(w, "attn_q_a", x, meta.integer("q_lora_rank"))[0])
    q = turn(plain_norm(c, linear(w, "attn_q_b", narrow, c.heads * size)[0], size), size)
    own = turn(norm(c, w, "attn_kv_a_norm", linear(w, "attn_kv", x, size)[0]), size)
    window, choice = meta.integer("sliding_window"), None
    if is_indexed := ratio > 0 and "indexer.proj.weight" in w:
        indexer = Indexer.read(c)
        if indexer.size % 2:
            raise meta.error("indexer.key_length", "is odd")
        (queries,) = linear(w, "indexer.attn_q_b", narrow, indexer.heads * indexer.size)
        keys = _summaries(c, w, "indexer_compressor", x, indexer.size, turn, ratio, overlaps=True)
        (weights,) = linear(w, "indexer.proj", x, indexer.heads)
        choice = indexer.choice(c, turn(queries, indexer.size), keys, weights)
    far = _summaries(c, w, "attn_compressor", x, size, turn, ratio, is_indexed) if ratio else None
    near = Entries(own, window=window if window < c.context else None)
    y = SparseAttention(
        q, near, 1, size, size**-0.5, choice, far, w.vector("attn_sinks.weight", c.heads)
    )
    return _output(c, w, turn(y, size, sign=-1))  # Its values were keys, and so were turned.


def _summaries(
    c: Config, w: Weights, name: str, x: Op, size: int, turn: _Turning, ratio: int, overlaps: bool
) -> Entries:
    width = size * (1 + overlaps)
    values, gates = linear(w, f"{name}_kv", x, width) + linear(w, f"{name}_gate", x, width)
    pooled = Pooling(values, gates, w.tensor(f"{name}_ape.weight", ratio, width).values(), overlaps)
    return Entries(turn(norm(c, w, f"{name}_norm", pooled), size, group=ratio), ratio)


def _output(c: Config, w: Weights, heads: Op) -> Op:
    """Each group of heads is narrowed by a matrix of its own."""
    groups, rank = (
        c.meta.integer(f"attention.output_{key}") for key in ("group_count", "lora_rank")
    )
    if heads.width % groups:
        raise c.meta.error("attention.output_group_count", "does not divide the heads")
    matrices = w.tensor("attn_output_a.weight", groups * rank, heads.width // groups)
    return linear(
        w, "attn_output_b", HeadLinear(heads, Stack(matrices, groups, 0, rank)), c.hidden_size
    )[0]


def _mixture(c: Config, w: Weights, x: Op, layer: int, vocabulary: int) -> Op:
    def limit(kind: str) -> float | None:
        key = f"swiglu_clamp_{kind}" if f"swiglu_clamp_{kind}" in c.meta else "swiglu_clamp_exp"
        listed = c.meta.numbers(key) if isinstance(c.meta.get(key), list) else None
        if listed is not None and not (layer < len(listed) and 0 <= listed[layer] < 1e30):
            raise c.meta.error(key, f"has no limit for layer {layer}")
        return (float(listed[layer]) if listed else c.meta.number(key, least=0)) or None

    chosen = route(c, w, x, gating=ROOT_SOFTPLUS)
    if "ffn_gate_tid2eid.weight" in w or layer < c.meta.integer("hash_layer_count", 0, least=0):
        routing = chosen.routing
        table = w.indices("ffn_gate_tid2eid.weight", vocabulary, routing.used, routing.experts)
        chosen = replace(chosen, table=table)
    w.skip("exp_probs_b_vl.")  # for images
    shared = feed_forward(c, w, x, suffix="_shexp", limit=limit("shexp"))
    return experts(w, x, chosen, limit=limit("exp")) + shared
