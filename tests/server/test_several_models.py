"""One server for several models: choosing, swapping, presets, and managing them."""

import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import httpx
import ollama
import openai
import pytest

from stretto import LLM, StrettoError
from stretto.cli.launch import default_name, is_folder_of_models
from stretto.runtime.host import Host
from stretto.server import stored_responses
from stretto.server.catalog import Catalog, Offer
from stretto.server.models import Models, keep_alive_seconds
from stretto.server.stored_responses import History, StoredResponses
from tests.support import tiny
from tests.support.commands import refusal, stretto
from tests.support.hub import hub  # noqa: F401
from tests.support.ollama import add_model
from tests.support.serving import LETTERS, server

HI = [{"role": "user", "content": "Hi"}]
ASKED = {"temperature": 0, "max_tokens": 12, "logit_bias": LETTERS}
PRESETS = """\
version = 1

[*]
c = 512   ; for all
[b]
  ctx-size = 128
  ctx-size = 256
  dedup-cache-models = true
  pooling = last
  cache-prompt = false
[renamed]
model = {path}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    for seed, name in enumerate("abc"):
        made = tiny.write_model(tmp_path_factory.mktemp(name), seed=seed)
        shutil.copy(made, folder / f"{name}.gguf")
    (folder / "damaged.gguf").write_bytes((folder / "a.gguf").read_bytes()[:2000])
    (folder / "mmproj-a.gguf").touch()
    (folder / "presets.ini").write_text(PRESETS.format(path=folder / "c.gguf"))
    return folder


@pytest.fixture(scope="module")
def http(folder):
    flags = ("--models-dir", folder, "--models-preset", folder / "presets.ini", "--models-max", 2)
    with (
        server(*flags, "-t", 1, "--api-key", "one,two") as process,
        httpx.Client(base_url=process.url, headers={"x-api-key": "one"}, timeout=120) as client,
    ):
        yield client


def chat(http, model, **more):
    return http.post("/v1/chat/completions", json={"model": model, "messages": HI} | ASKED | more)


def loaded(http):
    return {each["name"]: each for each in http.get("/api/ps").json()["models"]}


def test_every_model_is_listed_without_being_loaded(http):
    before = loaded(http)
    names = ["renamed", "a", "b", "c", "damaged"]
    assert [each["id"] for each in http.get("/v1/models").json()["data"]] == names
    client = ollama.Client(str(http.base_url), headers={"x-api-key": "one"})
    assert [each.model for each in client.list().models] == names
    shown = client.show("b:latest")
    assert (shown.template, shown.modelinfo["llama.context_length"]) == (tiny.CHATML, 256)
    assert loaded(http).keys() == before.keys()


def test_under_swapping_every_request_gets_the_answer_that_it_gets_alone(http, folder):
    expected = {}
    for name in "abc":
        with LLM(folder / f"{name}.gguf") as llm:
            expected[name] = llm.chat(HI, **ASKED).text
    assert len(set(expected.values())) == 3
    names = random.Random(0).choices("abc", k=48)
    with ThreadPoolExecutor(8) as pool:
        answers = [each.json() for each in pool.map(lambda name: chat(http, name), names)]
    found = [(each["model"], each["choices"][0]["message"]["content"]) for each in answers]
    assert found == [(name, expected[name]) for name in names]
    assert len(loaded(http)) == 2


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": HI}),
        ("/v1/messages", {"messages": HI}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/embeddings", {"input": "Hi"}),
        ("/completion", {"prompt": "Hi"}),
        ("/tokenize", {"content": "Hi"}),
        ("/api/chat", {"messages": HI}),
        ("/api/show", {}),
        ("/models/load", {}),
    ],
)
def test_an_unknown_name_or_a_path_is_a_404_that_lists_the_models(http, folder, route, body):
    for name in ("nope", str(folder / "a.gguf"), f"../{folder.name}/a.gguf"):
        response = http.post(route, json=body | {"model": name})
        assert (response.status_code, "renamed" in response.text) == (404, True)


def test_a_damaged_file_fails_alone_and_its_folder_stays_private(http, folder):
    for response in (chat(http, "damaged"), http.post("/api/show", json={"model": "damaged"})):
        assert (response.status_code, "damaged.gguf" in response.text) == (500, True)
        assert folder.name not in response.text
    assert chat(http, "a").status_code == 200


def test_a_replaced_file_is_loaded_again_and_a_deleted_one_is_withdrawn(http, folder):
    def answer(name):
        return chat(http, name).json()["choices"][0]["message"]["content"]

    path = folder / "changing.gguf"
    shutil.copy(folder / "a.gguf", path)
    while chat(http, "changing").status_code == 404:  # until the next scan
        time.sleep(0.1)
    assert answer("changing") == answer("a")
    shutil.copy(folder / "c.gguf", path)
    assert answer("changing") == answer("c") != answer("a")
    answer("changing")
    path.unlink()
    assert chat(http, "changing").status_code == 404
    while "changing" in loaded(http):
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ("hf.co/o/r:Q8_0", "hf.co/o/r:Q8_0"),
        ("hf.co/o/r", "hf.co/o/r:Q8_0"),
        ("o/r:q8_0", "o/r:Q8_0"),
        ("huggingface.co/o/r:F16", "o/r:F16"),
        ("o/r:latest", "o/r:F16"),
        ("qwen", None),
    ],
)
def test_names(asked, meant):
    names = ["o/r:Q8_0", "o/r:F16", "hf.co/o/r:Q8_0", "qwen:4b", "qwen:8b"]
    offers = [Offer(name, name, Path(name), is_default=name == "o/r:F16") for name in names]
    found = Catalog(offers).known(asked)
    assert (found and found.name) == meant


def test_a_fixed_model_is_loaded_again_after_a_failed_read_but_not_while_it_is_deleted():
    offer = Offer("a", "a", Path("a"))
    shard = Mock(has_changed=False)

    def load(offer, host):
        return Mock(**{"model.file.shards": [shard]})

    def use():
        resident = models.lease(offer)
        service = resident.loaded.result(60)
        models.residents.release(resident)
        return service

    with closing(Models(Catalog([offer], answers_any_name=True), load, Host())) as models:
        first = use()
        assert use() is first
        shard.has_changed = True
        assert use() is not first
        models.being_deleted.add(offer.path)
        with pytest.raises(StrettoError, match="being deleted"):
            use()


def test_a_folder_with_a_quant_is_not_called_by_its_path(tmp_path):
    assert default_name(f"{tmp_path}:Q4_K_M") == f"{tmp_path.name}:Q4_K_M"


def test_a_model_of_ollamas_is_shown_with_its_manifest(tmp_path, monkeypatch, model_path):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    parameters = {"stop": ["x", "y"], "num_ctx": 128}
    name = "registry.ollama.ai/library/pirate/latest"
    add_model(tmp_path, name, model_path, system="Arr.", params=parameters)
    with server("-t", 1) as process:
        shown = httpx.post(f"{process.url}/api/show", json={"model": "pirate"}, timeout=60).json()
    assert (shown["system"], shown["parameters"]) == ("Arr.", 'stop "x"\nstop "y"\nnum_ctx 128')
    assert shown["model_info"]["llama.context_length"] == 128


def test_presets_apply_to_their_models(http):
    for name in ("a", "b", "b"):
        usage = chat(http, name).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert {name: each["context_length"] for name, each in loaded(http).items()} == {
        "a": 512,
        "b": 256,
    }


def test_loading_and_unloading_show_everywhere(http):
    assert http.post("/models/load", json={"model": "c"}).json() == {"success": True}
    assert http.get("/v1/models/c").json()["status"] == {"value": "loaded"}
    assert 'stretto_model_loaded{model="c"} 1.0' in http.get("/metrics").text
    assert 'stretto_memory_weights_bytes{model="c"}' in http.get("/metrics").text
    listing = stretto("ps", "--port", http.base_url.port, "--api-key", "two").stdout
    assert any(line.startswith("c ") and "512" in line for line in listing.splitlines())
    for name in loaded(http):
        http.post("/models/unload", json={"model": name})
    status = http.get("/status/json").json()
    assert {each["state"] for each in status["models"]} == {"unloaded"}
    assert status["memory"]["weights"] == 0
    assert http.get("/props?model=c&autoload=false").status_code == 400
    assert http.get("/props?model=c").json()["model_path"] == "c.gguf"


def test_ollamas_keep_alive(http):
    client = ollama.Client(str(http.base_url), headers={"x-api-key": "one"})
    assert client.generate("a", keep_alive="1h").done_reason == "load"
    assert loaded(http)["a"]["expires_at"] < "2100"
    assert client.generate("a", keep_alive=0).done_reason == "unload"
    assert "a" not in loaded(http)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(0, 0), ("30", 30), (1.5, 1.5), ("1h30m", 5400), ("250ms", 0.25), (-1, None), ("-1m", None)],
)
def test_durations(value, seconds):
    assert keep_alive_seconds(value) == (float("inf") if seconds is None else seconds)


@pytest.mark.parametrize("value", ["soon", "5 m", True, [1], ""])
def test_a_wrong_duration_is_named(value):
    with pytest.raises(StrettoError, match="keep_alive must be"):
        keep_alive_seconds(value)


def test_a_stored_response_continues_as_its_whole_input_would_and_only_for_its_key(http):
    def create(key="one", **asked):
        with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=key, max_retries=0) as client:
            extra = {"logit_bias": LETTERS, "max_output_tokens": 6}
            return client.responses.create(model="a", temperature=0, extra_body=extra, **asked)

    first = create(input="One?", instructions="Only for this turn.")
    second = create(input="Two?", previous_response_id=first.id)
    third = create(input="Three?", previous_response_id=second.id)
    texts = ["One?", first.output_text, "Two?", second.output_text, "Three?"]
    roles = ["user", "assistant"] * 3
    whole = create(input=[{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)])
    assert (third.output_text, third.usage.input_tokens) == (
        whole.output_text,
        whole.usage.input_tokens,
    )
    for key, earlier in (("two", first), ("one", create(input="Hi", store=False))):
        with pytest.raises(openai.BadRequestError, match="was not found"):
            create(key, input="Hi", previous_response_id=earlier.id)


def test_stored_responses_are_bounded_for_each_key():
    stored, half = StoredResponses(), History((), stored_responses.MAX_BYTES // 2)
    stored.store("other", "kept", half)
    for name in "abc":
        stored.store("key", name, half)
    assert stored.history("key", "b") is stored.history("other", "kept") is half
    with pytest.raises(StrettoError, match="forgotten"):
        stored.history("key", "a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a]\nctx-sise = 1", "'ctx-sise' is not a flag"),
        ("[a]\nport = 1", "--port cannot be set for one model"),
        ("[a]\ntemp = warm", "[a]: "),
        ("[a]\nc", "line 2"),
    ],
)
def test_a_wrong_preset_is_named_at_the_start(tmp_path, text, message):
    (tmp_path / "p.ini").write_text(text)
    assert message in refusal("serve", "--models-preset", tmp_path / "p.ini", "--dry-run")


@pytest.mark.slow
def test_pulling_and_deleting(hub, model_path):  # noqa: F811
    name = "some/Model-GGUF:Q4_K_M"
    with (
        server("-t", 1, "-c", 100_000) as process,
        httpx.Client(base_url=process.url, timeout=60) as http,
    ):

        def delete(model):
            return http.request("DELETE", "/api/delete", json={"model": model})

        client = ollama.Client(process.url)
        assert client.list().models == []
        for wrong in (str(model_path), "../x", "llama3"):
            assert http.post("/api/pull", json={"model": wrong}).status_code == 400
        for headers in ({"origin": "http://localhost:3000"}, {"x-forwarded-for": "192.0.2.7"}):
            assert http.post("/api/pull", json={"model": name}, headers=headers).status_code == 403
        with pytest.raises(ollama.ResponseError, match="Q2_K"):
            list(client.pull("some/Model-GGUF:Q2_K", stream=True))
        *_, last, success = client.pull("hf.co/some/Model-GGUF", stream=True)
        assert (last.completed, success.status) == (model_path.stat().st_size, "success")
        assert [each.model for each in client.list().models] == [name]
        endless = {"model": "some/Model-GGUF", "prompt": "a", "stream": True, "logit_bias": LETTERS}
        with http.stream("POST", "/completion", json=endless) as answer:
            lines = answer.iter_lines()
            assert json.loads(next(lines).removeprefix("data: "))["content"]
            assert delete(name).status_code == 409
        http.post("/models/unload", json={"model": name})
        assert [delete(name).status_code for _ in range(2)] == [200, 404]
        assert client.list().models == []


@pytest.mark.parametrize(
    ("files", "has_several"),
    [
        ("chat.gguf embedder.gguf", True),
        ("A-Q4_K_M.gguf B-Q8_0.gguf", True),
        ("a/model.safetensors b/b.gguf", True),
        ("A-Q4_K_M.gguf A.Q8_0.gguf A-UD-Q2_K_XL.gguf A-fp16.gguf mmproj-A-f16.gguf", False),
        ("A-Q8_0-00001-of-00002.gguf A-Q8_0-00002-of-00002.gguf mtp-A-Q8_0.gguf", False),
        ("model.safetensors a.gguf b.gguf", False),
        ("notes.txt", False),
    ],
)
def test_a_folder_is_served_whole_unless_it_holds_one_model(files, has_several, tmp_path):
    for name in files.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert is_folder_of_models(str(tmp_path)) == has_several


def test_a_folder_as_the_argument_is_a_folder_of_models(folder):
    resolved = json.loads(stretto("serve", folder, "--dry-run").stdout)
    assert (resolved["model"], resolved["models_dir"]) == (None, str(folder))
