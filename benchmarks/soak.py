"""Many clients for a long time, in every dialect, on a server that has too few pages.

python benchmarks/soak.py MODEL [--minutes 20] [--clients 32] [flags for `stretto serve`]

Every answer must be the one that the request got alone. Some clients leave early. Three more
clients send long prompts, send huge texts to be tokenized, and stall. The run fails on a wrong
answer, an error other than overload, a client that is never served or never dropped, a slow
/health, a page that stays held, or memory that goes on growing.
"""

import argparse
import itertools
import json
import random
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

CONTEXT = 1280  # The long prompt takes most of it, so others are preempted.
TIMEOUT_SECONDS = 10  # after which the server must drop a stalled client
SLOWEST_HEALTH_SECONDS = 1.0
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}}
CITY |= {"required": ["city"], "additionalProperties": False}
TOOL = {"name": "weather", "description": "The weather in a city."}
NOTES = "Keep answers short. The town has a river, two bridges and a market. " * 6
QUESTIONS = [
    "Name three rivers.",
    "How is the weather in Oslo?",
    "Repeat: " + "red fish, blue fish. " * 5,
]
VARYING = {"id", "call_id", "item_id", "created", "created_at", "timings", "usage", "tokens_cached"}


LONG = (
    "/v1/completions",
    {"prompt": NOTES * 10, "max_tokens": 8, "seed": 1, "cache_prompt": False},
)
HUGE = [
    ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "a" * 16_000_000}]}),
    ("/tokenize", {"content": NOTES * 2000, "with_pieces": True}),
    ("/detokenize", {"tokens": [1000] * 1_000_000}),
]


def requests():
    """(path, body) for each dialect, plain, with a tool and with a schema."""
    for number, question in enumerate(QUESTIONS):
        user, system = {"role": "user", "content": question}, NOTES[: 140 * number + 19]
        messages = [{"role": "system", "content": system}, user]
        greedy, seeded = {"temperature": 0}, {"temperature": 0.9, "seed": number}
        tools = {"tools": [{"type": "function", "function": TOOL | {"parameters": CITY}}]}
        schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        for more in ({}, tools | {"tool_choice": "required"}, {"response_format": schema}):
            yield "/v1/chat/completions", {"messages": messages, "max_tokens": 40} | seeded | more
        yield "/v1/completions", {"prompt": system + question, "max_tokens": 60, "n": 2} | seeded
        given = {"instructions": system, "input": question, "max_output_tokens": 30}
        yield "/v1/responses", given | greedy
        forced = {"tools": [TOOL | {"input_schema": CITY}], "tool_choice": {"type": "any"}}
        for more in ({}, forced):
            yield (
                "/v1/messages",
                {"system": system, "messages": [user], "max_tokens": 40} | greedy | more,
            )
        yield (
            "/completion",
            {"prompt": question, "n_predict": 200, "ignore_eos": True, "repeat_penalty": 1.1}
            | seeded,
        )
        options = {"messages": messages, "options": seeded | {"num_predict": 40}}
        yield "/api/chat", options | {"format": CITY}
        yield "/v1/embeddings", {"model": "soak", "input": [system, question]}


def essence(value):
    """Without what differs from one call to the next."""
    if isinstance(value, dict):
        kept = (
            name
            for name in value
            if name not in VARYING and "duration" not in name and "_count" not in name
        )
        return {name: essence(value[name]) for name in kept}
    return list(map(essence, value)) if isinstance(value, list) else value


def ask(http, path, body):
    response = http.post(path, json={"model": "m", "stream": False} | body)
    return response.status_code, essence(response.json())


def leave_early(http, path, body, lines):
    with http.stream("POST", path, json={"model": "m", "stream": True} | body) as response:
        list(zip(range(lines), response.iter_lines(), strict=False))
        return response.status_code


def ask_and_compare(http, path, body, answer):
    """The outcome of one request: "right", "overloaded", or a text that starts with WRONG."""
    found = ask(http, path, body)
    if found[0] == 503:
        time.sleep(random.random())
        return "overloaded"
    return "right" if found == answer else f"WRONG {path} {found!r:.300}"


def ordinary_client(url, expected, end, seed):
    rng = random.Random(seed)
    outcomes = Counter()
    with httpx.Client(base_url=url, timeout=600) as http:
        while time.monotonic() < end:
            path, body, answer = rng.choice(expected)
            if rng.random() < 0.25:
                status = leave_early(http, path, body, rng.randrange(6))
                outcomes["left early" if status in (200, 503) else f"WRONG status {status}"] += 1
            else:
                outcomes[ask_and_compare(http, path, body, answer)] += 1
    return outcomes


