"""Granite, dense or with experts: Llama with multipliers on embeddings, scores and logits.

Granite 4 H has Mamba-2 in place of most attention layers, and no RoPE in the others.
"""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.mamba import add_mamba2
from stretto.models.conversion.recipe import CheckpointType, Recipe
from stretto.models.conversion.steps import (
    LAYER,
    add_experts,
    halves,
    interleaved_recipe,
    layer_types,
)
from stretto.models.decoder import decoder
from stretto.models.families import llama
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.module import Model
from stretto.models.recurrent import mamba2

_USES_ROPE = "rope.scaling.finetuned"  # llama.cpp gives the key this meaning in Granite alone.
# The published checkpoints have the first name of each, and transformers writes the second.
_MAMBA_LAYERS = ("mamba", "linear_attention")
_ATTENTION_LAYERS = ("attention", "full_attention")


def forward(model: Model) -> Op:
    def scale(key: str) -> float | None:
        return model.metadata.number(key, 0, least=0) or None

    logits = decoder(
        model,
        recurrent=mamba2,
        interleaved_rope=True,
        uses_rope=[model.metadata.flag(_USES_ROPE, True)] * model.config.layers,
        embedding_scale=scale("embedding_scale") or 1.0,
        attention_scale=scale("attention.scale"),
        residual_scale=scale("residual_scale") or 1.0,
    )
    return logits * (1 / (scale("logit_scale") or 1.0))


def dense_recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = interleaved_recipe(architecture, config)
    recipe.metadata |= {
        "embedding_scale": config.number("embedding_multiplier", 1.0),
        "residual_scale": config.number("residual_multiplier", 1.0),
        "attention.scale": config.number("attention_multiplier", 1.0),
        "logit_scale": config.number("logits_scaling", 1.0),
    }
    return recipe


def moe_recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = dense_recipe(architecture, config)
    recipe.renames = {
        r"moe\.input_linear": "moe.experts.gate_up_proj",
        r"moe\.router\.weight": "moe.router.layer.weight",
        rf"{LAYER}shared_mlp\.input_linear": r"blk.\1.ffn_gate_up_shexp",
    }
    add_experts(recipe, config)
    recipe.splits["gate_up_shexp.weight"] = halves("gate_shexp.weight", "up_shexp.weight")
    if shared_size := config.integer("shared_intermediate_size", 0, least=0):
        recipe.metadata["expert_shared_feed_forward_length"] = shared_size
    return recipe


def _hybrid_recipe(architecture: str, config: Metadata) -> Recipe:
    """A checkpoint of this type without Mamba-2 layers becomes plain Granite, as in llama.cpp."""
    if config.integer("num_experts", 0, least=0):
        recipe = moe_recipe(GRANITE_MOE.architecture, config)
    else:  # The shared expert is then the layer's whole MLP.
        recipe = dense_recipe(GRANITE.architecture, config)
        recipe.metadata["feed_forward_length"] = config.integer("shared_intermediate_size")
        recipe.renames = {
            rf"{LAYER}shared_mlp\.input_linear": r"blk.\1.ffn_gate_up",
            rf"{LAYER}shared_mlp\.output_linear": r"blk.\1.ffn_down",
        }
        recipe.splits["gate_up.weight"] = halves("gate.weight", "up.weight")
    metadata = recipe.metadata
    metadata[_USES_ROPE] = config.text("position_embedding_type", "") == "rope"

    layers = metadata["block_count"]
    kinds = layer_types(config, layers, _MAMBA_LAYERS + _ATTENTION_LAYERS)
    attends = [kind in _ATTENTION_LAYERS for kind in kinds] or [False] * layers
    if all(attends):
        return recipe
    recipe.architecture = architecture
    kv_heads = metadata["attention.head_count_kv"]
    metadata["attention.head_count_kv"] = [kv_heads if each else 0 for each in attends]
    add_mamba2(
        recipe,
        config,
        conv_kernel=config.integer("mamba_d_conv"),
        state_size=config.integer("mamba_d_state"),
        groups=config.integer("mamba_n_groups"),
        heads=config.integer("mamba_n_heads"),
        inner_size=config.integer("mamba_expand") * metadata["embedding_length"],
    )
    return recipe


_MOE_DEFAULTS = {**llama.DEFAULTS, "num_experts": 8, "num_experts_per_tok": 2}
_MOE = CheckpointType(moe_recipe, _MOE_DEFAULTS)
_HYBRID_DEFAULTS = {
    **_MOE_DEFAULTS,
    "shared_intermediate_size": 1024,
    "mamba_d_conv": 4,
    "mamba_d_state": 256,
    "mamba_expand": 2,
    "mamba_n_groups": 1,
    "mamba_n_heads": 128,
}
_HYBRID_KEYS = KnownKeys(
    aliases={"layers_block_type": "layer_types"},
    harmless=(
        "init_method",
        # The tensors show those that the recipe does not read, or the model has no such layer.
        "mamba_*",
        "num_experts_per_tok",
        "time_step_*",
    ),
    neutral={"normalization_function": ("rmsnorm",)},
)


def _checkpoint_keys(keys: Metadata) -> dict[str, int]:
    """The hybrid checkpoints have experts unless they say otherwise."""
    return {"num_experts": keys.integer("expert_count", 0, least=0)}


GRANITE = Family(
    architecture="granite",
    forward=forward,
    checkpoints={"granite": CheckpointType(dense_recipe, llama.DEFAULTS)},
    tensor_parallel=True,
    also_converted_from=("granitemoehybrid",),
    checkpoint_keys=_checkpoint_keys,
)
GRANITE_MOE = Family(
    architecture="granitemoe",
    forward=forward,
    checkpoints={"granitemoe": _MOE, "granitemoeshared": _MOE},
)
GRANITE_HYBRID = Family(
    architecture="granitehybrid",
    forward=forward,
    checkpoints={
        "granitemoehybrid": CheckpointType(_hybrid_recipe, _HYBRID_DEFAULTS, _HYBRID_KEYS)
    },
    checkpoint_keys=_checkpoint_keys,
)
