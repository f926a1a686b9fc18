"""Gemma 4's drafter. Its layers have only queries, which attend to the target's KV caches."""

import math

from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.graph.attention import Attention
from stretto.graph.experts import ExpertPruning
from stretto.graph.ops import Concat, GatherRows, Input, Linear, Sample
from stretto.graph.program import Graph
from stretto.models import ASSISTANT, architecture, read_config
from stretto.models.config import Config
from stretto.models.conversion.recipe import CheckpointType, Recipe
from stretto.models.drafters.network import Kind, Network, mismatch
from stretto.models.families import gemma4
from stretto.models.families.gemma3 import WINDOW_PERIOD
from stretto.models.known_keys import GGUF_KEYS, KnownKeys, check_gguf_keys
from stretto.models.layers import embed, linear, norm
from stretto.models.module import Model
from stretto.models.weights import Weights

# All its layers share caches, and its logits have no cap, whatever the file says.
_GGUF_KEYS = GGUF_KEYS | KnownKeys(
    harmless=("attention.shared_kv_layers", "final_logit_softcapping")
)


def network(target: ModelFile, file: ModelFile) -> Network:
    if architecture(target) != "gemma4":
        raise mismatch(target, file, "the architecture", "gemma4", architecture(target))
    metadata = _GGUF_KEYS.respelled(file.metadata.under(ASSISTANT))
    target_model = Model(read_config(target, 1), Weights(target))
    width = metadata.integer("embedding_length_out")
    if width != target_model.config.hidden_size:
        raise mismatch(target, file, "a width of", width, target_model.config.hidden_size)

    def build(target_graph: Graph, context: int) -> Graph:
        model = Model(Config.read(metadata, context, ExpertPruning()), Weights(file))
        hidden_size = model.config.hidden_size
        features = Input(width)
        # Of the target's caches, the last with a sliding window and the last without remain.
        windows = target_model.config.sliding_windows(WINDOW_PERIOD)
        attentions = [op for op in target_graph.ops if isinstance(op, Attention)]
        caches = {bool(window): op.cache for window, op in zip(windows, attentions, strict=True)}

        embedding = embed(target_model) * math.sqrt(width)
        x = linear(model, "nextn.pre_projection", Concat(embedding, features), hidden_size)
        x = gemma4.run_layers(model, x, caches, cache_owners=0)
        model.mark_final_state(x)
        x = GatherRows(norm(model, "output_norm", x))
        table = model.weights.tensor("token_embd.weight", target_graph.vocabulary, hidden_size)
        logits = Linear(x, table)
        next_features = linear(model, "nextn.post_projection", x, width)
        model.weights.skip("masked_embd")  # a short cut to the highest logits
        model.weights.check_all_used()
        check_gguf_keys(metadata, _GGUF_KEYS)
        outputs = {"features": next_features, "logits": logits, "sample": Sample(logits)}
        return Graph(outputs, {"features": features}, tuple(caches.values()))

    return Network(Kind.ASSISTANT, file, build)


def _recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = gemma4.recipe(architecture, config)
    recipe.is_drafter = True
    recipe.named_like = "gemma4"
    layers = recipe.metadata["block_count"]
    recipe.metadata |= {
        "embedding_length_out": config.integer("backbone_hidden_size"),
        "nextn_predict_layers": layers,
        "attention.shared_kv_layers": layers,
    }
    recipe.renames |= {
        r"^(pre|post)_projection": r"=nextn.\1_projection",
        r"^(masked_emb|lm_head).*": "",
    }
    return recipe


def _checkpoint_type(text_type: str, target_width: int) -> CheckpointType:
    """A drafter's config holds that of a small Gemma 4, and the width of its target."""
    text = gemma4.GEMMA4.checkpoints[text_type]
    defaults = {**text.defaults, "backbone_hidden_size": target_width}
    return CheckpointType(_recipe, defaults, text.keys)


CHECKPOINTS = {
    "gemma4_assistant": _checkpoint_type("gemma4_text", 1536),
    "gemma4_unified_assistant": _checkpoint_type("gemma4_unified_text", 3840),
}
