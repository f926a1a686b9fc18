"""The families with recurrent layers. A drafter that they carry becomes one more block."""

import math

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.store.recipes.recipe import Change, Recipe, Values, basic, with_defaults, with_values
from stretto.store.recipes.sparse import add_experts


def _rates(logarithms: Values) -> Values:
    return np.asarray(-np.exp(logarithms))


def qwen35(config: Metadata, architecture: str) -> Recipe:
    shared = config.integer("shared_expert_intermediate_size", 0, least=0)
    config = with_defaults(
        config, intermediate_size=shared, partial_rotary_factor=0.25, head_dim=256
    )
    recipe = basic(architecture, config)
    layers, period = recipe.metadata["block_count"], config.integer("full_attention_interval", 4)
    groups, heads = (config.integer(f"linear_num_{each}_heads") for each in ("key", "value"))
    key_size, size = (config.integer(f"linear_{each}_head_dim") for each in ("key", "value"))
    if heads % groups:
        raise config.error("linear_num_key_heads", f"does not divide the {heads} value heads")
    kinds = config.items("layer_types", str, [])
    sections = config.mapping("rope_parameters").items("mrope_section", int, [11, 11, 10])
    recipe.metadata |= {
        "ssm.conv_kernel": config.integer("linear_conv_kernel_dim"),
        "ssm.state_size": key_size,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
        "full_attention_interval": period,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in kinds],
        "rope.dimension_sections": [*sections[:3], 0],
    }
    recipe.renames = {
        r"\.dt_bias$": ".dt_proj.bias",
        r"^(model\.)?mtp\.layers\.0": f"model.layers.{layers}",
        **{
            rf"^(model\.)?mtp\.{old}\.": f"blk.{layers}.nextn.{new}."
            for old, new in (
                ("fc", "eh_proj"),
                ("pre_fc_norm_embedding", "enorm"),
                ("pre_fc_norm_hidden", "hnorm"),
                ("norm", "shared_head_norm"),
            )
        },
    }
    if architecture.endswith("moe"):
        add_experts(recipe, config)
        recipe.metadata["expert_shared_feed_forward_length"] = shared

    def tiled(length: int, before: int = 0) -> Change:
        """GGUF's value heads take the key heads in turn; a checkpoint's come group by group."""
        order = np.arange(heads * length).reshape(groups, -1, length).swapaxes(0, 1).reshape(-1)
        return lambda x: x[np.r_[:before, before + order]]

    keys = 2 * groups * key_size
    recipe.changes = {
        "attn_qkv.weight": tiled(size, keys),
        "ssm_conv1d.weight": lambda x: tiled(size, keys)(x[:, 0]),
        "attn_gate.weight": tiled(size),
        **dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight", "ssm_dt.bias"), tiled(1)),
        "ssm_a": lambda x: tiled(1)(_rates(x)),
        "ssm_out.weight": lambda x: tiled(size)(x.T).T,
        "ssm_norm.weight": lambda x: x,
        "norm.weight": lambda x: x + 1,
    }
    return recipe


def qwen4exp(config: Metadata) -> Recipe:
    recipe = qwen35(config, "qwen35moe")
    recipe.architecture, recipe.named_like, meta = "qwen4exp", "qwen35moe", recipe.metadata
    layers, period = meta["block_count"], meta["full_attention_interval"]
    recurrent = meta["attention.recurrent_layers"] or [(n + 1) % period for n in range(layers)]
    heads, size = config.integer("indexer_n_heads"), config.integer("indexer_head_dim")
    ratio = config.integer("indexer_compress_ratio")
    meta |= {
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "ssm.output_gate": "sigmoid" if config.get("output_gate_type") == "sigmoid" else "silu",
        "hyper_connection.count": config.integer("hc_count", 4),
        "hyper_connection.low_rank": config.integer("hc_lowrank", 320),
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": size,
        "attention.indexer.top_k": config.integer("indexer_budget"),
        "attention.compress_ratios": [0 if each else ratio for each in recurrent],
    }
    layer, head = r".*layers\.(\d+)\.", rf"blk.{layers}.nextn."
    recipe.renames |= {
        r"^(model\.)?mtp\.fc_embedding\..*": f"{head}eh_proj.weight#0",
        r"^(model\.)?mtp\.fc_hidden\..*": f"{head}eh_proj.weight#1",
        r"^(model\.)?mtp\.hyper_connection_mixer\.": f"{head}hc_head_",
        r".*hyper_connection_mixer\.": "=output_hc_",
        rf"{layer}attn_hyper_connection\.": r"blk.\1.hc_attn_",
        rf"{layer}mlp_hyper_connection\.": r"blk.\1.hc_ffn_",
        r"_(hc_(?=norm)|input_mix_weight_|block_(?=inject))(norm|down|up|inject)(_weight)?": r"_\2",
        rf"{layer}self_attn\.indexer\.([qk])_layernorm": r"blk.\1.indexer.\2_norm",
        rf"{layer}self_attn\.indexer\.index_qk_proj": r"blk.\1.indexer.qk_proj",
        r".*ngram_embedding\.shard_(\d+)\.weight": r"=per_layer_token_embd.weight#\1",
        r".*ngram_embedding\.weight": "=per_layer_token_embd.weight",
        rf"{layer}ple\.(\w+?)(_proj)?\.weight": r"blk.\1.ple_\2.weight",
    }
    recipe.joins = {"per_layer_token_embd.weight": 0, "eh_proj.weight": 1}
    recipe.splits["qk_proj.weight"] = {
        "q_proj.weight": lambda x: x[: heads * size],
        "k_proj.weight": lambda x: x[heads * size :],
    }
    recipe.changes["ple_conv1d.weight"] = lambda x: x[:, 0]
    for name in ("key", "query", "conv"):
        recipe.changes[f"ple_norm_{name}.weight"] = recipe.changes["norm.weight"]
    if takers := config.items("ple_layer_ids", int, []):
        _add_ngrams(recipe, config, takers)
    return recipe


