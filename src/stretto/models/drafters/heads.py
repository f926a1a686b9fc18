"""Heads for multi-token prediction (MTP), which a model's file may carry after its last layer.

From a token and the features that chose it, a head computes the next token and its features.
"""

from stretto.base.errors import InputError
from stretto.formats.model_file import ModelFile
from stretto.graph.ops import Embed, Input, Op, Sample
from stretto.graph.program import Graph
from stretto.models import architecture, check_keys, family_of, read_config
from stretto.models.drafters.network import Kind, Network, mismatch
from stretto.models.layers import embed, linear, output_layer
from stretto.models.module import Model
from stretto.models.weights import Weights


def has_head(file: ModelFile) -> bool:
    """Whether the file carries an MTP head that Stretto runs."""
    name = f"blk.{read_config(file, 1).layers}.nextn.eh_proj.weight"
    return family_of(file).mtp is not None and name in file.tensors


def next_token(target: ModelFile, file: ModelFile) -> Network:
    """The MTP head of `file`, with the target's embeddings and output layer unless it has any."""
    mtp = family_of(file).mtp
    if mtp is None or not has_head(file):
        message = f"{file.path.name} has no MTP head that Stretto runs; name a drafter with -md"
        raise InputError(message, "spec_type")
    own = read_config(file, 1)
    needed = read_config(target, 1)
    for what, ours, theirs in (
        ("the architecture", architecture(file), architecture(target)),
        ("a width of", own.hidden_size, needed.hidden_size),
        ("a layer count of", own.layers, needed.layers),
    ):
        if ours != theirs:
            raise mismatch(target, file, what, ours, theirs)

    def build(target_graph: Graph, context: int) -> Graph:
        config = read_config(file, context)
        block = Model(config, Weights(file)).layer(config.layers)
        model = Model(config, Weights(target))
        vocabulary = target_graph.vocabulary
        features = Input(target_graph.outputs["features"].width)
        embedding: Op = embed(model)
        if "nextn.embed_tokens.weight" in block.weights:
            shape = (vocabulary, config.hidden_size)
            embedding = Embed(block.weights.tensor("nextn.embed_tokens.weight", *shape))
        next_features, x = mtp.forward(block, model, embedding, features)
        if "nextn.shared_head_head.weight" in block.weights:
            logits = linear(block, "nextn.shared_head_head", x, vocabulary)
        else:
            logits = output_layer(model, x)
        check_keys(file, config)
        outputs = {"features": next_features, "logits": logits, "sample": Sample(logits)}
        return Graph(outputs, {"features": features})

    tap = needed.layers + 1 if mtp.reads_normed_features else needed.layers
    return Network(Kind.HEAD, file, build, taps=(tap,))
