"""Granite, dense or with experts: Llama with multipliers on embeddings, scores and logits."""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe
from stretto.models.conversion.steps import LAYER, add_experts, halves, interleaved_recipe
from stretto.models.decoder import decoder
from stretto.models.families import llama
from stretto.models.family import Family
from stretto.models.module import Model


def forward(model: Model) -> Op:
    def scale(key: str) -> float | None:
        return model.metadata.number(key, 0, least=0) or None

    if not model.metadata.flag("rope.scaling.finetuned", True):
        problem = "is false, and Stretto does not run Granite without RoPE"
        raise model.metadata.error("rope.scaling.finetuned", problem)
    logits = decoder(
        model,
        interleaved_rope=True,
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


_MOE = CheckpointType(moe_recipe, {**llama.DEFAULTS, "num_experts": 8, "num_experts_per_tok": 2})

GRANITE = Family(
    architecture="granite",
    forward=forward,
    checkpoints={"granite": CheckpointType(dense_recipe, llama.DEFAULTS)},
    tensor_parallel=True,
)
GRANITE_MOE = Family(
    architecture="granitemoe",
    forward=forward,
    checkpoints={"granitemoe": _MOE, "granitemoeshared": _MOE},
)
