"""Servers that start from other servers' lines, and the flags that exist for those."""

import json
import os
import ssl
import struct
import subprocess
import threading

import gguf
import httpx
import numpy as np
import psutil
import pytest

from stretto import LLM, StrettoError
from stretto.base import machine
from stretto.base.settings import Settings
from stretto.compat.loading import prepare_for_loading
from stretto.config import Config
from stretto.formats.model_file import open_model
from stretto.planning.fitting import make_plan
from tests.support import gpus, tiny
from tests.support.commands import refusal, stretto
from tests.support.serving import LETTERS, server
from tests.support.system import require
from tests.support.tiny import FIXTURES

MOE = FIXTURES / "qwen3moe/peer.gguf"  # 2 layers of 7 experts
HI = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": LETTERS, "max_tokens": 12}


def test_a_profile_starts_with_sizes_beyond_the_model_and_pins_its_workers(tmp_path):
    line = "-m ${MODEL} -a mine -c 65536 -ub 2048 -t 5 -ngl all -fa on --moe-expert-cache-size 144"
    environment = {"GGML_MOE_EXPERT_PROFILE": "absent.bin", "LD_PRELOAD": "${SHIM}"}
    entry = {"argv": ["llama-server", *line.split()], "environment": environment}
    (tmp_path / "p.json").write_text(json.dumps({"a": entry | {"benchmark_affinity": True}}))
    with server("--launch", f"{tmp_path}/p.json:a", "--set", f"MODEL={MOE}", "-dev", "none") as up:
        answer = httpx.post(f"{up.url}/v1/chat/completions", json=HI).json()
        assert (answer["model"], answer["usage"]["completion_tokens"]) == ("mine", 12)
        assert up.said.count("-fa has no effect") == up.said.count("stretto calibrate") == 1
        if machine.CAN_PIN and len(cpus := machine.allowed_cpus()) > 1:
            masks = [os.sched_getaffinity(each.id) for each in psutil.Process(up.pid).threads()]
            pinned = sorted(min(mask) for mask in masks if len(mask) == 1)
            assert pinned == sorted((cpus * 5)[:5])


@pytest.mark.skipif(not machine.CAN_PIN, reason="only Linux pins threads")
def test_a_range_confines_the_threads_and_sets_their_number():
    seen, cpu = [], machine.allowed_cpus()[-1]

    def confined():
        for cpus in ([cpu], ()):
            machine.confine(cpus)
            seen.append(os.sched_getaffinity(0))

    (thread := threading.Thread(target=confined)).start()
    thread.join()
    assert seen == [{cpu}, os.sched_getaffinity(0)]
    assert (
        json.loads(stretto("serve", MOE, "-C", hex(1 << cpu), "--dry-run").stdout)["threads"] == 1
    )
    assert "no usable CPU" in refusal("serve", MOE, "-Cr", "9000-9001")


@pytest.mark.slow
def test_a_template_with_its_variables_behind_tls_and_a_key_file(model_path, tmp_path):
    require("openssl")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    request += " -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone\r\n# no\r\n\r\ntwo\r\n")
    (tmp_path / "chat").write_text("{{ mood }} {{ reasoning_effort }} " + tiny.THINKING)
    files = {"ssl-cert": "cert", "ssl-key": "key", "api-key": "keys", "chat-template": "chat"}
    flags = [f"--{flag}-file={tmp_path / name}" for flag, name in (files | {"log": "log"}).items()]
    flags += ["--chat-template-kwargs", '{"mood": "calm"}', "--reasoning", "on", "--no-webui"]
    flags += ["--reasoning-effort", "low", "--reasoning-budget", 3, "--reasoning-format", "none"]
    flags += ["--reasoning-budget-message", "So."]
    trust, key = ssl.create_default_context(cafile=tmp_path / "cert"), {"x-api-key": "one"}
    with (
        server(model_path, *flags) as up,
        httpx.Client(base_url=up.url, verify=trust, headers=key) as client,
    ):

        def prompt(**fields):
            words = client.post("/apply-template", json=HI | fields).json()["prompt"].split()
            return *words[:2], words[-1] == "<think>"

        assert prompt() == ("calm", "low", True)
        assert prompt(reasoning_effort="high") == ("calm", "high", True)
        own = {"mood": "wild", "enable_thinking": False}
        assert prompt(chat_template_kwargs=own) == ("wild", "low", False)
        answer = client.post("/v1/chat/completions", json=HI | {"max_tokens": 40}).json()
        assert answer["choices"][0]["message"]["content"][3:].startswith("So.\n</think>")
        assert client.get("/").status_code == 404
        assert client.get("/props", headers={"x-api-key": "# no"}).status_code == 401
    assert "serving" in (tmp_path / "log").read_text()


