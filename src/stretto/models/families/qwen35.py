"""Qwen3.5 and Qwen3-Next: three gated delta nets to each layer of gated attention."""

from functools import partial

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.graph.attention import Attention, Rotations
from stretto.graph.ops import Elementwise, Op, Slice
from stretto.models.conversion.recipe import (
    CheckpointType,
    Recipe,
    Transform,
    Values,
    default_sizes,
)
from stretto.models.conversion.rope import rope_parameters
from stretto.models.conversion.steps import LAYER, add_experts, base_recipe, layer_types
from stretto.models.families.qwen import LONGEST_ANSWER
from stretto.models.family import Family, MtpBlock
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import embed, kv_cache, linear, logits, norm, norm_and_rope, project_qkv
from stretto.models.mixture import dense_or_experts
from stretto.models.module import Layer, Model
from stretto.models.mtp import mtp_input, mtp_output
from stretto.models.recurrent import gated_delta_net, is_recurrent
from stretto.models.rope import scaled_rotations


def forward(model: Model, *, is_tiled: bool = True) -> Op:
    """`is_tiled` is the order of the delta net's heads. Qwen3-Next keeps that of its checkpoint."""
    x = embed(model)
    rotations = scaled_rotations(model)  # For text, M-RoPE is plain RoPE.
    for layer in model.layers():
        layer.mark_input(x)
        x = _run_layer(layer, x, rotations, is_tiled)
    return logits(model, x)


def _run_layer(layer: Layer, x: Op, rotations: Rotations, is_tiled: bool = True) -> Op:
    y = norm(layer, "attn_norm", x)
    if is_recurrent(layer):
        x += gated_delta_net(layer, y, is_tiled=is_tiled)
    else:
        x += _gated_attention(layer, y, rotations)
    return x + dense_or_experts(layer, norm(layer, "post_attention_norm", x))


def project_gated_qkv(layer: Layer, x: Op, rotations: Rotations) -> tuple[Op, Op, Op, Op]:
    """Queries, keys, values, and the gate of attention's result, which lies beside each query."""
    config = layer.config
    size = config.key_size
    if config.value_size != size:
        raise layer.metadata.error("attention.value_length", "differs from the length of a key")
    queries_and_gates, k, v = project_qkv(layer, x, query_size=2 * size)
    q: Op = Slice(queries_and_gates, 0, size, config.heads)
    gate = Slice(queries_and_gates, size, size, config.heads)
    q = norm_and_rope(layer, "attn_q_norm", q, rotations, size)
    k = norm_and_rope(layer, "attn_k_norm", k, rotations, size)
    return q, k, v, gate


def _gated_attention(layer: Layer, x: Op, rotations: Rotations) -> Op:
    q, k, v, gate = project_gated_qkv(layer, x, rotations)
    y = Attention(q, kv_cache(layer, k, v), layer.config.key_size**-0.5)
    return linear(layer, "attn_output", y * Elementwise("sigmoid", gate), layer.config.hidden_size)


def _mtp_forward(block: Layer, model: Model, embedding: Op, features: Op) -> tuple[Op, Op]:
    x = _run_layer(block, mtp_input(block, embedding, features), scaled_rotations(model))
    return mtp_output(block, model, x)


def _delta_net_recipe(architecture: str, config: Metadata) -> Recipe:
    """What Qwen3.5 and Qwen3-Next have in common. Heads stay in the checkpoint's order."""
    recipe = base_recipe(architecture, config)
    layers = recipe.metadata["block_count"]
    key_heads = config.integer("linear_num_key_heads")
    heads = config.integer("linear_num_value_heads")
    key_size = config.integer("linear_key_head_dim")
    value_size = config.integer("linear_value_head_dim")
    if heads % key_heads:
        raise config.error("linear_num_key_heads", f"does not divide the {heads} value heads")
    period = config.integer("full_attention_interval", 4)
    kinds = layer_types(config, layers, ("linear_attention", "full_attention", "indexed_attention"))
    recurrent = [kind == "linear_attention" for kind in kinds]
    recurrent = recurrent or [(layer + 1) % period != 0 for layer in range(layers)]
    recipe.metadata |= {
        "ssm.conv_kernel": config.integer("linear_conv_kernel_dim"),
        "ssm.state_size": key_size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * value_size,
        "full_attention_interval": period,
        "attention.recurrent_layers": recurrent,
    }
    mtp = r"^(model\.)?mtp\."
    recipe.renames = {
        r"\.dt_bias$": ".dt_proj.bias",
        rf"{mtp}layers\.0": f"model.layers.{layers}",
        rf"{mtp}fc\.": f"blk.{layers}.nextn.eh_proj.",
        rf"{mtp}pre_fc_norm_embedding\.": f"blk.{layers}.nextn.enorm.",
        rf"{mtp}pre_fc_norm_hidden\.": f"blk.{layers}.nextn.hnorm.",
        rf"{mtp}norm\.": f"blk.{layers}.nextn.shared_head_norm.",
    }
    recipe.transforms = {
        "ssm_conv1d.weight": lambda x: x[:, 0],
        "ssm_a": lambda logarithms: -np.exp(logarithms),
        # A checkpoint's norms add 1 to their weights, except that of the delta net.
        "ssm_norm.weight": lambda x: x,
        "norm.weight": lambda x: x + 1,
    }
    return recipe


