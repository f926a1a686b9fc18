"""The families with experts and ordinary or latent attention."""

from typing import Any

from stretto.formats.metadata import Metadata
from stretto.graph.functions import CLAMP, CLAMPED_SLOPE
from stretto.models.mixture import SIGMOID
from stretto.store.recipes import dense
from stretto.store.recipes.recipe import (
    Change,
    Recipe,
    Values,
    add_window,
    basic,
    rope_parameters,
    with_defaults,
    with_values,
)


def halves(first: str, second: str) -> dict[str, Change]:
    return {first: lambda x: x[: len(x) // 2], second: lambda x: x[len(x) // 2 :]}


def add_experts(recipe: Recipe, config: Metadata, used: str = "num_experts_per_tok") -> None:
    """A checkpoint has a tensor for each expert, or one for all with gate and up together."""
    names = ("num_experts", "n_routed_experts", "num_local_experts")
    hidden = "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
    recipe.metadata |= {
        "expert_count": config.integer(next((name for name in names if name in config), names[0])),
        "expert_used_count": config.integer(used),
        "expert_feed_forward_length": config.integer(hidden),
    }
    layer = r".*layers\.(\d+)\.(?:\w+\.)?"
    recipe.renames |= {
        rf"{layer}experts\.(\d+)\.(\w+)_proj\.weight": r"blk.\1.ffn_\3_exps.weight#\2",
        rf"{layer}experts\.(\w+)_proj(\.weight)?$": r"blk.\1.ffn_\2_exps.weight",
        rf"{layer}experts\.(\w+)_proj_(bias|blocks|scales)$": r"blk.\1.ffn_\2_exps.\3",
        r"e_score_correction_bias": "e_score_correction.bias",
    }
    recipe.splits["gate_up_exps.weight"] = halves("gate_exps.weight", "up_exps.weight")


def granite(config: Metadata) -> Recipe:
    recipe = dense.granite(config, "granitemoe")
    recipe.renames = {
        r"moe\.input_linear": "moe.experts.gate_up_proj",
        r"moe\.router\.weight": "moe.router.layer.weight",
        r".*layers\.(\d+)\.shared_mlp\.input_linear": r"blk.\1.ffn_gate_up_shexp",
    }
    add_experts(recipe, config)
    recipe.splits["gate_up_shexp.weight"] = halves("gate_shexp.weight", "up_shexp.weight")
    if shared := config.integer("shared_intermediate_size", 0, least=0):
        recipe.metadata["expert_shared_feed_forward_length"] = shared
    return recipe


def qwen3(config: Metadata) -> Recipe:
    recipe = basic("qwen3moe", config)
    if config.flag("use_sliding_window", False):
        add_window(recipe, config, lambda layer: True)
    add_experts(recipe, config)
    recipe.metadata["expert_weights_norm"] = config.flag("norm_topk_prob", False)
    recipe.renames[r".*layers\.(\d+)\.mlp\.(\w+)_proj"] = r"blk.\1.ffn_\2"  # of a dense layer
    return recipe


def gpt_oss(config: Metadata) -> Recipe:
    for key, value in (("swiglu_limit", CLAMP), ("swiglu_alpha", CLAMPED_SLOPE)):
        if config.number(key, value) != value:
            raise config.error(key, f"is not {value}, which this family runs with")
    recipe = basic("gpt-oss", with_defaults(config, rope_theta=150_000.0, rms_norm_eps=1e-5))
    add_window(recipe, config, lambda layer: layer % 2 == 0)
    add_experts(recipe, config)
    recipe.renames[r"\.sinks$"] = ".sinks.weight"
    # Gate and up alternate. Floats are stored as [input][output], and MXFP4 the other way round.
    recipe.changes["down_exps.weight"] = lambda x: x.T
    recipe.splits["gate_up_exps.weight"] = {
        "gate_exps.weight": lambda x: x.T[::2],
        "up_exps.weight": lambda x: x.T[1::2],
    }
    recipe.splits["gate_up_exps.bias"] = {
        "gate_exps.bias": lambda x: x[:, ::2],
        "up_exps.bias": lambda x: x[:, 1::2],
    }
    recipe.splits["gate_up_exps.blocks"] = {
        "gate_exps.weight": lambda x: x[::2],
        "up_exps.weight": lambda x: x[1::2],
    }
    recipe.splits["down_exps.blocks"] = {"down_exps.weight": lambda x: x}
    return recipe


def deepseek2(config: Metadata) -> Recipe:
    heads, rank = config.integer("num_attention_heads"), config.integer("kv_lora_rank")
    plain, turned = config.integer("qk_nope_head_dim"), config.integer("qk_rope_head_dim")
    recipe = basic("deepseek2", with_values(config, head_dim=turned, num_key_value_heads=1))
    add_experts(recipe, config)
    if config.text("scoring_func", "softmax") != "softmax":
        raise config.error("scoring_func", "is not softmax, which this family runs with")
    meta = recipe.metadata
    meta |= {
        "attention.kv_lora_rank": rank,
        "attention.q_lora_rank": config.integer("q_lora_rank", 0),
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
        "attention.key_length_mla": plain + turned,
        "attention.value_length_mla": config.integer("v_head_dim"),
        "leading_dense_block_count": config.integer("first_k_dense_replace", 0, least=0),
        "expert_shared_count": config.integer("n_shared_experts", 0, least=0),
        "expert_weights_scale": config.number("routed_scaling_factor", 1.0),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
    }
    if config.text("topk_method", "greedy") != "greedy":
        meta["expert_group_count"] = config.integer("n_group")
        meta["expert_group_used_count"] = config.integer("topk_group")
    if meta.get("rope.scaling.type") == "yarn":  # This family's files hold a tenth of it.
        multiplier = rope_parameters(config).number("mscale_all_dim", 0, least=0)
        meta["rope.scaling.yarn_log_multiplier"] = multiplier / 10

    def by_head(x: Values) -> Values:
        return x.reshape(heads, -1, rank)

    recipe.splits["attn_kv_b.weight"] = {
        "attn_k_b.weight": lambda x: by_head(x)[:, :plain].transpose(0, 2, 1),
        "attn_v_b.weight": lambda x: by_head(x)[:, plain:],
    }
    return recipe


_LAGUNA_DEFAULTS: dict[str, Any] = {
    "head_dim": 128,
    "rope_parameters": {"full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5}},
}


def laguna(config: Metadata) -> Recipe:
    config = with_defaults(config, **_LAGUNA_DEFAULTS)
    if config.flag("moe_apply_router_weight_on_input", False):
        raise config.error("moe_apply_router_weight_on_input", "is set: this variant does not run")
    near = config.mapping("rope_parameters").mapping("sliding_attention")
    if near.text("rope_type", "default") != "default":
        raise near.error("rope_type", "is not default: GGUF has no key for it")
    recipe, layer = basic("laguna", config), r".*layers\.(\d+)\."
    recipe.named_like, meta = "qwen3moe", recipe.metadata
    recipe.renames = {
        rf"{layer}self_attn\.g_proj": r"blk.\1.attn_gate",
        rf"{layer}mlp\.\w+\.e_score_correction_bias": r"blk.\1.exp_probs_b.bias",
        rf"{layer}mlp\.shared_experts?\.(\w+)_proj": r"blk.\1.ffn_\2_shexp",
        rf"{layer}mlp\.(\w+)_proj": r"blk.\1.ffn_\2",
    }
    add_experts(recipe, config)
    add_window(recipe, config, lambda layer: False)
    heads = [meta["attention.head_count"]] * meta["block_count"]
    kinds = [*config.items("mlp_layer_types", str, ["dense"]), "sparse"]
    turned = meta["attention.key_length"] * near.number("partial_rotary_factor", 1.0)
    meta |= {
        "attention.head_count": config.items("num_attention_heads_per_layer", int, heads),
        "rope.dimension_count_swa": int(turned),
        "rope.freq_base_swa": near.number("rope_theta", 1e4),
        "leading_dense_block_count": kinds.index("sparse"),
        "expert_shared_feed_forward_length": config.integer("shared_expert_intermediate_size"),
        "expert_gating_func": SIGMOID,
        "expert_weights_norm": True,
        "expert_weights_scale": config.number("moe_routed_scaling_factor", 1.0),
        "router_logit_softcapping": config.number("moe_router_logit_softcapping", 0, least=0),
    }
    return recipe


# A multimodal checkpoint's text_config leaves out whatever has its default value.
_GEMMA4_DEFAULTS: dict[str, Any] = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131_072,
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


def gemma4(config: Metadata, architecture: str = "gemma4") -> Recipe:
    config = with_defaults(config, **_GEMMA4_DEFAULTS)
    if config.get("use_bidirectional_attention") == "all":
        raise config.error("use_bidirectional_attention", "is all: this model does not generate")
    size, near_heads = config.integer("head_dim"), config.integer("num_key_value_heads")
    far_size, far_heads = config.integer("global_head_dim"), near_heads
    if config.flag("attention_k_eq_v", False):
        far_heads = config.integer("num_global_key_value_heads", near_heads)
    if "per_layer_config" in config:  # Newer configs list the global layers' own sizes.
        listed = config.mapping("per_layer_config")
        far = listed.mapping(next(iter(listed.values), ""))
        far_size = far.integer("head_dim", size)
        far_heads = far.integer("num_key_value_heads", near_heads)
    recipe = basic(architecture, with_values(config, head_dim=far_size), "gelu_pytorch_tanh")
    meta = recipe.metadata
    layers, hidden = meta["block_count"], meta["feed_forward_length"]
    add_window(recipe, config, lambda layer: (layer + 1) % 6 > 0 and layer + 1 < layers)
    windowed = meta.setdefault("attention.sliding_window_pattern", [False] * layers)
    shared = config.integer("num_kv_shared_layers", 0, least=0, most=layers)
    wider = hidden * (1 + config.flag("use_double_wide_mlp", False))
    local = config.mapping("rope_parameters").mapping("sliding_attention")
    meta |= {
        "feed_forward_length": [hidden] * (layers - shared) + [wider] * shared,
        "attention.head_count_kv": [near_heads if each else far_heads for each in windowed],
        "attention.key_length_swa": size,
        "attention.value_length_swa": size,
        "attention.shared_kv_layers": shared,
        "rope.dimension_count_swa": size,
        "rope.freq_base_swa": local.number("rope_theta", 1e4),
        "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input", least=0),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0, least=0),
    }
    recipe.renames = {
        r"\.layer_scalar$": ".layer_scalar.weight",
        r".*layers\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
        r".*layers\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
    }
    if config.flag("enable_moe_block", False):
        config = with_defaults(config, moe_intermediate_size=config.get("expert_intermediate_size"))
        add_experts(recipe, config, "top_k_experts")
    return recipe
