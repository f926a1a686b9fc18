"""A stand-in for Hugging Face on loopback."""

import hashlib
import importlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import tiny
from tests.support.commands import stretto

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.tokens.add(self.headers.get("Authorization"))
        kind = "list" if path.startswith("/api/") else self.command
        if hub.failures.get(kind):
            status, headers = hub.failures[kind].pop(0)
            if status is None:  # The connection drops without an answer.
                return None
            return self.answer(status, headers, b"")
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
            with suppress(ConnectionError):  # The client may refuse a file by its start.
                self.wfile.write(body[:sent])

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(repos):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.repos = f"http://127.0.0.1:{server.server_port}", repos
        server.transfers, server.cut_at, server.corrupt = [], 10**9, bytes
        server.tokens, server.storage, server.most_bytes = set(), None, 10**9
        server.failures = {}  # for "list", "HEAD" and "GET": the next answers' status and headers
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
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
    importlib.import_module("huggingface_hub.hf_api")  # while the environment says offline
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))
    with serving({"some/Model": source, "some/Model-GGUF": ggufs}) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        # The client has read its environment already, if this process has imported it.
        url = f"{server.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        server.waits = []
        monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=server.waits.append))
        yield server


def pull(name):
    return Path(stretto("pull", name).stdout.strip())
