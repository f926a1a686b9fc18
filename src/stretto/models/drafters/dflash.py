"""DFlash: a block of mask tokens attends to keys and values made from the target's features.

The block is the rows of a span whose logits are needed. The rows before them only bring features.
"""

import math

from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.graph.attention import Attention, Rope, Rotations
from stretto.graph.experts import ExpertPruning
from stretto.graph.ops import GatherRows, Input, Op, Overlay, Sample
from stretto.graph.program import Graph
from stretto.graph.step import MAX_TREE_ROWS, AttentionMask
from stretto.models import architecture, read_config
from stretto.models.config import Config
from stretto.models.conversion.config_keys import check_config_keys
from stretto.models.conversion.recipe import CheckpointType, Recipe
from stretto.models.conversion.steps import add_sliding_window, base_recipe
from stretto.models.drafters.network import Kind, Network, mismatch
from stretto.models.families.qwen import QWEN3_DEFAULTS
from stretto.models.known_keys import GGUF_KEYS, KnownKeys, check_gguf_keys
from stretto.models.layers import (
    embed,
    feed_forward,
    kv_cache,
    linear,
    norm,
    norm_and_rope,
    output_layer,
    softcap,
)
from stretto.models.module import Layer, Model
from stretto.models.rope import scaled_rotations
from stretto.models.weights import Weights

ARCHITECTURE = "dflash"
_DEFAULT_BLOCK_SIZE = 16
_DEFAULT_CONTEXT = 2**20  # Lucebox's files may state none.

# Lucebox's files have their own keys under "dflash.", and llama.cpp's have the others.
_GGUF_KEYS = GGUF_KEYS | KnownKeys(
    aliases={
        "dflash.block_size": "block_size",
        "dflash.logit_softcap": "final_logit_softcapping",
    },
    harmless=(  # The tensors show these.
        "dflash.feat_dim_per_capture",
        "dflash.n_target_features",
        "dflash.target_hidden",
        "target_hidden_size",
    ),
    neutral={
        "has_confidence_head": (False,),
        "hidden_activation": ("silu",),
        "sample_from_anchor": (False,),
    },
)


def network(target: ModelFile, file: ModelFile, window: int) -> Network:
    """`window` is `--draft-swa`: a sliding window for all layers but the last."""
    name = file.metadata.text("general.architecture")
    metadata = _GGUF_KEYS.respelled(file.metadata.under(name))
    is_causal = metadata.get("attention.causal")
    trained_context = metadata.integer("context_length", _DEFAULT_CONTEXT)
    metadata = metadata.with_values({"attention.causal": True, "context_length": trained_context})
    stated_window = metadata.integer("dflash.sliding_window", 0, least=0)
    target_model = Model(read_config(target, 1), Weights(target))
    width = metadata.integer("embedding_length")
    if width != target_model.config.hidden_size:
        raise mismatch(target, file, "a width of", width, target_model.config.hidden_size)
    if "fc.weight" in file.tensors:
        projection, projection_norm = "fc", "enc.output_norm"
    else:
        projection, projection_norm = "dflash.fc", "dflash.hidden_norm"
    tap_count = Weights(file).tensor(f"{projection}.weight", width, None).columns // width
    taps = _taps(target, file, metadata, tap_count)
    mask_token = _mask_token(target, file, metadata, target_model.vocabulary)

    def build(target_graph: Graph, context: int) -> Graph:
        model = Model(Config.read(metadata, context, ExpertPruning()), Weights(file))
        features = Input(len(taps) * width)
        given_width = target_graph.outputs["features"].width
        if given_width != features.width:
            raise mismatch(target, file, "features of the width", features.width, given_width)
        projected = norm(model, projection_norm, linear(model, projection, features, width))
        usual_scale = math.sqrt(width) if architecture(target).startswith("gemma") else 1
        embedding = embed(model if "token_embd.weight" in model.weights else target_model)
        x: Op = GatherRows(embedding * metadata.number("embedding_scale", usual_scale))
        rotations = scaled_rotations(model)
        windows = model.config.sliding_windows()
        if window or stated_window:
            windows = [window or stated_window] * (len(windows) - 1) + [None]
        for layer, layer_window in zip(model.layers(), windows, strict=True):
            # Unless the file says otherwise, only layers with a window are causal.
            causal = layer_window is not None if is_causal is None else is_causal
            mask = AttentionMask.STAIR if causal else AttentionMask.BLOCK
            layer.mark_input(x)
            y = norm(layer, "attn_norm", x)
            x += _attention(layer, y, projected, rotations, layer_window, mask)
            x += feed_forward(layer, norm(layer, "ffn_norm", x))
        model.mark_final_state(x)
        x = norm(model, "output_norm", x)
        if "output.weight" in model.weights:
            logits = linear(model, "output", x, target_model.vocabulary)
        else:
            logits = output_layer(target_model, x)
        logits = softcap(model, logits * metadata.number("logit_scale", 1))
        model.weights.check_all_used()
        check_gguf_keys(metadata, _GGUF_KEYS)
        return Graph({"logits": logits, "sample": Sample(logits)}, {"features": features})

    block_size = min(metadata.integer("block_size", _DEFAULT_BLOCK_SIZE, least=2), MAX_TREE_ROWS)
    return Network(Kind.BLOCK, file, build, tuple(taps), block_size, mask_token)


