"""From a GGUF file to the graph that embeds or scores whole inputs, without an output layer."""

from dataclasses import dataclass

from stretto import models
from stretto.base.errors import InputError, ModelError
from stretto.formats.constants import PoolingType
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.graph.attention import Attention
from stretto.graph.encoding import MeanPool, SpanAttention
from stretto.graph.experts import Experts
from stretto.graph.ops import GatherRows, Linear, Op
from stretto.graph.program import Graph, rewritten
from stretto.graph.step import AttentionMask
from stretto.models.config import Config
from stretto.models.encoders import ENCODERS
from stretto.models.encoders.embedding_gemma import EMBEDDING_GEMMA
from stretto.models.encoders.family import classifier, dense_layers
from stretto.models.known_keys import GGUF_KEYS, KnownKeys, check_gguf_keys
from stretto.models.lossy import LOSSLESS
from stretto.models.module import Model
from stretto.models.weights import Weights

RANK = "rank"  # the pooling of a reranker
_POOLINGS = {
    PoolingType.MEAN: "mean",
    PoolingType.CLS: "cls",
    PoolingType.LAST: "last",
    PoolingType.RANK: RANK,
}
_ENCODER_KEYS = KnownKeys(
    harmless=(
        "dense_?_feat_*",  # The tensors show these sizes.
        "normalize_embeddings",  # Ollama writes it, and Stretto's embeddings always have length 1.
    )
)


@dataclass(frozen=True)
class EncoderGraph:
    """A graph whose output `pooled` has a row for each input: its embedding, or its score."""

    graph: Graph
    config: Config
    pooling: str  # "mean", "cls" or "last"
    is_reranker: bool = False

    @property
    def width(self) -> int:
        return self.graph.outputs["pooled"].width

    def pooled_row(self, length: int) -> int:
        """The row that an input of this length must name as its logits row."""
        return 0 if self.pooling == "cls" else length - 1


def _pooling_under(metadata: Metadata, key: str) -> str | None:
    number = metadata.integer(key, 0, least=-1, most=PoolingType.RANK)
    return _POOLINGS.get(PoolingType(max(number, 0)))


def _own_keys(file: ModelFile) -> Metadata:
    return file.metadata.under(models.architecture(file))


def file_pooling(file: ModelFile) -> str | None:
    """How the file says to pool, if it is that of an embedding model or a reranker."""
    if models.architecture(file) in ENCODERS and "cls.output.weight" in file.tensors:
        return RANK
    return _pooling_under(_own_keys(file), "pooling_type")


def is_encoder(file: ModelFile) -> bool:
    """Whether the model generates no text. That holds for a decoder that reranks, too."""
    return models.architecture(file) in ENCODERS or file_pooling(file) == RANK


def trained_length(file: ModelFile) -> int:
    return _own_keys(file).integer("context_length")


def build_encoder(file: ModelFile, context: int, pooling: str | None = None) -> EncoderGraph:
    """The graph of a file that `is_encoder`. A `pooling` replaces the file's own."""
    name = models.architecture(file)
    own_pooling = file_pooling(file)
    if own_pooling == RANK and pooling:
        raise InputError(f"{file.path} is a reranker, so --pooling cannot apply to it", "pooling")
    if name not in ENCODERS:
        return _decoder_as_reranker(file, context)

    family = ENCODERS[name]
    known = GGUF_KEYS | _ENCODER_KEYS | family.keys
    metadata = known.respelled(_own_keys(file))
    if metadata.flag("attention.causal", False):
        raise metadata.error("attention.causal", "is true, but this architecture is an encoder")
    # `Config` refuses any model that cannot generate text.
    config = Config.read(
        metadata.with_values({"attention.causal": True}), context, LOSSLESS.pruning
    )
    model = Model(config, Weights(file))
    states = family.forward(model)
    if own_pooling == RANK:
        pooling = _pooling_under(metadata, "classifier.pooling_type") or family.head_pooling
        pooled = classifier(model, family, _pooled(states, pooling))
    else:
        if family is EMBEDDING_GEMMA and not pooling:
            _check_has_dense_layers(file)
        pooling = pooling or own_pooling or "mean"  # which sentence-transformers assumes too
        pooled = dense_layers(model, _pooled(states, pooling))
    model.weights.check_all_used()
    check_gguf_keys(config.metadata, known)
    return EncoderGraph(Graph({"pooled": pooled}), config, pooling, own_pooling == RANK)


