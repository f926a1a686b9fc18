"""Heads for multi-token prediction: from a token and the state that chose it, the next of both."""

import math
from functools import reduce

from stretto.base.errors import InputError
from stretto.formats.model_file import ModelFile
from stretto.graph.attention import Attention
from stretto.graph.experts import ExpertPruning
from stretto.graph.ops import Concat, Embed, GatherRows, Input, Linear, Norm, Op, Sample, Slice
from stretto.graph.program import Graph, wanted
from stretto.models import architecture, gemma4, nemotron_h, qwen4exp, qwen35, read_config
from stretto.models.config import Config
from stretto.models.drafters.network import Kind, Network, mismatch
from stretto.models.layers import attention, embed, linear, norm, output_layer, rotations
from stretto.models.sparse import streams
from stretto.models.weights import Weights


def _joined(c: Config, w: Weights, e: Op, features: Op) -> Op:
    both = Concat(norm(c, w, "nextn.enorm", e), norm(c, w, "nextn.hnorm", features))
    return linear(w, "nextn.eh_proj", both, c.hidden_size)[0]


def _qwen35(c: Config, w: Weights, e: Op, features: Op, whole: Weights) -> tuple[Op, Op]:
    x = qwen35.block(c, w, _joined(c, w, e, features), rotations(c, whole))
    if "nextn.shared_head_norm.weight" in w:
        x = wanted(norm(c, w, "nextn.shared_head_norm", x))
    else:
        x = wanted(norm(c, whole, "output_norm", x))
    return x, x


def _nemotron(c: Config, w: Weights, e: Op, features: Op, whole: Weights) -> tuple[Op, Op]:
    x = _joined(c, w, e, features)
    x += attention(c, w, norm(c, w, "attn_norm", x), None)
    x += nemotron_h.mixture(c, w, norm(c, w, "post_attention_norm", x))
    weight = w.vector("nextn.shared_head_norm.weight", c.hidden_size)
    x = wanted(Norm(x, weight, c.epsilon, is_centred=True))
    return x, x


def _qwen4exp(c: Config, w: Weights, e: Op, features: Op, whole: Weights) -> tuple[Op, Op]:
    """Its features are all the streams, and each is joined with the embedding."""
    if features.width != streams(c) * c.hidden_size:
        raise c.meta.error("hyper_connection.count", "differs from that of the model it serves")
    e, h = norm(c, w, "nextn.enorm", e), qwen4exp.stream_norm(c, w, "nextn.hnorm", features)
    pairs = (
        Concat(e, Slice(h, first, c.hidden_size)) for first in range(0, h.width, c.hidden_size)
    )
    x = reduce(Concat, (linear(w, "nextn.eh_proj", pair, c.hidden_size)[0] for pair in pairs))
    x = wanted(qwen4exp.block(c, w, x, rotations(c, whole)))
    return x, qwen4exp.merged(c, w, "nextn.hc_head", x)


# From an embedding and features, the next features and what the output layer reads.
_BLOCKS = {
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "nemotron_h_moe": _nemotron,
    "qwen4exp": _qwen4exp,
}


def has_head(file: ModelFile) -> bool:
    name = f"blk.{read_config(file, 1).layers}.nextn.eh_proj.weight"
    return architecture(file) in _BLOCKS and name in file.tensors


def next_token(target: ModelFile, file: ModelFile) -> Network:
    """The block behind the last layer of `file`, with the target's embeddings and output layer."""
    if not has_head(file):
        message = f"{file.path.name} has no MTP head that Stretto runs; name a drafter with -md"
        raise InputError(message, "spec_type")
    own, needed = read_config(file, 1), read_config(target, 1)
    for what, ours, theirs in (
        ("the architecture", architecture(file), architecture(target)),
        ("a width of", own.hidden_size, needed.hidden_size),
        ("a layer count of", own.layers, needed.layers),
    ):
        if ours != theirs:
            raise mismatch(target, file, what, ours, theirs)

    def build(trunk: Graph, context: int) -> Graph:
        c, whole = read_config(file, context).of_layer(own.layers), Weights(target)
        w, features = Weights(file, f"blk.{c.layers}."), Input(trunk.outputs["features"].width)
        e = embed(c, whole)
        if "nextn.embed_tokens.weight" in w:
            e = Embed(w.tensor("nextn.embed_tokens.weight", trunk.vocabulary, c.hidden_size))
        onward, x = _BLOCKS[architecture(file)](c, w, e, features, whole)
        if "nextn.shared_head_head.weight" in w:
            (logits,) = linear(w, "nextn.shared_head_head", x, trunk.vocabulary)
        else:
            logits = output_layer(c, whole, x)
        return Graph(
            {"features": onward, "logits": logits, "sample": Sample(logits)}, {"features": features}
        )

    is_normed = architecture(file) != "qwen4exp"
    return Network(Kind.HEAD, file, build, taps=(needed.layers + is_normed,))


def assistant(target: ModelFile, file: ModelFile) -> Network:
    """Gemma 4's: its layers have queries alone, for the target's last cache of their kind."""
    meta = file.metadata.under(file.metadata.text("general.architecture"))
    if architecture(target) != "gemma4":
        raise mismatch(target, file, "the architecture", "gemma4", architecture(target))
    needed, width = read_config(target, 1), meta.integer("embedding_length_out")
    if width != needed.hidden_size:
        raise mismatch(target, file, "a width of", width, needed.hidden_size)

    def build(trunk: Graph, context: int) -> Graph:
        c, w, features = Config.read(meta, context, ExpertPruning()), Weights(file), Input(width)
        read = [op.cache for op in trunk.ops if isinstance(op, Attention)]
        caches = dict(zip(map(bool, needed.windows(6)), read, strict=True))
        e = embed(needed, Weights(target)) * math.sqrt(width)
        (x,) = linear(w, "nextn.pre_projection", Concat(e, features), c.hidden_size)
        x = GatherRows(norm(c, w, "output_norm", gemma4.trunk(c, w, x, caches, owners=0)))
        logits = Linear(x, w.tensor("token_embd.weight", trunk.vocabulary, c.hidden_size))
        (onward,) = linear(w, "nextn.post_projection", x, width)
        w.skip("masked_embd")  # a short cut to the best logits
        w.check_all_used()
        outputs = {"features": onward, "logits": logits, "sample": Sample(logits)}
        return Graph(outputs, {"features": features}, tuple(caches.values()))

    return Network(Kind.ASSISTANT, file, build)
