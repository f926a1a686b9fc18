"""Compare Stretto's logits with llama.cpp's on random Q4_K_M files with published models' widths.

python agreement.py LLAMA_CPP_BIN [MODEL ...] [--faults]

LLAMA_CPP_BIN is the folder that has llama-perplexity. The models are in real_widths/. Each file
is written to the temporary folder and deleted again. The exit status is 1 if a model is outside
its bound, or if one of its deliberate faults is inside.

A row's error is the distance between the two engines' centred logits, relative to their length.
The median over the rows is held to the bound, because rounding makes a few rows choose another
expert, and those rows then differ by much more.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import zlib
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from random_model import add_vocabulary
from real_widths import QUERY_GAIN, VOCABULARY, Random, all_models

from stretto import LLM

# Both engines round a matmul's input to 8 bits, in steps of 1/127 of a block's largest value. That
# value is about 3 deviations in normal input and 6 after a gated activation. The rounding error is
# step / sqrt(12), so it is 0.7% to 1.4% of the input.
ROUNDING = 0.01
MATMULS_PER_LAYER = 4  # in series: QKV, attention's output, gate and up, down
# A softmax or a gated activation multiplies two noisy values, which enlarges their errors.
AMPLIFICATION = 1.5

# Matrices keep their input's size, times these gains. Attention then prefers a few positions, a
# router a few experts, and the logits a few tokens.
GAINS = {"attn_q": QUERY_GAIN, "ffn_gate_inp": 2.0, "output": 1.5, "token_embd": 1.5}
NEVER_QUANTISED = ("ffn_gate_inp", "conv", "position_embd", "altup", "laurel")
HALF_SCALES = {Type.Q4_K: 0, Type.Q6_K: 208, Type.Q5_0: 0, Type.Q8_0: 0}  # their offset in a block
DISTINCT_BLOCKS = 4096


def bound(model):
    """Independent errors add in squares, over the matmuls of a path and over the two engines."""
    matmuls = MATMULS_PER_LAYER * len(model.layers) + 1
    return AMPLIFICATION * ROUNDING * math.sqrt(2 * matmuls)


def storage_type(name, shape):
    """Q4_K_M's types, with its larger type in every second layer, and llama.cpp's fallbacks."""
    if len(shape) == 1 or any(part in name for part in NEVER_QUANTISED):
        return Type.F32
    if name.startswith("blk."):
        is_even = int(name.split(".")[1]) % 2 == 0
        is_larger = is_even and ("attn_v" in name or "attn_qkv" in name or "ffn_down" in name)
    else:
        is_larger = name == "output.weight"
    if shape[-1] % 256 == 0:
        return Type.Q6_K if is_larger else Type.Q4_K
    if shape[-1] % 32 == 0:
        return Type.Q8_0 if is_larger else Type.Q5_0
    return Type.F32


@cache
def random_blocks(kind, deviation):
    """Valid blocks of random bytes, whose values have this deviation and no mean."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(DISTINCT_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1")
    scales = rng.choice([-1.0, 1.0], (DISTINCT_BLOCKS, 1))
    if kind == Type.Q4_K:  # The second scale is that of the minima, and 7.5 centres 0 to 15.
        scales = scales * [1, 7.5]

    def set_scales(values):
        as_bytes = values.astype(np.float16).view(np.uint8)
        blocks[:, HALF_SCALES[kind] : HALF_SCALES[kind] + as_bytes.shape[1]] = as_bytes

    set_scales(scales)
    set_scales(scales * deviation / gguf.dequantize(blocks, kind).std())
    return blocks


def usual_distribution(name, shape):
    if len(shape) > 1:
        gain = GAINS.get(name.split(".")[-2], 1.0)
        return Random(shape, deviation=gain / math.sqrt(shape[-1]))
    is_norm = "norm" in name and name.endswith(".weight")
    return Random(shape, mean=1.0 if is_norm else 0.0, deviation=0.2)


def tensor_data(name, given):
    """The tensor's data and its type. The name is the seed, so that a fault changes no other."""
    if isinstance(given, np.ndarray):
        return given.astype(np.float32), Type.F32
    wanted = given if isinstance(given, Random) else usual_distribution(name, given)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    kind = Type.F32 if wanted.mean else storage_type(name, wanted.shape)
    if kind == Type.F32:
        return rng.normal(wanted.mean, wanted.deviation, wanted.shape).astype(np.float32), kind
    count = math.prod(wanted.shape) // gguf.GGML_QUANT_SIZES[kind][0]
    blocks = random_blocks(kind, wanted.deviation)[rng.integers(DISTINCT_BLOCKS, size=count)]
    return blocks.reshape(*wanted.shape[:-1], -1), kind


