"""Conversion, and downloads from a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from stretto import LLM, StrettoError
from stretto.formats.model_file import open_model
from stretto.store import convert, library
from stretto.store.hub import _download
from stretto.store.resolve import resolve
from tests.support import tiny
from tests.support.commands import refusal, stretto

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.tokens.add(self.headers.get("Authorization"))
        if hub.storage and "/resolve/" in path:
            return self.answer(302, {"Location": hub.storage + path}, b"")
        repo = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        if repo not in hub.repos:
            code = "GatedRepo" if repo == "some/gated" else "RepoNotFound"
            return self.answer(401, {"X-Error-Code": code}, b"{}")
        if path.startswith("/api/"):
            info = {
                "id": repo,
                "sha": COMMIT,
                "siblings": [{"rfilename": n} for n in hub.repos[repo]],
            }
            return self.answer(200, {}, json.dumps(info).encode())
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        data, asked = hub.repos[repo][name], self.headers.get("Range")
        start, last = map(int, asked[6:].split("-")) if asked else (0, len(data) - 1)
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if self.command == "GET":
            hub.transfers.append((name, start))
            if last - start >= hub.most_bytes:
                return self.answer(400, {}, b"")
        body = hub.corrupt(data)[start : last + 1]
        return self.answer(206 if asked else 200, headers, body, max(0, hub.cut_at - start))

    do_HEAD = do_GET

    def answer(self, status, headers, body, sent=None):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(repos):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.repos = f"http://127.0.0.1:{server.server_port}", repos
        server.transfers, server.cut_at, server.corrupt = [], 10**9, bytes
        server.tokens, server.storage, server.most_bytes = set(), None, 10**9
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def hub(tmp_path, monkeypatch, model_path):
    source = {path.name: path.read_bytes() for path in (model_path.parent / "source").iterdir()}
    tiny.rewrite(model_path, tmp_path / "Tiny-q6_k.gguf", split_max_tensors=12)
    shards = {f"big/{path.name}": path.read_bytes() for path in tmp_path.glob("Tiny-*")}
    ggufs = {"Tiny-Q4_K_M.gguf": model_path.read_bytes(), "mmproj-Q4_K_M.gguf": b"no", **shards}
    ggufs["mtp-Q4_K_M.gguf"] = b"a drafter"
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))
    with serving({"some/Model": source, "some/Model-GGUF": ggufs}) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def pull(name):
    return Path(stretto("pull", name).stdout.strip())


def test_pull_converts_once_and_list_and_rm_manage_it(hub):
    path = pull("some/Model")
    assert open_model(path).quantisation == "Q8_0"
    assert open_model(pull("some/Model:f16")).quantisation == "F16"
    assert not list(path.parents[1].rglob("*.safetensors"))
    hub.repos.clear()
    assert pull("some/model") == pull("some/Model:q8_0") == path
    listed = [line.split()[0] for line in stretto("list").stdout.splitlines()]
    assert listed == ["some/Model:F16", "some/Model:Q8_0"]
    stretto("rm", "some/Model:F16")
    assert [entry.quant for entry in library.entries()] == ["Q8_0"]
    stretto("rm", "some/Model")
    assert not path.parents[1].exists()


def test_quant_picks_a_gguf_with_all_its_shards(hub):
    assert pull("some/Model-GGUF").name == "Tiny-Q4_K_M.gguf"
    assert pull("some/Model-GGUF:Q6_k").name == "Tiny-q6_k-00001-of-00002.gguf"
    assert len(hub.transfers) == 3
    assert "one of Q4_K_M, Q6_K" in refusal("pull", "some/Model-GGUF:Q2_K")


def test_a_download_resumes_in_a_later_run(hub, model_path):
    hub.cut_at = 50_000
    assert "a download resumes" in refusal("pull", "some/Model-GGUF")
    assert not library.entries()
    hub.cut_at, hub.transfers[:] = 10**9, []
    assert pull("some/Model-GGUF").read_bytes() == model_path.read_bytes()
    assert hub.transfers == [("Tiny-Q4_K_M.gguf", 50_000)]


def test_a_damaged_download_is_not_kept(hub):
    hub.corrupt = lambda data: data[:-1] + bytes([data[-1] ^ 1])
    assert "damaged" in refusal("pull", "some/Model-GGUF")
    hub.corrupt = bytes
    assert pull("some/Model-GGUF").exists()


def test_a_large_file_comes_in_ranges(hub, monkeypatch, tmp_path, model_path):
    hub.most_bytes = 50_000
    monkeypatch.setattr("stretto.store.hub._RANGE_BYTES", hub.most_bytes)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    _download(f"{hub.url}/some/Model-GGUF/resolve/{COMMIT}/Tiny-Q4_K_M.gguf", tmp_path / "got")
    assert (tmp_path / "got").read_bytes() == model_path.read_bytes()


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
    assert "is gated" in refusal("pull", "some/gated")
    assert "no such repository" in refusal("pull", "some/absent")
    hub.repos["some/Model"]["config.json"] = b'{"model_type": "t5"}'
    assert "unknown architecture 't5'" in refusal("pull", "some/Model")
    assert "model.safetensors" not in dict(hub.transfers)
    hub.shutdown()
    hub.server_close()
    assert "cannot reach" in refusal("pull", "some/Model")


def test_a_version_1_entry_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path))
    (folder := tmp_path / "models/some--model/Q8_0").mkdir(parents=True)
    (folder / "model.gguf").touch()
    (folder / "entry.json").write_text(
        '{"source": "some/Model", "quant": "Q8_0", "file": "model.gguf", "revision": "r", '
        '"is_default": true, "version": 1}'
    )
    assert resolve("some/Model", offline=True) == folder / "model.gguf"


@pytest.mark.parametrize("type", convert.TYPES)
def test_convert_stores_what_gguf_quantises(type, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", intermediate_size=72)
    stretto("convert", source, "-o", tmp_path / "out.gguf", "--type", type.lower())
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    weights = load_file(source / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    expected = gguf.quantize(weights, gguf.GGMLQuantizationType[type])
    assert stored["blk.1.ffn_up.weight"].data.tobytes() == expected.tobytes()
    assert stored["blk.1.ffn_down.weight"].tensor_type.name == ("F16" if type[0] == "Q" else type)


def test_a_sharded_folder_is_converted_once_and_again_when_it_changes(tmp_path, llm):
    folder = tiny.write_checkpoint(tmp_path / "source")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: t for name, t in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with LLM(folder) as sharded:
        np.testing.assert_array_equal(sharded.logits([7, 8]), llm.logits([7, 8]))
    stamp = resolve(folder).stat().st_mtime_ns
    assert resolve(folder).stat().st_mtime_ns == stamp
    (folder / "generation_config.json").write_bytes('{"top_k": 1}\r\n'.encode("utf-8-sig"))
    with LLM(folder) as greedy:
        assert (
            greedy.generate("a", max_tokens=9).tokens
            == llm.generate("a", max_tokens=9, top_k=1).tokens
        )
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(StrettoError, match=r"model-1\.safetensors is missing"):
        resolve(folder)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-5], "truncated"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "no safetensors header"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("config.json", lambda data: data.replace(b": 96", b": 64"), "implies"),
        ("config.json", lambda data: data.replace(b"{", b'{"hidden_act": "relu",'), "relu"),
    ],
)
def test_a_bad_checkpoint_leaves_no_file(file, change, message, tmp_path):
    path = tiny.write_checkpoint(tmp_path / "source") / file
    path.write_bytes(change(path.read_bytes()))
    assert message in refusal("convert", path.parent, "-o", tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [path.parent]


def test_an_interrupted_conversion_keeps_the_old_file(tmp_path, monkeypatch):
    path = tiny.write_model(tmp_path)
    before = path.read_bytes()
    path.with_name(f".{path.name}.{2**22 + 1}.00000000.tmp").touch()  # of a killed process

    def interrupt(self, piece):
        raise KeyboardInterrupt

    monkeypatch.setattr(convert.Output, "encode", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny.write_model(tmp_path, "F16")
    assert path.read_bytes() == before
    assert {each.name for each in tmp_path.iterdir()} == {"source", path.name}
