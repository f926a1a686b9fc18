"""llama-server on a prompts file, with and without a draft model: the peer of `bench --prompts`.

python peer_speculation.py path/to/llama-server MODEL.gguf DRAFTER.gguf PROMPTS.jsonl
"""

import json
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx


@contextmanager
def server(program, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, *arguments, "--port", str(port), "-c", "2048", "-np", "1"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(command, **quiet) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.5)
            yield client
        finally:
            process.terminate()


def main(program, model, drafter, prompts):
    totals = defaultdict(lambda: [0, 0])
    with (
        server(program, "-m", model) as plain,
        server(program, "-m", model, "-md", drafter, "--spec-type", "draft-simple") as drafting,
    ):
        for entry in map(json.loads, Path(prompts).read_text().splitlines()):
            messages = [{"role": "user", "content": entry["prompt"]}]
            for name, client in (("plain", plain), ("drafting", drafting)):
                asked = {"messages": messages, "max_tokens": 128, "temperature": 0}
                timings = client.post("/v1/chat/completions", json=asked).json()["timings"]
                totals[entry["kind"], name][0] += timings["predicted_n"]
                totals[entry["kind"], name][1] += timings["predicted_ms"] / 1000
    for (kind, name), (tokens, seconds) in totals.items():
        print(f"{kind:8} {name:9} {tokens / seconds:6.1f} tok/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
