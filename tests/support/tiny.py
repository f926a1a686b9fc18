"""Tiny random models, made on the spot: checkpoints, tensors and GGUF files."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from stretto.formats.blocks import FloatFormat
from stretto.formats.held_file import HeldFile
from stretto.formats.model_file import Tensor
from stretto.formats.weights import FORMATS
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert import convert
from stretto.text.vocabulary import LETTER_OF_BYTE

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r", "Ġ a", "o n", "r e", "Ã ©", "l l"]
TOKENS = [*SPECIAL, *(LETTER_OF_BYTE[b] for b in range(256)), *(m.replace(" ", "") for m in MERGES)]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "vocab_size": len(TOKENS),
}


THINKING = CHATML + "{% if enable_thinking %}<think>\n{% endif %}{# </think> #}"


def added_token(number, content, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": content, "special": True, **plain, **flags}


def tokenizer_json(**changes):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [added_token(n, token) for n, token in enumerate(SPECIAL)],
        "pre_tokenizer": byte_level | {"use_regex": True},
        "decoder": byte_level | {"use_regex": True},
        "model": {"type": "BPE", "vocab": {t: n for n, t in enumerate(TOKENS)}, "merges": MERGES},
    } | changes


def write_tokenizer(folder, pipeline=None, template=CHATML):
    settings = {"tokenizer_class": "GPT2Tokenizer", "chat_template": template}
    settings |= {"bos_token": SPECIAL[0], "eos_token": SPECIAL[2], "unk_token": SPECIAL[0]}
    (folder / "tokenizer.json").write_text(json.dumps(pipeline or tokenizer_json()))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder, seed=0, pipeline=None, template=CHATML, **changes):
    """A Llama or Mistral checkpoint, as Hugging Face lays it out."""
    config, rng = LLAMA | changes, np.random.default_rng(seed)
    width, hidden = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    shapes["lm_head"] = shapes["model.embed_tokens"]
    for layer in range(config["num_hidden_layers"]):
        shapes |= {
            f"model.layers.{layer}.{name}": shape
            for name, shape in {
                "input_layernorm": (width,),
                "post_attention_layernorm": (width,),
                "self_attn.q_proj": (queries, width),
                "self_attn.k_proj": (keys, width),
                "self_attn.v_proj": (keys, width),
                "self_attn.o_proj": (width, queries),
                "mlp.gate_proj": (hidden, width),
                "mlp.up_proj": (hidden, width),
                "mlp.down_proj": (width, hidden),
            }.items()
        }
    tensors = {f"{name}.weight": draw_weight(rng, shape) for name, shape in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, pipeline, template)
    return folder


def draw_weight(rng, shape):
    """Large enough, and for vectors far enough from 0 and 1, that every part moves the logits."""
    if len(shape) == 1:
        return rng.uniform(0.4, 1.6, shape).astype(np.float32)
    return (1.5 * rng.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)


def write_model(folder, type="Q8_0", **changes):
    path = folder / "tiny.gguf"
    convert(Checkpoint.in_folder(write_checkpoint(folder / "source", **changes)), path, type)
    return path


def oracle_values(data, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, gguf.GGMLQuantizationType[name])


def random_tensor(folder, rng, name, rows, columns):
    """Random blocks whose scales are sane, and the values that the gguf package reads in them."""
    format = FORMATS[name]
    if isinstance(format, FloatFormat):
        values = rng.standard_normal((rows, columns)).astype(np.float32)
        data = gguf.quantize(values, gguf.GGMLQuantizationType[name]).view(np.uint8)
    else:
        count = rows * columns // format.length
        blocks = rng.integers(0, 256, (40 * count + 200, format.size), dtype=np.uint8)
        largest = np.abs(oracle_values(blocks, name)).max(axis=1)
        data = blocks[(largest > 0.02) & (largest < 50)][:count].reshape(rows, -1)
    path = folder / f"{name}-{rng.integers(2**62)}.bin"
    data.tofile(path)
    return Tensor(name, (rows, columns), format, HeldFile(path), 0), oracle_values(data, name)


def rewrite(source, path, metadata=None, tensors=None, **writer_options):
    """A copy of a GGUF file with some keys and tensors changed; None drops one."""
    reader = gguf.GGUFReader(source)
    fields = {key: f for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: field.contents() for key, field in fields.items()} | (metadata or {})
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), **writer_options)
    for key, value in values.items():
        if value is not None:
            kind = (
                gguf.GGUFValueType.get_type(value)
                if key in (metadata or {})
                else fields[key].types[0]
            )
            is_wide = key in fields and fields[key].types[1:] == [gguf.GGUFValueType.UINT64]
            writer.add_key_value(key, value, kind, fields[key].types[1] if is_wide else None)
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
