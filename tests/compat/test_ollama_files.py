"""A file that Ollama wrote gives what llama.cpp's file of the same model gives."""

import json
from pathlib import Path

import numpy as np
import pytest
from gguf import TokenType

import stretto
from stretto import LLM, StrettoError, load_tokenizer
from stretto.backends.reference import ReferenceProgram
from stretto.compat.ollama import vocabulary
from stretto.formats.model_file import open_model
from stretto.models import build_graph
from stretto.store import ollama_presets
from stretto.store.opening import open_text_model, read_metadata
from stretto.text.pretokenizers import PRE_TOKENIZERS
from stretto.text.turn_forms import FORMS
from tests.support import commands, tiny
from tests.support.ollama import ENCODERS, F32, ollama_file
from tests.support.programs import limits_for, run, span

EPSILON = "attention.layer_norm_rms_epsilon"
MARK = {"tokenizer.ggml.add_padding_token": False}
QWEN35 = {
    "keys": {
        "attention.head_count_kv": [0, 2, 0],
        "attention.recurrent_layers": None,
        "rope.dimension_sections": [2, 1, 1],
        "mrope_sections": [2, 1, 1],
        "rope.mrope_interleaved": True,
        "rope.scaling.type": "default",
        "ssm.v_head_reordered": True,
        "image_token_id": 7,
        "vision.block_count": 1,
    },
    "names": {r"ssm_dt\.bias": "ssm_dt"},
}
# For each case: the fixture, the keys that make it like the published model, and Ollama's changes.
VARIANTS = {
    "gemma3 4B": (
        "gemma3",
        {"context_length": 131_072, EPSILON: 1e-6, "rope.scaling.factor": 8.0}
        | {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4},
        {
            "keys": dict.fromkeys([EPSILON, "rope.scaling.type", "rope.scaling.factor"])
            | {"rope.freq_base": None, "rope.freq_base_swa": None, "mm.tokens_per_image": 256},
            "extra": ENCODERS,
        },
    ),
    "gemma3 1B": (
        "gemma3",
        dict.fromkeys(["rope.scaling.type", "rope.scaling.factor", "final_logit_softcapping"]),
        {
            "keys": {"rope.freq_base": None, "rope.global.freq_base": 900.0}
            | {"rope.freq_base_swa": None, "rope.local.freq_base": 50.0}
            | {"final_logit_softcapping": 30.0}
        },
    ),
    "gemma4": (
        "gemma4-moe",
        {},
        {
            "keys": {"vision.block_count": 1, "audio.block_count": 1},
            "names": {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"},
            "extra": (*ENCODERS, "model.vision_tower.std_bias"),
        },
    ),
    "gpt-oss": (
        "gpt-oss",
        {},
        {
            "architecture": "gptoss",
            "keys": dict.fromkeys(
                ["rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length"]
            ),
            "names": {
                "attn_output": "attn_out",
                r"attn_sinks\.weight": "attn_sinks",
                "post_attention_norm": "ffn_norm",
            },
        },
    ),
    "ministral 3": (
        "ministral3",
        {},
        {
            "keys": {"rope.scaling.yarn_beta_fast": None, "rope.scaling.beta_fast": 32.0}
            | {"rope.scaling.yarn_log_multiplier": None, "rope.scaling.mscale_all_dim": 1.0}
            | {"attention.temperature_scale": None, "rope.scaling_beta": 0.3}
            | {"rope.scaling.mscale": 1.0, "image_token_index": 10, "spatial_merge_size": 2},
            "extra": ENCODERS,
        },
    ),
    "mistral small, whose config has no scaling": (
        "ministral3",
        {f"rope.scaling.{key}": None for key in ("type", "factor", "original_context_length")},
        {
            "keys": {"rope.scaling.type": "", "rope.scaling.factor": 0.0}
            | {"rope.scaling.original_context_length": 0, "rope.scaling.yarn_beta_fast": 0.0},
            "extra": ENCODERS,
        },
    ),
    "a llama whose heads are wider than its hidden size implies": (
        "ministral3",
        {},
        {
            "architecture": "llama",
            "keys": {"attention.head_dim": 16, "rope.dimension_count": 8},
        },
    ),
    "qwen3.5": ("qwen35", {}, QWEN35 | {"extra": ENCODERS}),
    "qwen3.5 with a tensor for each of its head's experts": (
        "qwen35moe",
        {},
        QWEN35
        | {"keys": QWEN35["keys"] | {"feed_forward_length": 0, "norm_top_k_prob": True}}
        | {"extra": ("mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight")},
    ),
    "laguna": (
        "laguna",
        {"rope.scaling.yarn_attn_factor": 1.25},
        {
            "keys": {"rope.scaling.yarn_attn_factor": None, "rope.scaling.attn_factor": 1.25}
            | {"rope.freq_base_swa": None, "rope.swa.freq_base": 50.0}
            | {"rope.dimension_count_swa": None, "rope.swa.dimension_count": 8}
            | {"attention.layer_types": [0, 1], "attention.gating_type": 1}
            | {"attention.qk_norm": True, "rope.swa.scaling.type": "linear"},
            "names": {"attn_gate": "attn_g"},
        },
    ),
    "nemotron omni": (
        "nemotron-h-moe",
        {},
        {
            "architecture": "nemotron_h_omni",
            "keys": {"moe_latent_size": None, "rope.freq_base": 1e4, "audio.block_count": 1},
            "names": {"latent_down": "latent_in", "latent_up": "latent_out"},
            "extra": (*ENCODERS, "mtp.layers.1.mixer.experts.0.up_proj.weight"),
        },
    ),
    "llama 4": (
        "llama4",
        {"attention.sliding_window": 24},
        {
            "keys": {"attention.sliding_window": None, "attention.chunk_size": 24}
            | {"attention.rope_pattern": None, "attention.head_dim": 8, "use_qk_norm": True},
            "extra": ENCODERS,
        },
    ),
    "olmo 3": (
        "olmo3",
        {"rope.scaling.yarn_attn_factor": 1.125},
        {
            "architecture": "olmo3",
            "keys": {"rope.scaling.yarn_attn_factor": None, "rope.scaling.attn_factor": 1.125}
            | {"rope.freq_base_swa": None},
        },
    ),
    "qwen2.5-vl": (
        "qwen25vl",
        {},
        {
            "architecture": "qwen25vl",
            "keys": {"rope.dimension_sections": None, "rope.mrope_section": [2, 1, 1]},
            "extra": ENCODERS,
        },
    ),
    "qwen3-vl": (
        "qwen3vlmoe",
        {},
        {
            "keys": dict.fromkeys(["rope.dimension_sections", "n_deepstack_layers"])
            | {"norm_top_k_prob": True, "vision.deepstack_visual_indexes": [1]},
            "extra": ENCODERS,
        },
    ),
    "qwen3-next": (
        "qwen3next",
        {},
        {
            "keys": {"attention.head_count_kv": [0, 2, 0], "attention.recurrent_layers": None},
            "names": QWEN35["names"],
            "extra": ("mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"),
        },
    ),
    "lfm2": (
        "lfm2",
        {},
        {"keys": {"feed_forward_length": 36}, "names": {"token_embd_norm": "output_norm"}},
    ),
    "lfm2 with experts": (
        "lfm2moe",
        {},
        {"keys": {"expert_weights_scale": 1.0}, "names": {"token_embd_norm": "output_norm"}},
    ),
    "gemma 3n": (
        "gemma3n",
        {"final_logit_softcapping": 30.0},
        {
            "keys": dict.fromkeys(["attention.key_length", "attention.value_length"])
            | {"head_dim": 8, "rope.freq_base_swa": None, "rope.freq_base_local": 50.0}
            | {"altup.correct_scale": True, "altup.lr_multiplier": 1.0}
            | {"final_logit_softcapping": None, "feed_forward_length": 24}
        },
    ),
    "command-r": ("command-r", {}, {"keys": {"max_position_embeddings": 128}}),
    "glm-4.7-flash": (
        "glm4moe-lite",
        {},
        {
            "architecture": "glm4moelite",
            "keys": {"attention.head_count_kv": 4, "expert_gating_func": None}
            | {"attention.key_length": 14, "attention.key_length_mla": 24}
            | {"attention.value_length": 6, "attention.value_length_mla": 20},
        },
    ),
}


def peer(fixture):
    return tiny.FIXTURES / fixture / "peer.gguf"


def logits(file):
    graph = build_graph(file, 64)
    limits = limits_for(graph, 64)
    return run(ReferenceProgram(graph, limits), [([span(limits, list(range(3, 43)))],)])[0][
        "logits"
    ]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_logits_of_the_plain_file(name, tmp_path):
    fixture, published, changes = VARIANTS[name]
    plain = ollama_file(peer(fixture), tmp_path / "plain.gguf", keys=published)
    variant = ollama_file(plain, tmp_path / "variant", **changes)
    np.testing.assert_array_equal(logits(open_text_model(variant)), logits(open_model(plain)))


@pytest.mark.parametrize(
    "path", sorted(tiny.FIXTURES.glob("**/*.gguf")), ids=lambda p: p.parent.name
)
def test_the_view_of_a_plain_file_is_that_file(path):
    file = open_model(path)
    view = open_text_model(path)
    assert view.metadata.values == file.metadata.values
    assert list(view.tensors) == list(file.tensors)


def test_only_the_view_opens_models():
    """The other users copy a file as it is stored, or read one that is no model."""
    root = Path(stretto.__file__).parent
    users = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        if "open_model(" in path.read_text(encoding="utf-8")
    }
    copiers = {"store/convert_gguf.py", "store/quantised_copies.py"}
    of_other_files = {"store/adapters.py", "quantisers/imatrix.py"}
    assert users == {"formats/model_file.py", "store/opening.py", *copiers, *of_other_files}


