"""Time eight concurrent clients beside llama-server, and a long conversation's next turn.

python serving.py MODEL.gguf PATH/TO/llama-server    (needs the openai package)
"""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
from servers import STRETTO, serving

CLIENTS = 8
ANSWER_TOKENS = 64
ROUNDS = 3
SHORT_WORDS = 8
LONG_WORDS = 4000
WORDS = ["river", "stone", "market", "window", "letter", "garden", "winter", "music"]


def user_message(words):
    return {"role": "user", "content": " ".join(random.choices(WORDS, k=words))}


def ask(client, messages, max_tokens):
    return client.chat.completions.create(
        model="", messages=messages, max_tokens=max_tokens, extra_body={"ignore_eos": True}
    )


def total_speed(client):
    """All clients' decoded tokens, over the time from their first request to the last token."""
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = [
            pool.submit(ask, client, [user_message(SHORT_WORDS)], ANSWER_TOKENS)
            for _ in range(CLIENTS)
        ]
    seconds = time.perf_counter() - start
    return sum(answer.result().usage.completion_tokens for answer in answers) / seconds


def compare_throughput(ours, theirs):
    for client in (ours, theirs):
        ask(client, [user_message(SHORT_WORDS)], 2)  # to warm up
    rounds = [(total_speed(ours), total_speed(theirs)) for _ in range(ROUNDS)]
    speed, peer_speed = map(statistics.median, zip(*rounds, strict=True))
    ratio = speed / peer_speed
    print(f"{CLIENTS} clients: {speed:.1f} tok/s, the peer {peer_speed:.1f} ({ratio:.2f}x)")


def time_next_turn(client):
    """Compare the time to the first token without and with the conversation in the prefix cache."""
    history = [user_message(LONG_WORDS)]
    start = time.perf_counter()
    answer = ask(client, history, 1)
    cold = time.perf_counter() - start
    history += [answer.choices[0].message, user_message(SHORT_WORDS)]
    start = time.perf_counter()
    ask(client, history, 1)
    warm = time.perf_counter() - start
    length = answer.usage.prompt_tokens
    print(f"after {length} tokens: {warm:.2f} s, cold {cold:.1f} s ({warm / cold:.1%})")


def main(model, peer):
    flags = ["-m", model, "-t", 2, "-np", CLIENTS, "-c", 8192]
    with serving(*STRETTO, "serve", *flags) as (url, _), serving(peer, *flags) as (peer_url, _):
        ours = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        theirs = openai.OpenAI(base_url=f"{peer_url}/v1", api_key="none")
        compare_throughput(ours, theirs)
        time_next_turn(ours)


if __name__ == "__main__":
    main(*sys.argv[1:])
