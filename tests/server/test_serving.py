"""Caches, access, overload and shutting down."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import httpx
import pytest

from stretto import LLM
from stretto.chat.thinking import Budgets, Thinking
from stretto.formats.metadata import Metadata
from tests.support import tiny
from tests.support.serving import LETTERS, server

PROMPT = list(range(50, 250))
ASKED = {"max_tokens": 8, "seed": 1, "logprobs": 2, "ignore_eos": True}


def cached(llm, prompt=PROMPT):
    return llm.generate(prompt, **ASKED).timings.cache_n


def restarted(path, folder, prompt=PROMPT, **settings):
    with LLM(path, kv_cache_dir=folder, **settings) as llm:
        done = llm.generate(prompt, **ASKED)
    return done.timings.cache_n, done.logprobs


@pytest.mark.parametrize("kind", ["model_path", "windowed_path"])
def test_prefixes_outlive_the_process_and_damage_costs_only_time(kind, request, tmp_path):
    path = request.getfixturevalue(kind)
    cold, expected = restarted(path, tmp_path)
    assert (cold, restarted(path, tmp_path)) == (0, (192, expected))
    assert restarted(path, tmp_path, [*PROMPT[:100], 7])[0] == 96
    for file in tmp_path.glob("*/*.kv"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert restarted(path, tmp_path) == (0, expected)
    assert restarted(path, tmp_path) == (192, expected)


def test_a_page_of_the_first_release_is_read_and_gives_the_same_bits(tmp_path):
    fixtures, prompt = Path(__file__).parents[1] / "fixtures", list(range(3, 43))
    path = shutil.copy(fixtures / "llama/peer.gguf", tmp_path)
    os.utime(path, (10**9, 10**9))  # as it was when the page was saved
    shutil.copytree(fixtures / "pages-v1", tmp_path / "old")
    old, new = (restarted(path, tmp_path / n, prompt, cpu_target="generic") for n in ("old", "new"))
    assert (old[0], new[0], old[1]) == (32, 0, new[1])


def test_saved_prefixes_belong_to_one_model_and_target(model_path, tmp_path):
    restarted(model_path, tmp_path / "kv")
    assert restarted(tiny.write_model(tmp_path, seed=1), tmp_path / "kv")[0] == 0
    assert restarted(model_path, tmp_path / "kv", cpu_target="generic")[0] == 0
    assert restarted(model_path, tmp_path / "kv", threads=1, ubatch_size=5)[0] == 192


def test_the_disk_budget_keeps_the_start_of_a_prompt(model_path, tmp_path):
    long = [*PROMPT * 15, 7]
    restarted(model_path, tmp_path, long, kv_cache_budget=1, ctx_size=4096)
    files = list(tmp_path.glob("*/*.kv"))
    assert 0.9 < sum(file.stat().st_size for file in files) / 2**20 <= 1
    assert restarted(model_path, tmp_path, long, kv_cache_budget=1, ctx_size=4096)[0] == 32 * len(
        files
    )


@pytest.mark.parametrize(
    ("settings", "repeated", "after_another"),
    [
        ({}, 199, 199),
        ({"prefill_cache_slots": 0}, 192, 192),
        ({"prefill_cache_slots": 1}, 199, 192),
        ({"prefix_cache_slots": 1}, 199, 0),
        ({"prefix_cache_slots": 0}, 0, 0),
        ({"cache_ram": 0}, 0, 0),
        ({"ctx_checkpoints": 0}, 0, 0),
        ({"ctx_size": 224}, 199, 0),
    ],
)
def test_what_each_cache_setting_keeps(windowed_path, settings, repeated, after_another):
    with LLM(windowed_path, **settings) as llm:
        first, second = (llm.generate(PROMPT, **ASKED) for _ in range(2))
        assert (second.timings.cache_n, second.logprobs) == (repeated, first.logprobs)
        cached(llm, PROMPT[::-1])
        assert cached(llm) == after_another


def test_cache_ram_adds_room_beyond_the_context(model_path):
    with LLM(model_path, ctx_size=224, cache_ram=1) as llm:
        assert [cached(llm, prompt) for prompt in (PROMPT, PROMPT[::-1], PROMPT)] == [0, 0, 199]


def test_a_long_answer_does_not_push_out_the_prompts_checkpoint(windowed_path):
    with LLM(windowed_path, parallel=1, ubatch_size=32, ctx_checkpoints=1) as llm:
        llm.generate(PROMPT, max_tokens=700, ignore_eos=True)
        assert cached(llm, [*PROMPT, 7, 8]) == 192


def test_budgets_follow_flag_then_card_then_family():
    card = Metadata(
        "card",
        {"max_tokens": 9000, "hard_limit_reply_budget": 1000, "complex_problem_max_tokens": 21_000},
    )
    assert Budgets.choose("qwen3", Metadata("", {}), {}).thinking == 32_768 - 4096
    budgets = Budgets.choose("qwen3", card, {})
    assert list(budgets.tiers.values()) == [1000, 4000, 8000, 14_000, 20_000]
    assert budgets.allot(Thinking(True, "max"), 9000, None, 10**6) == (20_000, 21_000)
    assert budgets.allot(Thinking(True, "max"), 9000, 3000, 10**6) == (2000, 3000)
    assert budgets.allot(Thinking(True, budget=10**6, reply_budget=10), -1, None, 5000) == (
        4990,
        -1,
    )
    assert budgets.allot(Thinking(), 9000, None, 10**6) == (None, 9000)
    assert (
        Budgets.choose("", card, {"think_max_tokens": 50}).allot(Thinking(), -1, None, 10**6)[0]
        == 50
    )
    assert (
        Budgets.choose("", card, {"hard_limit_reply_budget": 0}).allot(Thinking(True), -1, 9, 99)[0]
        is None
    )


def test_a_card_sets_defaults_that_flags_override(model_path, tmp_path):
    card = {"max_tokens": 7, "sampling": {"temperature": 0.3, "top_k": 5}}
    (tmp_path / "card.json").write_bytes(json.dumps(card).encode("utf-8-sig"))
    flags = (
        "--model-card",
        tmp_path / "card.json",
        "--top-k",
        9,
        "--default-max-tokens",
        4,
        "--max-tokens",
        6,
    )
    with server(model_path, *flags) as process:
        defaults = httpx.get(f"{process.url}/props").json()["default_generation_settings"]["params"]
    assert [defaults[name] for name in ("temperature", "top_k", "max_tokens")] == [0.3, 9, 4]


def test_access(model_path):
    with server(
        model_path, "--api-key", "one,two", "--cors-origin", "https://app.example"
    ) as process:

        def get(route="/v1/models", **headers):
            return httpx.get(
                process.url + route, headers={k.replace("_", "-"): v for k, v in headers.items()}
            )

        assert [get(route).status_code for route in ("/health", "/", "/metrics", "/api/tags")] == [
            200,
            200,
            401,
            401,
        ]
        assert get(authorization="Bearer three").json()["error"]["code"] == "invalid_api_key"
        assert (
            get(authorization="Bearer one").status_code == get(x_api_key="two").status_code == 200
        )
        assert get("/health", host="localhost.rebound.example").status_code == 403
        for origin in ("http://localhost:3000", "https://app.example"):
            assert get("/health", origin=origin).headers["access-control-allow-origin"] == origin
        for origin in ("http://localhost.other.example", "null"):
            assert get("/health", origin=origin).status_code == 403


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_a_full_queue_is_refused_and_sigterm_drains(model_path):
    body = {"prompt": "SECRET", "stream": True, "logit_bias": LETTERS, "novel_field": 1}
    with (
        server(model_path, "-np", 1, "--max-queue", 1, "-c", 1_000_000) as process,
        httpx.Client(base_url=process.url, timeout=60) as client,
    ):

        def start(**more):
            return client.send(
                client.build_request("POST", "/completion", json=body | more), stream=True
            )

        endless, waiting, refused = start(), start(n_predict=2000), start()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        process.send_signal(signal.SIGTERM)
        endless.close()
        assert json.loads(waiting.read().split()[-1])["tokens_predicted"] == 2000
        assert process.wait(60) == 0
        log = process.stderr.read()
    assert log.count("novel_field") == 1
    assert "SECRET" not in log
