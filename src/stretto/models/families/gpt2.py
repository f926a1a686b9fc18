"""GPT-2: learned positions, LayerNorm, biases and an ungated MLP."""

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import (
    layer_norm_recipe,
    require,
    with_gelu,
)
from stretto.models.decoder import decoder
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import layer_norm
from stretto.models.module import Model

_MLP_RATIO = 4


def forward(model: Model) -> Op:
    return decoder(model, learned_positions=True, normalise=layer_norm, activation="gelu")


def recipe(architecture: str, config: Metadata) -> Recipe:
    require(config, "scale_attn_weights", True)
    require(config, "scale_attn_by_inverse_layer_idx", False)
    size = config.integer("n_inner", _MLP_RATIO * config.integer("hidden_size"))
    config = with_gelu(config, "activation_function").with_values({"intermediate_size": size})
    recipe = layer_norm_recipe(architecture, config, "layer_norm_epsilon")
    recipe.metadata = {
        key: value for key, value in recipe.metadata.items() if not key.startswith("rope.")
    }
    recipe.renames[r".*\.attn\.(masked_)?bias$"] = ""  # Older checkpoints store the causal mask.
    # The checkpoint's matrices have a row for each input.
    for name in ("attn_qkv", "attn_output", "ffn_up", "ffn_down"):
        recipe.transforms[f"{name}.weight"] = np.transpose
    return recipe


_DEFAULTS = {
    **default_sizes(layers=12, hidden=768, intermediate=None, heads=12, context=1024),
    "layer_norm_epsilon": 1e-5,
}
_CONFIG_KEYS = KnownKeys(
    aliases={
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
    },
    harmless=(
        "gradient_checkpointing",
        "n_ctx",  # The table of positions decides.
        "reorder_and_upcast_attn",  # It changes only the rounding.
        "summary_*",  # These describe a classifier's head.
        "task_specific_params",
    ),
)

GPT2 = Family(
    architecture="gpt2",
    forward=forward,
    checkpoints={"gpt2": CheckpointType(recipe, _DEFAULTS, _CONFIG_KEYS)},
    tensor_parallel=True,
    # The LM head's input has huge outliers. With a Q8_0 head, the 124M model's KL divergence from
    # transformers is 0.043, and with an F16 head it is 0.0014.
    unquantised=("token_embd.weight", "output.weight"),
)
