"""Nemotron-H: each layer is only one of Mamba-2, attention without RoPE, and a squared-ReLU MLP."""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Norm, Op
from stretto.graph.program import gather_logits_rows
from stretto.models.conversion.mamba import add_mamba2
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.rope import rope_parameters
from stretto.models.conversion.steps import add_experts, interleaved_recipe, require
from stretto.models.family import Family, MtpBlock
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import attention, embed, feed_forward, linear, logits, norm
from stretto.models.mixture import Gating, experts, has_experts, route
from stretto.models.module import Layer, Model
from stretto.models.mtp import mtp_input
from stretto.models.recurrent import is_recurrent, mamba2

# Files with this key have llama.cpp's order of rows in queries and keys. Others may not.
_ORDER_MARK = "rope.scaling.finetuned"


def forward(model: Model) -> Op:
    x = embed(model)
    for layer in model.layers():
        layer.mark_input(x)
        y = norm(layer, "attn_norm", x)
        if is_recurrent(layer):
            x += mamba2(layer, y)
        elif "attn_output.weight" in layer.weights:
            x += attention(layer, y, rotations=None)
        elif has_experts(layer):
            x += _mixture(layer, y)
        else:
            x += feed_forward(layer, y, "relu2")
    return logits(model, x)


def _mixture(layer: Layer, x: Op) -> Op:
    """The experts, which may work in a narrower latent space, and the shared expert."""
    chosen = route(layer, x, gating=Gating.SIGMOID, normalises=False)
    if "ffn_latent_down.weight" in layer.weights:
        latent = linear(layer, "ffn_latent_down", x, layer.metadata.integer("moe_latent_size"))
        y = linear(layer, "ffn_latent_up", experts(layer, latent, chosen, "relu2"), x.width)
    else:
        y = experts(layer, x, chosen, "relu2")
    return y + feed_forward(layer, x, "relu2", "_shexp")


def _mtp_forward(block: Layer, model: Model, embedding: Op, features: Op) -> tuple[Op, Op]:
    x = mtp_input(block, embedding, features)
    x += attention(block, norm(block, "attn_norm", x), rotations=None)
    x += _mixture(block, norm(block, "post_attention_norm", x))
    weight = block.weights.vector("nextn.shared_head_norm.weight", x.width)
    x = gather_logits_rows(Norm(x, weight, block.config.norm_epsilon, is_centred=True))
    return x, x


# The letters of `hybrid_override_pattern`, and the names that newer configs list instead.
_MAMBA, _ATTENTION, _EXPERTS, _MLP = "M*E-"
_LETTERS = {
    "mamba": _MAMBA,
    "linear_attention": _MAMBA,
    "attention": _ATTENTION,
    "full_attention": _ATTENTION,
    "moe": _EXPERTS,
    "mlp": _MLP,
}


def _layer_letters(config: Metadata) -> list[str]:
    names = config.items("layers_block_type", str, [])
    older = config.text("hybrid_override_pattern")
    letters = [_LETTERS.get(name, name) for name in names] or list(older)
    for letter in letters:
        if letter not in _LETTERS.values():
            key = "layers_block_type" if names else "hybrid_override_pattern"
            raise config.error(key, f"has {letter[:40]!r}, which this family lacks")
    return letters


