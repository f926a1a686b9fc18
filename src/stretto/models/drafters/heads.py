"""Heads for multi-token prediction: from a token and the state that chose it, the next of both."""

import math

from stretto.base.errors import InputError
from stretto.formats.model_file import ModelFile
from stretto.graph.attention import Attention
from stretto.graph.experts import Thinning
from stretto.graph.ops import Embed, Given, Join, Linear, Norm, Op, Sample, Wanted
from stretto.graph.program import Graph, wanted
from stretto.models import architecture, gemma4, nemotron_h, qwen35, read_config
from stretto.models.config import Config
from stretto.models.drafters.network import Kind, Network, mismatch
from stretto.models.layers import attention, embed, linear, norm, output_layer, rotations
from stretto.models.weights import Weights


def _qwen35(c: Config, w: Weights, x: Op, whole: Weights) -> Op:
    x = qwen35.block(c, w, x, rotations(c, whole))
    if "nextn.shared_head_norm.weight" in w:
        return norm(c, w, "nextn.shared_head_norm", x)
    return norm(c, whole, "output_norm", x)


def _nemotron(c: Config, w: Weights, x: Op, whole: Weights) -> Op:
    x += attention(c, w, norm(c, w, "attn_norm", x), None)
    x += nemotron_h.mixture(c, w, norm(c, w, "post_attention_norm", x))
    return Norm(x, w.vector("nextn.shared_head_norm.weight", c.width), c.epsilon, is_centred=True)


_BLOCKS = {"qwen35": _qwen35, "qwen35moe": _qwen35, "nemotron_h_moe": _nemotron}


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
        ("a width of", own.width, needed.width),
        ("a layer count of", own.layers, needed.layers),
    ):
        if ours != theirs:
            raise mismatch(target, file, what, ours, theirs)

    def build(trunk: Graph, context: int) -> Graph:
        c, whole = read_config(file, context).of_layer(own.layers), Weights(target)
        w, features = Weights(file, f"blk.{c.layers}."), Given(c.width)
        e = embed(c, whole)
        if "nextn.embed_tokens.weight" in w:
            e = Embed(w.tensor("nextn.embed_tokens.weight", trunk.vocabulary, c.width))
        both = Join(norm(c, w, "nextn.enorm", e), norm(c, w, "nextn.hnorm", features))
        (x,) = linear(w, "nextn.eh_proj", both, c.width)
        x = wanted(_BLOCKS[architecture(file)](c, w, x, whole))
        if "nextn.shared_head_head.weight" in w:
            (logits,) = linear(w, "nextn.shared_head_head", x, trunk.vocabulary)
        else:
            logits = output_layer(c, whole, x)
        return Graph(
            {"features": x, "logits": logits, "sample": Sample(logits)}, {"features": features}
        )

    return Network(Kind.HEAD, file, build, taps=(needed.layers + 1,))


def assistant(target: ModelFile, file: ModelFile) -> Network:
    """Gemma 4's: its layers have queries alone, for the target's last cache of their kind."""
    meta = file.metadata.under(file.metadata.text("general.architecture"))
    if architecture(target) != "gemma4":
        raise mismatch(target, file, "the architecture", "gemma4", architecture(target))
    needed, width = read_config(target, 1), meta.integer("embedding_length_out")
    if width != needed.width:
        raise mismatch(target, file, "a width of", width, needed.width)

    def build(trunk: Graph, context: int) -> Graph:
        c, w, features = Config.read(meta, context, Thinning()), Weights(file), Given(width)
        read = [op.cache for op in trunk.ops if isinstance(op, Attention)]
        caches = dict(zip(map(bool, needed.windows(6)), read, strict=True))
        e = embed(needed, Weights(target)) * math.sqrt(width)
        (x,) = linear(w, "nextn.pre_projection", Join(e, features), c.width)
        x = Wanted(norm(c, w, "output_norm", gemma4.trunk(c, w, x, caches, owners=0)))
        logits = Linear(x, w.tensor("token_embd.weight", trunk.vocabulary, c.width))
        (onward,) = linear(w, "nextn.post_projection", x, width)
        w.skip("masked_embd")  # a short cut to the best logits
        w.check_all_used()
        outputs = {"features": onward, "logits": logits, "sample": Sample(logits)}
        return Graph(outputs, {"features": features}, tuple(caches.values()))

    return Network(Kind.ASSISTANT, file, build)
