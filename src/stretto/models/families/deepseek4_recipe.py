"""The conversion of DeepSeek-V4, whose checkpoints have their own names and no chat template."""

from stretto.formats.metadata import Metadata
from stretto.models.config import MAX_LAYERS
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.rope import rope_type, unscaled_rope
from stretto.models.conversion.steps import add_experts, base_recipe
from stretto.models.known_keys import KnownKeys
from stretto.models.mixture import Gating
from stretto.models.rope import DEFAULT_BASE, yarn_growth

_GATINGS = {
    "softmax": Gating.SOFTMAX,
    "sigmoid": Gating.SIGMOID,
    "sqrtsoftplus": Gating.ROOT_SOFTPLUS,
}
_INDEXED = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
# The first group of each pattern is the layer's index, which `_RENAMES` puts before it.
_LAYER_RENAMES = {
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
    r"ffn\.shared_experts\.w1": "ffn_gate_shexp",
    r"ffn\.experts\.(\d+)\.w1\.weight": r"ffn_gate_exps.weight#\2",
    r"ffn\.shared_experts\.w2": "ffn_down_shexp",
    r"ffn\.experts\.(\d+)\.w2\.weight": r"ffn_down_exps.weight#\2",
    r"ffn\.shared_experts\.w3": "ffn_up_shexp",
    r"ffn\.experts\.(\d+)\.w3\.weight": r"ffn_up_exps.weight#\2",
}
_RENAMES = {
    r"^model\.": "",
    r"^(mtp\.|aligner\.|image_|vision\.).*|.*\.bias_vl$": "",
    r"^embed(_tokens)?\.": "=token_embd.",
    r"^(lm_)?head\.": "=output.",
    r"^norm\.": "=output_norm.",
    r"^hc_head(?:_|\.hc_)(\w+)$": r"=output_hc_\1.weight",
    **{rf"^layers\.(\d+)\.{old}": rf"blk.\1.{new}" for old, new in _LAYER_RENAMES.items()},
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


def _recipe(architecture: str, config: Metadata) -> Recipe:
    layers = config.integer("num_hidden_layers", most=MAX_LAYERS)
    window_base, rotary_size, compressed_rope = _rope(config)
    dense_size = config.integer("intermediate_size", config.integer("moe_intermediate_size"))
    sizes = config.with_values({"intermediate_size": dense_size})
    recipe = base_recipe(architecture, sizes, compressed_rope)
    add_experts(recipe, config)
    recipe.named_like = "deepseek2"
    recipe.renames = dict(_RENAMES)
    recipe.template = _TEMPLATE
    scoring = config.text("scoring_func", "sqrtsoftplus")
    if scoring not in _GATINGS:
        raise config.error("scoring_func", f"is {scoring[:40]!r}, which Stretto does not know")
    hash_layers = config.integer("num_hash_layers", 3, least=0)
    if mlp_kinds := config.items("mlp_layer_types", str, []):
        hash_layers = [*mlp_kinds, "moe"].index("moe")
    limits = [config.number("swiglu_limit", 10.0, least=0)] * layers
    recipe.metadata |= {
        "rope.freq_base": window_base,
        "rope.dimension_count": rotary_size,
        "attention.compress_rope_freq_base": recipe.metadata["rope.freq_base"],
        "attention.compress_ratios": _compress_ratios(config, layers),
        "attention.sliding_window": config.integer("sliding_window", 128),
        "attention.q_lora_rank": config.integer("q_lora_rank", 1024),
        "attention.output_group_count": config.integer("o_groups", 8),
        "attention.output_lora_rank": config.integer("o_lora_rank", 1024),
        "attention.indexer.head_count": config.integer("index_n_heads", 64),
        "attention.indexer.key_length": config.integer("index_head_dim", 128),
        "attention.indexer.top_k": config.integer("index_topk", 512),
        "hyper_connection.count": config.integer("hc_mult", 4),
        "hyper_connection.sinkhorn_iterations": config.integer("hc_sinkhorn_iters", 20),
        "hyper_connection.epsilon": config.number("hc_eps", 1e-6, least=0),
        "hash_layer_count": min(hash_layers, layers),
        "expert_shared_count": config.integer("n_shared_experts", 1),
        "expert_gating_func": _GATINGS[scoring].value,
        "expert_weights_norm": True,
        "expert_weights_scale": config.number("routed_scaling_factor", 1.5),
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }
    return recipe


def _rope(config: Metadata) -> tuple[float, int, Metadata]:
    """The base of layers without compression, the rotated size, and the other layers' RoPE."""
    listed = config.mapping("rope_scaling")
    newer = config.mapping("rope_parameters")
    listed = listed if listed.values else newer
    head_size = config.integer("head_dim")
    share = config.integer("qk_rope_head_dim", head_size // 8) / head_size
    share = config.number("partial_rotary_factor", share)
    window_base = config.number("rope_theta", DEFAULT_BASE)
    compressed_base = config.number("compress_rope_theta", 160_000.0)
    if "main" not in listed or "compress" not in listed:
        scaling = listed.with_values({"main": None, "compress": None}).values
        values = {"attention_factor": 1.0, **scaling, "rope_theta": compressed_base}
        return window_base, int(head_size * share), Metadata(listed.source, values)

    window_rope = unscaled_rope(config.with_values({"rope_parameters": listed.values}), "main")
    share = window_rope.number("partial_rotary_factor", share)
    compressed = listed.mapping("compress")
    values = {"rope_theta": window_base, **compressed.values}
    if rope_type(compressed) == "yarn" and not compressed.get("mscale"):
        # Without the key, a GGUF file of this family means 1 and transformers means YaRN's own.
        values.setdefault("attention_factor", 1 + yarn_growth(compressed.number("factor", 1.0)))
    window_base = window_rope.number("rope_theta", window_base)
    return window_base, int(head_size * share), Metadata(compressed.source, values)


def _compress_ratios(config: Metadata, layers: int) -> list[int]:
    rates = config.mapping("compress_rates")
    ratios = {
        "sliding_attention": 0,
        _INDEXED: config.integer("compress_rate_csa", rates.integer(_INDEXED, 4)),
        _HEAVY: config.integer("compress_rate_hca", rates.integer(_HEAVY, 128)),
    }
    # Published configs name each layer's kind by its usual ratio.
    kind_of_ratio = {0: "sliding_attention", 4: _INDEXED, 128: _HEAVY}
    published = config.items("compress_ratios", int, [])[:layers]
    if published and "layer_types" not in config:
        return [ratios[kind_of_ratio[r]] if r in kind_of_ratio else r for r in published]
    usual = [_INDEXED if layer > 2 and layer % 2 else _HEAVY for layer in range(layers)]
    kinds = config.items("layer_types", str, usual)[:layers]
    for kind in kinds:
        if kind not in ratios:
            raise config.error("layer_types", f"has {kind[:40]!r}, which this family lacks")
    return [ratios[kind] for kind in kinds]


_DEFAULTS = {
    **default_sizes(layers=43, hidden=4096, intermediate=None, heads=64, context=1_048_576),
    "num_key_value_heads": 1,
    "head_dim": 512,
    "moe_intermediate_size": 2048,
    "num_experts": 256,
    "num_experts_per_tok": 6,
}

CHECKPOINT = CheckpointType(_recipe, _DEFAULTS, KnownKeys(neutral={"topk_method": ("noaux_tc",)}))
