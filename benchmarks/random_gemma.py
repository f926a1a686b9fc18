"""Writes Gemma 3 at its true size with random F16 weights, for llama-quantize and then timing.

python random_gemma.py 270m|1b OUT.gguf
"""

import sys

import gguf
import numpy as np

VOCABULARY, HEADS, HEAD_SIZE = 262_144, 4, 256
SIZES = {"270m": (18, 640, 2048), "1b": (26, 1152, 6912)}


def main(size, path):
    (layers, width, hidden), rng = SIZES[size], np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "gemma3")
    for key, value in {
        "block_count": layers,
        "context_length": 32_768,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 1,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.sliding_window": 512,
    }.items():
        writer.add_uint32(f"gemma3.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    words = [f"w{n}" for n in range(VOCABULARY - 259)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *words])
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(words)])

    shapes = {"token_embd": (VOCABULARY, width), "output_norm": (width,)}
    layer = {
        **dict.fromkeys(
            ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (width,)
        ),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (HEAD_SIZE,)),
        **dict.fromkeys(("attn_k", "attn_v"), (HEAD_SIZE, width)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (hidden, width)),
        "attn_q": (HEADS * HEAD_SIZE, width),
        "attn_output": (width, HEADS * HEAD_SIZE),
        "ffn_down": (width, hidden),
    }
    shapes |= {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    for name, shape in shapes.items():
        noise = 0.02 * rng.standard_normal(shape, np.float32)
        writer.add_tensor(f"{name}.weight", 1 + noise if len(shape) == 1 else noise.astype("f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