def _check_has_dense_layers(file: ModelFile) -> None:
    """llama.cpp's converter leaves them out unless it is asked, and Stretto's never does."""
    if "dense_2.weight" not in file.tensors and "stretto.conversion.version" not in file.metadata:
        raise ModelError(
            f"{file.path} lacks EmbeddingGemma's dense layers, so its vectors are not the "
            "model's; use a file that has them, or serve this one with --pooling mean"
        )


def _pooled(states: Op, pooling: str) -> Op:
    return MeanPool(states) if pooling == "mean" else GatherRows(states)


def _without_kv_cache(model: Model, file: ModelFile) -> Op | None:
    """A decoder's last hidden states, or None if its layers need a cache or have experts."""

    def change(op: Op) -> Op:
        if not isinstance(op, Attention):
            return op
        cache = op.cache
        is_plain = op.sinks is None and not op.softcap and op.mask is AttentionMask.CAUSAL
        if not (is_plain and isinstance(cache.values, Op)):
            return op
        before = None if cache.window is None else cache.window - 1
        return SpanAttention(op.queries, cache.keys, cache.values, cache.heads, op.scale, before, 0)

    logits = models.family_of(file).forward(model)
    states = rewritten(models.output_layer_of(logits).x, change)
    graph = Graph({"states": states})
    if graph.cache_kinds or any(isinstance(op, Experts) for op in graph.ops):
        return None
    return states


def decoder_as_encoder(file: ModelFile, context: int, pooling: str) -> EncoderGraph | None:
    """The embeddings of a decoder whose file has been checked, if it can do without a cache."""
    config = models.read_config(file, context)
    states = _without_kv_cache(Model(config, Weights(file)), file)
    if states is None:
        return None
    return EncoderGraph(Graph({"pooled": _pooled(states, pooling)}), config, pooling)


def _decoder_as_reranker(file: ModelFile, context: int) -> EncoderGraph:
    """Qwen3-Reranker. Its score is the logit of "yes" less that of "no", after its prompt."""
    config = models.read_config(file, context)
    weights = Weights(file)
    is_qwen3 = models.architecture(file) == "qwen3"
    states = _without_kv_cache(Model(config, weights), file) if is_qwen3 else None
    if states is None:
        raise ModelError(f"{file.path} is a reranker of a kind that Stretto does not run")
    if "cls.output.weight" in weights:
        if config.metadata.items("classifier.output_labels", str, ["yes", "no"]) != ["yes", "no"]:
            raise config.metadata.error("classifier.output_labels", "should be yes and no")
        head = weights.tensor("cls.output.weight", 2, states.width)
        answer_rows = [0, 1]
    else:
        name = "output.weight" if "output.weight" in weights else "token_embd.weight"
        head = weights.tensor(name, None, states.width)
        tokens = file.metadata.items("tokenizer.ggml.tokens", str)[: head.rows]
        if "yes" not in tokens or "no" not in tokens:
            raise ModelError(f"{file.path} is a reranker, but lacks the tokens yes and no")
        answer_rows = [tokens.index("yes"), tokens.index("no")]
    last = GatherRows(states)
    yes, no = (Linear(last, head.slice(row, 1)) for row in answer_rows)
    weights.check_all_used()
    models.check_keys(file, config)
    return EncoderGraph(Graph({"pooled": yes + no * -1.0}), config, "last", is_reranker=True)
