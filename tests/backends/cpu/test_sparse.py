"""Sparse attention, and the ops of its families, against their definitions."""

import numpy as np
import pytest

from stretto import LLM, StrettoError
from stretto.backends.cpu.program import CpuProgram
from stretto.jit.pool import ThreadPool
from tests.support import tiny
from tests.support.sparse_attention import (
    attentions,
    check_against_the_definition,
    choices,
    row_ops,
)
from tests.support.tiny import FIXTURES


def test_kernels_equal_their_definitions(target, rng):
    for op in (*choices(), *attentions(rng), *row_ops(rng)):
        check_against_the_definition(op, lambda *a: CpuProgram(*a, target, ThreadPool(2)), rng)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("qwen4exp.ple.head_vocab_sizes", [41, 43, 47, 5000]),
        ("qwen4exp.ple.head_vocab_sizes", [41, 0, 47, 53]),
        ("qwen4exp.ple.head_offsets", [0, 41]),
        ("qwen4exp.ple.ngram_size", 9),
        ("qwen4exp.ple.layers", [0, 2]),
        ("qwen4exp.attention.compress_ratios", [0, -4, 0]),
        ("qwen4exp.attention.indexer.key_length", 4),
        ("deepseek4.attention.compress_ratios", [0, 4]),
        ("deepseek4.attention.output_group_count", 5),
        ("deepseek4.hyper_connection.count", 99),
        ("deepseek4.swiglu_clamp_exp", [1.0]),
        ("deepseek4.expert_gating_func", 3),
    ],
)
def test_impossible_sizes_are_named(key, value, tmp_path):
    source = FIXTURES / key.partition(".")[0] / "peer.gguf"
    with pytest.raises(StrettoError, match=key):
        LLM(tiny.rewrite(source, tmp_path / "bad.gguf", {key: value}))


@pytest.mark.parametrize("entry", [np.int32(4), np.int32(-1), np.float32(0)])
def test_a_table_of_routes_names_only_experts(entry, tmp_path):
    table = {"blk.0.ffn_gate_tid2eid.weight": (np.full((len(tiny.TOKENS), 2), entry), None)}
    with pytest.raises(StrettoError, match="tid2eid"):
        LLM(tiny.rewrite(FIXTURES / "deepseek4/peer.gguf", tmp_path / "bad.gguf", {}, table))


@pytest.mark.parametrize("name", ["qwen4exp", "deepseek4"])
def test_lossy_caches_are_announced_as_without_effect(name, caplog):
    results = []
    for options in ({}, {"cache_type_k": "q4_0", "fa_window": 32, "lazy_mode": "on"}):
        with LLM(FIXTURES / name / "peer.gguf", **options) as llm:
            results.append(llm.logits(list(range(120))).tobytes())
    assert results[0] == results[1]
    assert "--cache-type-k has no effect" in caplog.text
    assert "--fa-window has no effect" in caplog.text