def long_prompt_client(url, answer, end):
    outcomes = Counter()
    with httpx.Client(base_url=url, timeout=600) as http:
        while time.monotonic() < end:
            outcome = ask_and_compare(http, *LONG, answer)
            is_in_time = outcome == "right" and time.monotonic() < end
            outcomes["long prompts" if is_in_time else outcome] += 1
    return outcomes


def tokenizing_client(url, answers, end):
    """It compares bytes, since parsing such responses would slow the other clients' process."""
    outcomes = Counter()
    with httpx.Client(base_url=url, timeout=600) as http:
        for (path, content), answer in itertools.cycle(zip(huge_bodies(), answers, strict=True)):
            if time.monotonic() >= end:
                break
            is_right = http.post(path, content=content).content == answer
            outcomes["huge texts" if is_right else f"WRONG {path}"] += 1
    return outcomes


def huge_bodies():
    return [(path, json.dumps(body).encode()) for path, body in HUGE]


def stalled_client(url, end):
    """It sends half a request, and waits for the server to hang up."""
    outcomes = Counter()
    address = httpx.URL(url)
    while time.monotonic() < end:
        with socket.create_connection((address.host, address.port), 3 * TIMEOUT_SECONDS) as stalled:
            stalled.sendall(
                b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
            )
            try:
                with suppress(ConnectionResetError):
                    stalled.recv(1)
                outcomes["stalled and dropped"] += 1
            except TimeoutError:
                outcomes["WRONG a stalled client was kept"] += 1
    return outcomes


def watch(http, end):
    """The server's resident bytes and the seconds that /health took, once a second."""
    sizes = []
    delays = []
    while time.monotonic() < end:
        time.sleep(1)
        delays.append(http.get("/health").elapsed.total_seconds())
        sizes.append(http.get("/status/json").json()["memory"]["resident"])
    return sizes, delays


def soak(url, minutes, clients):
    """Print the outcomes, and return the faults."""
    with httpx.Client(base_url=url, timeout=600) as http, ThreadPoolExecutor(clients + 3) as pool:
        expected = [(path, body, ask(http, path, body)) for path, body in (*requests(), LONG)]
        faults = [
            f"alone, {path} gave {answer}" for path, _, answer in expected if answer[0] != 200
        ]
        _, _, long_answer = expected.pop()
        huge_answers = [http.post(path, content=body).content for path, body in huge_bodies()]
        end = time.monotonic() + 60 * minutes
        running = [pool.submit(ordinary_client, url, expected, end, n) for n in range(clients)]
        running.append(pool.submit(long_prompt_client, url, long_answer, end))
        running.append(pool.submit(tokenizing_client, url, huge_answers, end))
        running.append(pool.submit(stalled_client, url, end))
        sizes, delays = watch(http, end)
        outcomes = sum((each.result() for each in running), Counter())
        time.sleep(2)
        status = http.get("/status/json").json()
    # A huge text takes memory while it is read, so each quarter of the run counts at its lowest.
    quarter = len(sizes) // 4
    early = min(sizes[quarter : 2 * quarter])
    late = min(sizes[3 * quarter :])
    figures = {
        "outcomes": outcomes,
        "MB": {"early": early / 1e6, "late": late / 1e6, "peak": max(sizes) / 1e6},
        "health_seconds": {"median": statistics.median(delays), "slowest": max(delays)},
    }
    print(json.dumps(figures | status, indent=1))
    faults += [name for name in outcomes if name.startswith("WRONG")]
    checks = {
        "no long prompt was answered under load": not outcomes["long prompts"],
        "/health was slow": max(delays) > SLOWEST_HEALTH_SECONDS,
        "pages are still held": status["memory"]["cache_held"] > 0,
        "memory grew by more than 5%": late > 1.05 * early,
    }
    return faults + [fault for fault, has_failed in checks.items() if has_failed]


def show_warnings(log):
    """Pass on the server's log without the routine lines, of which there are thousands."""
    for line in log:
        if not line.startswith(("POST ", "GET ", "a client has sent or read nothing")):
            sys.stderr.write(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=32)
    given, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "stretto", "serve", given.model, "--port", "0", "-a", "soak"]
    command += ["-c", str(CONTEXT), "--max-queue", "20", "--timeout", str(TIMEOUT_SECONDS), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if "http://" in line)
            threading.Thread(target=show_warnings, args=[server.stderr]).start()
            faults = soak(line[line.index("http://") :].strip(), given.minutes, given.clients)
        finally:
            server.terminate()
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
