"""EAGLE-3: one Llama layer that continues the target's hidden states from three depths.

A row has a token and the state from which that token was sampled. For a real token, the state is a
projection of the target's features. For a draft token, it is the head's own last output. So an
input row has room for both, side by side, and the part that does not apply is zeros.

The head usually scores only some of the target's tokens, which the tensor `d2t` lists. Its graph
therefore ends at the logits, and the drafter picks the tokens.
"""

import numpy as np
from numpy.typing import NDArray

from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.graph.experts import ExpertPruning
from stretto.graph.ops import Concat, Input, Op, Slice
from stretto.graph.program import Graph, gather_logits_rows
from stretto.models import EAGLE3, read_config
from stretto.models.config import Config
from stretto.models.conversion.recipe import CheckpointType, Recipe, Values
from stretto.models.conversion.steps import interleaved_recipe, require
from stretto.models.drafters.network import Kind, Network, mismatch
from stretto.models.families.llama import DEFAULTS
from stretto.models.known_keys import GGUF_KEYS, KnownKeys, check_gguf_keys
from stretto.models.layers import attention, embed, feed_forward, linear, norm, output_layer
from stretto.models.module import Model
from stretto.models.rope import scaled_rotations
from stretto.models.weights import Weights

_TAPS = 3
_GGUF_KEYS = GGUF_KEYS | KnownKeys(harmless=("target_hidden_size",))  # `fc` shows it.


def network(target: ModelFile, file: ModelFile) -> Network:
    metadata = _GGUF_KEYS.respelled(file.metadata.under(EAGLE3))
    target_model = Model(read_config(target, 1), Weights(target))
    target_width = target_model.config.hidden_size
    width = metadata.integer("embedding_length")
    metadata.integer("block_count", most=1)

    features_width = Weights(file).tensor("fc.weight", width, None).columns
    if features_width != _TAPS * target_width:
        raise mismatch(target, file, "a target width of", features_width // _TAPS, target_width)
    has_embeddings = "token_embd.weight" in file.tensors
    has_output_layer = "output.weight" in file.tensors
    if width != target_width and not (has_embeddings and has_output_layer):
        raise mismatch(target, file, "a width of", width, target_width)
    vocabulary = metadata.integer("vocab_size", target_model.vocabulary)
    if vocabulary != target_model.vocabulary:
        raise mismatch(target, file, "another vocabulary, of", vocabulary, target_model.vocabulary)
    taps = _taps(target, file, metadata, target_model.config.layers)
    scored_tokens = _scored_tokens(Weights(file), vocabulary)

    def build(target_graph: Graph, context: int) -> Graph:
        given_width = target_graph.outputs["features"].width
        if given_width != features_width:
            raise mismatch(target, file, "features of the width", features_width, given_width)
        model = Model(Config.read(metadata, context, ExpertPruning()), Weights(file))
        both = Input(features_width + width)
        features: Op = Slice(both, 0, features_width)
        if metadata.flag("norm_before_fc", False):
            features = norm(model, "enc.output_norm", features)
        state = linear(model, "fc", features, width) + Slice(both, features_width, width)

        next_state = _layer(model, embed(model if has_embeddings else target_model), state)
        next_state = gather_logits_rows(next_state)
        x = norm(model, "output_norm", next_state)
        if has_output_layer or "d2t" in model.weights:
            logits = linear(model, "output", x, len(scored_tokens))
        else:
            logits = output_layer(target_model, x)
        model.weights.skip("d2t")
        model.weights.check_all_used()
        check_gguf_keys(metadata, _GGUF_KEYS)
        return Graph({"features": next_state, "logits": logits}, {"features": both})

    return Network(Kind.EAGLE, file, build, tuple(taps), scored_tokens=scored_tokens)


def _layer(model: Model, embedding: Op, state: Op) -> Op:
    """A Llama layer whose attention reads the embedding beside the state."""
    layer = model.layer(0)
    layer.mark_input(state)
    normed_state = norm(layer, "attn_norm_2", state)
    both = Concat(norm(layer, "attn_norm", embedding), normed_state)
    x = normed_state if model.metadata.flag("norm_before_residual", False) else state
    x += attention(layer, both, scaled_rotations(model), interleaved_rope=True)
    return x + feed_forward(layer, norm(layer, "ffn_norm", x))


def _taps(target: ModelFile, file: ModelFile, metadata: Metadata, layers: int) -> list[int]:
    """The target's layers whose inputs are the features: by default a low, middle and high one."""
    taps = metadata.items("target_layers", int, [2, layers // 2, layers - 3])
    if len(taps) != _TAPS:
        raise metadata.error("target_layers", f"should name {_TAPS} layers")
    if min(taps) < 0 or max(taps) > layers:
        raise mismatch(target, file, "a target layer count of", f"at least {max(*taps, 3)}", layers)
    return taps


def _scored_tokens(weights: Weights, vocabulary: int) -> NDArray[np.int32]:
    """The target's token for each of the head's logits."""
    if "d2t" not in weights:
        return np.arange(vocabulary, dtype=np.int32)
    return weights.indices("d2t", None, stop=vocabulary)


def is_config(whole: Metadata) -> bool:
    """Whether a config.json is that of a head. Its `model_type`, if any, is that of its layer."""
    algorithm = whole.text("speculators_model_type", EAGLE3)
    return "draft_vocab_size" in whole and algorithm == EAGLE3


def flat_config(whole: Metadata) -> Metadata:
    """The config with the layer's keys at the top, where the `speculators` library nests them."""
    values = {**whole.values, **whole.mapping("transformer_layer_config").values}
    return Metadata(whole.source, values)


def _offsets_to_tokens(offsets: Values) -> Values:
    return (offsets + np.arange(len(offsets))).astype("<i4")


def _recipe(architecture: str, config: Metadata) -> Recipe:
    require(config, "num_hidden_layers", 1)
    recipe = interleaved_recipe(architecture, config)
    recipe.is_drafter = True
    recipe.named_like = "llama"
    # NVIDIA's and SpecForge's `eagle_config` names layers by their outputs.
    layers_before = config.mapping("eagle_config").items(_TAPS_KEY, int, [])
    recipe.metadata |= {
        "vocab_size": config.integer("vocab_size"),
        "target_layers": config.items(_TAPS_KEY, int, [layer + 1 for layer in layers_before]),
        "norm_before_residual": config.flag("norm_before_residual", False),
        "norm_before_fc": config.flag("norm_before_fc", False),
    }
    recipe.renames = {
        r"^(model\.)?(midlayer|layers\.0)\.": "model.layers.0.",
        r".*\.hidden_norm\.": "blk.0.attn_norm_2.",
        r"^(model\.)?fc\.": "=fc.",
        r"^(model\.)?input_norm\.": "=enc.output_norm.",
        r"^(norm|embed_tokens)\.": r"model.\1.",
        r"^d2t$": "=d2t",
        r"^t2d$": "",  # the inverse of d2t, for training
    }
    recipe.transforms["d2t"] = _offsets_to_tokens
    return recipe


_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
CHECKPOINT = CheckpointType(
    _recipe,
    DEFAULTS,
    KnownKeys(
        harmless=(
            *("draft_vocab_size", "target_hidden_size"),  # The tensors show these.
            *("speculators_*", "transformer_layer_config"),
            *("base_model_ep_plan", "has_no_defaults_at_init"),
        )
    ),
)