def test_the_head_of_qwen35_becomes_its_next_block(tmp_path):
    rng = np.random.default_rng(0)
    layer = {
        name.removeprefix("blk.1."): tensor.values()
        for name, tensor in open_model(peer("qwen35")).tensors.items()
        if name.startswith("blk.1.")
    }
    head = {f"mtp.layers.0.{name}": (name, values) for name, values in layer.items()}
    for name, usual, shape in [
        ("fc", "eh_proj", (32, 64)),
        ("pre_fc_norm_embedding", "enorm", (32,)),
        ("pre_fc_norm_hidden", "hnorm", (32,)),
        ("norm", "shared_head_norm", (32,)),
    ]:
        head[f"mtp.{name}.weight"] = (f"nextn.{usual}.weight", tiny.draw_weight(rng, shape))
    variant = ollama_file(peer("qwen35"), tmp_path / "variant", **QWEN35)
    stored = {name: (values, F32) for name, (_, values) in head.items()}
    path = tiny.rewrite(variant, tmp_path / "with-head", tensors=stored)

    view = open_text_model(path)
    for usual, values in head.values():
        expected = values + 1 if values.ndim == 1 else values
        np.testing.assert_array_equal(view.tensors[f"blk.3.{usual}"].values(), expected)
    options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    with (
        LLM(path, threads=1, spec_type="draft-mtp") as llm,
        LLM(peer("qwen35"), threads=1) as plain,
    ):
        assert llm._model.plan.draft
        assert llm.generate("Hello", **options).text == plain.generate("Hello", **options).text


