"""NVFP4 files, whose matrices and experts have their scales in tensors of their own."""

import gguf
import numpy as np
import pytest

from stretto import LLM, StrettoError
from stretto.formats.model_file import Columns, Stack, open_model
from stretto.models import build_graph
from tests.support import gpus, tiny
from tests.support.programs import limits_for, run, span

F32 = gguf.GGMLQuantizationType.F32
TOKENS = list(range(5, 45))
EXPERTS = 4


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A dense layer and a mixture in NVFP4, and the same weights as floats."""
    folder = tmp_path_factory.mktemp("nvfp4")
    rng = np.random.default_rng(0)
    plain = tiny.write_model(folder, "F32", intermediate_size=128)
    tensors = open_model(plain).tensors
    shapes = {name.removesuffix(".weight"): t.shape for name, t in tensors.items() if t.rows > 1}
    shared = {"blk.1.ffn_gate_inp.weight": (tiny.draw_weight(rng, (EXPERTS, 64)), F32)}
    for stem in ("blk.1.ffn_gate", "blk.1.ffn_up", "blk.1.ffn_down"):
        shapes[f"{stem}_exps"] = (EXPERTS, *shapes.pop(stem))
        shared[f"{stem}.weight"] = None

    packed = shared | {"blk.0.attn_k.k_scale": (np.float32([7]), F32)}
    floats = dict(shared)
    for stem, (*matrices, rows, columns) in shapes.items():
        blocks = rng.integers(0, 256, (*matrices, rows, columns // 64, 36), np.uint8)
        blocks[..., :4] = rng.integers(0x60, 0x70, blocks[..., :4].shape)  # from 32 to 120
        data = blocks.reshape(*matrices, rows, -1)
        scales = (rng.uniform(0.3, 1.5, matrices or 1) / 200 / columns**0.5).astype(np.float32)
        packed[f"{stem}.weight"] = (data, gguf.GGMLQuantizationType.NVFP4)
        packed[f"{stem}.scale"] = (scales, F32)
        packed[f"{stem}.input_scale"] = (scales + 7, F32)
        values = tiny.oracle_values(data, "NVFP4") * scales.reshape(*matrices, 1, 1)
        floats[f"{stem}.weight"] = (values, F32)
    keys = {"llama.expert_count": EXPERTS, "llama.expert_used_count": 2}
    return (
        tiny.rewrite(plain, folder / "packed.gguf", keys, packed),
        tiny.rewrite(plain, folder / "floats.gguf", keys, floats),
    )


def logits_of(path, **keywords):
    with LLM(path, device="cpu", **keywords) as llm:
        return llm.logits(TOKENS)


def test_every_view_of_a_tensor_keeps_its_scale(twins):
    packed, floats = (open_model(path).tensors for path in twins)
    assert packed.keys() == floats.keys()
    views = {
        "blk.1.ffn_up_exps.weight": lambda tensor: tensor,
        "blk.1.ffn_gate_exps.weight": lambda tensor: Stack(tensor, EXPERTS, 64, 64)[2],
        "blk.0.ffn_down.weight": lambda tensor: Columns.of(tensor, 64, 128).slice(32, 32),
    }
    for name, view in views.items():
        expected = view(floats[name]).values()
        np.testing.assert_allclose(view(packed[name]).values(), expected, rtol=3 * 2.0**-24)


def test_the_cpu_applies_each_scale_once_wherever_the_experts_lie(twins):
    packed, floats = map(logits_of, twins)
    # Rounding the activations to 8 bits errs by about 0.7% in each of nine matmuls. In a few rows
    # it changes the choice of experts.
    assert np.quantile((packed - floats).std(axis=1), 0.8) < 0.03 * floats.std()
    np.testing.assert_array_equal(logits_of(twins[0], moe_expert_cache_size=2), packed)


@pytest.mark.gpu
def test_the_gpu_applies_each_scale_once(twins):
    def on_gpu(graph):
        limits = limits_for(graph, 64)
        return run(gpus.program(graph, limits), [([span(limits, TOKENS)],)])[0]["logits"]

    packed, floats = (on_gpu(build_graph(open_model(path), 64)) for path in twins)
    assert (packed - floats).std() < 2.0**-11 * floats.std()  # a rounding of the f16 cache


@pytest.mark.parametrize(
    ("scales", "message"), [([1], "not one float for each"), ([1, 1, np.nan, 1], "not finite")]
)
def test_a_scale_that_does_not_fit_is_named(scales, message, twins, tmp_path):
    tensors = {"blk.1.ffn_up_exps.scale": (np.float32(scales), F32)}
    with pytest.raises(StrettoError, match=f"ffn_up_exps.scale' is {message}"):
        open_model(tiny.rewrite(twins[0], tmp_path / "a.gguf", tensors=tensors))
