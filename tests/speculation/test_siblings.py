"""A much smaller model that is already on the machine drafts by itself."""

import logging
import os
import shutil
from contextlib import closing

import pytest

from stretto.base.settings import Settings
from stretto.engine.request import Request
from stretto.formats.model_file import open_model
from stretto.loading import load_model
from stretto.planning.drafting import drafter_advice
from stretto.planning.fitting import make_plan
from stretto.planning.ledger import MemoryLedger
from stretto.planning.siblings import with_sibling
from stretto.speculation.networks import NetworkDrafter
from stretto.store.known_drafters import known_drafter
from tests.support import tiny


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    """It has the widths of `model_path`, and so its kernels, but many more layers."""
    return tiny.write_model(tmp_path_factory.mktemp("large"), num_hidden_layers=20)


@pytest.fixture
def large(large_file, tmp_path):
    return shutil.copy(large_file, tmp_path / "large.gguf")


def drafter_of(path, ledger=None, **keywords):
    file = open_model(path)
    settings = Settings(**keywords)
    plan = with_sibling(make_plan(file, settings, ledger), file, settings)
    return plan.draft and plan.draft.network.file.path


def test_a_sibling_drafts_with_one_line_and_the_same_answer(large, model_path, caplog, monkeypatch):
    def answer(**keywords):
        with closing(load_model(large, keywords | {"ctx_size": 1024})) as model:
            options = model.defaults.changed({"max_tokens": 20, "seed": 1, "logprobs": 2})
            return model.engine.complete(Request([*range(3, 253)] * 4, options)).logprobs

    rows = []
    run = NetworkDrafter._run

    def recording(self, spans, features):
        rows.extend(span.start + len(span.tokens) for span in spans)
        return run(self, spans, features)

    monkeypatch.setattr(NetworkDrafter, "_run", recording)
    small = shutil.copy(model_path, large.with_name("small.gguf"))
    with caplog.at_level(logging.INFO, "stretto"):
        assert answer(verify_width=4) == answer(spec_type="none")
    assert [record.getMessage() for record in caplog.records] == [
        f"drafting with {small}; --spec-type lookup,ngram turns that off"
    ]
    assert 512 < max(rows) < 800  # It left out the middle of the prompt's 1,000 tokens.


def test_it_is_found_in_another_programs_store(large, model_path, tmp_path, monkeypatch):
    assert drafter_of(large) is None
    (folder := tmp_path / "studio/models/owner/small-GGUF").mkdir(parents=True)
    small = shutil.copy(model_path, folder / "small-Q8_0.gguf")
    monkeypatch.setenv("LMSTUDIO_HOME", str(tmp_path / "studio"))
    assert drafter_of(large) == small


def test_flags_and_memory_come_first(large, large_file, model_path):
    small = shutil.copy(model_path, large.with_name("small.gguf"))
    assert drafter_of(large) == small
    assert drafter_of(large, model_draft=large_file) == large_file
    assert drafter_of(large, spec_type="lookup,ngram") is None
    assert drafter_of(large, spec_type="none") is None
    alone = make_plan(open_model(large), Settings(ctx_size=1024))
    ledger = MemoryLedger({alone.devices.cpu.memory_domain: alone.footprint.total + 1000})
    assert drafter_of(large, ledger, ctx_size=1024) is None


def test_a_model_for_embeddings_gets_no_sibling(large, model_path):
    shutil.copy(model_path, large.with_name("small.gguf"))
    embedder = tiny.rewrite(large, large.with_name("embedder.gguf"), {"llama.pooling_type": 3})
    assert drafter_of(embedder) is None


def test_files_that_cannot_serve_are_passed_over_in_silence(large, model_path, caplog):
    folder = large.parent
    tokens = {"tokenizer.ggml.tokens": [*tiny.TOKENS[:-1], "zz"]}
    tiny.rewrite(model_path, folder / "vocabulary.gguf", tokens)
    tiny.rewrite(model_path, folder / "embedder.gguf", {"llama.pooling_type": 3})
    tiny.rewrite(model_path, folder / "incomplete.gguf", tensors={"blk.1.ffn_up.weight": None})
    shutil.copy(tiny.FIXTURES / "drafters/llama-eagle3/peer.gguf", folder / "head.gguf")
    shutil.copy(large, folder / "as-large.gguf")
    (folder / "cut.gguf").write_bytes(model_path.read_bytes()[:50_000])
    (folder / "text.gguf").write_text("no model")
    (folder / "folder.gguf").mkdir()
    (folder / "link.gguf").symlink_to(folder / "absent")
    if hasattr(os, "mkfifo"):
        os.mkfifo(folder / "pipe.gguf")
    with caplog.at_level(logging.INFO, "stretto"):
        assert drafter_of(large) is None
    assert not caplog.records

    coarse = tiny.rewrite(model_path, folder / "a.gguf", {"general.file_type": 10})  # Q2_K
    assert drafter_of(large) == coarse
    finer = shutil.copy(model_path, folder / "b.gguf")
    assert drafter_of(large) == finer


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("bartowski/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M", "SmolLM2-135M-Instruct"),
        ("Qwen/Qwen2.5-Coder-7B-Instruct", "Qwen2.5-Coder-0.5B"),
        ("unsloth/gemma-4-26B-A4B-it-GGUF", "google/gemma-4-26B-A4B-it-assistant"),
        ("ggml-org/gpt-oss-20b-GGUF", "eagle3"),
    ],
)
def test_known_drafters(model, drafter):
    assert drafter in known_drafter(model).name


def test_pull_names_a_drafter_only_where_there_is_none(large, model_path):
    file = open_model(large)
    assert drafter_advice("owner/unknown-7B", file) is None
    assert "-md RedHatAI/gpt-oss-20b" in drafter_advice("openai/gpt-oss-20b", file)
    assert "stretto pull HuggingFaceTB/SmolLM2-135M" in drafter_advice("x/SmolLM2-1.7B", file)
    shutil.copy(model_path, large.with_name("small.gguf"))
    assert drafter_advice("x/SmolLM2-1.7B", file) is None
