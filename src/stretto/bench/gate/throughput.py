"""Timing chat completions as a client sees them, on a `stretto serve` that is started for it."""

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

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 5  # A server that dropped the connection gets this long to show that it crashed.
_PREVIEW_CHARACTERS = 160


@dataclass(frozen=True)
class Workload:
    """The requests that each server answers: one to warm up, and then `runs` that are timed."""

    runs: int
    max_tokens: int
    warm_up_tokens: int
    timeout: float  # seconds for the server's start, and for each answer


def time_server(
    arguments: Sequence[str], workload: Workload, log_path: Path
) -> list[dict[str, Any]]:
    """Start a server, time the workload on it, and stop it. Its output goes to `log_path`."""
    with log_path.open("wb") as output, children.started(["serve", *arguments], output) as server:
        url = _wait_for_address(server, log_path, workload.timeout)
        try:
            # The environment's proxy must not stand between the client and the loopback address.
            with httpx2.Client(base_url=url, timeout=workload.timeout, trust_env=False) as client:
                _json_of(client.get("/health"))
                _time_chat(client, workload.warm_up_tokens, seed=0)
                seeds = range(1, workload.runs + 1)
                return [_time_chat(client, workload.max_tokens, seed) for seed in seeds]
        except httpx2.TimeoutException as error:
            message = f"the server gave no answer in {workload.timeout:g} s; raise --timeout"
            raise StrettoError(message) from error
        except httpx2.TransportError as error:
            try:
                reason = children.describe_exit(server.wait(_EXIT_SECONDS))
            except subprocess.TimeoutExpired:
                reason = f"dropped the connection: {error}"
            raise StrettoError(f"the server {reason}") from error


def _wait_for_address(server: subprocess.Popen[str], log_path: Path, timeout: float) -> str:
    """Watch the server's log until it names the address that it listens on."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        status = server.poll()
        log_text = log_path.read_text("utf-8", "replace")
        if status is not None:
            message = f"the server {children.describe_exit(status)}"
            if status > 0:
                message += f": {children.last_line(log_text)}"
            raise StrettoError(message)
        if match := re.search(r" on (http://127\.0\.0\.1:\d+)\n", log_text):
            return match[1]
        time.sleep(_POLL_SECONDS)
    raise StrettoError(f"the server did not start in {timeout:g} s; raise --timeout")


def _json_of(response: httpx2.Response) -> Any:
    if response.status_code != 200:
        raise StrettoError(f"the server answered {response.status_code}: {response.text:.300}")
    return response.json()


def _time_chat(client: httpx2.Client, max_tokens: int, seed: int) -> dict[str, Any]:
    body = {
        "messages": [{"role": "user", "content": PROMPT}],
        "max_tokens": max_tokens,
        "temperature": 0.7,
        "top_p": 0.95,
        "seed": seed,
    }
    start = time.perf_counter()
    response = client.post("/v1/chat/completions", json=body)
    seconds = time.perf_counter() - start
    answer = _json_of(response)
    message = answer["choices"][0]["message"]
    text = message.get("content") or message.get("reasoning_content") or ""
    tokens = answer["usage"]["completion_tokens"]
    return {
        "tokens": tokens,
        "elapsedSec": seconds,
        "tokPerSec": tokens / seconds,
        "preview": text[:_PREVIEW_CHARACTERS],
        "draftTokens": answer["timings"].get("draft_n", 0),
        "draftTokensAccepted": answer["timings"].get("draft_n_accepted", 0),
    }
