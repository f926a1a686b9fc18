"""Access, overload and shutting down."""

import json
import signal
import sys

import httpx
import pytest

from stretto.chat.model_card import ModelCard
from stretto.chat.thinking import Budgets, Thinking
from tests.support.serving import LETTERS, server


def test_budgets_follow_flag_then_card_then_family():
    card = ModelCard(
        max_tokens=9000, hard_limit_reply_budget=1000, complex_problem_max_tokens=21_000
    )
    assert Budgets.choose("qwen3", ModelCard(), {}).thinking == 32_768 - 4096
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
