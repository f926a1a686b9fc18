"""DFlash: a block of masks attends to keys and values that are made of the target's features.

A span's wanted rows are the block. The rows before them only bring features.
"""

import math
from dataclasses import replace

from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.graph.attention import Attention, Rope, Rotations
from stretto.graph.experts import ExpertPruning
from stretto.graph.ops import GatherRows, Input, Op, Overlay, Sample
from stretto.graph.program import Graph
from stretto.graph.step import MAX_TREE_ROWS, AttentionMask
from stretto.models import architecture, layers, read_config
from stretto.models.config import Config
from stretto.models.drafters.network import Kind, Network, mismatch
from stretto.models.layers import feed_forward, linear, norm
from stretto.models.weights import Weights


def network(target: ModelFile, file: ModelFile, window: int) -> Network:
    """llama.cpp's files and Lucebox's name some tensors and keys differently."""
    meta, needed = (
        file.metadata.under(file.metadata.text("general.architecture")),
        read_config(target, 1),
    )
    is_causal, other = meta.get("attention.causal"), meta.under("dflash")
    unsaid = {"attention.causal": True, "context_length": meta.integer("context_length", 2**20)}
    meta = replace(meta, values={**meta.values, **{meta.prefix + k: v for k, v in unsaid.items()}})
    fuse, fused_norm = (
        ("fc", "enc.output_norm")
        if "fc.weight" in file.tensors
        else ("dflash.fc", "dflash.hidden_norm")
    )
    if (width := meta.integer("embedding_length")) != needed.hidden_size:
        raise mismatch(target, file, "a width of", width, needed.hidden_size)
    captures = Weights(file).tensor(f"{fuse}.weight", width, None).columns // width
    taps = _taps(meta, captures, needed.layers)
    stated = meta.integer("target_block_count", 0) or other.integer("n_target_layers", 0)
    is_other = stated not in (0, needed.layers) and (
        stated != captures or "target_block_count" in meta
    )
    if is_other or not taps or not 0 <= min(taps) <= max(taps) <= needed.layers:
        raise mismatch(
            target,
            file,
            "a target layer count of",
            stated if is_other else f"at least {max(taps, default=0)}",
            needed.layers,
        )
    vocabulary = Weights(target).tensor("token_embd.weight", None, width).rows
    mask = other.integer(
        "mask_token_id", file.metadata.integer("tokenizer.ggml.mask_token_id", -1, least=0), least=0
    )
    if not 0 <= mask < vocabulary or meta.integer("vocab_size", vocabulary) != vocabulary:
        size = max(meta.integer("vocab_size", 0), mask + 1)
        raise mismatch(
            target, file, "another vocabulary, of", size if mask >= 0 else "no mask", vocabulary
        )

    def build(trunk: Graph, context: int) -> Graph:
        c, w, features = (
            Config.read(meta, context, ExpertPruning()),
            Weights(file),
            Input(len(taps) * width),
        )
        if (given := trunk.outputs["features"].width) != features.width:
            raise mismatch(target, file, "features of the width", features.width, given)
        fused = norm(c, w, fused_norm, linear(w, fuse, features, width)[0])
        is_gemma = architecture(target).startswith("gemma")
        scale = meta.number("embedding_scale", math.sqrt(width) if is_gemma else 1)
        x: Op = GatherRows(
            layers.embed(c, w if "token_embd.weight" in w else Weights(target)) * scale
        )
        angles = layers.rotations(c, w)
        windows = [*[window] * (c.layers - 1), None] if window else c.windows()
        for block, reach in zip(w.blocks(c.layers), windows, strict=True):
            # Windowed layers are causal unless the file says otherwise, and the others are not.
            sight = (
                AttentionMask.STAIR
                if (bool(reach) if is_causal is None else is_causal)
                else AttentionMask.BLOCK
            )
            x += _attention(c, block, norm(c, block, "attn_norm", x), fused, angles, reach, sight)
            x += feed_forward(c, block, norm(c, block, "ffn_norm", x))
        x = norm(c, w, "output_norm", x)
        if "output.weight" in w:
            (logits,) = linear(w, "output", x, vocabulary)
        else:
            logits = layers.output_layer(c, Weights(target), x)
        logits = layers.capped(c, logits * meta.number("logit_scale", 1))
        w.check_all_used()
        return Graph({"logits": logits, "sample": Sample(logits)}, {"features": features})

    size = meta.integer("block_size", other.integer("block_size", 16, least=2), least=2)
    return Network(Kind.BLOCK, file, build, tuple(taps), min(size, MAX_TREE_ROWS), mask)


def _taps(meta: Metadata, captures: int, count: int) -> list[int]:
    """Without a list, they are spread evenly over the target's `count` layers."""
    spread = [round(1 + n * (count - 4) / max(captures - 1, 1)) for n in range(captures)]
    after = meta.items("dflash.target_layer_ids", int, spread if captures > 1 else [count // 2])
    return meta.items("target_layers", int, [layer + 1 for layer in after])


def _attention(
    c: Config,
    w: Weights,
    x: Op,
    fused: Op,
    angles: Rotations,
    reach: int | None,
    sight: AttentionMask,
) -> Op:
    both, size = Overlay(fused, x), c.key_size
    (q,) = linear(w, "attn_q", x, c.heads * size)
    (k,) = linear(w, "attn_k", both, c.kv_heads * size)
    (v,) = linear(w, "attn_v", both, c.kv_heads * c.value_size)
    q = Rope(norm(c, w, "attn_q_norm", q, size), GatherRows(angles), size, interleaved=False)
    k = Rope(norm(c, w, "attn_k_norm", k, size), angles, size, interleaved=False)
    cache = layers.cached(c, k, v, reach and reach + 1)  # A window counts the block's first row.
    return linear(w, "attn_output", Attention(q, cache, size**-0.5, sight=sight), c.hidden_size)[0]
