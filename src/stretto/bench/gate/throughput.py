"""Timing chat completions as a client sees them, on a `stretto serve` of their own."""

import re
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from stretto.base.errors import StrettoError
from stretto.bench import children

PROMPT = "Explain in detail, step by step, how a computer runs a program. Write at least 500 words."


@dataclass(frozen=True)
class Load:
    runs: int
    tokens: int
    warm_up: int
    timeout: float  # seconds for the start, and for each answer


def time_server(arguments: Sequence[str], load: Load, log: Path) -> list[dict[str, Any]]:
    """What the server says goes to `log`."""
    with log.open("wb") as output, children.started(["serve", *arguments], output) as server:
        url = _address(server, log, load.timeout)
        try:
            # The environment's proxy must not stand between us and the loopback address.
            with httpx2.Client(base_url=url, timeout=load.timeout, trust_env=False) as client:
                _checked(client.get("/health"))
                _chat(client, load.warm_up, seed=0)
                return [_chat(client, load.tokens, seed) for seed in range(1, load.runs + 1)]
        except httpx2.TimeoutException as error:
            raise StrettoError(f"no answer in {load.timeout:g} s; raise --timeout") from error
        except httpx2.TransportError as error:
            try:
                reason = children.ending(server.wait(5))
            except subprocess.TimeoutExpired:
                reason = f"dropped the connection: {error}"
            raise StrettoError(f"the server {reason}") from error


def _address(server: subprocess.Popen[str], log: Path, timeout: float) -> str:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        status, said = server.poll(), log.read_text("utf-8", "replace")
        if status is not None:
            reason = f": {children.last_line(said)}" * (status > 0)
            raise StrettoError(f"the server {children.ending(status)}{reason}")
        if found := re.search(r" on (http://127\.0\.0\.1:\d+)\n", said):
            return found[1]
        time.sleep(0.05)
    raise StrettoError(f"the server did not start in {timeout:g} s; raise --timeout")


def _checked(response: httpx2.Response) -> Any:
    if response.status_code != 200:
        raise StrettoError(f"the server answered {response.status_code}: {response.text:.300}")
    return response.json()


def _chat(client: httpx2.Client, tokens: int, seed: int) -> dict[str, Any]:
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": tokens}
    body |= {"temperature": 0.7, "top_p": 0.95, "seed": seed}
    start = time.perf_counter()
    response = client.post("/v1/chat/completions", json=body)
    seconds, answer = time.perf_counter() - start, _checked(response)
    message, count = answer["choices"][0]["message"], answer["usage"]["completion_tokens"]
    return {
        "tokens": count,
        "elapsedSec": seconds,
        "tokPerSec": count / seconds,
        "preview": (message.get("content") or message.get("reasoning_content") or "")[:160],
        "draftTokens": answer["timings"].get("draft_n", 0),
        "draftTokensAccepted": answer["timings"].get("draft_n_accepted", 0),
    }
