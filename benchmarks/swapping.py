"""Eight clients on three models, with memory for only two of them.

python benchmarks/swapping.py MODEL MODEL MODEL [--requests 200]

Every answer must be the one that the request gets alone. It fails on a wrong answer, on resident
memory beyond the budget, and on memory that does not return after unloading. It also reports the
longest pause in one model's stream while another model is loaded.
"""

import argparse
import json
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx2
import psutil
from servers import STRETTO, serving

CLIENTS = 8
CONTEXT = ("-c", 1024)
QUESTIONS = ["Name three rivers.", "Why is the sky blue?", "Write a haiku.", "Count to ten."]
MIB = 1 << 20


def ask(http, model, number):
    messages = [{"role": "user", "content": QUESTIONS[number]}]
    body = {"model": model, "messages": messages, "max_tokens": 12, "seed": number}
    return http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]


def answers_alone(paths):
    """Each request's answer, and the MiB that each model reserves."""
    answers = {}
    sizes = []
    for path in paths:
        with serving(*STRETTO, "serve", path, *CONTEXT) as (url, _), client(url) as http:
            answers |= {(path.name, n): ask(http, path.name, n) for n in range(len(QUESTIONS))}
            sizes.append(http.get("/api/ps").json()["models"][0]["size"] // MIB + 1)
    return answers, sizes


def client(url):
    return httpx2.Client(base_url=url, timeout=600, trust_env=False)


def longest_pause(http, streaming, loaded):
    """The longest wait for a chunk of one model's stream while another model is loaded."""
    body = {"model": streaming, "prompt": "Once", "stream": True, "ignore_eos": True}
    loader = threading.Thread(
        target=http.post, args=["/models/load"], kwargs={"json": {"model": loaded}}
    )
    times = []
    with http.stream("POST", "/completion", json=body) as response:
        for _ in response.iter_lines():
            if not times:
                loader.start()
            times.append(time.monotonic())
            if not loader.is_alive():
                break
    loader.join()
    return max(later - earlier for earlier, later in pairwise(times))


def unload_all(http):
    for model in http.get("/api/ps").json()["models"]:
        http.post("/models/unload", json={"model": model["name"]}).raise_for_status()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs=3, type=Path)
    parser.add_argument("--requests", type=int, default=200)
    given = parser.parse_args()
    expected, sizes = answers_alone(given.models)
    budget = sum(sizes) - min(sizes) // 2  # Any two fit, and all three do not.
    requests = random.Random(0).choices(list(expected), k=given.requests)
    flags = (*CONTEXT, "--memory-budget", budget)
    with serving(*STRETTO, "serve", *given.models, *flags) as (url, server), client(url) as http:
        process = psutil.Process(server.pid)
        # The first load brings LLVM and the rest of the engine into memory, and those stay.
        ask(http, given.models[0].name, 0)
        unload_all(http)
        empty = process.memory_info().rss // MIB
        peak = 0
        with ThreadPoolExecutor(CLIENTS) as pool:
            answers = [pool.submit(ask, http, *request) for request in requests]
            while not all(answer.done() for answer in answers):
                peak = max(peak, process.memory_info().rss // MIB)
                time.sleep(0.05)
        right = sum(a.result() == expected[r] for a, r in zip(answers, requests, strict=True))
        unload_all(http)
        unloaded = process.memory_info().rss // MIB
        pause = longest_pause(http, given.models[0].name, given.models[1].name)
    mib = {"models": sizes, "budget": budget, "empty": empty, "peak": peak, "unloaded": unloaded}
    print(json.dumps({"right": right, "MiB": mib, "longest_pause_seconds": round(pause, 3)}))
    checks = {
        "some answers were wrong": right < len(requests),
        "the models took more than the budget": peak - empty > budget,
        "memory did not return": unloaded - empty > min(sizes) / 2,
    }
    sys.exit("\n".join(fault for fault, has_failed in checks.items() if has_failed) or None)


if __name__ == "__main__":
    main()
