"""Downloads from a stand-in for the hub on loopback."""

import json
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from stretto import StrettoError
from stretto.formats.model_file import open_model
from stretto.store import library
from stretto.store.resolve import resolve
from tests.support import tiny
from tests.support.commands import refusal, stretto
from tests.support.hub import COMMIT, pull, serving


def failure(name):
    with pytest.raises(StrettoError) as caught:
        resolve(name)
    return str(caught.value)


def test_pull_converts_once_and_list_and_rm_manage_it(hub):
    path = resolve("some/Model")
    assert open_model(path).quantisation == "Q8_0"
    assert open_model(resolve("some/Model:f16")).quantisation == "F16"
    assert not list(path.parents[1].rglob("*.safetensors"))
    hub.repos.clear()
    assert resolve("some/model") == resolve("some/Model:q8_0") == path
    listed = [line.split()[0] for line in stretto("list").stdout.splitlines()]
    assert listed == ["some/Model:F16", "some/Model:Q8_0"]
    stretto("rm", "some/Model:F16")
    assert [entry.quant for entry in library.entries()] == ["Q8_0"]
    stretto("rm", "some/Model")
    assert not path.parents[1].exists()


def test_quant_picks_a_gguf_with_all_its_shards(hub):
    assert resolve("some/Model-GGUF").name == "Tiny-Q4_K_M.gguf"
    assert resolve("some/Model-GGUF:Q6_k").name == "Tiny-q6_k-00001-of-00002.gguf"
    assert len(hub.transfers) == 3
    assert "one of MTP-Q4_K_M, Q4_K_M, Q6_K" in failure("some/Model-GGUF:Q2_K")


def test_a_head_beside_the_model_is_named_but_not_downloaded(hub, caplog):
    with caplog.at_level("INFO", "stretto"):
        resolve("some/Model-GGUF")
    assert len(hub.transfers) == 1
    assert caplog.text.count("add `-md some/Model-GGUF:MTP-Q4_K_M`") == 1


def test_a_download_resumes_in_a_later_run(hub, model_path):
    hub.cut_at = 50_000
    with pytest.raises(StrettoError, match="a download resumes"):
        resolve("some/Model-GGUF")
    assert not library.entries()
    hub.cut_at, hub.transfers[:] = 10**9, []
    assert resolve("some/Model-GGUF").read_bytes() == model_path.read_bytes()
    assert hub.transfers == [("Tiny-Q4_K_M.gguf", 50_000)]


def test_a_damaged_download_is_not_kept(hub):
    hub.corrupt = lambda data: data[:-1] + bytes([data[-1] ^ 1])
    assert "damaged" in failure("some/Model-GGUF")
    hub.corrupt = bytes
    assert resolve("some/Model-GGUF").exists()


def test_a_large_file_comes_in_ranges(hub, monkeypatch, model_path):
    hub.most_bytes = 50_000
    monkeypatch.setattr("stretto.store.hub._RANGE_BYTES", hub.most_bytes)
    assert resolve("some/Model-GGUF").read_bytes() == model_path.read_bytes()


def test_a_redirect_is_followed_without_the_token(hub, monkeypatch, model_path):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    with serving(hub.repos) as storage:
        hub.storage = storage.url
        assert pull("some/Model-GGUF").read_bytes() == model_path.read_bytes()
    assert (hub.tokens, storage.tokens) == ({"Bearer made-up"}, {None})


def test_ggufs_in_the_hubs_own_cache_open_offline(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    home = tmp_path / "hub/models--some--Model-GGUF"
    (folder := home / "snapshots" / COMMIT / "big").mkdir(parents=True)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(COMMIT)
    for shard in sorted(tmp_path.glob("Tiny-*")):
        assert "HF_HUB_OFFLINE forbids" in refusal("pull", "some/Model-GGUF:Q6_K")
        shard.rename(folder / shard.name)
    assert pull("some/Model-GGUF:Q6_K").name == "Tiny-q6_k-00001-of-00002.gguf"
    assert not hub.tokens  # It was asked nothing.
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    assert pull("some/Model-GGUF").name == "Tiny-Q4_K_M.gguf"


def test_a_proxy_of_an_unknown_kind_is_explained(hub, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", hub.url.replace("http", "socks"))
    assert "any proxy" in refusal("pull", "some/Model")


def test_what_the_hub_cannot_give(hub):
    assert "is gated" in failure("some/gated")
    assert "no such repository" in failure("some/absent")
    hub.repos["some/Model"]["config.json"] = b'{"model_type": "t5"}'
    assert "unknown architecture 't5'" in failure("some/Model")
    assert "model.safetensors" not in dict(hub.transfers)
    hub.shutdown()
    hub.server_close()
    assert "cannot reach" in failure("some/Model")


def test_a_version_1_entry_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path))
    (folder := tmp_path / "models/some--model/Q8_0").mkdir(parents=True)
    (folder / "model.gguf").touch()
    (folder / "entry.json").write_text(
        '{"source": "some/Model", "quant": "Q8_0", "file": "model.gguf", "revision": "r", '
        '"is_default": true, "version": 1}'
    )
    assert resolve("some/Model", offline=True) == folder / "model.gguf"


