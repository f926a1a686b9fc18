"""The steps from which the families put their recipes together."""

from collections.abc import Callable

from stretto.formats.metadata import Metadata
from stretto.models.config import MAX_HEAD_SIZE, MAX_LAYERS
from stretto.models.conversion.recipe import Recipe, Transform, Values
from stretto.models.conversion.rope import add_rope, rope_parameters
from stretto.models.mixture import Gating

LAYER = r".*layers\.(\d+)\."  # matches a tensor's name up to its layer, and captures the index
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")  # transformers' names for one function


def require(config: Metadata, key: str, value: object) -> None:
    """Refuse a config that gives the key any other value."""
    if config.get(key) not in (None, value):
        raise config.error(key, f"is {config.get(key)!r:.40}; this family runs with {value!r}")


def base_recipe(architecture: str, config: Metadata, rope: Metadata | None = None) -> Recipe:
    """The keys that every family has: its sizes, its norm's epsilon and its RoPE."""
    require(config, "hidden_act", "silu")
    hidden_size = config.integer("hidden_size")
    heads = config.integer("num_attention_heads")
    head_size = config.integer("head_dim", hidden_size // heads, most=MAX_HEAD_SIZE)
    metadata = {
        "block_count": config.integer("num_hidden_layers", most=MAX_LAYERS),
        "context_length": config.integer("max_position_embeddings"),
        "embedding_length": hidden_size,
        "feed_forward_length": config.integer("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.integer("num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6, least=0),
    }
    recipe = Recipe(architecture, metadata)
    add_rope(recipe, rope or rope_parameters(config))
    return recipe


def layer_norm_recipe(architecture: str, config: Metadata, epsilon_key: str) -> Recipe:
    """The base recipe of a family with LayerNorm, whose config has its epsilon under this key."""
    recipe = base_recipe(architecture, config)
    del recipe.metadata["attention.layer_norm_rms_epsilon"]
    recipe.metadata["attention.layer_norm_epsilon"] = config.number(epsilon_key, least=0)
    return recipe


def with_gelu(config: Metadata, key: str = "hidden_act") -> Metadata:
    """The config as `base_recipe` takes it, for a family whose activation is GELU by tanh."""
    if config.get(key) not in _TANH_GELUS:
        require(config, key, _TANH_GELUS[0])
    return config.with_values({"hidden_act": None})


def interleaved_recipe(architecture: str, config: Metadata, rope: Metadata | None = None) -> Recipe:
    """The base recipe of a family whose GGUF files pair neighbouring values for RoPE.

    transformers pairs a head's two halves, so the rows of queries and keys are interleaved.
    """
    recipe = base_recipe(architecture, config, rope)
    head_size = recipe.metadata["attention.key_length"]
    pairs = recipe.metadata["rope.dimension_count"] // 2
    order = [row for pair in range(pairs) for row in (pair, pair + pairs)]
    order += range(2 * pairs, head_size)

    def interleave(values: Values) -> Values:
        by_head = values.reshape(-1, head_size, *values.shape[1:])
        return by_head[:, order].reshape(values.shape)

    for name in ("attn_q.weight", "attn_k.weight", "attn_q.bias", "attn_k.bias"):
        recipe.transforms[name] = interleave
    return recipe


def layer_types(config: Metadata, layers: int, known: tuple[str, ...]) -> list[str]:
    """The kind of each layer, or an empty list if the config does not list them."""
    kinds = config.items("layer_types", str, [])
    for kind in kinds:
        if kind not in known:
            raise config.error("layer_types", f"has {kind[:40]!r}, which this family lacks")
    if kinds and len(kinds) != layers:
        raise config.error("layer_types", f"does not cover the {layers} layers")
    return kinds


def add_sliding_window(
    recipe: Recipe, config: Metadata, is_windowed: Callable[[int], bool] = lambda layer: True
) -> None:
    """`is_windowed` tells which layers have the window, unless the config lists them."""
    layers = recipe.metadata["block_count"]
    kinds = layer_types(config, layers, ("sliding_attention", "full_attention"))
    pattern = [kind == "sliding_attention" for kind in kinds]
    pattern = pattern or [is_windowed(layer) for layer in range(layers)]
    if config.get("sliding_window") and any(pattern):
        recipe.metadata["attention.sliding_window"] = config.integer("sliding_window")
        recipe.metadata["attention.sliding_window_pattern"] = pattern


def halves(first: str, second: str) -> dict[str, Transform]:
    """A split of a matrix into its upper and its lower half, with these endings."""
    return {first: lambda x: x[: len(x) // 2], second: lambda x: x[len(x) // 2 :]}


def add_experts(recipe: Recipe, config: Metadata, used_key: str = "num_experts_per_tok") -> None:
    """A checkpoint has tensors for each expert, or one for all with gate and up together."""
    size_key = "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
    recipe.metadata |= {
        "expert_count": config.integer("num_experts"),
        "expert_used_count": config.integer(used_key),
        "expert_feed_forward_length": config.integer(size_key),
    }
    experts = rf"{LAYER}(?:\w+\.)?experts\."
    recipe.renames |= {
        rf"{experts}(\d+)\.(\w+)_proj\.weight": r"blk.\1.ffn_\3_exps.weight#\2",
        rf"{experts}(\w+)_proj(\.weight)?$": r"blk.\1.ffn_\2_exps.weight",
        rf"{experts}(\w+)_proj_(bias|blocks|scales)$": r"blk.\1.ffn_\2_exps.\3",
        r"e_score_correction_bias": "e_score_correction.bias",
    }
    recipe.splits["gate_up_exps.weight"] = halves("gate_exps.weight", "up_exps.weight")


def add_expert_weights(recipe: Recipe, config: Metadata) -> None:
    """How experts are weighed, under the names that DeepSeek's configs gave these keys."""
    recipe.metadata |= {
        "expert_shared_count": config.integer("n_shared_experts", 0, least=0),
        "expert_weights_scale": config.number("routed_scaling_factor", 1.0),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
    }


def add_sigmoid_routing(recipe: Recipe, config: Metadata) -> None:
    """DeepSeek-V3's router: sigmoid scores, a bias for the choice, and groups of experts."""
    add_expert_weights(recipe, config)
    recipe.metadata |= {
        "expert_gating_func": Gating.SIGMOID.value,
        "expert_group_count": config.integer("n_group", 1),
        "expert_group_used_count": config.integer("topk_group", 1),
    }


def add_mtp_layer(recipe: Recipe) -> None:
    """The names of an MTP block that is stored as one more layer, as DeepSeek-V3's is."""
    recipe.renames |= {
        rf"{LAYER}(eh_proj|enorm|hnorm|embed_tokens)\.": r"blk.\1.nextn.\2.",
        rf"{LAYER}shared_head\.(head|norm)\.": r"blk.\1.nextn.shared_head_\2.",
    }
