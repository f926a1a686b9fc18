"""Qwen3-Next, Granite 4, LFM2 and Gemma 3n: exact answers, and the forms of published files."""

import json
import math
import shutil

import numpy as np
import pytest

from stretto import LLM, StrettoError
from stretto.backends.reference import ReferenceProgram
from stretto.formats.model_file import open_model
from stretto.models import architecture, build_graph
from stretto.store.checkpoint import Checkpoint
from stretto.store.resolve import resolve
from tests.support import tiny
from tests.support.families import check, on_back_end
from tests.support.tiny import FIXTURES

NAMES = ["qwen3next", "granite-hybrid", "granite-hybrid-moe", "granite4", "granite4-nope"]
NAMES += ["lfm2", "lfm2moe", "lfm2moe-scaled", "gemma3n", "gemma3n-streams"]
PROMPT = np.random.default_rng(5).integers(3, 269, 75).tolist()
GREEDY = {"temperature": 0, "max_tokens": 30, "logprobs": 2, "ignore_eos": True}


@pytest.mark.parametrize("name", NAMES)
def test_chunking_cache_hits_and_speculation_change_no_bit(name):
    model = f"{FIXTURES / name}:BF16"
    # The model drafts for itself in a tree, of which only one path can be kept.
    drafting = {"model_draft": model, "spec_type": "draft-simple", "verify_width": 9}
    with (
        LLM(model, ctx_size=288, threads=1, spec_type="none") as plain,
        LLM(model, ctx_size=288, threads=2, ubatch_size=19, **drafting) as fast,
    ):
        prompt = PROMPT
        for _ in range(2):
            expected = plain.generate(prompt, cache_prompt=False, **GREEDY)
            actual = fast.generate(prompt, **GREEDY)
            assert (actual.tokens, actual.logprobs) == (expected.tokens, expected.logprobs)
            prompt = prompt + actual.tokens + PROMPT[:5]
    assert actual.timings.prompt_n < len(PROMPT)
    assert 0 < actual.timings.draft_n_accepted < actual.timings.draft_n


def rewritten(name, folder, keys=None, tensors=None):
    """The fixture's file from llama.cpp's converter, with some of its keys and tensors changed."""
    source = FIXTURES / name / "peer.gguf"
    prefix = architecture(open_model(source))
    keys = {f"{prefix}.{key}": value for key, value in (keys or {}).items()}
    return tiny.rewrite(source, folder / "changed.gguf", keys, tensors)


def test_qwen3_nexts_older_files_keep_the_checkpoints_fused_matrix(tmp_path):
    stored = Checkpoint.in_folder(FIXTURES / "qwen3next").tensors()
    tensors = {}
    for layer in (0, 2):
        fused = stored[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        tensors[f"blk.{layer}.ssm_in.weight"] = (fused.values(), None)
        tensors[f"blk.{layer}.attn_qkv.weight"] = None
        tensors[f"blk.{layer}.attn_gate.weight"] = None
    keys = {"attention.recurrent_layers": None, "full_attention_interval": None}
    with LLM(rewritten("qwen3next", tmp_path, keys, tensors), ctx_size=288) as llm:
        check("qwen3next", llm.logits)


def test_qwen3_next_converts_and_runs_its_mtp_block(tmp_path):
    folder = shutil.copytree(FIXTURES / "qwen3next", tmp_path / "model")
    (folder / "peer.gguf").unlink()
    shutil.copy(FIXTURES / "drafters/qwen35/model-mtp.safetensors", folder)  # It has these sizes.
    with LLM(f"{folder}:BF16", ctx_size=288, spec_type="draft-mtp", verify_width=4) as llm:
        assert llm.generate(PROMPT, **GREEDY).timings.draft_n > 0
        check("qwen3next", llm.logits)


def test_gemma3ns_first_files_have_a_float_count_and_unused_keys_and_values(tmp_path):
    stored = open_model(FIXTURES / "gemma3n/peer.gguf").tensors
    unused = {
        f"blk.{layer}.{name}.weight": (stored[f"blk.0.{name}.weight"].values(), None)
        for layer in (3, 4)
        for name in ("attn_k", "attn_v", "attn_k_norm")
    }
    path = rewritten("gemma3n", tmp_path, {"attention.shared_kv_layers": 2.0}, unused)
    check("gemma3n", on_back_end(path, ReferenceProgram))


def test_gemma3n_caps_its_logits_at_30_unless_the_file_says_otherwise(tmp_path):
    def logits(cap):
        path = rewritten("gemma3n", tmp_path, {"final_logit_softcapping": cap})
        return on_back_end(path, ReferenceProgram)(PROMPT[:4]).tolist()

    assert logits(None) == logits(30.0) != logits(0.0)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3n", "attention.shared_kv_layers", 1.5),
        ("gemma3n", "attention.shared_kv_layers", 4),  # No layer with full attention has a cache.
        ("gemma3n", "activation_sparsity_scale", [1.0]),
        ("gemma3n", "activation_sparsity_scale", [math.nan] * 5),
        ("gemma3n", "altup.active_idx", 4),
        ("gemma3n", "altup.correct_scale", False),
        ("lfm2", "shortconv.l_cache", 1),
        ("lfm2moe", "expert_gating_func", None),
        ("qwen3next", "ssm.v_head_reordered", True),
    ],
)
def test_a_wrong_key_is_refused_by_name(name, key, value, tmp_path):
    with pytest.raises(StrettoError, match=key):
        build_graph(open_model(rewritten(name, tmp_path, {key: value})), 8)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("granite4", "granite"), ("granite4-nope", "granitemoe"), ("granite-hybrid", "granitehybrid")],
)
def test_granite_4_is_hybrid_only_with_mamba_layers(name, expected):
    assert architecture(open_model(resolve(f"{FIXTURES / name}:BF16"))) == expected


def test_lfm2s_first_configs_list_their_attention_layers(tmp_path):
    folder = shutil.copytree(FIXTURES / "lfm2", tmp_path / "model")
    (folder / "peer.gguf").unlink()
    config = json.loads((folder / "config.json").read_text())
    del config["layer_types"]
    config |= {"full_attn_idxs": [1], "block_ff_dim": config.pop("intermediate_size")}
    (folder / "config.json").write_text(json.dumps(config))
    check("lfm2", on_back_end(f"{folder}:BF16", ReferenceProgram))


@pytest.mark.parametrize(
    ("name", "tensor", "expected"),
    [("lfm2", "blk.0.shortconv.conv.weight", "F32"), ("gemma3n", "altup_proj.weight", "F16")],
)
def test_small_sensitive_matrices_are_not_quantised(name, tensor, expected):
    assert open_model(resolve(f"{FIXTURES / name}:Q4_0")).tensors[tensor].format.name == expected
