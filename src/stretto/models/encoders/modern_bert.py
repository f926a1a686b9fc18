"""ModernBERT: pre-norm layers with RoPE and a gated MLP, two of three with a sliding window."""

from stretto.formats.constants import PoolingType
from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.rope import unscaled_rope
from stretto.models.encoders.bert import CONFIG_KEYS
from stretto.models.encoders.family import (
    EncoderFamily,
    activation,
    bidirectional_attention,
    encoder_recipe,
    is_classifier,
)
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import embed, feed_forward, layer_norm
from stretto.models.module import Model
from stretto.models.rope import scaled_rotations, unscaled_window_rotations

_WINDOW_PERIOD = 3
_GATED = {"gelu_erf": "geglu_erf", "gelu": "geglu", "silu": "swiglu"}
_HEAD_POOLINGS = {"cls": PoolingType.CLS, "mean": PoolingType.MEAN}


def forward(model: Model) -> Op:
    gated = _GATED.get(activation(model.metadata, "hidden_activation", "gelu"))
    if gated is None:
        raise model.metadata.error("hidden_activation", "is not one that an MLP's gate can have")
    full_rotations = scaled_rotations(model)
    window_rotations = unscaled_window_rotations(model, model.config.rotary_size)
    windows = model.config.sliding_windows(_WINDOW_PERIOD, first_full=0)
    x = layer_norm(model, "token_embd_norm", embed(model))
    for layer, window in zip(model.layers(), windows, strict=True):
        normed = layer_norm(layer, "attn_norm", x) if layer.index else x
        rotations = window_rotations if window else full_rotations
        x += bidirectional_attention(layer, normed, rotations, window=window)
        x += feed_forward(layer, layer_norm(layer, "ffn_norm", x), gated)
    return layer_norm(model, "output_norm", x)


_LAYER_TENSORS = {
    "attn_norm": "attn_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.Wo": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.Wi": "ffn_up",
    "mlp.Wo": "ffn_down",
}


def _rope_base(config: Metadata, layer_kind: str, older_key: str) -> float:
    return unscaled_rope(config, layer_kind).number("rope_theta", config.number(older_key))


def recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = encoder_recipe(architecture, config, "norm_eps")
    period = config.integer("global_attn_every_n_layers", _WINDOW_PERIOD)
    by_period = [layer % period != 0 for layer in range(recipe.metadata["block_count"])]
    listed = [kind == "sliding_attention" for kind in config.items("layer_types", str, [])]
    activation(config, "hidden_activation", "gelu")
    recipe.metadata |= {
        "hidden_activation": config.text("hidden_activation", "gelu"),
        "attention.sliding_window": config.integer("local_attention", 128),
        "attention.sliding_window_pattern": period if listed in ([], by_period) else listed,
        "rope.freq_base": _rope_base(config, "full_attention", "global_rope_theta"),
        "rope.freq_base_swa": _rope_base(config, "sliding_attention", "local_rope_theta"),
    }
    recipe.renames = {
        r"^model\.": "",
        r"^embeddings\.tok_embeddings": "=token_embd",
        r"^embeddings\.norm": "=token_embd_norm",
        r"^final_norm": "=output_norm",
        **{
            rf"^layers\.(\d+)\.{theirs}\.": rf"blk.\1.{ours}."
            for theirs, ours in _LAYER_TENSORS.items()
        },
    }
    if not is_classifier(config):
        recipe.renames[r"^(head|decoder)\..*"] = ""  # the head of pre-training
        return recipe
    recipe.renames |= {
        r"^head\.dense": "=cls",
        r"^head\.norm": "=cls.norm",
        r"^classifier": "=cls.output",
    }
    pooling = config.text("classifier_pooling", "cls")
    if pooling not in _HEAD_POOLINGS:
        raise config.error("classifier_pooling", f"is {pooling[:40]!r}, not cls or mean")
    recipe.metadata["classifier.pooling_type"] = _HEAD_POOLINGS[pooling].value
    recipe.metadata["classifier.activation"] = config.text("classifier_activation", "gelu")
    return recipe


_DEFAULTS = {
    **default_sizes(layers=22, hidden=768, intermediate=1152, heads=12, context=8192),
    "norm_eps": 1e-5,
    "global_rope_theta": 160_000.0,
    "local_rope_theta": 10_000.0,
}
_OWN_KEYS = KnownKeys(
    harmless=(
        "*_bias",  # The tensors show these.
        "classifier_*",
        "deterministic_flash_attn",
        "initializer_cutoff_factor",
        "reference_compile",
        "repad_logits_with_grad",
        "sparse_pred*",
        # Published configs have these, which transformers does not read for this model.
        "layer_norm_eps",
        "position_embedding_type",
    ),
    neutral={"rope_scaling": ()},
)

MODERN_BERT = EncoderFamily(
    architecture="modern-bert",
    forward=forward,
    checkpoints={"modernbert": CheckpointType(recipe, _DEFAULTS, CONFIG_KEYS | _OWN_KEYS)},
    keys=KnownKeys(repeats={"attention.layer_norm_rms_epsilon": "attention.layer_norm_epsilon"}),
    head_pooling="mean",  # Files from before the key existed are of gte-reranker, which has this.
    head_activation="gelu",
)
