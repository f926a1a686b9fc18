"""Models that Ollama, LM Studio, llama.cpp and the Hugging Face cache hold, and hub addresses."""

import json
import logging
import shutil
from types import SimpleNamespace

import pytest

from stretto import LLM, StrettoError, load_tokenizer
from stretto.cli import stretto as cli
from stretto.store import library, ollama_store
from stretto.store.listing import all_models
from stretto.store.resolve import could_be_model, local_files, parse, resolve, resolve_with_preset
from tests.support import tiny
from tests.support.commands import stretto
from tests.support.ollama import add_model


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, in which each program has its usual place."""
    root = tmp_path / "home"
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(root))
    for name in ("OLLAMA_MODELS", "LMSTUDIO_HOME", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LLAMA_CACHE", str(root / "llama.cpp"))
    monkeypatch.setattr(ollama_store, "_SERVICE_FOLDERS", [str(root / "service")])
    return SimpleNamespace(
        root=root,
        ollama=root / ".ollama/models",
        service=root / "service",
        lm_studio=root / ".lmstudio/models",
        llama_cpp=root / "llama.cpp",
        hub=root / ".cache/huggingface/hub",
    )


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))


def put(file, place):
    place.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, place)
    return place


def put_in_snapshot(cache, repository, name, file, revision="c0ffee"):
    folder = cache / f"models--{repository.replace('/', '--')}"
    blob = put(file, folder / "blobs" / f"{revision}-{name.replace('/', '-')}")
    link = folder / "snapshots" / revision / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(blob)
    return link


def contents(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_every_listed_name_opens_its_own_model_in_place(home, empty_cache, model_path, tmp_path):
    add_model(home.ollama, "tiny/latest", model_path)
    add_model(home.service, "tiny/135M", model_path)
    add_model(home.ollama, "registry.ollama.ai/me/tiny/v1", model_path)
    add_model(home.ollama, "hf.co/some/Model-GGUF/Q8_0", model_path)
    put_in_snapshot(home.hub, "some/Model-GGUF", "Model-Q8_0.gguf", model_path)
    put_in_snapshot(home.llama_cpp, "new/Model-GGUF", "Model-Q4_K_M.gguf", model_path)
    put(model_path, home.llama_cpp / "old_owner_My_Model_Model-Q4_0.gguf")
    (home.llama_cpp / "manifest=old_owner=My_Model=latest.json").write_text("{}")
    stray = put(model_path, home.llama_cpp / "stray.gguf")
    folder = home.lm_studio / "some/Model-GGUF"
    shadowed = put(model_path, folder / "Model-Q8_0.gguf")
    tiny.rewrite(model_path, folder / "Model-Q6_K.gguf", split_max_tensors=12)
    put(model_path, folder / "mmproj-F16.gguf")
    put(model_path, folder / "mtp-Model-Q8_0.gguf")
    for name, architecture in {"Encoder-F16": "clip", "Helper-F16": "dflash"}.items():
        place = put(model_path, home.lm_studio / "other" / name / f"{name}.gguf")
        tiny.rewrite(model_path, place, {"general.architecture": architecture})
    before = contents(home.root)

    listed = all_models()
    assert {model.name: model.owner for model in listed} == {
        "tiny:latest": "Ollama",
        "tiny:135M": "Ollama",
        "me/tiny:v1": "Ollama",
        "hf.co/some/Model-GGUF:Q8_0": "Ollama",
        "some/Model-GGUF:Q8_0": "the Hugging Face cache",
        "new/Model-GGUF:Q4_K_M": "llama.cpp",
        "old_owner/My_Model:Q4_0": "llama.cpp",
        str(stray): "llama.cpp",
        "some/Model-GGUF:Q6_K": "LM Studio",
        str(shadowed): "LM Studio",
    }
    for model in listed:
        assert resolve(model.name, offline=True) == model.path
        assert model.path in local_files(model.name)
        assert could_be_model(model.name)
        with pytest.raises(StrettoError, match=f"belongs to {model.owner}"):
            cli(["rm", model.name], standalone_mode=False)
    assert resolve("TINY") == resolve("ollama.com/library/tiny:latest") == resolve("tiny:latest")
    assert resolve("new/model-gguf").name == "Model-Q4_K_M.gguf"
    assert resolve("some/Model-GGUF:MTP-Q8_0") == folder / "mtp-Model-Q8_0.gguf"
    assert load_tokenizer("me/tiny:v1").size == len(tiny.TOKENS)
    assert contents(home.root) == before
    assert not library.entries()


def test_a_name_that_stretto_holds_too_means_its_own(home, hub, model_path):
    own = resolve("some/Model-GGUF:Q4_K_M")
    add_model(home.ollama, "registry.ollama.ai/some/Model-GGUF/Q4_K_M", model_path)
    theirs = put(model_path, home.lm_studio / "some/Model-GGUF/Tiny-Q4_K_M.gguf")
    listed = all_models()
    full_name = "registry.ollama.ai/some/Model-GGUF:Q4_K_M"
    assert [model.name for model in listed] == ["some/Model-GGUF:Q4_K_M", full_name, str(theirs)]
    assert [resolve(model.name) for model in listed] == [model.path for model in listed]
    cli(["rm", "some/Model-GGUF:Q4_K_M"], standalone_mode=False)
    assert not own.exists()
    assert theirs.exists()


def test_the_programs_settings_move_their_stores(home, empty_cache, model_path, monkeypatch):
    add_model(home.ollama, "usual/latest", model_path)
    add_model(home.root / "moved", "moved/latest", model_path)
    monkeypatch.setenv("OLLAMA_MODELS", str(home.root / "moved"))
    put(model_path, home.root / "disk/some/Model/Model-Q8_0.gguf")
    (studio := home.root / "studio").mkdir()
    (home.root / ".lmstudio-home-pointer").write_text(f"{studio}\n")
    (studio / "settings.json").write_text(json.dumps({"downloadsFolder": str(home.root / "disk")}))
    assert [model.name for model in all_models()] == ["moved:latest", "some/Model:Q8_0"]


def test_a_checkpoint_in_the_hubs_cache_is_listed_if_it_converts(home, empty_cache, model_path):
    for path in (model_path.parent / "source").iterdir():
        put_in_snapshot(home.hub, "some/Model", path.name, path)
        put_in_snapshot(home.hub, "some/Bert", path.name, path)
    (home.hub / "models--some--Bert/blobs/c0ffee-config.json").write_text('{"model_type": "bert"}')
    assert [model.name for model in all_models()] == ["some/Model"]


def test_without_a_quant_the_hub_says_which_file_is_meant(home, hub, model_path):
    held = put(model_path, home.lm_studio / "some/Model-GGUF/Tiny-Q8_0.gguf")
    assert resolve("some/Model-GGUF", offline=True) == held
    hub.repos["some/Model-GGUF"] = {"Tiny-Q8_0.gguf": b"", "Tiny-F16.gguf": b""}
    assert resolve("some/Model-GGUF") == held
    hub.repos["some/Model-GGUF"]["Tiny-Q4_0.gguf"] = model_path.read_bytes()
    assert resolve("some/Model-GGUF").name == "Tiny-Q4_0.gguf"


def spoil_layer(**changes):
    def spoil(path):
        manifest = json.loads(path.read_text())
        manifest["layers"][0] |= changes
        path.write_text(json.dumps(manifest))

    return spoil


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text('{"layers": ['), "not valid JSON"),
        (lambda path: path.write_text("[" * 100_000), "not valid JSON"),
        (lambda path: path.write_text("[]"), "not a JSON object"),
        (lambda path: path.write_text('{"layers": [3]}'), "should be a list"),
        (lambda path: path.write_text('{"layers": null}'), "may run in the cloud"),
        (spoil_layer(digest="sha256:" + "0" * 64), "is missing"),
        (spoil_layer(digest="../../outside.gguf"), "invalid digest"),
        (spoil_layer(digest=7), "should be str"),
    ],
)
def test_a_broken_manifest_is_skipped_with_one_line(
    spoil, cause, home, empty_cache, model_path, caplog
):
    add_model(home.ollama, "good/latest", model_path)
    put(model_path, home.ollama.parent / "outside.gguf")
    spoil(add_model(home.ollama, "bad/latest", model_path))
    assert [model.name for model in all_models()] == ["good:latest"]
    (line,) = warnings(caplog)
    assert "bad:latest" in line
    assert cause in line
    with pytest.raises(StrettoError, match=cause):
        resolve("bad")


def test_a_missing_blob_or_shard_is_skipped_with_one_line(home, empty_cache, model_path, caplog):
    put_in_snapshot(home.hub, "some/Model", "Model-Q8_0.gguf", model_path).resolve().unlink()
    put(model_path, home.lm_studio / "some/Big/Big-Q8_0-00002-of-00003.gguf")
    put(model_path, home.lm_studio / "some/Big/Big-Q8_0-00003-of-00003.gguf")
    put(model_path, home.lm_studio / "some/Big/Big-Q4_0.gguf").write_bytes(b"")
    assert all_models() == []
    assert len(warnings(caplog)) == 3


def test_an_absent_tag_is_answered_with_those_that_are_there(home, model_path):
    add_model(home.ollama, "tiny/1b", model_path)
    with pytest.raises(StrettoError, match="does not hold tiny; it has tiny:1b"):
        resolve("tiny")


def test_a_folder_wins_over_a_model_of_its_name_but_not_over_a_tag(home, model_path, monkeypatch):
    add_model(home.ollama, "tiny/latest", model_path)
    add_model(home.ollama, "tiny/1b", model_path)
    local = put(model_path, home.root / "tiny/tiny-Q8_0.gguf")
    monkeypatch.chdir(home.root)
    assert resolve("tiny") == resolve("tiny:q8_0") == local
    assert resolve("tiny:1b").parent == home.ollama / "blobs"


def test_a_manifest_gives_defaults_beneath_keywords_and_requests(home, model_path):
    shown = [{"role": "user", "content": "One"}, {"role": "assistant", "content": "Two"}]
    params = {"temperature": 0, "num_predict": 3, "num_ctx": 256, "num_gpu": 9, "stop": ["zzz"]}
    add_model(home.ollama, "tiny/latest", model_path, system="Be", messages=shown, params=params)
    question = {"role": "user", "content": "Hi"}
    own_system = {"role": "system", "content": "Another"}
    with LLM("tiny", threads=1, ignore_eos=True) as llm, LLM(model_path, threads=1) as plain:
        options = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
        for asked, system in (
            ([], {"role": "system", "content": "Be"}),
            ([own_system], own_system),
        ):
            answer = llm.chat([*asked, question])
            expected = plain.chat([system, *shown, question], **options)
            assert answer.text == expected.text
            assert answer.usage.total_tokens == expected.usage.total_tokens
        assert llm.generate("Hi", max_tokens=5).usage.completion_tokens == 5
        assert llm._model.plan.limits.context == 256
    with LLM("tiny", threads=1, ignore_eos=True, max_tokens=4, ctx_size=128) as llm:
        assert llm.chat("Hi").usage.completion_tokens == 4
        assert llm._model.plan.limits.context == 128


def test_the_commands_take_ollamas_names(tmp_path, model_path):
    add_model(tmp_path, "tiny/latest", model_path, params={"num_predict": 2, "num_ctx": 1 << 20})
    store = {"OLLAMA_MODELS": tmp_path}
    assert "decode: 2 tokens" in stretto("run", "tiny", "Hi", "--ignore-eos", **store).stderr
    assert json.loads(stretto("inspect", "tiny", "--json", **store).stdout)["ctx_size"] == 1024


def test_what_a_manifest_has_beyond_that_is_named(home, model_path):
    params = {"mirostat": 2, "tfs_z": 1, "temperature": -3, "top_k": 7}
    add_model(home.ollama, "odd/latest", model_path, params=params, template="<<SYS>>{{ .System }}")
    _, preset = resolve_with_preset("odd")
    assert preset.options == {"top_k": 7}
    assert [notice.split("'")[2] for notice in preset.notices] == ["mirostat", "temperature"]
    assert "Go template" in preset.template_notice
    assert preset.form == "llama2-sys"
    add_model(home.ollama, "novelty/latest", model_path, novelty="data")
    with pytest.raises(StrettoError, match="unknown type 'novelty'"):
        resolve("novelty")


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("hf.co/some/Model", None),
        ("hf.co/some/Model:latest", None),
        ("hf.co/some/Model:q8_0", "Q8_0"),
        ("huggingface.co/some/Model/", None),
        ("https://huggingface.co/some/Model?library=x#top", None),
        ("https://huggingface.co/some/Model/tree/main", None),
        ("https://huggingface.co/some/Model/tree/main/Q6_K", "Q6_K"),
        ("https://huggingface.co/some/Model/blob/main/model.safetensors", None),
        ("https://huggingface.co/some/Model/resolve/main/M-Q4_0.gguf?download=true", "Q4_0"),
    ],
)
def test_an_address_names_its_repository(name, quant):
    assert parse(name) == ("some/Model", quant)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hf.co/some", "names no model"),
        ("https://huggingface.co/datasets/some/Data", "names no model"),
        ("https://huggingface.co/some/Model/blob/main/../x.gguf", "names no model"),
        ("https://huggingface.co/some/Model/blob/v2/M-Q4_0.gguf", "the revision v2"),
        ("https://huggingface.co/some/Model/blob/main/mmproj-F16.gguf", "is not a model"),
        ("https://huggingface.co/some/Model/discussions/3", "neither a repository nor a file"),
    ],
)
def test_an_address_of_something_else_is_refused(name, cause):
    with pytest.raises(StrettoError, match=cause):
        resolve(name)


def test_a_sentence_that_begins_with_an_address_is_a_prompt():
    assert not could_be_model("https://huggingface.co/some/Model is what?")


def test_a_files_address_means_that_very_file(hub, model_path):
    hub.repos["some/Model-GGUF"]["Tiny-Abliterated-Q4_K_M.gguf"] = model_path.read_bytes()
    address = "https://huggingface.co/some/Model-GGUF/blob/main"
    usual = resolve("hf.co/some/Model-GGUF")
    files = (
        "Tiny-Q4_K_M.gguf",
        "Tiny-Abliterated-Q4_K_M.gguf",
        "big/Tiny-q6_k-00002-of-00002.gguf",
    )
    paths = [resolve(f"{address}/{file}") for file in files]
    assert paths[0] == usual
    assert [path.name for path in paths[1:]] == [files[1], "Tiny-q6_k-00001-of-00002.gguf"]
    assert [resolve(f"{address}/{file}", offline=True) for file in files] == paths
    assert {resolve(model.name, offline=True) for model in all_models()} == set(paths)
    with pytest.raises(StrettoError, match="has no file"):
        resolve(f"{address}/Absent-Q4_K_M.gguf")