def _add_ngrams(recipe: Recipe, config: Metadata, takers: list[int]) -> None:
    if len(set(takers)) > 1:
        raise config.error("ple_layer_ids", "lists more than one layer: GGUF has one table")
    length, heads = config.integer("ngram_size", 3, least=2), config.integer("heads_per_ngram", 8)
    if isinstance(ends := config.get("eos_token_id"), list):
        config = with_values(config, eos_token_id=next(iter(ends), None))
    width = config.integer("ple_embed_dim", config.integer("hidden_size"))
    recipe.metadata |= {
        "ple.layers": [takers[0] - 1],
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


_KINDS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "moe": "E",
}


def nemotron_h(config: Metadata) -> Recipe:
    listed = config.items("layers_block_type", str, [])
    pattern = [_KINDS.get(k, "-") for k in listed] or config.text("hybrid_override_pattern")
    for key, usual in (("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu")):
        if config.text(key, usual) != usual:
            raise config.error(key, f"is not {usual}, which this family runs with")
    limits = [each for each in config.get("time_step_limit") or () if isinstance(each, int | float)]
    if set(limits) - {0, math.inf}:
        raise config.error("time_step_limit", "is set: GGUF has no key for it")
    layers, epsilon = len(pattern), config.number("layer_norm_epsilon", 1e-5)
    config = with_defaults(config, head_dim=config.get("attention_head_dim"))
    config = with_values(config, num_hidden_layers=layers, rms_norm_eps=epsilon, hidden_act="silu")
    recipe = basic("nemotron_h_moe" if "E" in pattern else "nemotron_h", config)
    heads, groups, meta = (
        config.integer("mamba_num_heads"),
        config.integer("n_groups"),
        recipe.metadata,
    )
    recipe.renames = {
        r"^model\.layers": "backbone.layers",
        r"^(model|backbone)\.embeddings?\.": "backbone.embeddings.",
        r"\.dt_bias$": ".dt_proj.bias",
        r"^mtp\.layers\.0\.(enorm|hnorm|eh_proj)": rf"blk.{layers}.nextn.\1",
        r"^mtp\.layers\.1\.final_layernorm": f"blk.{layers}.nextn.shared_head_norm",
        r"^mtp\.layers\.1\.norm": f"blk.{layers}.post_attention_norm",
        r"^mtp\.layers\.[01]": f"backbone.layers.{layers}",
    }
    if "E" in pattern:
        add_experts(recipe, config)
        meta |= {
            "expert_shared_feed_forward_length": config.integer(
                "moe_shared_expert_intermediate_size"
            ),
            "expert_weights_norm": config.flag("norm_topk_prob", True),
            "expert_weights_scale": config.number("routed_scaling_factor", 1.0),
            "expert_group_count": config.integer("n_group", 1),
            "expert_group_used_count": config.integer("topk_group", 1),
            "moe_latent_size": config.integer("moe_latent_size", 0),
        }
    hidden = {"-": meta["feed_forward_length"], "E": meta.get("expert_feed_forward_length")}
    meta |= {
        "feed_forward_length": [hidden.get(kind, 0) for kind in pattern],
        "attention.head_count_kv": [meta["attention.head_count_kv"] * (k == "*") for k in pattern],
        "attention.layer_norm_epsilon": epsilon,
        "ssm.conv_kernel": config.integer("conv_kernel"),
        "ssm.state_size": config.integer("ssm_state_size"),
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config.integer("mamba_head_dim"),
    }
    recipe.changes = {
        "ssm_conv1d.weight": lambda x: x[:, 0],
        "ssm_a": lambda x: _rates(x)[:, None],
        "ssm_d": lambda x: x[:, None],
        "ssm_norm.weight": lambda x: x.reshape(groups, -1),
    }
    return recipe
