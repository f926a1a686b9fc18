"""nomic-bert: BERT with RoPE and SwiGLU."""

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.rope import add_rope, rope_parameters
from stretto.models.conversion.steps import require
from stretto.models.encoders.bert import CONFIG_KEYS
from stretto.models.encoders.family import (
    EncoderFamily,
    bidirectional_attention,
    encoder_recipe,
    with_token_types,
)
from stretto.models.encoders.outliers import with_outliers_in_f32
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import embed, feed_forward, layer_norm
from stretto.models.module import Model
from stretto.models.rope import scaled_rotations


def forward(model: Model) -> Op:
    rotations = scaled_rotations(model)
    x = layer_norm(model, "token_embd_norm", with_token_types(model, embed(model)))
    for layer in model.layers():
        x = layer_norm(layer, "attn_output_norm", x + bidirectional_attention(layer, x, rotations))
        x = layer_norm(layer, "layer_output_norm", x + feed_forward(layer, x))
    return with_outliers_in_f32(x)


_LAYER_TENSORS = {
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
}


def recipe(architecture: str, config: Metadata) -> Recipe:
    require(config, "hidden_act", "silu")
    recipe = encoder_recipe(architecture, config, "layer_norm_eps")
    metadata = recipe.metadata
    head_size = metadata["embedding_length"] // metadata["attention.head_count"]
    require(config, "head_dim", head_size)
    metadata["attention.key_length"] = head_size
    add_rope(recipe, rope_parameters(config))
    recipe.renames = {
        r"^(nomic_)?bert\.": "",
        r"^(cls|pooler)\..*": "",
        r"^embeddings\.word_embeddings": "=token_embd",
        r"^embeddings\.token_type_embeddings": "=token_types",
        r"^emb_ln": "=token_embd_norm",
        **{
            rf"^encoder\.layers\.(\d+)\.{theirs}\.": rf"blk.\1.{ours}."
            for theirs, ours in _LAYER_TENSORS.items()
        },
    }
    return recipe


_DEFAULTS = {
    **default_sizes(layers=12, hidden=768, intermediate=3072, heads=12, context=2048),
    "layer_norm_eps": 1e-12,
    "rope_theta": 1000.0,
}
# The published configs come from Nomic's own code, which has GPT-2's names and many switches.
_OWN_KEYS = KnownKeys(
    aliases={
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "layer_norm_epsilon": "layer_norm_eps",
        "max_trained_positions": "max_position_embeddings",
        "rotary_emb_base": "rope_theta",
    },
    harmless=(
        "*_bias",
        "dense_seq_output",
        "fused_*",
        "n_positions",
        "pad_vocab_size_multiple",
        "reorder_and_upcast_attn",
        "rotary_scaling_factor",  # It applies only beyond the trained context.
        "summary_*",
        "use_flash_attn",
        "use_xentropy",
    ),
    neutral={
        "activation_function": ("swiglu",),
        "causal": (False,),
        "moe_every_n_layers": (0,),
        "parallel_block": (False,),
        "parallel_block_tied_norm": (False,),
        "prenorm": (False,),
        "rotary_emb_fraction": (1,),
        "rotary_emb_interleaved": (False,),
        "rotary_emb_scale_base": (),
        "scale_attn_by_inverse_layer_idx": (False,),
        "scale_attn_weights": (True,),
        "use_rms_norm": (False,),
    },
)

NOMIC_BERT = EncoderFamily(
    architecture="nomic-bert",
    forward=forward,
    checkpoints={"nomic_bert": CheckpointType(recipe, _DEFAULTS, CONFIG_KEYS | _OWN_KEYS)},
)
