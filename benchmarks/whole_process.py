"""Measure what `stretto bench` cannot: time to the first token, memory, and decode over HTTP.

python whole_process.py MODEL.gguf    (needs the openai package)
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import psutil
from servers import STRETTO, serving

THREADS = ["-t", "2"]
ROUNDS = 7
DECODED_TOKENS = 128


def seconds_to_first_token(model, cache):
    """Time `stretto run` from the start of its process to its first byte of output."""
    start = time.perf_counter()
    with subprocess.Popen(
        [*STRETTO, "run", model, "Why is the sky blue?", "-n", "2", *THREADS],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"STRETTO_CACHE": cache},
    ) as process:
        process.stdout.read(1)
        elapsed = time.perf_counter() - start
        process.communicate()
    return elapsed


def streamed_speed(client):
    """The decode speed that a streaming client sees, from its first chunk to its last."""
    chunks = client.chat.completions.create(
        model="",
        messages=[{"role": "user", "content": "Hi"}],
        max_tokens=DECODED_TOKENS + 1,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    arrivals = [time.perf_counter() for _ in chunks]
    return DECODED_TOKENS / (arrivals[-1] - arrivals[0])


def bench_speed(model):
    flags = ["-m", model, "-p", "0", "-n", str(DECODED_TOKENS), "-r", "1", "-o", "json", *THREADS]
    (result,) = json.loads(subprocess.check_output([*STRETTO, "bench", *flags]))
    return result["avg_ts"]


def main(model):
    with tempfile.TemporaryDirectory() as cache:
        cold = seconds_to_first_token(model, cache)
    print(f"first token, with kernels to compile: {cold:.2f} s")
    with serving(*STRETTO, "serve", model, *THREADS) as (url, server):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        rounds = [(streamed_speed(client), bench_speed(model)) for _ in range(ROUNDS)]
        resident = psutil.Process(server.pid).memory_info().rss
    http, bench = map(statistics.median, zip(*rounds, strict=True))
    print(f"decode: {http:.1f} tok/s over HTTP, {bench:.1f} in bench ({http / bench:.2f}x)")
    print(f"server: {resident / 1e6:.0f} MB resident for {Path(model).stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1])
