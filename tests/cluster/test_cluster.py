"""Shards and replicas on real Ray. Each Ray is in processes of its own, on loopback."""

import ipaddress
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import anthropic
import httpx
import ollama
import openai
import psutil
import pytest

from stretto import StrettoError
from stretto.cluster import identity
from stretto.formats.held_file import HeldFile
from stretto.server.routing import Routes, beginnings
from tests.support import tiny
from tests.support.commands import refusal
from tests.support.ollama import add_model
from tests.support.serving import LETTERS, server

ASKED = {"n_predict": 200, "seed": 1, "ignore_eos": True, "logit_bias": LETTERS, "n_probs": 1}


def need_ray():
    if sys.version_info >= (3, 15) and not find_spec("ray"):
        pytest.skip("Ray has no build for this Python")


@pytest.fixture(scope="module")
def address(private_folders):
    need_ray()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "disabled")
        command = [sys.executable, Path(__file__).parents[1] / "support/clusters.py"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as nodes:
            yield next(line for line in nodes.stdout if line.startswith("address")).split()[1]


@pytest.fixture(scope="module")
def expected(model_path):
    with server(model_path, "--spec-type", "none", "-t", 1) as process:
        return complete(process)


def complete(process, **more):
    done = httpx.post(
        f"{process.url}/completion", json={"prompt": "Hi " * 40} | ASKED | more, timeout=120
    )
    assert done.status_code == 200, done.text
    return done.json()["completion_probabilities"]


def check_on_loopback(processes):
    links = [link for each in processes for link in each.net_connections()]
    hosts = {
        end.ip.removeprefix("::ffff:") for link in links for end in (link.laddr, link.raddr) if end
    }
    assert {ipaddress.ip_address(host).is_loopback for host in hosts} == {True}


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


@pytest.mark.ray
def test_a_ray_that_starts_by_itself_stays_on_loopback(model_path, expected):
    need_ray()
    flags = "--target-devices", "ray:0,ray:1", "-md", model_path, "--draft-device", "ray:2"
    with server(model_path, *flags, "--verify-width", 4, "-ub", 16, "-t", 1) as process:
        assert complete(process) == complete(process) == expected
        assert httpx.get(f"{process.url}/status/json").json()["tokens"]["accepted"] > 100
        children = descendants(process)
        check_on_loopback(children)
        assert {each.nice() for each in children} == {psutil.Process().nice()}
        assert not any("dashboard.py" in " ".join(each.cmdline()) for each in children)

        # A shard is killed in the middle of an answer, which goes on with the same tokens.
        asked, found = {"prompt": "Hi " * 40, "stream": True} | ASKED, []
        victim = next(each for each in children if each.name().startswith("ray::Shard"))
        with httpx.stream("POST", f"{process.url}/completion", json=asked, timeout=120) as response:
            for line in filter(lambda line: line.startswith("data: "), response.iter_lines()):
                if not found:
                    victim.kill()
                found += json.loads(line[6:]).get("completion_probabilities", [])
        assert found == complete(process) == expected
    assert not psutil.wait_procs(children, timeout=30)[1]


@pytest.mark.parametrize("mode", ["layer", "tensor"])
@pytest.mark.ray
def test_shards_on_two_nodes(mode, address, model_path, expected):
    flags = "--target-split-mode", mode, "--target-layer-split", "1,1", "-t", 1
    with server(model_path, "--target-devices", "cpu,cpu", *flags) as process:
        local = complete(process, n_predict=20)
    with server(
        model_path, "--target-devices", "ray:0,ray:1", "--ray-address", address, *flags
    ) as process:
        assert complete(process, n_predict=20) == local
    assert (local == expected[:20]) == (mode == "layer")


@pytest.mark.ray
def test_a_cluster_that_cannot_serve_is_reported(address, model_path):
    split = "run", model_path, "Hi", "--target-devices", "ray:0,ray:1", "--ray-address"
    assert "too few resources: 2 free CPUs" in refusal(*split, address, "-t", 3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "no Ray answers" in refusal(*split, f"127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.ray
def test_a_node_with_another_file_is_reported(address, model_path, tmp_path):
    """The nodes look in their cache folder, since the asker's path has another file for them."""
    if sys.platform != "linux":
        pytest.skip("needs /proc/self")
    theirs = tiny.write_model(tmp_path / "other", seed=1)
    shutil.copy(theirs, Path(os.environ["STRETTO_CACHE"], "odd.gguf"))
    shutil.copy(model_path, tmp_path / "odd.gguf")
    split = "--target-devices", "ray:0,ray:1", "--ray-address", address
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        said = refusal("run", "/proc/self/cwd/odd.gguf", "Hi", *split)
    assert "ray:0 on node 0" in said
    assert "has another file" in said


def test_a_node_must_have_the_same_version_and_files(tmp_path):
    (path := tmp_path / "model").write_bytes(bytes(10_000))
    files = identity.describe([HeldFile(path)])
    assert identity.locate(identity.version(), files) == {str(path): HeldFile(path)}
    with pytest.raises(StrettoError, match=r"not 0\.0\+0; install the same"):
        identity.locate("0.0+0", files)
    path.unlink()
    with pytest.raises(StrettoError, match="lacks"):
        identity.locate(identity.version(), files)


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


def test_routes_keep_conversations_and_spread_the_new():
    routes, everyone = Routes(3), [0, 1, 2]

    def choose(messages, candidates=everyone):
        body = {"messages": [{"role": "system", "content": "Be kind."}, *messages]}
        return routes.choose(beginnings(json.dumps(body).encode()), candidates)

    assert [choose(chat(name)) for name in "abcd"] == [0, 1, 2, 0]
    marked = [{"type": "text", "text": "b", "cache_control": {}}]
    routes.active[1] = 9
    assert [choose(chat(marked, "Yes.", "Go on.")), choose(chat("c", "No.", "Why?"))] == [1, 2]
    assert choose(chat("e")) == 2
    assert (
        choose(chat("b", "Yes.", "Go on."), [0]) == choose(chat("b", "Yes.", "Go on.", "", "")) == 0
    )
    assert beginnings(b"[" * 100_000) == beginnings(b'{"messages": 1}') == []


@pytest.mark.ray
def test_replicas(address, model_path, expected):
    flags = "--replicas", 2, "--ray-address", address, "-t", 1, "--api-key", "key"
    key = {"authorization": "Bearer key"}
    with (
        server(model_path, *flags) as process,
        closing(httpx.Client(base_url=process.url, headers=key, timeout=120)) as http,
    ):
        assert httpx.get(f"{process.url}/v1/models").status_code == 401
        common = {"model": "m", "messages": chat("Hi")}
        with openai.OpenAI(base_url=f"{process.url}/v1", api_key="key", max_retries=0) as sdk:
            chunks = sdk.chat.completions.create(
                **common, stream=True, max_tokens=5, logit_bias=LETTERS
            )
            assert len("".join(each.choices[0].delta.content or "" for each in chunks)) == 5
            events = list(
                sdk.responses.create(model="m", input="Hi", stream=True, max_output_tokens=5)
            )
            assert events[0].type == "response.created"

            def turns(name):
                said = [name * 100]
                for _ in range(3):
                    done = sdk.chat.completions.create(
                        model="m", messages=chat(*said), max_tokens=5, logit_bias=LETTERS
                    )
                    said += [done.choices[0].message.content, "Go on."]
                    yield done.usage.prompt_tokens_details.cached_tokens

            with ThreadPoolExecutor(4) as clients:
                for cached in clients.map(lambda name: list(turns(name)), "wxyz"):
                    assert 0 == cached[0] < 96 <= cached[1] <= cached[2]
        with anthropic.Anthropic(base_url=process.url, api_key="key") as sdk:
            assert (
                list(sdk.messages.create(**common, max_tokens=5, stream=True))[-1].type
                == "message_stop"
            )
        parts = ollama.Client(process.url, headers=key).chat(
            **common, stream=True, options={"num_predict": 5}
        )
        assert list(parts)[-1].done
        assert http.post("/completion", content="{").status_code == 400
        now = http.get("/status/json").json()
        check_on_loopback(psutil.Process(each["pid"]) for each in now["replicas"])
        finished = [each["requests"]["finished"] for each in now["replicas"]]
        assert (sum(finished), min(finished) > 0) == (now["requests"]["finished"], True)
        assert (
            f"stretto_requests_finished_total {float(sum(finished))}" in http.get("/metrics").text
        )

        # Both are killed. The stream ends with an error, and then they come back.
        asked = {"prompt": "Hi " * 40} | ASKED
        long = {"prompt": ["Hi"] * 100, "max_tokens": 400, "logit_bias": LETTERS, "stream": True}
        with http.stream("POST", "/v1/completions", json=long) as response:
            next(lines := response.iter_lines())
            for each in now["replicas"]:
                psutil.Process(each["pid"]).kill()
            assert "was lost" in list(filter(None, lines))[-1]
        while (done := http.post("/completion", json=asked)).status_code == 503:
            time.sleep(0.5)
        assert done.json()["completion_probabilities"] == expected

        # They end with the process that serves them, however that ends.
        pids = [each["pid"] for each in http.get("/status/json").json()["replicas"] if each]
        replicas = list(map(psutil.Process, pids))
        process.kill()
        assert not psutil.wait_procs(replicas, timeout=60)[1]


@pytest.mark.ray
def test_a_replica_keeps_an_ollama_models_manifest(address, model_path, tmp_path, monkeypatch):
    add_model(tmp_path, "tiny/latest", model_path, system="Be brief.")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))  # The nodes, which run already, lack it.
    with server("tiny", "--replicas", 1, "--ray-address", address, "-t", 1) as process:
        asked = {"messages": [{"role": "user", "content": "Hi"}]}
        done = httpx.post(f"{process.url}/apply-template", json=asked, timeout=120)
    assert done.json()["prompt"].startswith("<|im_start|>system\nBe brief.")
