"""What `stretto bench` cannot see: time to the first token, memory, and decoding over HTTP.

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

STRETTO, THREADS, ROUNDS, TOKENS = [sys.executable, "-m", "stretto"], ["-t", "2"], 7, 128


def first_token(model, cache):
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
    messages, extra = [{"role": "user", "content": "Hi"}], {"ignore_eos": True}
    chunks = client.chat.completions.create(
        model="", messages=messages, max_tokens=TOKENS + 1, stream=True, extra_body=extra
    )
    times = [time.perf_counter() for _ in chunks]
    return TOKENS / (times[-1] - times[0])


def bench_speed(model):
    flags = ["-m", model, "-p", "0", "-n", str(TOKENS), "-r", "1", "-o", "json", *THREADS]
    return json.loads(subprocess.check_output([*STRETTO, "bench", *flags]))[0]["avg_ts"]


def main(model):
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (first_token(model, cache) for _ in range(1 + ROUNDS))
    print(
        f"first token: {cold:.2f} s compiling, {statistics.median(warm):.2f} s with kernels cached"
    )
    command = [*STRETTO, "serve", model, "--port", "0", *THREADS]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "http://" in line).split()[-1]
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
            pairs = [(streamed_speed(client), bench_speed(model)) for _ in range(ROUNDS)]
            resident = psutil.Process(server.pid).memory_info().rss
        finally:
            server.terminate()
    http, bench = map(statistics.median, zip(*pairs, strict=True))
    print(f"decoding: {http:.1f} tok/s over HTTP, {bench:.1f} in bench ({http / bench:.2f}x)")
    print(f"server: {resident / 1e6:.0f} MB resident for {Path(model).stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1])
