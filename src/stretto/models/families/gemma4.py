"""Gemma 4: Gemma 3 with wider heads in its global layers.

Depending on its size, it also has experts beside the dense MLP, an embedding for each layer, and
last layers that read an earlier layer's KV cache.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.graph.attention import Attention, KeyValues, Rotations
from stretto.graph.ops import Elementwise, Embed, Norm, Op, Slice
from stretto.graph.step import AttentionMask
from stretto.models.config import MAX_HEAD_SIZE
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import LAYER, add_experts, add_sliding_window
from stretto.models.families.gemma3 import WINDOW_PERIOD, gemma_recipe
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import (
    embed,
    feed_forward,
    kv_cache,
    linear,
    logits,
    norm,
    norm_and_rope,
    project_qkv,
    softcap,
    unweighted_norm,
)
from stretto.models.mixture import experts, has_experts, route
from stretto.models.module import Layer, Model
from stretto.models.rope import scaled_rotations, unscaled_window_rotations, window_rotary_size

SHARED_KV_LAYERS = "attention.shared_kv_layers"


@dataclass(frozen=True)
class SharedCaches:
    """Attention in which only the first layers have KV caches. The others read the last ones."""

    owners: int  # how many layers have a cache
    last: dict[bool, KeyValues]  # the last cache with a sliding window, under True, and without

    def attend(self, layer: Layer, x: Op, rotations: Rotations, window: int | None) -> Op:
        """The layer's attention, with its projections. Layers must come in order."""
        heads = layer.config.heads
        head_size = layer.config.key_size
        is_windowed = window is not None
        if layer.index < self.owners:
            q, self.last[is_windowed] = _queries_and_cache(layer, x, rotations, window)
        else:
            q = linear(layer, "attn_q", x, heads * head_size)
            layer.weights.skip("attn_k.", "attn_v.", "attn_k_norm.")  # Some files carry them.
        cache = self.last.get(is_windowed)
        if cache is None or cache.key_size != head_size or heads % cache.heads:
            problem = f"leaves layer {layer.index} no KV cache to read"
            raise layer.metadata.error(SHARED_KV_LAYERS, problem)
        q = norm_and_rope(layer, "attn_q_norm", q, rotations, head_size)
        # A drafter has no caches of its own, so its rows see only earlier positions.
        mask = AttentionMask.CAUSAL if self.owners else AttentionMask.PAST
        y = Attention(q, cache, 1.0, mask=mask)
        return linear(layer, "attn_output", y, layer.config.hidden_size)


def forward(model: Model) -> Op:
    layers = model.config.layers
    shared = model.metadata.integer(SHARED_KV_LAYERS, 0, least=0, most=layers - 1)
    x = embed(model) * math.sqrt(model.config.hidden_size)
    x = run_layers(model, x, {}, cache_owners=layers - shared)
    return softcap(model, logits(model, x))


def run_layers(model: Model, x: Op, caches: dict[bool, KeyValues], cache_owners: int) -> Op:
    """All layers. The last two arguments are those of `SharedCaches`."""
    config = model.config
    window_head_size = model.metadata.integer(
        "attention.key_length_swa", config.key_size, most=MAX_HEAD_SIZE
    )
    window_rotations = unscaled_window_rotations(model, window_rotary_size(model, window_head_size))
    full_rotations = scaled_rotations(model)
    shared = SharedCaches(cache_owners, caches)
    layer_embeddings = per_layer_embeddings(model, x)
    for layer, window in zip(model.layers(), config.sliding_windows(WINDOW_PERIOD), strict=True):
        is_windowed = window is not None
        rotations = window_rotations if is_windowed else full_rotations
        if is_windowed:
            sizes = replace(layer.config, key_size=window_head_size, value_size=window_head_size)
            layer = replace(layer, config=sizes)

        layer.mark_input(x)
        y = shared.attend(layer, norm(layer, "attn_norm", x), rotations, window)
        x += norm(layer, "post_attention_norm", y)
        x += norm(layer, "post_ffw_norm", _feed_forward(layer, x))
        if layer_embeddings:
            x += gated_layer_embedding(layer, x, layer_embeddings)
        output_scale = layer.weights.vector("layer_output_scale.weight", 1, otherwise=1.0)
        x *= np.repeat(output_scale, config.hidden_size)
    return x


