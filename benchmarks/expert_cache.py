"""Measure hit rate and decode speed against the size of the expert cache, as a table and a chart.

python expert_cache.py MODEL.gguf PROMPTS.jsonl CHART.png     (needs matplotlib)
"""

import statistics
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import psutil

from stretto import LLM
from stretto.bench.prompts import read_prompts
from stretto.graph.experts import Traffic
from stretto.loading import load_model
from stretto.memory import experts

DECODED_TOKENS = 64
CACHED_EIGHTHS = (2, 3, 4, 5, 6, 8)  # of a layer's experts


class Policy(NamedTuple):
    half_life: float  # of an expert's uses, in tokens; a very short one gives plain LRU
    load_mode: str


class Measurement(NamedTuple):
    hit_rate: float
    tokens_per_second: float
    resident_mb: float


POLICIES = {
    "decayed use": Policy(experts.HALF_LIFE, "auto"),
    "plain LRU": Policy(0.5, "auto"),
    "decayed use, page cache bypassed": Policy(experts.HALF_LIFE, "dio"),
}


def fill_page_cache(path):
    with Path(path).open("rb") as file:
        while file.read(1 << 24):
            pass


def measure(path, prompts, slots, policy):
    """Answer the prompts. Only decode counts towards the hit rate and the speed."""
    experts.HALF_LIFE = policy.half_life
    if policy.load_mode != "dio":
        fill_page_cache(path)
    settings = {"moe_expert_cache_size": slots, "load_mode": policy.load_mode, "ctx_size": 1024}
    speeds = []
    in_decode = Traffic()
    with LLM(path, **settings) as llm:
        traffic = llm._model.program.traffic
        for prompt in prompts:
            messages = [{"role": "user", "content": prompt}]
            pieces = llm.stream(messages, max_tokens=DECODED_TOKENS, seed=1, ignore_eos=True)
            next(pieces)
            after_prefill = replace(traffic)
            *_, last = pieces
            speeds.append(last.completion.timings.predicted_per_second)
            in_decode.hits += traffic.hits - after_prefill.hits
            in_decode.misses += traffic.misses - after_prefill.misses
        resident_mb = psutil.Process().memory_info().rss / 1e6
    return Measurement(in_decode.hit_rate, statistics.median(speeds), resident_mb)


def draw(results, sizes, num_experts, chart):
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for name, rows in results.items():
        if POLICIES[name].load_mode != "dio":  # The way of reading does not change the policy.
            left.plot(sizes, [100 * row.hit_rate for row in rows], "o-")
        right.plot(sizes, [row.tokens_per_second for row in rows], "o-", label=name)
    for axes, label in ((left, "hit rate, %"), (right, "tokens a second")):
        axes.set(xlabel=f"slots, of {num_experts} experts a layer", ylabel=label, xticks=sizes)
        axes.grid(alpha=0.3)
    right.set_ylim(bottom=0)
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(chart, dpi=90)


def count_experts(path):
    """Return a layer's number of experts, and how many of them one token uses."""
    with closing(load_model(path, {"ctx_size": 64})) as model:
        return model.plan.experts, model.plan.experts_used


def main(path, prompts_path, chart):
    prompts = [entry.prompt for entry in read_prompts(Path(prompts_path))]
    num_experts, used = count_experts(path)
    sizes = sorted({max(used, num_experts * eighths // 8) for eighths in CACHED_EIGHTHS})
    results = {name: [] for name in POLICIES}
    for slots in sizes:
        for name, policy in POLICIES.items():
            row = measure(path, prompts, slots, policy)
            results[name].append(row)
            speed = f"{row.tokens_per_second:6.1f} tok/s"
            line = f"{slots:4} {name:34} {row.hit_rate:6.1%} {speed} {row.resident_mb:6.0f} MB"
            print(line, flush=True)
    draw(results, sizes, num_experts, chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
