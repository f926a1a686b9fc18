"""Recipes against what transformers makes of a config: its defaults, and the keys that it reads."""

import json
import logging
import shutil

import numpy as np
import pytest
from gguf import PoolingType
from safetensors.numpy import load_file, save_file

from stretto import StrettoError
from stretto.formats.metadata import Metadata
from stretto.models.checkpoints import checkpoint_types, recipe_for
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert import convert, is_up_to_date
from stretto.store.opening import read_metadata
from stretto.store.resolve import resolve
from tests.support import tiny

MINIMAL = {
    path.stem: json.loads(path.read_text())
    for path in sorted(tiny.FIXTURES.glob("defaults/*.json"))
}
DROPPED = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(tiny.FIXTURES.glob("*/defaults.json"))
}


def config_of(fixture):
    return json.loads((tiny.FIXTURES / fixture / "config.json").read_text())


def recipe(config):
    return recipe_for(Metadata("config.json", config), "test")


def meaning(config):
    """All that the config decides, or the error that it earns."""
    try:
        made = recipe(config)
    except StrettoError as error:
        return str(error)
    made.metadata.pop("full_attention_interval", None)  # The list of layers decides.
    tensors = {name: values.tolist() for name, values in made.extra_tensors.items()}
    norm = made.transforms.get("attn_q_norm.weight")  # Gemma 3 keeps a scale there.
    return made.architecture, made.metadata, tensors, norm and norm(np.ones(1)).tolist()


def test_every_checkpoint_type_has_recorded_defaults():
    # transformers lacks these types.
    assert set(checkpoint_types()) - set(MINIMAL) == {"dflash", "eagle3", "kimi_k2"}


@pytest.mark.parametrize("model_type", MINIMAL)
def test_a_config_with_only_the_required_keys(model_type):
    given, completed = MINIMAL[model_type]["given"], MINIMAL[model_type]["completed"]
    assert recipe(completed).ignored_keys == []
    assert meaning(given) == meaning(completed)


@pytest.mark.parametrize("fixture", DROPPED)
def test_each_absent_key_takes_the_default_of_transformers(fixture):
    assert recipe(config_of(fixture)).ignored_keys == []
    for path, completion in DROPPED[fixture].items():
        config = parent = config_of(fixture)
        *parents, key = path.split("/")
        for name in parents:
            parent = parent[name]
        del parent[key]
        assert meaning(config) == meaning(config | completion), path


def test_qwen4exp_rotates_whole_heads_by_default():
    config = config_of("qwen4exp")
    del config["rope_parameters"]["partial_rotary_factor"]
    assert recipe(config).metadata["rope.dimension_count"] == config["head_dim"]


def test_null_is_not_absent():
    config = {"model_type": "mistral", "sliding_window": None, "num_key_value_heads": None}
    assert "attention.sliding_window" not in recipe(config).metadata
    assert recipe(config).metadata["attention.head_count_kv"] == 32


@pytest.mark.parametrize(
    ("fixture", "changes", "message"),
    [
        ("llama", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is True"),
        ("llama", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("llama", {"rope_scaling": {"type": "dynamic", "alpha": 1000.0}}, "alpha is 1000.0"),
        ("qwen3", {"is_causal": False}, "is_causal is False"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"type": "yarn"}}}, "not default"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation is 'gelu'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "relu"}, "activation_function is 'relu'"),
        ("phi2", {"qk_layernorm": True}, "qk_layernorm is True"),
        ("cohere2", {"use_parallel_block": False}, "use_parallel_block is False"),
        ("deepseek2", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("deepseek2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("qwen35moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen35", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen4exp", {"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ("laguna", {"moe_apply_router_weight_on_input": True}, "moe_apply_router_weight"),
        ("nemotron-h", {"mamba_dt_limit": [0.1, 1.0], "time_step_limit": None}, "time_step_limit"),
    ],
)
def test_a_key_that_changes_the_mathematics_is_refused(fixture, changes, message):
    with pytest.raises(StrettoError, match=message):
        recipe(config_of(fixture) | changes)


def test_a_key_of_unknown_meaning_is_reported(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        tiny.write_model(tmp_path, novel_key=3, rope_interleaved=False, unsloth_fixed=True)
    (record,) = caplog.records
    assert record.getMessage().endswith("without them: novel_key")


def test_an_untied_checkpoint_needs_its_head(tmp_path):
    folder = tiny.write_checkpoint(
        tmp_path / "source", tie_word_embeddings=False, architectures=["LlamaForCausalLM"]
    )
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StrettoError, match="has no lm_head"):
        convert(Checkpoint.in_folder(folder), tmp_path / "out.gguf", "F16")


def convert_embedder(folder, pooling, *more_modules):
    source = tiny.write_checkpoint(folder / "source")
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), *more_modules]
    listed = [{"type": f"sentence_transformers.models.{k}", "path": path} for k, path in modules]
    (source / "modules.json").write_text(json.dumps(listed))
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text(json.dumps(pooling))
    convert(Checkpoint.in_folder(source), folder / "out.gguf", "F16")
    return read_metadata(folder / "out.gguf").get("llama.pooling_type")


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, PoolingType.LAST),
        ({"pooling_mode_mean_tokens": True, "include_prompt": True}, PoolingType.MEAN),
        ({"pooling_mode": "cls"}, PoolingType.CLS),
    ],
)
def test_an_embedder_keeps_its_pooling(pooling, expected, tmp_path):
    assert convert_embedder(tmp_path, pooling, ("Normalize", "2_Normalize")) == expected


def test_an_embedder_that_gguf_cannot_describe_is_refused(tmp_path):
    with pytest.raises(StrettoError, match="max_tokens"):
        convert_embedder(tmp_path / "max", {"pooling_mode_max_tokens": True})
    with pytest.raises(StrettoError, match="'Dense'"):
        convert_embedder(tmp_path / "dense", {"pooling_mode": "mean"}, ("Dense", "2_Dense"))


@pytest.mark.parametrize("fixture", ["qwen4exp", "nemotron-h-moe", "gemma4", "deepseek4"])
def test_a_conversion_with_another_reading_of_the_config_is_out_of_date(fixture, tmp_path):
    folder = shutil.copytree(tiny.FIXTURES / fixture, tmp_path / "source")
    for head in tiny.FIXTURES.glob(f"drafters/{fixture}/model-mtp.safetensors"):
        shutil.copy(head, folder)
    checkpoint, path = Checkpoint.in_folder(folder), tmp_path / "out.gguf"
    convert(checkpoint, path, "F16")
    assert is_up_to_date(checkpoint, path)
    key = f"{read_metadata(path).get('general.architecture')}.rope.dimension_count"
    assert not is_up_to_date(checkpoint, tiny.rewrite(path, tmp_path / "old.gguf", {key: 2}))


def test_a_folder_whose_cached_conversion_has_a_wrong_guess_is_converted_again(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "source", model_type="ministral3", head_dim=16)
    path, key = resolve(folder), "mistral3.attention.layer_norm_rms_epsilon"
    tiny.rewrite(path, tmp_path / "guessed.gguf", {key: 1e-6}).replace(path)
    assert read_metadata(resolve(folder)).get(key) == np.float32(1e-5)
