"""Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams.

Each branch reads and writes the streams through gates. Attention sees only the groups of positions
that an indexer selects, and one layer takes in embeddings of hashed n-grams.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.graph.attention import Rotations
from stretto.graph.ngrams import NgramEmbed
from stretto.graph.ops import Concat, Elementwise, Op, Slice
from stretto.graph.program import gather_logits_rows
from stretto.graph.recurrent import Convolution, Pooling
from stretto.graph.sparse import Entries, SparseAttention
from stretto.graph.step import LOOK_BACK
from stretto.graph.streams import Blend
from stretto.models.conversion.recipe import CheckpointType, Recipe
from stretto.models.conversion.steps import LAYER, require
from stretto.models.families import qwen35
from stretto.models.families.qwen import LONGEST_ANSWER
from stretto.models.family import Family, MtpBlock
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import (
    embed,
    fused_linear,
    linear,
    norm,
    norm_and_rope,
    output_layer,
    unweighted_norm,
)
from stretto.models.mixture import dense_or_experts
from stretto.models.module import Layer, Model, Module
from stretto.models.recurrent import MAX_CONV_KERNEL, gated_delta_net, is_recurrent
from stretto.models.rope import scaled_rotations
from stretto.models.sparse import Indexer, compress_ratios, stream_count

_USUAL_COMPRESS_RATIO = 4  # Some versions of llama.cpp's converter write zeros in its place.
_MAX_HEADS_PER_NGRAM = 64


def forward(model: Model) -> Op:
    x = reduce(Concat, [embed(model)] * stream_count(model))
    rotations = scaled_rotations(model)
    ngram_layers = model.metadata.items("ple.layers", int, [])
    if len(ngram_layers) > 1:
        raise model.metadata.error("ple.layers", "lists several layers, but there is one table")
    for layer in model.layers():
        if layer.index in ngram_layers:
            x += _ngram_features(layer, x, _ngram_embedding(model))
        layer.mark_input(x)
        x = _run_layer(layer, x, rotations)
    model.mark_final_state(x)
    return output_layer(model, _merge_streams(model, "output_hc", x))


def _run_layer(layer: Layer, x: Op, rotations: Rotations) -> Op:
    y, write_gates = _read_streams(layer, "hc_attn", x)
    if is_recurrent(layer):
        output_gate = layer.metadata.text("ssm.output_gate", "sigmoid")
        if output_gate not in ("sigmoid", "silu"):
            problem = f"is {output_gate[:40]!r}, which Stretto does not know"
            raise layer.metadata.error("ssm.output_gate", problem)
        x += Blend(write_gates, gated_delta_net(layer, y, output_gate))
    else:
        x += Blend(write_gates, _indexed_attention(layer, y, rotations))
    y, write_gates = _read_streams(layer, "hc_ffn", x)
    return x + Blend(write_gates, dense_or_experts(layer, y))


def _stream_norm(module: Module, name: str, x: Op) -> Op:
    """RMSNorm of each stream, with weights of its own."""
    normed = unweighted_norm(module, x, module.config.hidden_size)
    return normed * module.weights.vector(f"{name}.weight", x.width)


def _merge_streams(module: Module, name: str, x: Op) -> Op:
    """One vector from all streams, for the output layer."""
    normed = _stream_norm(module, f"{name}_norm", x)
    rank = module.metadata.integer("hyper_connection.low_rank")
    return _gated_mean(module, name, normed, linear(module, f"{name}_down", normed, rank))


def _read_streams(layer: Layer, name: str, x: Op) -> tuple[Op, Op]:
    """A branch's input, and how much of the branch's result each stream takes."""
    normed = _stream_norm(layer, f"{name}_norm", x)
    streams = stream_count(layer)
    rank = layer.metadata.integer("hyper_connection.low_rank")
    if f"{name}_down_inject.weight" in layer.weights:
        low_rank, write_logits = fused_linear(layer, f"{name}_down_inject", normed, rank, streams)
    else:
        low_rank = linear(layer, f"{name}_down", normed, rank)
        write_logits = linear(layer, f"{name}_inject", normed, streams)
    branch_input = _gated_mean(layer, name, normed, low_rank)
    return branch_input, Elementwise("sigmoid", write_logits * (1 / streams)) * 2.0


def _gated_mean(module: Module, name: str, normed: Op, low_rank: Op) -> Op:
    """The mean of the streams, each gated value by value."""
    streams = stream_count(module)
    activated = Elementwise("silu", low_rank * (1 / streams))
    gates = Elementwise("sigmoid", linear(module, f"{name}_up", activated, normed.width))
    return Blend(np.full(streams, 1 / streams, np.float32), gates * normed, streams)


def _indexed_attention(layer: Layer, x: Op, rotations: Rotations) -> Op:
    config = layer.config
    indexer = Indexer.read(layer)
    ratio = max(compress_ratios(layer)) or _USUAL_COMPRESS_RATIO
    if indexer.top_k < ratio:
        problem = "leaves the indexer no group to select"
        raise layer.metadata.error("attention.compress_ratios", problem)

    size = indexer.head_size
    index_q = linear(layer, "indexer.q_proj", x, indexer.heads * size)
    index_k = linear(layer, "indexer.k_proj", x, size)
    # Pooling with equal scores gives each group's mean key.
    means = Pooling(index_k, index_k * 0.0, np.zeros((ratio, size), np.float32))
    index_k = norm_and_rope(layer, "indexer.k_norm", means, replace(rotations, group=ratio), size)
    groups = Entries(index_k, ratio)
    index_q = norm_and_rope(layer, "indexer.q_norm", index_q, rotations, size)
    # The file counts the indexer's budget in positions, and the op counts it in groups.
    selected = replace(indexer, top_k=indexer.top_k // ratio).select(layer, index_q, groups)

    q, k, v, gate = qwen35.project_gated_qkv(layer, x, rotations)
    cache = Entries(Concat(k, v, config.kv_heads))
    y = SparseAttention(q, cache, config.kv_heads, config.key_size, config.key_size**-0.5, selected)
    return linear(layer, "attn_output", y * Elementwise("sigmoid", gate), config.hidden_size)


def _ngram_embedding(model: Model) -> NgramEmbed:
    keys = model.metadata.under("ple")
    table = model.weights.tensor("per_layer_token_embd.weight", None, None)
    length = keys.integer("ngram_size", least=2, most=LOOK_BACK + 1)
    heads = (length - 1) * keys.integer("heads_per_ngram", most=_MAX_HEADS_PER_NGRAM)

    def listed(key: str, count: int) -> list[int]:
        values = keys.items(key, int)
        if len(values) != count:
            raise keys.error(key, f"should have {count} entries")
        return values

    places = zip(listed("head_offsets", heads), listed("head_vocab_sizes", heads), strict=True)
    head_rows = tuple(range(first, first + size) for first, size in places)
    if not all(0 <= rows.start < rows.stop <= min(table.rows, 2**31) for rows in head_rows):
        raise keys.error("head_vocab_sizes", f"does not fit the table's {table.rows} rows")
    multipliers = tuple(listed("layer_multipliers", length))
    return NgramEmbed(table, multipliers, head_rows, keys.integer("eos_token_id", least=0))


def _ngram_features(layer: Layer, x: Op, embedding: NgramEmbed) -> Op:
    """One value from the n-grams, which each stream takes as far as it matches a key of its own."""
    hidden_size = layer.config.hidden_size
    keys = _stream_norm(layer, "ple_norm_key", linear(layer, "ple_key", embedding, x.width))
    queries = _stream_norm(layer, "ple_norm_query", x)
    scores = Blend(keys, queries, hidden_size, stream_count(layer)) * hidden_size**-0.5
    gates = Elementwise("sigmoid", Elementwise("signed_root", scores))
    y = Blend(gates, linear(layer, "ple_value", embedding, hidden_size))

    # The convolution is dilated: its taps lie a whole n-gram apart.
    kernel_size = layer.metadata.integer("ple.conv_kernel", least=2, most=MAX_CONV_KERNEL)
    dilation = len(embedding.multipliers)
    taps = np.zeros(((kernel_size - 1) * dilation + 1, x.width), np.float32)
    taps[::dilation] = layer.weights.tensor("ple_conv1d.weight", x.width, kernel_size).values().T
    return y + Convolution(_stream_norm(layer, "ple_norm_conv", y), taps, np.zeros_like(taps[0]))


def _mtp_forward(block: Layer, model: Model, embedding: Op, features: Op) -> tuple[Op, Op]:
    """The features are all the streams, and each stream is joined with the embedding."""
    hidden_size = block.config.hidden_size
    if features.width != stream_count(block) * hidden_size:
        problem = "differs from that of the model that this drafter serves"
        raise block.metadata.error("hyper_connection.count", problem)
    embedding = norm(block, "nextn.enorm", embedding)
    features = _stream_norm(block, "nextn.hnorm", features)

    def join(first: int) -> Op:
        both = Concat(embedding, Slice(features, first, hidden_size))
        return linear(block, "nextn.eh_proj", both, hidden_size)

    x = reduce(Concat, map(join, range(0, features.width, hidden_size)))
    block.mark_input(x)
    x = gather_logits_rows(_run_layer(block, x, scaled_rotations(model)))
    return x, _merge_streams(block, "nextn.hc_head", x)


def recipe(architecture: str, config: Metadata) -> Recipe:
    require(config, "indexer_kv_heads", 1)
    output_gate = config.text("output_gate_type", "silu")
    if output_gate not in ("sigmoid", "silu", "swish"):
        raise config.error("output_gate_type", f"is {output_gate[:40]!r}, which this family lacks")
    recipe = qwen35.moe_recipe(architecture, config)
    recipe.named_like = "qwen35moe"
    metadata = recipe.metadata
    indexer_heads = config.integer("indexer_n_heads")
    indexer_head_size = config.integer("indexer_head_dim")
    ratio = config.integer("indexer_compress_ratio")
    metadata |= {
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "ssm.output_gate": "sigmoid" if output_gate == "sigmoid" else "silu",
        "hyper_connection.count": config.integer("hc_count", 4),
        "hyper_connection.low_rank": config.integer("hc_lowrank", 320),
        "attention.indexer.head_count": indexer_heads,
        "attention.indexer.key_length": indexer_head_size,
        "attention.indexer.top_k": config.integer("indexer_budget"),
        "attention.compress_ratios": [
            0 if recurrent else ratio for recurrent in metadata["attention.recurrent_layers"]
        ],
    }
    mtp_block = f"blk.{metadata['block_count']}.nextn."
    recipe.renames |= {
        r"^(model\.)?mtp\.fc_embedding\..*": f"{mtp_block}eh_proj.weight#0",
        r"^(model\.)?mtp\.fc_hidden\..*": f"{mtp_block}eh_proj.weight#1",
        r"^(model\.)?mtp\.hyper_connection_mixer\.": f"{mtp_block}hc_head_",
        r".*hyper_connection_mixer\.": "=output_hc_",
        rf"{LAYER}attn_hyper_connection\.": r"blk.\1.hc_attn_",
        rf"{LAYER}mlp_hyper_connection\.": r"blk.\1.hc_ffn_",
        r"_(hc_(?=norm)|input_mix_weight_|block_(?=inject))(norm|down|up|inject)(_weight)?": r"_\2",
        rf"{LAYER}self_attn\.indexer\.([qk])_layernorm": r"blk.\1.indexer.\2_norm",
        rf"{LAYER}self_attn\.indexer\.index_qk_proj": r"blk.\1.indexer.qk_proj",
        r".*ngram_embedding\.shard_(\d+)\.weight": r"=per_layer_token_embd.weight#\1",
        r".*ngram_embedding\.weight": "=per_layer_token_embd.weight",
        rf"{LAYER}ple\.(\w+?)(_proj)?\.weight": r"blk.\1.ple_\2.weight",
    }
    recipe.joins = {"per_layer_token_embd.weight": 0, "eh_proj.weight": 1}
    query_rows = indexer_heads * indexer_head_size
    recipe.splits["qk_proj.weight"] = {
        "q_proj.weight": lambda x: x[:query_rows],
        "k_proj.weight": lambda x: x[query_rows:],
    }
    recipe.transforms["ple_conv1d.weight"] = lambda x: x[:, 0]
    for name in ("key", "query", "conv"):
        recipe.transforms[f"ple_norm_{name}.weight"] = recipe.transforms["norm.weight"]
    if ngram_layers := config.items("ple_layer_ids", int, []):
        _add_ngrams(recipe, config, ngram_layers)
    return recipe


def _add_ngrams(recipe: Recipe, config: Metadata, layer_numbers: list[int]) -> None:
    """`layer_numbers` count from 1."""
    if len(set(layer_numbers)) > 1:
        raise config.error("ple_layer_ids", "lists several layers, but GGUF has one table")
    length = config.integer("ngram_size", 3, least=2)
    heads = config.integer("heads_per_ngram", 8)
    end_tokens = config.get("eos_token_id")
    if isinstance(end_tokens, list):
        config = config.with_values({"eos_token_id": next(iter(end_tokens), None)})
    width = config.integer("ple_embed_dim", config.integer("hidden_size"))
    recipe.metadata |= {
        "ple.layers": [layer_numbers[0] - 1],
        "ple.ngram_size": length,
        "ple.heads_per_ngram": heads,
        "ple.conv_kernel": config.integer("ple_conv_kernel_size", 4),
        "ple.eos_token_id": config.integer("eos_token_id", least=0),
        "embedding_length_per_layer_input": width // ((length - 1) * heads),
    }
    recipe.constants = {
        ".layer_multipliers": "ple.layer_multipliers",
        ".ngram_heads_offsets": "ple.head_offsets",
        ".ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    }


_DEFAULTS = {
    **qwen35.MOE_DEFAULTS,
    "partial_rotary_factor": 1.0,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}
_CONFIG_KEYS = qwen35.CONFIG_KEYS | KnownKeys(
    harmless=(
        # The checkpoint stores the hash constants that follow from these.
        "make_ngram_vocab_size_divisible_by",
        "ngram_vocab_size_base",
        "number_of_conv_states",
        "seed",
        "split_ngram_parts",
        # These are read when a layer takes in n-grams.
        "heads_per_ngram",
        "ngram_size",
        "ple_conv_kernel_size",
        "ple_embed_dim",
    )
)
# A file that holds only the MTP block has the keys of the model's other layers too.
_GGUF_KEYS = KnownKeys(
    harmless=(
        "ple.conv_kernel",
        "ple.eos_token_id",
        "ple.head_offsets",
        "ple.head_vocab_sizes",
        "ple.heads_per_ngram",
        "ple.image_token_id",
        "ple.layer_multipliers",
        "ple.layers",
        "ple.ngram_size",
        "ssm.output_gate",
    )
)

QWEN4EXP = Family(
    architecture="qwen4exp",
    forward=forward,
    checkpoints={"qwen4_exp_text": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS)},
    keys=_GGUF_KEYS,
    mtp=MtpBlock(_mtp_forward, reads_normed_features=False),
    longest_answer=LONGEST_ANSWER,
    checkpoint_keys=lambda keys: {"indexer_compress_ratio": _USUAL_COMPRESS_RATIO},
)