@pytest.mark.parametrize("kind", ["list", "HEAD", "GET"])
def test_passing_failures_are_retried_with_back_off(kind, hub, model_path):
    hub.failures[kind] = [(503, {}), (None, {}), (429, {"Retry-After": "7"}), (502, {})]
    assert resolve("some/Model-GGUF").read_bytes() == model_path.read_bytes()
    assert hub.waits == [0.5, 1, 7, 4]


def test_a_wait_may_be_a_date_or_the_hubs_own_header(hub):
    date = formatdate(time.time() + 100, usegmt=True)
    limit = {"RateLimit": '"api";r=0;t=55'}
    hub.failures["GET"] = [(503, {"Retry-After": date}), (429, limit), (429, {"Retry-After": "?"})]
    resolve("some/Model-GGUF")
    assert hub.waits == [pytest.approx(80, abs=20), 55, 2]


def test_retries_are_bounded(hub):
    hub.failures["GET"] = [(503, {})] * 6 + [(429, {"Retry-After": "86400"})]
    with pytest.raises(StrettoError, match=r"HTTP 503 .* try again later"):
        resolve("some/Model-GGUF")
    with pytest.raises(StrettoError, match="try again in 86400 seconds"):
        resolve("some/Model-GGUF")
    with pytest.raises(StrettoError, match="no such repository"):
        resolve("some/absent")
    assert hub.waits == [0.5, 1, 2, 4, 8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.replace(b"llama", b"rwkv9", 1), "unknown architecture 'rwkv9'"),
        (lambda data: data.replace(b"gpt-2", b"gpt-9", 1), "'gpt-9', an unknown pre-tokenizer"),
        (lambda data: b"<html>", "some/Odd/m-Q8_0.gguf is not a GGUF file"),
    ],
)
def test_a_file_that_cannot_run_is_refused_by_its_header(
    change, message, hub, model_path, tmp_path
):
    hub.repos["some/Odd"] = {"m-Q8_0.gguf": change(model_path.read_bytes()) + bytes(4 << 20)}
    hub.cut_at = 1 << 20  # The rest never comes, so only the start can have shown it.
    with pytest.raises(StrettoError, match=message):
        resolve("some/Odd")
    assert len(hub.transfers) == 1
    assert not list(tmp_path.rglob("*.part"))


def test_an_unknown_pre_tokenizer_is_named_before_the_safetensors_come(hub):
    pipeline = tiny.tokenizer_json(pre_tokenizer={"type": "Whitespace"})
    hub.repos["some/Model"]["tokenizer.json"] = json.dumps(pipeline).encode()
    with pytest.raises(StrettoError, match="unknown pre-tokenizer"):
        resolve("some/Model")
    assert "model.safetensors" not in dict(hub.transfers)


def test_a_header_longer_than_the_first_look_is_awaited(hub, model_path, tmp_path):
    path = tiny.rewrite(
        model_path, tmp_path / "long.gguf", {"general.description": "a" * 3_000_000}
    )
    hub.repos["some/Long"] = {"m-Q8_0.gguf": path.read_bytes()}
    assert resolve("some/Long").read_bytes() == path.read_bytes()


def test_the_nearest_quantisation_is_taken_named_and_remembered(hub, model_path):
    names = ["m-Q8_0.gguf", "m-Q5_K_M.gguf", "m-Q2_K.gguf", "eagle3-m-Q4_K_M.gguf"]
    hub.repos["some/Other"] = dict.fromkeys(names, model_path.read_bytes())
    done = stretto("pull", "some/Other")
    assert "no Q4_K_M file, so the nearest is used: Q5_K_M" in done.stderr
    assert hub.transfers == [("m-Q5_K_M.gguf", 0)]
    assert resolve("some/Other:eagle3-Q4_K_M").name == "eagle3-m-Q4_K_M.gguf"
    assert resolve("some/Other", offline=True) == Path(done.stdout.strip())


def test_a_pulled_embedder_keeps_its_pooling(hub):
    hub.repos["some/Model"] |= {
        "modules.json": b'[{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]',
        "1_Pooling/config.json": b'{"pooling_mode_lasttoken": true}',
    }
    assert open_model(pull("some/Model")).metadata.get("llama.pooling_type") == 3


def test_an_earlier_choice_does_not_change_what_a_name_means(hub, model_path):
    hub.repos["some/Model"]["m-Q5_K_M.gguf"] = model_path.read_bytes()
    assert resolve("some/Model:Q5_K_M").name == "m-Q5_K_M.gguf"
    assert resolve("some/Model").parts[-2:] == ("Q8_0", "model.gguf")
