"""The share of a decode step that each kind of op would take on many cores, projected from one.

    python benchmarks/serial_ops.py MODEL.gguf [--depth 0] [--cores 16]

Each job is timed on one thread, and its time is divided by the cores that its tiles can occupy.
That assumes free barriers and unlimited bandwidth, so it overstates the share of a serial op.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import closing

from stretto.bench.profile import _median_jobs, _span
from stretto.loading import load_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=0)
    parser.add_argument("--cores", type=int, default=16)
    options = parser.parse_args()
    settings = {"threads": 1, "device": "cpu", "spec_type": "none", "ctx_size": options.depth + 512}
    with closing(load_model(options.model, settings)) as model:
        jobs = _median_jobs(model, _span(model, 1, options.depth + 64))
        overhead = statistics.median(empty_run(model.program) for _ in range(1000))

    seconds = defaultdict(float)
    least_tiles = {}
    for job in jobs:
        rounds = -(-job.tiles // options.cores)
        seconds[job.kind] += max(job.seconds - overhead, 0) * rounds / job.tiles
        least_tiles[job.kind] = min(job.tiles, least_tiles.get(job.kind, job.tiles))
    total = sum(seconds.values())
    print("| Op | Fewest tiles | Microseconds | Share |\n|---|--:|--:|--:|")
    for kind, own in sorted(seconds.items(), key=lambda item: -item[1]):
        print(f"| {kind} | {least_tiles[kind]} | {1e6 * own:.0f} | {own / total:.1%} |")


def empty_run(program):
    """The time of the call from Python, which a profile adds to each job."""
    started = time.perf_counter()
    program._tasks.run(0, 0)
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
