"""DeepSeek-V4: sparse attention over a sliding window and over compressed entries.

All heads attend to one vector for each recent position, and to one that sums up each group of
positions. A layer with large groups sees all of them, and a layer with small groups sees those
that an indexer selects. Layers read and write several residual streams (hyper-connections), and
the first layers choose their experts by token id.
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
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.graph.streams import Blend, Sinkhorn
from stretto.models.families.deepseek4_recipe import CHECKPOINT
from stretto.models.family import Family
from stretto.models.layers import embed, feed_forward, linear, logits, norm, unweighted_norm
from stretto.models.mixture import Gating, experts, route
from stretto.models.module import Layer, Model, Module
from stretto.models.rope import scaled_rotations
from stretto.models.sparse import Indexer, compress_ratios, stream_count

_MAX_SINKHORN_ITERATIONS = 1024


def forward(model: Model) -> Op:
    metadata = model.metadata
    window_rope = _TailRope(scaled_rotations(model.with_keys({"rope.scaling.type": "none"})))
    compressed_keys: dict[str, object] = {
        "rope.freq_base": metadata.number("attention.compress_rope_freq_base"),
        "rope.scaling.yarn_attn_factor": metadata.number("rope.scaling.yarn_attn_factor", 1.0),
    }
    compressed_rope = _TailRope(scaled_rotations(model.with_keys(compressed_keys)))
    x = reduce(Concat, [embed(model)] * stream_count(model))
    for layer, ratio in zip(model.layers(), compress_ratios(model), strict=False):
        rope = compressed_rope if ratio else window_rope
        y, write = _hyper_connection(layer, "hc_attn", x)
        layer.mark_input(y)
        x = write(_attention(layer, norm(layer, "attn_norm", y), rope, ratio))
        y, write = _hyper_connection(layer, "hc_ffn", x)
        x = write(_mixture(layer, norm(layer, "ffn_norm", y), model.vocabulary))
    (read_logits,) = _mixing_logits(model, "output_hc", x, stream_count(model))
    return logits(model, _read_streams(model, read_logits, x))


def _mixing_logits(module: Module, name: str, x: Op, *widths: int) -> list[Op]:
    """Logits that say how the streams are read and written, in parts of these widths."""
    y = linear(module, f"{name}_fn", unweighted_norm(module, x, x.width), sum(widths))
    y *= np.repeat(module.weights.vector(f"{name}_scale.weight", len(widths)), widths)
    y += module.weights.vector(f"{name}_base.weight", sum(widths))
    return [Slice(y, sum(widths[:part]), width) for part, width in enumerate(widths)]


def _mixing_epsilon(module: Module) -> float:
    return module.metadata.number("hyper_connection.epsilon", least=0)


def _read_streams(module: Module, read_logits: Op, x: Op) -> Op:
    gates = Elementwise("sigmoid", read_logits) + _mixing_epsilon(module)
    return Blend(gates, x, stream_count(module))


def _hyper_connection(layer: Layer, name: str, x: Op) -> tuple[Op, Callable[[Op], Op]]:
    """A branch's input, and a function that adds the branch's result while the streams mix."""
    streams = stream_count(layer)
    iterations = layer.metadata.integer(
        "hyper_connection.sinkhorn_iterations", most=_MAX_SINKHORN_ITERATIONS
    )
    read_logits, write_logits, mix_logits = _mixing_logits(
        layer, name, x, streams, streams, streams * streams
    )
    write_gates = Elementwise("sigmoid", write_logits) * 2.0
    mix = Sinkhorn(mix_logits, iterations, _mixing_epsilon(layer))

    def write(result: Op) -> Op:
        return Blend(Concat(mix, write_gates, streams), Concat(x, result), streams + 1)

    return _read_streams(layer, read_logits, x), write


class _TailRope:
    """RoPE of the last values of each head. The pairs before them get the frequency 0."""

    def __init__(self, rotations: Rotations) -> None:
        self._rotations = rotations
        self._padded: dict[tuple[int, int, bool], Rotations] = {}

    def __call__(self, x: Op, head_size: int, *, group: int = 1, inverse: bool = False) -> Op:
        rotations = self._rotations
        unrotated = head_size - rotations.width
        key = (head_size, group, inverse)
        if key not in self._padded:
            frequencies = np.pad(rotations.frequencies, (unrotated // 2, 0))
            frequencies = -frequencies if inverse else frequencies
            self._padded[key] = Rotations(frequencies % math.tau, group=group)
        if rotations.magnitude != 1:  # The magnitude applies to the rotated values alone.
            scales = np.repeat([1, rotations.magnitude], [unrotated, rotations.width])
            x *= np.tile(scales.astype(np.float32), x.width // head_size)
        return Rope(x, self._padded[key], head_size, interleaved=True)


def _attention(layer: Layer, x: Op, rope: _TailRope, ratio: int) -> Op:
    config = layer.config
    keys = layer.metadata.under("attention")
    size = config.key_size
    if size % 2:
        raise keys.error("key_length", "is odd, and RoPE needs pairs")
    q_latent = linear(layer, "attn_q_a", x, keys.integer("q_lora_rank"))
    q_latent = norm(layer, "attn_q_a_norm", q_latent)
    q = linear(layer, "attn_q_b", q_latent, config.heads * size)
    q = rope(unweighted_norm(layer, q, size), size)
    kv = rope(norm(layer, "attn_kv_a_norm", linear(layer, "attn_kv", x, size)), size)

    is_indexed = ratio > 0 and "indexer.proj.weight" in layer.weights
    selected = _select_entries(layer, x, q_latent, rope, ratio) if is_indexed else None
    compressed = None
    if ratio:
        compressed = _compress(layer, "attn_compressor", x, size, rope, ratio, overlaps=is_indexed)
    window = keys.integer("sliding_window")
    recent = Entries(kv, window=window if window < config.context else None)
    sinks = layer.weights.vector("attn_sinks.weight", config.heads)
    y = SparseAttention(q, recent, 1, size, size**-0.5, selected, compressed, sinks)
    # The values were the keys, so the result is rotated back.
    return _output_projection(layer, rope(y, size, inverse=True))


def _select_entries(layer: Layer, x: Op, q_latent: Op, rope: _TailRope, ratio: int) -> TopKIndexer:
    indexer = Indexer.read(layer)
    size = indexer.head_size
    if size % 2:
        raise layer.metadata.error("attention.indexer.key_length", "is odd, and RoPE needs pairs")
    queries = linear(layer, "indexer.attn_q_b", q_latent, indexer.heads * size)
    keys = _compress(layer, "indexer_compressor", x, size, rope, ratio, overlaps=True)
    head_weights = linear(layer, "indexer.proj", x, indexer.heads)
    return indexer.select(layer, rope(queries, size), keys, head_weights)


def _compress(
    layer: Layer, name: str, x: Op, size: int, rope: _TailRope, ratio: int, *, overlaps: bool
) -> Entries:
    """One entry for each `ratio` positions. With `overlaps` it takes in the group before too."""
    width = 2 * size if overlaps else size
    values = linear(layer, f"{name}_kv", x, width)
    gates = linear(layer, f"{name}_gate", x, width)
    position_bias = layer.weights.tensor(f"{name}_ape.weight", ratio, width).values()
    pooled = norm(layer, f"{name}_norm", Pooling(values, gates, position_bias, overlaps))
    return Entries(rope(pooled, size, group=ratio), ratio)


def _output_projection(layer: Layer, heads: Op) -> Op:
    """Each group of heads is narrowed by a matrix of its own, and then all are projected."""
    groups = layer.metadata.integer("attention.output_group_count")
    rank = layer.metadata.integer("attention.output_lora_rank")
    if heads.width % groups:
        raise layer.metadata.error("attention.output_group_count", "does not divide the heads")
    matrices = layer.weights.tensor("attn_output_a.weight", groups * rank, heads.width // groups)
    narrowed = HeadLinear(heads, Stack(matrices, groups, 0, rank))
    return linear(layer, "attn_output_b", narrowed, layer.config.hidden_size)


def _swiglu_limit(layer: Layer, key: str) -> float | None:
    """The layer's clamp on the arguments of SwiGLU, from a list or from one value for all."""
    metadata = layer.metadata
    if not isinstance(metadata.get(key), list):
        return metadata.number(key, least=0) or None
    limits = metadata.numbers(key)
    if not (layer.index < len(limits) and 0 <= limits[layer.index] < 1e30):
        raise metadata.error(key, f"has no limit for layer {layer.index}")
    return float(limits[layer.index]) or None


def _mixture(layer: Layer, x: Op, vocabulary: int) -> Op:
    chosen = route(layer, x, gating=Gating.ROOT_SOFTPLUS)
    hash_layers = layer.metadata.integer("hash_layer_count", 0, least=0)
    table_name = "ffn_gate_tid2eid.weight"
    if table_name in layer.weights or layer.index < hash_layers:
        routing = chosen.routing
        table = layer.weights.indices(table_name, vocabulary, routing.used, stop=routing.experts)
        chosen = replace(chosen, table=table)
    layer.weights.skip("exp_probs_b_vl.")  # the router's bias for images
    limit = shared_limit = _swiglu_limit(layer, "swiglu_clamp_exp")
    if "swiglu_clamp_shexp" in layer.metadata:
        shared_limit = _swiglu_limit(layer, "swiglu_clamp_shexp")
    shared = feed_forward(layer, x, suffix="_shexp", limit=shared_limit)
    return experts(layer, x, chosen, limit=limit) + shared


DEEPSEEK4 = Family(
    architecture="deepseek4",
    forward=forward,
    checkpoints={"deepseek_v4": CHECKPOINT},
)
