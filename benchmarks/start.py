"""The time from launch to the first token, beside llama-server.

python benchmarks/start.py MODEL.gguf... [--peer LLAMA_SERVER] [--threads 2] [--rounds 5]
python benchmarks/start.py MODEL.gguf MODEL.gguf... --switch

Every program answers the same question with its default settings. A round that is not counted
fills the page cache and the kernel cache. With --switch, it times a running server that must
unload one model and load another.
"""

import argparse
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing, contextmanager, suppress
from pathlib import Path

STRETTO = [sys.executable, "-m", "stretto"]
QUESTION = "Why is the sky blue?"
POLL_SECONDS = 0.01
LOADING = 503  # llama-server's status until its model is ready


def run_seconds(model, flags, open_output):
    """Time `stretto run` from its launch to the first byte of its answer."""
    command = [*STRETTO, "run", model, QUESTION, "--temp", "0", "-n", "2", *flags]
    ours, theirs = open_output()
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=subprocess.PIPE
    ) as process:
        os.close(theirs)
        with suppress(OSError):  # A terminal whose program has failed cannot be read.
            os.read(ours, 1)
        seconds = time.perf_counter() - start
        said = process.communicate()[1]
    os.close(ours)
    if process.returncode:
        sys.exit(said.decode())
    return seconds


@contextmanager
def launched(command):
    """Launch a server, and yield a function that gives the time of a model's first token."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--port", str(port)]

    def first_token(model=""):
        while process.poll() is None:
            with suppress(ConnectionError):
                if arrival := ask(port, model):
                    return arrival
            time.sleep(POLL_SECONDS)
        sys.exit(f"{' '.join(command)} ended with exit status {process.returncode}")

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield first_token
        finally:
            process.terminate()


def ask(port, model):
    """The time at which the first text of an answer arrives, or None if the model is not ready."""
    body = {
        "model": model,
        "messages": [{"role": "user", "content": QUESTION}],
        "temperature": 0,
        "max_tokens": 2,
        "stream": True,
    }
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        response = connection.getresponse()
        if response.status == LOADING:
            return None
        for line in response:
            if line.startswith(b"data: {"):
                delta = json.loads(line.removeprefix(b"data: "))["choices"][0]["delta"]
                if delta.get("content") or delta.get("reasoning_content"):
                    return time.perf_counter()
    sys.exit(f"the server gave no text, and the status {response.status}")


def server_seconds(command):
    start = time.perf_counter()
    with launched(command) as first_token:
        return first_token() - start


def switch_seconds(models, flags, rounds):
    """For each model, the times to its first token in a server that holds another model."""
    times = defaultdict(list)
    with launched([*STRETTO, "serve", *models, "--models-max", "1", *flags]) as first_token:
        for model in models * (rounds + 1):
            start = time.perf_counter()
            times[model].append(first_token(Path(model).name) - start)
    return times


def summary(times):
    counted = times[1:]
    return f"{statistics.median(counted):.2f} s ({min(counted):.2f} to {max(counted):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--peer", help="the path of llama-server")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--switch", action="store_true")
    arguments = parser.parse_args()
    flags = ["-t", arguments.threads]

    if arguments.switch:
        for model, measured in switch_seconds(arguments.models, flags, arguments.rounds).items():
            print(f"{Path(model).name}, switching to it: {summary(measured)}")
        return
    for model in arguments.models:
        times = defaultdict(list)
        for _ in range(arguments.rounds + 1):
            times["stretto run, to a pipe"].append(run_seconds(model, flags, os.pipe))
            times["stretto run, to a terminal"].append(run_seconds(model, flags, os.openpty))
            times["stretto serve"].append(server_seconds([*STRETTO, "serve", model, *flags]))
            if arguments.peer:
                times["llama-server"].append(server_seconds([arguments.peer, "-m", model, *flags]))
        for program, measured in times.items():
            print(f"{Path(model).name}, {program}: {summary(measured)}", flush=True)


if __name__ == "__main__":
    main()