def write(model, path):
    writer = gguf.GGUFWriter(path, model.architecture)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in {"block_count": len(model.layers), **model.metadata}.items():
        adders[type(value)](f"{model.architecture}.{key}", value)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    add_vocabulary(writer, VOCABULARY)
    writer.add_add_bos_token(False)
    groups = {f"blk.{index}.": layer for index, layer in enumerate(model.layers)}
    for prefix, tensors in {"": model.tensors, **groups}.items():
        for short_name, given in tensors.items():
            has_suffix = short_name.endswith((".weight", ".bias", ".scale", "."))
            name = prefix + (short_name.rstrip(".") if has_suffix else f"{short_name}.weight")
            data, kind = tensor_data(name, given)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_logits(model, path, arguments):
    """The tokens of a random text, and the logits of its second half without the last token."""
    text = path.with_name("text.txt")
    saved = path.with_name("logits.bin")
    # Each character is one token, and llama-perplexity asks for text that fills two contexts.
    characters = np.random.default_rng(0).integers(ord("!"), ord("["), 3 * model.tokens)
    text.write_bytes(bytes(characters.tolist()))
    command = [arguments.llama_cpp / "llama-perplexity", "-m", path, "-f", text, "--chunks", 1]
    command += ["-c", model.tokens, "-b", model.tokens, "-t", arguments.threads]
    command += ["--no-warmup", "--no-repack", "--fit", "off", "--kl-divergence-base", saved]
    result = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    if result.returncode:
        sys.exit(result.stderr.decode(errors="replace")[-3000:])

    # After a header and the tokens, each row has a scale, an offset and 16-bit log-probabilities.
    header_bytes = 20
    tokens = np.fromfile(saved, np.int32, model.tokens, offset=header_bytes)
    row = np.dtype([("scale", "f4"), ("offset", "f4"), ("levels", "u2", VOCABULARY)])
    rows = np.fromfile(saved, row, offset=header_bytes + tokens.nbytes)
    rows = rows[-model.compared_rows :]
    return tokens.tolist(), rows["levels"] * rows["scale"][:, None]


def row_errors(path, tokens, expected, arguments):
    settings = {"threads": arguments.threads, "device": arguments.device, "spec_type": "none"}
    with LLM(path, ctx_size=len(tokens) + 32, **settings) as llm:
        logits = llm.logits(tokens)[-1 - len(expected) : -1]
    saved_range = 16  # llama-perplexity keeps no logit that lies further below the largest.
    logits = np.maximum(logits, logits.max(axis=1, keepdims=True) - saved_range)
    return (logits - expected).std(axis=1) / expected.std(axis=1)


def compare(name, model, arguments):
    """Print the model's figures, and return whether they are as they should be."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write(model, path)
        tokens, expected = llama_cpp_logits(model, path, arguments)
        errors = row_errors(path, tokens, expected, arguments)
        is_right = np.median(errors) < bound(model)
        print(
            f"{name}: {'agrees' if is_right else 'DIFFERS'}; median error {np.median(errors):.1%}, "
            f"bound {bound(model):.1%}, largest {errors.max():.1%}; logits deviate by "
            f"{expected.std(axis=1).mean():.2f}; {path.stat().st_size / 1e6:.0f} MB",
            flush=True,
        )
        for fault, changes in model.faults.items() if arguments.faults else ():
            path.unlink()
            write(model.changed(changes), path)
            error = np.median(row_errors(path, tokens, expected, arguments))
            is_found = error > bound(model)
            print(f"  fault in {fault}: {error:.1%}, {'found' if is_found else 'MISSED'}")
            is_right = is_right and is_found
    return is_right


def main():
    models = all_models()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_cpp", type=Path, help="the folder that has llama-perplexity")
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(models)}; by default all")
    parser.add_argument("--faults", action="store_true", help="check that wrong files fail")
    parser.add_argument("--device", default="cpu", help="Stretto's device")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    for name in set(arguments.models) - set(models):
        parser.error(f"there is no model named {name}")
    results = [compare(name, models[name], arguments) for name in arguments.models or models]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