def _queries_and_cache(
    layer: Layer, x: Op, rotations: Rotations, window: int | None
) -> tuple[Op, KeyValues]:
    config = layer.config
    if "attn_k.weight" in layer.weights and "attn_v.weight" not in layer.weights:
        q = linear(layer, "attn_q", x, config.heads * config.key_size)
        k = v = linear(layer, "attn_k", x, config.kv_heads * config.key_size)
    else:
        q, k, v = project_qkv(layer, x)
    k = norm_and_rope(layer, "attn_k_norm", k, rotations, config.key_size)
    v = unweighted_norm(layer, v, v.width // config.kv_heads)
    return q, kv_cache(layer, k, v, window)


def _feed_forward(layer: Layer, x: Op) -> Op:
    """The dense MLP, and the experts beside it if the layer has any."""
    dense = feed_forward(layer, norm(layer, "ffn_norm", x), "geglu")
    if not has_experts(layer):
        return dense
    router_weight = layer.weights.vector("ffn_gate_inp.scale", x.width)
    router_weight = router_weight / np.float32(math.sqrt(x.width))
    y = norm(layer, "pre_ffw_norm_2", x)
    chosen = route(layer, Norm(x, router_weight, layer.config.norm_epsilon))
    sparse = experts(layer, y, chosen, "geglu")
    return norm(layer, "post_ffw_norm_1", dense) + norm(layer, "post_ffw_norm_2", sparse)


def per_layer_embeddings(model: Model, x: Op) -> Op | None:
    """The embeddings of all layers side by side, if the model has them."""
    size = model.metadata.integer("embedding_length_per_layer_input", 0, least=0)
    if not size:
        return None
    width = model.config.layers * size
    table = model.weights.tensor("per_layer_token_embd.weight", model.vocabulary, width)
    projected = linear(model, "per_layer_model_proj", x, width) * model.config.hidden_size**-0.5
    projected = norm(model, "per_layer_proj_norm", projected, size)
    return (projected + Embed(table) * math.sqrt(size)) * math.sqrt(0.5)


def gated_layer_embedding(layer: Layer, x: Op, layer_embeddings: Op) -> Op:
    """The layer's own embedding, gated by `x` and projected to the hidden size."""
    size = layer_embeddings.width // layer.config.layers
    gate = linear(layer, "inp_gate", x, size)
    y = Elementwise("geglu", gate, Slice(layer_embeddings, layer.index * size, size))
    return norm(layer, "post_norm", linear(layer, "proj", y, layer.config.hidden_size))


def recipe(architecture: str, config: Metadata) -> Recipe:
    window_head_size = config.integer("head_dim")
    window_kv_heads = config.integer("num_key_value_heads")
    full_head_size, full_kv_heads = _global_layer_sizes(config)
    recipe = gemma_recipe(architecture, config.with_values({"head_dim": full_head_size}))
    metadata = recipe.metadata
    layers = metadata["block_count"]
    add_sliding_window(recipe, config, lambda layer: (layer + 1) % WINDOW_PERIOD != 0)
    pattern = metadata.setdefault("attention.sliding_window_pattern", [False] * layers)
    pattern[-1] = False  # transformers gives the last layer full attention in any case.
    shared = config.integer("num_kv_shared_layers", 0, least=0, most=layers)
    size = metadata["feed_forward_length"]
    shared_size = 2 * size if config.flag("use_double_wide_mlp", False) else size
    metadata |= {
        "feed_forward_length": [size] * (layers - shared) + [shared_size] * shared,
        "attention.head_count_kv": [
            window_kv_heads if is_windowed else full_kv_heads for is_windowed in pattern
        ],
        "attention.key_length_swa": window_head_size,
        "attention.value_length_swa": window_head_size,
        SHARED_KV_LAYERS: shared,
        "rope.dimension_count_swa": window_head_size,
        "embedding_length_per_layer_input": config.integer(
            "hidden_size_per_layer_input", 0, least=0
        ),
    }
    recipe.renames = {
        r"\.layer_scalar$": ".layer_scalar.weight",
        rf"{LAYER}router\.scale": r"blk.\1.ffn_gate_inp.scale",
        rf"{LAYER}router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
    }
    if config.flag("enable_moe_block", False):
        add_experts(recipe, config, "top_k_experts")
    return recipe


def _global_layer_sizes(config: Metadata) -> tuple[int, int]:
    """The head size and the number of KV heads in layers with full attention."""
    kv_heads = config.integer("num_key_value_heads")
    if "per_layer_config" not in config:
        if config.flag("attention_k_eq_v", False):
            kv_heads = config.integer("num_global_key_value_heads", kv_heads)
        return config.integer("global_head_dim", 512), kv_heads
    # Newer configs list each global layer's own sizes.
    listed = config.mapping("per_layer_config")
    own = listed.mapping(next(iter(listed.values), ""))
    head_size = own.integer("head_dim", config.integer("head_dim"))
    kv_heads = own.integer("num_key_value_heads", kv_heads)
    if own.unread() or any(other != own.values for other in listed.values.values()):
        problem = "may only give all global layers one head size and one number of KV heads"
        raise config.error("per_layer_config", problem)
    return head_size, kv_heads


_DEFAULTS = {
    **default_sizes(layers=30, hidden=2304, intermediate=9216, heads=8, context=131_072),
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        }
    },
}
_UNIFIED_DEFAULTS = {
    **_DEFAULTS,
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_CONFIG_KEYS = KnownKeys(
    aliases={"expert_intermediate_size": "moe_intermediate_size"},
    harmless=(  # The tensors show these, or another key switches them off.
        "attention_k_eq_v",
        "global_head_dim",
        "moe_intermediate_size",
        "num_experts",
        "num_global_key_value_heads",
        "top_k_experts",
        "vocab_size_per_layer_input",
    ),
    neutral={"use_bidirectional_attention": (False, "vision")},
)

GEMMA4 = Family(
    architecture="gemma4",
    forward=forward,
    checkpoints={
        "gemma4_text": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS),
        "gemma4_unified_text": CheckpointType(recipe, _UNIFIED_DEFAULTS, _CONFIG_KEYS),
    },
    longest_answer=16_384,
)