def test_a_template_that_does_not_parse_is_refused_at_the_start(model_path):
    with pytest.raises(StrettoError, match="given chat template does not parse"):
        LLM(model_path, chat_template="{% if %}")


@pytest.mark.gpu
def test_experts_stay_off_a_gpu_and_in_ram():
    def slots(**settings):
        return make_plan(open_model(MOE), Settings(**settings)).slots

    assert slots(device="cpu", n_cpu_moe=999) == 7
    gpus.adapter()
    used = make_plan(open_model(MOE), Settings(device="cpu")).experts_used
    assert [slots(device="gpu", n_cpu_moe=n) for n in (0, 1, 999)] == [7, max(3, used), used]
    assert slots(device="gpu", n_cpu_moe=999, moe_expert_cache_size=5) == 5


def ranked(path, pairs, version=1, layers=2, experts=7, cut=0):
    data = struct.pack("<4s5I", b"STRP", version, layers, experts, 2, len(pairs))
    data += np.array(pairs, "<u2").tobytes()
    path.write_bytes(data[: len(data) - cut])
    return path


def statistics(path, counts, scores=None, version=None):
    parts = [(n, part) for n in range(len(counts)) for part in ("up", "down")]
    names = [f"blk.{n}.ffn_{part}_exps.weight".encode() for n, part in parts]
    kinds, writer = gguf.GGUFValueType, gguf.GGUFWriter(path, "profile")
    arrays = {
        "source_name_bytes": (b"".join(names), kinds.UINT8),
        "source_name_offsets": (np.cumsum([0, *map(len, names)]).tolist(), kinds.UINT64),
        "expert_offsets": ([n * len(counts[0]) for n in range(len(names) + 1)], kinds.UINT64),
        "expert_counts": ([c for n, _ in parts for c in counts[n]], kinds.UINT64),
    }
    if scores:
        arrays["ranking_scores"] = ([s for n, _ in parts for s in scores[n]], kinds.FLOAT64)
    writer.add_uint32("moe.profile.version", version or 1 + bool(scores))
    for key, (items, kind) in arrays.items():
        writer.add_key_value(f"moe.profile.{key}", items, kinds.ARRAY, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def best(path):
    keywords = {"device": "cpu", "moe_expert_cache_size": 4, "moe_expert_profile": path}
    config = Config.from_keywords(keywords)
    settings = prepare_for_loading(config.settings, config.foreign)
    profile = make_plan(open_model(MOE), settings).residency.profile
    return np.argsort(-np.array(profile), kind="stable")[:, :2].tolist()


def test_the_forks_profiles_rank_the_experts(tmp_path):
    path, counts = tmp_path / "p", [[0, 0, 3, 0, 0, 9, 0], [0, 4, 0, 0, 0, 0, 8]]
    assert best(ranked(path, [(1, 6), (0, 5), (0, 2), (1, 1)])) == [[5, 2], [6, 1]]
    assert best(statistics(path, counts)) == [[5, 2], [6, 1]]
    assert best(statistics(path, counts, [[1.0 * n for n in range(7)]] * 2)) == [[6, 5]] * 2


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (lambda path: ranked(path, [(0, 1)], version=2), "unknown version 2"),
        (lambda path: ranked(path, [(0, 1)], experts=512), "other layers or experts"),
        (lambda path: ranked(path, [(2, 1)], layers=3), "other layers or experts"),
        (lambda path: ranked(path, [(0, 1), (0, 1)]), "twice"),
        (lambda path: ranked(path, [(0, 1)], cut=1), "truncated"),
        (lambda path: statistics(path, [[1] * 7]), "other layers or experts"),
        (lambda path: statistics(path, [[1] * 7] * 3), "other layers or experts"),
        (lambda path: statistics(path, [[1] * 7] * 2, version=2), "damaged"),
        (lambda path: statistics(path, [[1] * 7] * 2, [[float("nan")] * 7] * 2), "damaged"),
    ],
)
def test_a_wrong_one_points_to_calibrate(write, said, tmp_path):
    with pytest.raises(StrettoError, match=f"{said}.*stretto calibrate"):
        best(write(tmp_path / "p"))
