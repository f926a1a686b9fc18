"""DeepSeek-V4, whose checkpoints have names of their own, and no chat template."""

import math
from typing import Any

from stretto.formats.metadata import Metadata
from stretto.models.mixture import ROOT_SOFTPLUS, SIGMOID, SOFTMAX
from stretto.store.recipes.recipe import Recipe, basic, with_defaults, with_values
from stretto.store.recipes.sparse import add_experts

_SCORINGS = {"softmax": SOFTMAX, "sigmoid": SIGMOID, "sqrtsoftplus": ROOT_SOFTPLUS}
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_IN_A_LAYER = {
    r"(attn|ffn)_norm": r"\2_norm",
    r"attn\.wq_([ab])": r"attn_q_\2",
    r"attn\.wo_([ab])": r"attn_output_\2",
    r"attn\.wkv": "attn_kv",
    r"attn\.q_norm": "attn_q_a_norm",
    r"attn\.(kv_)?norm": "attn_kv_a_norm",
    r"attn\.attn_sink$": "attn_sinks.weight",
    r"(?:attn\.)?(attn|indexer)\.compressor\.w?(kv|gate|norm)": r"\2_compressor_\3",
    r"(?:attn\.)?(attn|indexer)\.compressor\.ape$": r"\2_compressor_ape.weight",
    r"attn\.indexer\.wq_b": "indexer.attn_q_b",
    r"attn\.indexer\.weights_proj": "indexer.proj",
    r"(hc_\w+)$": r"\2.weight",
    r"ffn\.gate\.weight": "ffn_gate_inp.weight",
    r"ffn\.gate\.bias$": "exp_probs_b.bias",
    r"ffn\.gate\.tid2eid$": "ffn_gate_tid2eid.weight",
}
for _old, _new in (("w1", "gate"), ("w2", "down"), ("w3", "up")):
    _IN_A_LAYER[rf"ffn\.shared_experts\.{_old}"] = f"ffn_{_new}_shexp"
    _IN_A_LAYER[rf"ffn\.experts\.(\d+)\.{_old}\.weight"] = rf"ffn_{_new}_exps.weight#\2"
_RENAMES = {
    r"^model\.": "",
    r"^(mtp\.|aligner\.|image_|vision\.).*|.*\.bias_vl$": "",
    r"^embed(_tokens)?\.": "=token_embd.",
    r"^(lm_)?head\.": "=output.",
    r"^norm\.": "=output_norm.",
    r"^hc_head(?:_|\.hc_)(\w+)$": r"=output_hc_\1.weight",
    **{rf"^layers\.(\d+)\.{old}": rf"blk.\1.{new}" for old, new in _IN_A_LAYER.items()},
}

_TEMPLATE = """\
{%- set thinks = thinking | default(enable_thinking | default(false)) -%}
{%- macro call(name, arguments) -%}
<｜DSML｜invoke name="{{ name }}">
{% for key, value in arguments.items() -%}
<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">
{{- value if value is string else value | tojson }}</｜DSML｜parameter>
{% endfor -%}
</｜DSML｜invoke>
{% endmacro -%}
{%- set system = messages[0].content if messages[0].role == "system" else "" -%}
{{ bos_token ~ system }}
{%- if tools -%}
{{ "\\n\\n" if system }}## Tools

These functions are at your service:

{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}

Call one or several in this form, after any reasoning. Write a string bare, and any other value \
as JSON:

<｜DSML｜tool_calls>
{{ call("FUNCTION", {"SOME_STRING": "text", "SOME_LIST": [1, 2]}) }}</｜DSML｜tool_calls>
{% endif -%}
{%- for turn in messages[(messages[0].role == "system") | int:] -%}
{%- if turn.role != "assistant" -%}
{{ "<｜User｜>" if loop.first or loop.previtem.role == "assistant" else "\\n\\n" }}
{{- "<tool_result>" ~ turn.content ~ "</tool_result>" if turn.role == "tool" else turn.content }}
{%- else -%}
<｜Assistant｜>{{ "<think>" ~ turn.reasoning_content | default("") if thinks and tools }}</think>
{{- turn.content }}
{%- if turn.tool_calls %}{{ "\\n\\n" }}<｜DSML｜tool_calls>
{% for each in turn.tool_calls %}{{ call(each.function.name, each.function.arguments) }}
{%- endfor %}</｜DSML｜tool_calls>
{%- endif %}<｜end▁of▁sentence｜>
{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
<｜Assistant｜>{{ "<think>" if thinks else "</think>" }}
{%- endif %}"""


