"""Each family against transformers, through our converter and through llama.cpp's."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from stretto import LLM
from stretto.backends.cpu.program import CpuProgram
from stretto.backends.reference import ReferenceProgram
from stretto.formats.model_file import open_model
from stretto.jit.pool import ThreadPool
from stretto.models import architecture
from stretto.models.family import families
from stretto.store.checkpoint import Checkpoint
from stretto.store.resolve import resolve
from tests.support import published, tiny
from tests.support.families import OURS, PEERS, check, on_back_end
from tests.support.tiny import FIXTURES


@pytest.mark.parametrize("name", OURS + PEERS)
def test_the_engine(name):
    with LLM(FIXTURES / name, threads=2, ubatch_size=19, ctx_size=288) as llm:
        check(name, llm.logits)


@pytest.mark.parametrize("name", OURS)
def test_the_reference(name):
    check(name, on_back_end(name, ReferenceProgram))


@pytest.mark.parametrize(
    "fixture",
    ["gemma3", "deepseek2", "qwen35moe", "llama4-chunked", "gemma2", "gpt2", "gemma3n", "lfm2"],
)
def test_every_target(fixture, target):
    name = f"{fixture}:BF16"
    check(name, on_back_end(name, lambda *a: CpuProgram(*a, target, ThreadPool(2))))


def test_every_family_has_a_fixture():
    ours, peers = (
        {architecture(open_model(resolve(FIXTURES / n))) for n in s} for s in (OURS, PEERS)
    )
    assert ours == set(families())
    assert {families()[name].forward for name in peers} == {f.forward for f in families().values()}


def test_deepseeks_older_files_have_one_matrix_for_keys_and_values(tmp_path):
    source = FIXTURES / "deepseek2-lite/peer.gguf"
    file, tensors = open_model(source), {}
    for layer in ("blk.0.", "blk.1."):
        k, v = (file.tensors[f"{layer}attn_{n}_b.weight"].values() for n in "kv")
        both = np.concatenate([k.swapaxes(1, 2), v], axis=1).reshape(-1, 20)
        tensors |= {f"{layer}attn_k_b.weight": None, f"{layer}attn_v_b.weight": None}
        tensors[f"{layer}attn_kv_b.weight"] = (both, None)
    sizes = {"key_length": 14, "value_length": 6, "head_count_kv": 4}
    sizes |= {"key_length_mla": None, "value_length_mla": None}
    keys = {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    with LLM(tiny.rewrite(source, tmp_path / "old.gguf", keys, tensors)) as llm:
        check("deepseek2-lite", llm.logits)


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path, rng):
    folder = shutil.copytree(FIXTURES / "gpt-oss", tmp_path / "source")
    tensors = {name: t.values() for name, t in Checkpoint.in_folder(folder).tensors().items()}
    expected = {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        codes = rng.integers(0, 16, (experts, rows, columns // 32, 32), np.uint8)
        tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = scales = rng.integers(120, 126, codes.shape[:3], np.uint8)
        values = published.FP4[codes] * 2.0 ** (scales[..., None] - 127.0)
        expected[name] = values.reshape(experts, rows, columns)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    stored = open_model(resolve(folder)).tensors
    both, down = (expected[f"model.layers.1.mlp.experts.{n}_proj"] for n in ("gate_up", "down"))
    for name, values in (("gate", both[:, ::2]), ("up", both[:, 1::2]), ("down", down)):
        tensor = stored[f"blk.1.ffn_{name}_exps.weight"]
        assert tensor.format.name == "MXFP4"
        np.testing.assert_array_equal(tensor.values(), values)


def test_deepseek4_converts_as_it_is_published(tmp_path):
    plain, small = (
        published.deepseek4(FIXTURES / "deepseek4", tmp_path / str(has_fp8), has_fp8=has_fp8)
        for has_fp8 in (False, True)
    )
    with LLM(published.with_float_experts(resolve(f"{plain}:F32"), tmp_path / "a.gguf")) as llm:
        check("deepseek4", llm.logits)
    exact, rounded = (
        open_model(resolve(f"{f}:F32")).tensors["blk.1.attn_kv.weight"] for f in (plain, small)
    )
    np.testing.assert_array_equal(rounded.values(), published.fp8(exact.values())[2])


def test_a_drafter_that_is_counted_but_absent_takes_no_layer_away(tmp_path):
    keys = {"deepseek4.nextn_predict_layers": 1}
    with LLM(tiny.rewrite(FIXTURES / "deepseek4/peer.gguf", tmp_path / "a.gguf", keys)) as llm:
        check("deepseek4", llm.logits)
