"""A tiny DeepSeek-V4 in the form in which the real one is published."""

import json
import re
import shutil

import gguf
import numpy as np

from stretto.formats.model_file import open_model
from stretto.store.checkpoint import Checkpoint
from tests.support import tiny

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = np.array(
    [m / 512 for m in range(8)] + [(8 + n % 8) * 2.0 ** (n // 8 - 9) for n in range(119)]
)
_NAMES = {
    "model.": "",
    "embed_tokens": "embed",
    "hc_head.hc_": "hc_head_",
    "attn.norm": "attn.kv_norm",
}


def _nearest(levels, values):
    return np.abs(values[..., None] - levels).argmin(axis=-1).astype(np.uint8)


def fp8(values):
    """Codes, the exponents of their squares' scales, and what the two stand for."""
    rows, columns = np.indices(values.shape) // 128
    exponents = 120 + (np.arange(rows.max() + 1)[:, None] + 2 * np.arange(columns.max() + 1)) % 3
    scales = 2.0 ** (exponents[rows, columns] - 127)
    codes = _nearest(FP8, abs(values) / scales)
    signed = codes | (values < 0).astype(np.uint8) << 7
    return signed, exponents.astype(np.uint8), np.sign(values) * FP8[codes] * scales


def save(tensors, path):
    """Each is a type's name and an array. NumPy lacks some of those types."""
    header, data = {}, b""
    for name, (type, values) in tensors.items():
        offsets = [len(data), len(data := data + values.tobytes())]
        header[name] = {"dtype": type, "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def deepseek4(source, folder, *, has_fp8):
    """Experts in FP4, other matrices perhaps in FP8, older names of settings, and no template."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.gguf"))
    tensors = {}
    for name, tensor in Checkpoint.in_folder(source).tensors().items():
        for old, new in _NAMES.items():
            name = name.replace(old, new)
        scale = name.replace(".weight", ".scale")
        if name.endswith("tid2eid"):
            tensor.read_into(data := np.empty(tensor.size, np.uint8))
            tensors[name] = "I64", data.view("<i8").reshape(tensor.shape)
        elif ".experts." in name:
            codes = _nearest(FP4, tensor.values() * 16)
            tensors[name] = "I8", codes[:, ::2] | codes[:, 1::2] << 4
            tensors[scale] = "F8_E8M0", np.full_like(codes[:, ::32], 123)
        elif has_fp8 and re.search(r"attn\.w|shared_experts", name):
            codes, exponents, _ = fp8(tensor.values())
            tensors |= {name: ("F8_E4M3", codes), scale: ("F8_E8M0", exponents)}
        else:
            tensors[name] = "BF16", (tensor.values().view(np.uint32) >> 16).astype(np.uint16)
    save(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")["compress"]
    for key in ("layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor"):
        del config[key]
    kept = ("factor", "original_max_position_embeddings", "beta_fast")
    config["rope_scaling"] = {"type": "yarn"} | {key: scaling[key] for key in kept}
    config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "qk_rope_head_dim": 6}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder, template=None)
    return folder


def with_float_experts(source, path):
    """The same weights, whose activations are then not rounded to bytes."""
    kind = gguf.GGMLQuantizationType.BF16
    tensors = {
        name: (gguf.quantize(tensor.values(), kind), kind)
        for name, tensor in open_model(source).tensors.items()
        if tensor.format.name == "MXFP4"
    }
    assert tensors
    return tiny.rewrite(source, path, {"tokenizer.chat_template": tiny.CHATML}, tensors)
