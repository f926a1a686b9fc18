"""Embedding 1,000 texts of mixed length: Stretto and llama-server over HTTP, and
sentence-transformers in its own process, on the same number of threads.

    python benchmarks/embeddings.py MODEL.gguf REPOSITORY TEXT LLAMA_SERVER PYTHON [-t THREADS]

PYTHON is an interpreter that has sentence-transformers, which loads REPOSITORY in f32. The texts
are cut from the file TEXT. They are sent in parts, and the programs take turns on each part, so
that a change in the machine's speed meets all three. Each round starts with another program.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
from servers import STRETTO, serving

TEXTS = 1000
PART = 250
CONTEXT = 512
# It reads a list of texts from each line, and answers with its seconds and the first vector.
PEER = """
import json, sys, time, torch
from sentence_transformers import SentenceTransformer
torch.set_num_threads(int(sys.argv[2]))
model = SentenceTransformer(sys.argv[1], device="cpu")
model.max_seq_length = int(sys.argv[3])
for line in sys.stdin:
    texts = json.loads(line)
    started = time.perf_counter()
    vectors = model.encode(texts, normalize_embeddings=True)
    print(json.dumps([time.perf_counter() - started, vectors[0].tolist()]), flush=True)
"""


def mixed_texts(path):
    """From a few words to a long paragraph, with lengths that are uniform on a log scale."""
    words = path.read_text(encoding="utf-8").split()
    rng = random.Random(0)
    texts = []
    for _ in range(TEXTS):
        count = round(4 * 50 ** rng.random())
        first = rng.randrange(len(words) - count)
        text = " ".join(words[first : first + count])
        # No text may exceed the context, and each mark of punctuation is a token.
        texts.append(re.sub(r"[^a-zA-Z0-9.,]+", " ", text)[:1000])
    return texts


def over_http(client, url, texts):
    started = time.perf_counter()
    response = client.post(f"{url}/v1/embeddings", json={"input": texts})
    entries = response.raise_for_status().json()["data"]
    return time.perf_counter() - started, entries[0]["embedding"]


def in_process(peer, texts):
    print(json.dumps(texts), file=peer.stdin, flush=True)
    return json.loads(peer.stdout.readline())


def start_programs(stack, arguments):
    """For each program, a function from texts to its seconds and its first vector."""
    client = stack.enter_context(httpx2.Client(timeout=600, trust_env=False))
    shared = ["-m", arguments.model, "-t", arguments.threads]
    # An input must fit one of llama-server's slots and one of its forward passes.
    llama = ["--embeddings", "-np", 8, "-c", 8 * CONTEXT, "-b", CONTEXT, "-ub", CONTEXT]
    commands = {
        "Stretto": [*STRETTO, "serve", *shared],
        "llama-server": [arguments.llama_server, *shared, *llama],
    }
    programs = {}
    for name, command in commands.items():
        url, _ = stack.enter_context(serving(*command))
        programs[name] = partial(over_http, client, url)
    command = [arguments.python, "-c", PEER, arguments.repository, arguments.threads, CONTEXT]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    peer = stack.enter_context(subprocess.Popen(list(map(str, command)), **pipes))
    return programs | {"sentence-transformers": partial(in_process, peer)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    for name in ("model", "repository", "text", "llama_server", "python"):
        parser.add_argument(name)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    texts = mixed_texts(Path(arguments.text))

    with ExitStack() as stack:
        programs = start_programs(stack, arguments)
        names = list(programs)
        vectors = {name: embed(texts[:32])[1] for name, embed in programs.items()}  # warms them up
        seconds = {name: [0.0] * arguments.rounds for name in names}
        for number in range(arguments.rounds):
            for first in range(0, TEXTS, PART):
                for name in np.roll(names, number):
                    seconds[name][number] += programs[name](texts[first : first + PART])[0]

    medians = {name: statistics.median(each) for name, each in seconds.items()}
    for name, median in medians.items():
        cosine = np.dot(vectors[name], vectors["sentence-transformers"])
        rounds = ", ".join(f"{each:.2f}" for each in seconds[name])
        print(f"{name:22} {TEXTS / median:7.1f} texts/s  (seconds: {rounds}; cosine {cosine:.4f})")
    best_peer = min(median for name, median in medians.items() if name != "Stretto")
    print(f"Stretto is {best_peer / medians['Stretto']:.2f} times as fast as the better peer")


if __name__ == "__main__":
    main()