def test_interleaved_experts_are_refused(tmp_path):
    names = {"ffn_gate_exps": "ffn_gate_up_exps"}
    path = ollama_file(peer("gpt-oss"), tmp_path / "first", architecture="gptoss", names=names)
    with pytest.raises(StrettoError, match="`ollama pull` replaces it"):
        open_text_model(path)


def test_an_unknown_tensor_of_the_text_model_is_still_refused(tmp_path):
    path = ollama_file(peer("gemma3"), tmp_path / "variant", extra=(*ENCODERS, "dense.0.weight"))
    with pytest.raises(StrettoError, match=r"dense\.0\.weight"):
        build_graph(open_text_model(path), 8)


def with_tokens(fixture, path, added, kind=TokenType.CONTROL, keep=None, **changes):
    """A variant whose vocabulary ends in these tokens, after the first `keep` of its own."""
    own = open_model(peer(fixture)).metadata.under("tokenizer.ggml")
    values = {
        "tokenizer.ggml.tokens": own.get("tokens")[:keep] + added,
        "tokenizer.ggml.token_type": own.get("token_type")[:keep] + [int(kind)] * len(added),
    }
    return ollama_file(peer(fixture), path, values=values | changes.pop("values", {}), **changes)


def test_every_way_in_drops_the_tokens_without_embeddings(tmp_path):
    path = with_tokens("gemma3", tmp_path / "variant", ["<image_soft_token>"], extra=ENCODERS)
    with LLM(path, threads=1) as llm, LLM(peer("gemma3"), threads=1) as plain:
        np.testing.assert_array_equal(llm.logits([3, 4, 5]), plain.logits([3, 4, 5]))
    assert load_tokenizer(path).size == len(tiny.TOKENS)
    report = json.loads(commands.stretto("inspect", path, "--json").stdout)
    assert report["parameters"] == open_model(peer("gemma3")).parameters


