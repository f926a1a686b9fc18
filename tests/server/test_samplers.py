"""The sampling fields that chat front ends send, against a real server."""

import httpx
import pytest

from tests.support import tiny
from tests.support.serving import LETTERS, server

HI = [{"role": "user", "content": "Hi"}]
ORDER = [
    "penalties",
    "dry",
    "top_n_sigma",
    "top_k",
    "typ_p",
    "top_p",
    "min_p",
    "xtc",
    "temperature",
]
# SillyTavern's defaults for its llama.cpp back end, with other servers' fields that it sends along.
SILLY_TAVERN = {
    "n_predict": 12,
    "max_tokens": 12,
    "max_new_tokens": 12,
    "num_predict": 12,
    "n": 1,
    "temperature": 0.7,
    "top_p": 0.5,
    "top_k": 40,
    "min_p": 0,
    "min_keep": 0,
    "min_tokens": 0,
    "typical_p": 1,
    "typical": 1,
    "nsigma": 0,
    "top_n_sigma": 0,
    "top_a": 0,
    "tfs": 1,
    "repeat_penalty": 1.2,
    "repetition_penalty": 1.2,
    "rep_pen": 1.2,
    "repeat_last_n": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "smoothing_factor": 0,
    "skew": 0,
    "dry_multiplier": 0,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_penalty_last_n": 0,
    "dry_sequence_breakers": ["\n", ":", '"', "*"],
    "xtc_probability": 0,
    "xtc_threshold": 0.1,
    "mirostat": 0,
    "mirostat_mode": 0,
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "adaptive_target": -0.01,
    "adaptive_decay": 0.9,
    "samplers": [*ORDER, "adaptive_p"],
    "stop": [],
    "stopping_strings": [],
    "banned_strings": [],
    "custom_token_bans": "",
    "grammar": "",
    "logit_bias": [],
    "cache_prompt": True,
    "ignore_eos": False,
    "num_ctx": 512,
}
ROUTES = {
    "/completion": ({"prompt": "a"}, lambda answer: answer["content"]),
    "/v1/completions": ({"prompt": "a"}, lambda answer: answer["choices"][0]["text"]),
    "/v1/chat/completions": ({"messages": HI}, lambda answer: answer["choices"][0]["message"]),
    "/v1/messages": ({"messages": HI}, lambda answer: answer["content"]),
    "/v1/responses": ({"input": "Hi"}, lambda answer: answer["output"][0]["content"]),
    "/api/generate": ({"prompt": "a", "stream": False}, lambda answer: answer["response"]),
    "/api/chat": ({"messages": HI, "stream": False}, lambda answer: answer["message"]),
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    model = tiny.write_model(tmp_path_factory.mktemp("model"))
    breakers = ("--dry-sequence-breaker", "\\n", "--dry-sequence-breaker", "User:")
    with server(model, "-c", 512, "--xtc-threshold", 0.05, *breakers) as process:
        yield process.url


def post(url, route, fields):
    fields = {"options": fields} if route.startswith("/api") else fields
    return httpx.post(url + route, json=ROUTES[route][0] | fields, timeout=60)


def text(url, route, fields):
    response = post(url, route, fields | {"seed": 1, "logit_bias": LETTERS})
    assert response.status_code == 200, response.text
    return ROUTES[route][1](response.json())


@pytest.mark.parametrize("route", ROUTES)
def test_samplers_in_every_dialect(url, route):
    plain = text(url, route, {"max_tokens": 12, "temperature": 0.7, "top_p": 0.5, "min_p": 0})
    assert text(url, route, SILLY_TAVERN) == plain
    greedy = {"max_tokens": 12, "temperature": 0}
    assert text(url, route, greedy | {"samplers": "k"}) != text(url, route, greedy)
    dry = {"dry_multiplier": 9, "dry_allowed_length": 0, "dry_penalty_last_n": 64}
    for on in ({"xtc_probability": 1}, {"typical_p": 0.01}, {"top_n_sigma": 1e-3}, dry):
        assert text(url, route, SILLY_TAVERN | {"top_p": 1, "temperature": 5} | on) != text(
            url, route, SILLY_TAVERN | {"top_p": 1, "temperature": 5}
        )


def test_flags_are_the_defaults_and_breakers_may_be_json_text(url):
    used = post(url, "/completion", {"n_predict": 1}).json()["generation_settings"]
    assert (used["xtc_threshold"], used["dry_sequence_breakers"]) == (0.05, ["\n", "User:"])
    fields = {"n_predict": 1, "dry_sequence_breakers": '["\\n", "*"]'}
    used = post(url, "/completion", fields).json()["generation_settings"]
    assert used["dry_sequence_breakers"] == ["\n", "*"]


@pytest.mark.parametrize(
    ("field", "value", "off"),
    [("adaptive_target", 0, -1), ("mirostat", 2, 0), ("dynatemp_range", 1, 0), ("tfs_z", "1", 1)],
)
def test_a_refusal_says_what_switches_the_sampler_off(url, field, value, off):
    response = post(url, "/completion", {field: value})
    assert response.status_code == 400
    assert f"{field} is not supported; leave it out or set it to {off}" in response.text
    assert post(url, "/completion", {field: off, "n_predict": 1}).status_code == 200
