"""Eight clients beside llama-server, and the first token of a long conversation's next turn.

python serving.py MODEL.gguf PATH/TO/llama-server    (needs the openai package)
"""

import random
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai

CLIENTS, TOKENS, ROUNDS = 8, 64, 3
WORDS = ["river", "stone", "market", "window", "letter", "garden", "winter", "music"]


@contextmanager
def serving(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--port", str(port), "-t", "2", "-np", str(CLIENTS), "-c", "8192"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.DEVNULL) as server:
        try:
            yield openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=8
            )
        finally:
            server.terminate()


def ask(client, messages, tokens):
    extra = {"ignore_eos": True}
    return client.chat.completions.create(
        model="", messages=messages, max_tokens=tokens, extra_body=extra
    )


def user(words):
    return {"role": "user", "content": " ".join(random.choices(WORDS, k=words))}


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def total_speed(client):
    """Tokens written by all clients, over the time from their first request to the last token."""
    with ThreadPoolExecutor(CLIENTS) as clients:
        seconds, answers = timed(
            lambda: list(clients.map(lambda _: ask(client, [user(8)], TOKENS), range(CLIENTS)))
        )
    return sum(answer.usage.completion_tokens for answer in answers) / seconds


def main(model, peer):
    with (
        serving(sys.executable, "-m", "stretto", "serve", model) as ours,
        serving(peer, "-m", model) as theirs,
    ):
        for client in (ours, theirs):
            ask(client, [user(8)], 2)
        pairs = [(total_speed(ours), total_speed(theirs)) for _ in range(ROUNDS)]
        a, b = map(statistics.median, zip(*pairs, strict=True))
        print(f"{CLIENTS} clients: {a:.1f} tok/s, the peer {b:.1f} ({a / b:.2f}x)")
        history = [user(4000)]
        cold, answer = timed(ask, ours, history, 1)
        warm, _ = timed(ask, ours, [*history, answer.choices[0].message, user(8)], 1)
        length = answer.usage.prompt_tokens
        print(f"after {length} tokens: {warm:.2f} s, cold {cold:.1f} s ({warm / cold:.1%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
