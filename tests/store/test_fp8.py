"""FP8 checkpoints convert to the file that the same weights give as floats."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest

from stretto import StrettoError
from stretto.formats.model_file import open_model
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert import convert, inspect_checkpoint
from stretto.store.fp8 import Scheme, with_fp8_as_floats
from tests.support import published, tiny

E4M3 = np.r_[published.FP8, np.nan, -published.FP8, np.nan].astype(np.float32)
_E5M2 = [m * 2.0**-16 for m in range(4)] + [(4 + n % 4) * 2.0 ** (n // 4 - 16) for n in range(120)]
E5M2 = np.r_[_E5M2, [np.nan] * 4, np.negative(_E5M2), [np.nan] * 4].astype(np.float32)
LEVELS = {"F8_E4M3": E4M3, "F8_E5M2": E5M2}
WHOLE = 10**6


def compressed(**weights):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def random_fp8(rng, shape, block, type="F8_E4M3"):
    """Codes, their scales, and what the two stand for."""
    codes = rng.choice(np.flatnonzero(np.isfinite(LEVELS[type])), shape).astype(np.uint8)
    block = (1, *block)[-len(shape) :]
    grid = [-(-size // n) for size, n in zip(shape, block, strict=True)]
    scales = rng.uniform(1e-4, 1e-3, grid).astype(np.float32)
    places = tuple(index // n for index, n in zip(np.indices(shape), block, strict=True))
    return codes, scales, LEVELS[type][codes] * scales[places]


def stored(folder, tensors):
    published.save(tensors, folder / "model.safetensors")
    return Checkpoint.in_folder(folder).tensors()


def converted(source, folder, tensors, config=None):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.gguf"))
    published.save(tensors, folder / "model.safetensors")
    if config:
        whole = json.loads((source / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(whole | {"quantization_config": config}))
    convert(Checkpoint.in_folder(folder), folder / "model.gguf", "F32")
    return {name: t.values() for name, t in open_model(folder / "model.gguf").tensors.items()}


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3moe", "gemma4-moe", "deepseek2"])
@pytest.mark.parametrize(
    ("config", "ending", "block", "type"),
    [
        ({"quant_method": "fp8", "weight_block_size": [10, 6]}, "_scale_inv", (10, 6), "F8_E4M3"),
        (compressed(strategy="channel"), "_scale", (1, WHOLE), "F8_E5M2"),
        (compressed(strategy="block", block_structure=[4, 8]), "_scale", (4, 8), "F8_E4M3"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (WHOLE, WHOLE), "F8_E4M3"),
    ],
)
def test_any_family_converts_from_fp8(family, config, ending, block, type, tmp_path, rng):
    source = tiny.FIXTURES / family
    tensors = Checkpoint.in_folder(source).tensors()
    floats = {name: ("F32", tensor.values()) for name, tensor in tensors.items()}
    one = ("F32", np.ones((), np.float32))
    fp8 = floats | {"model.layers.0.self_attn.k_scale": one}
    for name, tensor in tensors.items():
        if "_proj" in name and len(tensor.shape) > 1:
            codes, scales, values = random_fp8(rng, tensor.shape, block, type)
            floats[name] = ("F32", values)
            input_scale = name.replace(".weight", ".") if name.endswith(".weight") else f"{name}_"
            fp8 |= {name: (type, codes), name + ending: ("F32", scales)}
            fp8[f"{input_scale}input_scale"] = one
    assert len(fp8) > len(floats) + 8
    expected = converted(source, tmp_path / "floats", floats)
    np.testing.assert_equal(converted(source, tmp_path / "fp8", fp8, config), expected)


@pytest.mark.parametrize(
    ("shape", "block", "stored_shape", "scheme"),
    [
        ((130, 260), (128, 128), (2, 3), Scheme()),
        ((130, 260), (128, 128), (2, 1, 3, 1), Scheme()),
        ((5, 7), (1, WHOLE), (5,), Scheme()),
        ((5, 7), (WHOLE, WHOLE), (), Scheme()),
        ((3, 5, 7), (WHOLE, WHOLE), (3,), Scheme()),
        ((3, 5, 7), (WHOLE, WHOLE, WHOLE), (), Scheme()),
        ((3, 5, 7), (WHOLE, WHOLE, 1), (1, 1, 7), Scheme()),
        ((3, 5, 5), (1, WHOLE), (3, 5, 1), Scheme()),
        ((3, 5, 5), (WHOLE, 1), (3, 5, 1), Scheme(is_fbgemm=True)),
    ],
)
def test_each_shape_of_scales(shape, block, stored_shape, scheme, tmp_path, rng):
    codes, scales, values = random_fp8(rng, shape, block)
    scales = scales.reshape(stored_shape)
    tensors = {"down_proj": ("F8_E4M3", codes), "down_proj_scale": ("F32", scales)}
    (matrix,) = with_fp8_as_floats(stored(tmp_path, tensors), scheme).values()
    np.testing.assert_array_equal(matrix.values(), values)
    last_rows = matrix.slice(matrix.rows - 4, 4).slice(1, 3)
    np.testing.assert_array_equal(last_rows.values(), values.reshape(-1, shape[-1])[-3:])


def test_scales_may_be_exponents(tmp_path, rng):
    codes, exponents, expected = published.fp8(rng.standard_normal((130, 260)) ** 3 / 9)
    tensors = {"a.weight": ("F8_E4M3", codes), "a.scale": ("F8_E8M0", exponents)}
    (matrix,) = with_fp8_as_floats(stored(tmp_path, tensors), Scheme()).values()
    np.testing.assert_array_equal(matrix.values(), expected)


def test_a_slice_reads_only_its_own_rows(tmp_path):
    codes = np.ones((4096, 1024), np.uint8)
    tensors = {"a": ("F8_E4M3", codes), "a_scale": ("F32", np.ones(4096, np.float32))}
    (matrix,) = with_fp8_as_floats(stored(tmp_path, tensors), Scheme()).values()
    tracemalloc.start()
    matrix.slice(2000, 8).values()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < codes.size / 8


@pytest.mark.parametrize(
    ("code", "scales", "message"),
    [(1, None, "has no scales"), (1, (2, 3), "do not fit"), (0x7F, (1,), "not a finite number")],
)
def test_damaged_fp8_is_named(code, scales, message, tmp_path):
    tensors = {"a": ("F8_E4M3", np.full((4, 6), code, np.uint8))}
    if scales:
        tensors["a_scale"] = ("F32", np.ones(scales, np.float32))
    with pytest.raises(StrettoError, match=message):
        with_fp8_as_floats(stored(tmp_path, tensors), Scheme())["a"].values()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        ({"quant_method": "mxfp4"}, "quant_method is 'mxfp4'"),
        ({"bits": 4, "group_size": 64}, "quant_method is None"),
        ({"quant_algo": "NVFP4"}, "quant_algo is 'NVFP4'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "two positive integers"),
        (compressed(type="int"), "type is 'int'"),
        (compressed(num_bits=4), "num_bits is 4"),
        (compressed() | {"transform_config": {"a": 1}}, "transform_config is"),
        (compressed() | {"sparsity_config": {"format": "sparse-24"}}, "format is 'sparse-24'"),
    ],
)
def test_any_other_quantisation_is_named_by_the_config_alone(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.LLAMA | {"quantization_config": config}))
    with pytest.raises(StrettoError, match=message):
        inspect_checkpoint(Checkpoint.in_folder(tmp_path))