def test_gemma_3n_loses_the_tokens_that_have_no_embedding_for_each_layer(tmp_path):
    table = open_model(peer("gemma3n")).tensors["token_embd.weight"].values()
    longer = {"token_embd.weight": (np.concatenate([table, table[:2]]), F32)}
    named = with_tokens("gemma3n", tmp_path / "named", ["<audio>", "<image>"])
    view = open_text_model(tiny.rewrite(named, tmp_path / "variant", tensors=longer))
    np.testing.assert_array_equal(logits(view), logits(open_model(peer("gemma3n"))))
    assert len(view.metadata.get("tokenizer.ggml.tokens")) == len(table)


@pytest.mark.parametrize(
    ("fixture", "architecture", "form"),
    [
        ("gpt-oss", "gptoss", "gpt-oss"),
        ("gemma4", "gemma4", "gemma4"),
        ("gemma4-moe", "gemma4", "gemma4-large"),
        ("glm4moe-lite", "glm4moelite", "glm-4.7"),
        ("qwen35", "qwen35", "qwen3.5"),
    ],
)
def test_a_missing_template_is_the_familys_own(fixture, architecture, form, tmp_path):
    values = MARK | {"tokenizer.chat_template": None}
    path = ollama_file(
        peer(fixture), tmp_path / "variant", architecture=architecture, values=values
    )
    assert read_metadata(path).get("tokenizer.chat_template") == form


def test_the_names_in_the_tables_exist():
    names = [*vocabulary._PRE_OF_ARCHITECTURE.values(), *vocabulary._PRE_OF_MARKERS.values()]
    assert set(names) <= set(PRE_TOKENIZERS)
    tables = (
        vocabulary._FORM_OF_ARCHITECTURE,
        ollama_presets._FORM_OF_RENDERER,
        ollama_presets._FORM_OF_MARKER,
    )
    assert {form for table in tables for form in table.values()} <= set(FORMS)


def test_padding_is_no_word_and_every_listed_end_stops(tmp_path):
    values = {"tokenizer.ggml.eos_token_ids": [2, 40]}
    path = with_tokens(
        "llama", tmp_path / "variant", ["[PAD0]"], TokenType.USER_DEFINED, keep=-1, values=values
    )
    tokenizer = load_tokenizer(path)
    assert len(tokenizer.encode("[PAD0]")) == len("[PAD0]")
    assert 40 in tokenizer.vocabulary.stops


@pytest.mark.parametrize(
    ("architecture", "stated", "markers", "expected"),
    [
        ("gptoss", "default", [], "gpt-4o"),
        ("mistral3", "default", [], "tekken"),
        ("llama", "default", ["[INST]", "[/INST]"], "tekken"),
        ("llama", None, ["<|start_header_id|>", "<|eot_id|>"], "llama-bpe"),
        ("llama", "default", [], "default"),
        ("llama", "smollm", ["[INST]", "[/INST]"], "smollm"),
        ("qwen3next", "qwen35", [], "qwen2"),
        ("olmo3", "llama-bpe", [], "dbrx"),
    ],
)
def test_the_pre_tokenizer_is_the_models_own(architecture, stated, markers, expected, tmp_path):
    values = MARK | {"tokenizer.ggml.pre": stated}
    path = with_tokens(
        "llama", tmp_path / "variant", markers, keep=-2, architecture=architecture, values=values
    )
    assert read_metadata(path).get("tokenizer.ggml.pre") == expected


@pytest.mark.parametrize(
    ("fixture", "model", "has_merges"),
    [("gemma4", "llama", True), ("gemma3", "gpt2", True), ("gemma3", "llama", False)],
)
def test_gemmas_vocabulary_merges_in_order_and_adds_no_space(fixture, model, has_merges, tmp_path):
    tokens = ["<pad>", "<eos>", "<bos>", "<0x0A>", "\u2581", "a", "b", "c", "ab", "bc"]
    ids = [float(number) for number in range(len(tokens))]
    values = {
        "model": model,
        "tokens": tokens,
        "token_type": [3, 3, 3] + [1] * 7,
        "merges": ["a b", "b c"] if has_merges else None,
        "scores": ids if has_merges else [-number for number in ids],
    }
    values = MARK | {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    tokenizer = load_tokenizer(ollama_file(peer(fixture), tmp_path / "variant", values=values))
    assert [tokens[token] for token in tokenizer.encode("abc\n")] == ["ab", "c", "<0x0A>"]
