"""Two one-thread shards against one one-thread process, taking turns.

python benchmarks/shards.py MODEL TEXT [HOST:PORT]
"""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stretto.api import load_model
from stretto.bench.quality import measure_quality
from stretto.bench.speed import Test, tokens_per_second

source, text, address = *sys.argv[1:3], next(iter(sys.argv[3:]), None)
common = {"threads": 1, "ubatch_size": 128, "ctx_size": 2112, "spec_type": "none"}
sharded = common | {"target_devices": "ray:0,ray:1", "ray_address": address}
models = {
    "one process": load_model(source, common),
    "layer split": load_model(source, sharded),
    "tensor split": load_model(source, sharded | {"target_split_mode": "tensor"}),
}


def together(model, clients=8, tokens=16):
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        test = Test(0, tokens - 1, 0)
        list(pool.map(lambda n: tokens_per_second(model, test, random.Random(n)), range(clients)))
    return clients * tokens / (time.perf_counter() - started)


TESTS = {
    "tg16": (5, lambda model: tokens_per_second(model, Test(0, 16, 0), random.Random())),
    "eight answers": (3, together),
    "pp2048": (2, lambda model: tokens_per_second(model, Test(2048, 0, 0), random.Random())),
}
for test, (runs, measure) in TESTS.items():
    speeds = zip(*([measure(model) for model in models.values()] for _ in range(runs)), strict=True)
    medians = list(map(statistics.median, speeds))
    for name, speed in zip(models, medians, strict=True):
        print(f"{test:14} {name:13} {speed:7.1f} tok/s  {speed / medians[0]:.2f}x", flush=True)

for name, model in list(models.items())[1:]:
    calls = []
    for _ in range(200):
        started = time.perf_counter()
        model.programs.remote[1].ask("call", 0, "commit", {})
        calls.append(time.perf_counter() - started)
    quality = measure_quality(model, models["one process"], Path(text).read_text()[:1500], 1)
    print(f"{name}: KL {quality['kl_mean']:.5f}, a call {1000 * statistics.median(calls):.2f} ms")
    print(model.plan)
