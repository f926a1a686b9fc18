"""A family of encoders as one record, and the blocks that the families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stretto.formats.constants import PoolingType
from stretto.formats.metadata import Metadata
from stretto.graph.attention import Rope, Rotations
from stretto.graph.encoding import SpanAttention, TypeEmbed
from stretto.graph.ops import Elementwise, Linear, Op
from stretto.models.config import MAX_LAYERS
from stretto.models.conversion.recipe import CheckpointType, Recipe
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import NormLayer, layer_norm, linear, project_qkv
from stretto.models.module import Layer, Model

# transformers' names of activations, and those in `FUNCTIONS`. Its plain "gelu" is the exact one.
ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "silu": "silu",
    "tanh": "tanh",
}


@dataclass(frozen=True)
class EncoderFamily:
    """Everything that Stretto knows of one GGUF architecture of encoders."""

    architecture: str
    forward: Callable[[Model], Op]  # returns the last hidden state of every token
    checkpoints: Mapping[str, CheckpointType]  # those that convert to it, by `model_type`
    keys: KnownKeys = field(default_factory=KnownKeys)
    # What a cross-encoder's head does where the file does not say.
    head_pooling: str = "cls"
    head_activation: str = "tanh"


def activation(metadata: Metadata, key: str, default: str) -> str:
    """The function that a key names as transformers does."""
    name = metadata.text(key, default)
    if name not in ACTIVATIONS:
        raise metadata.error(key, f"is {name[:40]!r}, not one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def with_token_types(model: Model, x: Op) -> Op:
    if "token_types.weight" not in model.weights:
        return x
    width = model.config.hidden_size
    return x + TypeEmbed(model.weights.matrix("token_types.weight", width))


def bidirectional_attention(
    layer: Layer,
    x: Op,
    rotations: Rotations | None = None,
    *,
    window: int | None = None,
    qk_norm: NormLayer | None = None,
) -> Op:
    """Self-attention with its projections. A row sees half of a `window` on each side."""
    config = layer.config
    q, k, v = project_qkv(layer, x)
    if qk_norm:
        q = qk_norm(layer, "attn_q_norm", q)
        k = qk_norm(layer, "attn_k_norm", k)
    if rotations:
        q = Rope(q, rotations, config.key_size, interleaved=False)
        k = Rope(k, rotations, config.key_size, interleaved=False)
    reach = None if window is None else window // 2
    heads = SpanAttention(q, k, v, config.kv_heads, config.key_size**-0.5, reach, reach)
    return linear(layer, "attn_output", heads, config.hidden_size)


def dense_layers(model: Model, pooled: Op) -> Op:
    """The Dense modules of sentence-transformers, which follow the pooling."""
    for name in ("dense_2", "dense_3"):
        if f"{name}.weight" in model.weights:
            width = model.weights.tensor(f"{name}.weight", None, pooled.width).rows
            pooled = linear(model, name, pooled, width)
            key = f"{name}_activation"
            if key in model.metadata:
                pooled = Elementwise(activation(model.metadata, key, ""), pooled)
    return pooled


def classifier(model: Model, family: EncoderFamily, pooled: Op) -> Op:
    """A cross-encoder's score: a dense layer, any norm, and a projection to one value."""
    weights = model.weights
    if "cls.weight" not in weights:
        raise model.metadata.error(
            "classifier",
            "lacks its dense layer, which llama.cpp's converter leaves out of a BERT reranker, "
            "so its scores would be wrong; name the model's safetensors repository instead",
        )
    function = activation(model.metadata, "classifier.activation", family.head_activation)
    x: Op = Elementwise(function, linear(model, "cls", pooled, pooled.width))
    if "cls.norm.weight" in weights:
        x = layer_norm(model, "cls.norm", x)
    projection = weights.matrix("cls.output.weight", x.width)
    if projection.rows != 1:
        problem = f"has {projection.rows} labels; a reranker has one, which is its score"
        raise model.metadata.error("classifier", problem)
    return Linear(x, projection) + weights.vector("cls.output.bias", 1, otherwise=0.0)


def encoder_recipe(architecture: str, config: Metadata, epsilon_key: str) -> Recipe:
    """The keys of an encoder with LayerNorm. A sequence classifier becomes a reranker."""
    metadata: dict[str, Any] = {
        "block_count": config.integer("num_hidden_layers", most=MAX_LAYERS),
        "context_length": config.integer("max_position_embeddings"),
        "embedding_length": config.integer("hidden_size"),
        "feed_forward_length": config.integer("intermediate_size"),
        "attention.head_count": config.integer("num_attention_heads"),
        "attention.layer_norm_epsilon": config.number(epsilon_key, least=0),
        "attention.causal": False,
    }
    if is_classifier(config):
        metadata["pooling_type"] = PoolingType.RANK.value
    return Recipe(architecture, metadata)


def is_classifier(config: Metadata) -> bool:
    classes = config.items("architectures", str, [])
    return any(name.endswith("ForSequenceClassification") for name in classes)
