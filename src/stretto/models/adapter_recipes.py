"""The recipes that may have made a GGUF file, for an adapter that was trained on its checkpoint.

An adapter has the checkpoint's names and its order of rows, but no config.json. The sizes on which
those depend are therefore read back from the GGUF file's keys.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from stretto.formats.metadata import Metadata
from stretto.models.checkpoints import checkpoint_types
from stretto.models.conversion.recipe import Recipe
from stretto.models.family import Family

# The names in config.json, and the GGUF keys that hold the same numbers.
_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "shared_intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "indexer_budget": "attention.indexer.top_k",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
}


def recipes_of(family: Family, keys: Metadata) -> Iterator[Recipe]:
    """A recipe for each type of checkpoint that converts to a file with these keys of the family.

    Only what they do to the names and the values of matrices is meaningful.
    """
    sizes = {**_sizes(keys), **family.checkpoint_keys(keys)}
    others = (checkpoint_types()[name][1] for name in family.also_converted_from)
    for checkpoint in chain(family.checkpoints.values(), others):
        config = Metadata(keys.source, {**checkpoint.defaults, **sizes})
        yield checkpoint.recipe(family.architecture, config)


def _sizes(keys: Metadata) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    for name, key in _SIZES.items():
        value = keys.get(key)
        value = max(value, default=0) if isinstance(value, list) else value
        if value:
            sizes[name] = value
    sizes["num_hidden_layers"] -= keys.integer("nextn_predict_layers", 0, least=0)
    head_size = sizes.setdefault("head_dim", sizes["hidden_size"] // sizes["num_attention_heads"])
    rotary_size = keys.integer("rope.dimension_count", head_size, least=0)
    if 0 < rotary_size < head_size:  # The recipe rounds the product down.
        sizes["partial_rotary_factor"] = (rotary_size + 0.5) / head_size
    if "linear_num_value_heads" in sizes:
        value_size = keys.integer("ssm.inner_size") // sizes["linear_num_value_heads"]
        sizes["linear_value_head_dim"] = value_size
    return sizes
