"""EmbeddingGemma: the layers of Gemma 3, with attention in both directions."""

import math
from dataclasses import replace

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import Recipe
from stretto.models.encoders.family import EncoderFamily, bidirectional_attention
from stretto.models.families import gemma3
from stretto.models.layers import embed, feed_forward, head_norm, norm
from stretto.models.module import Model
from stretto.models.rope import scaled_rotations, unscaled_window_rotations

CONFIG_KEY = "use_bidirectional_attention"  # Only this tells its config.json from Gemma 3's.


def forward(model: Model) -> Op:
    config = model.config
    full_rotations = scaled_rotations(model)
    window_rotations = unscaled_window_rotations(model, config.rotary_size)
    windows = config.sliding_windows(gemma3.WINDOW_PERIOD)
    x = embed(model) * math.sqrt(config.hidden_size)
    for layer, window in zip(model.layers(), windows, strict=True):
        rotations = window_rotations if window else full_rotations
        normed = norm(layer, "attn_norm", x)
        y = bidirectional_attention(layer, normed, rotations, window=window, qk_norm=head_norm)
        x += norm(layer, "post_attention_norm", y)
        y = feed_forward(layer, norm(layer, "ffn_norm", x), "geglu")
        x += norm(layer, "post_ffw_norm", y)
    model.weights.skip("output.weight")
    return norm(model, "output_norm", x)


def recipe(architecture: str, config: Metadata) -> Recipe:
    recipe = gemma3.recipe(architecture, config.with_values({CONFIG_KEY: None}))
    recipe.metadata["attention.causal"] = not config.flag(CONFIG_KEY)
    recipe.named_like = "gemma3"
    recipe.renames[r"^(?=layers\.|embed_tokens\.|norm\.)"] = "model."
    return recipe


EMBEDDING_GEMMA = EncoderFamily(
    architecture="gemma-embedding",
    forward=forward,
    checkpoints={"gemma3_text": replace(gemma3.GEMMA3.checkpoints["gemma3_text"], recipe=recipe)},
)
