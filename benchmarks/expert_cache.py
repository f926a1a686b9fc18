"""Hit rate and speed against the size of the expert cache, as a table and a chart.

python expert_cache.py MODEL.gguf PROMPTS.jsonl CHART.png     (needs matplotlib)
"""

import json
import statistics
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import psutil

from stretto.api import load_model
from stretto.graph.experts import Traffic
from stretto.memory import experts

TOKENS = 64
KINDS = {
    "decayed use": (experts.HALF_LIFE, "auto"),
    "plain LRU": (0.5, "auto"),
    "decayed use, page cache bypassed": (experts.HALF_LIFE, "dio"),
}


def measure(path, prompts, slots, half_life, mode):
    """Generating only: the share of hits, the median tokens a second, and resident megabytes."""
    experts.HALF_LIFE, speeds, hits, misses = half_life, [], 0, 0
    with Path(path).open("rb") as file:
        while mode != "dio" and file.read(1 << 24):  # into the page cache
            pass
    settings = {"moe_expert_cache_size": slots, "load_mode": mode, "ctx_size": 1024}
    with closing(load_model(path, settings)) as model:
        options = model.defaults.changed({"max_tokens": TOKENS, "seed": 1, "ignore_eos": True})
        traffic = model.program.traffic
        for prompt in prompts:
            pieces = model.stream(
                model.chat_request([{"role": "user", "content": prompt}], options)
            )
            next(pieces)
            before = replace(traffic)
            speeds.append(list(pieces)[-1].completion.timings.predicted_per_second)
            hits, misses = (
                hits + traffic.hits - before.hits,
                misses + traffic.misses - before.misses,
            )
        resident = psutil.Process().memory_info().rss / 1e6
        return Traffic(hits, misses).hit_rate, statistics.median(speeds), resident


def main(path, prompts_path, chart):
    prompts = [json.loads(line)["prompt"] for line in Path(prompts_path).read_text().splitlines()]
    with closing(load_model(path, {"ctx_size": 64})) as model:
        count, used = model.plan.experts, model.plan.experts_used
    del model
    sizes = sorted({max(used, count * eighths // 8) for eighths in (2, 3, 4, 5, 6, 8)})
    results = {kind: [] for kind in KINDS}
    for slots in sizes:
        for kind, settings in KINDS.items():
            results[kind].append(row := measure(path, prompts, slots, *settings))
            print(
                f"{slots:4} {kind:34} {row[0]:6.1%} {row[1]:6.1f} tok/s {row[2]:6.0f} MB",
                flush=True,
            )
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for kind, rows in results.items():
        if "bypassed" not in kind:
            left.plot(sizes, [100 * row[0] for row in rows], "o-")
        right.plot(sizes, [row[1] for row in rows], "o-", label=kind)
    for axes, label in ((left, "hit rate, %"), (right, "tokens a second")):
        axes.set(xlabel=f"slots, of {count} experts a layer", ylabel=label, xticks=sizes)
        axes.grid(alpha=0.3)
    right.set_ylim(bottom=0)
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(chart, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
