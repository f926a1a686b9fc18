"""BERT, RoBERTa and XLM-RoBERTa: learned positions, and a LayerNorm after each residual sum."""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Elementwise, Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import require
from stretto.models.encoders.family import (
    EncoderFamily,
    activation,
    bidirectional_attention,
    encoder_recipe,
    is_classifier,
    with_token_types,
)
from stretto.models.encoders.outliers import with_outliers_in_f32
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import embed, embed_positions, layer_norm, linear
from stretto.models.module import Model


def forward(model: Model) -> Op:
    function = activation(model.metadata, "hidden_activation", "gelu")
    x = with_token_types(model, embed(model)) + embed_positions(model)
    x = layer_norm(model, "token_embd_norm", x)
    for layer in model.layers():
        x = layer_norm(layer, "attn_output_norm", x + bidirectional_attention(layer, x))
        up = linear(layer, "ffn_up", x, layer.config.intermediate_size)
        down = linear(layer, "ffn_down", Elementwise(function, up), x.width)
        x = layer_norm(layer, "layer_output_norm", x + down)
    return with_outliers_in_f32(x)


_LAYER_TENSORS = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}


def recipe(architecture: str, config: Metadata) -> Recipe:
    require(config, "position_embedding_type", "absolute")
    require(config, "is_decoder", False)
    recipe = encoder_recipe(architecture, config, "layer_norm_eps")
    activation(config, "hidden_act", "gelu")
    recipe.metadata["hidden_activation"] = config.text("hidden_act", "gelu")
    recipe.renames = {
        r"^(bert|roberta)\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        # The heads of pre-training, and buffers that only count.
        r"^(cls\.|lm_head\.|embeddings\.(position|token_type)_ids).*": "",
        r"^embeddings\.word_embeddings": "=token_embd",
        r"^embeddings\.position_embeddings": "=position_embd",
        r"^embeddings\.token_type_embeddings": "=token_types",
        r"^embeddings\.LayerNorm": "=token_embd_norm",
        **{
            rf"^encoder\.layer\.(\d+)\.{theirs}\.": rf"blk.\1.{ours}."
            for theirs, ours in _LAYER_TENSORS.items()
        },
    }
    if is_classifier(config):
        # BERT's classifier reads the pooler. RoBERTa's has a dense layer of its own.
        has_pooler = config.get("model_type") == "bert"
        recipe.renames |= {
            r"^pooler\.dense(.*)": r"=cls\1" if has_pooler else "",
            r"^classifier\.dense": "=cls",
            r"^classifier(\.out_proj)?": "=cls.output",
        }
    else:
        recipe.renames[r"^pooler\..*"] = ""  # sentence-transformers pools the hidden states.
    return recipe


def roberta_recipe(architecture: str, config: Metadata) -> Recipe:
    """RoBERTa's first position is the one after its padding token's id."""
    converted = recipe(architecture, config)
    positions = converted.metadata["context_length"]
    skipped = config.integer("pad_token_id", 1, least=0, most=positions - 2) + 1
    converted.metadata["context_length"] = positions - skipped
    converted.transforms["position_embd.weight"] = lambda table: table[skipped:]
    return converted


_DEFAULTS = {
    **default_sizes(layers=12, hidden=768, intermediate=3072, heads=12, context=512),
    "layer_norm_eps": 1e-12,
}
CONFIG_KEYS = KnownKeys(
    harmless=(
        "*dropout_prob",
        "directionality",
        "gradient_checkpointing",
        "output_past",
        "pooler_*",
        "type_vocab_size",  # The table shows it.
        # These name a function for sentence-transformers to apply to the raw scores.
        "sbert_ce_default_activation_function",
        "sentence_transformers",
    )
)
_ROBERTA = CheckpointType(roberta_recipe, _DEFAULTS, CONFIG_KEYS)

BERT = EncoderFamily(
    architecture="bert",
    forward=forward,
    checkpoints={
        "bert": CheckpointType(recipe, _DEFAULTS, CONFIG_KEYS),
        "roberta": _ROBERTA,
        "xlm-roberta": _ROBERTA,
    },
)