def dense_recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = _delta_net_recipe(architecture, config)
    sections = rope_parameters(config).items("mrope_section", int, [11, 11, 10])
    recipe.metadata["rope.dimension_sections"] = [*sections[:3], 0]
    key_heads = config.integer("linear_num_key_heads")
    heads = config.integer("linear_num_value_heads")
    value_size = config.integer("linear_value_head_dim")

    def tiled(rows_per_head: int, rows_before: int = 0) -> Transform:
        """GGUF's value heads take the key heads in turn; a checkpoint's come group by group."""
        rows = np.arange(heads * rows_per_head).reshape(key_heads, -1, rows_per_head)
        order = np.r_[:rows_before, rows_before + rows.swapaxes(0, 1).reshape(-1)]
        return lambda x: x[order]

    query_and_key_rows = 2 * key_heads * config.integer("linear_key_head_dim")
    recipe.transforms |= {
        "attn_qkv.weight": tiled(value_size, query_and_key_rows),
        "ssm_conv1d.weight": lambda x: tiled(value_size, query_and_key_rows)(x[:, 0]),
        "attn_gate.weight": tiled(value_size),
        "ssm_alpha.weight": tiled(1),
        "ssm_beta.weight": tiled(1),
        "ssm_dt.bias": tiled(1),
        "ssm_a": lambda logarithms: tiled(1)(-np.exp(logarithms)),
        "ssm_out.weight": lambda x: tiled(value_size)(x.T).T,
    }
    return recipe


def moe_recipe(architecture: str, config: Metadata) -> Recipe:
    shared_size = config.integer("shared_expert_intermediate_size")
    dense_size = config.integer("intermediate_size", shared_size)
    recipe = dense_recipe(architecture, config.with_values({"intermediate_size": dense_size}))
    add_experts(recipe, config)
    recipe.metadata["expert_shared_feed_forward_length"] = shared_size
    return recipe


def _next_recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = _delta_net_recipe(architecture, config)
    add_experts(recipe, config)
    # No published model has a layer without experts, so the gguf package lacks these names.
    recipe.renames[rf"{LAYER}mlp\.(gate|up|down)_proj"] = r"blk.\1.ffn_\2"
    recipe.metadata |= {
        "expert_shared_feed_forward_length": config.integer("shared_expert_intermediate_size"),
        "expert_weights_norm": config.flag("norm_topk_prob", True),
    }
    groups = recipe.metadata["ssm.group_count"]
    key_size = recipe.metadata["ssm.state_size"]
    values_per_group = recipe.metadata["ssm.inner_size"] // groups
    part_ends = np.cumsum([key_size, key_size, values_per_group])

    def parts(matrix: Values) -> list[Values]:
        """The rows of queries, keys, values and the gate, which lie together group by group."""
        columns = matrix.shape[1]
        by_group = matrix.reshape(groups, -1, columns)
        return [part.reshape(-1, columns) for part in np.split(by_group, part_ends, axis=1)]

    recipe.splits["ssm_in.weight"] = {
        "attn_qkv.weight": lambda x: np.concatenate(parts(x)[:3]),
        "attn_gate.weight": lambda x: parts(x)[3],
    }
    return recipe


_SHARED_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_DENSE_DEFAULTS = {
    **default_sizes(layers=32, hidden=4096, intermediate=12288, heads=16, context=32_768),
    **_SHARED_DEFAULTS,
    "num_key_value_heads": 4,
}
MOE_DEFAULTS = {
    **default_sizes(layers=40, hidden=2048, intermediate=None, heads=16, context=32_768),
    **_SHARED_DEFAULTS,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
_NEXT_DEFAULTS = {
    **MOE_DEFAULTS,
    **default_sizes(layers=48, hidden=2048, intermediate=5632, heads=16, context=32_768),
    "num_experts": 512,
    "num_experts_per_tok": 10,
}
CONFIG_KEYS = KnownKeys(
    neutral={"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")}
)

QWEN35 = Family(
    architecture="qwen35",
    forward=forward,
    checkpoints={"qwen3_5_text": CheckpointType(dense_recipe, _DENSE_DEFAULTS, CONFIG_KEYS)},
    mtp=MtpBlock(_mtp_forward),
    longest_answer=LONGEST_ANSWER,
)
QWEN35_MOE = Family(
    architecture="qwen35moe",
    forward=forward,
    checkpoints={"qwen3_5_moe_text": CheckpointType(moe_recipe, MOE_DEFAULTS, CONFIG_KEYS)},
    mtp=MtpBlock(_mtp_forward),
    longest_answer=LONGEST_ANSWER,
)
QWEN3_NEXT = Family(
    architecture="qwen3next",
    forward=partial(forward, is_tiled=False),
    checkpoints={"qwen3_next": CheckpointType(_next_recipe, _NEXT_DEFAULTS, CONFIG_KEYS)},
    keys=KnownKeys(neutral={"ssm.v_head_reordered": (False,)}),
    mtp=MtpBlock(_mtp_forward),
    longest_answer=LONGEST_ANSWER,
)
