"""A key in a GGUF file is understood, known to be harmless, or refused."""

import re
from dataclasses import replace

import numpy as np
import pytest

from stretto import StrettoError
from stretto.backends.reference import ReferenceProgram
from stretto.compat.ollama import plain_view
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import open_model
from stretto.models import build_graph
from stretto.models.drafters import network_for
from tests.support.programs import limits_for, run, span
from tests.support.tiny import FIXTURES


def changed(fixture, keys, foreign=None):
    """llama.cpp's file of a fixture with other keys under its architecture. None drops one."""
    file = open_model(FIXTURES / fixture / "peer.gguf")
    own = file.metadata.under(file.metadata.text("general.architecture"))
    values = {**own.with_values(keys).values, **(foreign or {})}
    return plain_view(replace(file, metadata=Metadata(own.source, values)))


def logits(fixture, keys):
    graph = build_graph(changed(fixture, keys), 64)
    limits = limits_for(graph, 64)
    step = [span(limits, list(range(3, 43)))]
    return run(ReferenceProgram(graph, limits), [(step,)])[0]["logits"]


@pytest.mark.parametrize(
    ("fixture", "usual", "other", "value"),
    [
        ("gemma3", "rope.freq_base", "rope.global.freq_base", 70.0),
        ("gemma3", "rope.freq_base_swa", "rope.local.freq_base", 7.0),
        ("laguna", "rope.freq_base_swa", "rope.swa.freq_base", 7.0),
        ("laguna", "rope.dimension_count_swa", "rope.swa.dimension_count", 4),
        ("laguna", "attention.sliding_window_pattern", "attention.layer_types", [1, 0]),
        ("qwen3", "rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", 1.2),
        ("qwen3", "rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", 0.1),
        ("ministral3", "rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim", 0.3),
        ("ministral3", "attention.temperature_scale", "rope.scaling_beta", 0.9),
        ("qwen3moe", "expert_weights_norm", "norm_top_k_prob", False),
    ],
)
def test_another_spelling_has_the_same_effect(fixture, usual, other, value):
    expected = logits(fixture, {usual: value})
    assert not np.array_equal(expected, logits(fixture, {usual: None}))
    np.testing.assert_array_equal(logits(fixture, {usual: None, other: value}), expected)


def test_a_layer_uses_its_own_number_of_experts():
    mixtures = build_graph(changed("qwen3moe", {"expert_used_count": [1, 3]}), 8).mixtures
    assert [mixture.route.routing.used for mixture in mixtures] == [1, 3]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/peer.gguf")), ids=lambda p: p.parent.name)
def test_every_family_refuses_an_unknown_key(path):
    with pytest.raises(StrettoError, match=r"\.attention\.novelty is 3\. Stretto does not"):
        build_graph(changed(path.parent.name, {"attention.novelty": 3}), 8)


@pytest.mark.parametrize(
    ("fixture", "key", "value"),
    [
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "attention.rope_pattern", [True, False]),
        ("llama", "logit_scale", 0.5),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "rope.global.freq_base", 70.0),  # It contradicts the usual key.
        ("gpt-oss", "rope.freq_base_swa", 7.0),
        ("qwen3", "rope.scaling.yarn_ext_factor", 0.5),
        ("qwen35", "attention.sliding_window", 16),
        ("qwen35", "ssm.v_head_reordered", False),
        ("deepseek2", "attention.temperature_scale", 0.1),
        ("qwen4exp", "ssm.output_gate", "tanh"),
    ],
)
def test_a_feature_that_is_not_implemented_is_refused(fixture, key, value):
    with pytest.raises(StrettoError, match=re.escape(f".{key} is")):
        build_graph(changed(fixture, {key: value}), 8)


def test_weights_in_a_rotated_basis_are_refused():
    with pytest.raises(StrettoError, match=r": prism\.hadamard\.version is 1"):
        build_graph(changed("qwen3", {}, {"prism.hadamard.version": 1}), 8)
    build_graph(changed("qwen3", {}, {"quantize.imatrix.chunks_count": 9, "someone.date": "x"}), 8)


@pytest.mark.parametrize(
    ("fixture", "keys"),
    [
        ("llama", {"expert_count": 0, "expert_used_count": 0, "tensor_data_layout": "pth"}),
        ("llama", {"attention.head_dim": 8, "attention.layer_norm_epsilon": 1e-5}),
        ("llama", {"rope.scaling.finetuned": True, "rope.scaling.yarn_beta_fast": 9.0}),
        ("qwen3", {"pooling_type": 3, "rope.scaling.extrapolation_factor": 1.0}),
        ("gemma3", {"mm.tokens_per_image": 256, "vision.attention.head_count": 16}),
        ("gpt-oss", {"rope.freq_base_swa": 300.0}),
        ("ministral3", {"rope.scaling.mscale": 1.0, "spatial_merge_size": 2}),
        ("qwen35", {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True}),
        ("nemotron-h", {"rope.freq_base": 1e4, "rope.dimension_count": 8}),
    ],
)
def test_harmless_keys_of_published_files_change_nothing(fixture, keys):
    np.testing.assert_array_equal(logits(fixture, keys), logits(fixture, {}))


@pytest.mark.parametrize("name", [path.name for path in sorted(FIXTURES.glob("drafters/*"))])
def test_every_drafter_refuses_an_unknown_key(name):
    target = changed(name.removesuffix("-eagle3"), {})
    network = network_for(target, changed(f"drafters/{name}", {"novelty": 3}))
    with pytest.raises(StrettoError, match=r"\.novelty is 3"):
        network.build(build_graph(target, 8, taps=network.taps), 8)
