"""Write a model at its true size with random F16 weights, for llama-quantize and timing.

python random_model.py gemma3-270m|gemma3-1b|qwen3.5-0.8b OUT.gguf
"""

import sys
from typing import NamedTuple

import gguf
import numpy as np

HEAD_SIZE = 256


class Model(NamedTuple):
    architecture: str
    vocab_size: int
    metadata: dict  # the keys under the architecture's name
    layers: list  # for each layer, the shape of each tensor


def feed_forward(hidden_size, intermediate_size):
    return {
        "ffn_gate": (intermediate_size, hidden_size),
        "ffn_up": (intermediate_size, hidden_size),
        "ffn_down": (hidden_size, intermediate_size),
    }


def attention(hidden_size, heads, kv_heads, gated=False):
    query_size = heads * HEAD_SIZE
    return {
        "attn_q": (2 * query_size if gated else query_size, hidden_size),
        "attn_k": (kv_heads * HEAD_SIZE, hidden_size),
        "attn_v": (kv_heads * HEAD_SIZE, hidden_size),
        "attn_q_norm": (HEAD_SIZE,),
        "attn_k_norm": (HEAD_SIZE,),
        "attn_output": (hidden_size, query_size),
    }


def size_metadata(hidden_size, intermediate_size, heads, kv_heads):
    return {
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "embedding_length": hidden_size,
        "feed_forward_length": intermediate_size,
    }


def gemma3(num_layers, hidden_size, intermediate_size):
    norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    layer = dict.fromkeys(norms, (hidden_size,))
    layer |= attention(hidden_size, heads=4, kv_heads=1)
    layer |= feed_forward(hidden_size, intermediate_size)
    metadata = size_metadata(hidden_size, intermediate_size, heads=4, kv_heads=1)
    metadata["attention.sliding_window"] = 512
    return Model("gemma3", 262_144, metadata, [layer] * num_layers)


def qwen35(num_layers, hidden_size, intermediate_size):
    """Every fourth layer has gated attention, and the others have a Gated DeltaNet."""
    shared = dict.fromkeys(("attn_norm", "post_attention_norm"), (hidden_size,))
    shared |= feed_forward(hidden_size, intermediate_size)
    delta_net = {
        "attn_qkv": (6144, hidden_size),
        "attn_gate": (2048, hidden_size),
        "ssm_alpha": (16, hidden_size),
        "ssm_beta": (16, hidden_size),
        "ssm_a": (16,),
        "ssm_dt": (16,),
        "ssm_conv1d": (6144, 4),
        "ssm_norm": (128,),
        "ssm_out": (hidden_size, 2048),
    }
    gated = attention(hidden_size, heads=8, kv_heads=2, gated=True)
    metadata = {
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 16,
        "ssm.inner_size": 2048,
        **size_metadata(hidden_size, intermediate_size, heads=8, kv_heads=2),
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
    }
    layers = [shared | (gated if n % 4 == 3 else delta_net) for n in range(num_layers)]
    return Model("qwen35", 248_320, metadata, layers)


MODELS = {
    "gemma3-270m": gemma3(18, 640, 2048),
    "gemma3-1b": gemma3(26, 1152, 6912),
    "qwen3.5-0.8b": qwen35(24, 1024, 3584),
}


def add_metadata(writer, model):
    metadata = model.metadata | {"block_count": len(model.layers), "context_length": 32_768}
    for key, value in metadata.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{model.architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)


def add_vocabulary(writer, size):
    kind = gguf.TokenType
    tokens = {"<unk>": kind.UNKNOWN, "<s>": kind.CONTROL, "</s>": kind.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)}
    tokens |= {f"w{number}": kind.NORMAL for number in range(size - len(tokens))}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(map(int, tokens.values())))


def add_weights(writer, model):
    rng = np.random.default_rng(0)
    hidden_size = model.metadata["embedding_length"]
    shapes = {"token_embd": (model.vocab_size, hidden_size), "output_norm": (hidden_size,)}
    for number, layer in enumerate(model.layers):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        noise = 0.02 * rng.standard_normal(shape, np.float32)
        if name.endswith("ssm_a"):  # It must be negative, so that the state decays.
            writer.add_tensor(name, noise - 0.1)
        elif name.endswith("ssm_dt"):
            writer.add_tensor(f"{name}.bias", 20 * noise)
        elif name.endswith("conv1d"):
            writer.add_tensor(f"{name}.weight", 20 * noise)
        elif name.endswith("norm"):
            writer.add_tensor(f"{name}.weight", 1 + noise)
        else:
            writer.add_tensor(f"{name}.weight", noise.astype(np.float16))


def main(name, path):
    model = MODELS[name]
    writer = gguf.GGUFWriter(path, model.architecture)
    add_metadata(writer, model)
    add_vocabulary(writer, model.vocab_size)
    add_weights(writer, model)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
