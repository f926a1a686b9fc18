"""Time llama-server on a prompts file with and without a draft model, as `bench --prompts` does.

python peer_speculation.py path/to/llama-server MODEL.gguf DRAFTER.gguf PROMPTS.jsonl
"""

import sys
from collections import Counter
from pathlib import Path

import httpx2
from servers import serving

from stretto.bench.prompts import read_prompts

MAX_TOKENS = 128


def timings_of(url, prompt):
    messages = [{"role": "user", "content": prompt}]
    body = {"messages": messages, "max_tokens": MAX_TOKENS, "temperature": 0}
    response = httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=600, trust_env=False)
    return response.json()["timings"]


def main(program, model, drafter, prompts_path):
    command = [program, "-m", model, "-c", 2048, "-np", 1]
    tokens = Counter()
    seconds = Counter()
    with (
        serving(*command) as (plain_url, _),
        serving(*command, "-md", drafter, "--spec-type", "draft-simple") as (drafting_url, _),
    ):
        for entry in read_prompts(Path(prompts_path)):
            for name, url in (("plain", plain_url), ("drafting", drafting_url)):
                timings = timings_of(url, entry.prompt)
                tokens[entry.kind, name] += timings["predicted_n"]
                seconds[entry.kind, name] += timings["predicted_ms"] / 1000
    for (kind, name), count in tokens.items():
        print(f"{kind:8} {name:9} {count / seconds[kind, name]:6.1f} tok/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