def _taps(target: ModelFile, file: ModelFile, metadata: Metadata, count: int) -> list[int]:
    """The target's layers whose inputs are the features. Without a list they are spread evenly."""
    layers = read_config(target, 1).layers
    if count > 1:
        spread = [round(1 + tap * (layers - 4) / (count - 1)) for tap in range(count)]
    else:
        spread = [layers // 2]
    layers_before = metadata.items("dflash.target_layer_ids", int, spread)
    taps = metadata.items("target_layers", int, [layer + 1 for layer in layers_before])

    # In Lucebox's files this counts either the target's layers or the taps.
    ambiguous = metadata.integer("dflash.n_target_layers", 0)
    stated = metadata.integer("target_block_count", 0 if ambiguous == count else ambiguous)
    if stated not in (0, layers):
        raise mismatch(target, file, "a target layer count of", stated, layers)
    if not taps or not 0 <= min(taps) <= max(taps) <= layers:
        least = f"at least {max(taps, default=0)}"
        raise mismatch(target, file, "a target layer count of", least, layers)
    return taps


def _mask_token(target: ModelFile, file: ModelFile, metadata: Metadata, vocabulary: int) -> int:
    token = file.metadata.integer("tokenizer.ggml.mask_token_id", -1, least=0)
    token = metadata.integer("dflash.mask_token_id", token, least=0)
    if not 0 <= token < vocabulary or metadata.integer("vocab_size", vocabulary) != vocabulary:
        size = max(metadata.integer("vocab_size", 0), token + 1) if token >= 0 else "no mask"
        raise mismatch(target, file, "another vocabulary, of", size, vocabulary)
    return token


def _attention(
    layer: Layer, x: Op, features: Op, rotations: Rotations, window: int | None, mask: AttentionMask
) -> Op:
    """The block's queries attend to keys from the features and from the block itself."""
    config = layer.config
    size = config.key_size
    all_rows = Overlay(features, x)
    q = linear(layer, "attn_q", x, config.heads * size)
    k = linear(layer, "attn_k", all_rows, config.kv_heads * size)
    v = linear(layer, "attn_v", all_rows, config.kv_heads * config.value_size)
    q = Rope(norm(layer, "attn_q_norm", q, size), GatherRows(rotations), size, interleaved=False)
    k = norm_and_rope(layer, "attn_k_norm", k, rotations, size)
    # The cache's window counts the block's first row too.
    cache = kv_cache(layer, k, v, window + 1 if window else None)
    y = Attention(q, cache, size**-0.5, mask=mask)
    return linear(layer, "attn_output", y, config.hidden_size)


def _recipe(architecture: str, config: Metadata) -> Recipe:
    own = config.mapping("dflash_config")
    # Checkpoints have these keys in `dflash_config`, or beside it.
    either = config.with_values(own.values)
    own.read_keys.update(("block_size", "target_layer_ids", *_SCALES))
    recipe = base_recipe(architecture, config)
    recipe.is_drafter = True
    recipe.named_like = "qwen3"
    all_windowed = own.flag("use_swa", False)
    if config.flag("use_sliding_window", True) or all_windowed:
        window = {"sliding_window": own.get("swa_window_size") or config.get("sliding_window")}
        kinds = {"layer_types": None} if all_windowed else {}
        add_sliding_window(recipe, config.with_values(window | kinds), lambda layer: all_windowed)
    recipe.metadata |= {
        "block_size": either.integer("block_size", _DEFAULT_BLOCK_SIZE),
        "dflash.mask_token_id": own.integer("mask_token_id", least=0),
        "target_layers": [layer + 1 for layer in either.items("target_layer_ids", int, [])],
    }
    for name, key in _SCALES.items():
        if scale := either.number(name, 0, least=0):
            recipe.metadata[key] = scale
    for name, key in (("num_target_layers", "target_block_count"), ("vocab_size", "vocab_size")):
        if name in config:
            recipe.metadata[key] = config.integer(name)
    if "is_causal" in config or "causal" in own:
        recipe.metadata["attention.causal"] = config.flag("is_causal", own.flag("causal", True))
    recipe.ignored_keys += check_config_keys(
        own, KnownKeys(neutral={"attention_value_scale": (1,)})
    )
    recipe.renames = {
        r"^(model\.)?fc\.": "=fc.",
        r"^(model\.)?hidden_norm": "=enc.output_norm",
        r"^(layers|norm|embed_tokens)": r"model.\1",
    }
    return recipe


_SCALES = {
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
CHECKPOINT = CheckpointType(
    _recipe, QWEN3_DEFAULTS, KnownKeys(harmless=("sliding_window", "layer_types"))
)
