"""Time two one-thread shards against one one-thread process, in alternation.

python benchmarks/shards.py MODEL TEXT [HOST:PORT]
"""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stretto.base.files import read_text
from stretto.bench.quality import measure_quality
from stretto.bench.speed import Test, tokens_per_second
from stretto.loading import load_model

CLIENTS = 8
DECODED_TOKENS = 16
PREFILL_TOKENS = 2048
TIMED_CALLS = 200
SCORED_CHARACTERS = 1500


def decode_speed(model):
    return tokens_per_second(model, Test(n_gen=DECODED_TOKENS), random.Random())


def batched_decode_speed(model):
    """The total speed of several concurrent requests, with each one's first token counted."""
    test = Test(n_gen=DECODED_TOKENS - 1)
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda n: tokens_per_second(model, test, random.Random(n)), range(CLIENTS)))
    return CLIENTS * DECODED_TOKENS / (time.perf_counter() - started)


def prefill_speed(model):
    return tokens_per_second(model, Test(n_prompt=PREFILL_TOKENS), random.Random())


def compare(models, title, measure, rounds):
    """Print each model's median speed, and its ratio to the first model's."""
    samples = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            samples[name].append(measure(model))
    medians = {name: statistics.median(speeds) for name, speeds in samples.items()}
    first = next(iter(medians.values()))
    for name, speed in medians.items():
        print(f"{title:14} {name:13} {speed:7.1f} tok/s  {speed / first:.2f}x", flush=True)


def round_trip_ms(model):
    """The median time of a call to a shard that has nothing to do."""
    seconds = []
    for _ in range(TIMED_CALLS):
        started = time.perf_counter()
        model.programs.remote[1].ask("call", 0, "commit", {})
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)


def main(source, text_path, ray_address=None):
    common = {"threads": 1, "ubatch_size": 128, "ctx_size": 2112, "spec_type": "none"}
    sharded = common | {"target_devices": "ray:0,ray:1", "ray_address": ray_address}
    whole = load_model(source, common)
    split = {
        "layer split": load_model(source, sharded),
        "tensor split": load_model(source, sharded | {"target_split_mode": "tensor"}),
    }
    models = {"one process": whole, **split}
    compare(models, f"tg{DECODED_TOKENS}", decode_speed, rounds=5)
    compare(models, f"{CLIENTS} answers", batched_decode_speed, rounds=3)
    compare(models, f"pp{PREFILL_TOKENS}", prefill_speed, rounds=2)
    text = read_text(Path(text_path))[:SCORED_CHARACTERS]
    for name, model in split.items():
        call_ms = round_trip_ms(model)
        kl_mean = measure_quality(model, whole, text, chunks=1)["kl_mean"]
        print(f"{name}: KL {kl_mean:.5f}, a call {call_ms:.2f} ms")
        print(model.plan)


if __name__ == "__main__":
    main(*sys.argv[1:])
