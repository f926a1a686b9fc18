"""Llama 4, Qwen's VL models and the sigmoid-routed families: invariance, and published quirks."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from stretto import LLM, StrettoError
from stretto.formats.model_file import open_model
from stretto.graph.attention import Attention, Rotations
from stretto.graph.ops import Norm
from stretto.models import architecture, build_graph
from stretto.store.checkpoint import Checkpoint
from stretto.store.resolve import resolve
from tests.support import tiny
from tests.support.families import check
from tests.support.tiny import FIXTURES

TOKENS = np.random.default_rng(3).integers(3, 269, 90).tolist()
LLAMA4 = FIXTURES / "llama4/peer.gguf"
NAMES = ["llama4", "llama4-chunked", "qwen25vl", "qwen3vl", "qwen3vlmoe"]
NAMES += ["glm4moe", "glm4moe-lite", "deepseek3", "minimax-m2"]


def opened(path, **settings):
    return LLM(path, **{"threads": 1, "ctx_size": 128, "spec_type": "none", **settings})


def rewritten(folder, source, keys, tensors=None):
    prefix = architecture(open_model(source))
    keys = {f"{prefix}.{key}": value for key, value in keys.items()}
    return tiny.rewrite(source, folder / "changed.gguf", keys, tensors)


def with_config(folder, name, **changes):
    source = shutil.copytree(FIXTURES / name, folder / "source")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | changes))
    return source


def ops_of(path, kind):
    return [op for op in build_graph(open_model(path), 10_000).ops if isinstance(op, kind)]


@pytest.mark.parametrize("name", NAMES)
def test_chunk_sizes_cache_hits_and_drafts_change_no_bit(name):
    path = resolve(FIXTURES / f"{name}:BF16")
    options = {"max_tokens": 30, "seed": 1, "logprobs": 2, "ignore_eos": True}
    with opened(path) as llm:
        logits = llm.logits(TOKENS)
        plain = llm.generate(TOKENS[:70], **options)
    drafting = {"spec_type": "draft-simple", "model_draft": path, "verify_width": 6}
    with opened(path, ubatch_size=7, **drafting) as llm:
        assert llm.logits(TOKENS).tobytes() == logits.tobytes()
        drafted = llm.generate(TOKENS[:70], **options)
        cached = llm.generate(TOKENS[:70], **options)
    assert drafted.timings.draft_n_accepted > 0
    assert cached.timings.cache_n >= 64
    assert plain.logprobs == drafted.logprobs == cached.logprobs


def test_llama4_files_without_keys_get_the_published_chunk_and_temperature():
    chunks = [op.is_chunked and op.cache.window for op in ops_of(LLAMA4, Attention)]
    assert chunks == [8192, 8192, 8192, False]
    (temperature,) = (op for op in ops_of(LLAMA4, Rotations) if op.growth)
    assert (temperature.growth, temperature.period, temperature.growth_offset) == (0.1, 8192, 1)


def test_llama4_with_ollamas_key_for_the_chunk(tmp_path):
    keys = {"attention.sliding_window": None, "attention.chunk_size": 24}
    with opened(rewritten(tmp_path, resolve(FIXTURES / "llama4-chunked:BF16"), keys)) as llm:
        check("llama4-chunked", llm.logits)


@pytest.mark.parametrize(
    ("keys", "qk_norms"),
    [({}, 6), ({"expert_count": 128}, 0), ({"expert_count": 128, "use_qk_norm": True}, 6)],
)
def test_maverick_has_no_qk_norm(keys, qk_norms, tmp_path):
    norms = ops_of(rewritten(tmp_path, LLAMA4, keys), Norm)
    assert sum((op.weight == 1).all() for op in norms) == qk_norms


def test_llama4_tells_experts_apart_whose_sigmoids_round_to_one(tmp_path):
    """A router 1000 times as large gives such ties. Its choice must not depend on the order."""
    stored = open_model(LLAMA4).tensors
    results = []
    for order in ([0, 1, 2], [2, 1, 0]):
        tensors = {
            name: (tensor.values().reshape(tensor.shape)[order] * gain, None)
            for name, tensor in stored.items()
            for ending, gain in (("ffn_gate_inp.weight", 1000), ("_exps.weight", 1))
            if name.endswith(ending)
        }
        with opened(rewritten(tmp_path, LLAMA4, {}, tensors)) as llm:
            results.append(llm.logits(TOKENS))
    np.testing.assert_array_equal(*results)


def test_llama4_runs_one_expert_for_each_row(tmp_path):
    with pytest.raises(StrettoError, match="expert_used_count does not suit this family"):
        opened(rewritten(tmp_path, LLAMA4, {"expert_used_count": 2}))
    with pytest.raises(StrettoError, match="num_experts_per_tok is not 1"):
        resolve(with_config(tmp_path, "llama4-chunked", num_experts_per_tok=2))


def test_llama4_with_experts_that_stay_in_the_file():
    with opened(LLAMA4, moe_expert_cache_size=1) as llm:
        check("llama4", llm.logits)


def test_llama4_converts_from_its_earliest_config(tmp_path):
    source = with_config(tmp_path, "llama4-chunked", attn_temperature_tuning=4, layer_types=None)
    with opened(f"{source}:BF16") as llm:
        check("llama4-chunked", llm.logits)


@pytest.mark.parametrize("name", ["glm4moe-lite", "glm4moe", "minimax-m2"])
def test_files_without_a_gating_key_use_sigmoids(name, tmp_path):
    path = rewritten(tmp_path, FIXTURES / name / "peer.gguf", {"expert_gating_func": None})
    with opened(path) as llm:
        check(name, llm.logits)


def test_kimi_k2_converts_as_deepseek_v3(tmp_path):
    with opened(f"{with_config(tmp_path, 'deepseek3', model_type='kimi_k2')}:BF16") as llm:
        check("deepseek3", llm.logits)


def test_qwen3_vl_converts_as_transformers_saves_it(tmp_path):
    source = with_config(tmp_path, "qwen3vlmoe")
    tensors = {}
    for name, tensor in Checkpoint.in_folder(source).tensors().items():
        values = tensor.values().reshape(tensor.shape)
        tensors[name] = values.swapaxes(1, 2).copy() if ".experts." in name else values
    save_file(tensors, source / "model.safetensors")
    with opened(f"{source}:BF16") as llm:
        check("qwen3vlmoe", llm.logits)
