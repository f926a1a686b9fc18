"""Many clients for a long time, in every dialect, on a server that has too few pages.

python benchmarks/soak.py MODEL [--minutes 20] [--clients 32] [flags for `stretto serve`]

Every answer must be the one that the request got alone. Some clients leave early. It fails on a
wrong answer, an error other than overload, a page that stays held, or memory that goes on growing.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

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
        yield "/v1/embeddings", {"input": [system, question]}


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


def client(url, expected, end, seed):
    rng, outcomes = random.Random(seed), Counter()
    with httpx.Client(base_url=url, timeout=600) as http:
        while time.monotonic() < end:
            path, body, answer = rng.choice(expected)
            if rng.random() < 0.25:
                status = leave_early(http, path, body, rng.randrange(6))
                outcomes["left early" if status in (200, 503) else f"WRONG status {status}"] += 1
            elif (found := ask(http, path, body))[0] == 503:
                outcomes["overloaded"] += 1
                time.sleep(rng.random())
            else:
                outcomes["right" if found == answer else f"WRONG {path} {found!r:.300}"] += 1
    return outcomes


def soak(url, minutes, clients):
    with httpx.Client(base_url=url, timeout=600) as http, ThreadPoolExecutor(clients) as pool:
        expected = [(path, body, ask(http, path, body)) for path, body in requests()]
        faults = [
            f"alone, {path} gave {answer}" for path, _, answer in expected if answer[0] != 200
        ]
        end, sizes = time.monotonic() + 60 * minutes, []
        running = [pool.submit(client, url, expected, end, seed) for seed in range(clients)]
        while time.monotonic() < end:
            time.sleep(1)
            sizes.append(http.get("/status/json").json()["memory"]["resident"])
        outcomes = sum((each.result() for each in running), Counter())
        time.sleep(2)
        now = http.get("/status/json").json()
    quarter = len(sizes) // 4
    before, after = (statistics.median(sizes[n * quarter : (n + 1) * quarter]) for n in (1, 3))
    print(json.dumps({"outcomes": outcomes, "MB": [before / 1e6, after / 1e6]} | now, indent=1))
    faults += [name for name in outcomes if name.startswith("WRONG")]
    faults += ["pages are still held"] * (now["memory"]["cache_held"] > 0)
    return faults + ["memory grew by more than 5%"] * (after > 1.05 * before)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=32)
    given, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "stretto", "serve", given.model, "--port", "0"]
    command += ["-c", "512", "--max-queue", "20", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if "http://" in line)
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            faults = soak(line[line.index("http://") :].strip(), given.minutes, given.clients)
        finally:
            server.terminate()
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
