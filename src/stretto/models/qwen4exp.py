"""Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams, which each reads and writes
through gates. Attention sees the groups that an indexer chooses, and one layer takes in n-grams.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from stretto.graph.attention import Rope, Rotations
from stretto.graph.ngrams import NgramEmbed
from stretto.graph.ops import Concat, Elementwise, Norm, Op
from stretto.graph.recurrent import Convolution, Pooling
from stretto.graph.sparse import Entries, SparseAttention
from stretto.graph.step import LOOK_BACK
from stretto.graph.streams import Blend
from stretto.models import qwen35
from stretto.models.config import Config
from stretto.models.layers import embed, linear, norm, output_layer, rotations
from stretto.models.mixture import dense_or_experts
from stretto.models.recurrent import gated_delta_net
from stretto.models.sparse import Indexer, ratios, streams
from stretto.models.weights import Weights

_USUAL_PERIOD = 4  # Some versions of llama.cpp's converter write zeros in its place.


def forward(c: Config, weights: Weights) -> Op:
    x, angles = reduce(Concat, [embed(c, weights)] * streams(c)), rotations(c, weights)
    takers = c.meta.items("ple.layers", int, [])
    if len(takers) > 1:
        raise c.meta.error("ple.layers", "lists more than one layer, and there is one table")
    for layer, w in enumerate(weights.blocks(c.layers)):
        if layer in takers:
            x += _ngram_features(c, w, x, _ngram_embedding(c, weights))
        x = block(c, w, x, angles)
    return output_layer(c, weights, merged(c, weights, "output_hc", x))


def block(c: Config, w: Weights, x: Op, angles: Rotations) -> Op:
    h, shares = _read(c, w, "hc_attn", x)
    if "ssm_out.weight" in w:
        is_silu = c.meta.text("ssm.output_gate", "sigmoid") == "silu"
        x += Blend(shares, gated_delta_net(c, w, h, "silu" if is_silu else "sigmoid"))
    else:
        x += Blend(shares, _indexed_attention(c, w, h, angles))
    h, shares = _read(c, w, "hc_ffn", x)
    return x + Blend(shares, dense_or_experts(c, w, h))


def stream_norm(c: Config, w: Weights, name: str, x: Op) -> Op:
    """Each stream has weights of its own. The norm has the name that it has in other families."""
    usual = w.prefix + name.replace("hc_", "")
    plain = Norm(x, np.ones(c.hidden_size, np.float32), c.epsilon, usual)
    return plain * w.vector(f"{name}.weight", x.width)


def merged(c: Config, w: Weights, name: str, x: Op) -> Op:
    n = stream_norm(c, w, f"{name}_norm", x)
    (narrow,) = linear(w, f"{name}_down", n, c.meta.integer("hyper_connection.low_rank"))
    return _gated_mean(c, w, name, n, narrow)


def _read(c: Config, w: Weights, name: str, x: Op) -> tuple[Op, Op]:
    """A layer's input, and how much of its result each stream takes."""
    n, count = stream_norm(c, w, f"{name}_norm", x), streams(c)
    rank = c.meta.integer("hyper_connection.low_rank")
    if f"{name}_down_inject.weight" in w:
        narrow, shares = linear(w, f"{name}_down_inject", n, rank, count)
    else:
        narrow, shares = linear(w, f"{name}_down", n, rank) + linear(w, f"{name}_inject", n, count)
    return _gated_mean(c, w, name, n, narrow), Elementwise("sigmoid", shares * (1 / count)) * 2.0


def _gated_mean(c: Config, w: Weights, name: str, n: Op, narrow: Op) -> Op:
    count = streams(c)
    (gates,) = linear(w, f"{name}_up", Elementwise("silu", narrow * (1 / count)), n.width)
    return Blend(np.full(count, 1 / count, np.float32), Elementwise("sigmoid", gates) * n, count)


def _indexed_attention(c: Config, w: Weights, x: Op, angles: Rotations) -> Op:
    indexer, period = Indexer.read(c), max(ratios(c)) or _USUAL_PERIOD
    if indexer.budget < period:
        raise c.meta.error("attention.compress_ratios", "leaves the indexer no group to choose")

    def turned(name: str, y: Op, angles: Rotations) -> Op:
        return Rope(norm(c, w, name, y, indexer.size), angles, indexer.size, interleaved=False)

    (queries,) = linear(w, "indexer.q_proj", x, indexer.heads * indexer.size)
    (keys,) = linear(w, "indexer.k_proj", x, indexer.size)
    means = Pooling(keys, keys * 0.0, np.zeros((period, indexer.size), np.float32))
    groups = Entries(turned("indexer.k_norm", means, replace(angles, group=period)), period)
    queries = turned("indexer.q_norm", queries, angles)
    choice = replace(indexer, budget=indexer.budget // period).choice(c, queries, groups)

    q, k, v, gate = qwen35.gated_heads(c, w, x, angles)
    cache = Entries(Concat(k, v, c.kv_heads))
    y = SparseAttention(q, cache, c.kv_heads, c.key_size, c.key_size**-0.5, choice)
    return linear(w, "attn_output", y * Elementwise("sigmoid", gate), c.hidden_size)[0]


def _ngram_embedding(c: Config, w: Weights) -> NgramEmbed:
    meta, table = c.meta.under("ple"), w.tensor("per_layer_token_embd.weight", None, None)
    length = meta.integer("ngram_size", least=2, most=LOOK_BACK + 1)
    heads = (length - 1) * meta.integer("heads_per_ngram", most=64)

    def listed(key: str, count: int) -> list[int]:
        if len(values := meta.items(key, int)) != count:
            raise meta.error(key, f"should have {count} entries")
        return values

    pairs = zip(listed("head_offsets", heads), listed("head_vocab_sizes", heads), strict=True)
    stretches = tuple(range(first, first + size) for first, size in pairs)
    if not all(0 <= each.start < each.stop <= min(table.rows, 2**31) for each in stretches):
        raise meta.error("head_vocab_sizes", f"does not fit the table's {table.rows} rows")
    multipliers = tuple(listed("layer_multipliers", length))
    return NgramEmbed(table, multipliers, stretches, meta.integer("eos_token_id", least=0))


def _ngram_features(c: Config, w: Weights, x: Op, e: NgramEmbed) -> Op:
    """One value, which each stream takes as far as it matches a key of its own."""
    keys = stream_norm(c, w, "ple_norm_key", linear(w, "ple_key", e, x.width)[0])
    matches = Blend(keys, stream_norm(c, w, "ple_norm_query", x), c.hidden_size, streams(c))
    gates = Elementwise("sigmoid", Elementwise("signed_root", matches * c.hidden_size**-0.5))
    y = Blend(gates, linear(w, "ple_value", e, c.hidden_size)[0])

    # The convolution's taps lie a whole n-gram apart.
    count, gap = c.meta.integer("ple.conv_kernel", least=2, most=16), len(e.multipliers)
    taps = np.zeros(((count - 1) * gap + 1, x.width), np.float32)
    taps[::gap] = w.tensor("ple_conv1d.weight", x.width, count).values().T
    return y + Convolution(stream_norm(c, w, "ple_norm_conv", y), taps, np.zeros_like(taps[0]))