def recipe(architecture: str, config: Metadata) -> Recipe:
    """One `model_type` has both architectures: a checkpoint with experts gets the second."""
    require(config, "mlp_hidden_act", "relu2")
    require(config, "mamba_hidden_act", "silu")
    letters = _layer_letters(config)
    layers = len(letters)
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    usual_names = {"num_hidden_layers": layers, "rms_norm_eps": epsilon, "hidden_act": None}
    if _EXPERTS in letters:
        architecture = NEMOTRON_H_MOE.architecture
    # Without RoPE, the order within a head matters only to adapters. This is llama.cpp's.
    whole_heads = rope_parameters(config).with_values({"partial_rotary_factor": 1.0})
    recipe = interleaved_recipe(architecture, config.with_values(usual_names), whole_heads)
    recipe.metadata[_ORDER_MARK] = False
    recipe.renames = {
        r"^model\.layers": "backbone.layers",
        r"^(model|backbone)\.embeddings?\.": "backbone.embeddings.",
        r"^mtp\.layers\.0\.(enorm|hnorm|eh_proj)": rf"blk.{layers}.nextn.\1",
        r"^mtp\.layers\.1\.final_layernorm": f"blk.{layers}.nextn.shared_head_norm",
        r"^mtp\.layers\.1\.norm": f"blk.{layers}.post_attention_norm",
        r"^mtp\.layers\.[01]": f"backbone.layers.{layers}",
    }
    metadata = recipe.metadata
    if _EXPERTS in letters:
        add_experts(recipe, config)
        shared_size = config.integer("moe_shared_expert_intermediate_size")
        metadata |= {
            "expert_shared_feed_forward_length": shared_size,
            "expert_weights_norm": config.flag("norm_topk_prob", True),
            "expert_weights_scale": config.number("routed_scaling_factor", 1.0),
            "expert_group_count": config.integer("n_group", 1),
            "expert_group_used_count": config.integer("topk_group", 1),
            "moe_latent_size": config.integer("moe_latent_size", 0),
        }
    mlp_sizes = {
        _MLP: metadata["feed_forward_length"],
        _EXPERTS: metadata.get("expert_feed_forward_length"),
    }
    kv_heads = metadata["attention.head_count_kv"]
    heads = config.integer("mamba_num_heads")
    metadata |= {
        "feed_forward_length": [mlp_sizes.get(letter, 0) for letter in letters],
        "attention.head_count_kv": [kv_heads if each == _ATTENTION else 0 for each in letters],
        "attention.layer_norm_epsilon": epsilon,
    }
    add_mamba2(
        recipe,
        config,
        conv_kernel=config.integer("conv_kernel"),
        state_size=config.integer("ssm_state_size"),
        groups=config.integer("n_groups"),
        heads=heads,
        inner_size=heads * config.integer("mamba_head_dim"),
    )
    return recipe


_DEFAULTS = {
    **default_sizes(layers=4, hidden=4096, intermediate=21504, heads=32, context=4096),
    "hybrid_override_pattern": "ME*-",
    "num_key_value_heads": 8,
    "head_dim": 128,
    "conv_kernel": 4,
    "ssm_state_size": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
_CONFIG_KEYS = KnownKeys(
    aliases={
        "attention_head_dim": "head_dim",
        "layer_types": "layers_block_type",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_n_groups": "n_groups",
    },
    harmless=(
        # Initialisation, and the choice of kernels.
        "chunk_size",
        "moe_shared_expert_overlap",
        "rescale_prenorm_residual",
        "residual_in_fp32",
        "time_step_*",
        "use_mamba_kernels",
        # The tensors or other keys show these.
        "expand",
        "mamba_proj_bias",
        "n_shared_experts",
        "norm_eps",
        "use_bias",
        "use_conv_bias",
        # A checkpoint without experts has these too.
        "moe_*_size",
        "n_group",
        "norm_topk_prob",
        "num_experts*",
        "routed_scaling_factor",
        "topk_group",
    ),
    neutral={"sliding_window": (0,)},
)
_GGUF_KEYS = KnownKeys(harmless=("rope.*",))  # Converters write them, but there is no RoPE.

NEMOTRON_H = Family(
    architecture="nemotron_h",
    forward=forward,
    checkpoints={"nemotron_h": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS)},
    keys=_GGUF_KEYS,
    head_order_mark=_ORDER_MARK,
)
NEMOTRON_H_MOE = Family(
    architecture="nemotron_h_moe",
    forward=forward,
    checkpoints={},
    keys=_GGUF_KEYS,
    head_order_mark=_ORDER_MARK,
    mtp=MtpBlock(_mtp_forward),
    also_converted_from=("nemotron_h",),
)
