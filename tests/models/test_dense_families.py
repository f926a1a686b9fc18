"""What the dense families' fixtures cannot show: the quirks of published files, and limits."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from stretto import LLM, StrettoError
from stretto.backends.cpu.program import CpuProgram
from stretto.formats.model_file import open_model
from stretto.graph.attention import Attention
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import choose_target
from stretto.models import architecture, build_graph
from stretto.store.checkpoint import Checkpoint
from stretto.store.resolve import resolve
from tests.support import tiny
from tests.support.programs import limits_for
from tests.support.tiny import FIXTURES

TOKENS = list(range(3, 43))
GPT2 = FIXTURES / "gpt2/peer.gguf"


def logits(path):
    with LLM(path, threads=1, ctx_size=64) as llm:
        return llm.logits(TOKENS)


def rewritten(folder, source, keys, tensors=None, layers=0):
    """A copy with other keys, and with `layers` copies of the first layer if that is given."""
    file = open_model(source)
    tensors = dict(tensors or {})
    for layer in range(layers):
        for name, tensor in file.tensors.items():
            if name.startswith("blk.0."):
                values = tensor.values().reshape(tensor.shape)
                tensors[name.replace("blk.0.", f"blk.{layer}.")] = (values, None)
    if layers:
        keys = keys | {"block_count": layers}
    keys = {f"{architecture(file)}.{key}": value for key, value in keys.items()}
    return tiny.rewrite(source, folder / "changed.gguf", keys, tensors)


def attentions(path):
    return [op for op in build_graph(open_model(path), 8192).ops if isinstance(op, Attention)]


@pytest.mark.parametrize(("layers", "size"), [(42, 8), (46, 16)])
def test_gemma2_27b_scales_by_its_width_and_not_by_its_heads(layers, size, tmp_path):
    path = rewritten(tmp_path, FIXTURES / "gemma2/peer.gguf", {}, layers=layers)
    assert attentions(path)[0].scale == pytest.approx(size**-0.5)


def test_the_earliest_gemma2_files_get_the_published_window_and_caps(tmp_path):
    source = FIXTURES / "gemma2/peer.gguf"
    published = {
        "attention.sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    expected = logits(rewritten(tmp_path, source, published))
    path = rewritten(tmp_path, source, dict.fromkeys(published))
    np.testing.assert_array_equal(logits(path), expected)
    assert [op.cache.window for op in attentions(path)] == [4096, None]


@pytest.mark.parametrize(
    ("name", "window"), [("starcoder2/peer.gguf", 4096), ("starcoder2:F16", None)]
)
def test_starcoder2_has_its_window_unless_the_file_denies_it(name, window, tmp_path):
    path = rewritten(tmp_path, resolve(FIXTURES / name), {}, layers=30)
    assert {op.cache.window for op in attentions(path)} == {window}


@pytest.mark.parametrize("name", ["chatglm", "glm4"])
def test_glm_rotates_half_of_each_head_by_default(name, tmp_path):
    source = FIXTURES / name / "peer.gguf"
    path = rewritten(tmp_path, source, {"rope.dimension_count": None})
    np.testing.assert_array_equal(logits(path), logits(source))


def test_glm4_with_mrope_pairs_halves(tmp_path):
    source = FIXTURES / "glm4/peer.gguf"
    order = [0, 2, 4, 1, 3, 5, *range(6, 12)]
    tensors = {}
    for name, tensor in open_model(source).tensors.items():
        if ".attn_q." in name or ".attn_k." in name:
            heads = tensor.values().reshape(-1, 12, *tensor.shape[1:])
            tensors[name] = (heads[:, order].reshape(tensor.shape).copy(), None)
    path = rewritten(tmp_path, source, {"rope.dimension_sections": [1, 1, 1, 0]}, tensors)
    expected = logits(source)
    # The sums have another order, so a key may be stored one f16 step apart.
    np.testing.assert_allclose(logits(path), expected, atol=2**-10 * abs(expected).max())


@pytest.mark.parametrize("name", ["chatglm", "phi2"])
def test_queries_keys_and_values_in_one_matrix(name, tmp_path):
    source = FIXTURES / name / "peer.gguf"
    stored = open_model(source).tensors
    tensors = {}
    for pattern in (f"blk.{n}.attn_{{}}.{end}" for n in range(2) for end in ("weight", "bias")):
        parts = [stored[pattern.format(letter)] for letter in "qkv"]
        fused = np.concatenate([part.values().reshape(part.shape) for part in parts])
        tensors |= {part.name: None for part in parts} | {pattern.format("qkv"): (fused, None)}
    np.testing.assert_array_equal(logits(rewritten(tmp_path, source, {}, tensors)), logits(source))


def test_cohere2_needs_its_window(tmp_path):
    path = rewritten(tmp_path, FIXTURES / "cohere2/peer.gguf", {"attention.sliding_window": None})
    with pytest.raises(StrettoError, match="sliding_window is missing"):
        LLM(path)


def test_gpt2_converts_as_it_is_published(tmp_path):
    folder = shutil.copytree(FIXTURES / "gpt2", tmp_path / "source")
    tensors = {
        name.removeprefix("transformer."): tensor.values().reshape(tensor.shape)
        for name, tensor in Checkpoint.in_folder(folder).tensors().items()
    }
    tensors["h.0.attn.bias"] = np.ones((1, 1, 8, 8), np.float32)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"n_ctx": 1024}))
    np.testing.assert_array_equal(logits(f"{folder}:BF16"), logits(FIXTURES / "gpt2:BF16"))


def test_gpt2_quantises_neither_its_head_nor_its_positions():
    stored = open_model(resolve(FIXTURES / "gpt2:Q4_0")).tensors
    names = ("position_embd.weight", "token_embd.weight", "blk.0.attn_qkv.weight")
    assert [stored[name].format.name for name in names] == ["F32", "F16", "Q4_0"]


def test_no_context_is_longer_than_the_table_of_positions(tmp_path):
    with pytest.raises(StrettoError, match="learned only 1024 positions"):
        LLM(GPT2, ctx_size=1025)
    with pytest.raises(StrettoError, match="learned only 1024 positions"):
        LLM(FIXTURES / "llama/peer.gguf", ctx_size=1025, model_draft=GPT2)
    with pytest.raises(StrettoError, match=r"position_embd\.weight has the shape"):
        LLM(rewritten(tmp_path, GPT2, {"context_length": 2048}))
    graph = build_graph(open_model(GPT2), 64)
    with pytest.raises(ValueError, match="no rows for a context of 1025"):
        CpuProgram(graph, limits_for(graph, 8, 1025), choose_target("native"), ThreadPool(1))


@pytest.mark.parametrize(
    "keywords", [{"lazy_mode": "on"}, {"model_draft": GPT2, "verify_width": 6}]
)
def test_an_answer_ends_at_the_last_learned_position(keywords):
    answers = []
    for options in ({"spec_type": "none"}, keywords):
        with LLM(GPT2, threads=1, **options) as llm:
            answers.append(llm.generate(TOKENS * 25, seed=1, logprobs=1, ignore_eos=True))
    assert len(answers[0].tokens) == 24
    assert answers[0].logprobs == answers[1].logprobs


def test_command_r_as_ollama_converts_it(tmp_path):
    source = FIXTURES / "command-r/peer.gguf"
    path = rewritten(tmp_path, source, {"max_position_embeddings": 128})
    np.testing.assert_array_equal(logits(path), logits(source))