def deepseek4(config: Metadata) -> Recipe:
    layers, hidden = (
        config.integer("num_hidden_layers", most=1024),
        config.integer("moe_intermediate_size"),
    )
    config = with_defaults(config, head_dim=512, intermediate_size=hidden, num_key_value_heads=1)
    near, far, rotated = _rotations(config)
    recipe = basic("deepseek4", with_values(config, rope_parameters=far))
    add_experts(recipe, config)
    recipe.named_like, recipe.renames, recipe.template = "deepseek2", dict(_RENAMES), _TEMPLATE
    if (scoring := config.text("scoring_func", "sqrtsoftplus")) not in _SCORINGS:
        raise config.error("scoring_func", f"is {scoring[:40]!r}, which Stretto does not know")
    kinds = [*config.items("mlp_layer_types", str, []), "moe"]
    hashed = kinds.index("moe") if kinds[1:] else config.integer("num_hash_layers", 3, least=0)
    limits = [config.number("swiglu_limit", 10.0, least=0)] * layers
    recipe.metadata |= {
        "rope.freq_base": near,
        "rope.dimension_count": rotated,
        "attention.compress_rope_freq_base": recipe.metadata["rope.freq_base"],
        "attention.compress_ratios": _ratios(config, layers),
        "attention.sliding_window": config.integer("sliding_window", 128),
        "attention.q_lora_rank": config.integer("q_lora_rank"),
        "attention.output_group_count": config.integer("o_groups"),
        "attention.output_lora_rank": config.integer("o_lora_rank"),
        "attention.indexer.head_count": config.integer("index_n_heads"),
        "attention.indexer.key_length": config.integer("index_head_dim"),
        "attention.indexer.top_k": config.integer("index_topk"),
        "hyper_connection.count": config.integer("hc_mult", 4),
        "hyper_connection.sinkhorn_iterations": config.integer("hc_sinkhorn_iters", 20),
        "hyper_connection.epsilon": config.number("hc_eps", 1e-6, least=0),
        "hash_layer_count": min(hashed, layers),
        "expert_shared_count": config.integer("n_shared_experts", 1),
        "expert_gating_func": _SCORINGS[scoring],
        "expert_weights_norm": True,
        "expert_weights_scale": config.number("routed_scaling_factor", 1.5),
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }
    return recipe


def _rotations(config: Metadata) -> tuple[float, dict[str, Any], int]:
    """The base of layers without groups, the parameters of the others, and the values turned."""
    rope = config.mapping("rope_parameters" if "rope_parameters" in config else "rope_scaling")
    size = config.integer("head_dim")
    share = config.integer("qk_rope_head_dim", size // 8) / size
    share = config.number("partial_rotary_factor", share)
    if "main" not in rope:
        base = config.number("compress_rope_theta", 160_000.0)
        far = {"attention_factor": 1.0, **rope.values, "rope_theta": base}
        return config.number("rope_theta", 1e4), far, int(size * share)
    near, own = rope.mapping("main"), rope.mapping("compress")
    if near.text("rope_type", "default") != "default":
        raise near.error("rope_type", "is not default: GGUF has no key for it")
    far = dict(own.values)
    if own.get("rope_type") == "yarn" and not own.get("mscale"):  # Files default to 1 instead.
        far.setdefault("attention_factor", 1 + 0.1 * math.log(max(own.number("factor", 1.0), 1)))
    return near.number("rope_theta"), far, int(size * near.number("partial_rotary_factor", share))


def _ratios(config: Metadata, layers: int) -> list[int]:
    if "layer_types" not in config and "compress_ratios" in config:
        return config.items("compress_ratios", int)[:layers]
    rates, usual = config.mapping("compress_rates"), {_SPARSE: 4, _HEAVY: 128}
    kinds = [_SPARSE if n > 2 and n % 2 else _HEAVY for n in range(layers)]
    kinds = config.items("layer_types", str, kinds)[:layers]
    return [rates.integer(kind, usual[kind]) if kind in usual else 0 for kind in kinds]
