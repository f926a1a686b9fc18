"""Writes a model at its true size with random F16 weights, for llama-quantize and then timing.

python random_model.py gemma3-270m|gemma3-1b|qwen3.5-0.8b OUT.gguf
"""

import sys

import gguf
import numpy as np


def feed_forward(width, hidden):
    return {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}


def attention(width, heads, kv_heads, size, gated=False):
    return {
        "attn_q": ((1 + gated) * heads * size, width),
        **dict.fromkeys(("attn_k", "attn_v"), (kv_heads * size, width)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size,)),
        "attn_output": (width, heads * size),
    }


def sizes(width, hidden, heads, kv_heads, size):
    names = ("head_count", "head_count_kv", "key_length", "value_length")
    values = zip(names, (heads, kv_heads, size, size), strict=True)
    keys = {f"attention.{name}": value for name, value in values}
    return keys | {"embedding_length": width, "feed_forward_length": hidden}


def gemma3(count, width, hidden):
    norms = dict.fromkeys(
        ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (width,)
    )
    layer = norms | attention(width, 4, 1, 256) | feed_forward(width, hidden)
    keys = sizes(width, hidden, 4, 1, 256) | {"attention.sliding_window": 512}
    return "gemma3", 262_144, keys, [layer] * count


def qwen35(count, width, hidden):
    shared = dict.fromkeys(("attn_norm", "post_attention_norm"), (width,)) | feed_forward(
        width, hidden
    )
    delta_net = {
        "attn_qkv": (6144, width),
        "attn_gate": (2048, width),
        **dict.fromkeys(("ssm_alpha", "ssm_beta"), (16, width)),
        **dict.fromkeys(("ssm_a", "ssm_dt"), (16,)),
        "ssm_conv1d": (6144, 4),
        "ssm_norm": (128,),
        "ssm_out": (width, 2048),
    }
    names = ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
    keys = {f"ssm.{name}": n for name, n in zip(names, (4, 128, 16, 16, 2048), strict=True)}
    keys |= sizes(width, hidden, 8, 2, 256)
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    gated = attention(width, 8, 2, 256, gated=True)
    return (
        "qwen35",
        248_320,
        keys,
        [shared | (delta_net if (n + 1) % 4 else gated) for n in range(count)],
    )


MODELS = {
    "gemma3-270m": gemma3(18, 640, 2048),
    "gemma3-1b": gemma3(26, 1152, 6912),
    "qwen3.5-0.8b": qwen35(24, 1024, 3584),
}


def main(model, path):
    (architecture, vocabulary, keys, layers), rng = MODELS[model], np.random.default_rng(0)
    writer, width = gguf.GGUFWriter(path, architecture), keys["embedding_length"]
    for key, value in (keys | {"block_count": len(layers), "context_length": 32_768}).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    words = [f"w{n}" for n in range(vocabulary - 259)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *words])
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(words)])

    shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    for n, layer in enumerate(layers):
        shapes |= {f"blk.{n}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        noise = 0.02 * rng.standard_normal(shape, np.float32)
        if name.endswith("ssm_a"):
            writer.add_tensor(name, noise - 0.1)
        elif name.endswith(("ssm_dt", "conv1d")):
            writer.add_tensor(f"{name}.{'bias' if len(shape) == 1 else 'weight'}", 20 * noise)
        else:
            writer.add_tensor(
                f"{name}.weight", 1 + noise if len(shape) == 1 else noise.astype("f2")
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
