"""Drafters that come as checkpoints of their own."""

from stretto.formats.metadata import Metadata
from stretto.models import ASSISTANT
from stretto.store.recipes.recipe import Recipe, add_window, basic
from stretto.store.recipes.sparse import gemma4


def assistant(config: Metadata) -> Recipe:
    recipe = gemma4(config, ASSISTANT)
    recipe.drafts_like = "gemma4"
    recipe.metadata |= {
        "embedding_length_out": config.integer("backbone_hidden_size"),
        "nextn_predict_layers": recipe.metadata["block_count"],
    }
    recipe.renames |= {
        r"^(pre|post)_projection": r"=nextn.\1_projection",
        r"^(masked_emb|lm_head).*": "",
    }
    return recipe


def dflash(config: Metadata) -> Recipe:
    recipe, own = basic("dflash", config), config.mapping("dflash_config")
    recipe.drafts_like = "qwen3"
    if config.flag("use_sliding_window", True):
        add_window(recipe, config, lambda layer: False)
    after = own.items("target_layer_ids", int, config.items("target_layer_ids", int, []))
    recipe.metadata |= {
        "block_size": own.integer("block_size", config.integer("block_size", 16)),
        "dflash.mask_token_id": own.integer("mask_token_id", least=0),
        "target_layers": [layer + 1 for layer in after],
    }
    for key, name in (("target_block_count", "num_target_layers"), ("vocab_size", "vocab_size")):
        if name in config:
            recipe.metadata[key] = config.integer(name)
    if isinstance(is_causal := config.get("is_causal"), bool):
        recipe.metadata["attention.causal"] = is_causal
    recipe.renames = {
        r"^(model\.)?fc\.": "=fc.",
        r"^(model\.)?hidden_norm": "=enc.output_norm",
        r"^(layers|norm|embed_tokens)": r"model.\1",
    }
    return recipe
